use serde_json::{Value, from_value, json};

use super::*;
use crate::remedies::Reader;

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
    use Down::{Broken, NotReplaced, Unschedulable};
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
        ("on their way", spent(), false, &[], (Spent, None)),
    ];
    for (name, budget, has_operator, down, expected) in cases {
        let down = down.iter().copied().enumerate();
        assert_eq!(diagnose(&budget, has_operator, down), expected, "{name}");
    }
}

#[test]
fn each_cause_has_the_remedies_that_cure_it() {
    use Refusal::*;
    type Change = fn(&mut Held);
    let surge: Change = |it| it.surge_switch = it.workload.clone();
    let plain: Change = |_| {};
    let percentage = budget(1, 1, &[("/spec/minAvailable", json!("100%"))]);
    let scale = "scale deployment web -n n --replicas=2";
    let loosen = r#""maxUnavailable":1"#;
    let cases: [(_, _, _, Change, &[&str]); _] = [
        ("one replica", never(), NeverAllows, plain, &[scale, loosen]),
        (
            "it can surge",
            never(),
            NeverAllows,
            surge,
            &["when-blocked", scale, loosen],
        ),
        (
            "it must run alone",
            never(),
            NeverAllows,
            |it| it.may_add_replica = false,
            &[loosen],
        ),
        ("a percentage", percentage, NeverAllows, plain, &[loosen]),
        (
            "it is down",
            never(),
            NeverAllows,
            |it| it.is_ready = false,
            &["AlwaysAllow"],
        ),
        (
            "bare pods",
            budget(3, 3, &[]),
            NeverAllows,
            |it| it.workload = None,
            &[r#""minAvailable":2"#],
        ),
        (
            "no count",
            failed(),
            NeverAllows,
            |it| it.healthy = 5,
            &[r#""minAvailable":4"#],
        ),
        (
            "no count, and an operator",
            failed(),
            NeverAllows,
            |it| it.has_operator = true,
            &["minAvailable", "lose data"],
        ),
        (
            "a broken peer",
            spent(),
            BrokenPods,
            surge,
            &["when-blocked", "describe pod peer"],
        ),
        (
            "broken itself",
            spent(),
            BrokenPods,
            |it| it.is_ready = false,
            &["AlwaysAllow", "describe pod peer"],
        ),
        (
            "a dead Node",
            spent(),
            BrokenPods,
            |it| (it.is_ready, it.dead_node) = (false, Some("a")),
            &["AlwaysAllow"],
        ),
        ("no room", spent(), NoRoom, surge, &["Add a Node"]),
        ("an operator", never(), Operator, plain, &["Wait."]),
        (
            "missing pods",
            spent(),
            Spent.at_rest(),
            plain,
            &["get events -n n"],
        ),
    ];
    for (name, budget, refusal, change, expected) in cases {
        let mut held = Held {
            budget: &budget,
            healthy: budget.healthy,
            blamed: vec![object("Pod", "peer")],
            quote: None,
            workload: Some(object("Deployment", "web")),
            has_operator: false,
            is_ready: true,
            dead_node: None,
            surge_switch: None,
            may_add_replica: true,
            autoscaler: None,
        };
        change(&mut held);
        let remedies = held.verdict(refusal).remedies;
        assert_eq!(remedies.len(), expected.len(), "{name}: {remedies:?}");
        for (remedy, words) in remedies.into_iter().zip(expected) {
            let text = Reader::AtWorkloadCluster.offer(&[remedy]);
            assert!(text.contains(words), "{name}: {text}");
        }
    }
}

#[test]
fn of_several_budgets_the_widest_stays() {
    let named = |name, pods| budget(1, pods, &[("/metadata/name", json!(name))]);
    let budgets = [named("a", 2), named("c", 5), named("b", 5)];
    let verdict = Verdict::of_overlap(budgets.iter().collect());
    let expected = "`kubectl delete poddisruptionbudget c a -n n`";
    assert_eq!(verdict.remedies[0].command().unwrap(), expected);
}
