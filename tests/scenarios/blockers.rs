//! A drain that cannot go on says why.

use offramp::client::DrainClient;
use offramp::drain::v1::{DrainOptions, DrainRequest};
use offramp::{Blocker, BlockerReason};

use crate::support::*;

fn blocker_of<'a>(blockers: &'a [Blocker], app: &str) -> &'a Blocker {
    let found = blockers
        .iter()
        .find(|blocker| blocker.object.as_ref().unwrap().name.starts_with(app));
    found.unwrap_or_else(|| panic!("no blocker for {app} in {blockers:#?}"))
}

#[tokio::test]
async fn the_first_answer_tells_every_kind_of_blocker_apart_while_other_pods_leave() {
    let scene = Scene::managed("blockers").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let node = scene.machine("old").await;
    let pinned = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}});
    let app = async |app, replicas, pod, budgets: &[Value]| {
        scene.deploy(app, replicas, pod).await;
        for (index, budget) in budgets.iter().enumerate() {
            scene
                .budget(&format!("{app}-{index}"), app, budget.clone())
                .await;
        }
    };
    let one_budget = [json!({"maxUnavailable": 1})];
    let two_budgets = [json!({"maxUnavailable": 1}), json!({"maxUnavailable": 2})];
    let never = [json!({"minAvailable": 1})];
    tokio::join!(
        app("free", 1, json!({}), &[]),
        app("single", 1, json!({}), &never),
        app("double", 2, json!({}), &two_budgets),
        app("sick", 3, json!({}), &one_budget),
        app("pinned", 2, pinned, &one_budget),
        app("spent", 2, json!({}), &one_budget),
        scene.pod("slow", &node, annotated(sim::STOP_MS, "25000")),
        scene.pod(
            "kept",
            &node,
            json!({"metadata": {"finalizers": ["example.test/keep"]}})
        ),
    );
    for pod in &scene.pods("sick").await[..2] {
        scene
            .workload
            .annotate("Pod", name(pod), sim::CRASHING, "")
            .await;
    }
    scene
        .workload
        .until(
            "PodDisruptionBudget",
            "sick-0",
            "sees the crashes",
            |budget| budget["status"]["currentHealthy"] == 1,
        )
        .await;
    // The budget of `spent` stays used up while a replacement is starting, so its replacements must start slowly. The
    // Deployment is paused first, so that it makes no new ReplicaSet when this one's template changes.
    let spent = scene
        .workload
        .list("ReplicaSet", "app=spent")
        .await
        .remove(0);
    scene
        .workload
        .patch("Deployment", "spent", json!({"spec": {"paused": true}}))
        .await;
    scene
        .workload
        .patch(
            "ReplicaSet",
            name(&spent),
            json!({"spec": {"template": annotated(sim::START_MS, "600000")}}),
        )
        .await;
    scene.machine("spare").await;

    let options = DrainOptions {
        allow_pods_without_controller: true,
        ..Default::default()
    };
    let request = DrainRequest {
        options: Some(options),
        ..drain_request(&scene, &node)
    };
    let answer = DrainClient::new(offramp.connect("drain"))
        .streamed_drain(request, seconds(20))
        .await
        .unwrap();

    let expected = [
        (
            "single",
            BlockerReason::BudgetNeverAllows,
            false,
            "PodDisruptionBudget blockers/single-0 can never",
        ),
        (
            "double",
            BlockerReason::MultipleBudgets,
            false,
            "double-0, double-1",
        ),
        (
            "sick",
            BlockerReason::BudgetHeldByUnhealthyPods,
            false,
            "not Ready: sick-",
        ),
        (
            "pinned",
            BlockerReason::ReplacementUnschedulable,
            false,
            "nodes are available",
        ),
        (
            "spent",
            BlockerReason::BudgetSpent,
            true,
            "1 of 2 pods are healthy",
        ),
        ("slow", BlockerReason::PodTerminating, true, "30s of grace"),
        ("kept", BlockerReason::Finalizer, true, "example.test/keep"),
    ];
    for (app, reason, waiting_can_help, words) in expected {
        let blocker = blocker_of(&answer.blockers, app);
        assert_eq!(
            (blocker.reason(), blocker.waiting_can_help),
            (reason, waiting_can_help),
            "{blocker:?}"
        );
        assert!(
            blocker.message.contains(words)
                && !blocker.remedy.is_empty()
                && blocker.since.is_some(),
            "{blocker:?}"
        );
    }
    assert_eq!(
        blocker_of(&answer.blockers, "single")
            .owner
            .as_ref()
            .unwrap()
            .to_string(),
        "Deployment blockers/single"
    );
    assert!(
        answer
            .removed
            .iter()
            .any(|removed| removed.pod.as_ref().unwrap().name.starts_with("free"))
    );
    // drain asks at once to evict a pod that its budgets can never let go, and repeats a refused eviction at most every
    // 20 s. So this one call has had no pod refused twice.
    let mut refused = scene.evictions();
    refused.retain(|eviction| eviction.code != 201);
    let asked: std::collections::BTreeSet<_> =
        refused.iter().map(|eviction| &eviction.name).collect();
    assert_eq!(asked.len(), refused.len(), "{refused:?}");
    for app in ["single", "double"] {
        assert!(
            asked.iter().any(|pod| pod.starts_with(app)),
            "{app}: {asked:?}"
        );
    }
}

