//! A teardown's Events, on its Cluster.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::ObjectReference;
use offramp::{ObjectRef, text};
use offramp_kinds::records::{EventReason, TeardownPhase, TeardownStatus};

use super::Events;

/// Events are stored in the management cluster's etcd, so one teardown may not flood it.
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
        cluster: ObjectReference,
        before: &TeardownStatus,
        status: &TeardownStatus,
    ) {
        let warn = |reason: &str, note: &str| events.warning(cluster.clone(), reason, note);
        let is_new = |tenant: &&_| !before.tenants.contains(tenant);
        let tenants = Vec::from_iter(status.tenants.iter().filter(is_new).map(ObjectRef::from));
        if !tenants.is_empty() {
            let tenants = text::capped_list(&tenants, 5);
            let note = format!(
                "deleting this Cluster takes the routes of foreign tenants in its VPC: {tenants}"
            );
            warn(EventReason::ForeignTenants.name(), &note);
        }
        for blocker in status.blockers.iter().filter(|it| !it.waiting_can_help) {
            if self.sent.len() < MAX_TEARDOWN_EVENTS && self.sent.insert(blocker.message.clone()) {
                warn(&blocker.reason, &blocker.message);
            }
        }
        let left = match &Vec::from_iter(status.leftovers.iter().map(|it| &it.id))[..] {
            [] => "nothing".to_owned(),
            left => text::capped_list(left, 8),
        };
        let is_billed = status.billed_count.is_some_and(|count| count > 0);
        if is_billed && status.completion_time.is_some() && before.completion_time.is_none() {
            warn(EventReason::LeftoversRemain.name(), &status.message);
        }
        match status.phase {
            phase if phase == before.phase => {}
            TeardownPhase::Clean => {
                let note = format!("nothing owned remains in AWS; kept: {left}");
                events.normal(cluster.clone(), EventReason::TornDown.name(), &note);
            }
            TeardownPhase::Unchecked => warn(EventReason::NotChecked.name(), &status.message),
            TeardownPhase::GaveUp if !is_billed => {
                let note = format!(
                    "the Cluster goes, and leaves in AWS: {left}; {}",
                    status.message
                );
                warn(EventReason::LeftoversRemain.name(), &note);
            }
            _ => {}
        }
    }
}
