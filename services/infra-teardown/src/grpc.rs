//! The gRPC edge, and the rights that each request needs.

use std::sync::Arc;

use offramp::infra_teardown::v1::infra_teardown_service_server::{
    InfraTeardownService, InfraTeardownServiceServer, SERVICE_NAME,
};
use offramp::infra_teardown::v1::teardown_target::Target;
use offramp::infra_teardown::v1::*;
use offramp::{ClusterRef, Failure};
use offramp_clusters::WorkloadClusters;
use offramp_runtime::{Access, Calls, MAX_REQUEST_BYTES, ServiceName, Stop, Verb};
use tokio::sync::watch;
use tonic::{Request, Response, Status, service::Routes};

use crate::{Settings, Shared, instance, instance_targets, leaks, sweep, target, too_slow};
use crate::{aws::Accounts, job::Job, standstill::Standstills};

pub const NAME: ServiceName = ServiceName {
    grpc: SERVICE_NAME,
    resource: "infra-teardown",
};

/// What a caller in the same process hears while its call runs.
#[derive(Clone, Default)]
pub struct Progress {
    /// The answer of `Teardown` so far.
    pub teardown: watch::Sender<TeardownResponse>,
    /// The regions that `FindLeaks` has read so far.
    pub regions: watch::Sender<Vec<RegionAudit>>,
}

/// `management` is None where there is no Kubernetes. Only requests that name a VPC work then.
pub fn routes(
    management: Option<Arc<WorkloadClusters>>,
    settings: Settings,
    progress: Option<Progress>,
    calls: Calls,
) -> Routes {
    let shared = Arc::new(Shared {
        management,
        accounts: Accounts::new(settings.poll_interval),
        standstills: Standstills::new(settings.poll_interval),
        targets: instance_targets::Readings::new(settings.poll_interval),
        settings,
    });
    let edge = Edge {
        shared,
        calls,
        progress,
    };
    Routes::new(InfraTeardownServiceServer::new(edge).max_decoding_message_size(MAX_REQUEST_BYTES))
}

struct Edge {
    shared: Arc<Shared>,
    calls: Calls,
    progress: Option<Progress>,
}

impl Edge {
    async fn job(&self, request: PlanTeardownRequest, stop: &Stop) -> Result<Job, Failure> {
        let resolving = target::resolve(&self.shared, request, stop);
        stop.before(resolving).await.ok_or_else(too_slow)?
    }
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
        let work = async |request: PlanTeardownRequest, stop: Stop| {
            let job = self.job(request, &stop).await?;
            let (plan, standstill) = stop.before(job.plan()).await.ok_or_else(too_slow)??;
            let plan = Some(job.describe(&plan, Vec::new(), standstill));
            Ok(PlanTeardownResponse { plan })
        };
        self.calls
            .serve("PlanTeardown", request, access, work)
            .await
    }

    async fn get_instance_state(
        &self,
        request: Request<GetInstanceStateRequest>,
    ) -> Result<Response<GetInstanceStateResponse>, Status> {
        let access =
            |request: &GetInstanceStateRequest| Access::to(Verb::Look, request.cluster.as_ref());
        let work = async |request, stop: Stop| {
            let reading = instance::state(&self.shared, request);
            stop.before(reading).await.ok_or_else(too_slow)?
        };
        self.calls
            .serve("GetInstanceState", request, access, work)
            .await
    }

    async fn list_instance_targets(
        &self,
        request: Request<ListInstanceTargetsRequest>,
    ) -> Result<Response<ListInstanceTargetsResponse>, Status> {
        let access =
            |request: &ListInstanceTargetsRequest| Access::to(Verb::Look, request.cluster.as_ref());
        let work = async |request, stop: Stop| {
            let reading = instance_targets::list(self.shared.clone(), request);
            stop.before(reading).await.ok_or_else(too_slow)?
        };
        self.calls
            .serve("ListInstanceTargets", request, access, work)
            .await
    }

    async fn find_leaks(
        &self,
        request: Request<FindLeaksRequest>,
    ) -> Result<Response<FindLeaksResponse>, Status> {
        let access = |_: &FindLeaksRequest| Access::to(Verb::Look, None);
        let on_region = |audit: &RegionAudit| {
            if let Some(progress) = &self.progress {
                progress.regions.send_modify(|all| all.push(audit.clone()));
            }
        };
        let work = |request, stop| leaks::find(&self.shared, request, stop, on_region);
        self.calls.serve("FindLeaks", request, access, work).await
    }

    async fn teardown(
        &self,
        request: Request<TeardownRequest>,
    ) -> Result<Response<TeardownResponse>, Status> {
        let access = |request: &TeardownRequest| {
            let overrides = request.options.unwrap_or_default() != TeardownOptions::default()
                || !request.volume_ids.is_empty();
            Access::to(Verb::Act, cluster(request.target.as_ref()))
                .and_if(overrides, Verb::Override)
        };
        let work = async |request: TeardownRequest, stop: Stop| {
            let job = self.job(request.into(), &stop).await?;
            let live = self.progress.as_ref().map(|it| &it.teardown);
            sweep::run(job, &self.shared.settings, stop, live).await
        };
        self.calls.serve("Teardown", request, access, work).await
    }
}

/// The Cluster that access is checked for. None if the request names a VPC, which no single Cluster's rights cover.
fn cluster(target: Option<&TeardownTarget>) -> Option<&ClusterRef> {
    match target?.target.as_ref()? {
        Target::Cluster(cluster) => Some(cluster),
        Target::Vpc(_) => None,
    }
}
