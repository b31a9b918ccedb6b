//! What a surging pod waits for, and what surge adds to the blockers of the others.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use offramp::BlockerReason::{PodStillIsolated, PodWithdrawn, WaitingForReplacement};
use offramp::{Blocker, text};
use offramp_disruption::pod;
use offramp_kinds::marks::surge::{self, Isolation};
use offramp_kinds::marks::withdrawal;
use offramp_kinds::{reference, time};

use super::{Explainer, failing, pending};
use crate::decide::{Remark, SurgeWait, why_unavailable};

pub(crate) fn stranded((pod, why): &(Arc<Pod>, String)) -> Blocker {
    let message = format!("the pod stays outside its ReplicaSet, because {why}");
    let blocker = Blocker::lasting(PodStillIsolated, reference(&**pod), message)
        .with_remedy(surge::remedy_for_isolated(&[pod::node(pod)], None));
    Blocker {
        owner: pod::workload(pod),
        ..blocker
    }
}

impl Explainer<'_> {
    pub(super) fn surge_wait(&self, pod: &Pod, wait: &SurgeWait) -> Blocker {
        let object = reference(pod);
        let waiting = |message| Blocker::passing(WaitingForReplacement, reference(pod), message);
        match wait {
            SurgeWait::Reading(None) => pending(object, "the pod's Deployment is still being read"),
            SurgeWait::Reading(Some(error)) => failing(object, error),
            SurgeWait::Patching => match self.memory.surges.failure_to_patch(pod) {
                Some(error) => failing(object, error),
                None if self.memory.surges.has_patched(pod) => {
                    pending(object, "the patch of the pod has not taken effect yet")
                }
                None => waiting("the pod is about to surge".to_owned()).with_remedy("Wait."),
            },
            SurgeWait::Controller(behind) => {
                waiting(format!("the controller of {behind} has yet to catch up"))
                    .with_causes([behind.clone()])
                    .with_remedy("If this lasts, check kube-controller-manager.")
            }
            SurgeWait::Budget(budget) => self.budget(pod, budget, false),
            SurgeWait::Turn(limit) => waiting(format!(
                "the pod waits its turn to surge: its Deployment may have {}",
                text::count(*limit, "extra pod")
            ))
            .with_remedy(format!(
                "Wait, or raise the Deployment's annotation {}.",
                surge::MAX_SURGE
            )),
            SurgeWait::Quota => waiting(
                "the pod waits its turn to surge: its namespace had no room for several extra pods"
                    .to_owned(),
            )
            .with_remedy("Wait, or raise the namespace's quota."),
            SurgeWait::Withdrawn { since, end } => {
                let wait = time::brief(time::elapsed(*since, *end));
                let message =
                    format!("the pod is out of its Services, and proxies get {wait} to drop it");
                Blocker::passing(PodWithdrawn, object, message)
                    .with_since(Some(time::to_proto(*since)))
                    .with_remedy(format!(
                        "Wait, or lower the Deployment's annotation {}.",
                        withdrawal::WAIT
                    ))
            }
            SurgeWait::Replacement(replacement) => {
                let state = why_unavailable(replacement.as_deref());
                let remedy = format!(
                    "Wait; the pod serves meanwhile. A surge whose replacement is not Ready within {} is undone.",
                    time::brief(self.policy.surge.timeout)
                );
                waiting(format!("its replacement {state}"))
                    .with_causes(replacement.as_deref().map(reference))
                    .with_since(Isolation::of(pod).map(|mark| time::to_proto(mark.time)))
                    .with_remedy(remedy)
            }
        }
    }
}

pub(super) fn with_remark(pod: &Pod, blocker: Blocker, remark: Option<&Remark>) -> Blocker {
    // The blocker may instead be about a request of the drain's own that is failing.
    let cause = blocker.causes.first();
    let is_about_budget = cause.is_some_and(|it| it.kind == "PodDisruptionBudget");
    match remark {
        Some(Remark::Cannot(why)) => blocker.with_addition(&format!(". It cannot surge: {why}")),
        // The CLI and Events report a lasting blocker only once. So it is held back until it is known whether its
        // remedy should offer surge.
        Some(Remark::MayOffer) if is_about_budget && !blocker.waiting_can_help => {
            pending(reference(pod), "the pod's Deployment is still being read")
        }
        _ => blocker,
    }
}
