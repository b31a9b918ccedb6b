use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::Workloads;
use offramp_runtime::{Server, ServerArgs};
use offramp_scale_planner::{Planner, grpc};

/// Chooses which Machines a scale-down takes.
#[derive(Parser)]
#[command(name = "offramp-scale-planner", version)]
struct Args {
    #[command(flatten)]
    server: ServerArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    offramp_runtime::run("offramp-scale-planner", async |program| {
        args.server.check()?;
        let workloads = Workloads::new(program.kube_config().await?)?;
        let server = Server::new(
            grpc::NAME,
            args.server,
            &program,
            workloads.management().clone(),
        )?;
        let routes = grpc::routes(Planner::new(Arc::new(workloads)), server.calls.clone());
        server.serve(routes).await
    })
}
