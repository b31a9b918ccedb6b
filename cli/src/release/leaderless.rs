//! Proof, from the orchestrators' Lease, that none of them leads.

use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, ResourceExt};
use offramp::Failure;
use offramp_clusters::request;
use offramp_kinds::marks::{LEASE, UNSTEADY_SINCE};
use offramp_kinds::{creation_time, time};

/// The orchestrator's default. A Lease that was given up no longer states its duration.
const USUAL_DURATION: Duration = Duration::from_secs(15);

/// The Lease as it was first read.
pub(super) struct Sighting {
    leases: Api<Lease>,
    lease: Lease,
}

impl Sighting {
    pub(super) async fn take(client: &Client, namespace: &str) -> anyhow::Result<Self> {
        let leases = Api::namespaced(client.clone(), namespace);
        let lease = read(&leases).await?.with_context(|| {
            format!(
                "there is no Lease {namespace}/{LEASE}, so nothing shows that offramp is down; \
                 name offramp's own namespace with -n"
            )
        })?;
        Ok(Self { leases, lease })
    }

    /// Whether nobody has led for `least`. This computer's clock may be wrong, and a standby may be about to take
    /// over. So the Lease must also stay untouched for its own duration, which this waits for.
    pub(super) async fn proves_no_leader_for(&self, least: Duration) -> Result<bool, Failure> {
        if last_led(&self.lease).is_none_or(|led| time::elapsed(led, Timestamp::now()) < least) {
            return Ok(false);
        }
        let seconds = self
            .lease
            .spec
            .as_ref()
            .and_then(|spec| spec.lease_duration_seconds);
        let duration = seconds.map(|seconds| Duration::from_secs(seconds.unsigned_abs().into()));
        tokio::time::sleep(duration.unwrap_or(USUAL_DURATION)).await;
        self.is_current().await
    }

    pub(super) async fn is_current(&self) -> Result<bool, Failure> {
        let now = read(&self.leases).await?;
        Ok(now.is_some_and(|now| now.resource_version() == self.lease.resource_version()))
    }
}

async fn read(leases: &Api<Lease>) -> Result<Option<Lease>, Failure> {
    request(&format!("reading Lease {LEASE}"), leases.get_opt(LEASE)).await
}

/// Leaders that did not last do not count.
pub(crate) fn last_led(lease: &Lease) -> Option<Timestamp> {
    last_held(lease)
        .into_iter()
        .chain(unsteady_since(lease))
        .min()
}

pub(crate) fn unsteady_since(lease: &Lease) -> Option<Timestamp> {
    lease.annotations().get(UNSTEADY_SINCE)?.parse().ok()
}

/// A leader that stops in good order erases its renewal. The API server's own record of writes still has the time.
fn last_held(lease: &Lease) -> Option<Timestamp> {
    let renewal = lease
        .spec
        .as_ref()
        .and_then(|spec| spec.renew_time.as_ref());
    let writes = lease
        .managed_fields()
        .iter()
        .filter_map(|entry| Some(entry.time.as_ref()?.0));
    renewal
        .map(|time| time.0)
        .or_else(|| writes.chain(creation_time(lease)).max())
}
