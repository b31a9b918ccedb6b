use serde_json::{Value, from_value, json};

use super::*;
use crate::{Labels, class::Basis, eligibility::Terms, remedies::Reader};

/// A budget of `minAvailable: desired` that allows nothing. Each of `changes` is a JSON pointer and its new value.
fn budget(desired: i32, expected: i32, changes: &[(&str, Value)]) -> Budget {
    let mut budget = json!({
        "metadata": {"name": "b", "namespace": "n", "generation": 1, "ownerReferences": []},
        "spec": {"selector": {}, "minAvailable": desired},
        "status": {
            "observedGeneration": 1, "disruptionsAllowed": 0, "conditions": [],
            "currentHealthy": desired, "desiredHealthy": desired, "expectedPods": expected,
        },
    });
    for (pointer, value) in changes {
        *budget.pointer_mut(pointer).unwrap() = value.clone();
    }
    Budget::new(&from_value(budget).unwrap()).unwrap()
}

fn never() -> Budget {
    budget(1, 1, &[])
}

fn spent() -> Budget {
    budget(2, 3, &[])
}

/// As the disruption controller leaves a budget that it has never been able to work out.
fn failed() -> Budget {
    let condition = json!([{
        "type": "DisruptionAllowed", "status": "False", "reason": "SyncFailed", "message": "no scale",
        "lastTransitionTime": "2026-06-01T00:00:00Z",
    }]);
    budget(
        0,
        0,
        &[
            ("/status/conditions", condition),
            ("/status/observedGeneration", json!(0)),
        ],
    )
}

fn owned_by(api_version: &str) -> Budget {
    let owners = json!([{"apiVersion": api_version, "kind": "Owner", "name": "x", "uid": "1"}]);
    budget(1, 1, &[("/metadata/ownerReferences", owners)])
}

fn object(kind: &str, name: &str) -> ObjectRef {
    ObjectRef::new(kind, "n", name)
}

#[test]
fn each_refusal_has_one_cause() {
    use Down::{Broken, Ended, Gated, NotReplaced, Stuck, Unschedulable};
    use Refusal::*;
    let edited = budget(1, 1, &[("/metadata/generation", json!(2))]);
    let cases: [(_, _, _, &[Down], _); _] = [
        (
            "as many as it needs",
            never(),
            false,
            &[Broken],
            (NeverAllows, None),
        ),
        ("an operator's pod", never(), true, &[], (Operator, None)),
        (
            "an operator's budget",
            owned_by("ceph.rook.io/v1"),
            false,
            &[],
            (Operator, None),
        ),
        (
            "a Deployment's budget",
            owned_by("apps/v1"),
            false,
            &[],
            (NeverAllows, None),
        ),
        (
            "its first sync failed",
            failed(),
            false,
            &[],
            (NeverAllows, None),
        ),
        (
            "the same, under an operator",
            failed(),
            true,
            &[],
            (NeverAllows, None),
        ),
        (
            "just edited",
            edited,
            false,
            &[Broken],
            (NotProcessed, None),
        ),
        (
            "no room",
            spent(),
            true,
            &[Broken, Unschedulable],
            (NoRoom, Some(1)),
        ),
        (
            "broken",
            spent(),
            false,
            &[NotReplaced, Broken, Broken],
            (BrokenPods, Some(1)),
        ),
        (
            "bare pods",
            spent(),
            false,
            &[NotReplaced],
            (NeverAllows, None),
        ),
        (
            "a finished pod",
            budget(1, 2, &[]),
            false,
            &[Ended],
            (NeverAllows, None),
        ),
        (
            "a finished pod, and one on its way",
            budget(1, 3, &[]),
            false,
            &[Ended],
            (Spent, None),
        ),
        (
            "a gate",
            spent(),
            false,
            &[Broken, Gated],
            (GatedPod, Some(1)),
        ),
        ("stuck", spent(), false, &[Stuck], (StuckPod, Some(0))),
        ("on their way", spent(), false, &[], (Spent, None)),
    ];
    for (name, budget, has_operator, down, expected) in cases {
        let down = down.iter().copied().enumerate();
        assert_eq!(diagnose(&budget, has_operator, down), expected, "{name}");
    }
}

