//! The settings that make a Cluster's drains take turns, and the marks that hold or hurry one Machine.

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::Blocker;

use super::setting;
pub use super::window::Windows;
use crate::capi::{Cluster, Machine};

// On a Cluster, set by its owner.
pub const MAX_CONCURRENT_DRAINS: &str = "offramp.dev/max-concurrent-drains";
pub const DRAIN_WINDOW: &str = "offramp.dev/drain-window";

/// On a Machine, set by its owner.
pub const HOLD: &str = "offramp.dev/hold";
/// On a Machine, set by `kubectl offramp force`: when that was run. A forced Machine does not wait for its turn. The
/// hard deadline that `force` also sets cannot serve as that sign, because a MachineDeployment's template may give
/// one to every Machine, and those must still take turns.
pub const FORCED_AT: &str = "offramp.dev/forced-at";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Drains(usize),
    /// Of the Cluster's Machines, rounded up.
    Percent(usize),
}

impl Limit {
    /// Zero would hold every Machine for ever, so it is refused.
    fn parse(text: &str) -> Result<Self, String> {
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

/// A Cluster's limit and windows. A setting that cannot be understood counts as unset, so that it holds no Machine,
/// and is reported in `invalid`.
#[derive(Clone, Debug, Default)]
pub struct Pace {
    pub limit: Option<Limit>,
    pub windows: Option<Windows>,
    pub invalid: Vec<Blocker>,
}

impl Pace {
    pub fn of(cluster: &Cluster) -> Self {
        let mut pace = Self::default();
        match setting(cluster, MAX_CONCURRENT_DRAINS, Limit::parse) {
            Ok(limit) => pace.limit = limit,
            Err(problem) => pace.invalid.push(*problem),
        }
        match setting(cluster, DRAIN_WINDOW, Windows::parse) {
            Ok(windows) => pace.windows = windows,
            Err(problem) => pace.invalid.push(*problem),
        }
        pace
    }

    pub fn is_set(&self) -> bool {
        self.limit.is_some() || self.windows.is_some()
    }

    pub fn is_window_open(&self, now: Timestamp) -> bool {
        self.windows
            .as_ref()
            .is_none_or(|windows| windows.is_open(now))
    }

    /// How many drains may run at once, counting one that would begin now. Zero while the window is closed.
    pub fn slots(&self, now: Timestamp, count_machines: impl FnOnce() -> usize) -> usize {
        if !self.is_window_open(now) {
            return 0;
        }
        match self.limit {
            None => usize::MAX,
            Some(Limit::Drains(drains)) => drains,
            Some(Limit::Percent(percent)) => (count_machines() * percent).div_ceil(100).max(1),
        }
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

pub fn is_forced(machine: &Machine) -> bool {
    machine.annotations().contains_key(FORCED_AT)
}

#[cfg(test)]
mod tests {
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
    fn an_invalid_limit_is_named_and_limits_nothing() {
        for limit in ["", "0", "0%", "-1", "1.5", "101%", "two"] {
            let pace = pace(limit);
            assert!(!pace.is_set(), "{limit}");
            assert!(pace.invalid[0].message.contains(MAX_CONCURRENT_DRAINS));
        }
    }
}
