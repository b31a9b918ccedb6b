//! The real `step`, run against a small model of Cluster API, the services and a Node, on a seeded clock.
//!
//! A seed decides the Machine, its pods, the faults and every delay, so it always gives the same history.
//! `rules` judges each step from the model's own truth, never from what the removal believes.
//!
//! `OFFRAMP_SEEDS=N` runs the first N seeds. `OFFRAMP_SEED=N` runs that one, and prints its history.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "tests"
)]

mod api;
mod cluster_api;
mod faults;
mod maintenance;
mod orchestrator;
mod pool;
mod restrictions;
mod rules;
mod services;
mod simulation;
mod surges;
mod world;

use std::collections::BTreeSet;
use std::ops::Range;
use std::thread;

use offramp_kinds::records::{Reason, State, SurgeOutcome};

use crate::simulation::Simulation;

const SEEDS: u64 = 10_000;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|value| value.parse().expect(name))
}

/// For the simulations whose seeds take longer. They run one seed for every `divisor` of `OFFRAMP_SEEDS`.
fn chosen_seeds(default: u64, divisor: u64) -> Range<u64> {
    let count = setting("OFFRAMP_SEEDS").map_or(default, |count| count / divisor);
    setting("OFFRAMP_SEED").map_or(0..count, |seed| seed..seed + 1)
}

/// The names of the states and reasons that these seeds came to.
fn run_seeds(seeds: impl Iterator<Item = u64>) -> BTreeSet<&'static str> {
    let mut reached = BTreeSet::new();
    for seed in seeds {
        let outcome = Simulation::run(seed, false);
        if let Some(violation) = outcome.violation {
            let history = Simulation::run(seed, true).history.join("\n");
            panic!(
                "{history}\n\nseed {seed}: {violation}\nTo replay it: OFFRAMP_SEED={seed} make unit ONLY=every_removal"
            );
        }
        reached.extend(outcome.reached);
    }
    reached
}

#[test]
fn every_removal_keeps_the_rules_and_ends_or_names_its_blocker() {
    if let Some(seed) = setting("OFFRAMP_SEED") {
        let outcome = Simulation::run(seed, true);
        // Written directly, because the test harness hides what a passing test prints.
        let history = outcome.history.join("\n") + "\n";
        std::io::Write::write_all(&mut std::io::stdout(), history.as_bytes()).unwrap();
        assert_eq!(outcome.violation, None);
        return;
    }
    let seeds = setting("OFFRAMP_SEEDS").unwrap_or(SEEDS);
    let threads = thread::available_parallelism().unwrap().get();
    let reached: BTreeSet<&str> = thread::scope(|scope| {
        let shares = (0..threads)
            .map(|first| scope.spawn(move || run_seeds((first as u64..seeds).step_by(threads))));
        let shares: Vec<_> = shares.collect();
        shares
            .into_iter()
            .flat_map(|share| share.join().expect("a seed failed"))
            .collect()
    });

    // The rules hold trivially if no seed reaches the hard cases, so check that some seed reached each.
    let hard_cases = [
        Reason::DrainTimeout,
        Reason::VolumeTimeout,
        Reason::ClusterUnreachable,
        Reason::Released,
        Reason::Moved,
        Reason::OtherShard,
        Reason::Undecodable,
        Reason::MachineVanished,
        Reason::ExclusionsDropped,
        Reason::VolumesKept,
        Reason::InstanceAlive,
        Reason::NodeLeftBehind,
    ];
    let reasons = hard_cases
        .into_iter()
        .chain(Reason::FALL_BACKS)
        .map(Reason::name);
    let surges = [
        SurgeOutcome::Isolated,
        SurgeOutcome::Replaced,
        SurgeOutcome::CutShort,
        SurgeOutcome::Undone,
    ];
    // The pool's simulation has the rollouts.
    let states = State::ALL
        .iter()
        .filter(|it| !matches!(it, State::DrainedAhead | State::TakingBack));
    for name in reasons
        .chain(surges.map(SurgeOutcome::name))
        .chain([rules::OVERDUE])
        .chain(states.map(|state| state.name()))
    {
        assert!(
            seeds < SEEDS || reached.contains(name),
            "no seed came to {name}"
        );
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 0..20 {
        let history = Simulation::run(seed, true).history;
        assert!(history.len() > 5);
        assert_eq!(history, Simulation::run(seed, true).history);
    }
}
