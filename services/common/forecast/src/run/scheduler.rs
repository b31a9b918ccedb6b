//! Finding a Node for a replacement.
//!
//! The hard rules say which Nodes fit. Which of those the real scheduler takes depends on its scoring, its
//! configuration and chance, and in a tight cluster that decides whether later pods fit. `Placement` stands in for it.

use std::cell::OnceCell;
use std::cmp::Reverse;

use super::neighbours::Neighbours;
use crate::resources::{self, CPU, MEMORY};
use crate::world::{NodeState, Place, World};
use crate::{Lack, NodeId, PodId};

/// Like the real scheduler in a large cluster, this one chooses among the first few Nodes that fit.
pub(super) const ENOUGH_CHOICES: usize = 8;
/// Once one Node fits, at most this many more are looked at.
const MAX_FURTHER_NODES: usize = 256;

/// In which order the pods are evicted, and which of the fitting Nodes each replacement gets.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Placement {
    /// Small pods that fit anywhere first, each on the emptiest Node, which leaves the least room for the others.
    WorstCase,
    /// Constrained and large pods first, each on the fullest Node.
    BestCase,
    /// A random order and random Nodes, from this seed.
    Random(u64),
}

pub(crate) struct Scheduler {
    placement: Placement,
    random: fastrand::Rng,
    /// The Node at which the next search starts. It goes towards lower IDs, and wraps around.
    next: NodeId,
    /// Some pod had few Nodes to choose from, so another placement might have another result.
    pub was_tight: bool,
}

impl Scheduler {
    pub(crate) fn new(placement: Placement, first: NodeId) -> Self {
        let seed = match placement {
            Placement::Random(seed) => seed,
            _ => 0,
        };
        Self {
            placement,
            random: fastrand::Rng::with_seed(seed),
            next: first,
            was_tight: false,
        }
    }

    /// Starts the next search at a rollout's new Node, because that is the likeliest to have room.
    pub(crate) fn learn_of(&mut self, new_node: NodeId) {
        self.next = new_node;
    }

    /// Whether the scheduler places a replacement before the next pod is evicted. With random placement each call tosses a
    /// coin, and otherwise it never does.
    pub(crate) fn is_quick(&mut self) -> bool {
        self.is_random() && self.random.bool()
    }

    pub(crate) fn is_random(&self) -> bool {
        matches!(self.placement, Placement::Random(_))
    }

    /// Does nothing unless the placement is random.
    pub(super) fn shuffle<T>(&mut self, equals: &mut [T]) {
        if self.is_random() {
            self.random.shuffle(equals);
        }
    }

    pub(crate) fn put_in_order(&mut self, world: &World, pods: &mut [(PodId, NodeId)]) {
        let difficulty = |pod| {
            let requests = world.model.requests(pod);
            (
                world.model.constraint_count(pod),
                requests[CPU],
                requests[MEMORY],
            )
        };
        match self.placement {
            Placement::BestCase => pods.sort_by_key(|(pod, _)| (Reverse(difficulty(*pod)), *pod)),
            Placement::WorstCase | Placement::Random(_) => {
                pods.sort_by_key(|(pod, _)| (difficulty(*pod), *pod))
            }
        }
        self.shuffle(pods);
    }

    pub(crate) fn has_node_for(&self, world: &World, pod: PodId) -> bool {
        let fit = Fit::new(world, pod);
        let found = self
            .search_order(world)
            .position(|node| fit.on(node).is_ok());
        world.count_work(found.unwrap_or(world.takers.len()));
        found.is_some()
    }

