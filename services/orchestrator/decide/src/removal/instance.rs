//! After the hook: Cluster API deletes the instance, and then the Node goes.
//!
//! The Node is deleted only while its instance is not known to live on. Its pods and volumes are freed only with
//! *proof*: Cluster API has reported on the Machine that the infrastructure is gone. It reports the same if somebody
//! strips the infrastructure's finalizer, so a second sign must confirm that: the Node was seen dead, or the cloud says
//! that the instance is terminated.
//!
//! Pods that go with the instance are sought twice. A *last look* finds them while the instance is being deleted, but a
//! quick provider is done before that. node-deletion finds them afterwards, but after a slow provider Kubernetes has
//! collected them.

use std::time::Duration;

use offramp::node_deletion::v1::{DeleteNodeRequest, DeleteNodeResponse, NodeOutcome};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef, text};
use offramp_kinds::records::{Outcome, Reason, RemovalStatus, Step, Why};
use offramp_kinds::time;

use super::ledger::Ledger;
use super::{Call, Facts, exclusions, gate};

/// How long the infrastructure of a Machine that vanished is waited for.
const PROOF_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long after Cluster API has passed its own drain and volume wait the exclusions are added. Each patch makes
/// Cluster API reconcile the Machine again, so a Machine that is gone sooner is not patched.
const EXCLUDE_AFTER: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Instance {
    /// The uptime at which Cluster API was first seen past its own drain and volume wait. It runs both after the
    /// handover, even if offramp has already emptied the Node.
    passed_drain: Option<Duration>,
    has_had_last_look: bool,
    /// node-deletion has kept volumes for want of a second sign, so its next call asks the cloud first.
    seeks_proof: bool,
}

/// How the wait for the instance's deletion has ended.
pub(super) enum InstanceEnd {
    NodeMayGo,
    ProofNeverCame,
}

/// Why a call to node-deletion has left the Node.
pub(super) enum NodeRemains {
    InstanceLives,
    Blocked(Vec<Blocker>),
}

impl Instance {
    /// None while the wait goes on.
    pub(super) fn await_deletion(
        &mut self,
        facts: &Facts,
        status: &mut RemovalStatus,
    ) -> Option<InstanceEnd> {
        let (now, uptime) = (facts.now(), facts.clock.uptime());
        let has_proof = status.instance_gone_time.is_some();
        if let Some(is_past_drain) = facts.view.is_past_drain() {
            self.passed_drain = self.passed_drain.or(is_past_drain.then_some(uptime));
            if self
                .passed_drain
                .is_some_and(|it| uptime >= it + EXCLUDE_AFTER)
            {
                exclusions::add_for_finished_drain(status);
            }
            // Cluster API still drains a Machine whose infrastructure went first, so proof alone is not enough: the
            // Node must stay until Cluster API is past its volume wait.
            if !has_proof || !is_past_drain {
                return None;
            }
        }
        if has_proof {
            status.end(Step::InstanceDeletion, Outcome::Done, now);
        } else if facts.view.infrastructure.is_missing() || facts.view.cluster.is_none() {
            end_without_proof(facts, status);
        } else if status.outcome(Step::InstanceDeletion).is_none() {
            let waited = time::elapsed(status.started(Step::InstanceDeletion)?, now);
            return (waited >= PROOF_TIMEOUT).then_some(InstanceEnd::ProofNeverCame);
        }
        Some(InstanceEnd::NodeMayGo)
    }

    /// Whether Cluster API is done with a Node that offramp did not see emptied, and nobody has looked at it since.
    pub(super) fn wants_last_look(&self, facts: &Facts, status: &RemovalStatus) -> bool {
        facts.view.is_past_drain() == Some(true)
            && !self.has_had_last_look
            && status.outcome(Step::Drain) != Some(Outcome::Done)
            && !status.provider_id.is_empty()
            && !gate::is_cluster_off_limits(&facts.view)
    }

    pub(super) fn had_last_look(&mut self) {
        self.has_had_last_look = true;
    }

