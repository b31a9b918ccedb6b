//! One orchestrator acts at a time.
//!
//! A replica acts only while it has read, within the Lease's duration, that it holds the Lease. One that
//! cannot read the Lease at all fails its liveness check, so that the kubelet restarts it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::Patch;
use kube::{Api, Client, ResourceExt};
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use offramp_kinds::marks::{self, LEASE, UNSTEADY_SINCE};
use offramp_kinds::time;
use offramp_runtime::Program;
use offramp_runtime::admin::Probe;
use serde_json::json;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
const SHORTEST_LEASE: Duration = Duration::from_secs(3);
/// Short enough that a renewal which meets a dead connection is repeated in time.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
/// For how many of the Lease's durations a replica may fail to read it before it counts as broken.
const LEASES_UNTIL_UNHEALTHY: u32 = 3;
/// A leader that has lasted this long has filled its caches, which is where one that lacks memory dies.
const STEADY_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Election {
    /// Its connections are its own, so a renewal never waits behind other work.
    client: Client,
    identity: String,
    duration: Duration,
}

impl Election {
    pub(crate) async fn new(program: &Program, duration: Duration) -> anyhow::Result<Self> {
        anyhow::ensure!(
            duration >= SHORTEST_LEASE,
            "--lease-duration must be at least {SHORTEST_LEASE:?}"
        );
        Ok(Self {
            client: program.kube_client(REQUEST_TIMEOUT).await?,
            identity: format!("{}-{:08x}", offramp_runtime::pod_name(), fastrand::u32(..)),
            duration: Duration::from_secs(duration.as_secs()),
        })
    }

    /// Runs `lead` whenever this replica holds the Lease, and drops it the moment that is in doubt.
    pub(crate) async fn run(
        &self,
        lead: impl AsyncFn(),
        liveness: &Probe,
        shutdown: &CancellationToken,
    ) -> anyhow::Result<()> {
        let seconds = self.duration.as_secs();
        let manager = LeaseManagerBuilder::new(self.client.clone(), LEASE)
            .with_namespace(self.client.default_namespace())
            .with_identity(&self.identity)
            .with_duration(seconds)
            .with_grace(seconds * 2 / 3)
            .build()
            .await?;
        let (held, mut watching) = tokio::sync::watch::channel(false);
        let lead_while_held = async {
            while watching.wait_for(|held| *held).await.is_ok() {
                let Some(until) = self.held_until().await else {
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                    continue;
                };
                tracing::info!(identity = self.identity, "leading");
                tokio::select! {
                    biased;
                    () = self.expiry(until) => {}
                    _ = watching.wait_for(|held| !*held) => {}
                    () = self.lead_on_trial(lead()) => {}
                }
                tracing::warn!(identity = self.identity, "no longer leading");
            }
        };
        let work = futures::future::join3(
            campaign(&manager, held),
            lead_while_held,
            self.check_health(liveness),
        );
        shutdown.run_until_cancelled(work).await;
        // The other replica then need not wait for the Lease to expire.
        let _ = tokio::time::timeout(Duration::from_secs(2), manager.release()).await;
        Ok(())
    }

    /// Leads, and keeps [`UNSTEADY_SINCE`] on the Lease until that has lasted. The mark goes on first, because the work
    /// may end this process.
    async fn lead_on_trial(&self, lead: impl Future<Output = ()>) {
        let is_marked = |lease: Lease| lease.annotations().contains_key(UNSTEADY_SINCE);
        if !self.read_lease().await.is_ok_and(is_marked) {
            self.mark_unsteady(Some(Timestamp::now())).await;
        }
        let pass_trial = async {
            tokio::time::sleep(STEADY_AFTER).await;
            while !self.mark_unsteady(None).await {
                tokio::time::sleep(self.duration).await;
            }
        };
        tokio::join!(lead, pass_trial);
    }

    /// Returns whether the Lease was patched.
    async fn mark_unsteady(&self, since: Option<Timestamp>) -> bool {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {UNSTEADY_SINCE: since}}}));
        let patched = self
            .leases()
            .patch(LEASE, &marks::patch_params(), &patch)
            .await;
        patched
            .inspect_err(|error| tracing::warn!(%error, "cannot annotate the Lease"))
            .is_ok()
    }

    /// Returns once this replica can no longer be sure that it holds the Lease. The Lease manager goes on claiming to
    /// lead while it cannot reach the API, so this reads the Lease itself.
    async fn expiry(&self, mut until: Timestamp) {
        loop {
            let left = || time::elapsed(Timestamp::now(), until);
            tokio::time::sleep((left() / 2).max(Duration::from_millis(100))).await;
            let renewed = tokio::time::timeout(left(), self.held_until())
                .await
                .ok()
                .flatten();
            if Timestamp::now() >= until {
                return;
            }
            until = renewed.unwrap_or(until);
        }
    }

    /// Until when this replica may act: nine tenths of the Lease's duration after its last renewal. None if that has
    /// passed, another replica holds the Lease, or it cannot be read.
    async fn held_until(&self) -> Option<Timestamp> {
        let lease = self.read_lease().await.ok()?.spec?;
        if lease.holder_identity.as_ref() != Some(&self.identity) {
            return None;
        }
        let until = time::later(lease.renew_time?.0, self.duration * 9 / 10);
        (until > Timestamp::now()).then_some(until)
    }

    async fn check_health(&self, liveness: &Probe) {
        let mut last_read = Instant::now();
        loop {
            tokio::time::sleep(self.duration / 2).await;
            if self.read_lease().await.is_ok() {
                last_read = Instant::now();
            }
            liveness.set(last_read.elapsed() < self.duration * LEASES_UNTIL_UNHEALTHY);
        }
    }

    async fn read_lease(&self) -> kube::Result<Lease> {
        self.leases().get(LEASE).await
    }

    fn leases(&self) -> Api<Lease> {
        Api::default_namespaced(self.client.clone())
    }
}

/// Takes and renews the Lease, and tells `held` whether this replica has it.
async fn campaign(manager: &LeaseManager, held: tokio::sync::watch::Sender<bool>) {
    loop {
        match manager.changed().await {
            Ok(holds) => {
                held.send_replace(holds);
            }
            Err(error) => {
                tracing::warn!(%error, "cannot read or renew the Lease");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}
