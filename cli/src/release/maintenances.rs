//! Ending the NodeMaintenances of what is released. The command does this itself, as no orchestrator may be running.

use std::sync::Arc;

use kube::api::ListParams;
use kube::{Api, ResourceExt};
use offramp::drain::v1::RestoreNodesRequest;
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::{WorkloadClusters, absent_is_none, request};
use offramp_drive::RESTORE_DEADLINE;
use offramp_kinds::marks::{self, Pin, maintenance::MAINTENANCE};
use offramp_kinds::records::NodeMaintenance;
use offramp_kinds::{Decoded, reference};

use super::Outcome;
use super::scope::{PASSES, PAUSE_BETWEEN_PASSES, Scope};
use crate::services::own_drain;

/// Which of the NodeMaintenances that name no Cluster are ended too.
pub(super) enum OwnCluster {
    None,
    InScope,
    InNamespace(String),
}

pub(super) async fn end(
    scope: &Scope,
    own: &OwnCluster,
    workloads: &Arc<WorkloadClusters>,
    outcome: &mut Outcome,
) -> Result<(), Failure> {
    let mut objects = match scope.list::<NodeMaintenance>(None).await {
        // Somebody who may release a Cluster need have no right to these.
        Err(failure) if failure.reason == ErrorReason::MissingPermission => {
            outcome.warnings.push(format!(
                "only a running orchestrator ends the NodeMaintenances: {failure}"
            ));
            return Ok(());
        }
        listed => listed?,
    };
    objects.retain(|it| {
        it.cluster_ref()
            .map_or(matches!(own, OwnCluster::InScope), |cluster| {
                scope.covers(&cluster)
            })
    });
    if let OwnCluster::InNamespace(namespace) = own {
        let api =
            Api::<Decoded<NodeMaintenance>>::namespaced(workloads.management().clone(), namespace);
        let listed = request(
            "listing NodeMaintenances",
            absent_is_none(api.list(&ListParams::default())),
        )
        .await?;
        objects.extend(
            listed
                .into_iter()
                .flatten()
                .map(|it| it.object)
                .filter(|it| it.spec.cluster.is_none()),
        );
    }
    for object in objects.iter().filter(|it| !it.is_over()) {
        let name = reference(object).to_string();
        match end_one(object, scope, workloads).await {
            Ok(nodes) => {
                let given_back = (!nodes.is_empty())
                    .then(|| format!("{name} has given back {}", text::capped_list(&nodes, 10)));
                outcome.warnings.extend(given_back);
                outcome.cleaned.insert(name);
            }
            Err(failure) => {
                outcome
                    .failed
                    .insert(name.clone(), format!("{name}: {failure}"));
            }
        }
    }
    Ok(())
}

/// Returns the Nodes that were out. The annotation comes first, or the orchestrator would mark the Nodes again.
async fn end_one(
    object: &NodeMaintenance,
    scope: &Scope,
    workloads: &Arc<WorkloadClusters>,
) -> Result<Vec<String>, Failure> {
    let annotation = vec![(marks::RELEASED, Some("true".to_owned()))];
    scope
        .patch(
            object,
            marks::annotation_patch(object, annotation, Pin::Uid),
        )
        .await?;
    let api = Api::<Decoded<NodeMaintenance>>::namespaced(
        workloads.management().clone(),
        &object.namespace().unwrap_or_default(),
    );
    let drain = own_drain(workloads.clone());
    for _ in 0..PASSES {
        tokio::time::sleep(PAUSE_BETWEEN_PASSES).await;
        let latest = request("reading a NodeMaintenance", api.get_opt(&object.name_any())).await?;
        // With no finalizer it has never marked a Node, or its orchestrator has restored them.
        let Some(latest) = latest.filter(|it| it.has_finalizer()) else {
            return Ok(object
                .status
                .iter()
                .flat_map(|it| &it.nodes)
                .map(|it| it.name.clone())
                .collect());
        };
        let restore = RestoreNodesRequest {
            cluster: object.cluster_ref(),
            selection: None,
            request: object.request_name(),
        };
        match drain.restore_nodes(restore, RESTORE_DEADLINE).await {
            Ok(answer) => {
                if let Some(blocker) = answer.blockers.first() {
                    return Err(Failure::new(
                        ErrorReason::ApiError,
                        crate::blockers::why(blocker),
                    ));
                }
            }
            Err(failure) if failure.reason == ErrorReason::ClusterNotFound => {}
            Err(failure) => return Err(failure),
        }
        scope
            .patch(
                &latest.object,
                marks::finalizer_patch(&latest, MAINTENANCE, false),
            )
            .await?;
    }
    Err(Failure::new(
        ErrorReason::ApiError,
        "its finalizer does not come off",
    ))
}
