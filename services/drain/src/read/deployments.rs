//! Reads what surge needs to know about the pods' Deployments, in the background.
//!
//! Each decision lists what it wants to know as [`Wanted`], and nothing else is read. Each item is read once, and a
//! Deployment and its pods can be watched as well. A drain repeats a read that failed, unless a right was missing.
//! `known` returns at once, without the items that have not been answered yet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::Api;
use offramp::{ErrorReason, Failure};
use offramp_clusters::{HashSelector, Mirrored, WorkloadCluster};
use offramp_disruption::deployment::selector_of;
use tokio::task::JoinSet;

use crate::read::{Key, KnownDeployments, Wanted};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const FAILURES_UNTIL_UNREADABLE: u32 = 3;

pub(crate) struct DeploymentReader {
    workload: Arc<WorkloadCluster>,
    /// What the single reads have brought.
    read: KnownDeployments,
    started: BTreeSet<Wanted>,
    failures: BTreeMap<Wanted, u32>,
    repeats_failed_reads: bool,
    reads: JoinSet<FinishedRead>,
    watches: BTreeMap<Key, Watches>,
}

struct Watches {
    deployment: Mirrored<Deployment>,
    pods: Option<Mirrored<Pod>>,
}

enum FinishedRead {
    Deployment(Key, Result<Option<Arc<Deployment>>, Failure>),
    HashSelectors(String, Result<Vec<HashSelector>, Failure>),
    Claim(Key, Result<Option<Vec<String>>, Failure>),
}

impl DeploymentReader {
    pub(crate) fn new(workload: Arc<WorkloadCluster>) -> Self {
        Self {
            workload,
            read: KnownDeployments::default(),
            started: BTreeSet::new(),
            failures: BTreeMap::new(),
            repeats_failed_reads: true,
            reads: JoinSet::new(),
            watches: BTreeMap::new(),
        }
    }

    /// A preview cannot wait for a failure to pass, so this reader tries each read only once.
    pub(crate) fn for_preview(workload: Arc<WorkloadCluster>) -> Self {
        Self {
            repeats_failed_reads: false,
            ..Self::new(workload)
        }
    }

    pub(crate) fn known(&self) -> KnownDeployments {
        let mut known = self.read.clone();
        for (key, Watches { deployment, pods }) in &self.watches {
            // The watch can fail, for example without the right to watch. The copy from the single read then stands.
            if deployment.health() == Some(Ok(())) {
                known
                    .by_name
                    .insert(key.clone(), Ok(deployment.get(&key.0, &key.1)));
            }
            if let Some(pods) = pods
                && let Some(deployment_health) = deployment.health()
                && let Some(pods_health) = pods.health()
            {
                let health = deployment_health.and(pods_health);
                known
                    .pods
                    .insert(key.clone(), health.map(|()| pods.objects()));
            }
        }
        known
    }

    /// Starts the single reads that have not been made yet. Returns whether any read is still under way.
    pub(crate) fn read(&mut self, wanted: &BTreeSet<Wanted>) -> bool {
        for wanted in wanted {
            if self.started.insert(wanted.clone()) {
                self.start(wanted.clone(), Duration::ZERO);
            }
        }
        !self.reads.is_empty()
    }

    /// Starts the watches that are wanted. Without its watch, a Deployment would fall back to the older copy from the
    /// single read. So a watch stays for as long as its Deployment is wanted at all.
    pub(crate) fn watch(&mut self, wanted: &BTreeSet<Wanted>) {
        self.watches
            .retain(|key, _| wanted.contains(&Wanted::Deployment(key.clone())));
        let view = &self.workload.view.deployments;
        for wanted in wanted {
            let (Wanted::Changes(key) | Wanted::Pods(key)) = wanted else {
                continue;
            };
            let Some(Ok(Some(deployment))) = self.read.by_name.get(key) else {
                continue;
            };
            let watches = self.watches.entry(key.clone()).or_insert_with(|| Watches {
                deployment: view.watch(key),
                pods: None,
            });
            // A Deployment's selector cannot be changed, so the watch of its pods never needs a restart.
            if matches!(wanted, Wanted::Pods(_)) && watches.pods.is_none() {
                watches.pods =
                    selector_of(deployment).map(|selector| view.watch_pods(&key.0, &selector));
            }
        }
    }

