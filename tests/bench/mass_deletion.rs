//! 100 Machines of one Cluster: at rest, then deleted at once.

use std::time::Instant;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use offramp_kinds::marks;
use offramp_tests::{Lab, Scene, eventually, seconds};
use serde_json::json;

use crate::report::{Sample, at_least, at_most, figure, heading, line, median, requests_since};

const MACHINES: usize = 100;
const AT_ONCE: usize = 16;
const PROGRAMS: [&str; 5] = [
    "drain",
    "node-deletion",
    "scale-planner",
    "infra-teardown",
    "orchestrator",
];

struct Run {
    deletion: Sample,
    mebibytes_at_rest: f64,
    /// By offramp and Cluster API together.
    management_requests: f64,
    /// By offramp alone.
    own_management_requests: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    MachineSet,
    /// For a Machine without an owner, Cluster API patches the Node on every pass, at its own limit of 20 requests a
    /// second.
    Nobody,
}

pub async fn run(runs: usize) {
    heading("A MachineSet of 100, with two pods on each, scaled to 0");
    compare(Owner::MachineSet, runs).await;
    heading("100 such Machines without an owner, deleted at once");
    compare(Owner::Nobody, runs).await;
}

async fn compare(owner: Owner, runs: usize) {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        ours.push(run_once(owner, true).await);
        theirs.push(run_once(owner, false).await);
    }
    let show = |program, runs: &[Run]| {
        let seconds = line(
            program,
            &runs.iter().map(|run| run.deletion).collect::<Vec<_>>(),
        )
        .seconds;
        figure(
            "  management API",
            "requests in all",
            runs.iter().map(|run| run.management_requests),
        );
        (
            seconds,
            figure(
                "  at rest beforehand",
                "MiB",
                runs.iter().map(|run| run.mebibytes_at_rest),
            ),
        )
    };
    let per_removal = ours
        .iter()
        .map(|run| run.own_management_requests / MACHINES as f64);
    let per_removal = median(per_removal);
    let (our_seconds, our_mebibytes) = show("offramp", &ours);
    let (their_seconds, their_mebibytes) = show("Cluster API", &theirs);
    let target = if owner == Owner::MachineSet { 1.5 } else { 1.0 };
    at_least("times faster", their_seconds / our_seconds, target);
    at_most(
        "own management requests for each removal",
        per_removal,
        12.0,
    );
    at_most(
        "share of Cluster API's memory at rest",
        our_mebibytes / their_mebibytes,
        1.0,
    );
}

async fn run_once(owner: Owner, managed: bool) -> Run {
    let (mode, programs, agent) = if managed {
        ("manage", &PROGRAMS[..], "offramp")
    } else {
        ("off", &[][..], "capi-host")
    };
    let scene = &Scene::on(
        Lab::private(),
        "mass",
        json!({"metadata": {"labels": {marks::MODE: mode}}}),
    )
    .await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(programs).await;
    let machines = populate(scene, owner).await;
    tokio::time::sleep(seconds(5)).await;

    let memory = |field| {
        if managed {
            offramp.memory(field)
        } else {
            scene.lab.capi.lock().memory(field)
        }
    };
    let mebibytes_at_rest = memory("VmRSS");
    let since = Timestamp::now();
    let started = Instant::now();
    match owner {
        Owner::MachineSet => {
            scene
                .management
                .patch("MachineSet", "pool", json!({"spec": {"replicas": 0}}))
                .await
        }
        Owner::Nobody => {
            stream::iter(&machines)
                .for_each_concurrent(AT_ONCE, |it| scene.management.delete("Machine", it))
                .await
        }
    }
    for machine in &machines {
        scene.management.gone("Machine", machine).await;
    }
    let seconds = started.elapsed().as_secs_f64();
    // A removal's last requests come after its Machine has gone.
    eventually("every record is finished", async || {
        let records = scene.records().await;
        records
            .iter()
            .all(|record| record.status.as_ref().is_some_and(|it| it.is_finished()))
    })
    .await;
    let requests = requests_since(&scene.lab.workload, agent, since);
    let management_requests =
        ["offramp", "capi-host"].map(|agent| requests_since(&scene.lab.management, agent, since));
    Run {
        deletion: Sample {
            seconds,
            requests,
            mebibytes: memory("VmHWM"),
        },
        mebibytes_at_rest,
        management_requests: management_requests.iter().sum(),
        own_management_requests: management_requests[0],
    }
}

async fn populate(scene: &Scene, owner: Owner) -> Vec<String> {
    let machines = match owner {
        Owner::MachineSet => {
            scene
                .create_pool("MachineSet", "pool", MACHINES as u32, json!({}))
                .await;
            scene.pool_machines("pool", MACHINES).await
        }
        Owner::Nobody => {
            let create = async |index| {
                let name = format!("m{index}");
                scene.machine(&name).await;
                name
            };
            stream::iter(0..MACHINES)
                .map(create)
                .buffered(AT_ONCE)
                .collect()
                .await
        }
    };
    let add_pods = async |machine: &String| {
        let node = scene.node(machine);
        let first = format!("{machine}-a");
        let second = format!("{machine}-b");
        tokio::join!(
            scene.pod(&first, &node, json!({})),
            scene.pod(&second, &node, json!({}))
        );
    };
    stream::iter(&machines)
        .for_each_concurrent(AT_ONCE, add_pods)
        .await;
    machines
}
