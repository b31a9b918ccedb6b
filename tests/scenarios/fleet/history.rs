//! The next morning: `kubectl offramp history`, and the outcome on each record.

use offramp_tests::api::items;

use super::*;

async fn history(scene: &Scene, arguments: &str) -> Vec<Value> {
    let answer = scene
        .on_management(&format!("history {arguments} -o json"))
        .await;
    items(&answer.exits(0).json()["entries"]).to_vec()
}

#[tokio::test]
async fn history_tells_a_clean_removal_from_a_forced_a_skipped_and_a_losing_one() {
    let scene = Scene::managed("history").await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.machine("clean").await;
    scene
        .machine_with("skipped", annotated(capi::EXCLUDE_DRAIN, "true"))
        .await;
    scene
        .pod("bare", &scene.machine("losing").await, json!({}))
        .await;
    let patched = scene.machine("patched").await;
    scene.pod("scratch", &patched, json!({})).await;
    for machine in ["clean", "skipped", "losing"] {
        scene.remove(machine).await;
        scene.finished(machine).await;
    }
    let maintenance = json!({"spec": {"cluster": CLUSTER, "nodes": [patched], "force": true}});
    scene
        .management
        .create("NodeMaintenance", "disk", maintenance)
        .await;
    let is_drained = |it: &Value| condition(it, "Drained")["status"] == "True";
    scene
        .management
        .until("NodeMaintenance", "disk", "is drained", is_drained)
        .await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    let running = history(&scene, "machine/old -n history").await;
    assert_eq!(
        (&running[0]["endTime"], &running[0]["outcome"]),
        (&Value::Null, &json!([]))
    );
    scene
        .on_management("force old --override-pdbs-after 8s --yes")
        .await
        .exits(0);
    scene.finished("old").await;
    scene
        .on_management("restore machine/patched")
        .await
        .exits(0);
    scene
        .on_management("why nodemaintenance/disk --wait")
        .await
        .exits(0);

    let entries = history(&scene, "--cluster history/prod").await;
    let found = entries
        .iter()
        .map(|it| json!([it["object"]["name"], it["outcome"]]));
    let expected = json!([
        ["clean", ["Clean"]],
        ["skipped", ["Skipped"]],
        ["losing", ["Lost"]],
        ["disk", ["Lost"]],
        ["old", ["Forced"]],
    ]);
    let mut found = Vec::from_iter(found);
    let mut expected = items(&expected).to_vec();
    // Several begin within one second.
    found.sort_by_key(Value::to_string);
    expected.sort_by_key(Value::to_string);
    assert_eq!(found, expected);
    let entry = |name: &str| {
        entries
            .iter()
            .find(|it| it["object"]["name"] == name)
            .unwrap()
    };
    assert_eq!(entry("old")["heldLongestBy"]["subject"]["name"], "held");
    assert!(entry("old")["seconds"].as_u64() >= entry("old")["heldLongestBy"]["seconds"].as_u64());
    assert_eq!(entry("disk")["heldLongestBy"]["reason"], "Held");

    let text = scene.on_management("history -n history").await.exits(0);
    text.says("BudgetNeverAllows for ")
        .says("1 Clean, 1 Forced, 2 Lost, 1 Skipped");
    assert_eq!(
        history(&scene, "-n history --since 0s").await,
        [Value::Null; 0]
    );
    assert_eq!(
        history(&scene, "cluster other -n history").await,
        [Value::Null; 0]
    );
    let table = scene
        .shell("management", "kubectl get machineremovals -n history")
        .await
        .exits(0)
        .stdout;
    let row = table.lines().find(|it| it.contains(" old ")).unwrap();
    assert!(
        table.contains("OUTCOME") && row.contains("Forced"),
        "{table}"
    );
    scene
        .on_management("why old")
        .await
        .exits(0)
        .says("Outcome: Forced");
}

#[tokio::test]
async fn history_that_cannot_be_read_is_an_error_and_not_a_quiet_night() {
    let scene = Scene::unmanaged("no-history").await;
    scene.user("management", "stranger", json!([])).await;
    process::run(scene.cli("stranger", "history"))
        .await
        .exits(1)
        .says("forbidden");
    scene
        .on_workload("history")
        .await
        .exits(1)
        .says("not installed");
    scene
        .on_management("history --since yesterday")
        .await
        .exits(2);
}
