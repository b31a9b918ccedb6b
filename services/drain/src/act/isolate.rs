//! The patch that isolates a pod from its ReplicaSet, and those that undo an isolation or a withdrawal.
//!
//! Isolation replaces the pod's `pod-template-hash`, makes the Deployment its controller in place of the ReplicaSet, and
//! records the old hash in an annotation. Each patch carries the pod's UID and resourceVersion, so it applies only to
//! the version that was decided on.
//!
//! An isolation and its undo swap one controller for another in a single write. A pod with none could be adopted by
//! any controller that selects it, and its budget would no longer expect its Deployment's replicas.

use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::Patch;
use kube::{Api, Resource, ResourceExt};
use offramp::ErrorReason;
use offramp_clusters::{WorkloadCluster, explain, with_timeout};
use offramp_disruption::{Labels, pod};
use offramp_kinds::api::{is_refusal, is_stale};
use offramp_kinds::marks::surge::{self, Isolation};
use offramp_kinds::marks::withdrawal::WITHDRAWN;
use offramp_kinds::{is_deleting, reference};
use serde_json::{Value, json};

use super::Effect;
use crate::decide::{PatchOutcome, PodChange, PodPatch};

pub(crate) async fn patch_pod(
    workload: &WorkloadCluster,
    patch: &PodPatch,
    effect: Effect,
) -> PatchOutcome {
    let controller = match new_controller(workload, patch).await {
        Ok(controller) => controller,
        Err(outcome) => return outcome,
    };
    let is_as_asked = |pod: &Pod| {
        pod::controller(pod).is_some_and(|it| it.uid == controller.uid)
            && new_labels(patch)
                .iter()
                .all(|(key, value)| pod.labels().get(key) == Some(value))
    };
    send_patch(
        workload,
        &patch.pod,
        merge_patch(patch, &controller),
        effect,
        is_as_asked,
    )
    .await
}

pub(super) async fn send_patch(
    workload: &WorkloadCluster,
    pod: &Pod,
    body: Value,
    effect: Effect,
    is_as_asked: impl Fn(&Pod) -> bool,
) -> PatchOutcome {
    let pods = Api::<Pod>::namespaced(workload.client.clone(), pod::namespace(pod));
    let (object, labels) = (reference(pod), body["metadata"]["labels"].clone());
    let (params, body) = (effect.patch_params(), Patch::Merge(body));
    // The patch ends with its call. One that ran on could leave a slow webhook after EndSurges has looked.
    let request = with_timeout(pods.patch(&object.name, &params, &body));
    match workload.in_write_slot(request).await {
        Ok(pod) if is_as_asked(&pod) => {
            tracing::info!(pod = %object, %labels, dry_run = params.dry_run, "patched a pod");
            PatchOutcome::Applied
        }
        Ok(_) => {
            PatchOutcome::Refused("an admission webhook reverts the patch of the pod".to_owned())
        }
        Err(error) => outcome_of_error("patching the pod", &error),
    }
}

pub(super) fn outcome_of_error(doing: &str, error: &kube::Error) -> PatchOutcome {
    let words = explain(doing, error).message;
    if is_stale(error) {
        PatchOutcome::Stale
    } else if is_refusal(error) {
        PatchOutcome::Refused(words)
    } else {
        PatchOutcome::Failed(words)
    }
}

async fn new_controller(
    workload: &WorkloadCluster,
    patch: &PodPatch,
) -> Result<OwnerReference, PatchOutcome> {
    let owner = match &patch.change {
        PodChange::PutBack(_) => patch.deployment.owner_ref(&()),
        PodChange::Undo { hash, .. } => read_replica_set(workload, patch, hash)
            .await?
            .owner_ref(&()),
        // An isolated pod names its Deployment by UID, and its ReplicaSet may be gone by now.
        PodChange::Isolate(_) if surge::is_isolated(&patch.pod) => patch.deployment.owner_ref(&()),
        PodChange::Isolate(Isolation { hash, .. }) => {
            read_replica_set(workload, patch, hash).await?;
            patch.deployment.owner_ref(&())
        }
    };
    owner.ok_or_else(|| PatchOutcome::Refused("the pod's new controller has no UID".to_owned()))
}

/// Reads the pod's ReplicaSet. The decision tied the pod to its Deployment by names, which can be reused. So this
/// checks by UID that the Deployment controls the ReplicaSet. For an isolation, the ReplicaSet must also be the
/// current one and control the pod.
async fn read_replica_set(
    workload: &WorkloadCluster,
    patch: &PodPatch,
    hash: &str,
) -> Result<ReplicaSet, PatchOutcome> {
    let (pod, deployment) = (&patch.pod, &patch.deployment);
    let name = format!("{}-{hash}", deployment.name_any());
    let found = workload.view.look_up_in(pod::namespace(pod), &name).await;
    let found = found.map_err(|failure| match failure.reason {
        ErrorReason::MissingPermission => PatchOutcome::Refused(failure.message),
        _ => PatchOutcome::Failed(failure.message),
    })?;
    let is_proven = |replica_set: &ReplicaSet| {
        let is_current = replica_set.annotations().get(surge::REVISION)
            == deployment.annotations().get(surge::REVISION);
        let has_pod = is_controlled_by(&**pod, replica_set);
        is_controlled_by(replica_set, &**deployment)
            && !is_deleting(replica_set)
            && (!patch.isolates() || (is_current && has_pod))
    };
    found.filter(is_proven).ok_or_else(|| {
        PatchOutcome::Refused(format!(
            "ReplicaSet {name} is gone, or is not the current one of its Deployment"
        ))
    })
}

fn is_controlled_by(object: &impl Resource, owner: &impl Resource) -> bool {
    let mut owners = object.owner_references().iter();
    owners.any(|it| it.controller == Some(true) && Some(&it.uid) == owner.meta().uid.as_ref())
}

fn new_labels(patch: &PodPatch) -> Labels {
    let hash = match &patch.change {
        PodChange::Isolate(_) => surge::ISOLATED_HASH,
        PodChange::Undo { hash, .. } => hash,
        PodChange::PutBack(labels) => return labels.clone(),
    };
    [(surge::HASH_LABEL.to_owned(), hash.to_owned())].into()
}

pub(crate) fn merge_patch(patch: &PodPatch, controller: &OwnerReference) -> Value {
    let (pod, deployment) = (&patch.pod, &patch.deployment);
    let annotations = match &patch.change {
        PodChange::Isolate(isolation) => json!({surge::ISOLATED: json!(isolation).to_string()}),
        PodChange::Undo { mark, .. } => {
            let undone = mark.as_ref().map(|mark| json!(mark).to_string());
            json!({surge::ISOLATED: null, WITHDRAWN: null, surge::UNDONE: undone})
        }
        PodChange::PutBack(_) => json!({WITHDRAWN: null}),
    };
    // With blockOwnerDeletion, some clusters would ask for a right on the controller as well.
    let controller = OwnerReference {
        controller: Some(true),
        ..controller.clone()
    };
    let is_replaced = |it: &&OwnerReference| {
        it.controller == Some(true) || Some(&it.uid) == deployment.metadata.uid.as_ref()
    };
    let others = pod.owner_references().iter().filter(|it| !is_replaced(it));
    let owners: Vec<_> = others.cloned().chain([controller]).collect();
    json!({"metadata": {
        "uid": pod.uid(),
        "resourceVersion": pod.resource_version(),
        "labels": new_labels(patch),
        "annotations": annotations,
        "ownerReferences": owners,
    }})
}
