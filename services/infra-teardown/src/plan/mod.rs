//! From an inventory to a dependency graph in which each resource is owned, kept or foreign. It does no I/O.
//!
//! - An *owned* resource is proven to be the cluster's, and is to be deleted. A *kept* one may be the cluster's, but
//!   has a reason to stay. Everything else is *foreign*.
//! - A *maker* is a program that creates AWS resources. Its *marks* are the tags, names and descriptions that it
//!   leaves.
//! - A *tenant* is something that lives in the VPC and is not proven to be the cluster's, such as a database.
//! - A *hold* stops deletions that the graph alone would allow.
//! - A *link* records that an Elastic IP or an internet gateway was part of the VPC. Once it is detached, AWS no longer
//!   shows that. For a VPC that was typed, one more link records its account and region.

mod aws_cli;
mod blockers;
mod chains;
mod classify;
pub(crate) mod cleanups;
mod eks;
mod graph;
mod holds;
mod interfaces;
mod keep;
mod losses;
mod makers;
pub(crate) mod names;
pub(crate) mod tags;
mod targets;
#[cfg(test)]
mod tests;
mod verdict;
mod volumes;

use std::collections::BTreeSet;

pub(crate) use classify::Judge;
use offramp::infra_teardown::v1::{Cleanup, CloudResource, Scope, TeardownOptions};
use offramp::{Blocker, ObjectRef};
use offramp_kinds::records::NotedVolumes;
use verdict::{Actor, Verdict};

use self::holds::Holds;
use crate::inventory::{Inventory, Kind, Resource};

/// All that a plan depends on besides the inventory: what the request asks for, and what Kubernetes says.
#[derive(Clone, Debug, Default)]
pub(crate) struct Terms {
    pub scope: Scope,
    pub options: TeardownOptions,
    pub network: Network,
    /// None without a Cluster, and once the provider's object is gone.
    pub provider: Option<Provider>,
    /// Kinds whose garbage collection the Cluster has opted out of.
    pub spared: BTreeSet<Kind>,
    /// The ids that the caller has on record as part of this VPC.
    pub links: BTreeSet<String>,
    /// A reason, found in Kubernetes, why nothing may be deleted.
    pub hold: Option<Blocker>,
    /// AWS has had its time to delete the interfaces that it detached.
    pub has_waited_for_aws: bool,
    /// The reclaim policies in the Cluster's record. None if they were never read.
    pub noted_volumes: Option<NotedVolumes>,
    /// The ids of the volumes that the request asks to delete.
    pub named_volumes: BTreeSet<String>,
}

impl Terms {
    /// The volumes that matter even if they have no tag.
    pub(crate) fn volume_ids(&self) -> BTreeSet<String> {
        let noted = self.noted_volumes.iter().flat_map(NotedVolumes::ids);
        noted.chain(&self.named_volumes).cloned().collect()
    }

    pub(crate) fn is_only_for_volumes(&self) -> bool {
        self.scope.vpc_id.is_empty() && !self.named_volumes.is_empty()
    }
}

/// How far the AWS provider has come with its AWSCluster or AWSManagedControlPlane.
#[derive(Clone, Debug)]
pub(crate) struct Provider {
    pub object: ObjectRef,
    pub is_deleting: bool,
    /// Its conditions say that it has finished with the machines and begun to delete the network.
    pub has_signalled: bool,
}

/// Who removes the VPC and its network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Network {
    /// The provider is at work, and deletes what it made.
    LeaveToProvider,
    /// Nobody does: the request names a Cluster whose provider's object is gone.
    #[default]
    Keep,
    /// offramp does: the request names the VPC itself.
    Delete,
}

/// One resource in the dependency graph.
#[derive(Debug)]
pub(crate) struct GraphNode {
    pub resource: Resource,
    pub verdict: Verdict,
    /// The nodes that must go first, as indices into the plan's `nodes`.
    pub held_by: Vec<usize>,
    /// For a security group: the ids of the groups that name it in a rule that offramp may revoke.
    pub referrers: Vec<String>,
    /// offramp may delete it now.
    pub is_ready: bool,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub nodes: Vec<GraphNode>,
    pub blockers: Vec<Blocker>,
    /// Foreign things that live in the VPC, if that is the cluster's.
    pub tenants: Vec<ObjectRef>,
    /// Ids whose tie to the VPC shows now, and will not once they are detached.
    pub links: BTreeSet<String>,
    /// Every listing succeeded.
    pub is_complete: bool,
    pub provider_is_past_machines: bool,
    pub may_be_alive: bool,
    pub names_in_vpc: Vec<String>,
    /// Filled in by whoever knows that the cluster is dead.
    pub cleanups: Vec<Cleanup>,
    /// For judging a resource again, just before it is deleted.
    pub judge: Judge,
}

