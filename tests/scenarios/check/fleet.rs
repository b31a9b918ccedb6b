//! `check` on several Clusters, on one that it cannot read, and ahead of a real rollout.

use offramp_tests::api::items;
use offramp_tests::process::free_port;

use crate::support::*;

#[tokio::test]
async fn a_cluster_that_cannot_be_checked_is_never_a_pass() {
    let scene = Scene::on(Lab::private(), "fleet", json!({})).await;
    scene.machine("first").await;
    scene.deploy("single", 1, json!({})).await;
    scene.machine("second").await;
    scene
        .on_workload("check")
        .await
        .exits(0)
        .says("HURTS SingleReplica");
    scene.on_workload("check --fail-on HURTS").await.exits(3);

    let rules = json!([{"apiGroups": ["", "policy"], "resources": ["nodes", "pods", "poddisruptionbudgets"], "verbs": ["list"]}]);
    scene.user("workload", "narrow", rules).await;
    process::run(scene.cli("narrow", "check"))
        .await
        .exits(1)
        .says("listing deployments")
        .says("SingleReplica");

    scene.add_cluster("dark", free_port(), json!({})).await;
    let (all, named) = tokio::join!(
        scene.on_management("check -A -o json"),
        scene.on_management("check --cluster prod --cluster fleet/absent --cluster prod"),
    );
    let report = all.exits(1).says("[1/2] fleet/prod: hurts").json();
    let rows: Vec<_> = items(&report["clusters"])
        .iter()
        .map(|it| json!([it["cluster"], it["result"], it["blocks"]]))
        .collect();
    assert_eq!(
        rows,
        [
            json!(["fleet/dark", "notChecked", 0]),
            json!(["fleet/prod", "hurts", 0])
        ]
    );
    assert_eq!(report["result"], "notChecked");
    assert_eq!(report["clusters"][0]["findings"], json!([]));
    named
        .exits(1)
        .says("Cluster fleet/absent does not exist")
        .says("[2/2]");

    for node in ["first", "second"] {
        scene.workload.delete("Node", &scene.node(node)).await;
    }
    scene
        .on_management("check --cluster prod")
        .await
        .exits(1)
        .says("none of the Machines' Nodes exists");

    for wrong in [
        "md/pool -A",
        "nodemaintenance/first",
        "md/pool --cluster prod --cluster dark",
        "--fail-on nothing",
    ] {
        scene
            .on_management(&format!("check {wrong}"))
            .await
            .exits(2);
    }
    scene
        .on_management("check md/absent")
        .await
        .exits(1)
        .says("does not exist");
}

#[tokio::test]
async fn a_real_rollout_blocks_or_ends_as_check_said() {
    let scene = Scene::managed("rollout-check").await;
    let _offramp = scene.offramp().await;
    scene
        .create_pool("MachineDeployment", "pool", 1, json!({}))
        .await;
    let old = scene.pool_machines("pool", 1).await.remove(0);
    scene.deploy("web", 2, requesting_cores(3)).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    let check_with = async |surge: u32, unavailable: u32| {
        let limits = json!({"maxSurge": surge, "maxUnavailable": unavailable});
        scene
            .management
            .patch(
                "MachineDeployment",
                "pool",
                json!({"spec": {"rollout": {"strategy": {"rollingUpdate": limits}}}}),
            )
            .await;
        scene.on_management("check machinedeployment/pool").await
    };

    check_with(1, 0)
        .await
        .exits(0)
        .says("maxSurge 1, maxUnavailable 0")
        .says("clean");
    scene.hooked(&old).await;
    super::roll_out(&scene, "second").await;
    scene.management.gone("Machine", &old).await;
    let new = scene.pool_machines("pool", 1).await.remove(0);
    scene.serving("web", 2).await;

    check_with(0, 1).await.exits(3).says("BLOCKS NoRoom");
    scene.hooked(&new).await;
    super::roll_out(&scene, "third").await;
    scene.blocked_by(&new, "ReplacementUnschedulable").await;
}
