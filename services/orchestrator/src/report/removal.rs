//! A removal's Events, on its Machine, its share of the metrics, and the end of its trace.
//!
//! Each fact is reported once, by the process that first has it in the status. Only the Event for forced pods
//! is repeated after a restart.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use offramp::{BlockerReason, ObjectRef, text};
use offramp_kinds::marks::Mode;
use offramp_kinds::records::{
    EventReason, ForceMethod, ForcedPod, MachineRemovalSpec, Outcome, Reason, RemovalStatus, State,
    Step, StoredBlocker, SurgeOutcome, SurgedPod, condition,
};
use offramp_kinds::{capi, time};

use super::metrics::{Counted, step_labels};
use super::{Events, Metrics, trace};

/// A wait that may clear by itself is worth an Event only after this long.
const NOTEWORTHY_WAIT: Duration = Duration::from_secs(300);
const MAX_BLOCKER_EVENTS: usize = 10;
const MAX_SURGE_EVENTS: usize = 5;

#[derive(Default)]
pub(crate) struct RemovalReport {
    /// The status as it was last reported.
    before: RemovalStatus,
    /// Reasons and what they were about, so that each becomes one Event.
    sent: BTreeSet<(String, String)>,
    was_opened: bool,
    blocker_events: usize,
    surge_events: usize,
    gauges: Vec<Counted>,
    deleted: Timestamp,
    last_step: Option<LastStep>,
}

/// What has held since the removal's last step.
struct LastStep {
    time: Instant,
    state: State,
    blocker_reasons: BTreeSet<String>,
}

impl RemovalReport {
    pub(crate) fn new(deleted: Timestamp) -> Self {
        Self {
            deleted,
            ..Self::default()
        }
    }

    /// Call this after every step, whether or not it is saved.
    pub(crate) fn count_time(&mut self, metrics: &Metrics, status: &RemovalStatus) {
        let this_step = LastStep {
            time: Instant::now(),
            state: status.state.unwrap_or_default(),
            blocker_reasons: status.blockers.iter().map(|it| it.reason.clone()).collect(),
        };
        let Some(last) = self.last_step.replace(this_step) else {
            return;
        };
        let seconds = last.time.elapsed().as_secs_f64();
        let state = vec![("state", last.state.to_string())];
        metrics.state_time.get_or_create(&state).inc_by(seconds);
        for reason in last.blocker_reasons {
            let reason = vec![("reason", reason)];
            metrics.blocked_time.get_or_create(&reason).inc_by(seconds);
        }
    }

    /// Call this whenever the record has been opened. What it holds the first time was reported by the process that
    /// wrote it, and is not reported again. What it holds later may be this process's own write, whose reply was lost,
    /// so that is still to be reported.
    pub(crate) fn opened(&mut self, status: Option<&RemovalStatus>) {
        if self.was_opened {
            return;
        }
        self.was_opened = true;
        let Some(status) = status else {
            return;
        };
        let blockers = status
            .blockers
            .iter()
            .filter(|blocker| is_noteworthy(blocker));
        self.sent.extend(blockers.map(topic));
        self.before = status.clone();
    }

    pub(crate) fn update(
        &mut self,
        events: &Events,
        metrics: &Metrics,
        spec: &MachineRemovalSpec,
        status: &RemovalStatus,
    ) {
        self.count_changes(metrics, status);
        self.set_gauges(metrics, status);
        if spec.mode == Mode::Manage {
            let machine = machine_reference(spec);
            self.report_steps(events, &machine, status);
            self.report_forced_pods(events, &machine, status);
            self.report_surges(events, &machine, status);
            self.report_blockers(events, &machine, status);
        }
        if status.is_finished() && !self.before.is_finished() {
            trace::export(spec, status, self.deleted);
        }
        self.before.clone_from(status);
    }

    /// Notes that an Event with this reason is being sent. Returns false if one was sent before.
    fn claim_event(&mut self, reason: &str) -> bool {
        self.sent.insert((reason.to_owned(), String::new()))
    }

