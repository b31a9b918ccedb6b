//! Which Machines go, as a pure function.
//!
//! Machines that are deleting, marked, updating in place or unhealthy go first, and the strategy ranks the rest, with
//! those on hold last. The name settles every tie, so the order of the input does not matter. A plan is always made: if
//! the workload cluster could not be read or is too complex to forecast, the plan is blind, and knows of no harm to a pod.
//!
//! Here and in `least_disruption`, a Machine is an index into the candidates, which are sorted by name.

mod harms;
mod least_disruption;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jiff::Timestamp;
use offramp::Failure;
use offramp::scale_planner::v1::{Plan, Strategy, Victim, VictimReason, Zone};
use offramp_forecast::{Departure, Forecaster, Load, Model, NodeId, unknowns};

use crate::candidate::{Candidate, deletion_order};
use crate::input::{PlanInput, Workload};

/// A candidate as the workload cluster shows it.
struct Cost<'a> {
    zone: &'a str,
    node: Option<NodeId>,
    load: Load,
}

/// What the request asks for.
#[derive(Clone, Copy)]
struct Goal {
    /// How many Machines have to go.
    surplus: usize,
    strategy: Strategy,
    now: Timestamp,
}

/// Chooses the victims that bring the set down to `replicas` Machines.
pub fn plan(input: &PlanInput, replicas: usize, strategy: Strategy, now: Timestamp) -> Plan {
    let mut candidates: Vec<&Candidate> = input.candidates.iter().collect();
    candidates.sort_by_key(|candidate| &candidate.name);
    let goal = Goal {
        surplus: candidates.len().saturating_sub(replicas),
        strategy: match strategy {
            Strategy::Unspecified => Strategy::LeastDisruption,
            chosen => chosen,
        },
        now,
    };
    let why_blind = match &input.workload {
        Ok(workload) => {
            match informed_plan(&candidates, workload, &input.leaving_elsewhere, goal) {
                Ok(plan) => return plan,
                Err(failure) => failure.message,
            }
        }
        Err(why) => why.clone(),
    };
    blind_plan(&candidates, input.own_strategy, goal, &why_blind)
}

fn blind_plan(candidates: &[&Candidate], own_strategy: Strategy, goal: Goal, why: &str) -> Plan {
    let (strategy, consequence) = match goal.strategy {
        Strategy::LeastDisruption => (own_strategy, "The set's own deletion order is used"),
        chosen => (chosen, "Pods are not shown"),
    };
    let chosen = &deletion_order(candidates, strategy, goal.now)[..goal.surplus];
    let zones: Vec<&str> = candidates
        .iter()
        .map(|it| it.failure_domain.as_str())
        .collect();
    Plan {
        victims: chosen
            .iter()
            .map(|at| victim(candidates[*at], zones[*at]))
            .collect(),
        zones: zone_counts(&zones, chosen),
        strategy: strategy.into(),
        notes: vec![format!(
            "{consequence}, because the workload cluster cannot be read: {why}"
        )],
        blind: Some(true),
        unread: Vec::new(),
    }
}

