//! A NodeMaintenance for the cluster that offramp runs in, with and without Cluster API.

use offramp_tests::api::manifests;
use offramp_tests::process::Process;
use offramp_tests::{install_crd, tools};

use super::*;

#[tokio::test]
async fn with_no_cluster_api_the_orchestrator_maintains_nodes_and_starts_on_machines_once_they_appear()
 {
    let scene = Scene::empty(Lab::private(), "plain").await;
    let (kube, nodes) = (&scene.workload, scene.plain_nodes(2).await);
    for crd in manifests(&tools::repository().join("deploy/chart/crds")) {
        install_crd(kube, &crd).await;
    }
    let port = process::free_port();
    let start = |program: &str, flags: String| {
        let mut command = process::command(tools::program(program));
        command
            .env("KUBECONFIG", scene.folder.join("workload"))
            .arg("--insecure")
            .args(flags.split(' '));
        Process::start(command, scene.folder.join(program))
    };
    let _drain = start("offramp-drain", format!("--listen=127.0.0.1:{port}"));
    let orchestrator = start(
        "offramp-orchestrator",
        format!("--drain=http://127.0.0.1:{port} --node-deletion=http://127.0.0.1:{port}"),
    );

    let elsewhere = kube.within("default");
    elsewhere
        .create(KIND, "stray", json!({"spec": {"nodes": [nodes[1]]}}))
        .await;
    kube.create(
        KIND,
        "disk",
        json!({"spec": {"nodes": [nodes[0]], "window": "sometimes"}}),
    )
    .await;
    blocked_by(kube, "disk", "InvalidConfiguration").await;
    assert!(!is_out(&kube.get("Node", &nodes[0]).await));
    kube.patch(KIND, "disk", json!({"spec": {"window": null}}))
        .await;
    let held = blocked_by(kube, "disk", "Held").await;
    for command in ["why", "status"] {
        scene.on_workload(command).await.exits(0).says("plain/disk");
    }
    run_as_printed(
        &scene,
        "workload",
        commands(held["remedy"].as_str().unwrap())[0],
    )
    .await;
    assert_eq!(complete(kube, "disk").await["done"], 1);
    assert!(
        blocked_by(&elsewhere, "stray", "InvalidConfiguration").await["message"]
            .to_string()
            .contains("offramp's namespace")
    );
    assert_restored(kube, &nodes).await;
    assert_eq!(
        orchestrator
            .log()
            .matches("does not serve machines")
            .count(),
        1
    );

    for kind in ["clusters", "machinedeployments", "machinesets", "machines"] {
        let mut crd = scene
            .management
            .get(
                "CustomResourceDefinition",
                &format!("{kind}.cluster.x-k8s.io"),
            )
            .await;
        crd["metadata"] = json!({"name": name(&crd)});
        install_crd(kube, &crd).await;
    }
    kube.create(
        "Cluster",
        CLUSTER,
        json!({"metadata": {"labels": {marks::MODE: "manage"}}, "spec": {"paused": false}}),
    )
    .await;
    let instance = offramp_tests::provider_ref("LabMachine", "late");
    let spec = json!({"clusterName": CLUSTER, "bootstrap": {"dataSecretName": "none"}, "infrastructureRef": instance});
    kube.create("Machine", "late", json!({"spec": spec})).await;
    kube.until("Machine", "late", "has the hook", |it| {
        it["metadata"]["annotations"][marks::HOOK].is_string()
    })
    .await;
}

#[tokio::test]
async fn the_chart_s_rights_to_its_own_nodes_are_opt_in_and_its_uninstall_gives_them_back() {
    let scene = Scene::empty(Lab::shared(), "own-nodes").await;
    let (kube, node) = (&scene.management, scene.node("a"));
    kube.create(
        "Node",
        &node,
        sim::node(&scene.name, &node, "lab://own", "a"),
    )
    .await;
    kube.create("Namespace", "own-nodes-fleet", json!({})).await;
    let mut values = json!({"namespaces": ["own-nodes-fleet"]});
    let _running = scene.offramp_with(values.clone()).await;
    kube.create(KIND, "disk", json!({"spec": {"nodes": [node]}}))
        .await;
    assert!(
        blocked_by(kube, "disk", "MissingPermission").await["remedy"]
            .to_string()
            .contains("drainManagementCluster=true")
    );
    assert!(
        items(&kube.get(KIND, "disk").await["metadata"]["finalizers"]).is_empty(),
        "it could not be deleted"
    );

    values["drainManagementCluster"] = json!(true);
    let upgraded = scene.install(values).await;
    drained(kube, &node).await;
    upgraded.run_job("uninstall").await.exits(0);
    assert!(items(&kube.get(KIND, "disk").await["metadata"]["finalizers"]).is_empty());
    assert_restored(kube, std::slice::from_ref(&node)).await;
    kube.delete("Node", &node).await;
}
