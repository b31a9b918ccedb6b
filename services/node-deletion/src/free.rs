//! Deleting the pods and VolumeAttachments of a Node whose instance is gone.
//!
//! No kubelet is left to confirm that the pods have stopped, so they are deleted with no grace period. That is safe
//! only if the instance really is gone, which this module assumes and does not check. Each delete is pinned to the
//! object's UID, so a new object of the same name is left alone.

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Pod, storage::v1::VolumeAttachment};
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, ResourceExt};
use offramp::node_deletion::v1::StrandedPod;
use offramp::{Failure, ObjectRef};
use offramp_clusters::{WorkloadCluster, explain, pods_on};
use offramp_kinds::api::{Readable, is_stale};
use offramp_kinds::{is_deleting, reference};

use crate::decide::{predates, stranded, was_bound_before};

/// The pods and VolumeAttachments that are still bound to a dead Node.
#[derive(Default)]
pub(crate) struct Holdings {
    pods: Vec<Pod>,
    attachments: Vec<VolumeAttachment>,
}

impl Holdings {
    /// Call this before checking that the Node is the dead one. A new Node can take the name at any moment. If the
    /// check comes second and finds no such Node, nothing that was read here can be that Node's.
    pub(crate) async fn read(
        workload: &WorkloadCluster,
        node: &str,
        created_before: Option<Timestamp>,
    ) -> Result<Self, Failure> {
        let attachments = workload.view.attachments_of(node);
        let (mut pods, ()) =
            tokio::try_join!(pods_on(&workload.client, node), attachments.synced())?;
        pods.retain(|pod| {
            was_bound_before(pod, created_before)
                && pod.metadata.deletion_grace_period_seconds != Some(0)
        });
        let mut attachments = attachments.objects();
        attachments.retain(|it| predates(&**it, created_before) && !is_deleting(&**it));
        Ok(Self {
            pods,
            attachments: attachments
                .iter()
                .map(|attachment| (**attachment).clone())
                .collect(),
        })
    }

    pub(crate) fn stranded_pods(&self) -> impl Iterator<Item = StrandedPod> {
        self.pods.iter().filter_map(stranded)
    }

    pub(crate) fn volumes(&self) -> Vec<ObjectRef> {
        self.attachments.iter().map(reference).collect()
    }

    /// Deletes them all, adds those that it deleted to `freed`, and returns the first failure. The pods go first:
    /// while a pod exists, the attach-detach controller would attach its volume again.
    pub(crate) async fn free(
        &self,
        workload: &WorkloadCluster,
        freed: &mut Vec<ObjectRef>,
    ) -> Result<(), Failure> {
        let in_namespace = |pod: &Pod| {
            Api::namespaced(
                workload.client.clone(),
                &pod.namespace().unwrap_or_default(),
            )
        };
        let pods = self
            .pods
            .iter()
            .map(|pod| delete(workload, in_namespace(pod), pod));
        let mut results = join_all(pods).await;
        // The attachments are deleted even if a pod's deletion failed. Otherwise one pod that a webhook protects
        // would keep every other volume attached.
        let attachments = self
            .attachments
            .iter()
            .map(|it| delete(workload, Api::all(workload.client.clone()), it));
        results.extend(join_all(attachments).await);
        freed.extend(results.iter().flatten().flatten().cloned());
        results.into_iter().try_for_each(|result| result.map(drop))
    }
}

/// Returns the deleted object, or None if it was already gone or has been replaced.
async fn delete<K: Readable>(
    workload: &WorkloadCluster,
    api: Api<K>,
    object: &K,
) -> Result<Option<ObjectRef>, Failure> {
    let held = reference(object);
    let at_once = DeleteParams::default()
        .grace_period(0)
        .preconditions(Preconditions {
            uid: object.uid(),
            resource_version: None,
        });
    let name = held.name.clone();
    match workload
        .write(async move { api.delete(&name, &at_once).await })
        .await
    {
        Ok(_) => {
            tracing::info!(object = %held, "freed from a dead Node");
            Ok(Some(held))
        }
        Err(error) if is_stale(&error) => Ok(None),
        Err(error) => Err(explain(&format!("deleting {held}"), &error)),
    }
}
