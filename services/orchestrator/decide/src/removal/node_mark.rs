//! A removal's hold on its Node. The stage `Waiting` *steers*: its soft taint keeps the pods that other drains move off a
//! Node that is queued. `Draining` takes the Node out ahead of its Machine's deletion, in a way that can be undone.
//!
//! Nothing of this is recorded. Each write is safe to repeat, so a new leader makes it again.

use offramp::Failure;
use offramp::drain::v1::{Hold, HoldStage, MarkNodeRequest};
use offramp_kinds::marks::maintenance::REMOVAL_REQUEST;
use offramp_kinds::records::RemovalStatus;

use super::{Call, Facts};

#[derive(Default)]
pub(super) struct NodeMark {
    /// The stage that the Node is known to have. `Unspecified` is no hold.
    written: Option<HoldStage>,
    /// Steering only saves moves, so a write that has failed is not repeated until the Node has been read again.
    has_failed: bool,
}

impl NodeMark {
    pub(super) fn is(&self, stage: HoldStage) -> bool {
        self.written == Some(stage)
    }

    pub(super) fn forget(&mut self) {
        self.written = None;
    }

    pub(super) fn wants_to_steer(&self, status: &RemovalStatus) -> bool {
        let has_no_hold = matches!(self.written, None | Some(HoldStage::Unspecified));
        has_no_hold && !self.has_failed && has_node(status)
    }

    /// Somebody has kept the instance of a Machine that is gone, and its Node may be used again.
    pub(super) fn wants_to_stop_steering(&self, facts: &Facts, status: &RemovalStatus) -> bool {
        let is_node_kept = facts.view.machine.is_none() && status.instance_gone_time.is_none();
        self.is(HoldStage::Waiting) && !self.has_failed && is_node_kept
    }

    pub(super) fn node_was_read(&mut self, api_reached: bool) {
        self.has_failed &= !api_reached;
    }

    /// Returns the failure, unless it leaves nothing to do.
    pub(super) fn answered(
        &mut self,
        stage: HoldStage,
        result: Result<(), Failure>,
    ) -> Option<Failure> {
        let failure = result
            .err()
            .filter(|it| stage == HoldStage::Draining || !it.is_node_gone());
        self.has_failed = failure.is_some();
        if !self.has_failed {
            self.written = Some(stage);
        }
        failure
    }
}

pub(super) fn has_node(status: &RemovalStatus) -> bool {
    !status.node.is_empty() && !status.provider_id.is_empty()
}

pub(super) fn call(stage: HoldStage, facts: &Facts, status: &RemovalStatus) -> Call {
    let hold = Hold {
        stage: stage.into(),
        // Whoever gives the Node back then ends its surges too.
        mid_drain: stage == HoldStage::Draining,
        ..Hold::default()
    };
    Call::MarkNode(Box::new(MarkNodeRequest {
        cluster: Some(facts.spec.cluster_ref()),
        node: status.node.clone(),
        version: 0,
        provider_id: status.provider_id.clone(),
        request: REMOVAL_REQUEST.to_owned(),
        hold: Some(hold),
    }))
}
