//! `drain --dry-run`: what it says about room for replacements, and which rights it and `check` need.

use std::fs;

use super::add_node;
use crate::support::*;

#[tokio::test]
async fn a_dry_run_foresees_replacements_that_have_nowhere_to_go() {
    let scene = Scene::empty(Lab::shared(), "nowhere").await;
    let only = add_node(&scene, "only", "a", json!({})).await;
    scene.deploy("web", 2, requesting_cores(3)).await;
    scene
        .on_workload(&format!("drain {only} --dry-run"))
        .await
        .exits(0)
        .says("would drain, but there is no room for 2 pods");
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    scene
        .on_workload(&format!("drain {only} --dry-run"))
        .await
        .exits(3)
        .says("ReplacementUnschedulable")
        .says("would block");

    // Each of the two could take the other's pods, but not when both are drained.
    add_node(&scene, "spare", "a", json!({})).await;
    scene
        .on_workload(&format!("drain {only} --dry-run"))
        .await
        .exits(0)
        .says("would drain. Nothing");
    scene
        .on_workload("drain -l scene=nowhere --dry-run")
        .await
        .exits(3)
        .says("1 of 2 Nodes would block");
    assert_offramp_changed_nothing(&scene);
}

#[tokio::test]
async fn a_dry_run_of_two_clusters_is_a_usage_error() {
    let scene = Scene::unmanaged("two-clusters").await;
    let node = scene.machine("old").await;
    scene
        .on_management(&format!(
            "drain {node} --dry-run --cluster other --cluster {CLUSTER}"
        ))
        .await
        .exits(2)
        .says("drain takes one --cluster");
}

#[tokio::test]
async fn the_look_right_is_enough_for_a_dry_run_of_many_nodes_and_for_check() {
    let scene = Scene::unmanaged("only-look").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain", "scale-planner"]).await;
    scene
        .create_pool("MachineDeployment", "pool", 2, json!({}))
        .await;
    scene.pool_machines("pool", 2).await;
    scene.user("management", "nobody", json!([])).await;
    let token_file = scene.folder.join("looker-token");
    fs::write(
        &token_file,
        caller(&scene, "looker", &["drain-look", "scale-planner-look"]).await,
    )
    .unwrap();
    let run = async |service: &str, arguments: &str| {
        let mut command = scene.cli(
            "nobody",
            &format!("{arguments} -o json --service {}", offramp.url(service)),
        );
        command
            .env("OFFRAMP_TOKEN_FILE", &token_file)
            .env("OFFRAMP_CA_FILE", scene.folder.join("ca.crt"));
        process::run(command).await
    };

    let previews = run("drain", "drain -l scene=only-look --dry-run --cluster prod")
        .await
        .exits(0)
        .json();
    assert_eq!(previews["nodes"].as_array().unwrap().len(), 2);
    let report = run("scale-planner", "check md/pool --cluster prod")
        .await
        .json();
    assert_eq!(report["clusters"][0]["nodeCount"], 2, "{report}");
    run("scale-planner", "check --cluster elsewhere/prod")
        .await
        .exits(1)
        .says("may not look");
    run("drain", "check --cluster prod")
        .await
        .exits(1)
        .says("is not the scale-planner");
}
