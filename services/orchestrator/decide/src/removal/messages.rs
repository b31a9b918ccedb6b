//! What goes into a removal's step, and what comes out.

use std::time::Duration;

use offramp::Failure;
use offramp::drain::v1::{
    HoldStage, ListNodesRequest, ListNodesResponse, MarkNodeRequest, PreviewDrainRequest,
    PreviewDrainResponse,
};
use offramp::infra_teardown::v1::{ListInstanceTargetsRequest, ListInstanceTargetsResponse};
use offramp::node_deletion::v1::{DeleteNodeRequest, DeleteNodeResponse};
use offramp_kinds::marks::{Annotations, Pin};
use offramp_kinds::records::{MachineRemovalSpec, RemovalStatus};

use super::View;
use crate::node_drain::{Answer, DrainCall};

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
    NodesListed(Result<ListNodesResponse, Failure>),
    NodeMarked(Result<(), Failure>),
    DrainAnswered(Answer),
    TargetsListed(Result<ListInstanceTargetsResponse, Failure>),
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
    Preview(Box<PreviewDrainRequest>),
    ListNodes(ListNodesRequest),
    MarkNode(Box<MarkNodeRequest>),
    Drain(DrainCall),
    ListTargets(ListInstanceTargetsRequest),
    DeleteNode {
        request: Box<DeleteNodeRequest>,
        /// First ask the cloud whether the instance is terminated, and if so set the request's `confirmed`.
        seek_proof: bool,
    },
}

impl Call {
    pub fn deadline(&self) -> Duration {
        match self {
            // Longer than a read may take, so that drain itself says when the workload API is silent.
            Self::Preview(_) | Self::ListNodes(_) => Duration::from_secs(20),
            // A queued Node is not looked at meanwhile, so steering does not wait out a webhook.
            Self::MarkNode(request)
                if request
                    .hold
                    .as_ref()
                    .is_some_and(|it| it.stage() == HoldStage::Waiting) =>
            {
                Duration::from_secs(10)
            }
            Self::MarkNode(_) => Duration::from_secs(45),
            Self::Drain(call) => call.deadline(),
            // The reading goes on after the call, and the next call finds it.
            Self::ListTargets(_) => Duration::from_secs(8),
            // The Node, its pods and its attachments go one after the other, and each may wait for a webhook.
            Self::DeleteNode { .. } => Duration::from_secs(120),
        }
    }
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
