//! A pod leaves its Services before its eviction. `tests/pods` shows what that does for real requests.

use offramp_kinds::marks::withdrawal::{WAIT, WITHDRAWN};
use offramp_tests::api::items;
use offramp_tests::process::Signal;
use offramp_tests::{install_crd, provider_crd};

use super::*;

async fn withdrawn_pod(scene: &Scene) -> Value {
    eventually("a pod is withdrawn", async || {
        let mut pods = isolated_pods(scene).await.into_iter();
        pods.find(|it| it["metadata"]["annotations"][WITHDRAWN].is_string())
    })
    .await
}

async fn until_budget_allows(scene: &Scene, allowed: u32) {
    let is_counted = |it: &Value| it["status"]["disruptionsAllowed"] == allowed;
    scene
        .workload
        .until("PodDisruptionBudget", "web", "has counted", is_counted)
        .await;
}

async fn kubectl_can_evict(scene: &Scene, node: &str) -> bool {
    let drain = format!("drain {node} --pod-selector app=web --timeout 3s");
    process::run(scene.tool("kubectl", "workload", &drain))
        .await
        .code
        == 0
}

#[tokio::test]
async fn a_removal_takes_the_slot_then_the_labels_and_evicts_after_the_clusters_wait() {
    let scene = Scene::managed("withdraw-removal").await;
    let _offramp = scene.offramp().await;
    scene
        .management
        .annotate("Cluster", CLUSTER, WAIT, "8s")
        .await;
    let (_, endpoints) = lone_replica(&scene, surging_machine()).await;
    scene.machine("spare").await;
    scene.remove("old").await;

    let pod = withdrawn_pod(&scene).await;
    assert_eq!(
        pod["metadata"]["labels"],
        json!({surge::HASH_LABEL: surge::ISOLATED_HASH})
    );
    eventually("its Service has dropped it", async || {
        !json!(scene.workload.list("EndpointSlice", "").await)
            .to_string()
            .contains(name(&pod))
    })
    .await;
    let record = scene.finished("old").await;
    assert!(
        record.surged[0].withdrawal.as_ref().unwrap().withdrawn,
        "{record:?}"
    );
    assert_eq!(
        (surge_outcomes(&record), endpoints.lowest()),
        (vec!["Replaced"], 1)
    );
    let mut writes = scene.requests();
    writes.retain(|it| {
        it.agent == "offramp-drain" && it.is_write() && !it.is_dry_run && it.code < 300
    });
    let resources = Vec::from_iter(writes.iter().map(|it| it.resource.as_str()));
    assert_eq!(
        resources[..5],
        [
            "nodes",
            "pods",
            "poddisruptionbudgets/status",
            "pods",
            "pods/eviction"
        ]
    );
    assert!(writes[4].time.duration_since(writes[3].time).as_secs() >= 8);
    scene
        .on_management("why machine/old")
        .await
        .says("withdrawn from its Services");
}

#[tokio::test]
async fn the_budget_does_not_count_a_withdrawn_pod_and_any_drain_finishes_after_a_kill() {
    let scene = Scene::unmanaged("withdraw-killed").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    // A budget's name can hold what a URL's path cannot.
    scene.workload.delete("PodDisruptionBudget", "web").await;
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "minAvailable": 1});
    scene
        .workload
        .create("PodDisruptionBudget", "web ?#", json!({"spec": spec}))
        .await;
    let spare = scene.machine("spare").await;
    let mut drain = start_drain(&scene, &node, "--surge always --withdraw-wait 1h");
    withdrawn_pod(&scene).await;
    drain.kill();

    assert!(!kubectl_can_evict(&scene, &spare).await);
    let finish = format!("drain {node} --pod-selector app=web");
    scene
        .on_workload(&finish)
        .await
        .exits(0)
        .says("has been replaced");
    assert_eq!(
        (endpoints.lowest(), isolated_pods(&scene).await.len()),
        (1, 0)
    );
}

