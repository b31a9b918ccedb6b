use std::time::Duration;

use jiff::Timestamp;
use kube::{ResourceExt, core::ObjectMeta};
use offramp::ClusterRef;
use serde::{Deserialize, Serialize};

use super::{
    CONTROL_PLANE_LABEL, Cluster, Condition, DELETE_FOR_MOVE, DEPLOYMENT_NAME_LABEL, PAUSED,
    ProviderRef, namespaced_resource,
};
use crate::{is_deleting, marks, time};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub metadata: ObjectMeta,
    pub spec: MachineSpec,
    pub status: MachineStatus,
}
namespaced_resource!(Machine, "machines");

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSpec {
    pub cluster_name: String,
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub failure_domain: String,
    pub infrastructure_ref: ProviderRef,
    pub deletion: DeletionSpec,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeletionSpec {
    pub node_drain_timeout_seconds: i32,
    pub node_volume_detach_timeout_seconds: i32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineStatus {
    pub node_ref: Option<NodeRef>,
    pub conditions: Vec<Condition>,
    pub deletion: DeletionStatus,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRef {
    pub name: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeletionStatus {
    #[serde(deserialize_with = "crate::time::none_if_out_of_range")]
    pub node_drain_start_time: Option<Timestamp>,
    #[serde(deserialize_with = "crate::time::none_if_out_of_range")]
    pub wait_for_node_volume_detach_start_time: Option<Timestamp>,
    #[serde(deserialize_with = "crate::time::none_if_out_of_range")]
    pub wait_for_pre_terminate_hook_start_time: Option<Timestamp>,
}

/// How far Cluster API's last pass over a deleting Machine got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeletionStage {
    /// No pass yet, or one that failed.
    Unknown,
    PreDrainHooks,
    Draining,
    VolumeDetach,
    PreTerminateHooks,
    Infrastructure,
    /// The bootstrap config, the Node and the finalizer.
    Cleanup,
}

impl Machine {
    pub fn cluster(&self) -> ClusterRef {
        ClusterRef::new(
            self.namespace().unwrap_or_default(),
            &self.spec.cluster_name,
        )
    }

    pub fn node_name(&self) -> Option<&str> {
        self.status
            .node_ref
            .as_ref()
            .map(|node| node.name.as_str())
            .filter(|name| !name.is_empty())
    }

    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.status
            .conditions
            .iter()
            .find(|condition| condition.type_ == type_)
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels().contains_key(CONTROL_PLANE_LABEL)
    }

    /// The name of its MachineDeployment.
    pub fn deployment(&self) -> Option<&str> {
        self.labels().get(DEPLOYMENT_NAME_LABEL).map(String::as_str)
    }

    pub fn is_available(&self) -> bool {
        self.condition("Available")
            .is_some_and(|it| it.status == "True")
    }

    /// It differs from its MachineDeployment's template.
    pub fn is_outdated(&self) -> bool {
        self.condition("UpToDate")
            .is_some_and(|it| it.status == "False")
    }

    pub fn is_paused(&self, cluster: &Cluster) -> bool {
        cluster.spec.paused || self.annotations().contains_key(PAUSED)
    }

    pub fn is_moving(&self) -> bool {
        self.annotations().contains_key(DELETE_FOR_MOVE)
    }

    /// A MachineHealthCheck has asked for the Machine to be replaced or repaired, and that is not done yet.
    pub fn is_being_remediated(&self) -> bool {
        ["OwnerRemediated", "ExternallyRemediated"]
            .iter()
            .filter_map(|type_| self.condition(type_))
            .any(|remediated| remediated.status == "False")
    }

    /// Cluster API copies the Node's Ready condition to the Machine.
    pub fn reports_node_not_ready(&self) -> bool {
        self.condition("NodeReady")
            .is_some_and(|ready| ready.status != "True")
    }

    /// For how long the Node has been other than Ready, or gone. Zero if Cluster API cannot tell: it also makes this
    /// condition Unknown when it has lost its own connection.
    pub fn node_not_ready_for(&self, now: Timestamp) -> Duration {
        let reasons = ["NodeNotReady", "NodeReadyUnknown", "NodeDeleted"];
        self.condition("NodeReady")
            .filter(|ready| reasons.contains(&ready.reason.as_str()))
            .and_then(|ready| ready.last_transition_time)
            .map_or(Duration::ZERO, |since| time::elapsed(since, now))
    }

    /// Whether the Node's kubelet has gone silent. None if Cluster API cannot see the Node, or it is gone.
    pub fn reports_node_unreachable(&self) -> Option<bool> {
        match self.condition("NodeReady")?.reason.as_str() {
            "NodeReadyUnknown" => Some(true),
            "NodeReady" | "NodeNotReady" => Some(false),
            _ => None,
        }
    }

    /// The hooks under `prefix` that are not offramp's.
    pub fn foreign_hooks(&self, prefix: &str) -> Vec<&str> {
        self.annotations()
            .keys()
            .map(String::as_str)
            .filter(|key| key.starts_with(prefix) && *key != marks::HOOK)
            .collect()
    }

    pub fn drain_timeout(&self) -> Option<Duration> {
        limit(self.spec.deletion.node_drain_timeout_seconds)
    }

    pub fn volume_timeout(&self) -> Option<Duration> {
        limit(self.spec.deletion.node_volume_detach_timeout_seconds)
    }

    pub fn deletion_stage(&self) -> DeletionStage {
        match self
            .condition("Deleting")
            .map_or("", |deleting| &deleting.reason)
        {
            "WaitingForPreDrainHook" => DeletionStage::PreDrainHooks,
            "DrainingNode" => DeletionStage::Draining,
            "WaitingForVolumeDetach" => DeletionStage::VolumeDetach,
            "WaitingForPreTerminateHook" => DeletionStage::PreTerminateHooks,
            "WaitingForInfrastructureDeletion" => DeletionStage::Infrastructure,
            "WaitingForBootstrapDeletion" | "DeletingNode" | "DeletionCompleted" => {
                DeletionStage::Cleanup
            }
            _ => DeletionStage::Unknown,
        }
    }

    /// When the deletion last got a step further, as far as the Machine shows. The `Deleting` condition keeps its time
    /// from one stage to the next, so this takes the latest of the other signs.
    pub fn deletion_progress_time(&self) -> Option<Timestamp> {
        let stages = &self.status.deletion;
        let changed = |type_| self.condition(type_)?.last_transition_time;
        crate::deletion_time(self)
            .max(stages.node_drain_start_time)
            .max(stages.wait_for_node_volume_detach_start_time)
            .max(stages.wait_for_pre_terminate_hook_start_time)
            .max(changed("InfrastructureReady"))
            .max(changed("Paused"))
    }

    /// Cluster API says that this deleting Machine's infrastructure no longer exists.
    pub fn reports_infrastructure_gone(&self) -> bool {
        let deleted = self.condition("InfrastructureReady").is_some_and(|ready| {
            ready.status == "False"
                && matches!(
                    ready.reason.as_str(),
                    "ObjectDeleted" | "ObjectDoesNotExist"
                )
        });
        is_deleting(self)
            && !self.is_moving()
            && (deleted || self.deletion_stage() == DeletionStage::Cleanup)
    }
}

/// To Cluster API, zero means no limit.
fn limit(seconds: i32) -> Option<Duration> {
    u64::try_from(seconds)
        .ok()
        .filter(|seconds| *seconds > 0)
        .map(Duration::from_secs)
}
