//! The cases in which Cluster API would not drain. Then neither does offramp.

use jiff::Timestamp;
use kube::ResourceExt;
use offramp_kinds::capi::{self, Cluster, DeletionStage, Machine};
use offramp_kinds::{is_deleting, records::RemovalStatus, time};

use crate::providers::Lookup;
use crate::removal::world::World;

/// A typed reason, and the words for it.
pub(super) type Why = (&'static str, &'static str);

/// Why the workload cluster is not to be touched at all.
pub(super) fn closed(world: &World, cluster: &Cluster) -> Option<Why> {
    if is_deleting(cluster) {
        Some(("ClusterDeleting", "the whole Cluster is being deleted"))
    } else if world.control_plane.is_deleting() {
        Some(("ControlPlaneDeleting", "the control plane is being deleted"))
    } else {
        (has_control_plane(world) == Some(false))
            .then_some(("NoControlPlane", "no control-plane Machine remains"))
    }
}

/// None if the control plane's object cannot be read and no Machine settles it.
pub(super) fn has_control_plane(world: &World) -> Option<bool> {
    let external = world
        .control_plane
        .field("/status/externalManagedControlPlane")
        .is_some_and(|field| field == true);
    let known = !matches!(world.control_plane, Lookup::Unknown);
    Some(external || world.has_live_control_plane_machine).filter(|has| *has || known)
}

/// The rules of every supported release together: where they differ, Cluster API applies its own after the hook.
pub(super) fn no_drain(
    world: &World,
    status: &RemovalStatus,
    cluster: &Cluster,
    machine: &Machine,
    now: Timestamp,
) -> Option<Why> {
    let kubeadm_member = machine.is_control_plane()
        && machine
            .owner_references()
            .iter()
            .any(|owner| owner.kind == "KubeadmControlPlane");
    let progress = &machine.status.deletion;
    let expired = progress
        .node_drain_start_time
        .zip(machine.drain_timeout())
        .is_some_and(|(start, limit)| time::elapsed(start, now) >= limit);
    let cases = [
        (
            status.node.is_empty() && status.provider_id.is_empty(),
            ("NoNode", "the Machine never had a Node"),
        ),
        (
            machine.annotations().contains_key(capi::EXCLUDE_DRAIN),
            ("Excluded", "the Machine is annotated to exclude draining"),
        ),
        (
            kubeadm_member && !machine.annotations().contains_key(capi::KCP_HOOK),
            (
                "EtcdMemberRemoved",
                "the Machine has left etcd, so its kubelet cannot follow a drain",
            ),
        ),
        (
            world.infrastructure.is_deleting() || matches!(world.infrastructure, Lookup::Missing),
            (
                "InfrastructureGone",
                "the Machine's infrastructure is already gone or going",
            ),
        ),
        (
            expired,
            ("DrainTimeout", "Cluster API's own drain has timed out"),
        ),
        (
            progress.wait_for_pre_terminate_hook_start_time.is_some()
                || machine.deletion_stage() > DeletionStage::VolumeDetach,
            ("ClusterApiMovedOn", "Cluster API is past the drain"),
        ),
    ];
    closed(world, cluster).or_else(|| {
        cases
            .into_iter()
            .find_map(|(applies, why)| applies.then_some(why))
    })
}
