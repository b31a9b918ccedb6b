//! Surges that succeed, and pods that are told apart as not eligible.

use std::sync::atomic::{AtomicBool, Ordering};

use offramp_tests::api::merged;
use offramp_tests::jaeger::Jaeger;

use super::*;

fn slow_start() -> Value {
    annotated(sim::START_MS, "3000")
}

#[tokio::test]
async fn the_offered_command_moves_a_single_replica_with_no_downtime() {
    let scene = Scene::managed("surge-offer").await;
    let jaeger = Jaeger::start(&scene.folder).await;
    let offramp = scene
        .offramp_with(json!({"otlpEndpoint": jaeger.otlp_endpoint}))
        .await;
    let (_, endpoints) = lone_replica(&scene, json!({})).await;
    scene.remove("old").await;
    let blocker = scene.blocked_by("old", "BudgetNeverAllows").await;
    assert!(
        blocker.remedy.starts_with("Start a replacement first"),
        "{blocker:?}"
    );
    assert_eq!(pod_patches(&scene), 0);

    run_as_printed(&scene, "management", commands(&blocker.remedy)[0]).await;
    let pod = in_mid_surge(&scene).await;
    let deployment = scene.workload.get("Deployment", "web").await;
    let owner = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": deployment["metadata"]["uid"], "controller": true,
    });
    assert_eq!(pod["metadata"]["ownerReferences"], json!([owner]));
    assert_eq!(
        pod["metadata"]["labels"],
        json!({"app": "web", surge::HASH_LABEL: surge::ISOLATED_HASH})
    );
    assert!(!is_listed_as_orphan(&scene, &pod).await);

    scene.machine("spare").await;
    let record = scene.finished("old").await;
    assert_offramp_drained(&scene, &record);
    assert_eq!(
        (surge_outcomes(&record), endpoints.lowest()),
        (vec!["Replaced"], 1)
    );
    for write in scene
        .requests()
        .iter()
        .filter(|it| it.is_write() && !it.is_dry_run && it.agent.contains("offramp"))
    {
        let is_expected = matches!(
            (write.verb.as_str(), write.resource.as_str()),
            ("patch", "pods" | "poddisruptionbudgets/status")
                | ("create", "pods/eviction")
                | (_, "nodes")
        );
        assert!(is_expected, "{write:?}");
    }
    scene
        .on_management("why machine/old")
        .await
        .says("(Replaced; withdrawn");
    eventually("the surge is counted", async || {
        offramp
            .metric("orchestrator", "offramp_surges_total{outcome=\"Replaced\",")
            .await
            == 1.0
    })
    .await;
    eventually("the trace shows the surge", async || {
        let spans = jaeger.spans(&record.trace_id).await;
        ["isolate pod", "wait for replacement "]
            .iter()
            .all(|wanted| spans.iter().any(|(_, name)| name.starts_with(wanted)))
    })
    .await;
}

#[tokio::test]
async fn budgets_that_no_scaling_could_satisfy_let_a_surged_pod_go() {
    let scene = Scene::unmanaged("surge-budgets").await;
    let node = scene.machine("old").await;
    let budgets = [
        ("a", json!({"maxUnavailable": 0})),
        ("b", json!({"minAvailable": "100%"})),
        ("c", json!({"minAvailable": 1})),
    ];
    let mut endpoints = Vec::new();
    for (app, budget) in budgets {
        scene.deploy(app, 1, json!({})).await;
        scene.budget(app, app, budget).await;
        endpoints.push(scene.ready_endpoints(app, 1).await);
    }
    scene.machine("spare").await;

    // The annotation of a Deployment needs no flag, and reaches a drain that is already running.
    let mut drain = start_drain(&scene, &node, "--pod-selector app=a");
    eventually("the blocker is shown", async || {
        drain.log().contains("blocked: ")
    })
    .await;
    run_as_printed(&scene, "workload", commands(&drain.log())[0]).await;
    assert!(drain.exited().await.success(), "{}", drain.log());

    let output = scene
        .on_workload(&format!("drain {node} --surge=When-Blocked"))
        .await
        .exits(0)
        .says("has been replaced");
    assert!(!output.stdout.contains("blocked: "), "{}", output.stdout);
    assert!(endpoints.iter().all(|endpoints| endpoints.lowest() == 1));
    assert_eq!(pod_patches(&scene), 6);
}

