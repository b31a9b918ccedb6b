//! Which pods are sent a request now, and what every pod that remains waits for.
//!
//! Only the lowest order group is drained, unless the Node is being fenced. A pod has one request at a time, and no
//! more evictions draw on a budget than it allows. A pod is deleted only by fencing or to meet a hard deadline, and
//! in the second case only after an eviction of it has got as far as the webhooks.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use offramp::ObjectRef;
use offramp::drain::v1::RemovalMethod;
use offramp_disruption::budget::{self, BudgetRuling};
use offramp_disruption::class::{self, Basis, Class};
use offramp_disruption::pod;
use offramp_kinds::capi::DrainBehavior;
use offramp_kinds::marks::surge;
use offramp_kinds::{deletion_time, is_deleting, reference, time};

use super::classes::ClassifiedPod;
use super::deadline::Deadlines;
use super::{Decision, PodRemoval, Situation, Wait};
use crate::decide::ReplyKind;

/// The grace period, in seconds, for the pods of a lost Node.
const LOST_NODE_GRACE: u32 = 1;
/// Some operators move a pod only once somebody has tried to evict it, so a pod that its budget holds is sent an
/// eviction every `SIGNAL_INTERVAL` all the same. The first goes two seconds early, so that it arrives within that
/// interval over a slow link too.
const FIRST_SIGNAL_AFTER: Duration = Duration::from_secs(18);
const SIGNAL_INTERVAL: Duration = Duration::from_secs(20);

