//! Running a fleet: drains that take turns, acting on one Machine, and seeing what goes on.

mod monitoring;
mod one_machine;
mod pace;
mod remedies;
mod views;

use offramp_kinds::marks::pace::MAX_CONCURRENT_DRAINS;

use crate::support::*;

/// A managed Cluster that drains one Node at a time.
async fn one_at_a_time(name: &str) -> Scene {
    let scene = Scene::managed(name).await;
    annotate_cluster(&scene, MAX_CONCURRENT_DRAINS, "1").await;
    scene
}

async fn annotate_cluster(scene: &Scene, key: &str, value: impl Into<Value>) {
    let management = &scene.management;
    management.annotate("Cluster", CLUSTER, key, value).await;
}

/// A Deployment of one pod, which starts on `node` and may move. `pod` is laid over its template.
async fn deploy_on(scene: &Scene, app: &str, node: &str, pod: Value) {
    let there = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
    let preference = json!([{"weight": 100, "preference": {"matchExpressions": [there]}}]);
    let affinity =
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preference}});
    let pod = offramp_tests::api::merged(json!({"spec": {"affinity": affinity}}), &pod);
    scene.deploy(app, 1, pod).await;
    scene.serving_on(app, node).await;
}

/// A Machine with one pod, which nothing holds. Returns its Node.
async fn busy_machine(scene: &Scene, name: &str) -> String {
    let node = scene.machine(name).await;
    deploy_on(scene, name, &node, json!({})).await;
    node
}

async fn is_cordoned(scene: &Scene, node: &str) -> bool {
    scene.workload.get("Node", node).await["spec"]["unschedulable"] == true
}

/// A window that opens in twelve hours.
fn closed_window() -> String {
    let hour = jiff::Timestamp::now()
        .to_zoned(jiff::tz::TimeZone::UTC)
        .hour();
    format!("{}:00-{}:00 UTC", (hour + 12) % 24, (hour + 13) % 24)
}
