//! Who leads each installation of offramp, by its Lease.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use offramp_kinds::{marks, time};

use crate::source::{Search, Source};

/// None if the Leases may not be read.
pub(crate) struct Leaders(Option<Source<Lease>>);

impl Leaders {
    pub(super) async fn open(search: &Search) -> Self {
        let leases = search.everywhere().named(marks::LEASE);
        Self(leases.open(|_| true).await.ok())
    }

    /// The namespace of each installation and its leader, or None if the Leases may not be read.
    pub(crate) fn by_namespace(&self) -> Option<Vec<(String, Option<String>)>> {
        let leases = self.0.as_ref()?.objects();
        let with_leader = |lease: &Lease| (lease.namespace().unwrap_or_default(), leader(lease));
        Some(leases.iter().map(|lease| with_leader(lease)).collect())
    }

    pub(super) fn namespaces_without_leader(&self) -> Vec<String> {
        let installations = self.by_namespace().into_iter().flatten();
        let leaderless = installations.filter(|(_, leader)| leader.is_none());
        leaderless.map(|(namespace, _)| namespace).collect()
    }
}

/// A Lease counts for twice its duration, because this machine's clock may not be the leader's.
fn leader(lease: &Lease) -> Option<String> {
    let spec = lease.spec.as_ref()?;
    let life = Duration::from_secs(spec.lease_duration_seconds?.unsigned_abs().into());
    let age = time::elapsed(spec.renew_time.as_ref()?.0, Timestamp::now());
    let holder = spec.holder_identity.clone();
    holder.filter(|holder| !holder.is_empty() && age <= life * 2)
}
