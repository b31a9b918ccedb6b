//! The rules that depend on the Node alone: selectors, required node affinity, taints and where a volume reaches.

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, Taint, Toleration};
use offramp_disruption::{Labels, pod};
use serde::Serialize;

use super::{Node, Volume};

pub const ZONE: &str = "topology.kubernetes.io/zone";

#[derive(Default, Serialize)]
pub(crate) struct NodeRules {
    pub selector: Labels,
    pub affinity: Option<NodeSelector>,
    pub tolerations: Vec<Toleration>,
}

/// Whether a pod's node rules let it onto a Node. The two answers are separate because a topology spread constraint can
/// honour node affinity without honouring taints, and the other way round.
#[derive(Clone, Copy)]
pub(crate) struct Eligibility {
    pub is_selected: bool,
    pub is_tolerated: bool,
}

impl NodeRules {
    pub(crate) fn eligibility(&self, node: &Node) -> Eligibility {
        let has_label = |(key, value)| node.labels.get(key) == Some(value);
        let is_bearable = |taint: &Taint| {
            taint.effect == "PreferNoSchedule" || pod::is_tolerated(taint, &self.tolerations)
        };
        Eligibility {
            is_selected: self.selector.iter().all(has_label)
                && self.affinity.iter().all(|required| selects(required, node)),
            is_tolerated: node.taints.iter().all(is_bearable),
        }
    }

    /// The keys of the labels that it selects on.
    pub(crate) fn label_keys(&self) -> impl Iterator<Item = &String> {
        self.selector.keys().chain(label_keys(&self.affinity))
    }

    pub(crate) fn tolerate_cordon(&self) -> bool {
        pod::is_tolerated(&pod::cordon_taint(), &self.tolerations)
    }
}

impl Volume {
    /// The keys of the labels that its node affinity selects on.
    pub(crate) fn label_keys(&self) -> impl Iterator<Item = &String> {
        label_keys(&self.affinity)
    }

    /// Whether a pod on the Node could use the volume.
    pub(crate) fn reaches(&self, node: &Node) -> bool {
        // A volume in several zones lists them in one label, joined by `__`.
        let is_in_zone = match (&self.zones, node.labels.get(ZONE)) {
            (Some(zones), Some(zone)) => zones.split("__").any(|it| it == zone),
            _ => true,
        };
        is_in_zone && self.affinity.iter().all(|required| selects(required, node))
    }
}

fn label_keys(selector: &Option<NodeSelector>) -> impl Iterator<Item = &String> {
    let terms = selector.iter().flat_map(|it| &it.node_selector_terms);
    let required = terms.flat_map(|term| term.match_expressions.iter().flatten());
    required.map(|it| &it.key)
}

fn selects(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        let labels = term
            .match_expressions
            .iter()
            .flatten()
            .map(|it| holds(it, node.labels.get(&it.key)));
        let fields = term
            .match_fields
            .iter()
            .flatten()
            .map(|it| holds(it, Some(&node.name)));
        // A term with no requirement matches nothing.
        labels
            .chain(fields)
            .reduce(|all, next| all && next)
            .unwrap_or(false)
    })
}

fn holds(requirement: &NodeSelectorRequirement, found: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let numbers = || {
        found?
            .parse::<i64>()
            .ok()
            .zip(values.first()?.parse::<i64>().ok())
    };
    match requirement.operator.as_str() {
        "In" => found.is_some_and(|found| values.contains(found)),
        "NotIn" => found.is_none_or(|found| !values.contains(found)),
        "Exists" => found.is_some(),
        "DoesNotExist" => found.is_none(),
        "Gt" => numbers().is_some_and(|(found, bound)| found > bound),
        "Lt" => numbers().is_some_and(|(found, bound)| found < bound),
        _ => false,
    }
}
