//! A drain's writes that admission denies or cannot judge, the dry run that foresees that, and a Job that is lost.

use offramp_tests::webhook::{Admission, Guards, WEBHOOK_NAME};

use crate::support::*;

/// It has the words of RBAC's refusal.
const DENIAL: &str = "you cannot change this resource during the sale";

async fn deny(_: Value) -> Admission {
    Admission::Deny(403, DENIAL)
}

async fn first_node(scene: &Scene, flags: &str, exit_code: i32) -> Value {
    let command = format!("drain {} -o json {flags}", scene.node("old"));
    scene.on_workload(&command).await.exits(exit_code).json()["nodes"][0].take()
}

#[track_caller]
fn lasting<'a>(node: &'a Value, reason: &str, words: &str) -> &'a Value {
    let is_it = |it: &&Value| {
        it["reason"] == format!("BLOCKER_REASON_{reason}")
            && it["waitingCanHelp"] != true
            && it["message"].as_str().unwrap().contains(words)
    };
    let found = offramp_tests::api::items(&node["blockers"])
        .iter()
        .find(is_it);
    found.unwrap_or_else(|| panic!("no lasting {reason} with {words:?}: {node:#}"))
}

async fn assert_denial_holds_the_machine(name: &str, guards: Guards, reason: &str) {
    let scene = Scene::managed(name).await;
    let _offramp = scene
        .offramp_with(orchestrator(json!({"fallbackAfter": "8s"})))
        .await;
    scene.machine("old").await;
    scene.deploy("web", 1, json!({})).await;
    let _webhook = scene.webhook(guards, json!({}), deny).await;
    scene.remove("old").await;
    let blocker = scene.blocked_by("old", reason).await;
    assert!(
        blocker.message.contains(DENIAL) && !blocker.waiting_can_help,
        "{blocker:?}"
    );
    stays(seconds(20), "offramp keeps the drain", async || {
        scene
            .record("old", "exists", |_| true)
            .await
            .handover
            .is_none()
    })
    .await;

    scene
        .workload
        .delete("MutatingWebhookConfiguration", &scene.name)
        .await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn a_403_from_a_webhook_on_an_eviction_is_no_missing_right_and_no_reason_to_fall_back() {
    assert_denial_holds_the_machine("denied-eviction", Guards::Evictions, "EvictionRefused").await;
}

#[tokio::test]
async fn a_403_from_a_webhook_on_the_cordon_is_no_missing_right_and_no_reason_to_fall_back() {
    assert_denial_holds_the_machine("denied-cordon", Guards::NodeUpdates, "PatchRefused").await;
}

async fn assert_first_remedy_gets_past_a_down_webhook(name: &str, guards: Guards, reason: &str) {
    let scene = Scene::unmanaged(name).await;
    scene.machine("old").await;
    scene.deploy("web", 1, json!({})).await;
    drop(
        scene
            .webhook(guards, json!({"failurePolicy": "Fail"}), deny)
            .await,
    );
    let foreseen = first_node(&scene, "--dry-run=server", 3).await;
    let stuck = first_node(&scene, "--timeout 40s", 3).await;
    let remedy = lasting(&stuck, reason, WEBHOOK_NAME)["remedy"]
        .as_str()
        .unwrap();
    assert_eq!(lasting(&foreseen, reason, WEBHOOK_NAME)["remedy"], remedy);

    for command in commands(remedy.split(" Or: ").next().unwrap()) {
        run_as_printed(&scene, "workload", command).await;
    }
    first_node(&scene, "--timeout 60s", 0).await;
}

#[tokio::test]
async fn an_eviction_webhook_that_is_down_needs_a_person_and_its_first_remedy_works() {
    assert_first_remedy_gets_past_a_down_webhook(
        "down-eviction",
        Guards::Evictions,
        "EVICTION_REFUSED",
    )
    .await;
}

#[tokio::test]
async fn a_node_webhook_that_is_down_needs_a_person_and_its_first_remedy_works() {
    assert_first_remedy_gets_past_a_down_webhook(
        "down-cordon",
        Guards::NodeUpdates,
        "PATCH_REFUSED",
    )
    .await;
}

#[tokio::test]
async fn the_first_remedy_ends_cluster_apis_pause_after_a_refusal_that_is_over() {
    // On the shared lab, what other scenes do makes Cluster API look at this Machine every few seconds, so it never pauses.
    let scene = Scene::on(Lab::private(), "backed-off", json!({})).await;
    scene.machine("old").await;
    scene.deploy("web", 1, json!({})).await;
    let _webhook = scene.webhook(Guards::NodeUpdates, json!({}), deny).await;
    scene.management.delete("Machine", "old").await;
    cluster_api_reaches(&scene, "old", "DrainingNode").await;
    let refusals = || {
        let requests = scene.requests().into_iter();
        requests
            .filter(|it| it.resource == "nodes" && it.code == 403)
            .count()
    };
    // Each change to the Machine makes Cluster API try again. A try is refused twice, and doubles the pause before the
    // next. So 40 refusals are 20 tries, and 18 are enough for the longest pause.
    eventually("Cluster API has tried 20 times", async || {
        let change = annotated("changed", &jiff::Timestamp::now().to_string());
        scene.management.patch("Machine", "old", change).await;
        refusals() >= 40
    })
    .await;
    eventually("Cluster API pauses for long", async || {
        let before = refusals();
        tokio::time::sleep(seconds(10)).await;
        refusals() == before
    })
    .await;
    scene
        .workload
        .delete("MutatingWebhookConfiguration", &scene.name)
        .await;

    let why = format!("why -n {} -o json", scene.name);
    let blocker = eventually("only Cluster API is left", async || {
        let answer = scene.on_management(&why).await.exits(0).json();
        let first = answer["removals"][0]["blockers"][0].clone();
        (first["reason"] == "BLOCKER_REASON_WAITING_FOR_CLUSTER_API").then_some(first)
    })
    .await;
    let command = commands(blocker["remedy"].as_str().unwrap())[0];
    run_as_printed(&scene, "management", command).await;
    scene.management.gone("Machine", "old").await;
    assert_eq!(scene.accepted_evictions().len(), 1, "no drain ran");
}

/// Waits until `why` has such a blocker that needs a person.
async fn why_needs_a_person(scene: &Scene, reason: &str) -> Value {
    let mut removal = Value::Null;
    eventually(reason, async || {
        tokio::time::sleep(seconds(3)).await;
        let why = format!("why -n {} -o json", scene.name);
        removal = scene.on_management(&why).await.exits(0).json()["removals"][0].take();
        offramp_tests::api::items(&removal["blockers"])
            .iter()
            .any(|it| {
                it["reason"] == format!("BLOCKER_REASON_{reason}") && it["waitingCanHelp"] != true
            })
    })
    .await;
    removal
}

#[tokio::test]
async fn why_names_the_refusals_and_the_returning_pod_that_hold_cluster_apis_own_drain() {
    let scene = Scene::unmanaged("own-drain-held").await;
    let node = scene.machine("old").await;
    scene.deploy("denied", 1, json!({})).await;
    scene
        .deploy("pinned", 1, json!({"spec": {"nodeName": node}}))
        .await;
    scene
        .deploy(
            "undying",
            1,
            json!({"spec": {"terminationGracePeriodSeconds": 1}}),
        )
        .await;
    scene.machine("spare").await;
    let dead = json!({
        "name": "dead.lab.test", "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Fail",
        "clientConfig": {"service": {"namespace": scene.name, "name": "uninstalled"}},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.name}},
        "objectSelector": {"matchLabels": {"app": "undying"}}, "rules": on_pods("DELETE")["rules"],
    });
    let kube = &scene.workload;
    kube.create(
        "ValidatingWebhookConfiguration",
        &scene.name,
        json!({"webhooks": [dead]}),
    )
    .await;
    let judge = async |request: Value| match request["name"].as_str().unwrap().starts_with("denied")
    {
        true => Admission::Deny(403, DENIAL),
        false => Admission::Allow,
    };
    let _webhook = scene.webhook(Guards::Evictions, json!({}), judge).await;
    scene.management.delete("Machine", "old").await;

    why_needs_a_person(&scene, "POD_STUCK_TERMINATING").await;
    let removal = why_needs_a_person(&scene, "POD_KEEPS_RETURNING").await;
    lasting(&removal, "POD_KEEPS_RETURNING", "pinned");
    lasting(&removal, "EVICTION_REFUSED", DENIAL);
    let stuck = lasting(&removal, "POD_STUCK_TERMINATING", "dead.lab.test");
    let by_hand = first_node(&scene, "--timeout 8s", 3).await;
    lasting(&by_hand, "POD_STUCK_TERMINATING", "dead.lab.test");

    let first = stuck["remedy"].as_str().unwrap().split(" Or: ").next();
    for command in commands(first.unwrap()) {
        run_as_printed(&scene, "workload", command).await;
    }
    eventually("the pod has gone", async || {
        !scene.pods("undying").await.iter().any(is_deleting)
    })
    .await;
}

