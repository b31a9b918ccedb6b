//! Measures a teardown's standstill: the time for which its owned resources and their states have not changed.
//!
//! The longer the standstill, the less often AWS is listed. After a long one, the planner stops waiting for AWS to
//! delete the network interfaces that it has left behind.
//!
//! The times are only a cache. A replica that has not seen a VPC before starts at zero, and so only waits longer.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use moka::sync::Cache;
use offramp::infra_teardown::v1::Scope;
use tokio::time::Instant;

use crate::plan::Plan;

/// How many poll intervals AWS gets to delete an interface that it has detached, which usually takes it seconds. With
/// the default poll interval, this is a minute.
const POLLS_FOR_AWS: u32 = 30;
const POLLS_IN_LONGEST_PAUSE: u32 = 30;
/// A pause is this fraction of the standstill, so backing off makes no wait more than a tenth longer.
const PAUSES_PER_STANDSTILL: u32 = 10;
/// Longer than any pause between two calls of a blocked teardown.
const FORGET_AFTER: Duration = Duration::from_secs(600);
const MAX_VPCS: u64 = 4096;

#[derive(Clone)]
pub(crate) struct Standstills {
    poll_interval: Duration,
    /// By VPC and cluster: a hash of what is owned, and since when it has been that.
    seen: Cache<(String, String), (u64, Instant)>,
}

impl Standstills {
    pub(crate) fn new(poll_interval: Duration) -> Self {
        Self {
            poll_interval,
            seen: Cache::builder()
                .max_capacity(MAX_VPCS)
                .time_to_idle(FORGET_AFTER)
                .build(),
        }
    }

    /// For how long the plan's owned resources have been the same ones, in the same states.
    pub(crate) fn observe(&self, scope: &Scope, plan: &Plan) -> Duration {
        let mut hasher = DefaultHasher::new();
        for node in plan.nodes.iter().filter(|node| node.verdict.is_owned()) {
            (&node.resource.id, &node.resource.state).hash(&mut hasher);
        }
        let owned = hasher.finish();
        let key = (scope.vpc_id.clone(), scope.kubernetes_name.clone());
        match self.seen.get(&key) {
            Some((before, since)) if before == owned => since.elapsed(),
            _ => {
                self.seen.insert(key, (owned, Instant::now()));
                Duration::ZERO
            }
        }
    }

    pub(crate) fn is_long_enough_for_aws(&self, standstill: Duration) -> bool {
        standstill >= self.poll_interval * POLLS_FOR_AWS
    }

    /// How long to leave before the next listing.
    pub(crate) fn pause_after(&self, standstill: Duration) -> Duration {
        let longest = self.poll_interval * POLLS_IN_LONGEST_PAUSE;
        (standstill / PAUSES_PER_STANDSTILL).clamp(self.poll_interval, longest)
    }
}
