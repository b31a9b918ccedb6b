//! What a forecast cannot know. What may cure a finding is a doubt on it. What may cause one that is not there is a note,
//! which names the workloads concerned.

use std::collections::{BTreeMap, BTreeSet};

use offramp::text;

use crate::{Model, NodeId, PodId};

const NAMES_SHOWN: usize = 3;
pub(super) const GATE_MAY_OPEN: &str = "Something may lift the scheduling gate.";

/// Sentences for people. For most clusters there are none.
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
    notes
}

fn unknowns_of(model: &Model, pod: PodId) -> impl Iterator<Item = &'static str> {
    let needs = model.needs(pod);
    let model_pod = &model.pods[pod];
    let cases = [
        (
            needs.other_scheduler.is_some(),
            "These use another scheduler, and are judged by the default one's rules",
        ),
        (
            model_pod.trimmed.has_finalizer && !model_pod.trimmed.health.has_ended(),
            "These have pods with a finalizer, which hold a drain for good if its controller is gone",
        ),
        (
            needs.claims_devices,
            "These claim devices, which are not counted",
        ),
        (
            model_pod.volumes.len() < model_pod.trimmed.claims.len(),
            "These have claims whose volumes are unknown",
        ),
    ];
    cases
        .into_iter()
        .filter_map(|(applies, unknown)| applies.then_some(unknown))
}

/// Why the pod may find a Node although the forecast finds none, in sentences.
pub(super) fn doubts_about_room(model: &Model, pod: PodId) -> Vec<String> {
    let (needs, snapshot) = (model.needs(pod), model.snapshot);
    let mut doubts = Vec::new();
    if let Some(autoscaler) = &snapshot.autoscaler {
        doubts.push(format!("An autoscaler may add a Node: {autoscaler}."));
    }
    if let Some(scheduler) = &needs.other_scheduler {
        doubts.push(format!("The scheduler {scheduler} may have other rules."));
    }
    let terms = needs
        .spread
        .iter()
        .map(|it| &it.term)
        .chain(&needs.affinity);
    let domains = terms.map(|term| &snapshot.topology_keys[term.topology_key]);
    let of_volumes = model.pods[pod]
        .volumes
        .iter()
        .flat_map(|it| it.label_keys());
    let mut labels = snapshot.node_rules[needs.node_rules]
        .label_keys()
        .chain(domains)
        .chain(of_volumes);
    if let Some(label) = labels.find(|key| model.lost_labels.contains(*key)) {
        doubts.push(format!(
            "The Node label {label} seems to have been set by hand, so new Nodes are taken to lack it. \
             They have it if their bootstrap configuration or Machine template sets it."
        ));
    }
    let cases = [
        (needs.is_gated, GATE_MAY_OPEN),
        (
            model.owner(pod).is_some_and(|it| it.is_operator),
            "Its operator may make another kind of pod in its place, or none.",
        ),
        (
            model.tolerates_cordon(pod),
            "It tolerates the cordon, so it may go to a cordoned Node.",
        ),
        (
            model.pods[pod].trimmed.is_resized,
            "Its template's requests differ from the running pod's, and the larger are counted. Admission may change them.",
        ),
    ];
    doubts.extend(cases.iter().filter(|it| it.0).map(|it| it.1.to_owned()));
    doubts
}
