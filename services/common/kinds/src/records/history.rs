//! What a record still says once it is over: what held it and for how long, and what was asked for.
//!
//! A wait changes only when it begins and when it ends. The record's blockers change at those moments too,
//! so the history goes out with a write that is due anyway.

use std::cmp::Reverse;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::{Blocker, BlockerReason};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{RemovalStatus, StoredRef};
use crate::time;

/// The limit for each of three lists: the waits that go on, the waits that are over, and the requests.
const MAX_HISTORY_ENTRIES: usize = 20;
/// Every removal waits a moment for a request, a pod's end and Cluster API. Such a wait matters only from this long.
const ROUTINE_WAIT: Duration = Duration::from_secs(10);

/// All the time for which one thing has held a removal, for one reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Wait {
    /// A blocker's reason, such as BudgetSpent.
    pub reason: String,
    /// The budget, hook or finalizer, or else the workload or object that was waited for.
    pub subject: StoredRef,
    /// When it first held the removal.
    pub start_time: MicroTime,
    /// How long it did, not counting the time since `since`.
    #[serde(default)]
    pub seconds: u32,
    /// Set while it holds the removal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<MicroTime>,
}

/// An annotation of the Machine that changed how its removal went.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Request {
    pub annotation: String,
    pub value: String,
    /// When `kubectl offramp force` was run, or else when offramp first saw the annotation.
    pub time: MicroTime,
}

impl Request {
    /// Stands for the value of an annotation that was taken off.
    pub const REMOVED: &str = "(removed)";
}

impl Wait {
    pub fn lasted(&self, now: Timestamp) -> Duration {
        let current = self.since.as_ref().map(|since| time::elapsed(since.0, now));
        Duration::from_secs(self.seconds.into()) + current.unwrap_or_default()
    }

    fn mattered(&self, now: Timestamp) -> bool {
        use BlockerReason::*;
        match BlockerReason::from_label(&self.reason) {
            // It only points at another wait.
            EarlierPodsFirst => false,
            RequestPending | PodTerminating | PodWithdrawn | WaitingForClusterApi
            | NodeStillReady => self.lasted(now) >= ROUTINE_WAIT,
            _ => true,
        }
    }

    fn end(&mut self, now: Timestamp) {
        let rounded = self.lasted(now) + Duration::from_millis(500);
        self.seconds = rounded.as_secs().try_into().unwrap_or(u32::MAX);
        self.since = None;
    }

    fn is_about(&self, (reason, subject): &(String, StoredRef)) -> bool {
        self.reason == *reason && self.subject == *subject
    }
}

/// Begins a wait for each of the present blockers, and ends all other waits.
pub fn follow_waits(waits: &mut Vec<Wait>, blockers: &[Blocker], now: Timestamp) {
    let mut topics = Vec::new();
    for topic in blockers.iter().map(topic) {
        if topics.len() < MAX_HISTORY_ENTRIES && !topics.contains(&topic) {
            topics.push(topic);
        }
    }
    for wait in waits.iter_mut() {
        if topics.iter().any(|topic| wait.is_about(topic)) {
            wait.since.get_or_insert(MicroTime(now));
        } else {
            wait.end(now);
        }
    }
    topics.retain(|topic| !waits.iter().any(|wait| wait.is_about(topic)));
    waits.extend(topics.into_iter().map(|(reason, subject)| Wait {
        reason,
        subject,
        start_time: MicroTime(now),
        seconds: 0,
        since: Some(MicroTime(now)),
    }));
    forget_short_waits(waits);
}

/// Of the waits that are over, drops those of zero seconds, and then the shortest until the limit is met.
fn forget_short_waits(waits: &mut Vec<Wait>) {
    let is_over = |wait: &Wait| wait.since.is_none();
    waits.retain(|wait| !is_over(wait) || wait.seconds > 0);
    loop {
        let over = waits.iter().enumerate().filter(|(_, wait)| is_over(wait));
        let shortest = over.clone().min_by_key(|(_, wait)| wait.seconds);
        match shortest {
            Some((index, _)) if over.count() > MAX_HISTORY_ENTRIES => waits.remove(index),
            _ => return,
        };
    }
}

