//! What goes into a removal's step, and what comes out.

use std::sync::Arc;
use std::time::Duration;

use offramp::Failure;
use offramp::drain::v1::{
    CheckMovedPodsRequest, CheckMovedPodsResponse, DrainRequest, DrainResponse, EndSurgesRequest,
    EndSurgesResponse, PreviewDrainRequest, PreviewDrainResponse,
};
use offramp::node_deletion::v1::{DeleteNodeRequest, DeleteNodeResponse};
use offramp_kinds::Decoded;
use offramp_kinds::capi::{self, Cluster, Machine};
use offramp_kinds::marks::{self, Annotations, Pin};
use offramp_kinds::records::{MachineRemovalSpec, RemovalStatus};

use crate::Lookup;
use crate::queue::Turn;

#[derive(Debug)]
pub enum Event {
    /// Sent whenever the view changes, and when the time of [`Action::WakeIn`] has passed.
    Observed(View),
    RecordOpened(Result<Box<OpenedRecord>, String>),
    RecordSaved(Result<(), String>),
    /// Ok does not mean that the patch took effect. Only the view shows that.
    MachinePatched(Result<(), PatchError>),
    ConditionWritten(Result<(), String>),
    PreviewAnswered(Result<PreviewDrainResponse, Failure>),
    /// One message of drain's stream.
    DrainProgressed(Box<DrainResponse>),
    DrainEnded(Result<(), Failure>),
    EndSurgesAnswered(Result<EndSurgesResponse, Failure>),
    MovedPodsChecked(Result<CheckMovedPodsResponse, Failure>),
    DeleteNodeAnswered(Result<DeleteNodeResponse, Failure>),
}

/// At most one write to the record, one write to the Machine and one call are under way at a time.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Read the record, or create it. Answered by [`Event::RecordOpened`].
    OpenRecord,
    /// Replace the record's status, unless somebody else has written since. Answered by [`Event::RecordSaved`].
    SaveRecord(Box<RemovalStatus>),
    /// Patch the Machine of the last view. Answered by [`Event::MachinePatched`], after a view that
    /// shows the patch, or after waiting in vain for one.
    PatchMachine(Annotations, Pin),
    /// Set offramp's condition on the Machine, or with None remove it. Answered by [`Event::ConditionWritten`].
    WriteCondition(Option<serde_json::Value>),
    /// Answered by the event of that call. A drain also sends its progress before it ends.
    Call(Call),
    /// Drop the call under way. It gets no answer.
    CancelCall,
    /// Show the removal's status in Events and metrics.
    Report,
    WakeIn(Duration),
    Stop,
}

#[derive(Debug, PartialEq)]
pub enum Call {
    Preview {
        request: Box<PreviewDrainRequest>,
        deadline: Duration,
    },
    Drain {
        request: Box<DrainRequest>,
        deadline: Duration,
        /// First ask the cloud whether the instance is off, and if so add that proof to the request.
        seek_fencing_proof: bool,
    },
    EndSurges {
        request: Box<EndSurgesRequest>,
        deadline: Duration,
    },
    CheckMovedPods {
        request: Box<CheckMovedPodsRequest>,
        deadline: Duration,
    },
    DeleteNode {
        request: Box<DeleteNodeRequest>,
        deadline: Duration,
        /// First ask the cloud whether the instance is terminated, and if so set the request's `confirmed`.
        ask_cloud: bool,
    },
}

#[derive(Debug)]
pub struct OpenedRecord {
    pub spec: MachineRemovalSpec,
    /// Set if the record has a status that this removal is not known to have written.
    pub newer_status: Option<RemovalStatus>,
}

#[derive(Clone, Debug)]
pub struct PatchError {
    /// The server's own words.
    pub message: String,
    /// The server understood the patch and said no, so repeating it is unlikely to help.
    pub is_refusal: bool,
}

/// What the orchestrator's caches say about a removal's surroundings. It may be out of date.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub cluster: Option<Arc<Decoded<Cluster>>>,
    pub machine: Option<Arc<Decoded<Machine>>>,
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

    pub(super) fn has_hook(&self) -> bool {
        self.machine().is_some_and(marks::has_hook)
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

    /// Cluster API cannot reach the workload API.
    pub(super) fn is_probe_failing(&self) -> bool {
        self.cluster().is_some_and(Cluster::is_probe_failing)
    }
}
