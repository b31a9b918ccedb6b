//! Installing the chart, and getting rid of offramp again.

mod fall_back;
mod helm_hook;

use offramp_kinds::marks::pace;
use offramp_tests::tools;

use crate::support::*;

async fn marks_left(scene: &Scene) -> bool {
    let machines = scene.management.list("Machine", "").await;
    let marked = |machine: &Value| {
        machine["metadata"]["annotations"]
            .to_string()
            .contains("offramp")
            || !condition(machine, marks::CONDITION).is_null()
    };
    machines.iter().any(marked)
}

async fn is_released(scene: &Scene, cluster: &str) -> bool {
    scene.management.get("Cluster", cluster).await["metadata"]["annotations"][marks::RELEASED]
        .is_string()
}

/// Another managed Cluster in the scene. `metadata` is laid over its own.
async fn add_cluster(scene: &Scene, name: &str, metadata: Value) {
    let changes = offramp_tests::api::merged(labelled(marks::MODE, "manage"), &metadata);
    scene.add_cluster(name, scene.link.port, changes).await;
}

/// A Machine that has offramp's hook, whether or not an orchestrator runs. Returns its Node.
async fn hooked_machine(scene: &Scene, name: &str, cluster: &str) -> String {
    let mut machine = annotated(marks::HOOK, marks::FIELD_MANAGER);
    machine["spec"] = json!({"clusterName": cluster});
    scene.machine_with(name, machine).await
}

/// The lab runs no Pods, so this reports the hook's success to Helm.
async fn complete_uninstall_job(scene: &Scene) {
    let job = scene.management.get("Job", "offramp-uninstall").await;
    let now = &job["metadata"]["creationTimestamp"];
    let conditions =
        ["SuccessCriteriaMet", "Complete"].map(|type_| json!({"type": type_, "status": "True"}));
    let done = json!({"status": {"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions}});
    scene
        .management
        .try_patch_status("Job", "offramp-uninstall", done)
        .await
        .unwrap();
}

#[tokio::test]
async fn an_uninstall_passes_no_hold_and_no_window_until_the_cluster_is_released_by_name() {
    let scene = Scene::managed("restricted-release").await;
    add_cluster(
        &scene,
        "paced",
        annotated(pace::DRAIN_WINDOW, "Mon Europe/Berln"),
    )
    .await;
    add_cluster(&scene, "free", json!({})).await;
    let offramp = scene.install(json!({})).await;
    tokio::join!(
        hooked_machine(&scene, "held", CLUSTER),
        hooked_machine(&scene, "queued", "paced"),
        hooked_machine(&scene, "plain", "free"),
    );
    scene
        .management
        .annotate("Machine", "held", pace::HOLD, "true")
        .await;
    for machine in ["held", "queued", "plain"] {
        scene.management.delete("Machine", machine).await;
    }

    let refused = offramp
        .run_job("uninstall")
        .await
        .exits(3)
        .says("1 Cluster released");
    scene.management.gone("Machine", "plain").await;
    for (machine, cluster) in [("held", CLUSTER), ("queued", "paced")] {
        assert!(
            has_annotation(&scene, machine, marks::HOOK).await
                && !is_released(&scene, cluster).await
        );
    }

    let mut said = String::new();
    for command in commands(&refused.stdout) {
        said += &run_as_printed(&scene, "management", command).await.stdout;
    }
    assert!(
        said.contains("the hold on Machine restricted-release/held no longer"),
        "{said}"
    );
    scene.management.gone("Machine", "held").await;
    scene.management.gone("Machine", "queued").await;
    offramp.run_job("uninstall").await.exits(0);
}

#[tokio::test]
async fn release_needs_no_service_and_holds_while_the_label_keeps_coming_back() {
    let scene = Scene::managed("release").await;
    let mut offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene
        .management
        .until("Machine", "old", "has the condition", |machine| {
            condition(machine, marks::CONDITION).is_object()
        })
        .await;
    offramp.process("orchestrator").kill();
    scene
        .management
        .patch("Cluster", CLUSTER, json!({"spec": {"paused": true}}))
        .await;

    // What `helm uninstall` runs, with that Job's rights.
    offramp
        .run_job("uninstall")
        .await
        .exits(0)
        .says("1 Cluster released");
    assert!(!marks_left(&scene).await);

    scene
        .management
        .patch(
            "Cluster",
            CLUSTER,
            json!({"spec": {"paused": false}, "metadata": {"labels": {marks::MODE: "manage"}}}),
        )
        .await;
    offramp.process("orchestrator").restart();
    assert_eq!(
        ending(&scene.finished("old").await, Step::Drain),
        (Some(Outcome::Skipped), "Released")
    );
    assert!(!marks_left(&scene).await);
    unblock(&scene).await;
    scene
        .management
        .annotate("Machine", "old", "lab/nudge", "")
        .await;
    scene.management.gone("Machine", "old").await;
    assert!(
        scene
            .accepted_evictions()
            .iter()
            .all(|eviction| eviction.agent == "capi-host")
    );

    scene
        .on_management("release --cluster prod --undo")
        .await
        .exits(0);
    scene.hooked("spare").await;
}

#[tokio::test]
async fn helm_installs_upgrades_uninstalls_and_checks_its_values() {
    let scene = Scene::empty(Lab::shared(), "helm").await;
    let restricted =
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    scene
        .management
        .patch("Namespace", "helm", restricted)
        .await;
    let helm = |verb: &str, flags: &str| {
        let mut command = scene.tool("helm", "management", &format!("{verb} plain"));
        command
            .arg(tools::replaceable(
                "OFFRAMP_CHART",
                tools::repository().join("deploy/chart"),
            ))
            .arg("--skip-crds")
            .args(flags.split_whitespace());
        process::run(command)
    };

    helm("install", "--set drain.replicaz=3")
        .await
        .exits(1)
        .says("replicaz");
    helm("install", "").await.exits(0);
    helm(
        "upgrade",
        "--set released=true,drainManagementCluster=true,monitoring.dashboard=true",
    )
    .await
    .exits(0);

    // The lab runs no Pods, but admission judges their specs.
    let deployments = scene.management.list("Deployment", "").await;
    let jobs = scene.management.list("Job", "").await;
    assert_eq!((deployments.len(), jobs.len()), (5, 2));
    for owner in deployments.iter().chain(&jobs) {
        scene
            .management
            .create(
                "Pod",
                name(owner),
                json!({"spec": owner["spec"]["template"]["spec"]}),
            )
            .await;
    }
    let options = "--set tls.certManager.enabled=true,monitoring.serviceMonitor=true,monitoring.alerts=true,\
     infraTeardown.enabled=false,ipv6=true";
    let rendered = helm("template", options)
        .await
        .exits(0)
        .says("kind: Certificate")
        .says("OfframpRemovalStuck");
    assert!(
        rendered.stdout.contains("--listen=[::]:7400")
            && !rendered.stdout.contains("--infra-teardown")
    );

    let run_the_hook = async {
        eventually("the uninstall Job is there", async || {
            scene.management.exists("Job", "offramp-uninstall").await
        })
        .await;
        assert!(
            scene
                .management
                .exists("ServiceAccount", "offramp-release")
                .await,
            "the Job still has its rights"
        );
        complete_uninstall_job(&scene).await;
    };
    tokio::join!(
        process::run(scene.tool("helm", "management", "uninstall plain")),
        run_the_hook
    )
    .0
    .exits(0);
    assert!(scene.management.list("Deployment", "").await.is_empty());
}
