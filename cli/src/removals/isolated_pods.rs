//! Naming the pods that a killed drain has left isolated. No record knows of them, so the workload cluster is asked.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};
use offramp::{Blocker, BlockerReason, ClusterRef};
use offramp_clusters::WorkloadClusters;
use offramp_disruption::pod;
use offramp_kinds::marks::surge::{self, Isolation};
use offramp_kinds::{is_deleting, reference, time};

const DEADLINE: Duration = Duration::from_secs(4);

pub(super) struct IsolatedPod {
    pub node: String,
    pub blocker: Blocker,
}

/// A failure, such as no right to read the kubeconfig Secret, finds none.
pub(super) async fn find(workloads: &WorkloadClusters, cluster: &ClusterRef) -> Vec<IsolatedPod> {
    let list = async {
        let workload = workloads.resolve(Some(cluster)).await.ok()?.workload;
        // The API server's cache answers, or it would read every pod from etcd.
        let isolated = ListParams::default()
            .labels(surge::ISOLATED_SELECTOR)
            .match_any();
        Api::<Pod>::all(workload.client.clone())
            .list(&isolated)
            .await
            .ok()
    };
    let listed = tokio::time::timeout(DEADLINE, list).await.ok().flatten();
    let pods = listed.into_iter().flatten();
    pods.filter(|pod| surge::is_isolated(pod) && !is_deleting(pod))
        .map(|pod| IsolatedPod {
            node: pod::node(&pod).to_owned(),
            blocker: blocker(&pod, cluster),
        })
        .collect()
}

fn blocker(pod: &Pod, cluster: &ClusterRef) -> Blocker {
    let message =
        "a surge has left the pod outside its ReplicaSet, where no rollout or scale-down reaches";
    let blocker = Blocker::lasting(BlockerReason::PodStillIsolated, reference(pod), message)
        .with_since(Isolation::of(pod).map(|mark| time::to_proto(mark.time)))
        .with_remedy(surge::remedy_for_isolated(&[pod::node(pod)], Some(cluster)));
    Blocker {
        owner: pod::workload(pod),
        ..blocker
    }
}
