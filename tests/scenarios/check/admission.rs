//! What `check` says about webhooks, policies and quotas, against the real admission chain.

use offramp_tests::api::merged;

use super::{add_node, findings_of, follow_first_remedy};
use crate::support::*;

/// Adds a webhook that fails closed and selects only the scene's namespace. `changes` is laid over it.
pub(super) async fn add_webhook(
    scene: &Scene,
    name: &str,
    (operation, resource): (&str, &str),
    changes: Value,
) {
    let webhook = json!({
        "name": format!("{name}.lab.test"), "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Fail",
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.name}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}],
    });
    let body = json!({"webhooks": [merged(webhook, &changes)]});
    let name = format!("{}-{name}", scene.name);
    scene
        .workload
        .create("MutatingWebhookConfiguration", &name, body)
        .await;
}

/// Adds a policy that admits only what `expression` is true of. `selectors` narrow it.
async fn add_policy(
    scene: &Scene,
    name: &str,
    (operation, resource): (&str, &str),
    selectors: Value,
    expression: &str,
) {
    let name = format!("{}-{name}", scene.name);
    let scope = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.name}},
        "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}],
    });
    let policy = json!({"spec": {"matchConstraints": merged(scope, &selectors), "validations": [{"expression": expression}]}});
    scene
        .workload
        .create("ValidatingAdmissionPolicy", &name, policy)
        .await;
    let binding = json!({"spec": {"policyName": name, "validationActions": ["Deny"]}});
    scene
        .workload
        .create("ValidatingAdmissionPolicyBinding", &name, binding)
        .await;
}

fn selecting(key: &str, value: &str) -> Value {
    json!({"objectSelector": {"matchLabels": {key: value}}})
}

fn line(finding: &Value) -> String {
    let text = |pointer| finding.pointer(pointer).unwrap().as_str().unwrap();
    let doubt = if text("/doubt").is_empty() { "" } else { "?" };
    format!(
        "{}{doubt} {} {} {}",
        text("/severity"),
        text("/cause"),
        text("/reason"),
        text("/workload/name")
    )
}

/// Waits until the findings that can hold a drain are exactly these, since a new rule takes a moment to come into force.
async fn until_check_finds(scene: &Scene, flags: &str, expected: &[&str]) -> Vec<Value> {
    let mut expected = expected.to_vec();
    expected.sort_unstable();
    eventually(&format!("check {flags} finds {expected:?}"), async || {
        let mut findings = findings_of(scene, "workload", flags).await;
        findings.retain(|it| it["reason"] != "");
        let mut lines: Vec<_> = findings.iter().map(line).collect();
        lines.sort();
        println!("{lines:?}");
        (lines == expected).then_some(findings)
    })
    .await
}

async fn scene_with_a_node(name: &str) -> (Scene, String) {
    let scene = Scene::empty(Lab::private(), name).await;
    let node = add_node(&scene, "old", "a", json!({})).await;
    (scene, node)
}

async fn paced(scene: &Scene, app: &str) {
    scene.deploy(app, 2, json!({})).await;
    scene.budget(app, app, json!({"maxUnavailable": 1})).await;
}

async fn drains_after_first_remedies(scene: &Scene, node: &str, findings: &[Value]) {
    for finding in findings.iter().filter(|it| it["severity"] == "blocks") {
        follow_first_remedy(scene, "workload", finding).await;
    }
    scene
        .on_workload(&format!("drain {node} --timeout 120s"))
        .await
        .exits(0);
}

