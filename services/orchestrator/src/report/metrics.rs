//! The orchestrator's metrics. Those that are about a Cluster are reached through `cluster_metrics`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use offramp::ClusterRef;
use offramp::client::Connection;
use offramp_runtime::metrics::{Counters, Gauges, Labels, counters, gauges};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;

use super::cluster_metrics::{ClusterFamilies, ClusterMetrics};

pub(crate) struct Metrics {
    families: ClusterFamilies,
    /// By the value of the label `cluster`.
    clusters: Mutex<HashMap<String, Arc<ClusterMetrics>>>,
    leader: Gauges,
    retries: Counters,
    retries_refused: Counters,
    connections: Vec<(&'static str, Connection)>,
}

/// Counts in a gauge for as long as it is kept.
pub(crate) struct Counted(Gauge, i64);

impl Counted {
    pub(crate) fn new(gauge: Gauge, amount: i64) -> Self {
        gauge.inc_by(amount);
        Self(gauge, amount)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec_by(self.1);
    }
}

pub(super) fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

impl Metrics {
    pub(crate) fn new(connections: Vec<(&'static str, Connection)>) -> Self {
        let leader = gauges("leader", "1 while this replica holds the Lease");
        leader.get_or_create(&Labels::new()).set(0);
        Self {
            families: ClusterFamilies::register(),
            clusters: Mutex::default(),
            leader,
            retries: counters("retries", "Calls that were sent again"),
            retries_refused: counters("retry_budget_refusals", "Retries that the budget refused"),
            connections,
        }
    }

    /// The Cluster's series stay for as long as somebody keeps this. None is offramp's own cluster.
    pub(crate) fn of(&self, cluster: Option<&ClusterRef>) -> Arc<ClusterMetrics> {
        let name = cluster.map(ToString::to_string).unwrap_or_default();
        let create = |name: &String| Arc::new(self.families.for_cluster(name));
        self.clusters
            .lock()
            .entry(name)
            .or_insert_with_key(create)
            .clone()
    }

    pub(crate) fn leading(&self) -> Counted {
        Counted::new(self.leader.get_or_create_owned(&Labels::new()), 1)
    }

    /// Once a second, brings up to date what no event changes.
    pub(crate) async fn refresh(&self) -> ! {
        loop {
            self.refresh_clusters();
            self.copy_retry_counts();
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// A Cluster's series are removed under the lock, so that this cannot take away those of a successor.
    fn refresh_clusters(&self) {
        let mut clusters = self.clusters.lock();
        // offramp's own cluster never goes.
        clusters.retain(|name, it| name.is_empty() || Arc::strong_count(it) > 1);
        clusters
            .values()
            .for_each(|it| it.set_oldest_removal(Timestamp::now()));
    }

    /// The client keeps these counts itself, so that outside callers need no metrics library.
    fn copy_retry_counts(&self) {
        for (service, connection) in &self.connections {
            let labels = label("callee", service);
            let counts = connection.retry_counts();
            for (family, total) in [
                (&self.retries, counts.made),
                (&self.retries_refused, counts.refused),
            ] {
                let counter = family.get_or_create(&labels);
                counter.inc_by(total.saturating_sub(counter.get()));
            }
        }
    }
}
