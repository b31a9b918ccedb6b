//! What must hold for two drains of one Deployment, whatever goes wrong between their steps.

use offramp::drain::v1::{RemovalMethod, SurgeMode};
use offramp_kinds::marks::surge;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::driver::Driver;
use super::model::{BudgetSpec, Cluster, is_serving};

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
}

prop_compose! {
    fn any_setup()(
        nodes in prop::collection::vec(select(&["a", "a", "b", "spare"][..]), 1..7),
        budget in 0..5usize, slack in 0..3usize,
        mode in select(&[SurgeMode::Never, SurgeMode::WhenBlocked, SurgeMode::Always, SurgeMode::Always][..]),
        kind in prop_oneof![6 => Just(Kind::Eligible), 1 => select(&[Kind::Recreate, Kind::NoMaxSurge, Kind::OwnVolume][..])],
        max_surge in 1..4usize, min_ready_seconds in select(&[0, 0, 5][..]),
    ) -> Setup {
        let budget = match budget {
            0 => BudgetSpec::None,
            1 | 2 => BudgetSpec::MaxUnavailable(slack),
            _ => BudgetSpec::MinAvailable(nodes.len().saturating_sub(slack)),
        };
        Setup { nodes, budget, mode, kind, max_surge, min_ready_seconds }
    }
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        30 => (0..2usize).prop_map(Step::Decide),
        20 => (0..2usize).prop_map(Step::Deliver),
        20 => select(&[0, 1, 3, 7, 50][..]).prop_map(Step::Pass),
        3 => (0..2usize).prop_map(Step::LoseReplies),
        3 => (0..2usize).prop_map(Step::Kill),
        1 => (0..2usize).prop_map(Step::GiveUp),
        1 => prop_oneof![(0..2usize).prop_map(Step::Quota), Just(Step::NoRoom)],
        1 => prop_oneof![(0..7usize).prop_map(Step::Scale), Just(Step::RollOut), Just(Step::PodDies)],
    ]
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
}

impl Run {
    fn new(setup: Setup) -> Self {
        let claim = (setup.kind == Kind::OwnVolume).then_some("ReadWriteOnce");
        let mut cluster = Cluster::new(&setup.nodes, setup.budget, claim);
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
            setup,
            cluster,
        }
    }

    fn take(&mut self, step: Step) {
        let cluster = &mut self.cluster;
        match step {
            Step::Decide(drain) => self.drivers[drain].decide(cluster),
            Step::Deliver(drain) => self.deliver(drain, false),
            Step::LoseReplies(drain) => self.deliver(drain, true),
            Step::Pass(seconds) => {
                // The API server gives up on a write after half a minute.
                if seconds > 30 {
                    (0..2).for_each(|drain| self.deliver(drain, true));
                }
                self.pass(seconds);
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
        }
        self.was_cramped |= matches!(step, Step::Quota(_) | Step::NoRoom);
        self.was_disturbed |= matches!(step, Step::Scale(_) | Step::RollOut | Step::PodDies);
        self.check();
    }

    fn deliver(&mut self, drain: usize, are_replies_lost: bool) {
        let is_giving_up = self.drivers[drain].policy.only_ends_surges;
        for removal in self.drivers[drain].deliver(&mut self.cluster, are_replies_lost) {
            assert_eq!(removal.method, RemovalMethod::Evicted);
            let may_fail =
                self.was_cramped || self.was_disturbed || self.setup.kind != Kind::Eligible;
            // A drain that is given up in mid-rollout evicts the pods that the rollout would have taken.
            if removal.why_no_surge.is_some() || (is_giving_up && self.was_disturbed) {
                assert!(may_fail, "{:?}", removal.why_no_surge);
                self.owed = self.owed.saturating_sub(1);
            }
        }
    }

    /// The API server guards the budget against evictions. Nothing guards it against a ReplicaSet that gets a pod back.
    fn pass(&mut self, seconds: u64) {
        let before = self.cluster.serving();
        self.cluster.pass(seconds);
        let must_remain = before.min(self.cluster.desired());
        assert!(
            self.was_disturbed || self.cluster.serving() >= must_remain,
            "a budget is exceeded"
        );
    }

    fn check(&self) {
        let Self { setup, cluster, .. } = self;
        if setup.kind != Kind::Eligible || setup.mode == SurgeMode::Never {
            assert_eq!(cluster.isolated(), 0, "a second copy runs");
        }
        if setup.mode == SurgeMode::Always {
            assert!(cluster.serving() >= self.owed, "capacity is lost");
        }
        // Two drains that decide at the same moment cannot see each other's pods.
        let drains = if setup.nodes.contains(&"b") { 2 } else { 1 };
        assert!(
            cluster.isolated() <= drains * setup.max_surge,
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
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn surge_keeps_its_promises_under_faults(setup in any_setup(), steps in prop::collection::vec(any_step(), 0..80)) {
        let mut run = Run::new(setup);
        steps.into_iter().for_each(|step| run.take(step));
        run.go_on_calmly();

        let can_surge = run.setup.kind == Kind::Eligible && run.setup.mode != SurgeMode::Never;
        if can_surge && !run.was_cramped && !run.was_disturbed {
            prop_assert!(run.drivers.iter().all(Driver::is_done), "a drain never ends");
        }
        run.drivers.iter_mut().for_each(Driver::give_up);
        run.go_on_calmly();
        let named: usize = run.drivers.iter().map(|driver| driver.last.stranded.len()).sum();
        prop_assert_eq!(run.cluster.isolated(), named, "a pod is left isolated, and is not named");
        prop_assert!(named == 0 || run.was_disturbed);
    }
}
