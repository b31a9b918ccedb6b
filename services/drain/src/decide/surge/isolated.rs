//! What becomes of an isolated pod: it waits, is evicted, or goes back to its ReplicaSet (an "undo").
//!
//! A ReplicaSet that gets a pod back may have one too many. It then deletes one, whatever the budget says, and picks
//! an unready one first. So an undo is free, meaning that it costs no serving pod, only while the replacement is
//! missing or unready. Once the replacement is Ready, the isolated pod is evicted instead where that is possible.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp_disruption::budget::BudgetRuling;
use offramp_disruption::deployment::replicas;
use offramp_disruption::pod;
use offramp_kinds::marks::surge::{self, Isolation, Undone};
use offramp_kinds::marks::withdrawal::Withdrawn;
use offramp_kinds::{creation_time, is_deleting, time};

use super::deployment_pods::{DeploymentPods, creation_failure, ready_since, why_unavailable};
use super::wanted::deployment_key;
use super::{Hindrance, PodChange, PodPatch, Remark, SurgeStep, SurgeWait, cannot, not_yet};
use crate::decide::{ReplyKind, Situation};

/// How long after an isolation a failure to create the replacement is put up with. A ReplicaSet tries again at once,
/// and a quota takes a moment to see that a pod has left.
const CREATION_PATIENCE: Duration = Duration::from_secs(2);
/// How often a surge is tried again when another Deployment's surge may have taken the quota's room.
const MAX_RETRIES: u32 = 2;
/// An eviction that was sent this often, with no effect, is not going to have one.
const MAX_EVICTIONS: u32 = 3;

struct Isolated<'a> {
    pod: &'a Arc<Pod>,
    mark: Isolation,
    pods: DeploymentPods<'a>,
}

impl Isolated<'_> {
    fn is_replaced(&self, counts: impl Fn(&Pod) -> bool) -> bool {
        self.pods.replaced(counts).0.contains(&pod::uid(self.pod))
    }

    fn is_replacement_missing(&self) -> bool {
        self.pods.behind(self.pod) < self.pods.missing()
    }

    /// The starting pod that is counted as this pod's replacement. From the back of the line, the isolated pods are
    /// matched first with the pods that are missing, and then with the starting ones, the newest first.
    fn starting_replacement(&self) -> Option<&Arc<Pod>> {
        let place = self
            .pods
            .behind(self.pod)
            .checked_sub(self.pods.missing())?;
        self.pods.starting().nth(place)
    }

    /// Whether a rollout has begun since the isolation. The pod's ReplicaSet is then no longer the current one, and
    /// may be scaled down or gone.
    fn is_rolled(&self) -> bool {
        self.pods.revision() != self.mark.revision
    }

    /// Whether the ReplicaSet could take this pod back, and those behind it in line, without deleting a Ready pod.
    fn is_undo_free(&self) -> bool {
        let is_sibling = |own: &Pod| own.labels().get(surge::HASH_LABEL) == Some(&self.mark.hash);
        let pods = &self.pods;
        let unready = pods
            .own
            .iter()
            .filter(|own| is_sibling(own) && !pod::is_ready(own));
        let missing = if self.is_rolled() { 0 } else { pods.missing() };
        pods.behind(self.pod) < missing + unready.count()
    }
}

