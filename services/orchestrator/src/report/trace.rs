//! The spans of a removal and of its steps. They are exported from the record when the removal ends, so they
//! are whole however many leaders it took.

use std::time::Duration;

use jiff::Timestamp;
use offramp::BlockerReason;
use offramp_kinds::records::{MachineRemovalSpec, RemovalStatus, State, Step};
use offramp_kinds::time;
use offramp_runtime::{LOGS_ONLY, RecordedSpan};
use tracing::Span;

/// The waits that no service sees, and so has no span for. Their spans are numbered after the steps'.
const OWN_WAITS: [(BlockerReason, &str); 5] = [
    (BlockerReason::Queued, "wait in the queue"),
    (BlockerReason::WindowClosed, "wait for the drain window"),
    (BlockerReason::Held, "held"),
    (BlockerReason::Paused, "paused"),
    (BlockerReason::Hook, "wait for a hook"),
];
const FIRST_WAIT_NUMBER: u8 = 100;

/// Starts a removal's trace, and returns the `traceparent` of its root.
pub(crate) fn begin(spec: &MachineRemovalSpec) -> String {
    let traceparent = RecordedSpan::new_root();
    // The root is exported only at the end. Until then, this span lets a search by tag find the trace.
    let begin = tracing::info_span!(
        parent: None, "removal", otel.name = "begin removal",
        offramp.cluster = %spec.cluster_ref(), offramp.machine = spec.machine,
    );
    offramp::trace::adopt(&begin, &traceparent);
    traceparent
}

/// Names the removal in log lines.
pub(crate) fn log_span(spec: &MachineRemovalSpec, status: &RemovalStatus) -> Span {
    tracing::info_span!(
        target: LOGS_ONLY, parent: None, "step", step = status.stage(),
        offramp.cluster = %spec.cluster_ref(), offramp.machine = spec.machine, trace_id = status.trace_id,
    )
}

/// The span that a call made now belongs under. None until the record has been read.
pub(crate) fn current_span(
    spec: &MachineRemovalSpec,
    status: &RemovalStatus,
) -> Option<RecordedSpan> {
    let root = RecordedSpan::root(&spec.traceparent)?;
    let is_in_step = status.find(status.step).is_some()
        && !matches!(status.state, Some(State::Queued | State::Settling));
    if is_in_step {
        Some(step_span(&root, status.step))
    } else {
        Some(root)
    }
}

fn step_span(root: &RecordedSpan, step: Step) -> RecordedSpan {
    // A removal that outlasts an upgrade must keep its spans' numbers, so a new step goes at the end.
    root.child(match step {
        Step::Pending => 0,
        Step::OtherHooks => 1,
        Step::Drain => 2,
        Step::VolumeWait => 3,
        Step::LoadBalancerWait => 4,
        Step::InstanceDeletion => 5,
        Step::NodeDeletion => 6,
        Step::Finished => 7,
        Step::TargetWait => 8,
        Step::DrainAhead => 9,
    })
}

pub(super) fn export(spec: &MachineRemovalSpec, status: &RemovalStatus, deleted: Timestamp) {
    let (Some(root), Some(end)) = (
        RecordedSpan::root(&spec.traceparent),
        &status.completion_time,
    ) else {
        return;
    };
    let subject = [
        ("offramp.cluster", spec.cluster_ref().to_string()),
        ("offramp.machine", spec.machine.clone()),
        ("offramp.node", status.node.clone()),
    ];
    let starts = status.steps.iter().map(|step| step.start_time.0);
    let start = starts.fold(deleted, Timestamp::min);
    root.export("remove Machine", start.into(), end.0.into(), &subject);

    for step in &status.steps {
        let outcome = step.outcome.map(|outcome| outcome.to_string());
        let ending = [
            ("offramp.outcome", outcome.unwrap_or_default()),
            ("offramp.reason", step.reason.clone()),
            ("offramp.message", step.message.clone()),
        ];
        step_span(&root, step.name).export(
            step.name.name(),
            step.start_time.0.into(),
            step.end_time.as_ref().unwrap_or(end).0.into(),
            &[&subject[..], &ending[..]].concat(),
        );
    }
    // A wait that was interrupted shows as one span of its whole length.
    for (wait, number) in status.waits.iter().zip(FIRST_WAIT_NUMBER..=u8::MAX) {
        let reason = BlockerReason::from_label(&wait.reason);
        let Some((_, name)) = OWN_WAITS.iter().find(|(own, _)| *own == reason) else {
            continue;
        };
        let start = wait.start_time.0;
        let end = time::later(start, Duration::from_secs(wait.seconds.into()));
        let object = [("offramp.object", wait.subject.name.clone())];
        root.child(number)
            .export(name, start.into(), end.into(), &object);
    }
}
