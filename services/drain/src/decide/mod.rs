//! The drain's next move, as a pure function of a snapshot and the time.

mod deadline;
mod pods;
#[cfg(test)]
mod properties;
mod volumes;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::ObjectRef;
use offramp::drain::v1::{DrainStage, RemovalMethod};
use offramp_disruption::{budget::Budget, class::Class};
use offramp_kinds::node::{EXCLUDE_FROM_LOAD_BALANCERS, NodeExt};
use offramp_kinds::time;

pub(crate) use pods::{classify_all, first_obstacle};
pub(crate) use volumes::HeldVolume;

use crate::{memory::Memory, policy::Policy, snapshot::Snapshot};

#[derive(Clone, Debug, Default)]
pub(crate) struct Decision {
    pub stage: DrainStage,
    /// Comes before anything else.
    pub node_change: Option<NodeChange>,
    pub removals: Vec<Removal>,
    pub waits: Vec<(Arc<Pod>, Wait)>,
    pub pods_remaining: usize,
    pub volumes: Vec<HeldVolume>,
    /// Left on purpose, although Cluster API would wait for them.
    pub pods_left: Vec<ObjectRef>,
    pub volumes_left: Vec<ObjectRef>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodeChange {
    Cordon,
    MarkOutOfService,
    LeaveLoadBalancers,
}

#[derive(Clone, Debug)]
pub(crate) struct Removal {
    pub pod: Arc<Pod>,
    pub method: RemovalMethod,
    /// None leaves the pod its own.
    pub grace: Option<u32>,
    /// The budget that an eviction draws on, or those that a deletion overrides.
    pub budgets: Vec<ObjectRef>,
    /// Set if the pod came to the Node after the drain began: what to count it under.
    pub returned_as: Option<String>,
}

/// Why a pod is still there.
#[derive(Clone, Debug)]
pub(crate) enum Wait {
    Terminating,
    Completion(Class),
    NoController,
    LocalData,
    Budget(Budget),
    SeveralBudgets(Vec<ObjectRef>),
    /// The last request was turned down; `Memory::refusals` says how.
    Refused,
    Returning(u32),
}

pub(crate) fn decide(
    snapshot: &Snapshot,
    policy: &Policy,
    memory: &Memory,
    now: Timestamp,
) -> Decision {
    let node = &snapshot.node;
    let fencing = policy.fence_until.is_some_and(|until| now <= until) && !node.is_ready();
    let classed = classify_all(snapshot, policy, fencing, now);
    let mut decision = pods::decide(&classed, snapshot, policy, memory, fencing, now);

    decision.node_change = if !node.is_cordoned() {
        Some(NodeChange::Cordon)
    } else {
        (fencing && !node.is_out_of_service()).then_some(NodeChange::MarkOutOfService)
    };
    if decision.node_change.is_some() {
        decision.removals.clear();
    }
    if decision.node_change.is_some() || decision.pods_remaining > 0 {
        return Decision {
            stage: DrainStage::Evicting,
            ..decision
        };
    }

    // No kubelet will unmount on an unreachable Node, unless the taint lets volumes go without that.
    if !policy.skip_volume_wait && (!node.is_unreachable() || node.is_out_of_service()) {
        (decision.volumes, decision.volumes_left) = volumes::still_attached(snapshot, &classed);
    }
    let unlisted = node.labels().contains_key(EXCLUDE_FROM_LOAD_BALANCERS);
    decision.node_change = (policy.load_balancer_wait.is_some() && !unlisted)
        .then_some(NodeChange::LeaveLoadBalancers);
    let balancers_pending = policy.load_balancer_wait.as_ref().is_some_and(|wait| {
        !unlisted
            || wait.as_ref().map_or(true, |wait| {
                time::elapsed(memory.pods_gone.unwrap_or(now), now) < *wait
            })
    });
    decision.stage = match (decision.volumes.is_empty(), balancers_pending) {
        (false, _) => DrainStage::WaitingForVolumes,
        (true, true) => DrainStage::WaitingForLoadBalancers,
        (true, false) => DrainStage::Drained,
    };
    decision
}
