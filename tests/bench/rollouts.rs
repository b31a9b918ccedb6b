//! Upgrading and shrinking a real MachineDeployment whose Machines take minutes to boot. Each run has a fresh lab.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::Instant;

use futures::StreamExt;
use futures::future::join_all;
use offramp_kinds::marks::{self, ahead, pace, surge};
use offramp_tests::api::{condition, name};
use offramp_tests::{CLUSTER, Lab, Scene, seconds, sim, within};
use serde_json::{Value, json};

use crate::disruption::Disruption;
use crate::drains::{SETTING_UP, apart, timing};
use crate::report::{at_least, at_most, heading};

/// In seconds. With equal boots, Cluster API sometimes deletes all old Machines in one wave, and runs differ by chance.
const BOOTS: [u64; 6] = [100, 108, 116, 124, 132, 140];
const TERMINATION: u64 = 30;
const POD_START: u64 = 15;
const POD_STOP: u64 = 10;
/// For each six Machines: the replicas of each Deployment, and its budget's `maxUnavailable`.
const APPS: [(usize, Option<&str>); 8] = [
    (12, Some("1")),
    (6, Some("25%")),
    (2, Some("1")),
    (4, None),
    (2, None),
    (2, None),
    (1, None),
    (1, None),
];

#[derive(Clone, Copy, PartialEq)]
enum Program {
    ClusterApi,
    Offramp,
    OfframpAhead,
}

#[derive(Clone, Copy)]
struct Case {
    label: &'static str,
    program: Program,
    machines: usize,
    /// None is Cluster API's default of 1.
    max_surge: Option<&'static str>,
    limit: Option<&'static str>,
}

struct Run {
    seconds: f64,
    estimate: f64,
    moves_for_each_pod: f64,
    seconds_down: f64,
    extra_instance_minutes: f64,
}

pub async fn run() {
    use Program::*;
    let six = |label, program, max_surge| Case {
        label,
        program,
        machines: 6,
        max_surge,
        limit: None,
    };
    let cases = [
        six("Cluster API", ClusterApi, None),
        six("Cluster API, maxSurge 100%", ClusterApi, Some("100%")),
        six("offramp, maxSurge 100%", Offramp, Some("100%")),
        six("the same, draining ahead", OfframpAhead, Some("100%")),
        Case {
            label: "offramp, draining ahead",
            program: OfframpAhead,
            machines: 30,
            max_surge: Some("50%"),
            limit: Some("3"),
        },
    ];
    let upgrades = join_all(cases.map(|case| apart(move || upgrade(case))));
    let (runs, (pods, moves)) = tokio::join!(upgrades, apart(scale_down));
    let show = |index: usize| {
        let (Case { label, .. }, run) = (cases[index], &runs[index]);
        println!(
            "  {label:<28}{:7.1} s{:6.2} moves for each pod{:6.1} s down{:6.1} extra instance-minutes; estimated {:.0} s",
            run.seconds,
            run.moves_for_each_pod,
            run.seconds_down,
            run.extra_instance_minutes,
            run.estimate
        );
    };
    heading("An upgrade of 6 Machines that boot in 100 to 140 s and terminate in 30 s");
    (0..4).for_each(show);
    at_least(
        "times faster than Cluster API's default",
        runs[0].seconds / runs[3].seconds,
        4.3,
    );
    at_least(
        "times faster than with maxSurge 100%",
        runs[1].seconds / runs[3].seconds,
        1.55,
    );
    at_most("seconds down", runs[3].seconds_down, 0.0);

    let floor = floor(30, 15, 3) as f64;
    heading(&format!(
        "30 such Machines, maxSurge 50%, three drains at a time; the floor is {floor} s"
    ));
    show(4);
    at_most("times the floor", runs[4].seconds / floor, 1.35);
    let errors = runs.iter().map(|it| (it.estimate / it.seconds - 1.0).abs());
    at_most(
        "check's largest error in the five runs",
        errors.fold(0.0, f64::max),
        0.25,
    );

    heading(&format!(
        "A scale-down of 4 Machines of 6, one at a time, with {pods} pods on the four"
    ));
    at_most("moves", moves as f64, pods as f64);
}

/// The time if each drain took one pod's start and stop, began as soon as it had a new Machine and a slot, and its
/// Machine were deleted as soon as it was empty.
fn floor(machines: usize, surge: usize, slots: usize) -> u64 {
    let mut boots = BOOTS.iter().cycle().take(machines);
    let mut available = BinaryHeap::from_iter(boots.by_ref().take(surge).map(|it| Reverse(*it)));
    let mut free = BinaryHeap::from(vec![Reverse(0); slots]);
    let mut gone = 0;
    while let Some(Reverse(new_machine)) = available.pop() {
        let empty = new_machine.max(free.pop().unwrap().0) + POD_START + POD_STOP;
        free.push(Reverse(empty));
        gone = empty + TERMINATION;
        available.extend(boots.next().map(|boot| Reverse(gone + boot)));
    }
    gone
}

