use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::WorkloadClusters;
use offramp_node_deletion::grpc;
use offramp_runtime::ServerArgs;

/// Deletes the Node objects that Machines leave behind.
#[derive(Parser)]
#[command(name = "offramp-node-deletion", version)]
struct Args {
    #[command(flatten)]
    server: ServerArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let routes = |config, calls| {
        let workloads = Arc::new(WorkloadClusters::new(config)?);
        Ok(grpc::routes(workloads, calls))
    };
    offramp_runtime::run("offramp-node-deletion", |program| {
        args.server.serve(program, grpc::NAME, None, routes)
    })
}
