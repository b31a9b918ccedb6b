use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use offramp_clusters::Workloads;
use offramp_drain::{Drainer, grpc};
use offramp_runtime::{Server, ServerArgs};

/// Cordons a Node, evicts its pods and waits for their volumes.
#[derive(Parser)]
#[command(name = "offramp-drain", version)]
struct Args {
    #[command(flatten)]
    server: ServerArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    offramp_runtime::run("offramp-drain", async |program| {
        args.server.check()?;
        let workloads = Workloads::new(program.kube_config().await?)?;
        let server = Server::new(
            grpc::NAME,
            args.server,
            &program,
            workloads.management().clone(),
        )?;
        let routes = grpc::routes(Drainer::new(Arc::new(workloads)), server.calls.clone());
        server.serve(routes).await
    })
}