#[tokio::test]
async fn a_pod_that_keeps_coming_back_names_its_owner() {
    let scene = Scene::managed("returning").await;
    let _offramp = scene.offramp().await;
    scene.machine("old").await;
    scene
        .deploy(
            "agent",
            1,
            json!({"spec": {"tolerations": [{"operator": "Exists"}]}}),
        )
        .await;
    scene.remove("old").await;

    assert_eq!(
        scene
            .blocked_by("old", "PodKeepsReturning")
            .await
            .owner
            .unwrap()
            .name,
        "agent"
    );
    assert!(
        scene.event("PodKeepsReturning").await["message"]
            .as_str()
            .unwrap()
            .contains("MachineDrainRule")
    );
    let so_far = scene.evictions().len();
    stays(seconds(4), "the loop is not fed", async || {
        scene.evictions().len() == so_far
    })
    .await;

    scene
        .drain_rule("agent-stays", "agent", json!({"behavior": "Skip"}))
        .await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
    assert_eq!(scene.events("PodKeepsReturning").await.len(), 1);
}

#[tokio::test]
async fn a_missing_right_is_named() {
    let scene = Scene::unmanaged("rights").await;
    let node = scene.machine("old").await;
    scene.deploy("web", 1, json!({})).await;
    let reading = json!({"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["get", "list", "watch"]});
    scene.user("workload", "reader", json!([reading])).await;
    scene
        .user(
            "workload",
            "cordoner",
            json!([reading, {"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]}]),
        )
        .await;

    let drain = format!("drain {node} --timeout 9s");
    process::run(scene.cli("reader", &drain))
        .await
        .exits(1)
        .says(r#"cannot patch resource "nodes""#);
    process::run(scene.cli("cordoner", &drain))
        .await
        .exits(3)
        .says("MissingPermission")
        .says(r#"cannot create resource "pods/eviction""#);
    assert_eq!(scene.evictions().len(), 1, "a refusal is retried slowly");
}

#[tokio::test]
async fn drains_that_share_a_budget_all_finish_without_a_storm_of_refusals() {
    let scene = Scene::managed("shared-budget").await;
    let _offramp = scene.offramp().await;
    let machines = ["a", "b", "c"];
    futures::future::join_all(machines.map(|machine| scene.machine(machine))).await;
    scene.deploy("web", 9, json!({})).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    scene.machine("spare").await;
    let serving = scene.low_water_mark("web", 9).await;

    futures::future::join_all(machines.map(|machine| scene.remove(machine))).await;
    for machine in machines {
        assert_offramp_drained(&scene, &scene.finished(machine).await);
    }
    assert_eq!(serving.lowest(), 8);
    assert!(
        scene
            .evictions()
            .iter()
            .filter(|eviction| eviction.code == 429)
            .count()
            <= 4,
        "{:?}",
        scene.evictions()
    );
}

#[tokio::test]
async fn why_explains_a_stuck_scale_down_to_anyone_who_may_read_the_machine() {
    let scene = Scene::managed("why").await;
    let mut offramp = scene.offramp().await;
    scene
        .create_pool("MachineDeployment", "pool", 1, json!({}))
        .await;
    let machine = scene.pool_machines("pool", 1).await.remove(0);
    scene.deploy("held", 1, json!({})).await;
    scene
        .budget("held", "held", json!({"minAvailable": 1}))
        .await;
    scene.hooked(&machine).await;
    scene
        .on_management("why -n why")
        .await
        .exits(0)
        .says("No Machine is being removed");

    scene
        .management
        .patch(
            "MachineDeployment",
            "pool",
            json!({"spec": {"replicas": 0}}),
        )
        .await;
    let shown = |machine: &Value| {
        condition(machine, marks::CONDITION)["message"]
            .to_string()
            .contains("BudgetNeverAllows")
    };
    scene
        .management
        .until("Machine", &machine, "shows the blocker", shown)
        .await;
    let remedy = "Add a replica to Deployment why/held";
    scene
        .on_management("why")
        .await
        .exits(0)
        .says(&format!("why/{machine}"))
        .says("BudgetNeverAllows")
        .says(remedy);
    scene
        .on_management(&format!("why machine/{machine}"))
        .await
        .exits(0)
        .says("Trace:")
        .says("in progress")
        .says(remedy);
    let data = scene
        .on_management("why cluster/prod -o JSON")
        .await
        .exits(0)
        .json();
    assert_eq!(
        data["removals"][0]["blockers"][0]["reason"],
        "BLOCKER_REASON_BUDGET_NEVER_ALLOWS"
    );

    scene
        .user(
            "management",
            "viewer",
            json!([{"apiGroups": [capi::GROUP], "resources": ["machines"], "verbs": ["get"]}]),
        )
        .await;
    process::run(scene.cli("viewer", &format!("why {machine}")))
        .await
        .exits(0)
        .says("BudgetNeverAllows (needs action")
        .says(remedy);
    let rules = json!([{"apiGroups": [capi::GROUP], "resources": ["*"], "verbs": ["get", "list"]}]);
    scene.user("management", "tenant", rules).await;
    let rollout = process::run(scene.cli("tenant", "why md/pool -n why")).await;
    rollout.exits(0).says("blocked     1").says(remedy);
    let answer = process::run(scene.cli("tenant", "why md/pool -n why -o json")).await;
    assert_eq!(
        answer.exits(0).json()["causes"][0]["blocker"]["reason"],
        "BLOCKER_REASON_BUDGET_NEVER_ALLOWS"
    );

    offramp.process("orchestrator").kill();
    eventually("why notices", async || {
        scene
            .on_management("why -n why")
            .await
            .stdout
            .contains("no orchestrator is working on it")
    })
    .await;
}

#[tokio::test]
async fn why_answers_for_machines_that_offramp_does_not_manage() {
    let scene = Scene::unmanaged("why-unmanaged").await;
    blocked_machine(&scene, json!({})).await;
    scene
        .machine_with(
            "hooked",
            annotated(&format!("{}/backup", capi::PRE_TERMINATE_HOOKS), ""),
        )
        .await;
    scene
        .machine_with(
            "kept",
            json!({"metadata": {"finalizers": ["example.test/keep"]}}),
        )
        .await;
    for (machine, reason) in [
        ("old", "DrainingNode"),
        ("hooked", "WaitingForPreTerminateHook"),
        ("kept", "DeletionCompleted"),
    ] {
        scene.management.delete("Machine", machine).await;
        cluster_api_reaches(&scene, machine, reason).await;
    }

    let words = "PodDisruptionBudget why-unmanaged/held can never";
    let explained = async || {
        Some(scene.on_management("why old").await.exits(0)).filter(|it| it.stdout.contains(words))
    };
    eventually("why has looked at the Node", explained)
        .await
        .says("not managed");
    scene
        .on_management("why machines/hooked")
        .await
        .exits(0)
        .says("/backup has not been removed");
    scene
        .on_management("why Machine/kept")
        .await
        .exits(0)
        .says("finalizer example.test/keep");
    scene
        .on_management("why spare")
        .await
        .exits(0)
        .says("not being deleted");
    scene
        .on_management("why nobody")
        .await
        .exits(1)
        .says("does not exist");
}
