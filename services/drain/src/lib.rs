//! Empties a Node as fast as its PodDisruptionBudgets ("budgets") allow, or says what holds it.
//!
//! `run` is the loop of one call. In it, `observe` keeps a snapshot current, `decide` turns that into actions and
//! waits, `act` carries the actions out (`isolate` does so for surge), and `explain` turns the waits into blockers.
//! `decide` and `explain` are pure.
//!
//! Terms used throughout:
//!
//! - To *force* a pod is to delete it instead of evicting it, which bypasses its budget, or to end its running grace
//!   period.
//! - To *fence* a Node whose instance is proven to be off is to taint it out-of-service and force its pods.
//! - To *surge* is to start a pod's replacement before the pod is evicted. For that the pod is *isolated*: taken out
//!   of its ReplicaSet while it goes on serving.

mod act;
mod clock;
mod decide;
mod deployment_reader;
mod explain;
mod forecast;
pub mod grpc;
mod isolate;
mod memory;
mod moved_pods;
mod observe;
mod peers;
mod policy;
mod preview;
mod preview_many;
mod reply;
mod run;
mod snapshot;
mod subject;
mod surge_memory;
mod surge_policy;
mod volume_reader;
mod wait_spans;

use std::sync::Arc;

use offramp::Failure;
use offramp::drain::v1::{
    CheckMovedPodsRequest, CheckMovedPodsResponse, DrainRequest, DrainResponse, EndSurgesRequest,
    EndSurgesResponse, PreviewDrainRequest, PreviewDrainResponse, PreviewDrainsRequest,
    PreviewDrainsResponse,
};
use offramp_clusters::{SnapshotMemory, WorkloadClusters, api_timed_out};
use offramp_runtime::{Progress, Stop};

use crate::subject::Management;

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
        let previewing = Box::pin(preview_many::preview(&self.management, request));
        stop.before(previewing).await.ok_or_else(api_timed_out)?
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
        Box::pin(run::drain(&self.management, request, stop, progress)).await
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
        Box::pin(run::end_surges(&self.management, request, stop)).await
    }
}
