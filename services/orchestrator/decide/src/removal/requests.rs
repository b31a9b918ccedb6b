//! What a person can ask for on one Machine: recording it, and offering it in a blocker's remedy.

use kube::ResourceExt;
use offramp::{Blocker, BlockerReason, ObjectRef, text};
use offramp_kinds::marks::{self, pace};
use offramp_kinds::records::Request;
use offramp_kinds::{capi, kubectl};

use super::Removal;

/// The annotations whose changes are recorded. `FORCED_AT` comes first, because its value is the time that is recorded
/// for the two after it.
const RECORDED: [&str; 4] = [
    pace::FORCED_AT,
    marks::OVERRIDE_PDBS_AFTER,
    capi::EXCLUDE_VOLUME_WAIT,
    pace::HOLD,
];
const MAX_VALUE_BYTES: usize = 100;

impl Removal {
    pub(super) fn record_requests(&mut self) {
        let Some(machine) = self.view.machine() else {
            return;
        };
        let annotations = machine.annotations();
        // `kubectl offramp force` writes its time together with the annotations that it sets. So that time is recorded
        // for each of them that is new too.
        let mut forced_at = None;
        for key in RECORDED {
            // An exclusion that offramp wrote itself is no person's request.
            let is_own = marks::own_exclusions(machine).any(|own| own == key);
            let Some(value) = annotations.get(key).filter(|_| !is_own) else {
                if self
                    .status
                    .last_request(key)
                    .is_some_and(|last| last != Request::REMOVED)
                {
                    self.status
                        .note_request(key, Request::REMOVED, self.clock.now);
                }
                continue;
            };
            let value = text::clip(&text::printable(value), MAX_VALUE_BYTES);
            if self.status.last_request(key) == Some(&value) {
                continue;
            }
            if key == pace::FORCED_AT {
                forced_at = value.parse().ok();
            }
            let time = match forced_at {
                Some(forced_at) if key != pace::HOLD => forced_at,
                _ => self.clock.now,
            };
            self.status.note_request(key, &value, time);
        }
    }

    /// Puts into a blocker's remedy the command that ends the wait, which drain's own remedy does not have. These
    /// commands change only annotations, so they change nothing that a MachineDeployment or a topology would put back.
    pub(super) fn add_command_to_remedy(&self, blocker: &mut Blocker) {
        let machine = self.machine_ref();
        match blocker.reason() {
            BlockerReason::ApiUnreachable => {
                blocker.remedy = format!(
                    "Restore the link; a drain that has begun is not skipped. To let the Machine go anyway: {}",
                    capi::skip_drain_command(&machine)
                );
            }
            BlockerReason::LoadBalancerWait => {
                let cluster = ObjectRef::new("Cluster", &self.spec.namespace, &self.spec.cluster);
                blocker.remedy = format!(
                    "Wait. To end this wait for all of the Cluster's Machines: {}",
                    kubectl::remove_annotation(&cluster, marks::LOAD_BALANCER_WAIT)
                );
            }
            BlockerReason::VolumeAttached => {
                blocker.remedy += &format!(
                    " To stop waiting, in the management cluster: {}",
                    kubectl::offramp("force", &machine, &["--skip-volume-wait"])
                );
            }
            BlockerReason::BudgetNeverAllows
            | BlockerReason::MultipleBudgets
            | BlockerReason::BudgetHeldByUnhealthyPods
            | BlockerReason::ReplacementUnschedulable => {
                blocker.remedy += &format!(
                    " As a last resort, in the management cluster: {}",
                    kubectl::offramp("force", &machine, &[])
                );
            }
            _ => {}
        }
    }
}
