//! The chart values and records of every release still work on a real API server.

use offramp_tests::{released, tools};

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
        let node = blocked_machine(&scene, annotated(marks::HOOK, marks::FIELD_MANAGER)).await;
        scene.management.delete("Machine", "old").await;
        let machine = scene.management.get("Machine", "old").await;
        let uid = machine["metadata"]["uid"].as_str().unwrap();
        let in_this_scene = json!({
            "spec": {"namespace": scene.name, "machineUID": uid},
            "status": {"node": node, "providerID": machine["spec"]["providerID"]},
        });
        let left = offramp_tests::api::merged(released::json(file), &in_this_scene);
        store(&scene, uid, &left).await;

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
        let record = json!(record);
        for kept in [
            "/drain/startTime",
            "/steps/0/startTime",
            "/traceID",
            "/plan",
        ] {
            assert_eq!(record.pointer(kept), left["status"].pointer(kept), "{kept}");
        }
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
