//! A pool of Machines that is scaled down or rolled out under limits: the real `step` and the real queue, with leaders
//! that are killed.
//!
//! The other simulation gives one Machine every fault. This one has few faults and many Machines, and moves
//! in whole seconds. Its rules, too, are judged from the model's truth.

mod leader;
mod model;
mod rollout;

use std::collections::{BTreeMap, BTreeSet};

use offramp::BlockerReason;
use offramp::drain::v1::HoldStage;
use offramp_decide::removal::Removal;
use offramp_kinds::records::{Outcome, State, Step};
use offramp_kinds::time;

use self::leader::Leader;
use self::model::{NEVER, Pool};

const SEEDS: u64 = 400;
/// More than every drain, wait and fault of a pool put together.
const LAST_SECOND: u64 = 12_000;

/// The names of the states and outcomes that the run came to.
fn run(seed: u64) -> BTreeSet<&'static str> {
    let mut pool = Pool::generate(seed);
    let mut reached = BTreeSet::new();
    let mut leader = None;
    let mut queued_since = BTreeMap::new();
    while !pool.is_over() {
        assert!(pool.second < LAST_SECOND, "a Machine starves");
        pool.pass_second();
        if pool.is_leaderless() {
            leader = None;
        } else {
            let leader = leader.get_or_insert_with(|| Leader::taking_over(&pool));
            leader.work(&mut pool);
            for (index, removal) in leader.removals() {
                reached.insert(removal.state().name());
                reached.extend(check_brake(&pool, removal));
                if removal.state() != State::Queued || removal.status().ahead {
                    queued_since.remove(&index);
                    continue;
                }
                // A write that has failed is repeated after the next preview.
                let since = *queued_since.entry(index).or_insert(pool.second);
                let is_due = pool
                    .has_worked_throughout(&|second| second >= since.max(pool.drain_down.end + 90));
                assert!(
                    !is_due || pool.members[index].hold != HoldStage::Unspecified,
                    "a queued Node takes pods"
                );
            }
        }
        pool.check_rollout();
        let busy = || pool.members.iter().filter(|it| pool.needs_slot(it));
        assert!(
            busy().count() <= pool.limit
                && busy().filter(|it| it.is_in_deployment).count() <= pool.deployment_limit,
            "a limit is passed at second {}",
            pool.second
        );
    }

    for member in pool.members.iter().filter(|it| it.deleted != NEVER) {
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
            "{outcome} although drain works"
        );
    }
    // The order is checked only under a limit of 1 with no holds. Under a wider limit drains start side by side, and a
    // Machine that is held, or waits for another hook, lets others pass.
    if pool.limit == 1
        && pool.rollout.is_none()
        && pool
            .members
            .iter()
            .all(|member| member.held.is_empty() && member.other_hook_until == 0)
    {
        let mut by_ticket: Vec<_> = pool.members.iter().collect();
        by_ticket.sort_by_key(|member| (member.deleted, &member.name));
        let is_in_order = by_ticket.is_sorted_by_key(|member| member.cordoned);
        assert!(is_in_order, "a Machine jumped the queue");
    }
    reached
}

/// A slot that has been kept for five minutes needs a person, unless a timeout frees it.
fn check_brake(pool: &Pool, removal: &Removal) -> Option<&'static str> {
    let kept_for = time::elapsed(removal.status().settling_since.as_ref()?.0, pool.now());
    if kept_for.as_secs() < 300 + 20 {
        return None;
    }
    let blocker = removal
        .blocker_of_slot()
        .expect("the queue is told nothing");
    assert!(
        blocker.reason() == BlockerReason::MovedPodsNotReady && removal.status().needs_person(),
        "{blocker:?}"
    );
    Some("Braked")
}

#[test]
fn a_pool_keeps_its_limit_and_order_across_fail_overs_and_nothing_starves() {
    let range = crate::chosen_seeds(SEEDS, 25);
    let is_whole = range.end - range.start >= SEEDS;
    let run_or_name = |seed| {
        std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| {
            panic!("To replay it: OFFRAMP_SEED={seed} make unit ONLY=a_pool_keeps")
        })
    };
    let reached: BTreeSet<_> = range.flat_map(run_or_name).collect();
    for name in [
        "Queued",
        "Held",
        "OtherHooks",
        "Settling",
        "FellBack",
        "Braked",
        "DrainedAhead",
        "TakingBack",
    ] {
        assert!(
            !is_whole || reached.contains(name),
            "no seed came to {name}"
        );
    }
}
