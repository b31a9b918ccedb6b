//! What would happen if Nodes left a cluster: what moves where, what blocks, and what is lost. No I/O, no clock.
//!
//! Drain's preview, the scale planner and `check` all ask this crate. Each layer imports only those above it.
//!
//! ```text
//! Snapshot    the cluster's objects, cut down as they are read
//!    |
//! Model       the snapshot with indexes, and with how each Node would be drained
//!    |
//! Forecaster  plays the drains through on a World that it can take back, and returns Troubles
//!    |
//! findings    Troubles grouped by cause and workload, in words and with remedies
//! ```
//!
//! It assumes that the cluster is otherwise at rest, that a pod which is starting becomes Ready, and that a
//! replacement is as healthy as the pod it replaces. It follows the scheduler's hard rules and its preemption.
//! Which of the fitting Nodes the scheduler picks is unknown, so a tight cluster is played through several times.

mod findings;
mod forecaster;
mod model;
pub mod quota;
mod resources;
mod run;
mod snapshot;
#[cfg(test)]
mod tests;
mod trouble;
mod world;

pub use findings::{MAX_NODES_IN_FINDING, Reporter, WithdrawalTerms, dropped_requests, unknowns};
pub use forecaster::{Forecaster, Trial};
pub use model::{DrainStyle, Gate, Load, Model, Move};
pub use resources::thousandths;
pub use run::Departure;
pub use snapshot::{
    ListedNode, ListedPod, ListedWorkload, Probe, Rejection, Request, Snapshot, ZONE,
};
pub use trouble::{Denial, Lack, Refused, Trouble, TroubleKind};

/// Indexes into a [`Model`]. Nodes and pods are in the order of their names.
pub type NodeId = usize;
pub type PodId = usize;
pub type BudgetId = usize;
