//! `release`: takes offramp's hooks, finalizers and other marks off, and leaves the Clusters to Cluster API.
//! It needs no running service, and works on paused Clusters.
//!
//! It annotates each Cluster as released, which tells the orchestrator to leave it alone. Then it takes the marks off,
//! in passes until they stay off, and ends the surges of drains that were under way.
//!
//! An object that cannot be patched stops nothing: the rest is released, and the failures are listed.

mod surges;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::api::{ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use offramp::{ClusterRef, Failure, text};
use offramp_clusters::{absent_is_none, explain, with_timeout};
use offramp_kinds::api::{Namespaced, ignore_stale};
use offramp_kinds::capi::{
    Cluster, DeletionStage, Machine, MachineDeployment, MachineSet, PoolKind,
};
use offramp_kinds::marks::{self, Pin};
use offramp_kinds::{Decoded, is_deleting, reference};
use serde::Serialize;
use serde_json::Value;

use crate::{Ending, session::Session};

const PASSES: usize = 10;
/// An orchestrator may have decided on a write before the release. This gives that write time to land, so that the next
/// pass can undo it.
const PAUSE_BETWEEN_PASSES: Duration = Duration::from_millis(500);
const PATCHES_AT_ONCE: usize = 16;

/// Take all of offramp's hooks, finalizers and marks off, and keep them off
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  kubectl offramp release --cluster fleet/prod\n  kubectl offramp release --all --undo"
)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub(crate) struct Args {
    /// The Cluster to release
    #[arg(long, value_name = "NS/NAME", group = "which")]
    cluster: Option<String>,
    /// Every Cluster that offramp has touched; with -n, in that namespace
    #[arg(long, group = "which")]
    all: bool,
    /// With --all, only Clusters that match this label selector
    #[arg(short = 'l', long, conflicts_with = "cluster")]
    selector: Option<String>,
    /// Let offramp manage them again
    #[arg(long)]
    undo: bool,
}

#[derive(Default, Serialize)]
struct Outcome {
    clusters: BTreeSet<String>,
    cleaned: BTreeSet<String>,
    /// Each object that could not be patched, and why.
    failed: BTreeMap<String, String>,
    warnings: Vec<String>,
}

struct Scope {
    client: Client,
    namespace: Option<String>,
    /// None means every Cluster, and also covers Machines whose Cluster is gone.
    clusters: Option<Vec<ClusterRef>>,
}

