//! The cases in which offramp does not drain: Cluster API would not either, or the Machine is out of offramp's hands.

use kube::ResourceExt;
use offramp_kinds::capi::{self, DeletionStage};
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::records::{Reason, RemovalStatus, State, Why};
use offramp_kinds::{is_deleting, time};

use super::{Facts, View};
use crate::Lookup;

pub(super) const MOVED: &str = "clusterctl is moving the Machine to another management cluster";
pub(super) const OTHER_SHARD: &str = "the Cluster no longer matches this orchestrator's selector";

/// Why the workload cluster is not to be touched at all.
pub(super) fn why_cluster_is_off_limits(view: &View) -> Option<Why<'static>> {
    Some(if is_deleting(view.cluster()?) {
        (
            Reason::ClusterDeleting,
            "the whole Cluster is being deleted",
        )
    } else if view.control_plane.is_deleting() {
        (
            Reason::ControlPlaneDeleting,
            "the control plane is being deleted",
        )
    } else if has_control_plane(view) == Some(false) {
        (Reason::NoControlPlane, "no control-plane Machine remains")
    } else {
        return None;
    })
}

pub(super) fn is_cluster_off_limits(view: &View) -> bool {
    why_cluster_is_off_limits(view).is_some()
}

/// Whether the Cluster has a live control-plane Machine or an externally managed control plane. None if there is no
/// such Machine and the control plane's object cannot be read.
fn has_control_plane(view: &View) -> Option<bool> {
    let external = view
        .control_plane
        .field("/status/externalManagedControlPlane");
    if view.has_live_control_plane_machine || external.is_some_and(|it| it == true) {
        return Some(true);
    }
    match view.control_plane {
        Lookup::Unknown => None,
        Lookup::Missing | Lookup::Present(_) => Some(false),
    }
}

/// A drain is due only if the Cluster has a control plane. If offramp cannot read that, Cluster API's stage tells: it
/// waits at the hook only if it would drain.
pub(super) fn is_drain_known_to_be_due(view: &View) -> bool {
    let stage = view.machine().map(|machine| machine.deletion_stage());
    let waits_at_hook = stage == Some(DeletionStage::PreDrainHooks);
    view.cluster.is_some() && (has_control_plane(view).is_some() || waits_at_hook)
}

/// Why Cluster API would not drain this Machine, if it would not. This joins the rules of every supported release.
/// Where they differ, the hook just comes off, and Cluster API then applies its own.
pub(super) fn why_not_to_drain(facts: &Facts, status: &RemovalStatus) -> Option<Why<'static>> {
    let view = &facts.view;
    let Some(machine) = view.machine() else {
        let message = "the Machine vanished before its drain ended";
        return Some((Reason::MachineVanished, message));
    };
    let mut owners = machine.owner_references().iter();
    let is_kubeadm_member =
        machine.is_control_plane() && owners.any(|it| it.kind == "KubeadmControlPlane");
    let progress = &machine.status.deletion;
    let own_drain = progress.node_drain_start_time.zip(machine.drain_timeout());
    let is_past_drain = progress.wait_for_pre_terminate_hook_start_time.is_some()
        || view.is_past_drain() == Some(true);

    Some(if let Some(why) = why_cluster_is_off_limits(view) {
        why
    } else if status.node.is_empty() && status.provider_id.is_empty() {
        (Reason::NoNode, "the Machine never had a Node")
    } else if view.has_annotation(capi::EXCLUDE_DRAIN) {
        let message = "the Machine is annotated to exclude draining";
        (Reason::Excluded, message)
    } else if is_kubeadm_member && !view.has_annotation(capi::KCP_HOOK) {
        let message = "the Machine has left etcd, so its kubelet cannot follow a drain";
        (Reason::EtcdMemberRemoved, message)
    } else if view.infrastructure.is_deleting() || view.infrastructure.is_missing() {
        let message = "the Machine's infrastructure is already gone or going";
        (Reason::InfrastructureGone, message)
    } else if own_drain.is_some_and(|(start, limit)| time::elapsed(start, facts.now()) >= limit) {
        let message = "Cluster API's own drain has timed out";
        (Reason::DrainTimeout, message)
    } else if is_past_drain {
        (Reason::ClusterApiMovedOn, "Cluster API is past the drain")
    } else {
        return None;
    })
}

pub(super) fn is_cluster_api_draining(facts: &Facts, status: &RemovalStatus) -> bool {
    let stage = facts.view.machine().map(|it| it.deletion_stage());
    facts.view.cluster.is_some()
        && stage <= Some(DeletionStage::Draining)
        && why_not_to_drain(facts, status).is_none()
}

/// Whether Cluster API drains the Node by itself, so that only a preview can name the pods that hold it. That is so for
/// an observed Machine, for one that was deleted before it had the hook, and after a fall-back.
pub(super) fn watches_cluster_api(facts: &Facts, status: &RemovalStatus) -> bool {
    let stage = facts.view.machine().map(|it| it.deletion_stage());
    let is_its_drain = match status.state() {
        State::Observing => true,
        State::InstanceDeletion => {
            status.handover.is_some_and(|it| it.left_to_cluster_api)
                && stage == Some(DeletionStage::Draining)
        }
        _ => false,
    };
    is_its_drain && is_cluster_api_draining(facts, status)
}

/// Why the removal is to end early: a move, trouble, or a release.
pub(super) fn why_to_abandon(facts: &Facts) -> Option<(Reason, String)> {
    let view = &facts.view;
    if view.is_moving() {
        return Some((Reason::Moved, MOVED.to_owned()));
    }
    if let Some(trouble) = trouble(view) {
        return Some(trouble);
    }
    let mode = match view.machine() {
        Some(machine) => marks::machine_mode(view.cluster()?, view.pool(), machine),
        None => marks::cluster_mode(view.cluster()?),
    };
    let is_kept = mode == Some(Mode::Manage) || mode == Some(facts.spec.mode);
    let message = "offramp no longer manages the Machine";
    (!is_kept).then(|| (Reason::Released, message.to_owned()))
}

/// Why this orchestrator cannot see the removal through, although nobody has asked it to let go.
pub(super) fn trouble(view: &View) -> Option<(Reason, String)> {
    let machine_error = view.machine.as_ref().and_then(|it| it.error.as_ref());
    let cluster_error = view.cluster.as_ref().and_then(|it| it.error.as_ref());
    if let Some(error) = machine_error.or(cluster_error) {
        let message = format!("the Machine or its Cluster cannot be decoded: {error}");
        return Some((Reason::Undecodable, message));
    }
    view.in_other_shard
        .then(|| (Reason::OtherShard, OTHER_SHARD.to_owned()))
}
