//! The cases in which Cluster API would not drain. Then neither does offramp.

use jiff::Timestamp;
use kube::ResourceExt;
use offramp_kinds::capi::{self, DeletionStage, Machine};
use offramp_kinds::records::{Reason, RemovalStatus};
use offramp_kinds::{is_deleting, time};

use super::View;
use crate::Lookup;

/// A typed reason, and the words for it.
pub(super) type Why = (Reason, &'static str);

/// Why the workload cluster is not to be touched at all.
pub(super) fn why_cluster_is_off_limits(view: &View) -> Option<Why> {
    if is_deleting(view.cluster()?) {
        return Some((
            Reason::ClusterDeleting,
            "the whole Cluster is being deleted",
        ));
    }
    if view.control_plane.is_deleting() {
        return Some((
            Reason::ControlPlaneDeleting,
            "the control plane is being deleted",
        ));
    }
    if has_control_plane(view) == Some(false) {
        return Some((Reason::NoControlPlane, "no control-plane Machine remains"));
    }
    None
}

/// Whether the Cluster has a live control-plane Machine or an externally managed control plane. None if there is no
/// such Machine and the control plane's object cannot be read.
pub(super) fn has_control_plane(view: &View) -> Option<bool> {
    let is_external = || {
        let field = view
            .control_plane
            .field("/status/externalManagedControlPlane");
        field.is_some_and(|field| field == true)
    };
    if view.has_live_control_plane_machine || is_external() {
        return Some(true);
    }
    match view.control_plane {
        Lookup::Unknown => None,
        Lookup::Missing | Lookup::Present(_) => Some(false),
    }
}

/// Why Cluster API would not drain this Machine, if it would not. This joins the rules of every supported release.
/// Where they differ, the hook just comes off, and Cluster API then applies its own.
pub(super) fn why_not_to_drain(
    view: &View,
    status: &RemovalStatus,
    machine: &Machine,
    now: Timestamp,
) -> Option<Why> {
    if let Some(why) = why_cluster_is_off_limits(view) {
        return Some(why);
    }
    if status.node.is_empty() && status.provider_id.is_empty() {
        return Some((Reason::NoNode, "the Machine never had a Node"));
    }
    if machine.annotations().contains_key(capi::EXCLUDE_DRAIN) {
        return Some((
            Reason::Excluded,
            "the Machine is annotated to exclude draining",
        ));
    }
    let is_kubeadm_member = machine.is_control_plane()
        && machine
            .owner_references()
            .iter()
            .any(|owner| owner.kind == "KubeadmControlPlane");
    if is_kubeadm_member && !machine.annotations().contains_key(capi::KCP_HOOK) {
        return Some((
            Reason::EtcdMemberRemoved,
            "the Machine has left etcd, so its kubelet cannot follow a drain",
        ));
    }
    if view.infrastructure.is_deleting() || view.infrastructure.is_missing() {
        return Some((
            Reason::InfrastructureGone,
            "the Machine's infrastructure is already gone or going",
        ));
    }
    let progress = &machine.status.deletion;
    if let (Some(start), Some(limit)) = (progress.node_drain_start_time, machine.drain_timeout())
        && time::elapsed(start, now) >= limit
    {
        return Some((
            Reason::DrainTimeout,
            "Cluster API's own drain has timed out",
        ));
    }
    if progress.wait_for_pre_terminate_hook_start_time.is_some()
        || machine.deletion_stage() > DeletionStage::VolumeDetach
    {
        return Some((Reason::ClusterApiMovedOn, "Cluster API is past the drain"));
    }
    None
}
