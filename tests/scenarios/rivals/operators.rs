//! Operators, each played by a small webhook or controller that does what the real one's source does.

use offramp_tests::api::merged;
use offramp_tests::webhook::{Admission, Guards, Webhook};

use super::{Controller, Rival, after_the_cordon, beside, owned_by, pod_has_left};
use crate::support::*;

/// A webhook that gives every eviction `verdict`, and an operator that then removes the pod itself.
/// Like Strimzi's, it knows a dry run only by the request's query.
async fn moves_pods_when_asked(scene: &Scene, verdict: fn() -> Admission) -> Webhook {
    let kube = scene.workload.clone();
    let judge = move |request: Value| {
        let reader = kube.clone();
        let pod = request["name"].as_str().unwrap().to_owned();
        if request["dryRun"] != true {
            let kube = kube.clone();
            tokio::spawn(async move {
                tokio::time::sleep(seconds(2)).await;
                let _ = kube
                    .api("Pod")
                    .delete(request["name"].as_str().unwrap(), &Default::default())
                    .await;
            });
        }
        async move {
            if reader.exists("Pod", &pod).await {
                verdict()
            } else {
                Admission::Allow
            }
        }
    };
    scene.webhook(Guards::Evictions, json!({}), judge).await
}

async fn brokers(scene: &Scene) {
    let broker = merged(
        owned_by("core.strimzi.io/v1beta2", "StrimziPodSet"),
        &labelled("app", "kafka"),
    );
    for index in 0..3 {
        scene
            .pod(
                &format!("kafka-{index}"),
                &scene.node("old"),
                broker.clone(),
            )
            .await;
    }
    scene
        .budget("kafka", "kafka", json!({"minAvailable": 3}))
        .await;
}

/// A dry run must not take an operator's budget for a mistake, and must not set the operator off.
async fn assert_dry_run_waits_for_operator(scene: &Scene) {
    let output = scene
        .on_workload(&format!(
            "drain {} --dry-run=server -o json",
            scene.node("old")
        ))
        .await
        .exits(0);
    assert_eq!(
        output.json()["nodes"][0]["blockers"][0]["reason"],
        "BLOCKER_REASON_WAITING_FOR_OPERATOR"
    );
    stays(seconds(3), "no pod leaves", async || {
        !scene.workload.list("Pod", "").await.iter().any(is_deleting)
    })
    .await;
}

#[tokio::test]
async fn strimzi_in_legacy_mode_hears_the_request_before_any_hard_deadline() {
    let arrange = async |scene: &Scene| {
        scene
            .management
            .annotate("Cluster", CLUSTER, marks::OVERRIDE_PDBS_AFTER, "90s")
            .await;
        brokers(scene).await;
        moves_pods_when_asked(scene, || Admission::Allow).await
    };
    beside(Rival::ClusterApi, "strimzi-legacy", arrange).await;
}

#[tokio::test]
async fn strimzis_denial_is_waited_out() {
    let arrange = async |scene: &Scene| {
        brokers(scene).await;
        let webhook =
            moves_pods_when_asked(scene, || Admission::Deny(500, "The pod will be rolled")).await;
        assert_dry_run_waits_for_operator(scene).await;
        webhook
    };
    beside(Rival::ClusterApi, "strimzi", arrange).await;
}

#[tokio::test]
async fn kubevirt_migrates_a_machine_whose_eviction_it_has_refused() {
    let arrange = async |scene: &Scene| {
        scene
            .pod(
                "launcher",
                &scene.node("old"),
                owned_by("kubevirt.io/v1", "VirtualMachineInstance"),
            )
            .await;
        scene
            .budget("launcher", "launcher", json!({"minAvailable": 1}))
            .await;
        moves_pods_when_asked(scene, || {
            Admission::Deny(429, "Eviction triggered evacuation")
        })
        .await
    };
    beside(Rival::Kubectl, "kubevirt", arrange).await;
}

