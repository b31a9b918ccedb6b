//! `kubectl offramp drain`, beside the real kubectl.

mod kubeconfigs;

use std::{collections::BTreeSet, fs, os::unix::fs::PermissionsExt};

use offramp_tests::control_plane::ADMIN_TOKEN;
use offramp_tests::process::{Process, Signal};

use crate::support::*;

/// One pod of each kind that kubectl treats in its own way.
async fn mixed_node(scene: &Scene) -> String {
    let node = scene.machine("old").await;
    scene
        .create_workload("DaemonSet", "daemon", json!({}), json!({}))
        .await;
    tokio::join!(
        scene.deploy("web", 1, json!({})),
        scene.deploy(
            "cache",
            1,
            json!({"spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]}})
        ),
        scene.pod("bare", &node, json!({})),
        scene.pod("done", &node, annotated(sim::FINISHED, "")),
        scene.serving("daemon", 1),
    );
    node
}

fn evicted_apps(scene: &Scene) -> BTreeSet<String> {
    scene
        .evictions()
        .iter()
        .map(|eviction| eviction.name.split('-').next().unwrap().to_owned())
        .collect()
}

#[tokio::test]
async fn it_removes_what_kubectl_removes_and_nothing_that_kubectl_refuses() {
    let flags = [
        (
            "all",
            "--force --delete-emptydir-data=true --grace-period=5",
            0,
        ),
        (
            "some",
            "--force=true --pod-selector app!=cache --grace-period -1",
            0,
        ),
        ("none", "--force=false", 3),
    ];
    let compare = async |(label, flags, code): (&str, &str, i32)| {
        let (ours, theirs) = (
            Scene::unmanaged(&format!("ours-{label}")).await,
            Scene::unmanaged(&format!("kubectl-{label}")).await,
        );
        let (our_node, their_node) = tokio::join!(mixed_node(&ours), mixed_node(&theirs));
        let command =
            |node| format!("drain node/{node} --ignore-daemonsets --timeout=2m0s {flags}");
        let kubectl = process::run(theirs.tool("kubectl", "workload", &command(&their_node))).await;
        let output = ours.on_workload(&command(&our_node)).await.exits(code);
        if code == 0 {
            kubectl.exits(0);
            assert_eq!(evicted_apps(&ours), evicted_apps(&theirs));
        } else {
            kubectl.exits(1).says("/bare").says("/cache-");
            output.says("--force").says("--delete-emptydir-data");
            assert_eq!(
                evicted_apps(&ours),
                ["done", "web"].map(String::from).into()
            );
        }
        // The CLI cordons the Node but adds no `exclude` label, so `kubectl uncordon` is enough to undo it.
        let node = ours.workload.get("Node", &our_node).await;
        assert!(
            node["spec"]["unschedulable"] == true
                && !node["metadata"]["labels"].to_string().contains("exclude")
        );
    };
    futures::future::join_all(flags.map(compare)).await;
}

#[tokio::test]
async fn a_dry_run_shows_order_losses_and_blockers_and_changes_nothing() {
    let scene = Scene::unmanaged("dry-run").await;
    let node = mixed_node(&scene).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 0}))
        .await;
    scene
        .drain_rule("web-last", "web", json!({"behavior": "Drain", "order": 7}))
        .await;
    let spare = scene.machine("spare").await;

    let one = scene
        .on_management(&format!("drain {node} --cluster dry-run/prod --dry-run"))
        .await
        .exits(3);
    one.says("MachineDrainRule web-last")
        .says("loses emptyDir scratch")
        .says("is not recreated")
        .says("DaemonSet pod")
        .says("BudgetNeverAllows");
    scene
        .on_workload("drain -l scene=dry-run --dry-run --force --delete-emptydir-data")
        .await
        .exits(3)
        .says("1 of 2 Nodes would block");
    let data = scene
        .on_workload(&format!("drain {spare} --dry-run=client -o json"))
        .await
        .exits(0)
        .json();
    assert_eq!(data["nodes"][0]["node"], spare);
    assert_offramp_changed_nothing(&scene);
}

#[tokio::test]
async fn several_nodes_are_cordoned_first_and_then_drained_in_turn() {
    let scene = Scene::unmanaged("several").await;
    let (a, b) = tokio::join!(scene.machine("a"), scene.machine("b"));
    tokio::join!(
        scene.pod("first", &a, annotated(sim::STOP_MS, "1500")),
        scene.pod("second", &b, json!({}))
    );
    scene
        .on_workload(&format!("drain {a} no-such-node --force"))
        .await
        .exits(1)
        .says("Node no-such-node does not exist");
    assert_offramp_changed_nothing(&scene);

    let output = scene
        .on_workload("drain -l scene=several --force")
        .await
        .exits(0);
    let writes: Vec<_> = scene
        .requests()
        .into_iter()
        .filter(|request| request.is_write() && request.agent == "kubectl-offramp")
        .collect();
    assert_eq!(
        writes
            .iter()
            .map(|request| request.name.as_str())
            .collect::<Vec<_>>(),
        [&a, &b, "first", "second"]
    );
    assert!(writes[3].time.duration_since(writes[2].time).as_millis() >= 1500);
    let lines: Vec<_> = output
        .stdout
        .lines()
        .map(|line| line.split(" in ").next().unwrap())
        .collect();
    let expected = [
        "node/several-a cordoned",
        "node/several-b cordoned",
        "pod several/first evicted",
        "node/several-a drained",
        "pod several/second evicted",
        "node/several-b drained",
    ];
    assert_eq!(lines, expected);
}

