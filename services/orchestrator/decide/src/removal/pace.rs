//! Queued and Held: the waits under the hook that a user has asked for.
//!
//! Neither needs evidence that drain works, so neither falls back. No drain runs in them, so they use up
//! no timeout. A slot is not recorded when it is granted: a drain's start is on the record before the cordon,
//! and a removal that had only the grant queues again under a new leader.
//!
//! These waits fail closed. With the hook off, nothing could stop Cluster API any more. So no trouble takes it off a
//! Machine that is held, or whose drain could then begin out of its turn.

use std::time::Duration;

use offramp::drain::v1::{PodAction, PreviewDrainResponse};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef, text};
use offramp_kinds::marks::pace::{self, Pace};
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::records::{Outcome, Reason, State, Step};
use offramp_kinds::{kubectl, time};

use super::{Removal, gate};
use crate::queue::{Standing, Turn};

/// The pause between previews of a queued Machine's Node. A queue can be long and a window far off, so each Machine
/// ahead adds a second, up to the longest pause. With its jitter, that still falls within the two minutes' notice that
/// a spot instance gets.
const PAUSE_BETWEEN_PREVIEWS: Duration = Duration::from_secs(30);
const LONGEST_PAUSE_BETWEEN_PREVIEWS: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILED_PREVIEW: Duration = Duration::from_secs(15);
/// A place in the queue is shown exactly only among the first 10. Further back it is rounded down to one of these, as
/// in "behind at least 20 others". Otherwise every drain that ends would rewrite the record of every Machine that
/// waits.
const ROUND_PLACES: [usize; 7] = [10, 20, 50, 100, 200, 500, 1000];

#[derive(Default)]
pub(super) struct Queueing {
    pub pace: Pace,
    /// The queue has granted a slot, and the drain has not begun yet.
    has_grant: bool,
    /// What the last preview showed. A Node needs no turn if it has failed, is about to be taken away, runs no
    /// workload, or does not exist. With no preview to go by, the Machine's own condition decides.
    node_needs_turn: Option<bool>,
    machine_reported_node_not_ready: bool,
}

impl Removal {
    /// What the Cluster's queue must be told after each step.
    pub fn standing(&self) -> Standing {
        if self.spec.mode == Mode::Observe {
            Standing::Aside
        } else if self.queueing.has_grant || self.keeps_slot() {
            Standing::HasSlot
        } else if self.is_record_unknown() {
            Standing::Unknown
        } else if self.trouble().is_some() {
            Standing::Aside
        } else if self.state() == State::Queued || self.is_queued_in_paused_cluster() {
            Standing::Waiting
        } else {
            Standing::Aside
        }
    }

    /// When the whole Cluster is paused, its queued Machines keep their places for when it goes on. A Machine that is
    /// paused by itself lets others pass.
    fn is_queued_in_paused_cluster(&self) -> bool {
        self.status.resume_state == Some(State::Queued)
            && self
                .view
                .cluster()
                .is_some_and(|cluster| cluster.spec.paused)
    }

    pub(super) fn observe_pace(&mut self) {
        let pace = self.view.cluster().map(Pace::of).unwrap_or_default();
        // A slot that was granted under another limit may not exist under this one.
        self.queueing.has_grant &= pace.limit == self.queueing.pace.limit;
        self.queueing.pace = pace;
        self.queueing.has_grant |= self.view.turn == Turn::Granted;
    }

    /// A grant is good only on the way to the drain. From its start, the record shows that the slot is taken.
    pub(super) fn drop_unused_grant(&mut self) {
        self.queueing.has_grant &= matches!(self.state(), State::Pending | State::Checking);
    }

    /// Nothing is drained for a Cluster that is being deleted, so there a hold has nothing to stop.
    pub(super) fn is_held(&self) -> bool {
        self.view.machine().is_some_and(pace::is_held)
            && self.view.has_hook()
            && gate::why_cluster_is_off_limits(&self.view).is_none()
    }

    /// Whether the drain is still to begin, and by the Machine's own signs may do so only in its turn.
    pub(super) fn needs_turn(&self) -> bool {
        let (Some(cluster), Some(machine)) = (self.view.cluster(), self.view.machine()) else {
            return false;
        };
        self.status.drain.is_none() && pace::needs_turn(cluster, machine, self.clock.now)
    }

