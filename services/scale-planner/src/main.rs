use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::{SnapshotMemory, WorkloadClusters};
use offramp_runtime::{Server, ServerArgs};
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
    offramp_runtime::run("offramp-scale-planner", async |program| {
        args.server.check()?;
        let workloads = WorkloadClusters::new(program.kube_config().await?)?;
        let server = Server::new(
            grpc::NAME,
            args.server,
            &program,
            workloads.management().clone(),
        )?;
        let memory = SnapshotMemory::of_mib(args.snapshot_memory);
        let routes = grpc::routes(
            Planner::new(Arc::new(workloads), memory),
            server.calls.clone(),
        );
        server
            .taking_large_requests(grpc::access_of_large_request)
            .serve(routes)
            .await
    })
}
