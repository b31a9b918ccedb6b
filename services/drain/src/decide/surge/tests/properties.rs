//! What must hold for two drains of one Deployment, whatever goes wrong between their steps.
//!
//! Its budget may cover a StatefulSet too, a Service may select its pods, somebody else evicts pods, and a DaemonSet may
//! adopt any orphan.

use kube::ResourceExt;
use offramp::drain::v1::{RemovalMethod, SurgeMode};
use offramp_kinds::marks::surge;
use offramp_kinds::marks::withdrawal::{DEFAULT_WAIT, is_withdrawn};
use offramp_kinds::time;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;

use super::driver::Driver;
use super::model::{BudgetSpec, Cluster, is_serving, is_web};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Eligible,
    Recreate,
    NoMaxSurge,
    OwnVolume,
}

#[derive(Clone, Debug)]
struct Setup {
    nodes: Vec<&'static str>,
    /// Where the StatefulSet's pods are.
    stateful_nodes: Vec<&'static str>,
    has_adopter: bool,
    has_service: bool,
    budget: BudgetSpec,
    mode: SurgeMode,
    kind: Kind,
    max_surge: usize,
    min_ready_seconds: u32,
}

/// The numbers pick a drain, unless they say otherwise.
#[derive(Clone, Copy, Debug)]
enum Step {
    Decide(usize),
    Deliver(usize),
    Pass(u64),
    LoseReplies(usize),
    Kill(usize),
    GiveUp(usize),
    /// With room for this many extra pods.
    Quota(usize),
    NoRoom,
    Scale(usize),
    RollOut,
    PodDies,
    /// Somebody else asks to evict the serving pod of this number, counted from the newest.
    Evict(usize),
}

prop_compose! {
    fn any_setup()(
        nodes in prop::collection::vec(select(&["a", "a", "b", "spare"][..]), 1..7),
        stateful_nodes in prop_oneof![Just(Vec::new()), prop::collection::vec(select(&["a", "b", "spare"][..]), 1..4)],
        has_adopter in any::<bool>(), has_service in prop::bool::weighted(0.7),
        budget in 0..5usize, slack in 0..3usize,
        mode in select(&[SurgeMode::Never, SurgeMode::WhenBlocked, SurgeMode::Always, SurgeMode::Always][..]),
        kind in prop_oneof![6 => Just(Kind::Eligible), 1 => select(&[Kind::Recreate, Kind::NoMaxSurge, Kind::OwnVolume][..])],
        max_surge in 1..4usize, min_ready_seconds in select(&[0, 0, 5][..]),
    ) -> Setup {
        let budget = match budget {
            0 => BudgetSpec::None,
            1 | 2 => BudgetSpec::MaxUnavailable(slack),
            _ => BudgetSpec::MinAvailable((nodes.len() + stateful_nodes.len()).saturating_sub(slack)),
        };
        Setup { nodes, stateful_nodes, has_adopter, has_service, budget, mode, kind, max_surge, min_ready_seconds }
    }
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        30 => (0..2usize).prop_map(Step::Decide),
        20 => (0..2usize).prop_map(Step::Deliver),
        20 => select(&[0, 1, 3, 7, 50][..]).prop_map(Step::Pass),
        4 => (0..4usize).prop_map(Step::Evict),
        3 => (0..2usize).prop_map(Step::LoseReplies),
        3 => (0..2usize).prop_map(Step::Kill),
        1 => (0..2usize).prop_map(Step::GiveUp),
        1 => prop_oneof![(0..2usize).prop_map(Step::Quota), Just(Step::NoRoom)],
        1 => prop_oneof![(0..7usize).prop_map(Step::Scale), Just(Step::RollOut), Just(Step::PodDies)],
    ]
}

fn any_steps() -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec(any_step(), 0..80)
}

struct Run {
    setup: Setup,
    cluster: Cluster,
    drivers: [Driver; 2],
    /// How many pods must be serving under `always`: those that served at the start, less each one that was lost for
    /// a reason that surge does not answer for.
    owed: usize,
    /// A quota was set, or the Nodes were full, so a replacement may have been unable to start.
    was_cramped: bool,
    /// Somebody else has changed the Deployment or taken a pod.
    was_disturbed: bool,
    /// Somebody else has evicted one of the Deployment's pods. That excuses no exceeded budget.
    had_rival: bool,
    /// An undo has been decided on, and its ReplicaSet has yet to act on it.
    is_undoing: bool,
    /// A pod was evicted during an undo. The ReplicaSet may then delete a pod whose slot in the budget is spent, and no
    /// client can rule that out.
    was_undo_raced: bool,
}

