//! Benchmarks of offramp against what operators use now, such as Cluster API's own drain and `kubectl drain`.
//!
//! Both sides of every ratio are measured in the same run of this program. A missed target is printed as `MISSED`, and
//! does not change the exit code.

#![allow(
    clippy::unwrap_used,
    reason = "a broken lab must end the benchmark at once"
)]

mod burst;
mod disruption;
mod drains;
mod fleet;
mod held_deployments;
mod large_cluster;
mod maintenance;
mod mass_deletion;
mod planner;
mod real_clusters;
mod report;
mod rollouts;
mod teardown;
mod traffic;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Args {
    /// The groups to run [default: all but traffic]
    groups: Vec<Group>,
    /// Runs of each program. A slow baseline runs once
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// The Nodes of large-dry-run's larger cluster
    #[arg(long, default_value_t = 5000)]
    nodes: usize,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Group {
    Drains,
    TightBudget,
    DeadNode,
    SlowPods,
    Rollouts,
    Maintenance,
    SlowApi,
    DryRun,
    MassDeletion,
    HeldDeployments,
    Burst,
    Fleet,
    Planner,
    LargeCluster,
    LargeDryRun,
    Teardown,
    Leaks,
    /// Only inside `tests/pods/isolate`
    Traffic,
}

#[tokio::main]
async fn main() {
    let Args {
        mut groups,
        runs,
        nodes,
    } = Args::parse();
    if groups.is_empty() {
        groups.extend(
            Group::value_variants()
                .iter()
                .filter(|it| **it != Group::Traffic),
        );
    }
    for group in groups {
        match group {
            Group::Drains => drains::quick(runs).await,
            Group::TightBudget => drains::tight_budget(runs).await,
            Group::DeadNode => drains::dead_node(runs).await,
            Group::SlowPods => drains::slow_pods(runs).await,
            Group::Rollouts => rollouts::run().await,
            Group::Maintenance => maintenance::run().await,
            Group::SlowApi => real_clusters::slow_api(runs).await,
            Group::DryRun => real_clusters::dry_run().await,
            Group::MassDeletion => mass_deletion::run(runs).await,
            Group::HeldDeployments => held_deployments::run().await,
            Group::Burst => burst::run().await,
            Group::Fleet => fleet::run(runs).await,
            Group::Planner => planner::run(),
            Group::LargeCluster => large_cluster::run(runs).await,
            Group::LargeDryRun => large_cluster::dry_run_of_all(nodes, runs).await,
            Group::Teardown => teardown::run(runs).await,
            Group::Leaks => teardown::leaks(runs).await,
            Group::Traffic => traffic::run(runs).await,
        }
    }
}
