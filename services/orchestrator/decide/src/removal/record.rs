//! Keeping the record in step with the removal.
//!
//! Every change is saved before anything is done about it. A change that nothing and nobody waits for is
//! kept for a few seconds, so that a quick removal needs few writes.
//!
//! A write that fails may still have been applied, or may have met another leader's, so the record is read
//! again before the next one. If it holds anything but this removal's own write, the removal starts over from
//! it, as after a restart.

use std::time::Duration;

use offramp::{Blocker, BlockerReason};
use offramp_kinds::records::{Clocks, RemovalStatus};
use serde_json::json;

use super::{Action, Facts, terms};
use crate::Clock;
use crate::backoff::Retry;

/// A restart loses the used time that was not saved, which only makes a wait longer. So used time alone causes a save
/// only when this many seconds are unsaved and a timeout or a hard deadline is set. With neither, the longer interval
/// below applies.
const SAVE_CLOCKS_AFTER: u32 = 10;
const SAVE_IDLE_CLOCKS_AFTER: u32 = 300;
/// How long a change that nothing waits for may stay unsaved.
const SAVE_AFTER: Duration = Duration::from_secs(5);
/// After the hook the Machine's own conditions say where it stands, so the record can wait longer.
const SAVE_AFTER_HANDOVER: Duration = Duration::from_secs(12);
/// Once the Machine has gone, the removal stops when its record has failed for this long.
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);
/// For how long a record that cannot be read may keep a slot from the other Machines.
const ASSUME_NOT_BEGUN_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct RecordWriter {
    state: RecordState,
    /// The status that the record is known to have.
    saved: Option<RemovalStatus>,
    /// The status of a write that failed, and that may have been applied all the same.
    in_doubt: Option<Box<RemovalStatus>>,
    /// The uptime by which the status must be saved, while it differs from `saved`.
    save_due: Option<Duration>,
    retry: Retry,
    /// The last error, and the uptime of the first in a row.
    error: Option<(String, Duration)>,
    /// True once it is known what an earlier leader recorded, if anything.
    was_read: bool,
}

/// Any failure leads back to `Closed`, so that the record is read again.
#[derive(Default)]
enum RecordState {
    #[default]
    Closed,
    Opening,
    Open,
    Saving(Box<RemovalStatus>),
}

impl RecordWriter {
    pub(super) fn is_saved(&self, status: &RemovalStatus) -> bool {
        matches!(self.state, RecordState::Open) && self.saved.as_ref() == Some(status)
    }

    /// The last try to open or save the record failed, and none has made up for it yet.
    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// The record has been read, and nothing has gone wrong since.
    pub(super) fn is_in_order(&self) -> bool {
        self.was_read && !self.has_failed()
    }

    /// Opening or saving has failed more than once in a row. One failure is ordinary: a conflict, or a connection that
    /// broke.
    pub(super) fn is_failing(&self) -> bool {
        self.retry.failures() > 1
    }

    /// Once the Machine is gone, giving up at worst leaves its Node behind, and `kubectl offramp orphans` lists such
    /// Nodes.
    pub(super) fn has_given_up(&self, facts: &Facts) -> bool {
        facts.view.machine.is_none() && self.has_failed_for(GIVE_UP_AFTER, &facts.clock)
    }

    /// An earlier leader may have begun the drain, so a removal counts as having a slot until its record is read.
    /// That must end: if no record can be read, such removals would keep every slot, and no Machine would ever get
    /// the turn in which it falls back.
    pub(super) fn is_unknown(&self, clock: &Clock) -> bool {
        !self.was_read && !self.has_failed_for(ASSUME_NOT_BEGUN_AFTER, clock)
    }

    pub(super) fn blocker(&self, facts: &Facts) -> Option<Blocker> {
        let (error, _) = self.error.as_ref().filter(|_| self.is_failing())?;
        let message = format!("the removal's record cannot be written: {error}");
        let blocker = Blocker::passing(BlockerReason::ServiceFailing, facts.machine_ref(), message);
        Some(blocker.with_remedy("Check offramp's CRDs, and the orchestrator's rights to them."))
    }

    pub(super) fn timers(&self) -> [Duration; 2] {
        [self.retry.due(), self.save_due.unwrap_or_default()]
    }

