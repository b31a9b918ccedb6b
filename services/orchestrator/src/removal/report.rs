//! Showing a removal where people look: Events and metrics.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use offramp::{ObjectRef, text};
use offramp_kinds::capi;
use offramp_kinds::marks::Mode;
use offramp_kinds::records::{
    MachineRemovalSpec, Outcome, RemovalStatus, Step, StepRecord, StoredBlocker, condition,
};
use offramp_kinds::time;

use crate::Context;
use crate::metrics::{Counted, step_labels};

/// A wait that may clear by itself is worth an Event only after this long.
const NOTEWORTHY_WAIT: Duration = Duration::from_secs(300);
const MAX_BLOCKER_EVENTS: usize = 10;
/// Skips that an operator asked for, or that follow from what they did.
const EXPECTED: [&str; 10] = [
    "ClusterDeleting",
    "ClusterGone",
    "ControlPlaneDeleting",
    "NoControlPlane",
    "NoNode",
    "Excluded",
    "Released",
    "Moved",
    "NodeNotFound",
    "NodeUnreachable",
];

#[derive(Default)]
pub(super) struct Report {
    /// Reasons and what they were about, so that each becomes one Event.
    told: BTreeSet<(String, String)>,
    blocker_events: usize,
    gauges: Vec<Counted>,
}

impl Report {
    /// Whoever wrote the record has sent its Events.
    pub(super) fn resume(&mut self, status: &RemovalStatus) {
        self.told.extend(
            status
                .blockers
                .iter()
                .filter(|blocker| is_noteworthy(blocker))
                .map(topic),
        );
    }

    pub(super) fn saved(
        &mut self,
        context: &Context,
        spec: &MachineRemovalSpec,
        before: &RemovalStatus,
        after: &RemovalStatus,
    ) {
        self.measure(context, before, after);
        if spec.mode == Mode::Observe {
            return;
        }
        let about = || ObjectReference {
            api_version: Some(capi::API_VERSION.to_owned()),
            kind: Some("Machine".to_owned()),
            namespace: Some(spec.namespace.clone()),
            name: Some(spec.machine.clone()),
            uid: Some(spec.machine_uid.clone()),
            ..ObjectReference::default()
        };
        for step in after.steps.iter().filter(|step| {
            before
                .find(step.name)
                .is_none_or(|old| old.reason != step.reason)
        }) {
            if !step.reason.is_empty() && self.told.insert((step.reason.clone(), String::new())) {
                let note = format!("{:?}: {}", step.name, step.message);
                match EXPECTED.contains(&step.reason.as_str()) {
                    true => context.events.normal(about(), &step.reason, &note),
                    false => context.events.warning(about(), &step.reason, &note),
                }
            }
        }
        for method in after
            .forced
            .iter()
            .skip(before.forced.len())
            .map(|forced| &forced.method)
        {
            if self.told.insert((method.clone(), String::new())) {
                let pods: Vec<_> = after
                    .forced
                    .iter()
                    .filter(|it| it.method == *method)
                    .map(|it| ObjectRef::from(&it.pod))
                    .collect();
                context.events.warning(
                    about(),
                    method,
                    &format!(
                        "deleted without an eviction: {}",
                        text::capped_list(&pods, 5)
                    ),
                );
            }
        }
        for blocker in after
            .blockers
            .iter()
            .filter(|blocker| is_noteworthy(blocker))
        {
            if self.blocker_events < MAX_BLOCKER_EVENTS && self.told.insert(topic(blocker)) {
                self.blocker_events += 1;
                context
                    .events
                    .warning(about(), &blocker.reason, &condition::describe(blocker));
            }
        }
        if before.handover.is_none()
            && after.outcome(Step::Drain) == Some(Outcome::Done)
            && after.handover.is_some()
        {
            context.events.normal(
                about(),
                "Drained",
                &format!(
                    "offramp drained Node {}; trace {}",
                    after.node, after.trace_id
                ),
            );
        }
    }

    fn measure(&mut self, context: &Context, before: &RemovalStatus, after: &RemovalStatus) {
        let metrics = &context.metrics;
        for StepRecord {
            name,
            start_time,
            end_time,
            outcome,
            reason,
            ..
        } in &after.steps
        {
            if let (Some(outcome), Some(end), None) = (outcome, end_time, before.outcome(*name)) {
                let took = time::elapsed(start_time.0, end.0).as_secs_f64();
                metrics
                    .step_durations
                    .get_or_create(&vec![("step", format!("{name:?}"))])
                    .observe(took);
                metrics
                    .step_outcomes
                    .get_or_create(&step_labels(*name, *outcome, reason))
                    .inc();
            }
        }
        for forced in after.forced.iter().skip(before.forced.len()) {
            metrics
                .forced_pods
                .get_or_create(&vec![("method", forced.method.clone())])
                .inc();
        }
        let reasons: BTreeSet<_> = after
            .blockers
            .iter()
            .map(|blocker| (&blocker.reason, blocker.waiting_can_help))
            .collect();
        let blocked = reasons.into_iter().map(|(reason, passing)| {
            Counted::new(
                &metrics.blocked,
                vec![
                    ("reason", reason.clone()),
                    ("waiting_can_help", passing.to_string()),
                ],
            )
        });
        self.gauges = blocked
            .chain([Counted::new(
                &metrics.removals,
                vec![("step", format!("{:?}", after.step))],
            )])
            .collect();
    }
}

fn topic(blocker: &StoredBlocker) -> (String, String) {
    (
        blocker.reason.clone(),
        ObjectRef::from(blocker.owner.as_ref().unwrap_or(&blocker.object)).to_string(),
    )
}

fn is_noteworthy(blocker: &StoredBlocker) -> bool {
    let long = blocker
        .since
        .as_ref()
        .is_some_and(|since| time::elapsed(since.0, Timestamp::now()) >= NOTEWORTHY_WAIT);
    blocker.reason != "Paused" && (!blocker.waiting_can_help || long)
}
