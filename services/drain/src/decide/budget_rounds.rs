//! How long budgets would hold a Node's pods if they were evicted with no surge.
//!
//! A budget lets its pods go in rounds, and each round waits for the replacements of the one before. Nobody knows how
//! long a replacement will take. The estimate errs on the long side: that costs a surge, where the opposite costs pods.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use offramp_disruption::budget::BudgetRuling;
use offramp_disruption::pod;
use offramp_kinds::marks::surge::Isolation;
use offramp_kinds::{creation_time, is_deleting, time};

use super::Situation;
use super::classes::ClassifiedPod;
use super::surge::ready_since;

const SAFETY_FACTOR: u32 = 2;

impl Situation<'_> {
    /// By pod UID: the wait until the last pod of its budget could be evicted.
    pub(super) fn waits_for_budgets(&self, due: &[&ClassifiedPod]) -> BTreeMap<String, Duration> {
        let mut members = BTreeMap::<_, Vec<&Pod>>::new();
        for (pod, _) in due.iter().filter(|(pod, _)| !is_deleting(&**pod)) {
            if let BudgetRuling::Allowed(budget) | BudgetRuling::Refused(budget) =
                self.budget_ruling(pod)
            {
                let allowed = usize::try_from(budget.allowed).unwrap_or_default();
                members
                    .entry((budget.object.to_string(), allowed))
                    .or_default()
                    .push(pod);
            }
        }
        let mut waits = BTreeMap::new();
        for ((_, allowed), pods) in members {
            let later_rounds = pods.len().saturating_sub(allowed).div_ceil(allowed.max(1));
            let slowest_start = pods
                .iter()
                .filter_map(|pod| self.start_time_shown_by(pod))
                .max();
            let round =
                (slowest_start.unwrap_or_default() * SAFETY_FACTOR).min(self.policy.surge.timeout);
            let wait = round.saturating_mul(later_rounds.try_into().unwrap_or(u32::MAX));
            waits.extend(pods.iter().map(|pod| (pod::uid(pod).to_owned(), wait)));
        }
        waits
    }

    fn start_time_shown_by(&self, pod: &Pod) -> Option<Duration> {
        let own = creation_time(pod).zip(ready_since(pod));
        let own = own.map(|(created, ready)| time::elapsed(created, ready));
        own.max(Isolation::of(pod).map(|mark| time::elapsed(mark.time, self.now)))
    }
}