#[tokio::test]
async fn a_preview_says_which_pods_surge_and_the_rest_are_evicted_as_usual() {
    let scene = Scene::unmanaged("surge-preview").await;
    let node = scene.machine("old").await;
    let mount = scene.volume("data", json!({})).await;
    let apps = [
        ("web", json!({}), json!({}), ""),
        (
            "recreated",
            json!({"strategy": {"type": "Recreate"}}),
            json!({}),
            "strategy Recreate",
        ),
        ("disk", json!({}), mount, "claim data is ReadWriteOnce"),
        (
            "canary",
            json!({}),
            json!({}),
            "Service surge-preview/canary selects on",
        ),
        (
            "fenced",
            json!({}),
            json!({}),
            "NetworkPolicy surge-preview/fenced selects on",
        ),
        ("typo", json!({}), json!({}), "\"alwys\" is not never"),
        ("greedy", json!({}), json!({}), "\"all\" is not a number"),
    ];
    for (app, spec, pod, _) in &apps {
        scene
            .create_workload("Deployment", app, spec.clone(), pod.clone())
            .await;
    }
    let mut labels = std::collections::BTreeMap::new();
    for (app, ..) in &apps {
        labels.insert(
            *app,
            scene.serving(app, 1).await[0]["metadata"]["labels"].take(),
        );
    }
    let kube = &scene.workload;
    kube.create(
        "Service",
        "canary",
        json!({"spec": {"selector": labels["canary"], "ports": [{"port": 80}]}}),
    )
    .await;
    let peer = json!({"podSelector": {"matchLabels": labels["fenced"]}});
    kube.create(
        "NetworkPolicy",
        "fenced",
        json!({"spec": {"podSelector": {}, "ingress": [{"from": [peer]}]}}),
    )
    .await;
    kube.annotate("Deployment", "typo", surge::MODE, "alwys")
        .await;
    kube.annotate("Deployment", "greedy", surge::MAX_SURGE, "all")
        .await;
    scene.budget("web", "web", json!({"minAvailable": 1})).await;
    scene.machine("spare").await;

    scene
        .on_workload(&format!("drain {node} --dry-run"))
        .await
        .exits(3)
        .says("offramp.dev/surge=when-blocked");
    let preview = scene
        .on_workload(&format!("drain {node} --surge always --dry-run"))
        .await
        .exits(0)
        .stdout;
    assert_offramp_changed_nothing(&scene);
    let drained = scene
        .on_workload(&format!("drain {node} --surge always"))
        .await
        .exits(0)
        .stdout;
    for (app, _, _, why) in apps {
        let has_line = |text: &str, action: &str| {
            text.lines().any(|line| {
                line.contains(&format!("/{app}-")) && line.contains(action) && line.contains(why)
            })
        };
        let (planned, done) = if why.is_empty() {
            (" surge ", "has been replaced")
        } else {
            ("cannot surge", "could not surge")
        };
        assert!(has_line(&preview, planned), "{app}: {preview}");
        assert!(has_line(&drained, done), "{app}: {drained}");
    }
    assert_eq!(pod_patches(&scene), 1);
}

#[tokio::test]
async fn a_slow_eviction_is_reported_although_the_call_ends_to_announce_a_surge() {
    let scene = Scene::unmanaged("surge-slow-eviction").await;
    let (node, _endpoints) = lone_replica(&scene, json!({})).await;
    scene.pod("slow", &node, json!({})).await;
    scene.machine("spare").await;
    // Only the first eviction of `slow` is allowed, so a later call cannot make up for a reply that was dropped.
    let was_asked = AtomicBool::new(false);
    let judge = move |request: Value| {
        let is_slow = request["name"] == "slow";
        let is_repeat = is_slow && was_asked.swap(true, Ordering::SeqCst);
        async move {
            if is_repeat {
                return Admission::Deny(429, "it is being evicted already");
            }
            if is_slow {
                tokio::time::sleep(seconds(2)).await;
            }
            Admission::Allow
        }
    };
    let _webhook = scene.webhook(Guards::Evictions, json!({}), judge).await;

    scene
        .on_workload(&format!("drain {node} --surge when-blocked --force"))
        .await
        .exits(0)
        .says("has been replaced")
        .says("/slow evicted");
}

