//! The orchestrator's metrics.

use std::time::Duration;

use offramp::client::Connection;
use offramp_kinds::records::{ForceMethod, Outcome, Reason, Step};
use offramp_runtime::metrics::{
    Counters, Durations, Gauges, Labels, Stopwatches, counters, durations, gauges, stopwatches,
};

pub(crate) struct Metrics {
    pub step_durations: Durations,
    pub step_outcomes: Counters,
    pub forced_pods: Counters,
    pub surges: Counters,
    pub removals: Gauges,
    pub blocked: Gauges,
    pub queued: Gauges,
    pub state_time: Stopwatches,
    pub blocked_time: Stopwatches,
    pub maintenance_nodes: Gauges,
    pub maintained_nodes: Counters,
    pub blocked_maintenances: Gauges,
    oldest_removal: Gauges,
    leader: Gauges,
    retries: Counters,
    retries_refused: Counters,
    connections: Vec<(&'static str, Connection)>,
}

/// Counts in a gauge for as long as it is kept.
pub(crate) struct Counted(Gauges, Labels, i64);

impl Counted {
    pub(crate) fn new(gauges: &Gauges, labels: Labels) -> Self {
        Self::by(gauges, labels, 1)
    }

    pub(crate) fn by(gauges: &Gauges, labels: Labels, amount: i64) -> Self {
        gauges.get_or_create(&labels).inc_by(amount);
        Self(gauges.clone(), labels, amount)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.get_or_create(&self.1).dec_by(self.2);
    }
}

pub(super) fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

pub(super) fn step_labels(step: Step, outcome: Outcome, reason: &str) -> Labels {
    [
        label("step", step),
        label("outcome", outcome),
        label("reason", reason),
    ]
    .concat()
}

impl Metrics {
    pub(crate) fn new(connections: Vec<(&'static str, Connection)>) -> Self {
        let metrics = Self {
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
                "The age of the oldest removal in progress, less its time in the queue or on hold, by watched namespace",
            ),
            leader: gauges("leader", "1 while this replica holds the Lease"),
            retries: counters("retries", "Calls that were sent again"),
            retries_refused: counters("retry_budget_refusals", "Retries that the budget refused"),
            connections,
        };
        metrics.start_at_zero();
        metrics
    }

    /// Prometheus sees no increase in a series that first appears at 1, so the first fall-back would raise no alert.
    fn start_at_zero(&self) {
        for gauge in [&self.leader, &self.queued] {
            gauge.get_or_create(&Labels::new()).set(0);
        }
        for reason in Reason::FALL_BACKS {
            let labels = step_labels(Step::Drain, Outcome::FellBack, reason.name());
            drop(self.step_outcomes.get_or_create(&labels));
        }
        let is_timed = |step: &&Step| !matches!(step, Step::Pending | Step::Finished);
        for step in Step::ALL.iter().filter(is_timed) {
            drop(self.step_durations.get_or_create(&label("step", step)));
        }
        for method in ForceMethod::ALL {
            drop(self.forced_pods.get_or_create(&label("method", method)));
        }
    }

    pub(crate) fn leading(&self) -> Counted {
        Counted::new(&self.leader, Labels::new())
    }

    pub(crate) fn set_oldest_removal(&self, namespace: Option<&str>, age: Duration) {
        let labels = label("watched", namespace.unwrap_or_default());
        let seconds = age.as_secs().try_into().unwrap_or(i64::MAX);
        self.oldest_removal.get_or_create(&labels).set(seconds);
    }

    /// Copies each connection's counts of retries into the metrics, once a second. The client keeps those counts
    /// itself, so that outside callers need no metrics library.
    pub(crate) async fn follow_retries(&self) {
        loop {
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
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
