//! What a drain knows that the cluster does not show: when it began, the time that it has used, and its requests.
//!
//! The fields from `start` to `stalled_time` outlive a call. They go to the caller as a checkpoint, from which the
//! next call resumes. The other fields start empty in each call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use offramp::drain::v1::{Checkpoint, RemovalMethod};
use offramp::{Failure, ObjectRef};
use offramp_disruption::pod;
use offramp_kinds::node::{LONGEST_FLAP, NodeExt};
use offramp_kinds::time;

use crate::decide::{
    NodeChange, PodRemoval, Reply, ReplyKind, SurgeMemory, WithdrawalMemory, WithdrawalOutcome,
};
use crate::request::{read_duration, read_time};

/// Kubernetes itself gives up the pods of a Node that has been `Unknown` for this long.
pub(crate) const LONG_SILENCE: Duration = Duration::from_secs(300);
const TRIAL_INTERVAL: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Default)]
pub(crate) struct Memory {
    pub start: Timestamp,
    pub pods_gone: Option<Timestamp>,
    /// For each workload, how many pods that arrived after the start were evicted.
    pub returns: BTreeMap<String, u32>,
    /// When an earlier call last sent a signal eviction (see [`PodRemoval::is_signal`]).
    pub earlier_signal: Option<Timestamp>,
    /// Working time spent on pods. It alone uses up the drain's timeout and a hard deadline.
    pub evicting_time: Duration,
    pub volume_wait_time: Duration,
    /// Time in which the drain was not working. It counts towards no timeout and no hard deadline.
    pub stalled_time: Duration,

    /// The start, moved later by the time before this call in which the drain did not work. The cordon can come long
    /// after the start, as when the caller was away, but not long after this.
    pub work_start: Timestamp,
    /// By pod UID.
    pub requests: BTreeMap<String, PodRequests>,
    pub node_write: Option<NodeWrite>,
    /// The last change to the Node that admission refused.
    pub refused_change: Option<NodeChange>,
    pub surges: SurgeMemory,
    pub withdrawals: WithdrawalMemory,
    /// The UIDs of the pods that were there when this call first saw the Node cordoned.
    first_pods: Option<BTreeSet<String>>,
    /// By UID: when this call first saw each of the other pods.
    arrivals: BTreeMap<String, Timestamp>,
    /// By pod UID.
    trials: BTreeMap<String, Trial>,
    last_signal: Option<Timestamp>,
    node_unknown_since: Option<Timestamp>,
    has_seen_node: bool,
}

/// What this call has sent for one pod.
#[derive(Clone, Debug, Default)]
pub(crate) struct PodRequests {
    /// When the request that is under way was sent.
    pub under_way: Option<Timestamp>,
    pub draws_on: Option<ObjectRef>,
    pub last: Option<Answered>,
    pub reached_webhooks: bool,
    pub was_accepted: bool,
    pub replies: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Answered {
    pub method: RemovalMethod,
    pub was_signal: bool,
    pub reply: Reply,
    pub time: Timestamp,
    pub repeat_at: Timestamp,
}

/// The dry runs of one pod's deletion.
#[derive(Clone, Debug, Default)]
struct Trial {
    is_under_way: bool,
    answered: Option<Timestamp>,
    refusal: Option<Reply>,
}

/// A change to the Node that was asked for, and that the watch does not show yet.
#[derive(Clone, Debug)]
pub(crate) struct NodeWrite {
    pub change: NodeChange,
    pub since: Timestamp,
    /// When the next patch may be sent. None while one is under way.
    pub next_at: Option<Timestamp>,
    pub replies: u32,
    pub error: Option<String>,
    /// What admission said to the last patch, if it did not let it through.
    pub refusal: Option<Reply>,
}

impl NodeWrite {
    pub(crate) fn new(change: NodeChange, now: Timestamp) -> Self {
        Self {
            change,
            since: now,
            next_at: Some(now),
            replies: 0,
            error: None,
            refusal: None,
        }
    }
}

impl Memory {
    pub(crate) fn starting(now: Timestamp) -> Self {
        Self {
            start: now,
            work_start: now,
            ..Self::default()
        }
    }

