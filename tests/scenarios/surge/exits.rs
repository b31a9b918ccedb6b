//! However a surge is interrupted, its isolated pod must end up either gone or back in its ReplicaSet.

use std::sync::Arc;

use offramp::drain::v1::EndSurgesRequest;
use offramp_tests::install::Offramp;
use offramp_tests::process::Signal;
use offramp_tests::{api::items, tools};

use super::*;

async fn machine_in_mid_surge(scene: &Scene, values: Value) -> (Offramp, Value, LowWaterMark) {
    let offramp = scene.offramp_with(values).await;
    let (_, endpoints) = lone_replica(scene, surging_machine()).await;
    scene.remove("old").await;
    (offramp, in_mid_surge(scene).await, endpoints)
}

#[tokio::test]
async fn every_signal_that_can_be_caught_and_a_timeout_put_the_pod_back() {
    let scene = Scene::unmanaged("surge-interrupt").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    for (signal, flags) in [
        (Some(Signal::INT), ""),
        (Some(Signal::TERM), ""),
        (Some(Signal::QUIT), ""),
        (None, "--timeout 10s"),
    ] {
        let mut drain = start_drain(&scene, &node, &format!("--surge when-blocked {flags}"));
        let pod = in_mid_surge(&scene).await;
        if let Some(signal) = signal {
            drain.signal(signal);
        }
        assert_eq!(drain.exited().await.code(), Some(3), "{}", drain.log());
        assert!(
            isolated_pods(&scene).await.is_empty()
                && drain.log().contains("is back in its ReplicaSet")
        );
        assert_undone(&scene, &pod).await;
    }
    assert_eq!(endpoints.lowest(), 1);
}

/// `program`, which runs the CLI against the workload cluster.
fn wrapper(scene: &Scene, program: &str, arguments: &[&str]) -> Process {
    let mut command = process::command(program);
    command
        .env("KUBECONFIG", scene.folder.join("workload"))
        .env("TERM", "xterm")
        .args(arguments);
    Process::start(command, scene.folder.join("wrapper.log"))
}

#[tokio::test]
async fn a_terminal_that_closes_puts_the_pod_back() {
    let scene = Scene::unmanaged("surge-hangup").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    // `script` holds a real terminal. Once it is killed, the CLI gets SIGHUP, and each write of the CLI's fails. The
    // test itself may run under nohup, so SIGHUP is set back to its default.
    let drain = format!(
        "exec env --default-signal=HUP '{}' drain {node} --surge when-blocked --timeout 10m -v 1",
        tools::cli().display()
    );
    let mut terminal = wrapper(&scene, "script", &["-qec", &drain, "/dev/null"]);
    let pod = in_mid_surge(&scene).await;
    terminal.kill();
    assert_undone(&scene, &pod).await;
    assert_eq!(endpoints.lowest(), 1);
}

#[tokio::test]
async fn under_nohup_a_hangup_does_not_end_the_drain() {
    let scene = Scene::unmanaged("surge-nohup").await;
    let (node, _) = lone_replica(&scene, json!({})).await;
    let cli = tools::cli().display().to_string();
    let mut drain = wrapper(
        &scene,
        "nohup",
        &[&cli, "drain", &node, "--surge=when-blocked"],
    );
    in_mid_surge(&scene).await;
    drain.signal(Signal::HUP);
    scene.machine("spare").await;
    assert!(drain.exited().await.success(), "{}", drain.log());
}