    pub(super) fn delete_node_call(&self, facts: &Facts, status: &RemovalStatus) -> Call {
        // Pods and volume attachments refer to a Node by name, and once Cluster API has deleted the Node a new one may
        // take that name. So only what was created before drain last checked the Node is known to be the dead Node's.
        let checked = status.node_checked_time.as_ref();
        let step = status.find(Step::InstanceDeletion);
        let limit = checked.or(step.and_then(|step| step.end_time.as_ref()));
        let request = Box::new(DeleteNodeRequest {
            cluster: Some(facts.spec.cluster_ref()),
            machine: Some(facts.machine_identity()),
            node: status.node.clone(),
            provider_id: status.provider_id.clone(),
            instance_gone: status.instance_gone_time.is_some() && checked.is_some(),
            confirmed: status.node_seen_dead,
            created_before: limit.map(|limit| time::to_proto(limit.0)),
        });
        let seek_proof = self.seeks_proof;
        Call::DeleteNode {
            request,
            seek_proof,
        }
    }

    pub(super) fn delete_node_answered(
        &mut self,
        result: Result<DeleteNodeResponse, Failure>,
        facts: &Facts,
        status: &mut RemovalStatus,
        ledger: &mut Ledger,
    ) -> Option<NodeRemains> {
        let answer = match result {
            Ok(answer) => answer,
            Err(failure) if failure.reason == ErrorReason::TargetMismatch => {
                let why = (Reason::AnotherNode, failure.message.as_str());
                status.end_because(Step::NodeDeletion, Outcome::Skipped, why, facts.now());
                return None;
            }
            Err(failure) => {
                let blocker = failure.to_blocker(ObjectRef::named("Node", &status.node));
                return Some(NodeRemains::Blocked(vec![blocker]));
            }
        };
        ledger.node_deleted(status, &answer);
        status.node_deletion_attempts = answer
            .attempts
            .saturating_add(status.node_deletion_attempts);
        if !answer.node.is_empty() {
            status.node.clone_from(&answer.node);
        }
        let mut reasons = answer.blockers.iter().map(Blocker::reason);
        let is_ready = reasons.any(|it| it == BlockerReason::NodeStillReady);
        status.node_seen_dead = !is_ready && (status.node_seen_dead || answer.seen_dead);
        let how = match answer.outcome() {
            NodeOutcome::Deleted => "offramp deleted the Node",
            NodeOutcome::AlreadyGone => "the Node is gone",
            _ if is_ready && status.instance_gone_time.is_none() => {
                return Some(NodeRemains::InstanceLives);
            }
            _ => return Some(NodeRemains::Blocked(answer.blockers)),
        };

        if answer.kept_volumes.is_empty() {
            let message = match status.freed.len() + status.unlisted.freed as usize {
                0 => how.to_owned(),
                freed => format!("{how}; {} freed", text::count(freed, "object")),
            };
            status.note(Step::NodeDeletion, None, &message);
        } else if self.seeks_proof {
            ledger.left(status, &answer.kept_volumes);
            let message = "the Node is gone, but it was never seen dead and the cloud does not confirm that its instance \
                           is gone, so its volumes are left to Kubernetes";
            status.note(Step::NodeDeletion, Some(Reason::VolumesKept), message);
        } else {
            // The cloud is asked only now, because most removals leave no volume to free.
            self.seeks_proof = true;
            return None;
        }
        status.end(Step::NodeDeletion, Outcome::Done, facts.now());
        None
    }
}

pub(super) fn end_without_proof(facts: &Facts, status: &mut RemovalStatus) {
    let message = "the Machine vanished with no proof that its instance is gone, so no pod or volume is freed";
    let why = (Reason::NoProof, message);
    status.end_because(Step::InstanceDeletion, Outcome::Skipped, why, facts.now());
}

pub(super) fn infrastructure_may_remain(facts: &Facts) -> String {
    let (kind, name) = (
        &facts.spec.infrastructure.kind,
        &facts.spec.infrastructure.name,
    );
    format!("the Machine vanished, and {kind} {name} is not known to be gone")
}

pub(super) fn why_not_to_delete_node(
    facts: &Facts,
    status: &RemovalStatus,
) -> Option<Why<'static>> {
    if facts.view.cluster.is_none() {
        return Some((Reason::ClusterGone, "the Cluster no longer exists"));
    }
    let message = "the Machine has no providerID to find its Node by";
    let no_node = (status.provider_id.is_empty()).then_some((Reason::NoNode, message));
    gate::why_cluster_is_off_limits(&facts.view).or(no_node)
}