    pub(crate) fn resume(checkpoint: Option<Checkpoint>, now: Timestamp) -> Result<Self, Failure> {
        let checkpoint = checkpoint.unwrap_or_default();
        let time = |time| read_time("a time in the checkpoint", time);
        let duration = |duration| read_duration("a duration in the checkpoint", duration);
        let start = time(checkpoint.start_time)?.unwrap_or(now);
        let stalled_time = duration(checkpoint.stalled_time)?;
        let volume_wait_time = duration(checkpoint.volume_wait_time)?;
        let evicting_time = match checkpoint.evicting_time {
            None => time::elapsed(start, now).saturating_sub(stalled_time),
            given => duration(given)?,
        };
        Ok(Self {
            start,
            work_start: start.max(time::earlier(now, evicting_time + volume_wait_time)),
            pods_gone: time(checkpoint.pods_gone_time)?,
            returns: checkpoint.returns,
            earlier_signal: time(checkpoint.ask_time)?,
            evicting_time,
            volume_wait_time,
            stalled_time,
            ..Self::default()
        })
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            start_time: Some(time::to_proto(self.start)),
            pods_gone_time: self.pods_gone.map(time::to_proto),
            returns: self.returns.clone(),
            ask_time: self.last_signal.or(self.earlier_signal).map(time::to_proto),
            evicting_time: Some(self.evicting_time.into()),
            volume_wait_time: Some(self.volume_wait_time.into()),
            stalled_time: Some(self.stalled_time.into()),
            ..Checkpoint::default()
        }
    }

    /// The change to the Node that is asked for now, if admission refuses it.
    pub(crate) fn node_refusal(&self) -> Option<(NodeChange, &Reply)> {
        let write = self.node_write.as_ref()?;
        Some((write.change, write.refusal.as_ref()?))
    }

    pub(crate) fn may_try_deletion(&self, pod: &Pod, now: Timestamp) -> bool {
        let is_old = |answered| time::elapsed(answered, now) >= TRIAL_INTERVAL;
        let trial = self.trials.get(pod::uid(pod));
        trial.is_none_or(|it| !it.is_under_way && it.answered.is_some_and(is_old))
    }

    pub(crate) fn trial_sent(&mut self, pod: &Pod) {
        self.trials
            .entry(pod::uid(pod).to_owned())
            .or_default()
            .is_under_way = true;
    }

    pub(crate) fn trial_answered(&mut self, pod: &Pod, refusal: Option<Reply>, now: Timestamp) {
        let trial = Trial {
            is_under_way: false,
            answered: Some(now),
            refusal,
        };
        self.trials.insert(pod::uid(pod).to_owned(), trial);
    }

    /// A pod's blocker depends on a dry run that has not been answered yet.
    pub(crate) fn awaits_trial(&self) -> bool {
        self.trials.values().any(|it| it.answered.is_none())
    }

    pub(crate) fn deletion_refusal(&self, pod: &Pod) -> Option<&Reply> {
        self.trials.get(pod::uid(pod))?.refusal.as_ref()
    }

    pub(crate) fn requests_for(&self, pod: &Pod) -> &PodRequests {
        static NONE: LazyLock<PodRequests> = LazyLock::new(PodRequests::default);
        self.requests.get(pod::uid(pod)).unwrap_or(&NONE)
    }

    pub(crate) fn last_answer(&self, pod: &Pod) -> Option<&Answered> {
        self.requests_for(pod).last.as_ref()
    }

    pub(crate) fn sent(&mut self, removal: &PodRemoval, now: Timestamp) {
        let uid = pod::uid(&removal.pod).to_owned();
        let requests = self.requests.entry(uid).or_default();
        requests.under_way = Some(now);
        requests.draws_on = removal.budget_drawn_on().cloned();
        if removal.is_signal {
            self.last_signal = Some(now);
        }
        if let Some(report) = &removal.traffic {
            self.surges.planned_traffic(&removal.pod, report);
        }
    }

    pub(crate) fn withdrawal_answered(
        &mut self,
        removal: &PodRemoval,
        outcome: WithdrawalOutcome,
        now: Timestamp,
    ) {
        match outcome {
            WithdrawalOutcome::EvictionRefused(reply) => {
                _ = self.answered(removal, Some(reply), now)
            }
            WithdrawalOutcome::NoSlot => _ = self.answered(removal, None, now),
            WithdrawalOutcome::Patched(outcome) => {
                // The dry run has passed, so earlier refusals no longer stand.
                self.requests.remove(pod::uid(&removal.pod));
                self.withdrawals.answered(&removal.pod, outcome, now);
            }
        }
    }

