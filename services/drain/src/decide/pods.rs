//! Which pods are sent a request now, and what every pod that remains waits for.
//!
//! Only the lowest order group is drained, unless the Node is being fenced. A pod has one request at a time, and no
//! more evictions draw on a budget than it allows. A pod is deleted only by fencing or to meet a hard deadline, and
//! in the second case only after an eviction of it has got as far as the webhooks.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use offramp::drain::v1::RemovalMethod;
use offramp_disruption::budget::BudgetRuling;
use offramp_disruption::class::{self, Basis, Class};
use offramp_disruption::pod;
use offramp_kinds::capi::DrainBehavior;
use offramp_kinds::marks::surge;
use offramp_kinds::node::NodeExt;
use offramp_kinds::{deletion_time, is_deleting, reference, time};

use super::classes::ClassifiedPod;
use super::deadline::Deadlines;
use super::stop_last::asks_to_stop_last;
use super::{Decision, PodRemoval, ReplyKind, Situation, Wait, granted_grace, is_used_up};

/// In seconds.
const LOST_NODE_GRACE: u32 = 1;
/// Some operators move a pod only once somebody has tried to evict it, so a pod that its budget holds is sent an
/// eviction every `SIGNAL_INTERVAL` all the same. The first goes two seconds early, so that it arrives within that
/// interval over a slow link too.
const FIRST_SIGNAL_AFTER: Duration = Duration::from_secs(18);
const SIGNAL_INTERVAL: Duration = Duration::from_secs(20);
/// From the end of a pod's grace period. The answer is then known by the time that the pod counts as stuck.
const FIRST_TRIAL_AFTER: Duration = Duration::from_secs(20);