#[tokio::test]
async fn a_dead_webhook_on_any_request_of_a_move_blocks_until_its_first_remedy_is_run() {
    let (scene, node) = scene_with_a_node("dead").await;
    futures::future::join_all(["a", "b", "c", "d"].map(|app| paced(&scene, app))).await;
    add_node(&scene, "new", "a", json!({})).await;
    let empty = scene.webhook_service("empty").await;
    let gone = |name: &str| json!({"clientConfig": {"service": {"namespace": "uninstalled", "name": name}}});
    let url = |path: &str| json!({"clientConfig": {"url": format!("https://127.0.0.1:1/{path}")}});
    let only = |app: &str, server: Value| merged(server, &selecting("app", app));
    let webhooks = [
        ("gone", ("CREATE", "pods"), only("a", gone("agent"))),
        ("twin", ("CREATE", "pods"), only("a", gone("agent"))),
        (
            "empty",
            ("CREATE", "pods"),
            only("b", json!({"clientConfig": empty.client_config(true)})),
        ),
        ("url", ("CREATE", "pods"), only("c", url("create"))),
        ("delete", ("DELETE", "pods"), only("d", url("delete"))),
        ("bind", ("CREATE", "pods/binding"), url("bind")),
        ("status", ("UPDATE", "pods/status"), url("status")),
        ("evict", ("CREATE", "pods/eviction"), gone("cleaner")),
        ("cordon", ("UPDATE", "nodes"), url("cordon")),
        (
            "open",
            ("CREATE", "pods"),
            merged(gone("open"), &json!({"failurePolicy": "Ignore"})),
        ),
    ];
    for (name, request, changes) in webhooks {
        add_webhook(&scene, name, request, changes).await;
    }

    let modelled = [
        "blocks WebhookDown ReplacementRefused agent",
        "blocks WebhookDown ReplacementRefused empty",
        "blocks WebhookDown EvictionRefused cleaner",
    ];
    until_check_finds(&scene, "--no-rehearsal", &modelled).await;
    assert!(!scene.requests().iter().any(|it| it.is_dry_run));
    let rehearsed = [
        "blocks WebhookDown ReplacementRefused dead-url",
        "blocks WebhookDown PodStuckTerminating dead-delete",
        "blocks WebhookDown ReplacementRefused dead-bind",
        "blocks WebhookDown PodStuckTerminating dead-status",
        "blocks WebhookDown PatchRefused dead-cordon",
    ];
    let findings = until_check_finds(&scene, "", &[&modelled[..], &rehearsed].concat()).await;
    let cordon = findings.iter().find(|it| it["reason"] == "PatchRefused");
    assert_eq!(
        cordon.unwrap()["nodeCount"],
        2,
        "an empty Node is cordoned too"
    );
    assert_offramp_changed_nothing(&scene);
    assert!(!scene.pods("d").await.iter().any(is_deleting));
    drains_after_first_remedies(&scene, &node, &findings).await;
}

/// istiod's chart runs one replica. Its injector fails closed, and takes the namespaces and pods that opt in.
#[tokio::test]
async fn a_webhook_that_can_come_back_by_itself_or_spares_the_pods_is_no_alarm() {
    let (scene, node) = scene_with_a_node("mesh").await;
    scene
        .deploy(
            "istiod",
            1,
            json!({"metadata": {"labels": {"sidecar.istio.io/inject": "false"}}}),
        )
        .await;
    scene.deploy("picky", 1, json!({})).await;
    paced(&scene, "web").await;
    add_node(&scene, "new", "a", json!({})).await;
    scene
        .workload
        .patch("Namespace", "mesh", labelled("istio-injection", "enabled"))
        .await;
    let (istiod, picky) = tokio::join!(
        scene.webhook_service("istiod"),
        scene.webhook_service("picky")
    );
    let injector = json!({
        "clientConfig": istiod.client_config(true),
        "namespaceSelector": {"matchLabels": {"istio-injection": "enabled"}},
        "objectSelector": {"matchExpressions": [{"key": "sidecar.istio.io/inject", "operator": "NotIn", "values": ["false"]}]},
    });
    let new_pods = ("CREATE", "pods");
    add_webhook(&scene, "injector", new_pods, injector).await;
    let only_if = |server: Value, expression: &str| {
        let condition = json!({"name": "only", "expression": expression});
        json!({"clientConfig": server, "matchConditions": [condition]})
    };
    let of_web = "has(object.metadata.labels) && object.metadata.labels['app'] == 'web'";
    add_webhook(
        &scene,
        "picky",
        new_pods,
        only_if(picky.client_config(true), of_web),
    )
    .await;
    // Only the API server can evaluate this one.
    let gone = json!({"service": {"namespace": "uninstalled", "name": "agent"}});
    add_webhook(
        &scene,
        "leftover",
        new_pods,
        only_if(gone, "size(object.spec.containers) > 5"),
    )
    .await;

    until_check_finds(&scene, "", &[]).await;
    scene
        .on_workload("check")
        .await
        .exits(0)
        .says("HURTS SingleReplica: Deployment mesh/istiod");
    drains_after_first_remedies(&scene, &node, &[]).await;
    scene.serving("istiod", 1).await;
    scene.serving("web", 2).await;
}

