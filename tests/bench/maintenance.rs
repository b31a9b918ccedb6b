//! Rebooting a pool of plain Nodes, against a loop of `kubectl drain` and `kubectl uncordon`. Each run has a fresh lab.

use std::time::Instant;

use futures::{StreamExt, stream};
use offramp_tests::apps::is_serving;
use offramp_tests::{Lab, Scene, process, seconds, sim, within};
use serde_json::json;

use crate::disruption::Disruption;
use crate::drains::{SETTING_UP, apart, timing};
use crate::report::{at_most, heading};

const NODES: usize = 10;
const LIMIT: usize = 2;
const REBOOT_MS: &str = "60000";
/// How long `kubectl drain` gets for a Node. No other takes a fifth of it.
const GIVE_UP_AFTER: &str = "300s";

#[derive(Clone, Copy, PartialEq)]
enum Program {
    Offramp,
    Loop,
    /// The next Node waits until every pod is Ready.
    PatientLoop,
}

struct Run {
    /// None if it did not end.
    seconds: Option<f64>,
    moves_for_each_pod: f64,
    workloads_down: usize,
}

pub async fn run() {
    use Program::*;
    let cases = [
        (Offramp, false),
        (Loop, false),
        (PatientLoop, false),
        (Offramp, true),
        (Loop, true),
    ];
    let runs = cases.map(|(program, has_single)| apart(move || reboot_pool(program, has_single)));
    let runs = futures::future::join_all(runs).await;
    let show = |label: &str, run: &Run| {
        let time = run
            .seconds
            .map_or("never ends".to_owned(), |it| format!("{it:.1} s"));
        println!(
            "  {label:<28}{time:>12}{:6.2} moves for each pod{:3} workloads down",
            run.moves_for_each_pod, run.workloads_down
        );
    };
    heading(
        "10 Nodes that reboot in 60 s, two at a time, with pods that take 10 s to stop and 15 s to start",
    );
    show("kubectl offramp maintain", &runs[0]);
    show("the loop", &runs[1]);
    show("the loop, waiting for pods", &runs[2]);
    at_most("workloads down", runs[0].workloads_down as f64, 0.0);
    at_most("moves for each pod", runs[0].moves_for_each_pod, 1.2);
    at_most(
        "share of the waiting loop's time",
        runs[0].seconds.unwrap() / runs[2].seconds.unwrap(),
        1.0,
    );
    heading("The same, with a single replica under minAvailable: 1");
    show("maintain --surge=when-blocked", &runs[3]);
    show("the loop", &runs[4]);
}

async fn reboot_pool(program: Program, has_single: bool) -> Run {
    let setting_up = SETTING_UP.lock().await;
    let scene = Scene::empty(Lab::private(), "bench").await;
    let nodes = scene.plain_nodes(NODES).await;
    drop(setting_up);
    let apps = [("guarded", 10), ("plain", 10), ("single", 1)];
    let apps = &apps[..2 + usize::from(has_single)];
    futures::future::join_all(
        apps.iter()
            .map(|(app, replicas)| scene.deploy(app, *replicas, timing(15_000, 10_000))),
    )
    .await;
    scene
        .budget("guarded", "guarded", json!({"maxUnavailable": 1}))
        .await;
    if has_single {
        scene
            .budget("single", "single", json!({"minAvailable": 1}))
            .await;
    }
    drop(SETTING_UP.lock().await);
    let pods: usize = apps.iter().map(|(_, replicas)| replicas).sum();

    let started = Instant::now();
    let working = async {
        match program {
            Program::Offramp => maintain(&scene, has_single).await,
            Program::Loop | Program::PatientLoop => {
                let turns = stream::iter(&nodes).map(|node| {
                    one_turn(
                        &scene,
                        node,
                        (program == Program::PatientLoop).then_some(pods),
                    )
                });
                turns.buffer_unordered(LIMIT).all(std::future::ready).await
            }
        }
    };
    let (disruption, has_ended) = Disruption::during(&scene, working).await;
    Run {
        seconds: has_ended.then(|| started.elapsed().as_secs_f64()),
        moves_for_each_pod: disruption.moves(pods) as f64 / pods as f64,
        workloads_down: disruption.ever_down.len(),
    }
}

async fn succeeds(command: std::process::Command) -> bool {
    let mut command = tokio::process::Command::from(command);
    command
        .kill_on_drop(true)
        .output()
        .await
        .unwrap()
        .status
        .success()
}

async fn maintain(scene: &Scene, has_single: bool) -> bool {
    let surge = if has_single { "when-blocked" } else { "never" };
    let flags = format!(
        "maintain -l scene=bench --max-unavailable {LIMIT} --until rebooted --surge={surge} --"
    );
    let mut command = scene.cli("workload", &flags);
    command
        .arg(offramp_tests::tools::tool("kubectl"))
        .args(["annotate", "node", "{}"]);
    command
        .arg(format!("{}={REBOOT_MS}", sim::REBOOT_MS))
        .env("HOME", &scene.folder);
    succeeds(command).await
}

/// With `pods`, it also waits until that many are Ready.
async fn one_turn(scene: &Scene, node: &str, pods: Option<usize>) -> bool {
    let kubectl = |arguments: String| scene.tool("kubectl", "workload", &arguments);
    if !succeeds(kubectl(format!(
        "drain {node} --ignore-daemonsets --timeout {GIVE_UP_AFTER}"
    )))
    .await
    {
        return false;
    }
    process::run(kubectl(format!(
        "annotate node {node} {}={REBOOT_MS}",
        sim::REBOOT_MS
    )))
    .await
    .exits(0);
    scene
        .workload
        .until("Node", node, "has rebooted", |it| {
            it["status"]["nodeInfo"]["bootID"] != ""
        })
        .await;
    process::run(kubectl(format!("uncordon {node}")))
        .await
        .exits(0);
    if let Some(pods) = pods {
        let serving = async || {
            scene
                .workload
                .list("Pod", "")
                .await
                .into_iter()
                .filter(is_serving)
                .count()
        };
        within(seconds(600), "the pods are Ready", async || {
            serving().await == pods
        })
        .await;
    }
    true
}
