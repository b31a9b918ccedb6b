//! Empties a Node as fast as its PodDisruptionBudgets ("budgets") allow, or says what holds it.
//!
//! The folders follow a call's flow, and each imports only those above it:
//!
//! - `request` checks what is asked, and finds the Node.
//! - `read` keeps an observation of the Node current.
//! - `decide` turns that into writes and waits. It is pure.
//! - `act` sends the writes.
//! - `explain` turns the waits into blockers. It is pure.
//! - `calls` runs these steps for each RPC.
//!
//! Terms used throughout:
//!
//! - To *force* a pod is to delete it instead of evicting it, which bypasses its budget, or to end its running grace
//!   period.
//! - To *fence* a Node whose instance is proven to be off is to taint it out-of-service and force its pods.
//! - To *surge* is to start a pod's replacement before the pod is evicted. For that the pod is *isolated*: taken out
//!   of its ReplicaSet while it goes on serving.

mod act;
mod calls;
mod decide;
mod explain;
pub mod grpc;
mod read;
mod request;

use std::sync::Arc;

use offramp::Failure;
use offramp::drain::v1::{
    CheckMovedPodsRequest, CheckMovedPodsResponse, DrainRequest, DrainResponse, EndSurgesRequest,
    EndSurgesResponse, PreviewDrainRequest, PreviewDrainResponse, PreviewDrainsRequest,
    PreviewDrainsResponse,
};
use offramp_clusters::{SnapshotMemory, WorkloadClusters, api_timed_out};
use offramp_runtime::{Progress, Stop};

use crate::calls::{drain, moved_pods, preview};
use crate::request::Management;

#[derive(Clone)]
pub struct Drainer {
    management: Arc<Management>,
}

impl Drainer {
    pub fn new(workloads: Arc<WorkloadClusters>, memory: SnapshotMemory) -> Self {
        Self {
            management: Arc::new(Management::new(workloads, memory)),
        }
    }

    pub async fn preview(
        &self,
        request: PreviewDrainRequest,
        stop: Stop,
    ) -> Result<PreviewDrainResponse, Failure> {
        Box::pin(preview::preview(&self.management, request, stop)).await
    }

    pub async fn preview_many(
        &self,
        request: PreviewDrainsRequest,
        stop: Stop,
    ) -> Result<PreviewDrainsResponse, Failure> {
        preview::preview_many(&self.management, request, stop).await
    }

    /// Serves both Drain and StreamDrain. A stream passes `progress`, which is kept up to date with the answer so
    /// far.
    pub async fn drain(
        &self,
        request: DrainRequest,
        stop: Stop,
        progress: Option<Progress<DrainResponse>>,
    ) -> Result<DrainResponse, Failure> {
        // These futures hold whole Nodes and pods. Moved about unboxed, they overflow the stack of a debug build.
        Box::pin(drain::drain(&self.management, request, stop, progress)).await
    }

    pub async fn check_moved_pods(
        &self,
        request: CheckMovedPodsRequest,
        stop: Stop,
    ) -> Result<CheckMovedPodsResponse, Failure> {
        let checking = Box::pin(moved_pods::check(&self.management.workloads, request));
        stop.before(checking).await.ok_or_else(api_timed_out)?
    }

    pub async fn end_surges(
        &self,
        request: EndSurgesRequest,
        stop: Stop,
    ) -> Result<EndSurgesResponse, Failure> {
        Box::pin(drain::end_surges(&self.management, request, stop)).await
    }
}
