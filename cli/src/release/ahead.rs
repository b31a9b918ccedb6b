//! Giving back the Nodes that were drained ahead. The command does this itself, as no orchestrator may be running.

use std::sync::Arc;

use futures::{StreamExt, stream};
use offramp::drain::v1::MarkNodeRequest;
use offramp::{ErrorReason, Failure};
use offramp_clusters::WorkloadClusters;
use offramp_drive::WRITE_DEADLINE;
use offramp_kinds::capi::{DELETE_MACHINE, Machine};
use offramp_kinds::marks::maintenance::REMOVAL_REQUEST;
use offramp_kinds::marks::{self, Pin, ahead};
use offramp_kinds::{is_deleting, reference};

use super::scope::{PATCHES_AT_ONCE, Scope};
use super::{Outcome, surges};
use crate::services::own_drain;

/// A Machine keeps its mark until its Node is back, so that the next run finds it.
pub(super) async fn give_back(
    scope: &Scope,
    workloads: &Arc<WorkloadClusters>,
    outcome: &mut Outcome,
) -> Result<(), Failure> {
    let mut machines = scope.list::<Machine>(None).await?;
    machines.retain(|it| ahead::is_marked(it) && !is_deleting(it) && scope.covers(&it.cluster()));
    let drain = own_drain(workloads.clone());
    let give_back = async |machine: &Machine| {
        let request = MarkNodeRequest {
            cluster: Some(machine.cluster()),
            node: machine.node_name().unwrap_or_default().to_owned(),
            provider_id: machine.spec.provider_id.clone(),
            request: REMOVAL_REQUEST.to_owned(),
            ..MarkNodeRequest::default()
        };
        match drain.mark_node(request, WRITE_DEADLINE).await {
            Err(failure) if !failure.is_node_gone() => {
                return Err(failure);
            }
            _ => {}
        }
        if let Some(warning) = surges::end(std::slice::from_ref(machine), workloads.clone())
            .await
            .pop()
        {
            return Err(Failure::new(ErrorReason::ApiError, warning));
        }
        scope
            .patch(
                machine,
                marks::annotation_patch(machine, vec![(DELETE_MACHINE, None)], Pin::Uid),
            )
            .await
    };
    let results: Vec<_> = stream::iter(&machines)
        .map(give_back)
        .buffered(PATCHES_AT_ONCE)
        .collect()
        .await;
    for (machine, result) in machines.iter().zip(results) {
        let name = reference(machine).to_string();
        match result {
            Ok(()) => {
                outcome.cleaned.insert(name);
            }
            Err(failure) => {
                let cause = format!("{name} was drained ahead, and is not fully back: {failure}");
                outcome.failed.insert(name, cause);
            }
        }
    }
    Ok(())
}
