//! `check`, a dry run and a drain offer the same first remedy. Run as printed, it finishes the drain, and does no more
//! harm than it says.

use offramp::Blocker;
use offramp_tests::api::{items, merged};

use super::{add_node, admission::add_webhook, first};
use crate::support::*;

/// A scene, and its only Node so far.
async fn start(name: &str) -> (Scene, String) {
    let scene = Scene::empty(Lab::shared(), name).await;
    let node = add_node(&scene, "old", "a", json!({})).await;
    (scene, node)
}

async fn enforce_restricted_pods(scene: &Scene) {
    let level = labelled("pod-security.kubernetes.io/enforce", "restricted");
    scene.workload.patch("Namespace", &scene.name, level).await;
}

async fn blockers(scene: &Scene, node: &str, flags: &str) -> Vec<Blocker> {
    let output = scene
        .on_workload(&format!("drain {node} -o json {flags}"))
        .await;
    serde_json::from_value(output.exits(3).json()["nodes"][0]["blockers"].take()).unwrap()
}

#[track_caller]
fn of<'a>(blockers: &'a [Blocker], app: &str) -> &'a Blocker {
    let found = blockers
        .iter()
        .find(|it| it.owner.as_ref().is_some_and(|owner| owner.name == app));
    found.unwrap_or_else(|| panic!("no blocker for {app} in {blockers:#?}"))
}

/// Drains until it is blocked, and returns each app's blocker. `check` and a dry run must have foreseen its reason and
/// its first remedy.
async fn agreed<const N: usize>(
    scene: &Scene,
    node: &str,
    reason: &str,
    apps: [&str; N],
) -> [Blocker; N] {
    let check = scene.on_workload("check -o json").await.json();
    let dry_run = blockers(scene, node, "--dry-run").await;
    let live = blockers(scene, node, "--timeout 10s").await;
    apps.map(|app| {
        let is_its = |it: &&Value| {
            it["workload"]["namespace"] == scene.name && it["workload"]["name"] == app
        };
        let mut findings = items(&check["clusters"][0]["findings"])
            .iter()
            .filter(is_its);
        let finding = findings.find(|it| it["reason"] == reason && it["severity"] == "blocks");
        let finding = finding.unwrap_or_else(|| panic!("no {reason} for {app} in {check:#}"));
        for blocker in [of(&dry_run, app), of(&live, app)] {
            assert_eq!(
                (
                    &*blocker.reason().label(),
                    blocker.waiting_can_help,
                    first(&blocker.remedy)
                ),
                (reason, false, first(finding["remedy"].as_str().unwrap())),
                "{blocker:?}"
            );
        }
        of(&live, app).clone()
    })
}

async fn assert_finishes(scene: &Scene, node: &str, remedies: impl IntoIterator<Item = &str>) {
    for command in remedies.into_iter().flat_map(commands) {
        run_as_printed(scene, "workload", command).await;
    }
    scene
        .on_workload(&format!("drain {node} --timeout 60s"))
        .await
        .exits(0);
}

#[track_caller]
fn assert_starts_no_extra_pod(blocker: &Blocker) {
    let remedy = &blocker.remedy;
    assert!(
        !remedy.contains("surge=") && !remedy.contains("kubectl scale"),
        "{remedy}"
    );
}

#[tokio::test]
async fn a_finished_pod_does_not_hide_a_budget_that_never_allows_and_surge_cures_it() {
    let (scene, node) = start("finished-peer").await;
    scene.deploy("web", 1, json!({})).await;
    let spec = json!({"restartPolicy": "Never", "nodeSelector": {"no": "node"}, "containers": [{"name": "a", "image": "a"}]});
    scene
        .workload
        .create(
            "Pod",
            "migration",
            merged(labelled("app", "web"), &json!({"spec": spec})),
        )
        .await;
    let finished = json!({"status": {"phase": "Succeeded"}});
    scene
        .workload
        .try_patch_status("Pod", "migration", finished)
        .await
        .unwrap();
    scene.budget("web", "web", json!({"minAvailable": 1})).await;
    add_node(&scene, "spare", "a", json!({})).await;
    let serving = scene.low_water_mark("web", 1).await;

    let [web] = agreed(&scene, &node, "BudgetNeverAllows", ["web"]).await;
    assert!(first(&web.remedy).contains("surge=when-blocked"), "{web:?}");
    assert_finishes(&scene, &node, [first(&web.remedy)]).await;
    assert_eq!(serving.lowest(), 1);
}

