//! `force`: takes one deleting Machine out of the queue, and gives its drain a hard deadline or skips its volume wait.
//!
//! At a hard deadline, the pods that budgets still hold are deleted. So the command first lists the pods under budgets
//! and asks, unless `--yes` is given. After the answer it checks that no pod has joined that list. Only then does it
//! annotate the Machine, which is all that it changes.

use std::io::{self, Write};
use std::time::Duration;

use jiff::Timestamp;
use offramp::drain::v1::{PlannedPod, PodAction, PreviewDrainResponse};
use offramp::{BlockerReason, ErrorReason, Failure, ObjectRef, text};
use offramp_kinds::capi::{self, Machine};
use offramp_kinds::marks::{self, pace};
use offramp_kinds::{deletion_time, is_deleting, kubectl, reference, time};
use serde_json::json;

use super::force_marks;
use crate::drain::{self, preview_of_machine};
use crate::page::{self, Page};
use crate::session::Session;
use crate::{Ending, blockers, removals};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(300);
const EXAMPLES: &str = "Examples:
  kubectl offramp force machine/prod-md-0-x7k2p -n fleet
  kubectl offramp force machine/prod-md-0-x7k2p -n fleet --now
  kubectl offramp force machine/prod-md-0-x7k2p -n fleet --override-pdbs-after 10m --yes
  kubectl offramp force machine/prod-md-0-x7k2p -n fleet --skip-volume-wait";

/// Get one deleting Machine out of the queue and past its budgets. It shows what that costs, and asks
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// machine/NAME or node/NAME
    #[arg(required = true, num_args = 1..=2)]
    target: Vec<String>,
    /// Delete the pods that budgets still hold, so that the drain is over this long after it began
    /// [default: 5m, or none with --now or --skip-volume-wait]
    #[arg(long, value_name = "DURATION", value_parser = parse_deadline)]
    override_pdbs_after: Option<Duration>,
    /// Do not wait for volumes to detach
    #[arg(long)]
    skip_volume_wait: bool,
    /// Only pass the queue and the window. Its budgets still hold, unless it already has a hard deadline
    #[arg(long, conflicts_with = "override_pdbs_after")]
    now: bool,
    /// Take a force back. Pods that have gone stay gone
    #[arg(long, conflicts_with_all = ["override_pdbs_after", "skip_volume_wait", "now"])]
    undo: bool,
    /// Show what it would do, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

fn parse_deadline(text: &str) -> Result<Duration, String> {
    let deadline = time::parse_duration(text)?;
    if deadline < Duration::from_secs(1) {
        return Err(
            "the shortest deadline is 1s, which also cuts every grace period to 1s".to_owned(),
        );
    }
    Ok(deadline)
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let default = (!args.skip_volume_wait && !args.now).then_some(DEFAULT_DEADLINE);
    let deadline = args.override_pdbs_after.or(default);
    let machine = super::read(&args.target, session).await?;
    let name = reference(&machine);
    if args.undo {
        return undo(&machine, args.dry_run, session).await;
    }
    check_can_force(&machine, deadline, args.now)?;

    let mut plan = Page::for_stdout();
    let mut at_risk = Vec::new();
    let node = machine.node_name().unwrap_or("none");
    plan.line(&format!(
        "{name}, with Node {node}, will not wait for a slot or a drain window."
    ));
    let deadline_in_effect = match deadline {
        Some(deadline) => Some(deadline),
        None => existing_deadline(&machine, session).await?,
    };
    if let Some(deadline) = deadline_in_effect {
        let preview = preview(&machine, session).await?;
        at_risk = pods_under_budgets(&preview);
        describe_deadline(&mut plan, &machine, deadline, &at_risk);
        describe_limits(&mut plan, &preview);
    } else if args.now {
        plan.line("Its budgets still hold, and no pod is deleted past one.");
    }
    if args.skip_volume_wait {
        plan.gap();
        plan.line("Its instance is deleted even if volumes are still attached. Writes that they have not flushed can be lost.");
    }
    plan.gap();
    match session.wants_data() {
        true => page::warn(plan.into_text().trim_end()),
        false => page::print(&plan.into_text()),
    }
    if !args.yes && !args.dry_run {
        anyhow::ensure!(confirm()?, "not confirmed, so nothing was changed");
        if deadline_in_effect.is_some() {
            check_nothing_was_added(&at_risk, &preview(&machine, session).await?)?;
        }
    }

    if !args.dry_run {
        let changes = force_marks::set(&machine, deadline, args.skip_volume_wait, Timestamp::now());
        super::annotate(&machine, changes, session).await?;
    }
    removals::warn_if_unattended([name.name.clone()].into_iter(), &machine.cluster(), session)
        .await?;
    let answer = json!({
        "machine": name,
        "overridePdbsAfter": deadline.map(time::exact),
        "skipVolumeWait": args.skip_volume_wait,
        "podsUnderBudgets": at_risk,
        "dryRun": args.dry_run,
    });
    let follow = kubectl::offramp("why", &name, &["--watch"]);
    session.show(&answer, |page, _| match args.dry_run {
        true => page.line("Nothing was changed."),
        false => page.remedy("", &format!("Forced. To follow it: {follow}")),
    })?;
    Ok(Ending::Done)
}

