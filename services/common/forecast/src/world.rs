//! Where every pod is, and which Nodes take pods, at one moment of a forecast.
//!
//! Each change is written to a journal, so undoing changes takes about as long as making them did. The alternative, a
//! copy of the world for each of 5,000 Nodes, would cost far more than playing their drains.
//!
//! A pod and its replacement share one `PodId`: an eviction moves the pod, and makes no new one. Change a pod's place
//! only through `put`, which keeps the free room and the counts of healthy pods in step.

use std::cell::Cell;
use std::iter;

use crate::resources::{self, Amounts};
use crate::snapshot::Health;
use crate::{BudgetId, Lack, Model, NodeId, PodId};

/// Whether a Node exists, and whether it takes new pods.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NodeState {
    /// Removed, or not yet added.
    Absent,
    /// It takes new pods.
    Open,
    /// It still takes pods, but is going to leave. In a rollout, Cluster API taints such a Node so that the scheduler
    /// prefers others.
    Outdated,
    /// Cordoned or not Ready.
    Closed,
}

impl NodeState {
    pub(crate) fn takes_pods(self) -> bool {
        matches!(self, Self::Open | Self::Outdated)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    On(NodeId),
    /// It has no Node in the snapshot.
    Unscheduled,
    /// It was evicted, and its replacement has found no Node so far.
    Replacing(Lack),
    /// Its replacement has come back to the cordoned Node, where the drain has to leave it.
    Returned,
    Gone,
}

enum Undo {
    Place(PodId, Place),
    NodeState(NodeId, NodeState),
}

pub(crate) struct World<'a> {
    pub model: &'a Model<'a>,
    /// By Node.
    pub node_states: Vec<NodeState>,
    /// The Nodes that take pods, sorted. A search for room looks at no others, however many are cordoned.
    pub takers: Vec<NodeId>,
    /// By Node: what is allocatable, less the requests of its pods.
    pub room: Vec<Amounts>,
    /// By Node: the pods that are on it now.
    pub residents: Vec<Vec<PodId>>,
    /// By pod.
    pub places: Vec<Place>,
    pub healthy_by_selection: Vec<i32>,
    pub healthy_by_owner: Vec<i32>,
    /// By budget: how many more healthy pods its status counts than the snapshot has. A snapshot may cover only part of
    /// a cluster, and the pods outside it are taken to stay healthy.
    unseen_healthy: Vec<i32>,
    journal: Vec<Undo>,
    /// How many Nodes and pods have been looked at. This crate reads no clock, so its limits are on this count.
    work: Cell<u64>,
    /// Whether the caller's time is up. Once it is, it stays so.
    pub is_stopped: &'a dyn Fn() -> bool,
}

impl<'a> World<'a> {
    pub(crate) fn new(model: &'a Model<'a>) -> Self {
        let mut world = Self {
            model,
            node_states: vec![NodeState::Absent; model.nodes.len()],
            takers: Vec::new(),
            room: model.allocatable.clone(),
            residents: vec![Vec::new(); model.nodes.len()],
            places: vec![Place::Gone; model.pods.len()],
            healthy_by_selection: vec![0; model.snapshot.selections.len()],
            healthy_by_owner: vec![0; model.snapshot.owners.len()],
            unseen_healthy: Vec::new(),
            journal: Vec::new(),
            work: Cell::new(0),
            is_stopped: &|| false,
        };
        for node in 0..model.node_count() {
            world.add_node(node);
        }
        for pod in (0..model.pods.len()).filter(|pod| model.pods[*pod].home.is_none()) {
            world.put(pod, Place::Unscheduled);
        }
        // The starting position is never undone.
        world.journal = Vec::new();
        for (budget, selection) in &model.snapshot.budgets {
            let unseen = budget
                .healthy
                .saturating_sub(world.healthy_by_selection[*selection]);
            world.unseen_healthy.push(unseen.max(0));
        }
        world
    }

    pub(crate) fn add_node(&mut self, node: NodeId) {
        let state = match self.model.nodes[node].takes_pods {
            true => NodeState::Open,
            false => NodeState::Closed,
        };
        self.set_node_state(node, state);
        for pod in &self.model.pods_on[node] {
            self.put(*pod, Place::On(node));
        }
    }

