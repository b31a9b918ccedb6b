//! The opt-in hard deadline: when each pod must start leaving for all of them to be gone in time.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use offramp_disruption::pod;
use offramp_kinds::time;

use super::classes::ClassifiedPod;
use crate::policy::Policy;

pub(super) struct Deadline {
    at: Timestamp,
    /// The whole time from the drain's start to the deadline.
    allowance: Duration,
    /// By order group.
    longest_grace: BTreeMap<i32, Duration>,
}

impl Deadline {
    pub(super) fn new(due: &[&ClassifiedPod], policy: &Policy, start: Timestamp) -> Option<Self> {
        let allowance = policy.override_after?;
        let mut longest_grace = BTreeMap::<i32, Duration>::new();
        for (pod, class) in due {
            let longest = longest_grace.entry(class.order).or_default();
            *longest = grace(pod, policy.grace_period).max(*longest);
        }
        Some(Self {
            at: time::later(start, allowance),
            allowance,
            longest_grace,
        })
    }

    /// The latest time at which the pod must start leaving. It leaves room for the pod's own grace period and for
    /// those of the later order groups, which still go one after another.
    pub(super) fn last_moment(
        &self,
        (pod, class): &ClassifiedPod,
        requested: Option<u32>,
    ) -> Timestamp {
        let later_groups = self
            .longest_grace
            .iter()
            .filter(|(order, _)| **order > class.order)
            .map(|(_, grace)| *grace);
        time::earlier(
            self.at,
            grace(pod, requested) + later_groups.sum::<Duration>(),
        )
    }

    /// The grace period to use instead, if the pod's is longer than the whole allowance. It is never 0, which would
    /// remove the pod object before its processes stop. It does not depend on the time that is left, so a drain that
    /// is merely late takes nothing from its pods.
    pub(super) fn shortened_grace(&self, pod: &Pod, requested: Option<u32>) -> Option<u32> {
        let seconds = u32::try_from(self.allowance.as_secs())
            .unwrap_or(u32::MAX)
            .max(1);
        (grace(pod, requested).as_secs() > seconds.into()).then_some(seconds)
    }
}

fn grace(pod: &Pod, requested: Option<u32>) -> Duration {
    requested.map_or_else(
        || pod::grace_period(pod),
        |seconds| Duration::from_secs(seconds.into()),
    )
}
