//! What becomes of the holds when somebody other than their request gives Nodes back.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp::drain::v1::{Hold, HoldStage, NodeState};

use super::{Marks, REMOVAL_REQUEST};
use crate::time;

pub struct Restoration {
    /// These requests lose all their holds.
    pub ended: BTreeSet<String>,
    /// These keep theirs, so that they repeat no Node when they go on.
    pub unfinished: BTreeSet<String>,
}

impl Restoration {
    pub fn of_request(request: &str) -> Self {
        Self {
            ended: BTreeSet::from([request.to_owned()]),
            unfinished: BTreeSet::new(),
        }
    }

    /// A controller clears its own holds. `maintain` may never run again, so its request ends here, unless the Nodes that
    /// are not selected have something to lose: their turn, or the record that they have had their command or reboot.
    pub fn of_selected(nodes: &[NodeState]) -> Self {
        let holds = |selected| {
            nodes
                .iter()
                .filter(move |it| it.selected == selected)
                .flat_map(|it| &it.holds)
        };
        let of_controllers = holds(true).filter(|(_, hold)| hold.runner.is_empty());
        let with_more_to_lose = holds(false)
            .filter(|(_, hold)| hold.stage() < HoldStage::Settling || !hold.until_released);
        let going_on: BTreeSet<_> = of_controllers
            .chain(with_more_to_lose)
            .map(|(name, _)| name)
            .collect();
        let requests = holds(true).map(|(name, _)| name.clone());
        let (unfinished, ended) = requests.partition(|name| going_on.contains(name));
        Self { ended, unfinished }
    }

    /// First gives the Node back. That stops its drain, whose surges can then be ended.
    pub fn release(&self, marks: &mut Marks, node: &NodeState, now: Timestamp) {
        for (request, hold) in &mut marks.holds {
            // A rollout would go on counting on a Node that it has drained ahead, so only its own name ends its hold.
            let is_chosen = node.selected && request != REMOVAL_REQUEST;
            if hold.stage().is_out() && (is_chosen || self.ended.contains(request)) {
                *hold = released(hold, node, now);
            }
        }
    }

    /// Call this once the Node has no isolated pod left.
    pub fn forget(&self, marks: &mut Marks) {
        marks
            .holds
            .retain(|request, _| !self.ended.contains(request));
        for hold in marks.holds.values_mut().filter(|it| !it.stage().is_out()) {
            hold.mid_drain = false;
        }
    }
}

/// The hold of a Node that is given back, whether or not what the request waited for has happened.
pub fn released(hold: &Hold, node: &NodeState, now: Timestamp) -> Hold {
    let is_maintained =
        hold.stage().is_drained() && (hold.until_released || node.boot_id != hold.boot_id);
    Hold {
        stage: HoldStage::Settling.into(),
        stage_time: Some(time::to_proto(now)),
        skipped: !is_maintained,
        ..hold.clone()
    }
}
