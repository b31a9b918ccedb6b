//! offramp's condition on a Machine. Under a hook Cluster API's own conditions name no pods, and some
//! people may read only the Machine.
//!
//! Each write makes Cluster API reconcile the Machine, and can conflict with the writes of that reconcile. So there are
//! as few as possible.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::records::{State, condition};
use offramp_kinds::{deletion_time, time};
use serde_json::json;

use super::clock::Retry;
use super::{Action, Removal};

/// A removal shows no condition until it has lasted this long, unless one of its blockers needs a person.
const WORTH_SHOWING_AFTER: Duration = Duration::from_secs(15);
/// How long the cache gets to show a write before it is sent again.
const REWRITE_AFTER: Duration = Duration::from_secs(15);
/// A condition holds nothing, so one that will not come off does not keep a removal from finishing.
const TRIES_TO_REMOVE: u32 = 5;

#[derive(Default)]
pub(super) struct ConditionWrites {
    last_sent: Option<Sent>,
    pub retry: Retry,
}

struct Sent {
    /// None if the write took the condition off.
    text: Option<Text>,
    uptime: Duration,
}

#[derive(Clone, PartialEq)]
struct Text {
    reason: String,
    message: String,
}

impl Removal {
    pub(super) fn next_condition_write(&mut self) -> Option<Action> {
        let is_too_soon = self.clock.uptime < self.machine_writes.condition.retry.due;
        // The condition follows the record. That also keeps it from delaying a patch that waits for a save.
        let awaits_record = !self.is_saved() && !self.record.has_failed();
        if is_too_soon || awaits_record || self.is_condition_current() {
            return None;
        }
        let text = self.wanted_condition();
        let since = self
            .status
            .steps
            .first()
            .map_or(self.clock.now, |step| step.start_time.0);
        let condition = text.as_ref().map(|text| {
            json!({
                "type": marks::CONDITION,
                "status": "True",
                "reason": text.reason,
                "message": text.message,
                "lastTransitionTime": Time(since),
            })
        });
        self.machine_writes.condition.last_sent = Some(Sent {
            text,
            uptime: self.clock.uptime,
        });
        Some(Action::WriteCondition(condition))
    }

    pub(super) fn condition_written(&mut self, result: Result<(), String>) {
        self.machine_writes.is_under_way = false;
        let retry = &mut self.machine_writes.condition.retry;
        match result {
            Ok(()) => retry.backoff.reset(),
            Err(_) => retry.failed(self.clock.uptime, self.jitter),
        }
    }

    /// Nothing more is to be done about the condition.
    pub(super) fn is_condition_settled(&self) -> bool {
        let writes = &self.machine_writes;
        let is_hopeless = writes.condition.retry.backoff.failures() >= TRIES_TO_REMOVE;
        !writes.is_under_way && (is_hopeless || self.is_condition_current())
    }

    fn is_condition_current(&self) -> bool {
        let is_hands_off = self.view.machine.is_none()
            || self.view.is_moving()
            || (self.view.in_other_shard && self.is_restricted())
            || self.spec.mode == Mode::Observe
            || matches!(self.state(), State::Paused | State::Finished);
        if is_hands_off {
            return true;
        }
        let writes = &self.machine_writes.condition;
        let wanted = self.wanted_condition();
        let Some(sent) = &writes.last_sent else {
            return self.shown_condition() == wanted;
        };
        if sent.text != wanted || writes.retry.backoff.failures() > 0 {
            return false;
        }
        self.shown_condition() == wanted || self.clock.uptime < sent.uptime + REWRITE_AFTER
    }

    fn shown_condition(&self) -> Option<Text> {
        let shown = self.view.machine()?.condition(marks::CONDITION)?;
        Some(Text {
            reason: shown.reason.clone(),
            message: shown.message.clone(),
        })
    }

    fn wanted_condition(&self) -> Option<Text> {
        let machine = self.view.machine()?;
        // The condition explains why the hook is on. A hook that is about to come off needs no explanation, unless
        // something keeps it on.
        let is_leaving = self.state() == State::CleanUp && self.status.blockers.is_empty();
        if !marks::has_hook(machine) || is_leaving {
            return None;
        }
        let started = self
            .status
            .steps
            .first()
            .map(|step| step.start_time.0)
            .or(deletion_time(machine));
        let has_lasted = started
            .is_some_and(|started| time::elapsed(started, self.clock.now) >= WORTH_SHOWING_AFTER);
        let is_worth_showing = machine.condition(marks::CONDITION).is_some()
            || self.machine_writes.condition.last_sent.is_some()
            || self
                .status
                .blockers
                .iter()
                .any(|blocker| !blocker.waiting_can_help)
            || has_lasted;
        is_worth_showing.then(|| Text {
            reason: self.status.stage().to_owned(),
            message: condition::write(&self.status),
        })
    }
}
