//! StreamDrain itself: how it ends, and whose clock it keeps. And the unary Drain.

use jiff::Timestamp;
use offramp::client::{DrainClient, DrainStream};
use offramp::drain::v1::*;
use offramp::{BlockerReason, ErrorReason};
use offramp_kinds::time;
use offramp_tests::api_link::{ApiLink, Trouble};
use offramp_tests::process::Signal;

use crate::support::*;

async fn until_held(stream: &mut DrainStream) -> DrainResponse {
    loop {
        let progress = stream.next().await.unwrap().unwrap();
        if progress
            .blockers
            .iter()
            .any(|it| it.reason() == BlockerReason::BudgetNeverAllows)
        {
            return progress;
        }
    }
}

#[tokio::test]
async fn the_unary_call_answers_before_its_deadline_and_time_between_calls_uses_up_no_hard_deadline()
 {
    let scene = Scene::unmanaged("unary").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let node = blocked_machine(&scene, json!({})).await;
    let drain = DrainClient::new(offramp.connect("drain"));
    let mut request = drain_request(&scene, &node);
    request.options.get_or_insert_default().override_pdbs_after = Some(seconds(600).into());

    for hours_later in [0, 1] {
        let now = time::later(Timestamp::now(), seconds(3600 * hours_later));
        request.caller_time = Some(time::to_proto(now));
        let held = drain.drain(request.clone(), seconds(12)).await.unwrap();
        assert!(held.removed.is_empty(), "{held:?}");
        assert_eq!(held.blockers[0].reason(), BlockerReason::BudgetNeverAllows);
        request.checkpoint = held.checkpoint;
    }
    unblock(&scene).await;
    let end = drain.drain(request, seconds(100)).await.unwrap();
    assert_eq!(
        (end.stage(), end.removed[0].method()),
        (DrainStage::Drained, RemovalMethod::Evicted)
    );
}

#[tokio::test]
async fn a_stream_is_admitted_and_limited_like_any_call_and_resumes_after_its_replica_stops() {
    let scene = Scene::unmanaged("stream").await;
    let limit = json!([{"name": "OFFRAMP_MAX_CALLS_PER_CLUSTER", "value": "1"}]);
    let mut offramp = scene.install(json!({"drain": {"env": limit}})).await;
    offramp.start(&["drain"]).await;
    let node = blocked_machine(&scene, json!({})).await;
    let mut request = drain_request(&scene, &node);

    let stranger = DrainClient::new(offramp.connect_as("drain", None));
    let refusal = stranger
        .stream_drain(request.clone(), seconds(20))
        .await
        .err()
        .unwrap();
    assert_eq!(refusal.reason, ErrorReason::CallerUnknown);
    assert_offramp_changed_nothing(&scene);

    let connection = offramp.connect("drain");
    let drain = DrainClient::new(connection.clone());
    let mut stream = drain
        .stream_drain(request.clone(), seconds(200))
        .await
        .unwrap();
    until_held(&mut stream).await;
    let refusal = drain
        .stream_drain(request.clone(), seconds(3))
        .await
        .err()
        .unwrap();
    assert_eq!(refusal.reason, ErrorReason::Overloaded);
    assert!(connection.retry_counts().made > 0);

    offramp.process("drain").signal(Signal::TERM);
    let last = last_message(stream).await.unwrap();
    assert_eq!(last.stage(), DrainStage::Evicting);
    assert!(offramp.process("drain").exited().await.success());

    offramp.start_as("drain", "second").await;
    unblock(&scene).await;
    request.checkpoint = last.checkpoint;
    let drain = DrainClient::new(offramp.connect("drain"));
    let end = drain.streamed_drain(request, seconds(100)).await.unwrap();
    let stages: Vec<_> = end.stages.iter().map(StageStart::stage).collect();
    assert_eq!(
        stages,
        [
            DrainStage::Evicting,
            DrainStage::WaitingForVolumes,
            DrainStage::Drained
        ]
    );
    assert_eq!(end.stages[0].start_time, last.stages[0].start_time);
}

#[tokio::test]
async fn the_first_message_names_the_budget_and_its_best_remedy_although_reads_are_slow() {
    let scene = Scene::unmanaged("first-remedy").await;
    let link = scene.workload_link().await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let node = blocked_machine(&scene, json!({})).await;
    link.trouble("offramp-drain", Trouble::Latency(seconds(1) / 4));

    let drain = DrainClient::new(offramp.connect("drain"));
    let call = drain.stream_drain(drain_request(&scene, &node), seconds(100));
    let mut stream = call.await.unwrap();
    // A heartbeat that comes before the Node's pods are read has no stage.
    let mut first = DrainResponse::default();
    while first.stage() == DrainStage::Unspecified {
        first = stream.next().await.unwrap().unwrap();
    }
    assert_eq!(
        first.blockers[0].reason(),
        BlockerReason::BudgetNeverAllows,
        "{first:?}"
    );
    assert!(
        first.blockers[0].remedy.contains("Add a replica"),
        "{first:?}"
    );
}

#[tokio::test]
async fn a_hard_deadline_is_measured_on_the_callers_clock() {
    let scene = Scene::unmanaged("two-clocks").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let node = blocked_machine(&scene, json!({})).await;
    let drain = DrainClient::new(offramp.connect("drain"));

    // To this caller, drain's clock is five minutes ahead.
    let start = time::earlier(Timestamp::now(), seconds(300));
    for (waited, is_forced) in [(0, false), (280, true)] {
        let request = DrainRequest {
            options: Some(DrainOptions {
                override_pdbs_after: Some(seconds(300).into()),
                ..Default::default()
            }),
            checkpoint: Some(Checkpoint {
                start_time: Some(time::to_proto(start)),
                ..Default::default()
            }),
            caller_time: Some(time::to_proto(time::later(start, seconds(waited)))),
            ..drain_request(&scene, &node)
        };
        let answer = drain
            .streamed_drain(request, seconds(if is_forced { 60 } else { 8 }))
            .await
            .unwrap();
        assert_eq!(
            answer
                .removed
                .iter()
                .any(|it| it.method() == RemovalMethod::BudgetOverridden),
            is_forced,
            "{answer:?}"
        );
    }
}

#[tokio::test]
async fn the_cli_waits_for_a_service_that_is_slow_to_begin() {
    let scene = Scene::unmanaged("slow-start").await;
    let link = ApiLink::to(&scene.lab.management).await;
    let mut offramp = scene.install(json!({})).await;
    offramp.reach_management_through("drain", link.port);
    offramp.start(&["drain"]).await;
    let node = scene.machine("old").await;
    link.trouble("offramp-drain", Trouble::Latency(seconds(3)));
    let (url, folder) = (offramp.url("drain"), scene.folder.display());
    let command = format!(
        "drain {node} --cluster prod --service {url} --ca-file {folder}/ca.crt --token-file {folder}/token"
    );
    scene.on_management(&command).await.exits(0).says("drained");
}
