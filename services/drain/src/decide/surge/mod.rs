//! Surge: which pods get their replacement before they are evicted.
//!
//! A pod is isolated from its ReplicaSet, which then starts a replacement while the pod goes on serving. Once that is
//! available the pod is evicted like any other, or first withdrawn from its Services.
//!
//! `eligibility` says which pods may surge, `start` when, `isolated` what becomes of them, and `withdrawal` how they leave.

mod deployment_pods;
mod eligibility;
mod isolated;
mod memory;
mod start;
#[cfg(test)]
mod tests;
mod uncontrolled;
mod wanted;
mod withdrawal;
mod withdrawal_memory;
mod withdrawn;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use offramp::drain::v1::SurgePlan;
use offramp::{ErrorReason, Failure, ObjectRef};
use offramp_disruption::{Labels, budget::Budget};
use offramp_kinds::marks::surge::{self, Isolation, Undone};
use offramp_kinds::marks::withdrawal::Withdrawn;

pub(crate) use self::deployment_pods::{ready_since, why_unavailable};
pub(crate) use self::memory::{PatchOutcome, SurgeMemory};
pub(crate) use self::withdrawal::Withdrawal;
pub(crate) use self::withdrawal_memory::{WithdrawalMemory, WithdrawalOutcome};
use super::Situation;

#[derive(Clone, Debug)]
pub(super) enum SurgeStep {
    /// The pod is drained as any other.
    Usual(Remark),
    Wait(SurgeWait),
    Patch(PodPatch),
}

/// What there is to tell about a pod that is drained as any other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Remark {
    None,
    /// Surge is off, and would get the pod past its budget. The pod's blocker suggests turning it on.
    Offer,
    /// It is not known yet whether to make that offer.
    MayOffer,
    /// Surge is asked for, and this is why the pod does not get it.
    Cannot(String),
    /// It is isolated, and its replacement is there.
    Replaced,
}

#[derive(Clone, Debug)]
pub(crate) enum SurgeWait {
    /// For a read. With the error, if it is failing.
    Reading(Option<String>),
    Patching,
    /// For the controller of this Deployment or budget to catch up.
    Controller(ObjectRef),
    /// The Deployment has as many extra pods as it may have, which is this many.
    Turn(usize),
    /// A quota has room for only one extra pod, and another has it.
    Quota,
    /// For the budget to have enough healthy pods that one extra pod would let this one go.
    Budget(Box<Budget>),
    /// For this replacement to become available. None if it has not been created yet.
    Replacement(Option<Arc<Pod>>),
    /// For the proxies to drop the pod.
    Withdrawn {
        since: Timestamp,
        end: Timestamp,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct PodPatch {
    /// The patch applies to exactly this version.
    pub pod: Arc<Pod>,
    pub deployment: Arc<Deployment>,
    pub change: PodChange,
}

#[derive(Clone, Debug)]
pub(crate) enum PodChange {
    /// Also for a pod that is isolated already, and only lacks its controller.
    Isolate(Isolation),
    /// Gives a withdrawn pod these labels back. It stays isolated.
    PutBack(Labels),
    Undo {
        /// The `pod-template-hash` to restore.
        hash: String,
        why: String,
        /// Left on the pod, to keep its Deployment from surging on this Node again in the same way.
        mark: Option<Undone>,
    },
}

impl PodPatch {
    pub(crate) fn isolates(&self) -> bool {
        matches!(self.change, PodChange::Isolate(_))
    }
}

#[derive(Debug)]
pub(super) enum Hindrance {
    Cannot(String),
    NotYet(SurgeWait),
}

impl From<Hindrance> for SurgeStep {
    fn from(hindrance: Hindrance) -> Self {
        match hindrance {
            Hindrance::Cannot(why) => Self::Usual(Remark::Cannot(why)),
            Hindrance::NotYet(wait) => Self::Wait(wait),
        }
    }
}

fn cannot<T>(why: impl Into<String>) -> Result<T, Hindrance> {
    Err(Hindrance::Cannot(why.into()))
}

fn not_yet<T>(wait: SurgeWait) -> Result<T, Hindrance> {
    Err(Hindrance::NotYet(wait))
}

fn read_result<T>(read: Option<&Result<T, Failure>>) -> Result<&T, Hindrance> {
    match read {
        Some(Ok(value)) => Ok(value),
        Some(Err(failure)) if failure.reason == ErrorReason::MissingPermission => {
            cannot(&failure.message)
        }
        Some(Err(failure)) => not_yet(SurgeWait::Reading(Some(failure.message.clone()))),
        None => not_yet(SurgeWait::Reading(None)),
    }
}

impl Situation<'_> {
    /// For a pod whose turn it is, and that nothing but a budget holds. `planned` has this decision's patches so far.
    pub(super) fn surge(&self, pod: &Arc<Pod>, planned: &[PodPatch]) -> SurgeStep {
        if let Some(step) = self.control_first(pod, planned) {
            return step;
        }
        let step = if let Some(mark) = Withdrawn::of(pod) {
            self.continue_withdrawal(pod, mark, true)
        } else if surge::is_isolated(pod) {
            self.continue_surge(pod)
        } else {
            self.start_surge(pod, planned)
        };
        step.unwrap_or_else(SurgeStep::from)
    }

    pub(crate) fn foresee_surge(&self, pod: &Pod) -> (SurgePlan, Remark) {
        if self.policy.surge.is_ruled_out {
            return (SurgePlan::Unspecified, Remark::None);
        }
        if surge::is_isolated(pod) {
            return (SurgePlan::Surges, Remark::None);
        }
        let plan = match self.need_for_surge(pod) {
            Ok(start::Need::Never) => return (SurgePlan::Unspecified, self.offer(pod)),
            Ok(start::Need::IfHeld) => self.check_eligible(pod).map(|_| SurgePlan::SurgesIfHeld),
            Ok(start::Need::Now) => self.check_eligible(pod).map(|_| SurgePlan::Surges),
            Err(hindrance) => Err(hindrance),
        };
        match plan {
            Ok(plan) => (plan, Remark::None),
            Err(Hindrance::Cannot(why) | Hindrance::NotYet(SurgeWait::Reading(Some(why)))) => {
                (SurgePlan::Cannot, Remark::Cannot(why))
            }
            Err(Hindrance::NotYet(SurgeWait::Budget(budget))) => (
                SurgePlan::Cannot,
                Remark::Cannot(eligibility::one_more_is_too_few(&budget)),
            ),
            Err(Hindrance::NotYet(_)) => (SurgePlan::Surges, Remark::None),
        }
    }

    /// A request to remove the pod is under way or was accepted, so it is too late for a patch.
    pub(super) fn is_being_removed(&self, pod: &Pod) -> bool {
        let requests = self.memory.requests_for(pod);
        requests.under_way.is_some() || requests.was_accepted
    }
}
