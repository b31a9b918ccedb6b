//! Where surge meets the ordinary drain: what it says of a pod becomes a patch, an eviction or a wait.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use offramp_disruption::{class::Class, pod};
use offramp_kinds::capi::DrainBehavior;
use offramp_kinds::marks::{surge, withdrawal};

use super::classes::ClassifiedPod;
use super::deadline::Deadlines;
use super::surge::SurgeStep;
use super::{Decision, PodRemoval, Remark, Situation, SurgeWait, Wait};

const NO_TIME_TO_SURGE: &str = "the time that the drain has left is needed to evict its pods";

impl Situation<'_> {
    pub(super) fn drain_or_surge(
        &self,
        entry: &ClassifiedPod,
        deadlines: &Deadlines,
        decision: &mut Decision,
    ) -> (Option<PodRemoval>, Wait) {
        let (pod, _) = entry;
        let obstacle = self.first_obstacle(entry);
        let only_budgets_may_hold_it = matches!(
            obstacle,
            None | Some(Wait::Budget(_) | Wait::SeveralBudgets(_))
        );
        if !only_budgets_may_hold_it {
            return self.drain(entry, deadlines);
        }
        decision.wanted.extend(self.wanted_for(pod));
        // A hard deadline waits for no replacement.
        if deadlines.is_overdue(entry) {
            return self.with_withdrawal(self.drain(entry, deadlines), Some(NO_TIME_TO_SURGE));
        }
        let remark = match self.surge(pod, &decision.patches) {
            SurgeStep::Usual(remark) => remark,
            // Giving way gains nothing for a pod that its budget holds: only its replacement can free it.
            SurgeStep::Wait(_) | SurgeStep::Patch(_)
                if obstacle.is_none() && deadlines.is_pressing(entry) =>
            {
                Remark::Cannot(NO_TIME_TO_SURGE.to_owned())
            }
            SurgeStep::Wait(wait) => return (None, Wait::Surge(wait)),
            SurgeStep::Patch(patch) => {
                decision.patches.push(patch);
                return (None, Wait::Surge(SurgeWait::Patching));
            }
        };
        let (mut removal, mut wait) = self.drain(entry, deadlines);
        // An eviction spends the budget before the pod is seen to leave. A budget that only the extra pod
        // had opened would then be named as one that can never allow an eviction.
        let requests = self.memory.requests_for(pod);
        let has_drawn = requests.was_accepted || requests.draws_on.is_some();
        if surge::is_isolated(pod) && matches!(wait, Wait::Budget(_)) && has_drawn {
            wait = Wait::Request;
        }
        if let (Some(removal), Remark::Cannot(why)) = (&mut removal, &remark) {
            removal.why_no_surge = Some(why.clone());
        }
        let objection = deadlines
            .is_pressing(entry)
            .then_some(NO_TIME_TO_SURGE)
            .or(objection_to_withdrawal(&remark));
        decision.remarks.insert(pod::uid(pod).to_owned(), remark);
        self.with_withdrawal((removal, wait), objection)
    }

    fn with_withdrawal(
        &self,
        (removal, wait): (Option<PodRemoval>, Wait),
        objection: Option<&str>,
    ) -> (Option<PodRemoval>, Wait) {
        let Some(removal) = removal else {
            return (None, wait);
        };
        match self.withdraw_first(removal, objection) {
            Ok(removal) => (removal, wait),
            Err(wait) => (None, Wait::Surge(wait)),
        }
    }

    /// Ends the surge of an isolated pod that the drain is going to leave. The drain waits until the pod is evicted
    /// or back in its ReplicaSet. If neither is possible, the pod is listed as stranded and is not waited for.
    pub(super) fn wind_up(&self, pod: &Arc<Pod>, class: &Class, decision: &mut Decision) {
        let goes_on_later = self.policy.only_undoes_withdrawals;
        if goes_on_later && !withdrawal::is_withdrawn(pod) {
            return;
        }
        decision.wanted.extend(self.wanted_for(pod));
        let ending = self.end_surge(
            pod,
            class.behavior == DrainBehavior::Drain && !goes_on_later,
        );
        let wait = match ending.unwrap_or_else(SurgeStep::from) {
            SurgeStep::Usual(Remark::Cannot(why)) => {
                return decision.stranded.push((pod.clone(), why));
            }
            SurgeStep::Usual(remark) => {
                let eviction = (Some(self.eviction(pod)), Wait::Request);
                let (removal, wait) =
                    self.with_withdrawal(eviction, objection_to_withdrawal(&remark));
                decision.removals.extend(removal);
                decision.remarks.insert(pod::uid(pod).to_owned(), remark);
                wait
            }
            SurgeStep::Patch(patch) => {
                decision.patches.push(patch);
                Wait::Surge(SurgeWait::Patching)
            }
            SurgeStep::Wait(wait) => Wait::Surge(wait),
        };
        decision.waits.retain(|(it, _)| !Arc::ptr_eq(it, pod));
        decision.waits.push((pod.clone(), wait));
    }
}

/// A pod with no replacement may be all that serves, and taking it out early would only make the gap longer.
fn objection_to_withdrawal(remark: &Remark) -> Option<&'static str> {
    (*remark != Remark::Replaced).then_some("its replacement is not available")
}
