//! One workload cluster: the connection and the view that all calls share, and the pace of their writes.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use kube::{Client, Config, client::ClientBuilder};
use moka::sync::Cache;
use offramp_kinds::api::close_silent_connections;
use offramp_kinds::client;
use parking_lot::Mutex;
use tokio::sync::{Mutex as FairMutex, OwnedMutexGuard, RwLock, Semaphore};
use tower::limit::RateLimitLayer;
use tracing::Instrument;

use crate::{View, with_timeout};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUESTS_PER_SECOND: u64 = 200;
const ANSWERED_EVICTIONS_KEPT_FOR: Duration = Duration::from_secs(60);
const WRITES_AT_ONCE: usize = 16;
/// A write that takes longer is waiting for a webhook or the network, and lets the next one start.
const LONGEST_WRITE_SLOT: Duration = Duration::from_millis(500);

pub struct WorkloadCluster {
    pub client: Client,
    pub view: View,
    /// The UIDs of pods whose eviction was recently requested and answered. An admission webhook can take longer than
    /// a whole call, so the answer may arrive after the call that asked has ended. The next call finds it here.
    pub answered_evictions: Cache<String, ()>,
    /// Each write that isolates a pod for a surge holds a read lock until it ends, which may be after its call has
    /// ended. The clean-up takes the write lock to wait for those writes, so that it misses no isolated pod.
    pub isolations: Arc<RwLock<()>>,
    budget_turns: Mutex<HashMap<String, Weak<FairMutex<()>>>>,
    write_slots: Semaphore,
}

impl WorkloadCluster {
    pub(crate) fn new(mut config: Config) -> kube::Result<Self> {
        // kube would retry a 429, which is also how a budget refuses an eviction.
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        close_silent_connections(&mut config);
        let pace = RateLimitLayer::new(REQUESTS_PER_SECOND / 4, Duration::from_millis(250));
        let client =
            client::with_limits(ClientBuilder::try_from(config)?.with_layer(&pace).build());
        Ok(Self {
            view: View::new(client.clone()),
            client,
            answered_evictions: Cache::builder()
                .time_to_live(ANSWERED_EVICTIONS_KEPT_FOR)
                .build(),
            isolations: Arc::default(),
            budget_turns: Mutex::default(),
            write_slots: Semaphore::new(WRITES_AT_ONCE),
        })
    }

    /// Drains that share a budget take turns at it, first come first served.
    pub async fn turn_at(&self, budget: String) -> OwnedMutexGuard<()> {
        let queue = {
            let mut turns = self.budget_turns.lock();
            turns.retain(|_, queue| queue.strong_count() > 0);
            let queue = turns
                .get(&budget)
                .and_then(Weak::upgrade)
                .unwrap_or_default();
            turns.insert(budget, Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }

    /// Waits for a write slot, and sends the request in a task of its own, which runs on even if the call ends.
    ///
    /// The API server abandons a write whose client hangs up. If the request ended with the call, a caller with short
    /// deadlines would never get a write through a slow webhook. An abandoned eviction can also hold its budget for
    /// two minutes.
    pub async fn write<T: Send + 'static>(
        &self,
        request: impl Future<Output = kube::Result<T>> + Send + 'static,
    ) -> kube::Result<T> {
        let slot = self.write_slots.acquire().await;
        let mut sending = tokio::spawn(with_timeout(request).in_current_span());
        let in_slot = tokio::time::timeout(LONGEST_WRITE_SLOT, &mut sending).await;
        drop(slot);
        let ended = match in_slot {
            Ok(ended) => ended,
            Err(_) => sending.await,
        };
        ended.map_err(|error| kube::Error::Service(error.into()))?
    }
}
