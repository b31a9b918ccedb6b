//! Whether a drain evicts a pod, waits for it or leaves it: Cluster API's filters, in Cluster API's order.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp_kinds::capi::{DRAIN_LABEL, DrainBehavior};
use offramp_kinds::marks::{STOP_LAST, surge, withdrawal};

use crate::{Labels, pod, rules::Rules};

pub const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

/// What [`classify`] needs to know besides the pod.
#[derive(Clone, Debug, Default)]
pub struct Surroundings {
    pub rules: Rules,
    pub namespace_labels: BTreeMap<String, Labels>,
    /// Namespace and name of DaemonSets that are known to be gone. Their pods are orphans.
    pub missing_daemon_sets: BTreeSet<(String, String)>,
}

/// How a drain treats one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Class {
    pub behavior: DrainBehavior,
    /// Pods with a lower order are evicted first.
    pub order: i32,
    pub basis: Basis,
}

/// Why a pod has its class.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Basis {
    Default,
    DaemonSet,
    StaticPod,
    Label,
    Rule(String),
    NotSelected,
    /// Its grace period is over, and no kubelet is going to confirm that.
    LongTerminating,
    /// It has run to its end. Cluster API would wait for the object to go.
    Finished,
    /// It replaces a pod that was evicted, and its workload would only put another one back.
    Returned,
    /// A DaemonSet's pod that asks to be stopped once the others have left.
    StopLast,
}

impl Class {
    pub fn skip(basis: Basis) -> Self {
        Self {
            behavior: DrainBehavior::Skip,
            order: 0,
            basis,
        }
    }
}

pub fn classify(pod: &Pod, surroundings: &Surroundings) -> Class {
    if daemon_set(pod).is_some() && !pod::is_finished(pod) && !is_orphan(pod, surroundings) {
        return Class::skip(Basis::DaemonSet);
    }
    if pod.annotations().contains_key(MIRROR_ANNOTATION) {
        return Class::skip(Basis::StaticPod);
    }
    let namespace = surroundings.namespace_labels.get(pod::namespace(pod));
    match classify_by_labels(
        &withdrawal::labels_before(pod),
        namespace,
        &surroundings.rules,
    ) {
        Class {
            behavior: DrainBehavior::WaitCompleted,
            ..
        } if pod::is_finished(pod) => Class::skip(Basis::Finished),
        class => class,
    }
}

/// The class of a pod that belongs to no DaemonSet and is not static.
pub fn classify_by_labels(pod: &Labels, namespace: Option<&Labels>, rules: &Rules) -> Class {
    let class = by_label(pod).or_else(|| by_rule(pod, namespace, rules));
    class.unwrap_or(Class {
        behavior: DrainBehavior::Drain,
        order: 0,
        basis: Basis::Default,
    })
}

/// The namespace and name of the built-in DaemonSet that controls the pod.
pub fn daemon_set(pod: &Pod) -> Option<(String, String)> {
    let owner = pod::controller(pod)
        .filter(|owner| owner.kind == "DaemonSet" && pod::group(owner) == "apps")?;
    Some((pod::namespace(pod).to_owned(), owner.name.clone()))
}

/// Its controller is called DaemonSet but is of another API group, as OpenKruise's is. kubectl evicts such a pod.
pub fn has_foreign_daemon_set(pod: &Pod) -> bool {
    pod::controller(pod)
        .is_some_and(|owner| owner.kind == "DaemonSet" && pod::group(owner) != "apps")
}

/// Whether the pod is unfinished, and nothing would recreate it after an eviction. An isolated pod never counts, even
/// without a controller, because its ReplicaSet replaces it on isolation.
pub fn is_lost_for_good(pod: &Pod, surroundings: &Surroundings) -> bool {
    let is_bare = pod::controller(pod).is_none() && !surge::is_isolated(pod);
    !pod::is_finished(pod) && (is_bare || is_orphan(pod, surroundings))
}

fn is_orphan(pod: &Pod, surroundings: &Surroundings) -> bool {
    daemon_set(pod).is_some_and(|owner| surroundings.missing_daemon_sets.contains(&owner))
}

