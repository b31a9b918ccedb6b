//! The one clock that a call goes by.
//!
//! A checkpoint's times are compared with the present, so both must come from the same clock. The replicas'
//! clocks may disagree, and may jump. So a call starts from the caller's time, and counts on from there.

use jiff::Timestamp;
use offramp::Failure;
use offramp_kinds::time;
use tokio::time::Instant;

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    base: Timestamp,
    started: Instant,
}

impl Default for Clock {
    fn default() -> Self {
        let (base, started) = (Timestamp::now(), Instant::now());
        Self { base, started }
    }
}

impl Clock {
    pub(crate) fn start(caller_time: Option<offramp::Timestamp>) -> Result<Self, Failure> {
        let own = Self::default();
        let base = read_time("caller_time", caller_time)?.unwrap_or(own.base);
        Ok(Self { base, ..own })
    }

    pub(crate) fn now(&self) -> Timestamp {
        time::later(self.base, self.started.elapsed())
    }
}

/// Parses a time from a request. A zeroed time would put every deadline in the past, and so override budgets at once.
/// It is therefore rejected.
pub(crate) fn read_time(
    what: &str,
    time: Option<offramp::Timestamp>,
) -> Result<Option<Timestamp>, Failure> {
    let Some(time) = time else { return Ok(None) };
    match time::from_proto(time).filter(|_| time.seconds > 0) {
        Some(time) => Ok(Some(time)),
        None => Err(Failure::invalid(format!("{what} is out of range"))),
    }
}

pub(crate) fn read_duration(
    what: &str,
    duration: Option<offramp::Duration>,
) -> Result<std::time::Duration, Failure> {
    time::duration_from_proto(duration.unwrap_or_default())
        .ok_or_else(|| Failure::invalid(format!("{what} must be between 0 and ten years")))
}
