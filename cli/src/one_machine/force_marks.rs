//! The annotations that `force` writes, and taking them back.
//!
//! A Machine may have had a deadline of its own, or 0 to be spared its Cluster's. So `force` notes what it overwrites.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use offramp_kinds::capi::{EXCLUDE_VOLUME_WAIT, Machine};
use offramp_kinds::marks::pace::{BEFORE_FORCE, FORCED_AT};
use offramp_kinds::marks::{self, Annotations, OVERRIDE_PDBS_AFTER};
use offramp_kinds::time;
use serde_json::json;

const CHANGED: [&str; 2] = [OVERRIDE_PDBS_AFTER, EXCLUDE_VOLUME_WAIT];

pub(super) fn set(
    machine: &Machine,
    deadline: Option<Duration>,
    skip_volume_wait: bool,
    now: Timestamp,
) -> Annotations {
    let values = [
        deadline.map(time::exact),
        skip_volume_wait.then(|| "true".to_owned()),
    ];
    let mut changes = Vec::from_iter(
        CHANGED
            .into_iter()
            .zip(values)
            .filter(|(_, value)| value.is_some()),
    );
    let mut before = overwritten(machine);
    for (key, _) in &changes {
        before
            .entry((*key).to_owned())
            .or_insert(machine.annotations().get(*key).cloned());
    }
    changes.push((FORCED_AT, Some(now.strftime("%FT%TZ").to_string())));
    changes.push((BEFORE_FORCE, Some(json!(before).to_string())));
    changes
}

pub(super) fn undo(machine: &Machine) -> Annotations {
    let mut before = overwritten(machine);
    let is_users = |key: &&str| marks::own_exclusions(machine).all(|own| own != *key);
    let restored = CHANGED
        .into_iter()
        .filter(is_users)
        .filter_map(|key| Some((key, before.remove(key)?)));
    restored
        .chain([(FORCED_AT, None), (BEFORE_FORCE, None)])
        .collect()
}

/// What earlier runs overwrote. Of a force that left no note, both annotations count as its own.
fn overwritten(machine: &Machine) -> BTreeMap<String, Option<String>> {
    if !marks::pace::is_forced(machine) {
        return BTreeMap::new();
    }
    let note = machine.annotations().get(BEFORE_FORCE);
    let note = note.and_then(|it| serde_json::from_str(it).ok());
    note.unwrap_or_else(|| CHANGED.map(|key| (key.to_owned(), None)).into())
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    fn apply(machine: &mut Machine, changes: impl Fn(&Machine) -> Annotations) {
        marks::apply(machine, &changes(machine));
    }

    #[test]
    fn undo_puts_back_what_was_there_before_the_first_force() {
        for own in [
            json!({}),
            json!({OVERRIDE_PDBS_AFTER: "0"}),
            json!({EXCLUDE_VOLUME_WAIT: ""}),
        ] {
            let mut machine: Machine =
                from_value(json!({"metadata": {"annotations": own}})).unwrap();
            for (minutes, skips) in [(None, false), (Some(5), false), (Some(1), true)] {
                let deadline = minutes.map(|it| Duration::from_secs(it * 60));
                apply(&mut machine, |it| {
                    set(it, deadline, skips, Timestamp::UNIX_EPOCH)
                });
            }
            assert_eq!(machine.annotations()[OVERRIDE_PDBS_AFTER], "1m");
            apply(&mut machine, undo);
            assert_eq!(json!(machine.annotations()), own);
        }
    }

    #[test]
    fn undo_takes_back_a_force_that_left_no_note() {
        let marks = json!({FORCED_AT: "2026-01-01T00:00:00Z", OVERRIDE_PDBS_AFTER: "5m"});
        let mut machine: Machine = from_value(json!({"metadata": {"annotations": marks}})).unwrap();
        apply(&mut machine, undo);
        assert!(machine.annotations().is_empty());
    }
}