    fn report_steps(&mut self, events: &Events, machine: &ObjectReference, status: &RemovalStatus) {
        for step in &status.steps {
            let Some(reason) = Reason::from_name(&step.reason) else {
                continue;
            };
            let is_known = self
                .before
                .find(step.name)
                .is_some_and(|old| old.reason == step.reason);
            if is_known || !self.claim_event(reason.name()) {
                continue;
            }
            let note = format!("{}: {}", step.name, step.message);
            if reason.is_expected() {
                events.normal(machine.clone(), reason.name(), &note);
            } else {
                events.warning(machine.clone(), reason.name(), &note);
            }
        }
        let is_handed_over = self.before.handover.is_none() && status.handover.is_some();
        if is_handed_over && status.outcome(Step::Drain) == Some(Outcome::Done) {
            let note = format!(
                "offramp drained Node {}; trace {}",
                status.node, status.trace_id
            );
            events.normal(machine.clone(), EventReason::Drained.name(), &note);
        }
    }

    fn report_forced_pods(
        &mut self,
        events: &Events,
        machine: &ObjectReference,
        status: &RemovalStatus,
    ) {
        // The process that recorded a pod may have been killed before its Event. Twice is better than never.
        let forced: Vec<_> = forced_pods(status).collect();
        for method in ForceMethod::ALL {
            let what = match method {
                ForceMethod::BudgetOverridden | ForceMethod::Fenced => {
                    "deleted without an eviction"
                }
                ForceMethod::GraceCut => "given less than its grace period",
            };
            let method = method.name();
            let by_method = forced.iter().filter(|forced| forced.method == method);
            let pods: Vec<_> = by_method
                .map(|forced| ObjectRef::from(&forced.pod))
                .collect();
            if !pods.is_empty() && self.claim_event(method) {
                let note = format!("{what}: {}", text::capped_list(&pods, 5));
                events.warning(machine.clone(), method, &note);
            }
        }
    }

    /// Pods of one workload mostly share their reason, so each reason is one Event.
    fn report_surges(
        &mut self,
        events: &Events,
        machine: &ObjectReference,
        status: &RemovalStatus,
    ) {
        for surged in self.changed_surges(status) {
            let (reason, what) = match SurgeOutcome::from_name(&surged.outcome) {
                Some(SurgeOutcome::Undone) => {
                    (EventReason::SurgeUndone, "is back in its ReplicaSet")
                }
                Some(SurgeOutcome::Skipped) => {
                    (EventReason::SurgeSkipped, "was evicted with no surge")
                }
                _ => continue,
            };
            if self.surge_events < MAX_SURGE_EVENTS
                && self.sent.insert((reason.to_string(), surged.why.clone()))
            {
                self.surge_events += 1;
                let note = format!("{} {what}: {}", ObjectRef::from(&surged.pod), surged.why);
                events.warning(machine.clone(), reason.name(), &note);
            }
        }
    }