#[tokio::test]
async fn a_pod_under_two_budgets_is_still_asked_for() {
    let arrange = async |scene: &Scene| {
        brokers(scene).await;
        scene
            .budget("second", "kafka", json!({"minAvailable": 1}))
            .await;
        moves_pods_when_asked(scene, || Admission::Allow).await
    };
    beside(Rival::ClusterApi, "two-budgets", arrange).await;
}

#[tokio::test]
async fn cloudnative_pg_and_zalando_switch_the_primary_over_after_the_cordon() {
    let postgres = async |scene: &Scene, role_label: &'static str, owner: Value| {
        scene
            .pod(
                "postgres",
                &scene.node("old"),
                merged(owner, &labelled(role_label, "primary")),
            )
            .await;
        let primary =
            json!({"minAvailable": 1, "selector": {"matchLabels": {role_label: "primary"}}});
        scene.budget("primary", "postgres", primary).await;
        assert_dry_run_waits_for_operator(scene).await;
        after_the_cordon(scene, async move |kube| {
            kube.patch("Pod", "postgres", labelled(role_label, "replica"))
                .await
        })
    };
    // Zalando's pods belong to a plain StatefulSet. The version `apps/v0` does not exist, which keeps the real
    // controllers away from the pod.
    tokio::join!(
        beside(Rival::Kubectl, "cnpg", async |scene: &Scene| postgres(
            scene,
            "role",
            owned_by("postgresql.cnpg.io/v1", "Cluster")
        )
        .await),
        beside(Rival::Kubectl, "zalando", async |scene: &Scene| postgres(
            scene,
            "spilo-role",
            owned_by("apps/v0", "StatefulSet")
        )
        .await),
    );
}

#[tokio::test]
async fn longhorn_deletes_its_budget_once_that_is_safe() {
    let arrange = async |scene: &Scene| {
        scene
            .pod(
                "manager",
                &scene.node("old"),
                owned_by("longhorn.io/v1beta2", "InstanceManager"),
            )
            .await;
        scene
            .budget("manager", "manager", json!({"minAvailable": 1}))
            .await;
        assert_dry_run_waits_for_operator(scene).await;
        after_the_cordon(scene, async |kube| {
            kube.delete("PodDisruptionBudget", "manager").await
        })
    };
    beside(Rival::Kubectl, "longhorn", arrange).await;
}

#[tokio::test]
async fn rook_lifts_its_budget_once_ceph_has_healed() {
    let arrange = async |scene: &Scene| {
        scene.deploy("osd", 1, json!({})).await;
        scene
            .budget("osd", "osd", json!({"maxUnavailable": 0}))
            .await;
        scene
            .workload
            .patch(
                "PodDisruptionBudget",
                "osd",
                owned_by("ceph.rook.io/v1", "CephCluster"),
            )
            .await;
        assert_dry_run_waits_for_operator(scene).await;
        after_the_cordon(scene, async |kube| {
            kube.patch(
                "PodDisruptionBudget",
                "osd",
                json!({"spec": {"maxUnavailable": 1}}),
            )
            .await
        })
    };
    beside(Rival::Kubectl, "rook", arrange).await;
}

#[tokio::test]
async fn openkruises_daemon_set_is_an_ordinary_owner_that_puts_its_pod_back() {
    let arrange = async |scene: &Scene| {
        let spec = json!({
            "nodeName": scene.node("old"),
            "containers": [{"name": "app", "image": "app"}],
            "tolerations": [{"operator": "Exists"}],
        });
        let daemon = merged(
            owned_by("apps.kruise.io/v1alpha1", "DaemonSet"),
            &json!({"spec": spec}),
        );
        scene
            .pod("daemon-0", &scene.node("old"), daemon.clone())
            .await;
        scene
            .deploy("slow", 1, annotated(sim::STOP_MS, "6000"))
            .await;
        let kube = scene.workload.clone();
        Controller::start(async move {
            for generation in 0..20 {
                pod_has_left(&kube, &format!("daemon-{generation}")).await;
                kube.create("Pod", &format!("daemon-{}", generation + 1), daemon.clone())
                    .await;
            }
        })
    };
    beside(Rival::Kubectl, "kruise", arrange).await;
}
