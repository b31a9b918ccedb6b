//! Nodes that once had a Machine and have none now.

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt, api::ListParams};
use offramp::Failure;
use offramp::node_deletion::v1::{ListOrphanNodesRequest, ListOrphanNodesResponse, OrphanNode};
use offramp_clusters::{Workloads, ask, ask_management};
use offramp_kinds::Decoded;
use offramp_kinds::capi::{MACHINE_ANNOTATION, Machine};
use offramp_kinds::node::NodeExt;

pub(crate) async fn list(
    workloads: &Workloads,
    request: ListOrphanNodesRequest,
) -> Result<ListOrphanNodesResponse, Failure> {
    let cluster = request
        .cluster
        .ok_or_else(|| Failure::invalid("name a Cluster: only a Cluster has Machines"))?;
    let workload = workloads.resolve(Some(&cluster)).await?.workload;
    let everything = ListParams::default();
    // Nodes first: a Machine is older than its Node, so a new pair cannot look like an orphan.
    let nodes = ask(
        "listing Nodes",
        Api::<Node>::all(workload.client.clone()).list(&everything),
    )
    .await?
    .items;
    let in_namespace =
        Api::<Decoded<Machine>>::namespaced(workloads.management().clone(), &cluster.namespace);
    let mut machines = ask_management("listing Machines", in_namespace.list(&everything))
        .await?
        .items;
    // One that cannot be decoded may be this Cluster's, and then still claims its Node by name.
    machines.retain(|machine| machine.error.is_some() || machine.spec.cluster_name == cluster.name);
    Ok(ListOrphanNodesResponse {
        nodes: nodes
            .iter()
            .filter_map(|node| orphan(node, &machines))
            .collect(),
    })
}

fn orphan(node: &Node, machines: &[Decoded<Machine>]) -> Option<OrphanNode> {
    let former = node.annotations().get(MACHINE_ANNOTATION)?;
    let claims_it = |machine: &Decoded<Machine>| match machine.spec.provider_id.as_str() {
        "" => machine.name_any() == *former,
        provider_id => provider_id == node.provider_id(),
    };
    (!machines.iter().any(claims_it)).then(|| OrphanNode {
        name: node.name_any(),
        provider_id: node.provider_id().to_owned(),
        machine: former.clone(),
        ready: node.is_ready(),
    })
}
