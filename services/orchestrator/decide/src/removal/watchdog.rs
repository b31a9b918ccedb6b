//! The two clocks that run while there is no evidence that drain works.
//!
//! `failing` runs while nothing shows that drain works. After `--fallback-after` the hook comes off with no exclusion.
//! `unreachable` runs while drain says that it cannot reach the workload API, and can lead to a skipped drain.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use offramp_kinds::capi::{self, Machine};
use offramp_kinds::records::{Clocks, RemovalStatus, Step};
use offramp_kinds::time;

use super::Facts;
use crate::clock::Stopwatch;

/// The orchestrator's flags. None means never.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub fallback_after: Option<Duration>,
    pub unreachable_cluster_timeout: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Watchdog {
    settings: Settings,
    failing: Stopwatch,
    unreachable: Stopwatch,
    /// Drain found another instance under the Node's name, and has not taken that back.
    has_node_mismatch: bool,
    /// This process has itself failed to get evidence.
    has_tried: bool,
}

impl Watchdog {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            settings,
            ..Self::default()
        }
    }

    /// If each failure of the record restarted the clock for the fall-back, the hook could stay for ever. So with
    /// `keeps_own_time`, that clock is not set back.
    pub(super) fn resume(&mut self, status: &RemovalStatus, keeps_own_time: bool, now: Timestamp) {
        if !keeps_own_time {
            self.failing.stop();
        }
        self.failing = Stopwatch::resume(&status.failing_since, now).longer(self.failing);
        // Nobody knows whether the workload API stayed unreachable while no orchestrator was trying it.
        self.unreachable.stop();
        self.has_node_mismatch = status.node_mismatch;
    }

    pub(super) fn store(&self, status: &mut RemovalStatus) {
        status.failing_since = self.failing.stored();
        status.unreachable_since = self.unreachable.stored();
        status.node_mismatch = self.has_node_mismatch;
    }

    pub(super) fn clock_jumped(&mut self, jump: SignedDuration) {
        self.failing.shift(jump);
        self.unreachable.shift(jump);
    }

    pub(super) fn got_evidence(&mut self) {
        self.stop();
        self.has_node_mismatch = false;
    }

    /// The clock is dated back by `took`, the length of the call that brought no evidence.
    pub(super) fn got_no_evidence(&mut self, took: Duration, now: Timestamp) {
        self.failing.start(time::earlier(now, took));
        self.has_tried = true;
    }

    pub(super) fn found_unreachable(&mut self, now: Timestamp) {
        self.unreachable.start(now);
    }

    pub(super) fn found_other_node(&mut self) {
        self.has_node_mismatch = true;
    }

    /// The workload API has answered, or nobody knows any more whether it would.
    pub(super) fn forget_outage(&mut self) {
        self.unreachable.stop();
    }

    /// For a wait that is no trouble of offramp's, and so counts towards neither a fall-back nor a skipped drain.
    pub(super) fn stop(&mut self) {
        self.failing.stop();
        self.unreachable.stop();
    }

    /// A new check of the Node gets its own try before a fall-back.
    pub(super) fn allow_another_try(&mut self) {
        self.has_tried = false;
    }

    pub(super) fn failing_for(&self, now: Timestamp) -> Duration {
        self.failing.elapsed(now)
    }

    /// There has been no evidence for `--fallback-after`.
    pub(super) fn is_overdue(&self, now: Timestamp) -> bool {
        self.failing.has_reached(self.settings.fallback_after, now)
    }

    /// Stops the clock where a fall-back would not help. Cluster API finds a Node by name, so it would drain another
    /// instance's Node, and it cannot drain a cluster that it cannot reach.
    pub(super) fn calls_for_fall_back(&mut self, facts: &Facts) -> bool {
        if self.has_node_mismatch || self.is_cut_off(facts) {
            self.failing.stop();
        }
        // The clock may have run while no orchestrator did, which says nothing about drain.
        self.has_tried && self.is_overdue(facts.now())
    }

    /// Neither offramp nor Cluster API can reach the workload API. Bad credentials never count as that.
    pub(super) fn is_cut_off(&self, facts: &Facts) -> bool {
        self.unreachable.is_running() && facts.view.is_probe_failing()
    }

    /// Cut off for at least `--unreachable-cluster-timeout`.
    pub(super) fn is_cut_off_for_good(&self, facts: &Facts) -> bool {
        let limit = self.settings.unreachable_cluster_timeout;
        self.is_cut_off(facts) && self.unreachable.has_reached(limit, facts.now())
    }

    /// The length of the outage, if the Machine is to go undrained because of it.
    ///
    /// Cluster API alone would move on once the Machine's timeouts had passed, so offramp does too. The outage is
    /// compared with what is left of them, but does not use them up: if the workload API comes back, the drain still
    /// has that time.
    pub(super) fn outage_that_skips_drain(
        &self,
        facts: &Facts,
        status: &RemovalStatus,
        used: Clocks,
    ) -> Option<Duration> {
        let left = |step, timeout: fn(&Machine) -> Option<Duration>, used: u32| {
            let used = Duration::from_secs(used.into());
            match status.outcome(step) {
                Some(_) => Some(Duration::ZERO),
                None => Some(timeout(facts.view.machine()?)?.saturating_sub(used)),
            }
        };
        let for_pods = left(Step::Drain, Machine::drain_timeout, used.drain_seconds);
        let for_volumes = if facts.view.has_annotation(capi::EXCLUDE_VOLUME_WAIT) {
            Some(Duration::ZERO)
        } else {
            left(
                Step::VolumeWait,
                Machine::volume_timeout,
                used.volume_wait_seconds,
            )
        };
        let outage = self.unreachable.elapsed(facts.now());
        let for_both = for_pods.zip(for_volumes).map(|(a, b)| a + b);
        let has_outlasted = |left: Option<Duration>| left.is_some_and(|left| outage >= left);
        // A drain that was cut off midway has pods that still run, and their budgets may be what held them. So
        // `--unreachable-cluster-timeout` alone does not skip it.
        let is_midway = status.drain.is_some() && !has_outlasted(for_pods);
        let is_due = has_outlasted(for_both) || (self.is_cut_off_for_good(facts) && !is_midway);
        (self.is_cut_off(facts) && is_due).then_some(outage)
    }
}