/// A Deployment of one replica, with `changes` laid over its spec.
fn terms(changes: &Value) -> Terms {
    let mut spec = json!({"selector": {"matchLabels": {"app": "web"}}, "template": {}});
    for (key, value) in changes.as_object().unwrap() {
        spec[key] = value.clone();
    }
    Terms::of(&from_value(json!({"metadata": {"name": "web"}, "spec": spec})).unwrap())
}

fn leaver<'a>(kind: &str, labels: &'a Labels, terms: &'a Terms) -> Leaver<'a> {
    Leaver {
        pod: object("Pod", "web-0"),
        labels,
        workload: Some(object(kind, "web")),
        has_operator: false,
        terms: (kind == "Deployment").then_some(terms),
        may_add_replica: true,
        autoscaler: None,
        rule_namespace: None,
    }
}

/// The one Ready pod on its Node.
fn held<'a>(leaver: Leaver<'a>, budget: &'a Budget) -> Held<'a> {
    let mut leaving = Leaving::default();
    leaving.add(true, leaver.workload.as_ref());
    Held {
        surge_switch: leaver.workload.clone().filter(|_| leaver.terms.is_some()),
        leaver,
        is_ready: true,
        dead_node: None,
        budget,
        overlapping: &[],
        healthy: budget.healthy,
        is_countable: true,
        leaving,
        blamed: vec![object("Pod", "peer")],
        quote: None,
        has_room: true,
        admitting: Vec::new(),
    }
}

#[track_caller]
fn assert_offers(name: &str, remedies: &[Remedy], expected: &[&str]) {
    let text = Reader::AtWorkloadCluster.offer(remedies);
    assert_eq!(remedies.len(), expected.len(), "{name}: {text}");
    for (remedy, words) in text.split(" Or: ").zip(expected) {
        assert!(remedy.contains(words), "{name}: {remedy}");
    }
}

const SURGE: &str = "one extra pod for a moment: `kubectl annotate deployment web";
const SCALE: &str = "for 2 in all: `kubectl scale deployment web -n n --replicas=2`";
const ONE_DOWN: &str = r#"{"spec":{"maxUnavailable":1,"minAvailable":null}}"#;

