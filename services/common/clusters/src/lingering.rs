//! Values that calls share, and that are dropped a while after the last call has let go of them.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A map whose values are dropped once nobody has held them for `linger`.
///
/// The values are watches and connections, which must be closed even if the map is never used again. moka expires
/// entries only on access, and frees them later still. So here each entry has a task that drops it.
pub(crate) struct Lingering<K, V> {
    linger: Duration,
    entries: Entries<K, V>,
}

/// Each value, and when it was last in use.
type Entries<K, V> = Arc<Mutex<HashMap<K, (Arc<V>, Instant)>>>;

impl<K: Clone + Eq + Hash + Send + 'static, V: Send + Sync + 'static> Lingering<K, V> {
    pub(crate) fn new(linger: Duration) -> Self {
        Self {
            linger,
            entries: Arc::default(),
        }
    }

    pub(crate) fn contains(&self, key: &K) -> bool {
        self.entries.lock().contains_key(key)
    }

    pub(crate) fn get(&self, key: K, start: impl FnOnce() -> V) -> Arc<V> {
        let Ok(value) = self.try_get(key, || Ok::<_, Infallible>(start()));
        value
    }

    pub(crate) fn try_get<E>(
        &self,
        key: K,
        start: impl FnOnce() -> Result<V, E>,
    ) -> Result<Arc<V>, E> {
        let mut entries = self.entries.lock();
        if let Some((value, last_used)) = entries.get_mut(&key) {
            *last_used = Instant::now();
            return Ok(value.clone());
        }
        let value = Arc::new(start()?);
        entries.insert(key.clone(), (value.clone(), Instant::now()));
        tokio::spawn(drop_when_idle(self.entries.clone(), key, self.linger));
        Ok(value)
    }
}

async fn drop_when_idle<K: Eq + Hash, V>(entries: Entries<K, V>, key: K, linger: Duration) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let mut entries = entries.lock();
        let Some((value, last_used)) = entries.get_mut(&key) else {
            return;
        };
        // The map holds one reference. Any other means that the value is in use.
        if Arc::strong_count(value) > 1 {
            *last_used = Instant::now();
        } else if last_used.elapsed() >= linger {
            entries.remove(&key);
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_value_lingers_from_its_last_use_and_then_goes_unasked() {
        let shared = Lingering::new(Duration::from_secs(10));
        let held = shared.get("key", || 1);
        sleep(Duration::from_secs(60)).await;
        let watched = Arc::downgrade(&held);
        drop(held);
        sleep(Duration::from_secs(8)).await;
        assert_eq!(*shared.get("key", || 2), 1);
        sleep(Duration::from_secs(12)).await;
        assert!(watched.upgrade().is_none());
    }
}
