//! What real Jaeger and real Prometheus show of a removal.

use std::fs;

use offramp_kinds::marks::pace::DRAIN_WINDOW;
use offramp_tests::api::{documents, items};
use offramp_tests::jaeger::Jaeger;
use offramp_tests::prometheus::Prometheus;
use offramp_tests::tools;

use super::*;

#[tokio::test]
async fn a_search_by_duration_finds_a_removal_whose_spans_name_what_it_waited_for() {
    let scene = Scene::managed("long-trace").await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    let jaeger = Jaeger::start(&scene.folder).await;
    let mut offramp = scene
        .offramp_with(json!({"otlpEndpoint": jaeger.otlp_endpoint}))
        .await;
    scene.machine("old").await;
    scene
        .database("db", annotated(sim::DETACH_MS, "3000"))
        .await;
    scene.budget("held", "db", json!({"minAvailable": 1})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "WindowClosed").await;
    annotate_cluster(&scene, DRAIN_WINDOW, Value::Null).await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    eventually("drain has asked for the pod", async || {
        !scene.evictions().is_empty()
    })
    .await;
    offramp.process("orchestrator").restart();
    unblock(&scene).await;
    let record = scene.finished("old").await;

    let search = "/api/traces?service=offramp-orchestrator&operation=remove+Machine&minDuration=5s";
    let trace = eventually("the search finds it", async || {
        jaeger.query(search).await.pop()
    })
    .await;
    let trace_id = trace["traceID"].as_str().unwrap();
    assert!(record.trace_id.ends_with(trace_id));
    for name in [
        "wait for the drain window",
        "Drain",
        "wait for budget long-trace/held",
        "VolumeWait",
        "wait for volume long-trace-db",
        "NodeDeletion",
    ] {
        let is_there = async || {
            jaeger
                .spans(trace_id)
                .await
                .iter()
                .any(|(_, found)| found == name)
        };
        eventually(&format!("the trace has a span {name:?}"), is_there).await;
    }

    let trace = jaeger.query(search).await.remove(0);
    let spans = items(&trace["spans"]);
    let named = |name: &'static str| {
        spans
            .iter()
            .filter(move |span| span["operationName"] == name)
    };
    let roots: Vec<_> = named("remove Machine").collect();
    assert_eq!((roots.len(), items(&roots[0]["references"]).len()), (1, 0));
    let start = roots[0]["startTime"].as_i64().unwrap();
    let end = start + roots[0]["duration"].as_i64().unwrap();
    assert!(start <= record.waits[0].start_time.0.as_microsecond());
    assert!(end.abs_diff(record.completion_time.unwrap().0.as_microsecond()) < 1000);
    let drain = named("Drain").next().unwrap();
    assert_eq!(drain["references"][0]["spanID"], roots[0]["spanID"]);
    let mut calls = named("offramp.drain.v1.DrainService/StreamDrain");
    assert!(calls.any(|call| call["references"][0]["spanID"] == drain["spanID"]));
}

fn monitoring_file(name: &str) -> String {
    fs::read_to_string(
        tools::repository()
            .join("deploy/chart/monitoring")
            .join(name),
    )
    .unwrap()
}

#[tokio::test]
async fn every_query_of_the_dashboard_and_the_alerts_finds_data() {
    let scene = one_at_a_time("dashboard").await;
    let offramp = scene.offramp().await;
    let prometheus = Prometheus::scraping(&offramp.admin_ports(), &scene.folder).await;
    blocked_machine(&scene, json!({})).await;
    busy_machine(&scene, "queued").await;
    scene.machine("empty").await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    scene.remove("queued").await;
    scene.remove("empty").await;
    let node = scene.machine("patched").await;
    let paused = json!({"spec": {"cluster": CLUSTER, "nodes": [node], "paused": true}});
    scene
        .management
        .create("NodeMaintenance", "kernel", paused)
        .await;

    let dashboard: Value = serde_json::from_str(&monitoring_file("dashboard.json")).unwrap();
    let targets = items(&dashboard["panels"])
        .iter()
        .flat_map(|panel| items(&panel["targets"]));
    let mut queries: Vec<String> = targets
        .map(|it| {
            it["expr"]
                .as_str()
                .unwrap()
                .replace("$cluster", "dashboard/prod")
        })
        .collect();
    assert!(queries.len() >= items(&dashboard["panels"]).len());
    // Most alerts do not fire in this scene, so their whole queries would return nothing. Only the metrics that they
    // name are looked up.
    let alerts = documents(&monitoring_file("alerts.yaml")).remove(0);
    for rule in items(&alerts["groups"][0]["rules"]) {
        let words = rule["expr"]
            .as_str()
            .unwrap()
            .split(|c: char| !c.is_alphanumeric() && c != '_');
        queries.extend(
            words
                .filter(|word| word.starts_with("offramp_"))
                .map(str::to_owned),
        );
    }
    for query in queries {
        eventually(&query, async || !prometheus.query(&query).await.is_empty()).await;
    }

    for query in [
        "sum(offramp_queued_removals) == 1",
        r#"offramp_state_seconds_total{state="Queued"} > 1"#,
        r#"offramp_state_seconds_total{state="Draining"} > 1"#,
        r#"offramp_blocked_seconds_total{reason="BudgetNeverAllows"} > 1"#,
    ] {
        eventually(query, async || !prometheus.query(query).await.is_empty()).await;
    }
}

#[tokio::test]
async fn a_clusters_series_carry_its_name_and_go_with_it() {
    let scene = Scene::managed("series").await;
    let managed = labelled(marks::MODE, "manage");
    scene
        .add_cluster("other", scene.lab.workload.port, managed)
        .await;
    let offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    let blocked = r#"offramp_blocked_removals{reason="BudgetNeverAllows",waiting_can_help="false",cluster="series/prod"} 1"#;
    let metrics = async || offramp.metrics("orchestrator").await;
    eventually(blocked, async || metrics().await.contains(blocked)).await;
    let unnamed = ["offramp_leader", "offramp_retr", "#"];
    for line in metrics().await.lines() {
        assert!(
            line.contains("cluster=\"series/") || unnamed.iter().any(|it| line.starts_with(it)),
            "{line}"
        );
    }

    scene.management.delete("Cluster", CLUSTER).await;
    eventually("its series are gone", async || {
        !metrics().await.contains("series/prod")
    })
    .await;
    assert!(
        metrics()
            .await
            .contains(r#"offramp_queued_removals{cluster="series/other"} 0"#)
    );
}

#[tokio::test]
async fn every_alert_fires_when_it_should_and_not_before() {
    let cases = tools::repository().join("tests/scenarios/fleet/alerts.yaml");
    let alerts = documents(&monitoring_file("alerts.yaml")).remove(0);
    for rule in items(&alerts["groups"][0]["rules"]) {
        let named = format!("alertname: {}", rule["alert"].as_str().unwrap());
        let checks = fs::read_to_string(&cases).unwrap().matches(&named).count();
        assert!(
            checks >= 2,
            "{named} needs a case in which it fires, and one in which it is quiet"
        );
    }
    let mut promtool = process::command(tools::tool("promtool"));
    promtool.args(["test", "rules"]).arg(cases);
    process::run(promtool).await.exits(0).says("SUCCESS");
}
