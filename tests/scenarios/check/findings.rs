//! `check` finds each cause of a blocked or harmful drain, and the commands that it prints cure it.

use std::collections::BTreeSet;

use super::admission::add_webhook;
use super::findings_of;
use crate::support::*;

async fn findings(scene: &Scene) -> Vec<Value> {
    findings_of(scene, "management", "--cluster prod").await
}

fn summary(findings: &[Value]) -> BTreeSet<String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let line = |it: &Value| {
        format!(
            "{} {} {}",
            text(&it["severity"]),
            text(&it["cause"]),
            text(&it["workload"]["name"])
        )
    };
    findings.iter().map(line).collect()
}

async fn follow_remedy(scene: &Scene, text: &str) {
    let side = if text.contains("in the management cluster") {
        "management"
    } else {
        "workload"
    };
    for command in commands(text) {
        run_as_printed(scene, side, command).await;
    }
}

#[tokio::test]
async fn every_cause_is_found_and_its_remedy_works_as_printed() {
    let scene = Scene::on(Lab::private(), "causes", labelled(marks::MODE, "manage")).await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("first").await;
    let one_at_a_time = json!({"maxUnavailable": 1});
    let plain = [
        ("never", 2),
        ("twice", 2),
        ("hook", 1),
        ("ruled", 2),
        ("single", 1),
        ("scaled", 1),
        ("surging", 1),
        ("together", 3),
    ];
    futures::future::join_all(plain.map(|(app, replicas)| scene.deploy(app, replicas, json!({}))))
        .await;
    scene
        .budget("never", "never", json!({"minAvailable": "100%"}))
        .await;
    scene
        .budget("surging", "surging", json!({"minAvailable": 1}))
        .await;
    scene
        .budget("twice-a", "twice", one_at_a_time.clone())
        .await;
    scene
        .budget("twice-b", "twice", one_at_a_time.clone())
        .await;
    scene
        .drain_rule("patient", "ruled", json!({"behavior": "WaitCompleted"}))
        .await;
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "scaled"});
    scene
        .workload
        .create(
            "HorizontalPodAutoscaler",
            "scaled",
            json!({"spec": {"scaleTargetRef": target, "maxReplicas": 1}}),
        )
        .await;
    scene
        .create_workload(
            "Deployment",
            "broken",
            json!({"replicas": 2}),
            annotated(sim::CRASHING, ""),
        )
        .await;
    scene
        .deploy("labelled", 2, labelled(capi::DRAIN_LABEL, "wait-completed"))
        .await;
    scene
        .deploy(
            "pinned",
            2,
            json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}}),
        )
        .await;
    scene
        .deploy(
            "scratch",
            2,
            json!({"spec": {"volumes": [{"name": "cache", "emptyDir": {}}]}}),
        )
        .await;
    for app in ["ruled", "broken", "labelled", "pinned", "scratch"] {
        scene.budget(app, app, one_at_a_time.clone()).await;
    }
    scene.pod("debug", &node, json!({})).await;
    let hook = scene.webhook_service("hook").await;
    let of_itself = json!({"clientConfig": hook.client_config(true), "objectSelector": {"matchLabels": {"app": "hook"}}});
    add_webhook(&scene, "hook", ("CREATE", "pods"), of_itself).await;
    let task = json!({"spec": {"restartPolicy": "Never"}});
    scene
        .create_workload(
            "Job",
            "report",
            json!({"manualSelector": false, "selector": null}),
            task,
        )
        .await;
    scene.serving("report", 1).await;
    scene.machine("second").await;
    scene.hooked("second").await;

    let expected = [
        "blocks BudgetNeverAllows never",
        "blocks BudgetNeverAllows surging",
        "blocks SeveralBudgets twice",
        "blocks BrokenWorkload broken",
        "blocks NoRoom pinned",
        "blocks WebhookDown hook",
        "blocks WaitsForEver labelled",
        "blocks WaitsForEver ruled",
        "hurts SingleReplica scaled",
        "hurts SingleReplica single",
        "hurts AllReplicasAtOnce together",
        "hurts BarePod debug",
        "hurts LocalData scratch",
        "hurts RunningJob report",
    ];
    let found = findings(&scene).await;
    assert_eq!(summary(&found), expected.map(str::to_owned).into());
    assert_eq!(found.len(), expected.len());
    let table = scene
        .on_management("check --cluster prod")
        .await
        .exits(3)
        .says("BLOCKS NoRoom: Deployment causes/pinned");
    println!("{}", table.stdout);
    assert_offramp_changed_nothing(&scene);

    for finding in &found {
        let takes_surge = finding["workload"]["name"] == "surging";
        assert!(!takes_surge || finding["surgeCures"] == true);
        follow_remedy(
            &scene,
            finding[if takes_surge { "aboutSurge" } else { "remedy" }]
                .as_str()
                .unwrap(),
        )
        .await;
    }
    // No command can make room for the pods of `pinned`, so that finding is cured by deleting the Deployment.
    scene.workload.delete("Deployment", "pinned").await;
    eventually("every finding is cured", async || {
        findings(&scene).await.is_empty()
    })
    .await;
    scene
        .on_management("check --cluster prod --fail-on hurts")
        .await
        .exits(0)
        .says("clean");
}