impl Situation<'_> {
    pub(super) fn decide_pods(&self, classified: &[ClassifiedPod]) -> Decision {
        let is_due = |class: &Class| class.behavior != DrainBehavior::Skip;
        let mut due: Vec<&ClassifiedPod> = classified
            .iter()
            .filter(|(_, class)| is_due(class))
            .collect();
        let is_out_of_time = self
            .policy
            .drain_timeout
            .is_some_and(|limit| self.memory.evicting_time >= limit);
        let gives_up = self.policy.leave_remaining_pods || is_out_of_time;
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
        let first_group = due
            .iter()
            .map(|(_, class)| class.order)
            .min()
            .unwrap_or_default();
        for entry in due {
            let (pod, class) = entry;
            // The pods of an instance that is off have all stopped already, so their order no longer matters.
            let (removal, wait) = if self.is_fencing() {
                self.fence(pod)
            } else if class.order == first_group {
                self.drain_or_surge(entry, &deadlines, &mut decision)
            } else if is_deleting(&**pod) {
                (None, Wait::Terminating)
            } else {
                let (own, first) = (class.order, first_group);
                (None, Wait::EarlierGroup { own, first })
            };
            decision.waits.push((pod.clone(), wait));
            decision
                .removals
                .extend(removal.filter(|removal| self.may_send(removal)));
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
        self.keep_within_budgets(&mut decision.removals);
        decision
    }

    /// Drops the evictions that their budgets have no room for.
    ///
    /// The pod whose last answer is oldest goes first, or a few that a webhook refuses would take every turn. Among
    /// equals an isolated pod goes first, because it was its replacement that made room in the budget.
    fn keep_within_budgets(&self, removals: &mut Vec<PodRemoval>) {
        removals.sort_by_key(|removal| {
            let last_answered = self.memory.last_answer(&removal.pod).map(|last| last.time);
            (last_answered, !surge::is_isolated(&removal.pod))
        });
        let mut allowances = self.allowances();
        removals.retain(|removal| {
            let Some(budget) = removal.budget_drawn_on() else {
                return true;
            };
            let left = allowances.entry(budget.to_string()).or_default();
            *left -= 1;
            *left >= 0
        });
    }

    /// What each budget allows, less the evictions that are under way.
    fn allowances(&self) -> BTreeMap<String, i32> {
        let budgets = self.observed.budgets.iter();
        let mut allowances: BTreeMap<_, _> = budgets
            .map(|budget| (budget.object.to_string(), budget.allowed))
            .collect();
        let under_way = self
            .memory
            .requests
            .values()
            .filter_map(|requests| requests.under_way.as_ref());
        for budget in under_way.filter_map(|request| request.budget_drawn_on.as_ref()) {
            allowances
                .entry(budget.clone())
                .and_modify(|left| *left -= 1);
        }
        allowances
    }

    /// What would stand in the way of this pod if its turn came now.
    pub(crate) fn first_obstacle(&self, (pod, class): &ClassifiedPod) -> Option<Wait> {
        match class.behavior {
            DrainBehavior::Skip => None,
            _ if is_deleting(&**pod) => Some(Wait::Terminating),
            DrainBehavior::WaitCompleted => Some(Wait::Completion(class.clone())),
            DrainBehavior::Drain => self.missing_consent(pod).or_else(|| {
                match budget::ruling(pod, &self.observed.budgets) {
                    BudgetRuling::Free | BudgetRuling::Allowed(_) => None,
                    BudgetRuling::Refused(budget) => Some(Wait::Budget(budget.clone())),
                    BudgetRuling::Ambiguous(budgets) => Some(Wait::SeveralBudgets(
                        budgets.iter().map(|budget| budget.object.clone()).collect(),
                    )),
                }
            }),
        }
    }

    /// The wait for a pod whose removal would lose something that the request has not agreed to lose: the pod itself,
    /// if nothing recreates it, or its emptyDir data.
    fn missing_consent(&self, pod: &Pod) -> Option<Wait> {
        // Some controllers answer an eviction by taking the pod from its owner, and delete it later. The watch can
        // show that before the answer has come. So a pod that has been sent a request is not checked again.
        let requests = self.memory.requests_for(pod);
        if requests.is_some_and(|it| it.under_way.is_some() || it.last.is_some()) {
            return None;
        }
        // The drain that isolated the pod had consent to evict it.
        if surge::is_isolated(pod) {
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
        match self.missing_consent(pod).filter(|_| !is_deleting(&**pod)) {
            Some(wait) => (None, wait),
            None => (
                Some(self.removal(pod, RemovalMethod::Fenced, Some(0), Vec::new())),
                Wait::Request,
            ),
        }
    }

    /// The ordinary drain of one pod whose turn it is: the request that is due, if any, and what the pod waits for.
    pub(super) fn drain(
        &self,
        entry: &ClassifiedPod,
        deadlines: &Deadlines,
    ) -> (Option<PodRemoval>, Wait) {
        let (pod, class) = entry;
        let cut_grace = deadlines.cut_grace(entry);
        let request = |method, budgets| PodRemoval {
            is_cut_by_deadline: cut_grace.is_some(),
            ..self.removal(pod, method, cut_grace.or(self.own_grace()), budgets)
        };
        let eviction = |budgets| request(RemovalMethod::Evicted, budgets);
        let looping = self.returns_in_a_loop(pod).map(Wait::Returning);

        let Some(obstacle) = self.first_obstacle(entry) else {
            if !deadlines.is_pressing(entry)
                && let Some(wait) = self.reason_to_hesitate(pod)
            {
                return (None, wait);
            }
            return (
                (!self.is_paused_in_a_loop(pod)).then(|| eviction(self.budget_drawn_on(pod))),
                looping.unwrap_or(Wait::Request),
            );
        };
        let (held_by, is_held_for_good) = match &obstacle {
            Wait::Budget(budget) => (vec![budget.object.clone()], budget.never_allows()),
            Wait::SeveralBudgets(budgets) => (budgets.clone(), true),
            Wait::Terminating => {
                let cut = self
                    .grace_cut(pod)
                    .filter(|_| class.behavior == DrainBehavior::Drain);
                return (cut, looping.unwrap_or(obstacle));
            }
            _ => return (None, obstacle),
        };

        let is_overdue = deadlines.is_overdue(entry);
        let signal = PodRemoval {
            is_signal: true,
            ..eviction(Vec::new())
        };
        let removal = if is_overdue && self.has_reached_webhooks(pod) {
            Some(request(RemovalMethod::BudgetOverridden, held_by))
        } else if is_overdue || self.is_signal_due(pod, is_held_for_good) {
            Some(signal)
        } else {
            None
        };
        (removal, obstacle)
    }

    /// A wait of a few seconds before the first request for a pod that nothing holds.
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
        let granted = pod.metadata.deletion_grace_period_seconds.unwrap_or(0);
        let is_running = granted > LOST_NODE_GRACE.into() && deletion_time(&**pod) > Some(self.now);
        (is_running && self.memory.is_node_long_silent(self.now)).then(|| {
            self.removal(
                pod,
                RemovalMethod::GraceCut,
                Some(LOST_NODE_GRACE),
                Vec::new(),
            )
        })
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

    pub(super) fn budget_drawn_on(&self, pod: &Pod) -> Vec<ObjectRef> {
        match budget::ruling(pod, &self.observed.budgets) {
            BudgetRuling::Allowed(budget) => vec![budget.object.clone()],
            _ => Vec::new(),
        }
    }

    fn has_reached_webhooks(&self, pod: &Pod) -> bool {
        self.memory
            .requests_for(pod)
            .is_some_and(|requests| requests.reached_webhooks)
    }

    fn is_signal_due(&self, pod: &Pod, is_held_for_good: bool) -> bool {
        let last = self
            .memory
            .last_answer(pod)
            .map(|last| last.time)
            .or(self.memory.earlier_signal);
        match last {
            Some(last) => time::elapsed(last, self.now) >= SIGNAL_INTERVAL,
            None => {
                is_held_for_good
                    || time::elapsed(self.memory.work_start, self.now) >= FIRST_SIGNAL_AFTER
            }
        }
    }

    pub(super) fn removal(
        &self,
        pod: &Arc<Pod>,
        method: RemovalMethod,
        grace: Option<u32>,
        budgets: Vec<ObjectRef>,
    ) -> PodRemoval {
        PodRemoval {
            pod: pod.clone(),
            method,
            grace,
            is_cut_by_deadline: false,
            budgets,
            is_signal: false,
            returned_as: self.returned_as(pod).filter(|_| !is_deleting(&**pod)),
            why_no_surge: None,
        }
    }

    /// A pod has one request at a time, and the same request is repeated only after a pause.
    pub(super) fn may_send(&self, removal: &PodRemoval) -> bool {
        let Some(requests) = self.memory.requests_for(&removal.pod) else {
            return true;
        };
        if requests.under_way.is_some() {
            return false;
        }
        let Some(last) = requests
            .last
            .as_ref()
            .filter(|last| self.now < last.repeat_at)
        else {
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
