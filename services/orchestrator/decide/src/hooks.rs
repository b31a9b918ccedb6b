//! Which Machines carry offramp's pre-drain hook: each live Machine that offramp manages, and no other.
//!
//! The hook is an annotation that makes Cluster API wait before it drains a deleting Machine. A Machine that is paused
//! or being moved is left as it is.

use offramp_kinds::capi::{Cluster, Machine, MachineDeployment};
use offramp_kinds::marks::{self, Annotations, Mode, pace};
use offramp_kinds::{Decoded, is_deleting};

/// The annotations to set on the Machine or to remove from it. Empty if there is nothing to do.
pub fn changes(
    machine: &Decoded<Machine>,
    cluster: Option<&Decoded<Cluster>>,
    pool: Option<&MachineDeployment>,
) -> Annotations {
    let managed = match cluster {
        Some(cluster) if is_hands_off(machine, cluster) => return Vec::new(),
        Some(cluster) => {
            may_hold(machine, cluster, pool)
                && marks::machine_mode(cluster, pool, machine) == Some(Mode::Manage)
        }
        None if machine.error.is_some() && !pace::is_held(machine) => false,
        None => return Vec::new(),
    };
    // Once a managed Machine is deleting, its removal decides when the hook comes off. No hook is added either, because
    // Cluster API may already be past the point where it looks for one.
    if managed && is_deleting(machine) {
        return Vec::new();
    }
    // offramp's exclude annotations are meant for one removal. If one stayed on a live Machine, say after a move, that
    // Machine would later go with no drain at all.
    let mut changes: Annotations = marks::own_exclusions(machine)
        .map(|key| (key, None))
        .collect();
    if managed != marks::has_hook(machine) {
        changes.push((
            marks::HOOK,
            managed.then(|| marks::FIELD_MANAGER.to_owned()),
        ));
    }
    changes
}

pub(crate) fn is_hands_off(machine: &Machine, cluster: &Cluster) -> bool {
    machine.is_paused(cluster) || machine.is_moving() || cluster.is_moving()
}

/// offramp could not remove a Machine that it cannot read, so it holds one only for the sake of a hold or the pace.
pub(crate) fn may_hold(
    machine: &Decoded<Machine>,
    cluster: &Decoded<Cluster>,
    pool: Option<&MachineDeployment>,
) -> bool {
    let is_decoded = machine.error.is_none() && cluster.error.is_none();
    is_decoded || pace::is_held(machine) || pace::Pacing::of(cluster, pool).is_set()
}

#[cfg(test)]
mod tests {
    use offramp_kinds::capi;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_hook_follows_the_opt_in() {
        let manage = json!({"labels": {marks::MODE: "Manage"}});
        let annotated = |key: &str, value: &str| json!({"labels": {marks::MODE: "manage"}, "annotations": {key: value}});
        let hooked = json!({"annotations": {marks::HOOK: ""}});
        let member = json!({"labels": {capi::CONTROL_PLANE_LABEL: ""}});
        let excluded =
            |value: &str| json!({"annotations": {marks::HOOK: "", capi::EXCLUDE_DRAIN: value}});
        let (add, remove) = (vec![(marks::HOOK, true)], vec![(marks::HOOK, false)]);
        let cases = [
            (manage.clone(), json!({}), add.clone()),
            (manage.clone(), hooked.clone(), vec![]),
            (json!({}), json!({}), vec![]),
            (json!({}), hooked.clone(), remove.clone()),
            (
                json!({"labels": {marks::MODE: "observe"}}),
                hooked.clone(),
                remove.clone(),
            ),
            (json!({"labels": {marks::MODE: "yes"}}), json!({}), vec![]),
            (annotated(marks::RELEASED, ""), hooked, remove),
            (manage.clone(), member.clone(), vec![]),
            (annotated(marks::CONTROL_PLANE, "true"), member, add),
            (
                manage.clone(),
                json!({"annotations": {capi::PAUSED: ""}}),
                vec![],
            ),
            (
                manage.clone(),
                json!({"annotations": {capi::DELETE_FOR_MOVE: ""}}),
                vec![],
            ),
            (
                manage.clone(),
                json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}),
                vec![],
            ),
            (
                manage.clone(),
                excluded("0b5bd6a4-53a5-4f0c-8d0e-3f1a2b3c4d5e"),
                vec![(capi::EXCLUDE_DRAIN, false)],
            ),
            (manage, excluded("true"), vec![]),
        ];
        for (cluster, machine, expected) in cases {
            let found = changes(
                &from_value(json!({"metadata": machine})).unwrap(),
                Some(&from_value(json!({"metadata": cluster})).unwrap()),
                None,
            );
            let found: Vec<_> = found
                .into_iter()
                .map(|(key, value)| (key, value.is_some()))
                .collect();
            assert_eq!(found, expected, "{cluster} {machine}");
        }
    }

    #[test]
    fn a_machine_that_cannot_be_decoded_loses_its_hook() {
        let cluster = from_value(json!({"metadata": {"labels": {marks::MODE: "manage"}}})).unwrap();
        let machine =
            json!({"metadata": {"annotations": {marks::HOOK: ""}}, "status": {"conditions": 7}});
        for cluster in [Some(&cluster), None] {
            assert_eq!(
                changes(&from_value(machine.clone()).unwrap(), cluster, None),
                [(marks::HOOK, None)]
            );
        }
    }
}
