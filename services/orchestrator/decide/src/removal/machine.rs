//! Writing to the Machine: its annotations first, and then offramp's condition. Under a hook Cluster API's own
//! conditions name no pods, and some people may read only the Machine.
//!
//! Each write makes Cluster API reconcile the Machine, and can conflict with the writes of that reconcile. So there are
//! as few as possible.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use offramp::{Blocker, BlockerReason};
use offramp_kinds::marks::{self, Annotations, Mode, Pin};
use offramp_kinds::records::{RemovalStatus, State, condition};
use offramp_kinds::{deletion_time, is_deleting, kubectl, time};
use serde_json::json;

use super::{Action, Facts, PatchError};
use crate::Clock;
use crate::backoff::Retry;

/// A removal shows no condition until it has lasted this long, unless one of its blockers needs a person.
const WORTH_SHOWING_AFTER: Duration = Duration::from_secs(15);
/// How long the cache gets to show a condition before it is sent again.
const REWRITE_AFTER: Duration = Duration::from_secs(15);
/// A condition holds nothing, so one that will not come off does not keep a removal from finishing.
const TRIES_TO_REMOVE: u32 = 5;

#[derive(Default)]
pub(super) struct MachineWriter {
    is_under_way: bool,
    patch_retry: Retry,
    /// Why the last patch failed.
    patch_error: Option<PatchError>,
    condition_retry: Retry,
    /// The condition that was sent last, or None if that write took it off, and the uptime of the write.
    last_sent: Option<(Option<Condition>, Duration)>,
}

#[derive(PartialEq)]
struct Condition {
    reason: String,
    message: String,
}

impl MachineWriter {
    pub(super) fn timers(&self) -> [Duration; 2] {
        [self.patch_retry.due(), self.condition_retry.due()]
    }

    pub(super) fn patch(&mut self, changes: Annotations, facts: &Facts) -> Option<Action> {
        if self.is_under_way || facts.clock.uptime() < self.patch_retry.due() {
            return None;
        }
        self.is_under_way = true;
        // Cluster API writes to a deleting Machine so often that a busy cache never has its latest version, so most
        // patches are pinned only to the UID. The patch that swaps the hook for an exclusion is pinned to the version,
        // so that it cannot land after somebody has released the Machine.
        let is_swap = facts.view.has_hook() && changes.iter().any(|(_, value)| value.is_some());
        let pin = if is_swap { Pin::Version } else { Pin::Uid };
        Some(Action::PatchMachine(changes, pin))
    }

    pub(super) fn patched(&mut self, result: Result<(), PatchError>, clock: &Clock) {
        self.is_under_way = false;
        if let Err(error) = result {
            self.patch_error = Some(error);
            self.patch_retry.failed(clock);
        }
    }

    pub(super) fn blocker(&self, facts: &Facts) -> Option<Blocker> {
        let error = self
            .patch_error
            .as_ref()
            .filter(|_| facts.view.has_hook())?;
        let (what, or_else) = match facts.view.machine().is_some_and(is_deleting) {
            true => {
                let command = kubectl::remove_annotation(&facts.machine_ref(), marks::HOOK);
                (
                    "take its hook off",
                    format!(", or take the hook off yourself: {command}"),
                )
            }
            false => ("change its mark on the Machine", ".".to_owned()),
        };
        let message = format!("offramp cannot {what}: {}", error.message);
        let remedy = format!("Let the orchestrator patch the Machine{or_else}");
        let mut blocker =
            Blocker::lasting(BlockerReason::PatchRefused, facts.machine_ref(), message);
        blocker.waiting_can_help = !error.is_refusal;
        Some(blocker.with_remedy(remedy))
    }

    pub(super) fn write_condition(
        &mut self,
        facts: &Facts,
        status: &RemovalStatus,
    ) -> Option<Action> {
        let is_too_soon = facts.clock.uptime() < self.condition_retry.due();
        if self.is_under_way || is_too_soon || self.is_condition_current(facts, status) {
            return None;
        }
        let wanted = self.wanted_condition(facts, status);
        let since = status.steps.first().map(|step| step.start_time.0);
        let condition = wanted.as_ref().map(|wanted| {
            json!({
                "type": marks::CONDITION,
                "status": "True",
                "reason": wanted.reason,
                "message": wanted.message,
                "lastTransitionTime": Time(since.unwrap_or(facts.now())),
            })
        });
        self.is_under_way = true;
        self.last_sent = Some((wanted, facts.clock.uptime()));
        Some(Action::WriteCondition(condition))
    }

    pub(super) fn condition_written(&mut self, result: Result<(), String>, clock: &Clock) {
        self.is_under_way = false;
        match result {
            Ok(()) => self.condition_retry = Retry::default(),
            Err(_) => self.condition_retry.failed(clock),
        }
    }

    /// Nothing more is to be done about the condition.
    pub(super) fn is_done(&self, facts: &Facts, status: &RemovalStatus) -> bool {
        let is_hopeless = self.condition_retry.failures() >= TRIES_TO_REMOVE;
        !self.is_under_way && (is_hopeless || self.is_condition_current(facts, status))
    }

    fn is_condition_current(&self, facts: &Facts, status: &RemovalStatus) -> bool {
        let is_hands_off = facts.view.is_moving()
            || facts.spec.mode == Mode::Observe
            || matches!(status.state(), State::Paused | State::Finished);
        let Some(machine) = facts.view.machine().filter(|_| !is_hands_off) else {
            return true;
        };
        let shown = machine.condition(marks::CONDITION).map(|shown| Condition {
            reason: shown.reason.clone(),
            message: shown.message.clone(),
        });
        let wanted = self.wanted_condition(facts, status);
        match &self.last_sent {
            None => shown == wanted,
            Some((sent, _)) if *sent != wanted || self.condition_retry.failures() > 0 => false,
            Some((_, time)) => shown == wanted || facts.clock.uptime() < *time + REWRITE_AFTER,
        }
    }

    fn wanted_condition(&self, facts: &Facts, status: &RemovalStatus) -> Option<Condition> {
        // The condition explains why the hook is on. A hook that is about to come off needs no explanation, unless
        // something keeps it on.
        let is_leaving = match status.state() {
            State::CleanUp => status.blockers.is_empty(),
            State::TakingBack => !status.needs_person(),
            _ => false,
        };
        let machine = facts
            .view
            .machine()
            .filter(|it| marks::has_hook(it) && !is_leaving)?;
        let started = status.steps.first().map(|step| step.start_time.0);
        let started = started.or(deletion_time(machine)).unwrap_or(facts.now());
        let is_worth_showing = machine.condition(marks::CONDITION).is_some()
            || self.last_sent.is_some()
            || status.needs_person()
            || time::elapsed(started, facts.now()) >= WORTH_SHOWING_AFTER;
        is_worth_showing.then(|| Condition {
            reason: status.stage().to_owned(),
            message: condition::write(status),
        })
    }
}
