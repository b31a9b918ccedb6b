//! Failures on offramp's own side must not harm a workload.
//!
//! These tests kill offramp, cut only its connections, or take its rights away. Time lost that way must not count
//! towards a Machine's timeouts. If offramp cannot go on, it "falls back": it takes its hook off, and Cluster API
//! drains the Node.

use std::time::Instant;

use offramp_tests::api_link::{ApiLink, Trouble};
use offramp_tests::within;

use crate::support::*;

fn timeouts(drain: u32, volumes: u32) -> Value {
    json!({"spec": {"deletion": {"nodeDrainTimeoutSeconds": drain, "nodeVolumeDetachTimeoutSeconds": volumes}}})
}

#[tokio::test]
async fn an_outage_of_the_orchestrator_uses_up_no_drain_timeout() {
    let scene = Scene::managed("outage").await;
    let mut offramp = scene.offramp().await;
    blocked_machine(&scene, timeouts(30, 0)).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    offramp.process("orchestrator").kill();
    offramp.process("drain").restart();
    unblock(&scene).await;
    stays(seconds(40), "the Machine waits", async || {
        scene.accepted_evictions().is_empty()
    })
    .await;
    offramp.process("orchestrator").restart();

    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn when_only_offramp_is_cut_off_cluster_api_drains() {
    let case = async |(name, machine): (&str, Value)| {
        let scene = Scene::managed(name).await;
        let link = scene.workload_link().await;
        let _offramp = scene
            .offramp_with(orchestrator(json!({"fallbackAfter": "25s"})))
            .await;
        let node = scene.machine_with("old", machine).await;
        scene.pod("app", &node, json!({})).await;

        link.trouble("offramp", Trouble::Cut);
        scene.remove("old").await;
        scene.blocked_by("old", "ApiUnreachable").await;
        scene.management.gone("Machine", "old").await;

        let record = scene.record("old", "exists", |_| true).await;
        assert_eq!(
            ending(&record, Step::Drain),
            (Some(Outcome::FellBack), "DrainFailing")
        );
        let no_exclusion = offramp_kinds::records::Handover {
            left_to_cluster_api: true,
            due_to_trouble: true,
            ..Default::default()
        };
        assert_eq!(record.handover, Some(no_exclusion));
        assert_eq!(scene.evictions()[0].agent, "capi-host");
    };
    let cases = [
        ("own-cut", json!({})),
        ("own-cut-timeouts", timeouts(10, 10)),
    ];
    futures::future::join_all(cases.map(case)).await;
}

#[tokio::test]
async fn connections_that_go_silent_are_replaced() {
    let scene = Scene::managed("silence").await;
    let management = ApiLink::to(&scene.lab.management).await;
    let mut offramp = scene.install(json!({})).await;
    offramp.reach_management_through("orchestrator", management.port);
    offramp
        .start(&["drain", "node-deletion", "orchestrator"])
        .await;
    offramp.start_as("orchestrator", "standby").await;
    let node = scene.machine("old").await;
    scene.pod("app", &node, json!({})).await;
    scene.hooked("old").await;

    management.silence_open_connections();
    scene.management.delete("Machine", "old").await;
    // A record shows that there is a leader, and that its watch has seen the deletion. The limit is a
    // minute, and some more for a busy lab.
    within(seconds(80), "the removal begins", async || {
        !scene.records().await.is_empty()
    })
    .await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn a_watch_of_the_workload_cluster_that_goes_silent_is_replaced() {
    let scene = Scene::managed("silent-workload").await;
    let link = scene.workload_link().await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    link.silence_open_connections();
    unblock(&scene).await;
    within(seconds(80), "the pod is evicted", async || {
        !scene.accepted_evictions().is_empty()
    })
    .await;
    assert_eq!(scene.accepted_evictions()[0].agent, "offramp-drain");
}

#[tokio::test]
async fn a_replica_that_cannot_reach_the_lease_fails_its_liveness_check() {
    let scene = Scene::managed("liveness").await;
    let management = ApiLink::to(&scene.lab.management).await;
    let mut offramp = scene
        .install(orchestrator(json!({"extraArgs": ["--lease-duration=4s"]})))
        .await;
    offramp.reach_management_through("orchestrator", management.port);
    offramp.start(&["orchestrator"]).await;
    eventually("it leads", async || {
        offramp.metric("orchestrator", "offramp_leader").await == 1.0
    })
    .await;
    assert!(offramp.is_live("orchestrator").await);

    management.trouble("offramp", Trouble::Silent);
    eventually("it is not live", async || {
        !offramp.is_live("orchestrator").await
    })
    .await;
    management.mend();
    eventually("it is live again", async || {
        offramp.is_live("orchestrator").await
    })
    .await;
}

#[tokio::test]
async fn a_removal_survives_a_management_api_that_refuses_requests_and_loses_replies() {
    let troubles = [
        (
            "refusing",
            Trouble::Refuse {
                one_in: 4,
                code: 500,
            },
        ),
        ("losing", Trouble::LoseReply { one_in: 4 }),
    ];
    let case = async |(name, trouble)| {
        let scene = Scene::managed(name).await;
        let management = ApiLink::to(&scene.lab.management).await;
        let mut offramp = scene.install(json!({})).await;
        offramp.reach_management_through("orchestrator", management.port);
        offramp
            .start(&["drain", "node-deletion", "orchestrator"])
            .await;
        let node = scene.machine("old").await;
        scene.pod("app", &node, json!({})).await;
        scene.hooked("old").await;

        management.trouble("offramp", trouble);
        scene.remove("old").await;
        assert_offramp_drained(&scene, &scene.finished("old").await);
    };
    futures::future::join_all(troubles.map(case)).await;
}

#[tokio::test]
async fn a_forced_pod_is_on_the_record_before_it_is_deleted() {
    let scene = Scene::managed("forced-first").await;
    let mut offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    let pod = name(&scene.pods("held").await[0]).to_owned();
    // The pod takes its time, so the call that deletes it does not answer at once.
    scene
        .workload
        .annotate("Pod", &pod, sim::STOP_MS, "25000")
        .await;
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::OVERRIDE_PDBS_AFTER, "35s")
        .await;
    scene.remove("old").await;
    scene
        .workload
        .until("Pod", &pod, "is deleted", is_deleting)
        .await;
    offramp.process("drain").restart();
    offramp.process("orchestrator").restart();

    let record = scene.finished("old").await;
    let forced: Vec<_> = record
        .forced
        .iter()
        .map(|it| (it.pod.name.as_str(), it.method.as_str()))
        .collect();
    assert_eq!(forced, [(pod.as_str(), "BudgetOverridden")]);
    scene.event("BudgetOverridden").await;
}

#[tokio::test]
async fn a_removal_that_cannot_be_recorded_is_left_to_cluster_api_and_then_given_up() {
    let scene = Scene::managed("no-record").await;
    let _offramp = scene
        .offramp_with(orchestrator(json!({"fallbackAfter": "2s"})))
        .await;
    scene.machine("old").await;
    scene.hooked("old").await;
    let lease_only = json!({"rules": [{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"]}]});
    scene
        .management
        .patch("Role", "no-record-orchestrator-home", lease_only)
        .await;
    scene.management.delete("Machine", "old").await;
    scene.management.gone("Machine", "old").await;
    assert!(
        scene.event("RecordFailing").await["message"]
            .as_str()
            .unwrap()
            .contains("forbidden")
    );

    let tries = || {
        let requests = scene.lab.management.audit("no-record/machineremovals");
        requests
            .iter()
            .filter(|request| request.code == 403 && request.verb != "list")
            .count()
    };
    // The orchestrator never pauses for more than 30 s between two tries, so 33 s without one means that it has
    // stopped.
    let mut tries_seen = tries();
    let mut last_change = Instant::now();
    eventually("it stops trying", async || {
        tokio::time::sleep(seconds(2)).await;
        if tries() != tries_seen {
            tries_seen = tries();
            last_change = Instant::now();
        }
        last_change.elapsed() > seconds(33)
    })
    .await;
    assert!((3..=10).contains(&tries()), "{} tries", tries());
}

#[tokio::test]
async fn a_cluster_that_moves_to_another_shard_ends_its_old_record() {
    let scene = Scene::managed("shard-change").await;
    scene
        .management
        .patch("Cluster", CLUSTER, labelled("shard", "a"))
        .await;
    let offramp = scene
        .offramp_with(json!({"clusterSelector": "shard=a"}))
        .await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    scene
        .management
        .patch("Cluster", CLUSTER, labelled("shard", "b"))
        .await;
    let record = scene.finished("old").await;

    assert_eq!(
        ending(&record, Step::Drain),
        (Some(Outcome::Skipped), "OtherShard")
    );
    assert!(!has_annotation(&scene, "old", marks::HOOK).await);
    assert!(
        has_annotation(&scene, "spare", marks::HOOK).await,
        "a live Machine's hook is for the new shard"
    );
    eventually("nothing is left to alert on", async || {
        offramp
            .metric("orchestrator", "offramp_blocked_removals")
            .await
            == 0.0
            && offramp
                .metric("orchestrator", "offramp_oldest_removal_seconds")
                .await
                == 0.0
    })
    .await;
}

#[tokio::test]
async fn the_node_of_an_instance_that_somebody_kept_is_never_deleted() {
    let case = async |(name, keeps_object): (&str, bool)| {
        let scene = Scene::managed(name).await;
        let _offramp = scene.offramp().await;
        let node = blocked_machine(&scene, json!({})).await;
        scene.remove("old").await;
        scene.blocked_by("old", "BudgetNeverAllows").await;

        scene.keep_instance("old", keeps_object).await;
        let record = scene.finished("old").await;
        assert_eq!(
            ending(&record, Step::NodeDeletion),
            (Some(Outcome::Skipped), "InstanceAlive")
        );
        scene
            .on_management("orphans --cluster prod")
            .await
            .exits(0)
            .says(&node);

        scene.power_off(&node).await;
        stays(seconds(5), "the Node stays", async || {
            scene.workload.exists("Node", &node).await
        })
        .await;
    };
    futures::future::join_all([("kept-with-object", true), ("kept-alone", false)].map(case)).await;
}

#[tokio::test]
async fn an_eviction_that_hangs_is_named_and_uses_up_no_timeout() {
    let scene = Scene::managed("hanging-eviction").await;
    let link = scene.workload_link().await;
    let _offramp = scene
        .offramp_with(orchestrator(json!({"fallbackAfter": "25s"})))
        .await;
    let node = blocked_machine(&scene, timeouts(20, 20)).await;
    scene.pod("app", &node, json!({})).await;

    // Every answer from drain names the budget of the pod `held` as a blocker. The orchestrator must not take that for
    // proof that drain works, because no eviction is ever answered.
    link.trouble(
        "offramp",
        Trouble::Swallow {
            path_ending: "/eviction",
        },
    );
    scene.remove("old").await;
    scene
        .record("old", "names the pod", |record| {
            record
                .blockers
                .iter()
                .any(|it| it.reason == "ServiceFailing" && it.object.name == "app")
        })
        .await;
    let record = scene
        .record("old", "falls back", |record| record.handover.is_some())
        .await;

    assert_eq!(
        ending(&record, Step::Drain),
        (Some(Outcome::FellBack), "DrainFailing")
    );
    scene.workload.gone("Pod", "app").await;
}
