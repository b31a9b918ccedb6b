use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::{SnapshotMemory, WorkloadClusters};
use offramp_drain::{Drainer, grpc};
use offramp_runtime::{Server, ServerArgs};

/// Cordons a Node, evicts its pods and waits for their volumes.
#[derive(Parser)]
#[command(name = "offramp-drain", version)]
struct Args {
    #[command(flatten)]
    server: ServerArgs,
    /// Memory for snapshots of clusters, for all calls together. Keep it to half of the Pod's limit
    #[arg(
        long,
        env = "OFFRAMP_SNAPSHOT_MEMORY",
        value_name = "MIB",
        default_value_t = 512
    )]
    snapshot_memory: usize,
}

fn main() -> ExitCode {
    let args = Args::parse();
    offramp_runtime::run("offramp-drain", async |program| {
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
            Drainer::new(Arc::new(workloads), memory),
            server.calls.clone(),
        );
        server.serve(routes).await
    })
}