fn by_label(pod: &Labels) -> Option<Class> {
    let behavior = match pod.get(DRAIN_LABEL)?.to_lowercase().as_str() {
        "skip" => DrainBehavior::Skip,
        "wait-completed" | "waitcompleted" => DrainBehavior::WaitCompleted,
        _ => return None,
    };
    Some(Class {
        behavior,
        order: 0,
        basis: Basis::Label,
    })
}

fn by_rule(pod: &Labels, namespace: Option<&Labels>, rules: &Rules) -> Option<Class> {
    let rule = rules.first_match(pod, namespace.unwrap_or(&Labels::new()))?;
    let order = if rule.behavior == DrainBehavior::Drain {
        rule.order
    } else {
        0
    };
    Some(Class {
        behavior: rule.behavior,
        order,
        basis: Basis::Rule(rule.name.clone()),
    })
}

impl fmt::Display for Basis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => Ok(()),
            Self::DaemonSet => f.write_str("DaemonSet pod"),
            Self::StaticPod => f.write_str("static pod"),
            Self::Label => write!(f, "label {DRAIN_LABEL}"),
            Self::Rule(name) => write!(f, "MachineDrainRule {name}"),
            Self::NotSelected => f.write_str("not selected"),
            Self::LongTerminating => f.write_str("terminating, and past its grace period"),
            Self::Finished => f.write_str("finished"),
            Self::StopLast => write!(f, "annotation {STOP_LAST}"),
            Self::Returned => f.write_str("put back by its workload"),
        }
    }
}

#[cfg(test)]
mod tests {
    use DrainBehavior::{Drain, Skip, WaitCompleted};
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn filters_apply_in_order() {
        let rule = |name, drain, pods| {
            from_value(json!({"metadata": {"name": name}, "spec": {"drain": drain, "pods": pods}}))
                .unwrap()
        };
        let app = |name| json!([{"selector": {"matchLabels": {"app": name}}}]);
        let rules = [
            rule(
                "b-late",
                json!({"behavior": "Drain", "order": 9}),
                app("agent"),
            ),
            rule(
                "a-early",
                json!({"behavior": "Drain", "order": -1}),
                app("agent"),
            ),
            rule(
                "c-batch",
                json!({"behavior": "WaitCompleted"}),
                app("batch"),
            ),
        ];
        let surroundings = Surroundings {
            rules: Rules::for_machine(&rules, &Labels::new(), &Labels::new()).unwrap(),
            missing_daemon_sets: [(String::new(), "gone".to_owned())].into(),
            ..Surroundings::default()
        };
        let owner = |api, name| json!([{"apiVersion": api, "kind": "DaemonSet", "name": name, "uid": "1", "controller": true}]);
        let owned_by = |name| owner("apps/v1", name);
        let cases = [
            (json!({}), "Running", Drain, 0),
            (
                json!({"ownerReferences": owned_by("cni"), "labels": {"app": "agent"}}),
                "Running",
                Skip,
                0,
            ),
            (
                json!({"ownerReferences": owned_by("cni")}),
                "Failed",
                Drain,
                0,
            ),
            (
                json!({"ownerReferences": owned_by("gone")}),
                "Running",
                Drain,
                0,
            ),
            (
                json!({"ownerReferences": owner("apps.kruise.io/v1alpha1", "cni")}),
                "Running",
                Drain,
                0,
            ),
            (
                json!({"annotations": {MIRROR_ANNOTATION: ""}}),
                "Running",
                Skip,
                0,
            ),
            (
                json!({"labels": {DRAIN_LABEL: "SKIP", "app": "agent"}}),
                "Running",
                Skip,
                0,
            ),
            (
                json!({"labels": {DRAIN_LABEL: "WaitCompleted"}}),
                "Running",
                WaitCompleted,
                0,
            ),
            (
                json!({"labels": {DRAIN_LABEL: "other", "app": "agent"}}),
                "Running",
                Drain,
                -1,
            ),
            (
                json!({"labels": {"app": "batch"}}),
                "Running",
                WaitCompleted,
                0,
            ),
            (json!({"labels": {"app": "batch"}}), "Succeeded", Skip, 0),
        ];
        for (metadata, phase, behavior, order) in cases {
            let class = classify(
                &from_value(json!({"metadata": metadata, "status": {"phase": phase}})).unwrap(),
                &surroundings,
            );
            assert_eq!(
                (class.behavior, class.order),
                (behavior, order),
                "{metadata} {phase}"
            );
        }
    }
}
