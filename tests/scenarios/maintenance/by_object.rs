//! A NodeMaintenance in a management cluster, for the Nodes of one of its Clusters.

use offramp_kinds::marks::maintenance::SKIP_REMEDIATION;
use offramp_kinds::marks::pace::MAX_CONCURRENT_DRAINS;
use offramp_tests::api::merged;
use offramp_tests::jaeger::Jaeger;

use super::*;

async fn request(scene: &Scene, name: &str, spec: Value) {
    scene
        .management
        .create(
            KIND,
            name,
            json!({"spec": merged(json!({"cluster": CLUSTER}), &spec)}),
        )
        .await;
}

#[tokio::test]
async fn nodes_reboot_in_turn_across_a_fail_over_with_conditions_events_metrics_and_traces() {
    let scene = Scene::unmanaged("patch-night").await;
    let jaeger = Jaeger::start(&scene.folder).await;
    let mut offramp = scene
        .offramp_with(json!({"otlpEndpoint": jaeger.otlp_endpoint}))
        .await;
    let nodes = [scene.machine("a").await, scene.machine("b").await];
    scene.deploy("web", 2, json!({})).await;
    let (web, most) = (
        scene.low_water_mark("web", 2).await,
        MostCordoned::watch(&scene),
    );
    let spec = json!({"selector": {"matchLabels": {"scene": scene.name}}, "until": "Rebooted", "surge": "always"});
    request(&scene, "kernel", spec).await;

    assert_eq!(
        drained(&scene.workload, &nodes[0]).await["metadata"]["labels"][DRAINED],
        "kernel"
    );
    assert!(
        has_annotation(&scene, "a", SKIP_REMEDIATION).await
            && !has_annotation(&scene, "b", SKIP_REMEDIATION).await
    );
    blocked_by(&scene.management, "kernel", "NodeNotBack").await;
    assert_eq!(
        offramp
            .metric("orchestrator", r#"offramp_maintenance_nodes{state="out","#)
            .await,
        1.0
    );
    for command in [
        "why -n patch-night",
        "why nodemaintenance/kernel",
        "why node/patch-night-a",
        "status -n patch-night",
    ] {
        scene
            .on_management(command)
            .await
            .exits(0)
            .says("patch-night/kernel")
            .says("NodeNotBack");
    }
    offramp.process("orchestrator").restart();
    scene
        .workload
        .annotate("Node", &nodes[0], sim::REBOOT_MS, "1000")
        .await;

    scene
        .shell(
            "management",
            "kubectl wait --for=condition=Drained nodemaintenance/kernel --timeout=140s",
        )
        .await
        .exits(0);
    let shown = scene.management.get(KIND, "kernel").await;
    let trace_id = shown["status"]["nodes"][0]["traceID"].as_str().unwrap();
    scene
        .shell("management", "kubectl get nodemaintenances")
        .await
        .says("Running   2       1      1");
    scene
        .workload
        .annotate("Node", &nodes[1], sim::REBOOT_MS, "1000")
        .await;
    assert_eq!(complete(&scene.management, "kernel").await["done"], 2);

    assert_eq!((most.get(), web.lowest()), (1, 2));
    assert_restored(&scene.workload, &nodes).await;
    assert!(
        !has_annotation(&scene, "a", SKIP_REMEDIATION).await
            && !has_annotation(&scene, "b", SKIP_REMEDIATION).await
    );
    for reason in ["NodeOut", "Drained", "NodeBack", "MaintenanceComplete"] {
        scene.event(reason).await;
    }
    eventually("the Node's trace is whole", async || {
        let spans = jaeger.spans(trace_id).await;
        let has_stages = ["maintain Node", "Draining", "Drained", "Settling"]
            .iter()
            .all(|it| spans.iter().any(|span| span.1 == *it));
        has_stages && spans.iter().any(|span| span.0 == "offramp-drain")
    })
    .await;
    assert!(
        jaeger
            .query("/api/traces?service=offramp-drain")
            .await
            .len()
            <= 2,
        "listings make traces of their own"
    );
}

#[tokio::test]
async fn a_cluster_s_limit_and_window_are_shared_with_removals_and_a_deleted_machine_keeps_its_cordon()
 {
    let pace = json!({"metadata": {"labels": {marks::MODE: "manage"}, "annotations": {MAX_CONCURRENT_DRAINS: "1"}}});
    let scene = Scene::on(Lab::shared(), "shared-limit", pace).await;
    let mut offramp = scene.offramp().await;
    let old = blocked_machine(&scene, json!({})).await;
    let (first, second) = (scene.machine("first").await, scene.machine("second").await);
    let closed = (jiff::Timestamp::now() + seconds(3 * 24 * 3600))
        .strftime("%a")
        .to_string();
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::pace::DRAIN_WINDOW, closed)
        .await;
    request(&scene, "first", json!({"nodes": [first]})).await;
    blocked_by(&scene.management, "first", "WindowClosed").await;
    assert!(!is_out(&scene.workload.get("Node", &first).await));
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::pace::DRAIN_WINDOW, Value::Null)
        .await;
    blocked_by(&scene.management, "first", "Held").await;

    scene.remove("old").await;
    let names_it = |it: &RemovalStatus| {
        it.blockers
            .iter()
            .any(|it| it.message.contains("NodeMaintenance shared-limit/first"))
    };
    scene
        .record("old", "waits for the maintenance", names_it)
        .await;
    offramp.process("orchestrator").restart();
    request(&scene, "second", json!({"nodes": [second]})).await;
    blocked_by(&scene.management, "second", "Queued").await;
    assert!(scene.workload.get("Node", &old).await["spec"]["unschedulable"].is_null());

    scene
        .management
        .annotate("LabMachine", "first", sim::HOLD, "")
        .await;
    scene.remove("first").await;
    assert_eq!(complete(&scene.management, "first").await["done"], 1);
    let leaving = scene.workload.get("Node", &first).await;
    assert!(
        leaving["spec"]["unschedulable"] == true && !is_out(&leaving),
        "{leaving}"
    );

    scene.blocked_by("old", "BudgetNeverAllows").await;
    assert!(!is_out(&scene.workload.get("Node", &second).await));
    unblock(&scene).await;
    drained(&scene.workload, &second).await;
    scene.management.delete(KIND, "second").await;
    scene.management.gone(KIND, "second").await;
    assert_restored(&scene.workload, &[second]).await;
}

