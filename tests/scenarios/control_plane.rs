//! Machines of a real KubeadmControlPlane.

use std::collections::BTreeSet;

use futures::StreamExt;
use offramp_tests::audit::Request;
use offramp_tests::kubeadm::{KubeadmScene, tolerating_control_plane};
use offramp_tests::within;

use crate::support::*;

fn managed() -> Value {
    json!({"metadata": {"labels": {marks::MODE: "manage"}}})
}

async fn opt_in(scene: &Scene) {
    let kube = &scene.management;
    kube.annotate("Cluster", CLUSTER, marks::CONTROL_PLANE, "true")
        .await;
}

/// Waits until the control plane has three Ready Machines, none of which is in `former`.
async fn three_members(scene: &Scene, former: &[String]) -> Vec<String> {
    let is_settled = |machine: &Value| {
        condition(machine, "Ready")["status"] == "True"
            && condition(machine, "APIServerPodHealthy")["status"] == "True"
            && !former.iter().any(|it| it == name(machine))
    };
    within(
        seconds(400),
        "the control plane has three new members",
        async || {
            let machines = scene.management.list("Machine", "").await;
            let names = machines.iter().map(|it| name(it).to_owned()).collect();
            (machines.len() == 3 && machines.iter().all(is_settled)).then_some(names)
        },
    )
    .await
}

/// Follows Machines until `count` are gone. Each must have lost offramp's hook while it still had the provider's.
async fn assert_the_providers_hook_goes_last(scene: &Scene, count: usize) {
    let mut passed_our_hook = BTreeSet::new();
    let mut gone = 0;
    let mut machines = std::pin::pin!(scene.management.watch("Machine"));
    while gone < count {
        let next = tokio::time::timeout(seconds(300), machines.next()).await;
        let (machine, exists) = next.expect("no Machine changes any more").unwrap();
        let has = |hook: &str| machine["metadata"]["annotations"][hook].is_string();
        if !exists {
            assert!(passed_our_hook.contains(name(&machine)), "{machine}");
            gone += 1;
        } else if is_deleting(&machine) && has(marks::HOOK) {
            assert!(has(capi::KCP_HOOK), "the provider let go first: {machine}");
        } else if is_deleting(&machine) && has(capi::KCP_HOOK) {
            passed_our_hook.insert(name(&machine).to_owned());
        }
    }
}

/// offramp drains the Node, then the provider takes it out of etcd, and then its instance goes. Only after that may
/// offramp clear the static pods away, with everything else that the Node held.
async fn assert_removed_in_order(scene: &Scene, member: &str) {
    let record = scene.finished(member).await;
    assert_offramp_drained(scene, &record);
    let node = scene.node(member);
    assert!(!scene.workload.exists("Node", &node).await);

    let mut static_pod_writes = scene.lab.workload.audit(&node);
    static_pod_writes.retain(|it| it.is_write() && it.namespace == "kube-system");
    let is_leaving_etcd =
        |it: &&Request| it.agent == "capi-host" && it.name == format!("etcd-{node}");
    let left_etcd = static_pod_writes.iter().find(is_leaving_etcd).unwrap().time;
    let drained = record.drain.clone().unwrap().pods_gone_time.unwrap().0;
    let instance_gone = record.instance_gone_time.clone().unwrap().0;
    assert!(
        drained < left_etcd && left_etcd < instance_gone,
        "{left_etcd}: {record:?}"
    );
    for write in static_pod_writes {
        assert!(
            !write.agent.contains("offramp") || write.time > instance_gone,
            "{write:?}"
        );
    }
}

#[tokio::test]
async fn three_members_are_rolled_only_after_the_opt_in_and_the_providers_hook_goes_last() {
    let kubeadm = KubeadmScene::start("kcp-roll", 3, managed()).await;
    let scene = &kubeadm.scene;
    let _offramp = scene.offramp().await;
    let members = three_members(scene, &[]).await;
    for member in &members {
        assert!(!has_annotation(scene, member, marks::HOOK).await);
    }

    opt_in(scene).await;
    for member in &members {
        scene.hooked(member).await;
    }
    scene.deploy("dns", 6, tolerating_control_plane()).await;
    scene
        .budget("dns", "dns", json!({"maxUnavailable": 1}))
        .await;
    let serving = scene.low_water_mark("dns", 6).await;
    let check = async || scene.on_management("check controlplane/prod").await;
    eventually("the budget is checked", async || {
        !check().await.stdout.contains("Not checked")
    })
    .await;
    check()
        .await
        .exits(0)
        .says("(control plane): 3 replicas, maxSurge 1");
    scene
        .on_management("why kcp prod")
        .await
        .exits(0)
        .says("has 3 Machines");
    tokio::join!(
        assert_the_providers_hook_goes_last(scene, 3),
        kubeadm.roll()
    );

    for replacement in three_members(scene, &members).await {
        scene.hooked(&replacement).await;
    }
    for member in &members {
        assert_removed_in_order(scene, member).await;
    }
    assert_eq!(serving.lowest(), 5);
}

#[tokio::test]
async fn a_health_check_replaces_a_dead_member_without_waiting_for_a_window() {
    let kubeadm = KubeadmScene::start("kcp-remedy", 3, managed()).await;
    let scene = &kubeadm.scene;
    let _offramp = scene.offramp().await;
    opt_in(scene).await;
    let in_three_days = jiff::Timestamp::now() + seconds(3 * 24 * 3600);
    let closed_window = format!("{} 01:00-02:00 UTC", in_three_days.strftime("%a"));
    let kube = &scene.management;
    kube.annotate(
        "Cluster",
        CLUSTER,
        "offramp.dev/drain-window",
        closed_window,
    )
    .await;
    let dead = three_members(scene, &[]).await.remove(0);
    scene.hooked(&dead).await;
    scene.deploy("dns", 6, tolerating_control_plane()).await;
    let health_check = json!({"spec": {
        "clusterName": CLUSTER, "selector": {"matchLabels": {capi::CONTROL_PLANE_LABEL: ""}},
        "checks": {"unhealthyNodeConditions": [{"type": "Ready", "status": "Unknown", "timeoutSeconds": 1}]},
    }});
    kube.create("MachineHealthCheck", "members", health_check)
        .await;

    let node = scene.node(&dead);
    tokio::join!(
        assert_the_providers_hook_goes_last(scene, 1),
        scene.power_off(&node)
    );

    assert_removed_in_order(scene, &dead).await;
    three_members(scene, &[dead]).await;
    scene.serving("dns", 6).await;
}
