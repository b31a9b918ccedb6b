//! The cheapest set of victims: the least harm, then balanced zones, then the fewest moves.
//!
//! Harms are weighed and added up, so one that every candidate has makes no difference between them. If there are few
//! enough possible sets, all are compared. Otherwise the victims are picked greedily, which can miss the best set.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use offramp::Failure;
use offramp_forecast::{Forecaster, Model};

use super::{Cost, harms, nodes_of, zone_sizes};

/// Up to this many sets are all compared. Beyond it, victims are picked one by one.
const MAX_SETS: usize = 2000;
/// What moving a pod adds to `effort`, in which a volume counts 1.
const POD_WEIGHT: usize = 4;
/// What each round of evictions under one budget adds to `effort`.
const ROUND_WEIGHT: usize = 2;
/// A candidate whose harm has risen since it was queued goes back into the queue, at most this often. In a cluster that
/// is filling up, each victim raises the harm of all the others, so the work needs a bound.
const MAX_REQUEUES: usize = 3;
/// If victims were removed one at a time, the pods of the first might take the only room that suits a later one's. So
/// up to this many victims in a row are removed together, and only then are their pods fixed where they landed.
const PACKED_TOGETHER: usize = 8;

/// Returns `settled`, which go in any case, followed by the best `count` of `candidates`. Machines are indexes into
/// `costs`. The forecaster is left as it was.
pub(super) fn choose(
    model: &Model,
    forecaster: &mut Forecaster,
    costs: &[Cost],
    settled: &[usize],
    candidates: &[usize],
    count: usize,
) -> Result<Vec<usize>, Failure> {
    let mut chooser = Chooser {
        model,
        forecaster,
        costs,
        zones: costs.iter().map(|cost| cost.zone).collect(),
        own_harm: Vec::new(),
    };
    for at in 0..costs.len() {
        let own_harm = chooser.weigh(&[at])?.own;
        chooser.own_harm.push(own_harm);
    }
    let mut chosen = match subsets(candidates, count) {
        Some(sets) => chooser.best_of(settled, sets)?,
        None => chooser.one_by_one(settled, candidates, count)?,
    };
    chosen.sort_by_cached_key(|at| (chooser.own_harm[*at], chooser.effort(&[*at]), *at));
    Ok([settled, &chosen].concat())
}

struct Chooser<'a, 'model> {
    model: &'a Model<'a>,
    forecaster: &'a mut Forecaster<'model>,
    costs: &'a [Cost<'a>],
    zones: Vec<&'a str>,
    /// By Machine: the harm that its removal does however much room there is.
    own_harm: Vec<usize>,
}

/// A candidate in the queue of its zone. The fields are in the order in which they decide.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Queued {
    /// Its harm when it was last weighed. Removing other Machines can only have raised it since.
    harm: usize,
    effort: usize,
    machine: usize,
    requeues: usize,
}

impl Chooser<'_, '_> {
    /// The harm of removing these Machines together. The removal is undone.
    fn weigh(&mut self, victims: &[usize]) -> Result<harms::Weight, Failure> {
        let trial = self.forecaster.remove(&nodes_of(self.costs, victims))?;
        let troubles = self.forecaster.take_back(trial);
        Ok(harms::weigh(
            victims.iter().map(|at| &self.costs[*at].load),
            &troubles,
        ))
    }

    /// How much removing these Machines together moves: their pods, their volumes, and the rounds of evictions under
    /// the budget that needs the most. A budget with 6 pods on them that lets 2 be down at once needs 3 rounds.
    fn effort(&self, victims: &[usize]) -> usize {
        let mut moved = 0;
        let mut pods_by_budget = HashMap::<usize, usize>::new();
        for load in victims.iter().map(|at| &self.costs[*at].load) {
            moved += load.pods * POD_WEIGHT + load.volumes;
            for budget in &load.budgets {
                *pods_by_budget.entry(*budget).or_default() += 1;
            }
        }
        let rounds = pods_by_budget.into_iter().map(|(budget, pods)| {
            let budget = self.model.budget(budget);
            let at_once =
                usize::try_from(budget.expected.saturating_sub(budget.desired)).unwrap_or(0);
            pods.div_ceil(at_once.max(1))
        });
        moved + ROUND_WEIGHT * rounds.max().unwrap_or(0)
    }

