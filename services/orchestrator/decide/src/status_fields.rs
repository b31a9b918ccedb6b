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

/// The condition Blocked: true while a blocker needs a person.
pub(crate) fn set_blocked(
    conditions: &mut Vec<Condition>,
    blockers: &[StoredBlocker],
    now: Timestamp,
) {
    let needs_a_person = blockers.iter().any(|blocker| !blocker.waiting_can_help);
    let (reason, message) = match blockers.first() {
        Some(top) => (top.reason.as_str(), top.message.as_str()),
        None => ("NoBlocker", ""),
    };
    set_condition(conditions, "Blocked", needs_a_person, reason, message, now);
}

/// Sets a standard condition. Its time moves only when its status does.
pub(crate) fn set_condition(
    conditions: &mut Vec<Condition>,
    type_: &str,
    holds: bool,
    reason: &str,
    message: &str,
    now: Timestamp,
) {
    let status = if holds { "True" } else { "False" };
    if let Some(same) = conditions
        .iter_mut()
        .find(|old| old.type_ == type_ && old.status == status)
    {
        reason.clone_into(&mut same.reason);
        message.clone_into(&mut same.message);
        return;
    }
    conditions.retain(|old| old.type_ != type_);
    conditions.push(Condition {
        type_: type_.to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message: message.to_owned(),
        last_transition_time: Time(now),
        observed_generation: None,
    });
    conditions.sort_by(|a, b| a.type_.cmp(&b.type_));
}
