//! One workload cluster: the connection and the view that all calls share, and the pace of their writes.

use std::time::Duration;

use kube::{Client, Config, client::ClientBuilder};
use moka::sync::Cache;
use offramp_kinds::api::{WRITE_TIMEOUT, close_silent_connections};
use offramp_kinds::client;
use parking_lot::Mutex;
use tokio::sync::{Mutex as FairMutex, OwnedMutexGuard, Semaphore};
use tower::limit::RateLimitLayer;
use tracing::Instrument;

use crate::extra_pod::ExtraPods;
use crate::lingering::Lingering;
use crate::prospects::Prospects;
use crate::{View, with_timeout};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUESTS_PER_SECOND: u64 = 200;
const ANSWERED_EVICTIONS_KEPT_FOR: Duration = Duration::from_secs(60);
/// Enough to keep a drain quick, and few enough not to swamp the API server or its webhooks.
const WRITES_AT_ONCE: usize = 16;
/// A write that takes longer is waiting for a webhook or the network, and lets the next one start.
const LONGEST_WRITE_SLOT: Duration = Duration::from_millis(500);

pub struct WorkloadCluster {
    pub client: Client,
    pub view: View,
    /// The UIDs of pods whose eviction was recently requested and answered. An admission webhook can take longer than
    /// a whole call, so the answer may arrive after the call that asked has ended. The next call finds it here.
    pub answered_evictions: Cache<String, ()>,
    /// By UID, the pods that this replica's drains are isolating, each with the version that is patched. A drain holds
    /// the lock from counting these until it has added its own, so that no two take the same room for an extra pod.
    pub isolating: Mutex<Cache<String, Option<u64>>>,
    pub(crate) prospects: Prospects,
    pub(crate) extra_pods: ExtraPods,
    budget_turns: Lingering<String, FairMutex<()>>,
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
            isolating: Mutex::new(Cache::builder().time_to_live(WRITE_TIMEOUT).build()),
            prospects: Prospects::default(),
            extra_pods: ExtraPods::default(),
            budget_turns: Lingering::new(Duration::ZERO),
            write_slots: Semaphore::new(WRITES_AT_ONCE),
        })
    }

    /// Drains that share a budget take turns at it, first come first served.
    pub async fn turn_at(&self, budget: String) -> OwnedMutexGuard<()> {
        let queue = self.budget_turns.get(budget, FairMutex::default);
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
        let detached = async {
            let ended = tokio::spawn(with_timeout(request).in_current_span()).await;
            ended.map_err(|error| kube::Error::Service(error.into()))?
        };
        self.in_write_slot(detached).await
    }

    /// For a write that must not outlast its call. If the call ends, the API server abandons the write.
    pub async fn in_write_slot<T>(&self, request: impl Future<Output = T>) -> T {
        let slot = self.write_slots.acquire().await;
        let mut request = Box::pin(request);
        if let Ok(ended) = tokio::time::timeout(LONGEST_WRITE_SLOT, &mut request).await {
            return ended;
        }
        drop(slot);
        request.await
    }
}
