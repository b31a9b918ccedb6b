//! The chart values, records and marks of every release still work on a real API server.

use std::path::Path;

use offramp_kinds::marks::{pace, surge};
use offramp_kinds::records::State;
use offramp_tests::{api::merged, released, tools};

use crate::support::*;

#[tokio::test]
async fn every_released_chart_value_is_still_accepted() {
    for values in released::files("values.yaml") {
        let mut helm = process::command(tools::tool("helm"));
        helm.args(["template", "offramp"]);
        helm.arg(tools::repository().join("deploy/chart"));
        helm.arg("--values").arg(values);
        process::run(helm)
            .await
            .exits(0)
            .says("offramp-orchestrator");
    }
}

#[tokio::test]
async fn the_crds_keep_every_field_of_a_released_record() {
    let scene = Scene::empty(Lab::shared(), "released-records").await;
    for (index, record) in released::records().iter().enumerate() {
        let name = format!("record-{index}");
        let stored = store(&scene, &name, record).await;
        assert_eq!(stored["spec"], record["spec"]);
        assert_eq!(stored["status"], record["status"]);
    }
}

#[tokio::test]
async fn a_removal_that_a_release_left_in_mid_drain_is_carried_on() {
    for (index, file) in released::files("removal-in-mid-drain").iter().enumerate() {
        let scene = Scene::managed(&format!("upgrade-{index}")).await;
        blocked_machine(&scene, hooked()).await;
        let left = leave_removal(&scene, "old", file).await;

        let _offramp = scene.offramp().await;
        scene
            .record("old", "names this scene's pod", |record| {
                record
                    .blockers
                    .iter()
                    .any(|blocker| blocker.object.namespace == scene.name)
            })
            .await;
        unblock(&scene).await;
        let record = scene.finished("old").await;

        assert_offramp_drained(&scene, &record);
        assert_kept(
            &record,
            &left,
            &[
                "/drain/startTime",
                "/steps/0/startTime",
                "/traceID",
                "/plan",
            ],
        );
    }
}

#[tokio::test]
async fn a_removal_that_a_release_left_queued_still_waits_its_turn() {
    for (index, file) in released::files("removal-queued").iter().enumerate() {
        let scene = Scene::managed(&format!("upgrade-queued-{index}")).await;
        scene
            .management
            .annotate("Cluster", CLUSTER, pace::MAX_CONCURRENT_DRAINS, "1")
            .await;
        blocked_machine(&scene, hooked()).await;
        // A Node with nothing to evict would need no turn.
        let next = scene.machine_with("next", hooked()).await;
        scene.pod("work", &next, json!({})).await;
        leave_removal(
            &scene,
            "old",
            &file.with_file_name("removal-in-mid-drain.json"),
        )
        .await;
        let left = leave_removal(&scene, "next", file).await;

        let _offramp = scene.offramp().await;
        assert_waits(&scene, "next", State::Queued).await;
        unblock(&scene).await;
        let record = scene.finished("next").await;

        assert_offramp_drained(&scene, &record);
        assert_kept(&record, &left, &["/traceID", "/waits/0/startTime"]);
    }
}

#[tokio::test]
async fn a_removal_that_a_release_left_held_goes_on_only_once_the_hold_is_lifted() {
    for (index, file) in released::files("removal-held").iter().enumerate() {
        let scene = Scene::managed(&format!("upgrade-held-{index}")).await;
        blocked_machine(&scene, merged(hooked(), &annotated(pace::HOLD, "true"))).await;
        unblock(&scene).await;
        let left = leave_removal(&scene, "old", file).await;

        let _offramp = scene.offramp().await;
        assert_waits(&scene, "old", State::Held).await;
        scene
            .on_management("hold machine/old --undo")
            .await
            .exits(0);
        let record = scene.finished("old").await;

        assert_offramp_drained(&scene, &record);
        assert_kept(&record, &left, &["/traceID", "/requests/0"]);
    }
}

