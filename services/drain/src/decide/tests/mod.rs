//! Decisions over time, for one pod.

mod patience;
mod properties;

use std::time::Duration;

use offramp::BlockerReason;
use offramp::drain::v1::Checkpoint;
use serde_json::{Value, from_value, json};

use super::*;
use crate::explain::Explainer;
use crate::read::Peers;

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_000_000 + seconds).unwrap()
}

/// The memory of a drain that has worked on pods from second 0 until `second`.
fn after_working(second: i64) -> Memory {
    let mut memory = Memory::starting(at(0));
    memory.evicting_time = time::elapsed(at(0), at(second));
    memory
}

fn node(ready: &str) -> Arc<k8s_openapi::api::core::v1::Node> {
    let status = json!({"conditions": [{"type": "Ready", "status": ready}]});
    Arc::new(from_value(json!({"spec": {"unschedulable": true}, "status": status})).unwrap())
}

/// One Ready pod, whose controller has the API version `owner`, under a budget with `status` if that is not null.
fn observation(owner: &str, status: Value) -> Observation {
    let owners =
        json!([{"apiVersion": owner, "kind": "Set", "name": "o", "uid": "o", "controller": true}]);
    let pod = json!({
        "metadata": {"name": "p", "uid": "u", "ownerReferences": owners},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    });
    let budget = json!({"metadata": {"name": "b"}, "spec": {"selector": {}}, "status": status});
    Observation {
        node: node("True"),
        pods: vec![Arc::new(from_value(pod).unwrap())],
        budgets: Vec::from_iter(
            Budget::new(&from_value(budget).unwrap()).filter(|_| !status.is_null()),
        ),
        ..Observation::default()
    }
}

/// The status of a budget over three pods that has `healthy` of them and needs them all. With 3 it can never allow an
/// eviction, and with 2 it is only spent for now.
fn needs(healthy: i32) -> Value {
    json!({"disruptionsAllowed": 0, "currentHealthy": healthy, "desiredHealthy": healthy, "expectedPods": 3})
}

/// The requests of the first minute, each answered at once with `reply`.
fn requests(
    observed: &Observation,
    policy: &Policy,
    reply: ReplyKind,
) -> Vec<(i64, RemovalMethod)> {
    let mut memory = Memory::starting(at(0));
    let mut sent = Vec::new();
    for second in 0..60 {
        memory.evicting_time = time::elapsed(at(0), at(second));
        for removal in decide(observed, policy, &memory, at(second)).removals {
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
            &observation("apps/v1", status),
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
            &observation("apps/v1", Value::Null),
            &Policy::default(),
            reply,
        ));
        assert_eq!(sent[..3], [0, 5, 10]);
    }
}

#[test]
fn a_pod_that_stops_last_is_waited_for_before_the_watch_shows_it_leaving_and_its_successor_is_left()
{
    let mut observed = observation("apps/v1", Value::Null);
    let pod = Arc::make_mut(&mut observed.pods[0]);
    pod.owner_references_mut()[0].kind = "DaemonSet".into();
    pod.annotations_mut()
        .insert(offramp_kinds::marks::STOP_LAST.into(), "true".into());
    let (policy, mut memory) = (Policy::default(), Memory::starting(at(0)));
    let eviction = decide(&observed, &policy, &memory, at(0))
        .removals
        .remove(0);
    memory.answered(&eviction, Some(Reply::new(ReplyKind::Accepted, "")), at(0));
    assert_eq!(
        decide(&observed, &policy, &memory, at(0)).stage,
        DrainStage::Evicting
    );

    Arc::make_mut(&mut observed.pods[0]).metadata.uid = Some("successor".into());
    assert_eq!(
        decide(&observed, &policy, &memory, at(1)).stage,
        DrainStage::Drained
    );
}

