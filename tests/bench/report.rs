//! Samples, medians, and verdicts against targets.

use std::{process::Command, time::Instant};

use jiff::Timestamp;
use offramp_tests::control_plane::ControlPlane;
use offramp_tests::process::Process;

#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub seconds: f64,
    pub requests: f64,
    pub mebibytes: f64,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn heading(title: &str) {
    println!("\n{title}");
}

fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, 0.0), |(low, high), value| {
        (low.min(value), high.max(value))
    })
}

/// Prints the median and range of one figure, and returns the median.
pub fn figure(label: &str, unit: &str, values: impl Iterator<Item = f64> + Clone) -> f64 {
    let middle = median(values.clone());
    let (low, high) = range(values.clone());
    let count = values.count();
    println!("  {label:<24}{middle:8.2} {unit} ({low:.2} to {high:.2}, n={count})");
    middle
}

/// Prints one program's line, and returns its medians.
pub fn line(program: &str, samples: &[Sample]) -> Sample {
    let of = |field: fn(&Sample) -> f64| median(samples.iter().map(field));
    let seconds = of(|it| it.seconds);
    let requests = of(|it| it.requests);
    let mebibytes = of(|it| it.mebibytes);
    let (low, high) = range(samples.iter().map(|it| it.seconds));
    println!(
        "  {program:<24}{seconds:8.2} s ({low:.2} to {high:.2}, n={}){requests:7.0} requests{mebibytes:6.0} MiB",
        samples.len()
    );
    Sample {
        seconds,
        requests,
        mebibytes,
    }
}

pub fn at_least(what: &str, ratio: f64, target: f64) {
    println!(
        "  {what}: {ratio:.2} (target at least {target}: {})",
        if ratio >= target { "met" } else { "MISSED" }
    );
}

pub fn at_most(what: &str, ratio: f64, target: f64) {
    println!(
        "  {what}: {ratio:.2} (target at most {target}: {})",
        if ratio <= target { "met" } else { "MISSED" }
    );
}

/// From the audit log: the requests of the programs whose names start with `agent`.
pub fn requests_since(plane: &ControlPlane, agent: &str, since: Timestamp) -> f64 {
    plane
        .audit(agent)
        .iter()
        .filter(|request| request.time >= since && request.agent.starts_with(agent))
        .count() as f64
}

/// Runs a command that must succeed. Returns its time and peak memory, and its output. Requests are not counted.
pub async fn measure(command: Command) -> (Sample, String) {
    measure_to_exit(command, 0).await
}

/// The same, for a command that is to end with `code`.
pub async fn measure_to_exit(command: Command, code: i32) -> (Sample, String) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let started = Instant::now();
    let mut process = Process::start(command, log.path().to_owned());
    let mut mebibytes = 0.0;
    while process.exit_status().is_none() && started.elapsed().as_secs() < 1800 {
        mebibytes = process.memory("VmHWM").max(mebibytes);
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
    assert!(
        process
            .exit_status()
            .is_some_and(|status| status.code() == Some(code)),
        "{}",
        process.log_tail(20)
    );
    (
        Sample {
            seconds: started.elapsed().as_secs_f64(),
            requests: 0.0,
            mebibytes,
        },
        process.log(),
    )
}
