//! `release`: the way out. It needs no running service, and works on paused Clusters.

use std::{collections::BTreeSet, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use offramp::{ClusterRef, Failure, text};
use offramp_clusters::{absent_is_none, explain, with_timeout};
use offramp_kinds::api::{Namespaced, ignore_stale};
use offramp_kinds::capi::{Cluster, Machine, MachineDeployment, MachineSet, PoolKind};
use offramp_kinds::marks::{self, Pin};
use offramp_kinds::reference;
use serde::Serialize;
use serde_json::Value;

use crate::{Ending, session::Session};

const PASSES: usize = 10;
/// An orchestrator may have a write under way that it decided on before the release.
const SETTLE: Duration = Duration::from_millis(500);
const PATCHES_AT_ONCE: usize = 16;

/// Take all of offramp's hooks, finalizers and marks off, and keep them off
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  kubectl offramp release --cluster fleet/prod\n  kubectl offramp release --all --undo"
)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub(crate) struct Args {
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
}

struct Scope {
    client: Client,
    namespace: Option<String>,
    /// None is all of them, and Machines whose Cluster is gone.
    clusters: Option<Vec<ClusterRef>>,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let mut scope = Scope {
        client: session.client().await?,
        namespace: session.chosen_namespace()?.map(str::to_owned),
        clusters: None,
    };
    if let Some(name) = &args.cluster {
        let cluster = session
            .workloads()
            .await?
            .cluster(&session.cluster(name).await?)
            .await?
            .to_ref();
        (scope.namespace, scope.clusters) = (Some(cluster.namespace.clone()), Some(vec![cluster]));
    } else if let Some(selector) = &args.selector {
        scope.clusters = Some(
            scope
                .list::<Cluster>(ListParams::default().labels(selector))
                .await?
                .iter()
                .map(Cluster::to_ref)
                .collect(),
        );
    }

    let mut outcome = Outcome::default();
    // The annotation goes first: Git would put a removed label back, and the orchestrator its hooks.
    for cluster in scope.clusters().await? {
        let touched = marks::has_finalizer(&cluster)
            || cluster
                .labels()
                .keys()
                .any(|key| key.starts_with("offramp.dev/"));
        let is_due = if args.undo {
            marks::is_released(&cluster)
        } else {
            touched || args.cluster.is_some()
        };
        if is_due {
            let change = vec![(marks::RELEASED, (!args.undo).then(|| "true".to_owned()))];
            scope
                .patch(
                    &cluster,
                    marks::annotation_patch(&cluster, change, Pin::Uid),
                )
                .await?;
            outcome.clusters.insert(cluster.to_ref().to_string());
        }
    }
    if !args.undo {
        outcome.cleaned = scope.clean().await?;
    }
    session.show(&outcome, |page, Outcome { clusters, cleaned }| {
        let clusters = text::count(clusters.len(), "Cluster");
        page.line(&match args.undo {
            true => format!("{clusters} no longer released."),
            false => {
                format!(
                    "{clusters} released, and offramp's marks taken off {}.",
                    text::count(cleaned.len(), "object")
                )
            }
        });
    })?;
    Ok(Ending::Done)
}

impl Scope {
    /// Ends once two passes in a row find nothing.
    async fn clean(&self) -> anyhow::Result<BTreeSet<String>> {
        let (mut cleaned, mut clean_passes) = (BTreeSet::new(), 0);
        for _ in 0..PASSES {
            let found = self.clean_once().await?;
            clean_passes = if found.is_empty() {
                clean_passes + 1
            } else {
                0
            };
            if clean_passes == 2 {
                return Ok(cleaned);
            }
            cleaned.extend(found);
            tokio::time::sleep(SETTLE).await;
        }
        anyhow::bail!(
            "something keeps putting offramp's marks back; look for its hook in a Machine template"
        )
    }

    async fn clean_once(&self) -> Result<Vec<String>, Failure> {
        let mut machines = self.list::<Machine>(ListParams::default()).await?;
        machines.retain(|machine| self.covers(&machine.cluster()));
        let cleaning = stream::iter(&machines)
            .map(|machine| self.clean_machine(machine))
            .buffer_unordered(PATCHES_AT_ONCE);
        let found: Vec<_> = cleaning.try_collect().await?;
        let mut found: Vec<_> = found.into_iter().flatten().collect();
        for cluster in self
            .clusters()
            .await?
            .iter()
            .filter(|cluster| marks::has_finalizer(cluster))
        {
            self.patch(cluster, marks::finalizer_patch(cluster, false))
                .await?;
            found.push(reference(cluster).to_string());
        }
        found.extend(self.clean_pools::<MachineDeployment>().await?);
        found.extend(self.clean_pools::<MachineSet>().await?);
        Ok(found)
    }

    async fn clean_pools<K: PoolKind>(&self) -> Result<Vec<String>, Failure> {
        let mut cleaned = Vec::new();
        for pool in self.list::<K>(ListParams::default()).await? {
            let keys = marks::own_pool_annotations(&pool);
            if !keys.is_empty()
                && self.covers(&ClusterRef::new(
                    pool.namespace().unwrap_or_default(),
                    &pool.spec.cluster_name,
                ))
            {
                self.remove_annotations(&pool, &keys).await?;
                cleaned.push(reference(&pool).to_string());
            }
        }
        Ok(cleaned)
    }

    async fn clean_machine(&self, machine: &Machine) -> Result<Option<String>, Failure> {
        let keys: Vec<_> = marks::own_annotations(machine).collect();
        if !keys.is_empty() {
            self.remove_annotations(machine, &keys).await?;
        }
        let shown = machine.condition(marks::CONDITION).is_some();
        if shown {
            let (params, patch) = marks::condition_patch(machine, None);
            settle(
                machine,
                with_timeout(self.api_for(machine).patch_status(
                    &machine.name_any(),
                    &params,
                    &patch,
                ))
                .await,
            )?;
        }
        Ok((shown || !keys.is_empty()).then(|| reference(machine).to_string()))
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

    /// Where Cluster API is already uninstalled there is nothing to release.
    async fn list<K: Namespaced>(&self, params: ListParams) -> Result<Vec<K>, Failure> {
        let api = self.namespace.as_ref().map_or_else(
            || Api::<K>::all(self.client.clone()),
            |it| Api::namespaced(self.client.clone(), it),
        );
        let listed = absent_is_none(with_timeout(api.list(&params))).await;
        let listed =
            listed.map_err(|error| explain(&format!("listing {}", K::plural(&())), &error))?;
        Ok(listed.into_iter().flatten().collect())
    }

    fn api_for<K: Namespaced>(&self, object: &K) -> Api<K> {
        Api::namespaced(self.client.clone(), &object.namespace().unwrap_or_default())
    }

    async fn remove_annotations<K: Namespaced>(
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

    async fn patch<K: Namespaced>(&self, object: &K, patch: Patch<Value>) -> Result<(), Failure> {
        let (api, name) = (self.api_for(object), object.name_any());
        settle(
            object,
            with_timeout(api.patch(&name, &marks::patch_params(), &patch)).await,
        )
    }
}

/// An object that changed meanwhile is met again in the next pass.
fn settle<K: Namespaced>(object: &K, result: kube::Result<K>) -> Result<(), Failure> {
    ignore_stale(result)
        .map_err(|error| explain(&format!("patching {}", reference(object)), &error))
}
