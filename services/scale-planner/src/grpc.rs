//! The gRPC edge, and the rights that each request needs.

use offramp::client::MAX_MESSAGE_BYTES;
use offramp::scale_planner::v1::scale_planner_service_server::{
    SERVICE_NAME, ScalePlannerService, ScalePlannerServiceServer,
};
use offramp::scale_planner::v1::*;
use offramp::{ErrorReason, Failure};
use offramp_runtime::{Access, Calls, ServiceName, Stop, Verb};
use prost::Message;
use tonic::{Request, Response, Status, service::Routes};

use crate::{Planner, apply::apply, check::check, out_of_time};

pub const NAME: ServiceName = ServiceName {
    grpc: SERVICE_NAME,
    resource: "scale-planner",
};

pub fn routes(planner: Planner, calls: Calls) -> Routes {
    Routes::new(
        ScalePlannerServiceServer::new(Edge { planner, calls })
            .max_decoding_message_size(MAX_MESSAGE_BYTES),
    )
}

struct Edge {
    planner: Planner,
    calls: Calls,
}

#[tonic::async_trait]
impl ScalePlannerService for Edge {
    async fn plan_scale_down(
        &self,
        request: Request<PlanScaleDownRequest>,
    ) -> Result<Response<PlanScaleDownResponse>, Status> {
        let access =
            |request: &PlanScaleDownRequest| access_to(Verb::Look, request.scale_down.as_ref());
        self.calls
            .serve("PlanScaleDown", request, access, |request, stop| {
                self.planner.plan(request, stop)
            })
            .await
    }

    async fn check(
        &self,
        request: Request<CheckRequest>,
    ) -> Result<Response<CheckResponse>, Status> {
        let access = |request: &CheckRequest| {
            Access::to(Verb::Look, request.cluster.as_ref()).and_if(request.rehearse, Verb::Act)
        };
        let work = async |request, stop: Stop| {
            let checking = Box::pin(check(&self.planner, request, stop.clone()));
            stop.before(checking).await.ok_or_else(out_of_time)?
        };
        self.calls.serve("Check", request, access, work).await
    }

    async fn apply_scale_down(
        &self,
        request: Request<ApplyScaleDownRequest>,
    ) -> Result<Response<ApplyScaleDownResponse>, Status> {
        let access =
            |request: &ApplyScaleDownRequest| access_to(Verb::Act, request.scale_down.as_ref());
        let work = async |request, stop: Stop| {
            let applied = stop.before(Box::pin(apply(&self.planner, request))).await;
            let message = "the call ended while the set kept changing or Cluster API lagged; it is safe to call again";
            applied.ok_or_else(|| Failure::new(ErrorReason::ApiError, message))?
        };
        self.calls
            .serve("ApplyScaleDown", request, access, work)
            .await
    }
}

/// The right that a large request needs, worked out from its first bytes.
///
/// Only a `PlanScaleDownRequest` with a snapshot is large. Encoders write fields in order, so it starts with
/// `scale_down`, which names the Cluster. A request that starts otherwise needs the right cluster-wide.
pub fn access_of_large_request(start: &[u8]) -> Access {
    // Protobuf's key for field 1 with a length-delimited value.
    const KEY_OF_FIRST_FIELD: u8 = 0x0A;
    let field = start.strip_prefix(&[KEY_OF_FIRST_FIELD]);
    let scale_down = field.and_then(|field| ScaleDown::decode_length_delimited(field).ok());
    access_to(Verb::Look, scale_down.as_ref())
}

fn access_to(verb: Verb, scale_down: Option<&ScaleDown>) -> Access {
    Access::to(
        verb,
        scale_down.and_then(|scale_down| scale_down.cluster.as_ref()),
    )
}
