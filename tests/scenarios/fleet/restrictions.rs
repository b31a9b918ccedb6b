//! A hold, a window and a limit stand through flaps, typos, other hooks and a change of shard.

use super::*;

async fn assert_untouched_for(scene: &Scene, machines: &[&str], duration: u64) {
    stays(seconds(duration), "the Machines wait", async || {
        for machine in machines {
            let is_hooked = has_annotation(scene, machine, marks::HOOK).await;
            if !is_hooked || is_cordoned(scene, &scene.node(machine)).await {
                return false;
            }
        }
        true
    })
    .await;
}

#[tokio::test]
async fn nodes_that_flap_keep_their_places_behind_a_closed_window() {
    let scene = Scene::managed("queued-flap").await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    let _offramp = scene.offramp().await;
    let machines = ["queued", "just-deleted"];
    for machine in machines {
        busy_machine(&scene, machine).await;
    }
    scene.remove("queued").await;
    scene.blocked_by("queued", "WindowClosed").await;

    for machine in machines {
        silence(&scene, &scene.node(machine), 0).await;
    }
    scene.remove("just-deleted").await;
    assert_untouched_for(&scene, &machines, 8).await;

    for machine in machines {
        let node = scene.node(machine);
        let workload = &scene.workload;
        workload
            .annotate("Node", &node, sim::POWERED_OFF, Value::Null)
            .await;
        let is_only_steered = |it: &Value| {
            it["spec"]["taints"]
                .as_array()
                .is_some_and(|it| it.iter().all(|it| it["key"] == "offramp.dev/leaving"))
        };
        workload
            .until("Node", &node, "is back", is_only_steered)
            .await;
        scene.blocked_by(machine, "WindowClosed").await;
    }
    assert!(scene.evictions().is_empty());
}

#[tokio::test]
async fn a_typo_in_the_pace_holds_every_drain_and_is_quoted() {
    let case = async |(name, annotation, typo, right): (&str, &str, &str, &str)| {
        let scene = Scene::managed(name).await;
        annotate_cluster(&scene, annotation, typo).await;
        let _offramp = scene.offramp().await;
        busy_machine(&scene, "old").await;
        scene.machine("spare").await;
        let event = scene.event("InvalidConfiguration").await;
        assert_eq!(event["involvedObject"]["kind"], "Cluster");
        let quoted = format!("{typo:?}");
        let status = scene.on_management(&format!("status -n {name}")).await;
        status.exits(0).says(&quoted);

        scene.remove("old").await;
        assert_untouched_for(&scene, &["old"], 5).await;
        let blocker = scene.blocked_by("old", "InvalidConfiguration").await;
        assert!(
            blocker.message.contains(&quoted) && !blocker.waiting_can_help,
            "{blocker:?}"
        );

        annotate_cluster(&scene, annotation, right).await;
        let record = scene.finished("old").await;
        assert_offramp_drained(&scene, &record);
        assert_eq!(record.ignored_settings, [""; 0]);
    };
    let cases = [
        (
            "window-typo",
            DRAIN_WINDOW,
            "Europe/Berln",
            "daily Europe/Berlin",
        ),
        ("limit-typo", MAX_CONCURRENT_DRAINS, "2x", "2"),
    ];
    futures::future::join_all(cases.map(case)).await;
}

#[tokio::test]
async fn neither_a_typo_in_the_mode_nor_a_skipped_pod_opens_a_closed_window() {
    let scene = Scene::managed("mode-typo").await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    let _offramp = scene.offramp().await;
    busy_machine(&scene, "busy").await;
    let node = scene.machine("skipping").await;
    scene
        .pod("kept", &node, labelled(capi::DRAIN_LABEL, "skip"))
        .await;
    let machines = ["busy", "skipping"];
    for machine in machines {
        scene.remove(machine).await;
        scene.blocked_by(machine, "WindowClosed").await;
    }

    let management = &scene.management;
    management
        .patch("Cluster", CLUSTER, labelled(marks::MODE, "managed"))
        .await;
    let warning = scene.event("InvalidConfiguration").await["message"].to_string();
    assert!(warning.contains("mode=manage"), "{warning}");
    assert_untouched_for(&scene, &machines, 6).await;

    let no_label = json!({"metadata": {"labels": {marks::MODE: null}}});
    management.patch("Cluster", CLUSTER, no_label).await;
    for machine in machines {
        management.gone("Machine", machine).await;
    }
}

#[tokio::test]
async fn an_instance_that_is_about_to_be_taken_away_skips_the_queue_and_keeps_its_budgets() {
    let scene = Scene::managed("spot").await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    let _offramp = scene.offramp().await;
    let node = blocked_machine(&scene, json!({})).await;
    scene.pod("app", &node, json!({})).await;
    let taint = json!({"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"});
    let tainted = json!({"spec": {"taints": [taint]}});
    scene.workload.patch("Node", &node, tainted).await;

    scene.remove("old").await;
    scene.workload.gone("Pod", "app").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    assert!(!is_deleting(&scene.pods("held").await[0]));
}

#[tokio::test]
async fn another_hook_that_comes_off_in_a_closed_window_starts_no_drain() {
    let scene = Scene::managed("hook-window").await;
    annotate_cluster(&scene, DRAIN_WINDOW, "daily").await;
    let values = orchestrator(json!({"fallbackAfter": "5s"}));
    let _offramp = scene.offramp_with(values).await;
    let hook = format!("{}/backup", capi::PRE_DRAIN_HOOKS);
    let node = scene.machine_with("old", annotated(&hook, "")).await;
    scene.pod("app", &node, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "Hook").await;
    assert_untouched_for(&scene, &["old"], 12).await;

    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    let management = &scene.management;
    management
        .annotate("Machine", "old", &hook, Value::Null)
        .await;
    scene.blocked_by("old", "WindowClosed").await;
    assert!(!is_cordoned(&scene, &node).await);

    annotate_cluster(&scene, DRAIN_WINDOW, "daily").await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn a_change_of_shard_lifts_neither_a_hold_nor_a_window() {
    let (scene, _offramp) =
        queued_and_held("held-shard", json!({"clusterSelector": "shard=a"})).await;
    let machines = ["queued", "held"];
    let management = &scene.management;
    management
        .patch("Cluster", CLUSTER, labelled("shard", "b"))
        .await;
    assert_untouched_for(&scene, &machines, 5).await;
    for machine in machines {
        let names_shard =
            |it: &RemovalStatus| it.blockers.iter().any(|it| it.message.contains("selector"));
        scene.record(machine, "names the shard", names_shard).await;
    }

    // The test stands in for the new shard, which takes the hook off in the Machine's turn.
    management
        .annotate("Machine", "queued", marks::HOOK, Value::Null)
        .await;
    assert_eq!(
        ending(&scene.finished("queued").await, Step::Drain),
        (Some(Outcome::Skipped), "OtherShard")
    );

    management
        .patch("Cluster", CLUSTER, labelled("shard", "a"))
        .await;
    annotate_cluster(&scene, DRAIN_WINDOW, Value::Null).await;
    assert_untouched_for(&scene, &["held"], 3).await;
    scene
        .on_management("hold machine/held --undo")
        .await
        .exits(0);
    assert_eq!(
        scene.finished("held").await.outcome(Step::Drain),
        Some(Outcome::Done)
    );
}
