//! One play-through of some drains, with one way of placing the replacements.
//!
//! Each round evicts every pod that may go, and then schedules the replacements. If a round can move nothing, the
//! remaining pods would block the drain for good. Each is recorded as a trouble, and then evicted anyway, as it will be
//! once somebody has followed the remedy. That way one blocker does not hide those behind it.

mod holds;
mod neighbours;
mod preemption;
mod replacements;
mod scheduler;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::mem;
use std::ops::Range;

use holds::Hold;
use offramp::{ErrorReason, Failure};
use offramp_kinds::capi::DrainBehavior;
pub(crate) use scheduler::Placement;
use scheduler::{Fit, Scheduler};

use crate::model::too_complex;
use crate::world::{NodeState, Place, World};
use crate::{BudgetId, NodeId, PodId, Trouble, TroubleKind};

/// The limit on `World::work` for all the forecasts of one request: about a minute of one core.
const MAX_WORK: u64 = 6_000_000_000;

/// How the Nodes leave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Departure {
    /// All are cordoned, then drained one after the other, and stay: `kubectl offramp drain`.
    InTurn,
    /// All are drained at once, and each is removed when it is empty: a scale-down.
    Together,
    /// Each is replaced by one of the model's new Nodes, within a MachineDeployment's limits.
    Rollout { surge: usize, unavailable: usize },
}

/// A pod, and the Node that it leaves or has left.
type Leaver = (PodId, NodeId);

pub(crate) struct Outcome {
    pub troubles: Vec<Trouble>,
    /// Other choices of Nodes, or another order of evictions, might have another result.
    pub is_open_to_chance: bool,
}

/// Drains the Nodes in the given way, and leaves the world as it is afterwards. Undoing that is up to the caller.
pub(crate) fn play(
    world: &mut World,
    nodes: &[NodeId],
    departure: Departure,
    placement: Placement,
) -> Result<Outcome, Failure> {
    let first = nodes.first().copied().unwrap_or(0);
    let mut run = Run {
        scheduler: Scheduler::new(placement, first),
        pending: world.model.pending_beside(nodes),
        world,
        stand_ins: HashMap::new(),
        evicted: Vec::new(),
        stranded: Vec::new(),
        may_retry: false,
        has_preempted: false,
        order_matters: false,
        job_failures: HashMap::new(),
        escaped: HashMap::new(),
        troubles: Vec::new(),
    };
    match departure {
        Departure::InTurn => run.drain_in_turn(nodes)?,
        Departure::Together => run.roll(nodes, 0..0, 0, nodes.len())?,
        Departure::Rollout { surge, unavailable } => {
            let new_nodes = run.world.model.node_count()..run.world.model.nodes.len();
            run.roll(nodes, new_nodes, surge, unavailable)?;
        }
    }
    run.retry_stranded(|_| true);
    check_work(run.world)?;
    for (pod, node) in mem::take(&mut run.stranded) {
        if let Place::Replacing(lack) = run.world.places[pod]
            && !run.take_stand_in(pod)
        {
            run.record((pod, node), TroubleKind::Stranded(lack));
        }
    }
    Ok(run.outcome())
}

fn check_work(world: &World) -> Result<(), Failure> {
    if (world.is_stopped)() {
        let message = "the call's time was up before the forecast had ended";
        return Err(Failure::new(ErrorReason::TooLarge, message));
    }
    if world.work() > MAX_WORK {
        return Err(too_complex(
            "too many of its pods have too few Nodes to go to",
        ));
    }
    Ok(())
}

struct Run<'w, 'a> {
    world: &'w mut World<'a>,
    scheduler: Scheduler,
    /// Evicted pods whose replacements the scheduler has not tried to place yet.
    evicted: Vec<Leaver>,
    /// Evicted pods for whose replacements the scheduler has found no Node.
    stranded: Vec<Leaver>,
    /// Pods that were Pending from the start, and that the moves of others may let in.
    pending: Vec<PodId>,
    /// By owner: how many pods that were Pending from the start have found a Node.
    stand_ins: HashMap<usize, usize>,
    /// Some replacement has been stranded by a rule that the moves of other pods can satisfy.
    may_retry: bool,
    has_preempted: bool,
    /// A budget has held a pod, and not all of its pods are replaced.
    order_matters: bool,
    /// By owner: how many of a Job's pods have been stopped.
    job_failures: HashMap<usize, u32>,
    /// By budget: how many of its pods have been replaced by pods that it does not select.
    escaped: HashMap<BudgetId, i32>,
    troubles: Vec<Trouble>,
}

