//! Where each of offramp's marks belongs, and finding those that stand anywhere else.
//!
//! Kubernetes takes any key on any object. A setting that is misspelt, on the wrong kind, or a label where an annotation
//! is read does nothing, and its owner believes that it does.

use kube::core::ObjectMeta;
use offramp::{Blocker, BlockerReason, ObjectRef};

use super::{ahead, maintenance, pace, surge, withdrawal};
use crate::{kubectl, marks};

const PREFIX: &str = "offramp.dev/";
/// A key is taken for a misspelling of another if this few edits make it that one.
const MAX_EDITS: usize = 3;

const CLUSTER: &[&str] = &["Cluster"];
const CLUSTER_OR_POOL: &[&str] = &["Cluster", "MachineDeployment"];
const MACHINE: &[&str] = &["Machine"];
const SET: &[&str] = &["MachineDeployment", "MachineSet"];
const POD: &[&str] = &["Pod"];
const WORKLOAD: &[&str] = &["Deployment", "StatefulSet", "ReplicaSet", "Job", "Pod"];

/// Each key, and the kinds on which it is read or written.
const LABELS: [(&str, &[&str]); 4] = [
    (marks::MODE, CLUSTER),
    (marks::TEARDOWN, CLUSTER),
    (maintenance::DRAINED, &["Node"]),
    ("offramp.dev/caller", &["Namespace"]),
];
const ANNOTATIONS: [(&str, &[&str]); 34] = [
    (marks::RELEASED, &["Cluster", "NodeMaintenance"]),
    (marks::CONTROL_PLANE, CLUSTER),
    (marks::FENCING, CLUSTER),
    (marks::LOAD_BALANCER_WAIT, CLUSTER),
    (marks::WAIT_FOR_TARGETS, CLUSTER),
    (marks::TERMINATE_INSTANCES, CLUSTER),
    (marks::DELETE_PROTECTED, CLUSTER),
    (marks::DELETE_VOLUMES, CLUSTER),
    (marks::TRUST_CLUSTER_TAGS, CLUSTER),
    (marks::OVERRIDE_PDBS_AFTER, &["Cluster", "Machine"]),
    (marks::STOP_LAST, POD),
    (marks::ACCEPT, WORKLOAD),
    (marks::SCALE_DOWN_TO, SET),
    (marks::SCALE_DOWN_ACCEPTED, SET),
    (marks::SCALE_DOWN_HANDLED, SET),
    (marks::SCALE_DOWN_PLAN, SET),
    (marks::SPARED, MACHINE),
    (pace::MAX_CONCURRENT_DRAINS, CLUSTER_OR_POOL),
    (pace::DRAIN_WINDOW, CLUSTER_OR_POOL),
    (pace::SETTLE_TIMEOUT, CLUSTER_OR_POOL),
    (pace::HOLD, MACHINE),
    (pace::FORCED_AT, MACHINE),
    (pace::BEFORE_FORCE, MACHINE),
    (ahead::DRAIN_AHEAD, CLUSTER_OR_POOL),
    (surge::MODE, &["Cluster", "Machine", "Deployment"]),
    (surge::MAX_SURGE, &["Deployment"]),
    (surge::TIMEOUT, CLUSTER),
    (surge::ISOLATED, POD),
    (surge::UNDONE, POD),
    (withdrawal::WAIT, &["Cluster", "Deployment"]),
    (withdrawal::WITHDRAWN, POD),
    (maintenance::MAINTENANCE, &["Node"]),
    (maintenance::GONE_NODES, &["NodeMaintenance"]),
    (marks::SHARD, &["ServiceAccount"]),
];

/// Whether the key has offramp's prefix, or one that was meant to be it, such as `offramp.io/`.
pub fn resembles_a_mark(key: &str) -> bool {
    let is_near = |(prefix, _): (&str, &str)| {
        let word = prefix.split('.').next().unwrap_or_default();
        prefix.matches('.').count() <= 1 && strsim::osa_distance(word, "offramp") <= 1
    };
    // This runs for every key of every pod, and the first test spares nearly all of them the second.
    key.starts_with(['o', 'f']) && key.split_once('/').is_some_and(is_near)
}

