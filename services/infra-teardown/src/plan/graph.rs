//! Builds the dependency graph: what must be deleted before what.
//!
//! One resource *holds* another if it has to go first, as an interface holds its subnet. The graph has kept and foreign
//! resources too, so that a plan can name what is in the way. A security group's rule holds the group that it names
//! only if offramp may not revoke the rule.

use std::collections::HashMap;

use super::{GraphNode, Judge};
use crate::inventory::{Inventory, Kind, Resource};

pub(super) fn build(inventory: &Inventory, judge: &Judge) -> Vec<GraphNode> {
    let node = |resource: &Resource| GraphNode {
        resource: resource.clone(),
        verdict: judge.verdict(resource),
        held_by: Vec::new(),
        referrers: Vec::new(),
        is_ready: false,
    };
    let mut nodes: Vec<GraphNode> = inventory
        .resources
        .iter()
        .filter(|resource| judge.is_relevant(resource))
        .map(node)
        .collect();
    let (edges, referrers) = Edges::among(&nodes, judge);
    for (held, holder) in edges {
        nodes[held].held_by.push(holder);
    }
    for (group, referrer) in referrers {
        nodes[group].referrers.push(referrer);
    }
    for node in &mut nodes {
        node.held_by.sort_unstable();
        node.held_by.dedup();
        node.referrers.dedup();
    }
    nodes
}

/// The held node, then its holder.
type Edge = (usize, usize);

struct Edges<'a> {
    index: HashMap<&'a str, usize>,
    found: Vec<Edge>,
}

impl<'a> Edges<'a> {
    /// Returns the edges, and the revocable rules as pairs: the node of the named group, and the id of the group that
    /// has the rule.
    fn among(nodes: &'a [GraphNode], judge: &Judge) -> (Vec<Edge>, Vec<(usize, String)>) {
        let mut edges = Self {
            index: nodes
                .iter()
                .enumerate()
                .map(|(at, node)| (node.resource.id.as_str(), at))
                .collect(),
            found: Vec::new(),
        };
        let gateways: Vec<_> = nodes
            .iter()
            .map(|node| &node.resource)
            .filter(|it| it.kind == Kind::InternetGateway && !it.vpc.is_empty())
            .collect();
        let mut referrers = Vec::new();
        for node in nodes {
            let resource = &node.resource;
            let id = resource.id.as_str();
            match resource.kind {
                Kind::RouteTable | Kind::NetworkAcl if resource.is_default => {}
                Kind::RouteTable | Kind::NetworkAcl => resource
                    .subnets
                    .iter()
                    .for_each(|subnet| edges.add(id, subnet)),
                Kind::TargetGroup => resource
                    .load_balancers
                    .iter()
                    .for_each(|balancer| edges.add(id, balancer)),
                Kind::EndpointService => resource
                    .load_balancers
                    .iter()
                    .for_each(|balancer| edges.add(balancer, id)),
                Kind::ElasticIp => resource
                    .interfaces
                    .iter()
                    .for_each(|interface| edges.add(id, interface)),
                _ => resource
                    .subnets
                    .iter()
                    .chain(&resource.groups)
                    .for_each(|used| edges.add(used, id)),
            }
            let parent = match resource.kind {
                Kind::NetworkInterface => judge.parent_of(resource),
                Kind::Volume => judge.holder_of(resource),
                _ => None,
            };
            if let Some(parent) = parent {
                edges.add(id, &parent.id);
            }
            // AWS does not detach an internet gateway while the VPC has public addresses.
            if resource.interface.is_public || resource.kind == Kind::NatGateway {
                gateways
                    .iter()
                    .for_each(|gateway| edges.add(&gateway.id, id));
            }
            // Rules in owned groups are revoked, which is what untangles groups that name each other.
            for rule in resource.rules.iter().filter(|rule| rule.group != id) {
                let Some(&named) = edges.index.get(rule.group.as_str()) else {
                    continue;
                };
                if Judge::may_revoke(&node.verdict, rule, &nodes[named].verdict) {
                    referrers.push((named, id.to_owned()));
                } else {
                    edges.add(&rule.group, id);
                }
            }
            if blocks_vpc(node) {
                edges.add(&resource.vpc, id);
            }
        }
        (edges.found, referrers)
    }

    /// Does nothing unless both ids are in the graph.
    fn add(&mut self, held: &str, holder: &str) {
        self.found.extend(
            self.index
                .get(held)
                .copied()
                .zip(self.index.get(holder).copied()),
        );
    }
}

/// Whether the node holds the VPC directly. What sits in a subnet holds it through that subnet instead. AWS lets a VPC
/// go before its target groups, but those that offramp deletes are made to go first.
fn blocks_vpc(node: &GraphNode) -> bool {
    let resource = &node.resource;
    match resource.kind {
        Kind::Vpc => false,
        Kind::TargetGroup => node.verdict.is_deleted_by_offramp(),
        Kind::RouteTable | Kind::NetworkAcl | Kind::SecurityGroup => !resource.is_default,
        _ => resource.subnets.is_empty(),
    }
}
