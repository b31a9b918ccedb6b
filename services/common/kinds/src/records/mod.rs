//! offramp's own records. Users keep these across upgrades: add optional fields, and never rename or remove one.

mod blocker;
pub mod condition;
mod history;
mod maintenance;
mod names;
mod outcome;
mod removal;
mod spelled_out;
mod teardown;
mod timeline;

pub use blocker::{StoredBlocker, StoredRef, store_blockers};
pub use history::{Request, Wait, follow_waits, waits_that_mattered};
pub use maintenance::*;
pub use names::*;
pub use removal::*;
pub use spelled_out::spelled_out;
pub use teardown::*;
pub use timeline::{StepRecord, Why};

use std::time::Duration;

/// How long a finished record is kept.
pub const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
