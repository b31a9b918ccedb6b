//! Keeping forced pods on the record. A pod is *forced* if it is deleted past its budget after a hard deadline, if
//! it is fenced, or if its grace period is cut.
//!
//! Drain or the orchestrator can be killed just after a pod is deleted, so writing it down afterwards
//! is too late. Drain first says which pods it is about to force. They are listed as unconfirmed, and
//! only the next call, which starts once the record is saved, allows it.

use offramp::drain::v1::{DrainResponse, RemovalMethod, RemovedPod};
use offramp_kinds::records::{ForceMethod, ForcedPod, StoredRef};

use super::Removal;
use super::lists::stored;

/// The names under which entries that do not fit on the list are counted.
const ANNOUNCED: &str = "announced";
const FORCED: &str = "forced";

impl Removal {
    /// True if the answer announces a pod that no earlier one did.
    pub(super) fn record_forced(&mut self, progress: &DrainResponse) -> bool {
        for removed in &progress.removed {
            // A pod that has gone loses its unconfirmed entry. It is listed again, as confirmed, only if it really was
            // forced: its budget may have allowed an eviction in the meantime.
            let (status, pod) = (&mut self.status, stored(&removed.pod));
            status
                .forced
                .retain(|listed| !(listed.unconfirmed && listed.pod == pod));
            self.counted
                .withdraw(ANNOUNCED, &pod, &mut status.unlisted.forced);
            self.calls
                .announced
                .retain(|announced| announced.pod != removed.pod);
            self.list_forced(removed, false);
        }

        let mut has_news = false;
        for due in &progress.to_force {
            if !self.calls.announced.contains(due) {
                self.calls.announced.push(due.clone());
                has_news = true;
            }
            self.list_forced(due, true);
        }
        has_news
    }

    fn list_forced(&mut self, removed: &RemovedPod, unconfirmed: bool) {
        let Some(entry) = forced_pod(removed, unconfirmed) else {
            return;
        };
        let status = &mut self.status;
        let is_same = |listed: &ForcedPod| listed.pod == entry.pod && listed.method == entry.method;
        let name = if unconfirmed { ANNOUNCED } else { FORCED };
        if !status.forced.iter().any(is_same)
            && self.counted.admits(
                name,
                &entry.pod,
                &status.forced,
                &mut status.unlisted.forced,
            )
        {
            status.forced.push(entry);
        }
    }
}

/// None for an eviction with the pod's own grace period.
fn forced_pod(removed: &RemovedPod, unconfirmed: bool) -> Option<ForcedPod> {
    let method = match removed.method() {
        RemovalMethod::BudgetOverridden => ForceMethod::BudgetOverridden,
        RemovalMethod::Fenced => ForceMethod::Fenced,
        RemovalMethod::GraceCut => ForceMethod::GraceCut,
        RemovalMethod::Evicted if removed.grace_period_seconds.is_some() => ForceMethod::GraceCut,
        RemovalMethod::Evicted | RemovalMethod::Unspecified => return None,
    };
    Some(ForcedPod {
        pod: stored(&removed.pod),
        method: method.name().to_owned(),
        grace_period_seconds: removed.grace_period_seconds,
        budgets: removed.budgets.iter().map(StoredRef::from).collect(),
        unconfirmed,
    })
}
