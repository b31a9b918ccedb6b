//! What is read to explain a budget that refuses: its pods that are not Ready, and its workload's autoscaler. These
//! are its "peers". They shape the blocker, and no decision depends on them.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::Pod;
use offramp_clusters::{Mirrored, View};
use offramp_disruption::{budget::Budget, pod, remedies::PodAutoscaler};
use offramp_kinds::is_deleting;

#[derive(Default)]
pub(crate) struct Peers {
    /// By budget.
    unready_pods: BTreeMap<String, Vec<Arc<Pod>>>,
    /// By budget, for those whose controller cannot count them.
    ready_counts: BTreeMap<String, i32>,
    /// By namespace.
    autoscalers: BTreeMap<String, Vec<PodAutoscaler>>,
}

impl Peers {
    /// A budget whose pods are not known is explained from its own status alone.
    pub(crate) fn of(&self, budget: &Budget) -> &[Arc<Pod>] {
        self.unready_pods
            .get(&budget.object.to_string())
            .map_or(&[], Vec::as_slice)
    }

    /// A budget that its controller cannot process keeps a stale status, so its Ready pods are counted here.
    pub(crate) fn healthy(&self, budget: &Budget) -> i32 {
        let counted = self.ready_counts.get(&budget.object.to_string());
        counted.copied().unwrap_or(budget.healthy)
    }

    /// None if they could not be read, or have not been yet.
    pub(crate) fn autoscalers_in(&self, namespace: &str) -> Option<&[PodAutoscaler]> {
        self.autoscalers.get(namespace).map(Vec::as_slice)
    }
}

/// The watches that keep [`Peers`] current. The cluster's view shares them among all drains.
#[derive(Default)]
pub(crate) struct PeerWatches {
    unready_pods: BTreeMap<String, Mirrored<Pod>>,
    uncounted_pods: BTreeMap<String, Mirrored<Pod>>,
    autoscalers: BTreeMap<String, Mirrored<HorizontalPodAutoscaler>>,
}

impl PeerWatches {
    pub(crate) fn of<'a>(view: &View, budgets: impl Iterator<Item = &'a Budget>) -> Self {
        let mut watches = Self::default();
        for budget in budgets {
            let namespace = &budget.object.namespace;
            if budget.sync_error.is_some() {
                let watch = watches.uncounted_pods.entry(budget.object.to_string());
                watch.or_insert_with(|| view.pods_matching(namespace, &budget.selector));
            }
            if !budget.never_allows() {
                let watch = watches.unready_pods.entry(budget.object.to_string());
                watch.or_insert_with(|| view.unready_pods_of(budget));
            } else if budget.needs_fixed_number {
                let watch = watches.autoscalers.entry(namespace.clone());
                watch.or_insert_with(|| view.autoscalers_in(namespace));
            }
        }
        watches
    }

    pub(crate) async fn await_first_lists(&self) {
        tokio::join!(
            join_all(self.unready_pods.values().map(Mirrored::synced)),
            join_all(self.uncounted_pods.values().map(Mirrored::synced)),
            join_all(self.autoscalers.values().map(Mirrored::synced)),
        );
    }

    /// A remedy depends on a list that has not been answered yet.
    pub(crate) fn awaits_remedy(&self) -> bool {
        self.autoscalers.values().any(|it| it.health().is_none())
            || self.uncounted_pods.values().any(|it| it.health().is_none())
    }

    pub(crate) fn peers(&self) -> Peers {
        let mut peers = Peers::default();
        for (budget, pods) in &self.unready_pods {
            peers.unready_pods.insert(budget.clone(), pods.objects());
        }
        for (budget, pods) in &self.uncounted_pods {
            if pods.health() == Some(Ok(())) {
                let is_healthy = |pod: &Arc<Pod>| pod::is_ready(pod) && !is_deleting(&**pod);
                let count = pods.objects().into_iter().filter(is_healthy).count();
                peers
                    .ready_counts
                    .insert(budget.clone(), count.try_into().unwrap_or(i32::MAX));
            }
        }
        for (namespace, watch) in &self.autoscalers {
            if matches!(watch.health(), Some(Ok(()))) {
                let autoscalers = watch.objects().iter().map(|it| (&**it).into()).collect();
                peers.autoscalers.insert(namespace.clone(), autoscalers);
            }
        }
        peers
    }
}
