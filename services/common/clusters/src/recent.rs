//! One read for all the calls that want the same object at about the same time.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use offramp::Failure;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

type Read<V> = Arc<OnceCell<Result<V, Failure>>>;

pub struct RecentReads<K, V> {
    life: Duration,
    reads: Arc<Mutex<HashMap<K, Read<V>>>>,
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> RecentReads<K, V> {
    /// A value is kept for `life` after it arrives. An error reaches only the calls that were waiting for it.
    pub fn new(life: Duration) -> Self {
        Self {
            life,
            reads: Arc::default(),
        }
    }

    /// Runs `read` unless another call's read of `key` is under way or recent.
    pub async fn get(
        &self,
        key: K,
        read: impl Future<Output = Result<V, Failure>>,
    ) -> Result<V, Failure> {
        let shared = self.reads.lock().entry(key.clone()).or_default().clone();
        let read_and_expire = || async {
            let result = read.await;
            if result.is_ok() {
                let reads = self.reads.clone();
                let life = self.life;
                tokio::spawn(async move {
                    tokio::time::sleep(life).await;
                    reads.lock().remove(&key);
                });
            } else {
                self.reads.lock().remove(&key);
            }
            result
        };
        shared.get_or_init(read_and_expire).await.clone()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn values_are_shared_for_their_life_and_errors_are_not_kept() {
        let reads = RecentReads::new(Duration::from_secs(2));
        let slowly = async |value| {
            sleep(Duration::from_secs(5)).await;
            value
        };
        assert!(
            reads
                .get("key", slowly(Err(Failure::invalid("no"))))
                .await
                .is_err()
        );
        let together = tokio::join!(
            reads.get("key", slowly(Ok(1))),
            reads.get("key", slowly(Ok(2)))
        );
        assert_eq!(together, (Ok(1), Ok(1)));
        sleep(Duration::from_secs(1)).await;
        assert_eq!(reads.get("key", slowly(Ok(3))).await, Ok(1));
        sleep(Duration::from_secs(2)).await;
        assert_eq!(reads.get("key", slowly(Ok(4))).await, Ok(4));
    }
}
