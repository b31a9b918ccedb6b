//! What a drain makes of what it sees: many Nodes at once, a Node that flaps, and a pod that has finished.

use std::time::Duration;

use futures::future::join_all;
use offramp::client::DrainClient;
use offramp::drain::v1::{CheckMovedPodsRequest, MovedPod};
use offramp::{BlockerReason, ObjectRef};
use offramp_tests::api::merged;
use offramp_tests::api_link::Trouble;

use crate::support::*;

const NODES: usize = 30;

#[tokio::test]
async fn many_nodes_share_one_view_and_each_names_its_budget() {
    let scene = Scene::unmanaged("many-nodes").await;
    let link = scene.workload_link().await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let nodes = scene.nodes_under_a_spent_budget(NODES, 1).await;
    let attach = async |node: &String, index| {
        let name = format!("{node}-{index}");
        let spec = json!({"attacher": sim::DRIVER, "nodeName": node, "source": {"persistentVolumeName": name}});
        scene
            .workload
            .create("VolumeAttachment", &name, json!({"spec": spec}))
            .await
    };
    for index in 0..12 {
        join_all(nodes.iter().map(|node| attach(node, index))).await;
    }

    let dry_run = scene
        .on_workload("drain -l scene=many-nodes --force --dry-run -v=6")
        .await
        .exits(3);
    let pod_lists = dry_run
        .stderr
        .lines()
        .filter(|line| line.contains("/pods?") && !line.contains("watch=true"));
    assert!(
        (1..NODES / 2).contains(&pod_lists.count()),
        "{}",
        dry_run.stderr
    );

    // Each Node has 12 volumes. At this latency, a call that read them one after the other would run out of time.
    link.trouble("offramp", Trouble::Latency(Duration::from_millis(1500)));
    let drain = DrainClient::new(offramp.connect("drain"));
    let call = |node: &String| {
        let mut request = drain_request(&scene, node);
        request
            .options
            .get_or_insert_default()
            .allow_pods_without_controller = true;
        drain.streamed_drain(request, seconds(20))
    };
    for answer in join_all(nodes.iter().map(call)).await {
        let answer = answer.unwrap();
        let names_budget = |it: &offramp::Blocker| {
            it.reason() == BlockerReason::ReplacementUnschedulable && it.causes[0].name == "web"
        };
        assert!(answer.blockers.iter().any(names_budget), "{answer:?}");
    }
}

#[tokio::test]
async fn a_node_that_is_unknown_for_three_seconds_costs_no_pod_its_grace() {
    let scene = Scene::managed("flap").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    let slow = merged(
        annotated(sim::STOP_MS, "100000"),
        &json!({"spec": {"terminationGracePeriodSeconds": 100}}),
    );
    scene.pod("slow", &node, slow).await;
    scene.remove("old").await;
    scene
        .workload
        .until("Pod", "slow", "is evicted", is_deleting)
        .await;

    scene
        .workload
        .annotate("Node", &node, sim::POWERED_OFF, "")
        .await;
    let unknown =
        json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": jiff::Timestamp::now()});
    scene
        .workload
        .try_patch_status("Node", &node, json!({"status": {"conditions": [unknown]}}))
        .await
        .unwrap();
    tokio::time::sleep(seconds(3)).await;
    scene
        .workload
        .annotate("Node", &node, sim::POWERED_OFF, Value::Null)
        .await;
    stays(seconds(12), "the pod has its grace", async || {
        scene.workload.get("Pod", "slow").await["metadata"]["deletionGracePeriodSeconds"] == 100
    })
    .await;
    assert!(has_annotation(&scene, "old", marks::HOOK).await);
}

#[tokio::test]
async fn the_volume_of_a_finished_pod_that_keeps_its_finalizer_is_waited_for() {
    let scene = Scene::unmanaged("finished-volume").await;
    let node = scene.machine("old").await;
    let mount = scene.volume("data", annotated(sim::HOLD, "")).await;
    let job =
        json!({"metadata": {"finalizers": ["lab.test/keep"]}, "spec": {"restartPolicy": "Never"}});
    scene.pod("job", &node, merged(mount, &job)).await;

    let command = format!("drain {node} --force --timeout");
    scene
        .on_workload(&format!("{command} 10s"))
        .await
        .exits(3)
        .says("volumes still attached");
    scene
        .workload
        .annotate(
            "PersistentVolume",
            "finished-volume-data",
            sim::HOLD,
            Value::Null,
        )
        .await;
    scene
        .on_workload(&format!("{command} 2m"))
        .await
        .exits(0)
        .says("left on the Node: Pod finished-volume/job");
    assert!(scene.attachments_on(&node).await.is_empty());
}

#[tokio::test]
async fn asking_again_about_moved_pods_reads_nothing_until_they_are_ready() {
    let scene = Scene::unmanaged("moved-view").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let apps = ["a", "b", "c", "d", "e", "f"];
    for app in apps {
        scene
            .create_workload("Deployment", app, json!({}), json!({}))
            .await;
    }
    let moved = apps.map(|app| MovedPod {
        pod: Some(ObjectRef::new("Pod", &scene.name, "old")),
        owner: Some(ObjectRef::new("Deployment", &scene.name, app)),
    });
    let request = CheckMovedPodsRequest {
        cluster: Some(scene.cluster()),
        pods: moved.into(),
        ..Default::default()
    };
    let drain = DrainClient::new(offramp.connect("drain"));
    let waiting = async || {
        let answer = drain.check_moved_pods(request.clone(), seconds(20)).await;
        answer.unwrap().waiting.len()
    };

    // The scene has no Node yet, so no pod can start.
    for _ in 0..4 {
        assert_eq!(waiting().await, apps.len());
    }
    let mut reads = scene.requests();
    reads.retain(|it| it.agent == "offramp-drain" && it.verb != "watch");
    assert_eq!(
        reads.len(),
        2 * apps.len(),
        "each Deployment and its pods are listed once"
    );
    scene.machine("spare").await;
    eventually("none is waited for", async || waiting().await == 0).await;
}
