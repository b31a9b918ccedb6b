use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, from_value, json};

use super::*;

fn labels() -> Labels {
    from_value(json!({"name": "web", "instance": "prod", "tier": "front", HASH_LABEL: "abc"}))
        .unwrap()
}

fn route(spec: Value) -> Route {
    Route::of(
        &from_value(json!({"metadata": {"namespace": "shop", "name": "s"}, "spec": spec})).unwrap(),
    )
    .unwrap()
}

fn helm_service() -> Route {
    route(
        json!({"selector": {"name": "web", "instance": "prod"}, "ports": [{"port": 80, "targetPort": "http"}]}),
    )
}

/// The labels that come off, or the reason.
fn outcome(routes: &[Route], budgets: &[Value], rules: &[LabelRule]) -> String {
    let budget = |selector| {
        let object =
            json!({"metadata": {"namespace": "shop", "name": "b"}, "spec": {"selector": selector}});
        Budget::new(&from_value(object).unwrap()).unwrap()
    };
    let (labels, budgets) = (labels(), Vec::from_iter(budgets.iter().map(budget)));
    let rules = LabelRule::in_namespace(rules, "shop", [("team".into(), "a".into())].into());
    let exposed = Exposed::find(&labels, &[], routes, DEFAULT_WAIT).unwrap();
    let removed = exposed
        .check()
        .and_then(|()| exposed.labels_to_remove(&Vec::from_iter(&budgets), &rules));
    removed.map_or_else(|why| why, |it| Vec::from_iter(it.into_keys()).join(","))
}

