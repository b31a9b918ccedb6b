//! What removals have left behind: Nodes that have lost their Machine, and pods that a surge has isolated.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt, api::ListParams};
use offramp::Failure;
use offramp::node_deletion::v1::{
    IsolatedPod, ListOrphanNodesRequest, ListOrphanNodesResponse, OrphanNode,
};
use offramp_clusters::{WorkloadCluster, WorkloadClusters, request, request_management};
use offramp_kinds::capi::{MACHINE_ANNOTATION, Machine};
use offramp_kinds::marks::surge::{self, Isolation};
use offramp_kinds::node::NodeExt;
use offramp_kinds::{Decoded, is_deleting, reference, time};

pub(crate) async fn list(
    workloads: &WorkloadClusters,
    listing: ListOrphanNodesRequest,
) -> Result<ListOrphanNodesResponse, Failure> {
    let target = workloads.resolve(listing.cluster.as_ref()).await?;
    let workload = target.workload;
    let mut isolated_pods: Vec<_> = isolated_pods(&workload)
        .await?
        .iter()
        .map(describe)
        .collect();
    let Some(cluster) = listing.cluster else {
        return Ok(ListOrphanNodesResponse {
            nodes: Vec::new(),
            isolated_pods,
        });
    };
    let everything = ListParams::default();
    // A Machine is created before its Node. So if the Nodes are listed first, the Machine of each new Node is in the
    // later list, and that Node cannot look like an orphan.
    let nodes = request(
        "listing Nodes",
        Api::<Node>::all(workload.client.clone()).list(&everything),
    )
    .await?
    .items;
    let in_namespace =
        Api::<Decoded<Machine>>::namespaced(workloads.management().clone(), &cluster.namespace);
    let mut machines = request_management("listing Machines", in_namespace.list(&everything))
        .await?
        .items;
    // A Machine that cannot be decoded may be this Cluster's. It is kept, so that it still claims its Node.
    machines.retain(|machine| machine.error.is_some() || machine.spec.cluster_name == cluster.name);
    // The Node of a deleting Machine is being drained, so an isolated pod on it is normally no leftover. One that is
    // older than the default surge timeout is listed all the same, because the hook may be holding the Machine for an
    // orchestrator that is down.
    let is_being_drained = |pod: &IsolatedPod| {
        let is_draining = |machine: &Decoded<Machine>| {
            let is_paused = target
                .cluster
                .as_ref()
                .is_some_and(|cluster| machine.is_paused(cluster));
            is_deleting(machine) && !is_paused && machine.node_name() == Some(&pod.node)
        };
        let age = pod
            .since
            .and_then(time::from_proto)
            .map(|since| time::elapsed(since, Timestamp::now()));
        age.is_some_and(|age| age <= surge::DEFAULT_TIMEOUT) && machines.iter().any(is_draining)
    };
    isolated_pods.retain(|pod| !is_being_drained(pod));
    Ok(ListOrphanNodesResponse {
        nodes: nodes
            .iter()
            .filter_map(|node| orphan(node, &machines))
            .collect(),
        isolated_pods,
    })
}

/// The isolated pods that are not being deleted.
pub async fn isolated_pods(workload: &WorkloadCluster) -> Result<Vec<Pod>, Failure> {
    // The API server's cache answers, or it would read every pod from etcd.
    let isolated = ListParams::default()
        .labels(surge::ISOLATED_SELECTOR)
        .match_any();
    let pods = request(
        "listing isolated pods",
        Api::<Pod>::all(workload.client.clone()).list(&isolated),
    )
    .await?;
    Ok(pods
        .into_iter()
        .filter(|pod| surge::is_isolated(pod) && !is_deleting(pod))
        .collect())
}

fn describe(pod: &Pod) -> IsolatedPod {
    IsolatedPod {
        pod: Some(reference(pod)),
        since: Isolation::of(pod).map(|mark| time::to_proto(mark.time)),
        node: offramp_disruption::pod::node(pod).to_owned(),
    }
}

/// A Node is an orphan if Cluster API has annotated it with a Machine's name, and no Machine claims it now. A Machine
/// claims a Node by providerID, or by that name if it has no providerID.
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
