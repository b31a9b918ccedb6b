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
mod instance_targets;
mod inventory;
mod job;
mod leaks;
mod listing;
mod plan;
mod standstill;
mod sweep;
mod target;

use std::{sync::Arc, time::Duration};

use offramp::{ErrorReason, Failure};
use offramp_clusters::WorkloadClusters;
use offramp_kinds::time::parse_duration;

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

/// What the calls of one replica share.
struct Shared {
    management: Option<Arc<WorkloadClusters>>,
    accounts: aws::Accounts,
    standstills: standstill::Standstills,
    targets: instance_targets::Readings,
    settings: Settings,
}

fn too_slow() -> Failure {
    Failure::new(
        ErrorReason::ApiError,
        "the call ended before AWS had answered",
    )
}