#[tokio::test]
async fn after_a_sigkill_check_and_why_name_the_pod_and_their_remedy_ends_its_old_code() {
    let scene = Scene::unmanaged("surge-named").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    let mut drain = start_drain(&scene, &node, "--surge when-blocked");
    let pod = in_mid_surge(&scene).await;
    drain.kill();
    scene.pod("bystander", &node, json!({})).await;
    scene.machine("spare").await;
    let template = json!({"spec": {"template": annotated("lab/version", "2")}});
    scene.workload.patch("Deployment", "web", template).await;

    // Other scenes share the workload cluster, so there may be other findings.
    let finding = async || {
        let report = scene.on_workload("check -o json").await.json();
        let mut findings = items(&report["clusters"][0]["findings"]).iter();
        findings
            .find(|it| {
                it["cause"] == "PodStillIsolated" && it["workload"]["namespace"] == scene.name
            })
            .cloned()
    };
    let found = finding().await.expect("check does not name the pod");
    assert_eq!(found["pods"], json!([name(&pod)]));
    let remedy = format!(
        "kubectl offramp drain {node} --pod-selector {}",
        surge::ISOLATED_SELECTOR
    );
    assert_eq!(commands(found["remedy"].as_str().unwrap()), [&remedy]);
    let remedy = format!("{remedy} --cluster {}", scene.cluster());
    for target in ["machine/old", &format!("node/{node}"), "cluster/prod"] {
        let why = scene.on_management(&format!("why {target}")).await;
        why.exits(0).says(name(&pod)).says(&remedy);
    }

    run_as_printed(&scene, "management", &remedy).await;
    assert!(!scene.workload.exists("Pod", name(&pod)).await);
    assert!(!is_deleting(&scene.workload.get("Pod", "bystander").await));
    assert_eq!((endpoints.lowest(), finding().await), (1, None));
}

#[tokio::test]
async fn a_drain_that_stops_once_the_replacement_is_ready_rolls_forward() {
    let scene = Scene::unmanaged("surge-forward").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    scene
        .workload
        .patch(
            "Deployment",
            "web",
            json!({"spec": {"minReadySeconds": 500}}),
        )
        .await;
    let spare = scene.machine("spare").await;
    let mut drain = start_drain(&scene, &node, "--surge when-blocked");
    scene.serving("web", 2).await;
    drain.signal(Signal::INT);
    drain.exited().await;
    assert_eq!(scene.serving("web", 1).await[0]["spec"]["nodeName"], spare);
    assert_eq!((endpoints.lowest(), pod_patches(&scene)), (1, 2));
}

#[tokio::test]
async fn after_a_sigkill_the_pod_is_listed_and_any_drain_finishes_the_job() {
    let scene = Scene::unmanaged("surge-killed").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    let mut drain = start_drain(&scene, &node, "--surge when-blocked");
    let pod = in_mid_surge(&scene).await;
    drain.kill();
    assert!(is_listed_as_orphan(&scene, &pod).await);
    scene.on_workload("orphans").await.exits(0).says(name(&pod));

    let mut later = start_drain(&scene, &node, "");
    eventually("it carries on", async || later.log().contains("surges")).await;
    scene.machine("spare").await;
    assert!(later.exited().await.success(), "{}", later.log());
    assert_eq!(endpoints.lowest(), 1);
    assert!(!is_listed_as_orphan(&scene, &pod).await);
}

#[tokio::test]
async fn after_a_fall_back_the_pod_goes_back_as_soon_as_drain_does() {
    let scene = Scene::managed("surge-fallback").await;
    let (mut offramp, pod, endpoints) =
        machine_in_mid_surge(&scene, orchestrator(json!({"fallbackAfter": "10s"}))).await;
    offramp.process("drain").kill();
    cluster_api_reaches(&scene, "old", "DrainingNode").await;
    offramp.process("orchestrator").restart();
    offramp.process("drain").restart();
    scene
        .record("old", "has no surge open", |record| !record.surging)
        .await;
    assert_undone(&scene, &pod).await;
    assert_eq!(endpoints.lowest(), 1);
}

#[tokio::test]
async fn with_offramp_gone_cluster_api_finishes_the_surge() {
    let scene = Scene::managed("surge-alone").await;
    let (offramp, _, endpoints) = machine_in_mid_surge(&scene, json!({})).await;
    drop(offramp);
    scene.machine("spare").await;
    scene.serving("web", 2).await;
    scene
        .management
        .annotate("Machine", "old", marks::HOOK, Value::Null)
        .await;
    scene.management.gone("Machine", "old").await;
    assert_eq!(
        (endpoints.lowest(), isolated_pods(&scene).await.len()),
        (1, 0)
    );
}

