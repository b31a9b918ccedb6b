//! What becomes of an isolated pod: it waits, is evicted, or goes back to its ReplicaSet.
//!
//! A ReplicaSet that gets a pod back deletes one, past any budget, and picks an unready one first. So going back
//! is free only while the replacement is missing or unready. After that the surge rolls forward.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp_disruption::budget::BudgetRuling;
use offramp_disruption::deployment::replicas;
use offramp_disruption::pod;
use offramp_kinds::marks::surge::{self, Isolation, Undone};
use offramp_kinds::{creation_time, time};

use super::family::{Family, ready_since, why_unavailable};
use super::{Hindrance, PodChange, PodPatch, Remark, Surge, SurgeWait, cannot};
use crate::decide::Situation;
use crate::reply::ReplyKind;

/// A ReplicaSet tries again at once, and a quota takes a moment to see that a pod has left.
const CREATION_PATIENCE: Duration = Duration::from_secs(2);
/// An eviction that was sent this often, with no effect, is not going to have one.
const MAX_EVICTIONS: u32 = 3;

/// What is done with an isolated pod that cannot wait any longer.
pub(crate) enum Ending {
    Evict(Remark),
    Undo(PodPatch),
    Wait(SurgeWait),
    /// It stays isolated, for this reason.
    Stranded(String),
}

/// An isolated pod, among the others of its Deployment.
struct Isolated<'a> {
    pod: &'a Arc<Pod>,
    mark: Isolation,
    family: Family<'a>,
}

