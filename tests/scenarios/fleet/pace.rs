//! A Cluster's limit on concurrent drains, and its drain window.
//!
//! A Machine that has to wait for either is queued, and its Node is not cordoned until its turn. A drain keeps its slot
//! until the pods that it moved are Ready.

use jiff::Timestamp;
use offramp::ObjectRef;
use offramp::client::DrainClient;
use offramp::drain::v1::{CheckMovedPodsRequest, MovedPod};
use offramp_kinds::marks::pace::{DRAIN_WINDOW, MAX_CONCURRENT_DRAINS};
use offramp_tests::api::merged;
use offramp_tests::audit::Request;

use super::*;

/// When a Machine's drain began and ended, according to the audit logs. It began with the cordon, which is drain's
/// last patch of the Node before its first eviction. It ended when the hook came off, which is the
/// orchestrator's next request for the Machine.
fn drain_period(scene: &Scene, machine: &str) -> (Timestamp, Timestamp) {
    let node = scene.node(machine);
    let is_cordon =
        |it: &Request| it.agent == "offramp-drain" && it.verb == "patch" && it.name == node;
    let is_eviction = |it: &Request| it.resource == "pods/eviction" && it.name.starts_with(machine);
    let before = scene
        .requests()
        .into_iter()
        .take_while(|it| !is_eviction(it));
    let cordon = before.filter(is_cordon).last().unwrap().time;
    let is_handover = |it: &Request| {
        it.agent == "offramp-orchestrator"
            && it.resource == "machines"
            && it.name == machine
            && it.time > cordon
    };
    let handover = scene
        .lab
        .management
        .audit(machine)
        .into_iter()
        .find(is_handover);
    (cordon, handover.unwrap().time)
}

#[tokio::test]
async fn a_pool_of_ten_goes_two_at_a_time_although_the_leader_is_killed() {
    let scene = Scene::managed("pool-of-ten").await;
    annotate_cluster(&scene, MAX_CONCURRENT_DRAINS, "2").await;
    let mut offramp = scene.offramp().await;
    scene
        .create_pool("MachineDeployment", "md", 10, json!({}))
        .await;
    let machines = scene.pool_machines("md", 10).await;
    let slow = merged(
        annotated(sim::STOP_MS, "2000"),
        &annotated(sim::START_MS, "3000"),
    );
    let fill = async |machine: &String| {
        scene.hooked(machine).await;
        deploy_on(&scene, machine, &scene.node(machine), slow.clone()).await;
    };
    futures::future::join_all(machines.iter().map(fill)).await;
    scene.machine("spare").await;
    offramp.start_as("orchestrator", "standby").await;

    let none = json!({"spec": {"replicas": 0}});
    scene
        .management
        .patch("MachineDeployment", "md", none)
        .await;
    eventually("half of the drains have begun", async || {
        let records = scene.records().await.into_iter();
        records.filter_map(|record| record.status?.drain).count() >= 5
    })
    .await;
    offramp.process("orchestrator").kill();

    let mut periods = Vec::new();
    for machine in &machines {
        let record = scene.finished(machine).await;
        assert_offramp_drained(&scene, &record);
        periods.push(drain_period(&scene, machine));
    }
    let draining_at = |time: Timestamp| {
        let periods = periods.iter();
        periods
            .filter(|(start, end)| (*start..=*end).contains(&time))
            .count()
    };
    let most = periods.iter().map(|(start, _)| draining_at(*start)).max();
    assert_eq!(most, Some(2), "{periods:?}");
}

#[tokio::test]
async fn the_next_drain_waits_until_the_moved_pods_are_ready_even_across_a_restart() {
    let scene = one_at_a_time("settling").await;
    let mut offramp = scene.offramp().await;
    let first = scene.machine("first").await;
    let pinned = json!({"spec": {"nodeSelector": {"pool": "web"}}});
    scene
        .workload
        .patch("Node", &first, labelled("pool", "web"))
        .await;
    scene.deploy("web", 1, pinned).await;
    let second = busy_machine(&scene, "second").await;
    let spare = scene.machine("spare").await;

    scene.remove("first").await;
    scene
        .record("first", "has begun", |it| it.drain.is_some())
        .await;
    scene.remove("second").await;
    // The Machine itself is not held up by its pod, which fits nowhere.
    scene.management.gone("Machine", "first").await;
    let waiting = scene.blocked_by("first", "MovedPodsNotReady").await;
    assert_eq!(waiting.object.name, "web");
    let queued = scene.blocked_by("second", "Queued").await;
    assert!(queued.message.contains("number 1"), "{queued:?}");

    offramp
        .process("orchestrator")
        .signal(process::Signal::TERM);
    offramp.process("orchestrator").exited().await;
    offramp.process("orchestrator").restart();
    eventually("the new leader has queued it", async || {
        offramp
            .metric("orchestrator", "offramp_queued_removals")
            .await
            == 1.0
    })
    .await;
    stays(seconds(8), "it is not cordoned", async || {
        !is_cordoned(&scene, &second).await
    })
    .await;

    scene
        .workload
        .patch("Node", &spare, labelled("pool", "web"))
        .await;
    scene.finished("first").await;
    assert_offramp_drained(&scene, &scene.finished("second").await);
}