#[tokio::test]
async fn a_node_that_is_deleted_while_out_keeps_its_slot_until_it_registers_again_or_is_given_up() {
    let scene = Scene::unmanaged("reimage").await;
    let _offramp = scene.offramp().await;
    let nodes = scene.plain_nodes(3).await;
    request(
        &scene,
        "image",
        json!({"selector": {"matchLabels": {"scene": "reimage"}}, "until": "Rebooted"}),
    )
    .await;
    for (index, node) in nodes[..2].iter().enumerate() {
        drained(&scene.workload, node).await;
        scene.workload.delete("Node", node).await;
        scene
            .management
            .until(KIND, "image", "misses the Node", |it| {
                it["status"]["nodes"][0]["stage"] == "Absent"
            })
            .await;
        stays(seconds(3), "the next Node waits", async || {
            !is_out(&scene.workload.get("Node", &nodes[index + 1]).await)
        })
        .await;
        if index == 0 {
            let node = merged(
                sim::node("reimage", node, "lab://new", "a"),
                &json!({"status": {"nodeInfo": {"bootID": "new"}}}),
            );
            scene.workload.create("Node", &nodes[0], node).await;
        } else {
            let blocker = blocked_by(&scene.management, "image", "NodeNotBack").await;
            run_as_printed(
                &scene,
                "management",
                commands(blocker["remedy"].as_str().unwrap())[0],
            )
            .await;
        }
    }
    drained(&scene.workload, &nodes[2]).await;
    scene
        .on_management("restore reimage-2 --cluster reimage/prod")
        .await
        .exits(0);
    let status = complete(&scene.management, "image").await;
    assert_eq!(
        (&status["done"], &status["skippedNodes"]),
        (&json!(1), &json!(nodes[1..]))
    );
}

