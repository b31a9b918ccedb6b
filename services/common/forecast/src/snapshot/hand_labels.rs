//! The labels that a person has put on a Node, and that a Node which replaces it will therefore lack.

use k8s_openapi::api::core::v1::Node;
use offramp_kinds::Decoded;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

use super::{Snapshot, bytes_of};

/// How the names of the field managers of interactive tools begin. The last two are Lens and a browser's console.
const TOOLS: [&str; 4] = ["kubectl", "k9s", "node-fetch", "Mozilla"];

/// A Node, and what its `managedFields` say about its labels.
pub struct ListedNode {
    pub node: Decoded<Node>,
    labels_set_by_hand: Vec<String>,
}

impl<'de> Deserialize<'de> for ListedNode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let node = Value::deserialize(deserializer)?;
        let entries = node["metadata"]["managedFields"].as_array();
        let (by_hand, by_programs): (Vec<_>, Vec<_>) =
            entries.into_iter().flatten().partition(|entry| {
                let manager = entry["manager"].as_str().unwrap_or_default();
                TOOLS.iter().any(|tool| manager.starts_with(tool))
            });
        let mut labels_set_by_hand: Vec<_> = labels_of(&by_hand).map(str::to_owned).collect();
        // A label that a program also applies comes back by itself.
        labels_set_by_hand.retain(|key| labels_of(&by_programs).all(|other| other != key));
        Ok(Self {
            labels_set_by_hand,
            node: Decoded::deserialize(node).map_err(D::Error::custom)?,
        })
    }
}

fn labels_of<'a>(entries: &'a [&Value]) -> impl Iterator<Item = &'a str> {
    let labels = entries
        .iter()
        .filter_map(|it| it["fieldsV1"]["f:metadata"]["f:labels"].as_object());
    labels.flatten().filter_map(|it| it.0.strip_prefix("f:"))
}

impl Snapshot {
    pub fn add_listed_node(&mut self, listed: ListedNode) {
        self.add_node(listed.node.object);
        let labels = listed.labels_set_by_hand;
        if let Some(node) = self.nodes.last_mut().filter(|_| !labels.is_empty()) {
            self.bytes += bytes_of(&labels);
            node.labels_set_by_hand = labels;
        }
    }
}
