//! Replacements that cannot come, and Deployments that change in mid-surge.

use offramp_tests::api::merged;

use super::*;

#[tokio::test]
async fn a_full_quota_is_quoted_and_does_not_cost_the_budget_its_slot() {
    let scene = Scene::unmanaged("surge-quota").await;
    let node = scene.machine("old").await;
    scene.deploy("web", 2, json!({})).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    scene.quota(2).await;
    let endpoints = scene.ready_endpoints("web", 2).await;
    scene.machine("spare").await;

    scene
        .on_workload(&format!("drain {node} --surge always --timeout 140s"))
        .await
        .exits(0)
        .says("is back in its ReplicaSet: its replacement cannot be created")
        .says("exceeded quota");
    assert_eq!(endpoints.lowest(), 1);
    assert!(
        pod_patches(&scene) <= 4,
        "each pod is isolated and undone at most once"
    );
}

#[tokio::test]
async fn a_replacement_that_fits_nowhere_is_named_and_undone_once() {
    let settings = json!({"metadata": {
        "labels": {marks::MODE: "manage"},
        "annotations": {surge::MODE: "when-blocked", surge::TIMEOUT: "20s"},
    }});
    let scene = Scene::on(Lab::shared(), "surge-affinity", settings).await;
    let mut offramp = scene.offramp().await;
    scene.machine("old").await;
    let apart = json!([{"topologyKey": "scene", "labelSelector": {"matchLabels": {"app": "web"}}}]);
    let affinity =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}});
    scene
        .deploy("web", 1, json!({"spec": {"affinity": affinity}}))
        .await;
    scene.budget("web", "web", json!({"minAvailable": 1})).await;
    let endpoints = scene.ready_endpoints("web", 1).await;
    scene.machine("spare").await;
    scene.remove("old").await;

    let pod = in_mid_surge(&scene).await;
    let record = scene.record("old", "quotes the scheduler", |record| {
        record
            .blockers
            .iter()
            .any(|it| it.reason == "WaitingForReplacement" && it.message.contains("anti-affinity"))
    });
    let waiting = record.await.blockers.remove(0);
    assert!(waiting.waiting_can_help && waiting.causes[0].name != name(&pod));
    assert!(
        scene.event("SurgeUndone").await["message"]
            .as_str()
            .unwrap()
            .contains("anti-affinity")
    );
    assert_undone(&scene, &pod).await;

    // That the surge was undone is noted on the pod itself, so a restarted drain does not try it again.
    offramp.process("drain").restart();
    stays(seconds(8), "the pod is not surged again", async || {
        pod_patches(&scene) == 2
    })
    .await;
    let blocker = scene.blocked_by("old", "BudgetNeverAllows").await;
    assert_eq!(endpoints.lowest(), 1);
    run_as_printed(&scene, "workload", commands(&blocker.message)[0]).await;
    in_mid_surge(&scene).await;
}

/// Machine `old`, with the only pod of `web`, and a spare. As with a leader's lock, no other pod becomes Ready.
async fn only_the_leader_is_ready(scene: &Scene) -> (String, Value) {
    let node = scene.machine("old").await;
    scene
        .create_workload(
            "Deployment",
            "web",
            json!({}),
            annotated(sim::START_MS, "3600000"),
        )
        .await;
    let pod = eventually("it is scheduled", async || {
        scene
            .pods("web")
            .await
            .pop()
            .filter(|pod| pod["spec"]["nodeName"] == node)
    })
    .await;
    let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    scene
        .workload
        .try_patch_status("Pod", name(&pod), ready)
        .await
        .unwrap();
    scene.machine("spare").await;
    (node, pod)
}

async fn assert_leader_is_undone_and_then_evicted(scene: &Scene, flags: &str) {
    let (node, pod) = only_the_leader_is_ready(scene).await;
    scene
        .workload
        .annotate("Deployment", "web", surge::MODE, "always")
        .await;
    let mut drain = start_drain(scene, &node, flags);
    let ended = async || drain.exit_status();
    let status = offramp_tests::within(seconds(700), "the drain ends", ended).await;
    let log = drain.log();
    assert!(
        status.success() && log.contains("is back in its ReplicaSet"),
        "{log}"
    );
    let evicted: Vec<_> = scene
        .accepted_evictions()
        .into_iter()
        .map(|it| it.name)
        .collect();
    assert_eq!(
        (evicted, pod_patches(scene)),
        (vec![name(&pod).to_owned()], 2)
    );
}

#[tokio::test]
async fn a_leader_whose_deployment_asks_for_surge_is_undone_and_then_evicted() {
    let scene = Scene::unmanaged("surge-leader").await;
    assert_leader_is_undone_and_then_evicted(&scene, "--surge-timeout 4s").await;
}

#[tokio::test]
#[ignore = "waits for the default surge timeout of 10 minutes"]
async fn with_no_flag_the_cli_outlasts_a_surge_that_only_the_deployment_asks_for() {
    let scene = Scene::unmanaged("surge-leader-default").await;
    assert_leader_is_undone_and_then_evicted(&scene, "").await;
}

