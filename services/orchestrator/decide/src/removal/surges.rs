//! Keeping surges on the record, and leaving no pod isolated.
//!
//! In a surge, drain *isolates* a pod: it takes the pod out of its ReplicaSet, so that a replacement starts while
//! the pod still runs.
//!
//! Drain or the orchestrator can be killed just after a pod is isolated. So drain first says that it wants to
//! surge, and may do so only once the record says `surging`. A removal with that mark does not finish until
//! drain has seen the Node with no isolated pod, or the Node's pods no longer matter.

use std::time::Duration;

use offramp::drain::v1::{DrainResponse, DrainStage, EndSurgesResponse, SurgeMode, SurgeState};
use offramp::{Blocker, ErrorReason, Failure, ObjectRef, text};
use offramp_kinds::marks::surge;
use offramp_kinds::records::{StoredRef, SurgeOutcome, SurgedPod};

use super::{Removal, gate};

const PAUSE_BETWEEN_TRIES: Duration = Duration::from_secs(5);

impl Removal {
    /// The Machine's annotation wins over the Cluster's.
    fn surge_setting(&self) -> Option<Result<SurgeMode, Box<Blocker>>> {
        let of_machine = self.view.machine().and_then(surge::mode);
        of_machine.or_else(|| surge::mode(self.view.cluster()?))
    }

    pub(super) fn surge_mode(&self) -> SurgeMode {
        self.surge_setting()
            .and_then(Result::ok)
            .unwrap_or(SurgeMode::Never)
    }

    pub(super) fn invalid_surge_setting(&self) -> Option<Blocker> {
        self.surge_setting()?.err().map(|blocker| *blocker)
    }

    /// True if drain has asked to surge, and may go on as soon as the record is saved.
    pub(super) fn follow_surges(&mut self, progress: &DrainResponse) -> bool {
        let is_news = progress.wants_surge && !self.status.surging;
        self.record_surges(&progress.surges);
        let has_isolated_pod = progress
            .surges
            .iter()
            .any(|it| it.state() == SurgeState::Isolated);
        if progress.wants_surge || has_isolated_pod {
            self.status.surging = true;
        } else if progress.stage() == DrainStage::Drained {
            self.note_pods_back(&progress.pods_left);
            self.close_surges();
        }
        is_news
    }

    pub(super) fn end_surges_answered(&mut self, result: Result<EndSurgesResponse, Failure>) {
        if self.finish_call().is_none() {
            return;
        }
        self.service_blockers.clear();
        self.pause_calls(PAUSE_BETWEEN_TRIES);
        match result {
            Ok(answer) => {
                self.record_surges(&answer.surges);
                if answer.blockers.is_empty() {
                    self.close_surges();
                } else {
                    self.service_blockers
                        .set(answer.blockers, answer.blocker_count);
                }
            }
            // The pods of that Node are gone with it.
            Err(failure)
                if matches!(
                    failure.reason,
                    ErrorReason::NodeNotFound | ErrorReason::TargetMismatch
                ) =>
            {
                self.close_surges()
            }
            Err(failure) => self
                .service_blockers
                .set(vec![failure.to_blocker(self.machine_ref())], 1),
        }
    }

    pub(super) fn close_surges_that_no_longer_matter(&mut self) {
        let is_cluster_going =
            self.view.cluster.is_none() || gate::why_cluster_is_off_limits(&self.view).is_some();
        let is_drain_over = self.status.handover.is_some() || self.status.ending;
        if self.status.surging
            && is_drain_over
            && (self.status.instance_gone_time.is_some() || is_cluster_going)
        {
            self.close_surges();
        }
    }

    /// A call that was cancelled may have undone a surge. Its pod is then left on the Node, and is not isolated.
    fn note_pods_back(&mut self, pods_left: &[ObjectRef]) {
        for surged in self.open_surges() {
            if pods_left.contains(&ObjectRef::from(&surged.pod)) {
                set_ending(
                    surged,
                    SurgeOutcome::Undone,
                    "the drain did not go on with it",
                );
            }
        }
    }

    /// Clears the mark `surging`. Surges that the record still lists as isolated become CutShort.
    fn close_surges(&mut self) {
        self.status.surging = false;
        for surged in self.open_surges() {
            set_ending(
                surged,
                SurgeOutcome::CutShort,
                "offramp did not see how it ended",
            );
        }
    }

    fn open_surges(&mut self) -> impl Iterator<Item = &mut SurgedPod> {
        let surges = self.status.surged.iter_mut();
        surges.filter(|surged| surged.outcome == SurgeOutcome::Isolated.name())
    }

    fn record_surges(&mut self, surges: &[offramp::drain::v1::SurgedPod]) {
        for surge in surges {
            let outcome = match surge.state() {
                SurgeState::Isolated => SurgeOutcome::Isolated,
                SurgeState::Replaced => SurgeOutcome::Replaced,
                SurgeState::CutShort => SurgeOutcome::CutShort,
                SurgeState::Undone => SurgeOutcome::Undone,
                SurgeState::Skipped => SurgeOutcome::Skipped,
                SurgeState::Unspecified => continue,
            };
            let entry = SurgedPod {
                pod: surge.pod.as_ref().map(StoredRef::from).unwrap_or_default(),
                outcome: outcome.name().to_owned(),
                why: text::printable(&surge.why),
            };
            match self
                .status
                .surged
                .iter_mut()
                .find(|listed| listed.pod == entry.pod)
            {
                // A later call evicts the pod as usual, and does not know that its surge was undone.
                Some(listed)
                    if outcome == SurgeOutcome::Skipped
                        && listed.outcome == SurgeOutcome::Undone.name() => {}
                Some(listed) => *listed = entry,
                None => {
                    let status = &mut self.status;
                    if self.counted.admits(
                        "surged",
                        &entry.pod,
                        &status.surged,
                        &mut status.unlisted.surged,
                    ) {
                        status.surged.push(entry);
                    }
                }
            }
        }
    }
}

fn set_ending(surged: &mut SurgedPod, outcome: SurgeOutcome, why: &str) {
    outcome.name().clone_into(&mut surged.outcome);
    why.clone_into(&mut surged.why);
}
