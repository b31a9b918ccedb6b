//! How long each wait has stood with no progress, and so which blockers need a person.
//!
//! A wait's time runs from when it began, or from the last sign of progress in what it waits for. The times cross
//! calls in the checkpoint as durations, so the time between two calls does not count.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use offramp::drain::v1::Checkpoint;
use offramp::{Blocker, BlockerReason, Failure};
use offramp_disruption::{budget::Budget, pod};
use offramp_kinds::marks::surge::Isolation;
use offramp_kinds::{creation_time, deletion_time, is_deleting, patience, time};

use super::Explainer;
use crate::decide::{SurgeWait, Wait};
use crate::request::read_duration;

/// A blocker that has not been timed yet.
pub(crate) struct Waiting {
    pub blocker: Blocker,
    pub limit: Option<Duration>,
    /// The last sign of progress that the cluster shows. For a wait with a known end it is that end.
    pub progress: Option<Timestamp>,
}

impl From<Blocker> for Waiting {
    fn from(blocker: Blocker) -> Self {
        Self {
            limit: patience::of(blocker.reason()),
            progress: None,
            blocker,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct WaitTimes {
    /// By the blocker's object and its reason's label.
    last_progress: BTreeMap<(String, String), Timestamp>,
}

impl WaitTimes {
    pub(crate) fn resume(checkpoint: Option<&Checkpoint>, now: Timestamp) -> Result<Self, Failure> {
        let mut last_progress = BTreeMap::new();
        for (wait, stood) in checkpoint.iter().flat_map(|it| &it.unchanged_for) {
            let stood = read_duration("a duration in the checkpoint", Some(*stood))?;
            let (reason, object) = wait.split_once(' ').unwrap_or_default();
            last_progress.insert(
                (object.to_owned(), reason.to_owned()),
                time::earlier(now, stood),
            );
        }
        Ok(Self { last_progress })
    }

    pub(crate) fn add_to(&self, checkpoint: Checkpoint, now: Timestamp) -> Checkpoint {
        let stood = |((object, reason), since): (&(String, String), &Timestamp)| {
            (
                format!("{reason} {object}"),
                time::elapsed(*since, now).into(),
            )
        };
        Checkpoint {
            unchanged_for: self.last_progress.iter().map(stood).collect(),
            ..checkpoint
        }
    }

    /// For the one blocker of a drain that has no view. What held its pods may still hold them, so those times stay.
    pub(crate) fn judge_without_view(&mut self, waiting: Waiting, now: Timestamp) -> Vec<Blocker> {
        let pending = BlockerReason::RequestPending.label();
        let mut earlier = self.last_progress.clone();
        earlier.retain(|(_, reason), _| *reason != pending);
        let blockers = self.judge(vec![waiting], now);
        self.last_progress.extend(earlier);
        blockers
    }

    /// Times all of a drain's blockers, and forgets the waits that have ended.
    pub(super) fn judge(&mut self, waits: Vec<Waiting>, now: Timestamp) -> Vec<Blocker> {
        let mut earlier = std::mem::take(&mut self.last_progress);
        let mut undecided = BTreeSet::new();
        let mut blockers = Vec::new();
        for Waiting {
            blocker,
            limit,
            progress,
        } in waits
        {
            if !blocker.waiting_can_help || limit.is_none() {
                blockers.push(blocker);
                continue;
            }
            let object = blocker.object.clone().unwrap_or_default().to_string();
            if blocker.reason() == BlockerReason::RequestPending {
                undecided.insert(object.clone());
            }
            let key = (object, blocker.reason().label());
            let known = earlier.remove(&key).unwrap_or(now);
            let latest = progress.map_or(known, |progress| progress.max(known));
            // A wait may end before its known end, so no time in the future is kept.
            self.last_progress.insert(key, latest.min(now));
            blockers.push(patience::apply_limit(blocker, limit, latest, now));
        }
        // Each call sends its requests anew. Until one is answered, its object's earlier wait is not known to be over.
        earlier.retain(|(object, _), _| undecided.contains(object));
        self.last_progress.extend(earlier);
        blockers
    }
}

/// The last progress under each budget or workload. Many pods wait for the same one, so it is worked out once.
pub(super) type SharedProgress = BTreeMap<String, Option<Timestamp>>;

impl Explainer<'_> {
    pub(super) fn progress(
        &self,
        pod: &Pod,
        wait: &Wait,
        shared: &mut SharedProgress,
    ) -> Option<Timestamp> {
        let budget = match wait {
            Wait::Terminating => return deletion_time(pod),
            Wait::Surge(SurgeWait::Withdrawn { end, .. }) => return Some(*end),
            Wait::Budget(budget) => budget,
            Wait::Surge(SurgeWait::Budget(budget)) => budget,
            Wait::Surge(SurgeWait::Turn(_) | SurgeWait::Quota | SurgeWait::Replacement(_)) => {
                let workload = pod::workload(pod)?;
                let known = shared.entry(workload.to_string());
                return *known.or_insert_with(|| {
                    let pods = self
                        .observed
                        .details
                        .pods
                        .get(&(workload.namespace, workload.name))?;
                    pods.iter()
                        .flatten()
                        .filter_map(|it| self.last_move(it))
                        .max()
                });
            }
            _ => return None,
        };
        let known = shared.entry(budget.object.to_string());
        *known.or_insert_with(|| self.progress_under(budget))
    }

    /// The drains of other Nodes draw on the budget too, and a turn that one of them takes is progress.
    fn progress_under(&self, budget: &Budget) -> Option<Timestamp> {
        let leaving = self
            .observed
            .pods
            .iter()
            .filter(|it| is_deleting(&***it) && budget.selects(it));
        let moving = leaving.chain(self.peers.of(budget).unwrap_or_default());
        moving
            .filter_map(|it| self.last_move(it))
            .chain(budget.changed)
            .max()
    }

    /// When the pod was created, or else when its grace period or its surge ends.
    fn last_move(&self, pod: &Pod) -> Option<Timestamp> {
        let surge_end =
            || Isolation::of(pod).map(|mark| time::later(mark.time, self.policy.surge.timeout));
        deletion_time(pod).or_else(surge_end).or(creation_time(pod))
    }
}
