//! The brake: under a limit, a drain keeps its slot until the pods that it moved are Ready, however long that takes.
//!
//! That holds only the next drain. The Machine itself goes meanwhile, and if its pods take longer than that, the record
//! stays open in Settling, so that a new leader knows of the slot.

use std::time::Duration;

use offramp::{Blocker, ObjectRef};
use offramp_kinds::marks::pace::{self, Pacing};
use offramp_kinds::records::{RemovalStatus, State};
use offramp_kinds::{kubectl, patience, reference};

use super::{Facts, View, gate};
use crate::node_drain::MovedPods;

/// With no limit on drains, nobody waits for the slot, so nothing is checked.
pub(super) fn follow(pacing: &Pacing, facts: &Facts, status: &RemovalStatus, pods: &mut MovedPods) {
    let has_ended = status.ending || status.is_finished();
    let is_over = is_drain_over(&facts.view, status);
    if pacing.is_limited() && !has_ended && !gate::is_cluster_off_limits(&facts.view) {
        pods.follow(is_over, pacing.settle_timeout, facts.now());
    } else if status.ahead {
        pods.follow(is_over, Some(Duration::ZERO), facts.now());
    } else {
        pods.stop_waiting();
    }
}

/// A removal occupies a slot from the start of its drain, or of Cluster API's, until its moved pods are Ready.
pub(super) fn keeps_slot(view: &View, status: &RemovalStatus) -> bool {
    let has_begun = status.drain.is_some() || status.handover.is_some();
    let has_ended = status.settled || status.ending || status.is_finished();
    has_begun && !has_ended && (status.settling_since.is_some() || !is_drain_over(view, status))
}

fn is_drain_over(view: &View, status: &RemovalStatus) -> bool {
    let is_past_drain = view.is_past_drain().unwrap_or(true);
    let handover = status.handover;
    matches!(status.state(), State::DrainedAhead | State::TakingBack)
        || handover.is_some_and(|it| !it.left_to_cluster_api || is_past_drain)
}

/// What the slot is kept for. A wait that ends by itself never needs a person.
pub(super) fn blockers(pacing: &Pacing, facts: &Facts, pods: &MovedPods) -> Vec<Blocker> {
    let Some(since) = pods.settling().stored() else {
        return Vec::new();
    };
    let time = |blocker: Blocker| match patience::apply(blocker.clone(), since.0, facts.now()) {
        overdue if !overdue.waiting_can_help && pacing.settle_timeout.is_none() => {
            with_ways_out(overdue, facts)
        }
        _ => blocker,
    };
    pods.blockers(facts.machine_ref())
        .into_iter()
        .map(time)
        .collect()
}

fn with_ways_out(blocker: Blocker, facts: &Facts) -> Blocker {
    let look = match blocker.object.as_ref().filter(|it| it.kind != "Machine") {
        Some(workload) => format!(
            "Find out why its new pods are not Ready, in the workload cluster: {}",
            kubectl::describe(workload)
        ),
        None => "Check offramp-drain, and its link to the workload API.".to_owned(),
    };
    let cluster = ObjectRef::new("Cluster", &facts.spec.namespace, &facts.spec.cluster);
    let paced = facts.view.pool().map_or(cluster, reference);
    let limit = kubectl::annotate(&paced, &[&format!("{}=5m", pace::SETTLE_TIMEOUT)]);
    blocker.with_remedy(format!(
        "{look} Or: Let the drains go on, although more pods may go down, in the management cluster: {limit}"
    ))
}
