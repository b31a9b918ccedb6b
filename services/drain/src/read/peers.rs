//! What is read to explain a budget that refuses: its other pods, its workload's autoscaler, the pods that the API server
//! refuses to create, and the room for one more. These are its "peers". They shape the blocker, and no decision depends
//! on them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::Pod;
use kube::core::SelectorExt;
use offramp_clusters::{
    Cramped, ExtraPod, Mirrored, RefusedWorkload, RegisteredWebhook, SnapshotMemory,
    WorkloadCluster, identify_webhook,
};
use offramp_disruption::deployment::RefusedCreation;
use offramp_disruption::remedies::{self, PodAutoscaler};
use offramp_disruption::{budget::Budget, pod, webhook::DownWebhook};
use offramp_kinds::refusal::{Quota, unreachable_webhook_in};
use offramp_kinds::{api::Readable, deletion_time, is_deleting, reference};

use super::polled::Polled;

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
    extra_pods: BTreeMap<Controller, Arc<ExtraPod>>,
    webhooks: Arc<Vec<RegisteredWebhook>>,
}

/// Its namespace and its UID.
type Controller = (String, String);

fn controller_of(pod: &Pod) -> Option<Controller> {
    Some((
        pod::namespace(pod).to_owned(),
        pod::controller(pod)?.uid.clone(),
    ))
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

    pub(crate) fn extra_pod_beside(&self, pod: &Pod) -> &ExtraPod {
        let known = controller_of(pod).and_then(|it| self.extra_pods.get(&it));
        known.map_or(&ExtraPod::Unknown, |it| it)
    }

    /// What the namespace's quotas said to each workload's extra pod.
    pub(crate) fn refusals_by_quotas(&self, namespace: &str) -> impl Iterator<Item = &Quota> {
        let own = self.extra_pods.iter().filter(move |it| it.0.0 == namespace);
        own.filter_map(|(_, it)| it.rejection()?.by.quota())
    }

    /// The webhook that a refusal says is down.
    pub(crate) fn down_webhook_in(&self, quote: &str) -> Option<DownWebhook> {
        Some(identify_webhook(
            &self.webhooks,
            unreachable_webhook_in(quote)?,
            quote,
        ))
    }

    pub(crate) fn has_room_beside(&self, pod: &Pod) -> bool {
        !self.cramped.contains(&reference(pod))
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
    /// Each with the UID of the held pod that stands for its controller's.
    extra_pods: BTreeMap<Controller, (String, Polled<ExtraPod>)>,
    webhooks: Option<Polled<Vec<RegisteredWebhook>>>,
}

impl PeerWatches {
    /// Watches what explains why these pods are `held`, and nothing else. Without `memory` it does not look for room.
    pub(crate) fn follow<'a>(
        &mut self,
        workload: &Arc<WorkloadCluster>,
        held: impl Iterator<Item = (&'a Pod, &'a Budget)>,
        memory: Option<&SnapshotMemory>,
        may_send_dry_runs: bool,
    ) {
        let (view, mut old) = (&workload.view, std::mem::take(self));
        let held = Vec::from_iter(held);
        // The budgets whose remedy depends on whether the API server would admit one more pod.
        let mut to_rehearse = HashSet::new();
        for (_, budget) in &held {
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
                let is_any_refused = poll.get().is_some_and(|it| !it.is_empty());
                to_rehearse.extend(is_any_refused.then_some(&budget.object));
                self.refused.insert(key, poll);
            }
            let may_need_room =
                (budget.never_allows() || !pods.is_empty()) && budget.custom_owner.is_none();
            to_rehearse.extend(may_need_room.then_some(&budget.object));
            if let Some(memory) = memory.filter(|_| may_need_room && self.cramped.is_none()) {
                self.cramped = Some(
                    old.cramped
                        .take()
                        .unwrap_or_else(|| poll_room(workload, memory)),
                );
            }
        }
        for (pod, _) in held.iter().filter(|it| to_rehearse.contains(&it.1.object)) {
            let Some(owner) = controller_of(pod) else {
                continue;
            };
            self.extra_pods.entry(owner.clone()).or_insert_with(|| {
                let known = old
                    .extra_pods
                    .remove(&owner)
                    .filter(|it| it.0 == pod::uid(pod));
                known.unwrap_or_else(|| {
                    (
                        pod::uid(pod).to_owned(),
                        poll_extra_pod(workload, pod, may_send_dry_runs),
                    )
                })
            });
        }
        if self.is_a_webhook_blamed() {
            self.webhooks = Some(old.webhooks.unwrap_or_else(|| poll_webhooks(workload)));
        }
    }

    fn is_a_webhook_blamed(&self) -> bool {
        let blames = |quote: &str| unreachable_webhook_in(quote).is_some();
        let mut refused = self.refused.values().filter_map(Polled::get);
        let mut unready = self.unready_pods.values().flat_map(Mirrored::objects);
        refused.any(|all| all.iter().any(|it| blames(&it.refusal.message)))
            || (self.extra_pods.values().filter_map(|it| it.1.get()))
                .any(|it| it.rejection().is_some_and(|it| blames(&it.message)))
            || unready.any(|pod| pod::is_binding_refused(&pod))
    }

    pub(crate) async fn await_first_lists(&self) {
        tokio::join!(
            join_all(self.unready_pods.values().map(Mirrored::synced)),
            join_all(self.all_pods.values().map(Mirrored::synced)),
            join_all(self.autoscalers.values().map(Mirrored::synced)),
            join_all(self.refused.values().map(Polled::answered)),
            join_all(self.webhooks.iter().map(Polled::answered)),
            join_all(self.extra_pods.values().map(|it| it.1.answered())),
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
            || self.extra_pods.values().any(|it| it.1.get().is_none())
            || self.webhooks.as_ref().is_some_and(|it| it.get().is_none())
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
        let extra_pods = self.extra_pods.iter();
        Peers {
            webhooks: self
                .webhooks
                .as_ref()
                .and_then(Polled::get)
                .unwrap_or_default(),
            extra_pods: extra_pods
                .filter_map(|(owner, it)| Some((owner.clone(), it.1.get()?)))
                .collect(),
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
                && !pod::is_gated(pod)
                && (pod::unschedulable(pod).is_some() || pod::is_starting(pod, now))
        }
    }
}

fn poll_refused(workload: &Arc<WorkloadCluster>, budget: &Budget) -> Polled<Vec<RefusedWorkload>> {
    let about = (
        workload.clone(),
        budget.object.namespace.clone(),
        budget.changed,
    );
    Polled::start(about, |(workload, namespace, changed)| async move {
        workload.refused_workloads(&namespace, changed).await
    })
}

fn poll_extra_pod(
    workload: &Arc<WorkloadCluster>,
    pod: &Pod,
    may_send_dry_runs: bool,
) -> Polled<ExtraPod> {
    Polled::start(
        (workload.clone(), reference(pod)),
        move |(workload, pod)| async move { workload.extra_pod_beside(&pod, may_send_dry_runs).await },
    )
}

fn poll_webhooks(workload: &Arc<WorkloadCluster>) -> Polled<Vec<RegisteredWebhook>> {
    Polled::start(workload.clone(), |workload| async move {
        workload.view.webhooks().await
    })
}

fn poll_room(workload: &Arc<WorkloadCluster>, memory: &SnapshotMemory) -> Polled<Cramped> {
    Polled::start(
        (workload.clone(), memory.clone()),
        |(workload, memory)| async move { workload.cramped_pods(&memory).await },
    )
}
