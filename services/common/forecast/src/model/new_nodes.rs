//! The Nodes that a rollout would add.

use std::collections::{BTreeMap, BTreeSet};

use crate::NodeId;
use crate::snapshot::Node;

const HOSTNAME: &str = "kubernetes.io/hostname";
/// Taints that tell of a Node's state rather than its purpose, so that a new Node would not have them.
const TRANSIENT_TAINT_PREFIXES: [&str; 5] = [
    "node.kubernetes.io/",
    "node.cluster.x-k8s.io/",
    "node.cloudprovider.kubernetes.io/",
    "ToBeDeletedByClusterAutoscaler",
    "DeletionCandidateOfClusterAutoscaler",
];

/// The keys of the labels that a pool's new Nodes will lack: those that a person has set, and those that only some of
/// its Nodes have, since all are made from one template.
pub(super) fn labels_not_inherited(pool: &[&Node]) -> BTreeSet<String> {
    let mut inherited = BTreeMap::<&String, usize>::new();
    for node in pool {
        for key in node.labels.keys() {
            *inherited.entry(key).or_default() +=
                usize::from(!node.labels_set_by_hand.contains(key));
        }
    }
    inherited.retain(|_, nodes| *nodes < pool.len());
    inherited.into_keys().cloned().collect()
}

pub(super) fn new_node_like(template: &Node, id: NodeId, lost_labels: &BTreeSet<String>) -> Node {
    // No real Node has a space in its name.
    let name = format!("new Node {id}");
    let mut node = template.clone();
    node.labels.retain(|key, _| !lost_labels.contains(key));
    node.labels.insert(HOSTNAME.to_owned(), name.clone());
    // Local storage drivers label each Node with its own name, and tie volumes to that.
    for value in node
        .labels
        .values_mut()
        .filter(|value| **value == template.name)
    {
        value.clone_from(&name);
    }
    node.taints.retain(|taint| {
        !TRANSIENT_TAINT_PREFIXES
            .iter()
            .any(|prefix| taint.key.starts_with(prefix))
    });
    Node {
        name,
        takes_pods: true,
        is_ready: true,
        is_unreachable: false,
        ..node
    }
}