#[tokio::test]
async fn ctrl_c_finishes_the_eviction_or_puts_the_labels_back() {
    for is_denied in [false, true] {
        let scene = Scene::unmanaged(&format!("withdraw-stopped-{is_denied}")).await;
        let (node, endpoints) = lone_replica(&scene, json!({})).await;
        scene
            .workload
            .annotate("Deployment", "web", WAIT, "1h")
            .await;
        scene.machine("spare").await;
        let mut drain = start_drain(&scene, &node, "--surge always");
        let pod = withdrawn_pod(&scene).await;
        let verdict = move |_| async move {
            if is_denied {
                Admission::Deny(403, "frozen")
            } else {
                Admission::Allow
            }
        };
        let _webhook = scene.webhook(Guards::Evictions, json!({}), verdict).await;

        drain.signal(Signal::INT);
        drain.exited().await;
        if !is_denied {
            scene.workload.gone("Pod", name(&pod)).await;
            let log = drain.log();
            assert!(
                log.contains("was cut short") && !log.contains("PodWithdrawn"),
                "{log}"
            );
        }
        eventually("one pod is left, and its ReplicaSet has it", async || {
            let pods = scene.workload.list("Pod", "").await;
            pods.len() == 1
                && pods[0]["metadata"]["labels"]["app"] == "web"
                && !pods[0].to_string().contains("offramp-isolated")
        })
        .await;
        assert_eq!(
            (endpoints.lowest(), scene.accepted_evictions().len()),
            (1, (!is_denied).into()),
            "{}",
            drain.log()
        );
    }
}

