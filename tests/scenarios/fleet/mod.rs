//! Running a fleet: drains that take turns, acting on one Machine, and seeing what goes on.

mod history;
mod losses;
mod monitoring;
mod one_machine;
mod outlook;
mod pace;
mod remedies;
mod restrictions;
mod rollouts;
mod settings;
mod targets;
mod views;

use offramp_kinds::marks::pace::{DRAIN_WINDOW, MAX_CONCURRENT_DRAINS};
use offramp_kinds::records::State;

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

/// Stops the Node's kubelet, and makes it look as if the Node had been Ready=Unknown for that many seconds already.
async fn silence(scene: &Scene, node: &str, for_seconds: u64) {
    let workload = &scene.workload;
    workload.annotate("Node", node, sim::POWERED_OFF, "").await;
    let since = jiff::Timestamp::now() - seconds(for_seconds);
    let ready = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": since});
    let status = json!({"status": {"conditions": [ready]}});
    workload
        .try_patch_status("Node", node, status)
        .await
        .unwrap();
}

/// A window that opens in twelve hours.
fn closed_window() -> String {
    let hour = jiff::Timestamp::now()
        .to_zoned(jiff::tz::TimeZone::UTC)
        .hour();
    format!("{}:00-{}:00 UTC", (hour + 12) % 24, (hour + 13) % 24)
}

/// A scene with two deleting Machines: `queued` waits for a closed window, and `held` is on hold. Its offramp is
/// installed with `values`, and its Cluster has the label `shard=a`.
async fn queued_and_held(name: &str, values: Value) -> (Scene, offramp_tests::install::Offramp) {
    let scene = Scene::managed(name).await;
    let shard = labelled("shard", "a");
    scene.management.patch("Cluster", CLUSTER, shard).await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    let offramp = scene.offramp_with(values).await;
    for machine in ["queued", "held"] {
        busy_machine(&scene, machine).await;
        scene.hooked(machine).await;
    }
    scene.on_management("hold machine/held").await.exits(0);
    for (machine, state) in [("queued", State::Queued), ("held", State::Held)] {
        scene.remove(machine).await;
        scene
            .record(machine, "waits", |it| it.state == Some(state))
            .await;
    }
    (scene, offramp)
}
