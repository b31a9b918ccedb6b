//! Watching: what the orchestrator knows about the management cluster. Nothing here writes.

mod fleet;
mod providers;
mod streams;

pub(crate) use fleet::{Fleet, FleetChanges};
pub(crate) use providers::{LOOKUP_LIFE, ProviderObjects, Providers};
pub(crate) use streams::{Changes, cached, is_served};
