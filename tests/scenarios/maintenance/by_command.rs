//! `kubectl offramp maintain` and `restore`, with nothing installed.

use std::fs;

use offramp_tests::process::{Process, Signal};
use offramp_tests::tools;

use super::*;

/// `maintain`, with a script as its command. The script gets the Node as `$1`, and first notes it in the file `ran`.
fn maintain(scene: &Scene, flags: &str, script: &str) -> std::process::Command {
    let mut command = scene.cli("workload", &format!("maintain {flags} -- /bin/sh -c"));
    let path = format!(
        "{}:/usr/bin:/bin",
        tools::tool("kubectl").parent().unwrap().display()
    );
    command
        .arg(format!("echo $1 >>ran; {script}"))
        .args(["-", "{}"]);
    command
        .current_dir(&scene.folder)
        .env("HOME", &scene.folder)
        .env("PATH", path);
    command
}

fn ran(scene: &Scene) -> Vec<String> {
    fs::read_to_string(scene.folder.join("ran"))
        .unwrap_or_default()
        .lines()
        .map(str::to_owned)
        .collect()
}

#[tokio::test]
async fn a_pool_is_rebooted_within_its_limit_and_a_killed_run_repeats_no_node() {
    let scene = Scene::empty(Lab::shared(), "reboot-pool").await;
    let nodes = scene.plain_nodes(5).await;
    scene.deploy("single", 1, json!({})).await;
    scene
        .budget("single", "single", json!({"minAvailable": 1}))
        .await;
    scene.deploy("web", 5, json!({})).await;
    let (single, most) = (
        scene.low_water_mark("single", 1).await,
        MostCordoned::watch(&scene),
    );
    // It fails as ssh does when the reboot cuts it off.
    let reboot = format!("kubectl annotate node $1 {}=2000; exit 255", sim::REBOOT_MS);
    let command = || {
        maintain(
            &scene,
            "-l scene=reboot-pool --max-unavailable 2 --until rebooted --surge=when-blocked",
            &reboot,
        )
    };

    let mut first = Process::start(command(), scene.folder.join("first.log"));
    eventually("the third Node has had its command", async || {
        first.log().matches("annotated").count() >= 3
    })
    .await;
    // A kill just before a command is a case of the simulation: the next run waits two minutes for a reboot.
    eventually(
        "the run is killed with no command about to start",
        async || {
            first.signal(Signal::STOP);
            tokio::time::sleep(seconds(1)).await;
            let listed = scene.workload.list("Node", "scene=reboot-pool").await;
            let has_run = |node: &Value| ran(&scene).contains(&name(node).to_owned());
            let is_clear = listed.iter().all(|it| {
                has_run(it)
                    || !it["metadata"]["annotations"]
                        .to_string()
                        .contains("RUNNING")
            });
            first.signal(if is_clear { Signal::KILL } else { Signal::CONT });
            is_clear
        },
    )
    .await;
    process::run(command())
        .await
        .exits(0)
        .says("carries on")
        .says("is complete: 5 of 5 Nodes done");

    let mut rebooted = ran(&scene);
    rebooted.sort();
    assert_eq!(
        (rebooted, most.get(), single.lowest()),
        (nodes.clone(), 2, 1)
    );
    assert_restored(&scene.workload, &nodes).await;
}

#[tokio::test]
async fn a_failed_command_leaves_its_node_out_and_stops_the_pool_until_it_is_corrected() {
    let scene = Scene::empty(Lab::shared(), "bad-patch").await;
    let nodes = scene.plain_nodes(3).await;
    let command = || {
        maintain(
            &scene,
            "-l scene=bad-patch",
            "test $1 != bad-patch-1 -o -e corrected",
        )
    };
    process::run(command())
        .await
        .exits(1)
        .says("CommandFailed")
        .says("exit status: 1");
    assert_eq!(ran(&scene), nodes[..2]);
    assert!(is_out(&scene.workload.get("Node", &nodes[1]).await));
    assert_eq!(
        scene.workload.get("Node", &nodes[2]).await["spec"]["taints"][0]["effect"],
        "PreferNoSchedule"
    );

    fs::write(scene.folder.join("corrected"), "").unwrap();
    process::run(command()).await.exits(0);
    assert_eq!(ran(&scene)[2..], nodes[1..]);
    assert_restored(&scene.workload, &nodes).await;
}