impl Run<'_, '_> {
    fn outcome(self) -> Outcome {
        let mut troubles = self.troubles;
        let owner = |it: &Trouble| self.world.model.pods[it.pod].trimmed.owner;
        let failures = troubles
            .iter()
            .filter(|it| it.kind == TroubleKind::FailsJob);
        let failed_jobs: HashSet<_> = failures.map(owner).collect();
        troubles
            .retain(|it| it.kind != TroubleKind::RestartsJob || !failed_jobs.contains(&owner(it)));
        let mut is_open_to_chance = self.scheduler.was_tight || self.order_matters;
        for trouble in troubles.iter_mut().filter(|it| it.kind.is_about_room()) {
            is_open_to_chance = true;
            // The scheduler picks its victims by their age too, and what they leave over goes to whoever asks first.
            trouble.is_certain = !self.has_preempted;
        }
        Outcome {
            troubles,
            is_open_to_chance,
        }
    }

    fn drain_in_turn(&mut self, nodes: &[NodeId]) -> Result<(), Failure> {
        for node in nodes {
            self.world.set_node_state(*node, NodeState::Closed);
        }
        for node in nodes {
            while !self.is_empty(*node) {
                self.play_round(&[*node])?;
            }
            self.record_arrivals(*node);
        }
        Ok(())
    }

    /// Drains and removes `nodes` in order, and adds `new_nodes` as a rollout would. A scale-down is the case with no
    /// new Nodes, in which all may be unavailable.
    ///
    /// Cluster API adds `surge` Machines, and then deletes as many as keep it within `unavailable`. A deleting Machine
    /// still counts, so the next new one comes only when an old one is gone.
    fn roll(
        &mut self,
        nodes: &[NodeId],
        mut new_nodes: Range<NodeId>,
        surge: usize,
        unavailable: usize,
    ) -> Result<(), Failure> {
        let mut unscheduled = if new_nodes.is_empty() {
            Vec::new()
        } else {
            self.pods_without_a_node()
        };
        for node in nodes {
            if self.world.node_states[*node] == NodeState::Open {
                self.world.set_node_state(*node, NodeState::Outdated);
            }
        }
        for node in new_nodes.by_ref().take(surge) {
            self.add_node(node, &mut unscheduled);
        }
        let at_once = surge.saturating_add(unavailable).max(1);
        let mut waiting = nodes.iter().copied();
        let mut draining = Vec::new();
        loop {
            for node in waiting.by_ref().take(at_once - draining.len()) {
                self.world.set_node_state(node, NodeState::Closed);
                draining.push(node);
            }
            if draining.is_empty() {
                return Ok(());
            }
            let empty: Vec<_> = draining
                .extract_if(.., |node| self.is_empty(*node))
                .collect();
            if empty.is_empty() {
                self.play_round(&draining)?;
            }
            for node in empty {
                self.record_arrivals(node);
                self.world.remove_node(node);
                if let Some(new_node) = new_nodes.next() {
                    self.add_node(new_node, &mut unscheduled);
                }
            }
        }
    }

    fn pods_without_a_node(&self) -> Vec<PodId> {
        let pods = &self.world.model.pods;
        let has_none = |pod: &PodId| match self.world.places[*pod] {
            Place::Unscheduled => self.world.model.is_refused(*pod),
            Place::Replacing(_) => true,
            Place::On(_) | Place::Returned | Place::Gone => false,
        };
        (0..pods.len()).filter(has_none).collect()
    }

