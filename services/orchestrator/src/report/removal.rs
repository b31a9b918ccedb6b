//! A removal's Events, on its Machine, its share of the metrics, and the end of its trace.
//!
//! Each fact is reported once, by the process that first has it in the status. Only the Event for forced pods
//! is repeated after a restart.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use offramp::{BlockerReason, ObjectRef, text};
use offramp_kinds::marks::Mode;
use offramp_kinds::records::{
    EventReason, ForceMethod, ForcedPod, MachineRemovalSpec, Outcome, Reason, RemovalStatus, State,
    Step, StoredBlocker, SurgeOutcome, condition,
};
use offramp_kinds::time;

use super::cluster_metrics::step_labels;
use super::metrics::{Counted, label};
use super::{ClusterMetrics, Events, Metrics, capi_reference, trace};

/// A wait that may clear by itself is worth an Event only after this long.
const NOTEWORTHY_WAIT: Duration = Duration::from_secs(300);
/// Events are stored in the management cluster's etcd, so one removal may not flood it.
const MAX_BLOCKER_EVENTS: usize = 10;
const MAX_SURGE_EVENTS: usize = 5;

pub(crate) struct RemovalReport {
    events: Events,
    metrics: Arc<ClusterMetrics>,
    machine: ObjectReference,
    deleted: Timestamp,
    /// The status as it was last reported.
    before: RemovalStatus,
    was_opened: bool,
    /// Reasons and what they were about, so that each becomes one Event.
    sent: BTreeSet<(String, String)>,
    blocker_events: usize,
    surge_events: usize,
    gauges: Vec<Counted>,
    /// The time of the removal's last step, and the state and the blockers' reasons that have held since.
    last_step: Option<(Instant, State, BTreeSet<String>)>,
}

impl RemovalReport {
    pub(crate) fn new(
        events: &Events,
        metrics: &Metrics,
        spec: &MachineRemovalSpec,
        deleted: Timestamp,
    ) -> Self {
        Self {
            events: events.clone(),
            metrics: metrics.of(Some(&spec.cluster_ref())),
            machine: machine_reference(spec),
            deleted,
            before: RemovalStatus::default(),
            was_opened: false,
            sent: BTreeSet::new(),
            blocker_events: 0,
            surge_events: 0,
            gauges: Vec::new(),
            last_step: None,
        }
    }

    /// Call this after every step, whether or not it is saved.
    pub(crate) fn count_time(&mut self, status: &RemovalStatus) {
        let reasons = status.blockers.iter().map(|it| it.reason.clone()).collect();
        let this_step = (Instant::now(), status.state(), reasons);
        let Some((time, state, reasons)) = self.last_step.replace(this_step) else {
            return;
        };
        let seconds = time.elapsed().as_secs_f64();
        self.metrics
            .state_time
            .with(label("state", state))
            .inc_by(seconds);
        for reason in reasons {
            self.metrics
                .blocked_time
                .with(label("reason", reason))
                .inc_by(seconds);
        }
    }

    /// Call this whenever the record has been opened. What it holds the first time was reported by the process that
    /// wrote it, and is not reported again. What it holds later may be this process's own write, whose reply was lost,
    /// so that is still to be reported.
    pub(crate) fn opened(&mut self, status: Option<&RemovalStatus>) {
        if let Some(status) = status.filter(|_| !self.was_opened) {
            let blockers = status.blockers.iter().filter(|it| is_noteworthy(it));
            self.sent.extend(blockers.map(topic));
            self.before = status.clone();
        }
        self.was_opened = true;
    }

    pub(crate) fn update(&mut self, spec: &MachineRemovalSpec, status: &RemovalStatus) {
        let _in_step = trace::log_span(spec, status).entered();
        self.count_changes(status);
        self.set_gauges(status);
        if spec.mode == Mode::Manage {
            self.report_steps(status);
            self.report_forced_pods(status);
            self.report_surges(status);
            self.report_blockers(status);
        }
        if status.is_finished() && !self.before.is_finished() {
            trace::export(spec, status, self.deleted);
        }
        self.before.clone_from(status);
    }

    fn warn(&self, reason: &str, note: &str) {
        self.events.warning(self.machine.clone(), reason, note);
    }

    /// Notes that an Event with this reason and subject is being sent. Returns false if one was sent before.
    fn is_first(&mut self, reason: &str, subject: &str) -> bool {
        self.sent.insert((reason.to_owned(), subject.to_owned()))
    }

    fn report_steps(&mut self, status: &RemovalStatus) {
        for step in &status.steps {
            let before = self.before.find(step.name);
            if before.is_none_or(|before| before.reason != step.reason)
                && let Some(reason) = Reason::from_name(&step.reason)
                && self.is_first(reason.name(), "")
            {
                let send = if reason.is_expected() {
                    Events::normal
                } else {
                    Events::warning
                };
                let note = format!("{}: {}", step.name, step.message);
                send(&self.events, self.machine.clone(), reason.name(), &note);
            }
        }
        let is_handed_over = self.before.handover.is_none() && status.handover.is_some();
        if is_handed_over && status.outcome(Step::Drain) == Some(Outcome::Done) {
            let (node, trace, reason) = (&status.node, &status.trace_id, EventReason::Drained);
            let note = format!("offramp drained Node {node}; trace {trace}");
            self.events
                .normal(self.machine.clone(), reason.name(), &note);
        }
    }

