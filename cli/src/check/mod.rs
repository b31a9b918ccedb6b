//! `check`: asks the scale planner what would block or hurt a rollout or a drain, in one cluster or in many.
//!
//! A cluster that cannot be checked does not stop the others. It is reported as not checked, and the command then ends
//! with an error, so that a pipeline cannot take it for clean.

mod render;
mod report;
mod requests;

use std::time::Duration;

use futures::{StreamExt, stream};
use offramp::client::ScalePlannerClient;
use offramp::scale_planner::v1::{CheckRequest, CheckResponse};
use offramp::{Failure, text};
use report::{ClusterReport, Outcome, Report};

use crate::Ending;
use crate::drain::ProgressPrinter;
use crate::session::Session;

/// The deadline for each cluster. It is long because a cluster of 150,000 pods means gigabytes to read.
const DEADLINE: Duration = Duration::from_secs(290);
const CLUSTERS_AT_ONCE: usize = 8;
const EXAMPLES: &str = "Examples:
  kubectl offramp check
  kubectl offramp check machinedeployment/prod-md-0 -n fleet
  kubectl offramp check -A -l env=prod --fail-on hurts -o json

Exit codes: 0 clean, 3 findings, 1 something could not be checked.";

/// Say what would block or hurt a rollout, or the drain of any one Node. Changes nothing
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The next rollout of a machinedeployment or a controlplane, or each Node of any other target by itself
    /// [default: the kubeconfig's own cluster]
    #[arg(num_args = 0..=2, conflicts_with_all = ["all_namespaces", "selector"])]
    target: Vec<String>,
    /// Check the Clusters that match this label selector
    #[arg(short = 'l', long, conflicts_with = "cluster")]
    selector: Option<String>,
    /// A Cluster to check, in place of the kubeconfig's own cluster. May be repeated
    #[arg(
        long,
        value_name = "NS/NAME",
        value_delimiter = ',',
        conflicts_with = "all_namespaces"
    )]
    cluster: Vec<String>,
    /// Check every Cluster, in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The least severe finding that gives exit code 3
    #[arg(
        long,
        ignore_case = true,
        value_name = "SEVERITY",
        default_value = "blocks"
    )]
    fail_on: FailOn,
    /// Send no dry runs, and so miss what only webhooks, policies and quotas can say
    #[arg(long)]
    no_rehearsal: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum FailOn {
    Blocks,
    Hurts,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let mut requests = requests::of(&args, session).await?;
    for request in &mut requests {
        request.rehearse = !args.no_rehearsal;
    }
    let report = Report::new(check_all(requests, &session.scale_planner().await?).await);
    session.show(&report, render::report)?;
    match report.result {
        Outcome::NotChecked => {
            let unchecked = report
                .clusters
                .iter()
                .filter(|it| it.result == Outcome::NotChecked)
                .count();
            anyhow::bail!(
                "{} could not be checked in full",
                text::count(unchecked, "cluster")
            )
        }
        Outcome::Blocks => Ok(Ending::Blocked),
        Outcome::Hurts => Ok(Ending::blocked_if(args.fail_on == FailOn::Hurts)),
        Outcome::Clean => Ok(Ending::Done),
    }
}

/// One report for each request, sorted by cluster. A cluster that fails or stalls holds up no other.
async fn check_all(
    requests: Vec<CheckRequest>,
    planner: &ScalePlannerClient,
) -> Vec<ClusterReport> {
    let total = requests.len();
    let progress = ProgressPrinter::on_stderr();
    progress.status(&format!("checking {}", text::count(total, "cluster")));
    let check = async |request: CheckRequest| {
        let answer = check_one(request.clone(), planner).await;
        ClusterReport::new(&request, answer.map_err(with_service_hint))
    };
    let mut finished = stream::iter(requests)
        .map(check)
        .buffer_unordered(CLUSTERS_AT_ONCE);
    let mut reports = Vec::new();
    while let Some(report) = finished.next().await {
        if total > 1 {
            progress.line(&format!(
                "[{}/{total}] {}: {}",
                reports.len() + 1,
                report.cluster,
                render::outcome(report.result)
            ));
        }
        reports.push(report);
    }
    reports.sort_by(|a, b| a.cluster.cmp(&b.cluster));
    reports
}

/// A caller who may only look gets a check with no rehearsal.
async fn check_one(
    mut request: CheckRequest,
    planner: &ScalePlannerClient,
) -> Result<CheckResponse, Failure> {
    match planner.check(request.clone(), DEADLINE).await {
        Err(refusal) if request.rehearse && refusal.code == tonic::Code::PermissionDenied => {
            request.rehearse = false;
            let mut answer = planner.check(request, DEADLINE).await?;
            answer.notes.push(format!(
                "A rehearsal needs the verb act: {}.",
                refusal.message
            ));
            Ok(answer)
        }
        answer => answer,
    }
}

fn with_service_hint(failure: Failure) -> Failure {
    match failure.code {
        tonic::Code::Unimplemented => {
            Failure::new(failure.reason, "the service is not the scale-planner")
                .with_remedy("Leave out --service, or point it at the scale-planner.")
        }
        _ => failure,
    }
}