async fn undo(machine: &Machine, is_dry_run: bool, session: &Session) -> anyhow::Result<Ending> {
    let (name, was_forced) = (reference(machine), pace::is_forced(machine));
    let mut after = machine.clone();
    if was_forced {
        let changes = force_marks::undo(machine);
        marks::apply(&mut after, &changes);
        if !is_dry_run {
            super::annotate(machine, changes, session).await?;
        }
    }
    let deadline = existing_deadline(&after, session).await?.map(time::exact);
    let answer = json!({"machine": name, "wasForced": was_forced, "overridePdbsAfter": deadline, "dryRun": is_dry_run});
    session.show(&answer, |page, _| {
        page.line(&match (was_forced, is_dry_run) {
            (false, _) => format!("{name} was not forced, so nothing was changed."),
            (true, true) => format!("{name} would no longer be forced. Nothing was changed."),
            (true, false) => format!("{name} is no longer forced."),
        });
        if let Some(deadline) = &deadline {
            page.line(&format!("It still has a hard deadline of {deadline}, from its own or its Cluster's annotation."));
        }
        if was_forced && marks::has_hook(machine) && !pace::is_held(machine) {
            let hold = kubectl::offramp("hold", &name, &[]);
            page.remedy("", &format!("A drain that has begun goes on. To stop that too: {hold}"));
        } else if was_forced && !marks::has_hook(machine) {
            page.line("offramp's drain of it is over, so this comes too late for its pods.");
        }
    })?;
    Ok(Ending::Done)
}

/// Only offramp's own drain has a queue and honours a deadline, so those need offramp's hook on the Machine. Cluster API
/// itself honours the annotation that skips the volume wait, so that needs no hook.
fn check_can_force(
    machine: &Machine,
    deadline: Option<Duration>,
    only_passes_queue: bool,
) -> Result<(), Failure> {
    let name = reference(machine);
    let refuse = |why: &str, remedy: String| {
        let message = format!("{name} {why}");
        Err(Failure::new(ErrorReason::Unspecified, message).with_remedy(remedy))
    };
    if !is_deleting(machine) {
        refuse(
            "is not being deleted",
            "Delete it first. force never deletes a Machine.".to_owned(),
        )
    } else if pace::is_held(machine) && marks::has_hook(machine) {
        let undo = kubectl::offramp("hold", &name, &["--undo"]);
        refuse(
            "is held",
            format!("Find out why, and then undo that: {undo}"),
        )
    } else if only_passes_queue && !marks::has_hook(machine) {
        let why = kubectl::offramp("why", &name, &[]);
        refuse(
            "is in no queue of offramp's",
            format!("To see what holds it: {why}"),
        )
    } else if deadline.is_some() && !marks::has_hook(machine) {
        let remedy = format!(
            "Cluster API has no hard deadline. To let the Machine go with its pods still on it: {}",
            capi::skip_drain_command(&name)
        );
        refuse("is not, or no longer, being drained by offramp", remedy)
    } else {
        Ok(())
    }
}

/// The hard deadline that the Machine or its Cluster already has. It applies once the Machine leaves the queue, so its
/// effect has to be shown even if this command sets none.
async fn existing_deadline(
    machine: &Machine,
    session: &Session,
) -> anyhow::Result<Option<Duration>> {
    if !marks::has_hook(machine) {
        return Ok(None);
    }
    let cluster = session
        .workloads()
        .await?
        .cluster(&machine.cluster())
        .await?;
    let deadline = marks::hard_deadline(Some(&cluster), Some(machine));
    Ok(deadline
        .ok()
        .flatten()
        .filter(|deadline| !deadline.is_zero()))
}

