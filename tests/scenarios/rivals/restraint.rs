//! Situations in which a drain is tempted to do more than the evidence allows, or less than it has time for.

use std::collections::BTreeSet;

use futures::StreamExt;
use offramp_tests::api::merged;

use super::{Rival, beside, compare};
use crate::support::*;

fn with_grace(seconds: u32) -> Value {
    json!({"spec": {"terminationGracePeriodSeconds": seconds}})
}

async fn limit_removal(scene: &Scene, deletion: Value) {
    let limits = json!({"spec": {"deletion": deletion}});
    scene.management.patch("Machine", "old", limits).await;
}

#[tokio::test]
async fn a_blip_of_the_node_does_not_end_a_running_grace_period() {
    let arrange = async |scene: &Scene| {
        let job = merged(with_grace(3600), &annotated(sim::HOLD, ""));
        scene.pod("job", &scene.node("old"), job).await;
    };
    let blip = async |scene: &Scene| {
        let (workload, node) = (&scene.workload, scene.node("old"));
        workload
            .until("Pod", "job", "is evicted", is_deleting)
            .await;
        scene.power_off(&node).await;
        // Cluster API looks every 20 s.
        stays(seconds(22), "the instance is kept", async || {
            let instance = scene.management.get("LabMachine", "old").await;
            !instance.is_null() && !is_deleting(&instance)
        })
        .await;
        workload
            .annotate("Node", &node, sim::POWERED_OFF, Value::Null)
            .await;
        workload
            .annotate("Pod", "job", sim::HOLD, Value::Null)
            .await;
    };
    let ours = compare(Rival::ClusterApi, "blip", arrange, blip).await;
    let record = ours.scene.finished("old").await;
    assert_offramp_drained(&ours.scene, &record);
    assert_eq!(record.forced, []);
    assert!(
        record.waits.iter().any(|wait| wait.reason == "NodeSilent"),
        "{record:?}"
    );
}

#[tokio::test]
async fn a_surge_gives_way_in_time_for_every_pod_to_be_evicted() {
    let arrange = async |scene: &Scene| {
        // The replacement fits on no other Node, so it never comes.
        let only_here =
            json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": scene.node("old")}}});
        scene
            .deploy("web", 1, merged(with_grace(5), &only_here))
            .await;
        scene.deploy("logs", 1, with_grace(5)).await;
        scene
            .drain_rule(
                "logs-last",
                "logs",
                json!({"behavior": "Drain", "order": 1}),
            )
            .await;
        scene
            .management
            .annotate("Cluster", CLUSTER, marks::surge::MODE, "always")
            .await;
        limit_removal(scene, json!({"nodeDrainTimeoutSeconds": 35})).await;
    };
    let scene = beside(Rival::ClusterApi, "gives-way", arrange).await;
    let surged = scene.finished("old").await.surged;
    let outcomes: Vec<_> = surged
        .iter()
        .map(|it| (&it.pod.name[..3], it.outcome.as_str()))
        .collect();
    assert!(outcomes.contains(&("web", "CutShort")), "{surged:?}");
}

#[tokio::test]
async fn a_surge_leaves_time_for_the_rounds_of_a_budget() {
    // One at a time, the surges would take 120 s. The budget needs two rounds.
    let arrange = async |scene: &Scene| {
        let slow = merged(with_grace(2), &annotated(sim::START_MS, "20000"));
        scene.deploy("web", 6, slow).await;
        scene
            .workload
            .annotate("Deployment", "web", marks::surge::MAX_SURGE, "1")
            .await;
        scene
            .budget("web", "web", json!({"maxUnavailable": 3}))
            .await;
        scene
            .management
            .annotate("Cluster", CLUSTER, marks::surge::MODE, "always")
            .await;
        limit_removal(scene, json!({"nodeDrainTimeoutSeconds": 45})).await;
    };
    beside(Rival::ClusterApi, "rounds", arrange).await;
}

