//! What a forecast about some Nodes cannot know.

use std::collections::{BTreeMap, BTreeSet};

use offramp::text;

use crate::{Model, NodeId, PodId};

const NOT_MODELLED: &str =
    "Not modelled: preemption, limits on volumes for each Node, quotas and admission policies.";
const NAMES_SHOWN: usize = 3;

/// Sentences for people. The last one holds for every cluster.
pub fn unknowns(model: &Model, nodes: &[NodeId]) -> Vec<String> {
    let mut workloads = BTreeMap::<&str, BTreeSet<String>>::new();
    for pod in nodes.iter().flat_map(|node| model.leavers(*node)) {
        let Some(owner) = model.owner(pod) else {
            continue;
        };
        for unknown in unknowns_of(model, pod) {
            workloads
                .entry(unknown)
                .or_default()
                .insert(owner.workload.to_string());
        }
    }
    let mut notes = Vec::new();
    if let Some(autoscaler) = &model.snapshot.autoscaler {
        notes.push(format!(
            "Nodes that an autoscaler may add or remove are not counted: {autoscaler}."
        ));
    }
    for (unknown, names) in workloads {
        let names = Vec::from_iter(names);
        notes.push(format!(
            "{unknown}: {}.",
            text::capped_list(&names, NAMES_SHOWN)
        ));
    }
    if !model.resources.untracked.is_empty() {
        let names = text::capped_list(&model.resources.untracked, NAMES_SHOWN);
        notes.push(format!(
            "Requests for these resources are not counted: {names}."
        ));
    }
    notes.push(NOT_MODELLED.to_owned());
    notes
}

fn unknowns_of(model: &Model, pod: PodId) -> impl Iterator<Item = &'static str> {
    let needs = model.needs(pod);
    let model_pod = &model.pods[pod];
    let is_pinned = model
        .deployment(pod)
        .is_some_and(|terms| terms.sets_node_name);
    let cases = [
        (
            needs.other_scheduler.is_some(),
            "These use another scheduler, and are judged by the default one's rules",
        ),
        (
            needs.claims_devices,
            "These claim devices, which are not counted",
        ),
        (
            model_pod.volumes.len() < model_pod.trimmed.claims.len(),
            "These have claims whose volumes are unknown",
        ),
        (
            is_pinned || model.tolerates_cordon(pod),
            "These ignore the cordon, so their pods may come back and keep a drain going",
        ),
    ];
    cases
        .into_iter()
        .filter_map(|(applies, unknown)| applies.then_some(unknown))
}
