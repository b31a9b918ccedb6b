//! Whether a MachineDeployment has what it asks for, and what holds it besides its removals.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::{Blocker, BlockerReason, ObjectRef};
use offramp_kinds::capi::{self, Cluster, Machine, MachineDeployment, MachineSet};
use offramp_kinds::{
    Decoded, creation_time, is_deleting, kubectl, owner_name, patience, reference, time,
};
use serde_json::json;

/// Cluster API takes in a change within seconds, unless it cannot act on it or is down.
const OBSERVED_WITHIN: Duration = Duration::from_secs(120);

/// Just after a change of the template, the Machines still say that they are up to date. Their set's revision tells.
pub(super) fn is_complete(
    pool: &MachineDeployment,
    sets: &[Arc<Decoded<MachineSet>>],
    machines: &[Arc<Decoded<Machine>>],
) -> bool {
    let is_current = |set: &&Arc<Decoded<MachineSet>>| set.revision() == pool.revision();
    let current = sets
        .iter()
        .find(is_current)
        .and_then(|set| set.metadata.name.as_deref());
    let is_done = |it: &Arc<Decoded<Machine>>| {
        owner_name(&it.metadata, "MachineSet") == current
            && it.is_available()
            && !it.is_outdated()
            && !is_deleting(&**it)
    };
    pool.is_observed()
        && usize::try_from(pool.spec.replicas) == Ok(machines.len())
        && machines.iter().all(is_done)
}

/// It is up to date, and not available yet or any more.
pub(super) fn is_starting(machine: &Machine) -> bool {
    !is_deleting(machine) && !machine.is_outdated() && !machine.is_available()
}

/// Each with the Machine that it holds.
pub(super) fn blockers(
    pool: &MachineDeployment,
    cluster: Option<&Cluster>,
    machines: &[Arc<Decoded<Machine>>],
    now: Timestamp,
) -> Vec<(String, Blocker)> {
    let mut blockers = Vec::new();
    for machine in machines.iter().filter(|it| is_starting(it)) {
        let available = machine.condition("Available");
        let said = available
            .map_or("", |it| &it.message)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        let message = format!(
            "the Machine is not available{}{said}",
            if said.is_empty() { "" } else { ": " }
        );
        let since = available
            .and_then(|it| it.last_transition_time)
            .or(creation_time(&**machine));
        let remedy = format!(
            "Wait. To see why it does not start: {}",
            kubectl::describe(&reference(&**machine))
        );
        let blocker = Blocker::passing(
            BlockerReason::WaitingForClusterApi,
            reference(&**machine),
            message,
        )
        .with_remedy(remedy);
        blockers.push((
            machine.name_any(),
            patience::apply_by_age(blocker.with_since(since.map(time::to_proto)), now),
        ));
    }
    let outdated = machines
        .iter()
        .filter(|it| it.is_outdated() && !is_deleting(&***it));
    let is_idle = blockers.is_empty() && !machines.iter().any(|it| is_deleting(&**it));
    if let Some(stop) = why_stopped(pool, cluster, is_idle) {
        blockers.extend(outdated.map(|it| (it.name_any(), stop.clone())));
    }
    blockers
}

/// For a rollout that is not complete, and in which nothing has been seen to happen since `since`.
pub(super) fn stall(
    pool: &MachineDeployment,
    cluster: Option<&Cluster>,
    since: Timestamp,
    now: Timestamp,
) -> Blocker {
    let scaling = pool
        .status
        .conditions
        .iter()
        .find(|it| it.type_ == "ScalingUp" && !it.message.is_empty());
    let said = scaling.map(|it| {
        format!(
            ": {}",
            it.message.split_whitespace().collect::<Vec<_>>().join(" ")
        )
    });
    let message = format!("Cluster API has the next move{}", said.unwrap_or_default());
    let remedy = format!(
        "Wait. To see what it says: {}",
        kubectl::describe(&reference(pool))
    );
    let waiting = Blocker::passing(
        BlockerReason::WaitingForClusterApi,
        reference(pool),
        message,
    )
    .with_remedy(remedy);
    let timed = match pool.is_observed() {
        true => patience::apply(waiting, since, now),
        false => patience::apply_limit(waiting, Some(OBSERVED_WITHIN), since, now),
    };
    why_stopped(pool, cluster, false).unwrap_or(timed)
}

fn why_stopped(
    pool: &MachineDeployment,
    cluster: Option<&Cluster>,
    is_idle: bool,
) -> Option<Blocker> {
    let paused = |object: ObjectRef, command: String| {
        Blocker::lasting(
            BlockerReason::Paused,
            object,
            "it is paused, so the rollout does not go on",
        )
        .with_remedy(format!("Resume it: {command}"))
    };
    let resume = |object: ObjectRef| {
        paused(
            object.clone(),
            kubectl::patch(&object, &json!({"spec": {"paused": false}})),
        )
    };
    Some(if let Some(cluster) = cluster.filter(|it| it.spec.paused) {
        resume(reference(cluster))
    } else if pool.spec.paused {
        resume(reference(pool))
    } else if pool.is_paused() {
        paused(
            reference(pool),
            kubectl::remove_annotation(&reference(pool), capi::PAUSED),
        )
    } else if pool.is_replaced_by_hand() && is_idle {
        let message =
            "its strategy is OnDelete, so each outdated Machine stays until somebody deletes it";
        Blocker::lasting(BlockerReason::Held, reference(pool), message)
            .with_remedy("Delete the next outdated Machine.")
    } else {
        return None;
    })
}
