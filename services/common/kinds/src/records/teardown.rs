use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, MicroTime};
use kube::CustomResource;
use offramp::ClusterRef;
use offramp::infra_teardown::v1::{Link, Scope};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{StoredBlocker, StoredRef, TeardownPhase};

/// Which Cluster this is about. The record's name is that Cluster's UID.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "offramp.dev",
    version = "v1alpha1",
    kind = "ClusterTeardown",
    doc = "What a Cluster has in AWS, and how its removal goes.",
    namespaced,
    status = "TeardownStatus",
    derive = "Default",
    category = "offramp",
    printcolumn = r#"{"name":"Cluster-Namespace","type":"string","jsonPath":".spec.namespace"}"#,
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".spec.cluster"}"#,
    printcolumn = r#"{"name":"VPC","type":"string","jsonPath":".status.scope.vpcID"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Blocker","type":"string","jsonPath":".status.blockers[0].reason"}"#,
    printcolumn = r#"{"name":"Billed","type":"integer","jsonPath":".status.billedCount"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterTeardownSpec {
    pub namespace: String,
    pub cluster: String,
    #[serde(rename = "clusterUID")]
    pub cluster_uid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TeardownStatus {
    #[serde(default)]
    pub phase: TeardownPhase,
    /// Once it has ended: what still costs money, and the first commands that would remove it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// Set once the VPC has been seen in that account.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<StoredScope>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<StoredRef>,
    /// The provider's annotations that limit a teardown, which must outlive its object.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub provider_annotations: BTreeMap<String, String>,
    /// Elastic IPs and internet gateways that were seen in the VPC.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<StoredLink>,
    /// Foreign things in the cluster's VPC. The provider will take their routes away. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tenants: Vec<StoredRef>,
    /// At most 20, of blockerCount.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blockers: Vec<StoredBlocker>,
    #[serde(default)]
    pub blocker_count: u32,
    /// What offramp deleted. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deleted: Vec<StoredRef>,
    /// The owned and kept resources of the last listing, once the Cluster is deleting. At most 250, and those that cost
    /// money first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leftovers: Vec<Leftover>,
    /// How many of the last listing's owned and kept resources cost money, once the Cluster is deleting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub billed_count: Option<u32>,
    /// How to remove those, in order. At most 20.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cleanups: Vec<String>,
    /// The last reading of the PersistentVolumes since the Cluster's deletion began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volumes: Option<NotedVolumes>,
    /// The W3C trace context of the deletion.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub traceparent: String,
    /// When the provider's object was first seen to be gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_gone_time: Option<MicroTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<MicroTime>,
    /// IdentityWorks, VolumesRead, Blocked and Finished.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredScope {
    #[serde(rename = "accountID")]
    pub account_id: String,
    pub region: String,
    #[serde(rename = "vpcID")]
    pub vpc_id: String,
    pub cluster_name: String,
    pub kubernetes_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StoredLink {
    #[serde(rename = "resourceID")]
    pub resource_id: String,
    #[serde(rename = "vpcID")]
    pub vpc_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Leftover {
    pub kind: String,
    pub id: String,
    /// Owned or Kept.
    pub class: String,
    pub evidence: String,
}

/// The name of each EBS volume's PersistentVolume, by reclaim policy and volume id. It holds about 1,500.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NotedVolumes {
    /// How many the cluster had. Those that are not noted are kept.
    pub count: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub delete: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub retain: BTreeMap<String, String>,
}

impl NotedVolumes {
    pub fn ids(&self) -> impl Iterator<Item = &String> {
        self.delete.keys().chain(self.retain.keys())
    }

    pub fn is_complete(&self) -> bool {
        self.delete.len() + self.retain.len() >= self.count as usize
    }
}

impl ClusterTeardownSpec {
    pub fn cluster_ref(&self) -> ClusterRef {
        ClusterRef::new(&self.namespace, &self.cluster)
    }
}

impl TeardownStatus {
    pub fn links(&self) -> Vec<Link> {
        self.links
            .iter()
            .map(|link| Link {
                resource_id: link.resource_id.clone(),
                vpc_id: link.vpc_id.clone(),
            })
            .collect()
    }
}

impl From<Scope> for StoredScope {
    fn from(scope: Scope) -> Self {
        Self {
            account_id: scope.account_id,
            region: scope.region,
            vpc_id: scope.vpc_id,
            cluster_name: scope.cluster_name,
            kubernetes_name: scope.kubernetes_name,
        }
    }
}

impl From<StoredScope> for Scope {
    fn from(scope: StoredScope) -> Self {
        Self {
            account_id: scope.account_id,
            region: scope.region,
            vpc_id: scope.vpc_id,
            cluster_name: scope.cluster_name,
            kubernetes_name: scope.kubernetes_name,
        }
    }
}
