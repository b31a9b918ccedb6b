//! What a Cluster's Machines mean for a forecast: how each Node would be drained, and which are leaving already.

use std::collections::HashMap;

use kube::ResourceExt;
use offramp::Failure;
use offramp::drain::v1::SurgeMode;
use offramp_disruption::{Labels, rules::Rules};
use offramp_forecast::DrainStyle;
use offramp_kinds::capi::{Cluster, DELETE_MACHINE, EXCLUDE_DRAIN, Machine, MachineDrainRule};
use offramp_kinds::is_deleting;
use offramp_kinds::marks::{self, Mode, surge};

/// How each Node of a Cluster would be drained.
#[derive(Default)]
pub(crate) struct DrainStyles {
    by_node: HashMap<String, DrainStyle>,
    /// For a Node that has no Machine.
    otherwise: DrainStyle,
}

impl DrainStyles {
    pub(crate) fn new<'a>(
        cluster: &Cluster,
        machines: impl Iterator<Item = &'a Machine>,
        rules: &[MachineDrainRule],
    ) -> Result<Self, Failure> {
        let mut styles = Self::default();
        styles.otherwise.rules = Rules::for_machine(rules, &Labels::new(), cluster.labels())?;
        for machine in machines {
            let Some(node) = machine.node_name() else {
                continue;
            };
            let is_managed = marks::machine_mode(cluster, None, machine) == Some(Mode::Manage);
            let mode = surge::mode(machine)
                .or_else(|| surge::mode(cluster))
                .and_then(Result::ok);
            let style = DrainStyle {
                rules: Rules::for_machine(rules, machine.labels(), cluster.labels())?,
                surge: is_managed.then_some(mode.unwrap_or(SurgeMode::Never)),
                goes_undrained: machine.annotations().contains_key(EXCLUDE_DRAIN)
                    && !is_deleting(machine),
                ..DrainStyle::default()
            };
            styles.by_node.insert(node.to_owned(), style);
        }
        Ok(styles)
    }

    /// The Nodes that had a Machine when this was made.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = &str> {
        self.by_node.keys().map(String::as_str)
    }

    pub(crate) fn of(&self, node: &str) -> DrainStyle {
        self.by_node.get(node).unwrap_or(&self.otherwise).clone()
    }
}

/// It is deleting, or is marked to go first at its set's next scale-down.
pub(crate) fn is_leaving(machine: &Machine) -> bool {
    is_deleting(machine) || machine.annotations().contains_key(DELETE_MACHINE)
}

pub(crate) fn leaving_nodes(machines: &[Machine]) -> Vec<String> {
    let leaving = machines.iter().filter(|machine| is_leaving(machine));
    let nodes = leaving.filter_map(Machine::node_name);
    nodes.map(str::to_owned).collect()
}
