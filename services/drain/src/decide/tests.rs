//! Decisions over time, for one pod.

use std::time::Duration;

use offramp::BlockerReason;
use serde_json::{Value, from_value, json};

use super::*;
use crate::explain::Explainer;
use crate::peers::Peers;
use crate::reply::{Reply, ReplyKind};

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_000_000 + seconds).unwrap()
}

fn node(ready: &str) -> Arc<k8s_openapi::api::core::v1::Node> {
    let status = json!({"conditions": [{"type": "Ready", "status": ready}]});
    Arc::new(from_value(json!({"spec": {"unschedulable": true}, "status": status})).unwrap())
}

/// One Ready pod, whose controller has the API version `owner`, under a budget with `status` if that is not null.
fn snapshot(owner: &str, status: Value) -> Snapshot {
    let owners =
        json!([{"apiVersion": owner, "kind": "Set", "name": "o", "uid": "o", "controller": true}]);
    let pod = json!({
        "metadata": {"name": "p", "uid": "u", "ownerReferences": owners},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    });
    let budget = json!({"metadata": {"name": "b"}, "spec": {"selector": {}}, "status": status});
    Snapshot {
        node: node("True"),
        pods: vec![Arc::new(from_value(pod).unwrap())],
        budgets: Vec::from_iter(
            Budget::new(&from_value(budget).unwrap()).filter(|_| !status.is_null()),
        ),
        ..Snapshot::default()
    }
}

/// The status of a budget over three pods that has `healthy` of them and needs them all. With 3 it can never allow an
/// eviction, and with 2 it is only spent for now.
fn needs(healthy: i32) -> Value {
    json!({"disruptionsAllowed": 0, "currentHealthy": healthy, "desiredHealthy": healthy, "expectedPods": 3})
}

/// The requests of the first minute, each answered at once with `reply`.
fn requests(snapshot: &Snapshot, policy: &Policy, reply: ReplyKind) -> Vec<(i64, RemovalMethod)> {
    let mut memory = Memory::starting(at(0));
    let mut sent = Vec::new();
    for second in 0..60 {
        for removal in decide(snapshot, policy, &memory, at(second)).removals {
            memory.answered(&removal, Some(Reply::new(reply, "")), at(second));
            sent.push((second, removal.method));
        }
    }
    sent
}

fn times(requests: Vec<(i64, RemovalMethod)>) -> Vec<i64> {
    requests.into_iter().map(|(second, _)| second).collect()
}

#[test]
fn a_held_pod_is_asked_for_every_twenty_seconds() {
    let asked = |status| {
        times(requests(
            &snapshot("apps/v1", status),
            &Policy::default(),
            ReplyKind::HeldByBudget,
        ))
    };
    assert_eq!(asked(needs(3)), [0, 20, 40]);
    assert_eq!(asked(needs(2)), [18, 38, 58]);
}

#[test]
fn a_request_is_repeated_until_the_watch_shows_the_pod_leaving() {
    for reply in [ReplyKind::Accepted, ReplyKind::NotThere] {
        let sent = times(requests(
            &snapshot("apps/v1", Value::Null),
            &Policy::default(),
            reply,
        ));
        assert_eq!(sent[..3], [0, 5, 10]);
    }
}

#[test]
fn a_hard_deadline_waits_for_an_answer_to_its_request() {
    let policy = Policy {
        override_after: Some(Duration::from_secs(5)),
        ..Policy::default()
    };
    let held = snapshot("apps/v1", needs(2));
    let answered = requests(&held, &policy, ReplyKind::HeldByBudget);
    assert_eq!(
        answered[..2],
        [
            (0, RemovalMethod::Evicted),
            (1, RemovalMethod::BudgetOverridden)
        ]
    );
    for reply in [ReplyKind::Unanswered, ReplyKind::NotHeard] {
        let unanswered = requests(&held, &policy, reply);
        assert!(
            unanswered.len() > 2
                && unanswered
                    .iter()
                    .all(|(_, method)| *method == RemovalMethod::Evicted)
        );
    }
}

#[test]
fn stalled_time_uses_up_no_hard_deadline() {
    let policy = Policy {
        override_after: Some(Duration::from_secs(100)),
        ..Policy::default()
    };
    let held = snapshot("apps/v1", needs(3));
    let mut memory = Memory::starting(at(0));
    let signal = &decide(&held, &policy, &memory, at(0)).removals[0];
    memory.answered(signal, Some(Reply::new(ReplyKind::HeldByBudget, "")), at(0));
    let method = |memory: &Memory| decide(&held, &policy, memory, at(90)).removals[0].method;
    assert_eq!(method(&memory), RemovalMethod::BudgetOverridden);
    memory.stalled_time = Duration::from_secs(40);
    assert_eq!(method(&memory), RemovalMethod::Evicted);
}

