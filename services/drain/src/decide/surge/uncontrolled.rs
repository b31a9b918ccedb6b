//! Isolated pods that have no controller, as an earlier release left them.
//!
//! Any controller that selects such a pod may adopt and delete it. And a budget finds its expected pods through their
//! controllers, so it can leave the whole Deployment out and allow too many evictions. So the pod is isolated again,
//! which makes the Deployment its controller, before any pod of its budget is evicted.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use offramp_disruption::pod;
use offramp_kinds::is_deleting;
use offramp_kinds::marks::surge::{self, Isolation};

use super::{Hindrance, PodChange, PodPatch, SurgeStep, SurgeWait};
use crate::decide::Situation;

pub(super) fn is_uncontrolled(pod: &Pod) -> bool {
    surge::is_isolated(pod)
        && pod::controller(pod).is_none()
        && !is_deleting(pod)
        && !pod::is_finished(pod)
}

impl Situation<'_> {
    /// What has to happen first, if `pod` or another of its budget on this Node has no controller or has just got one.
    pub(super) fn control_first(&self, pod: &Pod, planned: &[PodPatch]) -> Option<SurgeStep> {
        let mut isolated = self
            .observed
            .pods
            .iter()
            .filter(|it| surge::is_isolated(it));
        isolated.find_map(|other| {
            let mut budgets = self.observed.budgets.iter();
            let shared = budgets.find(|it| it.selects(pod) && it.selects(other));
            let is_other = |it: &Pod| pod::uid(it) == pod::uid(other);
            if let Some(budget) = shared {
                let is_planned = planned.iter().any(|patch| is_other(&patch.pod));
                if is_planned || self.memory.surges.awaits_recount(other, self.now) {
                    return Some(SurgeStep::Wait(SurgeWait::Controller(
                        budget.object.clone(),
                    )));
                }
            } else if !is_other(pod) {
                return None;
            }
            self.give_controller(other)
        })
    }

    /// None if the pod has a controller or cannot be given one. A read or a patch that fails holds up no drain.
    fn give_controller(&self, pod: &Arc<Pod>) -> Option<SurgeStep> {
        let surges = &self.memory.surges;
        let trouble = surges
            .refusal_to_isolate(pod)
            .or(surges.refusal_to_undo(pod))
            .or(surges.failure_to_patch(pod));
        if !is_uncontrolled(pod) || trouble.is_some() || self.is_being_removed(pod) {
            return None;
        }
        match self.deployment_of(pod) {
            Ok(deployment) => Some(SurgeStep::Patch(PodPatch {
                pod: pod.clone(),
                deployment: deployment.clone(),
                change: PodChange::Isolate(Isolation::of(pod)?),
            })),
            Err(Hindrance::NotYet(wait @ SurgeWait::Reading(None))) => Some(SurgeStep::Wait(wait)),
            Err(_) => None,
        }
    }
}
