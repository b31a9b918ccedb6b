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
use offramp_kinds::{creation_time, is_deleting, time};

use super::deployment_pods::{DeploymentPods, ready_since, why_unavailable};
use super::wanted::deployment_key;
use super::{Hindrance, PodChange, PodPatch, Remark, SurgeStep, SurgeWait, cannot};
use crate::decide::{ReplyKind, Situation};

/// How long after an isolation a failure to create the replacement is put up with. A ReplicaSet tries again at once,
/// and a quota takes a moment to see that a pod has left.
const CREATION_PATIENCE: Duration = Duration::from_secs(2);
/// An eviction that was sent this often, with no effect, is not going to have one.
const MAX_EVICTIONS: u32 = 3;

/// What is done with an isolated pod that cannot wait any longer.
pub(crate) enum SurgeEnding {
    Evict(Remark),
    Patch(PodPatch),
    Wait(SurgeWait),
    /// It stays isolated, for this reason.
    Stranded(String),
}

/// An isolated pod, among the others of its Deployment.
struct Isolated<'a> {
    pod: &'a Arc<Pod>,
    mark: Isolation,
    deployment_pods: DeploymentPods<'a>,
}

impl Isolated<'_> {
    fn is_replaced(&self, counts: impl Fn(&Pod) -> bool) -> bool {
        self.deployment_pods
            .replaced(counts)
            .0
            .contains(&pod::uid(self.pod))
    }

    fn is_replacement_missing(&self) -> bool {
        self.deployment_pods.behind(self.pod) < self.deployment_pods.missing()
    }

    /// The starting pod that is counted as this pod's replacement. From the back of the line, the isolated pods are
    /// matched first with the pods that are missing, and then with the starting ones, the newest first.
    fn starting_replacement(&self) -> Option<&Arc<Pod>> {
        let place = self
            .deployment_pods
            .behind(self.pod)
            .checked_sub(self.deployment_pods.missing())?;
        self.deployment_pods.starting().nth(place)
    }

    /// Whether a rollout has begun since the isolation. The pod's ReplicaSet is then no longer the current one, and
    /// may be scaled down or gone.
    fn is_rolled(&self) -> bool {
        self.deployment_pods.revision() != self.mark.revision
    }

    /// Whether the ReplicaSet could take this pod back, and those behind it in line, without deleting a Ready pod.
    fn is_undo_free(&self) -> bool {
        let is_sibling = |own: &Pod| own.labels().get(surge::HASH_LABEL) == Some(&self.mark.hash);
        let unready = self
            .deployment_pods
            .own
            .iter()
            .filter(|own| is_sibling(own) && !pod::is_ready(own));
        let missing = if self.is_rolled() {
            0
        } else {
            self.deployment_pods.missing()
        };
        self.deployment_pods.behind(self.pod) < missing + unready.count()
    }

    fn undo(&self, why: String, mark: Option<Undone>) -> PodPatch {
        PodPatch {
            pod: self.pod.clone(),
            deployment: self.deployment_pods.deployment.clone(),
            change: PodChange::Undo {
                hash: self.mark.hash.clone(),
                why,
                mark,
            },
        }
    }
}

