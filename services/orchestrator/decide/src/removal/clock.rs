//! A removal's clocks.
//!
//! The wall clock can jump, and the program can be frozen, so no timer trusts it. Timers run on
//! `uptime`, which counts only the short gaps between steps. The Machine's timeouts and a hard deadline
//! run on `UsedTime`, which counts only calls that showed drain to be working.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp_kinds::records::Clocks;
use offramp_kinds::time;

use super::Removal;
use crate::Backoff;

/// `step` is called at least this often.
const TICK: Duration = Duration::from_secs(5);
/// Steps are at most `TICK` apart, so a gap this long between two means that the wall clock jumped or the program was
/// frozen.
const LONGEST_GAP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Clock {
    pub now: Timestamp,
    pub uptime: Duration,
    has_started: bool,
}

impl Clock {
    pub(super) fn stamp(&self) -> MicroTime {
        MicroTime(self.now)
    }

    /// Zero for a time that is not set.
    pub(super) fn since(&self, time: &Option<MicroTime>) -> Duration {
        time.as_ref()
            .map(|time| time::elapsed(time.0, self.now))
            .unwrap_or_default()
    }

    /// The time until the next of these uptimes, or until the next tick.
    pub(super) fn until_next(&self, timers: impl IntoIterator<Item = Duration>) -> Duration {
        let ahead = timers.into_iter().filter(|due| *due > self.uptime);
        ahead.map(|due| due - self.uptime).fold(TICK, Duration::min)
    }
}

/// How much of each timeout is used up.
#[derive(Clone, Copy, Default)]
pub(super) struct UsedTime {
    pub drain: Duration,
    pub volume_wait: Duration,
}

impl UsedTime {
    pub(super) fn from_stored(clocks: Clocks) -> Self {
        Self {
            drain: Duration::from_secs(clocks.drain_seconds.into()),
            volume_wait: Duration::from_secs(clocks.volume_wait_seconds.into()),
        }
    }

    pub(super) fn to_stored(self) -> Clocks {
        let seconds = |used: Duration| used.as_secs().try_into().unwrap_or(u32::MAX);
        Clocks {
            drain_seconds: seconds(self.drain),
            volume_wait_seconds: seconds(self.volume_wait),
        }
    }

    pub(super) fn total(self) -> Duration {
        self.drain + self.volume_wait
    }
}

/// When a write that failed may be repeated.
#[derive(Default)]
pub(super) struct Retry {
    pub backoff: Backoff,
    /// An uptime.
    pub due: Duration,
}

impl Retry {
    pub(super) fn failed(&mut self, uptime: Duration, jitter: f64) {
        self.due = uptime + self.backoff.failed(jitter);
    }
}

impl Removal {
    pub(super) fn advance_clock(&mut self, now: Timestamp) {
        let gap = now.duration_since(self.clock.now);
        let is_first_step = !self.clock.has_started;
        self.clock.now = now;
        self.clock.has_started = true;
        if is_first_step {
            return;
        }
        if !gap.is_negative() && gap.unsigned_abs() < LONGEST_GAP {
            self.clock.uptime += gap.unsigned_abs();
            return;
        }
        // The wall clock has jumped. These timers are stored as start times, so that they need no write while they run.
        // Shifting each start by the jump keeps its elapsed time the same.
        for since in [
            &mut self.status.failing_since,
            &mut self.status.unreachable_since,
            &mut self.status.settling_since,
        ]
        .into_iter()
        .flatten()
        {
            since.0 = since.0.checked_add(gap).unwrap_or(now);
        }
    }
}
