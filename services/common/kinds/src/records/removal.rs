use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, MicroTime};
use kube::CustomResource;
use offramp::{ClusterRef, drain::v1, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Request, State, Step, StepRecord, StoredBlocker, StoredRef, Wait};
use crate::capi::ProviderRef;
use crate::marks::Mode;

/// Which Machine is leaving. The record's name is that Machine's UID.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "offramp.dev",
    version = "v1alpha1",
    kind = "MachineRemoval",
    doc = "The record of one Machine's removal.",
    namespaced,
    status = "RemovalStatus",
    derive = "Default",
    category = "offramp",
    selectable = ".spec.machine",
    selectable = ".spec.machineDeployment",
    selectable = ".status.node",
    selectable = ".status.completionTime",
    printcolumn = r#"{"name":"Machine-Namespace","type":"string","jsonPath":".spec.namespace"}"#,
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".spec.cluster"}"#,
    printcolumn = r#"{"name":"Machine","type":"string","jsonPath":".spec.machine"}"#,
    printcolumn = r#"{"name":"Step","type":"string","jsonPath":".status.step"}"#,
    printcolumn = r#"{"name":"Outcome","type":"string","jsonPath":".status.outcome"}"#,
    printcolumn = r#"{"name":"Blocker","type":"string","jsonPath":".status.blockers[0].reason"}"#,
    printcolumn = r#"{"name":"Node","type":"string","jsonPath":".status.node","priority":1}"#,
    printcolumn = r#"{"name":"Trace","type":"string","jsonPath":".status.traceID","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct MachineRemovalSpec {
    /// The namespace of the Cluster and the Machine.
    pub namespace: String,
    pub cluster: String,
    pub machine: String,
    #[serde(rename = "machineUID")]
    pub machine_uid: String,
    /// The MachineDeployment that the Machine belonged to, if any.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub machine_deployment: String,
    pub mode: Mode,
    /// The Machine's infrastructureRef, which is still needed once the Machine is gone.
    pub infrastructure: ProviderRef,
    /// The W3C trace context that every span of this removal descends from.
    #[serde(default)]
    pub traceparent: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RemovalStatus {
    #[serde(default)]
    pub step: Step,
    /// Absent in a record of version 0.1.0, whose other fields imply it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// How it went, once it is finished: Clean, or a list such as "Forced, Lost".
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub outcome: String,
    /// The state that a pause interrupted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume_state: Option<State>,
    /// The Machine is not deleted yet, and its Node is drained ahead of that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ahead: bool,
    /// The removal ends once it has cleaned up.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ending: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub clocks: Clocks,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node: String,
    #[serde(
        default,
        rename = "providerID",
        skip_serializing_if = "String::is_empty"
    )]
    pub provider_id: String,
    #[serde(default, rename = "traceID", skip_serializing_if = "String::is_empty")]
    pub trace_id: String,
    /// The timeline.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepRecord>,
    /// At most 20, of blockerCount.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blockers: Vec<StoredBlocker>,
    #[serde(default)]
    pub blocker_count: u32,
    /// What has held the removal: at most 20 waits that go on, and the 20 longest that are over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waits: Vec<Wait>,
    /// What was asked for on this one Machine, and when. The last 20.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<Request>,
    /// What the drain was going to do with each pod. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub plan: Vec<PlannedPod>,
    /// Pods that the removal loses, whose local data it loses, or that went down with the instance. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<Loss>,
    /// Pods that were deleted past their budget or by fencing, or whose grace period was cut. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forced: Vec<ForcedPod>,
    /// Pods that were to get their replacement first, and what came of it. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub surged: Vec<SurgedPod>,
    /// Set before the first pod is isolated, and until none is known to remain.
    #[serde(default, skip_serializing_if = "is_default")]
    pub surging: bool,
    /// Pods and volumes that were left on the Node. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left: Vec<StoredRef>,
    /// Pods and VolumeAttachments of the dead Node that were deleted. At most 250.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub freed: Vec<StoredRef>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unlisted: Unlisted,
    /// Set before the first pod is touched.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain: Option<DrainCheckpoint>,
    /// Set before the hook comes off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handover: Option<Handover>,
    /// Set while the removal keeps its slot for the pods that it moved: since when the drain has been over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settling_since: Option<MicroTime>,
    /// The removal has given up its slot for good.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settled: bool,
    /// Drain found another instance under the Node's name, and has not taken that back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_mismatch: bool,
    /// What is wrong with each setting of the Cluster or the Machine that was ignored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignored_settings: Vec<String>,
    /// Since when the hook has stayed with no evidence that drain is working.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failing_since: Option<MicroTime>,
    /// Since when no call has reached the workload API.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unreachable_since: Option<MicroTime>,
    /// When drain last saw that no other instance had the Node's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_checked_time: Option<MicroTime>,
    /// The Node was Ready=Unknown when it was last seen. That is the second sign that its instance is gone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_seen_dead: bool,
    /// When offramp saw proof that the instance is gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_gone_time: Option<MicroTime>,
    #[serde(default)]
    pub node_deletion_attempts: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<MicroTime>,
    /// Finished and Blocked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// How much of the Machine's timeouts and of a hard deadline is used up. Only time during which drain