#[tokio::test]
async fn a_node_stays_out_through_an_uncordon_until_its_last_request_lets_go_and_keeps_another_s_cordon()
 {
    let scene = Scene::empty(Lab::shared(), "stay-out").await;
    let nodes = scene.plain_nodes(2).await;
    scene.deploy("web", 2, json!({})).await;
    scene
        .on_workload("maintain stay-out-0 --name disk")
        .await
        .exits(0)
        .says("restore --name disk");
    scene
        .on_workload("maintain stay-out-0 --name bios")
        .await
        .exits(0);
    scene
        .shell(
            "workload",
            "kubectl uncordon stay-out-0 && kubectl scale deployment web --replicas 6",
        )
        .await
        .exits(0);
    assert!(
        scene
            .serving("web", 6)
            .await
            .iter()
            .all(|pod| pod["spec"]["nodeName"] == nodes[1])
    );

    scene
        .on_workload("restore --name disk")
        .await
        .exits(0)
        .says("stays out for bios");
    assert_eq!(
        drained(&scene.workload, &nodes[0]).await["metadata"]["labels"][DRAINED],
        "bios"
    );
    scene
        .on_workload("restore stay-out-0")
        .await
        .exits(0)
        .says("node/stay-out-0 restored");
    assert_restored(&scene.workload, &nodes).await;

    scene
        .shell("workload", "kubectl cordon stay-out-0")
        .await
        .exits(0);
    let blocked = process::run(maintain(&scene, "-l scene=stay-out --timeout 8s", "true")).await;
    blocked.exits(3).says("somebody else has cordoned it");
    assert_eq!(ran(&scene), nodes[..1]);
    scene
        .on_workload("restore -l scene=stay-out")
        .await
        .exits(0);
    scene
        .shell("workload", "kubectl uncordon stay-out-0")
        .await
        .exits(0)
        .says("node/stay-out-0 uncordoned");
    assert_restored(&scene.workload, &nodes).await;
}

#[tokio::test]
async fn a_restore_in_mid_drain_stops_the_run_ends_its_surge_and_is_not_cordoned_again() {
    let scene = Scene::empty(Lab::shared(), "mid-drain").await;
    let mut nodes = scene.plain_nodes(1).await;
    // The restore evicts the isolated pod, and does not wait for it to stop. With no grace period it is gone at once.
    scene
        .deploy(
            "web",
            1,
            json!({"spec": {"terminationGracePeriodSeconds": 0}}),
        )
        .await;
    nodes.push(scene.plain_node("spare").await);
    scene
        .workload
        .patch(
            "Deployment",
            "web",
            json!({"spec": {"minReadySeconds": 600, "progressDeadlineSeconds": 900}}),
        )
        .await;
    let mut run = Process::start(
        maintain(&scene, "mid-drain-0 --surge=always", "true"),
        scene.folder.join("run.log"),
    );
    let isolated = async || {
        scene
            .workload
            .list("Pod", "pod-template-hash=offramp-isolated")
            .await
            .len()
    };
    eventually("the pod is isolated", async || isolated().await == 1).await;

    scene
        .on_workload("restore mid-drain-0")
        .await
        .exits(0)
        .says("restored");
    assert_eq!(run.exited().await.code(), Some(3), "{}", run.log());
    assert_eq!((isolated().await, ran(&scene).len()), (0, 0));
    assert_restored(&scene.workload, &nodes).await;
}

