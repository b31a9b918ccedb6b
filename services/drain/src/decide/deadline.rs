//! When each pod must start leaving for all of them to be gone before the hard deadline or the drain's timeout.

use std::ops::Bound::{Excluded, Unbounded};
use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use offramp_disruption::pod;
use offramp_kinds::time;

use super::Situation;
use super::classes::ClassifiedPod;

/// What an order group needs besides its grace period: the evictions, and the kubelet's word that the pods have ended.
const GROUP_OVERHEAD: Duration = Duration::from_secs(5);

pub(super) struct Deadlines {
    now: Timestamp,
    hard: Option<HardDeadline>,
    first_limit: Option<Timestamp>,
    requested_grace: Option<u32>,
    /// By pod UID. Empty if there is no limit.
    waits_for_budgets: BTreeMap<String, Duration>,
    /// By order group.
    longest: BTreeMap<i32, TimeNeeded>,
}

#[derive(Clone, Copy, Default)]
struct TimeNeeded {
    grace: Duration,
    /// With the wait for the budget, and the overhead.
    in_all: Duration,
}

#[derive(Clone, Copy)]
struct HardDeadline {
    /// Budgets hold until then, however long the grace periods are.
    halfway: Timestamp,
    end: Timestamp,
}

impl Deadlines {
    pub(super) fn new(situation: &Situation, due: &[&ClassifiedPod]) -> Self {
        let (policy, memory, now) = (situation.policy, situation.memory, situation.now);
        // Only working time uses up a limit, so both run from when a drain that never paused would have begun.
        let start = time::earlier(now, memory.evicting_time);
        let hard = policy.override_after.map(|allowance| HardDeadline {
            halfway: time::later(start, allowance / 2),
            end: time::later(start, allowance),
        });
        let timeout = policy.drain_timeout.map(|limit| time::later(start, limit));
        let first_limit = hard.iter().map(|hard| hard.end).chain(timeout).min();
        let mut deadlines = Self {
            now,
            hard,
            first_limit,
            requested_grace: situation.own_grace(),
            waits_for_budgets: first_limit
                .map(|_| situation.waits_for_budgets(due))
                .unwrap_or_default(),
            longest: BTreeMap::new(),
        };
        for entry in due {
            let own = deadlines.own_need(entry);
            let longest = deadlines.longest.entry(entry.1.order).or_default();
            longest.grace = longest.grace.max(own.grace);
            longest.in_all = longest.in_all.max(own.in_all);
        }
        deadlines
    }

    pub(super) fn is_overdue(&self, entry: &ClassifiedPod) -> bool {
        self.delete_time(entry).is_some_and(|due| self.now >= due)
    }

    /// When the hard deadline deletes the pod, if a budget still holds it then.
    pub(super) fn delete_time(&self, entry: &ClassifiedPod) -> Option<Timestamp> {
        Some(self.last_moment(self.hard?, entry))
    }

    /// Whether a further wait of the drain's own choosing, as for a replacement, could cost this pod or a later one its
    /// eviction or its grace period.
    pub(super) fn is_pressing(&self, entry: &ClassifiedPod) -> bool {
        let needed = self.time_needed(entry).in_all;
        self.first_limit
            .is_some_and(|limit| self.now >= time::earlier(limit, needed))
    }

    /// What is left of the hard deadline, in seconds, if the pod's grace period is longer. A pod that is late counts
    /// as having left at its last moment, so lateness takes nothing more from it. The result is never 0, which would
    /// remove the pod object before its processes stop.
    pub(super) fn cut_grace(&self, entry: &ClassifiedPod) -> Option<u32> {
        let hard = self.hard?;
        let left = time::elapsed(self.now.min(self.last_moment(hard, entry)), hard.end);
        let seconds = u32::try_from(left.as_millis().div_ceil(1000).max(1)).ok()?;
        (self.grace(entry).as_secs() > seconds.into()).then_some(seconds)
    }

    fn last_moment(&self, hard: HardDeadline, entry: &ClassifiedPod) -> Timestamp {
        time::earlier(hard.end, self.time_needed(entry).grace).max(hard.halfway)
    }

    /// For the pod and for the later order groups, which go one after another.
    fn time_needed(&self, entry: &ClassifiedPod) -> TimeNeeded {
        let later_groups = self.longest.range((Excluded(entry.1.order), Unbounded));
        later_groups.fold(self.own_need(entry), |sum, (_, group)| TimeNeeded {
            grace: sum.grace + group.grace,
            in_all: sum.in_all + group.in_all,
        })
    }

    fn own_need(&self, entry: &ClassifiedPod) -> TimeNeeded {
        let grace = self.grace(entry);
        let wait = self.waits_for_budgets.get(pod::uid(&entry.0)).copied();
        TimeNeeded {
            grace,
            in_all: wait.unwrap_or_default() + grace + GROUP_OVERHEAD,
        }
    }

    fn grace(&self, (pod, _): &ClassifiedPod) -> Duration {
        self.requested_grace.map_or_else(
            || pod::grace_period(pod),
            |seconds| Duration::from_secs(seconds.into()),
        )
    }
}
