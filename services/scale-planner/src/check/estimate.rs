//! How long a rollout takes, if nothing blocks it. Times are in seconds from its start.
//!
//! It plays Cluster API's rules through: a deleted Machine counts against `maxSurge` until it is gone, and until then
//! also against the next deletions. Boots and pods' starts take as long as the present ones did. Nothing in a cluster
//! shows how long a pod takes to stop or an instance to end, so those two are assumed.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::Duration;

use offramp::scale_planner::v1::{Estimate, HigherSurge, Rollout};
use offramp_forecast::{Gate, Move};
use offramp_kinds::capi::{Cluster, Machine, MachineDeployment};
use offramp_kinds::marks::pace::{Pace, Pacing};
use offramp_kinds::marks::{self, Mode, ahead, withdrawal};
use offramp_kinds::{creation_time, time};

const POD_STOPS_IN: u64 = 10;
const INSTANCE_ENDS_IN: u64 = 30;
/// For a workload none of whose pods shows its start.
const POD_STARTS_IN: u64 = 15;
/// Cluster API looks at a Node that it drains this often.
const CLUSTER_API_RETRY: u64 = 20;
/// A longer time from creation to available is not taken for a boot: the Machine has probably failed and recovered since.
const LONGEST_BOOT: Duration = Duration::from_secs(3600);
const HIGHER_SURGES_IN_PERCENT: [u32; 3] = [25, 50, 100];

/// All that the management cluster says about a rollout's speed.
pub(super) struct Terms {
    /// Of the present Machines, in no order.
    boots: Vec<u64>,
    is_managed: bool,
    drains_ahead: bool,
    /// How many drains may run at once. None if there is no limit.
    slots: Option<usize>,
}

impl Terms {
    /// None if no Machine shows how long it took to boot, or if a person replaces each.
    pub(super) fn new(
        cluster: &Cluster,
        pool: &MachineDeployment,
        machines: &[Machine],
        in_cluster: usize,
    ) -> Option<Self> {
        let boot = |machine: &Machine| {
            let available = machine
                .condition("Available")
                .filter(|_| machine.is_available())?;
            let took = time::elapsed(creation_time(machine)?, available.last_transition_time?);
            (took <= LONGEST_BOOT).then_some(took.as_secs())
        };
        let mut boots: Vec<_> = machines.iter().filter_map(boot).collect();
        // A Node that has flapped since its boot makes that look far longer than the others.
        let usual = boots.iter().min().map_or(0, |shortest| 2 * shortest + 60);
        boots.retain(|it| *it <= usual);
        let is_managed = marks::cluster_mode(cluster) == Some(Mode::Manage);
        let pacing = Pacing::of(cluster, Some(pool));
        let slots = |pace: &Pace, machines: usize| Some(pace.limit?.of(|| machines));
        let limits = [
            slots(&pacing.cluster, in_cluster),
            slots(&pacing.pool, machines.len()),
        ];
        (!boots.is_empty() && !pool.is_replaced_by_hand()).then(|| Self {
            boots,
            is_managed,
            drains_ahead: is_managed && ahead::is_on(cluster, pool) && !pool.is_autoscaled(),
            slots: limits.into_iter().flatten().min().filter(|_| is_managed),
        })
    }
}

/// `nodes` has the moves of each old Node, in the order in which they go.
pub(super) fn estimate(terms: &Terms, rollout: Rollout, nodes: &[Vec<Move>]) -> Estimate {
    let seconds_with = |max_surge| {
        u32::try_from(play(
            terms,
            Rollout {
                max_surge,
                ..rollout
            },
            nodes,
        ))
        .unwrap_or(u32::MAX)
    };
    let mut estimate = Estimate {
        seconds: seconds_with(rollout.max_surge),
        boot_seconds: (terms.boots.iter().sum::<u64>() / terms.boots.len().max(1) as u64) as u32,
        drains_are_limited: terms.slots.is_some(),
        higher_surges: Vec::new(),
    };
    let mut best = (rollout.max_surge, estimate.seconds);
    for percent in HIGHER_SURGES_IN_PERCENT {
        let max_surge = rollout.replicas.saturating_mul(percent).div_ceil(100);
        let seconds = seconds_with(max_surge);
        let gains_a_tenth = seconds < best.1 - best.1 / 10;
        if max_surge > best.0 && gains_a_tenth {
            best = (max_surge, seconds);
            let more_instances = max_surge - rollout.max_surge;
            estimate.higher_surges.push(HigherSurge {
                percent,
                more_instances,
                seconds,
            });
        }
    }
    estimate
}

/// When each of several things, such as a budget's evictions, is free again.
#[derive(Default)]
struct Lanes(BinaryHeap<Reverse<u64>>);

impl Lanes {
    /// Takes the first of `count` lanes that is free from `now` on, and returns when that is. [`Self::free_at`] gives it back.
    fn take(&mut self, count: usize, now: u64) -> u64 {
        match self.0.len() >= count {
            true => self.0.pop().map_or(now, |it| it.0.max(now)),
            false => now,
        }
    }

