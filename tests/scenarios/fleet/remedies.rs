//! A blocker's remedy offers commands that an operator can paste. Each test runs such a command exactly as printed,
//! checks that `docs/runbook.md` has it under the blocker's reason, and checks that the removal then goes on.

use offramp_kinds::marks::pace::DRAIN_WINDOW;
use offramp_kinds::records::StoredBlocker;
use offramp_tests::tools;

use super::*;

/// Whether `command` matches the runbook's line `pattern`, in which a word in capitals stands for any one word or
/// number.
fn is_instance_of(pattern: &str, command: &str) -> bool {
    let words = |text: &'_ str| -> Vec<String> {
        let words = text.split(|c: char| " =:,{}[]'\"".contains(c));
        words
            .filter(|word| !word.is_empty())
            .map(str::to_owned)
            .collect()
    };
    let fits = |(expected, found): (&String, &String)| {
        let fixed_start = expected
            .trim_end_matches('-')
            .trim_end_matches(|c: char| c.is_ascii_uppercase());
        let has_placeholder = fixed_start.len() < expected.trim_end_matches('-').len();
        expected == found || (has_placeholder && found.starts_with(fixed_start))
    };
    let (pattern, command) = (words(pattern), words(command));
    pattern.len() == command.len() && pattern.iter().zip(&command).all(fits)
}

/// Runs the command of the remedy that contains `choice`, against the cluster that the remedy names.
pub(super) async fn follow(scene: &Scene, blocker: &StoredBlocker, choice: &str) {
    let remedy = &blocker.remedy;
    let command = commands(remedy).into_iter().find(|it| it.contains(choice));
    let command = command.unwrap_or_else(|| panic!("no {choice:?} in {remedy:?}"));

    let runbook = std::fs::read_to_string(tools::repository().join("docs/runbook.md")).unwrap();
    let entry = runbook
        .split("\n### ")
        .find(|it| it.starts_with(&format!("`{}`", blocker.reason)));
    let is_in_runbook = entry
        .unwrap()
        .lines()
        .any(|line| is_instance_of(line, command));
    assert!(
        is_in_runbook,
        "the runbook's {} lacks {command}",
        blocker.reason
    );

    let before = remedy.split(command).next().unwrap();
    // The command is for the cluster that was named last before it, or for the management cluster if none was.
    let workload_named_at = before.rfind("in the workload cluster");
    let management_named_at = before.rfind("in the management cluster");
    let side = if workload_named_at > management_named_at {
        "workload"
    } else {
        "management"
    };
    run_as_printed(scene, side, command).await;
}

/// Waits for a blocker with this reason whose remedy contains `choice`, and follows it.
async fn follow_next(scene: &Scene, machine: &str, reason: &str, choice: &str) {
    let offers = |it: &StoredBlocker| it.reason == reason && it.remedy.contains(choice);
    let what = format!("shows {reason} with {choice}");
    let record = scene
        .record(machine, &what, |it| it.blockers.iter().any(offers))
        .await;
    follow(
        scene,
        record.blockers.iter().find(|it| offers(it)).unwrap(),
        choice,
    )
    .await;
}

async fn assert_drains_unforced(scene: &Scene, machine: &str) {
    let record = scene.finished(machine).await;
    assert_eq!(
        (record.outcome(Step::Drain), record.forced.len()),
        (Some(Outcome::Done), 0)
    );
}

