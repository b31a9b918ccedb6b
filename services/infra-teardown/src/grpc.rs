//! The gRPC edge, and the rights that each request needs.

use offramp::ClusterRef;
use offramp::infra_teardown::v1::infra_teardown_service_server::{
    InfraTeardownService, InfraTeardownServiceServer, SERVICE_NAME,
};
use offramp::infra_teardown::v1::teardown_target::Target;
use offramp::infra_teardown::v1::{
    FindLeaksRequest, FindLeaksResponse, GetInstanceStateRequest, GetInstanceStateResponse,
    PlanTeardownRequest, PlanTeardownResponse, RegionAudit, TeardownRequest, TeardownResponse,
    TeardownTarget,
};
use offramp_runtime::{Access, Calls, MAX_REQUEST_BYTES, ServiceName, Verb};
use tokio::sync::watch;
use tonic::{Request, Response, Status, service::Routes};

use crate::{Live, Sweeper};

pub const NAME: ServiceName = ServiceName {
    grpc: SERVICE_NAME,
    resource: "infra-teardown",
};

/// What a caller in the same process hears while its call runs.
#[derive(Clone, Default)]
pub struct Progress {
    pub teardown: Live,
    /// The regions that `FindLeaks` has read so far.
    pub regions: watch::Sender<Vec<RegionAudit>>,
}

pub fn routes(sweeper: Sweeper, calls: Calls) -> Routes {
    routes_with_progress(sweeper, calls, None)
}

pub fn routes_with_progress(sweeper: Sweeper, calls: Calls, progress: Option<Progress>) -> Routes {
    let edge = Edge {
        sweeper,
        calls,
        progress,
    };
    Routes::new(InfraTeardownServiceServer::new(edge).max_decoding_message_size(MAX_REQUEST_BYTES))
}

struct Edge {
    sweeper: Sweeper,
    calls: Calls,
    progress: Option<Progress>,
}

#[tonic::async_trait]
impl InfraTeardownService for Edge {
    async fn plan_teardown(
        &self,
        request: Request<PlanTeardownRequest>,
    ) -> Result<Response<PlanTeardownResponse>, Status> {
        let access = |request: &PlanTeardownRequest| {
            Access::to(Verb::Look, cluster(request.target.as_ref()))
        };
        self.calls
            .serve("PlanTeardown", request, access, |request, stop| {
                self.sweeper.plan(request, stop)
            })
            .await
    }

    async fn get_instance_state(
        &self,
        request: Request<GetInstanceStateRequest>,
    ) -> Result<Response<GetInstanceStateResponse>, Status> {
        let access =
            |request: &GetInstanceStateRequest| Access::to(Verb::Look, request.cluster.as_ref());
        self.calls
            .serve("GetInstanceState", request, access, |request, stop| {
                self.sweeper.instance_state(request, stop)
            })
            .await
    }

    async fn find_leaks(
        &self,
        request: Request<FindLeaksRequest>,
    ) -> Result<Response<FindLeaksResponse>, Status> {
        let access = |_: &FindLeaksRequest| Access::to(Verb::Look, None);
        self.calls
            .serve("FindLeaks", request, access, |request, stop| {
                self.sweeper.find_leaks(request, stop, |audit| {
                    if let Some(progress) = &self.progress {
                        progress.regions.send_modify(|all| all.push(audit.clone()));
                    }
                })
            })
            .await
    }

    async fn teardown(
        &self,
        request: Request<TeardownRequest>,
    ) -> Result<Response<TeardownResponse>, Status> {
        let access = |request: &TeardownRequest| {
            let overrides = request.options.is_some_and(|options| {
                options.terminate_instances
                    || options.delete_protected
                    || options.trust_cluster_tags
            });
            Access::to(Verb::Act, cluster(request.target.as_ref()))
                .and_if(overrides, Verb::Override)
        };
        self.calls
            .serve("Teardown", request, access, |request, stop| {
                let live = self.progress.as_ref().map(|it| it.teardown.clone());
                self.sweeper.teardown(request, stop, live)
            })
            .await
    }
}

/// The Cluster that access is checked for. None if the request names a VPC, which no single Cluster's rights cover.
fn cluster(target: Option<&TeardownTarget>) -> Option<&ClusterRef> {
    match target?.target.as_ref()? {
        Target::Cluster(cluster) => Some(cluster),
        Target::Vpc(_) => None,
    }
}
