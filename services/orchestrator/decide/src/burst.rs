//! When many of a Cluster's Machines are deleted at once, only a few removals begin ahead of Cluster API.
//!
//! A cordon makes Cluster API reconcile the Node's Machine again. In a burst its cache lags, and if that cache still
//! lacks its own first write to the deleting Machine, every patch of the new pass ends in a conflict. Those patches use
//! up its request limit, and keep the cache behind.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use offramp_kinds::capi::{DeletionStage, Machine};
use offramp_kinds::marks::pace::Pacing;
use offramp_kinds::marks::{self, pace};
use offramp_kinds::{Decoded, deletion_time, time};

const AHEAD_AT_ONCE: usize = 8;
/// Counted from the deletion. Cluster API may be down, and a drain does not need it.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Whether a removal that would begin now has to wait. `machines` are all of the Cluster's, this one included.
pub fn must_wait(
    machine: &Machine,
    pacing: &Pacing,
    machines: &[Arc<Decoded<Machine>>],
    now: Timestamp,
) -> bool {
    // In a queue, a removal that has not begun would keep a slot from the others.
    let is_exempt = pacing.is_set() || pace::is_urgent(machine) || !marks::has_hook(machine);
    let mut unseen = machines.iter().filter(|it| !wait_left(it, now).is_zero());
    !is_exempt && unseen.nth(AHEAD_AT_ONCE).is_some()
}

/// Zero once Cluster API has seen the deletion.
pub fn wait_left(machine: &Machine, now: Timestamp) -> Duration {
    match deletion_time(machine) {
        Some(deleted) if machine.deletion_stage() == DeletionStage::Unknown => {
            LONGEST_WAIT.saturating_sub(time::elapsed(deleted, now))
        }
        _ => Duration::ZERO,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const NOW: Timestamp = Timestamp::constant(1000, 0);

    fn machine(deleted: i64, annotations: Value, stage: &str) -> Decoded<Machine> {
        let deleted = Timestamp::from_second(deleted).unwrap();
        let machine = json!({
            "metadata": {"deletionTimestamp": deleted, "annotations": annotations},
            "status": {"conditions": [{"type": "Deleting", "reason": stage}]},
        });
        from_value(machine).unwrap()
    }

    #[test]
    fn the_wait_ends_when_cluster_api_has_seen_the_deletion_or_after_half_a_minute() {
        let hook = || json!({marks::HOOK: ""});
        for (name, machine, seconds) in [
            ("unseen", machine(990, hook(), "NotDeleting"), 20),
            ("seen", machine(990, hook(), "WaitingForPreDrainHook"), 0),
            ("old", machine(970, hook(), "NotDeleting"), 0),
            ("by a clock ahead", machine(5000, hook(), ""), 30),
        ] {
            assert_eq!(wait_left(&machine, NOW).as_secs(), seconds, "{name}");
        }
    }

    #[test]
    fn only_a_burst_that_nothing_else_paces_waits() {
        let unseen = machine(999, json!({marks::HOOK: ""}), "");
        let forced = machine(999, json!({marks::HOOK: "", pace::FORCED_AT: ""}), "");
        let observed = machine(999, json!({}), "");
        let plain = Pacing::default();
        let limit = json!({"metadata": {"annotations": {pace::MAX_CONCURRENT_DRAINS: "20"}}});
        let paced = Pacing::of(&from_value(limit).unwrap(), None);
        for (name, machine, pacing, count, waits) in [
            ("eight", &unseen, &plain, 8, false),
            ("nine", &unseen, &plain, 9, true),
            ("forced", &forced, &plain, 9, false),
            ("with no hook", &observed, &plain, 9, false),
            ("paced", &unseen, &paced, 9, false),
        ] {
            let machines: Vec<_> = (0..count).map(|_| Arc::new(machine.clone())).collect();
            assert_eq!(must_wait(machine, pacing, &machines, NOW), waits, "{name}");
        }
    }
}