/// A Node that is not cordoned yet can get new pods while the prompt waits. The user has not agreed to their deletion,
/// so this fails if the latest preview has a pod under a budget that was not shown.
fn check_nothing_was_added(
    shown: &[PlannedPod],
    latest: &PreviewDrainResponse,
) -> anyhow::Result<()> {
    let was_shown = |pod: &PlannedPod| {
        shown
            .iter()
            .any(|it| it.pod == pod.pod && it.budgets == pod.budgets)
    };
    let added = pods_under_budgets(latest)
        .into_iter()
        .filter(|pod| !was_shown(pod));
    let added: Vec<_> = added.filter_map(|planned| planned.pod).collect();
    anyhow::ensure!(
        added.is_empty(),
        "nothing was changed, because {} could now be deleted too. Run the command again",
        text::capped_list(&added, 5)
    );
    Ok(())
}

/// The user must see which pods could be deleted, so it is an error if the Node cannot be read.
async fn preview(machine: &Machine, session: &Session) -> anyhow::Result<PreviewDrainResponse> {
    let client = session.drain_clients().await?.work;
    Ok(drain::preview(&client, preview_of_machine(machine)).await?)
}

/// The pods that a budget selects. Those whose budget refuses an eviction now come first.
fn pods_under_budgets(preview: &PreviewDrainResponse) -> Vec<PlannedPod> {
    let mut pods = preview.pods.clone();
    pods.retain(|pod| !pod.budgets.is_empty());
    pods.sort_by_key(|pod| !pod.held_by_budget);
    pods
}

fn describe_deadline(page: &mut Page, machine: &Machine, deadline: Duration, pods: &[PlannedPod]) {
    let deadline = time::exact(deadline);
    let age = deletion_time(machine).map(|deleted| blockers::age(deleted, Timestamp::now()));
    page.gap();
    page.line(&format!(
        "Its drain has a hard deadline of {deadline}, and a grace period may be cut to half of that. The time that it has \
         already been draining counts, so pods may be deleted at once. The Machine was deleted {} ago.",
        age.unwrap_or_default()
    ));
    page.gap();
    if pods.is_empty() {
        return page.line("No pod on the Node is under a budget now.");
    }
    page.line("Each of these pods is deleted past its budget, unless that lets it go in time:");
    let path = |object: &ObjectRef| format!("{}/{}", object.namespace, object.name);
    let row = |pod: &PlannedPod| {
        let budgets: Vec<_> = pod.budgets.iter().map(path).collect();
        let verdict = if pod.held_by_budget {
            "refuses"
        } else {
            "allows, but may be spent"
        };
        vec![
            pod.pod.as_ref().map(path).unwrap_or_default(),
            budgets.join(", "),
            verdict.to_owned(),
        ]
    };
    page.gap();
    page.table(&["POD", "BUDGET", "THE BUDGET NOW"], pods.iter().map(row));
}

/// Warns of pods that an operator holds, and names the pods that a deadline does not get past.
fn describe_limits(page: &mut Page, preview: &PreviewDrainResponse) {
    let blocked_by = |reasons: &[BlockerReason]| -> Vec<ObjectRef> {
        let blockers = preview
            .blockers
            .iter()
            .filter(|it| reasons.contains(&it.reason()));
        blockers
            .filter_map(|blocker| blocker.object.clone())
            .collect()
    };
    let operated = blocked_by(&[BlockerReason::WaitingForOperator]);
    if !operated.is_empty() {
        page.gap();
        page.line(&format!(
            "WARNING: an operator is holding {}. Deleting such a pod can lose data.",
            text::capped_list(&operated, 5)
        ));
    }
    let mut staying = blocked_by(&[BlockerReason::Finalizer, BlockerReason::PodStuckTerminating]);
    let finishing = preview
        .pods
        .iter()
        .filter(|it| it.action() == PodAction::WaitForCompletion);
    staying.extend(finishing.filter_map(|planned| planned.pod.clone()));
    if !staying.is_empty() {
        page.gap();
        page.line(&format!(
            "A deadline overrides only budgets, so the drain still waits for {}.",
            text::capped_list(&staying, 5)
        ));
    }
}

/// The end of the input is a no, so a script that lacks `--yes` changes nothing.
fn confirm() -> io::Result<bool> {
    write!(io::stderr(), "Go ahead? [y/N] ")?;
    let mut reply = String::new();
    io::stdin().read_line(&mut reply)?;
    Ok(matches!(reply.trim().to_lowercase().as_str(), "y" | "yes"))
}
