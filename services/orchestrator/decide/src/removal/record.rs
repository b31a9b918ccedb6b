//! Keeping the record in step with the removal.
//!
//! Every change is saved before anything is done about it. A change that nothing and nobody waits for is
//! kept for a few seconds, so that a quick removal needs few writes.
//!
//! A write that fails may still have been applied, or may have met another leader's, so the record is read
//! again before the next one. If it holds anything but this removal's own write, the removal starts over from
//! it, as after a restart.

use std::time::Duration;

use offramp::{Blocker, BlockerReason, trace};
use offramp_kinds::marks;
use offramp_kinds::records::RemovalStatus;
use serde_json::json;

use super::calls::Calls;
use super::clock::{Retry, UsedTime};
use super::lists::Counted;
use super::{Action, OpenedRecord, Removal};
use crate::status_fields::{set_blocked, set_condition};

/// A restart loses the used time that was not saved, which only makes a wait longer. So used time alone causes a save
/// only when this much is unsaved and a timeout or a hard deadline is set. With neither, the longer interval below
/// applies.
const SAVE_CLOCKS_AFTER: Duration = Duration::from_secs(10);
const SAVE_IDLE_CLOCKS_AFTER: Duration = Duration::from_secs(300);
/// How long a change that nothing waits for may stay unsaved.
const SAVE_AFTER: Duration = Duration::from_secs(5);
/// After the hook the Machine's own conditions say where it stands, so the record can wait longer.
const SAVE_AFTER_HANDOVER: Duration = Duration::from_secs(12);
/// Once the Machine has gone, the removal stops when its record has failed for this long.
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);
/// For how long a record that cannot be read may keep a slot from the other Machines.
const ASSUME_NOT_BEGUN_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct RecordWrites {
    state: RecordState,
    /// The status that the record is known to have.
    saved: Option<RemovalStatus>,
    /// The status of a write that failed, and that may have been applied all the same.
    in_doubt: Option<Box<RemovalStatus>>,
    /// The uptime since which the status has differed from `saved`.
    unsaved_since: Option<Duration>,
    pub retry: Retry,
    /// The last error, and the uptime of the first in a row.
    error: Option<(String, Duration)>,
    /// True once it is known what an earlier leader recorded, if anything.
    was_read: bool,
}

/// Where the removal stands with its record. Any failure leads back to `Closed`, so that the record is read again.
#[derive(Default)]
enum RecordState {
    #[default]
    Closed,
    Opening,
    Open,
    Saving(Box<RemovalStatus>),
}

impl RecordWrites {
    /// The last try to open or save the record failed, and none has made up for it yet.
    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// The record has been read, and nothing has gone wrong since.
    pub(super) fn is_in_order(&self) -> bool {
        matches!(self.state, RecordState::Open | RecordState::Saving(_)) && !self.has_failed()
    }

    /// Opening or saving has failed more than once in a row. One failure is ordinary: a conflict, or a connection that
    /// broke.
    pub(super) fn is_failing(&self) -> bool {
        self.retry.backoff.failures() > 1
    }

    pub(super) fn error(&self) -> &str {
        self.error.as_ref().map_or("", |(message, _)| message)
    }

    /// Notes that the record is known to have this status, and forgets every earlier failure.
    fn mark_saved(&mut self, status: RemovalStatus) {
        *self = Self {
            state: RecordState::Open,
            saved: Some(status),
            was_read: true,
            ..Self::default()
        };
    }
}

impl Removal {
    pub(super) fn is_saved(&self) -> bool {
        matches!(self.record.state, RecordState::Open)
            && self.record.saved.as_ref() == Some(&self.status)
    }

    /// Once the Machine is gone, giving up at worst leaves its Node behind, and `kubectl offramp orphans` lists such
    /// Nodes.
    pub(super) fn has_given_up_on_record(&self) -> bool {
        self.view.machine.is_none() && self.has_record_failed_for(GIVE_UP_AFTER)
    }

