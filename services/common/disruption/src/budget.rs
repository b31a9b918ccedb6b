//! Predicts what the API server will say to an eviction, from the status of the PodDisruptionBudgets.

use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use offramp::ObjectRef;
use offramp_kinds::{is_deleting, reference};

use crate::{pod, selector};

/// The parts of a PodDisruptionBudget that decisions read. The four counts are its status's `disruptionsAllowed`,
/// `currentHealthy`, `desiredHealthy` and `expectedPods`.
#[derive(Clone, Debug)]
pub struct Budget {
    pub object: ObjectRef,
    pub selector: Selector,
    /// False until the disruption controller has seen the latest spec.
    pub is_current: bool,
    pub allowed: i32,
    pub healthy: i32,
    pub desired: i32,
    pub expected: i32,
    /// `minAvailable` is a number and not a percentage, so every healthy replica beyond it may be evicted.
    pub needs_fixed_number: bool,
    /// Why the controller cannot work the budget out. It then sets `allowed` to 0, and leaves the rest of the status as
    /// it was, `is_current` included.
    pub sync_error: Option<String>,
    /// When it last began or ceased to allow evictions.
    pub changed: Option<Timestamp>,
    always_evicts_unhealthy: bool,
    /// The names in its status's `disruptedPods`. Its counts leave these pods out, although they still run.
    disrupted: Vec<String>,
    /// The custom resource that owns it, whether or not as its controller.
    pub custom_owner: Option<ObjectRef>,
}

