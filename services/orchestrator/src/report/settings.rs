//! Events on a Cluster, a MachineDeployment or a Machine that has a setting which offramp cannot use, and on a Cluster that is
//! still released. Its owner would otherwise believe that offramp follows its settings.

use std::collections::{BTreeSet, HashMap};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use offramp::{Blocker, BlockerReason};
use offramp_kinds::capi::{Cluster, Machine, MachineDeployment};
use offramp_kinds::records::EventReason;
use offramp_kinds::{is_deleting, marks};

use super::Events;

/// Each leader reports a problem once, and again if it was corrected and returns.
#[derive(Default)]
pub(crate) struct SettingsReport {
    /// The reasons and notes of the Events, by the object's UID.
    sent: HashMap<String, BTreeSet<(String, String)>>,
}

impl SettingsReport {
    pub(crate) fn update(&mut self, events: &Events, cluster: &Cluster) {
        let released = marks::still_released(cluster)
            .map(|note| (EventReason::StillReleased.to_string(), note));
        let invalid = marks::invalid_settings(cluster).into_iter().map(describe);
        self.send(
            events,
            cluster.object_ref(&()),
            invalid.chain(released).collect(),
        );
    }

    pub(crate) fn update_pool(
        &mut self,
        events: &Events,
        pool: &MachineDeployment,
        cluster: &Cluster,
    ) {
        let invalid = marks::invalid_pool_settings(pool, Some(cluster))
            .into_iter()
            .map(describe);
        self.send(events, pool.object_ref(&()), invalid.collect());
    }

    /// A deleting Machine's removal reports what it ignores.
    pub(crate) fn update_machine(&mut self, events: &Events, machine: &Machine, cluster: &Cluster) {
        let invalid = marks::invalid_machine_settings(machine, Some(cluster)).into_iter();
        let invalid = invalid.filter(|_| !is_deleting(machine)).map(describe);
        self.send(events, machine.object_ref(&()), invalid.collect());
    }

    fn send(
        &mut self,
        events: &Events,
        object: ObjectReference,
        problems: BTreeSet<(String, String)>,
    ) {
        let uid = object.uid.clone().unwrap_or_default();
        let sent = self.sent.remove(&uid).unwrap_or_default();
        for (reason, note) in problems.difference(&sent) {
            events.warning(object.clone(), reason, note);
        }
        if !problems.is_empty() {
            self.sent.insert(uid, problems);
        }
    }
}

fn describe(problem: Blocker) -> (String, String) {
    let note = format!(
        "a setting cannot be used: {}. {}",
        problem.message, problem.remedy
    );
    (BlockerReason::InvalidConfiguration.label(), note)
}