#[tokio::test]
async fn the_remedies_for_budgets_work_as_printed_also_under_an_autoscaler() {
    let scene = Scene::managed("budget-remedies").await;
    let _offramp = scene.offramp().await;
    let cases = [
        ("scaled", "BudgetNeverAllows", "scale deployment"),
        ("autoscaled", "BudgetNeverAllows", "horizontalpodautoscaler"),
        ("loosened", "BudgetNeverAllows", "maxUnavailable"),
        ("surged", "BudgetNeverAllows", "when-blocked"),
        ("forced", "BudgetNeverAllows", "offramp force"),
        ("doubled", "MultipleBudgets", "delete"),
    ];
    for (app, ..) in cases {
        let node = scene.machine(app).await;
        // A hard deadline deletes a pod early to leave it its grace period, but not in its first half. With a grace
        // period this long, the 5 minutes of `force` delete the pod after 150 s.
        deploy_on(
            &scene,
            app,
            &node,
            json!({"spec": {"terminationGracePeriodSeconds": 300}}),
        )
        .await;
        let spec = if app == "doubled" {
            json!({"maxUnavailable": 1})
        } else {
            json!({"minAvailable": 1})
        };
        scene.budget(app, app, spec).await;
    }
    scene
        .budget("doubled-too", "doubled", json!({"maxUnavailable": 1}))
        .await;
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "autoscaled"});
    let autoscaler =
        json!({"spec": {"scaleTargetRef": target, "minReplicas": 1, "maxReplicas": 1}});
    scene
        .workload
        .create("HorizontalPodAutoscaler", "one", autoscaler)
        .await;
    scene.machine("spare").await;
    for (machine, ..) in cases {
        scene.remove(machine).await;
    }
    for (machine, reason, _) in cases {
        scene.blocked_by(machine, reason).await;
    }

    for (machine, reason, choice) in cases {
        follow_next(&scene, machine, reason, choice).await;
    }
    for (machine, ..) in cases.iter().filter(|(machine, ..)| *machine != "forced") {
        assert_drains_unforced(&scene, machine).await;
    }
    let is_gone = async || !scene.management.exists("Machine", "forced").await;
    offramp_tests::within(seconds(300), "the forced Machine is gone", is_gone).await;
    assert_eq!(scene.finished("forced").await.forced.len(), 1);
    scene.serving("autoscaled", 2).await;
}

#[tokio::test]
async fn a_remedy_acts_on_the_one_budget_that_it_names_whatever_that_is_called() {
    let scene = Scene::managed("odd-names").await;
    let _offramp = scene.offramp().await;
    let odd =
        "a`kubectl create configmap made`; kubectl create configmap made 'b\" \x1b[2J. Remedy: c";
    let cases = [
        ("dashed", "BudgetNeverAllows"),
        ("odd", "BudgetNeverAllows"),
        ("doubled", "MultipleBudgets"),
    ];
    for (app, _) in cases {
        let node = scene.machine(app).await;
        deploy_on(&scene, app, &node, json!({})).await;
    }
    // Of two budgets, the remedy keeps the one whose name sorts first.
    let budgets = [
        ("-A", "dashed"),
        (odd, "odd"),
        ("--", "doubled"),
        ("--all", "doubled"),
        ("bystander", "none"),
    ];
    for (name, app) in budgets {
        let spec = json!({"selector": {"matchLabels": {"app": app}}, "maxUnavailable": u8::from(app == "doubled")});
        scene
            .workload
            .create("PodDisruptionBudget", name, json!({"spec": spec}))
            .await;
    }
    eventually("the budgets are processed", async || {
        let budgets = scene.workload.list("PodDisruptionBudget", "").await;
        budgets
            .iter()
            .all(|it| it["status"]["observedGeneration"] == 1)
    })
    .await;
    scene.machine("spare").await;
    for (machine, _) in cases {
        scene.remove(machine).await;
    }

    for (machine, reason) in cases {
        let blocker = scene.blocked_by(machine, reason).await;
        let why = scene
            .on_management(&format!("why machine/{machine}"))
            .await
            .exits(0)
            .stdout;
        assert!(!why.contains('\x1b'), "{why:?}");
        let is_for_budget = |command: &&str| command.contains(" poddisruptionbudget ");
        let command = commands(&why).into_iter().find(is_for_budget).expect(&why);
        assert!(commands(&blocker.remedy).contains(&command), "{blocker:?}");
        assert!(
            commands(&why)
                .iter()
                .all(|it| !it.starts_with("kubectl create")),
            "{why}"
        );
        run_as_printed(&scene, "workload", command).await;
    }
    let left = scene.workload.list("PodDisruptionBudget", "").await;
    assert_eq!(
        left.iter().map(name).collect::<Vec<_>>(),
        ["--", "-A", odd, "bystander"]
    );
    assert_eq!(left[3]["metadata"]["generation"], 1);
    assert!(!scene.workload.exists("ConfigMap", "made").await);
    for (machine, _) in cases {
        assert_drains_unforced(&scene, machine).await;
    }
}

