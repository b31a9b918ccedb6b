//! Installing the chart, and getting rid of offramp again.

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
    let options = "--set tls.certManager.enabled=true,monitoring.serviceMonitor=true,monitoring.alerts=true,infraTeardown.enabled=false,ipv6=true";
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
        let now =
            scene.management.get("Job", "offramp-uninstall").await["metadata"]["creationTimestamp"]
                .clone();
        let conditions = ["SuccessCriteriaMet", "Complete"]
            .map(|type_| json!({"type": type_, "status": "True"}));
        let done = json!({"status": {"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions}});
        scene
            .management
            .try_patch_status("Job", "offramp-uninstall", done)
            .await
            .unwrap();
    };
    tokio::join!(
        process::run(scene.tool("helm", "management", "uninstall plain")),
        run_the_hook
    )
    .0
    .exits(0);
    assert!(scene.management.list("Deployment", "").await.is_empty());
}
