//! The cheapest set of victims: the least harm, then balanced zones, then the fewest moves.
//!
//! Harms are weighed and added up, so one that every candidate has makes no difference between them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use offramp::Failure;
use offramp_forecast::{Forecaster, Model};

use super::{Cost, harms, nodes_of};

/// Up to this many sets are all compared. Beyond it, victims are picked one by one.
const MAX_SETS: usize = 2000;
const POD_WEIGHT: usize = 4;
const ROUND_WEIGHT: usize = 2;
/// In a cluster that is filling up, each victim makes all the others worse. This bounds the work of following that.
const MAX_REQUEUES: usize = 3;
/// Placed one victim at a time, the pods of the first may take the only room that would do for a later one's. So
/// the pods of up to this many victims in a row are placed together, and only then fixed where they are.
const PACKED_TOGETHER: usize = 8;

/// `settled`, then `count` of `candidates`. Machines are indexes in name order. The forecaster is left as it was.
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
    /// By Machine: the harm that its removal does however much room there is.
    own_harm: Vec<usize>,
}

/// A candidate in the queue of its zone. The fields are in the order in which they decide.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Queued {
    /// When it was last weighed. Removing others can only have raised it.
    harm: usize,
    effort: usize,
    machine: usize,
    requeues: usize,
}

impl<'a> Chooser<'a, '_> {
    fn weigh(&mut self, victims: &[usize]) -> Result<harms::Weight, Failure> {
        let trial = self.forecaster.remove(&nodes_of(self.costs, victims))?;
        let troubles = self.forecaster.take_back(trial);
        Ok(harms::weigh(
            victims.iter().map(|at| &self.costs[*at].load),
            &troubles,
        ))
    }

    /// Pods and volumes moved, and how many rounds of evictions the busiest budget needs for all of them together.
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

    fn zone_sizes(&self, without: &[usize]) -> BTreeMap<&'a str, usize> {
        let mut sizes = BTreeMap::<&str, usize>::new();
        for cost in self.costs {
            *sizes.entry(cost.zone).or_default() += 1;
        }
        for at in without {
            *sizes.entry(self.costs[*at].zone).or_default() -= 1;
        }
        sizes
    }

    fn best_of(&mut self, settled: &[usize], sets: Vec<Vec<usize>>) -> Result<Vec<usize>, Failure> {
        let mut ranked = Vec::new();
        for set in sets {
            let all = [settled, &set].concat();
            let least_harm: usize = all.iter().map(|at| self.own_harm[*at]).sum();
            let imbalance: usize = self.zone_sizes(&all).values().map(|size| size * size).sum();
            ranked.push((least_harm, imbalance, self.effort(&all), set));
        }
        ranked.sort_unstable();
        // A forecast is the dear part, so they are made in that order, and only until no later set can win.
        let mut best = None;
        for (least_harm, imbalance, effort, set) in ranked {
            let mut rank = (least_harm, imbalance, effort, set);
            if best.as_ref().is_some_and(|best| *best <= rank) {
                break;
            }
            rank.0 = self
                .weigh(&[settled, &rank.3].concat())?
                .total
                .max(least_harm);
            if best.as_ref().is_none_or(|best| rank < *best) {
                best = Some(rank);
            }
        }
        Ok(best.map(|(.., set)| set).unwrap_or_default())
    }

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
        let mut sizes = self.zone_sizes(settled);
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

/// None if there are too many, or they are too large to compare.
fn subsets(items: &[usize], count: usize) -> Option<Vec<Vec<usize>>> {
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
