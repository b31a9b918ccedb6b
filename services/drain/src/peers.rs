//! The pods that are not Ready under a budget that refuses. They only explain it, and decide nothing.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use offramp_clusters::{Mirrored, View};
use offramp_disruption::budget::Budget;

use crate::decide::{SurgeWait, Wait};

/// By budget.
#[derive(Default)]
pub(crate) struct Peers(BTreeMap<String, Vec<Arc<Pod>>>);

impl Peers {
    /// A budget whose pods are not known is explained from its own status alone.
    pub(crate) fn of(&self, budget: &Budget) -> &[Arc<Pod>] {
        self.0
            .get(&budget.object.to_string())
            .map_or(&[], Vec::as_slice)
    }
}

/// The cluster's view has one watch for each such budget, however many Nodes it holds.
#[derive(Default)]
pub(crate) struct PeerWatches(BTreeMap<String, Mirrored<Pod>>);

impl PeerWatches {
    pub(crate) fn for_waits(view: &View, waits: &[(Arc<Pod>, Wait)]) -> Self {
        let mut watches = BTreeMap::new();
        for (_, wait) in waits {
            let budget = match wait {
                Wait::Budget(budget) => budget,
                Wait::Surge(SurgeWait::Budget(budget)) => &**budget,
                _ => continue,
            };
            if !budget.never_allows() {
                watches
                    .entry(budget.object.to_string())
                    .or_insert_with(|| view.unready_pods_of(budget));
            }
        }
        Self(watches)
    }

    pub(crate) async fn await_first_lists(&self) {
        join_all(self.0.values().map(Mirrored::synced)).await;
    }

    pub(crate) fn peers(&self) -> Peers {
        Peers(
            self.0
                .iter()
                .map(|(budget, pods)| (budget.clone(), pods.objects()))
                .collect(),
        )
    }
}
