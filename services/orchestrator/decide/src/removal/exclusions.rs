//! The annotations that make Cluster API skip its own drain or volume wait.
//!
//! They go on in the same patch as the hook comes off, and only while the evidence for them stands.

use offramp_kinds::capi;
use offramp_kinds::marks::Annotations;
use offramp_kinds::records::{Handover, Reason, RemovalStatus, State, Step};

use super::Facts;

/// Those that the handover calls for and that the Machine lacks.
pub(super) fn missing(facts: &Facts, status: &RemovalStatus) -> Annotations {
    let is_due =
        !status.ending && matches!(status.state(), State::CleanUp | State::InstanceDeletion);
    let (Some(handover), Some(_), true) = (status.handover, &facts.view.machine, is_due) else {
        return Vec::new();
    };
    let exclusions = [
        (capi::EXCLUDE_DRAIN, handover.exclude_drain),
        (capi::EXCLUDE_VOLUME_WAIT, handover.exclude_volume_wait),
    ];
    exclusions
        .into_iter()
        .filter(|(key, is_wanted)| *is_wanted && !facts.view.has_annotation(key))
        .map(|(key, _)| (key, Some(facts.spec.machine_uid.clone())))
        .collect()
}

/// Gives up those that are not on the Machine yet, if the outage that justified them is over, or if writing them is
/// overdue. That is always safe: Cluster API then drains by its own rules, as after a fall-back.
pub(super) fn drop_if_unjustified(facts: &Facts, status: &mut RemovalStatus, is_overdue: bool) {
    let is_missing = !missing(facts, status).is_empty();
    let Some(handover) = status.handover.as_mut().filter(|_| is_missing) else {
        return;
    };
    let why = if !handover.drained && !facts.view.is_probe_failing() {
        "Cluster API can reach the workload API again"
    } else if is_overdue {
        "the exclude annotations could not be recorded or written"
    } else {
        return;
    };
    (handover.exclude_drain, handover.exclude_volume_wait) = (false, false);
    handover.left_to_cluster_api = true;
    let message = format!("{why}, so Cluster API drains by its own rules");
    let reason = Some(Reason::ExclusionsDropped);
    status.note(Step::InstanceDeletion, reason, &message);
}

/// Adds both to the handover of a drain that offramp has finished. Cluster API repeats its own drain on every
/// reconcile, so otherwise an outage of the workload API would hold a Machine that is already empty.
pub(super) fn add_for_finished_drain(status: &mut RemovalStatus) {
    if let Some(handover) = status.handover.as_mut().filter(|it| it.drained) {
        (handover.exclude_drain, handover.exclude_volume_wait) = (true, true);
        handover.left_to_cluster_api = false;
    }
}

/// Whether Cluster API cannot reach the cluster to check a drain that offramp has finished.
pub(super) fn is_check_of_drain_stuck(facts: &Facts, status: &RemovalStatus) -> bool {
    let awaits_check = |it: Handover| it.drained && !(it.exclude_drain && it.exclude_volume_wait);
    facts.view.is_probe_failing() && status.handover.is_some_and(awaits_check)
}
