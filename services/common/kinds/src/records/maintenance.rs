//! A request to take Nodes out and bring them back. Unlike the other kinds, users write it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, MicroTime};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{CustomResource, ResourceExt};
use offramp::ClusterRef;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Loss, MaintenancePhase, StoredBlocker, StoredRef, Wait};

/// Which Nodes to take out, how many at a time, and until when.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "offramp.dev",
    version = "v1alpha1",
    kind = "NodeMaintenance",
    doc = "Takes Nodes out of service a few at a time, and brings them back.",
    namespaced,
    status = "MaintenanceStatus",
    derive = "Default",
    category = "offramp",
    validation = kube::core::Rule::new("size(self.metadata.name) <= 63")
        .message("the name becomes a label's value, so it has at most 63 characters"),
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".spec.cluster"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Nodes","type":"integer","jsonPath":".status.total"}"#,
    printcolumn = r#"{"name":"Done","type":"integer","jsonPath":".status.done"}"#,
    printcolumn = r#"{"name":"Out","type":"integer","jsonPath":".status.out"}"#,
    printcolumn = r#"{"name":"Blocker","type":"string","jsonPath":".status.blockers[0].reason"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".spec.reason","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.selector) != has(self.nodes)", "message": "give either selector or nodes"},
    {
        "rule": "has(self.nodes) == has(oldSelf.nodes) && has(self.cluster) == has(oldSelf.cluster)",
        "message": FIXED,
    },
]))]
pub struct NodeMaintenanceSpec {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "selector_schema", default)]
    pub selector: Option<LabelSelector>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 5000), inner(length(max = 253), regex(pattern = NAME)))]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": FIXED}]))]
    pub nodes: Vec<String>,
    /// A Cluster in this namespace. Without it the Nodes are those of offramp's own cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = NAME))]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": FIXED}]))]
    pub cluster: Option<String>,
    /// For people.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 256))]
    pub reason: String,
    /// When a Node comes back. The default is Released.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Until>,
    /// A number, or a percentage of the Nodes, which is rounded down to no less than 1. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maxLength" = 8, "x-kubernetes-validations" = [{
        "rule": "type(self) == int ? self > 0 : self.matches('^([1-9][0-9]*|([1-9][0-9]?|100)%)$')",
        "message": "give a number above 0, or a percentage from 1% to 100%",
    }]))]
    pub max_unavailable: Option<IntOrString>,
    /// When a Node may be taken out, such as "Mon-Fri 22:00-06:00 Europe/Berlin".
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub window: Option<String>,
    /// Whether a Deployment's pod gets its replacement first. The default is the Cluster's, or else never.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = ["never", "when-blocked", "always"]))]
    pub surge: Option<String>,
    /// How long load balancers get to drop an empty Node, such as "30s". The default is the Cluster's, or else none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32), regex(pattern = r"^(0|([0-9]+(ms|s|m|h))+)$"))]
    pub load_balancer_wait: Option<String>,
    /// Evict pods that nothing would recreate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// Evict pods whose emptyDir is then lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub delete_empty_dir_data: bool,
    /// Stop draining, and take no further Node out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
}

const FIXED: &str = "selector, nodes and cluster cannot be changed: create another NodeMaintenance";
const NAME: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";

/// Kubernetes' own schema for a selector takes anything, and an empty one would select every Node.
fn selector_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    let pattern = "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$";
    let value = serde_json::json!({"type": "string", "maxLength": 63, "pattern": pattern});
    schemars::json_schema!({
        "type": "object",
        "properties": {
            "matchLabels": {"type": "object", "maxProperties": 64, "additionalProperties": value},
            "matchExpressions": {"type": "array", "maxItems": 64, "items": {
                "type": "object",
                "required": ["key", "operator"],
                "properties": {
                    "key": {"type": "string", "minLength": 1, "maxLength": 317},
                    "operator": {"type": "string", "enum": ["In", "NotIn", "Exists", "DoesNotExist"]},
                    "values": {"type": "array", "maxItems": 256, "items": value},
                },
                "x-kubernetes-validations": [{
                    "rule": "(self.operator in ['In', 'NotIn']) == (size(self.?values.orValue([])) > 0)",
                    "message": "In and NotIn need values, and the other operators take none",
                }],
            }},
        },
        "x-kubernetes-validations": [{
            "rule": "size(self.?matchLabels.orValue({})) + size(self.?matchExpressions.orValue([])) > 0",
            "message": "the selector is empty, and would select every Node",
        }, {"rule": "self == oldSelf", "message": FIXED}],
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Until {
    Released,
    Rebooted,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MaintenanceStatus {
    pub phase: MaintenancePhase,
    /// The Nodes that are waiting, out, done or skipped.
    pub total: u32,
    pub waiting: u32,
    /// The Nodes that have a slot.
    pub out: u32,
    pub done: u32,
    /// The Nodes that were given back, or began to be removed, before their maintenance.
    pub skipped: u32,
    /// Selected Nodes that joined after the start, and are left alone.
    pub newer: u32,
    /// Those that have a slot. At most 100.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeProgress>,
    /// At most 100.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped_nodes: Vec<String>,
    /// At most 20, of blockerCount.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blockers: Vec<StoredBlocker>,
    pub blocker_count: u32,
    /// What has held it: at most 20 waits that go on, and the 20 longest that are over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waits: Vec<Wait>,
    /// Pods whose grace period was cut, because their Node was down. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forced: Vec<StoredRef>,
    /// Evicted pods that nothing recreates, or that lost an emptyDir. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<Loss>,
    /// When the newest Node was created, as the maintenance began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newest_node_time: Option<MicroTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<MicroTime>,
    /// Drained, Complete and Blocked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeProgress {
    pub name: String,
    pub uid: String,
    /// The stage of its hold, or Absent if it was deleted while it was out.
    pub stage: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<MicroTime>,
    #[serde(default, rename = "traceID", skip_serializing_if = "String::is_empty")]
    pub trace_id: String,
}

impl NodeProgress {
    pub const ABSENT: &str = "Absent";
}

impl MaintenancePhase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Complete | Self::Released)
    }
}

impl NodeMaintenance {
    /// The name of its holds.
    pub fn request_name(&self) -> String {
        format!(
            "{}/{}",
            self.namespace().unwrap_or_default(),
            self.name_any()
        )
    }

    pub fn cluster_ref(&self) -> Option<ClusterRef> {
        Some(ClusterRef::new(
            self.namespace()?,
            self.spec.cluster.as_ref()?,
        ))
    }

    /// Without it, no Node has a hold of this.
    pub fn has_finalizer(&self) -> bool {
        self.finalizers()
            .iter()
            .any(|it| it == crate::marks::maintenance::MAINTENANCE)
    }

    /// It has ended, and its Nodes have been given back.
    pub fn is_over(&self) -> bool {
        self.phase().is_final() && !self.has_finalizer()
    }

    pub fn phase(&self) -> MaintenancePhase {
        self.status.as_ref().map(|it| it.phase).unwrap_or_default()
    }
}