    /// The process that recorded a pod may have been killed before its Event. Twice is better than never.
    fn report_forced_pods(&mut self, status: &RemovalStatus) {
        for method in ForceMethod::ALL {
            let what = match method {
                ForceMethod::BudgetOverridden | ForceMethod::Fenced => {
                    "deleted without an eviction"
                }
                ForceMethod::GraceCut => "given less than its grace period",
            };
            let forced = forced_pods(status).filter(|it| it.method == method.name());
            let pods: Vec<_> = forced.map(|it| ObjectRef::from(&it.pod)).collect();
            if !pods.is_empty() && self.is_first(method.name(), "") {
                let pods = text::capped_list(&pods, 5);
                self.warn(method.name(), &format!("{what}: {pods}"));
            }
        }
    }

    /// Pods of one workload mostly share their reason, so each reason is one Event.
    fn report_surges(&mut self, status: &RemovalStatus) {
        for surged in added(&status.surged, &self.before.surged) {
            let exposed = surged.withdrawal.as_ref().filter(|it| it.requests_may_fail);
            let (reason, what, why) = match (SurgeOutcome::from_name(&surged.outcome), exposed) {
                (Some(SurgeOutcome::Undone), _) => (
                    EventReason::SurgeUndone,
                    "is back in its ReplicaSet",
                    &surged.why,
                ),
                (Some(SurgeOutcome::Skipped), _) => (
                    EventReason::SurgeSkipped,
                    "was evicted with no surge",
                    &surged.why,
                ),
                (Some(SurgeOutcome::Replaced), Some(it)) => (
                    EventReason::RequestsMayFail,
                    "was evicted before the proxies could drop it",
                    &it.why,
                ),
                _ => continue,
            };
            if self.surge_events < MAX_SURGE_EVENTS && self.is_first(reason.name(), why) {
                self.surge_events += 1;
                let note = format!("{} {what}: {why}", ObjectRef::from(&surged.pod));
                self.warn(reason.name(), &note);
            }
        }
    }

    fn report_blockers(&mut self, status: &RemovalStatus) {
        for problem in added(&status.ignored_settings, &self.before.ignored_settings) {
            let note = format!("a setting is ignored: {problem}");
            self.warn(&BlockerReason::InvalidConfiguration.label(), &note);
        }
        for blocker in status.blockers.iter().filter(|it| is_noteworthy(it)) {
            let is_reported_above = status.ignored_settings.contains(&blocker.message);
            let has_room = self.blocker_events < MAX_BLOCKER_EVENTS;
            if !is_reported_above && has_room && self.sent.insert(topic(blocker)) {
                self.blocker_events += 1;
                self.warn(&blocker.reason, &condition::describe_briefly(blocker));
            }
        }
    }

    fn count_changes(&self, status: &RemovalStatus) {
        let Self {
            metrics, before, ..
        } = self;
        for step in &status.steps {
            if let (Some(outcome), Some(end), None) =
                (step.outcome, &step.end_time, before.outcome(step.name))
            {
                let took = time::elapsed(step.start_time.0, end.0).as_secs_f64();
                let name = label("step", step.name);
                metrics.step_durations.with(name).observe(took);
                let labels = step_labels(step.name, outcome, &step.reason);
                metrics.step_outcomes.with(labels).inc();
            }
        }
        for surged in added(&status.surged, &before.surged) {
            if surged.outcome != SurgeOutcome::Isolated.name() {
                metrics.surges.with(label("outcome", &surged.outcome)).inc();
            }
        }
        for forced in forced_pods(status) {
            if !forced_pods(before).any(|it| it.pod == forced.pod && it.method == forced.method) {
                metrics
                    .forced_pods
                    .with(label("method", &forced.method))
                    .inc();
            }
        }
    }

    fn set_gauges(&mut self, status: &RemovalStatus) {
        let metrics = &self.metrics;
        let mut gauges = vec![Counted::new(
            metrics.removals.with(label("step", status.step)),
            1,
        )];
        if status.state() == State::Queued {
            gauges.push(Counted::new(metrics.queued.with(Vec::new()), 1));
        }
        let blockers = status.blockers.iter();
        let kinds = blockers.map(|it| (&it.reason, it.waiting_can_help));
        for (reason, can_help) in BTreeSet::from_iter(kinds) {
            let labels = [label("reason", reason), label("waiting_can_help", can_help)];
            gauges.push(Counted::new(metrics.blocked.with(labels.concat()), 1));
        }
        self.gauges = gauges;
    }
}

fn added<'a, T: PartialEq>(now: &'a [T], before: &[T]) -> Vec<&'a T> {
    now.iter().filter(|it| !before.contains(it)).collect()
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
    capi_reference("Machine", &spec.namespace, &spec.machine, &spec.machine_uid)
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
    let since = blocker.since.as_ref();
    let lasted = since.map(|since| time::elapsed(since.0, Timestamp::now()));
    !blocker.waiting_can_help || lasted >= Some(NOTEWORTHY_WAIT)
}
