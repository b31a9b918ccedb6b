//! Webhooks, policies and a rehearsal's answers.

use offramp::scale_planner::v1::Severity;

use offramp_kinds::refusal::{Quota, Rejecter};

use super::*;

/// `web` has a pod on each of two Nodes. The Service `hook` has pods on `nodes`, and a webhook intercepts `request`.
fn guarded(nodes: &[&str], request: &str, changes: Value) -> Snapshot {
    let cluster = Cluster::of(&["a1", "b1"])
        .deploy("hook", nodes, json!({}))
        .deploy("web", &["a1", "b1"], json!({}));
    with_webhook(cluster.snapshot(), request, changes)
}

fn with_webhook(mut snapshot: Snapshot, request: &str, changes: Value) -> Snapshot {
    let (operation, resource) = request.split_once(' ').unwrap();
    let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": [operation], "resources": [resource]});
    let hook = json!({"name": "a.io", "rules": [rule], "clientConfig": {"service": {"namespace": "n", "name": "hook"}}});
    let configuration =
        json!({"metadata": {"name": "policy"}, "webhooks": [merged(hook, &changes)]});
    snapshot.add_mutating_webhooks(from_value(configuration).unwrap());
    let service = json!({"metadata": {"namespace": "n", "name": "hook"}, "spec": {"selector": {"app": "hook"}}});
    snapshot.add_service(from_value(service).unwrap());
    snapshot
}

fn only_if(expression: &str) -> Value {
    json!({"matchConditions": [{"name": "only", "expression": expression}]})
}

fn verdicts(snapshot: &Snapshot) -> String {
    let findings = forecast(
        snapshot,
        &["a1"],
        Departure::Together,
        DrainStyle::default(),
    )
    .1;
    let verdict = |it: &Finding| {
        let blocks = if it.severity() == Severity::Blocks {
            "!"
        } else {
            ""
        };
        format!(
            "{:?}{blocks}{}",
            it.cause(),
            if it.doubt.is_empty() { "" } else { "?" }
        )
    };
    findings.iter().map(verdict).collect::<Vec<_>>().join(" ")
}

fn probes(snapshot: &Snapshot) -> Vec<Probe> {
    Model::new(snapshot, |_| DrainStyle::default(), &[])
        .unwrap()
        .probes(&[0, 1])
}

#[test]
fn the_last_pod_of_a_webhook_blocks_only_if_it_could_not_come_back() {
    let opt_in = json!({"namespaceSelector": {"matchLabels": {"opt": "in"}}});
    let of_web = json!({"objectSelector": {"matchLabels": {"app": "web"}}});
    for (request, changes, expected) in [
        ("CREATE *", json!({}), "WebhookDown!?"),
        ("UPDATE pods/status", json!({}), "WebhookDown!"),
        (
            "CREATE pods",
            only_if("request.namespace == 'n'"),
            "WebhookDown!?",
        ),
        (
            "CREATE pods",
            only_if("request.namespace != 'n'"),
            "SingleReplica",
        ),
        (
            "CREATE pods",
            only_if("object.spec.hostNetwork"),
            "WebhookDown?",
        ),
        (
            "CREATE pods",
            json!({"failurePolicy": "Ignore"}),
            "SingleReplica",
        ),
        ("CREATE pods", opt_in.clone(), "SingleReplica"),
        ("CREATE pods", of_web, "SingleReplica"),
        ("* *", opt_in, "SingleReplica"),
        ("DELETE pods", json!({}), "SingleReplica"),
        ("CREATE ingresses", json!({}), "SingleReplica"),
        (
            "CREATE pods/eviction",
            json!({}),
            "SingleReplica EvictionRefused?",
        ),
    ] {
        assert_eq!(
            verdicts(&guarded(&["a1"], request, changes.clone())),
            expected,
            "{request} {changes}"
        );
    }
    assert_eq!(
        verdicts(&guarded(&["a1", "a1"], "CREATE pods", json!({}))),
        "WebhookDown!?"
    );
    assert_eq!(
        verdicts(&guarded(&["a1", "b1"], "CREATE pods", json!({}))),
        ""
    );
}

