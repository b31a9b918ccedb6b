//! Knowing beforehand: `check`, and the forecast in a dry run.

mod add_ons;
mod agreement;
mod dry_run;
mod findings;
mod first_remedy;
mod fleet;
mod reality;
mod replacements;

use crate::support::*;

/// A schedulable Node that has no Machine. `changes` is laid over it.
async fn add_node(scene: &Scene, suffix: &str, zone: &str, changes: Value) -> String {
    let name = scene.node(suffix);
    let node = sim::node(&scene.name, &name, &format!("lab://{name}"), zone);
    scene
        .workload
        .create("Node", &name, offramp_tests::api::merged(node, &changes))
        .await;
    let is_temporary = |taint: &Value| {
        taint["key"]
            .as_str()
            .unwrap()
            .starts_with("node.kubernetes.io/")
    };
    let takes_pods = |node: &Value| {
        !offramp_tests::api::items(&node["spec"]["taints"])
            .iter()
            .any(is_temporary)
    };
    scene
        .workload
        .until("Node", &name, "takes pods", takes_pods)
        .await;
    name
}
