//! What is read to explain a budget that refuses: its other pods, its workload's autoscaler, the pods that the API server
//! refuses to create, and the room for one more. These are its "peers". They shape the blocker, and no decision depends
//! on them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::Pod;
use kube::core::SelectorExt;
use offramp_clusters::{Cramped, Mirrored, RefusedWorkload, SnapshotMemory, WorkloadCluster};
use offramp_disruption::deployment::RefusedCreation;
use offramp_disruption::remedies::{self, PodAutoscaler};
use offramp_disruption::{budget::Budget, pod};
use offramp_kinds::{api::Readable, deletion_time, is_deleting, reference};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// The cluster's view keeps an answer for longer, so most repeats send no request.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Peers {
    /// By budget: the pods that are not Ready or are terminating.
    unready_pods: BTreeMap<String, Vec<Arc<Pod>>>,
    /// By budget, for those whose status does not say enough.
    counts: BTreeMap<String, Count>,
    /// By namespace.
    autoscalers: BTreeMap<String, Vec<PodAutoscaler>>,
    /// By budget: those of its namespace.
    refused: BTreeMap<String, Arc<Vec<RefusedWorkload>>>,
    cramped: Arc<Cramped>,
}

struct Count {
    healthy: i32,
    are_all_scalable: bool,
}

impl Peers {
    /// None if the budget's pods are not known. It is then explained from its own status alone.
    pub(crate) fn of(&self, budget: &Budget) -> Option<&[Arc<Pod>]> {
        self.unready_pods
            .get(&budget.object.to_string())
            .map(Vec::as_slice)
    }

    /// A budget that its controller cannot process keeps a stale status, so its Ready pods are counted here.
    pub(crate) fn healthy(&self, budget: &Budget) -> i32 {
        let counted = self
            .counts
            .get(&budget.object.to_string())
            .filter(|_| budget.sync_error.is_some());
        counted.map_or(budget.healthy, |it| it.healthy)
    }

    /// The controller has proved this for any budget but one with a number in `minAvailable`.
    pub(crate) fn is_countable(&self, budget: &Budget) -> bool {
        let counted = self.counts.get(&budget.object.to_string());
        !budget.needs_fixed_number || counted.is_some_and(|it| it.are_all_scalable)
    }

    /// None if they could not be read, or have not been yet.
    pub(crate) fn autoscalers_in(&self, namespace: &str) -> Option<&[PodAutoscaler]> {
        self.autoscalers.get(namespace).map(Vec::as_slice)
    }

    /// The refusal of a pod that the budget would select. `held` stands for the pods of its own workload.
    pub(crate) fn refused_for(&self, budget: &Budget, held: &Pod) -> Option<&RefusedCreation> {
        let is_its = |it: &&RefusedWorkload| match &it.labels {
            Some(labels) => budget.selector.matches(labels),
            None => pod::controller(held).is_some_and(|owner| owner.uid == it.uid),
        };
        Some(
            &self
                .refused
                .get(&budget.object.to_string())?
                .iter()
                .find(is_its)?
                .refusal,
        )
    }

    pub(crate) fn has_room_beside(&self, pod: &Pod) -> bool {
        !self.cramped.contains(&reference(pod))
    }
}

/// A read that is repeated for as long as it is wanted.
struct Polled<T> {
    latest: watch::Receiver<Option<Arc<T>>>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Send + Sync + 'static> Polled<T> {
    fn start<Read: Future<Output = Arc<T>> + Send>(
        read: impl Fn() -> Read + Send + 'static,
    ) -> Self {
        let (sender, latest) = watch::channel(None);
        let task = tokio::spawn(async move {
            loop {
                let reading = read();
                sender.send_replace(Some(reading.await));
                tokio::time::sleep(REPEAT_AFTER).await;
            }
        });
        Self {
            latest,
            _task: AbortOnDropHandle::new(task),
        }
    }

    fn get(&self) -> Option<Arc<T>> {
        self.latest.borrow().clone()
    }

    async fn answered(&self) {
        let _ = self.latest.clone().wait_for(Option::is_some).await;
    }
}

/// The watches that keep [`Peers`] current. The cluster's view shares them among all drains.
#[derive(Default)]
pub(crate) struct PeerWatches {
    unready_pods: BTreeMap<String, Mirrored<Pod>>,
    all_pods: BTreeMap<String, Mirrored<Pod>>,
    autoscalers: BTreeMap<String, Mirrored<HorizontalPodAutoscaler>>,
    /// By budget, and when that last changed.
    refused: BTreeMap<(String, Option<Timestamp>), Polled<Vec<RefusedWorkload>>>,
    cramped: Option<Polled<Cramped>>,
}

