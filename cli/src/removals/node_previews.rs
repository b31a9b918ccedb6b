//! Naming the pods and budgets that hold a Node which Cluster API drains by itself.
//!
//! There is no record to read for such a drain, so this runs a drain preview with the user's credentials. If that fails
//! or finds no blocker, the removal keeps the blockers that were read from the Machine.
//!
//! No record knows of the pods that a killed drain has left isolated either, so those are listed here too.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use moka::sync::Cache;
use offramp::client::DrainClient;
use offramp::drain::v1::{PreviewDrainRequest, PreviewDrainResponse};
use offramp::{Blocker, BlockerReason, ClusterRef};
use offramp_clusters::WorkloadClusters;
use offramp_disruption::pod;
use offramp_kinds::capi::{self, Machine};
use offramp_kinds::marks::surge::{self, Isolation};
use offramp_kinds::{patience, reference, time};

use super::{RemovalView, timed};
use crate::drain::preview_of_machine;
use crate::services::own_drain;

/// Each preview takes several requests, so only the oldest removals get one. The rest quote Cluster API.
const MAX_NODE_LOOKS: usize = 10;
const PREVIEW_DEADLINE: Duration = Duration::from_secs(5);
const CACHE_LIFETIME: Duration = Duration::from_secs(15);

pub(crate) struct NodePreviews {
    drain: DrainClient,
    workloads: Arc<WorkloadClusters>,
    /// By the Machine's UID.
    previews: Cache<String, PreviewDrainResponse>,
    isolated: Cache<ClusterRef, Vec<Pod>>,
}

impl NodePreviews {
    pub(crate) fn new(workloads: Arc<WorkloadClusters>) -> Self {
        Self {
            drain: own_drain(workloads.clone()),
            workloads,
            previews: Cache::builder().time_to_live(CACHE_LIFETIME).build(),
            isolated: Cache::builder().time_to_live(CACHE_LIFETIME).build(),
        }
    }

    /// Replaces the blockers of the removals that need a preview with those that the preview finds.
    pub(crate) async fn explain(&self, removals: &mut [RemovalView]) {
        let unexplained = removals
            .iter_mut()
            .filter_map(|removal| Some((removal.needs_preview.take()?, removal)));
        let previews = unexplained
            .take(MAX_NODE_LOOKS)
            .map(async |(machine, removal)| {
                let preview = self.preview(&machine).await;
                if preview.blockers.is_empty() {
                    return;
                }
                removal.blockers = timed(capi::since_last_progress(preview.blockers, &machine));
                removal.blocker_count = preview.blocker_count as usize;
            });
        join_all(previews).await;
        // Only the answer about one Machine has a Machine that is not being deleted.
        if let [removal @ RemovalView { since: None, .. }] = removals {
            let cluster = ClusterRef::new(&removal.namespace, &removal.cluster);
            let isolated = self
                .isolated_pods(&cluster, |node| node == removal.node)
                .await;
            removal.blocker_count += isolated.len();
            removal.blockers.extend(isolated);
        }
    }

    /// A blocker for each isolated pod of the Cluster whose Node is wanted.
    pub(crate) async fn isolated_pods(
        &self,
        cluster: &ClusterRef,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Vec<Blocker> {
        if !self.isolated.contains_key(cluster) {
            let list = async {
                let target = self.workloads.resolve(Some(cluster)).await?;
                offramp_node_deletion::isolated_pods(&target.workload).await
            };
            // A failure, such as no right to read the kubeconfig Secret, finds none.
            let listed = tokio::time::timeout(PREVIEW_DEADLINE, list).await;
            let pods = listed.ok().and_then(Result::ok).unwrap_or_default();
            self.isolated.insert(cluster.clone(), pods);
        }
        let pods = self.isolated.get(cluster).unwrap_or_default();
        let wanted = pods.iter().filter(|it| is_wanted(pod::node(it)));
        wanted.map(|pod| still_isolated(pod, cluster)).collect()
    }

    async fn preview(&self, machine: &Machine) -> PreviewDrainResponse {
        let uid = machine.uid().unwrap_or_default();
        if let Some(preview) = self.previews.get(&uid) {
            return preview;
        }
        let ask = async |server_dry_run| {
            let request = PreviewDrainRequest {
                without_surge: true,
                server_dry_run,
                ..preview_of_machine(machine)
            };
            self.drain.preview_drain(request, PREVIEW_DEADLINE).await
        };
        // Only a dry run shows what admission says to Cluster API. A drain that has just begun needs none.
        let has_lasted = |start| time::elapsed(start, Timestamp::now()) >= patience::WEBHOOK_DOWN;
        let tries = machine.deletion_progress_time().is_some_and(has_lasted);
        let mut answer = ask(tries).await;
        if tries && answer.is_err() {
            answer = ask(false).await;
        }
        // A failure counts as a preview with no blockers. The user's own rights hold up no drain of Cluster API's.
        let mut preview = answer.unwrap_or_default();
        let listed = preview.blockers.len();
        preview
            .blockers
            .retain(|it| it.reason() != BlockerReason::MissingPermission);
        preview.blocker_count -= (listed - preview.blockers.len()) as u32;
        self.previews.insert(uid, preview.clone());
        preview
    }
}

fn still_isolated(pod: &Pod, cluster: &ClusterRef) -> Blocker {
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
