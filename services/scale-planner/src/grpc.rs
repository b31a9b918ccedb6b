//! The gRPC edge, and the rights that each request needs.

use offramp::client::MAX_MESSAGE_BYTES;
use offramp::scale_planner::v1::scale_planner_service_server::{
    SERVICE_NAME, ScalePlannerService, ScalePlannerServiceServer,
};
use offramp::scale_planner::v1::{
    ApplyScaleDownRequest, ApplyScaleDownResponse, PlanScaleDownRequest, PlanScaleDownResponse,
    ScaleDown,
};
use offramp_runtime::{Access, Calls, ServiceName, Verb};
use tonic::{Request, Response, Status, service::Routes};

use crate::Planner;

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

    async fn apply_scale_down(
        &self,
        request: Request<ApplyScaleDownRequest>,
    ) -> Result<Response<ApplyScaleDownResponse>, Status> {
        let access =
            |request: &ApplyScaleDownRequest| access_to(Verb::Act, request.scale_down.as_ref());
        self.calls
            .serve("ApplyScaleDown", request, access, |request, stop| {
                self.planner.apply(request, stop)
            })
            .await
    }
}

fn access_to(verb: Verb, wish: Option<&ScaleDown>) -> Access {
    Access::to(verb, wish.and_then(|wish| wish.cluster.as_ref()))
}