#[tokio::test]
async fn neither_an_autoscaler_nor_gitops_has_anything_to_fight() {
    let scene = Scene::unmanaged("surge-gitops").await;
    let node = scene.machine("old").await;
    let labels = json!({"app": "web"});
    let pod = json!({
        "metadata": {"labels": labels},
        "spec": {"nodeSelector": {"scene": scene.name}, "containers": [{"name": "app", "image": "app"}]},
    });
    let manifests = [
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web", "annotations": {surge::MODE: "always"}},
            "spec": {"selector": {"matchLabels": labels}, "template": merged(pod, &slow_start())},
        }),
        json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"},
            "spec": {"selector": {"matchLabels": labels}, "maxUnavailable": 0},
        }),
    ];
    let apply = async || {
        futures::future::join_all(manifests.iter().map(|it| scene.workload.apply(it))).await
    };
    apply().await;
    // An autoscaler with no metrics still keeps the count between its bounds. So it would undo a surge that worked by
    // scaling the Deployment up.
    let bounds = |count: u32| json!({"spec": {"minReplicas": count, "maxReplicas": count}});
    let target = json!({"spec": {"scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}}});
    scene
        .workload
        .create("HorizontalPodAutoscaler", "web", merged(bounds(3), &target))
        .await;
    let endpoints = scene.ready_endpoints("web", 3).await;
    let generation = scene.workload.get("Deployment", "web").await["metadata"]["generation"]
        .as_u64()
        .unwrap();

    let mut drain = start_drain(&scene, &node, "");
    in_mid_surge(&scene).await;
    scene
        .workload
        .patch("HorizontalPodAutoscaler", "web", bounds(4))
        .await;
    scene.machine("spare").await;
    eventually("the drain ends", async || {
        apply().await;
        drain.exit_status()
    })
    .await;
    assert!(drain.exited().await.success(), "{}", drain.log());
    scene.serving("web", 4).await;
    assert_eq!((endpoints.lowest(), pod_patches(&scene)), (3, 6));
    let generations = [("Deployment", generation + 1), ("PodDisruptionBudget", 1)];
    for (kind, expected) in generations {
        assert_eq!(
            scene.workload.get(kind, "web").await["metadata"]["generation"],
            expected
        );
    }
}

#[tokio::test]
async fn two_nodes_that_drain_one_deployment_never_count_the_same_replacement() {
    let scene = Scene::unmanaged("surge-two").await;
    let nodes = [scene.machine("a").await, scene.machine("b").await];
    let spread = json!([
        {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {}},
    ]);
    scene
        .deploy(
            "web",
            4,
            merged(
                slow_start(),
                &json!({"spec": {"topologySpreadConstraints": spread}}),
            ),
        )
        .await;
    scene
        .workload
        .annotate("Deployment", "web", surge::MAX_SURGE, "50%")
        .await;
    for node in &nodes {
        scene.serving_on("web", node).await;
        scene
            .workload
            .patch("Node", node, json!({"spec": {"unschedulable": true}}))
            .await;
    }
    let endpoints = scene.ready_endpoints("web", 4).await;
    scene.machine("spare").await;

    let mut first = start_drain(&scene, &nodes[0], "--surge always");
    // Out of step, so that one replacement is Ready while another is not.
    tokio::time::sleep(Duration::from_millis(1500)).await;
    let mut second = start_drain(&scene, &nodes[1], "--surge always");
    eventually("both drains end", async || {
        first.exit_status().zip(second.exit_status())
    })
    .await;
    assert!(
        first.exited().await.success() && second.exited().await.success(),
        "{}{}",
        first.log(),
        second.log()
    );
    assert_eq!((endpoints.lowest(), pod_patches(&scene)), (4, 8));
}

#[tokio::test]
async fn a_later_order_group_surges_only_when_its_turn_comes() {
    let scene = Scene::on(
        Lab::shared(),
        "surge-order",
        annotated(surge::MODE, "always"),
    )
    .await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    scene
        .pod(
            "batch",
            &node,
            labelled(capi::DRAIN_LABEL, "wait-completed"),
        )
        .await;
    scene
        .drain_rule("last", "web", json!({"behavior": "Drain", "order": 1}))
        .await;
    scene.machine("spare").await;

    let drain = format!("drain {node} --cluster prod");
    scene
        .on_management(&format!("{drain} --timeout 4s"))
        .await
        .exits(3);
    assert_eq!(pod_patches(&scene), 0);
    scene
        .workload
        .annotate("Pod", "batch", sim::FINISHED, "")
        .await;
    scene
        .on_management(&drain)
        .await
        .exits(0)
        .says("has been replaced");
    assert_eq!(endpoints.lowest(), 1);
}
