//! Pods that a surge has isolated. No rollout replaces such a pod, so it is a finding whichever Nodes leave.

use std::collections::BTreeMap;

use offramp::scale_planner::v1::{Cause, Finding, Severity};
use offramp_kinds::marks::surge;

use super::Reporter;

impl Reporter<'_> {
    /// One for each workload, by namespace and name.
    pub(super) fn isolated_pods(&self) -> Vec<Finding> {
        let model = self.model;
        let mut groups = BTreeMap::<_, (_, Vec<_>)>::new();
        for (id, pod) in model.pods.iter().enumerate() {
            let is_isolated = pod.trimmed.is_isolated && !pod.trimmed.health.has_ended();
            let Some(node) = pod.home.filter(|_| is_isolated) else {
                continue;
            };
            let owner = model.owner(id).map(|owner| owner.workload.clone());
            let workload = owner.unwrap_or_else(|| model.pod_ref(id));
            let key = (workload.namespace.clone(), workload.name.clone());
            let (_, places) = groups.entry(key).or_insert((workload, Vec::new()));
            places.push((id, node));
        }
        let finding = |(workload, places): (_, Vec<_>)| {
            let listed = self.with_places(Finding::default(), places.into_iter());
            let nodes: Vec<_> = listed.nodes.iter().map(String::as_str).collect();
            Finding {
                severity: Severity::Hurts.into(),
                cause: Cause::PodStillIsolated.into(),
                workload: Some(workload),
                message: format!(
                    "a surge has left {} outside its ReplicaSet, where no rollout or scale-down reaches",
                    listed.pods.join(", ")
                ),
                remedy: surge::remedy_for_isolated(&nodes, None),
                doubt: "A drain may still be at work on it.".to_owned(),
                ..listed
            }
        };
        groups.into_values().map(finding).collect()
    }
}
