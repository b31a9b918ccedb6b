//! When a long-running call has to stop working and answer.
//!
//! A call that ran into its gRPC deadline would give the caller only DEADLINE_EXCEEDED, and no word of its progress.
//! So the work stops a margin before the deadline, and the margin is left for requests under way and for the answer.
//! No call works for longer than five minutes.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::metadata::MetadataMap;

/// The timeout that is assumed for a caller that sent none.
const WITHOUT_DEADLINE: Duration = Duration::from_secs(30);
const LONGEST_CALL: Duration = Duration::from_secs(300);
const LONGEST_MARGIN: Duration = Duration::from_secs(1);

/// A point in time, brought forward by shutdown or Ctrl-C.
#[derive(Clone)]
pub struct Stop {
    at: Instant,
    settling: Duration,
    early: CancellationToken,
}

impl Stop {
    /// Shortly before the caller's deadline, so that the answer still arrives.
    pub(crate) fn for_call(
        metadata: &MetadataMap,
        arrival: Instant,
        shutdown: CancellationToken,
    ) -> Self {
        let header = metadata
            .get("grpc-timeout")
            .and_then(|value| value.to_str().ok());
        let timeout = header
            .and_then(parse_grpc_timeout)
            .unwrap_or(WITHOUT_DEADLINE);
        let margin = (timeout / 4).min(LONGEST_MARGIN);
        Self {
            at: arrival + (timeout - margin).min(LONGEST_CALL),
            settling: margin / 2,
            early: shutdown,
        }
    }

    /// How long requests under way may take once the work has stopped, so that the answer can report them.
    pub fn settling(&self) -> Duration {
        self.settling
    }

    pub fn remaining(&self) -> Duration {
        self.at.saturating_duration_since(Instant::now())
    }

    pub async fn reached(&self) {
        self.early
            .run_until_cancelled(tokio::time::sleep_until(self.at))
            .await;
    }

    /// Runs `work` until the stop is reached. If that comes first, `work` is dropped and the result is None.
    pub async fn before<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.reached() => None,
            value = work => Some(value),
        }
    }
}

// tonic's own parser is private.
fn parse_grpc_timeout(header: &str) -> Option<Duration> {
    let (digits, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let amount = u64::from(digits.parse::<u32>().ok()?);
    match unit {
        "H" => Some(Duration::from_secs(amount * 3600)),
        "M" => Some(Duration::from_secs(amount * 60)),
        "S" => Some(Duration::from_secs(amount)),
        "m" => Some(Duration::from_millis(amount)),
        "u" => Some(Duration::from_micros(amount)),
        "n" => Some(Duration::from_nanos(amount)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_unit_and_refuses_nonsense() {
        for (header, millis) in [
            ("1H", 3_600_000),
            ("2M", 120_000),
            ("3S", 3000),
            ("4m", 4),
            ("5000u", 5),
            ("6000000n", 6),
        ] {
            assert_eq!(
                parse_grpc_timeout(header),
                Some(Duration::from_millis(millis))
            );
        }
        for header in ["", "S", "-1S", "1x", "99999999999999999999H"] {
            assert_eq!(parse_grpc_timeout(header), None);
        }
    }
}
