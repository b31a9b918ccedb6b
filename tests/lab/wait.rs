//! Bounded waits. The limits only keep a broken test from hanging; they measure nothing.

use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(200);

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// What a check may return to say "not yet".
pub trait Attempt {
    type Value;
    fn succeeded(self) -> Option<Self::Value>;
}

impl Attempt for bool {
    type Value = ();
    fn succeeded(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Attempt for Option<T> {
    type Value = T;
    fn succeeded(self) -> Option<T> {
        self
    }
}

/// Polls `check` until it returns true or `Some`, and returns its value. Panics after 150 s.
pub async fn eventually<A: Attempt>(what: &str, check: impl AsyncFnMut() -> A) -> A::Value {
    within(seconds(150), what, check).await
}

/// Like `eventually`, with another limit.
pub async fn within<A: Attempt>(
    limit: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> A,
) -> A::Value {
    let start = Instant::now();
    loop {
        if let Some(value) = check().await.succeeded() {
            return value;
        }
        assert!(
            start.elapsed() < limit,
            "gave up after {limit:?} waiting until {what}"
        );
        tokio::time::sleep(POLL.min(start.elapsed() / 4 + Duration::from_millis(20))).await;
    }
}

/// Polls `check` for the whole of `duration`, and panics as soon as it returns false.
pub async fn stays(duration: Duration, what: &str, mut check: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed() < duration {
        assert!(
            check().await,
            "no longer true after {:?}: {what}",
            start.elapsed()
        );
        tokio::time::sleep(POLL).await;
    }
}
