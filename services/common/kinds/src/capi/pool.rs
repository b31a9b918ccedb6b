use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::ObjectMeta;
use offramp::ClusterRef;
use serde::{Deserialize, Serialize};

use super::machine::NodeRef;
use super::{AUTOSCALER_MINIMUM, Condition, PAUSED, namespaced_resource};

/// What a MachineSet and a MachineDeployment have in common.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub metadata: ObjectMeta,
    pub spec: PoolSpec,
    pub status: PoolStatus,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolSpec {
    pub cluster_name: String,
    pub replicas: i32,
    pub deletion: PoolDeletion,
    /// Only a MachineDeployment has this and `rollout`.
    pub paused: bool,
    pub rollout: PoolRollout,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolRollout {
    pub strategy: RolloutStrategy,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutStrategy {
    #[serde(rename = "type")]
    pub type_: String,
    pub rolling_update: RollingUpdate,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RollingUpdate {
    pub max_surge: Option<IntOrString>,
    pub max_unavailable: Option<IntOrString>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolDeletion {
    pub order: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolStatus {
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

impl Pool {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        entry(&self.metadata.annotations, key)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        entry(&self.metadata.labels, key)
    }

    pub fn cluster(&self) -> ClusterRef {
        ClusterRef::new(
            self.metadata.namespace.clone().unwrap_or_default(),
            &self.spec.cluster_name,
        )
    }

    /// Its rollout is, by either of Cluster API's two ways.
    pub fn is_paused(&self) -> bool {
        self.spec.paused || self.annotation(PAUSED).is_some()
    }

    /// A MachineDeployment has that of the MachineSet that it is rolling out.
    pub fn revision(&self) -> Option<&str> {
        self.annotation("machinedeployment.clusters.x-k8s.io/revision")
    }

    /// Cluster API has acted on its latest spec. It does not while, say, the template that it names is missing.
    pub fn is_observed(&self) -> bool {
        Some(self.status.observed_generation) >= self.metadata.generation
    }

    pub fn is_autoscaled(&self) -> bool {
        self.annotation(AUTOSCALER_MINIMUM).is_some()
    }

    /// An outdated Machine stays until somebody deletes it.
    pub fn is_replaced_by_hand(&self) -> bool {
        self.spec.rollout.strategy.type_ == "OnDelete"
    }

    /// The MachineDeployment that sets this MachineSet's count.
    pub fn deployment(&self) -> Option<&str> {
        crate::owner_name(&self.metadata, "MachineDeployment")
    }
}

fn entry<'a>(map: &'a Option<BTreeMap<String, String>>, key: &str) -> Option<&'a str> {
    map.as_ref()?.get(key).map(String::as_str)
}

macro_rules! pool_kind {
    ($kind:ident, $plural:literal) => {
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        pub struct $kind(pub Pool);
        namespaced_resource!($kind, $plural);

        impl std::ops::Deref for $kind {
            type Target = Pool;

            fn deref(&self) -> &Pool {
                &self.0
            }
        }

        impl std::ops::DerefMut for $kind {
            fn deref_mut(&mut self) -> &mut Pool {
                &mut self.0
            }
        }

        impl PoolKind for $kind {}
    };
}

pub trait PoolKind: crate::api::Namespaced + Default + std::ops::DerefMut<Target = Pool> {}

pool_kind!(MachineSet, "machinesets");
pool_kind!(MachineDeployment, "machinedeployments");

/// offramp only reads one, for its Cluster and its Nodes. Most providers make no Machines for it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MachinePool {
    pub metadata: ObjectMeta,
    pub spec: PoolSpec,
    pub status: MachinePoolStatus,
}
namespaced_resource!(MachinePool, "machinepools");

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachinePoolStatus {
    pub node_refs: Vec<NodeRef>,
}
