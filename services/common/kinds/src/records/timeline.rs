//! A removal's timeline: when each step began, and how it ended.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Outcome, Reason, RemovalStatus, Step};

/// A typed reason, and the words for it.
pub type Why<'a> = (Reason, &'a str);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StepRecord {
    pub name: Step,
    pub start_time: MicroTime,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_time: Option<MicroTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    // The name of a `Reason`. It is text, so that a record with a later release's reason still opens.
    /// A typed reason for the outcome, such as ClusterUnreachable.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl RemovalStatus {
    pub fn find(&self, step: Step) -> Option<&StepRecord> {
        self.steps.iter().find(|record| record.name == step)
    }

    pub fn started(&self, step: Step) -> Option<Timestamp> {
        self.find(step).map(|record| record.start_time.0)
    }

    pub fn outcome(&self, step: Step) -> Option<Outcome> {
        self.find(step)?.outcome
    }

    /// The steps that have begun and not ended.
    pub fn open_steps(&self) -> Vec<Step> {
        let open = self.steps.iter().filter(|record| record.outcome.is_none());
        open.map(|record| record.name).collect()
    }

    /// Starts a step, unless it has started before.
    pub fn begin(&mut self, name: Step, now: Timestamp) {
        if self.find(name).is_some() {
            return;
        }
        self.steps.push(StepRecord {
            name,
            start_time: MicroTime(now),
            end_time: None,
            outcome: None,
            reason: String::new(),
            message: String::new(),
        });
        self.steps.sort_by_key(|record| record.name);
        self.step = self.step.max(name);
    }

    /// Ends a step. The first outcome stands.
    pub fn end(&mut self, name: Step, outcome: Outcome, now: Timestamp) {
        self.begin(name, now);
        if let Some(record) = self.open_step(name) {
            record.end_time = Some(MicroTime(now));
            record.outcome = Some(outcome);
        }
    }

    /// Ends a step, and says why. The first outcome stands.
    pub fn end_because(&mut self, name: Step, outcome: Outcome, why: Why, now: Timestamp) {
        self.begin(name, now);
        self.note(name, Some(why.0), why.1);
        self.end(name, outcome, now);
    }

    /// Ends the steps that are open as `Done`.
    pub fn end_open_steps(&mut self, now: Timestamp) {
        for step in self.open_steps() {
            self.end(step, Outcome::Done, now);
        }
    }

    /// Makes a step the current one. If it had ended it is open again, unless its time was used up.
    pub fn take_up(&mut self, name: Step, now: Timestamp) {
        self.begin(name, now);
        self.step = name;
        let may_reopen = |record: &&mut StepRecord| {
            record.name == name
                && record
                    .outcome
                    .is_some_and(|outcome| outcome != Outcome::TimedOut)
        };
        if let Some(record) = self.steps.iter_mut().find(may_reopen) {
            record.end_time = None;
            record.outcome = None;
            record.reason.clear();
            record.message.clear();
        }
    }

    /// Says something about a step that has not ended.
    pub fn note(&mut self, name: Step, reason: Option<Reason>, message: &str) {
        if let Some(record) = self.open_step(name) {
            record.reason = reason.map_or("", Reason::name).to_owned();
            record.message = offramp::text::printable(message);
        }
    }

    fn open_step(&mut self, name: Step) -> Option<&mut StepRecord> {
        self.steps
            .iter_mut()
            .find(|record| record.name == name && record.outcome.is_none())
    }
}
