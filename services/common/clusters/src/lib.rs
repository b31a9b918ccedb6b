//! Reaching workload clusters: their kubeconfig Secrets, one shared view of each, and what their errors mean.

mod changes;
mod down_webhook;
mod dry_run;
mod errors;
mod extra_pod;
mod kubeconfig;
mod label_rules;
mod lingering;
mod mirror;
mod nodes;
mod prospects;
mod recent;
mod snapshot_memory;
mod survey;
mod trim;
mod view;
mod watches;
mod workload_cluster;
mod workload_clusters;

pub use down_webhook::{RegisteredWebhook, identify_webhook};
pub use dry_run::Rehearsal;
pub use errors::{
    absent_is_none, api_timed_out, explain, not_a_management_cluster, request, request_management,
    with_timeout,
};
pub use extra_pod::ExtraPod;
pub use label_rules::read_label_rules;
pub use mirror::{Mirrored, version};
pub use nodes::{find_node, pods_on, target_mismatch};
pub use prospects::{Cramped, RefusedWorkload};
pub use recent::RecentReads;
pub use snapshot_memory::{Reservation, SnapshotMemory};
pub use survey::{Survey, list_management};
pub use view::{HashSelector, Selectors, View};
pub use workload_cluster::WorkloadCluster;
pub use workload_clusters::{MANAGEMENT_READS_SHARED_FOR, Target, WorkloadClusters};
