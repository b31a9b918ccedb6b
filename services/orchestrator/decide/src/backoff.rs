//! How long to wait before a failed write or call is repeated.

use std::time::Duration;

use crate::Clock;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// Short enough that a removal notices a recovery well before it would fall back.
const LONGEST_PAUSE: Duration = Duration::from_secs(24);

/// Pauses of 1, 2, 4, ... seconds, each up to a quarter longer, and never more than 30 s.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Counts a failure, and returns the pause. `jitter` is between 0 and 1.
    pub fn failed(&mut self, jitter: f64) -> Duration {
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        pause.min(LONGEST_PAUSE).mul_f64(1.0 + jitter / 4.0)
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// The failures in a row.
    pub fn failures(&self) -> u32 {
        self.failures
    }
}

/// When a write that failed may be repeated.
#[derive(Default)]
pub(crate) struct Retry {
    backoff: Backoff,
    due: Duration,
}

impl Retry {
    pub(crate) fn failed(&mut self, clock: &Clock) {
        self.due = clock.uptime() + self.backoff.failed(clock.jitter());
    }

    pub(crate) fn failures(&self) -> u32 {
        self.backoff.failures()
    }

    /// An uptime.
    pub(crate) fn due(&self) -> Duration {
        self.due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_half_a_minute() {
        let mut backoff = Backoff::default();
        let pauses: Vec<_> = (0..100).map(|_| backoff.failed(1.0).as_millis()).collect();
        assert_eq!(pauses[..6], [1250, 2500, 5000, 10_000, 20_000, 30_000]);
        assert_eq!(pauses[99], 30_000);
        backoff.reset();
        assert_eq!(backoff.failed(0.0), FIRST_PAUSE);
    }
}
