use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::WorkloadClusters;
use offramp_infra_teardown::{Settings, grpc};
use offramp_runtime::ServerArgs;

/// Removes what a cluster leaves behind in AWS, or names what holds it.
#[derive(Parser)]
#[command(name = "offramp-infra-teardown", version)]
struct Args {
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    settings: Settings,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let routes = |config, calls| {
        let workloads = Arc::new(WorkloadClusters::new(config)?);
        Ok(grpc::routes(Some(workloads), args.settings, None, calls))
    };
    offramp_runtime::run("offramp-infra-teardown", |program| {
        args.server.serve(program, grpc::NAME, None, routes)
    })
}