#[derive(Debug)]
pub enum BudgetRuling<'a> {
    /// The eviction is allowed, and uses up no budget.
    Free,
    Allowed(&'a Budget),
    Refused(&'a Budget),
    /// Kubernetes refuses a pod that several budgets select, whatever they allow.
    Ambiguous(Vec<&'a Budget>),
}

impl Budget {
    /// None for a budget that selects nothing.
    pub fn new(budget: &PodDisruptionBudget) -> Option<Self> {
        let spec = budget.spec.as_ref()?;
        let status = budget.status.clone().unwrap_or_default();
        let failed = status
            .conditions
            .iter()
            .flatten()
            .find(|condition| condition.reason == "SyncFailed");
        let conditions = status.conditions.iter().flatten();
        let changed = conditions.map(|it| it.last_transition_time.0).max();
        let custom_owner = budget
            .owner_references()
            .iter()
            .find(|owner| pod::is_custom(owner));
        let namespace = budget.namespace().unwrap_or_default();
        Some(Self {
            object: reference(budget),
            custom_owner: custom_owner
                .map(|owner| ObjectRef::new(&owner.kind, &namespace, &owner.name)),
            selector: selector::from_object(Some(spec.selector.as_ref()?)).ok()?,
            is_current: status.observed_generation.unwrap_or(0)
                >= budget.metadata.generation.unwrap_or(0),
            allowed: status.disruptions_allowed,
            healthy: status.current_healthy,
            desired: status.desired_healthy,
            expected: status.expected_pods,
            needs_fixed_number: matches!(spec.min_available, Some(IntOrString::Int(_))),
            sync_error: failed.map(|condition| condition.message.clone()),
            changed,
            disrupted: status
                .disrupted_pods
                .iter()
                .flatten()
                .map(|it| it.0.clone())
                .collect(),
            always_evicts_unhealthy: spec.unhealthy_pod_eviction_policy.as_deref()
                == Some("AlwaysAllow"),
        })
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        self.object.namespace == pod::namespace(pod) && self.selector.matches(pod.labels())
    }

    pub fn allows_now(&self) -> bool {
        self.is_current && self.allowed > 0
    }

    /// Whether a slot has been taken for the pod, and the budget is still met without it. The eviction API does not know
    /// that, and would ask for a second slot.
    pub fn has_slot_for(&self, pod: &Pod) -> bool {
        let is_met = self.is_current && self.sync_error.is_none() && self.healthy >= self.desired;
        is_met
            && self
                .disrupted
                .iter()
                .any(|it| Some(it) == pod.metadata.name.as_ref())
    }

    /// It would refuse even with every pod healthy.
    pub fn never_allows(&self) -> bool {
        self.allowed <= 0
            && (self.sync_error.is_some() || (self.is_current && self.desired >= self.expected))
    }

    /// What `allows_now` would say once the disruption controller had counted `healthy` pods.
    pub fn allows_with(&self, healthy: i32) -> bool {
        self.is_current && self.sync_error.is_none() && self.expected > 0 && healthy > self.desired
    }

    /// Whether a pod that is not Ready may be evicted without using up the budget, given `healthy` Ready pods. It may
    /// under the policy `AlwaysAllow`, and otherwise only while the budget is met.
    pub fn lets_unhealthy_go(&self, healthy: i32) -> bool {
        self.always_evicts_unhealthy || (self.desired > 0 && healthy >= self.desired)
    }
}

/// What the API server would say to an eviction of `pod` now.
pub fn ruling<'a>(pod: &Pod, budgets: impl IntoIterator<Item = &'a Budget>) -> BudgetRuling<'a> {
    if pod::is_finished(pod) || pod::phase(pod) == "Pending" || is_deleting(pod) {
        return BudgetRuling::Free;
    }
    let selecting: Vec<_> = budgets
        .into_iter()
        .filter(|budget| budget.selects(pod))
        .collect();
    match selecting[..] {
        [] => BudgetRuling::Free,
        [budget] if !pod::is_ready(pod) && budget.lets_unhealthy_go(budget.healthy) => {
            BudgetRuling::Free
        }
        [budget] if budget.allows_now() => BudgetRuling::Allowed(budget),
        [budget] => BudgetRuling::Refused(budget),
        _ => BudgetRuling::Ambiguous(selecting),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn budget(allowed: i32, healthy: i32, desired: i32, policy: &str) -> Budget {
        let status = json!({
            "disruptionsAllowed": allowed, "currentHealthy": healthy, "desiredHealthy": desired, "expectedPods": 3,
        });
        let spec = json!({"selector": {}, "unhealthyPodEvictionPolicy": policy});
        Budget::new(
            &from_value(json!({"metadata": {"name": "b"}, "spec": spec, "status": status}))
                .unwrap(),
        )
        .unwrap()
    }

    #[test]
    fn verdicts_match_the_api_server() {
        let cases = [
            ("Running", "True", vec![], "Free"),
            ("Running", "True", vec![budget(1, 3, 2, "")], "Allowed"),
            (
                "Running",
                "True",
                vec![budget(0, 2, 2, "AlwaysAllow")],
                "Refused",
            ),
            (
                "Running",
                "True",
                vec![Budget {
                    is_current: false,
                    ..budget(1, 3, 2, "")
                }],
                "Refused",
            ),
            ("Running", "False", vec![budget(0, 2, 2, "")], "Free"),
            ("Running", "False", vec![budget(0, 1, 2, "")], "Refused"),
            ("Running", "False", vec![budget(0, 0, 0, "")], "Refused"),
            (
                "Running",
                "False",
                vec![budget(0, 1, 2, "AlwaysAllow")],
                "Free",
            ),
            ("Pending", "False", vec![budget(0, 0, 2, "")], "Free"),
            (
                "Running",
                "True",
                vec![budget(1, 3, 2, ""), budget(1, 3, 2, "")],
                "Ambiguous",
            ),
        ];
        for (phase, ready, budgets, expected) in cases {
            let pod =
                from_value(json!({"status": {"phase": phase, "conditions": [{"type": "Ready", "status": ready}]}}))
                    .unwrap();
            let ruling = format!("{:?}", ruling(&pod, &budgets));
            assert!(ruling.starts_with(expected), "{phase} {ready}: {ruling}");
        }
    }

    #[test]
    fn a_spent_budget_is_told_from_an_impossible_one() {
        assert!(!budget(0, 2, 2, "").never_allows());
        assert!(budget(0, 3, 3, "").never_allows());
        assert!(budget(0, 1, 3, "").never_allows());
    }
}