#[tokio::test]
async fn a_budget_that_a_dead_nodes_own_pods_use_up_says_so() {
    let scene = Scene::managed("dead-budget").await;
    let _offramp = scene.offramp().await;
    let node = blocked_machine(&scene, json!({})).await;
    let one_unavailable = json!({"spec": {"minAvailable": null, "maxUnavailable": 1}});
    scene
        .workload
        .patch(
            "Node",
            &scene.node("spare"),
            json!({"spec": {"unschedulable": true}}),
        )
        .await;
    scene
        .workload
        .patch("Deployment", "held", json!({"spec": {"replicas": 2}}))
        .await;
    scene
        .workload
        .patch("PodDisruptionBudget", "held", one_unavailable)
        .await;
    scene.serving("held", 2).await;
    scene.deploy("single", 1, json!({})).await;
    scene
        .budget("single", "single", json!({"minAvailable": 1}))
        .await;
    scene.power_off(&node).await;
    tokio::join!(scene.serving("held", 0), scene.serving("single", 0));

    scene.remove("old").await;
    for reason in ["BudgetHeldByUnhealthyPods", "BudgetNeverAllows"] {
        let blocker = scene.blocked_by("old", reason).await;
        assert!(
            blocker.message.starts_with(&format!("Node {node} is dead")),
            "{blocker:?}"
        );
        assert!(!blocker.remedy.contains("Repair"), "{blocker:?}");
        follow(&scene, &blocker, "AlwaysAllow").await;
    }
    assert_drains_unforced(&scene, "old").await;
}

#[tokio::test]
async fn the_remedies_for_pods_that_stay_work_as_printed() {
    let scene = Scene::managed("pod-remedies").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene
        .pod("job", &node, labelled(capi::DRAIN_LABEL, "wait-completed"))
        .await;
    let finalizers = json!({"metadata": {"finalizers": ["example.test/keep"]}});
    scene.pod("kept", &node, finalizers).await;
    let mut stuck = annotated(sim::HOLD, "");
    stuck["spec"] = json!({"terminationGracePeriodSeconds": 1});
    scene.pod("stuck", &node, stuck).await;
    scene
        .deploy("returning", 1, json!({"spec": {"nodeName": node}}))
        .await;

    scene.remove("old").await;
    for (reason, choice) in [
        ("WaitingForCompletion", "delete"),
        ("Finalizer", "patch"),
        ("PodKeepsReturning", "patch"),
        ("PodStuckTerminating", "--force"),
    ] {
        follow_next(&scene, "old", reason, choice).await;
    }
    assert_drains_unforced(&scene, "old").await;
}

#[tokio::test]
async fn a_machine_deployment_reverts_no_remedy_for_its_machine() {
    let scene = Scene::managed("pool-remedies").await;
    let _offramp = scene.offramp().await;
    let hook = format!("{}/backup", capi::PRE_DRAIN_HOOKS);
    let mut template = annotated(&hook, "backup");
    template["spec"] = json!({"deletion": {"nodeVolumeDetachTimeoutSeconds": 0}});
    let changes = json!({"spec": {"template": template}});
    scene
        .create_pool("MachineDeployment", "md", 1, changes)
        .await;
    let machine = &scene.pool_machines("md", 1).await.remove(0);
    scene.database("db", annotated(sim::HOLD, "")).await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    scene.remove(machine).await;

    scene.blocked_by(machine, "Hook").await;
    let paused = json!({"spec": {"paused": true}});
    scene.management.patch("Cluster", CLUSTER, paused).await;
    follow_next(&scene, machine, "Paused", "patch").await;
    scene
        .management
        .annotate("Machine", machine, capi::PAUSED, "")
        .await;
    follow_next(&scene, machine, "Paused", "annotate").await;
    follow_next(&scene, machine, "Hook", "annotate").await;
    follow_next(&scene, machine, "WindowClosed", "force").await;
    follow_next(&scene, machine, "VolumeAttached", "describe").await;
    follow_next(&scene, machine, "VolumeAttached", "--skip-volume-wait").await;

    let record = scene.finished(machine).await;
    assert_offramp_drained(&scene, &record);
    assert_eq!(
        ending(&record, Step::VolumeWait),
        (Some(Outcome::Skipped), "Excluded")
    );
}

#[tokio::test]
async fn the_remedies_for_a_clusters_settings_work_as_printed() {
    let scene = Scene::managed("setting-remedies").await;
    annotate_cluster(&scene, marks::OVERRIDE_PDBS_AFTER, "soon").await;
    annotate_cluster(&scene, marks::LOAD_BALANCER_WAIT, "1h").await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;

    follow_next(&scene, "old", "InvalidConfiguration", "annotate").await;
    let has_no_complaint = |it: &RemovalStatus| {
        it.blockers
            .iter()
            .all(|it| it.reason != "InvalidConfiguration")
    };
    scene
        .record("old", "has no complaint", has_no_complaint)
        .await;
    unblock(&scene).await;
    follow_next(&scene, "old", "LoadBalancerWait", "annotate").await;
    assert_drains_unforced(&scene, "old").await;
}
