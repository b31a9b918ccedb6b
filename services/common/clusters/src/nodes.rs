//! Reads a Node and its pods. A new instance can reuse a Node's name, so a Node is identified by its providerID.

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, ResourceExt, api::ListParams};
use offramp::{ErrorReason, Failure, text};
use offramp_kinds::node::NodeExt;

use crate::request;

/// The Node called `name`, or with an empty name the one that has `provider_id`.
/// Unless `provider_id` is empty, the Node's whole providerID must equal it.
pub async fn find_node(
    client: &Client,
    name: &str,
    provider_id: &str,
) -> Result<Option<Node>, Failure> {
    let nodes = Api::<Node>::all(client.clone());
    if name.is_empty() {
        let mut found = request("listing Nodes", nodes.list(&ListParams::default()))
            .await?
            .items;
        found.retain(|node| !provider_id.is_empty() && node.provider_id() == provider_id);
        if found.len() > 1 {
            let names = text::capped_list(&found.iter().map(Node::name_any).collect::<Vec<_>>(), 3);
            return Err(target_mismatch(format!(
                "the Nodes {names} all have the providerID {provider_id:?}"
            )));
        }
        return Ok(found.pop());
    }
    match request(&format!("reading Node {name}"), nodes.get_opt(name)).await? {
        Some(node) if !provider_id.is_empty() && node.provider_id() != provider_id => {
            Err(target_mismatch(format!(
                "Node {name} has the providerID {:?}, not {provider_id:?}",
                node.provider_id()
            )))
        }
        node => Ok(node),
    }
}

/// Read from the API server itself, not from a cache.
pub async fn pods_on(client: &Client, node: &str) -> Result<Vec<Pod>, Failure> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    Ok(request(
        "listing the Node's pods",
        Api::<Pod>::all(client.clone()).list(&on_node),
    )
    .await?
    .items)
}

pub fn target_mismatch(message: String) -> Failure {
    Failure::new(ErrorReason::TargetMismatch, message)
        .with_remedy("Nothing was changed. Compare spec.providerID of the Node and its Machine.")
}