#[test]
fn only_a_node_that_stays_unknown_costs_its_pods_their_grace() {
    let flapping = Snapshot {
        node: node("Unknown"),
        ..snapshot("apps/v1", Value::Null)
    };
    let mut memory = Memory::starting(at(0));
    memory.saw_node(&node("True"), at(0));
    memory.saw_node(&flapping.node, at(5));
    let grace =
        |second| decide(&flapping, &Policy::default(), &memory, at(second)).removals[0].grace;
    assert_eq!((grace(14), grace(15)), (None, Some(1)));

    memory.start = at(6);
    assert_eq!(
        decide(&flapping, &Policy::default(), &memory, at(6)).removals[0].grace,
        Some(1)
    );
}

#[test]
fn a_used_up_timeout_leaves_the_pods_and_says_so() {
    let policy = Policy {
        drain_timeout: Some(Duration::from_secs(30)),
        ..Policy::default()
    };
    let held = snapshot("apps/v1", needs(3));
    let mut memory = Memory::starting(at(0));
    assert_eq!(
        decide(&held, &policy, &memory, at(500)).stage,
        DrainStage::Evicting
    );
    memory.evicting_time = Duration::from_secs(30);
    let decision = decide(&held, &policy, &memory, at(500));
    assert_eq!(
        (
            decision.stage,
            decision.pods_timed_out,
            decision.pods_left.len()
        ),
        (DrainStage::Drained, true, 1)
    );
}

#[test]
fn an_operator_gets_five_minutes_before_a_person_is_needed() {
    let blocker = |owner, second| {
        let snapshot = &snapshot(owner, needs(3));
        let memory = &Memory::starting(at(0));
        let now = at(second);
        let decision = decide(snapshot, &Policy::default(), memory, now);
        let blocker = Explainer {
            snapshot,
            policy: &Policy::default(),
            memory,
            peers: &Peers::default(),
            now,
        }
        .waits(&decision.waits, &decision.remarks)
        .remove(0);
        (blocker.reason(), blocker.waiting_can_help)
    };
    assert_eq!(
        blocker("apps/v1", 0),
        (BlockerReason::BudgetNeverAllows, false)
    );
    assert_eq!(
        blocker("core.strimzi.io/v1beta2", 299),
        (BlockerReason::WaitingForOperator, true)
    );
    assert_eq!(
        blocker("core.strimzi.io/v1beta2", 300),
        (BlockerReason::WaitingForOperator, false)
    );
}

fn with_second_pod(mut snapshot: Snapshot) -> Snapshot {
    let mut second = (*snapshot.pods[0]).clone();
    second.metadata.name = Some("q".into());
    second.metadata.uid = Some("v".into());
    snapshot.pods.push(Arc::new(second));
    snapshot
}

#[test]
fn a_pod_that_is_refused_lets_another_have_the_budget() {
    let snapshot = with_second_pod(snapshot(
        "apps/v1",
        json!({"disruptionsAllowed": 1, "currentHealthy": 3, "desiredHealthy": 2, "expectedPods": 3}),
    ));
    let mut memory = Memory::starting(at(0));
    let mut asked = Vec::new();
    for second in [0, 30, 60] {
        for removal in decide(&snapshot, &Policy::default(), &memory, at(second)).removals {
            memory.answered(
                &removal,
                Some(Reply::new(ReplyKind::NotNow, "")),
                at(second),
            );
            asked.push(removal.pod.name_any());
        }
    }
    assert_eq!(asked, ["p", "q", "p"]);
}

#[test]
fn only_a_pod_that_was_seen_to_arrive_after_the_cordon_is_left_as_returned() {
    let mut before = snapshot("apps/v1", Value::Null);
    // By the cluster's clock, every pod is newer than the drain.
    Arc::make_mut(&mut before.pods[0])
        .metadata
        .creation_timestamp = from_value(json!(at(100))).unwrap();
    let mut memory = Memory::starting(at(0));
    memory
        .returns
        .insert(pod::workload(&before.pods[0]).unwrap().to_string(), 2);
    memory.saw_pods(&before.node, &before.pods, |_| false);
    let policy = Policy {
        leave_returning_pods: true,
        ..Policy::default()
    };
    let decision = decide(&with_second_pod(before), &policy, &memory, at(1));
    assert_eq!(
        (decision.pods_remaining, decision.pods_left[0].name.as_str()),
        (1, "q")
    );
}

#[test]
fn a_pod_that_loses_its_owner_while_its_eviction_is_under_way_needs_no_consent() {
    let mut snapshot = snapshot("apps/v1", Value::Null);
    let mut memory = Memory::starting(at(0));
    let first = decide(&snapshot, &Policy::default(), &memory, at(0));
    memory.sent(&first.removals[0], at(0));
    Arc::make_mut(&mut snapshot.pods[0])
        .metadata
        .owner_references = None;
    let second = decide(&snapshot, &Policy::default(), &memory, at(0));
    assert!(matches!(second.waits[..], [(_, Wait::Request)]));
}
