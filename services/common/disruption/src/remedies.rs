//! What gets a pod past its budget. A remedy is a value, and becomes text only for its [`Reader`].

use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use offramp::{ObjectRef, text};
use offramp_kinds::{kubectl, marks::surge, reference};
use serde::Serialize;
use serde_json::json;

use crate::budget::Budget;

const SCALABLE: [&str; 4] = [
    "Deployment",
    "StatefulSet",
    "ReplicaSet",
    "ReplicationController",
];

/// What a remedy must know of a HorizontalPodAutoscaler.
#[derive(Clone, Debug, Serialize)]
pub struct PodAutoscaler {
    pub object: ObjectRef,
    pub workload: ObjectRef,
    pub max_replicas: i32,
}

impl From<&HorizontalPodAutoscaler> for PodAutoscaler {
    fn from(autoscaler: &HorizontalPodAutoscaler) -> Self {
        let object = reference(autoscaler);
        let spec = autoscaler.spec.clone().unwrap_or_default();
        let target = spec.scale_target_ref;
        Self {
            workload: ObjectRef::new(target.kind, &object.namespace, target.name),
            max_replicas: spec.max_replicas,
            object,
        }
    }
}

/// Whether a remedy may suggest `kubectl scale` for this workload. Its name comes from a pod's owner reference, which
/// can hold any text, so it must also be a valid name.
pub fn is_scalable(workload: &ObjectRef) -> bool {
    SCALABLE.contains(&workload.kind.as_str()) && text::check_name("", &workload.name).is_ok()
}

#[derive(Clone, Debug)]
pub enum Remedy {
    /// Turn surge on, by annotating this Machine or Deployment.
    Surge(ObjectRef),
    /// Raise the workload to this many replicas. Its autoscaler would undo `kubectl scale`, so that is changed instead.
    AddReplica(ObjectRef, Option<PodAutoscaler>, i32),
    /// Loosen this budget to `maxUnavailable: 1`, or else to this `minAvailable`.
    LetOneGo(ObjectRef, Option<i32>),
    /// Let this budget evict pods that are not Ready.
    EvictUnhealthy(ObjectRef),
    DeleteBudgets(Vec<ObjectRef>),
    RepairPod(ObjectRef),
    MakeRoomFor(ObjectRef),
    /// In this namespace.
    FindMissingPods(String),
    /// End what refuses the pods of this namespace.
    AdmitPods(String),
    /// Of this object.
    AskOperator(ObjectRef),
    WaitForOperator,
    WaitForController,
    WaitForReplacement,
}

/// The cluster that the reader of a remedy is looking at.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    AtWorkloadCluster,
    AtManagementCluster,
}

impl Reader {
    /// Joins advice and a command for the workload cluster, and says where to run it if the reader is elsewhere.
    pub fn advise(self, advice: &str, command: &str) -> String {
        match self {
            Self::AtWorkloadCluster => format!("{advice}: {command}"),
            Self::AtManagementCluster => format!("{advice}, in the workload cluster: {command}"),
        }
    }

    /// Remedies of which any one will do, in their order.
    pub fn offer(self, remedies: &[Remedy]) -> String {
        let text = |remedy: &Remedy| match (remedy.advice(), remedy.command()) {
            (advice, None) => advice,
            (advice, Some(command)) => match remedy {
                Remedy::Surge(switch) if switch.kind == "Machine" => format!("{advice}: {command}"),
                _ => self.advise(&advice, &command),
            },
        };
        remedies.iter().map(text).collect::<Vec<_>>().join(" Or: ")
    }
}

impl Remedy {
    /// `maxUnavailable` works only if Kubernetes can ask the pods' controller for its count of replicas.
    pub fn let_one_go(budget: &Budget, is_scalable: bool, healthy: i32) -> Self {
        let can_count = is_scalable && budget.sync_error.is_none();
        Self::LetOneGo(
            budget.object.clone(),
            (!can_count).then_some(healthy.max(1) - 1),
        )
    }

    fn advice(&self) -> String {
        let advice = match self {
            Self::Surge(_) => "Start a replacement first",
            Self::AddReplica(workload, ..) => &format!("Add a replica to {workload}"),
            Self::LetOneGo(..) => "Loosen the budget, so that the pod may go down",
            Self::EvictUnhealthy(_) => "The pod is down already, so let the budget evict it",
            Self::DeleteBudgets(_) => {
                "Change their selectors so that they do not overlap, or keep only the widest"
            }
            Self::RepairPod(_) => "Repair those pods. To see what is wrong",
            Self::MakeRoomFor(_) => {
                "Add a Node that fits the pod, or relax its requests, selectors or affinity. To see those"
            }
            Self::FindMissingPods(_) => {
                "Find out why they are not created, or why they are stuck on a dead Node"
            }
            Self::AdmitPods(_) => {
                "Repair the webhook, or change the policy or quota, that refuses the pod. To see each refusal"
            }
            Self::AskOperator(operated) => &format!(
                "Read the status of {} and its operator's log. Overriding this budget can lose data.",
                text::escape_backticks(&operated.to_string())
            ),
            Self::WaitForOperator => {
                "Wait. An operator acts on the cordon or on the eviction request, if it has a healthy replica to hand \
                 over to. Overriding this budget can lose data."
            }
            Self::WaitForController => "If this lasts, check kube-controller-manager.",
            Self::WaitForReplacement => {
                "Wait for a replacement to become Ready, or raise the budget's spec.maxUnavailable."
            }
        };
        advice.to_owned()
    }

    pub fn command(&self) -> Option<String> {
        let patch = |object, spec| kubectl::patch(object, &json!({"spec": spec}));
        Some(match self {
            Self::Surge(switch) => {
                kubectl::annotate(switch, &[&format!("{}=when-blocked", surge::MODE)])
            }
            Self::AddReplica(workload, None, replicas) => {
                kubectl::on_object("scale", workload, &[&format!("--replicas={replicas}")])
            }
            Self::AddReplica(_, Some(autoscaler), replicas) => {
                let most = autoscaler.max_replicas.max(*replicas);
                patch(
                    &autoscaler.object,
                    json!({"minReplicas": replicas, "maxReplicas": most}),
                )
            }
            Self::LetOneGo(budget, fewest) => {
                let most = fewest.is_none().then_some(1);
                patch(
                    budget,
                    json!({"maxUnavailable": most, "minAvailable": fewest}),
                )
            }
            Self::EvictUnhealthy(budget) => {
                patch(budget, json!({"unhealthyPodEvictionPolicy": "AlwaysAllow"}))
            }
            Self::DeleteBudgets(budgets) => kubectl::on_objects("delete", budgets, &[]),
            Self::RepairPod(pod) | Self::MakeRoomFor(pod) => kubectl::describe(pod),
            Self::FindMissingPods(namespace) => kubectl::command(&[
                "get",
                "events",
                "-n",
                namespace,
                "--field-selector=type=Warning",
            ]),
            Self::AdmitPods(namespace) => kubectl::command(&[
                "get",
                "events",
                "-n",
                namespace,
                "--field-selector=reason=FailedCreate",
            ]),
            Self::AskOperator(_)
            | Self::WaitForOperator
            | Self::WaitForController
            | Self::WaitForReplacement => return None,
        })
    }
}
