//! Ending the surges of a released Cluster's drains. The command does this itself, as no orchestrator may be running.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use offramp::drain::v1::{DrainTarget, EndSurgesRequest};
use offramp_clusters::WorkloadClusters;
use offramp_kinds::{capi::Machine, reference};

use crate::services::own_drain;

const NODES_AT_ONCE: usize = 64;
/// An unreachable cluster must not hold up an uninstall for long.
const TIME_FOR_A_NODE: Duration = Duration::from_secs(16);

/// Returns a warning for each Machine whose Node may still have an isolated pod. That does not fail the release,
/// because Cluster API's own drain evicts such a pod.
pub(super) async fn end(machines: &[Machine], workloads: Arc<WorkloadClusters>) -> Vec<String> {
    let drain = own_drain(workloads);
    let end_on_node = async |machine: &Machine| {
        let target = DrainTarget {
            cluster: Some(machine.cluster()),
            machine: None,
            node: machine.node_name()?.to_owned(),
            provider_id: machine.spec.provider_id.clone(),
        };
        let request = EndSurgesRequest {
            only_undo_withdrawals: false,
            target: Some(target),
        };
        let cause = match drain.end_surges(request, TIME_FOR_A_NODE).await {
            Ok(answer) => {
                let blocker = answer.blockers.into_iter().next()?;
                format!(
                    "{}: {}",
                    blocker.object.unwrap_or_default(),
                    blocker.message
                )
            }
            Err(failure) if failure.is_node_gone() => {
                return None;
            }
            Err(failure) => failure.message,
        };
        Some(format!(
            "{} may have a pod that a surge has isolated: {cause}",
            reference(machine)
        ))
    };
    let warnings = stream::iter(machines)
        .map(end_on_node)
        .buffered(NODES_AT_ONCE);
    warnings.filter_map(std::future::ready).collect().await
}
