use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::WorkloadClusters;
use offramp_infra_teardown::{Settings, Sweeper, grpc};
use offramp_runtime::{Server, ServerArgs};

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
    offramp_runtime::run("offramp-infra-teardown", async |program| {
        args.server.check()?;
        let workloads = WorkloadClusters::new(program.kube_config().await?)?;
        let server = Server::new(
            grpc::NAME,
            args.server,
            &program,
            workloads.management().clone(),
        )?;
        let routes = grpc::routes(
            Sweeper::new(Some(Arc::new(workloads)), args.settings),
            server.calls.clone(),
        );
        server.serve(routes).await
    })
}
