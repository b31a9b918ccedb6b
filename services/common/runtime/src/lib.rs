//! What offramp's programs share at their edges: flags, serving, authentication, deadlines and telemetry.

pub mod admin;
mod auth;
mod calls;
mod gate;
mod interrupts;
pub mod kubeconfig;
mod limits;
pub mod metrics;
mod program;
mod recorded_span;
mod server;
mod stop;
mod streams;
mod telemetry;
mod tls;

pub use auth::{Access, Verb};
pub use calls::{Calls, off_the_runtime};
pub use interrupts::catch_interrupts;
pub use program::{Program, pod_name, run};
pub use recorded_span::{LOGS_ONLY, RecordedSpan};
pub use server::{MAX_REQUEST_BYTES, ServerArgs, ServiceName, require_loopback};
pub use stop::Stop;
pub use streams::{Messages, Progress};
