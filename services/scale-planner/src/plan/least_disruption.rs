//! The cheapest set of victims: harm nobody, then keep zones balanced, then move the least.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};

use super::costs::Model;
use super::packing::Packing;

/// Up to this many sets are all compared. Beyond it, victims are picked one by one.
const MOST_SETS: usize = 2000;
const POD_WEIGHT: usize = 4;
const ROUND_WEIGHT: usize = 2;

/// `settled`, then `count` of `candidates`. Machines are indexes in name order.
pub(super) fn choose(
    model: &Model,
    settled: &[usize],
    candidates: &[usize],
    count: usize,
) -> Vec<usize> {
    let mut chosen = match subsets(candidates, count) {
        Some(sets) => best_of(model, settled, sets),
        None => one_by_one(model, settled, candidates, count),
    };
    chosen.sort_by_cached_key(|at| (is_harmful(model, *at), effort(model, &[*at]), *at));
    [settled, &chosen].concat()
}

fn is_harmful(model: &Model, at: usize) -> bool {
    !model.costs[at].harms.is_empty()
}

/// Pods and volumes moved, and the rounds that the busiest budget needs for all of them together.
fn effort(model: &Model, victims: &[usize]) -> usize {
    let (mut drawn, mut moved) = (HashMap::<usize, usize>::new(), 0);
    for cost in victims.iter().map(|at| &model.costs[*at]) {
        moved += cost.pods.len() * POD_WEIGHT + cost.volumes;
        cost.pods
            .iter()
            .filter_map(|mover| mover.budget)
            .for_each(|budget| *drawn.entry(budget).or_default() += 1);
    }
    moved
        + ROUND_WEIGHT
            * drawn
                .into_iter()
                .map(|(budget, pods)| pods.div_ceil(model.budget_widths[budget]))
                .max()
                .unwrap_or(0)
}

fn zone_sizes<'a>(model: &Model<'a>, without: &[usize]) -> BTreeMap<&'a str, usize> {
    let mut sizes = BTreeMap::<&str, usize>::new();
    model
        .costs
        .iter()
        .for_each(|cost| *sizes.entry(cost.zone).or_default() += 1);
    without
        .iter()
        .for_each(|at| *sizes.entry(model.costs[*at].zone).or_default() -= 1);
    sizes
}

/// None if there are too many, or they are too large to compare.
fn subsets(items: &[usize], count: usize) -> Option<Vec<Vec<usize>>> {
    let shorter = count.min(items.len() - count);
    let number = (0..shorter).try_fold(1, |sets: usize, at| {
        Some(sets * (items.len() - at) / (at + 1)).filter(|sets| *sets <= MOST_SETS)
    })?;
    if number * items.len() > MOST_SETS * 50 {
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

fn best_of(model: &Model, settled: &[usize], mut sets: Vec<Vec<usize>>) -> Vec<usize> {
    let harmful = |set: &[usize]| set.iter().filter(|at| is_harmful(model, **at)).count();
    sets.sort_by_cached_key(|set| {
        let all = [settled, set].concat();
        (
            harmful(set),
            zone_sizes(model, &all)
                .values()
                .map(|size| size * size)
                .sum::<usize>(),
            effort(model, &all),
            set.clone(),
        )
    });
    // Packing is the dear part, so it is done in that order, and only until no later set can win.
    let (mut packing, mut best) = (Packing::new(model), None::<(usize, Vec<usize>)>);
    for set in sets {
        if best
            .as_ref()
            .is_some_and(|(harm, _)| *harm <= harmful(&set))
        {
            break;
        }
        let outcome = packing.remove(&[settled, &set].concat());
        let harm = harmful(&set) + outcome.stranded.len();
        packing.undo(outcome);
        if best.as_ref().is_none_or(|(least, _)| harm < *least) {
            best = Some((harm, set));
        }
    }
    best.map(|(_, set)| set).unwrap_or_default()
}

fn one_by_one(model: &Model, settled: &[usize], candidates: &[usize], count: usize) -> Vec<usize> {
    let mut ranked: Vec<_> = candidates
        .iter()
        .map(|at| (effort(model, &[*at]), *at))
        .collect();
    ranked.sort_unstable();
    let (mut packing, mut sizes, mut chosen) =
        (Packing::new(model), zone_sizes(model, settled), Vec::new());
    packing.remove(settled);
    // Each pass accepts more: first nobody is hurt, then a Machine's own harms, then stranded pods too.
    for (allows_harm, allows_stranding) in [(false, false), (true, false), (true, true)] {
        let mut queues = BTreeMap::<&str, VecDeque<(usize, usize)>>::new();
        for entry in ranked
            .iter()
            .filter(|(_, at)| allows_harm || !is_harmful(model, *at))
        {
            queues
                .entry(model.costs[entry.1].zone)
                .or_default()
                .push_back(*entry);
        }
        while chosen.len() < count {
            let fullest = queues
                .iter_mut()
                .filter(|(_, queue)| !queue.is_empty())
                .min_by_key(|(zone, queue)| (Reverse(sizes[*zone]), queue[0]));
            let Some((_, at)) = fullest.and_then(|(_, queue)| queue.pop_front()) else {
                break;
            };
            let outcome = packing.remove(&[at]);
            if outcome.stranded.is_empty() || allows_stranding {
                *sizes.entry(model.costs[at].zone).or_default() -= 1;
                chosen.push(at);
            } else {
                packing.undo(outcome);
            }
        }
        chosen.sort_unstable();
        ranked.retain(|(_, at)| chosen.binary_search(at).is_err());
    }
    chosen
}
