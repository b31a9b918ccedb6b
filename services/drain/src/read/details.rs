//! Reads the [`Details`] of Deployments and volumes, in the background.
//!
//! Each decision lists what it wants to know as [`Wanted`], and nothing else is read. Most items are read once for as long
//! as they are wanted, and a Deployment and its pods can be watched as well. A drain repeats a read that failed, unless a
//! right was missing. `known` returns at once, without the items that have not been answered yet.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use kube::{Api, core::Selector};
use offramp::{ErrorReason, Failure};
use offramp_clusters::{Mirrored, Selectors, WorkloadCluster};
use offramp_disruption::deployment::selector_of;
use offramp_kinds::marks::surge::{HASH_LABEL, ISOLATED_HASH};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::read::{Details, Key, Volume, Wanted};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// A surge can take minutes, and a withdrawal must go by the Services and policies that there are at its end.
const READ_SELECTORS_AGAIN: Duration = Duration::from_secs(5);
const FAILURES_UNTIL_UNREADABLE: u32 = 3;

type Results = watch::Sender<Details>;

pub(crate) struct DetailReader {
    workload: Arc<WorkloadCluster>,
    repeats_failed_reads: bool,
    started: BTreeMap<Wanted, Instant>,
    reads: JoinSet<()>,
    results: Results,
    watches: BTreeMap<Key, Watches>,
}

struct Watches {
    deployment: Mirrored<Deployment>,
    pods: Option<(Selector, Mirrored<Pod>)>,
    isolated: Option<Mirrored<Pod>>,
}

impl DetailReader {
    pub(crate) fn new(workload: Arc<WorkloadCluster>) -> Self {
        Self {
            repeats_failed_reads: true,
            ..Self::for_preview(workload)
        }
    }

    /// A preview cannot wait for a failure to pass, so this reader tries each read only once.
    pub(crate) fn for_preview(workload: Arc<WorkloadCluster>) -> Self {
        Self {
            workload,
            repeats_failed_reads: false,
            started: BTreeMap::new(),
            reads: JoinSet::new(),
            results: Results::default(),
            watches: BTreeMap::new(),
        }
    }

    pub(crate) fn known(&self) -> Details {
        let mut known = self.results.borrow().clone();
        for (
            key,
            Watches {
                deployment,
                pods,
                isolated,
            },
        ) in &self.watches
        {
            if let Some(isolated) = isolated.as_ref().filter(|it| it.health().is_some()) {
                known.isolated.insert(key.clone(), isolated.objects());
            }
            let health = deployment.health();
            // The watch can fail, for example without the right to watch. The copy from the single read then stands.
            if health == Some(Ok(())) {
                let current = deployment.get(&key.0, &key.1);
                known.deployments.insert(key.clone(), Ok(current));
            }
            if let Some((_, pods)) = pods
                && let Some((own, of_pods)) = health.zip(pods.health())
            {
                let pods = own.and(of_pods).map(|()| pods.objects());
                known.pods.insert(key.clone(), pods);
            }
        }
        known
    }

    /// Starts the single reads that have not been made yet. Returns whether any read is still under way.
    pub(crate) fn read(&mut self, wanted: &BTreeSet<Wanted>) -> bool {
        for wanted in wanted {
            let expires = self.repeats_failed_reads
                && matches!(wanted, Wanted::Routes(_) | Wanted::LabelRules(_));
            let started = self.started.get(wanted);
            if started.is_none_or(|it| expires && it.elapsed() >= READ_SELECTORS_AGAIN) {
                self.started.insert(wanted.clone(), Instant::now());
                let (workload, results) = (self.workload.clone(), self.results.clone());
                let repeats = self.repeats_failed_reads && !expires;
                self.reads
                    .spawn(read(workload, wanted.clone(), results, repeats));
            }
        }
        !self.reads.is_empty()
    }

    /// Starts the watches that are wanted. Without its watch, a Deployment would fall back to the older copy from the
    /// single read. So a watch stays for as long as its Deployment is wanted at all, and the copy goes with it.
    pub(crate) fn watch(&mut self, wanted: &BTreeSet<Wanted>) {
        self.results.send_modify(|results| {
            let is_unwanted =
                |key: &Key, _: &mut _| !wanted.contains(&Wanted::Deployment(key.clone()));
            for (key, _) in results.deployments.extract_if(.., is_unwanted) {
                self.watches.remove(&key);
                self.started.remove(&Wanted::Deployment(key));
            }
        });
        let (view, results) = (&self.workload.view, self.results.borrow());
        for wanted in wanted {
            let (Wanted::Changes(key) | Wanted::Pods(key) | Wanted::Isolated(key)) = wanted else {
                continue;
            };
            // One that is gone is watched too, because it may be made again, and with another selector.
            let Some(Ok(read)) = results.deployments.get(key) else {
                continue;
            };
            if let Entry::Vacant(entry) = self.watches.entry(key.clone())
                && let Some(deployment) = view.watch_deployment(&key.0, &key.1)
            {
                entry.insert(Watches {
                    deployment,
                    pods: None,
                    isolated: None,
                });
            }
            if matches!(wanted, Wanted::Isolated(_))
                && let Some(Watches { isolated, .. }) = self.watches.get_mut(key)
            {
                let selector = Selector::from_iter([(HASH_LABEL, ISOLATED_HASH)]);
                isolated.get_or_insert_with(|| view.pods_matching(&key.0, &selector));
            }
            if matches!(wanted, Wanted::Pods(_))
                && let Some(Watches {
                    deployment, pods, ..
                }) = self.watches.get_mut(key)
                && let Some(latest) = deployment.get(&key.0, &key.1).or(read.clone())
                && let Some(selector) = selector_of(&latest)
                && pods.as_ref().is_none_or(|(old, _)| *old != selector)
            {
                *pods = Some((selector.clone(), view.pods_matching(&key.0, &selector)));
            }
        }
    }