#[tokio::test]
async fn drain_waits_for_a_successor_but_not_for_a_pod_that_was_broken_before() {
    let scene = Scene::unmanaged("moved-pods").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let node = scene.machine("worker").await;
    scene
        .create_workload(
            "StatefulSet",
            "db",
            json!({"replicas": 1}),
            annotated(sim::CRASHING, ""),
        )
        .await;
    eventually("its pod exists", async || {
        !scene.pods("db").await.is_empty()
    })
    .await;
    scene.pod("kafka-1", &node, json!({})).await;
    let drain = DrainClient::new(offramp.connect("drain"));
    let (before, after) = (Timestamp::UNIX_EPOCH, Timestamp::now() + seconds(5));

    // `db-0` is never Ready. It is waited for only if it is newer than the drain, and so may be a successor. An
    // operator's pod is followed by name: `kafka-1` is Ready, and the missing `kafka-0` is waited for only just after
    // the drain.
    for (kind, owner, pod, drain_start, seconds_since, is_awaited) in [
        ("StatefulSet", "db", "db-0", before, 60, true),
        ("StatefulSet", "db", "db-0", after, 60, false),
        ("Deployment", "deleted", "deleted-1", before, 0, false),
        ("Job", "backup", "backup-1", before, 0, false),
        ("StrimziPodSet", "kafka", "kafka-0", before, 0, true),
        ("StrimziPodSet", "kafka", "kafka-0", before, 60, false),
        ("StrimziPodSet", "kafka", "kafka-1", before, 0, false),
    ] {
        let moved = MovedPod {
            pod: Some(ObjectRef::new("Pod", &scene.name, pod)),
            owner: Some(ObjectRef::new(kind, &scene.name, owner)),
        };
        let request = CheckMovedPodsRequest {
            cluster: Some(scene.cluster()),
            pods: vec![moved],
            drain_start_time: Some(offramp_kinds::time::to_proto(drain_start)),
            time_since_drain: Some(seconds(seconds_since).into()),
        };
        let answer = drain.check_moved_pods(request, seconds(20)).await.unwrap();
        let found = (answer.waiting.len(), answer.blockers.len());
        let expected = usize::from(is_awaited);
        assert_eq!(
            found,
            (expected, expected),
            "{pod}, {drain_start}, {seconds_since}"
        );
    }
}

#[tokio::test]
async fn a_closed_window_holds_only_the_drains_that_would_disturb_something() {
    let scene = Scene::managed("window").await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    let _offramp = scene
        .offramp_with(orchestrator(json!({"fallbackAfter": "10s"})))
        .await;
    let short_timeout = json!({"spec": {"deletion": {"nodeDrainTimeoutSeconds": 15}}});
    let busy = scene.machine_with("busy", short_timeout).await;
    deploy_on(&scene, "busy", &busy, json!({})).await;
    let dying = busy_machine(&scene, "dying").await;
    busy_machine(&scene, "sick").await;
    scene.machine("empty").await;

    for machine in ["busy", "dying", "sick", "empty"] {
        scene.remove(machine).await;
    }
    let closed = scene.blocked_by("busy", "WindowClosed").await;
    assert!(
        closed.waiting_can_help && closed.message.ends_with(":00 UTC"),
        "{closed:?}"
    );
    scene.finished("empty").await;

    scene.machine("spare").await;
    scene.blocked_by("sick", "WindowClosed").await;
    let patch = json!({"status": {"conditions": [{
        "type": "OwnerRemediated", "status": "False", "reason": "MachineDeleting", "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }]}});
    scene
        .management
        .try_patch_status("Machine", "sick", patch)
        .await
        .unwrap();
    assert_offramp_drained(&scene, &scene.finished("sick").await);

    scene.blocked_by("dying", "WindowClosed").await;
    silence(&scene, &dying, 115).await;
    scene.finished("dying").await;

    // After this, `busy` has been queued for longer than both its drain timeout and `fallbackAfter`. Waiting in the
    // queue must use up neither.
    stays(seconds(16), "it is not cordoned", async || {
        !is_cordoned(&scene, &busy).await
    })
    .await;
    annotate_cluster(&scene, DRAIN_WINDOW, "daily").await;
    let record = scene.finished("busy").await;
    assert_offramp_drained(&scene, &record);
    assert!(
        record
            .waits
            .iter()
            .any(|it| it.reason == "WindowClosed" && it.seconds > 15)
    );
}

#[tokio::test]
async fn deleting_the_cluster_empties_the_queue() {
    let (scene, _offramp) = queued_and_held("queue-deleted", json!({})).await;
    scene.management.delete("Cluster", CLUSTER).await;
    for machine in ["queued", "held"] {
        let record = scene.finished(machine).await;
        assert_eq!(
            ending(&record, Step::Drain),
            (Some(Outcome::Skipped), "ClusterDeleting")
        );
    }
}

#[tokio::test]
async fn release_empties_the_queue() {
    let (scene, _offramp) = queued_and_held("queue-released", json!({})).await;
    scene.on_management("release --cluster prod").await.exits(0);
    for machine in ["queued", "held"] {
        scene.management.gone("Machine", machine).await;
        let record = scene.finished(machine).await;
        assert_eq!(
            ending(&record, Step::Drain),
            (Some(Outcome::Skipped), "Released")
        );
    }
}
