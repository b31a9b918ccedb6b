//! Deletes a Node once it is proven to be the dead one, and frees what it held.

mod decide;
mod delete;
mod free;
pub mod grpc;
mod orphans;

use std::sync::Arc;

use offramp::Failure;
use offramp::node_deletion::v1::{
    DeleteNodeRequest, DeleteNodeResponse, ListOrphanNodesRequest, ListOrphanNodesResponse,
};
use offramp_clusters::WorkloadClusters;
use offramp_runtime::Stop;

#[derive(Clone)]
pub struct NodeDeleter {
    workloads: Arc<WorkloadClusters>,
}

impl NodeDeleter {
    pub fn new(workloads: Arc<WorkloadClusters>) -> Self {
        Self { workloads }
    }

    pub async fn list_orphans(
        &self,
        request: ListOrphanNodesRequest,
    ) -> Result<ListOrphanNodesResponse, Failure> {
        orphans::list(&self.workloads, request).await
    }

    pub async fn delete(
        &self,
        request: DeleteNodeRequest,
        stop: Stop,
    ) -> Result<DeleteNodeResponse, Failure> {
        delete::delete(&self.workloads, request, stop).await
    }
}
