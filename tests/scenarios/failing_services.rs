//! offramp's own programs crash, hang, stop or lose their Lease.

use std::time::Instant;

use offramp::client::{DrainClient, RETRY_FLOOR_PER_SECOND, RETRY_RATIO, RETRY_WINDOW};
use offramp::drain::v1::DrainStage;
use offramp_tests::api_link::{ApiLink, Trouble};
use offramp_tests::process::Signal;
use offramp_tests::relay::Relay;

use crate::support::*;

#[tokio::test]
async fn a_drain_that_is_killed_in_mid_call_is_called_again() {
    let scene = Scene::managed("drain-killed").await;
    let mut offramp = scene.offramp().await;
    scene.machine("old").await;
    scene
        .deploy("web", 4, annotated(sim::START_MS, "1500"))
        .await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    scene.machine("spare").await;
    let serving = scene.low_water_mark("web", 4).await;

    scene.remove("old").await;
    eventually("the drain is under way", async || {
        !scene.evictions().is_empty()
    })
    .await;
    offramp.process("drain").restart();
    assert_offramp_drained(&scene, &scene.finished("old").await);
    assert_eq!(serving.lowest(), 3);
}

#[tokio::test]
async fn a_drain_that_never_answers_is_cut_off_at_the_deadline() {
    let scene = Scene::managed("drain-hangs").await;
    let mut offramp = scene
        .offramp_with(orchestrator(json!({"fallbackAfter": "1s"})))
        .await;
    let node = blocked_machine(&scene, json!({})).await;
    let client = DrainClient::new(offramp.connect("drain"));
    let request = drain_request(&scene, &node);
    eventually("drain answers", async || {
        client.drain(request.clone(), seconds(3)).await.is_ok()
    })
    .await;

    // A stopped process keeps its connection open, so the call is sent and never answered.
    offramp.process("drain").signal(Signal::STOP);
    assert_eq!(
        client.drain(request, seconds(2)).await.unwrap_err().code,
        tonic::Code::DeadlineExceeded
    );
    scene.remove("old").await;
    let record = scene
        .record("old", "falls back", |record| record.handover.is_some())
        .await;
    assert_eq!(
        ending(&record, Step::Drain),
        (Some(Outcome::FellBack), "DrainFailing")
    );
}

