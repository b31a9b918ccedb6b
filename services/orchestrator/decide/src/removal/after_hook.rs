//! The states after the hook: Cluster API deletes the instance, and then the Node goes.
//!
//! The Node is deleted only while its instance is not known to live on. Its pods and volumes are freed only with
//! *proof*: Cluster API has reported on the Machine that the infrastructure is gone. It reports the same if somebody
//! strips the infrastructure's finalizer, so a second sign must confirm that: the Node was seen dead, or the cloud says
//! that the instance is terminated.

use std::time::Duration;

use offramp::node_deletion::v1::{DeleteNodeResponse, NodeOutcome};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef, text};
use offramp_kinds::capi::DeletionStage;
use offramp_kinds::records::{Handover, Outcome, Reason, State, Step};
use offramp_kinds::time;

use super::{Removal, gate};

/// How long the infrastructure of a Machine that vanished is waited for.
const PROOF_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long after Cluster API has passed its own drain and volume wait the exclusions are added. Each patch makes
/// Cluster API reconcile the Machine again, so a Machine that is gone sooner is not patched.
const EXCLUDE_AFTER: Duration = Duration::from_secs(15);
const PAUSE_BEFORE_RETRYING_NODE: Duration = Duration::from_secs(10);
const NO_PROOF: &str =
    "the Machine vanished with no proof that its instance is gone, so no pod or volume is freed";

impl Removal {
    pub(super) fn advance_instance_deletion(&mut self) {
        let now = self.clock.now;
        let has_proof = self.status.instance_gone_time.is_some();
        if let Some(stage) = self.view.machine().map(|machine| machine.deletion_stage()) {
            self.drop_exclusions_if_unjustified_or_overdue();
            if stage > DeletionStage::VolumeDetach {
                self.cluster_api_passed_drain
                    .get_or_insert(self.clock.uptime);
            }
            if self
                .cluster_api_passed_drain
                .is_some_and(|passed| self.clock.uptime >= passed + EXCLUDE_AFTER)
            {
                self.exclude_finished_drain();
            }
            // Cluster API still drains a Machine whose infrastructure went first, so proof alone is not enough: the
            // Node must stay until Cluster API is past its volume wait.
            if !has_proof || stage <= DeletionStage::VolumeDetach {
                return;
            }
        }

        if has_proof {
            self.status.end(Step::InstanceDeletion, Outcome::Done, now);
        } else if self.view.infrastructure.is_missing() || self.view.cluster.is_none() {
            self.status.end_because(
                Step::InstanceDeletion,
                Outcome::Skipped,
                Reason::NoProof,
                NO_PROOF,
                now,
            );
        } else if self.status.outcome(Step::InstanceDeletion).is_none() {
            let started = self.status.started(Step::InstanceDeletion).unwrap_or(now);
            if time::elapsed(started, now) >= PROOF_TIMEOUT {
                self.status.begin(Step::NodeDeletion, now);
                self.abandon(Reason::NoProof, &self.infrastructure_may_remain());
            }
            return;
        }
        self.status.unreachable_since = None;
        self.status.begin(Step::NodeDeletion, now);
        self.enter(State::NodeDeletion);
    }

    pub(super) fn infrastructure_may_remain(&self) -> String {
        let infrastructure = &self.spec.infrastructure;
        format!(
            "the Machine vanished, and {} {} is not known to be gone",
            infrastructure.kind, infrastructure.name
        )
    }

    /// Adds both exclusions to the handover of a drain that offramp has finished. Cluster API repeats its own drain on
    /// every reconcile, so otherwise an outage of the workload API would hold a Machine that is already empty.
    pub(super) fn exclude_finished_drain(&mut self) {
        if self
            .status
            .handover
            .is_some_and(|handover| handover.drained)
        {
            self.status.handover = Some(Handover {
                drained: true,
                exclude_drain: true,
                exclude_volume_wait: true,
            });
        }
    }

    /// Whether Cluster API cannot reach the cluster to check a drain that offramp has finished.
    pub(super) fn is_check_of_drain_stuck(&self) -> bool {
        let awaits_check = |handover: Handover| {
            handover.drained && !(handover.exclude_drain && handover.exclude_volume_wait)
        };
        self.view.is_probe_failing() && self.status.handover.is_some_and(awaits_check)
    }

    /// With the Machine gone and no proof, a Node that still reports means that somebody kept the instance.
    pub(super) fn leave_living_node(&mut self) {
        let now = self.clock.now;
        self.status.end_because(
            Step::InstanceDeletion,
            Outcome::Skipped,
            Reason::NoProof,
            NO_PROOF,
            now,
        );
        self.status.begin(Step::NodeDeletion, now);
        let message = "the Machine vanished and its kubelet still reports, so the Node stays; kubectl offramp orphans lists it";
        self.abandon(Reason::InstanceAlive, message);
    }