pub(crate) fn plan(inventory: &Inventory, terms: &Terms) -> Plan {
    let judge = Judge::new(inventory, terms);
    let mut nodes = graph::build(inventory, &judge);
    explain_trust(&mut nodes, inventory, terms);
    let holds = Holds::find(&nodes, inventory, &judge);
    for node in &mut nodes {
        node.is_ready = node.verdict.is_deleted_by_offramp()
            && node.held_by.is_empty()
            && !node.resource.is_being_deleted()
            && judge.awaited_target(&node.resource).is_none()
            && !holds.forbid_deleting(&node.resource);
    }
    let detachable = nodes
        .iter()
        .filter(|node| judge.shows_link(&node.resource) && !node.verdict.is_foreign());
    let names = names::names_in_vpc(inventory).into_iter();
    Plan {
        links: detachable.map(|node| node.resource.id.clone()).collect(),
        blockers: blockers::find(&nodes, inventory, &judge, &holds),
        is_complete: inventory.unlisted.is_empty(),
        provider_is_past_machines: holds.provider_is_past_machines,
        may_be_alive: holds.may_be_alive,
        cleanups: Vec::new(),
        names_in_vpc: names.map(str::to_owned).collect(),
        tenants: match judge.owns_vpc || judge.provider_deletes_vpc {
            true => holds.tenants,
            false => Vec::new(),
        },
        nodes,
        judge,
    }
}

/// Says of each resource what `trust-cluster-tags` would do to it, by judging everything again with that opt-in.
fn explain_trust(nodes: &mut [GraphNode], inventory: &Inventory, terms: &Terms) {
    if !nodes.iter().any(|node| node.verdict.is_only_tagged) {
        return;
    }
    let mut trusting = terms.clone();
    trusting.options.trust_cluster_tags = true;
    let judge = Judge::new(inventory, &trusting);
    for node in nodes.iter_mut().filter(|node| !node.verdict.is_owned()) {
        let trusted = judge.verdict(&node.resource);
        let verdict = &mut node.verdict;
        if trusted.is_owned() {
            verdict.evidence += "; the opt-in trust-cluster-tags would delete it";
            verdict.remedy = match verdict.remedy.as_str() {
                "" => "opt in with trust-cluster-tags".to_owned(),
                remedy => format!("{remedy}, or opt in with trust-cluster-tags"),
            };
        } else if verdict.is_only_tagged && trusted.actor != Actor::Aws {
            verdict.evidence += "; trust-cluster-tags alone would not delete it";
            if trusted.remedy.contains("opt in") {
                verdict.remedy = format!("{} and trust-cluster-tags", trusted.remedy);
            }
        }
    }
}

impl Plan {
    pub(crate) fn has_vpc(&self) -> bool {
        self.judge.vpc.is_some()
    }

    /// The cluster's own, without the defaults that every VPC has.
    pub(crate) fn own_nodes(&self) -> impl Iterator<Item = &GraphNode> {
        self.nodes
            .iter()
            .filter(|node| !node.verdict.is_foreign() && !node.resource.is_default)
    }

    pub(crate) fn describe(&self, node: &GraphNode) -> CloudResource {
        let holders = node.held_by.iter().filter_map(|at| self.nodes.get(*at));
        let maker = node.verdict.maker.map(|maker| maker.name);
        CloudResource {
            kind: node.resource.kind.name().to_owned(),
            id: node.resource.id.clone(),
            class: node.verdict.class.into(),
            evidence: node.verdict.evidence.clone(),
            held_by: holders.map(|holder| holder.resource.id.clone()).collect(),
            maker: maker.unwrap_or_default().to_owned(),
            lost_with_it: losses::lost_with(node),
            costs_money: node.resource.costs_money(),
        }
    }
}