    pub(super) fn must_wait_its_turn(&self) -> bool {
        let queueing = &self.queueing;
        let needs_turn = match queueing.node_needs_turn {
            None => self.needs_turn(),
            Some(node_needs_turn) => {
                let is_urgent = self.view.machine().is_some_and(pace::is_urgent);
                let has_begun = self.status.drain.is_some();
                node_needs_turn && queueing.pace.is_set() && !is_urgent && !has_begun
            }
        };
        let has_turn = queueing.has_grant && queueing.pace.is_open(self.clock.now);
        needs_turn && !has_turn
    }

    /// Call this before trouble lets the Machine go undrained. A preview that allowed it to skip the queue is old by
    /// then, and its Node may have come back or taken pods. Returns true if the Machine is queued again.
    pub(super) fn queue_again_if_skip_is_stale(&mut self) -> bool {
        self.queueing.node_needs_turn = None;
        let must_wait = self.must_wait_its_turn();
        if must_wait {
            self.wait_as_asked(State::Queued);
        }
        must_wait
    }

    /// Other hooks can come off at any time, so a Machine that needs a turn waits for them with no fall-back. It takes
    /// no slot meanwhile.
    pub(super) fn must_outwait_other_hooks(&self) -> bool {
        self.view.has_other_hooks() && self.needs_turn()
    }

    /// Whether the hook has to stay on for a restriction that a user has asked for, although the removal is ready to
    /// take it off. A hold can be put on, and a window can close, between that decision and the patch.
    pub(super) fn is_handover_held(&self) -> bool {
        let is_due_to_trouble = self.status.find(Step::Drain).is_some_and(|drain| {
            drain.outcome == Some(Outcome::FellBack)
                || drain.reason == Reason::ClusterUnreachable.name()
        });
        // Such a handover has its slot already.
        let is_out_of_turn = || {
            let is_closed = !self.queueing.pace.is_open(self.clock.now);
            self.must_outwait_other_hooks() || (is_closed && self.needs_turn())
        };
        self.state() == State::CleanUp
            && self.is_restrictable()
            && (self.is_held() || (is_due_to_trouble && is_out_of_turn()))
    }

    /// Whether a hold or the pace can still stop anything. A release lifts both, and so does the Cluster's deletion.
    fn is_restrictable(&self) -> bool {
        let objects = self.view.cluster().zip(self.view.machine());
        let mode = objects.and_then(|(cluster, machine)| marks::machine_mode(cluster, machine));
        mode == Some(Mode::Manage)
            && self.view.has_hook()
            && !self.view.is_moving()
            && gate::why_cluster_is_off_limits(&self.view).is_none()
    }

    /// Whether the removal has to wait where trouble would otherwise end it.
    pub(super) fn is_restricted(&self) -> bool {
        match self.status.handover {
            None => self.is_restrictable() && (self.is_held() || self.needs_turn()),
            Some(_) => self.is_handover_held(),
        }
    }

    /// `state` is Queued or Held.
    pub(super) fn wait_as_asked(&mut self, state: State) {
        self.stop_clocks_of_trouble();
        self.service_blockers.clear();
        // The timeline must not count this wait as part of a drain that has not begun.
        if self.status.drain.is_none() {
            self.status.steps.retain(|step| step.outcome.is_some());
            self.status.step = Step::Pending;
        }
        self.enter(state);

        // A Node that fails skips the queue, so the next preview is due as soon as the Machine reports it as not Ready.
        let machine = self.view.machine();
        let is_not_ready = machine.is_some_and(|machine| machine.reports_node_not_ready());
        if is_not_ready && !self.queueing.machine_reported_node_not_ready {
            self.calls.due = Duration::ZERO;
        }
        self.queueing.machine_reported_node_not_ready = is_not_ready;
    }

    pub(super) fn previewed_while_queued(&mut self, result: Result<PreviewDrainResponse, Failure>) {
        let ahead = match self.view.turn {
            Turn::Waiting { ahead, .. } => ahead.try_into().unwrap_or(u32::MAX),
            Turn::Unknown | Turn::Granted => 0,
        };
        let pause = PAUSE_BETWEEN_PREVIEWS + Duration::from_secs(ahead.into());
        self.pause_calls(pause.min(LONGEST_PAUSE_BETWEEN_PREVIEWS));
        match result {
            Ok(preview) if preview.api_reached => self.note_whether_node_needs_turn(&preview),
            Err(failure) if failure.reason == ErrorReason::NodeNotFound => {
                self.queueing.node_needs_turn = Some(false);
            }
            _ => {
                self.queueing.node_needs_turn = None;
                if self.queueing.machine_reported_node_not_ready {
                    self.pause_calls(PAUSE_AFTER_FAILED_PREVIEW);
                }
            }
        }
    }

