//! A setting that does nothing is named, and so is a finding that its owner has accepted.

use offramp_kinds::marks::{ACCEPT, pace::HOLD, surge};
use offramp_tests::api::items;

use super::*;

#[tokio::test]
async fn a_setting_as_a_label_on_the_wrong_kind_or_misspelt_is_named() {
    let scene = Scene::managed("misplaced").await;
    let _offramp = scene.offramp().await;
    scene
        .management
        .patch("Cluster", CLUSTER, labelled(MAX_CONCURRENT_DRAINS, "1"))
        .await;
    let pool =
        json!({"metadata": {"annotations": {surge::MODE: "always", MAX_CONCURRENT_DRAINS: "2"}}});
    scene
        .create_pool("MachineDeployment", "pool", 0, pool)
        .await;
    scene
        .machine_with("typo", annotated("offramp.io/hold", "true"))
        .await;
    scene
        .deploy("web", 1, annotated(surge::MAX_SURGE, "2"))
        .await;

    let problems = [
        "max-concurrent-drains: it must be an annotation, and is a label",
        "surge: it has no effect on a MachineDeployment",
        "offramp.io/hold: offramp has no such setting, but it has offramp.dev/hold",
    ];
    let mut status = scene.on_management("status -n misplaced").await.exits(0);
    for problem in problems {
        status = status.says(problem);
        let is_named = |event: &Value| event.to_string().contains(problem);
        eventually(problem, async || {
            scene
                .events("InvalidConfiguration")
                .await
                .iter()
                .any(is_named)
        })
        .await;
    }
    let status = status.says("machinedeployment/pool: 2 at once");
    let check = scene.on_management("check cluster/prod").await;
    check.says(problems[0]).says(
        "Deployment misplaced/web is ignored: offramp.dev/max-surge: it has no effect on a Pod",
    );

    for line in status.stdout.lines().filter(|it| it.contains("invalid")) {
        run_as_printed(&scene, "management", commands(line)[0]).await;
    }
    let mended = scene
        .on_management("status -n misplaced")
        .await
        .exits(0)
        .stdout;
    assert!(!mended.contains("invalid"), "{mended}");
}

#[tokio::test]
async fn a_pace_or_a_hold_that_nothing_enforces_is_not_shown_as_in_force() {
    let scene = Scene::unmanaged("unenforced").await;
    annotate_cluster(&scene, MAX_CONCURRENT_DRAINS, "1").await;
    scene.machine_with("kept", annotated(HOLD, "true")).await;
    let status = scene.on_management("status -n unenforced").await.exits(0);
    let status = status
        .says("not in force")
        .says("offramp does not manage the Cluster")
        .says("it holds nothing");
    assert!(!status.stdout.contains("1 at once"), "{}", status.stdout);
}

#[tokio::test]
async fn a_scale_down_that_fails_names_the_marks_that_it_leaves() {
    let scene = Scene::unmanaged("marks-left").await;
    scene
        .create_pool("MachineDeployment", "pool", 3, json!({}))
        .await;
    scene.pool_machines("pool", 3).await;
    let dead = json!({"webhooks": [{
        "name": "dead.lab.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": format!("https://127.0.0.1:{}", process::free_port())},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.name}},
        "matchConditions": [{"name": "count", "expression": "object.spec.replicas != oldObject.spec.replicas"}],
        "rules": [{
            "apiGroups": [capi::GROUP], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["machinedeployments"],
        }],
    }]});
    scene
        .management
        .create("ValidatingWebhookConfiguration", &scene.name, dead)
        .await;
    let scale =
        r#"kubectl patch md pool --dry-run=server --type merge -p '{"spec":{"replicas":1}}'"#;
    eventually("the webhook is in force", async || {
        scene
            .shell("management", scale)
            .await
            .stderr
            .contains("dead.lab.test")
    })
    .await;
    let marked = async || {
        let mut machines = scene.management.list("Machine", "").await;
        machines.retain(|it| it["metadata"]["annotations"][capi::DELETE_MACHINE].is_string());
        Vec::from_iter(machines.iter().map(|it| name(it).to_owned()))
    };

    let failure = scene
        .on_management("scale-down md/pool --to 1")
        .await
        .exits(1);
    let victims = marked().await;
    assert_eq!(victims.len(), 2);
    let failure = failure.says(&format!("marked to go next: {}", victims.join(", ")));
    let status = scene.on_management("status -n marks-left").await.exits(0);
    status.says(&format!("has marked {} to go next", victims.join(", ")));
    run_as_printed(&scene, "management", commands(&failure.stderr)[0]).await;
    assert_eq!(marked().await, [""; 0]);
}

#[tokio::test]
async fn check_does_not_fail_on_what_a_workload_accepts() {
    let scene = Scene::unmanaged("accept").await;
    scene.machine("one").await;
    scene.deploy("single", 1, json!({})).await;
    scene
        .create_workload("StatefulSet", "db", json!({"replicas": 1}), json!({}))
        .await;
    scene.serving("db", 1).await;
    scene.machine("two").await;
    let check = async || {
        scene
            .on_management("check machine/one --fail-on hurts")
            .await
    };
    check()
        .await
        .exits(3)
        .says("HURTS SingleReplica: Deployment accept/single")
        .says(ACCEPT);

    scene
        .workload
        .annotate("Deployment", "single", ACCEPT, " localdata, SINGLEREPLICA ")
        .await;
    scene
        .workload
        .annotate("StatefulSet", "db", ACCEPT, "SingleReplicas")
        .await;
    let half = check()
        .await
        .exits(3)
        .says("ACCEPTED SingleReplica: Deployment accept/single");
    half.says("HURTS SingleReplica: StatefulSet accept/db")
        .says(r#"check has no cause "SingleReplicas""#);

    scene
        .workload
        .annotate("StatefulSet", "db", ACCEPT, "SingleReplica")
        .await;
    let report = scene
        .on_management("check machine/one --fail-on hurts -o json")
        .await
        .exits(0)
        .json();
    let cluster = &report["clusters"][0];
    assert_eq!(
        (&cluster["hurts"], &cluster["accepted"]),
        (&json!(0), &json!(2))
    );
    assert!(
        items(&cluster["findings"])
            .iter()
            .all(|it| it["accepted"] == true)
    );

    // Accepting one cause excuses no other.
    scene
        .budget("single", "single", json!({"minAvailable": 1}))
        .await;
    eventually("the budget blocks", async || {
        check().await.stdout.contains("BLOCKS BudgetNeverAllows")
    })
    .await;
}
