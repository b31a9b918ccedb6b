//! `teardown`: plans the deletion of what a cluster has left in AWS and, with `--yes`, carries it out.
//!
//! The target is a Cluster, or a VPC and a cluster name that the user has typed. With `--yes` the service is called
//! until it is done, only a person can help, the timeout has passed, or the user interrupts.
//!
//! A "link" says that an Elastic IP or an internet gateway was part of the VPC, which AWS no longer shows once it is
//! detached. The service deletes nothing until the request has every link that the deletions would destroy. New links
//! are saved to disk before they are sent back, so an interrupted run does not lose them.

pub(crate) mod render;
mod state;
mod volumes;

use std::time::{Duration, Instant};

use offramp::infra_teardown::v1::teardown_target::Target;
use offramp::infra_teardown::v1::{
    Plan, ResourceClass, Scope, TeardownOptions, TeardownRequest, TeardownResponse, TeardownTarget,
};
use offramp::{ErrorReason, Failure, text};
use offramp_infra_teardown::Settings;
use offramp_kinds::time::parse_duration;

use self::state::{LinkFile, SeenFile};
use crate::services::{InfraTeardown, with_updates};
use crate::{Ending, drain::ProgressPrinter, page, session::Session, target::find};

const PLAN_DEADLINE: Duration = Duration::from_secs(120);
/// The pause between calls while the teardown waits for Cluster API's AWS provider. It is a quarter of the time since
/// the last deletion, kept within these two limits.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const EXAMPLES: &str = "Examples:
  kubectl offramp teardown --cluster fleet/prod
  kubectl offramp teardown --vpc vpc-0abc1234 --cluster-name prod --region eu-west-1 --yes
  kubectl offramp teardown --delete-volume vol-0abc1234 --cluster-name prod --region eu-west-1";

/// Show what a cluster has left in AWS and, with --yes, delete what it owns
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
#[command(group = clap::ArgGroup::new("place").args(["target", "cluster", "region"]).required(true))]
pub(crate) struct Args {
    /// cluster/NAME, in place of --cluster
    #[arg(num_args = 0..=2, group = "which")]
    #[arg(conflicts_with_all = ["vpc", "cluster_name", "eks_cluster_name", "account"])]
    target: Vec<String>,
    /// With this Cluster's own AWS identity. The VPC is left to its provider
    #[arg(long, value_name = "NS/NAME", group = "which")]
    #[arg(conflicts_with_all = ["vpc", "cluster_name", "eks_cluster_name", "account"])]
    cluster: Option<String>,
    /// With your own AWS credentials, and no Kubernetes. The VPC goes too, if the cluster owns it
    #[arg(long, value_name = "ID", group = "which", requires_all = ["cluster_name", "region"])]
    vpc: Option<String>,
    /// The name that the Cluster had
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    cluster_name: Option<String>,
    /// For EKS, the name that the EKS cluster had
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    eks_cluster_name: Option<String>,
    /// The region of the VPC or the volumes
    #[arg(long, requires = "cluster_name")]
    region: Option<String>,
    /// Refuse credentials for any other account. With it, a VPC that does not exist counts as gone
    #[arg(long, value_name = "ID")]
    account: Option<String>,

