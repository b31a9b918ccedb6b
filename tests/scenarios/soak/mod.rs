//! Removals under random faults. `make soak` runs 200 of them.
//!
//! Machines are replaced in waves: each wave creates new Machines, deletes those of the wave before, and injects a few
//! faults while they drain. At the end, `judge` reads the audit logs for any Machine that went undrained, any budget
//! that was exceeded and any hook that was left.

mod faults;
mod judge;

use std::time::{Duration, Instant};

use futures::future::join_all;
use offramp_tests::api::merged;
use offramp_tests::api_link::ApiLink;
use offramp_tests::audit::Detail;

use self::faults::{Fault, Target};
use crate::support::*;

const MACHINES_PER_WAVE: usize = 5;
const FAULTS_PER_WAVE: usize = 4;
const REPLICAS: usize = 8;
const MAX_UNAVAILABLE: usize = 2;

fn number_from_env(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn wave(number: usize) -> Vec<String> {
    (0..MACHINES_PER_WAVE)
        .map(|index| format!("w{number}-{index}"))
        .collect()
}

fn is_isolated(pod: &Value) -> bool {
    pod["metadata"]["labels"][marks::surge::HASH_LABEL] == marks::surge::ISOLATED_HASH
}

#[tokio::test]
async fn machines_keep_leaving_safely_while_things_break() {
    let waves = number_from_env("OFFRAMP_SOAK_REMOVALS", 10) as usize / MACHINES_PER_WAVE;
    let mut random = fastrand::Rng::with_seed(number_from_env("OFFRAMP_SOAK_SEED", 1));
    let cluster = json!({
        "metadata": {
            "labels": {marks::MODE: "manage", "shard": "a"},
            "annotations": {marks::surge::MODE: "when-blocked"},
        },
    });
    let scene = Scene::on(Lab::with_audit(Detail::Objects), "soak", cluster).await;
    let values = json!({"clusterSelector": "shard=a", "orchestrator": {"extraArgs": ["--lease-duration=6s"]}});
    let mut target = Target {
        workload_link: scene.workload_link().await,
        management_link: ApiLink::to(&scene.lab.management).await,
        offramp: scene.install(values).await,
        scene: &scene,
    };
    target
        .offramp
        .reach_management_through("orchestrator", target.management_link.port);
    target
        .offramp
        .start(&["drain", "node-deletion", "orchestrator"])
        .await;
    target.offramp.start_as("orchestrator", "standby").await;

    join_all(wave(0).iter().map(|machine| scene.machine(machine))).await;
    // Pods that start at once would free the budget before a held one could surge.
    scene
        .deploy("web", REPLICAS, annotated(sim::START_MS, "3000"))
        .await;
    scene
        .budget("web", "web", json!({"maxUnavailable": MAX_UNAVAILABLE}))
        .await;
    let _service = scene.ready_endpoints("web", REPLICAS).await;
    // No removal may delete this Node. It is not Ready, and its providerID is a prefix of those of the first wave, so
    // only an exact comparison of providerIDs protects it.
    let bystander = scene.node("bystander");
    let node = sim::node("elsewhere", &bystander, "lab://soak-w0-", "a");
    scene
        .workload
        .create(
            "Node",
            &bystander,
            merged(node, &annotated(sim::POWERED_OFF, "")),
        )
        .await;

    let started = Instant::now();
    // Faults are drawn from a shuffled list, so that each is used once before any is used again.
    let mut unused_faults = Vec::new();
    let mut first_memory = None;
    let mut kept_instances = 0;
    let mut left_to_cluster_api = Vec::new();
    for number in 0..waves {
        let old = wave(number);
        join_all(
            wave(number + 1)
                .iter()
                .map(|machine| scene.machine(machine)),
        )
        .await;
        join_all(old.iter().map(|machine| scene.remove(machine))).await;
        // The first faults meet a surge that is under way.
        if number == 0 {
            eventually("a pod surges", async || {
                scene.pods("web").await.iter().any(is_isolated)
            })
            .await;
        }
        let mut faults = Vec::new();
        while faults.len() < FAULTS_PER_WAVE {
            if unused_faults.is_empty() {
                unused_faults = Fault::ALL.to_vec();
                random.shuffle(&mut unused_faults);
            }
            faults.extend(unused_faults.pop());
        }
        for fault in &faults {
            tokio::time::sleep(Duration::from_millis(random.u64(100..900))).await;
            if *fault == Fault::StrippedFinalizer {
                kept_instances += 1;
            }
            target
                .inject(*fault, &format!("kept-{kept_instances}"))
                .await;
        }

        let is_handed_over = faults.iter().any(|fault| fault.hands_over_to_cluster_api());
        for machine in &old {
            // The limit is long because Cluster API, if the drain was left to it, retries a refused eviction only every
            // 20 s.
            let is_gone = async || {
                !scene.management.exists("Machine", machine).await
                    && !scene.workload.exists("Node", &scene.node(machine)).await
            };
            offramp_tests::within(
                seconds(300),
                &format!("{machine} and its Node are gone, after {faults:?}"),
                is_gone,
            )
            .await;
            if is_handed_over {
                left_to_cluster_api.push(scene.node(machine));
            } else {
                let record = scene.finished(machine).await;
                assert_eq!(
                    record.outcome(Step::Drain),
                    Some(Outcome::Done),
                    "{faults:?}: {record:?}"
                );
            }
        }
        let memory = target.offramp.memory("VmRSS");
        println!(
            "{} removals after {:.0?}: {memory:.0} MiB; {faults:?}",
            (number + 1) * MACHINES_PER_WAVE,
            started.elapsed()
        );
        let baseline = *first_memory.get_or_insert(memory);
        assert!(memory < baseline * 1.5, "memory grew to {memory} MiB");
    }

    eventually("every record is finished", async || {
        scene.records().await.iter().all(|record| {
            record
                .status
                .as_ref()
                .is_some_and(RemovalStatus::is_finished)
        })
    })
    .await;
    assert_eq!(
        scene.workload.list("Node", "").await.len(),
        MACHINES_PER_WAVE + 1 + kept_instances,
        "the last wave, the bystander and the kept instances remain"
    );
    let log = judge::Log::read(&scene.lab);
    assert_eq!(log.deleted_instances().len(), waves * MACHINES_PER_WAVE);
    assert_eq!(log.pods_lost_with_their_instance(), [""; 0]);
    assert!(log.fewest_serving(REPLICAS) >= REPLICAS - MAX_UNAVAILABLE);
    assert_eq!(log.deleting_machines_left_with_the_hook(), [""; 0]);
    assert_eq!(log.nodes_deleted_under_their_instance(), [""; 0]);
    assert!(log.isolations() > 0, "no pod has surged");
    assert!(log.withdrawals() > 0, "no pod has been withdrawn");
    assert!(!scene.workload.list("Pod", "").await.iter().any(is_isolated));
    for node in log.nodes_drained_by_cluster_api() {
        assert!(
            left_to_cluster_api.contains(&node),
            "offramp did not drain {node}"
        );
    }
}