impl Run {
    fn new(setup: Setup) -> Self {
        let claim = (setup.kind == Kind::OwnVolume).then_some("ReadWriteOnce");
        let mut cluster = Cluster::new(&setup.nodes, setup.budget, claim);
        cluster.add_stateful_set(&setup.stateful_nodes);
        cluster.has_adopter = setup.has_adopter;
        cluster.has_service = setup.has_service;
        let strategy = match setup.kind {
            Kind::Recreate => json!({"type": "Recreate"}),
            Kind::NoMaxSurge => json!({"rollingUpdate": {"maxSurge": 0}}),
            Kind::Eligible | Kind::OwnVolume => json!({}),
        };
        cluster.changes = json!({
            "metadata": {"annotations": {surge::MAX_SURGE: setup.max_surge.to_string()}},
            "spec": {"strategy": strategy, "minReadySeconds": setup.min_ready_seconds},
        });
        Self {
            drivers: ["a", "b"].map(|node| Driver::new(node, setup.mode, &cluster)),
            owed: cluster.serving(),
            was_cramped: false,
            was_disturbed: false,
            had_rival: false,
            is_undoing: false,
            was_undo_raced: false,
            setup,
            cluster,
        }
    }

    fn take(&mut self, step: Step) {
        let healthy_before = self.cluster.healthy();
        let cluster = &mut self.cluster;
        match step {
            Step::Decide(drain) => self.drivers[drain].decide(cluster),
            Step::Deliver(drain) => self.deliver(drain, false),
            Step::LoseReplies(drain) => self.deliver(drain, true),
            Step::Pass(seconds) => {
                // The API server gives up on a write after half a minute.
                if seconds > 30 {
                    [0, 0, 1, 1]
                        .into_iter()
                        .for_each(|drain| self.deliver(drain, true));
                }
                self.cluster.pass(seconds);
                self.is_undoing = false;
            }
            Step::Kill(drain) => {
                self.deliver(drain, true);
                self.drivers[drain].restart(&self.cluster);
            }
            Step::GiveUp(drain) => self.drivers[drain].give_up(),
            Step::Quota(extra) => cluster.quota = cluster.replicas + extra,
            Step::NoRoom => cluster.has_room = false,
            Step::Scale(replicas) => {
                self.owed = self
                    .owed
                    .saturating_sub(cluster.replicas.saturating_sub(replicas));
                cluster.replicas = replicas;
            }
            Step::RollOut => cluster.roll_out(),
            Step::PodDies => {
                if let Some(pod) = cluster.pods.iter().find(|pod| is_serving(pod)).cloned() {
                    cluster.delete(&pod);
                    self.owed = self.owed.saturating_sub(1);
                }
            }
            Step::Evict(number) => {
                let serving = cluster.pods.iter().rev().filter(|pod| is_serving(pod));
                if let Some(pod) = serving.take(number + 1).last().cloned()
                    && cluster.evict(&pod)
                {
                    self.was_undo_raced |= self.is_undoing;
                    self.had_rival |= is_web(&pod);
                    self.owed = self.owed.saturating_sub(is_web(&pod).into());
                }
            }
        }
        let mut patches = self.drivers.iter().flat_map(|driver| &driver.patches);
        self.is_undoing |= patches.any(|patch| !patch.isolates());
        self.was_cramped |= matches!(step, Step::Quota(_) | Step::NoRoom);
        self.was_disturbed |= matches!(step, Step::Scale(_) | Step::RollOut | Step::PodDies);
        self.check(healthy_before);
    }

    fn deliver(&mut self, drain: usize, are_replies_lost: bool) {
        let is_giving_up = self.drivers[drain].policy.only_ends_surges;
        let healthy_before = self.cluster.healthy();
        let (now, withdrawn_at) = (self.cluster.now, &self.cluster.withdrawn_at);
        for removal in self.drivers[drain]
            .removals
            .iter()
            .filter(|it| is_withdrawn(&it.pod))
        {
            let waited = time::elapsed(withdrawn_at[&removal.pod.name_any()], now);
            assert!(waited >= DEFAULT_WAIT, "the wait is cut short");
        }
        for removal in self.drivers[drain].deliver(&mut self.cluster, are_replies_lost) {
            assert_eq!(removal.method, RemovalMethod::Evicted);
            let may_fail = self.was_cramped
                || self.was_disturbed
                || self.had_rival
                || self.setup.kind != Kind::Eligible;
            let is_promised =
                self.setup.has_service && self.setup.mode == SurgeMode::Always && !may_fail;
            let is_reported = removal
                .traffic
                .as_ref()
                .is_some_and(|it| it.why.contains("no answer"));
            assert!(
                !is_promised || is_reported,
                "a pod is evicted while in its Service"
            );
            // A drain that is given up in mid-rollout evicts the pods that the rollout would have taken.
            if removal.why_no_surge.is_some() || (is_giving_up && self.was_disturbed) {
                assert!(may_fail, "{:?}", removal.why_no_surge);
                self.owed = self.owed.saturating_sub(1);
            }
        }
        self.was_undo_raced |= self.is_undoing && self.cluster.healthy() < healthy_before;
    }

