//! A NodeMaintenance's Events, its share of the metrics, and the trace of each of its Nodes.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use offramp::drain::v1::{Hold, HoldStage, RemovalMethod, SurgeState};
use offramp::{BlockerReason, text, trace};
use offramp_decide::maintenance::News;
use offramp_kinds::records::{
    EventReason, ForceMethod, MaintenancePhase, MaintenanceStatus, NodeMaintenance, Reason,
    condition,
};
use offramp_kinds::{kubectl, time};
use offramp_runtime::RecordedSpan;

use super::metrics::{Counted, label};
use super::{ClusterMetrics, Events, Metrics};

pub(crate) struct MaintenanceReport {
    events: Events,
    metrics: Arc<ClusterMetrics>,
    object: ObjectReference,
    /// For spans.
    attributes: Vec<(&'static str, String)>,
    phase: MaintenancePhase,
    /// The blockers that need a person, by reason and subject, so that each becomes one Event.
    reported: BTreeSet<(String, String)>,
    gauges: Vec<Counted>,
}

impl MaintenanceReport {
    pub(crate) fn new(events: &Events, metrics: &Metrics, object: &NodeMaintenance) -> Self {
        let cluster = object
            .cluster_ref()
            .map(|it| it.to_string())
            .unwrap_or_default();
        Self {
            events: events.clone(),
            metrics: metrics.of(object.cluster_ref().as_ref()),
            object: object.object_ref(&()),
            attributes: vec![
                ("offramp.cluster", cluster),
                ("offramp.maintenance", object.request_name()),
            ],
            phase: object.phase(),
            reported: BTreeSet::new(),
            gauges: Vec::new(),
        }
    }

    pub(crate) fn stand_by(&mut self) {
        self.gauges.clear();
    }

    pub(crate) fn lost_cluster(&self, request: &str) {
        let restore = kubectl::command(&["offramp", "restore", "--name", request]);
        let note = format!(
            "the Cluster is gone or is being deleted. If it has only moved, run this against its own API: {restore}"
        );
        self.events
            .warning(self.object.clone(), Reason::ClusterGone.name(), &note);
    }

    pub(crate) fn update(&mut self, news: Vec<News>, status: &MaintenanceStatus) {
        news.into_iter().for_each(|it| self.report(it));
        if std::mem::replace(&mut self.phase, status.phase) != status.phase
            && status.phase == MaintenancePhase::Complete
        {
            let note = format!(
                "{} done, and {} skipped",
                text::count(status.done as usize, "Node"),
                status.skipped
            );
            self.events.normal(
                self.object.clone(),
                EventReason::MaintenanceComplete.name(),
                &note,
            );
        }
        let mut standing = BTreeSet::new();
        for blocker in status.blockers.iter().filter(|it| !it.waiting_can_help) {
            let reason = BlockerReason::from_label(&blocker.reason);
            let topic = (
                blocker.reason.clone(),
                blocker
                    .owner
                    .as_ref()
                    .unwrap_or(&blocker.object)
                    .name
                    .clone(),
            );
            let is_asked_for = reason == BlockerReason::Paused || reason.is_deliberate_wait();
            if !is_asked_for && standing.insert(topic.clone()) && !self.reported.contains(&topic) {
                self.events.warning(
                    self.object.clone(),
                    &blocker.reason,
                    &condition::describe_briefly(blocker),
                );
            }
        }
        self.reported = standing;

        let kinds = BTreeSet::from_iter(
            status
                .blockers
                .iter()
                .map(|it| (&it.reason, it.waiting_can_help)),
        );
        let blocked = kinds.into_iter().map(|(reason, can_help)| {
            [label("reason", reason), label("waiting_can_help", can_help)].concat()
        });
        let mut gauges = Vec::from_iter(
            blocked.map(|labels| Counted::new(self.metrics.blocked_maintenances.with(labels), 1)),
        );
        for (state, count) in [("waiting", status.waiting), ("out", status.out)]
            .into_iter()
            .filter(|_| !status.phase.is_final())
        {
            gauges.push(Counted::new(
                self.metrics.maintenance_nodes.with(label("state", state)),
                count.into(),
            ));
        }
        self.gauges = gauges;
    }

