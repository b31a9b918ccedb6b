//! Keeping a slot after the drain, until the pods that it moved are Ready.
//!
//! This holds only the next drain. The Machine itself goes meanwhile, and if its pods take longer than that,
//! the record stays open in Settling, so that a new leader knows of the slot.

use std::time::Duration;

use offramp::drain::v1::{CheckMovedPodsRequest, CheckMovedPodsResponse, MovedPod};
use offramp::{Blocker, BlockerReason, Failure};
use offramp_kinds::capi::DeletionStage;
use offramp_kinds::records::{Outcome, PlannedPod, Reason, State};
use offramp_kinds::time;

use super::{Removal, gate};

const LONGEST_SETTLING: Duration = Duration::from_secs(300);
const PAUSE_BETWEEN_CHECKS: Duration = Duration::from_secs(2);

/// Drain's last answer. Losing it only means asking about every pod again.
#[derive(Default)]
pub(super) struct MovedPods {
    waiting: Option<Vec<MovedPod>>,
    blockers: Vec<Blocker>,
}

impl Removal {
    /// Whether the removal occupies a slot: from the start of its drain until its moved pods are Ready. After a
    /// fall-back Cluster API is still draining the Node, so the slot is kept then too.
    pub(super) fn keeps_slot(&self) -> bool {
        let status = &self.status;
        if status.settled || status.ending || status.is_finished() {
            return false;
        }
        match status.handover {
            Some(_) => self.is_settling() || !self.is_drain_over(),
            None => status.drain.is_some(),
        }
    }

    pub(super) fn is_settling(&self) -> bool {
        self.status.settling_since.is_some()
    }

    fn is_drain_over(&self) -> bool {
        let is_left_to_cluster_api = self.status.steps.iter().any(|step| {
            let reason = Reason::from_name(&step.reason);
            step.outcome == Some(Outcome::FellBack)
                || matches!(reason, Some(Reason::NotHeld | Reason::ExclusionsDropped))
        });
        let machine = self.view.machine();
        let is_past_drain =
            machine.is_none_or(|machine| machine.deletion_stage() > DeletionStage::VolumeDetach);
        self.status.handover.is_some() && (!is_left_to_cluster_api || is_past_drain)
    }

    /// Starts and ends the wait for the moved pods. If the Cluster has no limit on drains, nobody waits for the slot,
    /// so nothing is checked or recorded.
    pub(super) fn follow_settling(&mut self) {
        let pace = &self.queueing.pace;
        let is_worthwhile = (pace.limit.is_some() || !pace.invalid.is_empty())
            && gate::why_cluster_is_off_limits(&self.view).is_none()
            && !self.status.ending
            && !self.status.is_finished();
        if !is_worthwhile {
            self.status.settling_since = None;
            return;
        }
        if self.is_drain_over() && !self.status.settled {
            self.status.settling_since.get_or_insert(self.clock.stamp());
        }
        let has_run_out = self.clock.since(&self.status.settling_since) >= LONGEST_SETTLING;
        if self.is_settling() && (has_run_out || self.pods_to_check().is_empty()) {
            self.status.settling_since = None;
            self.status.settled = true;
        }
    }

    pub(super) fn finish_once_settled(&mut self) {
        if self.is_settling() {
            self.enter(State::Settling);
        } else {
            self.clean_up_and_finish();
        }
    }

    fn pods_to_check(&self) -> Vec<MovedPod> {
        if let Some(waiting) = &self.moved_pods.waiting {
            return waiting.clone();
        }
        let comes_back =
            |planned: &&PlannedPod| planned.action == PlannedPod::EVICT && planned.owner.is_some();
        let moved = self.status.plan.iter().filter(comes_back);
        moved
            .map(|planned| MovedPod {
                pod: Some((&planned.pod).into()),
                owner: planned.owner.as_ref().map(Into::into),
            })
            .collect()
    }

    pub(super) fn moved_pods_request(&self) -> CheckMovedPodsRequest {
        let drain = self.status.drain.as_ref();
        CheckMovedPodsRequest {
            cluster: Some(self.spec.cluster_ref()),
            pods: self.pods_to_check(),
            time_since_drain: Some(self.clock.since(&self.status.settling_since).into()),
            drain_start_time: drain.map(|drain| time::to_proto(drain.start_time.0)),
        }
    }

    pub(super) fn moved_pods_checked(&mut self, result: Result<CheckMovedPodsResponse, Failure>) {
        if self.finish_call().is_none() {
            return;
        }
        self.pause_calls(PAUSE_BETWEEN_CHECKS);
        match result {
            Ok(answer) => {
                self.moved_pods.waiting = Some(answer.waiting);
                self.moved_pods.blockers = answer.blockers;
            }
            Err(failure) => {
                let cause = format!("drain cannot say whether they are: {failure}");
                self.moved_pods.blockers = vec![self.moved_pods_unknown(&cause)];
            }
        }
    }

    pub(super) fn settling_blockers(&self) -> Vec<Blocker> {
        if self.moved_pods.blockers.is_empty() {
            return vec![self.moved_pods_unknown("drain has not said yet whether they are")];
        }
        self.moved_pods.blockers.clone()
    }

    fn moved_pods_unknown(&self, cause: &str) -> Blocker {
        let message = format!("the next drain waits until the moved pods are Ready, and {cause}");
        let remedy = format!(
            "Wait. The slot is free after {} at the latest.",
            time::brief(LONGEST_SETTLING)
        );
        Blocker::passing(
            BlockerReason::MovedPodsNotReady,
            self.machine_ref(),
            message,
        )
        .with_remedy(remedy)
    }
}
