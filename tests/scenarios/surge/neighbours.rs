//! What else selects an isolated pod: a budget that spans workloads, and controllers that adopt orphans.

use offramp_tests::process::Signal;
use offramp_tests::released;

use super::*;
use crate::released::leave_isolated;

/// Node `old`, with Deployment `web` of 2 and StatefulSet `db` of 3 under one `maxUnavailable: 1`. They all have the
/// label `app=shop`.
async fn shared_budget(scene: &Scene) -> (String, LowWaterMark) {
    let node = scene.machine("old").await;
    for (kind, part, replicas) in [("Deployment", "web", 2), ("StatefulSet", "db", 3)] {
        let labels = json!({"app": "shop", "part": part});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}});
        scene
            .create_workload(kind, part, spec, json!({"metadata": {"labels": labels}}))
            .await;
    }
    let serving = scene.low_water_mark("shop", 5).await;
    scene
        .budget("shop", "shop", json!({"maxUnavailable": 1}))
        .await;
    scene.machine("spare").await;
    (node, serving)
}

#[tokio::test]
async fn a_budget_over_two_workloads_holds_while_replacements_are_slow_to_be_created() {
    let scene = Scene::unmanaged("surge-shared").await;
    let (node, serving) = shared_budget(&scene).await;
    scene
        .workload
        .annotate("Deployment", "web", surge::MAX_SURGE, "2")
        .await;
    let creations = json!({"rules": [
        {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]},
    ]});
    let slow = |request: Value| async move {
        if request["object"]["metadata"]["labels"]["part"] == "web" {
            tokio::time::sleep(seconds(6)).await;
        }
        Admission::Allow
    };
    let _webhook = scene.webhook(Guards::Evictions, creations, slow).await;

    let drain = format!("drain {node} --surge always --timeout 2m");
    scene
        .on_workload(&drain)
        .await
        .exits(0)
        .says("has been replaced");
    assert_eq!(serving.lowest(), 4);
}

#[tokio::test]
async fn a_budget_holds_although_a_release_isolated_all_of_a_deployments_pods() {
    let scene = Scene::unmanaged("surge-miscounted").await;
    let (node, serving) = shared_budget(&scene).await;
    scene.quota(5).await;
    let patch = released::files("isolating-patch").remove(0);
    for pod in scene.workload.list("Pod", "part=web").await {
        leave_isolated(&scene, &pod, &patch).await;
    }
    scene
        .workload
        .until("PodDisruptionBudget", "shop", "miscounts", |budget| {
            budget["status"]["disruptionsAllowed"] == 3
        })
        .await;

    let _drain = start_drain(&scene, &node, "");
    eventually("a second pod has been evicted", async || {
        scene.accepted_evictions().len() >= 2
    })
    .await;
    assert_eq!(serving.lowest(), 4);
}

/// A DaemonSet that selects `web`'s pods, and a ReplicaSet that selects only isolated ones. Neither wants any pod, so
/// each deletes what it adopts.
async fn add_adopters(scene: &Scene) {
    let labels = json!({"app": "web"});
    let nowhere = json!({"metadata": {"labels": labels}, "spec": {"nodeSelector": {"no": "node"}}});
    scene
        .create_workload(
            "DaemonSet",
            "agent",
            json!({"selector": {"matchLabels": labels}}),
            nowhere,
        )
        .await;
    let isolated = json!({surge::HASH_LABEL: surge::ISOLATED_HASH});
    let template = json!({"metadata": {"labels": isolated}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    let spec = json!({"replicas": 0, "selector": {"matchLabels": isolated}, "template": template});
    scene
        .workload
        .create("ReplicaSet", "sweeper", json!({"spec": spec}))
        .await;
    for (kind, name) in [("DaemonSet", "agent"), ("ReplicaSet", "sweeper")] {
        scene
            .workload
            .until(kind, name, "is at work", |it| {
                it["status"]["observedGeneration"] == 1
            })
            .await;
    }
}

#[tokio::test]
async fn no_other_controller_adopts_a_pod_in_its_surge_or_its_undo() {
    let scene = Scene::unmanaged("surge-adopters").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    add_adopters(&scene).await;

    let mut drain = start_drain(&scene, &node, "--surge when-blocked");
    eventually("a replacement is created", async || {
        scene.pods("web").await.len() == 2 || endpoints.lowest() == 0
    })
    .await;
    stays(seconds(2), "the pod serves", async || {
        endpoints.lowest() == 1
    })
    .await;
    let pod = in_mid_surge(&scene).await;
    drain.signal(Signal::INT);
    drain.exited().await;
    assert_undone(&scene, &pod).await;

    scene.machine("spare").await;
    let drain = format!("drain {node} --surge when-blocked");
    scene
        .on_workload(&drain)
        .await
        .exits(0)
        .says("has been replaced");
    assert_eq!(endpoints.lowest(), 1);
}

#[tokio::test]
async fn a_pod_that_a_release_isolated_gets_its_controller_and_stock_kubectl_then_drains_it() {
    let scene = Scene::unmanaged("surge-claimed").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    let pod = scene.pods("web").await.remove(0);
    leave_isolated(&scene, &pod, &released::files("isolating-patch").remove(0)).await;
    let mark = in_mid_surge(&scene).await["metadata"]["annotations"].take();

    let mut drain = start_drain(&scene, &node, "");
    scene
        .workload
        .until("Pod", name(&pod), "has a controller", |pod| {
            pod["metadata"]["ownerReferences"][0]["controller"] == true
        })
        .await;
    drain.kill();
    assert_eq!(in_mid_surge(&scene).await["metadata"]["annotations"], mark);

    add_adopters(&scene).await;
    scene.machine("spare").await;
    scene.serving("web", 2).await;
    let kubectl = scene.tool("kubectl", "workload", &format!("drain {node} --timeout 1m"));
    process::run(kubectl).await.exits(0);
    assert_eq!(
        (endpoints.lowest(), isolated_pods(&scene).await.len()),
        (1, 0)
    );
}