    fn report(&self, news: News) {
        let warn =
            |reason: &str, note: String| self.events.warning(self.object.clone(), reason, &note);
        match news {
            News::Stage {
                node,
                before,
                after,
            } => {
                self.export_spans(&node, &before, &after);
                self.report_stage(&node, &before, &after);
            }
            News::CommandHangs { .. } => {}
            News::Forcing { node, pod } => {
                let method = if pod.method() == RemovalMethod::GraceCut {
                    ForceMethod::GraceCut
                } else {
                    ForceMethod::Fenced
                };
                self.metrics.forced_pods.with(label("method", method)).inc();
                warn(
                    method.name(),
                    format!(
                        "{} loses its grace period, because Node {node} is down",
                        pod.pod.unwrap_or_default()
                    ),
                );
            }
            News::Exposed { node, pod } => {
                let (reason, why) = match pod.state() {
                    SurgeState::Undone => (EventReason::SurgeUndone, pod.why),
                    SurgeState::Skipped => (EventReason::SurgeSkipped, pod.why),
                    _ => (
                        EventReason::RequestsMayFail,
                        pod.withdrawal.unwrap_or_default().why,
                    ),
                };
                warn(
                    reason.name(),
                    format!("{} on Node {node}: {why}", pod.pod.unwrap_or_default()),
                );
            }
        }
    }

    fn report_stage(&self, node: &str, before: &Hold, after: &Hold) {
        let normal = |reason: EventReason, note: String| {
            self.events
                .normal(self.object.clone(), reason.name(), &note)
        };
        let count = |outcome| {
            self.metrics
                .maintained_nodes
                .with(label("outcome", outcome))
                .inc()
        };
        match (before.stage(), after.stage()) {
            (HoldStage::Claimed, HoldStage::Draining) => {
                let trace = trace::trace_id(&after.traceparent).unwrap_or_default();
                normal(
                    EventReason::NodeOut,
                    format!("Node {node} is cordoned, and drains; trace {trace}"),
                );
            }
            (_, HoldStage::Drained) => {
                normal(EventReason::Drained, format!("Node {node} is drained"))
            }
            (_, HoldStage::Done) if after.skipped => {
                count("skipped");
                let note = format!(
                    "Node {node} was given back, or began to be removed, before its maintenance"
                );
                self.events
                    .warning(self.object.clone(), EventReason::NodeSkipped.name(), &note);
            }
            (_, HoldStage::Done) => {
                count("done");
                normal(
                    EventReason::NodeBack,
                    format!("Node {node} is back, and the moved pods are Ready"),
                );
            }
            _ => {}
        }
    }

    /// The holds have the times, so a trace is whole however many leaders it took.
    fn export_spans(&self, node: &str, before: &Hold, after: &Hold) {
        let Some(root) =
            RecordedSpan::root(&before.traceparent).filter(|_| before.stage().is_active())
        else {
            return;
        };
        let end = after
            .stage_time
            .and_then(time::from_proto)
            .unwrap_or_else(Timestamp::now);
        let attributes = [&self.attributes[..], &[("offramp.node", node.to_owned())]].concat();
        let export = |span: &RecordedSpan, name, start: Option<offramp::Timestamp>| {
            span.export(
                name,
                start.and_then(time::from_proto).unwrap_or(end).into(),
                end.into(),
                &attributes,
            );
        };
        let (number, name) = match before.stage() {
            HoldStage::Draining => (0, "Draining"),
            HoldStage::Emptied => (1, "Emptied"),
            HoldStage::Settling => (3, "Settling"),
            _ => (2, "Drained"),
        };
        export(&root.child(number), name, before.stage_time);
        if !after.stage().is_active() {
            export(&root, "maintain Node", before.start_time);
        }
    }
}
