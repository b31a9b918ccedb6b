//! The drain of one Node, as a state machine: the caller's side of the drain service's protocol. It knows no Machine.
//!
//! Its owner says what it wants with a [`Goal`], makes the call that [`NodeDrain::step`] returns, and gives each answer
//! to [`NodeDrain::hear`]. The owner decides when a drain may begin and when to give it up. This guarantees:
//!
//! 1. Each call carries on from the last one's checkpoint. The service alone counts a drain's timeouts.
//! 2. No pod is forced until an answer has announced it, and the owner has saved that. A pod is *forced* if it is
//!    deleted past its budget after a hard deadline, if it is fenced, or if its grace period is cut.
//! 3. No pod is isolated for a surge until [`NodeDrain::is_surging`] is true, and the owner has saved that. It stays
//!    true until the service has seen the Node with no isolated pod.
//!
//! Saving afterwards would be too late, because either side can be killed just after a pod is deleted or isolated.

mod messages;
mod moved_pods;
mod stream;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use messages::{Answer, Decision, DrainCall, Finding, Goal, Sign, Terms};
pub(crate) use moved_pods::MovedPods;
use offramp::drain::v1::{
    CheckMovedPodsRequest, Checkpoint, DrainRequest, DrainResponse, DrainStage, DrainTarget,
    EndSurgesRequest, MovedPod, RemovedPod, SurgeState,
};
use offramp_kinds::time;

use self::stream::Stream;
use crate::Clock;
use crate::caller::{Caller, PAUSE_AFTER_FAILURE};

/// A replica that is shutting down ends its streams at once, which must not become a busy loop.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const PAUSE_AFTER_ENDING_SURGES: Duration = Duration::from_secs(5);
const PAUSE_BETWEEN_CHECKS: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct NodeDrain {
    target: DrainTarget,
    checkpoint: Option<Checkpoint>,
    /// The pods that the service may force.
    announced: Vec<RemovedPod>,
    is_surging: bool,
    /// The service has found no pod withdrawn since the last call that could withdraw one.
    is_suspended: bool,
    /// As last reported. While the Node is Ready, no proof for fencing is sought.
    is_node_ready: bool,
    moved_pods: MovedPods,
    caller: Caller<Purpose>,
    stream: Stream,
}

#[derive(Clone, PartialEq)]
enum Purpose {
    Drain {
        terms: Box<Terms>,
        seeks_proof: bool,
    },
    UndoWithdrawals,
    EndSurges,
    CheckMovedPods,
}

impl NodeDrain {
    /// Carries on from what an owner has saved.
    pub(crate) fn resume(
        checkpoint: Option<Checkpoint>,
        is_surging: bool,
        moved_pods: MovedPods,
    ) -> Self {
        Self {
            checkpoint,
            is_surging,
            moved_pods,
            ..Self::default()
        }
    }

    /// Call this before the first step, and whenever more is known of the Node.
    pub fn set_target(&mut self, target: DrainTarget) {
        self.target = target;
    }

    /// Takes in what a preview has shown, and dates the drain, so that the owner can save its start before any pod is
    /// touched. A drain that has begun keeps its start.
    pub(crate) fn begin(
        &mut self,
        pods_to_move: Vec<MovedPod>,
        is_node_ready: bool,
        clock: &Clock,
    ) {
        self.moved_pods.expect(pods_to_move);
        self.is_node_ready = is_node_ready;
        self.checkpoint
            .get_or_insert_with(|| checkpoint_at(Some(time::to_proto(clock.now()))));
    }

    /// The drain goes on under other terms, whose timeouts and waits count from now.
    pub(crate) fn restart_clocks(&mut self) {
        self.checkpoint = self
            .checkpoint
            .take()
            .map(|it| checkpoint_at(it.start_time));
        self.moved_pods.stop_waiting();
    }

    /// As if no drain had begun. A pod that may be isolated still is.
    pub(crate) fn start_over(&mut self) {
        (self.checkpoint, self.moved_pods) = Default::default();
    }

