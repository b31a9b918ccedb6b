//! DaemonSets' pods that need to flush, such as a log agent's. Each is evicted once nothing else is left to wait for.
//!
//! A DaemonSet puts its pod back at once, unless a taint forbids that. Only a Node that is being removed gets the taint,
//! because `kubectl uncordon` would not take it off. A pod that comes back has nothing to flush, and is left.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp_disruption::class::{self, Basis, Class};
use offramp_disruption::pod;
use offramp_kinds::capi::DrainBehavior;
use offramp_kinds::node::{NodeExt, closing_taint};
use offramp_kinds::{is_deleting, is_true, marks, reference};

use super::classes::ClassifiedPod;
use super::deadline::Deadlines;
use super::{Decision, Memory, NodeChange, PodRemoval, Situation};

pub(super) fn asks_to_stop_last(pod: &Pod) -> bool {
    is_true(pod, marks::STOP_LAST) && class::daemon_set(pod).is_some()
}

/// The key in `Memory::returns` that shows that the DaemonSet's pod has been stopped.
fn key(pod: &Pod) -> Option<String> {
    pod::workload(pod).map(|it| it.to_string())
}

impl Memory {
    /// Whether this pod has been stopped, or an earlier one of its DaemonSet.
    pub(crate) fn has_stopped_last(&self, pod: &Pod) -> bool {
        asks_to_stop_last(pod) && key(pod).is_some_and(|key| self.returns.contains_key(&key))
    }
}

/// For a preview: why the pod's annotation has no effect, if it cannot be understood.
pub(super) fn misspelt_stop_last(pod: &Pod) -> Option<String> {
    let text = pod.annotations().get(marks::STOP_LAST)?;
    marks::parse_switch(text)
        .err()
        .map(|problem| format!("{}: {problem}", marks::STOP_LAST))
}

impl Situation<'_> {
    /// `class` is the pod's by Cluster API's filters. They drain a DaemonSet's pod that has finished, as a stopped one has.
    pub(super) fn is_stopped_last(&self, pod: &Pod, class: &Class) -> bool {
        let is_whole_drain =
            self.policy.pod_selector.selects_all() && !self.policy.surge.is_ruled_out;
        let is_first = class.basis == Basis::DaemonSet && !self.memory.has_stopped_last(pod);
        asks_to_stop_last(pod)
            && is_whole_drain
            && !self.is_node_lost()
            && (is_first || is_deleting(pod) || self.is_being_removed(pod))
    }

    /// Adds to a decision that would otherwise end the drain.
    pub(super) fn stop_last(&self, classified: &[ClassifiedPod], decision: &mut Decision) {
        if self.policy.postpones_stop_last || self.gives_up() || self.is_fencing() {
            return;
        }
        let mut due = Vec::new();
        for (pod, class) in classified.iter().filter(|it| it.1.basis == Basis::StopLast) {
            // No other drainer asks the budget of a DaemonSet's pod, so one that never allows must not hold the Node for ever.
            if self.is_held_for_good(pod) && !self.is_being_removed(pod) {
                decision.pods_left.push(reference(&**pod));
            } else {
                due.push((
                    pod.clone(),
                    Class {
                        behavior: DrainBehavior::Drain,
                        ..class.clone()
                    },
                ));
            }
        }
        let taint = closing_taint();
        let would_keep_a_pod_away = due.iter().any(|(pod, _)| !pod::tolerates(pod, &taint));
        let is_refused = self.memory.refused_change == Some(NodeChange::Close);
        if would_keep_a_pod_away
            && self.policy.is_removal()
            && !self.observed.node.has_taint(&taint)
            && !is_refused
        {
            decision.node_change = Some(NodeChange::Close);
        }
        let deadlines = Deadlines::new(self, &Vec::from_iter(&due));
        for entry @ (pod, _) in &due {
            let (removal, wait) = self.drain(entry, &deadlines);
            let removal = removal.filter(|it| decision.node_change.is_none() && self.may_send(it));
            decision.removals.extend(removal.map(|it| PodRemoval {
                returned_as: key(pod),
                ..it
            }));
            decision
                .stopped_last
                .extend(key(pod).filter(|_| is_deleting(&**pod)));
            decision.waits.push((pod.clone(), wait));
        }
        self.keep_within_budgets(&mut decision.removals);
        decision.is_stopping_last = !due.is_empty();
    }
}