    fn changed_surges<'a>(&self, status: &'a RemovalStatus) -> Vec<&'a SurgedPod> {
        let is_known = |surged: &SurgedPod| self.before.surged.contains(surged);
        status
            .surged
            .iter()
            .filter(|surged| !is_known(surged))
            .collect()
    }

    fn report_blockers(
        &mut self,
        events: &Events,
        machine: &ObjectReference,
        status: &RemovalStatus,
    ) {
        for problem in &status.ignored_settings {
            if !self.before.ignored_settings.contains(problem) {
                let note = format!("a setting is ignored: {problem}");
                events.warning(
                    machine.clone(),
                    &BlockerReason::InvalidConfiguration.label(),
                    &note,
                );
            }
        }
        for blocker in status
            .blockers
            .iter()
            .filter(|blocker| is_noteworthy(blocker))
        {
            let is_reported_above = status.ignored_settings.contains(&blocker.message);
            if !is_reported_above
                && self.blocker_events < MAX_BLOCKER_EVENTS
                && self.sent.insert(topic(blocker))
            {
                self.blocker_events += 1;
                events.warning(
                    machine.clone(),
                    &blocker.reason,
                    &condition::describe(blocker),
                );
            }
        }
    }

    fn newly_forced<'a>(&self, status: &'a RemovalStatus) -> Vec<&'a ForcedPod> {
        let is_known = |pod: &ForcedPod| {
            forced_pods(&self.before)
                .any(|known| known.pod == pod.pod && known.method == pod.method)
        };
        forced_pods(status).filter(|pod| !is_known(pod)).collect()
    }

    fn count_changes(&self, metrics: &Metrics, status: &RemovalStatus) {
        for step in &status.steps {
            let (Some(outcome), Some(end)) = (step.outcome, &step.end_time) else {
                continue;
            };
            if self.before.outcome(step.name).is_some() {
                continue;
            }
            let took = time::elapsed(step.start_time.0, end.0).as_secs_f64();
            metrics
                .step_durations
                .get_or_create(&vec![("step", step.name.to_string())])
                .observe(took);
            metrics
                .step_outcomes
                .get_or_create(&step_labels(step.name, outcome, &step.reason))
                .inc();
        }
        let changed = self.changed_surges(status).into_iter();
        for ended in changed.filter(|surged| surged.outcome != SurgeOutcome::Isolated.name()) {
            metrics
                .surges
                .get_or_create(&vec![("outcome", ended.outcome.clone())])
                .inc();
        }
        for forced in self.newly_forced(status) {
            metrics
                .forced_pods
                .get_or_create(&vec![("method", forced.method.clone())])
                .inc();
        }
    }

    fn set_gauges(&mut self, metrics: &Metrics, status: &RemovalStatus) {
        let mut gauges = vec![Counted::new(
            &metrics.removals,
            vec![("step", status.step.to_string())],
        )];
        if status.state == Some(State::Queued) {
            gauges.push(Counted::new(&metrics.queued, Vec::new()));
        }
        let reasons: BTreeSet<_> = status
            .blockers
            .iter()
            .map(|blocker| (&blocker.reason, blocker.waiting_can_help))
            .collect();
        for (reason, waiting_can_help) in reasons {
            let labels = vec![
                ("reason", reason.clone()),
                ("waiting_can_help", waiting_can_help.to_string()),
            ];
            gauges.push(Counted::new(&metrics.blocked, labels));
        }
        self.gauges = gauges;
    }
}

/// A pod that is still unconfirmed when the drain ends will never be confirmed, and counts as forced.
fn forced_pods(status: &RemovalStatus) -> impl Iterator<Item = &ForcedPod> {
    let is_over = status.handover.is_some() || status.is_finished();
    status
        .forced
        .iter()
        .filter(move |forced| is_over || !forced.unconfirmed)
}

pub(crate) fn machine_reference(spec: &MachineRemovalSpec) -> ObjectReference {
    ObjectReference {
        api_version: Some(capi::API_VERSION.to_owned()),
        kind: Some("Machine".to_owned()),
        namespace: Some(spec.namespace.clone()),
        name: Some(spec.machine.clone()),
        uid: Some(spec.machine_uid.clone()),
        ..ObjectReference::default()
    }
}

/// A blocker's reason and its subject, which is the object's owner if it has one. Each topic gets one Event.
fn topic(blocker: &StoredBlocker) -> (String, String) {
    let subject = ObjectRef::from(blocker.owner.as_ref().unwrap_or(&blocker.object));
    (blocker.reason.clone(), subject.to_string())
}

fn is_noteworthy(blocker: &StoredBlocker) -> bool {
    // These waits were asked for.
    let reason = BlockerReason::from_label(&blocker.reason);
    if reason == BlockerReason::Paused || reason.is_deliberate_wait() {
        return false;
    }
    let has_lasted = blocker
        .since
        .as_ref()
        .is_some_and(|since| time::elapsed(since.0, Timestamp::now()) >= NOTEWORTHY_WAIT);
    !blocker.waiting_can_help || has_lasted
}
