use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::{SnapshotMemory, WorkloadClusters};
use offramp_drain::{Management, grpc};
use offramp_runtime::ServerArgs;

/// Cordons a Node, evicts its pods and waits for their volumes.
#[derive(Parser)]
#[command(name = "offramp-drain", version)]
// A call stays open for as long as its pods take, so each Node that is leaving needs one. It takes about 200 KiB.
#[command(mut_arg("max_calls", |flag| flag.default_value("2048")))]
#[command(mut_arg("max_calls_per_cluster", |flag| flag.default_value("1024")))]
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
    let routes = |config, calls| {
        let workloads = Arc::new(WorkloadClusters::new(config)?);
        let memory = SnapshotMemory::of_mib(args.snapshot_memory);
        Ok(grpc::routes(Management::new(workloads, memory), calls))
    };
    offramp_runtime::run("offramp-drain", |program| {
        args.server.serve(program, grpc::NAME, None, routes)
    })
}
