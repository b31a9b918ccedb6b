//! Keeping forced pods on the record. A pod is *forced* if it is deleted without an eviction: past its budget after
//! a hard deadline, or by fencing.
//!
//! Drain or the orchestrator can be killed just after a pod is deleted, so writing it down afterwards
//! is too late. Drain first says which pods it is about to force. They are listed as unconfirmed, and
//! only the next call, which starts once the record is saved, allows it.

use offramp::drain::v1::{DrainResponse, RemovalMethod, RemovedPod};
use offramp_kinds::records::{ForceMethod, ForcedPod, StoredRef};

use super::Removal;
use crate::status_fields::extend_capped;

impl Removal {
    /// True if the answer announces a pod that no earlier one did.
    pub(super) fn record_forced(&mut self, progress: &DrainResponse) -> bool {
        let forced = &mut self.status.forced;
        for removed in &progress.removed {
            // A pod that has gone loses its unconfirmed entry. It is listed again, as confirmed, only if it really was
            // forced: its budget may have allowed an eviction in the meantime.
            let pod = removed
                .pod
                .as_ref()
                .map(StoredRef::from)
                .unwrap_or_default();
            forced.retain(|listed| !(listed.unconfirmed && listed.pod == pod));
            self.calls
                .announced
                .retain(|announced| announced.pod != removed.pod);
            extend_capped(forced, forced_pod(removed, false));
        }

        let mut has_news = false;
        for due in &progress.to_force {
            if !self.calls.announced.contains(due) {
                self.calls.announced.push(due.clone());
                has_news = true;
            }
            extend_capped(forced, forced_pod(due, true));
        }
        has_news
    }
}

/// None for an eviction.
fn forced_pod(removed: &RemovedPod, unconfirmed: bool) -> Option<ForcedPod> {
    let method = match removed.method() {
        RemovalMethod::BudgetOverridden => ForceMethod::BudgetOverridden,
        RemovalMethod::Fenced => ForceMethod::Fenced,
        RemovalMethod::Evicted | RemovalMethod::Unspecified => return None,
    };
    Some(ForcedPod {
        pod: removed
            .pod
            .as_ref()
            .map(StoredRef::from)
            .unwrap_or_default(),
        method: method.name().to_owned(),
        budgets: removed.budgets.iter().map(StoredRef::from).collect(),
        unconfirmed,
    })
}