#[tokio::test]
async fn what_a_policy_or_webhook_denies_blocks_and_is_in_doubt_if_it_depends_on_the_caller() {
    let (scene, node) = scene_with_a_node("rules").await;
    futures::future::join_all(
        ["plain", "personal", "hooked", "hook"].map(|app| paced(&scene, app)),
    )
    .await;
    scene.database("db", json!({})).await;
    add_node(&scene, "new", "a", json!({})).await;
    let new_pods = ("CREATE", "pods");
    add_policy(
        &scene,
        "plain",
        new_pods,
        selecting("app", "plain"),
        "size(object.spec.containers) > 1",
    )
    .await;
    add_policy(
        &scene,
        "personal",
        new_pods,
        selecting("app", "personal"),
        "request.userInfo.username != 'admin'",
    )
    .await;
    let is_real = "object.metadata.name == 'db-0' && object.metadata.ownerReferences[0].kind == 'StatefulSet' \
                   && object.spec.volumes.exists(it, has(it.persistentVolumeClaim))";
    add_policy(&scene, "db", new_pods, selecting("app", "db"), is_real).await;
    add_policy(
        &scene,
        "cordon",
        ("UPDATE", "nodes"),
        json!({}),
        "!has(object.spec.unschedulable)",
    )
    .await;
    let evictions = ("CREATE", "pods/eviction");
    add_policy(&scene, "never", evictions, json!({}), "false").await;
    add_policy(
        &scene,
        "maybe",
        evictions,
        json!({}),
        "size(object.metadata.name) > 0",
    )
    .await;
    let hook = scene.webhook_service("hook").await;
    let denies = merged(
        json!({"clientConfig": hook.client_config(false)}),
        &selecting("app", "hooked"),
    );
    add_webhook(&scene, "hooked", new_pods, denies).await;

    let expected = [
        "blocks ReplacementRefused ReplacementRefused plain",
        "blocks? ReplacementRefused ReplacementRefused personal",
        "blocks? ReplacementRefused ReplacementRefused hooked",
        "blocks PatchRefused PatchRefused rules-cordon",
        "blocks EvictionRefused EvictionRefused rules-never",
        "hurts? EvictionRefused EvictionRefused rules-maybe",
    ];
    let findings = until_check_finds(&scene, "", &expected).await;
    assert_offramp_changed_nothing(&scene);
    drains_after_first_remedies(&scene, &node, &findings).await;
}