/// The longest comes first. Waits overlap, so their times do not add up to that of the whole.
pub fn waits_that_mattered(waits: &[Wait], now: Timestamp) -> Vec<&Wait> {
    let mut waits = Vec::from_iter(waits.iter().filter(|it| it.mattered(now)));
    waits.sort_by_key(|wait| Reverse(wait.lasted(now)));
    waits
}

impl RemovalStatus {
    pub fn time_queued_or_held(&self, now: Timestamp) -> Duration {
        let was_asked_for =
            |wait: &&Wait| BlockerReason::from_label(&wait.reason).is_deliberate_wait();
        let waits = self.waits.iter().filter(was_asked_for);
        waits.map(|wait| wait.lasted(now)).sum()
    }

    /// The annotation's last value on the record.
    pub fn last_request(&self, annotation: &str) -> Option<&str> {
        let mut requests = self.requests.iter();
        let last = requests.rfind(|request| request.annotation == annotation);
        last.map(|last| last.value.as_str())
    }

    pub fn note_request(&mut self, annotation: &str, value: &str, time: Timestamp) {
        if self.requests.len() >= MAX_HISTORY_ENTRIES {
            self.requests.remove(0);
        }
        self.requests.push(Request {
            annotation: annotation.to_owned(),
            value: value.to_owned(),
            time: MicroTime(time),
        });
    }
}

/// What identifies a wait: the blocker's reason, and the object that holds the removal.
fn topic(blocker: &Blocker) -> (String, StoredRef) {
    let subject = blocker.holder().map(StoredRef::from);
    (blocker.reason().label(), subject.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use offramp::ObjectRef;

    use super::*;

    fn held_by(budget: &str) -> Blocker {
        let pod = ObjectRef::new("Pod", "shop", "web-1");
        let budget = ObjectRef::new("PodDisruptionBudget", "shop", budget);
        Blocker::passing(BlockerReason::BudgetSpent, pod, "").with_causes([budget])
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn totals(status: &RemovalStatus) -> Vec<(&str, u32)> {
        let waits = status.waits.iter();
        waits
            .map(|it| (it.subject.name.as_str(), it.seconds))
            .collect()
    }

    #[test]
    fn a_wait_that_goes_on_changes_nothing_and_one_that_returns_adds_up() {
        let mut status = RemovalStatus::default();
        let both = [held_by("web"), held_by("web"), held_by("db")];
        follow_waits(&mut status.waits, &both, at(0));
        let before = status.clone();
        follow_waits(&mut status.waits, &both, at(9));
        assert_eq!(status, before);

        follow_waits(&mut status.waits, &[held_by("db")], at(10));
        follow_waits(&mut status.waits, &both, at(30));
        follow_waits(&mut status.waits, &[], at(35));
        assert_eq!(totals(&status), [("web", 15), ("db", 35)]);
    }

    #[test]
    fn a_routine_wait_matters_only_if_it_was_long() {
        let pod = |reason| Blocker::passing(reason, ObjectRef::new("Pod", "shop", "a"), "");
        let (pending, stopping) = (BlockerReason::RequestPending, BlockerReason::PodTerminating);
        let mut waits = Vec::new();
        follow_waits(
            &mut waits,
            &[pod(pending), held_by("web"), pod(stopping)],
            at(0),
        );
        follow_waits(&mut waits, &[pod(stopping)], at(2));
        let mattered = waits_that_mattered(&waits, at(30));
        let reasons = Vec::from_iter(mattered.iter().map(|it| it.reason.as_str()));
        assert_eq!(reasons, ["PodTerminating", "BudgetSpent"]);
    }

    #[test]
    fn only_the_longest_waits_are_kept() {
        let mut status = RemovalStatus::default();
        follow_waits(&mut status.waits, &[held_by("long")], at(0));
        for second in 100..300 {
            let many: Vec<_> = (0..30)
                .map(|index| held_by(&format!("short-{second}-{index}")))
                .collect();
            follow_waits(&mut status.waits, &many, at(second));
            assert!(status.waits.len() <= 2 * MAX_HISTORY_ENTRIES);
        }
        follow_waits(&mut status.waits, &[], at(300));
        assert_eq!(status.waits.len(), MAX_HISTORY_ENTRIES);
        assert_eq!(totals(&status)[0], ("long", 100));
    }
}