#[tokio::test]
async fn a_pod_that_got_its_labels_back_returns_to_its_replica_set_once_a_slow_budget_has_counted_it()
 {
    let scene = Scene::unmanaged("withdraw-recount").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    let workload = &scene.workload;
    workload.annotate("Deployment", "web", WAIT, "1h").await;
    scene.machine("spare").await;
    let mut drain = start_drain(&scene, &node, "--surge always");
    withdrawn_pod(&scene).await;
    // Any change makes the controller count again, and drop the slot of a pod that has left the budget.
    let budget = "PodDisruptionBudget";
    eventually("the budget has dropped the slot", async || {
        let now = jiff::Timestamp::now().to_string();
        workload.annotate(budget, "web", "changed", now).await;
        workload.list(budget, "").await[0]["status"]["disruptedPods"].is_null()
    })
    .await;
    let rules = json!({"rules": [
        {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]},
        {"apiGroups": ["policy"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["poddisruptionbudgets/status"]},
    ]});
    let verdict = |request: Value| async move {
        if request["subResource"] == "eviction" {
            return Admission::Deny(403, "frozen");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        Admission::Allow
    };
    let _webhook = scene.webhook(Guards::Evictions, rules, verdict).await;

    drain.signal(Signal::INT);
    drain.exited().await;
    assert!(isolated_pods(&scene).await.is_empty(), "{}", drain.log());
    eventually("one pod is left", async || {
        workload.list("Pod", "").await.len() == 1
    })
    .await;
    assert_eq!(endpoints.lowest(), 1);
}

#[tokio::test]
async fn a_slot_is_given_back_if_the_patch_is_refused() {
    let scene = Scene::unmanaged("withdraw-refused").await;
    let (node, endpoints) = lone_replica(&scene, json!({})).await;
    scene.machine("spare").await;
    let updates = on_pods("UPDATE");
    let keeps_label = |request: Value| async move {
        match request["object"]["metadata"]["labels"]["app"].is_null() {
            true => Admission::Deny(403, "app is required"),
            false => Admission::Allow,
        }
    };
    let _webhook = scene.webhook(Guards::Evictions, updates, keeps_label).await;
    let drain = format!("drain {node} --surge always");
    scene
        .on_workload(&format!("{drain} --dry-run=server"))
        .await
        .says("app is required");
    let output = scene.on_workload(&format!("{drain} --timeout 60s")).await;
    output.exits(0).says("may fail").says("app is required");
    assert_eq!(endpoints.lowest(), 1);
}

#[tokio::test]
async fn without_the_right_to_take_a_slot_the_pod_is_not_withdrawn_and_the_patch_cures_that() {
    let scene = Scene::unmanaged("withdraw-rights").await;
    let (node, _) = lone_replica(&scene, json!({})).await;
    let spare = scene.machine("spare").await;
    let rules = json!([
        {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes", "pods", "pods/eviction"], "verbs": ["patch", "create"]},
    ]);
    scene.user("workload", "drainer", rules).await;
    let drain = async |arguments: String| {
        process::run(scene.cli("drainer", &arguments))
            .await
            .exits(0)
    };
    let preview = drain(format!(
        "drain {node} --surge always --dry-run=server -o json"
    ))
    .await
    .json();
    let withdrawal = &preview["nodes"][0]["pods"][0]["withdrawal"];
    assert!(
        withdrawal["why"]
            .as_str()
            .unwrap()
            .contains("poddisruptionbudgets/status"),
        "{preview}"
    );

    drain(format!("drain {node} --surge always"))
        .await
        .says("may fail")
        .says("poddisruptionbudgets/status");
    assert_eq!(pod_patches(&scene), 1);

    scene.machine("third").await;
    run_as_printed(
        &scene,
        "workload",
        commands(withdrawal["remedy"].as_str().unwrap())[0],
    )
    .await;
    scene
        .shell("workload", "kubectl rollout status deployment web")
        .await
        .exits(0);
    until_budget_allows(&scene, 0).await;
    let both = format!(
        "drain {spare} {} --surge always --dry-run -o json",
        scene.node("third")
    );
    scene.on_workload(&both).await.says("it has a preStop hook");
}

#[tokio::test]
async fn a_preview_a_check_and_a_record_agree_on_which_pods_are_withdrawn() {
    // A custom policy's selector counts in every namespace.
    let scene = Scene::on(
        Lab::private(),
        "withdraw-why",
        labelled(marks::MODE, "manage"),
    )
    .await;
    let _offramp = scene.offramp().await;
    scene
        .management
        .annotate("Cluster", CLUSTER, surge::MODE, "always")
        .await;
    let node = scene.machine("old").await;
    let hooked =
        json!({"name": "app", "image": "app", "lifecycle": {"preStop": {"sleep": {"seconds": 1}}}});
    let cases = [
        ("plain", "", false),
        ("private", "no Service selects it", false),
        ("hooked", "it has a preStop hook", false),
        ("local", "has the traffic policy Local", true),
        ("hasty", "offramp.dev/withdraw-wait is 0", true),
        (
            "peer",
            "NetworkPolicy default/db may treat it differently",
            true,
        ),
        (
            "meshed",
            "AuthorizationPolicy withdraw-why/mesh may treat it differently",
            true,
        ),
    ];
    for (app, ..) in cases {
        let pod = if app == "hooked" {
            json!({"spec": {"containers": [hooked]}})
        } else {
            json!({})
        };
        scene.deploy(app, 1, pod).await;
        let policy = if app == "local" { "Local" } else { "Cluster" };
        let spec = json!({"selector": {"app": app}, "ports": [{"port": 80}], "internalTrafficPolicy": policy});
        if app != "private" {
            scene
                .workload
                .create("Service", app, json!({"spec": spec}))
                .await;
        }
    }
    scene
        .workload
        .annotate("Deployment", "hasty", WAIT, "0")
        .await;
    let peer = json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "peer"}}});
    let policy = json!({"spec": {"podSelector": {}, "ingress": [{"from": [peer]}]}});
    scene
        .workload
        .within("default")
        .create("NetworkPolicy", "db", policy)
        .await;
    install_crd(
        &scene.workload,
        &provider_crd("AuthorizationPolicy", "Namespaced"),
    )
    .await;
    let policy = json!({"spec": {"selector": {"matchLabels": {"app": "meshed"}}}});
    scene
        .workload
        .create("AuthorizationPolicy", "mesh", policy)
        .await;
    scene.machine("spare").await;

    let preview = scene
        .on_management(&format!("drain {node} --cluster prod --dry-run -o json"))
        .await
        .exits(0)
        .json();
    let check = scene
        .on_management("check --cluster prod -o json")
        .await
        .exits(0)
        .json();
    scene.remove("old").await;
    let record = scene.finished("old").await;
    for (app, why, may_fail) in cases {
        let recorded = record
            .surged
            .iter()
            .find(|it| it.pod.name.starts_with(app))
            .unwrap();
        let recorded = recorded.withdrawal.clone().unwrap();
        assert!(recorded.why.contains(why), "{recorded:?}");
        assert_eq!(
            (recorded.withdrawn, recorded.requests_may_fail),
            (why.is_empty(), may_fail),
            "{app}"
        );
        let planned = items(&preview["nodes"][0]["pods"])
            .iter()
            .find(|it| it["owner"]["name"] == app)
            .unwrap();
        assert_eq!(
            planned["withdrawal"]["why"].as_str().unwrap_or_default(),
            recorded.why
        );
        let mut notes = items(&check["clusters"][0]["notes"])
            .iter()
            .map(|it| it.as_str().unwrap());
        let note = notes.find(|it| it.contains(&format!("Deployment withdraw-why/{app} ")));
        assert_eq!(note.is_some(), may_fail, "{app}: {check}");
        assert!(
            note.is_none_or(|it| it.contains(why) && commands(it) == commands(&recorded.remedy)),
            "{note:?}"
        );
    }
    scene.event("RequestsMayFail").await;
}

