//! Removes what a cluster leaves behind in AWS, and nothing else.
//!
//! `target` and `identity` work out where to look and as whom, `aws` lists and deletes, `plan` is the pure
//! step from an inventory to a dependency graph, and `sweep` carries a plan out. `leaks` audits a whole account
//! by the same rules.
//!
//! "The provider" is always Cluster API's AWS provider (CAPA). `plan` defines the words that the rules use, such as
//! owned, maker and tenant.

mod aws;
mod deletions;
pub mod grpc;
mod identity;
mod instance;
mod inventory;
mod job;
mod leaks;
mod listing;
mod plan;
mod standstill;
mod sweep;
mod target;

use std::{sync::Arc, time::Duration};

use offramp::infra_teardown::v1::{
    FindLeaksRequest, FindLeaksResponse, GetInstanceStateRequest, GetInstanceStateResponse,
    PlanTeardownRequest, PlanTeardownResponse, RegionAudit, TeardownRequest, TeardownResponse,
};
use offramp::{ErrorReason, Failure};
use offramp_clusters::WorkloadClusters;
use offramp_kinds::time::parse_duration;
use offramp_runtime::Stop;
use tokio::sync::watch;

/// Receives the answer so far, each time it may have changed.
pub type Live = watch::Sender<TeardownResponse>;

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// Where the AWS provider keeps the Secrets of static identities
    #[arg(
        long,
        env = "OFFRAMP_CAPA_NAMESPACE",
        value_name = "NAME",
        default_value = "capa-system"
    )]
    capa_namespace: String,
    /// Look for other Clusters only in these namespaces [default: all]
    #[arg(
        long,
        env = "OFFRAMP_NAMESPACES",
        value_name = "A,B",
        value_delimiter = ','
    )]
    namespaces: Vec<String>,
    /// How often to look again while AWS is removing something. Back-off scales with it
    #[arg(long, env = "OFFRAMP_POLL_INTERVAL", value_name = "DURATION", default_value = "2s", value_parser = parse_duration)]
    poll_interval: Duration,
    /// Deletions under way at once
    #[arg(
        long,
        env = "OFFRAMP_MAX_PARALLEL",
        value_name = "N",
        default_value = "64"
    )]
    max_parallel: std::num::NonZeroUsize,
}

/// The service itself, with one method for each RPC. The gRPC server and the CLI both call it.
#[derive(Clone)]
pub struct Sweeper(Arc<Shared>);

struct Shared {
    /// None where there is no Kubernetes. Only requests that name a VPC work then.
    management: Option<Arc<WorkloadClusters>>,
    accounts: aws::Accounts,
    standstills: standstill::Standstills,
    settings: Settings,
}

impl Sweeper {
    pub fn new(management: Option<Arc<WorkloadClusters>>, settings: Settings) -> Self {
        Self(Arc::new(Shared {
            management,
            accounts: aws::Accounts::new(settings.poll_interval),
            standstills: standstill::Standstills::new(settings.poll_interval),
            settings,
        }))
    }

    pub async fn plan(
        &self,
        request: PlanTeardownRequest,
        stop: Stop,
    ) -> Result<PlanTeardownResponse, Failure> {
        let planning = async {
            let job = target::resolve(
                &self.0,
                request.target,
                request.options,
                request.links,
                &stop,
            )
            .await?;
            let (plan, _) = job.plan().await?;
            Ok(PlanTeardownResponse {
                plan: Some(job.describe(&plan, Vec::new())),
            })
        };
        stop.before(planning).await.ok_or_else(too_slow)?
    }

    pub async fn teardown(
        &self,
        request: TeardownRequest,
        stop: Stop,
        live: Option<Live>,
    ) -> Result<TeardownResponse, Failure> {
        let job = stop
            .before(target::resolve(
                &self.0,
                request.target,
                request.options,
                request.links,
                &stop,
            ))
            .await
            .ok_or_else(too_slow)??;
        sweep::run(job, &self.0.settings, stop, live).await
    }

    /// `on_region` is told of each region as soon as it has been read.
    pub async fn find_leaks(
        &self,
        request: FindLeaksRequest,
        stop: Stop,
        on_region: impl Fn(&RegionAudit),
    ) -> Result<FindLeaksResponse, Failure> {
        leaks::find(&self.0, request, stop, on_region).await
    }

    pub async fn instance_state(
        &self,
        request: GetInstanceStateRequest,
        stop: Stop,
    ) -> Result<GetInstanceStateResponse, Failure> {
        stop.before(instance::state(&self.0, request))
            .await
            .ok_or_else(too_slow)?
    }
}

fn too_slow() -> Failure {
    Failure::new(
        ErrorReason::ApiError,
        "the call ended before AWS had answered",
    )
}