#[tokio::test]
async fn a_stripped_finalizer_frees_no_volume_of_a_running_instance() {
    let arrange = async |scene: &Scene| {
        scene.database("db", json!({})).await;
        scene.budget("db", "db", json!({"minAvailable": 1})).await;
        limit_removal(
            scene,
            json!({"nodeDrainTimeoutSeconds": 3, "nodeVolumeDetachTimeoutSeconds": 3}),
        )
        .await;
    };
    let strip = async |scene: &Scene| {
        let management = &scene.management;
        management
            .until("LabMachine", "old", "is deleted", is_deleting)
            .await;
        let no_finalizers = json!({"metadata": {"finalizers": null}});
        management.patch("LabMachine", "old", no_finalizers).await;
    };
    let ours = compare(Rival::ClusterApi, "stripped", arrange, strip).await;
    let attachments = ours.scene.attachments_on(&ours.scene.node("old")).await;
    assert!(attachments.len() == 1 && !is_deleting(&attachments[0]));
    assert_eq!(ours.scene.finished("old").await.freed, []);
}

#[tokio::test]
async fn a_time_at_the_end_of_the_calendar_stops_no_drain() {
    let arrange = async |scene: &Scene| {
        scene.deploy("web", 2, json!({})).await;
        scene
            .budget("web", "web", json!({"maxUnavailable": 1}))
            .await;
        let elsewhere = scene.workload.within(&format!("{}-elsewhere", scene.name));
        elsewhere
            .create("Namespace", &elsewhere.namespace, json!({}))
            .await;
        let budget = json!({"spec": {"minAvailable": 1, "selector": {}}});
        elsewhere.create("PodDisruptionBudget", "odd", budget).await;

        let (own, other) = (&scene.name, &elsewhere.namespace);
        for (object, version) in [
            (format!("pdb odd -n {other}"), "policy/v1"),
            ("pdb web".to_owned(), "policy/v1"),
            ("deployment web".to_owned(), "apps/v1"),
            (format!("namespace {own}"), "v1"),
        ] {
            let manager = json!({
                "manager": "odd", "operation": "Update", "apiVersion": version, "time": "9999-12-31T23:59:59Z",
                "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:labels": {}}},
            });
            let patch = json!({"metadata": {"managedFields": [manager]}});
            // The lab's own client could not decode the answer.
            let command = format!(
                "kubectl patch {object} --type merge -p '{patch}' -o json --show-managed-fields"
            );
            scene
                .shell("workload", &command)
                .await
                .exits(0)
                .says("9999-12-31");
        }
    };
    beside(Rival::Kubectl, "far-time", arrange).await;
}

#[tokio::test]
async fn a_workload_that_names_its_node_is_not_chased() {
    let pods_made_in_a_minute = async |scene: &Scene| {
        let node = scene.node("old");
        scene
            .deploy("pinned", 2, json!({"spec": {"nodeName": node}}))
            .await;
        let minute = tokio::time::sleep(seconds(60));
        let pods = scene.workload.watch("Pod").take_until(minute);
        let names = pods
            .map(|(pod, _)| name(&pod).to_owned())
            .collect::<BTreeSet<_>>();
        let (names, ()) = tokio::join!(names, scene.management.delete("Machine", "old"));
        names.len() - 2
    };
    let (ours, theirs) = tokio::join!(
        Scene::managed("pinned-ours"),
        Scene::unmanaged("pinned-rival")
    );
    let _offramp = ours.offramp().await;
    tokio::join!(ours.machine("old"), theirs.machine("old"));
    ours.hooked("old").await;

    let made = tokio::join!(pods_made_in_a_minute(&ours), pods_made_in_a_minute(&theirs));

    assert!(
        made.0 <= 6 && made.0 <= made.1,
        "offramp and Cluster API made {made:?}"
    );
    ours.blocked_by("old", "PodKeepsReturning").await;
}
