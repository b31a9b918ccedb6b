//! A Machine of the set, and its place in Cluster API's own deletion order.

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::scale_planner::v1::{Strategy, VictimReason};
use offramp_kinds::capi::{DELETE_MACHINE, Machine};
use offramp_kinds::marks::{self, pace};
use offramp_kinds::{creation_time, is_deleting};

pub(crate) struct Candidate {
    pub name: String,
    /// Empty if it has none.
    pub node: String,
    pub failure_domain: String,
    pub reason: VictimReason,
    /// It has offramp's hold, so it goes only if no other Machine can, or if Cluster API takes it whatever is marked.
    pub is_held: bool,
    created: Option<Timestamp>,
}

impl Candidate {
    /// Only the marks of `current_plan` count. Those of any other plan of offramp's are stale.
    pub(crate) fn new(machine: &Machine, current_plan: Option<&str>) -> Self {
        Self {
            name: machine.name_any(),
            node: machine.node_name().unwrap_or_default().to_owned(),
            failure_domain: machine.spec.failure_domain.clone(),
            reason: reason(machine, current_plan),
            is_held: pace::is_held(machine),
            created: creation_time(machine),
        }
    }

    /// The higher the priority, the sooner the Machine goes. This is Cluster API's own scale, with steps added for
    /// offramp's marks and its hold.
    fn priority(&self, strategy: Strategy, now: Timestamp) -> f64 {
        const TEN_DAYS: f64 = 864_000.0;
        let age = self.created.map_or(0.0, |created| {
            now.duration_since(created).as_secs_f64().max(0.0)
        });
        // This rises with age from 0 towards 50, so that age never outranks being unhealthy.
        let oldness = 50.0 * (1.0 - (-age / TEN_DAYS).exp());
        match (self.reason, strategy) {
            (VictimReason::AlreadyDeleting, _) => 100.0,
            (VictimReason::MarkedByPerson, _) => 80.0,
            _ if self.is_held => -1.0,
            (VictimReason::MarkedByEarlierPlan, _) => 78.0,
            (VictimReason::UpdatingInPlace, _) => 75.0,
            (VictimReason::Unhealthy, _) => 50.0,
            (_, Strategy::Oldest) => oldness,
            (_, Strategy::Newest) => 50.0 - oldness,
            _ => 20.0,
        }
    }
}

/// Indexes into `candidates`, the first to go first.
pub(crate) fn deletion_order(
    candidates: &[&Candidate],
    strategy: Strategy,
    now: Timestamp,
) -> Vec<usize> {
    let priorities: Vec<_> = candidates
        .iter()
        .map(|it| it.priority(strategy, now))
        .collect();
    let mut order: Vec<usize> = (0..candidates.len()).collect();
    order.sort_by(|a, b| {
        let by_name = || candidates[*a].name.cmp(&candidates[*b].name);
        priorities[*b].total_cmp(&priorities[*a]).then_with(by_name)
    });
    order
}

fn reason(machine: &Machine, current_plan: Option<&str>) -> VictimReason {
    let annotations = machine.annotations();
    let failing = |type_| {
        machine
            .condition(type_)
            .is_some_and(|condition| condition.status == "False")
    };
    let updating = annotations
        .contains_key("in-place-updates.internal.cluster.x-k8s.io/update-in-progress")
        || annotations
            .get("runtime.cluster.x-k8s.io/pending-hooks")
            .is_some_and(|hooks| hooks.split(',').any(|hook| hook == "UpdateMachine"));
    match marks::plan_mark(machine) {
        _ if is_deleting(machine) => VictimReason::AlreadyDeleting,
        None if annotations.contains_key(DELETE_MACHINE) => VictimReason::MarkedByPerson,
        _ if pace::is_held(machine) => VictimReason::ChosenByStrategy,
        Some(mark) if Some(mark) == current_plan => VictimReason::MarkedByEarlierPlan,
        _ if updating => VictimReason::UpdatingInPlace,
        _ if machine.node_name().is_none()
            || failing("NodeHealthy")
            || failing("HealthCheckSucceeded") =>
        {
            VictimReason::Unhealthy
        }
        _ => VictimReason::ChosenByStrategy,
    }
}
