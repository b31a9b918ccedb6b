//! CleanUp: the one way out of the states under the hook, and the one way into Finished.
//!
//! It lasts until the view shows the hook gone, and on the way into Finished until no pod is isolated. The
//! exclude annotations go on in the same patch as the hook comes off, and only while the evidence for them stands.

use std::time::Duration;

use kube::ResourceExt;
use offramp_kinds::capi;
use offramp_kinds::marks::{self, Annotations};
use offramp_kinds::records::{Handover, Outcome, Reason, State, Step};

use super::Removal;

impl Removal {
    /// Ends the steps under the hook that have not ended, and lets Cluster API take over as `handover` says.
    pub(super) fn hand_over(
        &mut self,
        outcome: Outcome,
        reason: Reason,
        message: &str,
        handover: Handover,
    ) {
        let mut steps = self.status.open_steps();
        steps.extend([Step::Drain, Step::VolumeWait]);
        for step in steps {
            self.status
                .end_because(step, outcome, reason, message, self.clock.now);
        }
        self.let_cluster_api_take_over(handover);
    }

    pub(super) fn let_cluster_api_take_over(&mut self, handover: Handover) {
        self.status.handover = Some(handover);
        self.status.begin(Step::InstanceDeletion, self.clock.now);
        self.enter_clean_up();
    }

    /// `ending` makes CleanUp lead to Finished, and not to InstanceDeletion.
    pub(super) fn clean_up_and_finish(&mut self) {
        self.status.ending = true;
        self.enter_clean_up();
    }

    /// Reopens a finished removal if somebody has put the hook back, because nobody else would take it off.
    pub(super) fn clean_up_again_if_hooked(&mut self) {
        if self.view.has_hook() {
            self.status.completion_time = None;
            self.status.step = Step::InstanceDeletion;
            self.clean_up_and_finish();
        }
    }

    pub(super) fn enter_clean_up(&mut self) {
        self.status.unreachable_since = None;
        self.service_blockers.clear();
        self.enter(State::CleanUp);
    }

    pub(super) fn advance_clean_up(&mut self) {
        if self.is_handover_held() {
            self.status.failing_since = None;
            return;
        }
        self.drop_exclusions_if_unjustified_or_overdue();
        if self.view.has_hook() {
            self.status.failing_since.get_or_insert(self.clock.stamp());
            return;
        }
        self.status.failing_since = None;
        if !self.status.ending {
            self.enter(State::InstanceDeletion);
        } else if self.is_condition_settled() && !self.status.surging {
            self.status.ending = false;
            self.status.step = Step::Finished;
            self.status.completion_time = Some(self.clock.stamp());
            self.enter(State::Finished);
        }
    }

    /// Gives up the exclusions that are not on the Machine yet, if the outage that justified them is over, or if they
    /// could not be written within `--fallback-after`. That is always safe: Cluster API then drains by its own rules,
    /// as after a fall-back.
    pub(super) fn drop_exclusions_if_unjustified_or_overdue(&mut self) {
        let Some(handover) = self.status.handover else {
            return;
        };
        if self.missing_exclusions().is_empty() {
            return;
        }
        let why = if !handover.drained && !self.view.is_probe_failing() {
            "Cluster API can reach the workload API again"
        } else if self.view.has_hook() && self.time_until_fall_back() == Some(Duration::ZERO) {
            "the exclude annotations could not be recorded or written"
        } else {
            return;
        };
        let message = format!("{why}, so Cluster API drains by its own rules");
        self.status.note(
            Step::InstanceDeletion,
            Some(Reason::ExclusionsDropped),
            &message,
        );
        self.status.handover = Some(Handover {
            drained: handover.drained,
            ..Handover::default()
        });
    }

    /// The exclude annotations that the handover calls for and that the Machine lacks.
    pub(super) fn missing_exclusions(&self) -> Annotations {
        let (Some(handover), Some(machine)) = (self.status.handover, self.view.machine()) else {
            return Vec::new();
        };
        if self.status.ending || !matches!(self.state(), State::CleanUp | State::InstanceDeletion) {
            return Vec::new();
        }
        let exclusions = [
            (capi::EXCLUDE_DRAIN, handover.exclude_drain),
            (capi::EXCLUDE_VOLUME_WAIT, handover.exclude_volume_wait),
        ];
        exclusions
            .into_iter()
            .filter(|(key, is_wanted)| *is_wanted && !machine.annotations().contains_key(*key))
            .map(|(key, _)| (key, Some(self.spec.machine_uid.clone())))
            .collect()
    }

    /// The changes that the Machine's annotations need now. They go in one patch, so that Cluster API never sees the
    /// hook gone without the exclusions.
    pub(super) fn wanted_annotations(&self) -> Annotations {
        if self.is_handover_held() {
            return Vec::new();
        }
        let mut changes = self.missing_exclusions();
        if self.view.has_hook() && matches!(self.state(), State::CleanUp | State::Observing) {
            changes.push((marks::HOOK, None));
        }
        changes
    }
}
