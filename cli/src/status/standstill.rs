//! A managed Cluster whose records nothing moves, and what `fall-back` will do with its deleted Machines.

use std::collections::BTreeMap;

use kube::ResourceExt;
use offramp::text;
use offramp_kinds::capi::{Cluster, MachineDeployment};
use offramp_kinds::is_deleting;
use offramp_kinds::marks::{self, Mode};
use serde::Serialize;

use super::health::Installation;
use crate::release::stays::{self, NodeFinding, Verdict};
use crate::removals::Sources;
use crate::source::Source;

const MACHINES_SHOWN: usize = 3;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Standstill {
    /// The namespace of the installation that has no leader. None if no installation selects the Cluster.
    installation: Option<String>,
    /// The Machines that `fall-back` will hand to Cluster API.
    to_hand_over: Vec<String>,
    /// Those of them whose hard deadline then ends.
    to_lose_deadline: Vec<String>,
    /// The Machines that keep their hooks, by the reason.
    to_stay: BTreeMap<&'static str, Vec<String>>,
}

impl Standstill {
    /// None if the Cluster is not managed, or may have a leader.
    pub(super) fn of(
        cluster: &Cluster,
        installations: &[Installation],
        sources: &Sources,
        pools: &Source<MachineDeployment>,
    ) -> Option<Self> {
        let owners = Vec::from_iter(installations.iter().filter(|it| it.may_select(cluster)));
        if marks::cluster_mode(cluster) != Some(Mode::Manage) || owners.iter().any(|it| it.is_led())
        {
            return None;
        }
        let Some(owner) = owners.first() else {
            return Some(Self::default());
        };
        let mut standstill = Self {
            installation: Some(owner.namespace.clone()),
            ..Self::default()
        };
        let name = cluster.to_ref();
        for machine in sources
            .machines
            .matching(|it| it.cluster() == name && is_deleting(it) && marks::has_hook(it))
        {
            let by_record = || {
                let pool = pools.latest(|it| {
                    it.cluster() == name && it.metadata.name.as_deref() == machine.deployment()
                });
                let record = sources
                    .records
                    .latest(|it| machine.uid().as_ref() == Some(&it.spec.machine_uid));
                let record = record.and_then(|it| it.status.clone()).unwrap_or_default();
                // `status` reads no Node, so it goes by what was last seen of it.
                let node = if record.node_mismatch {
                    NodeFinding::Mismatch
                } else {
                    NodeFinding::Present
                };
                stays::by_node(
                    cluster,
                    pool.as_ref().map(|it| &it.object),
                    &machine,
                    &record,
                    node,
                )
            };
            match stays::by_machine(cluster, &machine).unwrap_or_else(by_record) {
                Verdict::Stays(why) => standstill
                    .to_stay
                    .entry(why)
                    .or_default()
                    .push(machine.name_any()),
                Verdict::Goes => {
                    let loses_deadline = stays::loses_deadline(cluster, &machine);
                    standstill
                        .to_lose_deadline
                        .extend(loses_deadline.then(|| machine.name_any()));
                    standstill.to_hand_over.push(machine.name_any());
                }
            }
        }
        Some(standstill)
    }

    pub(super) fn describe(&self, cluster: &str) -> Vec<String> {
        let Some(namespace) = &self.installation else {
            let release =
                offramp_kinds::kubectl::command(&["offramp", "release", "--cluster", cluster]);
            return vec![format!(
                "no record moves, and no fall-back takes a hook off, because no orchestrator of any installation selects this \
                 Cluster. To go on without one: {release}"
            )];
        };
        let list = |machines: &[String]| text::capped_list(machines, MACHINES_SHOWN);
        let mut lines = vec![format!(
            "no record moves, because offramp in {namespace} has no lasting leader"
        )];
        if !self.to_hand_over.is_empty() {
            lines.push(format!(
                "fall-back will hand to Cluster API: {}",
                list(&self.to_hand_over)
            ));
        }
        if !self.to_lose_deadline.is_empty() {
            lines.push(format!(
                "that ends the hard deadline of {}",
                list(&self.to_lose_deadline)
            ));
        }
        let staying = self.to_stay.iter();
        lines.extend(staying.map(|(why, machines)| {
            format!("fall-back will leave {}, because {why}", list(machines))
        }));
        lines
    }
}
