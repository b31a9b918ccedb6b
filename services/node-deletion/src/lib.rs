//! Deletes a Node once it is proven to be the dead one, and frees what it held.

mod decide;
mod delete;
mod free;
pub mod grpc;
mod orphans;

pub use orphans::isolated_pods;
