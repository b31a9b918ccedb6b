//! Which Machines go, as a pure function. The order is total and ends with the name.

mod costs;
mod fit;
mod least_disruption;
mod packing;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::scale_planner::v1::{Plan, Strategy, Victim, VictimReason, Zone};
use offramp_kinds::capi::{DELETE_MACHINE, Machine};
use offramp_kinds::{creation_time, is_deleting, marks};

use self::costs::Model;
use crate::Snapshot;

const MAX_HARMS: usize = 20;
const NOT_MODELLED: &str = "Not modelled: pod affinity and anti-affinity, topology spread, host ports, volume limits, preemption, and new Nodes.";

pub fn plan(snapshot: &Snapshot, replicas: usize, strategy: Strategy, now: Timestamp) -> Plan {
    let mut machines: Vec<&Machine> = snapshot.machines.iter().collect();
    machines.sort_by_key(|machine| &machine.metadata.name);
    let model = snapshot
        .workload
        .as_ref()
        .map(|workload| Model::new(&machines, workload));
    let (strategy, note) = match (strategy, &model) {
        (Strategy::Unspecified | Strategy::LeastDisruption, Ok(_)) => {
            (Strategy::LeastDisruption, NOT_MODELLED.to_owned())
        }
        (Strategy::Unspecified | Strategy::LeastDisruption, Err(why)) => (
            snapshot.own_strategy,
            format!(
                "The set's own deletion order is used, because the workload cluster cannot be read: {why}"
            ),
        ),
        (chosen, Ok(_)) => (chosen, NOT_MODELLED.to_owned()),
        (chosen, Err(why)) => (
            chosen,
            format!("Pods are not shown, because the workload cluster cannot be read: {why}"),
        ),
    };

    let reasons: Vec<_> = machines
        .iter()
        .map(|machine| reason(machine, snapshot.current_plan.as_deref()))
        .collect();
    let priorities: Vec<f64> = machines
        .iter()
        .zip(&reasons)
        .map(|(machine, reason)| priority(machine, *reason, strategy, now))
        .collect();
    let mut order: Vec<usize> = (0..machines.len()).collect();
    order.sort_by(|a, b| priorities[*b].total_cmp(&priorities[*a]));
    let surplus = machines.len().saturating_sub(replicas);
    let zones: Vec<&str> = machines
        .iter()
        .enumerate()
        .map(|(at, machine)| {
            model
                .as_ref()
                .map_or(machine.spec.failure_domain.as_str(), |it| it.costs[at].zone)
        })
        .collect();

    let settled = order
        .iter()
        .take_while(|at| reasons[**at] != VictimReason::ChosenByStrategy)
        .count();
    let chosen = match &model {
        Ok(model) if strategy == Strategy::LeastDisruption && settled < surplus => {
            least_disruption::choose(
                model,
                &order[..settled],
                &order[settled..],
                surplus - settled,
            )
        }
        _ => order[..surplus].to_vec(),
    };

    let mut harms = model
        .as_ref()
        .map(|model| model.harms(&chosen))
        .unwrap_or_default();
    let victim = |at: &usize| {
        let (machine, cost) = (
            machines[*at],
            model.as_ref().ok().map(|model| &model.costs[*at]),
        );
        let number = |count: Option<usize>| count.unwrap_or(0).try_into().unwrap_or(u32::MAX);
        Victim {
            machine: machine.name_any(),
            node: machine.node_name().unwrap_or_default().to_owned(),
            zone: zones[*at].to_owned(),
            reason: reasons[*at].into(),
            pods_moved: number(cost.map(|cost| cost.pods.len())),
            volumes_moved: number(cost.map(|cost| cost.volumes)),
            harms: harms
                .remove(at)
                .unwrap_or_default()
                .into_iter()
                .take(MAX_HARMS)
                .collect(),
        }
    };
    Plan {
        victims: chosen.iter().map(victim).collect(),
        zones: zone_counts(&zones, &chosen),
        strategy: strategy.into(),
        notes: vec![note],
    }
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

/// Cluster API's own scale, with a step added for offramp's marks.
fn priority(machine: &Machine, reason: VictimReason, strategy: Strategy, now: Timestamp) -> f64 {
    const TEN_DAYS: f64 = 864_000.0;
    let age = creation_time(machine).map_or(0.0, |created| {
        now.duration_since(created).as_secs_f64().max(0.0)
    });
    let oldness = 50.0 * (1.0 - (-age / TEN_DAYS).exp());
    match (reason, strategy) {
        (VictimReason::AlreadyDeleting, _) => 100.0,
        (VictimReason::MarkedByPerson, _) => 80.0,
        (VictimReason::MarkedByEarlierPlan, _) => 78.0,
        (VictimReason::UpdatingInPlace, _) => 75.0,
        (VictimReason::Unhealthy, _) => 50.0,
        (_, Strategy::Oldest) => oldness,
        (_, Strategy::Newest) => 50.0 - oldness,
        _ => 20.0,
    }
}

fn zone_counts(zones: &[&str], chosen: &[usize]) -> Vec<Zone> {
    let mut counts = BTreeMap::<&str, (u32, u32)>::new();
    zones
        .iter()
        .for_each(|zone| counts.entry(zone).or_default().0 += 1);
    chosen
        .iter()
        .for_each(|at| counts.entry(zones[*at]).or_default().1 += 1);
    counts
        .into_iter()
        .map(|(name, (before, gone))| Zone {
            name: name.to_owned(),
            before,
            after: before - gone,
        })
        .collect()
}
