//! A pool of Machines under one limit: the real `step` and the real queue, with leaders that are killed.
//!
//! The other simulation gives one Machine every fault. This one has few faults and many Machines, and moves
//! in whole seconds. Its rules, too, are judged from the model's truth.

mod leader;
mod model;

use std::collections::BTreeSet;

use offramp_kinds::records::{Outcome, State, Step};

use self::leader::Leader;
use self::model::Pool;

const SEEDS: u64 = 400;
/// More than every drain, wait and fault of a pool put together.
const LAST_SECOND: u64 = 8000;

/// The names of the states and outcomes that the run came to.
fn run(seed: u64) -> BTreeSet<&'static str> {
    let mut pool = Pool::generate(seed);
    let mut reached = BTreeSet::new();
    let mut leader = None;
    while !pool.members.iter().all(|member| member.is_finished()) {
        assert!(pool.second < LAST_SECOND, "seed {seed}: a Machine starves");
        pool.pass_second();
        if pool.is_leaderless() {
            leader = None;
        } else {
            let leader = leader.get_or_insert_with(|| Leader::taking_over(&pool));
            leader.work(&mut pool);
            reached.extend(leader.states().map(State::name));
        }
        let busy = pool.members.iter().filter(|it| it.needs_slot(pool.second));
        assert!(
            busy.count() <= pool.limit,
            "seed {seed}: the limit is passed at second {}",
            pool.second
        );
    }

    for member in &pool.members {
        let outcome = member
            .status
            .as_ref()
            .unwrap()
            .outcome(Step::Drain)
            .unwrap();
        reached.insert(outcome.name());
        let had_reason_to_fall_back = !pool.drain_down.is_empty();
        assert!(
            outcome != Outcome::FellBack || had_reason_to_fall_back,
            "seed {seed}: {outcome} although drain works"
        );
    }
    // The order is checked only under a limit of 1 with no holds. Under a wider limit drains start side by side, and a
    // Machine that is held, or waits for another hook, lets others pass.
    if pool.limit == 1
        && pool
            .members
            .iter()
            .all(|member| member.held.is_empty() && member.other_hook_until == 0)
    {
        let mut by_ticket: Vec<_> = pool.members.iter().collect();
        by_ticket.sort_by_key(|member| (member.deleted, &member.name));
        let is_in_order = by_ticket.is_sorted_by_key(|member| member.cordoned);
        assert!(is_in_order, "seed {seed}: a Machine jumped the queue");
    }
    reached
}

#[test]
fn a_pool_keeps_its_limit_and_order_across_fail_overs_and_nothing_starves() {
    let seeds = crate::setting("OFFRAMP_SEEDS").map_or(SEEDS, |seeds| seeds / 25);
    let reached: BTreeSet<_> = (0..seeds).flat_map(run).collect();
    for name in ["Queued", "Held", "OtherHooks", "Settling", "FellBack"] {
        assert!(
            seeds < SEEDS || reached.contains(name),
            "no seed came to {name}"
        );
    }
}
