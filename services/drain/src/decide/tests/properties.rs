//! What must hold for every observation.

use std::{collections::BTreeMap, time::Duration};

use offramp_disruption::class::Surroundings;
use offramp_disruption::{Labels, pod, rules::Rules};
use offramp_kinds::capi::DRAIN_LABEL;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{from_value, json};

use crate::decide::*;

const START: i64 = 1_000_000;
const ROLES: [&str; 8] = [
    "app",
    "early",
    "late",
    "rule-skip",
    "label-skip",
    "daemon",
    "static",
    "batch",
];

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(START + seconds).unwrap()
}

fn role(pod: &Pod) -> &str {
    &pod.labels()["role"]
}

/// Worked out from the generator's own vocabulary, not by the code under test. None means skipped.
fn expected_order(pod: &Pod) -> Option<i32> {
    match role(pod) {
        "early" => Some(-5),
        "late" => Some(5),
        "app" | "batch" => Some(0),
        _ => None,
    }
}

prop_compose! {
    fn any_pod()(
        role in prop::sample::select(&ROLES[..]), budget in 0..4u8, ready: bool, terminating in prop::bool::weighted(0.2),
        grace in prop::sample::select(&[1, 30, 600][..]), bare in prop::bool::weighted(0.1),
    ) -> Pod {
        let kind = if role == "daemon" { "DaemonSet" } else { "ReplicaSet" };
        let mut pod = json!({
            "metadata": {"namespace": "n", "creationTimestamp": at(-100), "labels": {"role": role, "budget": budget.to_string()}},
            "spec": {"containers": [], "terminationGracePeriodSeconds": grace, "restartPolicy": "Never"},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": if ready { "True" } else { "False" }}]},
        });
        let metadata = &mut pod["metadata"];
        if !bare || role == "daemon" {
            metadata["ownerReferences"] =
                json!([{"apiVersion": "apps/v1", "kind": kind, "name": "o", "uid": "o", "controller": true}]);
        }
        match role {
            "label-skip" => metadata["labels"][DRAIN_LABEL] = json!("skip"),
            "batch" => metadata["labels"][DRAIN_LABEL] = json!("wait-completed"),
            "static" => metadata["annotations"] = json!({"kubernetes.io/config.mirror": ""}),
            _ => {}
        }
        if terminating {
            metadata["deletionTimestamp"] = json!(at(5000));
            metadata["deletionGracePeriodSeconds"] = json!(grace);
        }
        from_value(pod).unwrap()
    }
}

prop_compose! {
    pub(super) fn any_observation()(
        mut pods in prop::collection::vec(any_pod(), 0..12),
        budgets in prop::collection::vec((0..3, 0..3), 0..4),
        ready in prop::sample::select(&["True", "False", "Unknown"][..]),
        cordoned in prop::bool::weighted(0.9), tainted: bool,
    ) -> Observation {
        for (index, pod) in pods.iter_mut().enumerate() {
            pod.metadata.name = Some(format!("p{index:02}"));
            pod.metadata.uid = Some(format!("u{index}"));
        }
        let budget = |(index, (selects, allowed)): (usize, &(i32, i32))| Budget::new(&from_value(json!({
            "metadata": {"namespace": "n", "name": format!("b{index}")},
            "spec": {"selector": {"matchLabels": {"budget": selects.to_string()}}},
            "status": {"disruptionsAllowed": allowed, "currentHealthy": 1 + 2 * allowed, "desiredHealthy": 2, "expectedPods": 5},
        })).unwrap());
        let rule = |role: &str, drain| from_value(json!({
            "metadata": {"name": role}, "spec": {"drain": drain, "pods": [{"selector": {"matchLabels": {"role": role}}}]},
        })).unwrap();
        let rules = [
            rule("early", json!({"behavior": "Drain", "order": -5})),
            rule("late", json!({"behavior": "Drain", "order": 5})),
            rule("rule-skip", json!({"behavior": "Skip"})),
        ];
        let rules = Rules::for_machine(&rules, &Labels::new(), &Labels::new()).unwrap();
        let taints = Vec::from_iter(tainted.then(out_of_service_taint));
        Observation {
            node: Arc::new(from_value(json!({
                "spec": {"unschedulable": cordoned, "taints": taints},
                "status": {"conditions": [{"type": "Ready", "status": ready}]},
            })).unwrap()),
            pods: pods.into_iter().map(Arc::new).collect(),
            budgets: budgets.iter().enumerate().filter_map(budget).collect(),
            surroundings: Arc::new(Surroundings { rules, ..Surroundings::default() }),
            ..Observation::default()
        }
    }
}

