//! *Settling*: the wait, after a drain, until the pods that it moved are Ready.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use offramp::drain::v1::{CheckMovedPodsRequest, CheckMovedPodsResponse, MovedPod};
use offramp::{Blocker, BlockerReason, Failure, ObjectRef};
use offramp_kinds::time;

use crate::clock::Stopwatch;

#[derive(Default)]
pub(crate) struct MovedPods {
    /// The pods that are not known to have a Ready successor.
    waiting: Vec<MovedPod>,
    settling: Stopwatch,
    /// None waits for ever.
    longest: Option<Duration>,
    has_settled: bool,
    blockers: Vec<Blocker>,
    /// Why the last check failed, if it did.
    failure: Option<Failure>,
}

impl MovedPods {
    pub(crate) fn resume(waiting: Vec<MovedPod>, settling: Stopwatch, has_settled: bool) -> Self {
        Self {
            waiting,
            settling,
            has_settled,
            ..Self::default()
        }
    }

    pub(crate) fn settling(&self) -> Stopwatch {
        self.settling
    }

    pub(crate) fn is_settling(&self) -> bool {
        self.settling.is_running()
    }

    pub(crate) fn has_settled(&self) -> bool {
        self.has_settled
    }

    /// Starts the wait once the drain is over, and ends it for good when no pod is left or its time is up.
    pub(crate) fn follow(
        &mut self,
        is_drain_over: bool,
        longest: Option<Duration>,
        now: Timestamp,
    ) {
        self.longest = longest;
        if is_drain_over && !self.has_settled {
            self.settling.start(now);
        }
        let has_run_out = self.settling.has_reached(longest, now);
        if self.is_settling() && (has_run_out || self.waiting.is_empty()) {
            self.settling.stop();
            self.has_settled = true;
        }
    }

    /// For when nobody waits for the pods any more.
    pub(crate) fn stop_waiting(&mut self) {
        self.settling.stop();
    }

    pub(crate) fn clock_jumped(&mut self, jump: SignedDuration) {
        self.settling.shift(jump);
    }

    /// `subject` is what is said to be blocked while drain names no pod.
    pub(crate) fn blockers(&self, subject: ObjectRef) -> Vec<Blocker> {
        let cause = match &self.failure {
            Some(failure) => format!("drain cannot say whether they are: {failure}"),
            None if self.blockers.is_empty() => "drain has not said yet whether they are".into(),
            None => return self.blockers.clone(),
        };
        let message = format!("the next drain waits until the moved pods are Ready, and {cause}");
        let remedy = match self.longest.map(time::brief) {
            Some(longest) => format!("Wait. The slot is free after {longest} at the latest."),
            None => "Wait.".to_owned(),
        };
        let blocker = Blocker::passing(BlockerReason::MovedPodsNotReady, subject, message);
        vec![blocker.with_remedy(remedy)]
    }

    pub(super) fn expect(&mut self, pods: Vec<MovedPod>) {
        self.waiting = pods;
    }

    pub(super) fn request(&self, now: Timestamp) -> CheckMovedPodsRequest {
        CheckMovedPodsRequest {
            pods: self.waiting.clone(),
            time_since_drain: Some(self.settling.elapsed(now).into()),
            ..CheckMovedPodsRequest::default()
        }
    }

    pub(super) fn checked(&mut self, result: &Result<CheckMovedPodsResponse, Failure>) {
        self.failure = result.as_ref().err().cloned();
        if let Ok(answer) = result {
            self.waiting.clone_from(&answer.waiting);
            self.blockers.clone_from(&answer.blockers);
        }
    }
}