    /// Adds a rollout's new Node. Pods that are waiting for room are placed on it now, the highest priority first, and
    /// ahead of any that are evicted later.
    fn add_node(&mut self, node: NodeId, unscheduled: &mut Vec<PodId>) {
        self.world.add_node(node);
        self.scheduler.learn_of(node);
        let stranded = mem::take(&mut self.stranded).into_iter();
        let mut waiting: Vec<_> = unscheduled.drain(..).map(|pod| (pod, None)).collect();
        waiting.extend(stranded.map(|(pod, from)| (pod, Some(from))));
        self.scheduler.shuffle(&mut waiting);
        waiting.sort_by_key(|(pod, _)| Reverse(self.world.model.needs(*pod).priority));
        for (pod, from) in waiting {
            self.world.count_work(1);
            let waited = self.world.places[pod];
            let fits =
                self.world.waits_for_a_node(pod) && Fit::new(self.world, pod).on(node).is_ok();
            if fits {
                self.admit(pod, node);
            }
            match (fits, from, waited) {
                (true, Some(from), Place::Replacing(lack)) => {
                    self.record((pod, from), TroubleKind::WaitsForNewNode(lack))
                }
                (false, Some(from), Place::Replacing(_)) => self.stranded.push((pod, from)),
                (false, None, Place::Unscheduled | Place::Replacing(_)) => unscheduled.push(pod),
                _ => {}
            }
        }
    }

    /// Whether only pods that a drain skips are left on the Node.
    fn is_empty(&self, node: NodeId) -> bool {
        !self.world.residents[node]
            .iter()
            .any(|pod| self.world.model.has_to_leave(*pod))
    }

    /// Evicts the pods that are due, and schedules their replacements. In every round at least one pod leaves these
    /// Nodes, if need be by force, or a stranded replacement finds a Node. So every drain ends.
    fn play_round(&mut self, nodes: &[NodeId]) -> Result<(), Failure> {
        check_work(self.world)?;
        let due = self.due_pods(nodes);
        let mut held = Vec::new();
        for &leaver in &due {
            if let Err(hold) = self.try_to_evict(leaver) {
                self.order_matters |=
                    matches!(hold, Hold::Budget(id) if self.world.model.is_mixed[id]);
                held.push((leaver, hold));
            }
            if self.scheduler.is_quick() {
                self.schedule_evicted();
            }
        }
        if held.len() == due.len() {
            let made_progress =
                self.retry_for(&held) || (self.scheduler.is_random() && self.retry_all());
            if !made_progress {
                self.record_and_force(&held);
            }
        }
        self.schedule_evicted();
        if self.scheduler.is_quick() {
            self.retry_all();
        }
        Ok(())
    }

    /// On each Node, the pods of the lowest drain order that remains.
    fn due_pods(&mut self, nodes: &[NodeId]) -> Vec<Leaver> {
        let model = self.world.model;
        let order = |pod: PodId| model.pods[pod].class.order;
        let mut due = Vec::new();
        for &node in nodes {
            let residents = &self.world.residents[node];
            let leavers = residents
                .iter()
                .copied()
                .filter(|pod| model.has_to_leave(*pod));
            let lowest = leavers.clone().map(order).min();
            due.extend(
                leavers
                    .filter(|pod| Some(order(*pod)) == lowest)
                    .map(|pod| (pod, node)),
            );
            self.world.count_work(residents.len());
        }
        self.scheduler.put_in_order(self.world, &mut due);
        due
    }

    fn try_to_evict(&mut self, leaver @ (pod, _): Leaver) -> Result<(), Hold> {
        // A Job that has failed took its other pods with it.
        if self.world.node_of(pod).is_none() {
            return Ok(());
        }
        let hold = self.world.hold_on(pod);
        // A surge that finds no room is undone, and the pod is then drained as usual.
        if self.world.would_surge(pod, hold) && self.place(leaver).is_ok() {
            self.record_losses(leaver);
            return Ok(());
        }
        if let Some(hold) = hold {
            // An operator moves its pod at a time of its own choosing, so it may take its room before the others do.
            if self.world.is_held_by_operator(pod, hold) && self.scheduler.is_quick() {
                self.record_and_force(&[(leaver, hold)]);
                return Ok(());
            }
            return Err(hold);
        }
        self.record_outages(leaver);
        self.record_escape(leaver);
        self.evict(leaver);
        Ok(())
    }

