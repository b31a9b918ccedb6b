//! "Waiting can help" is a claim about progress. Each reason has a time in which something should change, and past
//! that time the blocker needs a person.
//!
//! This changes what people are told and nothing else. No timeout, fall-back or forced removal follows from it.

use std::time::Duration;

use jiff::Timestamp;
use offramp::{Blocker, BlockerReason, text};

use crate::time;

/// For a write whose webhook cannot be reached, in place of its reason's time. It lets the webhook's only pod restart.
pub const WEBHOOK_DOWN: Duration = Duration::from_secs(30);
/// How long a wait may outlast its known end, as a pod its grace period.
pub const PAST_ITS_END: Duration = Duration::from_secs(30);

/// How long a blocker may stand with no progress. It is zero for a reason that needs a person from the start, and None
/// for a place in a line, which lasts for as long as what is ahead of it: see [`behind`].
pub fn of(reason: BlockerReason) -> Option<Duration> {
    use BlockerReason::*;
    let seconds = match reason {
        EarlierPodsFirst | Queued => return None,
        BudgetNeverAllows
        | MultipleBudgets
        | BudgetHeldByUnhealthyPods
        | ReplacementUnschedulable
        | ReplacementRefused
        | PodStuckTerminating
        | PodKeepsReturning
        | PodWithoutController
        | PodWithLocalData
        | MissingPermission
        | BadCredentials
        | InvalidConfiguration
        | Paused
        | TargetMismatch
        | ForeignResource
        | KeptResource
        | ClusterAlive
        | PodStillIsolated
        | CommandFailed
        | Held => 0,
        PodTerminating | PodWithdrawn | NodeSilent | LoadBalancerWait | TargetRegistered
        | WindowClosed => return Some(PAST_ITS_END),
        // A write may take 38 s, so this allows three tries.
        RequestPending | ServiceFailing | ApiUnreachable | PatchRefused => 2 * 60,
        EvictionRefused | WaitingForOperator | NodeStillReady | CloudError | MovedPodsNotReady => {
            5 * 60
        }
        // Kubernetes gives a rollout ten minutes to make progress, and a volume six to unmount.
        BudgetSpent | WaitingForReplacement | VolumeAttached => 10 * 60,
        // A server may spend ten minutes in its firmware.
        NodeNotBack | NodeUnavailable => 15 * 60,
        // Another controller has the next move, which may be to delete something in a cloud.
        Finalizer | Hook | WaitingForClusterApi | CloudDeletionPending | Unspecified => 30 * 60,
        WaitingForCompletion => 60 * 60,
    };
    Some(Duration::from_secs(seconds))
}

/// Makes the blocker one that needs a person, if its reason's time has passed.
///
/// `last_progress` is when the thing that it waits for last changed. For a wait with a known end, such as a grace
/// period, it is that end, which may be in the future. The message gives the limit and not the age, so that a stored
/// blocker changes only once.
pub fn apply(blocker: Blocker, last_progress: Timestamp, now: Timestamp) -> Blocker {
    let limit = of(blocker.reason());
    apply_limit(blocker, limit, last_progress, now)
}

/// Like [`apply`], for a blocker whose case has a time of its own.
pub fn apply_limit(
    blocker: Blocker,
    limit: Option<Duration>,
    last_progress: Timestamp,
    now: Timestamp,
) -> Blocker {
    let limit = limit.filter(|limit| time::elapsed(last_progress, now) >= *limit);
    match limit.filter(|_| blocker.waiting_can_help) {
        None => blocker,
        Some(Duration::ZERO) => needing_a_person(blocker, ""),
        Some(limit) => {
            let addition = format!("; nothing has changed for over {}", time::brief(limit));
            needing_a_person(blocker, &addition)
        }
    }
}

/// [`apply`] for a blocker whose progress nobody follows, so that its time runs from `since`. A wait with a known end is
/// left alone: it began long before that end, and whoever reports it stops doing so then.
pub fn apply_by_age(blocker: Blocker, now: Timestamp) -> Blocker {
    use BlockerReason::*;
    let has_known_end = matches!(
        blocker.reason(),
        PodTerminating
            | PodWithdrawn
            | NodeSilent
            | LoadBalancerWait
            | TargetRegistered
            | WindowClosed
    );
    match blocker.since.and_then(time::from_proto) {
        Some(since) if !has_known_end => apply(blocker, since, now),
        _ => blocker,
    }
}

/// Dates the blocker from `start`, unless it has a later date.
pub fn not_before(blocker: Blocker, start: Option<Timestamp>) -> Blocker {
    let since = blocker.since.and_then(time::from_proto).max(start);
    blocker.with_since(since.map(time::to_proto))
}

/// For a blocker that only waits for `ahead` to clear. If that needs a person, so does this: it names `ahead`, and
/// takes its remedy.
pub fn behind(blocker: Blocker, ahead: &Blocker) -> Blocker {
    if ahead.waiting_can_help || !blocker.waiting_can_help {
        return blocker;
    }
    let object = ahead.object.clone().unwrap_or_default();
    let addition = format!(
        "; it waits for {object}, which needs a person ({})",
        ahead.reason().label()
    );
    needing_a_person(blocker.with_remedy(&ahead.remedy), &addition).with_causes([object])
}

