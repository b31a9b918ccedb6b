//! The patch that isolates a pod from its ReplicaSet, and the one that undoes it.
//!
//! Isolation replaces the pod's `pod-template-hash`, makes the Deployment its owner in place of the ReplicaSet, and
//! records the old hash in an annotation. Each patch carries the pod's UID and resourceVersion, so it applies only to
//! the version that was decided on.

use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::Patch;
use kube::{Api, Resource, ResourceExt};
use offramp::ErrorReason;
use offramp_clusters::{WorkloadCluster, explain};
use offramp_disruption::pod;
use offramp_kinds::api::{is_refusal, is_stale};
use offramp_kinds::marks::{self, surge};
use offramp_kinds::reference;
use serde_json::{Value, json};

use crate::decide::{PodChange, PodPatch};
use crate::surge_memory::PatchOutcome;

pub(crate) async fn patch_pod(workload: &WorkloadCluster, patch: &PodPatch) -> PatchOutcome {
    let replica_set = match read_replica_set(workload, patch).await {
        Ok(replica_set) => replica_set,
        Err(outcome) => return outcome,
    };
    let body = merge_patch(patch, &replica_set);
    let pods = Api::<Pod>::namespaced(workload.client.clone(), pod::namespace(&patch.pod));
    let name = patch.pod.name_any();
    // The write can outlast this call. It holds this lock until it ends, so that EndSurges can wait for it.
    let under_way = workload.isolations.clone().read_owned().await;
    let request = async move {
        let _under_way = under_way;
        pods.patch(&name, &marks::patch_params(), &Patch::Merge(body))
            .await
    };
    let object = reference(&*patch.pod);
    match workload.write(request).await {
        Ok(pod) if surge::is_isolated(&pod) == patch.isolates() => {
            tracing::info!(pod = %object, change = ?patch.change, "patched a pod");
            PatchOutcome::Applied
        }
        Ok(_) => {
            PatchOutcome::Refused("an admission webhook reverts the patch of the pod".to_owned())
        }
        Err(error) if is_stale(&error) => PatchOutcome::Stale,
        Err(error) => {
            let words = explain("patching the pod", &error).message;
            match is_refusal(&error) {
                true => PatchOutcome::Refused(words),
                false => PatchOutcome::Failed(words),
            }
        }
    }
}

/// Reads the pod's ReplicaSet. The decision tied the pod to its Deployment by names, which can be reused. So this
/// checks by UID that the Deployment controls the ReplicaSet. For an isolation, the ReplicaSet must also be the
/// current one and control the pod.
async fn read_replica_set(
    workload: &WorkloadCluster,
    patch: &PodPatch,
) -> Result<ReplicaSet, PatchOutcome> {
    let PodPatch {
        pod,
        deployment,
        change,
    } = patch;
    let hash = match change {
        PodChange::Isolate(isolation) => &isolation.hash,
        PodChange::Undo { hash, .. } => hash,
    };
    let name = format!("{}-{hash}", deployment.name_any());
    let api = Api::<ReplicaSet>::namespaced(workload.client.clone(), pod::namespace(pod));
    let found = workload
        .view
        .look_up(&api, &name)
        .await
        .map_err(|failure| match failure.reason {
            ErrorReason::MissingPermission => PatchOutcome::Refused(failure.message),
            _ => PatchOutcome::Failed(failure.message),
        })?;
    let is_proven = |replica_set: &ReplicaSet| {
        let is_current = replica_set.annotations().get(surge::REVISION)
            == deployment.annotations().get(surge::REVISION);
        let has_pod = is_controlled_by(&**pod, replica_set);
        is_controlled_by(replica_set, &**deployment)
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

pub(crate) fn merge_patch(patch: &PodPatch, replica_set: &ReplicaSet) -> Value {
    let PodPatch {
        pod,
        deployment,
        change,
    } = patch;
    let (hash, annotations, owner) = match change {
        // The Deployment becomes an owner but not the controller, or a budget would count its replicas twice.
        PodChange::Isolate(isolation) => (
            surge::ISOLATED_HASH,
            json!({surge::ISOLATED: json!(isolation).to_string()}),
            Deployment::owner_ref(deployment, &()),
        ),
        PodChange::Undo { hash, mark, .. } => (
            hash.as_str(),
            json!({surge::ISOLATED: null, surge::UNDONE: mark.as_ref().map(|mark| json!(mark).to_string())}),
            // With blockOwnerDeletion, some clusters would ask for a right on the ReplicaSet as well.
            replica_set.owner_ref(&()).map(|owner| OwnerReference {
                controller: Some(true),
                ..owner
            }),
        ),
    };
    let is_replaced = |it: &&OwnerReference| {
        [replica_set.uid(), deployment.uid()].contains(&Some(it.uid.clone()))
    };
    let others = pod.owner_references().iter().filter(|it| !is_replaced(it));
    let owners: Vec<_> = others.cloned().chain(owner).collect();
    json!({"metadata": {
        "uid": pod.uid(),
        "resourceVersion": pod.resource_version(),
        "labels": {surge::HASH_LABEL: hash},
        "annotations": annotations,
        "ownerReferences": owners,
    }})
}
