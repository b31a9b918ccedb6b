//! Knowing beforehand: `check`, and the forecast in a dry run.

mod add_ons;
mod admission;
mod agreement;
mod dry_run;
mod findings;
mod first_remedy;
mod fleet;
mod reality;
mod removals;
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

/// Starts a rollout of the MachineDeployment `pool`. Each rollout needs a new `secret`.
async fn roll_out(scene: &Scene, secret: &str) {
    let template = json!({"spec": {"bootstrap": {"dataSecretName": secret}}});
    let change = json!({"spec": {"template": template}});
    scene
        .management
        .patch("MachineDeployment", "pool", change)
        .await;
}

fn first(remedy: &str) -> &str {
    remedy.split(" Or: ").next().unwrap()
}

async fn findings_of(scene: &Scene, side: &str, arguments: &str) -> Vec<Value> {
    // A budget that a remedy has just changed is unchecked until its controller has seen it.
    eventually("everything is checked", async || {
        let report = process::run(scene.cli(side, &format!("check {arguments} -o json")))
            .await
            .json();
        let cluster = &report["clusters"][0];
        (cluster["errors"] == json!([]))
            .then(|| offramp_tests::api::items(&cluster["findings"]).to_vec())
    })
    .await
}

async fn follow_first_remedy(scene: &Scene, side: &str, finding: &Value) {
    let commands = commands(first(finding["remedy"].as_str().unwrap()));
    assert!(!commands.is_empty(), "{finding}");
    for command in commands {
        run_as_printed(scene, side, command).await;
    }
}
