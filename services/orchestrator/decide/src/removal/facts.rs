//! What a removal's parts read, and none of them changes.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use offramp::drain::v1::DrainTarget;
use offramp::{MachineRef, ObjectRef};
use offramp_kinds::Decoded;
use offramp_kinds::capi::{self, Cluster, DeletionStage, Machine, MachineDeployment};
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::node::LONGEST_FLAP;
use offramp_kinds::records::{MachineRemovalSpec, RemovalStatus};

use crate::queue::Turn;
use crate::rollout::{Margin, Verdict};
use crate::{Clock, Lookup};

pub(super) struct Facts {
    pub spec: MachineRemovalSpec,
    pub view: View,
    pub clock: Clock,
}

impl Facts {
    pub(super) fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub(super) fn stamp(&self) -> MicroTime {
        MicroTime(self.now())
    }

    pub(super) fn machine_ref(&self) -> ObjectRef {
        ObjectRef::new("Machine", &self.spec.namespace, &self.spec.machine)
    }

    pub(super) fn machine_identity(&self) -> MachineRef {
        MachineRef {
            name: self.spec.machine.clone(),
            uid: self.spec.machine_uid.clone(),
        }
    }

    pub(super) fn target(&self, status: &RemovalStatus) -> DrainTarget {
        DrainTarget {
            cluster: Some(self.spec.cluster_ref()),
            // Drain refuses a request that names a Machine which is gone.
            machine: self.view.machine().map(|_| self.machine_identity()),
            node: status.node.clone(),
            provider_id: status.provider_id.clone(),
        }
    }

    /// Copies what the record must still know once the Machine is gone.
    pub(super) fn remember(&self, status: &mut RemovalStatus) {
        if let Some(machine) = self.view.machine() {
            remember_node(status, machine);
            // Until the handover, drain's own view of the Node is the fresher one.
            if let (Some(is_silent), Some(_)) =
                (machine.reports_node_unreachable(), status.handover)
            {
                let has_lasted = machine.node_not_ready_for(self.now()) >= LONGEST_FLAP;
                status.node_seen_dead = is_silent && (has_lasted || status.node_seen_dead);
            }
        }
        // A Machine that is deleted while it provisions never gets its providerID copied over.
        if status.provider_id.is_empty()
            && let Some(id) = self.view.infrastructure.field("/spec/providerID")
        {
            status.provider_id = id.as_str().unwrap_or_default().to_owned();
        }
        // The instance counts as gone only if Cluster API has reported that on the Machine. An infrastructure object
        // that is merely missing may have had its finalizer stripped, with the instance still running, and a cache that
        // lags cannot tell in which order things happened.
        if self.view.infrastructure_reported_gone && self.spec.mode == Mode::Manage {
            status.instance_gone_time.get_or_insert(self.stamp());
        }
    }
}

pub(super) fn remember_node(status: &mut RemovalStatus, machine: &Machine) {
    if let Some(node) = machine.node_name() {
        node.clone_into(&mut status.node);
    }
    if !machine.spec.provider_id.is_empty() {
        status.provider_id.clone_from(&machine.spec.provider_id);
    }
}

/// What the orchestrator's caches say about a removal's surroundings. It may be out of date.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub cluster: Option<Arc<Decoded<Cluster>>>,
    pub machine: Option<Arc<Decoded<Machine>>>,
    pub pool: Option<Arc<Decoded<MachineDeployment>>>,
    /// For a Machine that is not deleted: whether it may be drained ahead.
    pub verdict: Verdict,
    pub margin: Margin,
    /// The Cluster has opted in, but does not match this orchestrator's selector.
    pub in_other_shard: bool,
    /// Some version of the Machine was marked by `clusterctl move`.
    pub machine_moved: bool,
    /// In some version of the Machine, Cluster API reported that its infrastructure is gone.
    pub infrastructure_reported_gone: bool,
    pub has_live_control_plane_machine: bool,
    pub control_plane: Lookup,
    pub infrastructure: Lookup,
    /// What the Cluster's queue has just said to a removal that stands in it.
    pub turn: Turn,
}

impl View {
    pub(super) fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_ref().map(|cluster| &cluster.object)
    }

    pub(super) fn machine(&self) -> Option<&Machine> {
        self.machine.as_ref().map(|machine| &machine.object)
    }

    pub(super) fn pool(&self) -> Option<&MachineDeployment> {
        self.pool.as_ref().map(|pool| &pool.object)
    }

    pub(super) fn has_hook(&self) -> bool {
        self.has_annotation(marks::HOOK)
    }

    pub(super) fn has_other_hooks(&self) -> bool {
        self.machine()
            .is_some_and(|machine| !machine.foreign_hooks(capi::PRE_DRAIN_HOOKS).is_empty())
    }

    pub(super) fn is_moving(&self) -> bool {
        self.machine_moved || self.cluster().is_some_and(Cluster::is_moving)
    }

    pub(super) fn is_paused(&self) -> bool {
        match (self.cluster(), self.machine()) {
            (Some(cluster), Some(machine)) => machine.is_paused(cluster),
            (Some(cluster), None) => cluster.spec.paused,
            (None, _) => false,
        }
    }

    /// Whether Cluster API is done with its own drain and volume wait. None once the Machine is gone.
    pub(super) fn is_past_drain(&self) -> Option<bool> {
        Some(self.machine()?.deletion_stage() > DeletionStage::VolumeDetach)
    }

    pub(super) fn has_annotation(&self, key: &str) -> bool {
        let machine = self.machine();
        machine.is_some_and(|it| it.annotations().contains_key(key))
    }

    /// Cluster API cannot reach the workload API.
    pub(super) fn is_probe_failing(&self) -> bool {
        self.cluster().is_some_and(Cluster::is_probe_failing)
    }
}