/// A blocker for each key of the object that looks like a setting of offramp's, and has no effect where it stands.
pub fn misplaced_settings(kind: &str, metadata: &ObjectMeta) -> Vec<Blocker> {
    let mut problems = Vec::new();
    for (entries, is_label) in [(&metadata.labels, true), (&metadata.annotations, false)] {
        let keys = entries.iter().flat_map(|it| it.keys());
        for key in keys.filter(|key| resembles_a_mark(key)) {
            let Some(problem) = problem_of(key, kind, is_label) else {
                continue;
            };
            let text = |it: &Option<String>| it.clone().unwrap_or_default();
            let object = ObjectRef::new(kind, text(&metadata.namespace), text(&metadata.name));
            let verb = if is_label { "label" } else { "annotate" };
            let remove = kubectl::on_object(verb, &object, &[&format!("{key}-")]);
            let message = format!("{key}: {problem}");
            problems.push(
                Blocker::lasting(BlockerReason::InvalidConfiguration, object, message).with_remedy(
                    format!("Set it as that says, and remove this one: {remove}"),
                ),
            );
        }
    }
    problems
}

fn problem_of(key: &str, kind: &str, is_label: bool) -> Option<String> {
    let labels = LABELS.iter().map(|(key, kinds)| (*key, *kinds, true));
    let annotations = ANNOTATIONS.iter().map(|(key, kinds)| (*key, *kinds, false));
    let name = key.split_once('/')?.1.to_lowercase();
    let edits = |known: &str| strsim::osa_distance(&name, known.trim_start_matches(PREFIX));
    let nearest = labels.chain(annotations).min_by_key(|it| edits(it.0));
    let Some((known, kinds, must_be_label)) = nearest.filter(|it| edits(it.0) <= MAX_EDITS) else {
        // A user may well label things with a prefix of their own that is like offramp's.
        return key
            .starts_with(PREFIX)
            .then(|| "offramp has no such setting".to_owned());
    };
    let form = |is_label| if is_label { "a label" } else { "an annotation" };
    Some(if known != key {
        format!("offramp has no such setting, but it has {known}")
    } else if !kinds.contains(&kind) {
        let kinds = kinds.join(" or a ");
        format!(
            "it has no effect on a {kind}, and must be {} on a {kinds}",
            form(must_be_label)
        )
    } else if is_label != must_be_label {
        format!(
            "it must be {}, and is {}",
            form(must_be_label),
            form(is_label)
        )
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn problem(kind: &str, place: &str, key: &str) -> Option<String> {
        let metadata = from_value(json!({"name": "a", place: {key: "1"}})).unwrap();
        Some(misplaced_settings(kind, &metadata).pop()?.message)
    }

    #[test]
    fn a_setting_that_has_no_effect_where_it_stands_is_named_with_its_cure() {
        for (kind, place, key, expected) in [
            (
                "Cluster",
                "labels",
                pace::DRAIN_WINDOW,
                "must be an annotation, and is a label",
            ),
            (
                "Cluster",
                "annotations",
                marks::MODE,
                "must be a label, and is an annotation",
            ),
            (
                "Cluster",
                "annotations",
                pace::HOLD,
                "must be an annotation on a Machine",
            ),
            (
                "MachineDeployment",
                "annotations",
                surge::MODE,
                "on a Cluster or a Machine or a Deployment",
            ),
            (
                "Cluster",
                "annotations",
                "offramp.dev/max-concurent-drain",
                pace::MAX_CONCURRENT_DRAINS,
            ),
            (
                "Machine",
                "annotations",
                "offramp.dev/Hold",
                "but it has offramp.dev/hold",
            ),
            (
                "Machine",
                "annotations",
                "offramp.io/hold",
                "but it has offramp.dev/hold",
            ),
            (
                "Machine",
                "annotations",
                "oframp.dev/hold",
                "but it has offramp.dev/hold",
            ),
            (
                "Cluster",
                "annotations",
                "offramp.dev/go-faster",
                "no such setting",
            ),
        ] {
            let found = problem(kind, place, key).unwrap_or_default();
            assert!(
                found.ends_with(expected),
                "{key} in {place} of a {kind}: {found:?}"
            );
        }
    }

    #[test]
    fn a_mark_in_its_place_and_anybody_elses_key_are_no_problem() {
        for (table, place) in [(&LABELS[..], "labels"), (&ANNOTATIONS[..], "annotations")] {
            for (key, kinds) in table {
                kinds
                    .iter()
                    .for_each(|kind| assert_eq!(problem(kind, place, key), None));
            }
        }
        for key in [
            marks::HOOK,
            "offramp.example.com/hold",
            "onramp.dev/hold",
            "offramp.io/billing-team",
            "hold",
        ] {
            assert_eq!(problem("Machine", "annotations", key), None, "{key}");
        }
    }
}