#[tokio::test]
async fn a_dry_run_on_the_server_tries_the_cordon_and_the_label_and_changes_nothing() {
    let scene = Scene::unmanaged("tried-cordon").await;
    let node = scene
        .machine_with(
            "old",
            annotated("pre-drain.delete.hook.machine.cluster.x-k8s.io/lab", ""),
        )
        .await;
    let clean = first_node(&scene, "--dry-run=server", 0).await;
    let unchanged = scene.workload.get("Node", &node).await;
    assert!(unchanged["spec"]["unschedulable"].is_null());
    assert_eq!(clean["providerId"], unchanged["spec"]["providerID"]);

    let _webhook = scene.webhook(Guards::NodeUpdates, json!({}), deny).await;
    scene.management.delete("Machine", "old").await;
    let command = format!(
        "drain {node} --cluster {CLUSTER} -n {} --dry-run=server -o json",
        scene.name
    );
    let denied = scene.on_management(&command).await.exits(3).json();
    lasting(
        &denied["nodes"][0],
        "PATCH_REFUSED",
        "the cordon is refused",
    );
    lasting(
        &denied["nodes"][0],
        "PATCH_REFUSED",
        "the label for load balancers is refused",
    );
}

#[tokio::test]
async fn a_dry_run_on_the_server_tries_the_deletion_that_a_hard_deadline_would_make() {
    let scene = Scene::unmanaged("tried-deletion").await;
    blocked_machine(&scene, json!({})).await;
    let flags = "--dry-run=server --override-pdbs-after 1m";
    first_node(&scene, flags, 3).await;
    assert!(!scene.pods("held").await.iter().any(is_deleting));

    let _webhook = scene
        .webhook(Guards::Evictions, on_pods("DELETE"), deny)
        .await;
    lasting(
        &first_node(&scene, flags, 3).await,
        "EVICTION_REFUSED",
        "the deletion is refused",
    );
}

