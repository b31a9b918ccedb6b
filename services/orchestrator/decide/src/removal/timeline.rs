//! Keeping the timeline in step with whoever drains: the drain service, or Cluster API.

use offramp::drain::v1::{DrainResponse, DrainStage};
use offramp_kinds::capi;
use offramp_kinds::records::{Handover, Outcome, Reason, RemovalStatus, State, Step};
use offramp_kinds::time;

use super::{Facts, gate, targets};

/// Moves the removal to the state of drain's `stage`. Once the Node is drained, returns the handover instead.
pub(super) fn follow_drain(
    facts: &Facts,
    status: &mut RemovalStatus,
    progress: &DrainResponse,
    stage: DrainStage,
) -> Option<Handover> {
    let now = facts.now();
    let (step, state) = match stage {
        DrainStage::Unspecified | DrainStage::Cordoned => return None,
        DrainStage::Evicting => (Step::Drain, State::Draining),
        DrainStage::WaitingForVolumes => {
            end_eviction(facts, status, progress);
            (Step::VolumeWait, State::VolumeWait)
        }
        DrainStage::WaitingForLoadBalancers => {
            end_volume_wait(facts, status, progress);
            (Step::LoadBalancerWait, State::LoadBalancerWait)
        }
        DrainStage::Drained if targets::is_ahead(&facts.view, status) => {
            end_volume_wait(facts, status, progress);
            targets::begin(facts, status);
            return None;
        }
        DrainStage::Drained => {
            end_volume_wait(facts, status, progress);
            status.end_open_steps(now);
            status.node_checked_time = Some(facts.stamp());
            // Cluster API would wait all over again for the pods and volumes that were left on purpose, so it is told
            // to skip those steps.
            let volumes_timed_out = status.outcome(Step::VolumeWait) == Some(Outcome::TimedOut);
            return Some(Handover {
                drained: true,
                exclude_drain: !progress.pods_left.is_empty(),
                exclude_volume_wait: volumes_timed_out || !progress.volumes_left.is_empty(),
                ..Handover::default()
            });
        }
    };
    // A pod may come to the Node after it was empty, and an unreachable Node may come back with its volumes. So a step
    // that has ended is opened again.
    status.take_up(step, now);
    status.state = Some(state);
    None
}

fn end_eviction(facts: &Facts, status: &mut RemovalStatus, progress: &DrainResponse) {
    let now = facts.now();
    let timed_out = |stage| {
        let mut stages = progress.stages.iter();
        stages.any(|it| it.stage() == stage && it.timed_out)
    };
    if timed_out(DrainStage::Evicting) {
        let message = "the Machine's own nodeDrainTimeoutSeconds is used up";
        let why = (Reason::DrainTimeout, message);
        status.end_because(Step::Drain, Outcome::TimedOut, why, now);
    }
    let checkpoint = progress.checkpoint.as_ref();
    let pods_gone = checkpoint.and_then(|it| time::from_proto(it.pods_gone_time?));
    let pods_gone = pods_gone.unwrap_or(now).min(now);
    status.end(Step::Drain, Outcome::Done, pods_gone);
    status.begin(Step::VolumeWait, pods_gone);
    if timed_out(DrainStage::WaitingForVolumes) {
        let message = "the Machine's own nodeVolumeDetachTimeoutSeconds is used up";
        let why = (Reason::VolumeTimeout, message);
        status.end_because(Step::VolumeWait, Outcome::TimedOut, why, now);
    }
}

fn end_volume_wait(facts: &Facts, status: &mut RemovalStatus, progress: &DrainResponse) {
    end_eviction(facts, status, progress);
    let why = if facts.view.has_annotation(capi::EXCLUDE_VOLUME_WAIT) {
        let message = "the Machine is annotated to exclude the volume wait";
        (Reason::Excluded, message)
    } else if progress.node_unreachable && !progress.fenced {
        let message = "the Node is unreachable, so nothing can unmount its volumes";
        (Reason::NodeUnreachable, message)
    } else {
        return status.end(Step::VolumeWait, Outcome::Done, facts.now());
    };
    status.end_because(Step::VolumeWait, Outcome::Skipped, why, facts.now());
}

/// For a Machine that offramp only observes.
pub(super) fn follow_cluster_api(facts: &Facts, status: &mut RemovalStatus) {
    let now = facts.now();
    if gate::is_cluster_api_draining(facts, status) {
        status.begin(Step::Drain, now);
        let message = "Cluster API drains; offramp only previews";
        return status.note(Step::Drain, Some(Reason::Observed), message);
    }
    let step = match facts.view.is_past_drain() {
        Some(false) => Step::VolumeWait,
        _ => Step::InstanceDeletion,
    };
    if status.step < step {
        status.end_open_steps(now);
        status.begin(step, now);
    }
}
