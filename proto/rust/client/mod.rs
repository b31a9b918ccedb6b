//! Typed clients for the four services.
//!
//! Each call has one deadline for all of its attempts. Until then, a transient failure is retried with back-off, as
//! long as the connection's retry budget allows it. Attempts take turns among the service's replicas.

mod connection;
mod drain_stream;
mod replicas;
mod retry;

use std::time::Duration;

pub use connection::{Connection, Security, Token};
pub use drain_stream::DrainStream;
pub use retry::{RETRY_FLOOR_PER_SECOND, RETRY_RATIO, RETRY_WINDOW, RetryCounts};

use crate::Failure;
use crate::drain::v1::{self as drain, drain_service_client::DrainServiceClient};
use crate::infra_teardown::v1::{
    self as teardown, infra_teardown_service_client::InfraTeardownServiceClient,
};
use crate::node_deletion::v1::{
    self as node_deletion, node_deletion_service_client::NodeDeletionServiceClient,
};
use crate::scale_planner::v1::{
    self as scale, scale_planner_service_client::ScalePlannerServiceClient,
};

/// The largest request or answer of any service.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

macro_rules! typed_client {
    ($client:ident, $generated:ident, $service:literal, $($method:ident $rpc:literal: $request:ty => $response:ty),+) => {
        #[doc = concat!("Calls `", $service, "`. Clones share the connection and its retry budget.")]
        #[derive(Clone)]
        pub struct $client(Connection);

        impl $client {
            pub fn new(connection: Connection) -> Self {
                Self(connection)
            }

            $(
                #[doc = concat!("Calls `", $rpc, "`. `deadline` covers all attempts.")]
                pub async fn $method(&self, request: $request, deadline: Duration) -> Result<$response, Failure> {
                    let limit = self.0.max_answer_bytes();
                    let send = |channel, request| async move {
                        let mut client = $generated::new(channel).max_decoding_message_size(limit);
                        client.$method(request).await
                    };
                    let answer = self.0.call(concat!($service, "/", $rpc), request, deadline, deadline, send).await?;
                    Ok(answer.message)
                }
            )+
        }
    };
}

typed_client!(DrainClient, DrainServiceClient, "offramp.drain.v1.DrainService",
    preview_drain "PreviewDrain": drain::PreviewDrainRequest => drain::PreviewDrainResponse,
    preview_drains "PreviewDrains": drain::PreviewDrainsRequest => drain::PreviewDrainsResponse,
    drain "Drain": drain::DrainRequest => drain::DrainResponse,
    end_surges "EndSurges": drain::EndSurgesRequest => drain::EndSurgesResponse,
    check_moved_pods "CheckMovedPods": drain::CheckMovedPodsRequest => drain::CheckMovedPodsResponse,
    list_nodes "ListNodes": drain::ListNodesRequest => drain::ListNodesResponse,
    mark_node "MarkNode": drain::MarkNodeRequest => drain::MarkNodeResponse,
    restore_nodes "RestoreNodes": drain::RestoreNodesRequest => drain::RestoreNodesResponse,
    list_volumes "ListVolumes": drain::ListVolumesRequest => drain::ListVolumesResponse
);

typed_client!(NodeDeletionClient, NodeDeletionServiceClient, "offramp.node_deletion.v1.NodeDeletionService",
    list_orphan_nodes "ListOrphanNodes": node_deletion::ListOrphanNodesRequest => node_deletion::ListOrphanNodesResponse,
    delete_node "DeleteNode": node_deletion::DeleteNodeRequest => node_deletion::DeleteNodeResponse
);

typed_client!(InfraTeardownClient, InfraTeardownServiceClient, "offramp.infra_teardown.v1.InfraTeardownService",
    plan_teardown "PlanTeardown": teardown::PlanTeardownRequest => teardown::PlanTeardownResponse,
    get_instance_state "GetInstanceState": teardown::GetInstanceStateRequest => teardown::GetInstanceStateResponse,
    list_instance_targets "ListInstanceTargets": teardown::ListInstanceTargetsRequest => teardown::ListInstanceTargetsResponse,
    find_leaks "FindLeaks": teardown::FindLeaksRequest => teardown::FindLeaksResponse,
    teardown "Teardown": teardown::TeardownRequest => teardown::TeardownResponse
);

typed_client!(ScalePlannerClient, ScalePlannerServiceClient, "offramp.scale_planner.v1.ScalePlannerService",
    plan_scale_down "PlanScaleDown": scale::PlanScaleDownRequest => scale::PlanScaleDownResponse,
    check "Check": scale::CheckRequest => scale::CheckResponse,
    apply_scale_down "ApplyScaleDown": scale::ApplyScaleDownRequest => scale::ApplyScaleDownResponse
);
