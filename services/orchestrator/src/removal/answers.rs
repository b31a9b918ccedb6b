//! Writing a service's answer into the record. Pure.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::drain::v1::{DrainResponse, DrainStage, PreviewDrainResponse, RemovalMethod};
use offramp::node_deletion::v1::{DeleteNodeResponse, NodeOutcome};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef, text};
use offramp_kinds::marks::Mode;
use offramp_kinds::records::{
    DrainCheckpoint, ForcedPod, Handover, MachineRemovalSpec, Outcome, PlannedPod, RemovalStatus,
    Step, StoredRef,
};
use offramp_kinds::{capi, time};

use super::plan::set_blockers;
use crate::records::extend_capped;

pub(super) enum Answer {
    Preview(Result<PreviewDrainResponse, Failure>),
    Drain(Asked, Result<DrainResponse, Failure>),
    DeleteNode(Result<DeleteNodeResponse, Failure>),
}

/// What a call of Drain was made with, as far as that changes what its answer means.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub skip_volume_wait: bool,
    /// Fencing is allowed, but the Node was Ready, so no proof was sought.
    pub without_seeking_proof: bool,
}

pub(super) struct Entry<'a> {
    pub spec: &'a MachineRemovalSpec,
    pub status: &'a mut RemovalStatus,
    /// A setting on the Cluster that could not be used, and that might have ended the wait.
    pub ignored_setting: Option<Blocker>,
    pub now: Timestamp,
}