    fn best_of(&mut self, settled: &[usize], sets: Vec<Vec<usize>>) -> Result<Vec<usize>, Failure> {
        let mut ranked = Vec::new();
        for set in sets {
            let all = [settled, &set].concat();
            let least_harm: usize = all.iter().map(|at| self.own_harm[*at]).sum();
            // For a given number of Machines, the sum of squares is least when the zones are even.
            let imbalance: usize = zone_sizes(&self.zones, &all)
                .values()
                .map(|size| size * size)
                .sum();
            ranked.push((least_harm, imbalance, self.effort(&all), set));
        }
        ranked.sort_unstable();
        // A forecast is expensive, and can only add to a set's `least_harm`. So the sets are forecast in the order of
        // that lower bound, and only until no later set can win.
        let mut best: Option<(usize, usize, usize, Vec<usize>)> = None;
        for (least_harm, imbalance, effort, set) in ranked {
            let lower_bound = (least_harm, imbalance, effort, set.clone());
            if best.as_ref().is_some_and(|best| *best <= lower_bound) {
                break;
            }
            let harm = self.weigh(&[settled, &set].concat())?.total;
            let rank = (harm.max(least_harm), imbalance, effort, set);
            if best.as_ref().is_none_or(|best| rank < *best) {
                best = Some(rank);
            }
        }
        Ok(best.map(|(.., set)| set).unwrap_or_default())
    }

    /// Picks the victims greedily. Each zone has a queue of its candidates, and the next victim is the head with the
    /// least harm, from the fullest zone if several tie. A head is weighed again before it is taken.
    fn one_by_one(
        &mut self,
        settled: &[usize],
        candidates: &[usize],
        count: usize,
    ) -> Result<Vec<usize>, Failure> {
        let mut queues = BTreeMap::<&str, BinaryHeap<Reverse<Queued>>>::new();
        for &machine in candidates {
            let queued = Queued {
                harm: self.own_harm[machine],
                effort: self.effort(&[machine]),
                machine,
                requeues: 0,
            };
            queues
                .entry(self.costs[machine].zone)
                .or_default()
                .push(Reverse(queued));
        }
        let mut sizes = zone_sizes(&self.zones, settled);
        // An empty trial marks the moment to go back to at the end.
        let start = self.forecaster.remove(&[])?;
        // Victims that are still in the forecaster's world, and the harm that they do together.
        let mut recent = settled.to_vec();
        let mut recent_harm = self.weigh(&recent)?.total;
        let mut chosen = Vec::new();
        while chosen.len() < count {
            if recent.len() >= PACKED_TOGETHER {
                self.forecaster.remove(&nodes_of(self.costs, &recent))?;
                recent.clear();
                recent_harm = 0;
            }
            let heads = queues
                .iter()
                .filter_map(|(zone, queue)| Some((*zone, queue.peek()?.0)));
            let Some((zone, next)) =
                heads.min_by_key(|(zone, head)| (head.harm, Reverse(sizes[zone]), *head))
            else {
                break;
            };
            let queue = queues.entry(zone).or_default();
            queue.pop();
            let together = self.weigh(&[&recent[..], &[next.machine]].concat())?.total;
            let harm = together.saturating_sub(recent_harm);
            if harm > next.harm && next.requeues < MAX_REQUEUES {
                queue.push(Reverse(Queued {
                    harm,
                    requeues: next.requeues + 1,
                    ..next
                }));
            } else {
                *sizes.entry(zone).or_default() -= 1;
                chosen.push(next.machine);
                recent.push(next.machine);
                recent_harm = together;
            }
        }
        self.forecaster.take_back(start);
        Ok(chosen)
    }
}

/// Every subset of `items` that has `count` members. None if there are too many, or they are too large to compare.
fn subsets(items: &[usize], count: usize) -> Option<Vec<Vec<usize>>> {
    // Works out the binomial coefficient, and gives up as soon as it passes `MAX_SETS`.
    let shorter = count.min(items.len() - count);
    let number = (0..shorter).try_fold(1, |sets: usize, at| {
        Some(sets * (items.len() - at) / (at + 1)).filter(|sets| *sets <= MAX_SETS)
    })?;
    if number * items.len() > MAX_SETS * 50 {
        return None;
    }
    let mut sets = vec![Vec::new()];
    for (at, item) in items.iter().enumerate() {
        let with: Vec<_> = sets
            .iter()
            .filter(|set| set.len() < count)
            .map(|set: &Vec<usize>| [set.as_slice(), &[*item]].concat())
            .collect();
        sets.retain(|set| set.len() + (items.len() - at - 1) >= count);
        sets.extend(with);
    }
    Some(sets)
}