#[test]
fn each_cause_has_the_remedies_that_cure_it() {
    use Refusal::*;
    type Change = fn(&mut Held);
    let plain: Change = |_| {};
    let percentage = budget(1, 1, &[("/spec/minAvailable", json!("100%"))]);
    let two_leave: Change = |it| it.leaving.add(true, it.leaver.workload.as_ref());
    let (to_none, to_one) = (r#""minAvailable":0"#, r#""minAvailable":1"#);
    let cases: [(_, _, _, Change, &[&str]); _] = [
        (
            "one replica",
            never(),
            NeverAllows,
            plain,
            &[SURGE, SCALE, ONE_DOWN],
        ),
        (
            "its own volume",
            never(),
            NeverAllows,
            |it| (it.surge_switch, it.leaver.may_add_replica) = (None, false),
            &[ONE_DOWN],
        ),
        (
            "a percentage",
            percentage,
            NeverAllows,
            plain,
            &[SURGE, ONE_DOWN],
        ),
        (
            "shared with other workloads",
            budget(4, 4, &[]),
            NeverAllows,
            plain,
            &[SURGE, SCALE, ONE_DOWN],
        ),
        (
            "it needs many more",
            budget(4, 1, &[]),
            NeverAllows,
            |it| (it.healthy, it.surge_switch) = (1, None),
            &[ONE_DOWN],
        ),
        (
            "no room",
            never(),
            NeverAllows,
            |it| it.has_room = false,
            &["down to 0 Ready until new ones can run"],
        ),
        (
            "a finished pod",
            budget(1, 2, &[]),
            NeverAllows,
            plain,
            &[SURGE, SCALE, to_none],
        ),
        (
            "shared with a Job",
            budget(2, 2, &[]),
            NeverAllows,
            |it| it.is_countable = false,
            &[SURGE, SCALE, to_one],
        ),
        (
            "it is down",
            never(),
            NeverAllows,
            |it| (it.is_ready, it.surge_switch) = (false, None),
            &["AlwaysAllow"],
        ),
        (
            "two bare pods too",
            budget(5, 5, &[]),
            NeverAllows,
            |it| (0..2).for_each(|_| it.leaving.add(true, None)),
            &[SURGE, SCALE, r#""minAvailable":2"#],
        ),
        (
            "a Job that may not come back",
            budget(3, 3, &[]),
            NeverAllows,
            |it| it.leaving.add(true, Some(&object("Job", "batch"))),
            &[SURGE, SCALE, to_one],
        ),
        (
            "no count",
            failed(),
            NeverAllows,
            |it| (it.healthy, it.surge_switch) = (5, None),
            &[r#""minAvailable":4"#],
        ),
        (
            "no count, and an operator",
            failed(),
            NeverAllows,
            |it| (it.leaver.has_operator, it.surge_switch) = (true, None),
            &["minAvailable", "lose data"],
        ),
        (
            "a broken peer",
            spent(),
            BrokenPods,
            plain,
            &[SURGE, "describe pod peer", to_one],
        ),
        (
            "broken itself",
            spent(),
            BrokenPods,
            |it| (it.is_ready, it.surge_switch) = (false, None),
            &["AlwaysAllow", "describe pod peer"],
        ),
        (
            "a dead Node",
            spent(),
            BrokenPods,
            |it| (it.is_ready, it.dead_node, it.surge_switch) = (false, Some("a"), None),
            &["AlwaysAllow"],
        ),
        (
            "a replacement has no room",
            spent(),
            NoRoom,
            two_leave,
            &["Add a Node", to_none],
        ),
        (
            "a replacement is refused",
            spent(),
            ReplacementRefused,
            plain,
            &["Change or restore", to_one],
        ),
        ("a gate", spent(), GatedPod, plain, &["lifts it", to_one]),
        (
            "an operator",
            never(),
            Operator,
            |it| it.surge_switch = None,
            &["Wait."],
        ),
        (
            "missing pods",
            spent(),
            MissingPods,
            |it| it.surge_switch = None,
            &["get events -n n", to_one],
        ),
    ];
    let (labels, terms) = (Labels::new(), terms(&json!({})));
    for (name, budget, refusal, change, expected) in cases {
        let mut held = held(leaver("Deployment", &labels, &terms), &budget);
        change(&mut held);
        assert_offers(name, &held.verdict(refusal).remedies, expected);
    }
}

#[test]
fn no_remedy_doubles_what_must_run_once() {
    let host_port = json!({"spec": {"containers": [{"name": "a", "ports": [{"containerPort": 80, "hostPort": 80}]}]}});
    for (kind, spec) in [
        ("Deployment", json!({"strategy": {"type": "Recreate"}})),
        (
            "Deployment",
            json!({"strategy": {"rollingUpdate": {"maxSurge": 0}}}),
        ),
        ("Deployment", json!({"template": host_port})),
        ("StatefulSet", json!({})),
    ] {
        let (name, labels, terms, budget) = (
            format!("{kind} {spec}"),
            Labels::new(),
            terms(&spec),
            never(),
        );
        let leaver = leaver(kind, &labels, &terms);
        assert_offers(
            &name,
            &leaver.keep_one_running(1, 1, None, true),
            &["Plan for the downtime"],
        );
        assert_offers(
            &name,
            &held(leaver, &budget).verdict(Refusal::NeverAllows).remedies,
            &[ONE_DOWN],
        );
    }
}

#[test]
fn a_remedy_names_the_rollout_and_outlives_its_hash() {
    let labels = from_value(json!({"app": "web", "rollouts-pod-template-hash": "abc"})).unwrap();
    let (terms, budget) = (terms(&json!({})), never());
    let leaver = Leaver {
        workload: Some(object("ReplicaSet", "web-abc")),
        ..leaver("ReplicaSet", &labels, &terms)
    };
    let add = "add a replica to Rollout n/web.";
    assert_offers(
        "single",
        &leaver.keep_one_running(1, 1, None, true),
        &[add, "Plan"],
    );
    let pace = "create poddisruptionbudget web -n n --selector=app=web --max";
    assert_offers(
        "together",
        &leaver.keep_one_running(2, 2, None, true),
        &[pace, "Plan"],
    );
    assert_offers(
        "held",
        &held(leaver, &budget).verdict(Refusal::NeverAllows).remedies,
        &[ONE_DOWN, add],
    );
}

#[test]
fn a_pod_that_stays_is_first_offered_what_restarts_nothing() {
    let (labels, terms) = (
        from_value(json!({"app": "web", "pod-template-hash": "a"})).unwrap(),
        terms(&json!({})),
    );
    let plain = leaver("Deployment", &labels, &terms);
    let in_cluster = Leaver {
        rule_namespace: Some("fleet"),
        ..plain.clone()
    };
    assert_offers(
        "a Cluster",
        &in_cluster.skip(),
        &[
            r#""selector":{"matchLabels":{"app":"web"}}"#,
            "restarts",
            "nodeName",
        ],
    );
    assert_offers(
        "no Cluster",
        &plain.skip(),
        &["label pods -n n -l app=web ", "restarts", "nodeName"],
    );
    let none = Labels::new();
    assert_offers(
        "no labels",
        &leaver("ReplicaSet", &none, &terms).skip(),
        &["nodeName"],
    );
    assert_offers(
        "it completes",
        &plain.stop_waiting(&Basis::Label, false),
        &["Wait", "delete pod"],
    );
    assert_offers(
        "it never does",
        &plain.stop_waiting(&Basis::Label, true),
        &["restarts"],
    );
}

#[test]
fn a_held_pod_that_would_come_back_is_first_skipped() {
    let labels = from_value(json!({"app": "web"})).unwrap();
    let terms = terms(&json!({"template": {"spec": {"nodeName": "a", "containers": []}}}));
    let budget = never();
    let verdict =
        held(leaver("Deployment", &labels, &terms), &budget).verdict(Refusal::NeverAllows);
    assert_offers("nodeName", &verdict.remedies, &["drain=skip", ONE_DOWN]);
}

#[test]
fn of_several_budgets_the_widest_stays_and_is_loosened_if_it_must_be() {
    let named = |name, desired, pods| {
        let changes = [
            ("/metadata/name", json!(name)),
            ("/status/currentHealthy", json!(pods)),
        ];
        budget(desired, pods, &changes)
    };
    let (labels, terms) = (Labels::new(), terms(&json!({})));
    let deletion = "`kubectl delete poddisruptionbudget c a -n n`";
    let patch = r#"{"spec":{"maxUnavailable":null,"minAvailable":4}}"#;
    let loosening: &str =
        &format!("`kubectl patch poddisruptionbudget b -n n --type merge -p '{patch}'`");
    for (desired, expected) in [(4, &[deletion][..]), (5, &[loosening, deletion])] {
        let budgets = [named("a", 1, 2), named("c", 1, 5), named("b", desired, 5)];
        let mut sorted = Vec::from_iter(&budgets);
        sort_to_keep(&mut sorted);
        let held = Held {
            overlapping: &sorted[1..],
            ..held(leaver("Deployment", &labels, &terms), sorted[0])
        };
        assert_eq!(
            held.verdict(Refusal::SeveralBudgets).remedies[0].commands(),
            expected
        );
    }
}