    pub(crate) async fn changed(&mut self) {
        let mut changes = FuturesUnordered::new();
        for Watches {
            deployment,
            pods,
            isolated,
        } in self.watches.values_mut()
        {
            changes.extend(isolated.as_mut().map(|it| it.changed().boxed()));
            changes.push(deployment.changed().boxed());
            changes.extend(pods.as_mut().map(|(_, pods)| pods.changed().boxed()));
        }
        tokio::select! {
            Some(_) = self.reads.join_next() => while self.reads.try_join_next().is_some() {},
            Some(()) = changes.next() => {}
            else => std::future::pending().await,
        }
    }
}

async fn read(workload: Arc<WorkloadCluster>, wanted: Wanted, results: Results, repeats: bool) {
    let mut failures = 0;
    while let Err(failure) = read_once(&workload, &wanted, &results).await
        && failure.reason != ErrorReason::MissingPermission
    {
        failures += 1;
        if let Wanted::Deployment(key) = &wanted
            && (failures == FAILURES_UNTIL_UNREADABLE || !repeats)
        {
            results.send_if_modified(|known| known.unreadable.insert(key.clone()));
        }
        if !repeats {
            return;
        }
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}

async fn read_once(
    workload: &WorkloadCluster,
    wanted: &Wanted,
    results: &Results,
) -> Result<(), Failure> {
    let view = &workload.view;
    match wanted {
        Wanted::Deployment(key) => {
            let read = view.read_deployment(&key.0, &key.1).await;
            results.send_modify(|it| drop(it.deployments.insert(key.clone(), read.clone())));
            read.map(drop)
        }
        Wanted::Routes(key) => {
            let read = read_selectors(workload, key).await.map(|it| it.routes);
            results.send_modify(|it| drop(it.routes.insert(key.clone(), read.clone())));
            read.map(drop)
        }
        Wanted::LabelRules(key) => {
            let read = view.label_rules(key).await;
            results.send_modify(|it| drop(it.label_rules.insert(key.clone(), read.clone())));
            read.map(drop)
        }
        Wanted::HashSelectors(key) => {
            let read = read_selectors(workload, key).await.map(|it| it.by_hash);
            results.send_modify(|it| drop(it.hash_selectors.insert(key.clone(), read.clone())));
            read.map(drop)
        }
        Wanted::Claim(key) => {
            let claim = view.look_up_in::<PersistentVolumeClaim>(&key.0, &key.1);
            let read = claim.await.map(|claim| claim?.spec?.access_modes);
            results.send_modify(|it| drop(it.access_modes.insert(key.clone(), read.clone())));
            read.map(drop)
        }
        Wanted::Volume(name) => read_volume(workload, Ok(Some(name.clone())), results).await,
        Wanted::VolumeOf(key) => {
            let claim = view.look_up_in::<PersistentVolumeClaim>(&key.0, &key.1);
            let name = claim.await.map(|claim| claim?.spec?.volume_name);
            read_volume(workload, name, results).await
        }
        Wanted::Changes(_) | Wanted::Pods(_) | Wanted::Isolated(_) => Ok(()),
    }
}

/// Surge changes a pod's labels, so it must know everything that selects the pod. A budget might, so this fails without
/// the right to see budgets, although a drain can otherwise do without it.
async fn read_selectors(workload: &WorkloadCluster, namespace: &str) -> Result<Selectors, Failure> {
    workload.view.budgets().synced().await?;
    workload.view.selectors(namespace).await
}

/// `name` is None for a claim that has no volume.
async fn read_volume(
    workload: &WorkloadCluster,
    name: Result<Option<String>, Failure>,
    results: &Results,
) -> Result<(), Failure> {
    let read = async {
        let Some(name) = name? else { return Ok(()) };
        let volumes = Api::<PersistentVolume>::all(workload.client.clone());
        let volume = workload.view.look_up(&volumes, &name).await?;
        let spec = volume.and_then(|volume| volume.spec).unwrap_or_default();
        let volume = Volume {
            attached_as: spec
                .csi
                .map(|csi| format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle)),
            claim: spec.claim_ref.and_then(|it| it.namespace.zip(it.name)),
        };
        results.send_modify(|it| drop(it.volumes.insert(name, volume)));
        Ok(())
    };
    read.await.inspect_err(|failure: &Failure| {
        if !failure.is_transient() {
            results.send_modify(|it| it.volume_denial = Some(failure.message.clone()));
        }
    })
}
