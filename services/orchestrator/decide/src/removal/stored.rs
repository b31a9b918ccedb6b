//! A Node's drain in the form that a removal's record has for it, and what earlier releases did not store.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::drain::v1::{Checkpoint, MovedPod};
use offramp_kinds::marks::Mode;
use offramp_kinds::records::{
    Clocks, DrainCheckpoint, PlannedPod, Reason, RemovalStatus, State, Step,
};
use offramp_kinds::time;

use crate::clock::Stopwatch;
use crate::node_drain::{MovedPods, NodeDrain};

pub(super) fn resume_drain(status: &RemovalStatus, now: Timestamp) -> NodeDrain {
    let used = |seconds: u32| Some(Duration::from_secs(seconds.into()).into());
    let checkpoint = status.drain.as_ref().map(|drain| Checkpoint {
        start_time: Some(time::to_proto(drain.start_time.0)),
        pods_gone_time: drain.pods_gone_time.as_ref().map(|it| time::to_proto(it.0)),
        returns: drain.returns.clone(),
        evicting_time: used(status.clocks.drain_seconds),
        volume_wait_time: used(status.clocks.volume_wait_seconds),
        ..Checkpoint::default()
    });
    let settling = Stopwatch::resume(&status.settling_since, now);
    let moved_pods = MovedPods::resume(pods_to_move(status), settling, status.settled);
    NodeDrain::resume(checkpoint, status.surging, moved_pods)
}

/// Stores all but the time used. That changes with every message, so the record's writer decides when to save it.
pub(super) fn store_drain(drain: &NodeDrain, status: &mut RemovalStatus) {
    let stored = |time: Option<offramp::Timestamp>| time::from_proto(time?).map(MicroTime);
    status.drain = drain.checkpoint().map(|checkpoint| DrainCheckpoint {
        start_time: stored(checkpoint.start_time).unwrap_or(MicroTime(Timestamp::UNIX_EPOCH)),
        pods_gone_time: stored(checkpoint.pods_gone_time),
        returns: checkpoint.returns.clone(),
    });
    status.surging = drain.is_surging();
    status.settling_since = drain.moved_pods().settling().stored();
    status.settled = drain.moved_pods().has_settled();
}

/// Rounded down, so that a restart never makes a wait shorter.
pub(super) fn time_used(drain: &NodeDrain) -> Clocks {
    let seconds = |used: Option<offramp::Duration>| used?.seconds.try_into().ok();
    let used = drain.checkpoint().map(|checkpoint| Clocks {
        drain_seconds: seconds(checkpoint.evicting_time).unwrap_or(0),
        volume_wait_seconds: seconds(checkpoint.volume_wait_time).unwrap_or(0),
    });
    used.unwrap_or_default()
}

/// The pods of the plan that come back on another Node.
pub(super) fn pods_to_move(status: &RemovalStatus) -> Vec<MovedPod> {
    let moved = |planned: &PlannedPod| {
        let owner = planned.owner.as_ref()?;
        (planned.action == PlannedPod::EVICT).then(|| MovedPod {
            pod: Some((&planned.pod).into()),
            owner: Some(owner.into()),
        })
    };
    status.plan.iter().filter_map(moved).collect()
}

/// The state of a new record, or of one that version 0.1.0 wrote, which stored none.
pub(super) fn implied_state(status: &RemovalStatus, mode: Mode) -> State {
    if status.is_finished() {
        State::Finished
    } else if mode == Mode::Observe {
        State::Observing
    } else if status.handover.is_some() {
        State::CleanUp
    } else if status.drain.is_none() {
        State::Pending
    } else if status.outcome(Step::Drain).is_none() {
        State::Draining
    } else {
        State::VolumeWait
    }
}

/// In the records of earlier releases, only the timeline says what led to the handover.
pub(super) fn complete_handover(status: &mut RemovalStatus) {
    let Some(handover) = &mut status.handover else {
        return;
    };
    for step in &status.steps {
        let reason = Reason::from_name(&step.reason);
        let fell_back = reason.is_some_and(|it| Reason::FALL_BACKS.contains(&it));
        let was_cut_off = step.name == Step::Drain && reason == Some(Reason::ClusterUnreachable);
        handover.due_to_trouble |= fell_back || was_cut_off;
        handover.left_to_cluster_api |=
            fell_back || matches!(reason, Some(Reason::NotHeld | Reason::ExclusionsDropped));
    }
}