    fn free_at(&mut self, time: u64) {
        self.0.push(Reverse(time));
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    NewMachineAvailable,
    OldMachineGone,
}

fn play(terms: &Terms, rollout: Rollout, nodes: &[Vec<Move>]) -> u64 {
    let (replicas, old) = (rollout.replicas as usize, nodes.len());
    let minimum = replicas.saturating_sub(rollout.max_unavailable as usize);
    let (mut created, mut available, mut deleted, mut gone, mut now) = (0, 0, 0, 0, 0);
    let (mut slots, mut gates, mut events) = (Lanes::default(), HashMap::new(), BinaryHeap::new());
    // When each Node whose drain has begun is empty.
    let mut empty = Vec::new();
    let mut boots = terms.boots.iter().cycle();
    loop {
        while created < replicas && old - gone + created < replicas + rollout.max_surge as usize {
            events.push(Reverse((
                now + boots.next().unwrap_or(&0),
                Event::NewMachineAvailable,
            )));
            created += 1;
        }
        let spare = (old - deleted + available).saturating_sub(minimum);
        let to_delete = old.min(deleted + spare.saturating_sub(deleted - gone));
        let to_drain = if terms.drains_ahead {
            old.min(deleted + spare)
        } else {
            to_delete
        };
        for moves in nodes.iter().take(to_drain).skip(empty.len()) {
            let start = slots.take(terms.slots.unwrap_or(usize::MAX), now);
            let (is_empty_at, is_settled_at) = drain(moves, start, terms.is_managed, &mut gates);
            slots.free_at(is_settled_at);
            empty.push(is_empty_at);
        }
        let ends = empty[deleted..to_delete]
            .iter()
            .map(|it| now.max(*it) + INSTANCE_ENDS_IN);
        events.extend(ends.map(|time| Reverse((time, Event::OldMachineGone))));
        deleted = to_delete;

        let Some(Reverse((time, event))) = events.pop() else {
            return now;
        };
        now = time;
        match event {
            Event::NewMachineAvailable => available += 1,
            Event::OldMachineGone => gone += 1,
        }
    }
}

/// When the Node is seen to be empty, and when its moved pods are Ready too.
fn drain(
    moves: &[Move],
    start: u64,
    is_managed: bool,
    gates: &mut HashMap<Gate, Lanes>,
) -> (u64, u64) {
    let next_look = |time: u64| {
        if is_managed {
            time
        } else {
            start + (time - start).next_multiple_of(CLUSTER_API_RETRY)
        }
    };
    let (mut empty, mut settled) = (start, start);
    for pod in moves {
        let (starts_in, stops_in) = (
            pod.start.map_or(POD_STARTS_IN, u64::from),
            POD_STOPS_IN.min(pod.grace.into()),
        );
        let begin = next_look(pod.gate.map_or(start, |(gate, count)| {
            gates.entry(gate).or_default().take(count, start)
        }));
        let ready = begin + starts_in + if pod.stops_first { stops_in } else { 0 };
        let evicted = match pod.gate {
            Some((Gate::Surge(_), _)) => ready + withdrawal::DEFAULT_WAIT.as_secs(),
            _ => begin,
        };
        if let Some((gate, _)) = pod.gate {
            gates.entry(gate).or_default().free_at(ready);
        }
        (empty, settled) = (empty.max(evicted + stops_in), settled.max(ready));
    }
    (next_look(empty), settled.max(empty))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four Machines that boot in 100 s. Each has two pods that start in 15 s, all under one budget.
    fn estimated(
        max_surge: u32,
        is_managed: bool,
        slots: Option<usize>,
        allowed: usize,
    ) -> Estimate {
        let pod = Move {
            gate: Some((Gate::Budget(0), allowed)),
            start: Some(15),
            grace: 30,
            stops_first: false,
        };
        let terms = Terms {
            boots: vec![100],
            is_managed,
            drains_ahead: is_managed,
            slots,
        };
        estimate(
            &terms,
            Rollout {
                replicas: 4,
                max_surge,
                max_unavailable: 0,
            },
            &vec![vec![pod; 2]; 4],
        )
    }

    #[test]
    fn boots_drains_and_terminations_add_up_as_far_as_they_cannot_overlap() {
        for (name, estimate, seconds) in [
            (
                "Cluster API, one by one",
                estimated(1, false, None, 1),
                4 * (100 + 40 + 30),
            ),
            (
                "offramp, one by one",
                estimated(1, true, None, 1),
                4 * (100 + 25 + 30),
            ),
            (
                "the budget sets the pace",
                estimated(4, true, None, 1),
                100 + 7 * 15 + 10 + 30,
            ),
            (
                "three waves of terminations",
                estimated(4, true, Some(1), 8),
                100 + 10 + 3 * 30,
            ),
        ] {
            assert_eq!(estimate.seconds, seconds, "{name}");
        }
    }

    #[test]
    fn only_a_surge_that_is_higher_and_faster_is_offered() {
        let offered = |max_surge| {
            Vec::from_iter(
                estimated(max_surge, true, None, 1)
                    .higher_surges
                    .iter()
                    .map(|it| (it.percent, it.more_instances)),
            )
        };
        assert_eq!(offered(1), [(50, 1), (100, 3)]);
        assert_eq!(offered(4), []);
    }
}