#[test]
fn a_hard_deadline_waits_for_an_answer_to_its_request() {
    let policy = Policy {
        override_after: Some(Duration::from_secs(5)),
        ..Policy::default()
    };
    let held = observation("apps/v1", needs(2));
    let answered = requests(&held, &policy, ReplyKind::HeldByBudget);
    assert_eq!(
        answered[..2],
        [
            (3, RemovalMethod::Evicted),
            (4, RemovalMethod::BudgetOverridden)
        ]
    );
    for reply in [ReplyKind::Unanswered, ReplyKind::ServerUnavailable] {
        let unanswered = requests(&held, &policy, reply);
        assert!(
            unanswered.len() > 2
                && unanswered
                    .iter()
                    .all(|(_, method)| *method == RemovalMethod::Evicted)
        );
    }
}

/// Resumes, at second 1000, a drain that began at second 0.
fn resumed(evicting: Option<u64>, stalled: u64) -> Memory {
    let checkpoint = Checkpoint {
        start_time: Some(time::to_proto(at(0))),
        evicting_time: evicting.map(|seconds| Duration::from_secs(seconds).into()),
        stalled_time: Some(Duration::from_secs(stalled).into()),
        ..Checkpoint::default()
    };
    Memory::resume(Some(checkpoint), at(1000)).unwrap()
}

#[test]
fn only_working_time_uses_up_a_hard_deadline() {
    let policy = Policy {
        override_after: Some(Duration::from_secs(100)),
        ..Policy::default()
    };
    let held = observation("apps/v1", needs(3));
    let (evicted, deleted) = (RemovalMethod::Evicted, RemovalMethod::BudgetOverridden);
    let cases = [
        ("the caller was away", Some(50), 0, evicted),
        ("it has worked for long enough", Some(90), 910, deleted),
        (
            "no working time is given, and it mostly stalled",
            None,
            950,
            evicted,
        ),
        (
            "no working time is given, and it stalled less",
            None,
            910,
            deleted,
        ),
    ];
    for (case, evicting, stalled, expected) in cases {
        let mut memory = resumed(evicting, stalled);
        memory.saw_pods(&held.node, &held.pods, |_| true, at(1000));
        let decision = decide(&held, &policy, &memory, at(1000));
        assert_eq!(decision.removals[0].method, expected, "{case}");
    }
}

#[test]
fn a_pod_that_came_before_the_drain_could_work_has_not_returned() {
    let mut observed = observation("apps/v1", Value::Null);
    Arc::make_mut(&mut observed.pods[0])
        .metadata
        .creation_timestamp = from_value(json!(at(500))).unwrap();
    for (evicting, has_returned) in [(0, false), (900, true)] {
        let decision = decide(
            &observed,
            &Policy::default(),
            &resumed(Some(evicting), 0),
            at(1000),
        );
        assert_eq!(decision.removals[0].returned_as.is_some(), has_returned);
    }
}

#[test]
fn only_a_node_that_stays_unknown_costs_its_pods_their_grace() {
    let flapping = Observation {
        node: node("Unknown"),
        ..observation("apps/v1", Value::Null)
    };
    let mut memory = Memory::starting(at(0));
    memory.saw_node(&node("True"), at(0));
    memory.saw_node(&flapping.node, at(5));
    let graces = |observed, memory: &Memory, second| -> Vec<_> {
        let removals = decide(observed, &Policy::default(), memory, at(second)).removals;
        removals.iter().map(|removal| removal.grace).collect()
    };
    assert_eq!(graces(&flapping, &memory, 6), [None]);
    assert_eq!(graces(&flapping, &memory, 304), [None]);
    assert_eq!(graces(&flapping, &memory, 305), [Some(1)]);

    // This drain began with the Node silent.
    memory.start = at(6);
    assert_eq!(graces(&flapping, &memory, 14), []);
    assert_eq!(graces(&flapping, &memory, 15), [Some(1)]);
    let back = observation("apps/v1", Value::Null);
    memory.saw_node(&back.node, at(9));
    assert_eq!(graces(&back, &memory, 15), [None]);
}