    /// Delete. Without it, this only plans
    #[arg(long)]
    yes: bool,
    /// Terminate the cluster's instances, first
    #[arg(long)]
    terminate_instances: bool,
    /// Lift deletion protection from the cluster's load balancers
    #[arg(long)]
    delete_protected: bool,
    /// Delete what has the cluster's tag but no maker's mark. For clusters that other tools made
    #[arg(long)]
    trust_cluster_tags: bool,
    /// Delete these volumes of the EBS CSI driver's, and their data. Needs no --vpc
    #[arg(long, value_name = "ID", num_args = 1.., group = "which")]
    delete_volume: Vec<String>,
    /// Print the plan for Graphviz
    #[arg(long, conflicts_with = "yes")]
    graph: bool,
    /// How long to try (0: for ever)
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    settings: Settings,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let cluster = find::cluster(&args.target, args.cluster.as_deref(), session).await?;
    let management = async {
        match cluster {
            Some(_) => session.workloads().await.cloned().map(Some),
            None => Ok(None),
        }
    };
    let service = session.infra_teardown(management, args.settings).await?;
    let name = cluster
        .as_ref()
        .map(ToString::to_string)
        .or(args.vpc.clone());
    let link_file = LinkFile::named(&name.unwrap_or_default())?;
    let links = link_file.read()?;
    let target_is_typed = cluster.is_none();
    let scope = Scope {
        account_id: args.account.unwrap_or_default(),
        region: args.region.unwrap_or_default(),
        vpc_id: args.vpc.unwrap_or_default(),
        cluster_name: args.cluster_name.unwrap_or_default(),
        kubernetes_name: args.eks_cluster_name.unwrap_or_default(),
    };
    let target = Some(TeardownTarget {
        target: Some(cluster.map_or(Target::Vpc(scope), Target::Cluster)),
    });
    let options = Some(TeardownOptions {
        terminate_instances: args.terminate_instances,
        delete_protected: args.delete_protected,
        trust_cluster_tags: args.trust_cluster_tags,
        delete_volumes: false,
    });
    let request = TeardownRequest {
        target,
        options,
        links,
        volume_ids: volumes::ids(&args.delete_volume),
    };
    if args.yes && request.volume_ids.is_empty() {
        return delete(&service, request, &link_file, args.timeout, session).await;
    }

    let answer = service
        .client
        .plan_teardown(request.clone().into(), PLAN_DEADLINE)
        .await;
    let plan = answer.map_err(with_flag_hint)?.plan.unwrap_or_default();
    check_names(&plan, target_is_typed)?;
    let named = volumes::find(&plan, &request.volume_ids)?;
    if args.yes {
        volumes::announce(&named, &ProgressPrinter::new(session));
        return delete(&service, request, &link_file, args.timeout, session).await;
    }
    if args.graph {
        page::print(&render::graphviz(&plan));
    } else {
        session.show(&plan, |page, plan| {
            render::tree(page, plan);
            if !render::has_vpc(plan) {
                render::not_found(page, plan);
            }
            page.line("Nothing was changed. --yes deletes what is owned.");
        })?;
    }
    Ok(Ending::blocked_if(
        plan.blockers
            .iter()
            .any(|blocker| !blocker.waiting_can_help),
    ))
}