    pub(super) fn note_whether_node_needs_turn(&mut self, preview: &PreviewDrainResponse) {
        // A pod that the drain skips is still lost with the instance, unless it is there only for the Node's sake.
        let serves_node = |owner: &ObjectRef| matches!(owner.kind.as_str(), "DaemonSet" | "Node");
        let has_pods_to_disturb = preview.pods.iter().any(|pod| {
            pod.action() != PodAction::Skip || !pod.owner.as_ref().is_some_and(serves_node)
        });
        let not_ready_for = preview.not_ready_for.and_then(time::duration_from_proto);
        let fails_in = not_ready_for.map(|lasted| pace::NODE_FAILED_AFTER.saturating_sub(lasted));
        let has_failed = fails_in == Some(Duration::ZERO);
        if let Some(fails_in) = fails_in.filter(|_| !has_failed) {
            let due = self.clock.uptime + fails_in + Duration::from_secs(1);
            self.calls.due = self.calls.due.min(due);
        }
        self.queueing.node_needs_turn =
            Some(has_pods_to_disturb && !has_failed && preview.interruption.is_empty());
    }

    /// Why the Machine waits as asked: in Queued, in Held, or with its handover held.
    pub(super) fn pace_blockers(&self) -> Vec<Blocker> {
        let mut blockers = Vec::from_iter(self.trouble_blocker());
        if self.is_held() {
            blockers.push(self.hold_blocker());
        } else if !self.queueing.pace.invalid.is_empty() {
            blockers.extend(self.queueing.pace.invalid.iter().cloned());
        } else if self.must_outwait_other_hooks() {
            blockers.extend(self.other_hook_blockers());
        } else if blockers.is_empty() {
            blockers.push(self.queue_blocker());
        }
        blockers
    }

    fn trouble_blocker(&self) -> Option<Blocker> {
        let (reason, trouble) = self.trouble()?;
        let machine = self.machine_ref();
        let message = format!("{trouble}, and the hook stays for the Machine's hold or turn");
        let force = kubectl::offramp("force", &machine, &[]);
        Some(match reason {
            Reason::OtherShard => Blocker::passing(BlockerReason::Queued, machine, message).with_remedy(
                "Wait for the orchestrator that selects the Cluster now. If none does, put its label back, or release it.",
            ),
            _ => Blocker::lasting(BlockerReason::ServiceFailing, machine, message)
                .with_remedy(format!("Correct the object. To leave the Machine to Cluster API now: {force}")),
        })
    }

    fn hold_blocker(&self) -> Blocker {
        let machine = self.machine_ref();
        let remedy = format!(
            "To let the removal go on: {}",
            kubectl::offramp("hold", &machine, &["--undo"])
        );
        let message = format!(
            "the Machine has the annotation {}, so no more pods are evicted",
            pace::HOLD
        );
        Blocker::lasting(BlockerReason::Held, machine, message).with_remedy(remedy)
    }

    fn queue_blocker(&self) -> Blocker {
        let now = self.clock.now;
        let windows = self.queueing.pace.windows.as_ref();
        let (reason, message) = match windows.filter(|windows| !windows.is_open(now)) {
            Some(windows) => {
                let opening = windows.next_opening(now);
                let when =
                    opening.map(|opening| opening.strftime(" until %a %F %H:%M %Q").to_string());
                let message = format!(
                    "the Cluster's drain window is closed{}",
                    when.unwrap_or_default()
                );
                (BlockerReason::WindowClosed, message)
            }
            None => (BlockerReason::Queued, describe_place(&self.view.turn)),
        };
        let machine = self.machine_ref();
        let remedy = format!(
            "Wait. To drain it now, with a hard deadline: {}",
            kubectl::offramp("force", &machine, &[])
        );
        Blocker::passing(reason, machine, message).with_remedy(remedy)
    }
}

fn describe_place(turn: &Turn) -> String {
    let Turn::Waiting {
        ahead,
        slots: slots @ 1..,
        holders,
    } = turn
    else {
        return "the Machine is in the queue, and its place is not known yet".to_owned();
    };
    let place = match ROUND_PLACES.iter().rfind(|round| *round <= ahead) {
        Some(round) => format!("behind at least {round} others"),
        None => format!("number {}", ahead + 1),
    };
    let mut message = format!("the Machine is {place} in the queue");
    // If the limit is a percentage, the number of slots keeps changing. So only the first in the queue shows it.
    if *ahead == 0 {
        message += &format!(
            ", and the Cluster allows {} at a time",
            text::count(*slots, "drain")
        );
    }
    if !holders.is_empty() {
        message += &format!("; it waits for {}", text::capped_list(holders, 3));
    }
    message
}