#[tokio::test]
async fn a_budget_that_cannot_count_its_pods_quotes_its_controller() {
    let (scene, node) = start("uncounted").await;
    let job = json!({"manualSelector": false, "selector": null, "parallelism": 2});
    scene
        .create_workload(
            "Job",
            "batch",
            job,
            json!({"spec": {"restartPolicy": "Never"}}),
        )
        .await;
    scene.serving("batch", 2).await;
    let owner = json!({"apiVersion": "lab.test/v1", "kind": "Database", "name": "db", "uid": "1", "controller": true});
    for pod in ["db-0", "db-1"] {
        scene
            .pod(
                pod,
                &node,
                json!({"metadata": {"labels": {"app": "db"}, "ownerReferences": [owner]}}),
            )
            .await;
    }
    let mut errors = Vec::new();
    for app in ["batch", "db"] {
        let spec =
            json!({"spec": {"selector": {"matchLabels": {"app": app}}, "maxUnavailable": 1}});
        scene
            .workload
            .create("PodDisruptionBudget", app, spec)
            .await;
        let has_failed = |it: &Value| it["status"]["conditions"][0]["reason"] == "SyncFailed";
        scene
            .workload
            .until("PodDisruptionBudget", app, "has failed", has_failed)
            .await;
        let budget = scene.workload.get("PodDisruptionBudget", app).await;
        errors.push(
            budget["status"]["conditions"][0]["message"]
                .as_str()
                .unwrap()
                .to_owned(),
        );
    }
    add_node(&scene, "spare", "a", json!({})).await;

    let held = agreed(&scene, &node, "BudgetNeverAllows", ["batch", "db"]).await;
    for (blocker, error) in held.iter().zip(errors) {
        assert!(blocker.message.contains(&error), "{blocker:?}");
    }
    assert_finishes(&scene, &node, held.iter().map(|it| first(&it.remedy))).await;
}

