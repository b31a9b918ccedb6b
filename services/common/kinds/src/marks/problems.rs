//! Finds the settings of a Cluster that do not work as meant: those that cannot be understood, and the opt-in labels of a
//! Cluster that is released.

use kube::ResourceExt;
use offramp::{Blocker, BlockerReason};

use super::ahead::DRAIN_AHEAD;
use super::pace::{Pace, SETTLE_TIMEOUT};
use super::{
    CONTROL_PLANE, DELETE_PROTECTED, DELETE_VOLUMES, FENCING, LOAD_BALANCER_WAIT, MODE,
    OVERRIDE_PDBS_AFTER, RELEASED, TEARDOWN, TERMINATE_INSTANCES, TRUST_CLUSTER_TAGS,
    WAIT_FOR_TARGETS, duration, is_released, setting, surge, withdrawal,
};
use crate::capi::{Cluster, MachineDeployment};
use crate::{kubectl, reference};

/// Each opt-in label and its two values, the cautious one first.
const LABELS: [(&str, [&str; 2]); 2] = [
    (MODE, ["observe", "manage"]),
    (TEARDOWN, ["plan", "delete"]),
];
const DURATIONS: [&str; 6] = [
    SETTLE_TIMEOUT,
    OVERRIDE_PDBS_AFTER,
    LOAD_BALANCER_WAIT,
    WAIT_FOR_TARGETS,
    surge::TIMEOUT,
    withdrawal::WAIT,
];
const SWITCHES: [&str; 7] = [
    DRAIN_AHEAD,
    CONTROL_PLANE,
    FENCING,
    TERMINATE_INSTANCES,
    DELETE_PROTECTED,
    DELETE_VOLUMES,
    TRUST_CLUSTER_TAGS,
];

pub fn invalid_settings(cluster: &Cluster) -> Vec<Blocker> {
    let mut problems: Vec<Blocker> = LABELS
        .iter()
        .filter_map(|(label, values)| invalid_label(cluster, label, values))
        .collect();
    let durations = DURATIONS.map(|annotation| duration(cluster, annotation).err());
    let switches = SWITCHES.map(|annotation| setting(cluster, annotation, parse_switch).err());
    let surge_mode = surge::mode(cluster).and_then(Result::err);
    let annotations = durations.into_iter().chain(switches).chain([surge_mode]);
    problems.extend(annotations.flatten().map(|problem| *problem));
    problems.extend(Pace::of(cluster).invalid);
    problems
}

pub fn invalid_pool_settings(pool: &MachineDeployment) -> Vec<Blocker> {
    let ignored = [
        duration(pool, SETTLE_TIMEOUT).err(),
        setting(pool, DRAIN_AHEAD, parse_switch).err(),
    ];
    let ignored = ignored.into_iter().flatten().map(|problem| *problem);
    ignored.chain(Pace::of_pool(Some(pool)).invalid).collect()
}

/// What to tell the owner of a Cluster that has opted in and is released, as it still is after a reinstall.
pub fn still_released(cluster: &Cluster) -> Option<String> {
    let has_opted_in = LABELS
        .iter()
        .any(|(label, _)| cluster.labels().contains_key(*label));
    (has_opted_in && is_released(cluster)).then(|| {
        format!(
            "the Cluster is released, so offramp leaves it alone. To take it back: {}",
            kubectl::remove_annotation(&reference(cluster), RELEASED)
        )
    })
}

fn invalid_label(cluster: &Cluster, label: &str, values: &[&str; 2]) -> Option<Blocker> {
    let [cautious, bold] = values;
    let object = reference(cluster);
    let message = match (
        cluster.labels().get(label),
        cluster.annotations().get(label),
    ) {
        (Some(value), _) if values.contains(&value.to_lowercase().as_str()) => return None,
        (Some(value), _) => format!("{label}: {value:?} is neither {cautious} nor {bold}"),
        (None, Some(_)) => format!("{label}: it must be a label, and is an annotation"),
        (None, None) => return None,
    };
    // The remedy offers the cautious value, except for a misspelt `manage`: there `observe` would lift every hold.
    let value = cluster.labels().get(label);
    let is_meant_to_manage =
        label == MODE && value.is_some_and(|value| value.to_lowercase().starts_with('m'));
    let setting = format!(
        "{label}={}",
        if is_meant_to_manage { bold } else { cautious }
    );
    let remedy = format!(
        "Set the label to {cautious} or {bold}: {}",
        kubectl::on_object("label", &object, &["--overwrite", &setting])
    );
    Some(Blocker::lasting(BlockerReason::InvalidConfiguration, object, message).with_remedy(remedy))
}

pub fn parse_switch(text: &str) -> Result<bool, String> {
    let switch = text.trim().to_lowercase().parse();
    switch.map_err(|_| format!("{text:?} is neither true nor false"))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::marks::pace;

    fn named(metadata: serde_json::Value) -> Vec<String> {
        let problems = invalid_settings(&from_value(json!({"metadata": metadata})).unwrap());
        let setting = |problem: &Blocker| problem.message.split(':').next().unwrap().to_owned();
        problems.iter().map(setting).collect()
    }

    #[test]
    fn each_setting_that_cannot_be_understood_is_named() {
        let wrong = json!({
            "labels": {MODE: "Managed"},
            "annotations": {TEARDOWN: "plan", LOAD_BALANCER_WAIT: "soon", FENCING: "yes", pace::DRAIN_WINDOW: "night"},
        });
        assert_eq!(
            named(wrong),
            [
                MODE,
                TEARDOWN,
                LOAD_BALANCER_WAIT,
                FENCING,
                pace::DRAIN_WINDOW
            ]
        );
        let right = json!({
            "labels": {MODE: "Manage"},
            "annotations": {LOAD_BALANCER_WAIT: "90S", FENCING: "False", pace::DRAIN_WINDOW: "sat"},
        });
        assert_eq!(named(right), [""; 0]);
    }
}