    /// An earlier leader may have begun the drain, so a removal counts as having a slot until its record is read.
    /// That must end: if no record can be read, such removals would keep every slot, and no Machine would ever get
    /// the turn in which it falls back.
    pub(super) fn is_record_unknown(&self) -> bool {
        !self.record.was_read && !self.has_record_failed_for(ASSUME_NOT_BEGUN_AFTER)
    }

    fn has_record_failed_for(&self, duration: Duration) -> bool {
        let error = self.record.error.as_ref();
        error.is_some_and(|(_, since)| self.clock.uptime.saturating_sub(*since) >= duration)
    }

    pub(super) fn write_record(&mut self) {
        let now = self.clock.now;
        let status = &mut self.status;
        let is_finished = status.is_finished();
        set_condition(
            &mut status.conditions,
            "Finished",
            is_finished,
            status.step.name(),
            "",
            now,
        );
        set_blocked(&mut status.conditions, &status.blockers, now);

        self.record.unsaved_since = if self.is_saved() {
            None
        } else {
            self.record.unsaved_since.or(Some(self.clock.uptime))
        };
        match self.record.state {
            RecordState::Closed if self.clock.uptime >= self.record.retry.due => {
                self.record.state = RecordState::Opening;
                self.actions.push(Action::OpenRecord);
            }
            RecordState::Open if self.is_save_due() || self.are_clocks_worth_saving() => {
                self.status.clocks = self.used.to_stored();
                self.record.state = RecordState::Saving(Box::new(self.status.clone()));
                self.actions
                    .push(Action::SaveRecord(Box::new(self.status.clone())));
            }
            _ => {}
        }
        // Normally only a saved status is reported. While the record keeps failing, Events and metrics are the only way
        // to see what happens, so the unsaved status is reported too.
        if self.is_saved() || self.record.is_failing() {
            self.actions.push(Action::Report);
        }
    }

    /// The uptime by which a change that nothing waits for must be saved. Zero if there is nothing to save.
    pub(super) fn save_due(&self) -> Duration {
        let delay = if self.status.handover.is_some() {
            SAVE_AFTER_HANDOVER
        } else {
            SAVE_AFTER
        };
        self.record
            .unsaved_since
            .map(|since| since + delay)
            .unwrap_or_default()
    }

    fn is_save_due(&self) -> bool {
        if self.is_saved() {
            return false;
        }
        let is_awaited = self.call_awaits_save()
            || !self.wanted_annotations().is_empty()
            || self.record.has_failed();
        is_awaited || self.has_urgent_change() || self.clock.uptime >= self.save_due()
    }

    /// Something that a restart must not lose, or that a person should see at once.
    fn has_urgent_change(&self) -> bool {
        let empty = RemovalStatus::default();
        let saved = self.record.saved.as_ref().unwrap_or(&empty);
        let status = &self.status;
        let needs_person = |status: &RemovalStatus| {
            status
                .blockers
                .iter()
                .any(|blocker| !blocker.waiting_can_help)
        };
        let failing = BlockerReason::ServiceFailing.label();
        let is_failing = |status: &RemovalStatus| {
            status
                .blockers
                .iter()
                .any(|blocker| blocker.reason == failing)
        };
        status.is_finished() != saved.is_finished()
            || status.forced != saved.forced
            || status.freed != saved.freed
            || status.losses != saved.losses
            || status.unlisted != saved.unlisted
            || (status.surging && !saved.surging)
            || status.failing_since != saved.failing_since
            || status.node_mismatch != saved.node_mismatch
            || status.instance_gone_time != saved.instance_gone_time
            || status.handover != saved.handover
            || needs_person(status) != needs_person(saved)
            || is_failing(status) != is_failing(saved)
    }