    /// Records the end of a request. `reply` is None if it was not sent after all, or ended in an error.
    ///
    /// Returns whether to report the pod as removed. That is so for its first accepted request, and for every
    /// accepted deletion.
    pub(crate) fn answered(
        &mut self,
        removal: &PodRemoval,
        reply: Option<Reply>,
        now: Timestamp,
    ) -> bool {
        let uid = pod::uid(&removal.pod).to_owned();
        let requests = self.requests.entry(uid).or_default();
        (requests.under_way, requests.draws_on) = (None, None);
        let Some(reply) = reply else { return false };
        let is_accepted = reply.kind == ReplyKind::Accepted;
        let is_first = is_accepted && !requests.was_accepted;
        requests.was_accepted |= is_accepted;
        requests.reached_webhooks |= reply.reached_webhooks();
        requests.last = Some(Answered {
            method: removal.method,
            was_signal: removal.is_signal,
            time: now,
            repeat_at: time::later(now, reply.pause(requests.replies)),
            reply,
        });
        requests.replies = requests.replies.saturating_add(1);
        if is_first && let Some(workload) = &removal.returned_as {
            let returns = self.returns.entry(workload.clone()).or_default();
            *returns = returns.saturating_add(1);
        }
        if is_first && let Some(why) = &removal.why_no_surge {
            self.surges.skipped(&removal.pod, why);
        }
        is_first || (is_accepted && removal.is_forced())
    }

    /// Notes the pods of a new observation. `has_reached_webhooks` says whether a request for the pod of that UID,
    /// from any call, got as far as the webhooks.
    pub(crate) fn saw_pods(
        &mut self,
        node: &Node,
        pods: &[Arc<Pod>],
        has_reached_webhooks: impl Fn(&str) -> bool,
        now: Timestamp,
    ) {
        self.withdrawals.saw_pods(pods, now);
        let uids = || pods.iter().map(|pod| pod::uid(pod));
        if node.is_cordoned() {
            let first = self
                .first_pods
                .get_or_insert_with(|| uids().map(str::to_owned).collect());
            for uid in uids().filter(|uid| !first.contains(*uid)) {
                self.arrivals.entry(uid.to_owned()).or_insert(now);
            }
        }
        for uid in uids().filter(|uid| has_reached_webhooks(uid)) {
            let requests = self.requests.entry(uid.to_owned()).or_default();
            requests.reached_webhooks = true;
        }
    }

    /// When the pod appeared, if this call saw the cordoned Node without it. Unlike a comparison with the pod's
    /// creation time, this does not depend on two clocks agreeing.
    pub(crate) fn arrival_time(&self, pod: &Pod) -> Option<Timestamp> {
        self.arrivals.get(pod::uid(pod)).copied()
    }

    pub(crate) fn saw_node(&mut self, node: &Node, now: Timestamp) {
        if !node.is_unreachable() {
            self.node_unknown_since = None;
        } else if self.has_seen_node {
            self.node_unknown_since.get_or_insert(now);
        } else {
            // The Node became `Unknown` before this call first saw it, so only its condition says when.
            self.node_unknown_since = Some(node.ready_transition_time().unwrap_or(now).min(now));
        }
        self.has_seen_node = true;
    }

    pub(crate) fn was_node_silent_at_start(&self) -> bool {
        self.node_unknown_since
            .is_some_and(|since| since < self.start)
    }

    pub(crate) fn is_node_lost(&self, now: Timestamp) -> bool {
        self.has_node_been_unknown_for(LONGEST_FLAP, now)
    }

    pub(crate) fn is_node_long_silent(&self, now: Timestamp) -> bool {
        self.has_node_been_unknown_for(LONG_SILENCE, now)
    }

    fn has_node_been_unknown_for(&self, duration: Duration, now: Timestamp) -> bool {
        self.node_unknown_since
            .is_some_and(|since| time::elapsed(since, now) >= duration)
    }
}
