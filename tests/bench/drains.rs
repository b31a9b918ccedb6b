//! Removing Machines and draining Nodes, each run on a fresh lab.
//!
//! A `Case` is what runs on the Node, and a `Program` is what removes it. A floor is the time that the pods themselves
//! need to stop and start, which no program can beat.

use std::time::Instant;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use offramp_kinds::marks;
use offramp_tests::apps::is_serving;
use offramp_tests::aws::{Aws, eks_cluster};
use offramp_tests::install::Offramp;
use offramp_tests::{Lab, Scene, api, seconds, sim};
use serde_json::{Value, json};

use crate::report::{Sample, at_least, at_most, heading, line, measure, requests_since};

/// The floor of `Case::Budget`, in seconds: nine replacements start one after the other in 1 s each, and then the last
/// pod stops in 0.2 s.
const BUDGET_FLOOR: f64 = 9.2;
/// The floor of `Case::SingleReplica`, in seconds: one start of 15 s, a withdrawal of 3 s, and one stop of 10 s.
const SINGLE_REPLICA_FLOOR: f64 = 28.0;
/// The long scenarios mostly wait, so several labs run side by side. Only one sets up at a time.
const LONG_RUNS_AT_ONCE: usize = 8;
pub static SETTING_UP: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[derive(Clone, Copy, PartialEq)]
enum Program {
    Offramp,
    OfframpFencing,
    /// offramp with the surge mode `when-blocked`, and this value of `offramp.dev/max-surge`.
    OfframpSurge(Option<&'static str>),
    ClusterApi,
    OfframpCli,
    Kubectl,
}

#[derive(Clone, Copy, PartialEq)]
enum Case {
    /// 10 replicas that start and stop quickly, under `maxUnavailable: 1`.
    Budget,
    /// 110 pods with no budget.
    ManyPods,
    /// One pod with a volume that takes 1 s to detach.
    Volume,
    /// One pod with a volume, on a Node that is powered off.
    DeadNode,
    /// Like `Budget`, but each pod takes 15 s to start and 10 s to stop.
    RealisticWaits,
    /// One such slow pod, under `minAvailable: 1`.
    SingleReplica,
}

use Case::*;
use Program::*;

pub async fn quick(runs: usize) {
    let repeat = async |label, case, program, runs| {
        let samples: Vec<_> = stream::iter(0..runs)
            .then(|_| run(case, program))
            .collect()
            .await;
        line(label, &samples)
    };
    heading("A Node with 10 replicas under maxUnavailable: 1, by command");
    let ours = repeat("kubectl offramp drain", Budget, OfframpCli, runs).await;
    let theirs = repeat("kubectl drain", Budget, Kubectl, 1).await;
    at_most("times the floor", ours.seconds / BUDGET_FLOOR, 1.15);
    at_most(
        "share of kubectl's requests",
        ours.requests / theirs.requests,
        0.5,
    );

    heading("110 pods, no budget");
    let ours = repeat("offramp", ManyPods, Offramp, runs).await;
    let theirs = repeat("Cluster API", ManyPods, ClusterApi, 1).await;
    at_least("times faster", theirs.seconds / ours.seconds, 4.0);
    let ours = repeat("kubectl offramp drain", ManyPods, OfframpCli, runs).await;
    let theirs = repeat("kubectl drain", ManyPods, Kubectl, 1).await;
    at_least("times faster", theirs.seconds / ours.seconds, 4.0);

    heading("One pod with a volume that detaches in 1 s");
    let ours = repeat("offramp", Volume, Offramp, runs).await;
    let theirs = repeat("Cluster API", Volume, ClusterApi, 1).await;
    at_least("times faster", theirs.seconds / ours.seconds, 6.0);
}

/// Runs Cluster API once on each of `baselines`, and each of `ours` `runs` times. The function that it returns prints
/// the line for one case and program, and gives its medians.
async fn side_by_side(
    baselines: &[Case],
    ours: &[(Case, Program)],
    runs: usize,
) -> impl Fn(&str, Case, Program) -> Sample {
    let baselines = baselines.iter().map(|case| (*case, ClusterApi));
    let ours = ours.iter().flat_map(|job| std::iter::repeat_n(*job, runs));
    let timed = stream::iter(baselines.chain(ours))
        .map(async |(case, program)| ((case, program), apart(move || run(case, program)).await));
    let results: Vec<_> = timed.buffer_unordered(LONG_RUNS_AT_ONCE).collect().await;
    move |label, case, program| {
        let of_job = results.iter().filter(|(job, _)| *job == (case, program));
        let samples: Vec<_> = of_job.map(|(_, sample)| *sample).collect();
        line(label, &samples)
    }
}

pub async fn tight_budget(runs: usize) {
    let show = side_by_side(&[Budget], &[(Budget, Offramp)], runs).await;
    heading("A Machine with 10 replicas under maxUnavailable: 1");
    let ours = show("offramp", Budget, Offramp);
    let theirs = show("Cluster API", Budget, ClusterApi);
    at_most("times the floor", ours.seconds / BUDGET_FLOOR, 1.5);
    at_least("times faster", theirs.seconds / ours.seconds, 16.0);
}

pub async fn dead_node(runs: usize) {
    let ours = [(DeadNode, Offramp), (DeadNode, OfframpFencing)];
    let show = side_by_side(&[DeadNode], &ours, runs).await;

    heading("A dead Node, until its StatefulSet pod is Ready elsewhere");
    let fenced = show("offramp, fencing", DeadNode, OfframpFencing);
    let unfenced = show("offramp", DeadNode, Offramp);
    let theirs = show("Cluster API", DeadNode, ClusterApi);
    at_least(
        "times faster, fenced",
        theirs.seconds / fenced.seconds,
        100.0,
    );
    at_least(
        "times faster, by default",
        theirs.seconds / unfenced.seconds,
        6.0,
    );
}

pub async fn slow_pods(runs: usize) {
    let (surge, full_surge) = (OfframpSurge(None), OfframpSurge(Some("100%")));
    let ours = [
        (RealisticWaits, Offramp),
        (RealisticWaits, surge),
        (RealisticWaits, full_surge),
        (SingleReplica, surge),
    ];
    let show = side_by_side(&[RealisticWaits], &ours, runs).await;

    heading("10 replicas that take 10 s to stop and 15 s to start");
    let theirs = show("Cluster API", RealisticWaits, ClusterApi);
    let ours = show("offramp", RealisticWaits, Offramp);
    println!("  times faster: {:.2}", theirs.seconds / ours.seconds);
    at_most(
        "share of Cluster API's requests",
        ours.requests / theirs.requests,
        1.0,
    );
    for (label, program, target) in [
        ("offramp, surge", surge, 3.3),
        ("offramp, max-surge 100%", full_surge, 6.5),
    ] {
        let ours = show(label, RealisticWaits, program);
        at_least("times faster", theirs.seconds / ours.seconds, target);
    }

    heading("One such replica under minAvailable: 1, which is never down");
    let ours = show("offramp, surge", SingleReplica, surge);
    at_most(
        "times one start, withdrawal and stop",
        ours.seconds / SINGLE_REPLICA_FLOOR,
        1.2,
    );
}

/// Does one run on a runtime of its own. Starting a lab blocks, so each run needs its own thread.
pub async fn apart<Run: Future<Output: Send + 'static>>(
    run: impl FnOnce() -> Run + Send + 'static,
) -> Run::Output {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    tokio::task::spawn_blocking(move || runtime().block_on(run()))
        .await
        .unwrap()
}

