//! The setting and the marks of draining ahead: emptying an outdated Machine's Node before Cluster API deletes it.

use kube::ResourceExt;

use crate::capi::{Cluster, DELETE_MACHINE, Machine, MachineDeployment};
use crate::is_true;

/// On a Cluster or a MachineDeployment, set by its owner. The MachineDeployment's wins.
pub const DRAIN_AHEAD: &str = "offramp.dev/drain-ahead";
/// The value of Cluster API's delete-machine annotation. It goes on before the Node is touched, and comes off only once
/// the Node is back. So whoever finds it knows that there may be a Node to give back.
pub const MARK: &str = "offramp-drain-ahead";

pub fn is_on(cluster: &Cluster, pool: &MachineDeployment) -> bool {
    match pool.annotation(DRAIN_AHEAD) {
        Some(_) => is_true(pool, DRAIN_AHEAD),
        None => is_true(cluster, DRAIN_AHEAD),
    }
}

pub fn is_marked(machine: &Machine) -> bool {
    machine
        .annotations()
        .get(DELETE_MACHINE)
        .is_some_and(|it| it == MARK)
}
