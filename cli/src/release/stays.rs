//! Which deleted Machines `fall-back` hands to Cluster API. `status` says the same beforehand.

use jiff::Timestamp;
use kube::ResourceExt;
use kube::core::SelectorExt;
use offramp_disruption::selector;
use offramp_kinds::capi::{self, Cluster, Machine, MachineDeployment};
use offramp_kinds::is_deleting;
use offramp_kinds::marks::{self, pace};
use offramp_kinds::records::RemovalStatus;
use serde::Deserialize;

use super::is_held;

/// The chart's values of these names. Empty means all.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Shard {
    pub namespaces: Vec<String>,
    pub cluster_selector: String,
}

impl Shard {
    pub(crate) fn selects(&self, cluster: &Cluster) -> bool {
        let has_labels =
            selector::parse(&self.cluster_selector).is_ok_and(|it| it.matches(cluster.labels()));
        has_labels
            && (self.namespaces.is_empty() || self.namespaces.contains(&cluster.to_ref().namespace))
    }
}

/// What a look at the Machine's Node has shown.
pub(crate) enum NodeFinding {
    Present,
    /// It is gone, or its instance is about to be taken away.
    Going,
    Mismatch,
    Unreadable,
}

/// Why the Machine keeps its hook, or None if it goes.
pub(crate) type Verdict = Option<&'static str>;

/// Cluster API has no hard deadline, so handing such a Machine over undoes what somebody has asked for.
pub(crate) fn loses_deadline(cluster: &Cluster, machine: &Machine) -> bool {
    let deadline = marks::hard_deadline(Some(cluster), Some(machine));
    deadline.ok().flatten().is_some_and(|it| !it.is_zero())
}

/// None if it takes the record and the Node to tell.
pub(crate) fn by_machine(cluster: &Cluster, machine: &Machine) -> Option<Verdict> {
    if machine.is_paused(cluster) || machine.is_moving() || cluster.is_moving() {
        return Some(Some("it is paused"));
    }
    if is_held(cluster, machine) {
        return Some(Some("it is held"));
    }
    // Cluster API drains nothing in these cases.
    let never_had_node = machine.node_name().is_none() && machine.spec.provider_id.is_empty();
    (is_deleting(cluster)
        || never_had_node
        || machine.annotations().contains_key(capi::EXCLUDE_DRAIN))
    .then_some(None)
}

pub(crate) fn by_node(
    cluster: &Cluster,
    pool: Option<&MachineDeployment>,
    machine: &Machine,
    record: &RemovalStatus,
    node: NodeFinding,
) -> Verdict {
    // Cluster API finds the Node to drain by its name, and the Node to report on by its providerID.
    let has_lost_its_node = machine
        .condition("NodeReady")
        .is_some_and(|it| it.reason == "NodeDeleted");
    match node {
        NodeFinding::Mismatch => Some("its Node has another providerID"),
        NodeFinding::Unreadable if record.node_mismatch || has_lost_its_node => {
            Some("its Node cannot be read, and may have another providerID")
        }
        NodeFinding::Going => None,
        NodeFinding::Present | NodeFinding::Unreadable => {
            let needs_turn = pace::needs_turn(cluster, pool, machine, Timestamp::now())
                && record.drain.is_none();
            needs_turn.then_some("it needs a turn under a limit or a window")
        }
    }
}
