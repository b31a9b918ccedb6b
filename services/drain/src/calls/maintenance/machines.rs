//! The Machine of a Node in maintenance. A health check would take a Node that reboots for dead, and replace it.

use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use offramp::{ClusterRef, Failure};
use offramp_clusters::{Target, request_management};
use offramp_kinds::api::{ignore_stale, list_in_pages};
use offramp_kinds::capi::{CLUSTER_NAME_LABEL, Machine};
use offramp_kinds::marks::maintenance::{OWN_VALUE, SKIP_REMEDIATION};
use offramp_kinds::marks::{self, Pin};
use offramp_kinds::{Decoded, is_deleting, reference};

use crate::request::{Management, machine_of_node};

/// None also if the request names no Cluster.
pub(super) async fn of(
    management: &Management,
    target: &Target,
    node: &Node,
) -> Result<Option<Machine>, Failure> {
    match &target.cluster {
        Some(cluster) => machine_of_node(management, cluster, node).await,
        None => Ok(None),
    }
}

pub(super) async fn is_deleting_by_recent_read(
    management: &Management,
    target: &Target,
    node: &Node,
) -> Result<bool, Failure> {
    let read = async {
        Ok(of(management, target, node)
            .await?
            .as_ref()
            .is_some_and(is_deleting))
    };
    let key = (
        target.cluster.as_ref().map(|it| it.to_ref()),
        node.uid().unwrap_or_default(),
    );
    management.deleting_machines.get(key, read).await
}

/// Somebody else's annotation is left as it is.
pub(super) async fn skip_remediation(
    management: &Management,
    machine: &Machine,
    is_wanted: bool,
) -> Result<(), Failure> {
    let is_due = match machine.annotations().get(SKIP_REMEDIATION) {
        None => is_wanted,
        Some(value) => value == OWN_VALUE && !is_wanted,
    };
    if !is_due {
        return Ok(());
    }
    let patch = marks::annotation_patch(
        machine,
        vec![(SKIP_REMEDIATION, is_wanted.then(|| OWN_VALUE.to_owned()))],
        Pin::Uid,
    );
    let send = async {
        ignore_stale(marks::send_patch(management.workloads.management(), machine, &patch).await)
    };
    request_management(&format!("annotating {}", reference(machine)), send).await
}

/// The Cluster's Machines that a maintenance keeps from remediation.
pub(super) async fn protected(
    management: &Management,
    cluster: &ClusterRef,
) -> Result<Vec<Decoded<Machine>>, Failure> {
    let api = &Api::<Decoded<Machine>>::namespaced(
        management.workloads.management().clone(),
        &cluster.namespace,
    );
    let of_cluster = &format!("{CLUSTER_NAME_LABEL}={}", cluster.name);
    let read_page = |page: ListParams| async move {
        request_management("listing Machines", api.list(&page.labels(of_cluster))).await
    };
    let is_protected = |it: &Decoded<Machine>| {
        it.annotations()
            .get(SKIP_REMEDIATION)
            .is_some_and(|it| it == OWN_VALUE)
    };
    list_in_pages(read_page, |machine| Some(machine).filter(is_protected)).await
}
