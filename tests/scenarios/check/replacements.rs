//! What is said of a pod's replacement, against what the real controllers and the real scheduler then do.

use offramp_tests::api::{items, merged};
use offramp_tests::process::Signal;

use super::add_node;
use crate::support::*;

const HOST: &str = "kubernetes.io/hostname";

/// The findings of `check` about the scene's own workloads. Other scenes share its cluster.
async fn findings(scene: &Scene, what: &str) -> Vec<Value> {
    let report = scene
        .on_management(&format!("check {what} -o json"))
        .await
        .json();
    let all = items(&report["clusters"][0]["findings"]).iter();
    all.filter(|it| it["workload"]["namespace"] == scene.name)
        .cloned()
        .collect()
}

#[track_caller]
fn finding<'a>(findings: &'a [Value], cause: &str, workload: &str) -> &'a Value {
    let mut all = findings.iter();
    all.find(|it| it["cause"] == cause && it["workload"]["name"] == workload)
        .unwrap_or_else(|| panic!("no {cause} of {workload} in {findings:#?}"))
}

async fn one_pod_finds_no_node(scene: &Scene, app: &str) {
    eventually(&format!("a pod of {app} finds no Node"), async || {
        scene.pods(app).await.iter().any(finds_no_node)
    })
    .await;
}

/// Returns the pod fields that use it.
async fn priority(scene: &Scene, name: &str, value: i32) -> Value {
    let name = format!("{}-{name}", scene.name);
    scene
        .workload
        .create("PriorityClass", &name, json!({"value": value}))
        .await;
    json!({"spec": {"priorityClassName": name}})
}

/// Creates the MachineDeployment `pool`, and returns its one Machine.
async fn pool_of_one(scene: &Scene) -> String {
    scene
        .create_pool("MachineDeployment", "pool", 1, json!({}))
        .await;
    scene.pool_machines("pool", 1).await.remove(0)
}

#[tokio::test]
async fn a_pod_that_ignores_the_cordon_blocks_a_machine_as_check_said() {
    let scene = Scene::managed("comes-back").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    let tolerant = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    scene.deploy("tolerant", 1, tolerant).await;
    scene
        .deploy("pinned", 1, json!({"spec": {"nodeName": node}}))
        .await;
    scene.machine("spare").await;
    scene.hooked("old").await;

    let found = findings(&scene, "--cluster prod").await;
    let pinned = finding(&found, "PodKeepsReturning", "pinned");
    let said = ["severity", "reason", "doubt"].map(|field| &pinned[field]);
    assert_eq!(said, ["blocks", "PodKeepsReturning", ""]);
    assert!(
        pinned["remedy"]
            .as_str()
            .unwrap()
            .contains("MachineDrainRule"),
        "{pinned}"
    );
    assert_ne!(
        finding(&found, "PodKeepsReturning", "tolerant")["doubt"],
        ""
    );
    // The command's own drain leaves such pods.
    scene
        .on_workload(&format!("drain {node} --dry-run"))
        .await
        .exits(0);

    scene.remove("old").await;
    scene.blocked_by("old", "PodKeepsReturning").await;
}

#[tokio::test]
async fn placeholders_give_way_and_a_preempted_workload_is_named() {
    let scene = Scene::unmanaged("placeholders").await;
    let (low, high) = (
        priority(&scene, "low", -10).await,
        priority(&scene, "high", 1000).await,
    );
    let old = add_node(&scene, "old", "a", json!({})).await;
    scene
        .deploy("web", 2, merged(requesting_cores(3), &high))
        .await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    let spare = add_node(&scene, "spare", "a", json!({})).await;
    scene
        .deploy("reserve", 2, merged(requesting_cores(4), &low))
        .await;

    assert_eq!(findings(&scene, "--cluster prod").await, [] as [Value; 0]);
    scene
        .on_workload(&format!("drain {old} --timeout 150s"))
        .await
        .exits(0);
    scene.serving("web", 2).await;

    scene.workload.delete("Deployment", "reserve").await;
    add_node(&scene, "third", "a", json!({})).await;
    scene.deploy("batch", 1, requesting_cores(7)).await;
    scene
        .on_workload(&format!("drain {spare} --dry-run"))
        .await
        .exits(0)
        .says("Note: Pod placeholders/batch-");
    scene
        .on_workload(&format!("drain {spare} --timeout 150s"))
        .await
        .exits(0);
    one_pod_finds_no_node(&scene, "batch").await;
}

#[tokio::test]
async fn pending_pods_that_cannot_use_a_new_node_take_none_of_its_room() {
    let scene = Scene::unmanaged("cannot-use").await;
    let old = pool_of_one(&scene).await;
    scene.deploy("web", 2, requesting_cores(4)).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    let gated = merged(
        requesting_cores(6),
        &json!({"spec": {"schedulingGates": [{"name": "lab.test/queue"}]}}),
    );
    scene
        .create_workload("Deployment", "gated", json!({}), gated)
        .await;
    let small =
        json!({"metadata": {"labels": {"size": "small"}}, "status": {"allocatable": {"cpu": "1"}}});
    add_node(&scene, "small", "a", small).await;
    let agent = merged(
        requesting_cores(6),
        &json!({"spec": {"nodeSelector": {"size": "small"}}}),
    );
    scene
        .create_workload("DaemonSet", "agent", json!({}), agent)
        .await;
    for app in ["gated", "agent"] {
        one_pod_finds_no_node(&scene, app).await;
    }

    assert_eq!(findings(&scene, "md/pool").await, [] as [Value; 0]);
    super::roll_out(&scene, "second").await;
    scene.management.gone("Machine", &old).await;
    scene.serving("web", 2).await;
}