#[tokio::test]
async fn a_release_with_no_orchestrator_leaves_no_taint_and_no_finalizer() {
    let scene = Scene::managed("release-out").await;
    let mut offramp = scene.offramp().await;
    let nodes = [scene.machine("a").await, scene.machine("b").await];
    request(&scene, "disk", json!({"nodes": nodes})).await;
    drained(&scene.workload, &nodes[0]).await;
    offramp.process("orchestrator").kill();

    offramp.run_job("uninstall").await.exits(0);
    assert_restored(&scene.workload, &nodes).await;
    assert!(!has_annotation(&scene, "a", SKIP_REMEDIATION).await);
    assert!(items(&scene.management.get(KIND, "disk").await["metadata"]["finalizers"]).is_empty());
    offramp.process("orchestrator").restart();
    scene
        .management
        .until(KIND, "disk", "is released", |it| {
            it["status"]["phase"] == "Released"
        })
        .await;
    assert_restored(&scene.workload, &nodes).await;
}

#[tokio::test]
async fn the_schema_refuses_a_bad_spec() {
    let scene = Scene::empty(Lab::shared(), "bad-spec").await;
    let with_node = |spec: Value| merged(json!({"nodes": ["a"]}), &spec);
    for (spec, words) in [
        (json!({}), "either selector or nodes"),
        (json!({"selector": {}}), "selector is empty"),
        (
            json!({"selector": {"matchLabels": {}, "matchExpressions": []}}),
            "selector is empty",
        ),
        (
            json!({"selector": {"matchExpressions": [{"key": "a", "operator": "NotIn"}]}}),
            "need values",
        ),
        (json!({"nodes": []}), "at least 1"),
        (json!({"nodes": ["Node A"]}), "should match"),
        (
            with_node(json!({"selector": {"matchLabels": {"a": "b"}}})),
            "either selector or nodes",
        ),
        (with_node(json!({"maxUnavailable": 0})), "above 0"),
        (with_node(json!({"maxUnavailable": "101%"})), "above 0"),
        (with_node(json!({"until": "Tuesday"})), "Rebooted"),
        (with_node(json!({"surge": "often"})), "when-blocked"),
    ] {
        let error = scene
            .management
            .try_create(KIND, "bad", json!({"spec": spec}))
            .await
            .unwrap_err();
        assert!(error.to_string().contains(words), "{spec}: {error}");
    }
    let spec = json!({"spec": with_node(json!({"maxUnavailable": "10%"}))});
    assert!(
        scene
            .management
            .try_create(KIND, &"a".repeat(64), spec.clone())
            .await
            .is_err()
    );
    scene.management.create(KIND, "good", spec).await;
    scene
        .management
        .patch(
            KIND,
            "good",
            json!({"spec": {"maxUnavailable": 2, "paused": true}}),
        )
        .await;
    let error = scene
        .management
        .try_patch(KIND, "good", json!({"spec": {"cluster": "other"}}))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("cannot be changed"), "{error}");
}

#[tokio::test]
async fn a_restore_that_cannot_reach_the_machine_says_how_to() {
    let scene = Scene::unmanaged("side-door").await;
    scene.machine("a").await;
    scene
        .on_management("maintain side-door-a --cluster side-door/prod")
        .await
        .exits(0);
    let command = "kubectl offramp restore side-door-a --cluster side-door/prod";
    scene
        .on_workload("restore side-door-a")
        .await
        .exits(3)
        .says(command);
    assert!(has_annotation(&scene, "a", SKIP_REMEDIATION).await);
    run_as_printed(&scene, "management", command).await;
    assert!(!has_annotation(&scene, "a", SKIP_REMEDIATION).await);
}
