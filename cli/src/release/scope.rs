//! The Clusters that a command is about: reading their objects, and taking offramp's marks off them.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::api::{ListParams, Patch};
use kube::{Api, Client};
use offramp::{ClusterRef, Failure};
use offramp_clusters::{absent_is_none, explain, with_timeout};
use offramp_kinds::api::{Namespaced, ignore_stale};
use offramp_kinds::capi::{Cluster, Machine, MachineDeployment, MachineSet, PoolKind};
use offramp_kinds::marks::{self, Pin};
use offramp_kinds::{Decoded, is_deleting, reference};
use serde_json::Value;

use super::Outcome;

pub(super) const PASSES: usize = 10;
/// An orchestrator may have decided on a write before the release. This gives that write time to land, so that the next
/// pass can undo it.
pub(super) const PAUSE_BETWEEN_PASSES: Duration = Duration::from_millis(500);
pub(super) const PATCHES_AT_ONCE: usize = 16;

pub(super) struct Scope {
    client: Client,
    namespace: Option<String>,
    /// None means every Cluster, and also covers Machines whose Cluster is gone.
    clusters: Option<Vec<ClusterRef>>,
    /// These are left out all the same.
    pub spared: Vec<ClusterRef>,
}

/// An object that had marks, and whether they came off.
type CleanupResult = (String, Result<(), Failure>);

impl Scope {
    pub(super) fn of_cluster(client: Client, cluster: ClusterRef) -> Self {
        Self {
            client,
            namespace: Some(cluster.namespace.clone()),
            clusters: Some(vec![cluster]),
            spared: Vec::new(),
        }
    }

    /// None stands for every namespace, and for every Cluster.
    pub(super) async fn select(
        client: Client,
        namespace: Option<&str>,
        selector: Option<&str>,
    ) -> Result<Self, Failure> {
        let mut scope = Self {
            client,
            namespace: namespace.map(str::to_owned),
            clusters: None,
            spared: Vec::new(),
        };
        if selector.is_some() {
            let selected = scope.list::<Cluster>(selector).await?;
            scope.clusters = Some(selected.iter().map(Cluster::to_ref).collect());
        }
        Ok(scope)
    }

    /// Takes the marks off, and repeats that until two passes in a row take nothing off. An object that still has
    /// marks in the last allowed pass counts as failed.
    pub(super) async fn clean(&self, outcome: &mut Outcome) -> Result<(), Failure> {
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
                        "something keeps putting offramp's marks back on {object}: its Cluster is not released, \
                         or a Machine template has the hook"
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
        let mut machines = self.list::<Machine>(None).await?;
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
                    .patch(
                        &cluster,
                        marks::finalizer_patch(&cluster, marks::FINALIZER, false),
                    )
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
        for pool in self.list::<K>(None).await? {
            let keys = marks::own_pool_annotations(&pool);
            if !keys.is_empty() && self.covers(&pool.cluster()) {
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

    pub(super) fn covers(&self, cluster: &ClusterRef) -> bool {
        let is_chosen = self
            .clusters
            .as_ref()
            .is_none_or(|clusters| clusters.contains(cluster));
        is_chosen && !self.spared.contains(cluster)
    }

    /// The deleting Machines that offramp's hook holds, each with its Cluster and its MachineDeployment.
    pub(super) async fn hooked_removals(
        &self,
    ) -> Result<Vec<(Cluster, Option<MachineDeployment>, Machine)>, Failure> {
        let machines = self.list::<Machine>(None).await?;
        let clusters = self.clusters().await?.into_iter();
        let clusters: HashMap<_, _> = clusters
            .map(|cluster| (cluster.to_ref(), cluster))
            .collect();
        let pools = self.list::<MachineDeployment>(None).await?;
        let pool_of = |machine: &Machine| {
            let is_its_own = |it: &&MachineDeployment| {
                it.cluster() == machine.cluster()
                    && it.metadata.name.as_deref() == machine.deployment()
            };
            pools.iter().find(is_its_own).cloned()
        };
        Ok(machines
            .into_iter()
            .filter(|machine| is_deleting(machine) && marks::has_hook(machine))
            .filter_map(|machine| {
                Some((
                    clusters.get(&machine.cluster())?.clone(),
                    pool_of(&machine),
                    machine,
                ))
            })
            .collect())
    }

    pub(super) async fn clusters(&self) -> Result<Vec<Cluster>, Failure> {
        let mut clusters = self.list::<Cluster>(None).await?;
        clusters.retain(|cluster| self.covers(&cluster.to_ref()));
        Ok(clusters)
    }

    /// Where Cluster API is already uninstalled there is nothing to release. The marks are in an object's
    /// metadata, so they come off even one that cannot be decoded whole.
    pub(super) async fn list<K: Namespaced + Default>(
        &self,
        labels: Option<&str>,
    ) -> Result<Vec<K>, Failure> {
        let params = ListParams::default().labels(labels.unwrap_or_default());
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

    pub(super) async fn patch<K: Namespaced + Default>(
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
