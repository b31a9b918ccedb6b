//! Everything that the orchestrator decides, and a Node's drain and a maintenance, which the CLI runs too.
//!
//! Nothing here reads a clock, waits, or talks to a server: the time and the objects are arguments, and
//! what to do is the result. This is a crate of its own so that it cannot import the code that watches,
//! acts or reports.

mod backoff;
pub mod burst;
mod caller;
mod clock;
pub mod hooks;
mod lookup;
pub mod maintenance;
pub mod node_drain;
pub mod queue;
pub mod removal;
pub mod rollout;
pub mod scale_down;
mod status_fields;
pub mod teardown;

pub use backoff::Backoff;
pub use clock::Clock;
pub use lookup::Lookup;