    pub(crate) fn remove_node(&mut self, node: NodeId) {
        self.set_node_state(node, NodeState::Absent);
        for pod in self.residents[node].clone() {
            self.put(pod, Place::Gone);
        }
    }

    pub(crate) fn set_node_state(&mut self, node: NodeId, state: NodeState) {
        self.journal
            .push(Undo::NodeState(node, self.node_states[node]));
        self.switch(node, state);
    }

    pub(crate) fn put(&mut self, pod: PodId, place: Place) {
        self.journal.push(Undo::Place(pod, self.places[pod]));
        self.shift(pod, place);
    }

    /// The present moment, for `go_back_to`.
    pub(crate) fn moment(&self) -> usize {
        self.journal.len()
    }

    pub(crate) fn go_back_to(&mut self, moment: usize) {
        for undo in self.journal.split_off(moment).into_iter().rev() {
            match undo {
                Undo::Place(pod, place) => self.shift(pod, place),
                Undo::NodeState(node, state) => self.switch(node, state),
            }
        }
    }

    pub(crate) fn node_of(&self, pod: PodId) -> Option<NodeId> {
        match self.places[pod] {
            Place::On(node) => Some(node),
            _ => None,
        }
    }

    pub(crate) fn waits_for_a_node(&self, pod: PodId) -> bool {
        matches!(self.places[pod], Place::Unscheduled | Place::Replacing(_))
    }

    /// The pod that keeps this one's StatefulSet from replacing it.
    pub(crate) fn awaited_predecessor(&self, pod: PodId) -> Option<PodId> {
        let before = |pod: &PodId| self.model.pods[*pod].predecessor;
        let earlier = iter::successors(before(&pod), before).inspect(|_| self.count_work(1));
        earlier.filter(|it| !self.is_healthy(*it)).last()
    }

    pub(crate) fn is_healthy(&self, pod: PodId) -> bool {
        let model_pod = &self.model.pods[pod];
        match self.places[pod] {
            Place::On(node) if Some(node) != model_pod.home => {
                self.model.would_be_healthy_elsewhere(pod)
            }
            Place::On(_) | Place::Unscheduled | Place::Returned => {
                model_pod.trimmed.health == Health::Healthy
            }
            Place::Replacing(_) | Place::Gone => false,
        }
    }

    pub(crate) fn healthy_under(&self, budget: BudgetId) -> i32 {
        let (_, selection) = self.model.snapshot.budgets[budget];
        self.healthy_by_selection[selection].saturating_add(self.unseen_healthy[budget])
    }

    pub(crate) fn work(&self) -> u64 {
        self.work.get()
    }

    pub(crate) fn count_work(&self, steps: usize) {
        self.work.set(self.work.get() + steps as u64);
    }

    /// Sets the Node's state, without writing to the journal.
    fn switch(&mut self, node: NodeId, state: NodeState) {
        self.node_states[node] = state;
        match (self.takers.binary_search(&node), state.takes_pods()) {
            (Err(at), true) => self.takers.insert(at, node),
            (Ok(at), false) => _ = self.takers.remove(at),
            _ => {}
        }
    }

    /// Moves the pod and updates the counts, without writing to the journal.
    fn shift(&mut self, pod: PodId, place: Place) {
        let model = self.model;
        let was_healthy = self.is_healthy(pod);
        if let Some(node) = self.node_of(pod) {
            resources::add(&mut self.room[node], model.requests_on(pod, node));
            self.residents[node].retain(|resident| *resident != pod);
            self.count_work(self.residents[node].len());
        }
        self.places[pod] = place;
        if let Some(node) = self.node_of(pod) {
            resources::subtract(&mut self.room[node], model.requests_on(pod, node));
            self.residents[node].push(pod);
        }
        let change = i32::from(self.is_healthy(pod)) - i32::from(was_healthy);
        for selection in model.selections_of(pod) {
            self.healthy_by_selection[*selection] += change;
        }
        if let Some(owner) = model.pods[pod].trimmed.owner {
            self.healthy_by_owner[owner] += change;
        }
    }
}