impl Situation<'_> {
    fn isolated<'a>(&'a self, pod: &'a Arc<Pod>) -> Result<Isolated<'a>, Hindrance> {
        let Some(mark) = Isolation::of(pod) else {
            return cannot(format!("its annotation {} cannot be read", surge::ISOLATED));
        };
        let deployment_pods = self.deployment_pods(pod, self.deployment_of(pod)?)?;
        Ok(Isolated {
            pod,
            mark,
            deployment_pods,
        })
    }

    /// The next step for an isolated pod in a drain that goes on.
    pub(super) fn continue_surge(&self, pod: &Arc<Pod>) -> Result<SurgeStep, Hindrance> {
        if self.is_being_removed(pod) || pod::is_finished(pod) {
            return Ok(SurgeStep::Usual(Remark::None));
        }
        let isolated = self.isolated(pod)?;
        let deployment_pods = &isolated.deployment_pods;
        let is_held = self.is_held(pod);
        // No pod will ever come to satisfy the budget, and nobody wants this one either.
        if is_held && replicas(deployment_pods.deployment) == 0 {
            return self.undo_unless_refused(
                isolated.undo("its Deployment was scaled to 0".to_owned(), None),
            );
        }
        if !pod::is_ready(pod) || self.is_node_lost() {
            return cannot("it is no longer serving");
        }
        let awaits_replacement =
            isolated.is_replacement_missing() || isolated.starting_replacement().is_some();
        if !isolated.is_replaced(|own| deployment_pods.is_available(own))
            || (is_held && awaits_replacement)
        {
            return self.await_replacement(&isolated);
        }
        Ok(match self.lagging_budget(&isolated) {
            Some(wait) => SurgeStep::Wait(wait),
            None => SurgeStep::Usual(Remark::Replaced),
        })
    }

    /// Waits for the replacement, or gives up if it cannot be created or has timed out. Giving up undoes the surge if
    /// that is free. Otherwise the pod is drained as any other.
    fn await_replacement(&self, isolated: &Isolated) -> Result<SurgeStep, Hindrance> {
        let deployment_pods = &isolated.deployment_pods;
        let waited = time::elapsed(isolated.mark.time, self.now);
        let replacement = isolated.starting_replacement();
        let failure = deployment_pods
            .creation_failure()
            .filter(|_| isolated.is_replacement_missing());
        let timeout = self.policy.surge.timeout;

        // While its replacement cannot be created, an isolated pod is waiting for nothing. So that failure is not
        // given the whole timeout.
        let (why, retry_alone) =
            if let Some(words) = failure.filter(|_| waited >= CREATION_PATIENCE) {
                let had_company = deployment_pods.missing() < deployment_pods.isolated.len()
                    || deployment_pods.stopping > 0;
                let is_first_try = Undone::of(isolated.pod).is_none();
                (
                    format!("its replacement cannot be created: {words}"),
                    had_company && is_first_try,
                )
            } else if self.is_timed_out(isolated) {
                let state = why_unavailable(replacement.map(|it| &**it));
                (
                    format!("after {} its replacement {state}", time::brief(timeout)),
                    false,
                )
            } else {
                return Ok(SurgeStep::Wait(SurgeWait::Replacement(
                    replacement.cloned(),
                )));
            };
        if !isolated.is_undo_free() {
            return cannot(why);
        }
        let mark = Undone {
            time: self.now,
            why: offramp::text::clip(&why, Undone::MAX_WHY_BYTES),
            retry_alone,
        };
        self.undo_unless_refused(isolated.undo(why, Some(mark)))
    }

    /// Another drain can take the slot that a replacement has opened in the budget, and the pod then waits for that
    /// drain's replacement. Replacements evidently do come, so the timeout starts again with each.
    fn is_timed_out(&self, isolated: &Isolated) -> bool {
        let replacement = isolated.starting_replacement();
        let has_one_come = isolated
            .deployment_pods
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

    fn undo_unless_refused(&self, undo: PodPatch) -> Result<SurgeStep, Hindrance> {
        match self.memory.surges.refusal_to_undo(&undo.pod) {
            Some(refusal) => cannot(refusal),
            None => Ok(SurgeStep::Patch(undo)),
        }
    }

    /// A budget's controller counts a new pod a moment after the watch shows it, and until then its refusal is out of
    /// date. Returns a wait for that controller if the Ready pods in the observation would satisfy the budget.
    fn lagging_budget(&self, isolated: &Isolated) -> Option<SurgeWait> {
        let BudgetRuling::Refused(budget) = self.budget_ruling(isolated.pod) else {
            return None;
        };
        let deployment_pods = &isolated.deployment_pods;
        let members = deployment_pods
            .own
            .iter()
            .chain(deployment_pods.isolated.iter().map(|(pod, _)| pod));
        let healthy = members
            .filter(|pod| pod::is_ready(pod) && budget.selects(pod))
            .count();
        let would_allow = i32::try_from(healthy).is_ok_and(|healthy| healthy > budget.desired);
        let is_countable = budget.sync_error.is_none() && replicas(deployment_pods.deployment) > 0;
        (would_allow && is_countable).then(|| SurgeWait::Controller(budget.object.clone()))
    }

    /// Ends a surge without waiting for the replacement, because the drain is given up or may not evict the pod.
    ///
    /// The pod is evicted if that is allowed and it is replaced or outdated by a rollout. Otherwise it goes back to
    /// its ReplicaSet. It is stranded if it has nothing to go back to, if going back would cost a pod that the budget
    /// needs, or if the patch is refused.
    pub(crate) fn end_surge(&self, pod: &Arc<Pod>, may_evict: bool) -> SurgeEnding {
        match self.control_first(pod, &[]) {
            Some(SurgeStep::Wait(wait)) => return SurgeEnding::Wait(wait),
            Some(SurgeStep::Patch(patch)) if pod::uid(&patch.pod) == pod::uid(pod) => {
                return SurgeEnding::Patch(patch);
            }
            _ => {}
        }
        let may_evict = may_evict && !self.has_eviction_failed(pod);
        if may_evict && (self.is_being_removed(pod) || pod::is_finished(pod)) {
            return SurgeEnding::Evict(Remark::None);
        }
        if pod::is_finished(pod) {
            return SurgeEnding::Stranded("it has finished, and may not be evicted".to_owned());
        }
        let isolated = match self.isolated(pod) {
            Ok(isolated) => isolated,
            Err(Hindrance::NotYet(wait)) => return SurgeEnding::Wait(wait),
            Err(Hindrance::Cannot(why)) => return SurgeEnding::Stranded(why),
        };
        let is_replaced = isolated.is_replaced(pod::is_ready);
        let is_scaled_to_zero = replicas(isolated.deployment_pods.deployment) == 0;
        let undo_costs_a_pod = pod::is_ready(pod) && !isolated.is_undo_free() && !is_scaled_to_zero;
        // The rollout would have taken this pod by now, if it had known of it.
        let is_outdated = isolated.is_rolled() && !isolated.is_undo_free() && !is_scaled_to_zero;
        if may_evict && (is_replaced || is_outdated) {
            if !self.is_held(pod) {
                return SurgeEnding::Evict(if is_replaced {
                    Remark::Replaced
                } else {
                    Remark::None
                });
            }
            if let Some(wait) = self.lagging_budget(&isolated) {
                return SurgeEnding::Wait(wait);
            }
        }
        if is_outdated {
            return SurgeEnding::Stranded(
                "its Deployment has rolled on, and it may not be evicted now".to_owned(),
            );
        }
        if undo_costs_a_pod && !self.can_spare_surplus(&isolated) {
            return SurgeEnding::Stranded(
                "its budget can spare neither it nor its replacement".to_owned(),
            );
        }
        match self.memory.surges.refusal_to_undo(pod) {
            Some(refusal) => SurgeEnding::Stranded(refusal.to_owned()),
            None => SurgeEnding::Patch(
                isolated.undo("the drain did not go on with it".to_owned(), None),
            ),
        }
    }

    /// A ReplicaSet deletes its surplus without asking a budget, and several pods go back at once. So the budget must
    /// have room for this Deployment's whole surplus, and for each pod that another has isolated on this Node.
    fn can_spare_surplus(&self, isolated: &Isolated) -> bool {
        let budget = match self.budget_ruling(isolated.pod) {
            BudgetRuling::Free => return true,
            BudgetRuling::Allowed(budget) => budget,
            BudgetRuling::Refused(_) | BudgetRuling::Ambiguous(_) => return false,
        };
        let of_others = self.observed.pods.iter().filter(|it| {
            surge::is_isolated(it)
                && !is_deleting(&***it)
                && budget.selects(it)
                && deployment_key(it) != deployment_key(isolated.pod)
        });
        let surplus = isolated.deployment_pods.surplus() + of_others.count();
        usize::try_from(budget.allowed).is_ok_and(|allowed| allowed >= surplus)
    }

    fn has_eviction_failed(&self, pod: &Pod) -> bool {
        let Some(requests) = self
            .memory
            .requests_for(pod)
            .filter(|requests| requests.under_way.is_none())
        else {
            return false;
        };
        let last = requests.last.as_ref().filter(|last| !last.was_signal);
        last.is_some_and(|last| match last.reply.kind {
            ReplyKind::Forbidden | ReplyKind::Denied | ReplyKind::Deferred => true,
            _ => requests.replies >= MAX_EVICTIONS,
        })
    }
}
