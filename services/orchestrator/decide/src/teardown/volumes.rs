//! Noting the reclaim policies of a Cluster's volumes. They are read again and again from the start of its deletion until
//! its control plane has gone, and the last reading counts.

use std::time::Duration;

use jiff::Timestamp;
use offramp::Failure;
use offramp::drain::v1::ListVolumesResponse;
use offramp_kinds::records::{NotedVolumes, TeardownPhase, TeardownStatus};

use super::Answers;
use crate::status_fields::set_condition;

pub const PAUSE: Duration = Duration::from_secs(15);
/// About 1,500 volumes whose PersistentVolumes have generated names.
const MAX_NOTED_BYTES: usize = 100 * 1024;
/// Four quotes, a colon and a comma.
const JSON_BYTES_PER_NOTE: usize = 6;
const CONDITION: &str = "VolumesRead";

pub fn are_wanted(status: &TeardownStatus, answers: &Answers) -> bool {
    status.phase == TeardownPhase::WaitingForProvider && !answers.provider_is_past_machines
}

pub fn record_answer(
    status: &mut TeardownStatus,
    answer: Result<ListVolumesResponse, Failure>,
    now: Timestamp,
) {
    let mut volumes = match answer {
        Ok(answer) => answer.volumes,
        // The control plane goes in the course of every deletion.
        Err(failure) if status.volumes.is_some() => {
            if status
                .conditions
                .iter()
                .any(|it| it.type_ == CONDITION && it.reason == "Read")
            {
                let message =
                    format!("the notes are from before {now:.0}, when reading stopped: {failure}");
                set_condition(
                    &mut status.conditions,
                    CONDITION,
                    true,
                    ("ReadEarlier", &message),
                    now,
                );
            }
            return;
        }
        Err(failure) => {
            return set_condition(
                &mut status.conditions,
                CONDITION,
                false,
                ("NotRead", &failure.message),
                now,
            );
        }
    };
    let mut noted = NotedVolumes {
        count: volumes.len().try_into().unwrap_or(u32::MAX),
        ..NotedVolumes::default()
    };
    // A volume without a note is kept, as a retained one is. So those that may go get the room first.
    volumes.sort_by_key(|it| !it.is_deleted_on_reclaim);
    let mut bytes = 0;
    for volume in volumes {
        bytes += volume.volume_id.len() + volume.persistent_volume.len() + JSON_BYTES_PER_NOTE;
        if bytes > MAX_NOTED_BYTES {
            break;
        }
        let notes = if volume.is_deleted_on_reclaim {
            &mut noted.delete
        } else {
            &mut noted.retain
        };
        notes.insert(volume.volume_id, volume.persistent_volume);
    }
    let message = format!("{} of {} are noted", noted.ids().count(), noted.count);
    set_condition(
        &mut status.conditions,
        CONDITION,
        true,
        ("Read", &message),
        now,
    );
    status.volumes = Some(noted);
}
