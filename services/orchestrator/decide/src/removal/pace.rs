//! Queued and Held: the waits under the hook that a user has asked for.
//!
//! Neither needs evidence that drain works, so neither falls back. No drain runs in them, so they use up
//! no timeout. A slot is not recorded when it is granted: a drain's start is on the record before the cordon,
//! and a removal that had only the grant queues again under a new leader.

use std::time::Duration;

use offramp::drain::v1::{PodAction, PreviewDrainResponse};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, text};
use offramp_kinds::kubectl;
use offramp_kinds::marks::Mode;
use offramp_kinds::marks::pace::{self, Pace};
use offramp_kinds::records::{State, Step};

use super::{Removal, gate};
use crate::queue::{Standing, Turn};

/// The pause between previews of a queued Machine's Node. A queue can be long and a window far off, so each Machine
/// ahead adds a second. A Node that dies is noticed sooner, from the Machine's own condition.
const PAUSE_BETWEEN_PREVIEWS: Duration = Duration::from_secs(60);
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
    /// At the last preview the Node was not Ready, had nothing to evict, or did not exist. It may skip the queue.
    node_needs_no_turn: bool,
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
        self.queueing.pace = self.view.cluster().map(Pace::of).unwrap_or_default();
        self.queueing.has_grant |= self.view.turn == Turn::Granted;
    }

    /// A grant is good only on the way to the drain. From its start, the record shows that the slot is taken.
    pub(super) fn drop_unused_grant(&mut self) {
        self.queueing.has_grant &= matches!(
            self.state(),
            State::Pending | State::OtherHooks | State::Checking
        );
    }

    /// Nothing is drained for a Cluster that is being deleted, so there a hold has nothing to stop.
    pub(super) fn is_held(&self) -> bool {
        self.view.machine().is_some_and(pace::is_held)
            && self.view.has_hook()
            && gate::why_cluster_is_off_limits(&self.view).is_none()
    }

    pub(super) fn must_wait_its_turn(&self) -> bool {
        let Queueing {
            pace,
            has_grant,
            node_needs_no_turn,
            ..
        } = &self.queueing;
        let has_begun = self.status.drain.is_some();
        let is_urgent = self
            .view
            .machine()
            .is_some_and(|machine| machine.is_being_remediated() || pace::is_forced(machine));
        let skips_queue = has_begun || is_urgent || *node_needs_no_turn;
        let has_turn = *has_grant && pace.is_window_open(self.clock.now);
        pace.is_set() && !skips_queue && !has_turn
    }

    /// `state` is Queued or Held.
    pub(super) fn wait_as_asked(&mut self, state: State) {
        self.status.failing_since = None;
        self.status.unreachable_since = None;
        self.service_blockers.clear();
        // The timeline must not count this wait as part of a drain that has not begun.
        if self.status.drain.is_none() {
            self.status.steps.retain(|step| step.outcome.is_some());
            self.status.step = Step::Pending;
        }
        self.enter(state);

        // A dead Node skips the queue, so the next preview is due as soon as the Machine reports it as not Ready.
        let machine = self.view.machine();
        let is_not_ready = machine.is_some_and(|machine| machine.reports_node_not_ready());
        if is_not_ready && !self.queueing.machine_reported_node_not_ready {
            self.calls.due = Duration::ZERO;
        }
        self.queueing.machine_reported_node_not_ready = is_not_ready;
    }

    /// A preview that fails shows no reason to skip the queue, so the Machine waits on.
    pub(super) fn previewed_while_queued(&mut self, result: Result<PreviewDrainResponse, Failure>) {
        let ahead = match self.view.turn {
            Turn::Waiting { ahead, .. } => ahead.try_into().unwrap_or(u32::MAX),
            Turn::Unknown | Turn::Granted => 0,
        };
        self.pause_calls(PAUSE_BETWEEN_PREVIEWS + Duration::from_secs(ahead.into()));
        match result {
            Ok(preview) if preview.api_reached => self.note_whether_node_needs_turn(&preview),
            Err(failure) if failure.reason == ErrorReason::NodeNotFound => {
                self.queueing.node_needs_no_turn = true;
            }
            _ if self.queueing.machine_reported_node_not_ready => {
                self.pause_calls(PAUSE_AFTER_FAILED_PREVIEW)
            }
            _ => {}
        }
    }

    pub(super) fn note_whether_node_needs_turn(&mut self, preview: &PreviewDrainResponse) {
        let has_pods_to_move = preview
            .pods
            .iter()
            .any(|pod| pod.action() != PodAction::Skip);
        self.queueing.node_needs_no_turn = !preview.node_ready || !has_pods_to_move;
    }

    pub(super) fn hold_blocker(&self) -> Blocker {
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

    pub(super) fn queue_blocker(&self) -> Blocker {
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
