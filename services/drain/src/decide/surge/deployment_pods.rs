//! Counting a Deployment's pods on all Nodes: those of its ReplicaSets, and the isolated ones.
//!
//! Nothing says which new pod replaces which isolated one. So the isolated pods stand in one line, the same for
//! every drain, and each pod that becomes available lets the first in line go. Two drains therefore never count
//! on the same replacement.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp_disruption::deployment::replicas;
use offramp_disruption::pod;
use offramp_kinds::marks::surge::{self, Isolation};
use offramp_kinds::marks::withdrawal::is_withdrawn;
use offramp_kinds::{creation_time, deletion_time, is_deleting, time};

use super::wanted::deployment_key;
use super::{Hindrance, SurgeWait, not_yet, read_result};
use crate::decide::{Situation, granted_grace};

pub(super) struct DeploymentPods<'a> {
    pub deployment: &'a Arc<Deployment>,
    /// Its ReplicaSets' pods that are not on their way out, the newest first.
    pub own: Vec<&'a Arc<Pod>>,
    /// Its isolated pods that are not on their way out, in the order of their line: the earliest isolation first.
    pub isolated: Vec<(&'a Arc<Pod>, Isolation)>,
    /// Pods that are being deleted and still count against a quota, other than withdrawn ones.
    terminating: usize,
    now: Timestamp,
}

impl Situation<'_> {
    /// The pods come from another watch than `pod` does, so this waits until both show the same version of `pod`.
    pub(super) fn deployment_pods<'a>(
        &'a self,
        pod: &Pod,
        deployment: &'a Arc<Deployment>,
    ) -> Result<DeploymentPods<'a>, Hindrance> {
        let key = deployment_key(pod);
        let known = &self.observed.details.pods;
        let pods = read_result(key.as_ref().and_then(|key| known.get(key)))?;
        let is_same = |shown: &Arc<Pod>| {
            pod::uid(shown) == pod::uid(pod)
                && shown.metadata.resource_version == pod.metadata.resource_version
        };
        if !pods.iter().any(is_same) {
            return not_yet(SurgeWait::Reading(None));
        }
        let is_member = |it: &&Arc<Pod>| {
            deployment_key(it) == key && !pod::is_finished(it) && !is_withdrawn(it)
        };
        let (mut own, mut isolated, mut terminating) = (Vec::new(), Vec::new(), 0);
        for member in pods.iter().filter(is_member) {
            if is_deleting(&**member) {
                terminating += usize::from(counts_against_quota(member, self.now));
            } else if surge::is_isolated(member) {
                isolated.extend(Isolation::of(member).map(|mark| (member, mark)));
            } else {
                own.push(member);
            }
        }
        own.sort_by_key(|pod| std::cmp::Reverse(creation_time(&***pod)));
        isolated.sort_by_key(|(pod, mark)| (mark.time, pod.name_any()));
        Ok(DeploymentPods {
            deployment,
            own,
            isolated,
            terminating,
            now: self.now,
        })
    }

    /// The pods that may hold a quota's room only for now: how many of the Deployment's own are on their way out, and how
    /// many of other Deployments surge or have just done so.
    pub(super) fn users_of_quota(
        &self,
        pod: &Pod,
        pods: &DeploymentPods,
    ) -> Result<(usize, usize), Hindrance> {
        let key = deployment_key(pod);
        let Some(isolated) = key
            .as_ref()
            .and_then(|key| self.observed.details.isolated.get(key))
        else {
            return not_yet(SurgeWait::Reading(None));
        };
        let is_recent =
            |mark: Isolation| time::elapsed(mark.time, self.now) <= self.policy.surge.timeout;
        let (own, others): (Vec<_>, Vec<_>) = isolated
            .iter()
            .filter(|it| !pod::is_finished(it) && counts_against_quota(it, self.now))
            .partition(|it| deployment_key(it) == key);
        let withdrawn = own.iter().filter(|it| is_withdrawn(it));
        let surging = others
            .iter()
            .filter(|it| is_deleting(&****it) || Isolation::of(it).is_some_and(is_recent));
        Ok((pods.terminating + withdrawn.count(), surging.count()))
    }
}

pub(crate) fn ready_since(pod: &Pod) -> Option<Timestamp> {
    let ready = pod::condition(pod, "Ready").filter(|ready| ready.status == "True")?;
    Some(ready.last_transition_time.as_ref()?.0)
}

/// A quota stops counting a pod that is stuck one grace period after its deadline.
fn counts_against_quota(stopping: &Pod, now: Timestamp) -> bool {
    let overdue = deletion_time(stopping).map(|deadline| time::elapsed(deadline, now));
    overdue.unwrap_or_default() <= granted_grace(stopping)
}

