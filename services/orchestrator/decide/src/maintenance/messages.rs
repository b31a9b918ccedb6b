//! What goes into a maintenance, and what comes out.

use std::collections::BTreeSet;
use std::time::Duration;

use offramp::drain::v1::{
    DrainOptions, Hold, HoldStage, ListNodesRequest, ListNodesResponse, MarkNodeRequest,
    MarkNodeResponse, NodeSelection, PreviewDrainRequest, PreviewDrainResponse, RemovedPod,
    RestoreNodesRequest, RestoreNodesResponse, SurgedPod,
};
use offramp::{Blocker, ClusterRef, Failure, ObjectRef};
use offramp_kinds::kubectl;
use offramp_kinds::marks::pace::Limit;
use offramp_kinds::records::MaintenanceStatus;

use crate::node_drain::{self, DrainCall};

/// What is asked for.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The name of its holds.
    pub name: String,
    /// What a blocker that is about no Node names.
    pub subject: ObjectRef,
    /// Stands for what is done to each Node. If it is empty, a Node is done whatever an earlier run of this name did to it.
    pub task: String,
    /// Tells this run of `maintain` from others. Empty for a NodeMaintenance.
    pub runner: String,
    /// Stands for the Nodes or the selector that `maintain` was given. Empty for a NodeMaintenance.
    pub scope: String,
    pub cluster: Option<ClusterRef>,
    pub selection: NodeSelection,
    pub limit: Limit,
    pub until_rebooted: bool,
    pub has_command: bool,
    pub options: DrainOptions,
    pub load_balancer_wait: Duration,
    /// These were deleted while they were out, and are not waited for.
    pub gone_nodes: Vec<String>,
}

impl Spec {
    /// `kubectl offramp restore`, for this request's cluster.
    pub fn restore_command(&self, what: &[&str]) -> String {
        let cluster = self.cluster.as_ref().map(ToString::to_string);
        let cluster = cluster.iter().flat_map(|it| ["--cluster", it]);
        kubectl::command(&Vec::from_iter(
            ["offramp", "restore"]
                .into_iter()
                .chain(what.iter().copied())
                .chain(cluster),
        ))
    }

    /// NAMESPACE/NAME, or empty if the Nodes are not reached through a Cluster.
    pub fn cluster_name(&self) -> String {
        self.cluster
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default()
    }

    pub fn is_same_task(&self, hold: &Hold) -> bool {
        self.task.is_empty() || self.task == hold.task
    }

    /// Another run of this name has started a command, and has not said how it ended.
    pub(super) fn is_others_command(&self, hold: &Hold) -> bool {
        hold.stage() == HoldStage::Running && hold.runner != self.runner
    }

    /// With neither a command nor a reboot to wait for, a Node stays out until somebody restores it.
    pub(super) fn is_until_released(&self) -> bool {
        !self.has_command && !self.until_rebooted
    }

    pub(super) fn is_object(&self) -> bool {
        self.runner.is_empty()
    }
}

/// What the owner wants now. Under `Pause` and `Stop`, a Node that has had its maintenance still comes back.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Goal {
    #[default]
    Run,
    /// Suspend the drains, and start nothing.
    Pause,
    /// The same for an owner that is about to exit, so the drains' surges are ended.
    Stop,
    /// Give every Node back, and clear the holds.
    End,
}

#[derive(Default)]
pub struct Situation<'a> {
    pub goal: Goal,
    /// While there is one, such as a closed window, no further Node is taken out.
    pub obstacles: Vec<Blocker>,
    /// The Nodes that have a slot in their Cluster's queue. None if there is no such queue.
    pub granted: Option<BTreeSet<String>>,
    /// The status that a later run would resume from. None for an owner that stores none.
    pub saved: Option<&'a MaintenanceStatus>,
}

/// Each lane has at most one call under way. The strings are Nodes' names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Pool,
    Mark(String),
    Drain(String),
    Command(String),
}

#[derive(Debug)]
pub enum Action {
    Call(Lane, Call),
    /// Drop the lane's call. It gets no answer.
    Cancel(Lane),
}

#[derive(Debug)]
pub enum Call {
    List(ListNodesRequest),
    Restore(RestoreNodesRequest),
    Mark(Box<MarkNodeRequest>),
    Preview(Box<PreviewDrainRequest>),
    Drain(DrainCall),
    /// Run the user's command for this Node.
    Command {
        node: String,
        uid: String,
    },
}

#[derive(Debug)]
pub enum Answer {
    Listed(Result<ListNodesResponse, Failure>),
    Restored(Result<RestoreNodesResponse, Failure>),
    Marked(Result<Box<MarkNodeResponse>, Failure>),
    Previewed(Result<Box<PreviewDrainResponse>, Failure>),
    Drain(node_drain::Answer),
    /// The error says how it ended.
    CommandEnded(Result<(), String>),
}

/// Something for the owner to report. No decision depends on that.
#[derive(Debug)]
pub enum News {
    /// The request's hold on a Node has another stage, by whoever's hand.
    Stage {
        node: String,
        before: Box<Hold>,
        after: Box<Hold>,
    },
    /// The Node has rebooted and its command hangs, so that call is cancelled.
    CommandHangs { node: String },
    /// A pod is about to be denied its budget or its grace period.
    Forcing { node: String, pod: RemovedPod },
    /// A pod was to surge and did not, or was not withdrawn although requests to it may fail.
    Exposed { node: String, pod: Box<SurgedPod> },
}
