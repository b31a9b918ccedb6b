//! Whether a pod fits on a Node: requests, taints, selectors, required affinity and volume zones.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{
    Node, NodeSelector, NodeSelectorRequirement, PersistentVolume, Pod, ResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use offramp_disruption::pod;
use offramp_kinds::node::NodeExt;

pub(super) const ZONE: &str = "topology.kubernetes.io/zone";
const TRACKED: usize = 12;

/// Thousandths of each tracked resource. The first is the count of pods.
pub(super) type Amounts = [i64; TRACKED];

/// The names behind `Amounts`: the usual ones, then huge pages and extended ones such as GPUs.
pub(super) struct Resources<'a>(Vec<&'a str>);

impl<'a> Resources<'a> {
    pub(super) fn among(nodes: &'a [Node]) -> Self {
        let offered = nodes
            .iter()
            .filter_map(|node| node.status.as_ref()?.allocatable.as_ref())
            .flatten();
        // Every Node lists huge pages, nearly always with none.
        let offered = offered
            .filter(|(_, quantity)| thousandths(&quantity.0) > 0)
            .map(|(name, _)| name.as_str());
        let further: BTreeSet<&str> = offered
            .filter(|name| name.contains('/') || name.starts_with("hugepages-"))
            .collect();
        Self(
            ["pods", "cpu", "memory", "ephemeral-storage"]
                .into_iter()
                .chain(further)
                .take(TRACKED)
                .collect(),
        )
    }

    pub(super) fn allocatable(&self, node: &Node) -> Amounts {
        self.amounts(
            node.status
                .as_ref()
                .and_then(|status| status.allocatable.as_ref()),
        )
    }

    /// As the scheduler counts: the most that runs at once, or what the pod asks for as a whole, plus overhead.
    pub(super) fn requests(&self, pod: &Pod) -> Amounts {
        let Some(spec) = &pod.spec else {
            return Amounts::default();
        };
        let of = |resources: &Option<ResourceRequirements>| {
            self.amounts(
                resources
                    .as_ref()
                    .and_then(|resources| resources.requests.as_ref()),
            )
        };
        let (mut running, mut total) = (Amounts::default(), Amounts::default());
        for container in spec.init_containers.iter().flatten() {
            let mut with_it = running;
            add(&mut with_it, &of(&container.resources));
            raise(&mut total, &with_it);
            if container.restart_policy.as_deref() == Some("Always") {
                running = with_it;
            }
        }
        spec.containers
            .iter()
            .for_each(|container| add(&mut running, &of(&container.resources)));
        raise(&mut total, &running);
        // The API server refuses a request for the whole pod that is below its containers'.
        raise(&mut total, &of(&spec.resources));
        add(&mut total, &self.amounts(spec.overhead.as_ref()));
        total[0] = 1000;
        total
    }

    fn amounts(&self, quantities: Option<&BTreeMap<String, Quantity>>) -> Amounts {
        let mut amounts = Amounts::default();
        for (name, quantity) in quantities.into_iter().flatten() {
            if let Some(at) = self.0.iter().position(|tracked| tracked == name) {
                amounts[at] = thousandths(&quantity.0);
            }
        }
        amounts
    }
}

pub(super) fn add(total: &mut Amounts, more: &Amounts) {
    total
        .iter_mut()
        .zip(more)
        .for_each(|(total, more)| *total = total.saturating_add(*more));
}

fn raise(total: &mut Amounts, at_least: &Amounts) {
    total
        .iter_mut()
        .zip(at_least)
        .for_each(|(total, at_least)| *total = (*total).max(*at_least));
}

pub(super) fn subtract(total: &mut Amounts, less: &Amounts) {
    total
        .iter_mut()
        .zip(less)
        .for_each(|(total, less)| *total = total.saturating_sub(*less));
}

pub(super) fn has_room(room: &Amounts, requests: &Amounts) -> bool {
    room.iter()
        .zip(requests)
        .all(|(room, request)| *request == 0 || request <= room)
}