#[tokio::test]
async fn a_pod_that_was_shrunk_in_place_needs_the_room_of_its_template() {
    let scene = Scene::empty(Lab::shared(), "shrunk").await;
    let old = add_node(&scene, "old", "a", json!({})).await;
    scene.deploy("web", 1, requesting_cores(6)).await;
    let pod = scene.serving("web", 1).await.remove(0);
    let resize = format!(
        "kubectl patch pod {} -n shrunk --subresource resize -p '{}'",
        name(&pod),
        requesting_cores(1)
    );
    scene.shell("workload", &resize).await.exits(0);
    add_node(
        &scene,
        "small",
        "a",
        json!({"status": {"allocatable": {"cpu": "4"}}}),
    )
    .await;

    scene
        .on_workload(&format!("drain {old} --dry-run"))
        .await
        .says("6000m cpu");
    scene.on_workload(&format!("drain {old}")).await.exits(0);
    one_pod_finds_no_node(&scene, "web").await;
}

#[tokio::test]
async fn a_label_that_was_set_by_hand_is_not_expected_on_a_new_node() {
    let scene = Scene::unmanaged("hand-label").await;
    let node = scene.node(&pool_of_one(&scene).await);
    scene
        .shell("workload", &format!("kubectl label node {node} disk=fast"))
        .await
        .exits(0);
    scene
        .deploy(
            "web",
            2,
            json!({"spec": {"nodeSelector": {"disk": "fast"}}}),
        )
        .await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;

    let found = findings(&scene, "md/pool").await;
    let doubt = &finding(&found, "NoRoom", "web")["doubt"];
    assert!(doubt.as_str().unwrap().contains("label disk"), "{doubt}");
    // The old Machine is drained only once the new one is Ready.
    super::roll_out(&scene, "second").await;
    one_pod_finds_no_node(&scene, "web").await;
}

#[tokio::test]
async fn a_surge_that_its_own_spread_keeps_out_is_foreseen() {
    let scene = Scene::empty(Lab::shared(), "own-spread").await;
    let old = add_node(&scene, "old", "a", json!({})).await;
    add_node(&scene, "other", "a", json!({})).await;
    let spread = json!({
        "maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "web"}}, "matchLabelKeys": ["pod-template-hash"],
    });
    scene
        .deploy(
            "web",
            2,
            json!({"spec": {"topologySpreadConstraints": [spread]}}),
        )
        .await;
    scene.budget("web", "web", json!({"minAvailable": 2})).await;

    scene
        .on_workload(&format!("drain {old} --surge=when-blocked --dry-run"))
        .await
        .exits(3);
    // No timeout: that would undo the surge, perhaps before a slow scheduler has judged the replacement.
    let mut drain = start_drain(&scene, &old, "--surge=when-blocked");
    eventually("the replacement finds no Node", async || {
        assert_eq!(drain.exit_status(), None, "{}", drain.log());
        scene.pods("web").await.iter().any(finds_no_node)
    })
    .await;
    drain.signal(Signal::INT);
    assert_eq!(drain.exited().await.code(), Some(3), "{}", drain.log());
}

#[tokio::test]
async fn a_job_that_an_eviction_fails_is_not_said_to_start_again() {
    let scene = Scene::unmanaged("job-fails").await;
    let old = add_node(&scene, "old", "a", json!({})).await;
    let ignore =
        json!({"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]});
    for (app, policy) in [("fragile", Value::Null), ("tough", ignore)] {
        let spec = json!({"selector": null, "backoffLimit": 0, "podFailurePolicy": policy});
        scene
            .create_workload(
                "Job",
                app,
                spec,
                json!({"spec": {"restartPolicy": "Never"}}),
            )
            .await;
        scene.serving(app, 1).await;
    }
    let spare = add_node(&scene, "spare", "a", json!({})).await;

    let found = findings(&scene, "--cluster prod").await;
    finding(&found, "JobFails", "fragile");
    finding(&found, "RunningJob", "tough");
    assert_eq!(found.len(), 2, "{found:#?}");
    scene.on_workload(&format!("drain {old}")).await.exits(0);
    scene
        .workload
        .until("Job", "fragile", "fails", |job| {
            condition(job, "Failed")["status"] == "True"
        })
        .await;
    scene.serving_on("tough", &spare).await;
}

#[tokio::test]
async fn a_stateful_set_is_not_expected_to_replace_a_pod_behind_one_that_is_down() {
    let scene = Scene::empty(Lab::shared(), "in-line").await;
    let old = add_node(&scene, "old", "a", json!({})).await;
    scene
        .create_workload("StatefulSet", "db", json!({"replicas": 3}), json!({}))
        .await;
    scene.serving("db", 3).await;
    scene.budget("db", "db", json!({"minAvailable": 1})).await;
    add_node(&scene, "spare", "a", json!({})).await;
    let dry_run = format!("drain {old} --dry-run");
    scene.on_workload(&dry_run).await.exits(0);

    // The drain skips the first pod, so that it stays down.
    let broken = merged(
        annotated(sim::CRASHING, ""),
        &labelled(capi::DRAIN_LABEL, "skip"),
    );
    scene.workload.patch("Pod", "db-0", broken).await;
    scene
        .workload
        .until("PodDisruptionBudget", "db", "counts two", |it| {
            it["status"]["currentHealthy"] == 2
        })
        .await;
    scene.on_workload(&dry_run).await.exits(3);
    scene
        .on_workload(&format!("drain {old} --timeout 15s"))
        .await
        .exits(3);
}
