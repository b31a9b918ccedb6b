//! What follows when a pod stops: whether something replaces it, and where that replacement goes.

use std::collections::HashSet;
use std::mem;

use offramp_disruption::refusal::Refusal;
use offramp_kinds::capi::DrainBehavior;

use super::holds::Hold;
use super::scheduler::Fit;
use super::{Leaver, Run, check_work};
use crate::model::ModelPod;
use crate::world::Place;
use crate::{Lack, NodeId, PodId, Refused, Trouble, TroubleKind};

impl Run<'_, '_> {
    /// Takes the pod off its Node. Its replacement, if it gets one, waits for `schedule_evicted`.
    pub(super) fn stop(&mut self, leaver @ (pod, _): Leaver) {
        let model_pod = &self.world.model.pods[pod];
        let trimmed = model_pod.trimmed;
        let completes =
            model_pod.class.behavior == DrainBehavior::WaitCompleted && !trimmed.runs_for_ever;
        let is_replaced_already = trimmed.is_isolated || trimmed.health.has_ended();
        let moves = trimmed.owner.is_some() && !trimmed.belongs_to_node;
        if !moves || completes || is_replaced_already || self.fails_its_job(leaver) {
            self.world.put(pod, Place::Gone);
        } else {
            // The reason is a placeholder until `schedule` has looked for a Node.
            self.world.put(pod, Place::Replacing(Lack::OpenNode));
            self.evicted.push(leaver);
        }
    }

    /// Counts the pod against its Job, if it has one. A Job that fails stops its other pods too.
    fn fails_its_job(&mut self, leaver @ (pod, _): Leaver) -> bool {
        let model = self.world.model;
        let trimmed = model.pods[pod].trimmed;
        let Some((job, to_spare)) = trimmed.owner.zip(trimmed.evictions_to_spare) else {
            return false;
        };
        let failures = self.job_failures.entry(job).or_default();
        *failures += 1;
        if *failures <= to_spare {
            return false;
        }
        self.record(leaver, TroubleKind::FailsJob);
        for sibling in model.pods_of_job.get(&job).into_iter().flatten() {
            self.world.put(*sibling, Place::Gone);
        }
        true
    }

    /// Records a trouble if the replacement of a pod that has just been evicted could come back to the cordoned Node.
    /// One that has no other Node to go to is put back.
    pub(super) fn record_return(&mut self, (pod, node): Leaver) {
        let model = self.world.model;
        let model_pod = &model.pods[pod];
        if model_pod.goes_undrained || !self.world.waits_for_a_node(pod) {
            return;
        }
        let Some(is_certain) = self.would_return(pod, node) else {
            return;
        };
        if is_certain {
            self.world.put(pod, Place::Returned);
        }
        if !model_pod.is_left_if_it_returns && model_pod.home == Some(node) {
            self.troubles.push(Trouble {
                pod,
                node,
                kind: TroubleKind::KeepsReturning,
                is_certain,
                has_room_to_surge: false,
                lacks_room: false,
            });
        }
    }

    /// Records a trouble if earlier pods have left the budget for good, so that it would hold this one.
    pub(super) fn record_escape(&mut self, leaver @ (pod, node): Leaver) {
        let model = self.world.model;
        let is_first_move = model.pods[pod].home == Some(node) && !model.pods[pod].goes_undrained;
        let Some(id) = model
            .budget_that_loses(pod)
            .filter(|_| is_first_move && self.world.is_healthy(pod))
        else {
            return;
        };
        let (budget, escaped) = (model.budget(id), self.escaped.entry(id).or_default());
        let healthy = budget.healthy - *escaped;
        if *escaped == 0 || budget.allows_with(healthy) {
            *escaped += 1;
            return;
        }
        let refused = Refused {
            refusal: Refusal::Spent.at_rest(budget),
            budget: id,
            healthy,
            peer: None,
            lack: None,
        };
        self.record(leaver, TroubleKind::Refused(refused));
    }

    /// Records the Pending pods that tolerate the cordon, and fit on the Node now that it is empty.
    pub(super) fn record_arrivals(&mut self, node: NodeId) {
        let model = self.world.model;
        // Only the first play-through is asked about this.
        if self.scheduler.is_random() {
            return;
        }
        self.world.count_work(model.pending.past_cordons.len());
        for &pod in &model.pending.past_cordons {
            let holds_it = |it: ModelPod| {
                it.class.behavior != DrainBehavior::Skip
                    && !it.goes_undrained
                    && !it.is_left_if_it_returns
            };
            if self.world.waits_for_a_node(pod)
                && Fit::new(self.world, pod).despite_cordon(node).is_ok()
                && model.as_if_on(pod, node).is_some_and(holds_it)
            {
                self.troubles.push(Trouble {
                    pod,
                    node,
                    kind: TroubleKind::KeepsReturning,
                    is_certain: false,
                    has_room_to_surge: false,
                    lacks_room: false,
                });
            }
        }
    }

    /// Puts a pod that has been waiting on a Node.
    pub(super) fn admit(&mut self, pod: PodId, node: NodeId) {
        if self.world.places[pod] == Place::Unscheduled
            && let Some(owner) = self.world.model.pods[pod].trimmed.owner
        {
            *self.stand_ins.entry(owner).or_default() += 1;
        }
        self.world.put(pod, Place::On(node));
    }

    /// Whether a replica that was Pending from the start has found a Node instead of this one, so that the workload is no
    /// worse off. No replica stands in for one with volumes.
    pub(super) fn take_stand_in(&mut self, pod: PodId) -> bool {
        let trimmed = self.world.model.pods[pod].trimmed;
        let owner = trimmed.owner.filter(|_| trimmed.claims.is_empty());
        match owner.and_then(|it| self.stand_ins.get_mut(&it)) {
            None | Some(0) => false,
            Some(count) => {
                *count -= 1;
                true
            }
        }
    }

