//! What cures a cause. A remedy is a value: the object, the change, and what it risks. It becomes text only for its
//! [`Reader`].
//!
//! `refusal` chooses the remedies for a budget, and [`Leaver`] those for the pod's own causes. Each lists only what
//! cures its case and breaks nothing that the workload declares, the least harmful first.

mod exemption;
mod leaver;
mod wording;

use std::collections::BTreeMap;

pub use exemption::{Exempt, Exemption};
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
pub use leaver::Leaver;
use offramp::{ObjectRef, text};
use offramp_kinds::reference;
use serde::Serialize;
pub use wording::Reader;

use crate::{Labels, webhook::DownWebhook};

pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub const SAFE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
const SCALABLE: [&str; 4] = [
    "Deployment",
    "StatefulSet",
    "ReplicaSet",
    "ReplicationController",
];

/// What a remedy must know of a HorizontalPodAutoscaler.
#[derive(Clone, Debug, Serialize)]
pub struct PodAutoscaler {
    pub object: ObjectRef,
    pub workload: ObjectRef,
    pub max_replicas: i32,
}

impl From<&HorizontalPodAutoscaler> for PodAutoscaler {
    fn from(autoscaler: &HorizontalPodAutoscaler) -> Self {
        let object = reference(autoscaler);
        let spec = autoscaler.spec.clone().unwrap_or_default();
        let target = spec.scale_target_ref;
        Self {
            workload: ObjectRef::new(target.kind, &object.namespace, target.name),
            max_replicas: spec.max_replicas,
            object,
        }
    }
}

/// Whether the workload is one of Kubernetes' own that has a count of replicas. Its name comes from a pod's owner
/// reference, which can hold any text, so it must also be a valid name.
pub fn is_scalable(workload: &ObjectRef) -> bool {
    SCALABLE.contains(&workload.kind.as_str()) && text::check_name("", &workload.name).is_ok()
}

#[derive(Clone, Debug)]
pub enum Remedy {
    /// Turn surge on, by annotating this Machine or Deployment.
    Surge(ObjectRef),
    AddReplica(Scaling),
    /// Of this owner, whose rules about a second copy are unknown.
    AskForReplica(ObjectRef),
    Loosen(Loosening),
    /// Delete these budgets, and loosen the one that stays if it would refuse by itself.
    DeleteBudgets(Vec<ObjectRef>, Option<Loosening>),
    /// Let one replica leave at a time, after adding a second if there is only one.
    Pace(Option<Scaling>, Pacing),
    PlanForDowntime,
    RepairPod(ObjectRef),
    RepairReplicas,
    LiftGate,
    /// Find what keeps this deleted pod.
    FreeStuckPod(ObjectRef),
    MakeRoom,
    NewNodesFirst,
    /// In this namespace.
    FindMissingPods(String),
    AdmitPods,
    FailOpen(DownWebhook),
    /// Behind this Service, or else at its URL.
    RepairWebhook(Option<ObjectRef>),
    /// Of this name, whose configuration is unknown.
    FindWebhook(String),
    Exempt(Exemption),
    /// Of this namespace.
    LiftPodSecurity(String),
    /// To these limits, each in thousandths.
    RaiseQuota(ObjectRef, BTreeMap<String, i64>),
    SatisfyAdmission,
    /// Find out what this webhook configuration or policy does.
    Inspect(ObjectRef),
    /// Of this object.
    AskOperator(ObjectRef),
    /// Create this MachineDrainRule, which skips the pods of a namespace that have these labels.
    SkipByRule(ObjectRef, String, Labels),
    /// Label the running pods of a namespace that have these labels.
    SkipPods(String, Labels),
    SkipByTemplate(ObjectRef),
    HonourCordon,
    /// Make this MachineDrainRule evict the pods that it waits for.
    EvictByRule(ObjectRef),
    /// Take the drain label off this pod, or off this workload's template.
    RemoveDrainLabel(ObjectRef),
    DeletePod(ObjectRef),
    DeleteFinishedPod(ObjectRef),
    /// Make the drain wait for this Job. With `true`, also have it deleted once it has finished.
    AwaitJob(ObjectRef, bool),
    RunUnderController,
    AcceptLoss(ObjectRef),
    MoveData,
    /// Declare these volumes of this pod, or of this workload's template, to be expendable.
    AcceptDataLoss(ObjectRef, Vec<String>),
    AddPreStop(PreStop),
    /// For a workload whose template cannot be patched.
    AskForPreStop,
    WaitForCompletion,
    WaitForOperator,
    WaitForController,
    WaitForReplacement,
}