pub fn timing(start_ms: u32, stop_ms: u32) -> Value {
    json!({"metadata": {"annotations": {sim::START_MS: start_ms.to_string(), sim::STOP_MS: stop_ms.to_string()}}})
}

async fn run(case: Case, program: Program) -> Sample {
    let mut setting_up = Some(SETTING_UP.lock().await);
    let scene = Scene::empty(Lab::private(), "bench").await;
    let aws = Aws::start(1.0, 0).await;
    let offramp = arrange(&scene, &aws, case, program, &mut setting_up).await;
    // Another lab's start would distort the time of a short run. So a short run holds `SETTING_UP` until it ends, and a
    // long one releases it before it is timed.
    let is_short = match program {
        OfframpFencing | OfframpSurge(_) => true,
        _ => (case, program) == (Budget, Offramp),
    };
    if is_short && setting_up.is_none() {
        setting_up = Some(SETTING_UP.lock().await);
    }
    let endpoints = match case {
        SingleReplica => Some(scene.ready_endpoints("app", 1).await),
        _ => None,
    };
    // The lab is still busy with its own start for a moment.
    tokio::time::sleep(seconds(2)).await;
    let _quiet = setting_up.filter(|_| is_short);

    let since = Timestamp::now();
    let started = Instant::now();
    let command = format!("drain {} --ignore-daemonsets", scene.node("old"));
    let (sample, agent) = match program {
        OfframpCli => (
            measure(scene.cli("workload", &command)).await.0,
            "kubectl-offramp",
        ),
        Kubectl => (
            measure(scene.tool("kubectl", "workload", &command)).await.0,
            "kubectl",
        ),
        _ => {
            tokio::time::timeout(seconds(1200), remove(&scene, case))
                .await
                .unwrap();
            let ours = offramp.as_ref().map(|offramp| offramp.memory("VmHWM"));
            let mebibytes = ours.unwrap_or_else(|| scene.lab.capi.lock().memory("VmHWM"));
            (
                Sample {
                    seconds: started.elapsed().as_secs_f64(),
                    requests: 0.0,
                    mebibytes,
                },
                if offramp.is_some() {
                    "offramp"
                } else {
                    "capi-host"
                },
            )
        }
    };
    assert!(
        endpoints.is_none_or(|endpoints| endpoints.lowest() == 1),
        "the replica was down"
    );
    Sample {
        requests: requests_since(&scene.lab.workload, agent, since),
        ..sample
    }
}

