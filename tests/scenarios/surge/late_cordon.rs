//! A scheduler that sees the cordon late, and so puts replacements on the Node that is being drained.

use std::sync::atomic::{AtomicUsize, Ordering};

use offramp_tests::webhook::Webhook;

use super::*;

/// The real scheduler cannot be made to lag, so this binds the next pods as it then would.
async fn lagging_scheduler(scene: &Scene, node: &str) -> Webhook {
    let created = AtomicUsize::new(0);
    let bind = json!([{"op": "add", "path": "/spec/nodeName", "value": node}]);
    let lagging = move |_| {
        std::future::ready(match created.fetch_add(1, Ordering::Relaxed) {
            ..5 => Admission::Patch(bind.clone()),
            _ => Admission::Allow,
        })
    };
    scene
        .webhook(Guards::Evictions, on_pods("CREATE"), lagging)
        .await
}

#[tokio::test]
async fn no_pod_of_a_surge_is_left_behind() {
    let scene = Scene::unmanaged("surge-late-cordon").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    let spare = scene.machine("spare").await;
    let _webhook = lagging_scheduler(&scene, &node).await;

    let drain = format!("drain {node} --surge=when-blocked");
    let output = scene.on_workload(&drain).await.exits(0);
    let pod = scene.serving("web", 1).await.remove(0);
    assert_eq!(pod["spec"]["nodeName"], spare, "{}", output.stdout);
    assert_eq!(endpoints.lowest(), 1);
}

#[tokio::test]
async fn no_pod_of_a_bare_replica_set_is_left_behind() {
    let scene = Scene::unmanaged("late-cordon").await;
    let node = scene.machine("old").await;
    scene
        .create_workload("ReplicaSet", "web", json!({"replicas": 1}), json!({}))
        .await;
    scene.serving("web", 1).await;
    let spare = scene.machine("spare").await;
    let _webhook = lagging_scheduler(&scene, &node).await;

    let output = scene.on_workload(&format!("drain {node}")).await.exits(0);
    let pod = scene.serving("web", 1).await.remove(0);
    assert_eq!(pod["spec"]["nodeName"], spare, "{}", output.stdout);
}