#[tokio::test]
async fn a_dry_run_on_the_server_tries_the_patch_of_a_surge() {
    let scene = Scene::unmanaged("tried-surge").await;
    blocked_machine(&scene, json!({})).await;
    let flags = "--dry-run=server --surge=when-blocked";
    assert_eq!(
        first_node(&scene, flags, 0).await["pods"][0]["surge"],
        "SURGE_PLAN_SURGES"
    );
    let pods = scene.pods("held").await;
    assert!(
        pods.len() == 1 && pods[0]["metadata"]["labels"]["pod-template-hash"] != "offramp-isolated"
    );

    let _webhook = scene
        .webhook(Guards::Evictions, on_pods("UPDATE"), deny)
        .await;
    lasting(
        &first_node(&scene, flags, 3).await,
        "BUDGET_NEVER_ALLOWS",
        DENIAL,
    );
}

#[tokio::test]
async fn a_job_that_an_eviction_fails_is_a_loss_in_the_preview_and_on_the_record() {
    let scene = Scene::managed("lost-job").await;
    let _offramp = scene.offramp().await;
    scene.machine("old").await;
    let ignores =
        json!({"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]});
    let jobs = [
        ("fragile", json!({"backoffLimit": 0})),
        ("retried", json!({"backoffLimit": 1})),
        (
            "tolerant",
            json!({"backoffLimit": 0, "podFailurePolicy": ignores}),
        ),
    ];
    for (job, spec) in &jobs {
        let spec = offramp_tests::api::merged(spec.clone(), &json!({"manualSelector": true}));
        scene
            .create_workload(
                "Job",
                job,
                spec,
                json!({"spec": {"restartPolicy": "Never"}}),
            )
            .await;
        scene.serving(job, 1).await;
    }
    scene.machine("spare").await;
    let preview = first_node(&scene, "--dry-run", 0).await;
    let pods = offramp_tests::api::items(&preview["pods"]).iter();
    let lost: Vec<_> = pods
        .filter(|it| it["lostForGood"] == true)
        .map(|it| &it["owner"]["name"])
        .collect();
    assert_eq!(lost, ["fragile"]);

    scene.remove("old").await;
    let losses = scene.finished("old").await.losses;
    assert!(
        matches!(&losses[..], [only] if only.lost_for_good && only.pod.name.starts_with("fragile")),
        "{losses:?}"
    );
    let has_failed = |job: &Value| condition(job, "Failed")["status"] == "True";
    scene
        .workload
        .until("Job", "fragile", "has failed", has_failed)
        .await;
    for job in ["retried", "tolerant"] {
        scene.serving_on(job, &scene.node("spare")).await;
    }
}
