//! A Cluster whose deletion waits for its VPC, while offramp has not been asked to clear that.

use kube::api::DynamicObject;
use kube::{Api, Client};
use offramp::{Blocker, BlockerReason, ObjectRef};
use offramp_clusters::request_management;
use offramp_kinds::capa::{self, AwsCluster};
use offramp_kinds::capi::{Cluster, ProviderRef};
use offramp_kinds::marks::{self, TeardownMode};
use offramp_kinds::{is_deleting, kubectl, reference};

/// The provider's object that Cluster API is waiting for, if nothing sweeps the VPC.
fn unswept_owner(cluster: &Cluster) -> Option<&ProviderRef> {
    let is_swept = marks::teardown_mode(cluster) == Some(TeardownMode::Delete);
    capa::network_owner(cluster)
        .filter(|_| is_deleting(cluster) && !is_swept && !cluster.is_paused())
}

/// From the Cluster alone.
pub(crate) fn is_waited_for(cluster: &Cluster) -> bool {
    let waiting = match unswept_owner(cluster) {
        None => return false,
        Some(owner) if Some(owner) == cluster.spec.control_plane_ref.as_ref() => {
            "WaitingForControlPlaneDeletion"
        }
        Some(_) => "WaitingForInfrastructureDeletion",
    };
    cluster
        .condition("Deleting")
        .is_some_and(|it| it.reason == waiting)
}

pub(crate) fn remedy(cluster: &Cluster) -> String {
    let label = format!("{}={}", marks::TEARDOWN, TeardownMode::Delete.name());
    format!(
        "To see what is in the way: {}. To have offramp delete what is the cluster's: {}",
        kubectl::command(&[
            "offramp",
            "teardown",
            "--cluster",
            &cluster.to_ref().to_string()
        ]),
        kubectl::on_object("label", &reference(cluster), &["--overwrite", &label]),
    )
}

pub(super) async fn blocker(client: &Client, cluster: &Cluster) -> Option<Blocker> {
    let owner = unswept_owner(cluster)?;
    let namespace = cluster.to_ref().namespace;
    let api = Api::<DynamicObject>::namespaced_with(
        client.clone(),
        &namespace,
        &capa::api_resource(&owner.api_group, &owner.kind),
    );
    // Without the right to read it, the answer only lacks the provider's words.
    let object = request_management("reading the provider's object", api.get(&owner.name))
        .await
        .ok();
    let provider = object
        .as_ref()
        .and_then(AwsCluster::from_dynamic)
        .unwrap_or_default();
    let object = ObjectRef::new(&owner.kind, namespace, &owner.name);
    let reason = BlockerReason::WaitingForClusterApi;
    let blocker = match provider.failed_step() {
        Some(step) => Blocker::lasting(
            reason,
            object,
            format!("the provider cannot delete the network: {}", step.message),
        ),
        None if provider.gives_sweep_signal() || is_waited_for(cluster) => Blocker::passing(
            reason,
            object,
            "the provider has yet to delete what the cluster has in AWS",
        ),
        None => return None,
    };
    Some(blocker.with_remedy(remedy(cluster)))
}