#[tokio::test]
async fn with_drain_down_retries_stay_in_budget_and_cluster_api_goes_on_alone() {
    let scene = Scene::managed("drain-down").await;
    let mut offramp = scene
        .install(orchestrator(json!({"fallbackAfter": "10s"})))
        .await;
    let dead_end = Relay::to(process::free_port()).await;
    offramp.redirect("drain", dead_end.port);
    offramp.start(&["node-deletion", "orchestrator"]).await;
    let machines = ["a", "b", "c", "d"];
    let nodes = futures::future::join_all(machines.map(|machine| scene.machine(machine))).await;
    scene.pod("app", &nodes[0], json!({})).await;
    let watched_by_the_alert =
        r#"{step="Drain",outcome="FellBack",reason="DrainFailing",cluster="drain-down/prod"} 0"#;
    eventually(watched_by_the_alert, async || {
        offramp
            .metrics("orchestrator")
            .await
            .contains(watched_by_the_alert)
    })
    .await;

    let started = Instant::now();
    futures::future::join_all(machines.map(|machine| scene.remove(machine))).await;
    for machine in machines {
        assert_eq!(
            ending(&scene.finished(machine).await, Step::Drain),
            (Some(Outcome::FellBack), "DrainFailing")
        );
    }
    assert_eq!(scene.evictions()[0].agent, "capi-host");
    assert_eq!(scene.event("DrainFailing").await["type"], "Warning");

    // The relay sees one connection for each attempt. Each of the four removals makes a new call at most every 2 s, and
    // the retry budget allows a fixed rate of retries plus a share of those calls.
    let attempts = dead_end.connections();
    let window = attempts
        .last()
        .unwrap()
        .duration_since(started)
        .as_secs_f64();
    let calls = 4.0 * (window / 2.0 + 1.0);
    let allowed = (window + RETRY_WINDOW.as_secs_f64()) * f64::from(RETRY_FLOOR_PER_SECOND)
        + calls * f64::from(RETRY_RATIO);
    let retries = offramp
        .metric("orchestrator", r#"offramp_retries_total{callee="drain"}"#)
        .await;
    assert!(
        retries > 0.0 && retries <= allowed && attempts.len() as f64 <= calls + allowed,
        "{retries}, {}, {allowed}",
        attempts.len()
    );
    assert!(
        offramp
            .metric("orchestrator", "offramp_retry_budget_refusals_total")
            .await
            > 0.0
    );
}

#[tokio::test]
async fn sigterm_lets_a_call_answer_with_its_progress_and_overload_is_refused() {
    let scene = Scene::managed("sigterm").await;
    let mut offramp = scene
        .install(json!({"drain": {"extraArgs": ["--max-calls-per-cluster=1"]}}))
        .await;
    offramp.start(&["drain"]).await;
    let node = blocked_machine(&scene, json!({})).await;
    let client = DrainClient::new(offramp.connect("drain"));

    let stop = async {
        scene
            .workload
            .until("Node", &node, "is cordoned", |node| {
                node["spec"]["unschedulable"] == true
            })
            .await;
        assert_eq!(
            client
                .drain(drain_request(&scene, &node), seconds(2))
                .await
                .unwrap_err()
                .code,
            tonic::Code::ResourceExhausted
        );
        offramp.process("drain").signal(Signal::TERM);
    };
    let (answer, ()) = tokio::join!(
        client.drain(drain_request(&scene, &node), seconds(280)),
        stop
    );
    let answer = answer.unwrap();
    assert_eq!(
        (answer.stage(), answer.pods_remaining),
        (DrainStage::Evicting, 1)
    );
    assert!(offramp.process("drain").exited().await.success());
}

#[tokio::test]
async fn a_slow_review_of_the_callers_token_counts_towards_the_deadline() {
    let scene = Scene::managed("slow-review").await;
    let link = ApiLink::to(&scene.lab.management).await;
    let mut offramp = scene.install(json!({})).await;
    offramp.reach_management_through("drain", link.port);
    offramp.start(&["drain"]).await;
    let node = blocked_machine(&scene, json!({})).await;

    // A call stops work a little before its deadline, to leave time for its answer. The token review is delayed by more
    // than that margin, so the answer would be late if the review's time were not counted.
    link.trouble("offramp", Trouble::Latency(seconds(2)));
    let answer = DrainClient::new(offramp.connect("drain"))
        .drain(drain_request(&scene, &node), seconds(25))
        .await;
    assert_eq!(answer.unwrap().pods_remaining, 1);
}

#[tokio::test]
async fn a_standby_takes_over_from_a_frozen_leader_which_then_stays_out() {
    let scene = Scene::managed("fail-over").await;
    let mut offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    offramp.start_as("orchestrator", "standby").await;
    assert_eq!(
        [
            offramp.metric("orchestrator", "offramp_leader").await,
            offramp.metric("standby", "offramp_leader").await
        ],
        [1.0, 0.0]
    );
    assert_eq!(
        offramp
            .metric(
                "orchestrator",
                r#"offramp_blocked_removals{reason="BudgetNeverAllows""#
            )
            .await,
        1.0
    );

    offramp.process("orchestrator").signal(Signal::STOP);
    eventually("the standby leads", async || {
        offramp.metric("standby", "offramp_leader").await == 1.0
    })
    .await;
    offramp.process("orchestrator").signal(Signal::CONT);
    eventually("the old leader steps down", async || {
        offramp
            .process("orchestrator")
            .log()
            .contains("no longer leading")
    })
    .await;

    unblock(&scene).await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
    // A step is counted only after its save has been answered.
    let steps = async |replica| offramp.metric(replica, "offramp_steps_total").await;
    eventually("every step is counted", async || {
        steps("standby").await >= 4.0
    })
    .await;
    assert_eq!(
        [steps("orchestrator").await, steps("standby").await],
        [0.0, 4.0]
    );
}
