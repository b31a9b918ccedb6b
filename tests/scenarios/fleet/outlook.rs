//! `why`, `status`, `scale-down` and the metrics say what holds a Machine, and whether waiting can help.

use offramp_tests::api::items;

use super::*;

async fn first_blocker(scene: &Scene, machine: &str) -> Value {
    let why = scene.on_management(&format!("why {machine} -o json")).await;
    why.exits(0).json()["blockers"][0].take()
}

#[tokio::test]
async fn a_live_machine_on_hold_is_shown_and_is_the_last_that_a_scale_down_takes() {
    let scene = Scene::managed("live-hold").await;
    let _offramp = scene.offramp().await;
    scene
        .create_pool("MachineDeployment", "md-held", 2, json!({}))
        .await;
    let machines = scene.pool_machines("md-held", 2).await;
    let (held, busy) = (&machines[0], &machines[1]);
    deploy_on(&scene, "web", &scene.node(busy), json!({})).await;
    scene.hooked(held).await;
    scene.on_management(&format!("hold {held}")).await.exits(0);

    let undo = format!("kubectl offramp hold machine/{held} -n live-hold --undo");
    for view in [
        "status",
        "why",
        "why cluster/prod",
        "why md/md-held",
        &format!("why {held}"),
    ] {
        let shown = scene.on_management(&format!("{view} -n live-hold")).await;
        shown.exits(0).says(&undo);
    }

    let all = scene
        .on_management("scale-down md/md-held --to 0 --fail-on-harm")
        .await;
    all.exits(3).says("it has offramp.dev/hold");
    scene
        .on_management("scale-down md/md-held --to 1")
        .await
        .exits(0);
    assert_eq!(
        scene.pool_machines("md-held", 1).await,
        std::slice::from_ref(held)
    );
}

#[tokio::test]
async fn a_managed_cluster_with_no_offramp_running_is_shown_with_the_way_out() {
    // On the shared lab, another scene's orchestrator would lead.
    let scene = Scene::on(
        Lab::private(),
        "unattended",
        labelled(marks::MODE, "manage"),
    )
    .await;
    scene
        .machine_with("old", annotated(marks::HOOK, marks::FIELD_MANAGER))
        .await;
    scene
        .create_pool("MachineDeployment", "md", 1, json!({}))
        .await;
    let pooled = scene.pool_machines("md", 1).await.remove(0);
    let scale_down = async || {
        scene
            .on_management("scale-down md/md --to 0 --dry-run")
            .await
            .exits(0)
            .stderr
    };
    assert!(!scale_down().await.contains("no orchestrator"));
    scene
        .management
        .annotate("Machine", &pooled, marks::HOOK, marks::FIELD_MANAGER)
        .await;
    let release = "kubectl offramp release --cluster unattended/prod";
    let warning = scale_down().await;
    assert!(
        warning.contains("no orchestrator") && warning.contains(release),
        "{warning}"
    );
    for view in ["status", "why", "why cluster/prod", "why md/md", "why old"] {
        let shown = scene.on_management(view).await.exits(0);
        shown.says("no orchestrator").says(release);
    }

    scene.management.delete("Machine", "old").await;
    let blocker = first_blocker(&scene, "old").await;
    assert_eq!(blocker["waitingCanHelp"], false, "{blocker}");
    assert_eq!(commands(blocker["remedy"].as_str().unwrap()), [release]);
    run_as_printed(&scene, "management", release).await;
    scene.management.gone("Machine", "old").await;
    assert_eq!(
        scene.on_management("why -o json").await.json()["ahead"],
        json!([])
    );
}

#[tokio::test]
async fn a_stuck_machine_keeps_its_diagnosis_when_its_cluster_opts_in() {
    let scene = Scene::unmanaged("late-opt-in").await;
    let offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.management.delete("Machine", "old").await;
    cluster_api_reaches(&scene, "old", "DrainingNode").await;
    let manage = labelled(marks::MODE, "manage");
    scene.management.patch("Cluster", CLUSTER, manage).await;
    scene
        .record("old", "is handed over", |it| it.handover.is_some())
        .await;

    let blocker = first_blocker(&scene, "old").await;
    assert_eq!(blocker["reason"], "BLOCKER_REASON_BUDGET_NEVER_ALLOWS");
    assert!(
        !scene
            .blocked_by("old", "BudgetNeverAllows")
            .await
            .waiting_can_help
    );
    let prometheus =
        offramp_tests::prometheus::Prometheus::scraping(&offramp.admin_ports(), &scene.folder)
            .await;
    let alerts = offramp_tests::tools::repository().join("deploy/chart/monitoring/alerts.yaml");
    let alerts = offramp_tests::api::documents(&std::fs::read_to_string(alerts).unwrap()).remove(0);
    let mut rules = items(&alerts["groups"][0]["rules"]).iter();
    let alert = rules
        .find(|it| it["alert"] == "OfframpRemovalNeedsAction")
        .unwrap();
    let holds = async || {
        !prometheus
            .query(alert["expr"].as_str().unwrap())
            .await
            .is_empty()
    };
    eventually("the alert's condition holds", holds).await;

    unblock(&scene).await;
    scene.finished("old").await;
}

#[tokio::test]
async fn a_machine_queued_behind_a_hopeless_drain_shows_its_blocker_and_its_remedy() {
    let scene = one_at_a_time("hopeless-slot").await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    let queued = ["next", "second"];
    for machine in queued {
        busy_machine(&scene, machine).await;
    }
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    let mut remedy = String::new();
    for machine in queued {
        scene.remove(machine).await;
        let blocker = scene.blocked_by(machine, "Queued").await;
        assert!(!blocker.waiting_can_help, "{blocker:?}");
        for words in [
            "Machine hopeless-slot/old",
            "BudgetNeverAllows",
            "PodDisruptionBudget hopeless-slot/held",
        ] {
            assert!(blocker.message.contains(words), "{blocker:?}");
        }
        let why = scene.on_management(&format!("why {machine}")).await;
        why.exits(0).says("Queued (needs action");
        remedy = blocker.remedy;
    }

    let loosen = commands(&remedy)
        .into_iter()
        .find(|it| it.contains("poddisruptionbudget"));
    run_as_printed(&scene, "workload", loosen.expect(&remedy)).await;
    for machine in queued {
        scene.finished(machine).await;
    }
}
