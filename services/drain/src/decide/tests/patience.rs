//! When a drain's blockers need a person, and when they must not yet.

use offramp::Blocker;
use offramp_disruption::webhook::DownWebhook;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::properties::{any_observation, any_policy};
use super::*;
use crate::explain::WaitTimes;

/// A drain whose requests all get the same reply. Its times go through a checkpoint at every look.
struct Drain {
    policy: Policy,
    reply: Reply,
    memory: Memory,
    times: WaitTimes,
}

impl Drain {
    fn hearing(reply: ReplyKind) -> Self {
        Self {
            policy: Policy::default(),
            reply: Reply::new(reply, "no"),
            memory: Memory::starting(at(0)),
            times: WaitTimes::default(),
        }
    }

    fn look(&mut self, observed: &Observation, second: i64) -> Vec<Blocker> {
        let (policy, now) = (&self.policy, at(second));
        self.memory.evicting_time = time::elapsed(at(0), now);
        self.memory.saw_node(&observed.node, now);
        let decision = decide(observed, policy, &self.memory, now);
        for removal in &decision.removals {
            self.memory.answered(removal, Some(self.reply.clone()), now);
        }
        for pod in &decision.trials {
            let refusal = Some(self.reply.clone()).filter(Reply::is_from_admission);
            self.memory.trial_answered(pod, refusal, now);
        }
        let checkpoint = self.times.add_to(Checkpoint::default(), now);
        self.times = WaitTimes::resume(Some(&checkpoint), now).unwrap();
        let (memory, peers) = (&self.memory, &Peers::default());
        Explainer {
            observed,
            policy,
            memory,
            peers,
            now,
        }
        .decision(&decision, &mut self.times)
    }

    /// Looks once a second, and returns the first blocker that needs a person, with its time.
    fn first_alarm(
        &mut self,
        until: i64,
        world: impl Fn(i64) -> Observation,
    ) -> Option<(i64, Blocker)> {
        (0..=until).find_map(|second| {
            let mut blockers = self.look(&world(second), second).into_iter();
            Some((second, blockers.find(|it| !it.waiting_can_help)?))
        })
    }
}

/// A pod of the same owner as `observation`'s, whose grace period ends at that second.
fn with_leaving_pod(mut observed: Observation, deadline: i64) -> Observation {
    let mut pod = (*observed.pods[0]).clone();
    (pod.metadata.name, pod.metadata.uid) =
        (Some("leaving".to_owned()), Some("leaving".to_owned()));
    pod.metadata.deletion_timestamp = from_value(json!(at(deadline))).unwrap();
    pod.metadata.deletion_grace_period_seconds = Some(deadline);
    observed.pods.push(Arc::new(pod));
    observed
}

#[test]
fn each_wait_needs_a_person_after_its_own_time() {
    use {BlockerReason::*, ReplyKind::*};
    for (owner, budget, reply, expected) in [
        ("apps/v1", needs(3), HeldByBudget, (0, BudgetNeverAllows)),
        ("apps/v1", needs(2), HeldByBudget, (600, BudgetSpent)),
        (
            "core.strimzi.io/v1beta2",
            needs(3),
            HeldByBudget,
            (300, WaitingForOperator),
        ),
        ("apps/v1", Value::Null, Denied, (0, EvictionRefused)),
        ("apps/v1", needs(2), Denied, (18, EvictionRefused)),
        (
            "core.strimzi.io/v1beta2",
            needs(3),
            Denied,
            (300, WaitingForOperator),
        ),
        ("apps/v1", Value::Null, Deferred, (300, EvictionRefused)),
        (
            "apps/v1",
            Value::Null,
            NamespaceTerminating,
            (300, EvictionRefused),
        ),
        ("apps/v1", Value::Null, Unanswered, (120, ServiceFailing)),
    ] {
        let alarm = Drain::hearing(reply).first_alarm(700, |_| observation(owner, budget.clone()));
        let (second, blocker) = alarm.unwrap();
        assert_eq!((second, blocker.reason()), expected, "{blocker:?}");
    }
}

#[test]
fn a_webhook_that_is_down_soon_needs_a_person() {
    let mut drain = Drain::hearing(ReplyKind::ServerUnavailable);
    drain.reply.webhook = Some(DownWebhook::default());
    let alarm = drain.first_alarm(700, |_| observation("apps/v1", Value::Null));
    assert_eq!(alarm.unwrap().0, 30);
}

#[test]
fn the_time_runs_from_the_last_progress() {
    // Until second 3000, a pod of the budget leaves every 500 s, and shows only for its last ten.
    let world = |second: i64| match (second % 500, observation("apps/v1", needs(2))) {
        (490.., held) if second < 3000 => with_leaving_pod(held, second / 500 * 500 + 500),
        (_, held) => held,
    };
    let (second, blocker) = Drain::hearing(ReplyKind::HeldByBudget)
        .first_alarm(4000, world)
        .unwrap();
    assert_eq!(
        (second, blocker.reason()),
        (3599, BlockerReason::BudgetSpent)
    );
    assert!(
        blocker
            .message
            .ends_with("nothing has changed for over 10m"),
        "{blocker:?}"
    );
}

