//! Pods that the scheduler has refused before any drain begins, and that a drain may let in.

use std::collections::{BTreeMap, HashSet};

use super::Model;
use super::pods::ModelPod;
use crate::snapshot::Health;
use crate::{NodeId, PodId};

/// One play-through tries this many again while other pods move. Each try is a search of all Nodes.
const MAX_RETRIED: usize = 16;

#[derive(Default)]
pub(crate) struct Pending<'a> {
    /// By namespace: those with rules that the moves of other pods can satisfy.
    on_neighbours: BTreeMap<&'a str, Vec<PodId>>,
    /// One for each workload whose pods tolerate the cordon.
    pub past_cordons: Vec<PodId>,
}

impl<'a> Model<'a> {
    pub(super) fn index_pending(&self) -> Pending<'a> {
        let mut pending = Pending::default();
        let mut owners = HashSet::new();
        for pod in (0..self.pods.len()).filter(|pod| self.is_refused(*pod)) {
            let needs = self.needs(pod);
            let mut selections = self.selections_of(pod).iter();
            if needs.affinity.len() + needs.anti_affinity.len() + needs.spread.len() > 0
                || selections.any(|it| !self.repellers[*it].is_empty())
            {
                let namespace = self.identity(pod).namespace.as_str();
                pending
                    .on_neighbours
                    .entry(namespace)
                    .or_default()
                    .push(pod);
            }
            let owner = self.pods[pod].trimmed.owner;
            if self.tolerates_cordon(pod) && owner.is_some_and(|it| owners.insert(it)) {
                pending.past_cordons.push(pod);
            }
        }
        pending
    }

    /// Whether it has found no Node so far, and could use any that fits. A DaemonSet's pod waits for one Node only.
    pub(crate) fn is_refused(&self, pod: PodId) -> bool {
        let trimmed = self.pods[pod].trimmed;
        trimmed.health == Health::Unschedulable && !trimmed.belongs_to_node
    }

    /// Those that the moves of these Nodes' pods are likeliest to let in. Few rules look beyond their own namespace.
    pub(crate) fn pending_beside(&self, nodes: &[NodeId]) -> Vec<PodId> {
        let leavers = nodes.iter().flat_map(|node| self.leavers(*node));
        let mut seen = HashSet::new();
        leavers
            .map(|pod| self.identity(pod).namespace.as_str())
            .filter_map(|namespace| self.pending.on_neighbours.get_key_value(namespace))
            .filter(|(namespace, _)| seen.insert(*namespace))
            .flat_map(|(_, pods)| pods.iter().copied())
            .take(MAX_RETRIED)
            .collect()
    }

    /// The pod as the drain of `node` would treat it, if it came there.
    pub(crate) fn as_if_on(&self, pod: PodId, node: NodeId) -> Option<ModelPod<'a>> {
        let (trimmed, style) = (self.pods[pod].trimmed, self.styles.get(node)?);
        Some(ModelPod::new(self.snapshot, trimmed, Some(node), style))
    }
}
