//! Reading what surge needs to know about the pods' Deployments, in the background, and only what is wanted.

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

use crate::snapshot::{Key, KnownDeployments, Wanted};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const FAILURES_UNTIL_UNREADABLE: u32 = 3;

pub(crate) struct DeploymentReader {
    workload: Arc<WorkloadCluster>,
    /// What the single reads have brought.
    read: KnownDeployments,
    started: BTreeSet<Wanted>,
    failures: BTreeMap<Wanted, u32>,
    repeats_failed_reads: bool,
    reads: JoinSet<Answer>,
    watches: BTreeMap<Key, Watches>,
}

struct Watches {
    deployment: Mirrored<Deployment>,
    pods: Option<Mirrored<Pod>>,
}

enum Answer {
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

    /// For a preview, which cannot wait for a failure to pass.
    pub(crate) fn for_one_look(workload: Arc<WorkloadCluster>) -> Self {
        Self {
            repeats_failed_reads: false,
            ..Self::new(workload)
        }
    }

    pub(crate) fn known(&self) -> KnownDeployments {
        let mut known = self.read.clone();
        for (key, Watches { deployment, pods }) in &self.watches {
            // Somebody who may not watch Deployments still has the copy that was read.
            if deployment.health() == Some(Ok(())) {
                known
                    .by_name
                    .insert(key.clone(), Ok(deployment.get(&key.0, &key.1)));
            }
            if let Some(pods) = pods
                && let Some((first, second)) = deployment.health().zip(pods.health())
            {
                known
                    .pods
                    .insert(key.clone(), first.and(second).map(|()| pods.objects()));
            }
        }
        known
    }

    /// Starts the single reads that have not been made yet. False once all have been answered.
    pub(crate) fn read(&mut self, wanted: &BTreeSet<Wanted>) -> bool {
        for wanted in wanted {
            if self.started.insert(wanted.clone()) {
                self.start(wanted.clone(), Duration::ZERO);
            }
        }
        !self.reads.is_empty()
    }

    /// A watch stays for as long as its Deployment is wanted at all, so that no decision goes back to an older copy.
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
            // A Deployment's selector cannot be changed.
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
        let answer = tokio::select! {
            Some(Ok(answer)) = self.reads.join_next() => answer,
            Some(()) = changes.next() => return,
            else => std::future::pending().await,
        };
        drop(changes);
        self.note(answer);
    }

    fn note(&mut self, answer: Answer) {
        let (wanted, failure) = match answer {
            Answer::Deployment(key, result) => (
                Wanted::Deployment(key.clone()),
                keep(&mut self.read.by_name, key, result),
            ),
            Answer::HashSelectors(namespace, result) => (
                Wanted::HashSelectors(namespace.clone()),
                keep(&mut self.read.hash_selectors, namespace, result),
            ),
            Answer::Claim(key, result) => (
                Wanted::Claim(key.clone()),
                keep(&mut self.read.access_modes, key, result),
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
                Answer::Deployment(key, result)
            }
            .boxed(),
            Wanted::HashSelectors(namespace) => async move {
                let result = read_hash_selectors(&workload, &namespace).await;
                Answer::HashSelectors(namespace, result)
            }
            .boxed(),
            Wanted::Claim(key) => async move {
                let result = read_access_modes(&workload, &key).await;
                Answer::Claim(key, result)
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
fn keep<K: Ord, T>(
    results: &mut BTreeMap<K, Result<T, Failure>>,
    key: K,
    result: Result<T, Failure>,
) -> Option<Failure> {
    let failure = result.as_ref().err().cloned();
    results.insert(key, result);
    failure
}

/// A drain can do without the right to see budgets. A surge cannot, because one of them might select on the hash.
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
