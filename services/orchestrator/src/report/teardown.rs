//! A teardown's Events, on its Cluster.

use std::collections::BTreeSet;

use kube::Resource;
use offramp::{ObjectRef, text};
use offramp_kinds::capi::Cluster;
use offramp_kinds::records::{EventReason, TeardownPhase, TeardownStatus};

use super::Events;

const MAX_TEARDOWN_EVENTS: usize = 20;

#[derive(Default)]
pub(crate) struct TeardownReport {
    /// Blockers' messages, so that each becomes one Event.
    sent: BTreeSet<String>,
}

impl TeardownReport {
    pub(crate) fn saved(
        &mut self,
        events: &Events,
        cluster: &Cluster,
        before: &TeardownStatus,
        status: &TeardownStatus,
    ) {
        let about = || cluster.object_ref(&());
        let tenants: Vec<_> = status
            .tenants
            .iter()
            .filter(|tenant| !before.tenants.contains(tenant))
            .map(ObjectRef::from)
            .collect();
        if !tenants.is_empty() {
            let note = format!(
                "deleting this Cluster takes the routes of foreign tenants in its VPC: {}",
                text::capped_list(&tenants, 5)
            );
            events.warning(about(), EventReason::ForeignTenants.name(), &note);
        }
        for blocker in status
            .blockers
            .iter()
            .filter(|blocker| !blocker.waiting_can_help)
        {
            if self.sent.len() < MAX_TEARDOWN_EVENTS && self.sent.insert(blocker.message.clone()) {
                events.warning(about(), &blocker.reason, &blocker.message);
            }
        }
        let left: Vec<_> = status
            .leftovers
            .iter()
            .map(|leftover| &leftover.id)
            .collect();
        let left = if left.is_empty() {
            "nothing".to_owned()
        } else {
            text::capped_list(&left, 8)
        };
        match status.phase {
            phase if phase == before.phase => {}
            TeardownPhase::Clean => events.normal(
                about(),
                EventReason::TornDown.name(),
                &format!("nothing owned remains in AWS; kept: {left}"),
            ),
            TeardownPhase::Unchecked => events.warning(
                about(),
                EventReason::NotChecked.name(),
                "the Cluster goes with no look at AWS, because its VPC was never on record",
            ),
            TeardownPhase::GaveUp => events.warning(
                about(),
                EventReason::LeftoversRemain.name(),
                &format!("the Cluster goes, and leaves in AWS: {left}"),
            ),
            _ => {}
        }
    }
}
