//! The offramp API, and clients that call it with deadlines, back-off, a retry budget and trace context.
//!
//! ```no_run
//! use std::time::Duration;
//! use offramp::client::{Connection, DrainClient};
//! use offramp::drain::v1::{DrainRequest, DrainStage, DrainTarget};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let drain = DrainClient::new(Connection::new("http://127.0.0.1:7401")?);
//! let target = DrainTarget { node: "worker-1".into(), ..Default::default() };
//! let mut request = DrainRequest { target: Some(target), ..Default::default() };
//! loop {
//!     let mut stream = drain.stream_drain(request.clone(), Duration::from_secs(300)).await?;
//!     while let Some(progress) = stream.next().await? {
//!         if progress.stage() == DrainStage::Drained {
//!             return Ok(());
//!         }
//!         request.checkpoint = progress.checkpoint;
//!     }
//! }
//! # }
//! ```

mod blocker;
pub mod client;
mod failure;
mod hold;
mod refs;
mod teardown;
pub mod text;
pub mod trace;

pub use blocker::rank_blockers;
pub use common::v1::{Blocker, BlockerReason, ClusterRef, ErrorReason, MachineRef, ObjectRef};
pub use failure::Failure;
pub use pbjson_types::{Duration, Timestamp};

/// The encoded descriptors of every service, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

macro_rules! generated {
    ($package:ident) => {
        pub mod $package {
            #[allow(clippy::all)]
            pub mod v1 {
                include!(concat!(
                    env!("OUT_DIR"),
                    "/offramp.",
                    stringify!($package),
                    ".v1.rs"
                ));
                include!(concat!(
                    env!("OUT_DIR"),
                    "/offramp.",
                    stringify!($package),
                    ".v1.serde.rs"
                ));
            }
        }
    };
}

generated!(common);
generated!(drain);
generated!(infra_teardown);
generated!(node_deletion);
generated!(scale_planner);
