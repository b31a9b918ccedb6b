//! Where surge meets the ordinary drain: what it says of a pod becomes a patch, an eviction or a wait.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use offramp::drain::v1::RemovalMethod;
use offramp_disruption::{class::Class, pod};
use offramp_kinds::{capi::DrainBehavior, marks::surge};

use super::classes::Classed;
use super::deadline::Deadline;
use super::surge::{Ending, Surge};
use super::{Decision, Remark, Removal, Situation, SurgeWait, Wait};

impl Situation<'_> {
    /// For a pod of the order group whose turn it is.
    pub(super) fn drain_or_surge(
        &self,
        entry: &Classed,
        deadline: Option<&Deadline>,
        decision: &mut Decision,
    ) -> (Option<Removal>, Wait) {
        let (pod, _) = entry;
        let only_budgets_may_hold_it = matches!(
            self.first_obstacle(entry),
            None | Some(Wait::Budget(_) | Wait::SeveralBudgets(_))
        );
        // A hard deadline waits for no replacement.
        if !only_budgets_may_hold_it || self.is_overdue(entry, deadline) {
            return self.drain(entry, deadline);
        }
        decision.wanted.extend(self.wanted_for(pod));
        let remark = match self.surge(pod, &decision.patches) {
            Surge::Usual(remark) => remark,
            Surge::Wait(wait) => return (None, Wait::Surge(wait)),
            Surge::Patch(patch) => {
                decision.patches.push(patch);
                return (None, Wait::Surge(SurgeWait::Patching));
            }
        };
        let (mut removal, mut wait) = self.drain(entry, deadline);
        // An eviction spends the budget before the pod is seen to leave. A budget that only the extra pod
        // had opened would then be named as one that can never allow an eviction.
        if surge::is_isolated(pod)
            && matches!(wait, Wait::Budget(_))
            && self.has_drawn_on_budget(pod)
        {
            wait = Wait::Request;
        }
        if let (Some(removal), Remark::Cannot(why)) = (&mut removal, &remark) {
            removal.why_no_surge = Some(why.clone());
        }
        decision.remarks.insert(pod::uid(pod).to_owned(), remark);
        (removal, wait)
    }

    /// An isolated pod that the drain is going to leave holds it up until it is evicted or back in its ReplicaSet.
    pub(super) fn wind_up(&self, pod: &Arc<Pod>, class: &Class, decision: &mut Decision) {
        decision.wanted.extend(self.wanted_for(pod));
        let wait = match self.end_surge(pod, class.behavior == DrainBehavior::Drain) {
            Ending::Evict(remark) => {
                let eviction = self.removal(
                    pod,
                    RemovalMethod::Evicted,
                    self.own_grace(),
                    self.budget_drawn_on(pod),
                );
                decision
                    .removals
                    .extend(Some(eviction).filter(|it| self.may_send(it)));
                decision.remarks.insert(pod::uid(pod).to_owned(), remark);
                Wait::Request
            }
            Ending::Undo(patch) => {
                decision.patches.push(patch);
                Wait::Surge(SurgeWait::Patching)
            }
            Ending::Wait(wait) => Wait::Surge(wait),
            Ending::Stranded(why) => return decision.stranded.push((pod.clone(), why)),
        };
        decision
            .waits
            .retain(|(waiting, _)| pod::uid(waiting) != pod::uid(pod));
        decision.waits.push((pod.clone(), wait));
    }

    fn has_drawn_on_budget(&self, pod: &Pod) -> bool {
        self.memory.of(pod).is_some_and(|requests| {
            let under_way = requests.under_way.as_ref();
            requests.was_accepted
                || under_way.is_some_and(|request| request.budget_drawn_on.is_some())
        })
    }
}
