//! The program's Prometheus registry. Label values come from fixed sets, unless their series are removed with their object.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use prometheus_client::registry::{Metric, Registry};

pub type Labels = Vec<(&'static str, String)>;
pub type Counters = Family<Labels, Counter>;
pub type Stopwatches = Family<Labels, Counter<f64, AtomicU64>>;
pub type Gauges = Family<Labels, Gauge>;
pub type Durations = Family<Labels, Histogram, fn() -> Histogram>;

static REGISTRY: LazyLock<Mutex<Registry>> =
    LazyLock::new(|| Mutex::new(Registry::with_prefix("offramp")));

pub fn counters(name: &str, help: &str) -> Counters {
    register(name, help, Counters::default())
}

/// Counters of seconds.
pub fn stopwatches(name: &str, help: &str) -> Stopwatches {
    register(name, help, Stopwatches::default())
}

pub fn gauges(name: &str, help: &str) -> Gauges {
    register(name, help, Gauges::default())
}

/// Buckets from 25 ms to two hours.
pub fn durations(name: &str, help: &str) -> Durations {
    register(
        name,
        help,
        Durations::new_with_constructor(|| Histogram::new(exponential_buckets(0.025, 4.0, 10))),
    )
}

fn register<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    REGISTRY.lock().register(name, help, metric.clone());
    metric
}

pub(crate) fn render() -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &REGISTRY.lock())?;
    Ok(text)
}
