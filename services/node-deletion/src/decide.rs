//! Decides whether a Node may be deleted, and whether a pod or VolumeAttachment belonged to it. No I/O, no clock.
//!
//! A new instance can take over a dead Node's name, and even its providerID. Such a Node is called a successor. The
//! request's `created_before` tells the two apart: what appeared after that time is the successor's, and is left.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Resource, ResourceExt};
use offramp::node_deletion::v1::StrandedPod;
use offramp::{Blocker, BlockerReason};
use offramp_disruption::{class, pod};
use offramp_kinds::{
    capi::finalizer_blocker, creation_time, is_deleting, node::NodeExt, reference, time,
};

#[derive(Debug)]
pub(crate) enum NodeState {
    /// Its kubelet is silent and it is no successor, so it may be deleted.
    Dead,
    /// It registered after the instance was gone, so its providerID has been reused.
    Successor,
    /// Its kubelet still reports, whether Ready or not.
    Alive(Blocker),
    /// It is dead and being deleted, but a finalizer keeps the object.
    Held(Blocker),
}

/// Assumes that the caller has checked the Node's providerID.
pub(crate) fn judge(node: &Node, created_before: Option<Timestamp>) -> NodeState {
    if !predates(node, created_before) {
        return NodeState::Successor;
    }
    // Only a kubelet writes True or False. Kubernetes makes either Unknown once the kubelet is silent.
    if let Some(ready) = node.ready_condition().filter(|_| !node.is_unreachable()) {
        let since = ready.last_transition_time.as_ref();
        let message = format!("the Node's kubelet still reports Ready={}", ready.status);
        let blocker = Blocker::passing(BlockerReason::NodeStillReady, reference(node), message)
            .with_remedy("A Node turns Unknown about a minute after its kubelet stops. If it does not, the instance still runs.")
            .with_since(since.map(|since| time::to_proto(since.0)));
        return NodeState::Alive(blocker);
    }
    if is_deleting(node) {
        NodeState::Held(finalizer_blocker(node, node.finalizers()))
    } else {
        NodeState::Dead
    }
}

/// Whether the object was created at or before `limit`. With no limit, every object was.
pub(crate) fn predates(object: &impl Resource, limit: Option<Timestamp>) -> bool {
    limit.is_none_or(|limit| creation_time(object).is_some_and(|created| created <= limit))
}

/// Whether the pod was both created and scheduled by `limit`. An old pod can stay pending and be scheduled to a
/// successor later, so its creation time alone is not enough.
pub(crate) fn was_bound_before(pod: &Pod, limit: Option<Timestamp>) -> bool {
    let conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    let mut bound = conditions
        .filter(|it| it.type_ == "PodScheduled")
        .filter_map(|it| it.last_transition_time.as_ref());
    predates(pod, limit) && bound.all(|bound| limit.is_none_or(|limit| bound.0 <= limit))
}

/// What is lost with a pod that its Node still has when the instance is gone. None if the pod is meant to stay to the
/// end, has finished, or was evicted from the dead Node: such a pod has 1 s of grace, and nobody to confirm its end.
pub(crate) fn stranded(pod: &Pod) -> Option<StrandedPod> {
    let belongs_to_node = class::daemon_set(pod).is_some()
        || pod.annotations().contains_key(class::MIRROR_ANNOTATION);
    let was_evicted = pod
        .metadata
        .deletion_grace_period_seconds
        .is_some_and(|grace| grace <= 1);
    (!belongs_to_node && !was_evicted && !pod::is_finished(pod)).then(|| StrandedPod {
        pod: Some(reference(pod)),
        lost_volumes: pod::empty_dirs(pod),
        lost_for_good: class::is_lost_for_good(pod, &class::Surroundings::default()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_an_old_node_whose_kubelet_is_silent_is_deleted() {
        let (early, limit, late) = (
            "2026-01-01T00:00:00Z",
            "2026-01-01T00:01:00Z",
            "2026-01-01T00:02:00Z",
        );
        let cases = [
            (json!({"creationTimestamp": early}), "Unknown", "Dead"),
            (json!({"creationTimestamp": early}), "False", "Alive"),
            (json!({"creationTimestamp": early}), "True", "Alive"),
            (json!({"creationTimestamp": late}), "False", "Successor"),
            (
                json!({"creationTimestamp": early, "deletionTimestamp": late, "finalizers": ["a/b"]}),
                "Unknown",
                "Held",
            ),
            (
                json!({"creationTimestamp": early, "deletionTimestamp": late, "finalizers": ["a/b"]}),
                "True",
                "Alive",
            ),
        ];
        for (metadata, ready, expected) in cases {
            let node = from_value(
                json!({"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": ready}]}}),
            )
            .unwrap();
            let verdict = format!("{:?}", judge(&node, limit.parse().ok()));
            assert!(
                verdict.starts_with(expected),
                "{metadata} {ready}: {verdict}"
            );
        }
    }
}
