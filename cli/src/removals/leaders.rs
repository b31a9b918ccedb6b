//! Who leads each installation of offramp, by its Lease.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use offramp_kinds::{marks, records::MachineRemoval};

use crate::source::{Search, Source};

pub(crate) struct Leaders {
    pub leases: Source<Lease>,
    /// False if the Leases may not be listed. Then only the installations that have a record are known.
    pub is_complete: bool,
}

impl Leaders {
    pub(super) async fn open(search: &Search, records: &Source<MachineRemoval>) -> Self {
        let listed = search.everywhere().named(marks::LEASE).open(|_| true).await;
        let is_complete = listed.is_ok();
        let leases = match listed {
            Ok(leases) => leases,
            // `get_each` reads only once. Under `--watch`, its Leases would never be renewed and would seem to expire.
            Err(_) if search.is_watching => Source::default(),
            Err(_) => {
                let namespaces = records.namespaces();
                search
                    .get_each(namespaces.map(|it| (it, marks::LEASE.to_owned())).collect())
                    .await
            }
        };
        Self {
            leases,
            is_complete,
        }
    }

    /// The namespace of each installation, and its leader.
    fn by_namespace(&self) -> Vec<(String, Option<String>)> {
        let with_leader = |lease: &Lease| {
            (
                lease.namespace().unwrap_or_default(),
                marks::leader(lease, Timestamp::now()),
            )
        };
        self.leases
            .objects()
            .iter()
            .map(|lease| with_leader(lease))
            .collect()
    }

    /// Those of `namespaces` that are known to have no leader. An uninstall takes the Lease and can leave records.
    pub(super) fn without_leader(
        &self,
        namespaces: impl Iterator<Item = String>,
    ) -> BTreeSet<String> {
        let leaders = BTreeMap::from_iter(self.by_namespace());
        let has_none = |it: &String| leaders.get(it).map_or(self.is_known(), Option::is_none);
        namespaces.filter(has_none).collect()
    }

    /// Whether it is known that no orchestrator leads, in any namespace.
    pub(super) fn are_all_absent(&self) -> bool {
        self.is_known()
            && self
                .by_namespace()
                .iter()
                .all(|(_, leader)| leader.is_none())
    }

    fn is_known(&self) -> bool {
        self.is_complete && self.leases.check_watch().is_ok()
    }
}