impl Isolated<'_> {
    fn is_replaced(&self, counts: impl Fn(&Pod) -> bool) -> bool {
        self.family.replaced(counts).0.contains(&pod::uid(self.pod))
    }

    fn is_replacement_missing(&self) -> bool {
        self.family.behind(self.pod) < self.family.missing()
    }

    fn starting_replacement(&self) -> Option<&Arc<Pod>> {
        let place = self
            .family
            .behind(self.pod)
            .checked_sub(self.family.missing())?;
        self.family.starting().nth(place)
    }

    /// Its own ReplicaSet is no longer the current one, and may be scaled down or gone.
    fn is_rolled(&self) -> bool {
        self.family.revision() != self.mark.revision
    }

    fn is_undo_free(&self) -> bool {
        let is_sibling = |own: &Pod| own.labels().get(surge::HASH_LABEL) == Some(&self.mark.hash);
        let unready = self
            .family
            .own
            .iter()
            .filter(|own| is_sibling(own) && !pod::is_ready(own));
        let missing = if self.is_rolled() {
            0
        } else {
            self.family.missing()
        };
        self.family.behind(self.pod) < missing + unready.count()
    }

    fn undo(&self, why: String, mark: Option<Undone>) -> PodPatch {
        PodPatch {
            pod: self.pod.clone(),
            deployment: self.family.deployment.clone(),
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
        let family = self.family(pod, self.deployment_of(pod)?)?;
        Ok(Isolated { pod, mark, family })
    }

    pub(super) fn carry_on(&self, pod: &Arc<Pod>) -> Result<Surge, Hindrance> {
        if self.is_being_removed(pod) || pod::is_finished(pod) {
            return Ok(Surge::Usual(Remark::None));
        }
        let isolated = self.isolated(pod)?;
        let family = &isolated.family;
        let is_held = self.is_held(pod);
        // No pod will ever come to satisfy the budget, and nobody wants this one either.
        if is_held && replicas(family.deployment) == 0 {
            return self.undo_unless_refused(
                isolated.undo("its Deployment was scaled to 0".to_owned(), None),
            );
        }
        if !pod::is_ready(pod) || self.is_node_lost() {
            return cannot("it is no longer serving");
        }
        let awaits_replacement =
            isolated.is_replacement_missing() || isolated.starting_replacement().is_some();
        if !isolated.is_replaced(|own| family.is_available(own)) || (is_held && awaits_replacement)
        {
            return self.await_replacement(&isolated);
        }
        Ok(match self.lagging_budget(&isolated) {
            Some(wait) => Surge::Wait(wait),
            None => Surge::Usual(Remark::Replaced),
        })
    }

    fn await_replacement(&self, isolated: &Isolated) -> Result<Surge, Hindrance> {
        let family = &isolated.family;
        let waited = time::elapsed(isolated.mark.time, self.now);
        let replacement = isolated.starting_replacement();
        let failure = family
            .creation_failure()
            .filter(|_| isolated.is_replacement_missing());
        let timeout = self.policy.surge.timeout;

        // With no replacement, the pod uses up a budget that would otherwise let it go. So that is not waited for.
        let (why, retry_alone) =
            if let Some(words) = failure.filter(|_| waited >= CREATION_PATIENCE) {
                let had_company = family.missing() < family.isolated.len() || family.stopping > 0;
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
                return Ok(Surge::Wait(SurgeWait::Replacement(replacement.cloned())));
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
            .family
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

    fn undo_unless_refused(&self, undo: PodPatch) -> Result<Surge, Hindrance> {
        match self.memory.surges.refusal_to_undo(&undo.pod) {
            Some(refusal) => cannot(refusal),
            None => Ok(Surge::Patch(undo)),
        }
    }

    /// A budget's controller counts a new pod a moment after the watch shows it. Until then its refusal is out of date.
    fn lagging_budget(&self, isolated: &Isolated) -> Option<SurgeWait> {
        let BudgetRuling::Refused(budget) = self.verdict(isolated.pod) else {
            return None;
        };
        let family = &isolated.family;
        let members = family
            .own
            .iter()
            .chain(family.isolated.iter().map(|(pod, _)| pod));
        let healthy = members
            .filter(|pod| pod::is_ready(pod) && budget.selects(pod))
            .count();
        let would_allow = i32::try_from(healthy).is_ok_and(|healthy| healthy > budget.desired);
        let is_countable = budget.sync_error.is_none() && replicas(family.deployment) > 0;
        (would_allow && is_countable).then(|| SurgeWait::Controller(budget.object.clone()))
    }

    /// For a drain that is given up, or a pod that it may not evict.
    pub(crate) fn end_surge(&self, pod: &Arc<Pod>, may_evict: bool) -> Ending {
        let may_evict = may_evict && !self.has_eviction_failed(pod);
        if may_evict && (self.is_being_removed(pod) || pod::is_finished(pod)) {
            return Ending::Evict(Remark::None);
        }
        if pod::is_finished(pod) {
            return Ending::Stranded("it has finished, and may not be evicted".to_owned());
        }
        let isolated = match self.isolated(pod) {
            Ok(isolated) => isolated,
            Err(Hindrance::NotYet(wait)) => return Ending::Wait(wait),
            Err(Hindrance::Cannot(why)) => return Ending::Stranded(why),
        };
        let is_replaced = isolated.is_replaced(pod::is_ready);
        let is_scaled_to_zero = replicas(isolated.family.deployment) == 0;
        let undo_costs_a_pod = pod::is_ready(pod) && !isolated.is_undo_free() && !is_scaled_to_zero;
        // The rollout would have taken this pod by now, if it had known of it.
        let is_outdated = isolated.is_rolled() && !isolated.is_undo_free() && !is_scaled_to_zero;
        if may_evict && (is_replaced || is_outdated) {
            if !self.is_held(pod) {
                return Ending::Evict(if is_replaced {
                    Remark::Replaced
                } else {
                    Remark::None
                });
            }
            if let Some(wait) = self.lagging_budget(&isolated) {
                return Ending::Wait(wait);
            }
        }
        if is_outdated {
            return Ending::Stranded(
                "its Deployment has rolled on, and it may not be evicted now".to_owned(),
            );
        }
        if undo_costs_a_pod && self.is_held(pod) {
            return Ending::Stranded(
                "its budget can spare neither it nor its replacement".to_owned(),
            );
        }
        match self.memory.surges.refusal_to_undo(pod) {
            Some(refusal) => Ending::Stranded(refusal.to_owned()),
            None => Ending::Undo(isolated.undo("the drain did not go on with it".to_owned(), None)),
        }
    }

    fn has_eviction_failed(&self, pod: &Pod) -> bool {
        let Some(requests) = self
            .memory
            .of(pod)
            .filter(|requests| requests.under_way.is_none())
        else {
            return false;
        };
        let last = requests.last.as_ref().filter(|last| !last.was_signal);
        last.is_some_and(|last| match last.reply.kind {
            ReplyKind::Forbidden | ReplyKind::Denied | ReplyKind::NotNow => true,
            _ => requests.replies >= MAX_EVICTIONS,
        })
    }
}
