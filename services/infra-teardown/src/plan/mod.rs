//! From an inventory to a dependency graph in which each resource is owned, kept or foreign. Pure.

mod blockers;
mod classify;
mod graph;
mod interfaces;
mod tags;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

pub(crate) use classify::{Actor, Judge, Verdict};
use offramp::infra_teardown::v1::{CloudResource, ResourceClass, Scope, TeardownOptions};
use offramp::{Blocker, ObjectRef};
pub(crate) use tags::KUBERNETES_TAG;

use crate::inventory::{Inventory, Kind, Resource};

#[derive(Clone, Debug, Default)]
pub(crate) struct Terms {
    pub scope: Scope,
    pub options: TeardownOptions,
    pub network: Network,
    /// Kinds whose garbage collection the Cluster has opted out of.
    pub spared: BTreeSet<Kind>,
    /// The ids that the caller has on record as part of this VPC.
    pub links: BTreeSet<String>,
    /// Why nothing may be deleted.
    pub hold: Option<Blocker>,
}

/// Who removes the VPC and its network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Network {
    /// The provider is at work, and deletes what it made.
    LeaveToProvider,
    #[default]
    Keep,
    Delete,
}

#[derive(Debug)]
pub(crate) struct Node {
    pub resource: Resource,
    pub verdict: Verdict,
    /// The nodes that must go first.
    pub held_by: Vec<usize>,
    /// For a group: the owned groups whose rules name it.
    pub referrers: Vec<String>,
    /// offramp may delete it now.
    pub is_ready: bool,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub nodes: Vec<Node>,
    pub blockers: Vec<Blocker>,
    pub tenants: Vec<ObjectRef>,
    /// Ids whose tie to the VPC shows now, and will not once they are detached.
    pub links: BTreeSet<String>,
    pub is_complete: bool,
    /// For judging a resource again, just before it is deleted.
    pub judge: Judge,
}

pub(crate) fn plan(inventory: &Inventory, terms: &Terms) -> Plan {
    let judge = Judge::new(inventory, terms);
    let mut nodes = graph::build(inventory, &judge);
    let holds = blockers::Holds::find(&nodes, inventory, &judge, terms);
    for node in &mut nodes {
        let is_ours =
            node.verdict.class == ResourceClass::Owned && node.verdict.actor == Actor::Offramp;
        node.is_ready = is_ours
            && node.held_by.is_empty()
            && !node.resource.is_going()
            && !holds.stop(&node.resource);
    }
    let detachable = nodes.iter().filter(|node| {
        judge.shows_link(&node.resource) && node.verdict.class != ResourceClass::Foreign
    });
    Plan {
        links: detachable.map(|node| node.resource.id.clone()).collect(),
        tenants: holds.tenants_of_owned_vpc(&nodes),
        blockers: holds.blockers(&nodes, inventory),
        is_complete: inventory.unlisted.is_empty(),
        nodes,
        judge,
    }
}

impl Node {
    pub(crate) fn is_owned(&self) -> bool {
        self.verdict.class == ResourceClass::Owned
    }
}

impl Plan {
    pub(crate) fn resources(&self) -> Vec<CloudResource> {
        let describe = |node: &Node| CloudResource {
            kind: format!("{:?}", node.resource.kind),
            id: node.resource.id.clone(),
            class: node.verdict.class.into(),
            evidence: node.verdict.evidence.clone(),
            held_by: node
                .held_by
                .iter()
                .filter_map(|index| self.nodes.get(*index))
                .map(|holder| holder.resource.id.clone())
                .collect(),
        };
        self.nodes.iter().map(describe).collect()
    }
}
