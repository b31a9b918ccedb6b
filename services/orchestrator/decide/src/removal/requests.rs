//! Recording what a person asks for on one Machine.

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::text;
use offramp_kinds::capi::{self, Machine};
use offramp_kinds::marks::{self, pace};
use offramp_kinds::records::{RemovalStatus, Request};

/// The annotations whose changes are recorded. `FORCED_AT` comes first, because its value is the time that is recorded
/// for the two after it.
const RECORDED: [&str; 4] = [
    pace::FORCED_AT,
    marks::OVERRIDE_PDBS_AFTER,
    capi::EXCLUDE_VOLUME_WAIT,
    pace::HOLD,
];

pub(super) fn record(status: &mut RemovalStatus, machine: &Machine, now: Timestamp) {
    // `kubectl offramp force` writes its time together with the annotations that it sets. So that time is recorded for
    // each of them that is new too.
    let mut forced_at = None;
    for key in RECORDED {
        // An exclusion that offramp wrote itself is no person's request.
        let is_own = marks::own_exclusions(machine).any(|own| own == key);
        let last = status.last_request(key);
        let Some(value) = machine.annotations().get(key).filter(|_| !is_own) else {
            if last.is_some_and(|last| last != Request::REMOVED) {
                status.note_request(key, Request::REMOVED, now);
            }
            continue;
        };
        let value = text::clip(&text::printable(value), pace::MAX_REASON_BYTES);
        if last == Some(&value) {
            continue;
        }
        if key == pace::FORCED_AT {
            forced_at = value.parse().ok();
        }
        let time = forced_at.filter(|_| key != pace::HOLD).unwrap_or(now);
        status.note_request(key, &value, time);
    }
}
