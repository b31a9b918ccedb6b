//! Removals under random faults. `make soak` runs 200 of them.

use offramp_tests::process::Signal;

use crate::support::*;

const WAVE: usize = 5;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[tokio::test]
async fn machines_keep_leaving_safely_while_things_break() {
    let (removals, mut random) = (
        setting("OFFRAMP_SOAK_REMOVALS", 10) as usize,
        fastrand::Rng::with_seed(setting("OFFRAMP_SOAK_SEED", 1)),
    );
    let scene = Scene::on(Lab::private(), "soak", labelled(marks::MODE, "manage")).await;
    let mut offramp = scene
        .offramp_with(orchestrator(json!({"extraArgs": ["--lease-duration=6s"]})))
        .await;
    offramp.start_as("orchestrator", "standby").await;
    let wave = |number: usize| {
        (0..WAVE)
            .map(|index| format!("w{number}-{index}"))
            .collect::<Vec<_>>()
    };
    futures::future::join_all(wave(0).iter().map(|machine| scene.machine(machine))).await;
    scene.deploy("web", 8, json!({})).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 2}))
        .await;
    let serving = scene.low_water_mark("web", 8).await;
    // It is not Ready, so only its providerID protects it.
    let bystander = scene.node("bystander");
    let off = offramp_tests::api::merged(
        sim::node("elsewhere", &bystander, "lab://soak-w0-", "a"),
        &annotated(sim::POWERED_OFF, ""),
    );
    scene.workload.create("Node", &bystander, off).await;

    let (mut faults, mut first_memory, started) = (Vec::new(), None, std::time::Instant::now());
    for number in 0..removals / WAVE {
        let (old, new) = (wave(number), wave(number + 1));
        futures::future::join_all(new.iter().map(|machine| scene.machine(machine))).await;
        futures::future::join_all(old.iter().map(|machine| scene.remove(machine))).await;
        for _ in 0..4 {
            if faults.is_empty() {
                faults = (0..8).collect();
                random.shuffle(&mut faults);
            }
            tokio::time::sleep(std::time::Duration::from_millis(random.u64(100..900))).await;
            let leader = if offramp.metric("standby", "offramp_leader").await == 1.0 {
                "standby"
            } else {
                "orchestrator"
            };
            match faults.pop().unwrap() {
                0 | 1 => offramp.process("drain").restart(),
                2 => offramp.process("node-deletion").restart(),
                3 => offramp.process(leader).restart(),
                4 => {
                    offramp.process(leader).signal(Signal::STOP);
                    tokio::time::sleep(seconds(8)).await;
                    offramp.process(leader).signal(Signal::CONT);
                }
                5 => scene.lab.management.restart_api_server().await,
                fault => {
                    scene
                        .link
                        .set(if fault == 6 { Link::Cut } else { Link::Stalled });
                    tokio::time::sleep(seconds(4)).await;
                    scene.link.set(Link::Open);
                }
            }
            // As a kubelet would: a program exits if it starts while the API is away.
            for program in ["orchestrator", "standby"] {
                if offramp.process(program).exit_status().is_some() {
                    offramp.process(program).restart();
                }
            }
        }
        for machine in &old {
            assert_offramp_drained(&scene, &scene.finished(machine).await);
            assert!(
                !scene.management.exists("Machine", machine).await
                    && !scene.workload.exists("Node", &scene.node(machine)).await
            );
        }
        let memory = offramp.memory("VmRSS");
        println!(
            "{} removals after {:.0?}: {memory:.0} MiB",
            (number + 1) * WAVE,
            started.elapsed()
        );
        assert!(
            memory < *first_memory.get_or_insert(memory) * 1.5,
            "memory grew to {memory} MiB"
        );
    }
    assert!(serving.lowest() >= 6);
    assert_eq!(
        scene.workload.list("Node", "").await.len(),
        WAVE + 1,
        "the last wave and the bystander remain"
    );
}
