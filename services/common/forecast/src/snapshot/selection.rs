//! The pods that a budget, an affinity term or a Service selects.

use kube::core::{Selector, SelectorExt};
use offramp_disruption::Labels;
use serde::Serialize;

/// What selectors see of a pod.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Identity {
    pub namespace: String,
    pub labels: Labels,
}

/// A set of pods, given by their labels and namespaces.
#[derive(Default, Serialize)]
pub(crate) struct Selection {
    /// None selects nothing.
    pub labels: Option<Selector>,
    pub namespaces: Vec<String>,
    /// Namespaces whose labels match this are included too.
    pub namespace_labels: Option<Selector>,
}

impl Selection {
    pub(crate) fn in_namespace(namespace: &str, labels: Selector) -> Self {
        Self {
            labels: Some(labels),
            namespaces: vec![namespace.to_owned()],
            namespace_labels: None,
        }
    }

    pub(crate) fn includes(&self, identity: &Identity, namespace_labels: &Labels) -> bool {
        let is_in_scope = self.namespaces.contains(&identity.namespace)
            || self
                .namespace_labels
                .as_ref()
                .is_some_and(|it| it.matches(namespace_labels));
        is_in_scope
            && self
                .labels
                .as_ref()
                .is_some_and(|it| it.matches(&identity.labels))
    }
}