impl Situation<'_> {
    pub(super) fn decide_pods(&self, classified: &[ClassifiedPod]) -> Decision {
        let is_due = |class: &Class| class.behavior != DrainBehavior::Skip;
        let mut due: Vec<_> = classified.iter().filter(|it| is_due(&it.1)).collect();
        let is_out_of_time = is_used_up(self.policy.drain_timeout, self.memory.evicting_time);
        let gives_up = self.gives_up();
        let left = classified.iter().filter(|(_, class)| {
            matches!(class.basis, Basis::Finished | Basis::Returned) || (gives_up && is_due(class))
        });
        let mut decision = Decision {
            pods_left: left.map(|(pod, _)| reference(&**pod)).collect(),
            pods_timed_out: is_out_of_time && !due.is_empty(),
            ..Decision::default()
        };
        if gives_up {
            due.clear();
        }

        let deadlines = Deadlines::new(self, &due);
        let first = due.iter().map(|it| it.1.order).min().unwrap_or_default();
        for entry in due {
            let (pod, class) = entry;
            // The pods of an instance that is off have all stopped already, so their order no longer matters.
            let (removal, wait) = if self.is_fencing() {
                self.fence(pod)
            } else if class.order == first {
                decision.first_group.push(reference(&**pod));
                self.drain_or_surge(entry, &deadlines, &mut decision)
            } else if is_deleting(&**pod) {
                (None, Wait::Terminating)
            } else {
                let own = class.order;
                (None, Wait::EarlierGroup { own, first })
            };
            if let (Wait::Budget(_) | Wait::SeveralBudgets(_), Some(due)) =
                (&wait, deadlines.delete_time(entry))
            {
                decision
                    .delete_times
                    .insert(reference(&**pod).to_string(), due);
            }
            decision.waits.push((pod.clone(), wait));
            decision.removals.extend(removal);
        }
        // Isolated pods must not be left behind, so end the surge of each one that this drain will not remove.
        for (pod, class) in classified {
            // A pod that the selector leaves out may be another drain's.
            let is_left = class.basis != Basis::NotSelected
                && (gives_up || class.behavior != DrainBehavior::Drain);
            if is_left && surge::is_isolated(pod) && !is_deleting(&**pod) {
                self.wind_up(pod, class, &mut decision);
            }
        }
        decision
            .patches
            .retain(|patch| self.memory.surges.may_patch(&patch.pod, self.now));
        decision.removals.retain(|removal| self.may_send(removal));
        self.keep_within_budgets(&mut decision.removals);
        decision
    }

    /// A pod goes when its kubelet deletes it. If a working kubelet has not, only a dry run can show that admission refuses.
    pub(crate) fn trials(&self, waits: &[(Arc<Pod>, Wait)]) -> Vec<Arc<Pod>> {
        let is_due = |pod: &Pod| {
            let is_late = |end| time::elapsed(end, self.now) >= FIRST_TRIAL_AFTER;
            deletion_time(pod).is_some_and(is_late)
                && !granted_grace(pod).is_zero()
                && self.observed.node.is_ready()
                && self.memory.may_try_deletion(pod, self.now)
        };
        let due = waits
            .iter()
            .filter(|(pod, wait)| matches!(wait, Wait::Terminating) && is_due(pod));
        due.map(|(pod, _)| pod.clone()).collect()
    }

    /// Drops the evictions that their budgets have no room for, beside those under way.
    ///
    /// The pod whose last answer is oldest goes first, or a few that a webhook refuses would take every turn. Among
    /// equals an isolated pod goes first, because it was its replacement that made room in the budget.
    pub(super) fn keep_within_budgets(&self, removals: &mut Vec<PodRemoval>) {
        removals.sort_by_key(|removal| {
            let last_answered = self.memory.last_answer(&removal.pod).map(|last| last.time);
            (last_answered, !surge::is_isolated(&removal.pod))
        });
        let requests = self.memory.requests.values();
        let mut drawn: Vec<_> = requests.filter_map(|it| it.draws_on.clone()).collect();
        removals.retain(|removal| {
            let Some(object) = removal.budget_drawn_on() else {
                return true;
            };
            drawn.push(object.clone());
            let needed = drawn.iter().filter(|it| *it == object).count();
            let mut own = self
                .observed
                .budgets
                .iter()
                .filter(|it| it.object == *object);
            own.any(|it| usize::try_from(it.allowed).is_ok_and(|allowed| needed <= allowed))
        });
    }

    /// What would stand in the way of this pod if its turn came now.
    pub(crate) fn first_obstacle(&self, (pod, class): &ClassifiedPod) -> Option<Wait> {
        match class.behavior {
            DrainBehavior::Skip => None,
            _ if is_deleting(&**pod) => Some(Wait::Terminating),
            DrainBehavior::WaitCompleted => Some(Wait::Completion(class.basis.clone())),
            DrainBehavior::Drain => {
                self.missing_consent(pod)
                    .or_else(|| match self.budget_ruling(pod) {
                        BudgetRuling::Free | BudgetRuling::Allowed(_) => None,
                        BudgetRuling::Refused(budget) => Some(Wait::Budget(budget.clone())),
                        BudgetRuling::Ambiguous(budgets) => Some(Wait::SeveralBudgets(
                            budgets.iter().map(|budget| budget.object.clone()).collect(),
                        )),
                    })
            }
        }
    }

    fn missing_consent(&self, pod: &Pod) -> Option<Wait> {
        // Some controllers answer an eviction by taking the pod from its owner, and delete it later. The watch can
        // show that before the answer has come. So a pod that has been sent a request is not checked again.
        let requests = self.memory.requests_for(pod);
        if requests.under_way.is_some() || requests.last.is_some() {
            return None;
        }
        // The drain that isolated a pod had consent to evict it, and a pod that is stopped last has asked for that.
        if surge::is_isolated(pod) || asks_to_stop_last(pod) {
            return None;
        }
        if !self.policy.allow_pods_without_controller
            && class::is_lost_for_good(pod, &self.observed.surroundings)
        {
            return Some(Wait::NoController);
        }
        let loses_data = !pod::is_finished(pod) && !pod::empty_dirs(pod).is_empty();
        (loses_data && !self.policy.allow_local_data_loss).then_some(Wait::LocalData)
    }

    fn fence(&self, pod: &Arc<Pod>) -> (Option<PodRemoval>, Wait) {
        if pod.metadata.deletion_grace_period_seconds == Some(0) {
            return (None, Wait::Terminating);
        }
        let deletion = self.removal(pod, RemovalMethod::Fenced, Some(0));
        match self.missing_consent(pod).filter(|_| !is_deleting(&**pod)) {
            Some(wait) => (None, wait),
            None => (Some(deletion), Wait::Request),
        }
    }

    pub(super) fn drain(
        &self,
        entry: &ClassifiedPod,
        deadlines: &Deadlines,
    ) -> (Option<PodRemoval>, Wait) {
        let (pod, class) = entry;
        let mut removal = self.eviction(pod);
        if let Some(cut) = deadlines.cut_grace(entry) {
            (removal.grace, removal.is_cut_by_deadline) = (Some(cut), true);
        }
        let looping = self
            .returns_in_a_loop(pod)
            .map(|times| Wait::Returning(Some(times)));

        let Some(obstacle) = self.first_obstacle(entry) else {
            if !deadlines.is_pressing(entry)
                && let Some(wait) = self.reason_to_hesitate(pod)
            {
                return (None, wait);
            }
            let removal = (!self.is_paused_in_a_loop(pod)).then_some(removal);
            return (removal, looping.unwrap_or(Wait::Request));
        };
        let held_by = match &obstacle {
            Wait::Budget(budget) => vec![budget.object.clone()],
            Wait::SeveralBudgets(budgets) => budgets.clone(),
            Wait::Terminating => {
                let cut = self
                    .grace_cut(pod)
                    .filter(|_| class.behavior == DrainBehavior::Drain);
                return (cut, looping.unwrap_or(obstacle));
            }
            _ => return (None, obstacle),
        };

        let is_overdue = deadlines.is_overdue(entry);
        if is_overdue && self.memory.requests_for(pod).reached_webhooks {
            (removal.method, removal.budgets) = (RemovalMethod::BudgetOverridden, held_by);
        } else if is_overdue || self.is_signal_due(pod) {
            removal.is_signal = true;
        } else {
            return (None, obstacle);
        }
        (Some(removal), obstacle)
    }

    fn reason_to_hesitate(&self, pod: &Pod) -> Option<Wait> {
        if self.memory.was_node_silent_at_start() && !self.is_node_lost() {
            Some(Wait::SilentNode)
        } else {
            self.has_just_raced_cordon(pod).then_some(Wait::RacedCordon)
        }
    }

    /// A second eviction, which ends a running grace period. A pod that is cut off from the API server can still be
    /// doing its last work, so that takes a far longer silence than a lost Node does.
    fn grace_cut(&self, pod: &Arc<Pod>) -> Option<PodRemoval> {
        let granted = granted_grace(pod).as_secs();
        let is_running = granted > LOST_NODE_GRACE.into() && deletion_time(&**pod) > Some(self.now);
        let cut = || self.removal(pod, RemovalMethod::GraceCut, Some(LOST_NODE_GRACE));
        (is_running && self.memory.is_node_long_silent(self.now)).then(cut)
    }

    /// The grace period that this drain asks for, before a hard deadline shortens it. None leaves each pod its own.
    ///
    /// A Node that was already silent when its drain began is probably dead, and Cluster API treats it so too. One that
    /// falls silent in mid-drain was working a moment ago, so its pods keep their grace until the silence is long.
    pub(super) fn own_grace(&self) -> Option<u32> {
        let was_dead_at_start = self.memory.was_node_silent_at_start() && self.is_node_lost();
        match was_dead_at_start || self.memory.is_node_long_silent(self.now) {
            true => Some(LOST_NODE_GRACE),
            false => self.policy.grace_period,
        }
    }

    pub(super) fn eviction(&self, pod: &Arc<Pod>) -> PodRemoval {
        let mut eviction = self.removal(pod, RemovalMethod::Evicted, self.own_grace());
        if let BudgetRuling::Allowed(budget) = self.budget_ruling(pod) {
            eviction.budgets.push(budget.object.clone());
        }
        eviction
    }

    fn is_signal_due(&self, pod: &Pod) -> bool {
        let last = self.memory.last_answer(pod).map(|last| last.time);
        match last.or(self.memory.earlier_signal) {
            Some(last) => time::elapsed(last, self.now) >= SIGNAL_INTERVAL,
            None => {
                self.is_held_for_good(pod)
                    || time::elapsed(self.memory.work_start, self.now) >= FIRST_SIGNAL_AFTER
            }
        }
    }

    fn removal(&self, pod: &Arc<Pod>, method: RemovalMethod, grace: Option<u32>) -> PodRemoval {
        PodRemoval {
            pod: pod.clone(),
            method,
            grace,
            is_cut_by_deadline: false,
            budgets: Vec::new(),
            is_signal: false,
            returned_as: self.returned_as(pod).filter(|_| !is_deleting(&**pod)),
            why_no_surge: None,
            withdrawal: None,
            traffic: None,
        }
    }

    pub(super) fn may_send(&self, removal: &PodRemoval) -> bool {
        let requests = self.memory.requests_for(&removal.pod);
        if requests.under_way.is_some() {
            return false;
        }
        let Some(last) = requests.last.as_ref().filter(|it| self.now < it.repeat_at) else {
            return true;
        };
        match (last.reply.kind, removal.method) {
            // An accepted eviction spends the budget before the watch shows the pod leaving. The pod then looks held,
            // but must not be deleted for that.
            (ReplyKind::Accepted, RemovalMethod::BudgetOverridden) => false,
            // The refusal of a signal was expected, so it does not delay a request that is meant to succeed.
            (ReplyKind::HeldByBudget, _) if last.was_signal && !removal.is_signal => true,
            _ => last.method != removal.method,
        }
    }
}
