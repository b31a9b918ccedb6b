//! The other pods under a budget that refuses. They are read only to explain it, never to decide.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::ListParams};
use offramp_clusters::with_timeout;
use offramp_disruption::{budget::Budget, pod};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::decide::Wait;

/// Long enough for the scheduler to have judged a replacement.
const FIRST_LOOK: Duration = Duration::from_millis(600);
const SLOWEST_LOOK: Duration = Duration::from_secs(30);
const LISTS_AT_ONCE: usize = 4;

#[derive(Clone, Debug, Default)]
pub(crate) struct Peers(BTreeMap<String, Vec<Pod>>);

impl Peers {
    /// A budget whose pods cannot be read is explained from its own status alone.
    pub(crate) async fn read(client: Client, budgets: Vec<Budget>) -> Self {
        let list = |budget: Budget| {
            let pods = Api::<Pod>::namespaced(client.clone(), &budget.object.namespace);
            async move {
                let selected = ListParams::default()
                    .labels_from(&budget.selector)
                    .match_any();
                let mut found = with_timeout(pods.list(&selected))
                    .await
                    .map(|list| list.items)
                    .unwrap_or_default();
                found.retain(|peer| !pod::is_ready(peer));
                (budget.object.to_string(), found)
            }
        };
        Self(
            stream::iter(budgets)
                .map(list)
                .buffer_unordered(LISTS_AT_ONCE)
                .collect()
                .await,
        )
    }

    pub(crate) fn of(&self, budget: &Budget) -> &[Pod] {
        self.0
            .get(&budget.object.to_string())
            .map_or(&[], Vec::as_slice)
    }
}

pub(crate) fn refusing_budgets(waits: &[(Arc<Pod>, Wait)]) -> Vec<Budget> {
    let mut budgets = BTreeMap::new();
    for (_, wait) in waits {
        if let Wait::Budget(budget) = wait
            && !budget.never_allows()
        {
            budgets.insert((&budget.object.namespace, &budget.object.name), budget);
        }
    }
    budgets.into_values().cloned().collect()
}

/// Reads in the background, less and less often while the same budgets keep refusing.
#[derive(Default)]
pub(crate) struct PeerReader {
    reading_for: Vec<String>,
    latest: watch::Sender<Arc<Peers>>,
    task: Option<AbortOnDropHandle<()>>,
}

impl PeerReader {
    pub(crate) fn follow(&mut self, client: &Client, budgets: Vec<Budget>) {
        let names: Vec<_> = budgets
            .iter()
            .map(|budget| budget.object.to_string())
            .collect();
        if names == self.reading_for {
            return;
        }
        self.reading_for = names;
        self.latest.send_modify(|peers| {
            Arc::make_mut(peers)
                .0
                .retain(|name, _| self.reading_for.contains(name))
        });
        let (client, latest) = (client.clone(), self.latest.clone());
        self.task = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let mut pause = FIRST_LOOK;
            loop {
                tokio::time::sleep(pause).await;
                latest.send_replace(Arc::new(Peers::read(client.clone(), budgets.clone()).await));
                pause = (pause * 2).min(SLOWEST_LOOK);
            }
        })));
    }

    pub(crate) fn latest(&self) -> Arc<Peers> {
        self.latest.borrow().clone()
    }
}