#[tokio::test]
async fn a_webhook_on_evictions_sees_the_pod_with_its_labels() {
    let scene = Scene::unmanaged("withdraw-webhook").await;
    let (node, _) = lone_replica(&scene, json!({})).await;
    scene.machine("spare").await;
    let _webhook = scene
        .webhook(Guards::Evictions, json!({}), |_| async { Admission::Allow })
        .await;
    let output = scene
        .on_workload(&format!("drain {node} --surge always"))
        .await;
    output
        .exits(0)
        .says("WebhookConfiguration withdraw-webhook may treat it")
        .says("preStop");
    assert_eq!(pod_patches(&scene), 1);
}

#[tokio::test]
async fn deployments_that_share_a_quota_take_turns_at_its_room() {
    let scene = Scene::unmanaged("withdraw-quota").await;
    let node = scene.machine("old").await;
    let mut endpoints = Vec::new();
    for app in ["a", "b", "c"] {
        scene.deploy(app, 1, json!({})).await;
        scene.budget(app, app, json!({"minAvailable": 1})).await;
        endpoints.push(scene.ready_endpoints(app, 1).await);
    }
    scene.quota(4).await;
    scene.machine("spare").await;
    let output = scene
        .on_workload(&format!("drain {node} --surge always --timeout 2m"))
        .await
        .exits(0);
    assert_eq!(
        output.stdout.matches("is withdrawn").count(),
        3,
        "{}",
        output.stdout
    );
    assert!(endpoints.iter().all(|it| it.lowest() == 1));
}

#[tokio::test]
async fn a_hold_puts_the_labels_back_and_the_surge_goes_on_afterwards() {
    let scene = Scene::managed("withdraw-held").await;
    let _offramp = scene.offramp().await;
    let (_, endpoints) = lone_replica(&scene, surging_machine()).await;
    scene
        .workload
        .annotate("Deployment", "web", WAIT, "1h")
        .await;
    scene.machine("spare").await;
    scene.remove("old").await;
    let pod = withdrawn_pod(&scene).await;

    scene
        .management
        .annotate("Machine", "old", marks::pace::HOLD, "true")
        .await;
    scene.serving("web", 2).await;
    scene
        .record("old", "says that the pod is back", |it| {
            it.surged.iter().any(|it| it.withdrawal.is_none())
        })
        .await;
    assert_eq!(name(&isolated_pods(&scene).await[0]), name(&pod));

    scene
        .workload
        .annotate("Deployment", "web", WAIT, "1s")
        .await;
    scene
        .management
        .annotate("Machine", "old", marks::pace::HOLD, "false")
        .await;
    let record = scene.finished("old").await;
    assert!(
        record.surged[0].withdrawal.as_ref().unwrap().withdrawn,
        "{record:?}"
    );
    assert_eq!(
        (surge_outcomes(&record), endpoints.lowest()),
        (vec!["Replaced"], 1)
    );
}
