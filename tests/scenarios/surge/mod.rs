//! Surge, with the real Deployment, ReplicaSet, disruption, quota, autoscaling and EndpointSlice controllers.
//!
//! To surge a pod, offramp "isolates" it: one patch takes it out of its ReplicaSet, which then starts a replacement
//! while the old pod goes on serving. The old pod is evicted once the replacement is available. A surge is "undone" by
//! a second patch, which gives the pod back to its ReplicaSet.

mod crowds;
mod exits;
mod late_cordon;
mod moves;
mod neighbours;
mod traps;
mod withdrawal;

use std::time::Duration;

use offramp::client::DrainClient;
use offramp::drain::v1::{DrainRequest, SurgeMode};
use offramp_kinds::marks::surge;
use offramp_tests::apps::LowWaterMark;
use offramp_tests::process::Process;
use offramp_tests::webhook::{Admission, Guards, Webhook};

use crate::support::*;

/// Machine `old`, with the only pod of `web` under `minAvailable: 1`. A replacement fits nowhere until there is a spare.
async fn lone_replica(scene: &Scene, machine: Value) -> (String, LowWaterMark) {
    let node = scene.machine_with("old", machine).await;
    scene.deploy("web", 1, json!({})).await;
    scene.budget("web", "web", json!({"minAvailable": 1})).await;
    (node, scene.ready_endpoints("web", 1).await)
}

/// Holds each patch that isolates a pod for `delay`, and calls `arrived` as it does.
async fn slow_isolations(
    scene: &Scene,
    delay: Duration,
    arrived: impl Fn() + Send + Sync + 'static,
) -> Webhook {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]});
    let isolated = json!({"matchLabels": {surge::HASH_LABEL: surge::ISOLATED_HASH}});
    let slow = move |_| {
        arrived();
        async move {
            tokio::time::sleep(delay).await;
            Admission::Allow
        }
    };
    let changes = json!({"rules": [rule], "objectSelector": isolated, "timeoutSeconds": 30});
    scene.webhook(Guards::Evictions, changes, slow).await
}

fn surging_request(scene: &Scene, node: &str) -> DrainRequest {
    let mut request = drain_request(scene, node);
    request
        .options
        .get_or_insert_default()
        .set_surge(SurgeMode::Always);
    request
}

fn surging_machine() -> Value {
    annotated(surge::MODE, "when-blocked")
}

async fn isolated_pods(scene: &Scene) -> Vec<Value> {
    let selector = format!("{}={}", surge::HASH_LABEL, surge::ISOLATED_HASH);
    scene.workload.list("Pod", &selector).await
}

/// Waits until the scheduler has found no Node for the replacement, and returns the isolated pod.
async fn in_mid_surge(scene: &Scene) -> Value {
    eventually("a replacement fits nowhere", async || {
        let pods = scene.workload.list("Pod", "").await;
        pods.iter().any(finds_no_node)
    })
    .await;
    isolated_pods(scene).await.remove(0)
}

/// Asserts that `pod` is again the only pod of `web`, with its ReplicaSet's labels and that ReplicaSet as its
/// controller.
async fn assert_undone(scene: &Scene, pod: &Value) {
    let only = eventually("the replacement is gone", async || {
        let mut pods = scene.pods("web").await;
        pods.pop().filter(|_| pods.is_empty())
    })
    .await;
    let replica_set = &scene.workload.list("ReplicaSet", "app=web").await[0]["metadata"];
    let metadata = &only["metadata"];
    assert_eq!(metadata["uid"], pod["metadata"]["uid"]);
    assert_eq!(metadata["labels"], replica_set["labels"]);
    assert_eq!(metadata["annotations"][surge::ISOLATED], Value::Null);
    let owner = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": replica_set["name"], "uid": replica_set["uid"], "controller": true,
    });
    assert_eq!(metadata["ownerReferences"], json!([owner]));
}

/// Other scenes share the workload cluster, so their pods may be listed too.
async fn is_listed_as_orphan(scene: &Scene, pod: &Value) -> bool {
    let listed = scene.on_management("orphans --cluster prod").await.exits(0);
    listed
        .stdout
        .contains(&format!("{}/{}", scene.name, name(pod)))
}

fn surge_outcomes(record: &RemovalStatus) -> Vec<&str> {
    record.surged.iter().map(|it| it.outcome.as_str()).collect()
}

/// How many of offramp's patches to pods succeeded. Isolating a pod takes one, and withdrawing it or undoing that another.
fn pod_patches(scene: &Scene) -> usize {
    let requests = scene.requests().into_iter();
    requests
        .filter(|it| {
            it.verb == "patch"
                && it.resource == "pods"
                && it.agent.contains("offramp")
                && it.code == 200
                && !it.is_dry_run
        })
        .count()
}
