//! The metrics that carry a Cluster's name. A fleet's Clusters come and go, so each one's series go with it.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use jiff::Timestamp;
use offramp_kinds::records::{ForceMethod, Outcome, Reason, Step};
use offramp_kinds::time;
use offramp_runtime::metrics::{
    Counters, Durations, Gauges, Labels, Stopwatches, counters, durations, gauges, stopwatches,
};
use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};

use super::metrics::label;

pub(super) struct ClusterFamilies {
    step_durations: Durations,
    step_outcomes: Counters,
    forced_pods: Counters,
    surges: Counters,
    removals: Gauges,
    blocked: Gauges,
    queued: Gauges,
    state_time: Stopwatches,
    blocked_time: Stopwatches,
    maintenance_nodes: Gauges,
    maintained_nodes: Counters,
    blocked_maintenances: Gauges,
    oldest_removal: Gauges,
}

pub(crate) struct ClusterMetrics {
    pub step_durations: Series<Histogram>,
    pub step_outcomes: Series<Counter>,
    pub forced_pods: Series<Counter>,
    pub surges: Series<Counter>,
    pub removals: Series<Gauge>,
    pub blocked: Series<Gauge>,
    pub queued: Series<Gauge>,
    pub state_time: Series<Counter<f64, AtomicU64>>,
    pub blocked_time: Series<Counter<f64, AtomicU64>>,
    pub maintenance_nodes: Series<Gauge>,
    pub maintained_nodes: Series<Counter>,
    pub blocked_maintenances: Series<Gauge>,
    oldest_removal: Series<Gauge>,
    removal_starts: Mutex<Vec<Weak<RemovalStart>>>,
}

/// One Cluster's series of one metric. Dropping it removes them.
pub(crate) struct Series<M> {
    family: Family<Labels, M>,
    cluster: String,
    used: Mutex<HashSet<Labels>>,
}

/// The time from which a removal's age counts. It counts towards the Cluster's oldest for as long as this is kept.
pub(crate) struct RemovalStart {
    pub time: Mutex<Timestamp>,
    _cluster: Arc<ClusterMetrics>,
}

impl ClusterFamilies {
    pub(super) fn register() -> Self {
        Self {
            step_durations: durations(
                "step_duration_seconds",
                "How long each step of a removal took",
            ),
            step_outcomes: counters(
                "steps",
                "Steps that ended, by outcome: skips, timeouts and fall-backs among them",
            ),
            forced_pods: counters(
                "forced_pods",
                "Pods deleted past a budget or by fencing, or whose grace period was cut",
            ),
            surges: counters(
                "surges",
                "Pods that were to get their replacement first, by what came of it",
            ),
            removals: gauges("removals", "Removals in progress, by step"),
            blocked: gauges(
                "blocked_removals",
                "Removals that have a blocker of this reason",
            ),
            queued: gauges(
                "queued_removals",
                "Removals that wait for a slot or a drain window",
            ),
            state_time: stopwatches(
                "state_seconds",
                "The time that removals have spent in each state",
            ),
            blocked_time: stopwatches(
                "blocked_seconds",
                "The time for which removals have had a blocker of each reason",
            ),
            maintenance_nodes: gauges(
                "maintenance_nodes",
                "The Nodes of NodeMaintenances that wait or are out",
            ),
            maintained_nodes: counters(
                "maintained_nodes",
                "The Nodes of NodeMaintenances that are done or skipped",
            ),
            blocked_maintenances: gauges(
                "blocked_maintenances",
                "NodeMaintenances that have a blocker of this reason",
            ),
            oldest_removal: gauges(
                "oldest_removal_seconds",
                "The age of the oldest removal in progress, less its time in the queue or on hold",
            ),
        }
    }

    pub(super) fn for_cluster(&self, cluster: &str) -> ClusterMetrics {
        let metrics = ClusterMetrics {
            step_durations: Series::new(&self.step_durations, cluster),
            step_outcomes: Series::new(&self.step_outcomes, cluster),
            forced_pods: Series::new(&self.forced_pods, cluster),
            surges: Series::new(&self.surges, cluster),
            removals: Series::new(&self.removals, cluster),
            blocked: Series::new(&self.blocked, cluster),
            queued: Series::new(&self.queued, cluster),
            state_time: Series::new(&self.state_time, cluster),
            blocked_time: Series::new(&self.blocked_time, cluster),
            maintenance_nodes: Series::new(&self.maintenance_nodes, cluster),
            maintained_nodes: Series::new(&self.maintained_nodes, cluster),
            blocked_maintenances: Series::new(&self.blocked_maintenances, cluster),
            oldest_removal: Series::new(&self.oldest_removal, cluster),
            removal_starts: Mutex::default(),
        };
        // Prometheus sees no increase in a series that first appears at 1, so the first fall-back would raise no alert.
        for reason in Reason::FALL_BACKS {
            metrics
                .step_outcomes
                .with(step_labels(Step::Drain, Outcome::FellBack, reason.name()));
        }
        for method in ForceMethod::ALL {
            metrics.forced_pods.with(label("method", method));
        }
        metrics.queued.with(Labels::new());
        metrics
    }
}

impl ClusterMetrics {
    pub(crate) fn start_removal(self: &Arc<Self>, time: Timestamp) -> Arc<RemovalStart> {
        // These are a hundred series, so a Cluster that removes nothing has none.
        let is_timed = |step: &&Step| !matches!(step, Step::Pending | Step::Finished);
        for step in Step::ALL.iter().filter(is_timed) {
            self.step_durations.with(label("step", step));
        }
        let start = Arc::new(RemovalStart {
            time: Mutex::new(time),
            _cluster: self.clone(),
        });
        self.removal_starts.lock().push(Arc::downgrade(&start));
        start
    }

    pub(super) fn set_oldest_removal(&self, now: Timestamp) {
        let mut starts = self.removal_starts.lock();
        starts.retain(|it| it.strong_count() > 0);
        let oldest = starts
            .iter()
            .filter_map(|it| Some(*it.upgrade()?.time.lock()))
            .min();
        let seconds = time::elapsed(oldest.unwrap_or(now), now).as_secs();
        self.oldest_removal
            .with(Labels::new())
            .set(seconds.try_into().unwrap_or(i64::MAX));
    }
}

impl<M: Clone> Series<M> {
    fn new(family: &Family<Labels, M>, cluster: &str) -> Self {
        Self {
            family: family.clone(),
            cluster: cluster.to_owned(),
            used: Mutex::default(),
        }
    }

    /// The series that has these labels beside the Cluster's. It starts at zero.
    pub(crate) fn with(&self, mut labels: Labels) -> M {
        labels.extend(label("cluster", &self.cluster));
        let metric = self.family.get_or_create_owned(&labels);
        self.used.lock().insert(labels);
        metric
    }
}

impl<M> Drop for Series<M> {
    fn drop(&mut self) {
        for labels in self.used.get_mut().iter() {
            self.family.remove(labels);
        }
    }
}

pub(super) fn step_labels(step: Step, outcome: Outcome, reason: &str) -> Labels {
    [
        label("step", step),
        label("outcome", outcome),
        label("reason", reason),
    ]
    .concat()
}
