//! A maintenance's status. It has counts for the pool, and entries only for the Nodes that have a slot.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::drain::v1::{DrainResponse, Hold, HoldStage};
use offramp::{Blocker, BlockerReason, text, trace};
use offramp_kinds::records::{
    Loss, MaintenancePhase as Phase, MaintenanceStatus, NodeProgress, StoredRef, follow_waits,
    store_blockers,
};
use offramp_kinds::time;

use super::Spec;
use super::pool::Pool;
use crate::status_fields::{MAX_LISTED, extend_capped, set_condition};

/// The status is written whole with each change, so it must stay small for a pool of any size.
pub(super) const MAX_NODES_IN_STATUS: usize = 100;

pub(super) fn count(status: &mut MaintenanceStatus, pool: &Pool, spec: &Spec) {
    let progress = |name: &str, uid: &str, stage: String, hold: &Hold| NodeProgress {
        name: name.to_owned(),
        uid: uid.to_owned(),
        stage,
        since: hold.stage_time.and_then(time::from_proto).map(MicroTime),
        trace_id: trace::trace_id(&hold.traceparent).unwrap_or_default(),
    };
    let absent = pool.absent().iter();
    status.nodes = absent
        .map(|(name, it)| progress(name, &it.uid, NodeProgress::ABSENT.to_owned(), &it.hold))
        .collect();
    let has_no_hold = |name: &&String| {
        pool.member(name)
            .is_none_or(|it| it.hold(&spec.name).is_none())
    };
    status.skipped_nodes = pool.lost().iter().filter(has_no_hold).cloned().collect();
    (status.waiting, status.done, status.newer) = (0, 0, 0);
    for member in pool
        .members()
        .filter(|it| !pool.absent().contains_key(it.name()))
    {
        match member.hold(&spec.name) {
            _ if pool.is_to_enrol(member, spec) => status.waiting += 1,
            None => status.newer += u32::from(member.node().selected),
            Some(hold) if hold.stage() == HoldStage::Waiting => status.waiting += 1,
            Some(hold) if hold.stage().is_active() => {
                status.nodes.push(progress(
                    member.name(),
                    &member.node().uid,
                    hold.stage().label(),
                    hold,
                ));
            }
            Some(hold) if hold.skipped => status.skipped_nodes.push(member.name().to_owned()),
            Some(_) => status.done += 1,
        }
    }
    (status.out, status.skipped) = (status.nodes.len() as u32, status.skipped_nodes.len() as u32);
    status.total = status.waiting + status.out + status.done + status.skipped;
    // Those that are not drained yet come first, so that the cut hides none of them from the condition.
    status.nodes.sort_by_key(is_past_drain);
    status.nodes.truncate(MAX_NODES_IN_STATUS);
    status.skipped_nodes.sort();
    status.skipped_nodes.truncate(MAX_NODES_IN_STATUS);
    status.newest_node_time = pool
        .newest_node_time()
        .filter(|_| pool.has_begun())
        .map(MicroTime);
}

/// Lists the pods that a Node's drain forces or loses.
pub(super) fn note_harm(status: &mut MaintenanceStatus, progress: &DrainResponse) {
    let forced = progress.to_force.iter().flat_map(|it| &it.pod);
    extend_capped(&mut status.forced, forced.map(StoredRef::from));
    for pod in &progress.losses {
        let loss = Loss {
            pod: pod.pod.as_ref().map(StoredRef::from).unwrap_or_default(),
            lost_volumes: pod.lost_volumes.clone(),
            lost_for_good: pod.lost_for_good,
            with_instance: false,
        };
        if !status.losses.contains(&loss) {
            status.losses.push(loss);
        }
    }
    // A pool can lose more emptyDirs than the list holds, and those must not keep a lost pod off it.
    status.losses.sort_by_key(|it| !it.lost_for_good);
    status.losses.truncate(MAX_LISTED);
}

fn is_past_drain(node: &NodeProgress) -> bool {
    let before = [HoldStage::Claimed, HoldStage::Draining, HoldStage::Emptied];
    node.stage != NodeProgress::ABSENT && before.iter().all(|it| it.label() != node.stage)
}

/// No Node is still to be drained, and one is drained now.
pub(super) fn is_drained(status: &MaintenanceStatus) -> bool {
    let is_out = |it: &NodeProgress| it.stage != HoldStage::Settling.label();
    matches!(status.phase, Phase::Running | Phase::Paused)
        && status.waiting == 0
        && status.nodes.iter().all(is_past_drain)
        && status.nodes.iter().any(is_out)
}

/// For a status that is `Finishing` or `Restoring`, once no Node has a hold left.
pub fn finish(status: &mut MaintenanceStatus, now: Timestamp) {
    status.phase = if status.phase == Phase::Finishing {
        Phase::Complete
    } else {
        Phase::Released
    };
    status.completion_time = Some(MicroTime(now));
    status.waiting += std::mem::take(&mut status.out);
    status.nodes.clear();
    set_blockers(status, Vec::new(), now);
}

/// Also sets the conditions, which follow from the rest.
pub fn set_blockers(status: &mut MaintenanceStatus, blockers: Vec<Blocker>, now: Timestamp) {
    use BlockerReason::*;
    let (blockers, count) = offramp::rank_blockers(blockers);
    // A drain times its own blockers by their progress.
    let is_timed = |it: &Blocker| {
        !matches!(
            it.reason(),
            NodeNotBack | NodeUnavailable | MovedPodsNotReady | ServiceFailing | ApiUnreachable
        )
    };
    (status.blockers, status.blocker_count) = (
        store_blockers(&blockers, &status.blockers, is_timed, now),
        count,
    );
    follow_waits(&mut status.waits, &blockers, now);
    // A Node that waits to be released is what was asked for, and must not hide what was not.
    status
        .blockers
        .sort_by_key(|it| it.waiting_can_help || it.reason == Held.label());

    let mut summary = format!(
        "{} of {} done",
        status.done,
        text::count(status.total as usize, "Node")
    );
    if status.skipped > 0 {
        summary += &format!(", and {} skipped", status.skipped);
    }
    let (phase, is_drained) = (status.phase, is_drained(status));
    set_condition(
        &mut status.conditions,
        "Drained",
        is_drained,
        (phase.name(), ""),
        now,
    );
    set_condition(
        &mut status.conditions,
        "Complete",
        phase == Phase::Complete,
        (phase.name(), &summary),
        now,
    );
    let top = status.blockers.first();
    let needs_a_person = top.is_some_and(|it| !it.waiting_can_help && it.reason != Held.label());
    let why = top.map_or(("NoBlocker", ""), |top| (&top.reason, &top.message));
    set_condition(&mut status.conditions, "Blocked", needs_a_person, why, now);
}
