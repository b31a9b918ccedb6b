//! Whether this run may carry on what the Nodes show under its name.

use std::time::Duration;

use offramp::client::DrainClient;
use offramp::drain::v1::{HoldStage, ListNodesRequest, NodeState};
use offramp::{ErrorReason, Failure};
use offramp_decide::maintenance::Spec;

use super::command;

const LIST_DEADLINE: Duration = Duration::from_secs(60);

/// Returns the Nodes, as ListNodes gives them.
pub(super) async fn check(client: &DrainClient, spec: &Spec) -> Result<Vec<NodeState>, Failure> {
    let request = ListNodesRequest {
        cluster: spec.cluster.clone(),
        selection: Some(spec.selection.clone()),
        also: Vec::new(),
    };
    let nodes = client.list_nodes(request, LIST_DEADLINE).await?.nodes;
    let name = &spec.name;
    let refuse = |message: String, remedy: &str| {
        Err(Failure::new(ErrorReason::TargetMismatch, message)
            .with_remedy(format!("Nothing was changed. {remedy}")))
    };
    for (node, hold) in nodes
        .iter()
        .filter_map(|it| Some((it, it.holds.get(name)?)))
    {
        if hold.scope != spec.scope || hold.cluster != spec.cluster_name() {
            let message = format!(
                "{name} is not over, and was begun with other Nodes, another selector or another --cluster: it has Node {}",
                node.name
            );
            return refuse(
                message,
                &format!(
                    "Give the same again, choose another --name, or end it: {}",
                    spec.restore_command(&["--name", name])
                ),
            );
        }
        if hold.stage() == HoldStage::Running && command::is_running(&node.uid) {
            return refuse(
                format!(
                    "the command of an earlier run is still at work on Node {}",
                    node.name
                ),
                "Wait for it, or end it.",
            );
        }
    }
    Ok(nodes)
}
