//! A removal's place in its Cluster's queue, and its hold: the waits under the hook that a user has asked for.
//!
//! Neither needs evidence that drain works, so neither falls back. No drain runs in them, so they use up
//! no timeout. A slot is not recorded when it is granted: a drain's start is on the record before the cordon,
//! and a removal that had only the grant queues again under a new leader.
//!
//! These waits fail closed. With the hook off, nothing could stop Cluster API any more. So no trouble takes it off a
//! Machine that is held, or whose drain could then begin out of its turn.

use std::time::Duration;

use jiff::Timestamp;
use offramp::drain::v1::{PodAction, PreviewDrainResponse};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef, text};
use offramp_kinds::marks::pace::{self, Pacing};
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::records::{Reason, RemovalStatus, State, StoredBlocker};
use offramp_kinds::{capi, kubectl, patience, time};

use super::{Facts, View, blockers, brake, gate};
use crate::Clock;
use crate::queue::{Obstacle, Standing, Turn};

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
/// A drain's blockers change with each pod. One that may clear is passed on to the queue only once it has stood for
/// this long, so that a drain that moves does not keep rewriting the record of the Machine behind it.
const WORTH_PASSING_ON_AFTER: Duration = Duration::from_secs(30);
/// How long another shard's orchestrator gets to remove a Machine that is handed to it, while the window is open.
const OTHER_SHARD_DUE: Duration = Duration::from_secs(30 * 60);
/// A scale-down deletes its Machines one after another. The first drain waits this long, so that the other Nodes are
/// steered before its pods look for a place. A drain ahead waits as long for Cluster API to see its mark.
const HEAD_START: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Place {
    pace: Pacing,
    /// The uptime from which `HEAD_START` counts.
    head_start_from: Duration,
    /// The queue has granted a slot, and the drain has not begun yet.
    has_grant: bool,
    /// What the last preview showed. A Node needs no turn if it has failed, is about to be taken away, runs no
    /// workload, or does not exist. With no preview to go by, the Machine's own condition decides.
    node_needs_turn: Option<bool>,
    machine_reported_node_not_ready: bool,
    /// The uptime since which the Cluster has been another shard's, with its window open.
    other_shard_since: Option<Duration>,
}

impl Place {
    pub(super) fn observe(&mut self, view: &View, clock: &Clock) {
        let pace = view
            .cluster()
            .map(|it| Pacing::of(it, view.pool()))
            .unwrap_or_default();
        // A slot that was granted under another limit may not exist under this one.
        self.has_grant &= pace.limits() == self.pace.limits();
        self.has_grant |= view.turn == Turn::Granted;
        let is_others_move = view.in_other_shard && pace.is_open(clock.now());
        self.other_shard_since =
            is_others_move.then(|| self.other_shard_since.unwrap_or(clock.uptime()));
        self.pace = pace;
    }

    /// A grant is good only on the way to the drain. From its start, the record shows that the slot is taken.
    pub(super) fn drop_unused_grant(&mut self, status: &RemovalStatus) {
        self.has_grant &= status.state() == State::Checking
            || (status.state() == State::Pending && !status.ahead);
    }

    pub(super) fn pacing(&self) -> &Pacing {
        &self.pace
    }

    pub(super) fn give_head_start(&mut self, clock: &Clock) {
        self.head_start_from = clock.uptime();
    }

    /// The uptime before which the drain does not begin.
    pub(super) fn start_due(&self, status: &RemovalStatus) -> Duration {
        match status.ahead || (self.has_grant && self.pace.is_limited()) {
            true => self.head_start_from + HEAD_START,
            false => Duration::ZERO,
        }
    }

    pub(super) fn has_turn(&self, now: Timestamp) -> bool {
        !self.pace.is_set() || (self.has_grant && self.pace.is_open(now))
    }

