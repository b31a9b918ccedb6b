//! Reads the workload cluster into an [`Observation`] of one Node, and the [`Peers`] that explain its budgets.

mod details;
mod jobs;
mod observation;
mod observer;
mod peers;
mod polled;

pub(crate) use details::DetailReader;
pub(crate) use jobs::{JobFate, JobFates};
pub(crate) use observation::{Details, Key, Observation, Volume, Wanted};
pub(crate) use observer::{Observer, SurroundingsReader, budgets_for};
pub(crate) use peers::{PeerWatches, Peers};
