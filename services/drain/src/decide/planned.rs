//! What a drain does with one pod and what is lost by that, as a preview and a drain's answer report it.

use k8s_openapi::api::core::v1::Pod;
use offramp::drain::v1::{PlannedPod, PodAction};
use offramp_disruption::class::{self, Basis, Class};
use offramp_disruption::pod;
use offramp_kinds::{capi::DrainBehavior, is_deleting, reference};

use super::classes::ClassifiedPod;
use super::stop_last::misspelt_stop_last;
use super::{PodRemoval, Situation};
use crate::read::JobFate;

impl Situation<'_> {
    pub(crate) fn plan(&self, pod: &Pod, class: &Class) -> PlannedPod {
        let is_kept_by_budget = class.basis == Basis::StopLast && self.is_held_for_good(pod);
        let action = match class.behavior {
            _ if class.basis == Basis::StopLast && !is_kept_by_budget => PodAction::StopLast,
            DrainBehavior::Drain => PodAction::Evict,
            DrainBehavior::WaitCompleted => PodAction::WaitForCompletion,
            DrainBehavior::Skip => PodAction::Skip,
        };
        let interrupted = action == PodAction::Evict && !pod::is_finished(pod);
        // A budget that costs a pod nothing now, because it is still starting, can hold it a moment later.
        let may_be_held = interrupted && !is_deleting(pod);
        let budgets = self.observed.budgets.iter();
        let budgets = budgets.filter(|budget| may_be_held && budget.selects(pod));
        let lost_volumes = interrupted.then(|| pod::empty_dirs(pod));
        let job = self.observed.jobs.of(pod).filter(|_| interrupted);
        let why = match (class.basis.to_string(), job) {
            (basis, _) if is_kept_by_budget => {
                format!("{basis} has no effect, because its budget never allows an eviction")
            }
            (basis, Some(JobFate::Unknown)) if basis.is_empty() => {
                "its Job cannot be read, and may fail".to_owned()
            }
            (basis, _) if class.basis == Basis::DaemonSet => misspelt_stop_last(pod)
                .map_or(basis.clone(), |problem| format!("{basis}; {problem}")),
            (basis, _) => basis,
        };
        let is_not_recreated =
            interrupted && class::is_lost_for_good(pod, &self.observed.surroundings);
        PlannedPod {
            budgets: budgets.map(|budget| budget.object.clone()).collect(),
            held_by_budget: may_be_held && self.is_held(pod),
            pod: Some(reference(pod)),
            owner: pod::workload(pod),
            action: action.into(),
            order: class.order,
            why,
            lost_volumes: lost_volumes.unwrap_or_default(),
            lost_for_good: is_not_recreated || job == Some(JobFate::Fails),
            ..PlannedPod::default()
        }
    }

    /// The pods that lose something, and are leaving or about to be asked to. A call can end before a request is
    /// answered, and the pod can be gone before the next call looks. So a loss is reported as the request is sent.
    pub(super) fn losses(
        &self,
        pods: &[ClassifiedPod],
        removals: &[PodRemoval],
    ) -> Vec<PlannedPod> {
        let is_asked = |pod: &Pod| {
            let mut in_earnest = removals.iter().filter(|removal| !removal.is_signal);
            in_earnest.any(|removal| pod::uid(&removal.pod) == pod::uid(pod))
        };
        pods.iter()
            .filter(|(pod, _)| is_deleting(&**pod) || is_asked(pod))
            .map(|(pod, class)| self.plan(pod, class))
            .filter(|planned| planned.lost_for_good || !planned.lost_volumes.is_empty())
            .collect()
    }
}