fn needing_a_person(blocker: Blocker, addition: &str) -> Blocker {
    let actions: Vec<_> = text::remedies(&blocker.remedy)
        .into_iter()
        .filter_map(without_waiting)
        .collect();
    let remedy = match actions.is_empty() {
        true => where_to_look(blocker.reason()).to_owned(),
        false => actions.join(text::ALTERNATIVE),
    };
    Blocker {
        waiting_can_help: false,
        ..blocker.with_addition(addition).with_remedy(remedy)
    }
}

/// What a remedy asks for besides waiting. One that advises waiting begins with "Wait", and gives any action after
/// ", or", after "If this lasts", or in a later sentence that ends in a command.
fn without_waiting(remedy: &str) -> Option<String> {
    if !remedy.starts_with("Wait") {
        return (!remedy.is_empty()).then(|| remedy.to_owned());
    }
    let command = text::split_at_command(remedy);
    let prose = command.map_or(remedy, |(before, ..)| before);
    let first_sentence = prose.split(". ").next()?;
    let after = |text: &str, mark: &str| Some(text.find(mark)? + mark.len());
    let start = after(first_sentence, ", or ")
        .or_else(|| after(prose, "If this lasts, "))
        .or_else(|| command.and(after(prose, ". ")))?;
    let mut action = remedy[start..].chars();
    Some(action.next()?.to_uppercase().chain(action).collect())
}

/// The remedy of an overdue blocker whose own only said to wait.
fn where_to_look(reason: BlockerReason) -> &'static str {
    use BlockerReason::*;
    match reason {
        BudgetSpent | WaitingForReplacement | MovedPodsNotReady => {
            "Find out why the workload's new pods do not become Ready: read its Events, and theirs."
        }
        WaitingForOperator => "Read the operator's log. Overriding its budget can lose data.",
        PodTerminating | NodeSilent => "Check the Node's kubelet and its container runtime.",
        RequestPending | EvictionRefused | PatchRefused | ApiUnreachable => {
            "Check the cluster's API server and its admission webhooks."
        }
        CloudDeletionPending | CloudError => "Look the resource up in the cloud's console.",
        _ => "Read the object's Events and conditions, and offramp's log.",
    }
}

#[cfg(test)]
mod tests {
    use offramp::ObjectRef;

    use super::*;

    const START: Timestamp = Timestamp::UNIX_EPOCH;

    fn waiting(reason: BlockerReason, remedy: &str) -> Blocker {
        Blocker::passing(reason, ObjectRef::new("Pod", "shop", "web"), "held").with_remedy(remedy)
    }

    #[test]
    fn every_blocker_needs_a_person_once_its_time_has_passed_and_no_sooner() {
        for reason in (0..).map_while(|value| BlockerReason::try_from(value).ok()) {
            let Some(limit) = of(reason) else { continue };
            let (blocker, due) = (waiting(reason, "Wait."), time::later(START, limit));
            let overdue = apply(blocker.clone(), START, due);
            assert!(
                !overdue.waiting_can_help && !overdue.remedy.contains("Wait"),
                "{overdue:?}"
            );
            assert_eq!(apply(overdue.clone(), START, Timestamp::MAX), overdue);
            if !limit.is_zero() {
                assert!(
                    overdue
                        .message
                        .ends_with(&format!("for over {}", time::brief(limit)))
                );
                let just_before = time::earlier(due, Duration::from_secs(1));
                assert_eq!(apply(blocker.clone(), START, just_before), blocker);
            }
        }
    }

    #[test]
    fn an_overdue_remedy_keeps_its_actions_and_loses_its_waiting() {
        let look = where_to_look(BlockerReason::BudgetSpent);
        for (remedy, expected) in [
            ("", look),
            ("Wait. It may take a minute, or two.", look),
            (
                "Wait for a pod, or loosen the budget.",
                "Loosen the budget.",
            ),
            (
                "Wait; it is sent again. If this lasts, check it.",
                "Check it.",
            ),
            (
                "Wait. To go on: `kubectl delete pod a`",
                "To go on: `kubectl delete pod a`",
            ),
            (
                "Wait. Or: Scale it. Or: Delete it.",
                "Scale it. Or: Delete it.",
            ),
            ("Check the driver, or wait.", "Check the driver, or wait."),
        ] {
            let overdue = apply(
                waiting(BlockerReason::BudgetSpent, remedy),
                START,
                Timestamp::MAX,
            );
            assert_eq!(overdue.remedy, expected);
        }
    }

    #[test]
    fn a_wait_on_what_needs_a_person_needs_one_too_and_names_it() {
        let blocker = waiting(BlockerReason::EarlierPodsFirst, "Wait.");
        let first = ObjectRef::new("Pod", "shop", "db");
        let passing = Blocker::passing(BlockerReason::BudgetSpent, first.clone(), "");
        assert_eq!(behind(blocker.clone(), &passing), blocker);

        let lasting = Blocker::lasting(BlockerReason::BudgetNeverAllows, first.clone(), "");
        let stuck = behind(blocker, &lasting.with_remedy("Loosen it."));
        assert!(!stuck.waiting_can_help && stuck.message.contains("BudgetNeverAllows"));
        assert_eq!(
            (stuck.causes, stuck.remedy.as_str()),
            (vec![first], "Loosen it.")
        );
    }
}