/// was demonstrably working counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Clocks {
    pub drain_seconds: u32,
    pub volume_wait_seconds: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlannedPod {
    pub pod: StoredRef,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<StoredRef>,
    /// Evict, WaitForCompletion, StopLast or Skip.
    pub action: String,
    #[serde(default)]
    pub order: i32,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub why: String,
    /// The emptyDir volumes that are lost.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost_volumes: Vec<String>,
    /// Nothing recreates the pod.
    #[serde(default)]
    pub lost_for_good: bool,
}

/// How many more entries each list would have, had it not been full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Unlisted {
    pub plan: u32,
    pub losses: u32,
    pub forced: u32,
    pub surged: u32,
    pub left: u32,
    pub freed: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Loss {
    pub pod: StoredRef,
    /// The emptyDir volumes that are lost.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost_volumes: Vec<String>,
    /// Nothing recreates the pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_for_good: bool,
    /// The pod had not left when its instance went.
    #[serde(default, skip_serializing_if = "is_default")]
    pub with_instance: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForcedPod {
    pub pod: StoredRef,
    /// BudgetOverridden, Fenced or GraceCut.
    pub method: String,
    /// Set if a hard deadline cut the pod's grace period: what it got.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace_period_seconds: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub budgets: Vec<StoredRef>,
    /// A pod is listed before it is forced. This is set until drain reports that it was.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unconfirmed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SurgedPod {
    pub pod: StoredRef,
    /// Isolated, Replaced, CutShort, Undone or Skipped.
    pub outcome: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub why: String,
    /// Absent until the pod's turn to leave has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub withdrawal: Option<Withdrawal>,
}

/// Whether a pod was taken out of its Services before its eviction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Withdrawal {
    pub withdrawn: bool,
    /// Why not. For a pod that was withdrawn, a setting that was ignored, or that its wait was cut short.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub why: String,
    #[serde(skip_serializing_if = "is_default")]
    pub requests_may_fail: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub remedy: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DrainCheckpoint {
    pub start_time: MicroTime,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods_gone_time: Option<MicroTime>,
    /// For each workload, how many pods came back and were evicted again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub returns: BTreeMap<String, u32>,
}

/// On what terms Cluster API takes over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Handover {
    /// offramp saw the drain through, so Cluster API only checks it.
    #[serde(default)]
    pub drained: bool,
    #[serde(default)]
    pub exclude_drain: bool,
    #[serde(default)]
    pub exclude_volume_wait: bool,
    /// The drain is still to be done, by Cluster API and by its own rules.
    #[serde(default, skip_serializing_if = "is_default")]
    pub left_to_cluster_api: bool,
    /// offramp fell back, or could not reach the workload API.
    #[serde(default, skip_serializing_if = "is_default")]
    pub due_to_trouble: bool,
}

impl From<&v1::Withdrawal> for Withdrawal {
    fn from(it: &v1::Withdrawal) -> Self {
        Self {
            withdrawn: it.withdrawn,
            why: text::printable(&it.why),
            requests_may_fail: it.requests_may_fail,
            remedy: text::printable(&it.remedy),
        }
    }
}

impl From<&Withdrawal> for v1::Withdrawal {
    fn from(it: &Withdrawal) -> Self {
        Self {
            withdrawn: it.withdrawn,
            why: it.why.clone(),
            requests_may_fail: it.requests_may_fail,
            remedy: it.remedy.clone(),
        }
    }
}

impl PlannedPod {
    pub const EVICT: &str = "Evict";

    pub fn loss(&self) -> Option<Loss> {
        (self.lost_for_good || !self.lost_volumes.is_empty()).then(|| Loss {
            pod: self.pod.clone(),
            lost_volumes: self.lost_volumes.clone(),
            lost_for_good: self.lost_for_good,
            with_instance: false,
        })
    }
}

impl MachineRemovalSpec {
    pub fn cluster_ref(&self) -> ClusterRef {
        ClusterRef::new(&self.namespace, &self.cluster)
    }
}

impl RemovalStatus {
    pub fn is_finished(&self) -> bool {
        self.completion_time.is_some()
    }

    pub fn state(&self) -> State {
        self.state.unwrap_or_default()
    }

    pub fn needs_person(&self) -> bool {
        self.blockers.iter().any(|it| !it.waiting_can_help)
    }

    /// Where the removal stands, for display. That is its step, or the name of a state that has no step of its own.
    pub fn stage(&self) -> &'static str {
        match self.state {
            Some(
                state @ (State::Queued
                | State::Held
                | State::Settling
                | State::DrainedAhead
                | State::TakingBack),
            ) => state.name(),
            _ => self.step.name(),
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
