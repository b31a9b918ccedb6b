//! The requests to the API server that a move depends on.

use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;
use offramp_disruption::{Labels, webhook};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Request {
    Cordon,
    /// A rollout's new Node registers.
    Join,
    Eviction,
    /// The kubelet deletes a pod that has stopped.
    Deletion,
    /// A Job's controller takes its finalizer off a pod, and a surge isolates one.
    Update,
    /// The kubelet reports that a pod has stopped, or is Ready.
    Status,
    Creation,
    Binding,
    /// The disruption controller counts the replacement.
    BudgetStatus,
    Attachment,
    AttachmentUpdate,
    AttachmentStatus,
    Detachment,
    /// The kubelet reports which volumes it still uses.
    NodeStatus,
}

impl Request {
    pub(crate) const OF_VOLUMES: [Self; 5] = [
        Self::Attachment,
        Self::AttachmentUpdate,
        Self::AttachmentStatus,
        Self::Detachment,
        Self::NodeStatus,
    ];

    pub(super) fn all() -> impl Iterator<Item = Self> {
        use Request::*;
        let of_pods = [
            Eviction,
            Deletion,
            Update,
            Status,
            Creation,
            Binding,
            BudgetStatus,
        ];
        [Cordon, Join]
            .into_iter()
            .chain(of_pods)
            .chain(Self::OF_VOLUMES)
    }

    /// Its operation, API group, resource and subresource.
    pub(super) fn parts(self) -> (&'static str, &'static str, &'static str, &'static str) {
        let storage = "storage.k8s.io";
        match self {
            Self::Cordon => ("UPDATE", "", "nodes", ""),
            Self::Join => ("CREATE", "", "nodes", ""),
            Self::NodeStatus => ("UPDATE", "", "nodes", "status"),
            Self::Eviction => ("CREATE", "", "pods", "eviction"),
            Self::Deletion => ("DELETE", "", "pods", ""),
            Self::Update => ("UPDATE", "", "pods", ""),
            Self::Status => ("UPDATE", "", "pods", "status"),
            Self::Creation => ("CREATE", "", "pods", ""),
            Self::Binding => ("CREATE", "", "pods", "binding"),
            Self::BudgetStatus => ("UPDATE", "policy", "poddisruptionbudgets", "status"),
            Self::Attachment => ("CREATE", storage, "volumeattachments", ""),
            Self::AttachmentUpdate => ("UPDATE", storage, "volumeattachments", ""),
            Self::AttachmentStatus => ("UPDATE", storage, "volumeattachments", "status"),
            Self::Detachment => ("DELETE", storage, "volumeattachments", ""),
        }
    }

    pub(crate) fn resource(self) -> &'static str {
        self.parts().2
    }

    pub(crate) fn is_namespaced(self) -> bool {
        matches!(self.resource(), "pods" | "poddisruptionbudgets")
    }

    /// Whether a rehearsal can send it as a dry run. It sends no eviction, because operators act on those.
    pub(crate) fn can_be_rehearsed(self) -> bool {
        use Request::*;
        matches!(
            self,
            Cordon | Deletion | Update | Status | Creation | Binding
        )
    }

    /// Whether the drain sends it. A controller, the scheduler or a kubelet sends the others.
    pub(crate) fn is_the_drains(self) -> bool {
        matches!(self, Self::Cordon | Self::Eviction)
    }

    /// For people.
    pub fn words(self) -> &'static str {
        match self {
            Self::Cordon => "the cordon",
            Self::Join => "new Nodes",
            Self::NodeStatus => "changes to the status of Nodes",
            Self::Eviction => "evictions",
            Self::Deletion => "the deletion of pods",
            Self::Update => "changes to pods",
            Self::Status => "changes to the status of pods",
            Self::Creation => "new pods",
            Self::Binding => "the scheduling of pods",
            Self::BudgetStatus => "changes to the status of budgets",
            Self::Attachment => "new VolumeAttachments",
            Self::AttachmentUpdate | Self::AttachmentStatus => "changes to VolumeAttachments",
            Self::Detachment => "the deletion of VolumeAttachments",
        }
    }

    pub(super) fn is_covered_by(self, rule: &RuleWithOperations) -> bool {
        let other_scope = if self.is_namespaced() {
            "Cluster"
        } else {
            "Namespaced"
        };
        webhook::covers(rule, self.parts()) && rule.scope.as_deref() != Some(other_scope)
    }
}

/// What is known of a request before it is made.
#[derive(Clone, Copy)]
pub(crate) struct Attempt<'a> {
    pub request: Request,
    /// Of the pod that it is about.
    pub identity: Option<usize>,
    /// The name and labels of its namespace.
    pub namespace: Option<(&'a str, &'a Labels)>,
    /// Of its object, if they are known.
    pub name: Option<&'a str>,
    pub labels: Option<&'a Labels>,
}
