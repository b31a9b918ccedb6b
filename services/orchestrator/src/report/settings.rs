//! Events on a Cluster that has a setting which offramp cannot use, or that is still released. Its owner would
//! otherwise believe that offramp follows its settings.

use std::collections::{BTreeSet, HashMap};

use kube::{Resource, ResourceExt};
use offramp::BlockerReason;
use offramp_kinds::capi::Cluster;
use offramp_kinds::marks;
use offramp_kinds::records::EventReason;

use super::Events;

/// Each leader reports a problem once, and again if it was corrected and returns.
#[derive(Default)]
pub(crate) struct SettingsReport {
    /// The reasons and notes of the Events, by the Cluster's UID.
    sent: HashMap<String, BTreeSet<(String, String)>>,
}

impl SettingsReport {
    pub(crate) fn update(&mut self, events: &Events, cluster: &Cluster) {
        let invalid = marks::invalid_settings(cluster).into_iter().map(|problem| {
            let note = format!(
                "a setting cannot be used: {}. {}",
                problem.message, problem.remedy
            );
            (BlockerReason::InvalidConfiguration.label(), note)
        });
        let released = marks::still_released(cluster)
            .map(|note| (EventReason::StillReleased.to_string(), note));
        let problems: BTreeSet<_> = invalid.chain(released).collect();

        let uid = cluster.uid().unwrap_or_default();
        let sent = self.sent.remove(&uid).unwrap_or_default();
        for (reason, note) in problems.difference(&sent) {
            events.warning(cluster.object_ref(&()), reason, note);
        }
        if !problems.is_empty() {
            self.sent.insert(uid, problems);
        }
    }
}