    pub(super) fn standing(
        &self,
        facts: &Facts,
        status: &RemovalStatus,
        is_record_unknown: bool,
    ) -> Standing {
        // When the whole Cluster is paused, its queued Machines keep their places for when it goes on. A Machine that
        // is paused by itself lets others pass.
        let is_cluster_paused = facts.view.cluster().is_some_and(|it| it.spec.paused);
        let is_queued = status.state() == State::Queued
            || (is_cluster_paused && status.resume_state == Some(State::Queued));
        if facts.spec.mode == Mode::Observe {
            Standing::Aside
        } else if self.has_grant || brake::keeps_slot(&facts.view, status) {
            Standing::HasSlot
        } else if is_record_unknown {
            Standing::Unknown
        } else if is_queued && gate::trouble(&facts.view).is_none() {
            Standing::Waiting
        } else {
            Standing::Aside
        }
    }

    pub(super) fn must_wait_its_turn(&self, facts: &Facts, status: &RemovalStatus) -> bool {
        let needs_turn = match self.node_needs_turn {
            _ if status.ahead => status.drain.is_none(),
            None => needs_turn(facts, status),
            Some(node_needs_turn) => {
                let is_urgent = facts.view.machine().is_some_and(pace::is_urgent);
                node_needs_turn && !is_urgent && status.drain.is_none()
            }
        };
        needs_turn && !self.has_turn(facts.now())
    }

    pub(super) fn forget_preview(&mut self) {
        self.node_needs_turn = None;
    }

    /// Whether the hook has to stay on for a restriction that a user has asked for, although the removal is ready to
    /// take it off. A hold can be put on, and a window can close, between that decision and the patch.
    pub(super) fn is_handover_held(&self, facts: &Facts, status: &RemovalStatus) -> bool {
        // Such a handover has its slot already.
        let is_due_to_trouble = status.handover.is_some_and(|it| it.due_to_trouble);
        let is_out_of_turn = || {
            let is_closed = !self.pace.is_open(facts.now());
            (is_closed || facts.view.has_other_hooks()) && needs_turn(facts, status)
        };
        status.state() == State::CleanUp
            && is_restrictable(&facts.view)
            && (is_held(&facts.view) || (is_due_to_trouble && is_out_of_turn()))
    }

    /// Whether the removal has to wait where trouble would otherwise end it.
    pub(super) fn is_restricted(&self, facts: &Facts, status: &RemovalStatus) -> bool {
        let view = &facts.view;
        match status.handover {
            None => is_restrictable(view) && (is_held(view) || needs_turn(facts, status)),
            Some(_) => self.is_handover_held(facts, status),
        }
    }

    /// Whether the Machine has just begun to report its Node as not Ready. A Node that fails skips the queue, so the next
    /// preview is then due at once.
    pub(super) fn notices_node_failing(&mut self, view: &View) -> bool {
        let is_not_ready = view.machine().is_some_and(|it| it.reports_node_not_ready());
        let was_not_ready =
            std::mem::replace(&mut self.machine_reported_node_not_ready, is_not_ready);
        is_not_ready && !was_not_ready
    }

    /// Returns the pause before the next preview.
    pub(super) fn previewed_while_queued(
        &mut self,
        result: &Result<PreviewDrainResponse, Failure>,
        turn: &Turn,
    ) -> Duration {
        match result {
            Ok(preview) if preview.api_reached => self.previewed(preview),
            Err(failure) if failure.reason == ErrorReason::NodeNotFound => {
                self.node_needs_turn = Some(false)
            }
            _ => self.forget_preview(),
        }
        if self.node_needs_turn.is_none() && self.machine_reported_node_not_ready {
            return PAUSE_AFTER_FAILED_PREVIEW;
        }
        let ahead = match turn {
            Turn::Waiting { ahead, .. } => *ahead as u64,
            Turn::Unknown | Turn::Granted => 0,
        };
        LONGEST_PAUSE_BETWEEN_PREVIEWS.min(PAUSE_BETWEEN_PREVIEWS + Duration::from_secs(ahead))
    }