#[test]
fn a_running_grace_period_is_cut_only_after_five_minutes_of_silence_and_on_the_record() {
    let mut stopping = Observation {
        node: node("Unknown"),
        ..observation("apps/v1", Value::Null)
    };
    let metadata = &mut Arc::make_mut(&mut stopping.pods[0]).metadata;
    metadata.deletion_grace_period_seconds = Some(3600);
    metadata.deletion_timestamp = from_value(json!(at(3600))).unwrap();
    let mut memory = Memory::starting(at(0));
    memory.saw_node(&stopping.node, at(0));
    let announcing = |announced| Policy {
        announced: Some(announced),
        ..Policy::default()
    };

    let early = decide(&stopping, &announcing(Vec::new()), &memory, at(299));
    assert!(early.removals.is_empty() && early.to_force.is_empty());
    assert_eq!(early.stage, DrainStage::Evicting);
    let due = decide(&stopping, &announcing(Vec::new()), &memory, at(300));
    assert!(due.removals.is_empty());
    let cut = &decide(&stopping, &announcing(due.to_force), &memory, at(300)).removals[0];
    assert_eq!((cut.method, cut.grace), (RemovalMethod::GraceCut, Some(1)));
}

#[test]
fn a_budget_gets_half_of_a_hard_deadline_and_the_grace_what_is_left() {
    let policy = Policy {
        override_after: Some(Duration::from_secs(1800)),
        ..Policy::default()
    };
    let (evicted, deleted) = (RemovalMethod::Evicted, RemovalMethod::BudgetOverridden);
    // The budget's status, the pod's own grace period, the time, and the request with its grace period.
    let cases = [
        (needs(3), 1800, 899, (evicted, Some(901))),
        (needs(3), 1800, 900, (deleted, Some(900))),
        (needs(3), 1800, 5000, (deleted, Some(900))),
        (needs(3), 30, 1769, (evicted, None)),
        (needs(3), 30, 1770, (deleted, None)),
        (needs(3), 30, 5000, (deleted, None)),
        (Value::Null, 1800, 0, (evicted, None)),
        (Value::Null, 3600, 0, (evicted, Some(1800))),
    ];
    for (status, own, second, expected) in cases {
        let mut observed = observation("apps/v1", status);
        Arc::make_mut(&mut observed.pods[0]).spec =
            from_value(json!({"terminationGracePeriodSeconds": own})).unwrap();
        let mut memory = after_working(second);
        memory.saw_pods(&observed.node, &observed.pods, |_| true, at(0));
        let request = decide(&observed, &policy, &memory, at(second)).removals[0].to_proto();
        assert_eq!(
            (request.method(), request.grace_period_seconds),
            expected,
            "{own} s of grace, after {second} s"
        );
    }
}

#[test]
fn a_loss_is_reported_as_its_eviction_is_sent() {
    let policy = Policy {
        allow_pods_without_controller: true,
        ..Policy::default()
    };
    for (status, losses) in [(Value::Null, 1), (needs(3), 0)] {
        let mut bare = observation("apps/v1", status);
        Arc::make_mut(&mut bare.pods[0]).metadata.owner_references = None;
        let decision = decide(&bare, &policy, &Memory::starting(at(0)), at(0));
        assert_eq!(
            (decision.removals.len(), decision.losses.len()),
            (1, losses)
        );
    }
}

fn pod_that_names_its_node() -> Observation {
    let mut observed = observation("apps/v1", Value::Null);
    let managers = json!([{"fieldsV1": {"f:spec": {"f:nodeName": {}}}}]);
    Arc::make_mut(&mut observed.pods[0]).metadata.managed_fields = from_value(managers).unwrap();
    observed
}

#[test]
fn a_workload_that_puts_its_pod_back_at_once_is_not_chased() {
    assert_eq!(eviction_times(pod_that_names_its_node()), [0, 5, 10, 41]);
}

