//! The settings that make a Cluster's drains take turns, and the marks that hold or hurry one Machine.

use std::time::Duration;

use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use offramp::Blocker;

pub use super::window::Windows;
use super::{duration, setting};
use crate::capi::{Cluster, Machine, MachineDeployment};
use crate::is_deleting;

// On a Cluster or a MachineDeployment, set by its owner.
pub const MAX_CONCURRENT_DRAINS: &str = "offramp.dev/max-concurrent-drains";
pub const DRAIN_WINDOW: &str = "offramp.dev/drain-window";
pub const SETTLE_TIMEOUT: &str = "offramp.dev/settle-timeout";

/// On a Machine, set by its owner. Its value is `true`, or the reason.
pub const HOLD: &str = "offramp.dev/hold";
/// On a Machine, set by `kubectl offramp force`: when that was run. A forced Machine does not wait for its turn. The
/// hard deadline that `force` also sets cannot serve as that sign, because a MachineDeployment's template may give
/// one to every Machine, and those must still take turns.
pub const FORCED_AT: &str = "offramp.dev/forced-at";
/// Beside that: a JSON object of the annotations that `force` has changed, with the values that they had, or null.
pub const BEFORE_FORCE: &str = "offramp.dev/before-force";
/// As much of a hold's reason as is shown and recorded.
pub const MAX_REASON_BYTES: usize = 256;

/// A Node that has not been Ready for this long has failed, and needs no turn. A shorter spell may be a flap, and one
/// hiccup of the control plane makes every Node flap at once.
pub const NODE_FAILED_AFTER: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Drains(usize),
    /// Of the Cluster's or the MachineDeployment's Machines, rounded up.
    Percent(usize),
}

impl Limit {
    pub fn of(self, count_machines: impl FnOnce() -> usize) -> usize {
        match self {
            Self::Drains(drains) => drains,
            Self::Percent(percent) => (count_machines() * percent).div_ceil(100).max(1),
        }
    }

    /// Zero would hold every Machine for ever, so it is refused.
    pub fn parse(text: &str) -> Result<Self, String> {
        let limit = match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().map(Self::Percent),
            None => text.trim().parse().map(Self::Drains),
        };
        match limit {
            Ok(limit @ (Self::Drains(1..) | Self::Percent(1..=100))) => Ok(limit),
            _ => Err(format!(
                "{text:?} is neither a number above 0 nor a percentage from 1% to 100%"
            )),
        }
    }
}

/// One object's limit and windows. A setting that cannot be understood is in `invalid`, and lets no drain begin: its
/// owner meant to restrict something, and nobody knows what.
#[derive(Clone, Debug, Default)]
pub struct Pace {
    pub limit: Option<Limit>,
    pub windows: Option<Windows>,
    pub invalid: Vec<Blocker>,
}

impl Pace {
    pub fn of(cluster: &Cluster) -> Self {
        Self::read(cluster)
    }

    pub fn of_pool(pool: Option<&MachineDeployment>) -> Self {
        pool.map(Self::read).unwrap_or_default()
    }

    fn read<K: Resource<DynamicType = ()>>(object: &K) -> Self {
        let mut pace = Self::default();
        match setting(object, MAX_CONCURRENT_DRAINS, Limit::parse) {
            Ok(limit) => pace.limit = limit,
            Err(problem) => pace.invalid.push(*problem),
        }
        match setting(object, DRAIN_WINDOW, Windows::parse) {
            Ok(windows) => pace.windows = windows,
            Err(problem) => pace.invalid.push(*problem),
        }
        for problem in &mut pace.invalid {
            problem.message += "; drains wait until it is corrected";
        }
        pace
    }

    pub fn is_set(&self) -> bool {
        self.limit.is_some() || self.windows.is_some() || !self.invalid.is_empty()
    }

    pub fn is_window_open(&self, now: Timestamp) -> bool {
        self.windows
            .as_ref()
            .is_none_or(|windows| windows.is_open(now))
    }

    /// Whether a drain that has a slot may begin now.
    pub fn is_open(&self, now: Timestamp) -> bool {
        self.invalid.is_empty() && self.is_window_open(now)
    }

    /// How many drains may run at once, counting one that would begin now. Zero while none may begin.
    pub fn slots(&self, now: Timestamp, count_machines: impl FnOnce() -> usize) -> usize {
        if !self.is_open(now) {
            return 0;
        }
        self.limit.map_or(usize::MAX, |it| it.of(count_machines))
    }
}

/// All that paces one Machine's drain. Its MachineDeployment's pace applies within its Cluster's.
#[derive(Clone, Debug, Default)]
pub struct Pacing {
    pub cluster: Pace,
    pub pool: Pace,
    /// The longest that a drain keeps its slot for the pods that it moved. None is for ever.
    pub settle_timeout: Option<Duration>,
}

impl Pacing {
    pub fn of(cluster: &Cluster, pool: Option<&MachineDeployment>) -> Self {
        // The MachineDeployment's wins, even if it is 0 or cannot be understood. Neither of those lifts anything.
        let settle_timeout = match pool.filter(|it| it.annotation(SETTLE_TIMEOUT).is_some()) {
            Some(pool) => duration(pool, SETTLE_TIMEOUT),
            None => duration(cluster, SETTLE_TIMEOUT),
        };
        Self {
            cluster: Pace::of(cluster),
            pool: Pace::of_pool(pool),
            settle_timeout: settle_timeout.ok().flatten().filter(|it| !it.is_zero()),
        }
    }

    pub fn is_set(&self) -> bool {
        self.cluster.is_set() || self.pool.is_set()
    }

