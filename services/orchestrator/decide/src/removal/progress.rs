//! What the messages of a drain's stream mean.
//!
//! A message is evidence only if it comes from a complete, current view of the Node, and names a blocker
//! if anything remains. Only evidence moves the state, uses up a timeout, or keeps the hook on.
//!
//! A request of drain's to the workload API may wait half a minute for a webhook. Meanwhile nobody knows whether drain
//! works, so such a message is *undecided*: it uses up no timeout and does not stop the clock for the fall-back. It
//! starts that clock only once such messages have gone on for longer than any request may take.

use std::time::Duration;

use offramp::Failure;
use offramp::drain::v1::{DrainHealth, DrainResponse, DrainStage};

use super::Removal;
use super::answers::PAUSE_AFTER_FAILURE;

/// A replica that is shutting down ends its streams at once, which must not become a busy loop.
const PAUSE_AFTER_PROGRESS: Duration = Duration::from_millis(10);

/// After this long, undecided messages count as no evidence.
const LONGEST_UNDECIDED: Duration = Duration::from_secs(45);

/// What is remembered of the last message of a drain's stream.
#[derive(Clone, Copy)]
pub(super) struct LastMessage {
    kind: MessageKind,
    pods_removed: usize,
    /// How long the messages have been undecided, with no pod removed.
    undecided_for: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum MessageKind {
    Evidence,
    Undecided,
    NoEvidence,
}

impl Removal {
    pub(super) fn drain_progressed(&mut self, mut progress: DrainResponse) {
        let Some(mut interval) = self.close_interval() else {
            return;
        };
        let kind = judge(&progress);
        let previous = self.calls.last_message;
        let has_removed_pod =
            progress.removed.len() > previous.map_or(0, |previous| previous.pods_removed);
        let undecided_for = match previous {
            Some(previous) if previous.kind == MessageKind::Undecided && !has_removed_pod => {
                previous.undecided_for + interval.took
            }
            _ => Duration::ZERO,
        };
        let this_message = LastMessage {
            kind,
            pods_removed: progress.removed.len(),
            undecided_for,
        };
        self.calls.last_message = Some(this_message);
        let has_news_of_forcing = self.record_forced(&progress);
        self.record_losses(&progress.losses);
        let has_news_of_surge = self.follow_surges(&progress);
        for blocker in &mut progress.blockers {
            self.add_command_to_remedy(blocker);
        }
        self.service_blockers
            .set(progress.blockers.clone(), progress.blocker_count);
        let goes_on_at_once =
            kind == MessageKind::Evidence || has_news_of_forcing || has_news_of_surge;
        self.pause_calls(if goes_on_at_once {
            PAUSE_AFTER_PROGRESS
        } else {
            PAUSE_AFTER_FAILURE
        });

        if !progress.api_reached {
            if kind == MessageKind::NoEvidence {
                self.found_unreachable(&interval);
            }
            return;
        }
        self.status.unreachable_since = None;
        self.remember_progress(&progress);
        match kind {
            MessageKind::NoEvidence => return self.got_no_evidence(interval.took),
            MessageKind::Evidence => self.got_evidence(),
            MessageKind::Undecided if has_removed_pod => self.got_evidence(),
            MessageKind::Undecided if undecided_for >= LONGEST_UNDECIDED => {
                return self.got_no_evidence(interval.took);
            }
            MessageKind::Undecided if progress.stage() == DrainStage::Unspecified => return,
            MessageKind::Undecided => {}
        }
        // Drain sends a message on each change, so the previous message describes the time up to this one. That time
        // uses up a timeout only if the previous message was evidence. A stream's first message stands in for its own
        // predecessor.
        if previous.unwrap_or(this_message).kind != MessageKind::Evidence {
            interval.took = Duration::ZERO;
        }
        self.follow_stage(&progress, &interval);
    }

    pub(super) fn drain_ended(&mut self, result: Result<(), Failure>) {
        let Some(interval) = self.finish_call() else {
            return;
        };
        match (result, self.calls.last_message.map(|last| last.kind)) {
            (Err(failure), _) => self.call_failed(&failure, &interval),
            (Ok(()), Some(MessageKind::Evidence | MessageKind::NoEvidence)) => {}
            // Streams that all end undecided would otherwise keep the hook on for ever.
            (Ok(()), Some(MessageKind::Undecided)) => self.got_no_evidence(interval.took),
            (Ok(()), None) => {
                self.got_no_evidence(interval.took);
                self.pause_calls(PAUSE_AFTER_FAILURE);
            }
        }
    }

    fn remember_progress(&mut self, progress: &DrainResponse) {
        if progress.stage() != DrainStage::Unspecified {
            self.calls.node_ready = progress.node_ready;
            self.status.node_seen_dead = progress.node_unreachable;
        }
        if let (Some(drain), Some(checkpoint)) = (&mut self.status.drain, &progress.checkpoint) {
            drain.returns.clone_from(&checkpoint.returns);
            self.calls.ask_time = checkpoint.ask_time;
        }
    }
}

fn judge(progress: &DrainResponse) -> MessageKind {
    match (progress.stage(), progress.health()) {
        (DrainStage::Drained, _) => MessageKind::Evidence,
        (_, DrainHealth::WaitingForApi) => MessageKind::Undecided,
        (DrainStage::Unspecified | DrainStage::Cordoned, _) => MessageKind::NoEvidence,
        (_, DrainHealth::Working) if !progress.blockers.is_empty() => MessageKind::Evidence,
        _ => MessageKind::NoEvidence,
    }
}
