//! offramp's verdicts against the real scheduler, controllers, admission chain and Cluster API, on generated clusters.
//!
//! Each seed makes a cluster, asks `check` about it, and then really takes Nodes out: by hand, by deleting a Machine, or
//! by a rollout. If that sticks, the first remedy of each blocker is followed. The judge reads offramp's printed answers
//! and the API, and shares no code with offramp.
//!
//! `OFFRAMP_FORECASTS` is a number of seeds, or a list of them such as `7,19,`.

mod apps;
mod cluster;
mod departure;
mod guards;
mod pods;
mod trial;

use std::collections::BTreeMap;
use std::{panic::AssertUnwindSafe, sync::Arc};

use futures::{FutureExt, StreamExt};
use tokio::sync::OnceCell;
use trial::{Fault, Said, Trial};

use crate::support::*;

const SEEDS_IN_CI: &str = "6";
/// A trial mostly waits.
const AT_ONCE: usize = 24;
/// Finished scenes leave work for Cluster API, so a long run moves on to a new lab.
const SEEDS_FOR_ONE_LAB: usize = 100;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn verdicts_come_true_and_first_remedies_work() {
    let wanted = std::env::var("OFFRAMP_FORECASTS").unwrap_or(SEEDS_IN_CI.to_owned());
    let seeds: Vec<u64> = match wanted.parse() {
        Ok(count) => (0..count).collect(),
        Err(_) => wanted
            .split_terminator(',')
            .map(|it| it.parse().unwrap())
            .collect(),
    };
    let with_a_lab = |seeds: &[u64]| {
        let lab = Arc::new(OnceCell::new());
        Vec::from_iter(seeds.iter().map(|seed| (lab.clone(), *seed)))
    };
    let trials = futures::stream::iter(seeds.chunks(SEEDS_FOR_ONE_LAB).flat_map(with_a_lab))
        .map(|(lab, seed)| AssertUnwindSafe(try_seed(lab, seed)).catch_unwind())
        .buffer_unordered(AT_ONCE);
    let trials: Vec<_> = trials.collect().await;
    let broken = trials.iter().filter(|it| it.is_err()).count();
    let trials: Vec<_> = trials.into_iter().flatten().collect();

    let mut outcomes = BTreeMap::<_, usize>::new();
    let mut faults = BTreeMap::<_, Vec<_>>::new();
    for trial in &trials {
        *outcomes.entry((trial.said, trial.happened)).or_default() += 1;
        for fault in &trial.faults {
            faults.entry(*fault).or_default().push(trial.seed);
        }
    }
    let sum = |count: fn(&Trial) -> usize| trials.iter().map(count).sum::<usize>();
    println!("what check said, and what happened: {outcomes:?}");
    println!(
        "first remedies: {} commands, and {} pieces of advice",
        sum(|it| it.commands),
        sum(|it| it.advice)
    );
    println!("faults, with their seeds: {faults:?}");

    assert_eq!(broken, 0, "trials that panicked");
    let false_alarms = faults.remove(&Fault::FalseAlarm).unwrap_or_default();
    assert_eq!(faults, BTreeMap::new());
    assert!(
        false_alarms.len() * 50 <= trials.len(),
        "\"blocks\" with no doubt, and it drained: {false_alarms:?}"
    );
    assert!(
        trials.iter().any(|it| it.said == Said::Clean),
        "a check that always has a doubt is never wrong here"
    );
}

async fn try_seed(lab: Arc<OnceCell<Arc<Lab>>>, seed: u64) -> Trial {
    let start = async || {
        let lab = tokio::task::spawn_blocking(Lab::private).await.unwrap();
        apps::prepare(&lab).await;
        lab
    };
    let trial = trial::run(lab.get_or_init(start).await.clone(), seed).await;
    let (way, said, happened, faults) = (trial.way, trial.said, trial.happened, &trial.faults);
    println!("seed {seed}, {way:?}: {said:?}, {happened:?} {faults:?}");
    if !faults.is_empty() {
        println!("{}", trial.log);
    }
    trial
}