    pub(super) fn advance_node_deletion(&mut self) {
        let why_not = if self.view.cluster.is_none() {
            Some((Reason::ClusterGone, "the Cluster no longer exists"))
        } else if let Some(why) = gate::why_cluster_is_off_limits(&self.view) {
            Some(why)
        } else if self.status.provider_id.is_empty() {
            Some((
                Reason::NoNode,
                "the Machine has no providerID to find its Node by",
            ))
        } else {
            None
        };
        if let Some((reason, message)) = why_not {
            self.status.end_because(
                Step::NodeDeletion,
                Outcome::Skipped,
                reason,
                message,
                self.clock.now,
            );
        }
        if self.status.outcome(Step::NodeDeletion).is_some() && self.view.machine.is_none() {
            self.finish_once_settled();
        }
    }

    pub(super) fn delete_node_answered(&mut self, result: Result<DeleteNodeResponse, Failure>) {
        if self.finish_call().is_none() {
            return;
        }
        let answer = match result {
            Ok(answer) => answer,
            Err(failure) if failure.reason == ErrorReason::TargetMismatch => {
                self.status.end_because(
                    Step::NodeDeletion,
                    Outcome::Skipped,
                    Reason::AnotherNode,
                    &failure.message,
                    self.clock.now,
                );
                return;
            }
            Err(failure) => {
                let node = ObjectRef::named("Node", &self.status.node);
                self.try_node_again(vec![failure.to_blocker(node)]);
                return;
            }
        };
        self.status.node_deletion_attempts = self
            .status
            .node_deletion_attempts
            .saturating_add(answer.attempts);
        self.record_stranded(&answer.stranded);
        let is_stranded = |object| {
            answer
                .stranded
                .iter()
                .any(|it| it.pod.as_ref() == Some(object))
        };
        for freed in answer.freed.iter().filter(|freed| !is_stranded(*freed)) {
            self.record_freed(freed);
        }
        if !answer.node.is_empty() {
            self.status.node.clone_from(&answer.node);
        }
        let is_ready = answer
            .blockers
            .iter()
            .any(|blocker| blocker.reason() == BlockerReason::NodeStillReady);
        self.status.node_seen_dead = !is_ready && (self.status.node_seen_dead || answer.seen_dead);
        match answer.outcome() {
            NodeOutcome::Deleted | NodeOutcome::AlreadyGone if !answer.kept_volumes.is_empty() => {
                self.volumes_are_kept(&answer.kept_volumes)
            }
            NodeOutcome::Deleted => self.node_is_gone("offramp deleted the Node"),
            NodeOutcome::AlreadyGone => self.node_is_gone("the Node is gone"),
            _ if is_ready && self.status.instance_gone_time.is_none() => self.leave_living_node(),
            NodeOutcome::Blocked | NodeOutcome::Unspecified => self.try_node_again(answer.blockers),
        }
    }

    /// The cloud is asked only now, because most removals leave no volume to free.
    fn volumes_are_kept(&mut self, attachments: &[ObjectRef]) {
        if !self.calls.asks_cloud {
            self.calls.asks_cloud = true;
            return;
        }
        for attachment in attachments {
            self.record_left(attachment);
        }
        let message = "the Node is gone, but it was never seen dead and the cloud does not confirm that its instance is gone, \
                       so its volumes are left to Kubernetes";
        self.status.end_because(
            Step::NodeDeletion,
            Outcome::Done,
            Reason::VolumesKept,
            message,
            self.clock.now,
        );
    }

    fn node_is_gone(&mut self, how: &str) {
        let message = match self.status.freed.len() + self.status.unlisted.freed as usize {
            0 => how.to_owned(),
            freed => format!("{how}; {} freed", text::count(freed, "object")),
        };
        self.status.note(Step::NodeDeletion, None, &message);
        self.status
            .end(Step::NodeDeletion, Outcome::Done, self.clock.now);
    }

    fn try_node_again(&mut self, blockers: Vec<Blocker>) {
        let cause = blockers.first().map_or("", |blocker| &blocker.message);
        let message = format!("the Node is left behind, and is tried again: {cause}");
        self.status
            .note(Step::NodeDeletion, Some(Reason::NodeLeftBehind), &message);
        let count = blockers.len().try_into().unwrap_or(u32::MAX);
        self.service_blockers.set(blockers, count);
        self.pause_calls(PAUSE_BEFORE_RETRYING_NODE);
    }
}
