//! The gRPC edge, and the rights that each request needs.

use offramp::node_deletion::v1::node_deletion_service_server::{
    NodeDeletionService, NodeDeletionServiceServer, SERVICE_NAME,
};
use offramp::node_deletion::v1::{
    DeleteNodeRequest, DeleteNodeResponse, ListOrphanNodesRequest, ListOrphanNodesResponse,
};
use offramp_runtime::{Access, Calls, MAX_REQUEST_BYTES, ServiceName, Verb};
use tonic::{Request, Response, Status, service::Routes};

use crate::NodeDeleter;

pub const NAME: ServiceName = ServiceName {
    grpc: SERVICE_NAME,
    resource: "node-deletion",
};

pub fn routes(deleter: NodeDeleter, calls: Calls) -> Routes {
    Routes::new(
        NodeDeletionServiceServer::new(Edge { deleter, calls })
            .max_decoding_message_size(MAX_REQUEST_BYTES),
    )
}

struct Edge {
    deleter: NodeDeleter,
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
                self.deleter.list_orphans(request)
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
                self.deleter.delete(request, stop)
            })
            .await
    }
}