#[tokio::test]
async fn bad_input_and_a_dry_run_change_nothing_and_the_forecast_counts_on_nodes_coming_back() {
    let scene = Scene::empty(Lab::shared(), "maintain-dry").await;
    scene.plain_nodes(3).await;
    scene.deploy("big", 2, requesting_cores(5)).await;
    scene
        .budget("big", "big", json!({"maxUnavailable": 1}))
        .await;
    for (arguments, code, words) in [
        (
            "maintain maintain-dry-0 maintain-dry-9",
            1,
            "Node maintain-dry-9 does not exist",
        ),
        ("maintain -l scene=maintain-none", 1, "no Node matches"),
        ("maintain -l ,", 2, "selector"),
        ("maintain maintain-dry-0 --max-unavailable 0", 2, "above 0"),
        (
            "maintain maintain-dry-0 --name Big",
            2,
            "not a Kubernetes name",
        ),
        (
            "maintain maintain-dry-0 -- no-such-program {}",
            2,
            "not a program",
        ),
        ("restore maintain-dry-9", 1, "does not exist"),
        ("restore maintain-dry-0", 0, "No such Node is out"),
        (
            "maintain -l scene=maintain-dry --dry-run",
            0,
            "0 of 3 Nodes would block. Nothing",
        ),
        (
            "maintain -l scene=maintain-dry --max-unavailable 100% --dry-run",
            3,
            "no room",
        ),
    ] {
        scene.on_workload(arguments).await.exits(code).says(words);
    }
    assert_offramp_changed_nothing(&scene);

    scene.pod("bare", &scene.node("0"), json!({})).await;
    process::run(maintain(&scene, "maintain-dry-0", "true"))
        .await
        .exits(3)
        .says("--force");
    assert!(ran(&scene).is_empty());
}

#[tokio::test]
async fn a_second_run_leaves_a_running_command_alone_whether_its_run_lives_or_was_killed() {
    let scene = Scene::empty(Lab::shared(), "two-runs").await;
    let nodes = scene.plain_nodes(2).await;
    let command = |flags: &str| {
        maintain(
            &scene,
            flags,
            "for _ in $(seq 600); do test -e go && break; sleep 0.2; done",
        )
    };
    let mut first = Process::start(
        command("-l scene=two-runs --name patch"),
        scene.folder.join("first.log"),
    );
    eventually("the command runs", async || ran(&scene).len() == 1).await;

    process::run(command("two-runs-1 --name patch"))
        .await
        .exits(1)
        .says("was begun with other Nodes");
    let mut elsewhere = command("-l scene=two-runs --name patch");
    elsewhere.env("HOME", scene.folder.join("another-computer"));
    process::run(elsewhere)
        .await
        .exits(3)
        .says("another run of it is at work");
    assert!(first.exit_status().is_none());
    first.kill();
    process::run(command("-l scene=two-runs --name patch"))
        .await
        .exits(1)
        .says("still at work on Node two-runs-0");
    assert_eq!(ran(&scene), nodes[..1]);

    fs::write(scene.folder.join("go"), "").unwrap();
    eventually("a run gets through", async || {
        process::run(command("-l scene=two-runs --name patch"))
            .await
            .code
            == 0
    })
    .await;
    assert_eq!(ran(&scene)[1..], nodes);
}

#[tokio::test]
async fn a_timeout_ends_a_hanging_command_with_its_children() {
    let scene = Scene::empty(Lab::shared(), "hanging").await;
    scene.plain_nodes(1).await;
    let script = "(for _ in $(seq 600); do echo >>beats; sleep 0.1; done) & wait";
    let mut command = maintain(&scene, "hanging-0 --timeout 10s", script);
    command.stdin(std::process::Stdio::null());
    process::run(command).await.exits(3).says("are killed");
    let beats = || fs::read(scene.folder.join("beats")).unwrap().len();
    let last = beats();
    stays(seconds(1), "the child has ended", async || beats() == last).await;
}