#[tokio::test]
async fn a_full_quota_only_rules_out_an_extra_pod_and_an_exceeded_one_blocks() {
    let scene = Scene::on(Lab::private(), "quota", labelled(marks::MODE, "manage")).await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    paced(&scene, "web").await;
    scene.deploy("held", 1, json!({})).await;
    scene
        .budget("held", "held", json!({"minAvailable": 1}))
        .await;
    scene.machine("new").await;
    scene.hooked("old").await;
    let only_finding = async || {
        let mut findings = findings_of(&scene, "management", "--cluster prod").await;
        assert_eq!(findings.len(), 1, "{findings:#?}");
        findings.remove(0)
    };
    assert_eq!(only_finding().await["surgeCures"], true);

    scene.quota(3).await;
    let held = only_finding().await;
    let remedy = held["remedy"].as_str().unwrap();
    assert!(
        held["surgeCures"] == false && held["aboutSurge"].to_string().contains("ResourceQuota"),
        "{held}"
    );
    assert!(
        !remedy.contains("surge") && !remedy.contains("scale"),
        "{remedy}"
    );
    follow_first_remedy(&scene, "workload", &held).await;

    scene
        .workload
        .patch(
            "ResourceQuota",
            "pods",
            json!({"spec": {"hard": {"pods": 1}}}),
        )
        .await;
    let refused =
        ["held", "web"].map(|app| format!("blocks ReplacementRefused ReplacementRefused {app}"));
    let findings = until_check_finds(&scene, "", &[&refused[0], &refused[1]]).await;
    drains_after_first_remedies(&scene, &node, &findings).await;
    scene.serving("web", 2).await;
}

#[tokio::test]
async fn each_revision_is_rehearsed_once_from_its_own_template_and_only_with_the_right() {
    let (scene, _) = scene_with_a_node("once").await;
    scene.deploy("web", 4, json!({})).await;
    scene.deploy("stalled", 2, json!({})).await;
    // The new revision never becomes Ready, so the old one stays.
    let crashing = merged(annotated(sim::CRASHING, ""), &labelled("approved", "yes"));
    scene
        .workload
        .patch(
            "Deployment",
            "stalled",
            json!({"spec": {"template": crashing}}),
        )
        .await;
    eventually("both revisions have a Node", async || {
        let pods = scene.pods("stalled").await;
        pods.len() == 3 && pods.iter().all(|it| it["spec"]["nodeName"].is_string())
    })
    .await;
    add_node(&scene, "new", "a", json!({})).await;
    let report = scene.on_workload("check -o json").await.exits(0).json();
    assert_eq!(report["clusters"][0]["rehearsedCount"], 3, "{report}");
    let sent = eventually("the dry runs are in the audit log", async || {
        let sent = scene.requests().into_iter().filter(|it| it.is_write());
        Some(Vec::from_iter(sent.map(|it| (it.resource, it.is_dry_run)))).filter(|it| it.len() >= 3)
    })
    .await;
    assert_eq!(sent, vec![("pods".to_owned(), true); 3]);

    let is_approved =
        "'approved' in object.metadata.labels && size(object.metadata.ownerReferences) == 1";
    add_policy(
        &scene,
        "approval",
        ("CREATE", "pods"),
        selecting("app", "stalled"),
        is_approved,
    )
    .await;
    let findings = until_check_finds(
        &scene,
        "",
        &["blocks ReplacementRefused ReplacementRefused stalled"],
    )
    .await;
    assert_eq!(findings[0]["podCount"], 2);

    scene
        .workload
        .patch(
            "Namespace",
            "once",
            labelled("pod-security.kubernetes.io/enforce", "restricted"),
        )
        .await;
    let refused =
        ["stalled", "web"].map(|app| format!("blocks ReplacementRefused ReplacementRefused {app}"));
    let findings = until_check_finds(&scene, "", &[&refused[0], &refused[1]]).await;
    follow_first_remedy(&scene, "workload", &findings[1]).await;
    until_check_finds(&scene, "", &[&refused[0]]).await;

    let reads = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]);
    scene.user("workload", "reader", reads).await;
    let report = process::run(scene.cli("reader", "check -o json"))
        .await
        .json();
    let cluster = &report["clusters"][0];
    assert_eq!(
        (&cluster["unrehearsedCount"], &cluster["errors"]),
        (&json!(3), &json!([]))
    );
    assert!(
        cluster["notes"]
            .to_string()
            .contains("for want of a right: Deployment once/stalled"),
        "{report}"
    );
}