#[tokio::test]
async fn ctrl_c_says_what_state_the_node_is_in_and_a_deadline_finishes_the_job() {
    let scene = Scene::unmanaged("interrupt").await;
    let node = blocked_machine(&scene, json!({})).await;
    let mut drain = Process::start(
        scene.cli("workload", &format!("drain {node} --timeout 0")),
        scene.folder.join("drain.log"),
    );
    eventually("the blocker is shown", async || {
        drain.log().contains("blocked: ")
    })
    .await;
    drain.signal(Signal::INT);
    assert_eq!(drain.exited().await.code(), Some(3));
    assert!(
        drain
            .log()
            .contains("is cordoned, with 1 pod still to leave")
            && drain.log().contains("kubectl uncordon"),
        "{}",
        drain.log()
    );

    scene
        .on_workload(&format!(
            "drain {node} --override-pdbs-after 0 --timeout 8s"
        ))
        .await
        .exits(3);
    let forced = scene
        .on_workload(&format!("drain {node} --override-pdbs-after 2S"))
        .await
        .exits(0);
    forced.says("deleted, overriding PodDisruptionBudget interrupt/held");
}

#[tokio::test]
async fn kubeconfigs_work_as_people_have_them() {
    let scene = Scene::unmanaged("kubeconfigs").await;
    let node = scene.machine("old").await;
    let write = |file: &str, text: &str| fs::write(scene.folder.join(file), text).unwrap();
    fs::create_dir(scene.folder.join("certs")).unwrap();
    write("certs/ca.pem", scene.lab.workload.certificate());
    let server = format!("https://127.0.0.1:{}", scene.lab.workload.port);
    write(
        "clusters",
        &format!(
            "\u{feff}clusters:\r\n- name: k\r\n  cluster:\r\n    server: {server}\r\n    certificate-authority: certs/ca.pem\r\n"
        ),
    );
    write(
        "contexts",
        "current-context: other\ncontexts:\n- {name: c, context: {cluster: k, user: u}}\n",
    );
    write(
        "users",
        "users:\n- name: u\n  user:\n    exec: {apiVersion: client.authentication.k8s.io/v1, command: ./login, \
         interactiveMode: Never}\n",
    );
    let credential = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": {"token": ADMIN_TOKEN},
    });
    write("credential", &credential.to_string());
    write(
        "login",
        &format!("#!/bin/sh\ncat {}/credential\n", scene.folder.display()),
    );
    fs::set_permissions(
        scene.folder.join("login"),
        fs::Permissions::from_mode(0o755),
    )
    .unwrap();

    let with = |files: &[&str]| {
        let mut command = scene.cli("workload", &format!("drain {node} --dry-run --context c"));
        command.env(
            "KUBECONFIG",
            std::env::join_paths(files.iter().map(|file| scene.folder.join(file))).unwrap(),
        );
        process::run(command)
    };
    with(&["contexts", "absent", "clusters", "users"])
        .await
        .exits(0)
        .says("would drain");
    write(
        "garbled",
        "users: [{name: u, user: {token: very-secret-token}}\n",
    );
    assert!(
        !with(&["garbled"])
            .await
            .exits(1)
            .says("is not a valid kubeconfig")
            .stderr
            .contains("very-secret")
    );
}

#[tokio::test]
async fn every_flag_of_kubectl_drain_is_known_and_those_for_the_connection_work() {
    let scene = Scene::unmanaged("kubectl-flags").await;
    let node = scene.machine("old").await;
    let mut flags = Vec::new();
    for question in ["drain --help", "options"] {
        let help = process::run(scene.tool("kubectl", "workload", question)).await;
        let lines = [help.stdout, help.stderr].concat();
        let declared = lines
            .lines()
            .filter(|line| line.starts_with("    -") && line.ends_with(':'));
        flags.extend(
            declared
                .filter_map(|line| Some(line.split_once("--")?.1.split_once('=')?.0.to_owned())),
        );
    }
    assert!(flags.len() > 30, "{flags:?}");
    for flag in flags {
        let output = scene.on_workload(&format!("drain --{flag}=1 --help")).await;
        assert!(
            !output.stderr.contains("unexpected argument"),
            "{flag}: {}",
            output.stderr
        );
    }

    let dry_run = format!("drain {node} --dry-run");
    scene
        .on_workload(&format!("{dry_run} --as=nobody"))
        .await
        .exits(1)
        .says("User \"nobody\" cannot");
    scene
        .on_workload(&format!("{dry_run} --as=nobody --as-group=system:masters"))
        .await
        .exits(0);
    scene
        .on_workload(&format!("{dry_run} --as-group=viewers"))
        .await
        .exits(1)
        .says("need --as");
    scene
        .on_workload(&format!("{dry_run} --user=absent"))
        .await
        .exits(1)
        .says("has no user");
    scene
        .on_workload(&format!("{dry_run} --token=wrong"))
        .await
        .exits(1)
        .says("status 401");

    std::fs::write(
        scene.folder.join("server.crt"),
        scene.lab.workload.certificate(),
    )
    .unwrap();
    let port = scene.link.port;
    let folder = scene.folder.display();
    let token = ADMIN_TOKEN;
    let unaided = format!(
        "{dry_run} -s https://127.0.0.1:{port} --token {token} --certificate-authority {folder}/server.crt -v=9"
    );
    let output = process::run(scene.cli("no-such-file", &unaided))
        .await
        .exits(0)
        .says(&format!("GET /api/v1/nodes/{node}"));
    assert!(!output.stderr.contains(token));
}
