use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::WorkloadClusters;
use offramp_node_deletion::grpc;
use offramp_runtime::{Server, ServerArgs};

/// Deletes the Node objects that Machines leave behind.
#[derive(Parser)]
#[command(name = "offramp-node-deletion", version)]
struct Args {
    #[command(flatten)]
    server: ServerArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    offramp_runtime::run("offramp-node-deletion", async |program| {
        args.server.check()?;
        let workloads = WorkloadClusters::new(program.kube_config().await?)?;
        let server = Server::new(
            grpc::NAME,
            args.server,
            &program,
            workloads.management().clone(),
        )?;
        let routes = grpc::routes(Arc::new(workloads), server.calls.clone());
        server.serve(routes).await
    })
}
