use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::ObjectMeta;
use serde::Deserialize;

use super::namespaced_resource;

#[derive(Clone, Debug, Deserialize)]
pub struct MachineDrainRule {
    pub metadata: ObjectMeta,
    pub spec: RuleSpec,
}
namespaced_resource!(MachineDrainRule, "machinedrainrules");

#[derive(Clone, Debug, Deserialize)]
pub struct RuleSpec {
    pub drain: RuleDrain,
    #[serde(default)]
    pub machines: Vec<MachineSelector>,
    #[serde(default)]
    pub pods: Vec<PodSelector>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct RuleDrain {
    pub behavior: DrainBehavior,
    #[serde(default)]
    pub order: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum DrainBehavior {
    Drain,
    Skip,
    WaitCompleted,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineSelector {
    pub selector: Option<LabelSelector>,
    pub cluster_selector: Option<LabelSelector>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSelector {
    pub selector: Option<LabelSelector>,
    pub namespace_selector: Option<LabelSelector>,
}
