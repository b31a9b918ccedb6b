//! The gRPC edge, and the rights that each request needs.

use std::sync::Arc;

use offramp::node_deletion::v1::node_deletion_service_server::{
    NodeDeletionService, NodeDeletionServiceServer, SERVICE_NAME,
};
use offramp::node_deletion::v1::*;
use offramp_clusters::WorkloadClusters;
use offramp_runtime::{Access, Calls, MAX_REQUEST_BYTES, ServiceName, Verb};
use tonic::{Request, Response, Status, service::Routes};

use crate::{delete::delete, orphans};

pub const NAME: ServiceName = ServiceName {
    grpc: SERVICE_NAME,
    resource: "node-deletion",
};

pub fn routes(workloads: Arc<WorkloadClusters>, calls: Calls) -> Routes {
    Routes::new(
        NodeDeletionServiceServer::new(Edge { workloads, calls })
            .max_decoding_message_size(MAX_REQUEST_BYTES),
    )
}

struct Edge {
    workloads: Arc<WorkloadClusters>,
    calls: Calls,
}

#[tonic::async_trait]
impl NodeDeletionService for Edge {
    async fn list_orphan_nodes(
        &self,
        request: Request<ListOrphanNodesRequest>,
    ) -> Result<Response<ListOrphanNodesResponse>, Status> {
        let access =
            |request: &ListOrphanNodesRequest| Access::to(Verb::Look, request.cluster.as_ref());
        self.calls
            .serve("ListOrphanNodes", request, access, |request, _| {
                orphans::list(&self.workloads, request)
            })
            .await
    }

    async fn delete_node(
        &self,
        request: Request<DeleteNodeRequest>,
    ) -> Result<Response<DeleteNodeResponse>, Status> {
        let access = |request: &DeleteNodeRequest| {
            Access::to(Verb::Act, request.cluster.as_ref())
                .and_if(request.instance_gone, Verb::Fence)
        };
        self.calls
            .serve("DeleteNode", request, access, |request, stop| {
                delete(&self.workloads, request, stop)
            })
            .await
    }
}