impl PeerWatches {
    /// Watches what explains `budgets`, and nothing else. Without `memory` it does not look for room.
    pub(crate) fn follow<'a>(
        &mut self,
        workload: &Arc<WorkloadCluster>,
        budgets: impl Iterator<Item = &'a Budget>,
        memory: Option<&SnapshotMemory>,
    ) {
        let (view, mut old) = (&workload.view, std::mem::take(self));
        for budget in budgets {
            let (name, namespace) = (budget.object.to_string(), &budget.object.namespace);
            if self.unready_pods.contains_key(&name) {
                continue;
            }
            let is_impossible_number = budget.needs_fixed_number && budget.never_allows();
            if budget.sync_error.is_some() || is_impossible_number {
                self.all_pods.insert(
                    name.clone(),
                    view.pods_matching(namespace, &budget.selector),
                );
            }
            let unready = view.unready_pods_of(budget);
            let (pods, now) = (unready.objects(), Timestamp::now());
            // While a pod is on its way there is nothing to explain, and that is how most drains pass.
            let is_at_rest =
                unready.health().is_some() && !pods.iter().any(|pod| is_on_its_way(pod, now));
            self.unready_pods.insert(name.clone(), unready);
            if !is_at_rest && !budget.never_allows() {
                continue;
            }
            if budget.needs_fixed_number {
                let watch = self.autoscalers.entry(namespace.clone());
                watch.or_insert_with(|| view.autoscalers_in(namespace));
            }
            if budget.needs_fixed_number || budget.healthy < budget.expected {
                let key = (name, budget.changed);
                let poll = old
                    .refused
                    .remove(&key)
                    .unwrap_or_else(|| poll_refused(workload, budget));
                self.refused.insert(key, poll);
            }
            let may_need_room =
                (budget.never_allows() || !pods.is_empty()) && budget.custom_owner.is_none();
            if let Some(memory) = memory.filter(|_| may_need_room && self.cramped.is_none()) {
                self.cramped = Some(
                    old.cramped
                        .take()
                        .unwrap_or_else(|| poll_room(workload, memory)),
                );
            }
        }
    }

    pub(crate) async fn await_first_lists(&self) {
        tokio::join!(
            join_all(self.unready_pods.values().map(Mirrored::synced)),
            join_all(self.all_pods.values().map(Mirrored::synced)),
            join_all(self.autoscalers.values().map(Mirrored::synced)),
            join_all(self.refused.values().map(Polled::answered)),
        );
    }

    /// A blocker's name or remedy depends on a read that has not been answered yet.
    pub(crate) fn awaits_remedy(&self) -> bool {
        self.autoscalers.values().any(|it| it.health().is_none())
            || self
                .all_pods
                .values()
                .chain(self.unready_pods.values())
                .any(|it| it.health().is_none())
            || self.refused.values().any(|it| it.get().is_none())
            || self.cramped.as_ref().is_some_and(|it| it.get().is_none())
    }

    pub(crate) fn peers(&self) -> Peers {
        let autoscalers = |(namespace, all): (_, Vec<Arc<_>>)| {
            (
                namespace,
                all.iter().map(|it| PodAutoscaler::from(&**it)).collect(),
            )
        };
        let refused = self
            .refused
            .iter()
            .filter_map(|((budget, _), it)| Some((budget.clone(), it.get()?)));
        Peers {
            unready_pods: listed(&self.unready_pods).collect(),
            counts: listed(&self.all_pods)
                .map(|(budget, pods)| (budget, count(&pods)))
                .collect(),
            autoscalers: listed(&self.autoscalers).map(autoscalers).collect(),
            refused: refused.collect(),
            cramped: self
                .cramped
                .as_ref()
                .and_then(Polled::get)
                .unwrap_or_default(),
        }
    }
}

fn listed<K: Readable>(
    watches: &BTreeMap<String, Mirrored<K>>,
) -> impl Iterator<Item = (String, Vec<Arc<K>>)> {
    let healthy = watches
        .iter()
        .filter(|(_, watch)| watch.health() == Some(Ok(())));
    healthy.map(|(key, watch)| (key.clone(), watch.objects()))
}

fn count(pods: &[Arc<Pod>]) -> Count {
    let healthy = pods
        .iter()
        .filter(|pod| pod::is_ready(pod) && !is_deleting(&***pod));
    Count {
        healthy: healthy.count().try_into().unwrap_or(i32::MAX),
        are_all_scalable: pods
            .iter()
            .all(|pod| pod::workload(pod).is_some_and(|it| remedies::is_scalable(&it))),
    }
}

/// A pod that waits for a Node counts too, because its own condition explains the budget.
fn is_on_its_way(pod: &Pod, now: Timestamp) -> bool {
    match deletion_time(pod) {
        Some(deadline) => now <= deadline,
        None => {
            !pod::is_finished(pod)
                && (pod::unschedulable(pod).is_some() || pod::is_starting(pod, now))
        }
    }
}

fn poll_refused(workload: &Arc<WorkloadCluster>, budget: &Budget) -> Polled<Vec<RefusedWorkload>> {
    let (workload, namespace, changed) = (
        workload.clone(),
        budget.object.namespace.clone(),
        budget.changed,
    );
    Polled::start(move || {
        let (workload, namespace) = (workload.clone(), namespace.clone());
        async move { workload.refused_workloads(&namespace, changed).await }
    })
}

fn poll_room(workload: &Arc<WorkloadCluster>, memory: &SnapshotMemory) -> Polled<Cramped> {
    let (workload, memory) = (workload.clone(), memory.clone());
    Polled::start(move || {
        let (workload, memory) = (workload.clone(), memory.clone());
        async move { workload.cramped_pods(&memory).await }
    })
}
