//! Commands that get a pod past its budget. A drain's blockers and a forecast's findings both print them.

use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use offramp::{ObjectRef, text};
use offramp_kinds::{kubectl, reference};
use serde::Serialize;
use serde_json::json;

use crate::budget::Budget;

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

/// Whether a remedy may suggest `kubectl scale` for this workload. Its name comes from a pod's owner reference, which
/// can hold any text, so it must also be a valid name.
pub fn is_scalable(workload: &ObjectRef) -> bool {
    SCALABLE.contains(&workload.kind.as_str()) && text::check_name("", &workload.name).is_ok()
}

/// The command that raises a workload to `replicas`. A HorizontalPodAutoscaler would undo `kubectl scale`, so if
/// there is one, the command raises its minimum instead.
pub fn scale_up(workload: &ObjectRef, autoscaler: Option<&PodAutoscaler>, replicas: i32) -> String {
    let Some(autoscaler) = autoscaler else {
        return kubectl::on_object("scale", workload, &[&format!("--replicas={replicas}")]);
    };
    let max_replicas = autoscaler.max_replicas.max(replicas);
    let spec = json!({"minReplicas": replicas, "maxReplicas": max_replicas});
    kubectl::patch(&autoscaler.object, &json!({"spec": spec}))
}

/// The command that loosens a budget so that one pod may be evicted. `maxUnavailable` works only if Kubernetes can
/// ask the pods' controller for its count of replicas. Otherwise `minAvailable` is set to one less than `pods`.
pub fn let_one_go(budget: &Budget, is_scalable: bool, pods: usize) -> String {
    let spec = if is_scalable && budget.sync_error.is_none() {
        json!({"maxUnavailable": 1, "minAvailable": null})
    } else {
        json!({"maxUnavailable": null, "minAvailable": pods.saturating_sub(1)})
    };
    kubectl::patch(&budget.object, &json!({"spec": spec}))
}

pub fn evict_unhealthy_pods(budget: &Budget) -> String {
    let always = json!({"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}});
    kubectl::patch(&budget.object, &always)
}
