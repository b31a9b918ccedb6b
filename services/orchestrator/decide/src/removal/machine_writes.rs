//! Writing to the Machine: its annotations first, and then offramp's condition.

use std::time::Duration;

use offramp_kinds::marks::Pin;

use super::clock::Retry;
use super::condition::ConditionWrites;
use super::{Action, PatchError, Removal};

#[derive(Default)]
pub(super) struct MachineWrites {
    pub is_under_way: bool,
    patch_retry: Retry,
    /// Why the last patch failed.
    pub patch_error: Option<PatchError>,
    pub condition: ConditionWrites,
}

impl MachineWrites {
    /// The uptimes at which a failed write may be repeated.
    pub(super) fn timers(&self) -> [Duration; 2] {
        [self.patch_retry.due, self.condition.retry.due]
    }
}

impl Removal {
    pub(super) fn write_machine(&mut self) {
        if self.machine_writes.is_under_way {
            return;
        }
        if let Some(write) = self.next_patch().or_else(|| self.next_condition_write()) {
            self.machine_writes.is_under_way = true;
            self.actions.push(write);
        }
    }

    fn next_patch(&self) -> Option<Action> {
        let changes = self.wanted_annotations();
        if changes.is_empty() || self.clock.uptime < self.machine_writes.patch_retry.due {
            return None;
        }
        // An exclusion needs its evidence on the record.
        let excludes = changes.iter().any(|(_, value)| value.is_some());
        let may_patch = self.is_saved() || (!excludes && self.may_unhook_unrecorded());
        if !may_patch {
            return None;
        }
        // Cluster API writes to a deleting Machine so often that a busy cache never has its latest version, so most
        // patches are pinned only to the UID. The patch that swaps the hook for an exclusion is pinned to the version,
        // so that it cannot land after somebody has released the Machine.
        let pin = if excludes && self.view.has_hook() {
            Pin::Version
        } else {
            Pin::Uid
        };
        Some(Action::PatchMachine(changes, pin))
    }

    /// Only this process knows how its drain ended and what was lost, and the Machine may go as soon as the hook is
    /// off. So the end of a drain waits for the record until the fall-back. No other handover waits for a record that
    /// cannot be written.
    fn may_unhook_unrecorded(&self) -> bool {
        let has_drained = !self.status.ending && self.status.handover.is_some_and(|it| it.drained);
        self.record.has_failed()
            && (!has_drained || self.time_until_fall_back() == Some(Duration::ZERO))
    }

    pub(super) fn machine_patched(&mut self, result: Result<(), PatchError>) {
        let writes = &mut self.machine_writes;
        writes.is_under_way = false;
        if let Err(error) = result {
            writes.patch_error = Some(error);
            writes.patch_retry.failed(self.clock.uptime, self.jitter);
        }
    }
}
