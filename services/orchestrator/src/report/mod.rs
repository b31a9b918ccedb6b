//! Reporting: showing what has been decided in Events and metrics. No decision depends on it.

mod events;
mod metrics;
mod removal;
pub(crate) mod scale_down;
mod teardown;

pub(crate) use events::Events;
pub(crate) use metrics::Metrics;
pub(crate) use removal::RemovalReport;
pub(crate) use teardown::TeardownReport;
