//! A state machine's clocks.
//!
//! The wall clock can jump, and the program can be frozen, so no timer trusts it. Timers run on *uptime*, which counts
//! only the short gaps between steps. A drain's timeouts are not timed here: the drain service counts them.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp_kinds::time;

/// A machine steps at least this often.
const TICK: Duration = Duration::from_secs(5);
/// A gap this long between two steps means that the wall clock jumped or the program was frozen.
const LONGEST_GAP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Clock {
    now: Option<Timestamp>,
    uptime: Duration,
    jitter: f64,
}

impl Clock {
    /// `jitter` is between 0 and 1. It stretches every pause, so that machines do not retry in step.
    pub fn with_jitter(jitter: f64) -> Self {
        Self {
            jitter,
            ..Self::default()
        }
    }

    /// Returns by how much the wall clock has jumped, if it has.
    pub fn advance(&mut self, now: Timestamp) -> Option<SignedDuration> {
        let gap = now.duration_since(self.now.replace(now)?);
        if gap.is_negative() || gap.unsigned_abs() >= LONGEST_GAP {
            return Some(gap);
        }
        self.uptime += gap.unsigned_abs();
        None
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.now.unwrap_or_default()
    }

    pub(crate) fn uptime(&self) -> Duration {
        self.uptime
    }

    pub(crate) fn jitter(&self) -> f64 {
        self.jitter
    }

    /// Zero once that uptime has come.
    pub fn until(&self, uptime: Duration) -> Duration {
        uptime.saturating_sub(self.uptime)
    }

    /// The time until the next of these uptimes, or until the next tick.
    pub(crate) fn until_next(&self, timers: impl IntoIterator<Item = Duration>) -> Duration {
        let ahead = timers.into_iter().filter(|due| *due > self.uptime);
        ahead.map(|due| due - self.uptime).fold(TICK, Duration::min)
    }
}

/// A timer that survives a restart. It is stored as its start time, so that it needs no write while it runs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stopwatch(Option<Timestamp>);

impl Stopwatch {
    /// The start may have been stored by a leader whose clock is ahead of this one.
    pub(crate) fn resume(start: &Option<MicroTime>, now: Timestamp) -> Self {
        Self(start.as_ref().map(|start| start.0.min(now)))
    }

    pub(crate) fn stored(self) -> Option<MicroTime> {
        self.0.map(MicroTime)
    }

    /// Does nothing if it runs already.
    pub(crate) fn start(&mut self, time: Timestamp) {
        self.0.get_or_insert(time);
    }

    pub(crate) fn stop(&mut self) {
        self.0 = None;
    }

    pub(crate) fn is_running(self) -> bool {
        self.0.is_some()
    }

    /// Whichever of the two has run longer.
    pub(crate) fn longer(self, other: Self) -> Self {
        Self(self.0.into_iter().chain(other.0).min())
    }

    /// Zero while it is stopped.
    pub(crate) fn elapsed(self, now: Timestamp) -> Duration {
        time::elapsed(self.0.unwrap_or(now), now)
    }

    /// A limit of None is never reached.
    pub(crate) fn has_reached(self, limit: Option<Duration>, now: Timestamp) -> bool {
        self.is_running() && limit.is_some_and(|limit| self.elapsed(now) >= limit)
    }

    /// Keeps the elapsed time the same across a jump of the wall clock.
    pub(crate) fn shift(&mut self, jump: SignedDuration) {
        self.0 = self.0.map(|start| start.checked_add(jump).unwrap_or(start));
    }
}
