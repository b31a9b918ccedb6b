//! Making room for a pod that fits nowhere, by stopping pods of a lower priority.
//!
//! This follows the scheduler's DefaultPreemption. On each Node it takes all such pods away, and then puts back as many
//! as leave room, the most important first. A budget makes a pod more important, and does not protect it.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::scheduler::{ENOUGH_CHOICES, Fit, Scheduler};
use crate::resources;
use crate::world::{Place, World};
use crate::{Lack, NodeId, PodId};

pub(super) struct Preemption {
    pub node: NodeId,
    pub victims: Vec<PodId>,
    /// How many of the victims their budgets would not let go.
    violations: usize,
}

impl Scheduler {
    /// The least harmful way to make room for the pod. It leaves the world as it was.
    pub(super) fn find_victims(&mut self, world: &mut World, pod: PodId) -> Option<Preemption> {
        let model = world.model;
        let needs = model.needs(pod);
        if needs.never_preempts || needs.priority <= model.lowest_priority {
            return None;
        }
        let nodes: Vec<_> = self.search_order(world).collect();
        world.count_work(nodes.len());
        let on_each = nodes
            .iter()
            .filter_map(|it| self.victims_on(world, pod, *it));
        let mut choices: Vec<_> = on_each.take(ENOUGH_CHOICES).collect();
        self.shuffle(&mut choices);
        choices.into_iter().min_by_key(|it| {
            let priorities = it.victims.iter().map(|it| model.needs(*it).priority);
            (it.violations, priorities.max(), it.victims.len())
        })
    }

    fn victims_on(&mut self, world: &mut World, pod: PodId, node: NodeId) -> Option<Preemption> {
        let model = world.model;
        let priority = |pod: PodId| model.needs(pod).priority;
        let mut lower = world.residents[node].clone();
        world.count_work(lower.len());
        lower.retain(|it| {
            priority(*it) < priority(pod) && !model.pods[*it].trimmed.health.has_ended()
        });
        let mut room = world.room[node];
        for other in &lower {
            resources::add(&mut room, model.requests_on(*other, node));
        }
        if lower.is_empty() || resources::first_shortage(&room, model.requests(pod)).is_some() {
            return None;
        }
        let (Lack::Resource(_) | Lack::HostPort | Lack::AntiAffinity | Lack::Spread) =
            Fit::new(world, pod).on(node).err()?
        else {
            return None;
        };
        // Among equals the scheduler spares the oldest, and a snapshot has no ages.
        lower.sort_unstable();
        self.shuffle(&mut lower);
        lower.sort_by_key(|it| Reverse(priority(*it)));
        let mut lower = with_violations(world, lower);
        lower.sort_by_key(|(_, violates)| !violates);

        let moment = world.moment();
        for (other, _) in &lower {
            world.put(*other, Place::Gone);
        }
        let fits = |world: &World| Fit::new(world, pod).on(node).is_ok();
        let is_enough = fits(world);
        if is_enough {
            lower.retain(|(other, _)| {
                world.put(*other, Place::On(node));
                let is_in_the_way = !fits(world);
                if is_in_the_way {
                    world.put(*other, Place::Gone);
                }
                is_in_the_way
            });
        }
        world.go_back_to(moment);
        is_enough.then(|| Preemption {
            node,
            violations: lower.iter().filter(|(_, violates)| *violates).count(),
            victims: lower.iter().map(|(victim, _)| *victim).collect(),
        })
    }
}

/// Each pod, and whether one of its budgets would be overdrawn if it went after those before it.
fn with_violations(world: &World, pods: Vec<PodId>) -> Vec<(PodId, bool)> {
    let mut taken = HashMap::<_, i32>::new();
    let judge = |pod| {
        let mut violates = false;
        for id in world.model.budgets_of(pod) {
            let taken = taken.entry(id).or_default();
            let healthy = world.healthy_under(id) - *taken;
            violates |= !world.model.budget(id).allows_with(healthy);
            *taken += 1;
        }
        (pod, violates)
    };
    pods.into_iter().map(judge).collect()
}