async fn upgrade(case: Case) -> Run {
    let setting_up = SETTING_UP.lock().await;
    let is_managed = case.program != Program::ClusterApi;
    let cluster = json!({"metadata": {
        "labels": {marks::MODE: if is_managed { "manage" } else { "off" }},
        "annotations": {
            surge::MODE: "always", ahead::DRAIN_AHEAD: (case.program == Program::OfframpAhead).to_string(),
        },
    }});
    let scene = Scene::on(Lab::private(), "bench", cluster).await;
    scene
        .management
        .annotate("Cluster", CLUSTER, pace::MAX_CONCURRENT_DRAINS, case.limit)
        .await;
    let _offramp = match is_managed {
        true => Some(scene.offramp().await),
        false => None,
    };
    let boots = BOOTS.map(|it| (it * 1000).to_string()).join(",");
    let instances = json!({sim::BOOT_MS: boots, sim::TERMINATE_MS: (TERMINATION * 1000).to_string(), sim::MAX_PODS: "8"});
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": case.max_surge.map_or(json!(1), Value::from)}});
    let pool = json!({"spec": {"template": {"metadata": {"annotations": instances}}, "rollout": {"strategy": strategy}}});
    scene
        .create_pool("MachineDeployment", "pool", case.machines as u32, pool)
        .await;
    drop(setting_up);
    let available = async || {
        let machines = scene.management.list("Machine", "").await;
        machines
            .iter()
            .filter(|it| condition(it, "Available")["status"] == "True")
            .count()
            == case.machines
    };
    within(seconds(400), "the pool has booted", available).await;
    let old = scene.pool_machines("pool", case.machines).await;

    let apps = Vec::from_iter(APPS.iter().cycle().take(APPS.len() * case.machines / 6));
    let deploy = async |(index, (replicas, budget)): (usize, &&(usize, Option<&str>))| {
        let app = format!("app-{index}");
        scene
            .deploy(
                &app,
                *replicas,
                timing(POD_START as u32 * 1000, POD_STOP as u32 * 1000),
            )
            .await;
        if let Some(limit) = budget {
            let limit = limit.parse::<u32>().map_or(json!(limit), Value::from);
            scene
                .budget(&app, &app, json!({"maxUnavailable": limit}))
                .await;
        }
    };
    join_all(apps.iter().enumerate().map(deploy)).await;
    let pods: usize = apps.iter().map(|(replicas, _)| replicas).sum();
    let checked = scene
        .on_management("check machinedeployment/pool -o json")
        .await;
    let checked: Value = serde_json::from_str(&checked.stdout).unwrap();
    drop(SETTING_UP.lock().await);

    let started = Instant::now();
    let (disruption, extra_seconds) = Disruption::during(&scene, replace(&scene, old)).await;
    Run {
        seconds: started.elapsed().as_secs_f64(),
        estimate: checked["clusters"][0]["estimate"]["seconds"]
            .as_f64()
            .unwrap(),
        moves_for_each_pod: disruption.moves(pods) as f64 / pods as f64,
        seconds_down: disruption.downtime.as_secs_f64(),
        extra_instance_minutes: extra_seconds / 60.0,
    }
}

/// Returns once the old Machines are gone, with the sum over time of the Machines beyond the pool's count.
async fn replace(scene: &Scene, mut old: Vec<String>) -> f64 {
    let replicas = old.len();
    let mut changes = std::pin::pin!(scene.management.watch("Machine"));
    let upgrade = json!({"spec": {"template": {"spec": {"version": "v1.34.1"}}}});
    scene
        .management
        .patch("MachineDeployment", "pool", upgrade)
        .await;
    let (mut machines, mut last, mut extra_seconds) = (HashMap::new(), Instant::now(), 0.0);
    while !old.is_empty() {
        let (machine, exists) = tokio::time::timeout(seconds(900), changes.next())
            .await
            .unwrap()
            .unwrap();
        let extra = machines
            .values()
            .filter(|exists| **exists)
            .count()
            .saturating_sub(replicas);
        extra_seconds += extra as f64
            * std::mem::replace(&mut last, Instant::now())
                .elapsed()
                .as_secs_f64();
        machines.insert(name(&machine).to_owned(), exists);
        old.retain(|it| exists || it != name(&machine));
    }
    extra_seconds
}

/// Returns how many pods the Nodes that went had, and how many moves there were.
async fn scale_down() -> (usize, usize) {
    let setting_up = SETTING_UP.lock().await;
    let cluster = json!({"metadata": {"labels": {marks::MODE: "manage"}, "annotations": {pace::MAX_CONCURRENT_DRAINS: "1"}}});
    let scene = Scene::on(Lab::private(), "bench", cluster).await;
    let _offramp = scene.offramp().await;
    scene
        .create_pool("MachineDeployment", "pool", 6, json!({}))
        .await;
    scene.pool_machines("pool", 6).await;
    drop(setting_up);
    scene
        .deploy(
            "app",
            18,
            timing(POD_START as u32 * 1000, POD_STOP as u32 * 1000),
        )
        .await;
    let before = scene.pods("app").await;
    let shrink = async {
        scene
            .management
            .patch(
                "MachineDeployment",
                "pool",
                json!({"spec": {"replicas": 2}}),
            )
            .await;
        within(seconds(600), "four Machines are gone", async || {
            scene.management.list("Machine", "").await.len() == 2
        })
        .await;
    };
    let (disruption, ()) = Disruption::during(&scene, shrink).await;
    let staying = Vec::from_iter(
        scene
            .pool_machines("pool", 2)
            .await
            .iter()
            .map(|it| json!(scene.node(it))),
    );
    let on_leaving = before
        .iter()
        .filter(|it| !staying.contains(&it["spec"]["nodeName"]));
    (on_leaving.count(), disruption.moves(before.len()))
}