    /// `is_saved` says that the owner has recorded, or shown, every answer so far.
    pub fn step(&mut self, goal: Goal, is_saved: bool, clock: &Clock) -> Decision {
        let wanted = match goal {
            Goal::Rest => None,
            Goal::Suspend => {
                (self.is_surging && !self.is_suspended).then_some(Purpose::UndoWithdrawals)
            }
            Goal::Drain(terms) => {
                let seeks_proof = terms.may_fence && !self.is_node_ready;
                Some(Purpose::Drain { terms, seeks_proof })
            }
            Goal::EndSurges => self.is_surging.then_some(Purpose::EndSurges),
            Goal::Settle => (self.moved_pods.is_settling()).then_some(Purpose::CheckMovedPods),
        };
        let cancelled = self.caller.cancel_unless(wanted.as_ref());
        if cancelled.is_some() {
            self.caller.pause(SHORTEST_PAUSE, clock);
        }
        let due = wanted.filter(|it| self.caller.is_due(it, clock));
        // Ending surges only takes harm back, so it must not wait for an owner that cannot save.
        let awaits_save = !is_saved && matches!(due, Some(Purpose::Drain { .. }));
        Decision {
            cancel: cancelled.is_some(),
            call: due.filter(|_| !awaits_save).map(|it| self.start(it, clock)),
            awaits_save,
        }
    }

    /// None if no call is under way. The owner must then ignore the answer too.
    pub fn hear(&mut self, answer: &Answer, clock: &Clock) -> Option<Finding> {
        let (purpose, took) = match answer {
            Answer::Progress(_) => self.caller.lap(clock)?,
            _ => self.caller.finish(clock)?,
        };
        let (sign, pause) = match answer {
            Answer::Progress(progress) => {
                return Some(self.progressed(progress, &purpose, took, clock));
            }
            // The last message has set the pause.
            Answer::Ended(Ok(())) if self.stream.has_spoken() => (self.stream.judge_end(), None),
            Answer::Ended(_) => (Sign::NotWorking, Some(PAUSE_AFTER_FAILURE)),
            Answer::SurgesEnded(result) => {
                let is_unfinished = match result {
                    Ok(answer) => !answer.blockers.is_empty(),
                    // The pods of a Node that is gone have gone with it.
                    Err(failure) => !failure.is_node_gone(),
                };
                self.is_suspended = !is_unfinished;
                self.is_surging &= is_unfinished || purpose == Purpose::UndoWithdrawals;
                (Sign::Undecided, Some(PAUSE_AFTER_ENDING_SURGES))
            }
            Answer::MovedPodsChecked(result) => {
                self.moved_pods.checked(result);
                (Sign::Undecided, Some(PAUSE_BETWEEN_CHECKS))
            }
        };
        if let Some(pause) = pause {
            self.caller.pause(pause, clock);
        }
        Some(Finding {
            sign,
            took,
            stage: None,
        })
    }

    /// The uptime before which no call follows the last.
    pub fn due(&self) -> Duration {
        self.caller.due()
    }

    /// Whether a pod may be isolated, even if no message has said that one is.
    pub fn is_surging(&self) -> bool {
        self.is_surging
    }

    /// For an owner that knows that the Node's pods no longer matter.
    pub(crate) fn forget_surges(&mut self) {
        self.is_surging = false;
    }

    /// None until the drain has begun.
    pub(crate) fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    pub(crate) fn moved_pods(&self) -> &MovedPods {
        &self.moved_pods
    }

    pub(crate) fn moved_pods_mut(&mut self) -> &mut MovedPods {
        &mut self.moved_pods
    }

    pub(crate) fn is_calling(&self) -> bool {
        self.caller.is_under_way()
    }

    /// A call is under way, and nothing is known yet of how it goes.
    pub(crate) fn awaits_first_answer(&self) -> bool {
        self.is_calling() && !self.stream.has_spoken()
    }

