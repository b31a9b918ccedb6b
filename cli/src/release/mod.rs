//! `release`: takes offramp's hooks, finalizers and other marks off, and leaves the Clusters to Cluster API.
//! It needs no running service, and works on paused Clusters.
//!
//! It annotates each Cluster as released, which tells the orchestrator to leave it alone. Then it takes the marks off,
//! in passes until they stay off, gives back the Nodes that were drained ahead, and ends the NodeMaintenances and the surges.
//!
//! An object that cannot be patched stops nothing: the rest is released, and the failures are listed.

mod ahead;
pub(crate) mod fall_back;
mod helm;
pub(crate) mod leaderless;
mod maintenances;
mod scope;
pub(crate) mod stays;
mod surges;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::{Failure, text};
use offramp_kinds::capi::{Cluster, DeletionStage, Machine};
use offramp_kinds::marks::{self, Pin, pace};
use offramp_kinds::{is_deleting, kubectl, reference};
use serde::Serialize;

use self::maintenances::OwnCluster;
use self::scope::Scope;
use crate::{Ending, session::Session, target::find};

/// Take all of offramp's hooks, finalizers and marks off, and keep them off
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  kubectl offramp release --cluster fleet/prod\n  kubectl offramp release --all --undo"
)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub(crate) struct Args {
    /// cluster/NAME, in place of --cluster
    #[arg(num_args = 0..=2, group = "which")]
    target: Vec<String>,
    /// The Cluster to release
    #[arg(long, value_name = "NS/NAME", group = "which")]
    cluster: Option<String>,
    /// Every Cluster that offramp has touched, unless a deleted Machine of it is held or needs a turn; with -n, in that
    /// namespace
    #[arg(long, group = "which")]
    all: bool,
    /// With --all, only Clusters that match this label selector
    #[arg(short = 'l', long, conflicts_with_all = ["cluster", "target"])]
    selector: Option<String>,
    /// Let offramp manage them again
    #[arg(long)]
    undo: bool,
    /// For the chart's hook: do nothing unless Helm is uninstalling the release that this Secret would record
    #[arg(long, hide = true, value_name = "NS/SECRET")]
    if_uninstalling: Option<String>,
    /// For the chart's Jobs: of the NodeMaintenances that name no Cluster, end those in this namespace
    #[arg(long, hide = true, value_name = "NS")]
    own_namespace: Option<String>,
}

#[derive(Default, Serialize)]
struct Outcome {
    clusters: BTreeSet<String>,
    cleaned: BTreeSet<String>,
    /// Each object that could not be patched, and why.
    failed: BTreeMap<String, String>,
    /// Why each Cluster that `--all` left out is not released.
    spared: Vec<String>,
    warnings: Vec<String>,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let client = session.client().await?;
    let mut outcome = Outcome::default();
    if let Some(record) = &args.if_uninstalling
        && !helm::is_uninstalling(&client, record).await?
    {
        session.show(&outcome, |page, _| {
            page.line("Helm is not uninstalling offramp, so nothing is released.")
        })?;
        return Ok(Ending::Done);
    }
    let mut scope = match find::cluster(&args.target, args.cluster.as_deref(), session).await? {
        Some(name) => Scope::of_cluster(
            client,
            session.workloads().await?.cluster(&name).await?.to_ref(),
        ),
        None => {
            Scope::select(
                client,
                session.chosen_namespace()?,
                args.selector.as_deref(),
            )
            .await?
        }
    };
    if args.all && !args.undo {
        spare_restricted_clusters(&mut scope, &mut outcome).await?;
    }
    // These may be gone a moment after their hooks.
    let mut held = match args.undo {
        true => Vec::new(),
        false => scope.list::<Machine>(None).await?,
    };
    held.retain(|machine| pace::is_held(machine) && marks::has_hook(machine));
    // Annotate before taking marks off, or the orchestrator would put its hooks back. Removing the opt-in label would
    // not do instead, because Git would restore it.
    for cluster in scope.clusters().await? {
        let is_due = match args.undo {
            true => marks::is_released(&cluster),
            false => is_touched(&cluster) || !args.all,
        };
        if !is_due {
            continue;
        }
        let change = vec![(marks::RELEASED, (!args.undo).then(|| "true".to_owned()))];
        match scope
            .patch(
                &cluster,
                marks::annotation_patch(&cluster, change, Pin::Uid),
            )
            .await
        {
            Ok(()) => {
                outcome.clusters.insert(cluster.to_ref().to_string());
            }
            Err(failure) => {
                outcome
                    .failed
                    .insert(reference(&cluster).to_string(), failure.message);
            }
        }
    }
    if !args.undo {
        let released = outcome.clusters.clone();
        let is_released = |machine: &Machine| released.contains(&machine.cluster().to_string());
        for machine in held.iter().filter(|machine| is_released(machine)) {
            outcome.warnings.push(format!(
                "the hold on {} no longer has any effect",
                reference(machine)
            ));
        }
        scope.clean(&mut outcome).await?;
        ahead::give_back(&scope, session.workloads().await?, &mut outcome).await?;
        let own = match args.own_namespace {
            Some(namespace) => text::check_name("the namespace", &namespace)
                .map(|()| OwnCluster::InNamespace(namespace))?,
            None if args.all && args.selector.is_none() => OwnCluster::InScope,
            None => OwnCluster::None,
        };
        maintenances::end(&scope, &own, session.workloads().await?, &mut outcome).await?;
        let mut leaving = scope.list::<Machine>(None).await?;
        leaving.retain(|machine| {
            is_released(machine)
                && is_deleting(machine)
                && machine.deletion_stage() <= DeletionStage::Draining
        });
        outcome
            .warnings
            .extend(surges::end(&leaving, session.workloads().await?.clone()).await);
    }

