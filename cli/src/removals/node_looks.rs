//! Looking at the Nodes that Cluster API drains by itself, to name the pods and budgets that hold them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use kube::ResourceExt;
use offramp::drain::v1::{PreviewDrainRequest, PreviewDrainResponse};
use offramp_clusters::{SnapshotMemory, WorkloadClusters};
use offramp_drain::Drainer;
use offramp_kinds::capi::Machine;
use offramp_kinds::time;

use super::Removal;
use crate::drain::preview_of_machine;
use crate::session::Session;

/// Each look is several requests, so only the oldest removals get one. The rest quote Cluster API.
const MAX_NODE_LOOKS: usize = 10;
const TIME_FOR_A_LOOK: Duration = Duration::from_secs(4);
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(15);

pub(crate) struct NodeLooks {
    drainer: Drainer,
    /// By the Machine's UID.
    recent: RefCell<HashMap<String, (Instant, PreviewDrainResponse)>>,
}

impl NodeLooks {
    pub(crate) fn new(workloads: Arc<WorkloadClusters>) -> Self {
        Self {
            drainer: Drainer::new(workloads, SnapshotMemory::unlimited()),
            recent: RefCell::default(),
        }
    }

    pub(crate) async fn explain(&self, removals: &mut [Removal], session: &Session) {
        let is_recent = |(time, _): &(Instant, _)| time.elapsed() < LOOK_AGAIN_AFTER;
        self.recent.borrow_mut().retain(|_, look| is_recent(look));
        let unexplained = removals
            .iter_mut()
            .filter_map(|removal| Some((removal.unexplained.take()?, removal)));
        let looks = unexplained
            .take(MAX_NODE_LOOKS)
            .map(async |(machine, removal)| {
                let preview = self.look(&machine, session).await;
                if preview.blockers.is_empty() {
                    return;
                }
                let since = removal.since.map(time::to_proto);
                let blockers = preview.blockers.into_iter();
                removal.blockers = blockers.map(|blocker| blocker.with_since(since)).collect();
                removal.blocker_count = preview.blocker_count as usize;
            });
        join_all(looks).await;
    }

    async fn look(&self, machine: &Machine, session: &Session) -> PreviewDrainResponse {
        let uid = machine.uid().unwrap_or_default();
        if let Some((_, preview)) = self.recent.borrow().get(&uid) {
            return preview.clone();
        }
        let request = PreviewDrainRequest {
            without_surge: true,
            ..preview_of_machine(machine)
        };
        // Without the right to read the kubeconfig Secret, Cluster API's own words have to do.
        let stop = session.stop_after(TIME_FOR_A_LOOK);
        let preview = self
            .drainer
            .preview(request, stop)
            .await
            .unwrap_or_default();
        let look = (Instant::now(), preview.clone());
        self.recent.borrow_mut().insert(uid, look);
        preview
    }
}