/// One more replica of a Deployment.
#[derive(Clone, Debug)]
pub struct Scaling {
    pub workload: ObjectRef,
    /// It would undo `kubectl scale`, so it is changed instead.
    pub autoscaler: Option<PodAutoscaler>,
    /// The new count.
    pub replicas: i32,
}

/// A hook that keeps these containers listening after their eviction. The times are in seconds.
#[derive(Clone, Debug)]
pub struct PreStop {
    pub workload: ObjectRef,
    pub containers: Vec<String>,
    pub sleep: u32,
    /// The pods' grace period now.
    pub grace: u64,
}

/// A change to a budget that lets more pods go.
#[derive(Clone, Debug, PartialEq)]
pub struct Loosening {
    pub budget: ObjectRef,
    /// None leaves the budget's numbers as they are.
    pub limit: Option<Limit>,
    /// Also let it evict pods that are not Ready.
    pub evicts_unhealthy: bool,
    /// A pod that leaves now would have no Ready replacement.
    pub leaves_gap: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// `maxUnavailable: 1`. Kubernetes must be able to ask each pod's controller for its count of replicas.
    OneUnavailable,
    MinAvailable(i32),
}

#[derive(Clone, Debug)]
pub enum Pacing {
    Tighten(ObjectRef),
    /// A new budget, over the pods that this selector matches.
    Create(ObjectRef, String),
}

/// What a remedy may cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Risk {
    Nothing,
    /// One more copy runs for a while.
    ExtraPod,
    /// Pods stop before their replacements are Ready, but one at a time.
    OnePodDown,
    /// Pods stop until only this many are Ready.
    DownTo(i32),
    /// Pods stop and stay so until their replacements can run.
    StaysDown(i32),
    /// Pods that a budget guarded no longer have one.
    Unguarded,
    Restart,
    /// The pod is not evicted, and stops when its Node does.
    EndsWithNode,
    /// Pods are stopped before they have finished.
    LostWork,
    /// Requests pass without what admission would check or add.
    Unchecked,
}

impl Remedy {
    pub fn risk(&self) -> Risk {
        match self {
            Self::Surge(_) => Risk::ExtraPod,
            Self::Loosen(loosening) => loosening.risk(),
            Self::DeleteBudgets(..) => Risk::Unguarded,
            Self::SkipByRule(..) | Self::SkipPods(..) => Risk::EndsWithNode,
            Self::SkipByTemplate(_) | Self::AddPreStop(..) => Risk::Restart,
            Self::RemoveDrainLabel(object) | Self::AcceptDataLoss(object, _)
                if object.kind != "Pod" =>
            {
                Risk::Restart
            }
            Self::EvictByRule(_) | Self::RemoveDrainLabel(_) | Self::DeletePod(_) => Risk::LostWork,
            Self::Exempt(_) | Self::LiftPodSecurity(_) | Self::FailOpen(_) => Risk::Unchecked,
            _ => Risk::Nothing,
        }
    }
}

impl DownWebhook {
    pub fn remedies(&self) -> Vec<Remedy> {
        match self.configurations.is_empty() {
            true => vec![Remedy::FindWebhook(self.name.clone())],
            false => vec![
                Remedy::FailOpen(self.clone()),
                Remedy::RepairWebhook(self.service.clone()),
            ],
        }
    }
}

impl Loosening {
    fn risk(&self) -> Risk {
        match (self.limit, self.leaves_gap) {
            (None, _) => Risk::Nothing,
            (Some(Limit::OneUnavailable), _) => Risk::OnePodDown,
            (Some(Limit::MinAvailable(fewest)), false) => Risk::DownTo(fewest),
            (Some(Limit::MinAvailable(fewest)), true) => Risk::StaysDown(fewest),
        }
    }
}