impl Entry<'_> {
    pub(super) fn write(mut self, answer: Answer) {
        match answer {
            // After the handover a preview only tests the link.
            Answer::Preview(result) if self.status.handover.is_some() => {
                self.note_link(result.map_or(true, |it| it.api_reached))
            }
            Answer::Preview(Ok(preview)) => self.preview(preview),
            Answer::Drain(asked, Ok(progress)) => self.progress(asked, progress),
            Answer::Preview(Err(failure)) | Answer::Drain(_, Err(failure)) => {
                self.drain_failed(&failure)
            }
            Answer::DeleteNode(result) => self.node_deletion(result),
        }
    }

    fn note_link(&mut self, reached: bool) {
        self.status.failing_since = None;
        self.status.unreachable_since = (!reached).then(|| {
            self.status
                .unreachable_since
                .take()
                .unwrap_or(MicroTime(self.now))
        });
    }

    fn block(&mut self, mut blockers: Vec<Blocker>, count: u32) {
        let ignored = self.ignored_setting.take().filter(|_| !blockers.is_empty());
        let count = count as usize + usize::from(ignored.is_some());
        blockers.splice(0..0, ignored);
        set_blockers(self.status, &blockers, count, self.now);
    }

    fn preview(&mut self, preview: PreviewDrainResponse) {
        self.note_link(preview.api_reached);
        self.block(preview.blockers, preview.blocker_count);
        if !preview.api_reached {
            return;
        }
        self.status.node = preview.node;
        self.status
            .node_checked_time
            .get_or_insert(MicroTime(self.now));
        // A pod stays on the plan after it has left.
        for pod in preview.pods {
            let planned = PlannedPod {
                pod: stored(pod.pod.as_ref()),
                action: format!("{:?}", pod.action()),
                order: pod.order,
                why: pod.why,
                lost_volumes: pod.lost_volumes,
                lost_for_good: pod.lost_for_good,
            };
            if self
                .status
                .plan
                .iter()
                .all(|known| known.pod != planned.pod)
            {
                extend_capped(&mut self.status.plan, [planned]);
            }
        }
        if self.spec.mode == Mode::Manage {
            let checkpoint = DrainCheckpoint {
                start_time: MicroTime(self.now),
                pods_gone_time: None,
                returns: Default::default(),
            };
            self.status.drain.get_or_insert(checkpoint);
        }
    }

    fn progress(&mut self, asked: Asked, mut progress: DrainResponse) {
        self.note_link(progress.api_reached);
        for blocker in progress
            .blockers
            .iter_mut()
            .filter(|blocker| blocker.reason() == BlockerReason::ApiUnreachable)
        {
            blocker.remedy = format!(
                "Restore the link; a drain that has begun is not skipped. To let the Machine go anyway, annotate it with {} and {}.",
                capi::EXCLUDE_DRAIN,
                capi::EXCLUDE_VOLUME_WAIT
            );
        }
        self.block(
            std::mem::take(&mut progress.blockers),
            progress.blocker_count,
        );
        let forced = progress
            .removed
            .iter()
            .filter(|removed| removed.method() != RemovalMethod::Evicted)
            .map(|removed| ForcedPod {
                pod: stored(removed.pod.as_ref()),
                method: format!("{:?}", removed.method()),
                budgets: removed.budgets.iter().map(StoredRef::from).collect(),
            });
        extend_capped(&mut self.status.forced, forced);
        if progress.stage() == DrainStage::Unspecified {
            return;
        }

        let checkpoint = progress.checkpoint.take().unwrap_or_default();
        let pods_gone = checkpoint.pods_gone_time.and_then(time::from_proto);
        if let Some(drain) = &mut self.status.drain {
            (drain.pods_gone_time, drain.returns) = (pods_gone.map(MicroTime), checkpoint.returns);
        }
        if let Some(gone) = pods_gone {
            self.status.end(Step::Drain, Outcome::Done, "", "", gone);
            self.status.begin(Step::VolumeWait, gone);
            extend_capped(
                &mut self.status.left,
                progress
                    .pods_left
                    .iter()
                    .chain(&progress.volumes_left)
                    .map(StoredRef::from),
            );
        }
        if progress.stage() == DrainStage::Drained {
            self.drained(asked, &progress);
        }
    }

    fn drained(&mut self, asked: Asked, progress: &DrainResponse) {
        self.status.node_checked_time = Some(MicroTime(self.now));
        // The Node died during a call that carried no proof. The next call seeks one.
        if asked.without_seeking_proof && !progress.node_ready {
            return;
        }
        let (outcome, reason, message) = if asked.skip_volume_wait {
            (
                Outcome::Skipped,
                "Excluded",
                "the Machine is annotated to exclude the volume wait",
            )
        } else if progress.node_unreachable && !progress.fenced {
            (
                Outcome::Skipped,
                "NodeUnreachable",
                "the Node is unreachable, so nothing can unmount its volumes",
            )
        } else {
            (Outcome::Done, "", "")
        };
        self.status
            .end(Step::VolumeWait, outcome, reason, message, self.now);
        let timed_out = self.status.outcome(Step::VolumeWait) == Some(Outcome::TimedOut);
        self.status.handover = Some(Handover {
            drained: true,
            exclude_drain: !progress.pods_left.is_empty(),
            exclude_volume_wait: timed_out || !progress.volumes_left.is_empty(),
        });
    }

    fn drain_failed(&mut self, failure: &Failure) {
        // A failed call says nothing about the link, so that clock starts again.
        self.status.unreachable_since = None;
        self.block(
            vec![failure.to_blocker(ObjectRef::new(
                "Machine",
                &self.spec.namespace,
                &self.spec.machine,
            ))],
            1,
        );
        match failure.reason {
            _ if self.spec.mode == Mode::Observe => {}
            ErrorReason::NodeNotFound => {
                for step in [Step::Drain, Step::VolumeWait] {
                    self.status.end(
                        step,
                        Outcome::Skipped,
                        "NodeNotFound",
                        &failure.message,
                        self.now,
                    );
                }
                self.status.handover = Some(Handover {
                    drained: true,
                    ..Handover::default()
                });
                self.status.failing_since = None;
                // With no name yet, its Node may still register.
                self.status.node_checked_time =
                    (!self.status.node.is_empty()).then_some(MicroTime(self.now));
            }
            // Falling back would have Cluster API drain and delete, by name, a Node that is somebody else's.
            ErrorReason::TargetMismatch => {
                (self.status.failing_since, self.status.node_checked_time) = (None, None)
            }
            _ => drop(self.status.failing_since.get_or_insert(MicroTime(self.now))),
        }
    }

    fn node_deletion(&mut self, result: Result<DeleteNodeResponse, Failure>) {
        let blockers = match result {
            Err(failure) if failure.reason == ErrorReason::TargetMismatch => {
                return self.status.end(
                    Step::NodeDeletion,
                    Outcome::Skipped,
                    "AnotherNode",
                    &failure.message,
                    self.now,
                );
            }
            Err(failure) => vec![failure.to_blocker(ObjectRef::named("Node", &self.status.node))],
            Ok(answer) => {
                self.status.node_deletion_attempts = self
                    .status
                    .node_deletion_attempts
                    .saturating_add(answer.attempts);
                extend_capped(
                    &mut self.status.freed,
                    answer.freed.iter().map(StoredRef::from),
                );
                if !answer.node.is_empty() {
                    self.status.node.clone_from(&answer.node);
                }
                let done = match answer.outcome() {
                    NodeOutcome::Deleted => Some("offramp deleted the Node"),
                    NodeOutcome::AlreadyGone => Some("the Node is gone"),
                    NodeOutcome::Blocked | NodeOutcome::Unspecified => None,
                };
                if let Some(done) = done {
                    let message = match self.status.freed.len() {
                        0 => done.to_owned(),
                        freed => format!("{done}; {} freed", text::count(freed, "object")),
                    };
                    return self.status.end(
                        Step::NodeDeletion,
                        Outcome::Done,
                        "",
                        &message,
                        self.now,
                    );
                }
                answer.blockers
            }
        };
        let cause = blockers
            .first()
            .map(|blocker| blocker.message.as_str())
            .unwrap_or_default();
        self.status.note(
            Step::NodeDeletion,
            "NodeLeftBehind",
            &format!("the Node is left behind, and is tried again: {cause}"),
        );
        set_blockers(self.status, &blockers, blockers.len(), self.now);
    }
}

fn stored(object: Option<&ObjectRef>) -> StoredRef {
    object.map(StoredRef::from).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_dies_in_mid_call_is_not_handed_over_before_a_proof_is_sought() {
        let cases = [
            (true, false, false),
            (true, true, true),
            (false, false, true),
        ];
        for (without_seeking_proof, node_ready, handed_over) in cases {
            let (spec, mut status) = (MachineRemovalSpec::default(), RemovalStatus::default());
            let asked = Asked {
                skip_volume_wait: false,
                without_seeking_proof,
            };
            let progress = DrainResponse {
                stage: DrainStage::Drained.into(),
                node_ready,
                ..Default::default()
            };
            Entry {
                spec: &spec,
                status: &mut status,
                ignored_setting: None,
                now: Timestamp::UNIX_EPOCH,
            }
            .write(Answer::Drain(asked, Ok(progress)));
            assert_eq!(
                status.handover.is_some(),
                handed_over,
                "{without_seeking_proof} {node_ready}"
            );
        }
    }
}