    fn check(&self, healthy_before: usize) {
        let Self { setup, cluster, .. } = self;
        assert!(
            cluster.adoptions == 0,
            "another controller has adopted a pod"
        );
        // The API server keeps a budget only as it counts it. And a ReplicaSet that gets a pod back asks no budget.
        let is_kept = cluster.healthy() >= healthy_before.min(cluster.promised());
        assert!(
            is_kept || self.was_disturbed || self.was_undo_raced,
            "a budget is exceeded"
        );
        if setup.kind != Kind::Eligible || setup.mode == SurgeMode::Never {
            assert_eq!(cluster.isolated(), 0, "a second copy runs");
        }
        if setup.mode == SurgeMode::Always {
            assert!(cluster.serving() >= self.owed, "capacity is lost");
        }
        // Two drains that decide at the same moment cannot see each other's pods.
        let drains = if setup.nodes.contains(&"b") { 2 } else { 1 };
        assert!(
            cluster.extra() <= drains * setup.max_surge,
            "too many extra pods"
        );
    }

    fn go_on_calmly(&mut self) {
        for _ in 0..100 {
            for step in [
                Step::Decide(0),
                Step::Deliver(0),
                Step::Decide(1),
                Step::Deliver(1),
                Step::Pass(4),
            ] {
                self.take(step);
            }
            if self.drivers.iter().all(Driver::is_done) && self.cluster.isolated() == 0 {
                return;
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 800, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn surge_keeps_its_promises_under_faults(setup in any_setup(), steps in any_steps()) {
        let mut run = Run::new(setup);
        steps.into_iter().for_each(|step| run.take(step));
        run.go_on_calmly();

        let can_surge = run.setup.kind == Kind::Eligible && run.setup.mode != SurgeMode::Never;
        // A StatefulSet's pod cannot surge, so it needs a slot that the budget has of its own.
        let is_stateful_held = run.setup.stateful_nodes.iter().any(|node| *node != "spare")
            && run.cluster.promised() >= run.setup.nodes.len() + run.setup.stateful_nodes.len();
        if can_surge && !run.was_cramped && !run.was_disturbed && !run.had_rival && !is_stateful_held {
            prop_assert!(run.drivers.iter().all(Driver::is_done), "a drain never ends");
        }
        run.drivers.iter_mut().for_each(Driver::give_up);
        run.go_on_calmly();
        let named: usize = run.drivers.iter().map(|driver| driver.last.stranded.len()).sum();
        prop_assert_eq!(run.cluster.isolated(), named, "a pod is left isolated, and is not named");
        prop_assert_eq!(run.cluster.withdrawn(), 0, "a pod is left withdrawn");
        // Another pod may have taken the slot that the replacement opened, and then found no room to start.
        let may_lack_slot = run.was_cramped && (run.had_rival || !run.setup.stateful_nodes.is_empty());
        prop_assert!(named == 0 || run.was_disturbed || may_lack_slot);
    }
}

/// The properties are worth only what the model can show.
#[test]
fn the_properties_catch_an_isolation_that_leaves_no_controller_and_a_withdrawal_that_takes_no_slot()
{
    type Flaw = fn(&mut Cluster);
    let flaws: [(Flaw, &str); 3] = [
        (
            |it| (it.leaves_no_controller, it.has_adopter) = (true, false),
            "a budget is exceeded",
        ),
        (
            |it| (it.leaves_no_controller, it.has_adopter) = (true, true),
            "another controller has adopted a pod",
        ),
        (|it| it.takes_no_slot = true, "a budget is exceeded"),
    ];
    for (flaw, fault) in flaws {
        let mut runner = TestRunner::deterministic();
        let is_caught = (0..5000).any(|_| {
            let (setup, steps) = (any_setup(), any_steps())
                .new_tree(&mut runner)
                .unwrap()
                .current();
            let outcome = std::panic::catch_unwind(move || {
                let mut run = Run::new(setup);
                flaw(&mut run.cluster);
                steps.into_iter().for_each(|step| run.take(step));
            });
            outcome.is_err_and(|panic| panic.downcast_ref::<&str>() == Some(&fault))
        });
        assert!(is_caught, "{fault}");
    }
}