    /// None if it cannot return, and otherwise whether it must.
    fn would_return(&self, pod: PodId, node: NodeId) -> Option<bool> {
        let model = self.world.model;
        if let Some(name) = &model.needs(pod).node_name {
            return (name == model.node_name(node)).then_some(true);
        }
        if !model.tolerates_cordon(pod) {
            return None;
        }
        let fit = Fit::new(self.world, pod);
        let may_fit = |node| match fit.despite_cordon(node) {
            Ok(()) => true,
            Err(lack) => lack.ends_when_pods_move(),
        };
        let mut others = (0..model.nodes.len()).filter(|other| *other != node);
        may_fit(node).then(|| fit.despite_cordon(node).is_ok() && !others.any(may_fit))
    }

    /// Schedules the replacements of the pods that have stopped, and then those of the pods that they preempt.
    pub(super) fn schedule_evicted(&mut self) {
        let before = self.stranded.len();
        while !self.evicted.is_empty() {
            for leaver in mem::take(&mut self.evicted) {
                self.schedule(leaver);
            }
        }
        // A StatefulSet's pod may have come up before the one that it waits for.
        let mut fresh = self.stranded.split_off(before);
        let ordinal = |pod: PodId| self.world.model.pods[pod].trimmed.place_in_line;
        fresh.sort_by_key(|(pod, _)| ordinal(*pod));
        for leaver @ (pod, _) in fresh {
            match self.world.places[pod] {
                Place::Replacing(Lack::Predecessor) => self.schedule(leaver),
                _ => self.stranded.push(leaver),
            }
        }
        if !self.evicted.is_empty() {
            self.schedule_evicted();
        }
    }

    fn schedule(&mut self, leaver @ (pod, _): Leaver) {
        // `play` checks the limit again and fails, so it does not matter that this pod is not placed.
        if !self.world.waits_for_a_node(pod) || check_work(self.world).is_err() {
            return;
        }
        if let Err(lack) = self.place(leaver) {
            self.world.put(pod, Place::Replacing(lack));
            self.stranded.push(leaver);
            self.may_retry |= lack.ends_when_pods_move();
        }
    }

    /// Puts the pod on a Node, if need be in the place of pods of a lower priority. Their troubles are filed under the
    /// Node that this pod leaves.
    pub(super) fn place(&mut self, (pod, from): Leaver) -> Result<(), Lack> {
        let lack = match self.scheduler.find_node(self.world, pod) {
            Ok(node) => {
                self.world.put(pod, Place::On(node));
                return Ok(());
            }
            Err(lack @ Lack::Predecessor) => return Err(lack),
            Err(lack) => lack,
        };
        let preemption = self.scheduler.find_victims(self.world, pod).ok_or(lack)?;
        self.has_preempted = true;
        for victim in preemption.victims {
            // A Job that has failed took its other pods with it.
            if self.world.node_of(victim).is_some() {
                self.record((victim, from), TroubleKind::Preempted(pod));
                self.stop((victim, from));
            }
        }
        self.world.put(pod, Place::On(preemption.node));
        Ok(())
    }

    /// Whether a second copy of the pod would find a Node, at the cost of placeholders at most.
    pub(super) fn has_room_for_a_copy(&mut self, pod: PodId) -> bool {
        let model = self.world.model;
        self.scheduler.has_node_for(self.world, pod)
            || (self.scheduler.find_victims(self.world, pod))
                .is_some_and(|it| it.victims.iter().all(|it| model.is_placeholder(*it)))
    }

    /// Tries again to place the stranded replacements that share a budget with a held pod. Returns whether any of them
    /// found a Node.
    pub(super) fn retry_for(&mut self, held: &[(Leaver, Hold)]) -> bool {
        let model = self.world.model;
        let spent: HashSet<_> = held
            .iter()
            .flat_map(|((pod, _), _)| model.budgets_of(*pod))
            .collect();
        self.retry_stranded(|pod| model.budgets_of(pod).any(|budget| spent.contains(&budget)))
    }

    /// Tries again to place every pod that the moves of others may have let in, as the real scheduler does at moments
    /// that cannot be foreseen. Returns whether any found a Node.
    pub(super) fn retry_all(&mut self) -> bool {
        let mut has_placed = false;
        for pod in self.pending.clone() {
            if self.world.places[pod] == Place::Unscheduled
                && let Ok(node) = self.scheduler.find_node(self.world, pod)
            {
                self.admit(pod, node);
                has_placed = true;
            }
        }
        self.retry_stranded(|_| true) || has_placed
    }

    /// Tries again to place the stranded replacements that `is_wanted` picks, and returns whether any found a Node. One
    /// that is placed may satisfy another's affinity or spread, so this repeats until a pass places none.
    pub(super) fn retry_stranded(&mut self, is_wanted: impl Fn(PodId) -> bool) -> bool {
        let mut has_placed = false;
        while self.may_retry {
            let before = self.stranded.len();
            self.world.count_work(before);
            for leaver @ (pod, _) in mem::take(&mut self.stranded) {
                match self.world.places[pod] {
                    Place::Replacing(lack) if lack.ends_when_pods_move() && is_wanted(pod) => {
                        self.schedule(leaver)
                    }
                    _ => self.stranded.push(leaver),
                }
            }
            if self.stranded.len() == before {
                break;
            }
            has_placed = true;
            self.schedule_evicted();
        }
        has_placed
    }
}
