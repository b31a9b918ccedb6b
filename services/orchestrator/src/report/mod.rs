//! Reporting: showing what has been decided in Events, metrics and traces. No decision depends on it.

mod cluster_metrics;
mod events;
mod maintenance;
mod metrics;
mod removal;
pub(crate) mod scale_down;
mod settings;
mod teardown;
pub(crate) mod trace;

pub(crate) use cluster_metrics::{ClusterMetrics, RemovalStart};
pub(crate) use events::{Events, capi_reference};
pub(crate) use maintenance::MaintenanceReport;
pub(crate) use metrics::Metrics;
pub(crate) use removal::{RemovalReport, machine_reference};
pub(crate) use settings::SettingsReport;
pub(crate) use teardown::TeardownReport;
