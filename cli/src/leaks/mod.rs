//! `leaks`: finds what dead clusters have left in an AWS account.
//!
//! A leak gives exit code 3, even if part of the account could not be read. With no leak, an incomplete audit is an
//! error, so that it cannot be taken for a clean one.

mod render;

use std::time::Duration;

use anyhow::Context;
use offramp::infra_teardown::v1::{
    FindLeaksRequest, FindLeaksResponse, Liveness, RegionAudit, RegionOutcome,
};
use offramp::text;
use offramp_infra_teardown::Settings;

use crate::services::with_updates;
use crate::{Ending, drain::ProgressPrinter, session::Session};

const DEADLINE: Duration = Duration::from_secs(300);
const EXAMPLES: &str = "Examples:
  kubectl offramp leaks --all-regions
  kubectl offramp leaks --region eu-west-1 --cluster-name prod -o json

Exit codes: 0 no leak, 3 a leak was found, 1 none was found but something could not be read.";

/// Find what dead clusters have left in an AWS account. Changes nothing
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("capa_namespace", |arg| arg.hide(true)))]
#[command(mut_arg("max_parallel", |arg| arg.hide(true)))]
pub(crate) struct Args {
    /// May be repeated [default: the region of your AWS configuration]
    #[arg(long, value_name = "REGION", value_delimiter = ',')]
    region: Vec<String>,
    /// Every region of the account. A --region then only says where to ask for their list
    #[arg(long)]
    all_regions: bool,
    /// Only clusters with this Cluster name or EKS name
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<String>,
    /// Judge by AWS alone, and do not ask the kubeconfig's cluster which Clusters it has
    #[arg(long)]
    without_management_cluster: bool,
    #[command(flatten)]
    settings: Settings,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let request = FindLeaksRequest {
        regions: args.region,
        all_regions: args.all_regions,
        cluster_name: args.cluster_name.unwrap_or_default(),
        without_management_cluster: args.without_management_cluster,
    };
    let progress = ProgressPrinter::new(session);
    progress.status("reading AWS");
    let management = async {
        if !session.has_kubeconfig() || args.without_management_cluster {
            return Ok(None);
        }
        let workloads = session.workloads().await.cloned().map(Some);
        workloads
            .context("cannot ask the management cluster (--without-management-cluster skips it)")
    };
    let service = session.infra_teardown(management, args.settings).await?;
    let mut printed = 0;
    let print_regions = |regions: &Vec<RegionAudit>| {
        for audit in regions.iter().skip(printed) {
            progress.line(&render::region_outcome(audit));
        }
        printed = regions.len();
        progress.status(&format!("{} done", text::count(printed, "region")));
    };
    let call = service.client.find_leaks(request, DEADLINE);
    let answer = with_updates(call, &service.progress.regions, print_regions).await?;
    drop(progress);
    session.show(&answer, render::report)?;
    ending(&answer)
}

fn ending(answer: &FindLeaksResponse) -> anyhow::Result<Ending> {
    let mut clusters = answer.clusters.iter();
    if clusters.any(|cluster| cluster.liveness() == Liveness::Dead) {
        return Ok(Ending::Blocked);
    }
    let is_fully_read = |audit: &RegionAudit| {
        matches!(
            audit.outcome(),
            RegionOutcome::Read | RegionOutcome::Disabled
        )
    };
    anyhow::ensure!(
        answer.regions.iter().all(is_fully_read) && answer.management_cluster_failure.is_none(),
        "no leak was found, but not everything could be read"
    );
    Ok(Ending::Done)
}