async fn delete(
    service: &InfraTeardown,
    mut request: TeardownRequest,
    links: &LinkFile,
    timeout: Duration,
    session: &Session,
) -> anyhow::Result<Ending> {
    session.catch_interrupts()?;
    let progress = ProgressPrinter::new(session);
    let started = Instant::now();
    let mut deleted = Vec::new();
    let left = || {
        if timeout.is_zero() {
            Duration::MAX
        } else {
            timeout.saturating_sub(started.elapsed())
        }
    };
    let target = request.target.as_ref().and_then(|it| it.target.as_ref());
    let target_is_typed = matches!(target, Some(Target::Vpc(_)));
    let mut has_seen_vpc = false;
    let mut last_deletion = Instant::now();
    let mut answer = loop {
        let answer = call(service, request.clone(), left(), &progress)
            .await
            .map_err(with_flag_hint)?;
        let plan = answer.plan.clone().unwrap_or_default();
        deleted.extend(answer.deleted.iter().cloned());
        if deleted.is_empty() {
            check_names(&plan, target_is_typed)?;
        }
        has_seen_vpc |= render::has_vpc(&plan) || !deleted.is_empty();
        if !answer.deleted.is_empty() {
            last_deletion = Instant::now();
        }
        let has_new_links = plan.links.iter().any(|link| !request.links.contains(link));
        if has_new_links {
            links.write(&plan.links)?;
        }
        request.links = plan.links;
        // A missing VPC counts as gone only if the request names the account. The answer's scope names it, so send
        // that from now on. Otherwise, the call after the VPC's deletion would fail.
        if let (Some(Target::Vpc(scope)), Some(seen)) = (
            request.target.as_mut().and_then(|it| it.target.as_mut()),
            plan.scope,
        ) {
            *scope = seen;
        }
        let can_make_progress = has_new_links
            || !answer.deleted.is_empty()
            || plan.blocker_count == 0
            || plan.blockers.iter().any(|it| it.waiting_can_help);
        if answer.done
            || !can_make_progress
            || left().is_zero()
            || session.interrupted.is_cancelled()
        {
            break answer;
        }
        // While the AWS provider is deleting, a call returns at once. That takes a while, so pause between calls.
        if plan
            .blockers
            .iter()
            .any(|blocker| blocker.reason() == offramp::BlockerReason::WaitingForClusterApi)
        {
            let pause = (last_deletion.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            let pause = tokio::time::sleep(pause.min(left()));
            session.interrupted.run_until_cancelled(pause).await;
        }
    };
    drop(progress);
    answer.deleted = deleted;
    session.show(&answer, |page, answer| {
        page.gap();
        page.line(&format!(
            "{}: {} deleted.",
            if answer.done { "Done" } else { "Stopped" },
            text::count(answer.deleted.len(), "resource")
        ));
        if let Some(plan) = &answer.plan {
            render::tree(page, plan);
            if !has_seen_vpc {
                render::not_found(page, plan);
            }
        }
    })?;
    Ok(Ending::blocked_if(!answer.done))
}

/// Makes one `Teardown` call, and prints each resource that it deletes.
async fn call(
    service: &InfraTeardown,
    request: TeardownRequest,
    limit: Duration,
    progress: &ProgressPrinter,
) -> Result<TeardownResponse, Failure> {
    let mut deletions_printed = 0;
    let mut print_update = |answer: &TeardownResponse| {
        remember_names(answer);
        answer
            .deleted
            .iter()
            .skip(deletions_printed)
            .for_each(|resource| progress.line(&format!("{resource} deleted")));
        deletions_printed = answer.deleted.len();
        let Some(plan) = &answer.plan else { return };
        let owned = text::count(render::number_of(plan, ResourceClass::Owned), "resource");
        progress.status(&match plan.blockers.first() {
            Some(top) => format!("{owned} left; {}", top.message),
            None => format!("{owned} left"),
        });
    };
    let call = service.client.teardown(request, service.deadline(limit));
    let answer = with_updates(call, &service.progress.teardown, &mut print_update).await;
    answer.inspect(print_update)
}

/// Writes the `SeenFile` once an answer shows that the cluster has, or had, resources in the VPC. This runs on every
/// update, so that the file exists even if the run is killed.
fn remember_names(answer: &TeardownResponse) {
    let Some(plan) = &answer.plan else { return };
    let has_found_cluster =
        !answer.deleted.is_empty() || render::number_of(plan, ResourceClass::Owned) > 0;
    if let Some(scope) = plan.scope.as_ref().filter(|_| has_found_cluster) {
        // Without the file, a second run ends in an error that changes nothing. That is no reason to stop this one.
        let _ = SeenFile::of(scope).and_then(|file| file.write());
    }
}

/// A mistyped cluster name owns nothing, and would look like a finished teardown. So a typed name that nothing in the
/// VPC carries is an error, unless an earlier run has seen it there.
fn check_names(plan: &Plan, target_is_typed: bool) -> anyhow::Result<()> {
    let Some(scope) = plan.scope.as_ref() else {
        return Ok(());
    };
    if !target_is_typed || !plan.names_unseen || SeenFile::of(scope)?.exists() {
        return Ok(());
    }
    let names = match plan.names_in_vpc.as_slice() {
        [] => "it has no cluster's tags at all".to_owned(),
        names => format!("the names on it are {}", text::capped_list(names, 10)),
    };
    let message = format!(
        "nothing in {} has the name {:?}: {names}",
        scope.vpc_id, scope.cluster_name
    );
    let remedy =
        "Nothing was changed. If the name is right, the cluster has nothing left in this VPC.";
    Err(Failure::new(ErrorReason::TargetMismatch, message)
        .with_remedy(remedy)
        .into())
}

fn with_flag_hint(failure: Failure) -> Failure {
    match failure.reason {
        ErrorReason::VpcNotFound => failure
            .with_remedy("Check the credentials and --region. If both are right, --account clears what the VPC left."),
        _ => failure,
    }
}