    pub(super) fn previewed(&mut self, preview: &PreviewDrainResponse) {
        let has_failed = node_fails_in(preview) == Some(Duration::ZERO);
        let is_doomed = has_failed || !preview.interruption.is_empty();
        self.node_needs_turn = Some(has_pods_to_disturb(preview) && !is_doomed);
    }

    /// Why the Machine waits as asked: in Queued, in Held, or with its handover held.
    pub(super) fn blockers(&self, facts: &Facts, status: &RemovalStatus) -> Vec<Blocker> {
        let mut blockers = Vec::from_iter(self.trouble_blocker(facts));
        if is_held(&facts.view) {
            blockers.extend(facts.view.machine().map(capi::hold_blocker));
        } else if self.pace.invalid().next().is_some() {
            blockers.extend(self.pace.invalid().cloned());
        } else if must_outwait_other_hooks(facts, status) {
            blockers.extend(blockers::other_hooks(&facts.view, true));
        } else if blockers.is_empty() {
            blockers.push(self.queue_blocker(facts, status));
        }
        blockers
    }

    fn queue_blocker(&self, facts: &Facts, status: &RemovalStatus) -> Blocker {
        let (now, machine) = (facts.now(), facts.machine_ref());
        let force = kubectl::offramp("force", &machine, &["--now"]);
        let or_force = |lead: &str| match status.ahead {
            true => String::new(),
            false => format!("{lead}To drain it now, within its budgets: {force}"),
        };
        let waiting = |reason, message: String| {
            Blocker::passing(reason, machine.clone(), message)
                .with_remedy(format!("Wait.{}", or_force(" ")))
        };
        for (pace, name) in [
            (&self.pace.cluster, "the Cluster's drain window"),
            (&self.pace.pool, "the MachineDeployment's drain window"),
        ] {
            if let Some(message) = pace
                .windows
                .as_ref()
                .and_then(|it| it.describe_if_closed(name, now))
            {
                return waiting(BlockerReason::WindowClosed, message);
            }
        }
        let Turn::Waiting {
            ahead,
            slots: slots @ 1..,
            is_for_pool,
            holders,
            obstacle,
        } = &facts.view.turn
        else {
            let message = "the Machine is in the queue, and its place is not known yet";
            return waiting(BlockerReason::Queued, message.to_owned());
        };
        let mut queued = waiting(
            BlockerReason::Queued,
            describe_place(*ahead, *slots, *is_for_pool),
        );
        if !holders.is_empty() && !obstacle.as_ref().is_some_and(|it| it.stops_queue) {
            queued =
                queued.with_addition(&format!("; it waits for {}", text::capped_list(holders, 3)));
        }
        let Some(Obstacle {
            holder,
            holder_kind,
            blocker,
            stops_queue,
        }) = obstacle.as_deref()
        else {
            return queued;
        };
        let held = blocker.object.clone().unwrap_or_default();
        if !stops_queue {
            return queued.with_addition(&format!(
                "; {holder} has the blocker {} on {held}",
                blocker.reason().label()
            ));
        }
        let of_holder = Blocker {
            object: Some(ObjectRef::new(holder_kind, &facts.spec.namespace, holder)),
            ..blocker.clone()
        };
        Blocker {
            remedy: blocker.remedy.clone() + &or_force(" Or: "),
            ..patience::behind(queued, &of_holder)
                .with_addition(&format!(": {held}: {}", blocker.message))
        }
    }

    fn trouble_blocker(&self, facts: &Facts) -> Option<Blocker> {
        let (reason, trouble) = gate::trouble(&facts.view)?;
        let machine = facts.machine_ref();
        let message = format!("{trouble}, and the hook stays for the Machine's hold or turn");
        let is_overdue = |since| facts.clock.uptime() >= since + OTHER_SHARD_DUE;
        let remedy = if reason != Reason::OtherShard {
            let force = kubectl::offramp("force", &machine, &[]);
            format!("Correct the object. To leave the Machine to Cluster API now: {force}")
        } else if self.other_shard_since.is_some_and(is_overdue) {
            "Check that an orchestrator selects the Cluster now. If none does, put its label back, or release it.".to_owned()
        } else {
            let remedy = "Wait for the orchestrator that selects the Cluster now. \
                          If none does, put its label back, or release it.";
            return Some(
                Blocker::passing(BlockerReason::Queued, machine, message).with_remedy(remedy),
            );
        };
        Some(Blocker::lasting(BlockerReason::ServiceFailing, machine, message).with_remedy(remedy))
    }
}

