//! Naming the pods and budgets that hold a Node which Cluster API drains by itself.
//!
//! There is no record to read for such a drain, so this runs a drain preview with the user's credentials. If that fails
//! or finds no blocker, the removal keeps the blockers that were read from the Machine.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use kube::ResourceExt;
use offramp::client::DrainClient;
use offramp::drain::v1::{PreviewDrainRequest, PreviewDrainResponse};
use offramp::{Blocker, ClusterRef};
use offramp_clusters::WorkloadClusters;
use offramp_kinds::capi::Machine;
use offramp_kinds::time;

use super::Removal;
use super::isolated_pods::{self, IsolatedPod};
use crate::drain::preview_of_machine;
use crate::services::own_drain;

/// Each preview takes several requests, so only the oldest removals get one. The rest quote Cluster API.
const MAX_NODE_LOOKS: usize = 10;
const PREVIEW_DEADLINE: Duration = Duration::from_secs(5);
const CACHE_LIFETIME: Duration = Duration::from_secs(15);

pub(crate) struct NodePreviews {
    drain: DrainClient,
    workloads: Arc<WorkloadClusters>,
    /// Recent previews and when each was made, by the Machine's UID.
    recent: RefCell<HashMap<String, (Instant, PreviewDrainResponse)>>,
    /// The isolated pods of the one Cluster that a command asks about, and when they were listed.
    isolated: RefCell<Option<(Instant, Vec<IsolatedPod>)>>,
}

impl NodePreviews {
    pub(crate) fn new(workloads: Arc<WorkloadClusters>) -> Self {
        Self {
            drain: own_drain(workloads.clone()),
            workloads,
            isolated: RefCell::default(),
            recent: RefCell::default(),
        }
    }

    /// Replaces the blockers of the removals that need a preview with those that the preview finds.
    pub(crate) async fn explain(&self, removals: &mut [Removal]) {
        let is_recent = |(time, _): &(Instant, _)| time.elapsed() < CACHE_LIFETIME;
        self.recent.borrow_mut().retain(|_, entry| is_recent(entry));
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
                let since = removal.since.map(time::to_proto);
                let blockers = preview.blockers.into_iter();
                removal.blockers = blockers.map(|blocker| blocker.with_since(since)).collect();
                removal.blocker_count = preview.blocker_count as usize;
            });
        join_all(previews).await;
        // Only the answer about one Machine has a Machine that is not being deleted.
        if let [removal @ Removal { since: None, .. }] = removals {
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
        let recent = self
            .isolated
            .take()
            .filter(|(time, _)| time.elapsed() < CACHE_LIFETIME);
        let (time, pods) = match recent {
            Some(recent) => recent,
            None => (
                Instant::now(),
                isolated_pods::find(&self.workloads, cluster).await,
            ),
        };
        let wanted = pods.iter().filter(|pod| is_wanted(&pod.node));
        let blockers = wanted.map(|pod| pod.blocker.clone()).collect();
        self.isolated.replace(Some((time, pods)));
        blockers
    }

    async fn preview(&self, machine: &Machine) -> PreviewDrainResponse {
        let uid = machine.uid().unwrap_or_default();
        if let Some((_, preview)) = self.recent.borrow().get(&uid) {
            return preview.clone();
        }
        let request = PreviewDrainRequest {
            without_surge: true,
            ..preview_of_machine(machine)
        };
        // A failure, such as no right to read the kubeconfig Secret, counts as a preview with no blockers.
        let preview = self
            .drain
            .preview_drain(request, PREVIEW_DEADLINE)
            .await
            .unwrap_or_default();
        let entry = (Instant::now(), preview.clone());
        self.recent.borrow_mut().insert(uid, entry);
        preview
    }
}
