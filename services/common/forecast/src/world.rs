//! Where every pod is at one moment of a forecast. Each change is journalled, so that it can be taken back in the
//! time that it took to make. A copy of the world for each of 5,000 Nodes would cost far more than their drains.

use std::cell::Cell;

use crate::resources::{self, Amounts};
use crate::snapshot::Health;
use crate::{BudgetId, Lack, Model, NodeId, PodId};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    /// Removed, or not yet added.
    Absent,
    Open,
    /// A rollout is going to replace it. Cluster API taints it so that the scheduler prefers other Nodes.
    Outdated,
    /// Cordoned or not Ready.
    Closed,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    On(NodeId),
    /// It has no Node in the snapshot.
    Unscheduled,
    /// It was evicted, and its replacement has found no Node so far.
    Replacing(Lack),
    Gone,
}

enum Undo {
    Place(PodId, Place),
    Standing(NodeId, Standing),
}

pub(crate) struct World<'a> {
    pub model: &'a Model<'a>,
    // By Node.
    pub standing: Vec<Standing>,
    pub room: Vec<Amounts>,
    pub residents: Vec<Vec<PodId>>,
    /// By pod.
    pub places: Vec<Place>,
    pub healthy_by_selection: Vec<i32>,
    pub healthy_by_owner: Vec<i32>,
    /// By budget: healthy pods that its status counts and the snapshot lacks, as a partial one does.
    unseen_healthy: Vec<i32>,
    journal: Vec<Undo>,
    /// How many Nodes and pods have been looked at, which stands in for time.
    work: Cell<u64>,
}

impl<'a> World<'a> {
    pub(crate) fn new(model: &'a Model<'a>) -> Self {
        let mut world = Self {
            model,
            standing: vec![Standing::Absent; model.nodes.len()],
            room: model.allocatable.clone(),
            residents: vec![Vec::new(); model.nodes.len()],
            places: vec![Place::Gone; model.pods.len()],
            healthy_by_selection: vec![0; model.snapshot.selections.len()],
            healthy_by_owner: vec![0; model.snapshot.owners.len()],
            unseen_healthy: Vec::new(),
            journal: Vec::new(),
            work: Cell::new(0),
        };
        for node in 0..model.node_count() {
            world.add_node(node);
        }
        for pod in (0..model.pods.len()).filter(|pod| model.pods[*pod].home.is_none()) {
            world.put(pod, Place::Unscheduled);
        }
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
        let standing = match self.model.nodes[node].takes_pods {
            true => Standing::Open,
            false => Standing::Closed,
        };
        self.set_standing(node, standing);
        for pod in &self.model.pods_on[node] {
            self.put(*pod, Place::On(node));
        }
    }

    pub(crate) fn remove_node(&mut self, node: NodeId) {
        self.set_standing(node, Standing::Absent);
        for pod in self.residents[node].clone() {
            self.put(pod, Place::Gone);
        }
    }

    pub(crate) fn set_standing(&mut self, node: NodeId, standing: Standing) {
        self.journal.push(Undo::Standing(node, self.standing[node]));
        self.standing[node] = standing;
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
                Undo::Standing(node, standing) => self.standing[node] = standing,
            }
        }
    }

    pub(crate) fn node_of(&self, pod: PodId) -> Option<NodeId> {
        match self.places[pod] {
            Place::On(node) => Some(node),
            _ => None,
        }
    }

    pub(crate) fn is_healthy(&self, pod: PodId) -> bool {
        let entry = &self.model.pods[pod];
        match self.places[pod] {
            Place::On(node) if Some(node) != entry.home => self.would_be_healthy_elsewhere(pod),
            Place::On(_) | Place::Unscheduled => entry.kept.health == Health::Healthy,
            Place::Replacing(_) | Place::Gone => false,
        }
    }

    /// A pod that is down on a sound Node is itself at fault, and its replacement would be no better.
    pub(crate) fn would_be_healthy_elsewhere(&self, pod: PodId) -> bool {
        let entry = &self.model.pods[pod];
        match entry.kept.health {
            Health::Healthy | Health::Unschedulable => true,
            Health::Unready => entry
                .home
                .is_some_and(|home| !self.model.nodes[home].is_ready),
            Health::StuckTerminating | Health::Finished => false,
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

    fn shift(&mut self, pod: PodId, place: Place) {
        let model = self.model;
        let was_healthy = self.is_healthy(pod);
        if let Some(node) = self.node_of(pod) {
            resources::add(&mut self.room[node], model.requests(pod));
            self.residents[node].retain(|resident| *resident != pod);
            self.count_work(self.residents[node].len());
        }
        self.places[pod] = place;
        if let Some(node) = self.node_of(pod) {
            resources::subtract(&mut self.room[node], model.requests(pod));
            self.residents[node].push(pod);
        }
        let change = i32::from(self.is_healthy(pod)) - i32::from(was_healthy);
        for selection in model.selections_of(pod) {
            self.healthy_by_selection[*selection] += change;
        }
        if let Some(owner) = model.pods[pod].kept.owner {
            self.healthy_by_owner[owner] += change;
        }
    }
}