    fn evict(&mut self, leaver: Leaver) {
        self.record_losses(leaver);
        self.stop(leaver);
        self.record_return(leaver);
    }

    /// Records why each pod is held, and then evicts them all. The causes are worked out first, because an eviction
    /// changes the budget's count for the next pod.
    fn record_and_force(&mut self, held: &[(Leaver, Hold)]) {
        for &(leaver @ (pod, _), hold) in held {
            match self.world.cause_of(pod, hold) {
                kind @ TroubleKind::Refused(it) if it.refusal.surge_may_cure() => {
                    self.record_with_surge(leaver, kind, Some(hold))
                }
                kind @ TroubleKind::SeveralBudgets => {
                    self.record_with_surge(leaver, kind, Some(hold))
                }
                kind => self.record(leaver, kind),
            }
        }
        for (leaver, _) in held {
            if self.world.node_of(leaver.0).is_some() {
                self.evict(*leaver);
            }
        }
    }

    /// Records a trouble if this is the last healthy pod of a webhook or of a workload. It reads the counts of healthy
    /// pods, so call it before the pod is evicted.
    fn record_outages(&mut self, leaver @ (pod, _): Leaver) {
        let model = self.world.model;
        if !self.world.is_healthy(pod) || model.pods[pod].class.behavior != DrainBehavior::Drain {
            return;
        }
        for selection in model.selections_of(pod) {
            if self.world.healthy_by_selection[*selection] == 1
                && let Some(denial) = model.denial_of_return(*selection, pod)
            {
                return self.record_with_surge(leaver, TroubleKind::Denied(denial), None);
            }
        }
        let trimmed = model.pods[pod].trimmed;
        if trimmed.runs_for_ever
            && trimmed
                .owner
                .is_some_and(|owner| self.world.healthy_by_owner[owner] == 1)
        {
            self.record_with_surge(leaver, TroubleKind::Outage, None);
        }
    }

    /// Records what is lost when the pod stops: the pod itself, a Job's progress, or data on the Node. Also records
    /// what the API server would refuse, which is the same whether the pod surges or not.
    fn record_losses(&mut self, leaver @ (pod, _): Leaver) {
        let model = self.world.model;
        for denial in model.denials_of_move(pod) {
            self.record(leaver, TroubleKind::Denied(denial));
        }
        let model_pod = &model.pods[pod];
        if model_pod.class.behavior != DrainBehavior::Drain || model_pod.trimmed.health.has_ended()
        {
            return;
        }
        match model.owner(pod) {
            None => self.record(leaver, TroubleKind::Lost),
            Some(owner) if owner.workload.kind == "Job" => {
                self.record(leaver, TroubleKind::RestartsJob)
            }
            Some(_) if !model_pod.trimmed.local_volumes.is_empty() => {
                self.record(leaver, TroubleKind::LosesLocalData)
            }
            Some(_) => {}
        }
    }

    /// Records the trouble, together with whether a surge would cure it.
    fn record_with_surge(
        &mut self,
        leaver @ (pod, _): Leaver,
        kind: TroubleKind,
        hold: Option<Hold>,
    ) {
        let has_room = self.has_room_for_a_copy(pod);
        self.push(
            leaver,
            kind,
            has_room && self.world.could_surge(pod, hold),
            !has_room,
        );
    }

    fn record(&mut self, leaver: Leaver, kind: TroubleKind) {
        self.push(leaver, kind, false, false);
    }

    fn push(
        &mut self,
        (pod, node): Leaver,
        kind: TroubleKind,
        has_room_to_surge: bool,
        lacks_room: bool,
    ) {
        let model = self.world.model;
        if model.is_placeholder(pod) && (kind.is_about_room() || kind == TroubleKind::Outage) {
            return;
        }
        // A pod can move to a Node that is drained later. Its own troubles were recorded when it left its first Node,
        // so on later ones only a lack of room and the end of its Job are news.
        if kind.is_about_room()
            || kind == TroubleKind::FailsJob
            || model.pods[pod].home == Some(node)
        {
            self.troubles.push(Trouble {
                pod,
                node,
                kind,
                is_certain: true,
                has_room_to_surge,
                lacks_room,
            });
        }
    }
}