/// An object that had marks, and whether they came off.
type CleanupResult = (String, Result<(), Failure>);

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let scope = Scope::new(&args, session).await?;
    let mut outcome = Outcome::default();
    // Annotate before taking marks off, or the orchestrator would put its hooks back. Removing the opt-in label would
    // not do instead, because Git would restore it.
    for cluster in scope.clusters().await? {
        let is_due = match args.undo {
            true => marks::is_released(&cluster),
            false => is_touched(&cluster) || args.cluster.is_some(),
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
        scope.clean(&mut outcome).await?;
        let mut leaving = scope.list::<Machine>(ListParams::default()).await?;
        leaving.retain(|machine| {
            let is_draining =
                is_deleting(machine) && machine.deletion_stage() <= DeletionStage::Draining;
            is_draining && outcome.clusters.contains(&machine.cluster().to_string())
        });
        outcome.warnings = surges::end(&leaving, session.workloads().await?.clone()).await;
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
    Ok(Ending::Done)
}

/// Whether the Cluster has offramp's finalizer or one of its labels.
fn is_touched(cluster: &Cluster) -> bool {
    marks::has_finalizer(cluster)
        || cluster
            .labels()
            .keys()
            .any(|key| key.starts_with("offramp.dev/"))
}

impl Scope {
    async fn new(args: &Args, session: &Session) -> anyhow::Result<Self> {
        let mut scope = Self {
            client: session.client().await?,
            namespace: session.chosen_namespace()?.map(str::to_owned),
            clusters: None,
        };
        if let Some(name) = &args.cluster {
            let name = session.cluster(name).await?;
            let cluster = session.workloads().await?.cluster(&name).await?.to_ref();
            scope.namespace = Some(cluster.namespace.clone());
            scope.clusters = Some(vec![cluster]);
        } else if let Some(selector) = &args.selector {
            let selected = scope
                .list::<Cluster>(ListParams::default().labels(selector))
                .await?;
            scope.clusters = Some(selected.iter().map(Cluster::to_ref).collect());
        }
        Ok(scope)
    }

    /// Takes the marks off, and repeats that until two passes in a row take nothing off. An object that still has
    /// marks in the last allowed pass counts as failed.
    async fn clean(&self, outcome: &mut Outcome) -> Result<(), Failure> {
        let mut quiet_passes = 0;
        let mut failed = BTreeMap::new();
        for pass in 1..=PASSES {
            failed.clear();
            quiet_passes += 1;
            for (object, result) in self.clean_once().await? {
                if let Err(failure) = result {
                    failed.insert(object, failure.message);
                } else if pass == PASSES {
                    let cause = format!(
                        "something keeps putting offramp's marks back on {object}: its Cluster is not released, or a Machine template has the hook"
                    );
                    failed.insert(object, cause);
                } else {
                    quiet_passes = 0;
                    outcome.cleaned.insert(object);
                }
            }
            if quiet_passes == 2 {
                break;
            }
            tokio::time::sleep(PAUSE_BETWEEN_PASSES).await;
        }
        outcome
            .cleaned
            .retain(|object| !failed.contains_key(object));
        outcome.failed.extend(failed);
        Ok(())
    }

    async fn clean_once(&self) -> Result<Vec<CleanupResult>, Failure> {
        let mut machines = self.list::<Machine>(ListParams::default()).await?;
        machines.retain(|machine| {
            let is_marked = marks::own_annotations(machine).next().is_some()
                || machine.condition(marks::CONDITION).is_some();
            is_marked && self.covers(&machine.cluster())
        });
        let mut found: Vec<CleanupResult> = stream::iter(&machines)
            .map(|machine| async move {
                (
                    reference(machine).to_string(),
                    self.clean_machine(machine).await,
                )
            })
            .buffer_unordered(PATCHES_AT_ONCE)
            .collect()
            .await;
        for cluster in self.clusters().await? {
            if marks::has_finalizer(&cluster) {
                let result = self
                    .patch(&cluster, marks::finalizer_patch(&cluster, false))
                    .await;
                found.push((reference(&cluster).to_string(), result));
            }
        }
        found.extend(self.clean_pools::<MachineDeployment>().await?);
        found.extend(self.clean_pools::<MachineSet>().await?);
        Ok(found)
    }

    async fn clean_pools<K: PoolKind>(&self) -> Result<Vec<CleanupResult>, Failure> {
        let mut found = Vec::new();
        for pool in self.list::<K>(ListParams::default()).await? {
            let keys = marks::own_pool_annotations(&pool);
            let cluster = ClusterRef::new(
                pool.namespace().unwrap_or_default(),
                &pool.spec.cluster_name,
            );
            if !keys.is_empty() && self.covers(&cluster) {
                found.push((
                    reference(&pool).to_string(),
                    self.remove_annotations(&pool, &keys).await,
                ));
            }
        }
        Ok(found)
    }

    async fn clean_machine(&self, machine: &Machine) -> Result<(), Failure> {
        let keys: Vec<_> = marks::own_annotations(machine).collect();
        if !keys.is_empty() {
            self.remove_annotations(machine, &keys).await?;
        }
        if machine.condition(marks::CONDITION).is_some() {
            let removed = with_timeout(marks::remove_condition(&self.client, machine)).await;
            explain_patch(machine, removed)?;
        }
        Ok(())
    }

    fn covers(&self, cluster: &ClusterRef) -> bool {
        self.clusters
            .as_ref()
            .is_none_or(|clusters| clusters.contains(cluster))
    }

    async fn clusters(&self) -> Result<Vec<Cluster>, Failure> {
        let mut clusters = self.list::<Cluster>(ListParams::default()).await?;
        clusters.retain(|cluster| self.covers(&cluster.to_ref()));
        Ok(clusters)
    }

    /// Where Cluster API is already uninstalled there is nothing to release. The marks are in an object's
    /// metadata, so they come off even one that cannot be decoded whole.
    async fn list<K: Namespaced + Default>(&self, params: ListParams) -> Result<Vec<K>, Failure> {
        let api: Api<Decoded<K>> = match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let listed = absent_is_none(with_timeout(api.list(&params))).await;
        let listed =
            listed.map_err(|error| explain(&format!("listing {}", K::plural(&())), &error))?;
        Ok(listed
            .into_iter()
            .flatten()
            .map(|decoded| decoded.object)
            .collect())
    }

    async fn remove_annotations<K: Namespaced + Default>(
        &self,
        object: &K,
        keys: &[&'static str],
    ) -> Result<(), Failure> {
        let changes = keys.iter().map(|key| (*key, None)).collect();
        self.patch(
            object,
            marks::annotation_patch(object, changes, Pin::Version),
        )
        .await
    }

    async fn patch<K: Namespaced + Default>(
        &self,
        object: &K,
        patch: Patch<Value>,
    ) -> Result<(), Failure> {
        explain_patch(
            object,
            with_timeout(marks::send_patch(&self.client, object, &patch)).await,
        )
    }
}

/// A patch of an object that has changed or gone since it was read is not a failure. The next pass reads it afresh.
fn explain_patch<K: Namespaced>(object: &K, result: kube::Result<()>) -> Result<(), Failure> {
    ignore_stale(result)
        .map_err(|error| explain(&format!("patching {}", reference(object)), &error))
}