/// Sets the case up, and returns offramp's installation if the program needs one. It may release `setting_up` early.
async fn arrange<Guard>(
    scene: &Scene,
    aws: &Aws,
    case: Case,
    program: Program,
    setting_up: &mut Option<Guard>,
) -> Option<Offramp> {
    let managed = matches!(program, Offramp | OfframpFencing | OfframpSurge(_));
    let cluster = json!({
        "metadata": {
            "labels": {marks::MODE: if managed { "manage" } else { "off" }},
            "annotations": {marks::FENCING: (program == OfframpFencing).to_string()},
        },
    });
    let mut instance = json!({});
    if program == OfframpFencing {
        let (network, id) = {
            let mut state = aws.state();
            let mut vpc = state.network("prod", "prod", 1);
            let id = vpc.instance(vpc.network.kubernetes_tags());
            vpc.edit(&id).state = "stopped".into();
            (vpc.network, id)
        };
        instance = json!({"spec": {"providerID": format!("aws:///eu-west-1a/{id}")}});
        eks_cluster::add_cluster(scene, &network, Value::Null, cluster).await;
    } else {
        scene
            .add_cluster(offramp_tests::CLUSTER, scene.link.port, cluster)
            .await;
    }
    let mut offramp = None;
    if managed {
        let started = offramp.insert(
            scene
                .offramp_with(json!({"infraTeardown": {"env": [{"name": "AWS_ENDPOINT_URL", "value": aws.url}]}}))
                .await,
        );
        started
            .start(if program == OfframpFencing {
                &["infra-teardown"]
            } else {
                &[]
            })
            .await;
    }
    scene.create_machine("old", json!({}), instance).await;
    scene.running("old").await;
    // In these cases the rest of the set-up mostly waits, so the next lab may start.
    if matches!(case, RealisticWaits | SingleReplica)
        || (case == DeadNode && program != OfframpFencing)
    {
        *setting_up = None;
    }
    match case {
        Budget => scene.deploy("app", 10, timing(1000, 200)).await,
        RealisticWaits => scene.deploy("app", 10, timing(15_000, 10_000)).await,
        ManyPods => scene.deploy("app", 110, timing(1000, 200)).await,
        SingleReplica => {
            scene.deploy("app", 1, timing(15_000, 10_000)).await;
            scene.budget("app", "app", json!({"minAvailable": 1})).await;
        }
        Volume | DeadNode => {
            scene
                .database(
                    "app",
                    json!({"metadata": {"annotations": {sim::DETACH_MS: if case == Volume { "1000" } else { "0" }}}}),
                )
                .await
        }
    }
    if matches!(case, Budget | RealisticWaits) {
        scene
            .budget("app", "app", json!({"maxUnavailable": 1}))
            .await;
    }
    if let OfframpSurge(max_surge) = program {
        let annotations =
            json!({marks::surge::MODE: "when-blocked", marks::surge::MAX_SURGE: max_surge});
        scene
            .workload
            .patch(
                "Deployment",
                "app",
                json!({"metadata": {"annotations": annotations}}),
            )
            .await;
    }
    scene.machine("spare").await;
    if case == DeadNode {
        scene.power_off(&scene.node("old")).await;
    }
    offramp
}

/// Starts the removal, and returns as soon as a watch shows its end: the old Machine is gone or, for a dead Node, the
/// pod serves on the spare one.
async fn remove(scene: &Scene, case: Case) {
    let mut machines = std::pin::pin!(scene.management.watch("Machine"));
    let mut pods = std::pin::pin!(scene.workload.watch("Pod"));
    machines.next().await;
    scene.management.delete("Machine", "old").await;
    if case == DeadNode {
        while pods.next().await.is_some_and(|(pod, _)| {
            !is_serving(&pod) || pod["spec"]["nodeName"] != scene.node("spare")
        }) {}
        return;
    }
    while machines
        .next()
        .await
        .is_some_and(|(machine, exists)| exists || api::name(&machine) != "old")
    {}
}
