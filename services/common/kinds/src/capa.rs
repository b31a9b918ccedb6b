//! The AWS provider's AWSCluster and AWSManagedControlPlane, which have the fields used here in common.

use kube::api::{ApiResource, GroupVersionKind};
use kube::core::ObjectMeta;
use serde::Deserialize;

use crate::capi::{self, Cluster, Condition, ProviderRef};

pub const INFRASTRUCTURE_GROUP: &str = "infrastructure.cluster.x-k8s.io";
pub const KINDS: [(&str, &str); 2] = [
    (INFRASTRUCTURE_GROUP, "AWSCluster"),
    ("controlplane.cluster.x-k8s.io", "AWSManagedControlPlane"),
];

pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";
pub const GC: &str = "aws.cluster.x-k8s.io/external-resource-gc";
pub const GC_TASKS: &str = "aws.cluster.x-k8s.io/external-resource-tasks-gc";

/// The conditions of the deletion steps that the provider starts only after the machines and, for EKS, the control
/// plane are gone.
const SWEEP_CONDITIONS: [&str; 11] = [
    "LoadBalancerReady",
    "BastionHostReady",
    "ClusterSecurityGroupsReady",
    "VpcEndpointsReadyCondition",
    "RouteTablesReady",
    "NatGatewaysReady",
    "InternetGatewayReady",
    "EgressOnlyInternetGatewayReady",
    "SubnetsReady",
    "SecondaryCidrsReady",
    "VpcReady",
];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct AwsCluster {
    pub metadata: ObjectMeta,
    pub spec: AwsClusterSpec,
    status: AwsClusterStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AwsClusterSpec {
    pub region: String,
    pub eks_cluster_name: String,
    pub identity_ref: Option<IdentityRef>,
    pub network: Network,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct IdentityRef {
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Network {
    pub vpc: Vpc,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Vpc {
    pub id: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct AwsClusterStatus {
    conditions: Vec<Condition>,
}

pub fn api_resource(group: &str, kind: &str) -> ApiResource {
    let plural = if kind.ends_with('y') {
        format!("{}ies", kind.trim_end_matches('y'))
    } else {
        format!("{kind}s")
    };
    ApiResource::from_gvk_with_plural(
        &GroupVersionKind::gvk(group, "v1beta2", kind),
        &plural.to_lowercase(),
    )
}

/// Whether `id` is an EC2 id: the prefix, then 8 or 17 hexadecimal digits.
pub fn is_ec2_id(prefix: &str, id: &str) -> bool {
    id.strip_prefix(prefix).is_some_and(|digits| {
        matches!(digits.len(), 8 | 17) && digits.chars().all(|c| c.is_ascii_hexdigit())
    })
}

/// The object that deletes the Cluster's VPC. For EKS that is the control plane.
pub fn network_owner(cluster: &Cluster) -> Option<&ProviderRef> {
    let mut references = [
        &cluster.spec.control_plane_ref,
        &cluster.spec.infrastructure_ref,
    ]
    .into_iter()
    .flatten();
    references.find(|object| KINDS.contains(&(&object.api_group, &object.kind)))
}

impl AwsCluster {
    pub fn from_dynamic(object: &kube::api::DynamicObject) -> Option<Self> {
        serde_json::to_value(object)
            .and_then(serde_json::from_value)
            .ok()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata
            .annotations
            .as_ref()?
            .get(key)
            .map(String::as_str)
    }

    /// The annotations that limit a teardown.
    pub fn limits(&self) -> std::collections::BTreeMap<String, String> {
        [MANAGED_BY, GC, GC_TASKS]
            .into_iter()
            .filter_map(|key| Some((key.to_owned(), self.annotation(key)?.to_owned())))
            .collect()
    }

    pub fn is_paused(&self) -> bool {
        self.annotation(capi::PAUSED).is_some()
    }

    /// The owning Cluster's name, which is what tags carry.
    pub fn cluster_name(&self) -> Option<&str> {
        crate::owner_name(&self.metadata, "Cluster")
    }

    /// Whether the provider has finished with the machines and begun to delete the network, which is the signal for
    /// offramp's teardown. Each of the provider's retries turns `DeletingFailed` back into `Deleting`, so both
    /// reasons count, as does `Deleted`.
    pub fn gives_sweep_signal(&self) -> bool {
        self.network_steps().next().is_some()
    }

    /// The step of the network's deletion that last failed. Its message is AWS's error.
    pub fn failed_step(&self) -> Option<&Condition> {
        self.network_steps()
            .find(|it| it.reason == "DeletingFailed")
    }

    fn network_steps(&self) -> impl Iterator<Item = &Condition> {
        let signals = |condition: &&Condition| {
            SWEEP_CONDITIONS.contains(&condition.type_.as_str())
                && matches!(
                    condition.reason.as_str(),
                    "Deleting" | "Deleted" | "DeletingFailed"
                )
        };
        let steps = self.status.conditions.iter().filter(signals);
        steps.filter(|_| self.metadata.deletion_timestamp.is_some())
    }
}
