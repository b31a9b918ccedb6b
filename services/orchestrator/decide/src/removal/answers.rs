//! What drain's previews and failures mean, and the clocks that run while there is no evidence.
//!
//! There are two such clocks. `failing_since` runs while nothing shows that drain works, and leads to a fall-back.
//! `unreachable_since` runs while drain says that it cannot reach the workload API, and can lead to a skipped drain.
//! `under_hook` decides when either has run for long enough.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::drain::v1::PreviewDrainResponse;
use offramp::{ErrorReason, Failure};
use offramp_kinds::node::LONGEST_FLAP;
use offramp_kinds::records::{DrainCheckpoint, Handover, Outcome, Reason, State, Step};
use offramp_kinds::time;

use super::Removal;
use super::calls::Interval;

pub(super) const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const PAUSE_WHILE_WATCHING: Duration = Duration::from_secs(15);

impl Removal {
    pub(super) fn preview_answered(&mut self, result: Result<PreviewDrainResponse, Failure>) {
        let Some(call) = self.finish_call() else {
            return;
        };
        match (self.state(), result) {
            (State::Checking, Ok(preview)) => self.node_checked(preview, &call),
            (State::Checking, Err(failure)) => self.call_failed(&failure, &call),
            (State::Queued, result) => self.previewed_while_queued(result),
            (State::Observing, result) => self.drain_observed(result),
            (_, result) if self.wants_last_look() => self.last_look_answered(result.ok()),
            (_, result) => self.previewed_after_handover(result.ok()),
        }
    }

    fn node_checked(&mut self, mut preview: PreviewDrainResponse, call: &Interval) {
        if !preview.api_reached {
            self.service_blockers
                .set(preview.blockers, preview.blocker_count);
            self.found_unreachable(call);
            return;
        }
        self.got_evidence();
        self.calls.node_ready = preview.node_ready;
        // The queue is checked once more before the drain begins: a Node that skipped it may be Ready again, and the
        // drain window may have closed during the call.
        self.note_whether_node_needs_turn(&preview);
        if self.must_wait_its_turn() {
            return self.wait_as_asked(State::Queued);
        }

        for blocker in &mut preview.blockers {
            self.add_command_to_remedy(blocker);
        }
        self.record_preview(preview);
        // A drain call starts only once this is saved, so the record shows that the drain has begun before any pod is
        // touched.
        self.status.drain.get_or_insert(DrainCheckpoint {
            start_time: self.clock.stamp(),
            pods_gone_time: None,
            returns: Default::default(),
        });
        self.enter(State::Draining);
    }

    fn drain_observed(&mut self, result: Result<PreviewDrainResponse, Failure>) {
        match result {
            Ok(preview) if preview.api_reached => self.record_preview(preview),
            Ok(preview) => self
                .service_blockers
                .set(preview.blockers, preview.blocker_count),
            Err(failure) => self
                .service_blockers
                .set(vec![failure.to_blocker(self.machine_ref())], 1),
        }
        self.pause_calls(PAUSE_WHILE_WATCHING);
    }

    /// After the handover a preview only shows whether the workload API can be reached or, once the Machine is gone,
    /// whether the Node's kubelet still reports.
    fn previewed_after_handover(&mut self, preview: Option<PreviewDrainResponse>) {
        if self.view.machine.is_none() {
            if preview.is_some_and(|preview| preview.api_reached && !preview.node_unreachable) {
                self.leave_living_node();
            }
            self.pause_calls(PAUSE_WHILE_WATCHING);
            return;
        }
        if preview.is_some_and(|preview| !preview.api_reached) {
            self.status
                .unreachable_since
                .get_or_insert(self.clock.stamp());
        } else {
            self.status.unreachable_since = None;
        }
        if self.is_cut_off_for_good() {
            let message = "the drain had finished, and Cluster API cannot check it because the workload API is unreachable";
            self.status.note(
                Step::InstanceDeletion,
                Some(Reason::ClusterUnreachable),
                message,
            );
            self.exclude_finished_drain();
        }
        self.pause_calls(PAUSE_AFTER_FAILURE);
    }

    fn record_preview(&mut self, preview: PreviewDrainResponse) {
        self.service_blockers
            .set(preview.blockers, preview.blocker_count);
        self.status.node = preview.node;
        self.status
            .node_checked_time
            .get_or_insert(self.clock.stamp());
        let silence = preview.not_ready_for.and_then(time::duration_from_proto);
        self.status.node_seen_dead = preview.node_unreachable && silence >= Some(LONGEST_FLAP);
        self.record_plan(&preview.pods);
    }

    pub(super) fn got_evidence(&mut self) {
        self.status.failing_since = None;
        self.status.unreachable_since = None;
        self.status.node_mismatch = false;
    }

    /// Starts the clock for the fall-back, unless it runs already. It is dated back by `took`, the length of
    /// the call that brought no evidence.
    pub(super) fn got_no_evidence(&mut self, took: Duration) {
        let started = MicroTime(time::earlier(self.clock.now, took));
        self.status.failing_since.get_or_insert(started);
        self.calls.has_tried = true;
    }

    pub(super) fn found_unreachable(&mut self, call: &Interval) {
        self.status
            .unreachable_since
            .get_or_insert(self.clock.stamp());
        if !self.is_cut_off() {
            self.got_no_evidence(call.took);
        }
        self.pause_calls(PAUSE_AFTER_FAILURE);
        self.skip_drain_if_cut_off();
    }

    pub(super) fn call_failed(&mut self, failure: &Failure, call: &Interval) {
        self.service_blockers
            .set(vec![failure.to_blocker(self.machine_ref())], 1);
        // A failed call does not show whether the workload API is reachable, so that clock is reset.
        self.status.unreachable_since = None;
        self.pause_calls(PAUSE_AFTER_FAILURE);
        match failure.reason {
            ErrorReason::NodeNotFound => {
                self.got_evidence();
                // If the Machine has no Node name yet, its Node may still register, so the Node does not count as
                // checked.
                self.status.node_checked_time =
                    (!self.status.node.is_empty()).then(|| self.clock.stamp());
                let handover = Handover {
                    drained: true,
                    ..Handover::default()
                };
                self.hand_over(
                    Outcome::Skipped,
                    Reason::NodeNotFound,
                    &failure.message,
                    handover,
                );
            }
            ErrorReason::TargetMismatch => {
                self.status.node_mismatch = true;
                self.status.node_checked_time = None;
            }
            _ => self.got_no_evidence(call.took),
        }
    }
}