    pub(super) fn search_order<'w>(
        &self,
        world: &'w World,
    ) -> impl Iterator<Item = NodeId> + use<'w> {
        let start = world.takers.partition_point(|node| *node <= self.next);
        let (lower, higher) = world.takers.split_at(start);
        lower.iter().rev().chain(higher.iter().rev()).copied()
    }

    /// Picks a Node for the pod, without moving it there. If none fits, the error is the reason of the Node that came
    /// closest.
    pub(crate) fn find_node(&mut self, world: &World, pod: PodId) -> Result<NodeId, Lack> {
        let fit = Fit::new(world, pod);
        let mut choices = Vec::new();
        let mut lack = Lack::OpenNode;
        let mut looked_at = 0;
        let mut stop_at = usize::MAX;
        for node in self.search_order(world) {
            looked_at += 1;
            match fit.on(node) {
                Ok(()) => {
                    choices.push(node);
                    stop_at = stop_at.min(looked_at + MAX_FURTHER_NODES);
                }
                Err(reason) => lack = lack.max(reason),
            }
            if choices.len() == ENOUGH_CHOICES || looked_at == stop_at {
                break;
            }
        }
        world.count_work(looked_at);
        self.was_tight |= choices.len() < ENOUGH_CHOICES;
        self.next = choices.first().copied().unwrap_or(self.next);

        // A Node that is itself going to leave is taken only if there is no other choice.
        let stays = |node: &NodeId| world.node_states[*node] == NodeState::Open;
        if choices.iter().any(stays) {
            choices.retain(stays);
        }
        let by_emptiness =
            |a: &NodeId, b: &NodeId| emptiness(world, *a).total_cmp(&emptiness(world, *b));
        let choice = match self.placement {
            Placement::WorstCase => choices.into_iter().max_by(by_emptiness),
            Placement::BestCase => choices.into_iter().min_by(by_emptiness),
            Placement::Random(_) => self.random.choice(choices),
        };
        choice.ok_or(lack)
    }
}

/// The free share of the Node's cpu plus that of its memory.
fn emptiness(world: &World, node: NodeId) -> f64 {
    let free_share =
        |at: usize| world.room[node][at] as f64 / world.model.allocatable[node][at].max(1) as f64;
    free_share(CPU) + free_share(MEMORY)
}

/// The hard rules for one pod.
pub(crate) struct Fit<'w, 'a> {
    world: &'w World<'a>,
    pod: PodId,
    /// Worked out only once some Node passes the cheaper rules.
    neighbours: OnceCell<Neighbours<'a>>,
}

impl<'w, 'a> Fit<'w, 'a> {
    pub(crate) fn new(world: &'w World<'a>, pod: PodId) -> Self {
        Self {
            world,
            pod,
            neighbours: OnceCell::new(),
        }
    }

    pub(crate) fn on(&self, node: NodeId) -> Result<(), Lack> {
        match self.world.node_states[node].takes_pods() {
            true => self.despite_cordon(node),
            false => Err(Lack::OpenNode),
        }
    }

    pub(crate) fn despite_cordon(&self, node: NodeId) -> Result<(), Lack> {
        let Self { world, pod, .. } = *self;
        let model = world.model;
        let needs = model.needs(pod);
        if world.node_states[node] == NodeState::Absent {
            return Err(Lack::OpenNode);
        }
        if needs.is_gated {
            return Err(Lack::Gate);
        }
        let eligibility = model.eligibility(needs.node_rules, node);
        let names_another = needs.node_name.iter().any(|it| it != model.node_name(node));
        if !eligibility.is_selected || names_another {
            return Err(Lack::SelectedNode);
        }
        if !eligibility.is_tolerated {
            return Err(Lack::ToleratedNode);
        }
        if !model.pods[pod]
            .volumes
            .iter()
            .all(|volume| volume.reaches(&model.nodes[node]))
        {
            return Err(Lack::VolumeAccess);
        }
        if let Some(resource) = resources::first_shortage(&world.room[node], model.requests(pod)) {
            return Err(Lack::Resource(resource));
        }
        if self.has_port_conflict(node) {
            return Err(Lack::HostPort);
        }
        self.neighbours
            .get_or_init(|| Neighbours::of(world, pod))
            .allow(node)?;
        let is_made =
            world.places[pod] == Place::Unscheduled || world.awaited_predecessor(pod).is_none();
        is_made.then_some(()).ok_or(Lack::Predecessor)
    }

    fn has_port_conflict(&self, node: NodeId) -> bool {
        let model = self.world.model;
        model.needs(self.pod).host_ports.iter().any(|wanted| {
            let residents = &self.world.residents[node];
            self.world.count_work(residents.len());
            let mut taken = residents
                .iter()
                .flat_map(|resident| &model.needs(*resident).host_ports);
            taken.any(|port| port.conflicts_with(wanted))
        })
    }
}
