//! Every command takes the same forms of a target.

use super::*;

#[tokio::test]
async fn every_command_takes_a_target_in_every_form() {
    let scene = Scene::managed("forms").await;
    let _offramp = scene.offramp().await;
    let node = blocked_machine(&scene, json!({})).await;
    scene
        .create_pool("MachineDeployment", "pool", 1, json!({}))
        .await;
    let member = scene.pool_machines("pool", 1).await.remove(0);
    let set = name(&scene.management.list("MachineSet", "").await[0]).to_owned();
    for machine in ["old", "spare", &member] {
        scene.hooked(machine).await;
    }

    // Only the Node of `old` has a pod, whose budget blocks.
    for (command, kind, target, code) in [
        ("check", "cluster", CLUSTER, 3),
        ("check", "machine", "old", 3),
        ("check", "node", &node, 3),
        ("check", "machine", "spare", 0),
        ("check", "md", "pool", 0),
        ("check", "machinesets", &set, 0),
        ("why", "ms", &set, 0),
        ("status", "cluster", CLUSTER, 0),
        ("history", "MachineDeployment", "pool", 0),
        ("orphans", "cl", CLUSTER, 0),
        ("release --undo", "cluster", CLUSTER, 0),
        ("scale-down --to 0 --dry-run", "md", "pool", 0),
        ("drain --dry-run", "machine", "old", 3),
        ("maintain --dry-run", "machine", "spare", 0),
        ("hold --undo", "node", &node, 0),
    ] {
        for form in [
            format!("{kind}/{target}"),
            format!("{kind} {target}"),
            format!("{kind}/forms/{target}"),
        ] {
            scene
                .on_management(&format!("{command} {form}"))
                .await
                .exits(code);
        }
    }

    scene
        .on_management(&format!("hold node/{node}"))
        .await
        .exits(0)
        .says("Machine forms/old is held");
    scene
        .on_management("hold md/pool")
        .await
        .exits(2)
        .says("takes machine/NAME or node/NAME");
    scene
        .on_management("check pod/web/a")
        .await
        .exits(2)
        .says("The kinds are");
    scene
        .on_management("check node/typo --cluster prod")
        .await
        .exits(1)
        .says("Node typo does not exist");
    scene
        .on_management(&format!("drain machine/old {node}"))
        .await
        .exits(2)
        .says("of one cluster");
    scene
        .on_management("check -l offramp.dev/mode=manage")
        .await
        .exits(3)
        .says("forms/prod");
    scene
        .on_management("check -l env=typo")
        .await
        .exits(1)
        .says("no Cluster that matches");
    assert!(!is_cordoned(&scene, &node).await);
}

#[tokio::test]
async fn a_machine_does_not_stand_for_a_node_of_another_instance() {
    let scene = Scene::unmanaged("other-instance").await;
    let node = scene.machine("old").await;
    let other = json!({"spec": {"providerID": "lab://another"}});
    scene
        .management
        .annotate("Machine", "old", capi::PAUSED, "")
        .await;
    scene.management.patch("Machine", "old", other).await;
    scene
        .on_management("drain machine/old")
        .await
        .exits(1)
        .says("lab://another");
    assert!(!is_cordoned(&scene, &node).await);
}

#[tokio::test]
async fn why_waits_for_any_target_and_says_how_it_ended() {
    let scene = Scene::unmanaged("wait-for").await;
    blocked_machine(&scene, json!({})).await;
    scene
        .on_management("why old --wait")
        .await
        .exits(1)
        .says("not being deleted");
    scene.management.delete("Machine", "old").await;
    cluster_api_reaches(&scene, "old", "DrainingNode").await;
    let (machine, cluster) = tokio::join!(
        scene.on_management("why old --wait"),
        scene.on_management("why cluster/prod --wait")
    );
    machine.exits(3).says("BudgetNeverAllows");
    cluster.exits(3).says("BudgetNeverAllows");

    // With no record, only the watch can say that it has gone.
    scene
        .management
        .annotate(
            "Machine",
            "spare",
            &format!("{}/test", capi::PRE_DRAIN_HOOKS),
            "",
        )
        .await;
    scene.management.delete("Machine", "spare").await;
    let mut waiting = process::Process::start(
        scene.cli("management", "why spare --wait"),
        scene.folder.join("wait.log"),
    );
    eventually("it waits", async || waiting.log().contains("Hook")).await;
    scene
        .management
        .annotate(
            "Machine",
            "spare",
            &format!("{}/test", capi::PRE_DRAIN_HOOKS),
            Value::Null,
        )
        .await;
    assert_eq!(waiting.exited().await.code(), Some(0), "{}", waiting.log());
}

#[tokio::test]
async fn check_of_every_cluster_says_when_there_is_no_cluster_api() {
    let scene = Scene::unmanaged("no-capi").await;
    let refusal = scene.on_workload("check -A").await.exits(1);
    refusal
        .says("this cluster has no Cluster API")
        .says("leave out -A");
}
