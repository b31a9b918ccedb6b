//! Everything that the orchestrator decides.
//!
//! Nothing here reads a clock, waits, or talks to a server: the time and the objects are arguments, and
//! what to do is the result. This is a crate of its own so that it cannot import the code that watches,
//! acts or reports.

mod backoff;
pub mod hooks;
mod lookup;
pub mod queue;
pub mod removal;
pub mod scale_down;
mod status_fields;
pub mod teardown;

pub use backoff::Backoff;
pub use lookup::Lookup;
