//! The uninstall Job releases the Clusters while Helm uninstalls, and at no other time.

use super::*;

/// `driver` says where Helm keeps its record of the release.
async fn helm(scene: &Scene, driver: &str, verb: &str) -> process::Output {
    let mut command = scene.tool("helm", "management", &format!("{verb} {}", scene.name));
    command.env("HELM_DRIVER", driver);
    if verb != "uninstall" {
        let narrowed = format!("--set=namespaces={{{}}}", scene.name);
        command
            .arg(tools::repository().join("deploy/chart"))
            .args(["--skip-crds", &narrowed]);
    }
    process::run(command).await.exits(0)
}

/// Applies what a dry run on the server prints, and runs the uninstall Job that is among it.
async fn apply_dry_run(scene: &Scene) -> process::Output {
    let rendered = helm(scene, "secret", "template --dry-run=server").await;
    std::fs::write(scene.folder.join("rendered.yaml"), rendered.stdout).unwrap();
    scene
        .shell("management", "kubectl apply -f rendered.yaml")
        .await
        .exits(0);
    let job = scene.management.get("Job", "offramp-uninstall").await;
    scene.run_applied_job(&job).await
}

#[tokio::test]
async fn applying_a_dry_run_on_the_server_releases_nothing() {
    let scene = Scene::managed("applied-dry-run").await;
    let output = apply_dry_run(&scene).await;
    assert!(!is_released(&scene, CLUSTER).await);
    output.exits(0).says("Helm is not uninstalling");
}

#[tokio::test]
async fn of_a_helm_release_only_the_uninstall_releases_wherever_helm_keeps_its_record() {
    // With ConfigMaps the Job cannot see the record, as under Flux.
    for (driver, code_outside_uninstall) in [("secret", 0), ("configmap", 1)] {
        let scene = Scene::managed(&format!("helm-{driver}")).await;
        helm(&scene, driver, "install").await;
        let output = apply_dry_run(&scene).await;
        assert!(!is_released(&scene, CLUSTER).await);
        output
            .exits(code_outside_uninstall)
            .says("nothing is released");

        let applied = scene.management.get("Job", "offramp-uninstall").await;
        let run_the_hook = async {
            let job = eventually("Helm has made the Job anew", async || {
                let job = scene.management.get("Job", "offramp-uninstall").await;
                (job.is_object() && job["metadata"]["uid"] != applied["metadata"]["uid"])
                    .then_some(job)
            })
            .await;
            if driver == "secret" {
                // The record alone must do, as when another program than the installer uninstalls.
                let no_managers = json!({"metadata": {"managedFields": [{}]}});
                scene
                    .management
                    .patch("ServiceAccount", "offramp-release", no_managers)
                    .await;
            }
            scene
                .run_applied_job(&job)
                .await
                .exits(0)
                .says("1 Cluster released");
            complete_uninstall_job(&scene).await;
        };
        tokio::join!(helm(&scene, driver, "uninstall"), run_the_hook);
        assert!(is_released(&scene, CLUSTER).await);
    }
}
