//! What becomes of a withdrawn pod: it waits and is evicted, or it gets its labels back and is again only isolated.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::core::SelectorExt;
use offramp::drain::v1;
use offramp_disruption::deployment::replicas;
use offramp_disruption::pod;
use offramp_kinds::marks::withdrawal::{self, Withdrawn};
use offramp_kinds::{is_deleting, time};

use super::wanted::deployment_key;
use super::{Hindrance, PodChange, PodPatch, Remark, SurgeStep, SurgeWait, cannot, not_yet};
use crate::decide::Situation;

/// Whoever gives a drain up is waiting for it to end, so a longer wait is cut to this.
const LONGEST_WAIT_WHEN_ENDING: Duration = withdrawal::DEFAULT_WAIT;
/// A mark has the time of the decision, and its patch may have waited in a webhook since. So the wait runs from when a
/// call first sees the pod withdrawn, unless the mark is older than this.
const LONGEST_PATCH: Duration = Duration::from_secs(60);

impl Situation<'_> {
    pub(super) fn continue_withdrawal(
        &self,
        pod: &Arc<Pod>,
        mark: Withdrawn,
        may_evict: bool,
    ) -> Result<SurgeStep, Hindrance> {
        let can_serve = self.can_serve(pod);
        if !may_evict
            || self.has_eviction_failed(pod)
            || (can_serve && self.is_needed_again(pod)?)
        {
            if let Some(refusal) = self.memory.surges.refusal_to_undo(pod) {
                return cannot(refusal);
            }
            return Ok(SurgeStep::Patch(PodPatch {
                pod: pod.clone(),
                deployment: self.deployment_of(pod)?.clone(),
                change: PodChange::PutBack(mark.labels),
            }));
        }
        let (wait, _) = self.withdraw_wait(pod);
        let longest = if self.gives_up() {
            LONGEST_WAIT_WHEN_ENDING
        } else {
            wait
        };
        let since = self.withdrawn_since(pod, &mark);
        let end = time::later(since, wait.min(longest));
        if can_serve && self.now < end {
            return not_yet(SurgeWait::Withdrawn { since, end });
        }
        Ok(SurgeStep::Usual(Remark::Replaced))
    }

    /// For a pod that is evicted now. None if it has had its time.
    pub(super) fn report_of_cut_wait(&self, pod: &Pod, mark: &Withdrawn) -> Option<v1::Withdrawal> {
        let (wait, _) = self.withdraw_wait(pod);
        let waited = time::elapsed(self.withdrawn_since(pod, mark), self.now);
        (waited < wait && self.can_serve(pod)).then(|| v1::Withdrawal {
            withdrawn: true,
            why: format!(
                "its wait of {} was cut short, because the drain was given up or ran out of time",
                time::brief(wait)
            ),
            requests_may_fail: true,
            remedy: String::new(),
        })
    }

    fn can_serve(&self, pod: &Pod) -> bool {
        pod::is_ready(pod) && !self.is_node_lost() && !self.is_being_removed(pod)
    }

    fn withdrawn_since(&self, pod: &Pod, mark: &Withdrawn) -> Timestamp {
        let first_seen = self.memory.withdrawals.first_seen(pod).unwrap_or(self.now);
        first_seen.min(time::later(mark.time, LONGEST_PATCH))
    }

    /// Whether other pods have failed since the withdrawal, so that the pod's budget is not met or nothing else serves. No
    /// eviction that a budget allows leads to the first. A read that fails holds up nothing.
    fn is_needed_again(&self, pod: &Pod) -> Result<bool, Hindrance> {
        let deployment = match self.deployment_of(pod) {
            Err(reading @ Hindrance::NotYet(SurgeWait::Reading(None))) => return Err(reading),
            Ok(deployment) if replicas(deployment) > 0 => deployment_key(pod),
            _ => return Ok(false),
        };
        let labels = withdrawal::labels_before(pod);
        let is_budget_short = self.observed.budgets.iter().any(|it| {
            it.object.namespace == pod::namespace(pod)
                && it.selector.matches(&labels)
                && it.healthy < it.desired
        });
        let serves = |it: &Arc<Pod>| {
            deployment_key(it) == deployment
                && pod::is_ready(it)
                && !is_deleting(&**it)
                && !withdrawal::is_withdrawn(it)
        };
        match deployment
            .as_ref()
            .and_then(|key| self.observed.details.pods.get(key))
        {
            None => not_yet(SurgeWait::Reading(None)),
            Some(Ok(pods)) => Ok(is_budget_short || !pods.iter().any(serves)),
            Some(Err(_)) => Ok(is_budget_short),
        }
    }
}
