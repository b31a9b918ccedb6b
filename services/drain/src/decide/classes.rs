//! Which pods a drain evicts, waits for or leaves: Cluster API's filters, and what the request and the time add.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, core::SelectorExt};
use offramp_disruption::class::{self, Basis, Class};
use offramp_disruption::{pod, selector};
use offramp_kinds::capi::DrainBehavior;
use offramp_kinds::marks::surge::{HASH_LABEL, ISOLATED_HASH, Isolation};
use offramp_kinds::marks::withdrawal;
use offramp_kinds::{creation_time, deletion_time, is_deleting, reference, time};

use super::Situation;

/// On a lost Node no kubelet confirms a pod's end, so a terminating pod is skipped this long after its deadline.
const LOST_NODE_PATIENCE: Duration = Duration::from_secs(1);
/// A workload's pod may land on the Node again once by chance. If that happens twice, it counts as a loop.
const RETURNS_THAT_MAKE_A_LOOP: u32 = 2;
const PAUSE_IN_A_LOOP: Duration = Duration::from_secs(30);
/// The scheduler may not have seen the cordon this soon after the start.
const CORDON_RACE: Duration = Duration::from_secs(3);
/// A scheduler whose watch has broken sees the cordon only once it has listed the Nodes again.
const LONGEST_CORDON_RACE: Duration = Duration::from_secs(60);

pub(crate) type ClassifiedPod = (Arc<Pod>, Class);

impl Situation<'_> {
    pub(crate) fn classify_all(&self) -> Vec<ClassifiedPod> {
        let pods = self.observed.pods.iter();
        pods.map(|pod| (pod.clone(), self.classify(pod))).collect()
    }

    fn classify(&self, pod: &Pod) -> Class {
        if !self.is_selected(pod) {
            return Class::skip(Basis::NotSelected);
        }
        if self.is_long_terminating(pod) {
            return Class::skip(Basis::LongTerminating);
        }
        let class = class::classify(pod, &self.observed.surroundings);
        if self.is_stopped_last(pod, &class) {
            return Class::skip(Basis::StopLast);
        }
        if class.behavior != DrainBehavior::Drain {
            return class;
        }
        let only_its_object_remains =
            is_deleting(pod) && pod::is_finished_task(pod) && !pod.finalizers().is_empty();
        if only_its_object_remains {
            Class::skip(Basis::Finished)
        } else if self.is_left_as_returned(pod) {
            Class::skip(Basis::Returned)
        } else {
            class
        }
    }

    /// Whether the request's pod selector matches. A surge changes a pod's labels, so it is judged by those that it had
    /// before. It keeps its new `pod-template-hash` only if the selector is about isolated pods.
    fn is_selected(&self, pod: &Pod) -> bool {
        let selector = &self.policy.pod_selector;
        let is_about_isolated = || {
            selector::values_for(selector, HASH_LABEL).is_some_and(|it| it.contains(ISOLATED_HASH))
        };
        let Some(isolation) = Isolation::of(pod) else {
            return selector.matches(pod.labels());
        };
        let mut labels = withdrawal::labels_before(pod);
        if !is_about_isolated() {
            labels
                .to_mut()
                .insert(HASH_LABEL.to_owned(), isolation.hash);
        }
        selector.matches(&labels)
    }

    fn is_long_terminating(&self, pod: &Pod) -> bool {
        // Fencing exists to remove exactly the pods that an unreachable Node would otherwise keep.
        if self.is_fencing() && pod.metadata.deletion_grace_period_seconds != Some(0) {
            return false;
        }
        let patience = self
            .is_node_lost()
            .then_some(LOST_NODE_PATIENCE)
            .or(self.policy.skip_wait_for_delete);
        let overdue = deletion_time(pod).map(|deadline| time::elapsed(deadline, self.now));
        // Whole seconds, as Cluster API counts them, so that its own check agrees.
        overdue
            .zip(patience)
            .is_some_and(|(overdue, patience)| overdue.as_secs() > patience.as_secs())
    }

    fn is_left_as_returned(&self, pod: &Pod) -> bool {
        if is_deleting(pod) || self.is_fencing() || self.memory.arrival_time(pod).is_none() {
            return false;
        }
        // Any kind of DaemonSet puts its pod back by design.
        class::has_foreign_daemon_set(pod)
            || (self.policy.leave_returning_pods && self.returns_in_a_loop(pod).is_some())
    }

    /// How often the pod's workload has put a pod back, if that is often enough to be a loop.
    pub(super) fn returns_in_a_loop(&self, pod: &Pod) -> Option<u32> {
        let returns = *self.memory.returns.get(&self.returned_as(pod)?)?;
        // A pod that ignores the cordon will keep coming. Any other may be here only because the scheduler is late.
        let end_of_race = match pod::tolerates_cordon(pod) || pod::names_its_node(pod) {
            true => self.end_of_cordon_race(),
            false => time::later(self.memory.work_start, LONGEST_CORDON_RACE),
        };
        let is_past_race = self.arrival_time(pod)? > end_of_race;
        (is_past_race && returns >= RETURNS_THAT_MAKE_A_LOOP).then_some(returns)
    }

    pub(super) fn is_paused_in_a_loop(&self, pod: &Pod) -> bool {
        let is_new = |arrived| time::elapsed(arrived, self.now) < PAUSE_IN_A_LOOP;
        self.returns_in_a_loop(pod).is_some() && self.arrival_time(pod).is_some_and(is_new)
    }

    /// A pod that arrives after the cordon may have raced it, or may be put back at every eviction. So it waits a few
    /// seconds. By then the race is over, and the evictions of its workload's other pods are counted, so a loop shows
    /// before more pods are made.
    pub(super) fn has_just_raced_cordon(&self, pod: &Pod) -> bool {
        let is_new = |arrived| time::elapsed(arrived, self.now) <= CORDON_RACE;
        self.memory.arrival_time(pod).is_some_and(is_new) && self.returns_in_a_loop(pod).is_none()
    }

    /// If the pod came to the Node after the drain began, its key in `Memory::returns`: its workload, or else itself.
    pub(super) fn returned_as(&self, pod: &Pod) -> Option<String> {
        let arrived_late = self.memory.arrival_time(pod).is_some()
            || creation_time(pod)? > self.end_of_cordon_race();
        let owner = arrived_late.then(|| pod::workload(pod).unwrap_or_else(|| reference(pod)))?;
        Some(owner.to_string())
    }

    fn arrival_time(&self, pod: &Pod) -> Option<Timestamp> {
        self.memory.arrival_time(pod).or(creation_time(pod))
    }

    fn end_of_cordon_race(&self) -> Timestamp {
        time::later(self.memory.work_start, CORDON_RACE)
    }
}