prop_compose! {
    pub(super) fn any_policy()(
        force: bool, after in prop::option::of(0..2000u64), fence in prop::option::weighted(0.3, 0..2000i64),
    ) -> Policy {
        Policy {
            allow_pods_without_controller: force,
            override_after: after.map(Duration::from_secs),
            fence_until: fence.map(at),
            ..Policy::default()
        }
    }
}

/// Decides twice at the same time, and returns the second decision. In between, the first one's signal evictions are
/// refused, because a budget is overridden only after such an answer.
fn decide_at(observed: &Observation, policy: &Policy, seconds: i64) -> Decision {
    let mut memory = Memory::starting(at(0));
    memory.evicting_time = time::elapsed(at(0), at(seconds));
    memory.saw_node(&observed.node, at(-60));
    let first = decide(observed, policy, &memory, at(seconds));
    for signal in first.removals.iter().filter(|removal| removal.is_signal) {
        memory.answered(
            signal,
            Some(Reply::new(ReplyKind::HeldByBudget, "")),
            at(seconds),
        );
    }
    decide(observed, policy, &memory, at(seconds))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_skipped_or_refused_pod_is_removed(observed in any_observation(), policy in any_policy(), now in 0..2000i64) {
        for removal in decide_at(&observed, &policy, now).removals {
            prop_assert!(observed.node.is_cordoned());
            prop_assert!(expected_order(&removal.pod).is_some());
            prop_assert!(role(&removal.pod) != "batch" || removal.method == RemovalMethod::Fenced);
            let leaving = removal.pod.metadata.deletion_timestamp.is_some();
            prop_assert!(leaving || policy.allow_pods_without_controller || pod::controller(&removal.pod).is_some());
        }
    }

    #[test]
    fn no_order_group_starts_early(observed in any_observation(), policy in any_policy(), now in 0..2000i64) {
        let first = observed.pods.iter().filter_map(|pod| expected_order(pod)).min();
        for removal in decide_at(&observed, &policy, now).removals {
            prop_assert!(removal.method == RemovalMethod::Fenced || expected_order(&removal.pod) == first);
        }
    }

    #[test]
    fn no_pod_is_deleted_without_an_override_or_fencing(
        observed in any_observation(), policy in any_policy(), now in 0..2000i64,
    ) {
        for removal in decide_at(&observed, &policy, now).removals {
            let proven_off = policy.fence_until.is_some_and(|until| at(now) <= until) && !observed.node.is_ready();
            match removal.method {
                RemovalMethod::Fenced => prop_assert!(proven_off && observed.node.is_out_of_service()),
                RemovalMethod::BudgetOverridden => {
                    // Three order groups, each with at most 600 s of grace.
                    let groups_left = (5 - i64::from(expected_order(&removal.pod).unwrap())) / 5 + 1;
                    prop_assert!(policy.override_after.unwrap().as_secs() as i64 <= now + groups_left * 600);
                    prop_assert!(policy.override_after.unwrap().as_secs() as i64 <= 2 * now);
                    prop_assert!(removal.grace != Some(0) && !removal.budgets.is_empty());
                }
                // `decide_at` has the Node turn Unknown a minute before the start.
                RemovalMethod::GraceCut => prop_assert!(observed.node.is_unreachable() && now + 60 >= 300),
                _ => prop_assert!(removal.grace != Some(0)),
            }
        }
    }

    #[test]
    fn nothing_is_forced_or_tainted_until_it_is_announced(
        observed in any_observation(), policy in any_policy(), now in 0..2000i64,
    ) {
        let forced = |decision: &Decision| {
            let forced = decision.removals.iter().filter(|removal| removal.method != RemovalMethod::Evicted);
            forced.map(PodRemoval::to_proto).collect::<Vec<_>>()
        };
        let with = |announced| decide_at(&observed, &Policy { announced: Some(announced), ..policy.clone() }, now);
        let first = with(Vec::new());
        prop_assert!(forced(&first).is_empty());
        // No generated pod tolerates the taint, so it would force them all.
        prop_assert!(observed.pods.is_empty() || first.node_change != Some(NodeChange::MarkOutOfService));

        let second = with(first.to_force);
        let unasked = decide_at(&observed, &policy, now);
        prop_assert!(second.to_force.is_empty());
        prop_assert_eq!((forced(&second), second.node_change), (forced(&unasked), unasked.node_change));
    }

    #[test]
    fn no_budget_is_overridden_for_a_pod_that_was_not_asked_for(
        observed in any_observation(), policy in any_policy(), now in 0..2000i64,
    ) {
        let first = decide(&observed, &policy, &super::after_working(now), at(now));
        prop_assert!(first.removals.iter().all(|removal| removal.method != RemovalMethod::BudgetOverridden));
    }

    #[test]
    fn a_pod_that_is_stopping_is_only_ever_forced(observed in any_observation(), policy in any_policy(), now in 0..2000i64) {
        for removal in decide_at(&observed, &policy, now).removals {
            prop_assert!(removal.pod.metadata.deletion_timestamp.is_none() || removal.method != RemovalMethod::Evicted);
        }
    }

    #[test]
    fn every_pod_that_remains_has_a_wait(observed in any_observation(), policy in any_policy(), now in 0..2000i64) {
        let due = observed.pods.iter().filter(|pod| expected_order(pod).is_some());
        let waiting = decide_at(&observed, &policy, now).waits;
        prop_assert!(due.eq(waiting.iter().map(|(pod, _)| pod)));
    }

    #[test]
    fn no_budget_is_overdrawn(observed in any_observation(), policy in any_policy()) {
        let mut drawn = BTreeMap::<String, i32>::new();
        let removals = decide_at(&observed, &policy, 0).removals;
        for removal in removals.iter().filter(|removal| removal.method == RemovalMethod::Evicted) {
            let counts = pod::is_ready(&removal.pod) && removal.pod.metadata.deletion_timestamp.is_none();
            for budget in observed.budgets.iter().filter(|budget| counts && budget.selects(&removal.pod)) {
                let count = drawn.entry(budget.object.name.clone()).or_default();
                *count += 1;
                prop_assert!(*count <= budget.allowed);
            }
        }
    }

    #[test]
    fn a_drain_acts_finishes_or_says_why_not(observed in any_observation(), policy in any_policy(), now in 0..2000i64) {
        let decision = decide_at(&observed, &policy, now);
        let empty = observed.pods.iter().all(|pod| expected_order(pod).is_none());
        let moving = decision.node_change.is_some() || !decision.removals.is_empty() || !decision.waits.is_empty();
        prop_assert_eq!(decision.stage == DrainStage::Drained, empty && !moving);
        prop_assert!(moving || empty);
    }

    #[test]
    fn the_same_observation_gives_the_same_answer(observed in any_observation(), policy in any_policy(), now in 0..2000i64) {
        let answer = || format!("{:?}", decide_at(&observed.clone(), &policy.clone(), now));
        prop_assert_eq!(answer(), answer());
    }
}
