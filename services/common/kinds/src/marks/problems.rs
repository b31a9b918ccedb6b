//! Finds the settings that do not work as meant: those that cannot be understood, that stand in the wrong place, or that
//! need a managed Cluster and have none.

use kube::{Resource, ResourceExt};
use offramp::{Blocker, BlockerReason};

use super::ahead::DRAIN_AHEAD;
use super::pace::{DRAIN_WINDOW, HOLD, MAX_CONCURRENT_DRAINS, Pace, SETTLE_TIMEOUT, is_held};
use super::{
    CONTROL_PLANE, DELETE_PROTECTED, DELETE_VOLUMES, FENCING, LOAD_BALANCER_WAIT, MODE, Mode,
    OVERRIDE_PDBS_AFTER, RELEASED, SCALE_DOWN_TO, TEARDOWN, TERMINATE_INSTANCES,
    TRUST_CLUSTER_TAGS, WAIT_FOR_TARGETS, duration, has_hook, is_released, labelled_mode,
    machine_mode, misplaced_settings, setting, surge, withdrawal,
};
use crate::capi::{Cluster, Machine, MachineDeployment};
use crate::{is_deleting, kubectl, reference};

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

/// Cluster API knows nothing of these, so it would drain all at once, at any hour, and never scale down.
const NEED_MANAGE: [&str; 4] = [
    MAX_CONCURRENT_DRAINS,
    DRAIN_WINDOW,
    DRAIN_AHEAD,
    SCALE_DOWN_TO,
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
    problems.extend(misplaced_settings("Cluster", &cluster.metadata));
    problems.extend(unmanaged(cluster, cluster));
    problems
}

/// `cluster` is None if it cannot be read.
pub fn invalid_pool_settings(pool: &MachineDeployment, cluster: Option<&Cluster>) -> Vec<Blocker> {
    let ignored = [
        duration(pool, SETTLE_TIMEOUT).err(),
        setting(pool, DRAIN_AHEAD, parse_switch).err(),
    ];
    let mut problems = Vec::from_iter(ignored.into_iter().flatten().map(|problem| *problem));
    problems.extend(Pace::of_pool(Some(pool)).invalid);
    problems.extend(misplaced_settings("MachineDeployment", &pool.metadata));
    problems.extend(cluster.and_then(|cluster| unmanaged(pool, cluster)));
    problems
}

/// `cluster` is None if it cannot be read.
pub fn invalid_machine_settings(machine: &Machine, cluster: Option<&Cluster>) -> Vec<Blocker> {
    let ignored = [
        duration(machine, OVERRIDE_PDBS_AFTER).err(),
        surge::mode(machine).and_then(Result::err),
    ];
    let mut problems = Vec::from_iter(ignored.into_iter().flatten().map(|problem| *problem));
    problems.extend(misplaced_settings("Machine", &machine.metadata));
    let is_unmanaged = |cluster| machine_mode(cluster, None, machine) != Some(Mode::Manage);
    if is_held(machine)
        && !has_hook(machine)
        && !is_deleting(machine)
        && cluster.is_some_and(is_unmanaged)
    {
        let message =
            format!("{HOLD}: it holds nothing, because offramp does not manage the Machine");
        let remove = kubectl::remove_annotation(&reference(machine), HOLD);
        problems.push(
            Blocker::lasting(
                BlockerReason::InvalidConfiguration,
                reference(machine),
                message,
            )
            .with_remedy(format!(
                "Let offramp manage it, or remove the annotation: {remove}"
            )),
        );
    }
    problems
}

/// A released Cluster, and a label that cannot be understood, have messages of their own.
fn unmanaged<K: Resource<DynamicType = ()>>(object: &K, cluster: &Cluster) -> Option<Blocker> {
    let is_unmanaged =
        !cluster.labels().contains_key(MODE) || labelled_mode(cluster) == Some(Mode::Observe);
    let mut keys = NEED_MANAGE.to_vec();
    keys.retain(|key| object.annotations().contains_key(*key));
    (is_unmanaged && !is_released(cluster) && !keys.is_empty()).then(|| {
        let message = format!(
            "{}: no effect on any Machine, because offramp does not manage the Cluster",
            keys.join(", ")
        );
        let manage = kubectl::on_object(
            "label",
            &reference(cluster),
            &["--overwrite", &format!("{MODE}=manage")],
        );
        Blocker::lasting(
            BlockerReason::InvalidConfiguration,
            reference(object),
            message,
        )
        .with_remedy(format!("Let offramp manage it: {manage}"))
    })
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
    let value = cluster.labels().get(label)?;
    if values.contains(&value.to_lowercase().as_str()) {
        return None;
    }
    let message = format!("{label}: {value:?} is neither {cautious} nor {bold}");
    // The remedy offers the cautious value, except for a misspelt `manage`: there `observe` would lift every hold.
    let is_meant_to_manage = label == MODE && value.to_lowercase().starts_with('m');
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
                LOAD_BALANCER_WAIT,
                FENCING,
                pace::DRAIN_WINDOW,
                TEARDOWN,
            ]
        );
        let right = json!({
            "labels": {MODE: "Manage"},
            "annotations": {LOAD_BALANCER_WAIT: "90S", FENCING: "False", pace::DRAIN_WINDOW: "sat"},
        });
        assert_eq!(named(right), [""; 0]);
        let unmanaged =
            json!({"labels": {MODE: "observe"}, "annotations": {pace::DRAIN_WINDOW: "sat"}});
        assert_eq!(named(unmanaged), [pace::DRAIN_WINDOW]);
    }
}