#[tokio::test]
async fn a_removal_that_loses_its_cluster_finishes_only_once_the_pod_is_back() {
    let scene = Scene::managed("surge-opt-out").await;
    let (_offramp, pod, endpoints) = machine_in_mid_surge(&scene, json!({})).await;
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::RELEASED, "true")
        .await;
    let record = scene.finished("old").await;
    assert!(isolated_pods(&scene).await.is_empty());
    assert_undone(&scene, &pod).await;
    assert_eq!(
        (surge_outcomes(&record), endpoints.lowest()),
        (vec!["Undone"], 1)
    );
}

#[tokio::test]
async fn an_uninstall_puts_the_pod_back_with_no_service_running() {
    let scene = Scene::managed("surge-uninstall").await;
    let (mut offramp, pod, endpoints) = machine_in_mid_surge(&scene, json!({})).await;
    offramp.process("orchestrator").kill();
    offramp.process("drain").kill();
    let output = offramp.run_job("uninstall").await.exits(0);
    assert!(isolated_pods(&scene).await.is_empty(), "{}", output.stdout);
    assert_undone(&scene, &pod).await;
    assert_eq!(endpoints.lowest(), 1);
}

#[tokio::test]
async fn a_hard_deadline_does_not_wait_for_a_replacement() {
    let scene = Scene::managed("surge-deadline").await;
    let (_offramp, pod, _) = machine_in_mid_surge(&scene, json!({})).await;
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::OVERRIDE_PDBS_AFTER, "5s")
        .await;
    let record = scene.finished("old").await;
    assert_eq!(record.forced[0].pod.name, name(&pod));
    assert_eq!(
        (surge_outcomes(&record), isolated_pods(&scene).await.len()),
        (vec!["CutShort"], 0)
    );
}

#[tokio::test]
async fn the_machines_own_timeout_ends_the_surge_too() {
    let scene = Scene::managed("surge-timeout").await;
    let (_offramp, _, _) = machine_in_mid_surge(&scene, json!({})).await;
    let timeout = json!({"spec": {"deletion": {"nodeDrainTimeoutSeconds": 5}}});
    scene.management.patch("Machine", "old", timeout).await;
    let record = scene.finished("old").await;
    assert_eq!(
        ending(&record, Step::Drain),
        (Some(Outcome::TimedOut), "DrainTimeout")
    );
    assert_eq!(surge_outcomes(&record), ["Undone"]);
}

#[tokio::test]
async fn a_patch_that_waits_in_a_webhook_isolates_no_pod_after_another_replica_has_ended_the_surges()
 {
    let scene = Scene::unmanaged("surge-late-patch").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let (node, _) = lone_replica(&scene, json!({})).await;
    // Calls for two Clusters share nothing, just as two replicas do. This one leads to the same Nodes.
    scene
        .add_cluster("twin", scene.lab.workload.port, json!({}))
        .await;
    let in_webhook = Arc::new(tokio::sync::Notify::new());
    let arrived = in_webhook.clone();
    let _webhook = slow_isolations(&scene, seconds(10), move || arrived.notify_one()).await;

    let drain = DrainClient::new(offramp.connect("drain"));
    let request = surging_request(&scene, &node);
    tokio::select! {
        () = in_webhook.notified() => {}
        ended = drain.streamed_drain(request.clone(), seconds(100)) => panic!("{ended:?}"),
    }
    let mut target = request.target.unwrap();
    target.cluster.as_mut().unwrap().name = "twin".into();
    let ending = drain.end_surges(
        EndSurgesRequest {
            only_undo_withdrawals: false,
            target: Some(target),
        },
        seconds(60),
    );
    assert_eq!(ending.await.unwrap().blockers, []);
    stays(seconds(13), "no pod is isolated", async || {
        isolated_pods(&scene).await.is_empty()
    })
    .await;
}