#[tokio::test]
async fn a_removal_that_a_release_left_in_mid_surge_moves_its_isolated_pod_with_no_downtime() {
    for (index, file) in released::files("removal-in-mid-surge").iter().enumerate() {
        let scene = Scene::managed(&format!("upgrade-surge-{index}")).await;
        let surging = merged(hooked(), &annotated(surge::MODE, "when-blocked"));
        let node = scene.machine_with("old", surging).await;
        scene.deploy("web", 1, json!({})).await;
        scene.budget("web", "web", json!({"minAvailable": 1})).await;
        let endpoints = scene.ready_endpoints("web", 1).await;
        let pod = scene.pods("web").await.remove(0);
        leave_isolated(&scene, &pod, &file.with_file_name("isolating-patch.json")).await;
        let left = leave_removal(&scene, "old", file).await;

        let _offramp = scene.offramp().await;
        scene
            .record("old", "waits for this scene's replacement", |record| {
                let mut blockers = record.blockers.iter();
                blockers
                    .any(|it| it.reason == "WaitingForReplacement" && it.object.name == name(&pod))
            })
            .await;
        scene.machine("spare").await;
        let record = scene.finished("old").await;

        assert_offramp_drained(&scene, &record);
        assert_kept(&record, &left, &["/drain/startTime", "/traceID", "/plan"]);
        let surged = record.surged.iter().find(|it| it.pod.name == name(&pod));
        assert_eq!(surged.unwrap().outcome.as_str(), "Replaced");
        assert_ne!(scene.serving("web", 1).await[0]["spec"]["nodeName"], node);
        assert_eq!(endpoints.lowest(), 1);
    }
}

fn hooked() -> Value {
    annotated(marks::HOOK, marks::FIELD_MANAGER)
}

/// Deletes the Machine, and gives it the record in `file`. Returns that record.
async fn leave_removal(scene: &Scene, machine: &str, file: &Path) -> Value {
    scene.management.delete("Machine", machine).await;
    let object = scene.management.get("Machine", machine).await;
    let uid = object["metadata"]["uid"].as_str().unwrap();
    let in_this_scene = json!({
        "spec": {"namespace": scene.name, "machine": machine, "machineUID": uid, "infrastructure": {"name": machine}},
        "status": {"node": scene.node(machine), "providerID": object["spec"]["providerID"]},
    });
    let left = merged(released::json(file), &in_this_scene);
    store(scene, uid, &left).await;
    left
}

/// Cordons the Node of a pod of Deployment `web`, and isolates the pod with the patch in `file`.
pub(crate) async fn leave_isolated(scene: &Scene, pod: &Value, file: &Path) {
    let kube = &scene.workload;
    let node = pod["spec"]["nodeName"].as_str().unwrap();
    kube.patch("Node", node, json!({"spec": {"unschedulable": true}}))
        .await;
    let mut patch = released::json(file);
    let metadata = &mut patch["metadata"];
    metadata["ownerReferences"][0]["uid"] =
        kube.get("Deployment", "web").await["metadata"]["uid"].take();
    let annotation = &mut metadata["annotations"][surge::ISOLATED];
    let mark = serde_json::from_str(annotation.as_str().unwrap()).unwrap();
    let of_this_pod = json!({"hash": pod["metadata"]["labels"][surge::HASH_LABEL], "time": jiff::Timestamp::now()});
    *annotation = json!(merged(mark, &of_this_pod).to_string());
    kube.patch("Pod", name(pod), patch).await;
}

/// Asserts that the orchestrator has taken the removal up, and keeps it in `state` with its Node untouched.
async fn assert_waits(scene: &Scene, machine: &str, state: State) {
    scene
        .record(machine, "has a blocker from this scene", |record| {
            let mut blockers = record.blockers.iter();
            blockers.any(|it| it.object.namespace == scene.name) && record.stage() == state.name()
        })
        .await;
    stays(seconds(3), "the Node is not cordoned", async || {
        scene.workload.get("Node", &scene.node(machine)).await["spec"]["unschedulable"] != true
    })
    .await;
}

#[track_caller]
fn assert_kept(record: &RemovalStatus, left: &Value, pointers: &[&str]) {
    for pointer in pointers {
        let before = left["status"].pointer(pointer).unwrap();
        assert_eq!(json!(record).pointer(pointer), Some(before), "{pointer}");
    }
}

/// Returns the record as the API server keeps it.
async fn store(scene: &Scene, name: &str, record: &Value) -> Value {
    let kind = record["kind"].as_str().unwrap();
    let kube = &scene.management;
    kube.create(kind, name, json!({"spec": record["spec"]}))
        .await;
    kube.try_patch_status(kind, name, json!({"status": record["status"]}))
        .await
        .unwrap();
    kube.get(kind, name).await
}
