//! `scale-down`: turns the flags into a request to the scale planner, and shows its plan.
//!
//! A "set" or "pool" is a MachineSet or a MachineDeployment. The "victims" are the Machines that the plan removes.

use std::time::Duration;

use offramp::scale_planner::v1::{
    self as api, ApplyScaleDownRequest, Plan, PlanScaleDownRequest, ScaleDown, Victim, VictimReason,
};
use offramp::{Failure, text};
use offramp_kinds::capi::{MachineDeployment, MachineSet, Pool};
use offramp_scale_planner::refusal_for_harm;

use crate::page::{self, Page};
use crate::session::Session;
use crate::target::{Kind, Target, find};
use crate::{Ending, removals};

/// Long, because the planner reads every pod of the cluster.
const DEADLINE: Duration = Duration::from_secs(290);
const HARMS_SHOWN: usize = 5;
const EXAMPLES: &str = "Examples:
  kubectl offramp scale-down machinedeployment/prod-md-0 --to 8 -n fleet --dry-run
  kubectl offramp scale-down md/prod-md-0 --by 2 --fail-on-harm
  kubectl offramp scale-down md/prod-md-0 --to 8 --mark-only";

/// Lower a replica count so that exactly the least disruptive Machines go
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("count").required(true))]
pub(crate) struct Args {
    /// machineset/NAME or machinedeployment/NAME
    #[arg(required = true, num_args = 1..=2)]
    target: Vec<String>,
    /// The count to end at
    #[arg(long, value_name = "N", group = "count", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i32).range(0..))]
    to: Option<i32>,
    /// How many fewer than now. Unlike --to, this acts again each time that it is run
    #[arg(long, value_name = "N", group = "count", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    by: Option<i32>,
    #[arg(long, ignore_case = true, default_value = "least-disruption")]
    strategy: Strategy,
    /// Change nothing
    #[arg(long)]
    dry_run: bool,
    /// Mark the victims, and leave the count to Git or a topology. With the present count, clear the marks
    #[arg(long, conflicts_with = "dry_run")]
    mark_only: bool,
    /// Change nothing, and exit with 3, if the plan would do harm or the workload cluster cannot be read
    #[arg(long)]
    fail_on_harm: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Strategy {
    LeastDisruption,
    Oldest,
    Newest,
    Random,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let (scale_down, if_generation) = requested_scale_down(&args, session).await?;
    let replicas = scale_down.replicas();
    let set = format!("{}/{}", scale_down.kind, scale_down.name);
    let cluster = scale_down.cluster.clone().unwrap_or_default();
    let planner = session.scale_planner().await?;
    if args.dry_run {
        let request = PlanScaleDownRequest {
            scale_down: Some(scale_down),
            snapshot: None,
        };
        let mut answer = planner.plan_scale_down(request, DEADLINE).await?;
        let plan = answer.plan.clone().unwrap_or_default();
        if args.fail_on_harm && answer.refusal.is_empty() {
            answer.refusal = refusal_for_harm(&plan).unwrap_or_default();
        }
        let summary = match answer.refusal.as_str() {
            "" => "Nothing was changed.".to_owned(),
            refusal => format!("Nothing was changed. It would be refused: {refusal}"),
        };
        warn_if_blind(&plan);
        removals::warn_if_unattended(victims(&plan), &cluster, session).await?;
        session.show(&answer, |page, _| render(page, &plan, &summary))?;
        return Ok(Ending::blocked_if(!answer.refusal.is_empty()));
    }
    let request = ApplyScaleDownRequest {
        scale_down: Some(scale_down),
        mark_only: args.mark_only,
        if_generation,
        fail_on_harm: args.fail_on_harm,
    };
    let answer = planner.apply_scale_down(request, DEADLINE).await?;
    let summary = if !answer.refusal.is_empty() {
        format!("Nothing was changed. {}", answer.refusal)
    } else if args.mark_only && answer.plan.as_ref().is_none_or(|it| it.victims.is_empty()) {
        "No Machine has offramp's mark now, and the count is unchanged.".to_owned()
    } else if args.mark_only {
        format!("The marks are in place for a count of {replicas}; the count itself is unchanged.")
    } else {
        format!("{set} now has a count of {replicas}.")
    };
    let plan = answer.plan.clone().unwrap_or_default();
    warn_if_blind(&plan);
    removals::warn_if_unattended(victims(&plan), &cluster, session).await?;
    session.show(&answer, |page, _| render(page, &plan, &summary))?;
    Ok(Ending::blocked_if(!answer.refusal.is_empty()))
}

/// A plan is "blind" if the workload cluster could not be read. This also warns of parts that could not be read.
fn warn_if_blind(plan: &Plan) {
    if plan.victims.is_empty() {
        return;
    }
    if plan.blind() {
        page::warn(
            "warning: the workload cluster could not be read, so the plan knows of no pod and no harm",
        );
    }
    for unread in &plan.unread {
        page::warn(&format!(
            "warning: the plan may miss some harm: {}",
            text::printable(unread)
        ));
    }
}

fn victims(plan: &Plan) -> impl Iterator<Item = String> {
    plan.victims.iter().map(|it| it.machine.clone())
}

/// The scale-down that the flags ask for, and the request's `if_generation`.
///
/// The count is always absolute, so that a repeated call removes no more Machines. `--by` is subtracted from the set's
/// present count, so the result is valid only for the set's present generation. With `--to`, the generation is 0,
/// which the planner does not check.
async fn requested_scale_down(args: &Args, session: &Session) -> anyhow::Result<(ScaleDown, i64)> {
    let target = Target::parse(
        &args.target,
        Kind::MachineDeployment,
        session.chosen_namespace()?,
    )?;
    let (kind, name) = (target.kind.word(), target.name.clone());
    let pool = match target.kind {
        // These are sent on, so that the planner can explain why it refuses them.
        Kind::MachinePool | Kind::ControlPlane => None,
        Kind::MachineSet => Some(find::object::<MachineSet>(&target, session).await?.0),
        _ => {
            let target = target.only(&[Kind::MachineDeployment, Kind::MachineSet])?;
            Some(find::object::<MachineDeployment>(&target, session).await?.0)
        }
    };
    let cluster = pool.as_ref().map(Pool::cluster);
    let (replicas, if_generation) = match (args.by, pool) {
        (Some(by), Some(pool)) if by > pool.spec.replicas => {
            let message = format!(
                "{kind}/{name} has a count of {}, so it cannot go down by {by}",
                pool.spec.replicas
            );
            return Err(Failure::invalid(message).into());
        }
        (Some(by), Some(pool)) => (
            pool.spec.replicas - by,
            pool.metadata.generation.unwrap_or(0),
        ),
        _ => (args.to.unwrap_or(0), 0),
    };
    let strategy = match args.strategy {
        Strategy::LeastDisruption => api::Strategy::LeastDisruption,
        Strategy::Oldest => api::Strategy::Oldest,
        Strategy::Newest => api::Strategy::Newest,
        Strategy::Random => api::Strategy::Random,
    };
    let scale_down = ScaleDown {
        cluster,
        kind,
        name,
        replicas: Some(replicas),
        strategy: strategy.into(),
    };
    Ok((scale_down, if_generation))
}

fn render(page: &mut Page, plan: &Plan, summary: &str) {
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
        let header = ["MACHINE", "ZONE", "REASON", "PODS", "VOLUMES"];
        page.table_with(&header, &plan.victims, row, |page, victim| {
            for harm in victim.harms.iter().take(HARMS_SHOWN) {
                let object = harm.object.clone().unwrap_or_default();
                let lead = format!("  {:?}: ", harm.kind());
                page.hanging(&lead, &format!("{object}: {}", harm.message));
            }
            if victim.harms.len() > HARMS_SHOWN {
                page.hanging("  ", "and more; see -o json");
            }
        });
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
    page.line(summary);
}
