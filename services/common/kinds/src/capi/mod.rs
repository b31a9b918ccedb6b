//! Cluster API's objects, cut down to the fields that offramp uses. They are only ever patched, never replaced.

mod cluster;
mod drain_rule;
mod holds;
mod machine;
mod pool;
mod rollout;

pub use cluster::{Cluster, ClusterSpec};
pub use drain_rule::{DrainBehavior, MachineDrainRule};
pub use holds::{
    finalizer_blocker, hold_blocker, hook_blockers, machine_blockers, paused_blocker,
    since_last_progress, skip_drain_command, unpause_remedy,
};
pub use machine::{DeletionStage, Machine};
pub use pool::{MachineDeployment, MachinePool, MachineSet, Pool, PoolKind};
pub use rollout::rollout_limits;

use jiff::Timestamp;
use offramp::drain::v1::DrainOptions;
use serde::{Deserialize, Serialize};

pub const GROUP: &str = "cluster.x-k8s.io";
pub const VERSION: &str = "v1beta2";
pub const API_VERSION: &str = "cluster.x-k8s.io/v1beta2";

pub const CLUSTER_NAME_LABEL: &str = "cluster.x-k8s.io/cluster-name";
pub const CONTROL_PLANE_LABEL: &str = "cluster.x-k8s.io/control-plane";
pub const DEPLOYMENT_NAME_LABEL: &str = "cluster.x-k8s.io/deployment-name";
pub const AUTOSCALER_MINIMUM: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
pub const DRAIN_LABEL: &str = "cluster.x-k8s.io/drain";
pub const PAUSED: &str = "cluster.x-k8s.io/paused";
pub const DELETE_MACHINE: &str = "cluster.x-k8s.io/delete-machine";
pub const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
pub const EXCLUDE_DRAIN: &str = "machine.cluster.x-k8s.io/exclude-node-draining";
pub const EXCLUDE_VOLUME_WAIT: &str =
    "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach";
pub const PRE_DRAIN_HOOKS: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io";
pub const PRE_TERMINATE_HOOKS: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io";
pub const KCP_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/kcp-cleanup";
pub const MACHINE_FINALIZER: &str = "machine.cluster.x-k8s.io";
/// On a Node: the name of its Machine.
pub const MACHINE_ANNOTATION: &str = "cluster.x-k8s.io/machine";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub type_: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    #[serde(deserialize_with = "crate::time::none_if_out_of_range")]
    pub last_transition_time: Option<Timestamp>,
}

/// A provider's object, in the namespace of the object that refers to it.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(default, rename_all = "camelCase")]
#[schemars(!default)]
pub struct ProviderRef {
    pub api_group: String,
    pub kind: String,
    pub name: String,
}

macro_rules! namespaced_resource {
    ($kind:ident, $plural:literal) => {
        impl k8s_openapi::Resource for $kind {
            const API_VERSION: &'static str = $crate::capi::API_VERSION;
            const GROUP: &'static str = $crate::capi::GROUP;
            const KIND: &'static str = stringify!($kind);
            const VERSION: &'static str = $crate::capi::VERSION;
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = k8s_openapi::NamespaceResourceScope;
        }

        impl k8s_openapi::Metadata for $kind {
            type Ty = kube::core::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}
use namespaced_resource;

/// Cluster API's drain spares no pod, not even one that has no controller or that loses local data.
pub fn drain_options() -> DrainOptions {
    DrainOptions {
        allow_pods_without_controller: true,
        allow_local_data_loss: true,
        ..DrainOptions::default()
    }
}
