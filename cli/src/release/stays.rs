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

pub(crate) enum Verdict {
    /// The Machine keeps its hook, for this reason.
    Stays(&'static str),
    /// Cluster API gets the Machine.
    Goes,
}

/// Cluster API has no hard deadline, so handing such a Machine over undoes what somebody has asked for.
pub(crate) fn loses_deadline(cluster: &Cluster, machine: &Machine) -> bool {
    let deadline = marks::hard_deadline(Some(cluster), Some(machine));
    deadline.ok().flatten().is_some_and(|it| !it.is_zero())
}

/// None if the Machine and its Cluster do not settle it. Then [`by_node`] does.
pub(crate) fn by_machine(cluster: &Cluster, machine: &Machine) -> Option<Verdict> {
    if machine.is_paused(cluster) || machine.is_moving() || cluster.is_moving() {
        return Some(Verdict::Stays("it is paused"));
    }
    if is_held(cluster, machine) {
        return Some(Verdict::Stays("it is held"));
    }
    // Cluster API drains nothing in these cases.
    let never_had_node = machine.node_name().is_none() && machine.spec.provider_id.is_empty();
    (is_deleting(cluster)
        || never_had_node
        || machine.annotations().contains_key(capi::EXCLUDE_DRAIN))
    .then_some(Verdict::Goes)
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
        NodeFinding::Mismatch => Verdict::Stays("its Node has another providerID"),
        NodeFinding::Unreadable if record.node_mismatch || has_lost_its_node => {
            Verdict::Stays("its Node cannot be read, and may have another providerID")
        }
        NodeFinding::Going => Verdict::Goes,
        NodeFinding::Present | NodeFinding::Unreadable => {
            let needs_turn = pace::needs_turn(cluster, pool, machine, Timestamp::now())
                && record.drain.is_none();
            match needs_turn {
                true => Verdict::Stays("it needs a turn under a limit or a window"),
                false => Verdict::Goes,
            }
        }
    }
}