    pub fn is_open(&self, now: Timestamp) -> bool {
        self.cluster.is_open(now) && self.pool.is_open(now)
    }

    pub fn limits(&self) -> [Option<Limit>; 2] {
        [self.cluster.limit, self.pool.limit]
    }

    /// There is a limit, or may be one.
    pub fn is_limited(&self) -> bool {
        self.limits() != [None, None] || self.invalid().next().is_some()
    }

    pub fn invalid(&self) -> impl Iterator<Item = &Blocker> {
        self.cluster.invalid.iter().chain(&self.pool.invalid)
    }
}

/// Whether the Machine has `offramp.dev/hold`. Whoever set it meant to stop something, so any value but `false`
/// holds.
pub fn is_held(machine: &Machine) -> bool {
    machine
        .annotations()
        .get(HOLD)
        .is_some_and(|value| !value.trim().eq_ignore_ascii_case("false"))
}

pub fn hold_reason(machine: &Machine) -> Option<&str> {
    let value = machine.annotations().get(HOLD)?.trim();
    (!value.is_empty() && super::parse_switch(value).is_err()).then_some(value)
}

pub fn is_forced(machine: &Machine) -> bool {
    machine.annotations().contains_key(FORCED_AT)
}

/// Whether the Machine goes ahead of the queue and the window, whatever the state of its Node.
pub fn is_urgent(machine: &Machine) -> bool {
    machine.is_being_remediated() || is_forced(machine)
}

/// Whether a deleting Machine's drain may begin only in its turn, as far as the Machine and its Cluster tell. A look at
/// the Node can find more reasons to skip the queue, and only the record says whether the drain has begun.
pub fn needs_turn(
    cluster: &Cluster,
    pool: Option<&MachineDeployment>,
    machine: &Machine,
    now: Timestamp,
) -> bool {
    // While Cluster API is cut off, the Machine goes on showing the Node as it last was.
    let has_node_failed =
        !cluster.is_probe_failing() && machine.node_not_ready_for(now) >= NODE_FAILED_AFTER;
    !is_deleting(cluster)
        && !is_urgent(machine)
        && !has_node_failed
        && Pacing::of(cluster, pool).is_set()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn pace(limit: &str) -> Pace {
        let mut cluster = Cluster::default();
        cluster
            .annotations_mut()
            .insert(MAX_CONCURRENT_DRAINS.into(), limit.into());
        Pace::of(&cluster)
    }

    #[test]
    fn a_percentage_is_rounded_up() {
        for (limit, machines, slots) in [
            ("2", 50, 2),
            (" 3 ", 1, 3),
            ("10%", 50, 5),
            ("10 %", 51, 6),
            ("1%", 0, 1),
            ("100%", 7, 7),
        ] {
            let found = pace(limit).slots(Timestamp::UNIX_EPOCH, || machines);
            assert_eq!(found, slots, "{limit} of {machines}");
        }
    }

    #[test]
    fn an_invalid_limit_is_named_and_lets_no_drain_begin() {
        for limit in ["", "0", "0%", "-1", "1.5", "101%", "two"] {
            let pace = pace(limit);
            assert!(pace.is_set(), "{limit}");
            assert_eq!(pace.slots(Timestamp::UNIX_EPOCH, || 10), 0, "{limit}");
            assert!(pace.invalid[0].message.contains(MAX_CONCURRENT_DRAINS));
        }
    }

    #[test]
    fn only_a_usable_settle_timeout_limits_the_brake_and_the_pools_own_wins() {
        for (of_cluster, of_pool, seconds) in [
            (None, None, None),
            (Some("5m"), None, Some(300)),
            (Some("5m"), Some(" 90S"), Some(90)),
            (Some("5m"), Some("0"), None),
            (Some("5m"), Some("soon"), None),
        ] {
            let object = |value: Option<&str>| json!({"metadata": {"annotations": value.map(|it| json!({SETTLE_TIMEOUT: it}))}});
            let pacing = Pacing::of(
                &from_value(object(of_cluster)).unwrap(),
                Some(&from_value(object(of_pool)).unwrap()),
            );
            assert_eq!(
                pacing.settle_timeout.map(|it| it.as_secs()),
                seconds,
                "{of_cluster:?} {of_pool:?}"
            );
        }
    }

    #[test]
    fn only_a_node_that_is_known_to_have_failed_needs_no_turn() {
        let now = Timestamp::from_second(1_000_000).unwrap();
        for (reason, seconds, probe, expected) in [
            ("NodeReady", 900, "True", true),
            ("NodeReadyUnknown", 119, "True", true),
            ("NodeReadyUnknown", 120, "True", false),
            ("NodeNotReady", 120, "True", false),
            ("NodeReadyUnknown", 900, "False", true),
            ("ConnectionDown", 900, "True", true),
        ] {
            let cluster = json!({
                "metadata": {"annotations": {MAX_CONCURRENT_DRAINS: "1"}},
                "status": {"conditions": [{"type": "RemoteConnectionProbe", "status": probe}]},
            });
            let since = now - Duration::from_secs(seconds);
            let ready = json!({"type": "NodeReady", "reason": reason, "lastTransitionTime": since});
            let machine = from_value(json!({"status": {"conditions": [ready]}})).unwrap();
            let found = needs_turn(&from_value(cluster).unwrap(), None, &machine, now);
            assert_eq!(found, expected, "{reason} for {seconds} s, probe {probe}");
            assert!(!needs_turn(&Cluster::default(), None, &machine, now));
        }
    }
}
