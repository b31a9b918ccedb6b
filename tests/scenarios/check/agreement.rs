//! `check`, a dry run and a live drain give one cause one name, one severity and one first remedy.

use futures::future::join_all;
use offramp::Blocker;
use offramp_tests::api::items;

use crate::support::*;

/// The blocker's name, whether it needs a person, and the first remedy.
fn verdict(reason: &str, blocks: bool, remedy: &str) -> (String, bool, String) {
    (reason.to_owned(), blocks, super::first(remedy).to_owned())
}

fn verdict_of_drain(answer: &Value, app: &str) -> (String, bool, String) {
    let mut blockers = items(&answer["nodes"][0]["blockers"]).iter();
    let found = blockers.find(|it| it["owner"]["name"] == app);
    let found = found.unwrap_or_else(|| panic!("no blocker for {app} in {answer:#}"));
    let blocker: Blocker = serde_json::from_value(found.clone()).unwrap();
    verdict(
        &blocker.reason().label(),
        !blocker.waiting_can_help,
        &blocker.remedy,
    )
}

async fn until_budget(scene: &Scene, name: &str, what: &str, holds: impl Fn(&Value) -> bool) {
    let holds = |budget: &Value| holds(&budget["status"]);
    scene
        .workload
        .until("PodDisruptionBudget", name, what, holds)
        .await;
}

/// Gives each cause a workload with a pod on `node`.
async fn set_up_causes(scene: &Scene, node: &str) {
    let recreate = json!({"replicas": 1, "strategy": {"type": "Recreate"}});
    scene
        .create_workload("Deployment", "alone", recreate, json!({}))
        .await;
    let task = json!({"spec": {"restartPolicy": "Never"}});
    let job = json!({"manualSelector": false, "selector": null, "parallelism": 2});
    scene.create_workload("Job", "uncounted", job, task).await;
    let crashing = annotated(sim::CRASHING, "");
    scene
        .create_workload("Deployment", "down", json!({"replicas": 2}), crashing)
        .await;
    let mut pinned = requesting_cores(0);
    pinned["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
    pinned["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
    scene
        .create_workload("Deployment", "cramped", json!({"replicas": 2}), pinned)
        .await;
    let plain = [("surging", 1), ("paused", 1), ("twice", 2), ("sick", 3)];
    join_all(plain.map(|(app, replicas)| scene.deploy(app, replicas, json!({})))).await;
    scene
        .deploy("operated", 1, labelled("spilo-role", "master"))
        .await;
    for (app, replicas) in [("alone", 1), ("uncounted", 2), ("cramped", 1)] {
        scene.serving(app, replicas).await;
    }
    for app in ["paused", "operated"] {
        scene
            .workload
            .patch("Deployment", app, json!({"spec": {"paused": true}}))
            .await;
    }

    for app in ["surging", "paused", "alone", "operated"] {
        scene.budget(app, app, json!({"minAvailable": 1})).await;
    }
    for app in ["twice", "sick", "down", "cramped"] {
        scene.budget(app, app, json!({"maxUnavailable": 1})).await;
    }
    scene
        .budget("twice-too", "twice", json!({"maxUnavailable": 1}))
        .await;
    let over_job =
        json!({"spec": {"selector": {"matchLabels": {"app": "uncounted"}}, "maxUnavailable": 1}});
    scene
        .workload
        .create("PodDisruptionBudget", "uncounted", over_job)
        .await;
    until_budget(scene, "uncounted", "has failed", |it| {
        it["conditions"][0]["reason"] == "SyncFailed"
    })
    .await;
    // With two of three down, the budget lets neither them nor the third go.
    for pod in &scene.pods("sick").await[1..] {
        scene
            .workload
            .annotate("Pod", name(pod), sim::CRASHING, "")
            .await;
    }
    until_budget(scene, "sick", "sees the crashes", |it| {
        it["currentHealthy"] == 1
    })
    .await;
}

#[tokio::test]
async fn check_a_dry_run_and_a_drain_agree_on_each_cause_and_its_first_remedy() {
    let scene = Scene::on(Lab::private(), "agree", labelled(marks::MODE, "manage")).await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene.hooked("old").await;
    set_up_causes(&scene, &node).await;
    scene.machine("spare").await;

    let check = scene
        .on_management("check --cluster prod -o json")
        .await
        .exits(3)
        .json();
    let drain = async |flags| {
        let output = scene
            .on_workload(&format!("drain {node} -o json {flags}"))
            .await;
        output.exits(3).json()
    };
    let dry_run = drain("--dry-run").await;
    let live = drain("--timeout 15s").await;

    let cases = [
        (
            "surging",
            "BudgetNeverAllows",
            true,
            "annotate deployment surging",
        ),
        (
            "paused",
            "BudgetNeverAllows",
            true,
            "scale deployment paused",
        ),
        (
            "alone",
            "BudgetNeverAllows",
            true,
            "patch poddisruptionbudget alone",
        ),
        (
            "uncounted",
            "BudgetNeverAllows",
            true,
            r#""minAvailable":0"#,
        ),
        (
            "twice",
            "MultipleBudgets",
            true,
            "delete poddisruptionbudget twice-too",
        ),
        (
            "sick",
            "BudgetHeldByUnhealthyPods",
            true,
            "describe pod sick-",
        ),
        ("down", "BudgetHeldByUnhealthyPods", true, "AlwaysAllow"),
        ("cramped", "ReplacementUnschedulable", true, "Add a Node"),
        ("operated", "WaitingForOperator", false, "Wait."),
    ];
    for (app, reason, blocks, words) in cases {
        let mut findings = items(&check["clusters"][0]["findings"]).iter();
        let finding = findings.find(|it| it["workload"]["name"] == app && it["reason"] == reason);
        let finding = finding.unwrap_or_else(|| panic!("no {reason} for {app} in {check:#}"));
        let checked = verdict(
            reason,
            finding["severity"] == "blocks",
            finding["remedy"].as_str().unwrap(),
        );
        assert!(
            checked.1 == blocks && checked.2.contains(words),
            "{app}: {checked:?}"
        );
        assert_eq!(
            verdict_of_drain(&dry_run, app),
            checked,
            "the dry run of {app}"
        );
        assert_eq!(verdict_of_drain(&live, app), checked, "the drain of {app}");
    }
}
