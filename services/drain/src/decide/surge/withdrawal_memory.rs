//! What one call knows about its withdrawals that the pods do not show.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use offramp_disruption::pod;
use offramp_kinds::{marks::withdrawal::is_withdrawn, time};

use super::memory::{PatchOutcome, REPEAT_AFTER};
use crate::decide::Reply;

/// After this many, the pod is evicted with no withdrawal.
const MAX_TRIES: u32 = 3;

#[derive(Clone, Debug)]
pub(crate) enum WithdrawalOutcome {
    /// This is the reply to a dry run of the eviction, so the pod was left serving.
    EvictionRefused(Reply),
    /// The budget was spent by the time that the pod's turn came.
    NoSlot,
    /// Of the pod's patch, or of the write that was to take its slot.
    Patched(PatchOutcome),
}

/// Both maps are by pod UID.
#[derive(Clone, Debug, Default)]
pub(crate) struct WithdrawalMemory {
    sent: BTreeMap<String, LastWithdrawal>,
    first_seen: BTreeMap<String, Timestamp>,
}

#[derive(Clone, Debug)]
struct LastWithdrawal {
    version: Option<String>,
    outcome: PatchOutcome,
    time: Timestamp,
    tries: u32,
}

impl WithdrawalMemory {
    pub(crate) fn answered(&mut self, pod: &Pod, outcome: PatchOutcome, time: Timestamp) {
        let before = self.sent.get(pod::uid(pod)).map_or(0, |it| it.tries);
        let tries = before + u32::from(outcome != PatchOutcome::Stale);
        let version = pod.metadata.resource_version.clone();
        self.sent.insert(
            pod::uid(pod).to_owned(),
            LastWithdrawal {
                version,
                outcome,
                time,
                tries,
            },
        );
    }

    pub(super) fn awaits_watch(&self, pod: &Pod, now: Timestamp) -> bool {
        let last = self.sent.get(pod::uid(pod));
        last.is_some_and(|it| {
            it.version == pod.metadata.resource_version
                && time::elapsed(it.time, now) < REPEAT_AFTER
        })
    }

    pub(crate) fn saw_pods(&mut self, pods: &[Arc<Pod>], now: Timestamp) {
        let withdrawn = pods.iter().filter(|pod| is_withdrawn(pod));
        let dated = withdrawn.map(|pod| {
            (
                pod::uid(pod).to_owned(),
                self.first_seen(pod).unwrap_or(now),
            )
        });
        self.first_seen = dated.collect();
    }

    /// When this call first saw the pod withdrawn.
    pub(super) fn first_seen(&self, pod: &Pod) -> Option<Timestamp> {
        self.first_seen.get(pod::uid(pod)).copied()
    }

    pub(super) fn why_not_again(&self, pod: &Pod) -> Option<String> {
        let last = self.sent.get(pod::uid(pod))?;
        match &last.outcome {
            PatchOutcome::Refused(words) => Some(words.clone()),
            _ if last.tries < MAX_TRIES => None,
            PatchOutcome::Failed(words) => Some(words.clone()),
            // The watch has yet to show the last one.
            _ if last.version == pod.metadata.resource_version => None,
            _ => Some("its labels keep being put back".to_owned()),
        }
    }
}