    session.show(&outcome, |page, outcome| {
        let clusters = text::count(outcome.clusters.len(), "Cluster");
        let cleaned = text::count(outcome.cleaned.len(), "object");
        page.line(&match args.undo {
            true => format!("{clusters} no longer released."),
            false => format!("{clusters} released, and offramp's marks taken off {cleaned}."),
        });
        for cause in outcome.failed.values() {
            page.hanging("Failed: ", cause);
        }
        for cause in &outcome.spared {
            page.remedy("Left out: ", cause);
        }
        for warning in &outcome.warnings {
            page.hanging("Warning: ", warning);
        }
    })?;
    let failed = outcome.failed.len();
    anyhow::ensure!(
        failed == 0,
        "{} could not be patched; the rest is done",
        text::count(failed, "object")
    );
    Ok(Ending::blocked_if(!outcome.spared.is_empty()))
}

fn is_touched(cluster: &Cluster) -> bool {
    marks::has_finalizer(cluster)
        || cluster
            .labels()
            .keys()
            .any(|key| key.starts_with("offramp.dev/"))
}

/// Leaves out each Cluster in which a deleted Machine is held or needs a turn, because Cluster API would drain that at
/// once. Whoever releases a fleet, or uninstalls the chart, has not asked for that, and may not know of the Machine.
async fn spare_restricted_clusters(
    scope: &mut Scope,
    outcome: &mut Outcome,
) -> Result<(), Failure> {
    for (cluster, pool, machine) in scope.hooked_removals().await? {
        let restriction = if is_held(&cluster, &machine) {
            "is held"
        } else if pace::needs_turn(&cluster, pool.as_ref(), &machine, Timestamp::now()) {
            "is under a limit or a window"
        } else {
            continue;
        };
        let (name, machine) = (cluster.to_ref(), reference(&machine));
        if marks::is_released(&cluster) || scope.spared.contains(&name) {
            continue;
        }
        let command = kubectl::command(&["offramp", "release", "--cluster", &name.to_string()]);
        let cause = format!(
            "Cluster {name} is not released, because the deleted {machine} {restriction}. \
             To let Cluster API drain all its deleted Machines at once: {command}"
        );
        outcome.spared.push(cause);
        scope.spared.push(name);
    }
    Ok(())
}

/// Nothing is drained for a Cluster that is being deleted, so there a hold has nothing to stop.
fn is_held(cluster: &Cluster, machine: &Machine) -> bool {
    pace::is_held(machine) && !is_deleting(cluster)
}