impl Situation<'_> {
    fn isolated<'a>(&'a self, pod: &'a Arc<Pod>) -> Result<Isolated<'a>, Hindrance> {
        let Some(mark) = Isolation::of(pod) else {
            return cannot(format!("its annotation {} cannot be read", surge::ISOLATED));
        };
        let pods = self.deployment_pods(pod, self.deployment_of(pod)?)?;
        Ok(Isolated { pod, mark, pods })
    }

    pub(super) fn continue_surge(&self, pod: &Arc<Pod>) -> Result<SurgeStep, Hindrance> {
        if self.is_being_removed(pod) || pod::is_finished(pod) {
            return Ok(SurgeStep::Usual(Remark::None));
        }
        let isolated = self.isolated(pod)?;
        let pods = &isolated.pods;
        let is_held = self.is_held(pod);
        // No pod will ever come to satisfy the budget, and nobody wants this one either.
        if is_held && replicas(pods.deployment) == 0 {
            return self.undo(&isolated, "its Deployment was scaled to 0", None);
        }
        if !pod::is_ready(pod) || self.is_node_lost() {
            return cannot("it is no longer serving");
        }
        let awaits_replacement =
            isolated.is_replacement_missing() || isolated.starting_replacement().is_some();
        if !isolated.is_replaced(|own| pods.is_available(own)) || (is_held && awaits_replacement) {
            return self.await_replacement(&isolated);
        }
        self.check_budget_is_current(&isolated)?;
        Ok(SurgeStep::Usual(Remark::Replaced))
    }

    fn await_replacement(&self, isolated: &Isolated) -> Result<SurgeStep, Hindrance> {
        let pods = &isolated.pods;
        let waited = time::elapsed(isolated.mark.time, self.now);
        let replacement = isolated.starting_replacement();
        let failure = creation_failure(pods.deployment)
            .filter(|_| isolated.is_replacement_missing() && waited >= CREATION_PATIENCE);

        let earlier_undos =
            Undone::of(isolated.pod).map_or(0, |it| it.earlier_undos.saturating_add(1));

        // While its replacement cannot be created, an isolated pod is waiting for nothing. So that failure is not
        // given the whole timeout.
        let (why, retry_alone) = if let Some(words) = failure {
            let (stopping, neighbours) = self.users_of_quota(isolated.pod, pods)?;
            let had_company = pods.missing() < pods.isolated.len() || stopping > 0;
            let why = format!("its replacement cannot be created: {words}");
            // Drains of two Nodes may both take the room that a neighbour frees, so that is tried more than once.
            (
                why,
                (had_company && earlier_undos == 0)
                    || (neighbours > 0 && earlier_undos < MAX_RETRIES),
            )
        } else if self.is_timed_out(isolated) {
            let timeout = time::brief(self.policy.surge.timeout);
            let state = why_unavailable(replacement.map(|it| &**it));
            (format!("after {timeout} its replacement {state}"), false)
        } else {
            return not_yet(SurgeWait::Replacement(replacement.cloned()));
        };
        if !isolated.is_undo_free() {
            return cannot(why);
        }
        let mark = Undone {
            time: self.now,
            why: offramp::text::clip(&why, Undone::MAX_WHY_BYTES),
            retry_alone,
            earlier_undos,
        };
        self.undo(isolated, &why, Some(mark))
    }

    /// Another drain can take the slot that a replacement has opened in the budget, and the pod then waits for that
    /// drain's replacement. Replacements evidently do come, so the timeout starts again with each.
    fn is_timed_out(&self, isolated: &Isolated) -> bool {
        let replacement = isolated.starting_replacement();
        let has_one_come = isolated
            .pods
            .own
            .iter()
            .any(|own| ready_since(own) > Some(isolated.mark.time));
        let since = match replacement {
            Some(replacement) if pod::is_ready(replacement) => return false,
            Some(replacement) if has_one_come => {
                creation_time(&**replacement).max(Some(isolated.mark.time))
            }
            None if has_one_come => return false,
            _ => Some(isolated.mark.time),
        };
        since.is_some_and(|since| time::elapsed(since, self.now) >= self.policy.surge.timeout)
    }

    fn undo(
        &self,
        isolated: &Isolated,
        why: &str,
        mark: Option<Undone>,
    ) -> Result<SurgeStep, Hindrance> {
        if let Some(refusal) = self.memory.surges.refusal_to_undo(isolated.pod) {
            return cannot(refusal);
        }
        let (hash, why) = (isolated.mark.hash.clone(), why.to_owned());
        Ok(SurgeStep::Patch(PodPatch {
            pod: isolated.pod.clone(),
            deployment: isolated.pods.deployment.clone(),
            change: PodChange::Undo { hash, why, mark },
        }))
    }

    /// A budget's controller counts a new pod a moment after the watch shows it, and until then its refusal is out of
    /// date. So this waits for that controller if the Ready pods in the observation would satisfy the budget.
    fn check_budget_is_current(&self, isolated: &Isolated) -> Result<(), Hindrance> {
        let BudgetRuling::Refused(budget) = self.budget_ruling(isolated.pod) else {
            return Ok(());
        };
        let pods = &isolated.pods;
        let members = pods.isolated.iter().map(|(pod, _)| pod).chain(&pods.own);
        let healthy = members.filter(|pod| pod::is_ready(pod) && budget.selects(pod));
        let would_allow =
            i32::try_from(healthy.count()).is_ok_and(|healthy| healthy > budget.desired);
        let is_countable = budget.sync_error.is_none() && replicas(pods.deployment) > 0;
        match would_allow && is_countable {
            true => not_yet(SurgeWait::Controller(budget.object.clone())),
            false => Ok(()),
        }
    }

    /// Ends a surge without waiting for the replacement, because the drain is given up or may not evict the pod.
    /// `Usual` means that it is evicted, and `Cannot` that it stays isolated.
    pub(in crate::decide) fn end_surge(
        &self,
        pod: &Arc<Pod>,
        may_evict: bool,
    ) -> Result<SurgeStep, Hindrance> {
        match self.control_first(pod, &[]) {
            Some(SurgeStep::Patch(patch)) if pod::uid(&patch.pod) != pod::uid(pod) => {}
            Some(step) => return Ok(step),
            None => {}
        }
        if let Some(mark) = Withdrawn::of(pod) {
            return self.continue_withdrawal(pod, mark, may_evict);
        }
        let may_evict = may_evict && !self.has_eviction_failed(pod);
        if may_evict && (self.is_being_removed(pod) || pod::is_finished(pod)) {
            return Ok(SurgeStep::Usual(Remark::None));
        }
        if pod::is_finished(pod) {
            return cannot("it has finished, and may not be evicted");
        }
        let isolated = self.isolated(pod)?;
        let is_replaced = isolated.is_replaced(pod::is_ready);
        let undo_has_a_cost = !isolated.is_undo_free() && replicas(isolated.pods.deployment) > 0;
        // The rollout would have taken this pod by now, if it had known of it.
        let is_outdated = isolated.is_rolled() && undo_has_a_cost;
        if may_evict && (is_replaced || is_outdated) {
            if !self.is_held(pod) {
                let remark = is_replaced.then_some(Remark::Replaced);
                return Ok(SurgeStep::Usual(remark.unwrap_or(Remark::None)));
            }
            self.check_budget_is_current(&isolated)?;
        }
        if is_outdated {
            return cannot("its Deployment has rolled on, and it may not be evicted now");
        }
        if pod::is_ready(pod) && undo_has_a_cost && !self.can_spare_surplus(&isolated) {
            // A withdrawn pod that has just got its labels back is new to its budget too.
            self.check_budget_is_current(&isolated)?;
            return cannot("its budget can spare neither it nor its replacement");
        }
        self.undo(&isolated, "the drain did not go on with it", None)
    }

    /// A ReplicaSet deletes its surplus without asking a budget, and several pods go back at once. So the budget must
    /// have room for this Deployment's whole surplus, and for each pod that another has isolated on this Node.
    fn can_spare_surplus(&self, isolated: &Isolated) -> bool {
        let with_slot = self.budget_with_slot(isolated.pod);
        let budget = match (with_slot, self.budget_ruling(isolated.pod)) {
            (Some(budget), _) | (_, BudgetRuling::Allowed(budget)) => budget,
            (_, BudgetRuling::Free) => return true,
            (_, BudgetRuling::Refused(_) | BudgetRuling::Ambiguous(_)) => return false,
        };
        let of_others = self.observed.pods.iter().filter(|it| {
            surge::is_isolated(it)
                && !is_deleting(&***it)
                && budget.selects(it)
                && deployment_key(it) != deployment_key(isolated.pod)
        });
        let surplus = isolated.pods.surplus() + of_others.count();
        usize::try_from(budget.allowed)
            .is_ok_and(|allowed| allowed + usize::from(with_slot.is_some()) >= surplus)
    }

    pub(super) fn has_eviction_failed(&self, pod: &Pod) -> bool {
        let requests = self.memory.requests_for(pod);
        let last = requests.last.as_ref();
        let last = last.filter(|last| !last.was_signal && requests.under_way.is_none());
        last.is_some_and(|last| match last.reply.kind {
            ReplyKind::Forbidden | ReplyKind::Denied | ReplyKind::Deferred => true,
            _ => requests.replies >= MAX_EVICTIONS,
        })
    }
}
