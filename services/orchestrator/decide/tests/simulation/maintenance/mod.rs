//! Maintenances of one pool: the real machine and the real patches, against a model of drain and of the Nodes.
//!
//! Runs are killed, writes and replies are lost, listings lag, and other people meddle. `nodes` and `services` judge each
//! write as it lands. This file judges how it all ends.

mod nodes;
mod run;
mod services;

use std::collections::BTreeSet;

use offramp_kinds::records::MaintenancePhase;

use self::nodes::World;
use self::run::Run;

const SEEDS: u64 = 300;
/// In ticks. After this, nothing more goes wrong.
const LAST_FAULT: u64 = 2000;
/// More than every reboot, and the longest time for which waiting is said to help.
const LAST_TICK: u64 = 12_000;

fn simulate(seed: u64) -> BTreeSet<String> {
    let mut world = World::generate(seed);
    let mut runs = Run::generate(&mut world);
    while world.tick < LAST_TICK && !runs.iter().all(Run::is_over) {
        world.pass_tick(world.tick < LAST_FAULT);
        for run in &mut runs {
            run.work(&mut world);
        }
    }
    for run in &runs {
        let (name, status) = (&run.spec.name, run.status());
        let needs_a_person = status.blockers.iter().any(|it| !it.waiting_can_help);
        world.check(run.is_over() || needs_a_person, || {
            format!("{name} neither ends nor asks for a person: {status:#?}")
        });
        world.check(run.is_over() || world.has_lasting_trouble(), || {
            format!("{name} does not end, for no reason: {status:#?}")
        });
        world
            .reached
            .extend(status.blockers.iter().map(|it| it.reason.clone()));
        world.reached.insert(status.phase.to_string());
        for node in world.nodes.iter().filter(|it| it.exists && run.is_over()) {
            world.check(!node.state.holds.contains_key(name), || {
                format!("{name} has left a hold on {}", node.name)
            });
            let is_covered =
                node.finished.contains(name) || node.is_new || !run.selects(&node.name);
            world.check(
                is_covered || status.phase != MaintenancePhase::Complete,
                || format!("{name} has left out {}", node.name),
            );
        }
    }
    if runs.iter().all(Run::is_over) {
        world.check_all_restored();
    }
    world.reached
}

#[test]
fn a_maintenance_keeps_its_limit_undoes_only_its_own_and_ends_or_names_its_blocker() {
    let range = crate::chosen_seeds(SEEDS, 100);
    let is_whole = range.end - range.start >= SEEDS;
    let reached: BTreeSet<_> = range.flat_map(simulate).collect();
    for name in [
        "Complete",
        "Released",
        "NodeNotBack",
        "NodeUnavailable",
        "backed off",
        "shared a Node",
        "registered anew",
        "left its cordon",
        "command failed",
        "killed while clearing",
    ] {
        assert!(
            !is_whole || reached.contains(name),
            "no seed came to {name}"
        );
    }
}