/// What holds a drain that has a slot and has not ended.
pub(super) fn blocker_of_slot(facts: &Facts, status: &RemovalStatus) -> Option<Blocker> {
    let is_draining = brake::keeps_slot(&facts.view, status) && status.settling_since.is_none();
    let is_worth_passing_on = |it: &&StoredBlocker| {
        let lasted = it
            .since
            .as_ref()
            .map(|since| time::elapsed(since.0, facts.now()));
        is_draining && (!it.waiting_can_help || lasted >= Some(WORTH_PASSING_ON_AFTER))
    };
    status
        .blockers
        .iter()
        .find(is_worth_passing_on)
        .map(Blocker::from)
}

/// Nothing is drained for a Cluster that is being deleted, so there a hold has nothing to stop.
pub(super) fn is_held(view: &View) -> bool {
    view.machine().is_some_and(pace::is_held)
        && view.has_hook()
        && !gate::is_cluster_off_limits(view)
}

/// Other hooks can come off at any time, so a Machine that needs a turn waits for them with no fall-back. It takes no
/// slot meanwhile.
pub(super) fn must_outwait_other_hooks(facts: &Facts, status: &RemovalStatus) -> bool {
    facts.view.has_other_hooks() && needs_turn(facts, status)
}

/// A pod that the drain skips is still lost with the instance, unless it is there only for the Node's sake.
pub(super) fn has_pods_to_disturb(preview: &PreviewDrainResponse) -> bool {
    let serves_node = |owner: &ObjectRef| matches!(owner.kind.as_str(), "DaemonSet" | "Node");
    preview.pods.iter().any(|pod| {
        !matches!(pod.action(), PodAction::Skip | PodAction::StopLast)
            || !pod.owner.as_ref().is_some_and(serves_node)
    })
}

/// How long until a Node that is not Ready counts as failed.
pub(super) fn node_fails_in(preview: &PreviewDrainResponse) -> Option<Duration> {
    let lasted = time::duration_from_proto(preview.not_ready_for?)?;
    Some(pace::NODE_FAILED_AFTER.saturating_sub(lasted))
}

/// Whether the drain is still to begin, and by the Machine's own signs may do so only in its turn.
fn needs_turn(facts: &Facts, status: &RemovalStatus) -> bool {
    let (Some(cluster), Some(machine)) = (facts.view.cluster(), facts.view.machine()) else {
        return false;
    };
    status.drain.is_none() && pace::needs_turn(cluster, facts.view.pool(), machine, facts.now())
}

/// Whether a hold or the pace can still stop anything. A release lifts both, and so does the Cluster's deletion.
fn is_restrictable(view: &View) -> bool {
    let objects = view.cluster().zip(view.machine());
    let mode =
        objects.and_then(|(cluster, machine)| marks::machine_mode(cluster, view.pool(), machine));
    mode == Some(Mode::Manage)
        && view.has_hook()
        && !view.is_moving()
        && !gate::is_cluster_off_limits(view)
}

fn describe_place(ahead: usize, slots: usize, is_for_pool: bool) -> String {
    let place = match ROUND_PLACES.iter().rfind(|round| **round <= ahead) {
        Some(round) => format!("behind at least {round} others"),
        None => format!("number {}", ahead + 1),
    };
    let mut message = format!("the Machine is {place} in the queue");
    // If the limit is a percentage, the number of slots keeps changing. So only the first in the queue shows it.
    if ahead == 0 {
        message += &format!(
            ", and the {} allows {} at a time",
            if is_for_pool {
                "MachineDeployment"
            } else {
                "Cluster"
            },
            text::count(slots, "drain")
        );
    }
    message
}