#[test]
fn a_webhook_that_is_down_blocks_the_requests_that_a_move_needs() {
    let opt_in = json!({"namespaceSelector": {"matchLabels": {"opt": "in"}}});
    let of_web = json!({"objectSelector": {"matchLabels": {"app": "web"}}});
    let namespaced = json!({
        "apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*"], "scope": "Namespaced",
    });
    for (request, changes, expected) in [
        ("CREATE pods", json!({}), "WebhookDown!"),
        (
            "CREATE pods",
            json!({"clientConfig": {"service": {"name": "gone"}}}),
            "WebhookDown!",
        ),
        (
            "CREATE pods",
            only_if("object.spec.hostNetwork"),
            "WebhookDown!?",
        ),
        (
            "CREATE pods",
            only_if("request.userInfo.username == 'alice'"),
            "",
        ),
        ("CREATE pods/binding", json!({}), "WebhookDown!"),
        ("CREATE pods/eviction", json!({}), "WebhookDown!"),
        (
            "CREATE pods/eviction",
            json!({"failurePolicy": "Ignore"}),
            "",
        ),
        ("DELETE pods", of_web.clone(), "WebhookDown!"),
        // An Eviction does not have its pod's labels.
        ("CREATE pods/eviction", of_web, ""),
        // A Node has no namespace, so no namespace selector spares the cordon.
        ("* *", opt_in.clone(), "WebhookDown!"),
        ("* *", merged(opt_in, &json!({"rules": [namespaced]})), ""),
        // These pods have no finalizer, volume or budget.
        ("UPDATE pods", json!({}), ""),
        ("* volumeattachments", json!({}), ""),
        ("UPDATE poddisruptionbudgets/status", json!({}), ""),
    ] {
        assert_eq!(
            verdicts(&guarded(&[], request, changes.clone())),
            expected,
            "{request} {changes}"
        );
    }
}

#[test]
fn a_refusal_names_only_the_nodes_that_send_the_request() {
    let finished = json!({"status": {"phase": "Succeeded", "conditions": []}});
    let cluster = Cluster::of(&["a1", "b1", "c1"])
        .deploy("web", &["a1"], json!({}))
        .deploy("done", &["a1", "b1"], finished);
    let of_c = json!({"objectSelector": {"matchLabels": {ZONE: "c"}}});
    for (request, changes, expected) in [
        ("CREATE pods", json!({}), "a1"),
        ("CREATE pods/eviction", json!({}), "a1 b1"),
        ("UPDATE nodes", json!({}), "a1 b1 c1"),
        ("UPDATE nodes", of_c, "c1"),
    ] {
        let snapshot = with_webhook(cluster.snapshot(), request, changes);
        let model = Model::new(&snapshot, |_| DrainStyle::default(), &[]).unwrap();
        let (reporter, nodes) = (Reporter::new(&model, "fleet"), [0, 1, 2]);
        let mut findings =
            reporter.findings(&Forecaster::new(&model).foresee_each(&nodes).unwrap());
        reporter.add_other_denials(&mut findings, &nodes);
        findings.retain(|it| it.cause() == Cause::WebhookDown);
        let [finding] = findings.try_into().unwrap();
        assert_eq!(finding.nodes.join(" "), expected, "{request}");
        assert_eq!(finding.node_count as usize, finding.nodes.len());
    }
}

#[test]
fn the_api_servers_answer_beats_the_model() {
    let quota = |requested: &str, used: &str| {
        let cpu = |amount| from_value(json!({"cpu": amount})).unwrap();
        let (requested, used, limited) = (cpu(requested), cpu(used), cpu("2"));
        Some(Rejecter::Quota(Quota {
            name: "q".into(),
            requested,
            used,
            limited,
        }))
    };
    let unknown = only_if("object.spec.hostNetwork");
    for (changes, by, expected) in [
        (&unknown, None, ""),
        (
            &only_if("'a' in request.userInfo.groups"),
            None,
            "WebhookDown?",
        ),
        (
            &unknown,
            Some(Rejecter::SilentWebhook("a.io".into())),
            "WebhookDown!",
        ),
        (&unknown, quota("1", "2"), ""),
        (&unknown, quota("1", "2001m"), "ReplacementRefused!"),
        (&unknown, quota("3", "1"), "ReplacementRefused!"),
        // What comes after the first refusal has not been asked.
        (
            &json!({}),
            Some(Rejecter::PodSecurity),
            "WebhookDown! ReplacementRefused!",
        ),
    ] {
        let mut snapshot = guarded(&[], "CREATE pods", changes.clone());
        let [probe] = probes(&snapshot).try_into().unwrap();
        let case = format!("{changes} {by:?}");
        snapshot.add_answer(
            probe,
            by.map(|by| Rejection {
                by,
                message: String::new(),
                is_of_a_copy: false,
            }),
        );
        assert_eq!(verdicts(&snapshot), expected, "{case}");
    }
}

#[test]
fn other_requests_are_rehearsed_only_if_intercepted_and_an_eviction_never() {
    use Request::*;
    let asked = |request| {
        Vec::from_iter(
            probes(&guarded(&[], request, json!({})))
                .iter()
                .map(|it| it.request),
        )
    };
    assert_eq!(asked("* ingresses"), [Creation]);
    assert_eq!(
        asked("* */*"),
        [Creation, Cordon, Binding, Status, Deletion, Update, Cordon]
    );
}
