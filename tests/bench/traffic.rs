//! How many real requests fail while a Node is emptied, each run on a fresh lab of real Nodes.

use offramp_tests::traffic::{Losses, Move, Tally, measure};

use crate::report::{heading, median};

/// "No request" is claimed of at least this many runs.
const FEWEST_SURGES: usize = 5;

pub async fn run(runs: usize) {
    heading("Failed requests to three Services, in each run, and the median of those sent");
    println!(
        "  {:<34}{:<28}{:<28}seconds",
        "", "new connections", "kept alive"
    );
    for (label, how, runs, has_target) in [
        ("kubectl drain", Move::KubectlDrain, runs, false),
        ("Cluster API", Move::ClusterApi, runs, false),
        ("offramp, no surge", Move::Drain(""), runs, false),
        (
            "--surge=always --withdraw-wait=0",
            Move::Drain("--surge=always --withdraw-wait=0"),
            runs,
            false,
        ),
        (
            "--surge=always",
            Move::Drain("--surge=always"),
            runs.max(FEWEST_SURGES),
            true,
        ),
        ("a Machine's removal", Move::Removal, runs, true),
        ("two Nodes at once", Move::TwoDrains, runs, true),
    ] {
        let mut samples = Vec::new();
        for _ in 0..runs {
            samples.push(measure(how).await);
        }
        let column = |of: fn(&Losses) -> Tally| {
            let failed = Vec::from_iter(samples.iter().map(|it| of(it).failed.to_string()));
            format!(
                "{} of {}",
                failed.join(", "),
                median(samples.iter().map(|it| of(it).sent as f64))
            )
        };
        let verdict = match samples.iter().all(|it| it.new.failed == 0) {
            _ if !has_target => "",
            true => " (target 0: met)",
            false => " (target 0: MISSED)",
        };
        let seconds = median(samples.iter().map(|it| it.took.as_secs_f64()));
        println!(
            "  {label:<34}{:<28}{:<28}{seconds:.1}{verdict}",
            column(|it| it.new),
            column(|it| it.kept_alive)
        );
    }
}
