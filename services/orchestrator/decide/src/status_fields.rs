//! Filling in the fields that both kinds of record have.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use offramp_kinds::records::StoredBlocker;

/// Keeps a record small.
pub(crate) const MAX_LISTED: usize = 250;

/// Adds the items that the list lacks, until it is full.
pub(crate) fn extend_capped<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if list.len() < MAX_LISTED && !list.contains(&item) {
            list.push(item);
        }
    }
}

/// The conditions Finished, with `stage` as its reason, and Blocked, which is true while a blocker needs a person.
pub(crate) fn set_progress(
    conditions: &mut Vec<Condition>,
    is_finished: bool,
    stage: &str,
    blockers: &[StoredBlocker],
    now: Timestamp,
) {
    set_condition(conditions, "Finished", is_finished, (stage, ""), now);
    let needs_a_person = blockers.iter().any(|blocker| !blocker.waiting_can_help);
    let top = blockers.first();
    let why = top.map_or(("NoBlocker", ""), |top| (&top.reason, &top.message));
    set_condition(conditions, "Blocked", needs_a_person, why, now);
}

/// Sets a standard condition. Its time moves only when its status does.
pub(crate) fn set_condition(
    conditions: &mut Vec<Condition>,
    type_: &str,
    holds: bool,
    (reason, message): (&str, &str),
    now: Timestamp,
) {
    let status = if holds { "True" } else { "False" };
    let old = conditions.extract_if(.., |it| it.type_ == type_).last();
    let old = old.filter(|it| it.status == status);
    conditions.push(Condition {
        type_: type_.to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message: message.to_owned(),
        last_transition_time: old.map_or(Time(now), |it| it.last_transition_time),
        observed_generation: None,
    });
    conditions.sort_by(|a, b| a.type_.cmp(&b.type_));
}
