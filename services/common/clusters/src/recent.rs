//! One read for all the calls that want the same object at about the same time.

use std::{hash::Hash, sync::Arc, time::Duration};

use moka::sync::Cache;
use offramp::Failure;
use tokio::{sync::OnceCell, time::Instant};

use crate::errors::REQUEST_TIMEOUT;

/// A read's result, and when it came. moka's own `try_get_with` panics in a caller that has outlived 200 others.
type Read<V> = Arc<OnceCell<(Result<V, Failure>, Instant)>>;

pub struct RecentReads<K, V> {
    life: Duration,
    reads: Cache<K, Read<V>>,
}

impl<K: Eq + Hash + Send + Sync + 'static, V: Clone + Send + Sync + 'static> RecentReads<K, V> {
    /// A value is reused for `life` after it arrives. An error reaches only the calls that were waiting for it.
    pub fn new(life: Duration) -> Self {
        let reads = Cache::builder()
            .time_to_idle(REQUEST_TIMEOUT.max(life))
            .build();
        Self { life, reads }
    }

    /// Runs `read` unless another call's read of `key` is under way or recent.
    pub async fn get(
        &self,
        key: K,
        read: impl Future<Output = Result<V, Failure>>,
    ) -> Result<V, Failure> {
        let is_stale = |(result, time): &(Result<V, _>, Instant)| {
            result.is_err() || time.elapsed() >= self.life
        };
        let entry = self.reads.entry(key);
        let shared = entry
            .or_insert_with_if(Read::default, |it| it.get().is_some_and(is_stale))
            .into_value();
        let (result, _) = shared
            .get_or_init(|| async { (read.await, Instant::now()) })
            .await;
        result.clone()
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    async fn slowly(value: Result<u64, Failure>) -> Result<u64, Failure> {
        sleep(Duration::from_secs(5)).await;
        value
    }

    #[tokio::test(start_paused = true)]
    async fn values_are_shared_for_their_life_and_errors_are_not_kept() {
        let reads = RecentReads::new(Duration::from_secs(2));
        let get = |value| reads.get("key", slowly(value));
        assert!(get(Err(Failure::invalid("no"))).await.is_err());
        assert_eq!(tokio::join!(get(Ok(1)), get(Ok(2))), (Ok(1), Ok(1)));
        sleep(Duration::from_secs(1)).await;
        assert_eq!(get(Ok(3)).await, Ok(1));
        sleep(Duration::from_secs(2)).await;
        assert_eq!(get(Ok(4)).await, Ok(4));
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_gets_its_value_after_five_hundred_others_have_given_up() {
        let reads = RecentReads::new(Duration::from_secs(2));
        let give_up = |millis| {
            timeout(
                Duration::from_millis(millis),
                reads.get("key", slowly(Ok(0))),
            )
        };
        let (_, last) = tokio::join!(
            join_all((1..=500).map(give_up)),
            reads.get("key", slowly(Ok(1)))
        );
        assert_eq!(last, Ok(1));
    }
}