/// The API server has validated it, so anything else counts as nothing.
fn thousandths(quantity: &str) -> i64 {
    let (number, suffix) = quantity.split_at(
        quantity
            .trim_end_matches(|c: char| c.is_ascii_alphabetic())
            .len(),
    );
    let power = |letter: char| {
        "KMGTPE"
            .find(letter.to_ascii_uppercase())
            .and_then(|at| i32::try_from(at + 1).ok())
            .unwrap_or(0)
    };
    let scale = match (suffix, suffix.chars().next()) {
        ("n", _) => 1e-9,
        ("u", _) => 1e-6,
        ("m", _) => 1e-3,
        (_, Some(letter)) => if suffix.ends_with('i') {
            1024_f64
        } else {
            1000_f64
        }
        .powi(power(letter)),
        (_, None) => 1.0,
    };
    (number.parse::<f64>().unwrap_or(0.0) * scale * 1000.0).round() as i64
}

pub(super) fn takes_pods(node: &Node) -> bool {
    node.is_ready() && !node.is_cordoned() && node.metadata.deletion_timestamp.is_none()
}

pub(super) fn is_constrained(pod: &Pod, volumes: &[&PersistentVolume]) -> bool {
    !volumes.is_empty()
        || pod
            .spec
            .as_ref()
            .is_some_and(|spec| spec.node_selector.is_some() || spec.affinity.is_some())
}

pub(super) fn admits(node: &Node, pod: &Pod, volumes: &[&PersistentVolume]) -> bool {
    let Some(spec) = &pod.spec else { return true };
    let affinity = spec.affinity.as_ref().and_then(|it| {
        it.node_affinity
            .as_ref()?
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let reaches = |volume: &&PersistentVolume| {
        let required = volume
            .spec
            .as_ref()
            .and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
        let in_zone = volume
            .labels()
            .get(ZONE)
            .zip(node.labels().get(ZONE))
            .is_none_or(|(zones, zone)| zones.split("__").any(|it| it == zone));
        in_zone && required.is_none_or(|required| selects(required, node))
    };
    spec.node_selector
        .iter()
        .flatten()
        .all(|(key, value)| node.labels().get(key) == Some(value))
        && node
            .taints()
            .iter()
            .all(|taint| taint.effect == "PreferNoSchedule" || pod::tolerates(pod, taint))
        && affinity.is_none_or(|required| selects(required, node))
        && volumes.iter().all(reaches)
}

fn selects(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        let labels = term
            .match_expressions
            .iter()
            .flatten()
            .map(|it| holds(it, node.labels().get(&it.key)));
        let fields = term
            .match_fields
            .iter()
            .flatten()
            .map(|it| holds(it, node.metadata.name.as_ref()));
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::Resources;

    #[test]
    fn requests_are_counted_as_the_scheduler_counts_them() {
        let asks = |cpu: &str| json!({"name": "c", "resources": {"requests": {"cpu": cpu}}});
        let sidecar = json!({"name": "s", "restartPolicy": "Always", "resources": {"requests": {"cpu": "1"}}});
        let cases = [
            (
                json!({"containers": [asks("1"), asks("2")], "overhead": {"cpu": "250m"}}),
                3250,
            ),
            (
                json!({"containers": [asks("1")], "initContainers": [sidecar]}),
                2000,
            ),
            (
                json!({"containers": [asks("1")], "initContainers": [asks("4"), sidecar]}),
                4000,
            ),
            (
                json!({"containers": [asks("1")], "initContainers": [sidecar, asks("4")]}),
                5000,
            ),
            (
                json!({"containers": [{"name": "c"}], "resources": {"requests": {"cpu": "3"}}}),
                3000,
            ),
        ];
        for (spec, cpu) in cases {
            assert_eq!(
                Resources::among(&[]).requests(&from_value(json!({"spec": spec})).unwrap())[1],
                cpu,
                "{spec}"
            );
        }
    }

    #[test]
    fn quantities_are_read_in_thousandths() {
        let cases = [
            ("2", 2000),
            ("250m", 250),
            ("1.5", 1500),
            ("1Ki", 1_024_000),
            ("1k", 1_000_000),
            ("2Mi", 2_097_152_000),
            ("1e3", 1_000_000),
            ("x", 0),
        ];
        for (quantity, expected) in cases {
            assert_eq!(super::thousandths(quantity), expected, "{quantity}");
        }
    }
}
