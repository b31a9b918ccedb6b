//! What the stages of a Node's maintenance have in common.

use crate::drain::v1::{HoldStage, NodeState};
use crate::text;

impl HoldStage {
    /// `Draining`: the spelling in a status, in metrics and on a terminal.
    pub fn label(self) -> String {
        text::pascal_case(self.as_str_name().trim_start_matches("HOLD_STAGE_"))
    }

    /// The Node is cordoned and tainted.
    pub fn is_out(self) -> bool {
        (Self::Draining..=Self::Rebooting).contains(&self)
    }

    /// The Node has the label `offramp.dev/drained`.
    pub fn is_drained(self) -> bool {
        (Self::Drained..=Self::Rebooting).contains(&self)
    }

    /// The Node counts against a limit.
    pub fn is_active(self) -> bool {
        (Self::Claimed..=Self::Settling).contains(&self)
    }
}

impl NodeState {
    /// Some request is draining the Node.
    pub fn is_draining(&self) -> bool {
        self.holds
            .values()
            .any(|hold| hold.stage() == HoldStage::Draining)
    }

    /// `Unspecified` if the request has no hold on the Node.
    pub fn stage_of(&self, request: &str) -> HoldStage {
        self.holds
            .get(request)
            .map(|hold| hold.stage())
            .unwrap_or_default()
    }
}
