//! One orchestrator acts at a time.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use offramp_kinds::{marks::LEASE, time};
use tokio_util::sync::CancellationToken;

const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
const SHORTEST_LEASE: Duration = Duration::from_secs(3);

pub(crate) struct Election {
    client: Client,
    identity: String,
    duration: Duration,
}

impl Election {
    pub(crate) fn new(client: Client, duration: Duration) -> anyhow::Result<Self> {
        anyhow::ensure!(
            duration >= SHORTEST_LEASE,
            "--lease-duration must be at least {SHORTEST_LEASE:?}"
        );
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "orchestrator".to_owned());
        Ok(Self {
            client,
            identity: format!("{host}-{:08x}", fastrand::u32(..)),
            duration: Duration::from_secs(duration.as_secs()),
        })
    }

    /// Runs `lead` whenever this replica holds the Lease, and drops it the moment that is in doubt.
    pub(crate) async fn run(
        &self,
        lead: impl AsyncFn(),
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
        let terms = async {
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
                    () = lead() => {}
                }
                tracing::warn!(identity = self.identity, "no longer leading");
            }
        };
        shutdown
            .run_until_cancelled(futures::future::join(campaign(&manager, held), terms))
            .await;
        // The other replica then need not wait for the Lease to expire.
        let _ = tokio::time::timeout(Duration::from_secs(2), manager.release()).await;
        Ok(())
    }

    /// The Lease manager goes on claiming to lead while it cannot reach the API. This does not.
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

    async fn held_until(&self) -> Option<Timestamp> {
        let lease =
            crate::bounded(Api::<Lease>::default_namespaced(self.client.clone()).get(LEASE))
                .await
                .ok()?
                .spec?;
        let renewed = lease
            .renew_time
            .filter(|_| lease.holder_identity.as_ref() == Some(&self.identity))?;
        Some(time::later(renewed.0, self.duration * 9 / 10))
            .filter(|until| *until > Timestamp::now())
    }
}

async fn campaign(manager: &LeaseManager, held: tokio::sync::watch::Sender<bool>) {
    loop {
        match manager.changed().await {
            Ok(holds) => drop(held.send_replace(holds)),
            Err(error) => {
                tracing::warn!(%error, "cannot read or renew the Lease");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}
