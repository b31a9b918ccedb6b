//! Reasons to refuse a scale-down or to wait with it. Nothing here does I/O.
//!
//! Most are cases in which something else would undo the new count, or make Cluster API remove other Machines than the
//! marked ones.

use offramp::scale_planner::v1::{Plan, VictimReason};
use offramp::{ErrorReason, Failure};
use offramp_kinds::capi::{AUTOSCALER_MINIMUM, PAUSED, Pool};
use offramp_kinds::is_deleting;

use crate::read::{State, is_owned};

const TOPOLOGY_NAME: &str = "topology.cluster.x-k8s.io/deployment-name";

/// The first reason why the set must not be scaled to `replicas`, if there is one.
pub(crate) fn find(state: &State, replicas: usize, mark_only: bool) -> Option<Failure> {
    let State {
        object,
        cluster,
        pool,
        ..
    } = state;
    let present = desired_replicas(pool);
    let minimum = pool
        .annotation(AUTOSCALER_MINIMUM)
        .and_then(|minimum| minimum.trim().parse::<usize>().ok());
    let mut topology = cluster.spec.topology.workers.machine_deployments.iter();
    let topology_sets_count = topology.any(|entry| {
        Some(entry.name.as_str()) == pool.label(TOPOLOGY_NAME) && entry.replicas.is_some()
    });
    // Staying at the present count only clears marks, which nothing can redirect.
    let shrinks = replicas < present;
    let cases = [
        (
            replicas > present,
            format!("has {present} replicas, and offramp never scales up"),
            "Scale it with kubectl.",
        ),
        (
            cluster.spec.paused || pool.annotation(PAUSED).is_some(),
            "is paused, or its Cluster is".to_owned(),
            "Unpause it first.",
        ),
        (
            is_deleting(cluster) || pool.metadata.deletion_timestamp.is_some(),
            "is being deleted".to_owned(),
            "All of its Machines go anyway.",
        ),
        (
            shrinks && pool.deployment().is_some(),
            format!(
                "is owned by MachineDeployment {}, which would put its count back",
                pool.deployment().unwrap_or_default()
            ),
            "Scale the MachineDeployment.",
        ),
        (
            shrinks && !mark_only && topology_sets_count,
            "gets its count from the Cluster's topology".to_owned(),
            "Mark the victims with --mark-only, then lower the count in spec.topology.",
        ),
        (
            shrinks && minimum.is_some_and(|minimum| replicas < minimum),
            format!(
                "has an autoscaler minimum of {}",
                minimum.unwrap_or_default()
            ),
            "Lower that annotation first.",
        ),
        (
            shrinks && is_rolling_out(state),
            "is rolling out, so Cluster API would take an old Machine instead".to_owned(),
            "Try again when the rollout ends. One that spec.paused holds must be resumed first.",
        ),
    ];
    let (_, why, remedy) = cases.into_iter().find(|(applies, ..)| *applies)?;
    Some(
        Failure::new(ErrorReason::ScaleDownRefused, format!("{object} {why}.")).with_remedy(remedy),
    )
}

pub(crate) fn desired_replicas(pool: &Pool) -> usize {
    pool.spec.replicas.try_into().unwrap_or(0)
}

fn is_rolling_out(state: &State) -> bool {
    let owns_machines = |set: &Pool| state.machines.iter().any(|it| is_owned(it, &[set]));
    let is_active = |set: &&Pool| set.spec.replicas > 0 || owns_machines(set);
    let mut conditions = state.pool.status.conditions.iter();
    state.sets.iter().filter(is_active).count() > 1
        || conditions.any(|it| it.type_ == "RollingOut" && it.status == "True")
}

/// Refuses if the set's generation is no longer `if_generation`, unless it has the wanted count already. An
/// `if_generation` of 0 turns the check off.
pub(crate) fn outdated(state: &State, replicas: usize, if_generation: i64) -> Option<Failure> {
    let changed = if_generation != 0
        && state.pool.metadata.generation != Some(if_generation)
        && desired_replicas(&state.pool) != replicas;
    changed.then(|| {
        Failure::new(
            ErrorReason::ScaleDownRefused,
            format!(
                "{} has changed since the scale-down was asked for.",
                state.object
            ),
        )
    })
}

/// Why `fail_on_harm` refuses the plan, if it does. A Machine that is already deleting goes whatever is decided, so its
/// harms do not count.
pub fn for_harm(plan: &Plan) -> Option<String> {
    let victims: Vec<_> = plan
        .victims
        .iter()
        .filter(|it| it.reason() != VictimReason::AlreadyDeleting)
        .collect();
    if (plan.blind() || !plan.unread.is_empty()) && !victims.is_empty() {
        return Some(
            "The workload cluster cannot be read in full, so the harm is unknown.".to_owned(),
        );
    }
    let harmful: Vec<_> = victims
        .iter()
        .filter(|it| !it.harms.is_empty())
        .map(|it| &it.machine)
        .collect();
    if harmful.is_empty() {
        return None;
    }
    Some(format!(
        "Removing {} would do harm.",
        offramp::text::capped_list(&harmful, 3)
    ))
}

/// Whether the set has more Machines than it asks for, not counting those that are deleting.
pub(crate) fn has_surplus(state: &State) -> bool {
    state
        .machines
        .iter()
        .filter(|machine| !is_deleting(*machine))
        .count()
        > desired_replicas(&state.pool)
}

/// Whether Cluster API has yet to act on an earlier change of the set. Until it has, nobody knows which Machines it
/// will take for that change.
pub(crate) fn is_unsettled(state: &State) -> bool {
    let pool = &state.pool;
    // A MachineDeployment's count reaches its MachineSets a little later.
    let passed_on =
        state.sets.iter().map(desired_replicas).sum::<usize>() == desired_replicas(pool);
    !pool.is_observed() || !passed_on || has_surplus(state)
}