impl<'a> DeploymentPods<'a> {
    pub(super) fn min_ready_time(&self) -> Duration {
        let spec = self.deployment.spec.as_ref();
        let seconds = spec.and_then(|spec| spec.min_ready_seconds).unwrap_or(0);
        Duration::from_secs(seconds.unsigned_abs().into())
    }

    pub(super) fn is_available(&self, pod: &Pod) -> bool {
        let ready_for = ready_since(pod).map(|since| time::elapsed(since, self.now));
        pod::is_ready(pod) && ready_for.unwrap_or_default() >= self.min_ready_time()
    }

    /// Returns the UIDs of the isolated pods that may leave, and how many pods serve once they have left. `counts`
    /// says which of the ReplicaSets' pods count as serving.
    ///
    /// It goes down the line. A pod may leave if that keeps its `keep_serving` pods serving, or the Deployment's
    /// replicas if those are fewer.
    pub(super) fn replaced(&self, counts: impl Fn(&Pod) -> bool) -> (Vec<&'a str>, usize) {
        let own = self.own.iter().filter(|pod| counts(pod)).count();
        let mut serving = own + self.serving_isolated().count();
        let mut replaced = Vec::new();
        for (pod, mark) in self.serving_isolated() {
            if serving > mark.keep_serving.min(replicas(self.deployment)) {
                serving -= 1;
                replaced.push(pod::uid(pod));
            }
        }
        (replaced, serving)
    }

    fn serving_isolated(&self) -> impl DoubleEndedIterator<Item = &(&'a Arc<Pod>, Isolation)> {
        self.isolated.iter().filter(|(pod, _)| pod::is_ready(pod))
    }

    /// How many Ready isolated pods stand behind `pod` in the line. If replacements are lacking, they are lacking for
    /// the last in line.
    pub(super) fn behind(&self, pod: &Pod) -> usize {
        let from_the_back = self.serving_isolated().rev();
        from_the_back
            .take_while(|(it, _)| pod::uid(it) != pod::uid(pod))
            .count()
    }

    pub(super) fn missing(&self) -> usize {
        replicas(self.deployment).saturating_sub(self.own.len())
    }

    /// How many Ready pods the ReplicaSets would delete if every isolated pod went back.
    pub(super) fn surplus(&self) -> usize {
        let own = self.own.iter().filter(|pod| pod::is_ready(pod)).count();
        (own + self.serving_isolated().count()).saturating_sub(replicas(self.deployment))
    }

    pub(super) fn starting(&self) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.own
            .iter()
            .copied()
            .filter(|pod| !self.is_available(pod))
    }

    pub(super) fn revision(&self) -> &str {
        self.deployment
            .annotations()
            .get(surge::REVISION)
            .map_or("", String::as_str)
    }
}

pub(super) fn creation_failure(deployment: &Deployment) -> Option<&str> {
    let conditions = deployment.status.as_ref()?.conditions.as_ref()?;
    let failure = conditions
        .iter()
        .find(|it| it.type_ == "ReplicaFailure" && it.status == "True")?;
    failure.message.as_deref().or(failure.reason.as_deref())
}

/// Completes "its replacement ...", in the words of the scheduler or the kubelet if they said any.
pub(crate) fn why_unavailable(replacement: Option<&Pod>) -> String {
    let Some(pod) = replacement else {
        return "has not been created yet".to_owned();
    };
    let name = pod.name_any();
    if let Some(scheduling) = pod::condition(pod, "PodScheduled").filter(|it| it.status == "False")
    {
        let words = scheduling
            .message
            .as_deref()
            .or(scheduling.reason.as_deref());
        return format!("{name} cannot be scheduled: {}", words.unwrap_or_default());
    }
    if pod::is_ready(pod) {
        return format!("{name} has not been Ready for minReadySeconds yet");
    }
    let status = pod.status.clone().unwrap_or_default();
    let containers = status
        .init_container_statuses
        .into_iter()
        .chain(status.container_statuses);
    let trouble = containers.flatten().find_map(|container| {
        let waiting = container.state.and_then(|state| state.waiting);
        let restarts = (container.restart_count > 0).then(|| "it keeps restarting".to_owned());
        let words = waiting
            .and_then(|waiting| waiting.message.or(waiting.reason))
            .or(restarts)?;
        Some(format!("container {}: {words}", container.name))
    });
    match trouble {
        Some(trouble) => format!("{name} is not Ready: {trouble}"),
        None => format!("{name} is not Ready yet"),
    }
}
