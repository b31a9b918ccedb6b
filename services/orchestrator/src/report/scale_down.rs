//! A scale-down's Events, on its MachineSet or MachineDeployment.

use k8s_openapi::api::core::v1::ObjectReference;
use offramp::scale_planner::v1::Plan;
use offramp::{Failure, text};
use offramp_kinds::records::EventReason;

use super::Events;

pub(crate) fn applied(events: &Events, about: ObjectReference, plan: &Plan, value: &str) {
    let victims: Vec<_> = plan.victims.iter().map(|victim| &victim.machine).collect();
    let note = format!(
        "scaled down to {value}, removing {}: {}",
        text::count(victims.len(), "Machine"),
        text::capped_list(&victims, 8)
    );
    let harms: Vec<_> = plan
        .victims
        .iter()
        .flat_map(|victim| &victim.harms)
        .filter_map(|harm| Some(format!("{} ({})", harm.object.as_ref()?, harm.message)))
        .collect();
    let reason = EventReason::ScaledDown.name();
    if plan.blind() && !victims.is_empty() {
        let why = plan.notes.first().map_or("", String::as_str);
        events.warning(
            about,
            reason,
            &format!("{note}; it was planned blind. {why}"),
        );
    } else if harms.is_empty()
        && !victims.is_empty()
        && let Some(unread) = plan.unread.first()
    {
        events.warning(
            about,
            reason,
            &format!("{note}; it was planned partly blind: {unread}"),
        );
    } else if harms.is_empty() {
        events.normal(about, reason, &note);
    } else {
        events.warning(
            about,
            reason,
            &format!("{note}; it hurts {}", text::capped_list(&harms, 3)),
        );
    }
}

pub(crate) fn refused(events: &Events, about: ObjectReference, failure: &Failure) {
    let note = format!("{} {}", failure.message, failure.remedy);
    events.warning(about, EventReason::ScaleDownRefused.name(), &note);
}

pub(crate) fn postponed(events: &Events, about: ObjectReference, failure: &Failure) {
    let note = format!(
        "offramp cannot scale down yet, and will try again: {} {}",
        failure.message, failure.remedy
    );
    events.warning(about, EventReason::ScaleDownPostponed.name(), &note);
}