#[test]
fn the_fewest_labels_come_off_that_leave_every_service_and_enter_no_budget() {
    let by_tier = || route(json!({"selector": {"tier": "front"}}));
    let absent = |key| json!({"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]});
    let selects = "PodDisruptionBudget shop/b would select it without its labels";
    let local = "Service shop/s has the traffic policy Local";
    for (routes, budgets, expected) in [
        (vec![helm_service()], vec![], "instance"),
        (vec![helm_service(), by_tier()], vec![], "instance,tier"),
        (
            vec![helm_service()],
            vec![json!({"matchLabels": {"name": "web"}})],
            "name",
        ),
        (
            vec![by_tier()],
            vec![json!({"matchLabels": {"name": "web"}})],
            "name,tier",
        ),
        (vec![helm_service()], vec![absent("instance")], "name"),
        (vec![by_tier()], vec![absent("tier")], selects),
        (vec![by_tier()], vec![json!({})], selects),
        (
            vec![route(
                json!({"selector": {"name": "web"}, "externalTrafficPolicy": "Local"}),
            )],
            vec![],
            local,
        ),
        (
            vec![route(
                json!({"selector": {"name": "web"}, "internalTrafficPolicy": "Local"}),
            )],
            vec![],
            local,
        ),
    ] {
        assert_eq!(
            outcome(&routes, &budgets, &[]),
            expected,
            "{routes:?} {budgets:?}"
        );
    }
}

#[test]
fn a_network_policy_keeps_the_labels_that_it_goes_by() {
    let both = json!({"matchLabels": {"name": "web", "instance": "prod"}});
    let peer = |namespaces: Value| json!({"egress": [{"to": [{"podSelector": both, "namespaceSelector": namespaces}]}]});
    let noticed = "may treat it differently";
    for (namespace, spec, expected) in [
        ("shop", json!({"podSelector": {}}), "instance"),
        (
            "shop",
            json!({"podSelector": {"matchLabels": {"instance": "prod"}}}),
            "name",
        ),
        ("shop", json!({"podSelector": both}), noticed),
        ("shop", peer(Value::Null), noticed),
        ("other", json!({"podSelector": both}), "instance"),
        ("other", peer(Value::Null), "instance"),
        ("other", peer(json!({})), noticed),
        (
            "other",
            peer(json!({"matchLabels": {"team": "a"}})),
            noticed,
        ),
        (
            "other",
            peer(json!({"matchLabels": {"team": "b"}})),
            "instance",
        ),
    ] {
        let policy =
            from_value(json!({"metadata": {"namespace": namespace, "name": "p"}, "spec": spec}))
                .unwrap();
        let found = outcome(
            &[helm_service()],
            &[],
            &LabelRule::of_network_policy(&policy),
        );
        assert!(
            found == expected || (expected == noticed && found.contains(noticed)),
            "{spec}: {found}"
        );
    }
}

#[test]
fn the_selectors_of_custom_policies_are_found_however_they_are_spelt() {
    let from = |labels| json!({"ingress": [{"fromEndpoints": [{"matchLabels": labels}]}]});
    for (content, is_noticed) in [
        (
            json!({"spec": {"endpointSelector": {"matchLabels": {"any:name": "web"}}}}),
            true,
        ),
        (
            json!({"specs": [from(json!({"k8s:name": "web", "k8s:io.kubernetes.pod.namespace": "shop"}))]}),
            true,
        ),
        (json!({"spec": from(json!({"name": "db"}))}), false),
        (json!({"spec": {"selector": "name == 'web'"}}), true),
        (
            json!({"spec": {"egress": [{"destination": {"notSelector": "has(name)"}}]}}),
            true,
        ),
        (json!({"spec": {"selector": "name starts with 'w'"}}), true),
        (
            json!({"spec": {"selector": "name in {'db', 'webhook'}"}}),
            false,
        ),
        (
            json!({"spec": {"namespaceSelector": "name == 'web'"}}),
            false,
        ),
        (
            json!({"spec": {"workloadSelector": {"labels": {"name": "web"}}}}),
            true,
        ),
        (
            json!({"spec": {"podSelector": {"matchExpressions": [{"key": "name", "operator": "NotIn", "values": ["web"]}]}}}),
            true,
        ),
    ] {
        let rules = LabelRule::of_custom_policy(&ObjectRef::named("Policy", "p"), &content);
        let found = outcome(&[route(json!({"selector": {"name": "web"}}))], &[], &rules);
        assert_eq!(found != "name", is_noticed, "{content}: {found}");
    }
}

#[test]
fn a_webhook_counts_only_if_it_is_asked_about_the_pods_eviction() {
    for (resource, team, is_noticed) in [
        ("pods/eviction", "a", true),
        ("*/*", "a", true),
        ("pods", "a", false),
        ("*/*", "b", false),
    ] {
        let rule = json!({"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": [resource]});
        let namespaces = from_value(json!({"matchLabels": {"team": team}})).unwrap();
        let object = ObjectRef::named("ValidatingWebhookConfiguration", "w");
        let rule = LabelRule::of_webhook(
            &object,
            &[from_value(rule).unwrap()],
            Some(&namespaces),
            None,
        );
        assert_eq!(
            outcome(&[helm_service()], &[], rule.as_slice()) != "instance",
            is_noticed,
            "{resource} {team}"
        );
    }
}

#[test]
fn only_a_lasting_hook_of_each_container_that_serves_counts_and_the_others_are_patched() {
    let container = |name: &str, port: Option<i32>, sleep: Option<u64>| Container {
        name: name.to_owned(),
        ports: port.into_iter().map(IntOrString::Int).collect(),
        pre_stop: sleep.map(Duration::from_secs),
    };
    let labels = labels();
    // The ports of the Service, the port and the sleep of `app`, the sleep of `proxy` on 9100, the wait, and the patch.
    for (ports, port, sleep, proxy_sleep, wait, expected) in [
        (&[80][..], Some(80), Some(1), None, 3, None),
        (&[80], Some(80), None, Some(5), 3, Some(("app", 3))),
        (&[80], None, Some(5), None, 3, None),
        (&[80, 9100], None, None, Some(5), 3, Some(("app", 3))),
        (&[80, 9100], None, Some(5), None, 0, Some(("proxy", 3))),
        (&[80], Some(80), Some(5), None, 45, Some(("app", 45))),
    ] {
        let routes = [route(
            json!({"selector": {"name": "web"}, "ports": Vec::from_iter(ports.iter().map(|it| json!({"port": it})))}),
        )];
        let containers = [
            container("proxy", Some(9100), proxy_sleep),
            container("app", port, sleep),
        ];
        let exposed = Exposed::find(&labels, &containers, &routes, Duration::from_secs(wait));
        let remedy = exposed.map(|it| {
            it.remedy(
                Some(&ObjectRef::new("Deployment", "shop", "web")),
                Duration::from_secs(30),
            )
        });
        match (remedy, expected) {
            (Ok(Remedy::AddPreStop(patch)), Some((name, sleep))) => assert_eq!(
                (patch.containers, patch.sleep),
                (vec![name.to_owned()], sleep)
            ),
            (Err(why), None) => assert_eq!(why, "it has a preStop hook"),
            other => panic!("{other:?} for {containers:?}"),
        }
    }
}