    /// The read or the write that is due. `is_awaited` says that an action waits for the status to be saved. The time
    /// that the drain has `used` goes into the status with each save.
    pub(super) fn write(
        &mut self,
        facts: &Facts,
        status: &mut RemovalStatus,
        used: Clocks,
        is_awaited: bool,
    ) -> Option<Action> {
        let uptime = facts.clock.uptime();
        let delay = status.handover.map_or(SAVE_AFTER, |_| SAVE_AFTER_HANDOVER);
        let save_due = self.save_due.unwrap_or(uptime + delay);
        self.save_due = (!self.is_saved(status)).then_some(save_due);
        let is_due = self.save_due.is_some_and(|due| {
            is_awaited || uptime >= due || self.has_failed() || self.has_urgent_change(status)
        });
        match self.state {
            RecordState::Closed if uptime >= self.retry.due() => {
                self.state = RecordState::Opening;
                Some(Action::OpenRecord)
            }
            RecordState::Open if is_due || are_clocks_worth_saving(facts, status.clocks, used) => {
                status.clocks = used;
                self.state = RecordState::Saving(Box::new(status.clone()));
                Some(Action::SaveRecord(Box::new(status.clone())))
            }
            _ => None,
        }
    }

    pub(super) fn saved(&mut self, result: Result<(), String>, clock: &Clock) {
        let RecordState::Saving(status) = std::mem::take(&mut self.state) else {
            return;
        };
        match result {
            Ok(()) => self.mark_saved(*status),
            Err(error) => {
                self.failed(error, clock);
                self.in_doubt = Some(status);
            }
        }
    }

    /// Returns the status to start over from, if the record holds another's.
    pub(super) fn opened(&mut self, newer_status: Option<RemovalStatus>) -> Option<RemovalStatus> {
        self.state = RecordState::Open;
        self.was_read = true;
        let (in_doubt, stored) = (self.in_doubt.take(), newer_status?);
        // A write that seemed to fail may have been applied. Starting over from it would forget what has happened
        // since, such as a drain that has ended. Times lose precision when they are stored, so JSON is compared.
        if let Some(sent) = in_doubt.filter(|sent| json!(sent) == json!(stored)) {
            self.mark_saved(*sent);
            return None;
        }
        self.mark_saved(stored.clone());
        Some(stored)
    }

    pub(super) fn failed(&mut self, error: String, clock: &Clock) {
        let since = self.error.take().map_or(clock.uptime(), |(_, since)| since);
        self.error = Some((error, since));
        self.state = RecordState::Closed;
        self.saved = None;
        self.retry.failed(clock);
    }

    /// Notes that the record is known to have this status, and forgets every earlier failure.
    fn mark_saved(&mut self, status: RemovalStatus) {
        *self = Self {
            state: RecordState::Open,
            saved: Some(status),
            was_read: true,
            ..Self::default()
        };
    }

    fn has_failed_for(&self, duration: Duration, clock: &Clock) -> bool {
        let error = self.error.as_ref();
        error.is_some_and(|(_, since)| clock.uptime() >= *since + duration)
    }

    /// Something that a restart must not lose, or that a person should see at once.
    fn has_urgent_change(&self, status: &RemovalStatus) -> bool {
        let empty = RemovalStatus::default();
        let saved = self.saved.as_ref().unwrap_or(&empty);
        let failing = BlockerReason::ServiceFailing.label();
        let is_failing = |it: &RemovalStatus| it.blockers.iter().any(|it| it.reason == failing);
        status.is_finished() != saved.is_finished()
            || status.ahead != saved.ahead
            || status.forced != saved.forced
            || status.freed != saved.freed
            || status.losses != saved.losses
            || status.unlisted != saved.unlisted
            || (status.surging && !saved.surging)
            || status.failing_since != saved.failing_since
            || status.node_mismatch != saved.node_mismatch
            || status.instance_gone_time != saved.instance_gone_time
            || status.handover != saved.handover
            || status.needs_person() != saved.needs_person()
            || is_failing(status) != is_failing(saved)
    }
}

fn are_clocks_worth_saving(facts: &Facts, saved: Clocks, used: Clocks) -> bool {
    let total = |it: Clocks| it.drain_seconds.saturating_add(it.volume_wait_seconds);
    let unsaved = total(used).saturating_sub(total(saved));
    unsaved >= SAVE_IDLE_CLOCKS_AFTER
        || (unsaved >= SAVE_CLOCKS_AFTER && terms::have_time_limit(&facts.view))
}
