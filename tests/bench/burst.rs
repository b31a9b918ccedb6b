//! 500 Machines deleted at once, whose pods stop so slowly that all their drains overlap.
//!
//! offramp has the chart's settings, but one replica of drain, which so has to carry every call.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use offramp_kinds::marks;
use offramp_kinds::records::{Outcome, Step};
use offramp_tests::{Lab, Scene, api, sim, within};
use serde_json::{Value, json};

use crate::report::{at_most, figure, heading};

const MACHINES: usize = 500;
const AT_ONCE: usize = 16;
const STOP_SECONDS: u64 = 1800;
/// Longer than the chart's `fallbackAfter`.
const WATCH_FOR_FALL_BACKS: Duration = Duration::from_secs(135);
const LONGEST_STEP: Duration = Duration::from_secs(900);
/// Looking more often would take a core from the programs that are measured.
const POLL: Duration = Duration::from_secs(5);

pub async fn run() {
    heading("A MachineSet of 500, with a slow pod on each, scaled to 0");
    let managed = pool("manage").await;
    let scene = &managed;
    let offramp = scene.offramp().await;
    machines_once(scene, "has the hook", |it| {
        it["metadata"]["annotations"][marks::HOOK].is_string()
    })
    .await;
    let ours = seconds_until_all_begin(scene).await;
    tokio::time::sleep(WATCH_FOR_FALL_BACKS).await;
    let records = scene.records().await;
    assert_eq!(records.len(), MACHINES);
    let fell_back = records
        .iter()
        .flat_map(|record| &record.status)
        .filter(|status| status.outcome(Step::Drain) == Some(Outcome::FellBack))
        .count();
    for (program, process) in offramp.processes() {
        figure(program, "MiB", [process.memory("VmHWM")].into_iter());
    }
    drop((offramp, managed));

    let theirs = seconds_until_all_begin(&pool("off").await).await;
    figure("offramp", "s to the last eviction", [ours].into_iter());
    figure(
        "Cluster API",
        "s to the last eviction",
        [theirs].into_iter(),
    );
    at_most("share of Cluster API's time", ours / theirs, 1.0);
    at_most("Machines that fell back", fell_back as f64, 0.0);
}

async fn pool(mode: &str) -> Scene {
    let cluster = json!({"metadata": {"labels": {marks::MODE: mode}}});
    let scene = Scene::on(Lab::private(), "burst", cluster).await;
    scene
        .create_pool("MachineSet", "pool", MACHINES as u32, json!({}))
        .await;
    let slow = json!({
        "metadata": {"annotations": {sim::STOP_MS: (STOP_SECONDS * 1000).to_string()}},
        "spec": {"terminationGracePeriodSeconds": STOP_SECONDS},
    });
    let add_pod = async |machine: String| {
        scene
            .pod(&machine, &scene.node(&machine), slow.clone())
            .await
    };
    let machines = machines_once(&scene, "is running", |it| {
        it["status"]["phase"] == "Running"
    })
    .await;
    stream::iter(machines)
        .for_each_concurrent(AT_ONCE, add_pod)
        .await;
    scene
}

/// The names of the Machines, once each passes `check`.
async fn machines_once(scene: &Scene, what: &str, check: impl Fn(&Value) -> bool) -> Vec<String> {
    within(LONGEST_STEP, &format!("every Machine {what}"), async || {
        tokio::time::sleep(POLL).await;
        let machines = scene.management.list("Machine", "pool=pool").await;
        let names = machines.iter().map(|it| api::name(it).to_owned());
        (machines.len() == MACHINES && machines.iter().all(&check)).then(|| names.collect())
    })
    .await
}

/// From the scaling until the audit log has an eviction for every Node's pod.
async fn seconds_until_all_begin(scene: &Scene) -> f64 {
    let since = Timestamp::now();
    let none = json!({"spec": {"replicas": 0}});
    scene.management.patch("MachineSet", "pool", none).await;
    let last = within(LONGEST_STEP, "every drain has begun", async || {
        tokio::time::sleep(POLL).await;
        let mut first_evictions = BTreeMap::new();
        for request in scene.lab.workload.audit("eviction") {
            if request.resource == "pods/eviction" && request.code == 201 {
                first_evictions.entry(request.name).or_insert(request.time);
            }
        }
        let has_all = first_evictions.len() == MACHINES;
        first_evictions.into_values().max().filter(|_| has_all)
    })
    .await;
    last.duration_since(since).as_secs_f64()
}
