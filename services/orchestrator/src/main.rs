use std::process::ExitCode;

use clap::Parser;
use offramp_orchestrator::Args;

fn main() -> ExitCode {
    let args = Args::parse();
    offramp_runtime::run("offramp-orchestrator", |program| {
        offramp_orchestrator::run(args, program)
    })
}