    /// Returns once more is known.
    pub(crate) async fn changed(&mut self) {
        let mut changes = FuturesUnordered::new();
        for Watches { deployment, pods } in self.watches.values_mut() {
            changes.push(deployment.changed().boxed());
            changes.extend(pods.as_mut().map(|pods| pods.changed().boxed()));
        }
        let finished = tokio::select! {
            Some(Ok(finished)) = self.reads.join_next() => finished,
            Some(()) = changes.next() => return,
            else => std::future::pending().await,
        };
        drop(changes);
        self.record_read(finished);
    }

    /// Stores a read's result, and starts the read again if it failed and may yet succeed.
    fn record_read(&mut self, finished: FinishedRead) {
        let (wanted, failure) = match finished {
            FinishedRead::Deployment(key, result) => (
                Wanted::Deployment(key.clone()),
                store_result(&mut self.read.by_name, key, result),
            ),
            FinishedRead::HashSelectors(namespace, result) => (
                Wanted::HashSelectors(namespace.clone()),
                store_result(&mut self.read.hash_selectors, namespace, result),
            ),
            FinishedRead::Claim(key, result) => (
                Wanted::Claim(key.clone()),
                store_result(&mut self.read.access_modes, key, result),
            ),
        };
        if failure.is_none_or(|failure| failure.reason == ErrorReason::MissingPermission) {
            return;
        }
        let failures = self.failures.entry(wanted.clone()).or_default();
        *failures = failures.saturating_add(1);
        if let Wanted::Deployment(key) = &wanted
            && (*failures >= FAILURES_UNTIL_UNREADABLE || !self.repeats_failed_reads)
        {
            self.read.unreadable.insert(key.clone());
        }
        if self.repeats_failed_reads {
            self.start(wanted, PAUSE_AFTER_FAILURE);
        }
    }

    fn start(&mut self, wanted: Wanted, pause: Duration) {
        let workload = self.workload.clone();
        let read = match wanted {
            Wanted::Deployment(key) => async move {
                let result = workload.view.deployments.read(&workload.view, &key).await;
                FinishedRead::Deployment(key, result)
            }
            .boxed(),
            Wanted::HashSelectors(namespace) => async move {
                let result = read_hash_selectors(&workload, &namespace).await;
                FinishedRead::HashSelectors(namespace, result)
            }
            .boxed(),
            Wanted::Claim(key) => async move {
                let result = read_access_modes(&workload, &key).await;
                FinishedRead::Claim(key, result)
            }
            .boxed(),
            Wanted::Changes(_) | Wanted::Pods(_) => return,
        };
        self.reads.spawn(async move {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            read.await
        });
    }
}

/// Stores a result, and returns its error.
fn store_result<K: Ord, T>(
    results: &mut BTreeMap<K, Result<T, Failure>>,
    key: K,
    result: Result<T, Failure>,
) -> Option<Failure> {
    let failure = result.as_ref().err().cloned();
    results.insert(key, result);
    failure
}

/// Isolation changes a pod's `pod-template-hash`, so surge must know everything that selects on that label. A budget
/// might, so this fails without the right to see budgets, although a drain can otherwise do without it.
async fn read_hash_selectors(
    workload: &WorkloadCluster,
    namespace: &str,
) -> Result<Vec<HashSelector>, Failure> {
    workload.view.budgets().synced().await?;
    workload.view.deployments.hash_selectors(namespace).await
}

async fn read_access_modes(
    workload: &WorkloadCluster,
    (namespace, name): &Key,
) -> Result<Option<Vec<String>>, Failure> {
    let claims = Api::<PersistentVolumeClaim>::namespaced(workload.client.clone(), namespace);
    let claim = workload.view.look_up(&claims, name).await?;
    Ok(claim.and_then(|claim| claim.spec?.access_modes))
}