    fn are_clocks_worth_saving(&self) -> bool {
        let unsaved = self
            .used
            .total()
            .saturating_sub(UsedTime::from_stored(self.status.clocks).total());
        if unsaved < SAVE_CLOCKS_AFTER {
            return false;
        }
        let limits = [
            self.drain_time_left(),
            self.volume_time_left(),
            self.duration_setting(marks::OVERRIDE_PDBS_AFTER),
        ];
        limits.iter().any(Option::is_some) || unsaved >= SAVE_IDLE_CLOCKS_AFTER
    }

    pub(super) fn record_saved(&mut self, result: Result<(), String>) {
        let RecordState::Saving(status) = std::mem::take(&mut self.record.state) else {
            return;
        };
        match result {
            Ok(()) => self.record.mark_saved(*status),
            Err(error) => {
                self.record_failed(error);
                self.record.in_doubt = Some(status);
            }
        }
    }

    pub(super) fn record_opened(&mut self, result: Result<Box<OpenedRecord>, String>) {
        let OpenedRecord { spec, newer_status } = match result {
            Ok(opened) => *opened,
            Err(error) => return self.record_failed(error),
        };
        let has_other_mode = spec.mode != self.spec.mode;
        self.spec = spec;
        self.record.state = RecordState::Open;
        self.record.was_read = true;
        // Times lose precision when they are stored, so the two statuses are compared as JSON.
        let own_write = self.record.in_doubt.take().filter(|sent| {
            newer_status
                .as_ref()
                .is_some_and(|stored| json!(stored) == json!(sent))
        });
        if let Some(sent) = own_write {
            // The write that seemed to fail was applied. Starting over from it would forget what has happened since,
            // such as a drain that has ended.
            self.record.mark_saved(*sent);
        } else if let Some(status) = newer_status {
            self.start_over_from(status.clone());
            self.record.mark_saved(status);
        } else if has_other_mode {
            self.start_over_from(RemovalStatus::default());
        }
        self.status.trace_id = trace::trace_id(&self.spec.traceparent).unwrap_or_default();
    }

    fn record_failed(&mut self, error: String) {
        let since = self
            .record
            .error
            .as_ref()
            .map_or(self.clock.uptime, |(_, since)| *since);
        self.record.error = Some((error, since));
        self.record.state = RecordState::Closed;
        self.record.saved = None;
        self.record.retry.failed(self.clock.uptime, self.jitter);
    }

    /// Replaces the removal's status with `status`, and cancels the call under way.
    fn start_over_from(&mut self, mut status: RemovalStatus) {
        if status.provider_id.is_empty() && status.node.is_empty() {
            status.provider_id = std::mem::take(&mut self.status.provider_id);
            status.node = std::mem::take(&mut self.status.node);
        }
        // Nobody knows whether the workload API stayed unreachable while no orchestrator was trying it.
        status.unreachable_since = None;
        // The record may have been written by a leader whose clock is ahead of this one.
        for since in [&mut status.failing_since, &mut status.settling_since]
            .into_iter()
            .flatten()
        {
            since.0 = since.0.min(self.clock.now);
        }
        // If each failure of the record restarted the clock for the fall-back, the hook could stay for ever. So the
        // earlier of the two times is kept.
        if self.view.has_hook() && self.record.has_failed() {
            let both = [
                status.failing_since.take(),
                self.status.failing_since.take(),
            ];
            status.failing_since = both.into_iter().flatten().min();
        }
        if self.calls.is_under_way() {
            self.actions.push(Action::CancelCall);
        }
        let has_tried = self.calls.has_tried;
        self.calls = Calls::default();
        self.calls.has_tried = has_tried;
        self.counted = Counted::default();
        self.used = UsedTime::from_stored(status.clocks);
        // The stored blockers are kept until the next answer, only so that what people see does not flicker.
        let shown = status.blockers.iter().map(Blocker::from).collect();
        self.service_blockers.restore(shown, status.blocker_count);
        self.status = status;
    }
}
