//! Empties a Node as fast as its PodDisruptionBudgets ("budgets") allow, or says what holds it.
//!
//! The folders follow a call's flow, and each imports only those above it:
//!
//! - `request` checks what is asked, and finds the Node.
//! - `read` keeps an observation of the Node current.
//! - `decide` turns that into writes and waits. It is pure.
//! - `act` sends the writes.
//! - `explain` turns the waits into blockers. It is pure.
//! - `calls` runs these steps for each RPC.
//!
//! Terms used throughout:
//!
//! - To *force* a pod is to delete it instead of evicting it, which bypasses its budget, or to end its running grace
//!   period.
//! - To *fence* a Node whose instance is proven to be off is to taint it out-of-service and force its pods.
//! - To *surge* is to start a pod's replacement before the pod is evicted. For that the pod is *isolated*: taken out
//!   of its ReplicaSet while it goes on serving.
//! - To *withdraw* an isolated pod is to take it out of its Services and its budget, a moment before its eviction.

mod act;
mod calls;
mod decide;
mod explain;
pub mod grpc;
mod read;
mod request;

pub use request::Management;
