//! `scale-down`.

use std::time::Duration;

use kube::Api;
use offramp::client::ScalePlannerClient;
use offramp::scale_planner::v1::{
    self as api, ApplyScaleDownRequest, Plan, PlanScaleDownRequest, ScaleDown, Victim, VictimReason,
};
use offramp::{ClusterRef, ErrorReason, Failure, text};
use offramp_clusters::ask;
use offramp_kinds::capi::{MachineDeployment, MachineSet, PoolKind};
use offramp_scale_planner::Planner;

use crate::session::{Session, split_kind};
use crate::{Ending, page::Page};

const DEADLINE: Duration = Duration::from_secs(120);
const HARMS_SHOWN: usize = 5;
const EXAMPLES: &str = "Examples:
  kubectl offramp scale-down machinedeployment/prod-md-0 --to 8 -n fleet --dry-run
  kubectl offramp scale-down md/prod-md-0 --to 8 --mark-only";

/// Lower a replica count so that exactly the least disruptive Machines go
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// machineset/NAME or machinedeployment/NAME
    #[arg(value_name = "SET")]
    set: String,
    /// The count to end at
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(0..))]
    to: i32,
    #[arg(long, ignore_case = true, default_value = "least-disruption")]
    strategy: Strategy,
    /// Change nothing
    #[arg(long)]
    dry_run: bool,
    /// Mark the victims, and leave the count to Git or a topology. With the present count, clear the marks
    #[arg(long, conflicts_with = "dry_run")]
    mark_only: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Strategy {
    LeastDisruption,
    Oldest,
    Newest,
    Random,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let (kind, name) = split_kind(&args.set);
    let kind = kind.ok_or_else(|| {
        Failure::invalid(format!(
            "{:?} is neither machineset/NAME nor machinedeployment/NAME",
            args.set
        ))
    })?;
    text::check_name("the set's name", name)?;
    let cluster = match kind.as_str() {
        "machineset" | "ms" => Some(cluster_of::<MachineSet>(name, session).await?),
        "machinedeployment" | "md" => Some(cluster_of::<MachineDeployment>(name, session).await?),
        // The planner says why not.
        _ => None,
    };
    let strategy = match args.strategy {
        Strategy::LeastDisruption => api::Strategy::LeastDisruption,
        Strategy::Oldest => api::Strategy::Oldest,
        Strategy::Newest => api::Strategy::Newest,
        Strategy::Random => api::Strategy::Random,
    };
    let scale_down = Some(ScaleDown {
        cluster,
        kind,
        name: name.to_owned(),
        replicas: Some(args.to),
        strategy: strategy.into(),
    });
    let (remote, local) = (
        session.service().await?.map(ScalePlannerClient::new),
        Planner::new(session.workloads().await?.clone()),
    );

    if args.dry_run {
        let request = PlanScaleDownRequest {
            scale_down,
            snapshot: None,
        };
        let answer = match remote {
            Some(client) => client.plan_scale_down(request, DEADLINE).await?,
            None => local.plan(request, session.stop_after(DEADLINE)).await?,
        };
        let ending = if answer.refusal.is_empty() {
            String::new()
        } else {
            format!(" It would be refused: {}", answer.refusal)
        };
        session.show(&answer, |page, answer| {
            render(
                page,
                answer.plan.as_ref(),
                &format!("Nothing was changed.{ending}"),
            )
        })?;
        return Ok(Ending::blocked_if(!answer.refusal.is_empty()));
    }
    let request = ApplyScaleDownRequest {
        scale_down,
        mark_only: args.mark_only,
        if_generation: 0,
    };
    let answer = match remote {
        Some(client) => client.apply_scale_down(request, DEADLINE).await?,
        None => local.apply(request, session.stop_after(DEADLINE)).await?,
    };
    let ending = match args.mark_only {
        true => format!(
            "The marks are in place for a count of {}; the count itself is unchanged.",
            args.to
        ),
        false => format!("{} now has a count of {}.", args.set, args.to),
    };
    session.show(&answer, |page, answer| {
        render(page, answer.plan.as_ref(), &ending)
    })?;
    Ok(Ending::Done)
}

async fn cluster_of<K: PoolKind>(name: &str, session: &Session) -> anyhow::Result<ClusterRef> {
    let namespace = session.namespace().await?;
    let pool = ask(
        &format!("reading the {}", K::kind(&())),
        Api::<K>::namespaced(session.client().await?, &namespace).get_opt(name),
    )
    .await?;
    let pool = pool.ok_or_else(|| {
        Failure::new(
            ErrorReason::SetNotFound,
            format!("{} {namespace}/{name} does not exist", K::kind(&())),
        )
    })?;
    Ok(ClusterRef::new(namespace, &pool.spec.cluster_name))
}

fn render(page: &mut Page, plan: Option<&Plan>, ending: &str) {
    let plan = plan.cloned().unwrap_or_default();
    let row = |victim: &Victim| {
        let reason = match victim.reason() {
            VictimReason::ChosenByStrategy => format!("{:?}", plan.strategy()),
            reason => format!("{reason:?}"),
        };
        vec![
            victim.machine.clone(),
            victim.zone.clone(),
            reason,
            victim.pods_moved.to_string(),
            victim.volumes_moved.to_string(),
        ]
    };
    if plan.victims.is_empty() {
        page.line("No Machine goes.");
    } else {
        page.table_with(
            &["MACHINE", "ZONE", "REASON", "PODS", "VOLUMES"],
            &plan.victims.iter().map(row).collect::<Vec<_>>(),
            |page, index| {
                let harms = plan
                    .victims
                    .get(index)
                    .map_or(&[][..], |victim| &victim.harms);
                for harm in harms.iter().take(HARMS_SHOWN) {
                    page.hanging(
                        &format!("  {:?}: ", harm.kind()),
                        &format!(
                            "{}: {}",
                            harm.object.clone().unwrap_or_default(),
                            harm.message
                        ),
                    );
                }
                if harms.len() > HARMS_SHOWN {
                    page.hanging("  ", "and more; see -o json");
                }
            },
        );
    }
    page.gap();
    let zones: Vec<_> = plan
        .zones
        .iter()
        .filter(|zone| !zone.name.is_empty())
        .map(|zone| format!("{} {} -> {}", zone.name, zone.before, zone.after))
        .collect();
    if !zones.is_empty() {
        page.hanging("Zones: ", &zones.join(", "));
    }
    plan.notes.iter().for_each(|note| page.line(note));
    page.line(ending);
}