fn informed_plan(
    candidates: &[&Candidate],
    workload: &Workload,
    leaving_elsewhere: &[String],
    goal: Goal,
) -> Result<Plan, Failure> {
    let objects = &workload.survey.snapshot;
    let model = Model::new(objects, |node| workload.styles.of(node), &[])?;
    let costs: Vec<_> = candidates
        .iter()
        .map(|candidate| cost(candidate, &model))
        .collect();
    let zones: Vec<_> = costs.iter().map(|cost| cost.zone).collect();
    let order = deletion_order(candidates, goal.strategy, goal.now);

    // A Machine that is deleting or that a person marked may be beyond this scale-down's count. It is going to leave
    // all the same, so it is no room for the victims' pods.
    let is_marked = |at: &&usize| candidates[**at].reason <= VictimReason::MarkedByPerson;
    let mut leaving = nodes_of(&costs, order[goal.surplus..].iter().filter(is_marked));
    leaving.extend(model.nodes_named(leaving_elsewhere));
    leaving.sort_unstable();
    leaving.dedup();
    let mut forecaster = Forecaster::new(&model);
    forecaster.remove(&leaving)?;

    // The settled Machines go first under any strategy. Only among the free ones is there a choice.
    let is_settled = |at: &&usize| candidates[**at].reason != VictimReason::ChosenByStrategy;
    let (settled, free) = order.split_at(order.iter().take_while(is_settled).count());
    let free = &free[..free.partition_point(|at| !candidates[*at].is_held)];
    let has_choice = (settled.len() + 1..=settled.len() + free.len()).contains(&goal.surplus);
    let chosen = if goal.strategy == Strategy::LeastDisruption && has_choice {
        least_disruption::choose(
            &model,
            &mut forecaster,
            &costs,
            settled,
            free,
            goal.surplus - settled.len(),
        )?
    } else {
        order[..goal.surplus].to_vec()
    };

    let nodes = nodes_of(&costs, &chosen);
    let mut harms = harms::by_node(
        &model,
        &nodes,
        &forecaster.foresee(&nodes, Departure::Together)?,
    );
    let mut victims = Vec::new();
    for &at in &chosen {
        let Cost { zone, node, load } = &costs[at];
        let mut victim = victim(candidates[at], zone);
        victim.pods_moved = count_of(load.pods);
        victim.volumes_moved = count_of(load.volumes);
        victim.harms.extend(
            node.and_then(|node| harms.remove(&node))
                .unwrap_or_default(),
        );
        victim.harms.truncate(harms::MAX_HARMS);
        victims.push(victim);
    }
    Ok(Plan {
        victims,
        zones: zone_counts(&zones, &chosen),
        strategy: goal.strategy.into(),
        notes: unknowns(&model, &nodes),
        unread: objects.unread.clone(),
        blind: Some(false),
    })
}

fn cost<'a>(candidate: &'a Candidate, model: &'a Model) -> Cost<'a> {
    let node = model.node_named(&candidate.node);
    let zone = match candidate.failure_domain.as_str() {
        "" => node.and_then(|node| model.zone(node)).unwrap_or_default(),
        domain => domain,
    };
    Cost {
        zone,
        node,
        load: node.map(|node| model.load(node)).unwrap_or_default(),
    }
}

/// Sorted, so that a set of Machines has one forecast, in whatever order they were chosen.
fn nodes_of<'a>(costs: &[Cost], machines: impl IntoIterator<Item = &'a usize>) -> Vec<NodeId> {
    let mut nodes: Vec<_> = machines
        .into_iter()
        .filter_map(|at| costs[*at].node)
        .collect();
    nodes.sort_unstable();
    nodes.dedup();
    nodes
}

fn victim(candidate: &Candidate, zone: &str) -> Victim {
    Victim {
        machine: candidate.name.clone(),
        node: candidate.node.clone(),
        zone: zone.to_owned(),
        reason: candidate.reason.into(),
        harms: Vec::from_iter(candidate.is_held.then(|| harms::of_hold(&candidate.name))),
        ..Victim::default()
    }
}

/// How many Machines each zone has, `without` these. `zones` has the zone of each Machine.
fn zone_sizes<'a>(zones: &[&'a str], without: &[usize]) -> BTreeMap<&'a str, usize> {
    let mut sizes = BTreeMap::<&str, usize>::new();
    for zone in zones {
        *sizes.entry(zone).or_default() += 1;
    }
    for at in without {
        *sizes.entry(zones[*at]).or_default() -= 1;
    }
    sizes
}

fn zone_counts(zones: &[&str], chosen: &[usize]) -> Vec<Zone> {
    let after = zone_sizes(zones, chosen);
    let count = |(name, before): (&str, _)| Zone {
        name: name.to_owned(),
        before: count_of(before),
        after: count_of(after[name]),
    };
    zone_sizes(zones, &[]).into_iter().map(count).collect()
}

pub(crate) fn count_of(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