#[tokio::test]
async fn no_remedy_doubles_what_must_run_once() {
    let (scene, node) = start("runs-once").await;
    let mount = scene.volume("data", json!({})).await;
    let recreate = json!({"replicas": 1, "strategy": {"type": "Recreate"}});
    scene
        .create_workload("Deployment", "alone", recreate, mount)
        .await;
    scene.serving("alone", 1).await;
    scene.database("db", json!({})).await;
    let mut port = requesting_cores(0);
    port["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
    scene.deploy("port", 1, port).await;
    let apps = ["alone", "db", "port"];
    for app in apps {
        scene.budget(app, app, json!({"minAvailable": 1})).await;
    }
    add_node(&scene, "spare", "a", json!({})).await;

    let held = agreed(&scene, &node, "BudgetNeverAllows", apps).await;
    held.iter().for_each(assert_starts_no_extra_pod);
    assert!(
        held.iter().all(|it| first(&it.remedy).contains("down")),
        "{held:?}"
    );
    assert_finishes(&scene, &node, held.iter().map(|it| first(&it.remedy))).await;
}

#[tokio::test]
async fn a_remedy_names_the_rollout_and_leaves_its_replica_set_alone() {
    let (scene, node) = start("argo").await;
    let labels =
        json!({"metadata": {"labels": {"app": "web", "rollouts-pod-template-hash": "abc"}}});
    let spec = json!({"replicas": 1, "selector": {"matchLabels": labels["metadata"]["labels"]}});
    scene
        .create_workload("ReplicaSet", "web-abc", spec, labels)
        .await;
    scene.serving("web", 1).await;
    scene.budget("web", "web", json!({"minAvailable": 1})).await;
    add_node(&scene, "spare", "a", json!({})).await;

    let [web] = agreed(&scene, &node, "BudgetNeverAllows", ["web"]).await;
    assert!(
        web.remedy.contains("Rollout argo/web") && !web.remedy.contains("abc"),
        "{web:?}"
    );
    assert_finishes(&scene, &node, [first(&web.remedy)]).await;
}

#[tokio::test]
async fn a_refused_replacement_needs_a_person_is_quoted_and_is_offered_no_surge() {
    let (scene, node) = start("refused").await;
    scene.deploy("web", 2, json!({})).await;
    scene.budget("web", "web", json!({"minAvailable": 1})).await;
    scene
        .create_workload("StatefulSet", "db", json!({"replicas": 2}), json!({}))
        .await;
    scene.serving("db", 2).await;
    scene.budget("db", "db", json!({"maxUnavailable": 1})).await;
    add_node(&scene, "spare", "a", json!({})).await;
    enforce_restricted_pods(&scene).await;

    let live = blockers(&scene, &node, "--timeout 15s").await;
    let held = [of(&live, "web"), of(&live, "db")];
    for blocker in held {
        assert_eq!(
            (&*blocker.reason().label(), blocker.waiting_can_help),
            ("ReplacementRefused", false),
            "{blocker:?}"
        );
        assert!(
            blocker.message.contains("violates PodSecurity"),
            "{blocker:?}"
        );
        assert_starts_no_extra_pod(blocker);
    }
    assert_finishes(&scene, &node, held.map(|it| it.remedy.as_str())).await;
}

#[tokio::test]
async fn a_drain_offers_no_extra_pod_that_a_quota_would_refuse() {
    let (scene, node) = start("quota-full").await;
    scene.deploy("web", 1, json!({})).await;
    scene.budget("web", "web", json!({"minAvailable": 1})).await;
    add_node(&scene, "spare", "a", json!({})).await;
    scene.quota(1).await;

    let [web] = agreed(&scene, &node, "BudgetNeverAllows", ["web"]).await;
    assert_starts_no_extra_pod(&web);
    assert_finishes(&scene, &node, [first(&web.remedy)]).await;
}

#[tokio::test]
async fn a_full_quota_needs_nobody_while_the_evicted_pod_stops() {
    let (scene, node) = start("quota-turns").await;
    let mut slow = annotated(sim::STOP_MS, "20000");
    slow["spec"] = json!({"terminationGracePeriodSeconds": 60});
    scene.deploy("web", 2, slow).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    add_node(&scene, "spare", "a", json!({})).await;
    scene.quota(2).await;

    let live = blockers(&scene, &node, "--timeout 8s").await;
    assert!(live.iter().all(|it| it.waiting_can_help), "{live:#?}");
    assert!(
        live.iter().any(|it| it.message.contains("a full quota")),
        "{live:#?}"
    );
    scene
        .on_workload(&format!("drain {node} --timeout 140s"))
        .await
        .exits(0);
}

#[tokio::test]
async fn a_dry_run_on_the_server_foresees_a_refused_replacement() {
    let (scene, node) = start("rehearsed").await;
    scene.deploy("web", 2, json!({})).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    add_node(&scene, "spare", "a", json!({})).await;
    enforce_restricted_pods(&scene).await;

    let foreseen = blockers(&scene, &node, "--dry-run=server").await;
    let live = blockers(&scene, &node, "--timeout 10s").await;
    let [foreseen, live] = [&foreseen, &live].map(|it| of(it, "web"));
    assert_eq!(foreseen.reason().label(), "ReplacementRefused");
    assert_eq!(
        (foreseen.reason(), first(&foreseen.remedy)),
        (live.reason(), first(&live.remedy))
    );
    assert_finishes(&scene, &node, [first(&live.remedy)]).await;
}

#[tokio::test]
async fn a_budget_over_a_label_that_the_template_lacks_is_foreseen_and_gets_no_extra_pod() {
    let (scene, node) = start("relabelled").await;
    scene.deploy("web", 2, json!({})).await;
    for pod in scene.pods("web").await {
        scene
            .workload
            .patch("Pod", name(&pod), labelled("ready", "yes"))
            .await;
    }
    let spec = json!({"spec": {"selector": {"matchLabels": {"ready": "yes"}}, "minAvailable": 1}});
    let kube = &scene.workload;
    kube.create("PodDisruptionBudget", "web", spec).await;
    kube.until("PodDisruptionBudget", "web", "is counted", |it| {
        it["status"]["currentHealthy"] == 2
    })
    .await;
    add_node(&scene, "spare", "a", json!({})).await;

    let [web] = agreed(&scene, &node, "BudgetNeverAllows", ["web"]).await;
    assert_starts_no_extra_pod(&web);
    assert_finishes(&scene, &node, [first(&web.remedy)]).await;
}

#[tokio::test]
async fn a_drain_that_a_dead_webhook_holds_prints_the_command_that_frees_it() {
    let scene = Scene::empty(Lab::private(), "left-behind").await;
    let node = add_node(&scene, "old", "a", json!({})).await;
    let apps = [("created", "pods"), ("bound", "pods/binding")];
    for (app, _) in apps {
        scene.deploy(app, 2, json!({})).await;
        scene.budget(app, app, json!({"maxUnavailable": 1})).await;
    }
    add_node(&scene, "spare", "a", json!({})).await;
    for (app, resource) in apps {
        let mut gone =
            json!({"clientConfig": {"service": {"namespace": "uninstalled", "name": app}}});
        if resource == "pods" {
            gone["objectSelector"] = json!({"matchLabels": {"app": app}});
        }
        add_webhook(&scene, app, ("CREATE", resource), gone).await;
    }
    scene.on_workload("check").await.exits(3);

    let live = blockers(&scene, &node, "--timeout 15s").await;
    let held = apps.map(|(app, _)| of(&live, app));
    for blocker in held {
        assert_eq!(
            blocker.reason().label(),
            "ReplacementRefused",
            "{blocker:?}"
        );
        assert!(!blocker.waiting_can_help, "{blocker:?}");
    }
    assert_finishes(&scene, &node, held.map(|it| first(&it.remedy))).await;
}

#[tokio::test]
async fn with_no_room_for_an_extra_pod_none_is_offered() {
    let (scene, node) = start("cramped").await;
    for (app, replicas, budget) in [
        ("single", 1, json!({"minAvailable": 1})),
        ("pair", 2, json!({"maxUnavailable": 0})),
    ] {
        scene.deploy(app, replicas, json!({})).await;
        scene.budget(app, app, budget).await;
    }

    let held = agreed(&scene, &node, "BudgetNeverAllows", ["single", "pair"]).await;
    held.iter().for_each(assert_starts_no_extra_pod);
    assert!(
        held.iter().all(|it| it.remedy.contains("down to 0 Ready")),
        "{held:?}"
    );
    assert_finishes(&scene, &node, held.iter().map(|it| first(&it.remedy))).await;
}

#[tokio::test]
async fn a_replacement_with_no_room_has_one_remedy_before_and_during_the_drain() {
    let (scene, node) = start("no-node").await;
    scene.deploy("web", 2, json!({})).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;

    let [web] = agreed(&scene, &node, "ReplacementUnschedulable", ["web"]).await;
    assert!(web.remedy.starts_with("Add a Node"), "{web:?}");
    assert_finishes(&scene, &node, [web.remedy.as_str()]).await;
}

#[tokio::test]
async fn a_shared_budget_gets_one_more_replica_and_no_more() {
    let (scene, node) = start("shared").await;
    let tier = labelled("tier", "all");
    scene.deploy("web", 1, tier.clone()).await;
    // A paused Deployment cannot surge, so the replica comes first.
    scene
        .workload
        .patch("Deployment", "web", json!({"spec": {"paused": true}}))
        .await;
    let spare = add_node(&scene, "spare", "a", json!({})).await;
    let elsewhere = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": spare}}});
    scene.deploy("other", 3, merged(tier, &elsewhere)).await;
    let spec = json!({"spec": {"selector": {"matchLabels": {"tier": "all"}}, "minAvailable": 4}});
    scene
        .workload
        .create("PodDisruptionBudget", "all", spec)
        .await;
    let is_counted = |it: &Value| it["status"]["currentHealthy"] == 4;
    scene
        .workload
        .until("PodDisruptionBudget", "all", "is counted", is_counted)
        .await;

    let [web] = agreed(&scene, &node, "BudgetNeverAllows", ["web"]).await;
    assert!(first(&web.remedy).ends_with("--replicas=2`"), "{web:?}");
    assert_finishes(&scene, &node, [first(&web.remedy)]).await;
}

#[tokio::test]
async fn of_several_budgets_the_one_that_stays_lets_the_drain_finish() {
    let (scene, node) = start("left-over").await;
    scene.deploy("web", 2, json!({})).await;
    scene
        .budget("a", "web", json!({"minAvailable": "100%"}))
        .await;
    scene.budget("b", "web", json!({"maxUnavailable": 1})).await;
    add_node(&scene, "spare", "a", json!({})).await;
    let serving = scene.low_water_mark("web", 2).await;

    let [web] = agreed(&scene, &node, "MultipleBudgets", ["web"]).await;
    assert_finishes(&scene, &node, [first(&web.remedy)]).await;
    assert_eq!(serving.lowest(), 1);
}

#[tokio::test]
async fn the_printed_drain_rule_frees_a_machine_from_a_pod_that_ignores_the_cordon() {
    let scene = Scene::managed("skip-rule").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene
        .deploy("agent", 1, json!({"spec": {"nodeName": node}}))
        .await;
    scene.remove("old").await;

    let blocker = scene.blocked_by("old", "PodKeepsReturning").await;
    let remedy = first(&blocker.remedy);
    assert!(remedy.contains("in the management cluster"), "{remedy}");
    run_as_printed(&scene, "management", commands(remedy)[0]).await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
    assert_eq!(
        scene.workload.list("ReplicaSet", "app=agent").await.len(),
        1,
        "nothing was restarted"
    );
}
