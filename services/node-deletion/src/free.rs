//! Deleting the pods and VolumeAttachments of a Node whose instance is gone.

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Pod, storage::v1::VolumeAttachment};
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, ResourceExt};
use offramp::{Failure, ObjectRef};
use offramp_clusters::{WorkloadCluster, explain, pods_on};
use offramp_kinds::api::{Readable, is_stale};
use offramp_kinds::{is_deleting, reference};

use crate::decide::{predates, was_bound_before};

#[derive(Default)]
pub(crate) struct Holdings {
    pods: Vec<Pod>,
    attachments: Vec<VolumeAttachment>,
}

impl Holdings {
    /// Read these before the Node is checked. Whatever a later Node of the same name holds is then not among them.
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

    /// Pods first: while one is there, the attach-detach controller would attach its volume again.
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
        // One pod that a webhook protects must not keep every other volume attached.
        let attachments = self
            .attachments
            .iter()
            .map(|it| delete(workload, Api::all(workload.client.clone()), it));
        results.extend(join_all(attachments).await);
        freed.extend(results.iter().flatten().flatten().cloned());
        results.into_iter().try_for_each(|result| result.map(drop))
    }
}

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
