//! `check` names what would stop a removal before its drain begins.

use super::{findings_of, follow_first_remedy};
use crate::support::*;

/// The finding of this cause, once `check` has or lacks one.
async fn until(scene: &Scene, arguments: &str, cause: &str, is_found: bool) -> Value {
    eventually(&format!("{cause} is found: {is_found}"), async || {
        let findings = findings_of(scene, "management", arguments).await;
        let found = findings.into_iter().find(|it| it["cause"] == cause);
        (found.is_some() == is_found).then(|| found.unwrap_or_default())
    })
    .await
}

#[tokio::test]
async fn a_managed_cluster_with_no_orchestrator_or_with_a_held_machine_is_not_clean() {
    let scene = Scene::on(Lab::private(), "absent", labelled(marks::MODE, "manage")).await;
    blocked_machine(&scene, json!({})).await;
    scene
        .workload
        .annotate("Deployment", "held", marks::surge::MODE, "when-blocked")
        .await;
    let until = async |cause, is_found| until(&scene, "--cluster prod", cause, is_found).await;
    assert_eq!(until("NotRunning", true).await["severity"], "hurts");
    until("BudgetNeverAllows", true).await;

    let offramp = scene.offramp().await;
    scene.hooked("old").await;
    scene.hooked("spare").await;
    until("NotRunning", false).await;
    scene.on_management("check --cluster prod").await.exits(0);

    scene.on_management("hold machine/spare").await.exits(0);
    let held = until("Held", true).await;
    assert_eq!(
        (&held["severity"], &held["nodes"]),
        (&json!("blocks"), &json!([scene.node("spare")]))
    );
    follow_first_remedy(&scene, "management", &held).await;
    until("Held", false).await;

    drop(offramp);
    assert_eq!(until("NotRunning", true).await["severity"], "blocks");
}

#[tokio::test]
async fn a_pool_that_would_wait_behind_a_hopeless_drain_is_blocked_by_that_drains_blocker() {
    let scene = Scene::managed("behind-check").await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene
        .create_pool("MachineDeployment", "pool", 1, json!({}))
        .await;
    scene.hooked(&scene.pool_machines("pool", 1).await[0]).await;
    let limit = async |drains: &str| {
        scene
            .management
            .annotate(
                "Cluster",
                "prod",
                marks::pace::MAX_CONCURRENT_DRAINS,
                drains,
            )
            .await;
    };
    limit("2").await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    scene.on_management("check md/pool").await.exits(0);

    limit("1").await;
    let queued = until(&scene, "md/pool", "Queued", true).await;
    assert_eq!(
        (&queued["severity"], &queued["doubt"]),
        (&json!("blocks"), &json!(""))
    );
    assert!(
        queued["message"]
            .to_string()
            .contains("old is held by BudgetNeverAllows"),
        "{queued}"
    );
    let first = queued["remedy"]
        .as_str()
        .unwrap()
        .split(" Or: ")
        .next()
        .unwrap();
    let is_for_workloads =
        first.contains("in the workload cluster") || !first.contains("in the management cluster");
    follow_first_remedy(
        &scene,
        if is_for_workloads {
            "workload"
        } else {
            "management"
        },
        &queued,
    )
    .await;
    scene.management.gone("Machine", "old").await;
    // The scheduler may have put the held pod on the pool's Node, where it would be a finding of its own.
    scene.workload.delete("Deployment", "held").await;
    eventually("its pod is gone", async || {
        scene.pods("held").await.is_empty()
    })
    .await;
    scene.on_management("check md/pool").await.exits(0);
}
