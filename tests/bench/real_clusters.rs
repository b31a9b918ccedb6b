//! What real clusters have and the plain lab lacks: a slow API, and many Nodes.

use std::time::{Duration, Instant};

use futures::future::join_all;
use jiff::Timestamp;
use offramp_kinds::marks;
use offramp_tests::api_link::Trouble;
use offramp_tests::{Lab, Scene, seconds, within};
use serde_json::json;

use crate::report::{Sample, at_least, at_most, figure, heading, line, requests_since};

const DAEMON_SETS: usize = 14;
const VOLUMES: usize = 24;
const PODS_PER_NODE: usize = 10;

pub async fn slow_api(runs: usize) {
    for latency in [300, 1500].map(Duration::from_millis) {
        heading(&format!(
            "A Machine with {DAEMON_SETS} DaemonSets and {VOLUMES} volumes, at {latency:?} for each request"
        ));
        let mut ours = Vec::new();
        for _ in 0..runs {
            ours.push(remove_slowly(latency, true).await);
        }
        let ours = line("offramp", &ours);
        let theirs = line("Cluster API", &[remove_slowly(latency, false).await]);
        at_least("times faster", theirs.seconds / ours.seconds, 1.0);
    }
}

async fn remove_slowly(latency: Duration, managed: bool) -> Sample {
    let (mode, agent) = if managed {
        ("manage", "offramp")
    } else {
        ("off", "capi-host")
    };
    let scene = Scene::empty(Lab::private(), "slow").await;
    let link = offramp_tests::api_link::ApiLink::to(&scene.lab.workload).await;
    scene
        .add_cluster(
            offramp_tests::CLUSTER,
            link.port,
            json!({"metadata": {"labels": {marks::MODE: mode}}}),
        )
        .await;
    let offramp = if managed {
        Some(scene.offramp().await)
    } else {
        None
    };
    scene.machine("old").await;
    scene.daemon_sets(DAEMON_SETS).await;
    join_all(
        (0..VOLUMES).map(async |index| scene.database(&format!("db{index}"), json!({})).await),
    )
    .await;
    scene.machine("spare").await;
    tokio::time::sleep(seconds(2)).await;

    link.trouble("", Trouble::Latency(latency));
    let since = Timestamp::now();
    let started = Instant::now();
    scene.management.delete("Machine", "old").await;
    within(seconds(900), "the Machine is gone", async || {
        !scene.management.exists("Machine", "old").await
    })
    .await;
    Sample {
        seconds: started.elapsed().as_secs_f64(),
        requests: requests_since(&scene.lab.workload, agent, since),
        mebibytes: offramp.map_or_else(
            || scene.lab.capi.lock().memory("VmHWM"),
            |offramp| offramp.memory("VmHWM"),
        ),
    }
}

pub async fn dry_run() {
    heading("drain --all --dry-run, with every pod under one spent budget");
    let few = figure(
        "10 Nodes",
        "MiB read",
        [mebibytes_read(10).await].into_iter(),
    );
    let many = figure(
        "100 Nodes",
        "MiB read",
        [mebibytes_read(100).await].into_iter(),
    );
    at_most("growth in bytes", many / few, 12.0);
}

async fn mebibytes_read(nodes: usize) -> f64 {
    let scene = Scene::empty(Lab::private(), "dry-run").await;
    scene.nodes_under_a_spent_budget(nodes, PODS_PER_NODE).await;
    let command = format!(
        "drain --all --dry-run --force --server https://127.0.0.1:{}",
        scene.link.port
    );
    scene
        .on_workload(&command)
        .await
        .exits(3)
        .says(&format!("{nodes} of {nodes} Nodes would block"));
    scene.link.bytes_delivered() as f64 / f64::from(1 << 20)
}
