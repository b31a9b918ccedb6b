//! APIs that are slow or busy, and objects that vanish or come back in mid-drain.

use offramp_tests::api_link::Trouble;
use std::time::Duration;

use super::{DRAIN_FLAGS, Rival, after_the_cordon, beside};
use crate::support::*;

#[tokio::test]
async fn fourteen_daemon_sets_behind_a_slow_link() {
    let arrange = async |scene: &Scene| {
        scene.daemon_sets(14).await;
        scene.deploy("web", 1, json!({})).await;
        let link = scene.workload_link().await;
        link.trouble("", Trouble::Latency(Duration::from_millis(700)));
        link
    };
    beside(Rival::ClusterApi, "slow-link", arrange).await;
}

#[tokio::test]
async fn a_link_that_turns_slow_in_mid_drain_is_no_outage() {
    let scene = Scene::managed("turns-slow").await;
    let link = scene.workload_link().await;
    let mut offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.daemon_sets(14).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    link.trouble("offramp", Trouble::Latency(Duration::from_millis(1500)));
    // A new replica has to read everything again.
    offramp.process("drain").restart();
    unblock(&scene).await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn every_fifth_request_gets_a_429() {
    let arrange = async |scene: &Scene| {
        scene.daemon_sets(6).await;
        scene.deploy("web", 4, json!({})).await;
        let link = scene.workload_link().await;
        // Cluster API starts its pass again after each refusal, and with this many DaemonSets would never finish.
        link.trouble(
            "offramp",
            Trouble::Refuse {
                one_in: 5,
                code: 429,
            },
        );
        link
    };
    let scene = beside(Rival::ClusterApi, "busy", arrange).await;

    let link = scene.workload_link().await;
    link.trouble(
        "kubectl-offramp",
        Trouble::Refuse {
            one_in: 5,
            code: 429,
        },
    );
    scene
        .on_management(&format!(
            "drain {} --cluster prod --dry-run",
            scene.node("spare")
        ))
        .await
        .exits(0);
}

#[tokio::test]
async fn an_autoscaler_deletes_the_second_of_three_nodes() {
    let drain_three = async |name: &str, is_ours: bool| {
        let scene = Scene::unmanaged(name).await;
        let first = scene.machine("a").await;
        scene
            .pod("slow", &first, annotated(sim::STOP_MS, "5000"))
            .await;
        let (second, third) = tokio::join!(scene.machine("b"), scene.machine("c"));
        scene.pod("last", &third, json!({})).await;

        let command = format!("drain -l scene={name} --force {DRAIN_FLAGS}");
        let command = if is_ours {
            scene.cli("workload", &command)
        } else {
            scene.tool("kubectl", "workload", &command)
        };
        let autoscaler = async {
            scene
                .workload
                .until("Pod", "slow", "is evicted", is_deleting)
                .await;
            scene.workload.delete("Node", &second).await;
        };
        tokio::join!(process::run(command), autoscaler).0.exits(0);
        assert!(!scene.workload.exists("Pod", "last").await);
    };
    tokio::join!(
        drain_three("vanishing-ours", true),
        drain_three("vanishing-rival", false)
    );
}

#[tokio::test]
async fn a_held_pods_namespace_is_deleted() {
    let arrange = async |scene: &Scene| {
        scene
            .deploy("held", 1, annotated(sim::STOP_MS, "3000"))
            .await;
        scene
            .budget("held", "held", json!({"minAvailable": 1}))
            .await;
        after_the_cordon(scene, async |kube| {
            kube.delete("Namespace", &kube.namespace).await
        })
    };
    beside(Rival::Kubectl, "namespace-goes", arrange).await;
}

#[tokio::test]
async fn a_deployment_keeps_putting_its_pod_back() {
    let arrange = async |scene: &Scene| {
        scene
            .deploy(
                "pinned",
                1,
                json!({"spec": {"nodeName": scene.node("old")}}),
            )
            .await
    };
    beside(Rival::Kubectl, "put-back", arrange).await;
}

#[tokio::test]
async fn a_user_may_list_but_not_watch() {
    let arrange = async |scene: &Scene| {
        scene.deploy("web", 2, json!({})).await;
        let rules = json!([
            {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "patch"]},
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]},
            {"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]},
        ]);
        scene.user("workload", "drainer", rules).await;
        std::fs::rename(scene.folder.join("drainer"), scene.folder.join("workload")).unwrap();
    };
    beside(Rival::Kubectl, "no-watch", arrange).await;
}