#[test]
fn a_long_grace_period_makes_neither_its_pod_nor_those_that_wait_for_it_overdue() {
    let world = |_| with_leaving_pod(observation("apps/v1", needs(2)), 3600);
    let (second, _) = Drain::hearing(ReplyKind::HeldByBudget)
        .first_alarm(4000, world)
        .unwrap();
    assert_eq!(second, 3630);
}

#[test]
fn a_pod_that_does_not_end_quotes_admission_only_if_that_refuses_its_deletion() {
    for (reply, is_quoted) in [
        (ReplyKind::Denied, true),
        (ReplyKind::Accepted, false),
        (ReplyKind::Forbidden, false),
    ] {
        let mut observed = with_leaving_pod(observation("apps/v1", Value::Null), 10);
        observed.pods.remove(0);
        let (second, blocker) = Drain::hearing(reply)
            .first_alarm(100, |_| observed.clone())
            .unwrap();
        assert_eq!(
            (second, blocker.reason()),
            (40, BlockerReason::PodStuckTerminating)
        );
        assert_eq!(
            blocker.message.ends_with("is refused: no"),
            is_quoted,
            "{blocker:?}"
        );
        assert_eq!(
            blocker.remedy.contains("--force"),
            !is_quoted,
            "{blocker:?}"
        );
    }
}

#[test]
fn nothing_waits_for_a_budget_or_an_operator_while_the_cordon_is_refused() {
    for (owner, budget) in [("apps/v1", needs(2)), ("core.strimzi.io/v1beta2", needs(3))] {
        let mut observed = observation(owner, budget);
        Arc::make_mut(&mut observed.node).spec = None;
        let mut drain = Drain::hearing(ReplyKind::Denied);
        drain.memory.node_write = Some(NodeWrite {
            refusal: Some(drain.reply.clone()),
            ..NodeWrite::new(NodeChange::Cordon, at(0))
        });
        let blockers = drain.look(&observed, 0);
        let shown = Vec::from_iter(blockers.iter().map(|it| (it.reason(), it.waiting_can_help)));
        assert_eq!(shown, [(BlockerReason::PatchRefused, false)]);
    }
}

#[test]
fn a_wait_keeps_its_time_while_a_new_call_has_no_answer_yet() {
    let observed = observation("apps/v1", Value::Null);
    let mut drain = Drain::hearing(ReplyKind::Deferred);
    drain.look(&observed, 0);
    let no_view = crate::explain::pending(ObjectRef::named("Node", "n"), "");
    drain.times.judge_without_view(no_view.into(), at(200));
    drain
        .memory
        .requests
        .entry("u".to_owned())
        .or_default()
        .under_way = Some(at(200));
    drain.memory.requests.get_mut("u").unwrap().last = None;
    assert_eq!(
        drain.look(&observed, 200)[0].reason(),
        BlockerReason::RequestPending
    );
    drain.memory.requests.clear();
    assert!(!drain.look(&observed, 300)[0].waiting_can_help);
}

#[test]
fn a_timeout_ends_the_wait_for_a_cordon_only_if_that_is_refused() {
    let mut observed = observation("apps/v1", Value::Null);
    Arc::make_mut(&mut observed.node).spec = None;
    let policy = Policy {
        drain_timeout: Some(Duration::from_secs(60)),
        ..Policy::default()
    };
    for (second, is_refused, expected) in [
        (59, true, DrainStage::Evicting),
        (60, false, DrainStage::Evicting),
        (60, true, DrainStage::Drained),
    ] {
        let mut memory = after_working(second);
        memory.refused_change = is_refused.then_some(NodeChange::Cordon);
        let decision = decide(&observed, &policy, &memory, at(second));
        assert_eq!((decision.stage, decision.removals.len()), (expected, 0));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn in_a_world_that_never_changes_every_blocker_ends_up_needing_a_person(
        observed in any_observation(),
        policy in any_policy(),
        reply in prop::sample::select(vec![
            ReplyKind::Accepted, ReplyKind::NotThere, ReplyKind::HeldByBudget, ReplyKind::NamespaceTerminating,
            ReplyKind::Forbidden, ReplyKind::Deferred, ReplyKind::ServerUnavailable, ReplyKind::Denied, ReplyKind::Unanswered,
        ]),
    ) {
        let mut drain = Drain { policy, ..Drain::hearing(reply) };
        // Every grace period and deadline is over by second 5400, and the longest time is an hour.
        let blockers = (0..=9600).step_by(300).map(|second| drain.look(&observed, second)).reduce(|_, last| last).unwrap();
        for blocker in &blockers {
            prop_assert!(!blocker.waiting_can_help && !blocker.remedy.starts_with("Wait"), "{blocker:?}");
            if blocker.reason() == BlockerReason::EarlierPodsFirst {
                let is_named = |it: &Blocker| it.object.as_ref() == blocker.causes.first() && it.remedy == blocker.remedy;
                prop_assert!(blockers.iter().any(is_named), "{blocker:?}");
            }
        }
    }
}
