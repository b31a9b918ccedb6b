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
    let caveat = if plan.blind() && !victims.is_empty() {
        let why = plan.notes.first().map_or("", String::as_str);
        Some(format!("it was planned blind. {why}"))
    } else if !harms.is_empty() {
        Some(format!("it hurts {}", text::capped_list(&harms, 3)))
    } else {
        let unread = plan.unread.first().filter(|_| !victims.is_empty());
        unread.map(|unread| format!("it was planned partly blind: {unread}"))
    };
    let reason = EventReason::ScaledDown.name();
    match caveat {
        Some(caveat) => events.warning(about, reason, &format!("{note}; {caveat}")),
        None => events.normal(about, reason, &note),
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
