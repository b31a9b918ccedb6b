use kube::{ResourceExt, core::ObjectMeta};
use offramp::ClusterRef;
use serde::{Deserialize, Serialize};

use super::{Condition, DELETE_FOR_MOVE, ProviderRef, namespaced_resource};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cluster {
    pub metadata: ObjectMeta,
    pub spec: ClusterSpec,
    pub status: ClusterStatus,
}
namespaced_resource!(Cluster, "clusters");

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSpec {
    pub paused: bool,
    pub control_plane_ref: Option<ProviderRef>,
    pub infrastructure_ref: Option<ProviderRef>,
    pub topology: Topology,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    pub workers: Workers,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Workers {
    pub machine_deployments: Vec<TopologyDeployment>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TopologyDeployment {
    pub name: String,
    pub replicas: Option<i32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterStatus {
    pub conditions: Vec<Condition>,
}

impl Cluster {
    pub fn to_ref(&self) -> ClusterRef {
        ClusterRef::new(self.namespace().unwrap_or_default(), self.name_any())
    }

    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.status
            .conditions
            .iter()
            .find(|condition| condition.type_ == type_)
    }

    /// Whether the Cluster itself is paused, by `spec.paused` or by the annotation. The annotation stops only the
    /// Cluster's own deletion and not its Machines', so use `Machine::is_paused` for those.
    pub fn is_paused(&self) -> bool {
        self.spec.paused || self.annotations().contains_key(super::PAUSED)
    }

    /// Whether `clusterctl move` is deleting this copy, because the Cluster has moved to another management cluster.
    pub fn is_moving(&self) -> bool {
        self.annotations().contains_key(DELETE_FOR_MOVE)
    }

    /// Cluster API, from its own place in the network, cannot reach the workload API.
    pub fn is_probe_failing(&self) -> bool {
        self.condition("RemoteConnectionProbe")
            .is_some_and(|probe| probe.status == "False")
    }
}