    fn start(&mut self, purpose: Purpose, clock: &Clock) -> DrainCall {
        self.caller.start(purpose.clone(), clock);
        self.stream = Stream::default();
        self.is_suspended = false;
        let target = Some(self.target.clone());
        match purpose {
            Purpose::Drain { terms, seeks_proof } => DrainCall::Stream {
                request: Box::new(DrainRequest {
                    target,
                    options: Some(terms.options),
                    settings: terms.settings,
                    cordon_only: terms.cordon_only,
                    checkpoint: self.checkpoint.clone(),
                    caller_time: Some(time::to_proto(clock.now())),
                    announce_forcing: true,
                    announced: self.announced.clone(),
                    announce_surge: !self.is_surging,
                    fence: None,
                    for_maintenance: terms.for_maintenance,
                }),
                seek_fencing_proof: seeks_proof,
            },
            Purpose::EndSurges | Purpose::UndoWithdrawals => {
                DrainCall::EndSurges(EndSurgesRequest {
                    target,
                    only_undo_withdrawals: purpose == Purpose::UndoWithdrawals,
                })
            }
            Purpose::CheckMovedPods => DrainCall::CheckMovedPods(CheckMovedPodsRequest {
                cluster: self.target.cluster.clone(),
                drain_start_time: self.checkpoint().and_then(|it| it.start_time),
                ..self.moved_pods.request(clock.now())
            }),
        }
    }

    fn progressed(
        &mut self,
        progress: &DrainResponse,
        purpose: &Purpose,
        took: Duration,
        clock: &Clock,
    ) -> Finding {
        let sign = self.stream.judge(progress, took);
        let announces_pod = self.follow_forcing(progress);
        let announces_surge = self.follow_surges(progress);
        let goes_on_at_once = sign == Sign::Working || announces_pod || announces_surge;
        let pause = if goes_on_at_once {
            SHORTEST_PAUSE
        } else {
            PAUSE_AFTER_FAILURE
        };
        self.caller.pause(pause, clock);
        if progress.checkpoint.is_some() {
            self.checkpoint.clone_from(&progress.checkpoint);
        }
        if !progress.api_reached || progress.stage() == DrainStage::Unspecified {
            return Finding {
                sign,
                took,
                stage: None,
            };
        }
        self.is_node_ready = progress.node_ready;

        // Fencing is allowed, but the Node was Ready when the call began, so the call carried no proof that the
        // instance is off. If the Node has died since, its volumes are waited for until a call has sought a proof.
        let skipped_fencing =
            matches!(purpose, Purpose::Drain { terms, seeks_proof: false } if terms.may_fence);
        let stage = if skipped_fencing && !progress.node_ready {
            progress.stage().min(DrainStage::WaitingForVolumes)
        } else {
            progress.stage()
        };
        let stage = (sign != Sign::NotWorking).then_some(stage);
        Finding { sign, took, stage }
    }

    /// True if the message announces a pod that no earlier one did.
    fn follow_forcing(&mut self, progress: &DrainResponse) -> bool {
        let has_gone = |pod: &RemovedPod| progress.removed.iter().any(|it| it.pod == pod.pod);
        self.announced.retain(|pod| !has_gone(pod));
        let known = self.announced.len();
        for pod in &progress.to_force {
            if !self.announced.contains(pod) {
                self.announced.push(pod.clone());
            }
        }
        self.announced.len() > known
    }

    /// True if the message asks for the first surge.
    fn follow_surges(&mut self, progress: &DrainResponse) -> bool {
        let is_news = progress.wants_surge && !self.is_surging;
        let mut states = progress.surges.iter().map(|surge| surge.state());
        if progress.wants_surge || states.any(|state| state == SurgeState::Isolated) {
            self.is_surging = true;
        } else if progress.stage() == DrainStage::Drained {
            self.is_surging = false;
        }
        is_news
    }
}

/// The checkpoint of a drain that began at `start_time` and has spent no time on evictions.
pub(crate) fn checkpoint_at(start_time: Option<offramp::Timestamp>) -> Checkpoint {
    Checkpoint {
        start_time,
        evicting_time: Some(Duration::ZERO.into()),
        ..Checkpoint::default()
    }
}
