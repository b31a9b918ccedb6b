//! Empties a Node as fast as its budgets allow, or says what holds it.
//!
//! `observe` keeps a snapshot current, `decide` turns it into actions and waits, `act` carries the actions out
//! and `explain` turns the waits into blockers. `decide` and `explain` are pure.

mod act;
mod decide;
mod explain;
pub mod grpc;
mod memory;
mod observe;
mod peers;
mod policy;
mod preview;
mod run;
mod snapshot;
mod subject;
mod wait_spans;

use std::sync::Arc;

use offramp::Failure;
use offramp::drain::v1::{DrainRequest, DrainResponse, PreviewDrainRequest, PreviewDrainResponse};
use offramp_clusters::Workloads;
use offramp_runtime::Stop;
use tokio::sync::watch;

/// Receives the answer so far, each time it may have changed.
pub type Live = watch::Sender<DrainResponse>;

#[derive(Clone)]
pub struct Drainer {
    workloads: Arc<Workloads>,
}

impl Drainer {
    pub fn new(workloads: Arc<Workloads>) -> Self {
        Self { workloads }
    }

    pub async fn preview(
        &self,
        request: PreviewDrainRequest,
        stop: Stop,
    ) -> Result<PreviewDrainResponse, Failure> {
        preview::preview(&self.workloads, request, stop).await
    }

    pub async fn drain(
        &self,
        request: DrainRequest,
        stop: Stop,
        live: Option<Live>,
    ) -> Result<DrainResponse, Failure> {
        run::drain(&self.workloads, request, stop, live).await
    }
}