#[test]
fn a_scheduler_gets_a_minute_to_see_the_cordon() {
    let evicted = eviction_times(observation("apps/v1", Value::Null));
    assert_eq!(evicted, Vec::from_iter((0..=60).step_by(5)));
}

/// The second of each eviction, if the workload puts its pod back on the Node right after every one.
fn eviction_times(mut observed: Observation) -> Vec<i64> {
    let mut memory = Memory::starting(at(0));
    let mut evicted = Vec::new();
    for second in 0..70 {
        memory.saw_pods(&observed.node, &observed.pods, |_| false, at(second));
        for removal in decide(&observed, &Policy::default(), &memory, at(second)).removals {
            memory.answered(
                &removal,
                Some(Reply::new(ReplyKind::Accepted, "")),
                at(second),
            );
            Arc::make_mut(&mut observed.pods[0]).metadata.uid = Some(second.to_string());
            evicted.push(second);
        }
    }
    evicted
}

#[test]
fn a_used_up_timeout_leaves_the_pods_and_says_so() {
    let policy = Policy {
        drain_timeout: Some(Duration::from_secs(30)),
        ..Policy::default()
    };
    let held = observation("apps/v1", needs(3));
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

fn with_second_pod(mut observed: Observation) -> Observation {
    let mut second = (*observed.pods[0]).clone();
    second.metadata.name = Some("q".into());
    second.metadata.uid = Some("v".into());
    observed.pods.push(Arc::new(second));
    observed
}

#[test]
fn a_pod_that_is_refused_lets_another_have_the_budget() {
    let observed = with_second_pod(observation(
        "apps/v1",
        json!({"disruptionsAllowed": 1, "currentHealthy": 3, "desiredHealthy": 2, "expectedPods": 3}),
    ));
    let mut memory = Memory::starting(at(0));
    let mut asked = Vec::new();
    for second in [0, 30, 60] {
        for removal in decide(&observed, &Policy::default(), &memory, at(second)).removals {
            memory.answered(
                &removal,
                Some(Reply::new(ReplyKind::Deferred, "")),
                at(second),
            );
            asked.push(removal.pod.name_any());
        }
    }
    assert_eq!(asked, ["p", "q", "p"]);
}

#[test]
fn only_a_pod_that_was_seen_to_arrive_after_the_cordon_is_left_as_returned() {
    let mut before = pod_that_names_its_node();
    // By the cluster's clock, every pod is newer than the drain.
    Arc::make_mut(&mut before.pods[0])
        .metadata
        .creation_timestamp = from_value(json!(at(100))).unwrap();
    let mut memory = Memory::starting(at(0));
    memory
        .returns
        .insert(pod::workload(&before.pods[0]).unwrap().to_string(), 2);
    memory.saw_pods(&before.node, &before.pods, |_| false, at(0));
    let after = with_second_pod(before);
    memory.saw_pods(&after.node, &after.pods, |_| false, at(5));
    let policy = Policy {
        leave_returning_pods: true,
        ..Policy::default()
    };
    let decision = decide(&after, &policy, &memory, at(5));
    assert_eq!(
        (decision.waits.len(), decision.pods_left[0].name.as_str()),
        (1, "q")
    );
}

#[test]
fn a_pod_that_loses_its_owner_while_its_eviction_is_under_way_needs_no_consent() {
    let mut observed = observation("apps/v1", Value::Null);
    let mut memory = Memory::starting(at(0));
    let first = decide(&observed, &Policy::default(), &memory, at(0));
    memory.sent(&first.removals[0], at(0));
    Arc::make_mut(&mut observed.pods[0])
        .metadata
        .owner_references = None;
    let second = decide(&observed, &Policy::default(), &memory, at(0));
    assert!(matches!(second.waits[..], [(_, Wait::Request)]));
}
