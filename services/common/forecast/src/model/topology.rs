//! Zones, hosts and other domains that pods are spread over.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::NodeId;
use crate::snapshot::Node;

/// The Nodes that share a value of one label are a domain.
#[derive(Default)]
pub(crate) struct Topology {
    /// By Node.
    pub domain_of: Vec<Option<usize>>,
    /// By domain.
    pub nodes_in: Vec<Vec<NodeId>>,
}

impl Topology {
    pub(super) fn new(key: &str, nodes: &[Cow<Node>]) -> Self {
        let mut topology = Self::default();
        let mut domains = HashMap::new();
        for (id, node) in nodes.iter().enumerate() {
            let domain = node.labels.get(key).map(|value| {
                *domains.entry(value).or_insert_with(|| {
                    topology.nodes_in.push(Vec::new());
                    topology.nodes_in.len() - 1
                })
            });
            if let Some(domain) = domain {
                topology.nodes_in[domain].push(id);
            }
            topology.domain_of.push(domain);
        }
        topology
    }
}
