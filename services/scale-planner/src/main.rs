use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::{SnapshotMemory, WorkloadClusters};
use offramp_runtime::ServerArgs;
use offramp_scale_planner::{Planner, grpc};

/// Chooses which Machines a scale-down takes.
#[derive(Parser)]
#[command(name = "offramp-scale-planner", version)]
struct Args {
    #[command(flatten)]
    server: ServerArgs,
    /// Memory for snapshots of clusters, for all calls together. Keep it to half of the Pod's limit
    #[arg(
        long,
        env = "OFFRAMP_SNAPSHOT_MEMORY",
        value_name = "MIB",
        default_value_t = 1024
    )]
    snapshot_memory: usize,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let routes = |config, calls| {
        let workloads = Arc::new(WorkloadClusters::new(config)?);
        let memory = SnapshotMemory::of_mib(args.snapshot_memory);
        Ok(grpc::routes(Planner::new(workloads, memory), calls))
    };
    offramp_runtime::run("offramp-scale-planner", |program| {
        args.server.serve(
            program,
            grpc::NAME,
            Some(grpc::access_of_large_request),
            routes,
        )
    })
}
