//! Observing: Cluster API does everything, and the timeline follows its stages.

use offramp_kinds::capi::DeletionStage;
use offramp_kinds::records::{Outcome, Reason, Step};

use super::{Removal, gate};

impl Removal {
    pub(super) fn advance_observing(&mut self) {
        let now = self.clock.now;
        let Some(stage) = self.view.machine().map(|machine| machine.deletion_stage()) else {
            self.end_observed_steps();
            self.clean_up_and_finish();
            return;
        };
        if self.is_cluster_api_draining() {
            self.status.begin(Step::Drain, now);
            self.status.note(
                Step::Drain,
                Some(Reason::Observed),
                "Cluster API drains; offramp only previews",
            );
            return;
        }
        let step = if stage <= DeletionStage::VolumeDetach {
            Step::VolumeWait
        } else {
            Step::InstanceDeletion
        };
        if self.status.step < step {
            self.end_observed_steps();
            self.status.begin(step, now);
        }
    }

    pub(super) fn is_cluster_api_draining(&self) -> bool {
        self.view.cluster.is_some()
            && self.view.machine().is_some_and(|machine| {
                machine.deletion_stage() <= DeletionStage::Draining
                    && gate::why_not_to_drain(&self.view, &self.status, machine, self.clock.now)
                        .is_none()
            })
    }

    fn end_observed_steps(&mut self) {
        for step in self.status.open_steps() {
            self.status.end(step, Outcome::Done, self.clock.now);
        }
    }
}
