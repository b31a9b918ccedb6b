//! Whether the pool's other Nodes really cover one that is to be drained ahead. To Cluster API, a Machine whose Node
//! somebody has cordoned is still available, so the Nodes themselves are read just before the drain.

use offramp::drain::v1::{ListNodesRequest, NodeSelection, NodeState};
use offramp::{Blocker, BlockerReason, text};
use offramp_kinds::marks::maintenance::REMOVAL_REQUEST;

use super::{Call, Facts};
use crate::rollout::Margin;

#[derive(Default, PartialEq)]
pub(super) enum Cover {
    #[default]
    Unknown,
    Holds,
    /// With the Nodes that are cordoned.
    Lacks(Vec<String>),
}

impl Cover {
    /// The plan has counted the Nodes that are drained ahead. A Node that is cordoned already needs no cover.
    pub(super) fn of(nodes: &[NodeState], own: &str, margin: &Margin) -> Self {
        let cordoned = nodes
            .iter()
            .filter(|it| it.selected && it.cordoned && !it.stage_of(REMOVAL_REQUEST).is_out());
        let cordoned = Vec::from_iter(cordoned.map(|it| it.name.clone()));
        match cordoned.len() <= margin.to_spare || cordoned.iter().any(|it| it == own) {
            true => Self::Holds,
            false => Self::Lacks(cordoned),
        }
    }

    pub(super) fn is_lacking(&self) -> bool {
        matches!(self, Self::Lacks(_))
    }

    pub(super) fn blocker(&self, facts: &Facts) -> Option<Blocker> {
        let Self::Lacks(cordoned) = self else {
            return None;
        };
        let message = format!(
            "the Node is not drained ahead, because the pool cannot spare it while these are cordoned: {}",
            text::capped_list(cordoned, 3)
        );
        Some(
            Blocker::passing(BlockerReason::Queued, facts.machine_ref(), message)
                .with_remedy("Wait."),
        )
    }
}

pub(super) fn call(facts: &Facts) -> Call {
    Call::ListNodes(ListNodesRequest {
        cluster: Some(facts.spec.cluster_ref()),
        selection: Some(NodeSelection {
            names: facts.view.margin.nodes.clone(),
            selector: String::new(),
        }),
        also: Vec::new(),
    })
}