#[tokio::test]
async fn a_deployment_that_is_made_again_in_mid_drain_surges() {
    let scene = Scene::unmanaged("surge-recreated").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    scene.machine("spare").await;
    let orphaning = format!(
        "kubectl delete deployment web -n {} --cascade=orphan",
        scene.name
    );
    scene.shell("workload", &orphaning).await.exits(0);
    let mut drain = start_drain(&scene, &node, "--surge when-blocked --timeout 1m");
    eventually("the Deployment is missed", async || {
        drain.log().contains("is gone")
    })
    .await;

    scene
        .create_workload("Deployment", "web", json!({}), json!({}))
        .await;
    assert!(drain.exited().await.success(), "{}", drain.log());
    assert_eq!(endpoints.lowest(), 1);
}

#[tokio::test]
async fn a_replacement_that_never_becomes_ready_is_undone() {
    let scene = Scene::unmanaged("surge-lock").await;
    let (node, pod) = only_the_leader_is_ready(&scene).await;
    scene.budget("web", "web", json!({"minAvailable": 1})).await;

    let drain = start_drain(&scene, &node, "--surge always --surge-timeout 4s");
    eventually("the budget blocks again", async || {
        drain.log().contains("blocked: ")
    })
    .await;
    assert!(drain.log().contains("is not Ready yet"), "{}", drain.log());
    assert_undone(&scene, &pod).await;
}

#[tokio::test]
async fn a_deployment_that_is_scaled_to_zero_or_deleted_takes_its_isolated_pod_along() {
    for (name, is_deleted) in [("surge-zero", false), ("surge-deleted", true)] {
        let scene = Scene::unmanaged(name).await;
        let (node, _) = lone_replica(&scene, json!({})).await;
        let mut drain = start_drain(&scene, &node, "--surge when-blocked");
        in_mid_surge(&scene).await;
        if is_deleted {
            // The Deployment still owns the isolated pod, so the garbage collector deletes it even with no drain
            // running.
            drain.kill();
            scene.workload.delete("Deployment", "web").await;
        } else {
            scene
                .workload
                .patch("Deployment", "web", json!({"spec": {"replicas": 0}}))
                .await;
            assert!(drain.exited().await.success(), "{}", drain.log());
        }
        eventually("no pod is left", async || {
            scene.pods("web").await.is_empty()
        })
        .await;
    }
}

#[tokio::test]
async fn a_rollout_in_mid_surge_is_rolled_forward_with() {
    let scene = Scene::unmanaged("surge-rollout").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    let mut drain = start_drain(&scene, &node, "--surge when-blocked --surge-timeout 10s");
    let pod = in_mid_surge(&scene).await;
    // The old ReplicaSet goes at once, so there is nothing to return to when the timeout comes.
    let strategy = json!({"spec": {"revisionHistoryLimit": 0, "strategy": {"rollingUpdate": {"maxUnavailable": 1}}}});
    let template = json!({"spec": {"template": annotated("lab/version", "2")}});
    scene
        .workload
        .patch("Deployment", "web", merged(strategy, &template))
        .await;
    eventually("the timeout has passed", async || {
        drain.log().contains("It cannot surge: after 10s")
    })
    .await;
    assert_eq!(
        isolated_pods(&scene).await[0]["metadata"]["uid"],
        pod["metadata"]["uid"]
    );

    scene.machine("spare").await;
    assert!(drain.exited().await.success(), "{}", drain.log());
    assert_eq!(
        scene.serving("web", 1).await[0]["metadata"]["annotations"]["lab/version"],
        "2"
    );
    assert_eq!((endpoints.lowest(), pod_patches(&scene)), (1, 2));
}

#[tokio::test]
async fn the_charts_rights_suffice_and_without_the_patch_a_pod_is_evicted_as_usual() {
    let scene = Scene::unmanaged("surge-rights").await;
    let node = scene.machine("old").await;
    let rights = std::fs::read_to_string(
        offramp_tests::tools::repository().join("deploy/chart/rights.yaml"),
    )
    .unwrap();
    let all = offramp_tests::api::documents(&rights)[0]["drain"]["managementCluster"].take();
    let mut fewer = all.as_array().unwrap().clone();
    fewer.retain(|rule| {
        *rule != json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["patch"]})
    });
    let cases = [
        ("all", all, "has been replaced"),
        ("fewer", json!(fewer), "cannot patch resource \"pods\""),
    ];
    for (user, rules, _) in &cases {
        scene.deploy(user, 1, json!({})).await;
        scene.user("workload", user, rules.clone()).await;
    }
    scene.machine("spare").await;
    for (user, _, words) in cases {
        let drain = scene.cli(
            user,
            &format!("drain {node} --surge always --pod-selector app={user}"),
        );
        process::run(drain).await.exits(0).says(words);
    }
}

#[tokio::test]
async fn an_invalid_mode_on_a_machine_is_named_and_counts_as_never() {
    let settings = json!({"metadata": {"labels": {marks::MODE: "manage"}, "annotations": {surge::MODE: "always"}}});
    let scene = Scene::on(Lab::shared(), "surge-invalid", settings).await;
    let _offramp = scene.offramp().await;
    scene
        .machine_with("old", annotated(surge::MODE, "yes"))
        .await;
    scene.deploy("web", 1, json!({})).await;
    scene.remove("old").await;
    let record = scene.finished("old").await;
    assert_offramp_drained(&scene, &record);
    assert!(record.ignored_settings[0].contains("\"yes\" is not never"));
    assert_eq!(pod_patches(&scene), 0);
}
