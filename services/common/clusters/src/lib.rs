//! Reaching workload clusters: their kubeconfig Secrets, shared watches, and what their errors mean.

mod errors;
mod kubeconfig;
mod mirror;
mod nodes;
mod workloads;

pub use errors::{absent_is_none, ask, ask_management, explain, silence, with_timeout};
pub use mirror::Mirror;
pub use nodes::{find_node, pods_on};
pub use workloads::{Target, Workload, Workloads};
