//! A pod as the drain of its Node would treat it.

use std::borrow::Cow;
use std::collections::BTreeSet;

use kube::core::SelectorExt;
use offramp::drain::v1::SurgeMode;
use offramp_disruption::class::{self, Basis, Class};
use offramp_disruption::eligibility::{Candidate, NOT_A_DEPLOYMENT, selects_on_hash};
use offramp_kinds::capi::DrainBehavior;
use offramp_kinds::marks::surge::{HASH_LABEL, ISOLATED_HASH};

use super::{DrainStyle, Model, find_node};
use crate::snapshot::{Health, Identity, Node, Pod, Snapshot, Volume};
use crate::{NodeId, PodId};

pub(crate) struct ModelPod<'a> {
    /// What the snapshot holds of the pod.
    pub trimmed: &'a Pod,
    /// The Node that it is on in the snapshot.
    pub home: Option<NodeId>,
    /// Whether the drain evicts it, waits for it or skips it, and in which order.
    pub class: Class,
    /// Its Node goes without a drain.
    pub goes_undrained: bool,
    /// The drain ends although the pod's replacement comes back to the Node.
    pub is_left_if_it_returns: bool,
    /// The pod that its StatefulSet waits for before it makes this one.
    pub predecessor: Option<PodId>,
    /// Its Deployment's own surge mode, or else its Node's. None if offramp does not drain the Node.
    pub surge: Option<SurgeMode>,
    pub volumes: Vec<&'a Volume>,
}

impl<'a> ModelPod<'a> {
    pub(super) fn new(
        snapshot: &'a Snapshot,
        trimmed: &'a Pod,
        home: Option<NodeId>,
        style: &DrainStyle,
    ) -> Self {
        let Identity { namespace, labels } = &snapshot.identities[trimmed.identity];
        let class = if trimmed.belongs_to_node {
            Class::skip(Basis::DaemonSet)
        } else if !style.pod_selector.matches(labels) {
            Class::skip(Basis::NotSelected)
        } else {
            class::classify_by_labels(
                labels,
                snapshot.namespace_labels.get(namespace),
                &style.rules,
            )
        };
        let workload = trimmed.owner.map(|owner| &snapshot.owners[owner].workload);
        let own_mode = || snapshot.deployments.get(workload?)?.mode;
        let volume = |claim: &String| snapshot.volumes.get(&(namespace.clone(), claim.clone()));
        let surge = match style.surge {
            Some(mode) if !style.goes_undrained => Some(own_mode().unwrap_or(mode)),
            _ => None,
        };
        Self {
            trimmed,
            home,
            class,
            goes_undrained: style.goes_undrained,
            is_left_if_it_returns: style.leaves_returning_pods,
            predecessor: None,
            surge,
            volumes: trimmed.claims.iter().filter_map(volume).collect(),
        }
    }
}

/// The snapshot's pods, sorted by namespace and name. A pod that has finished or is stuck terminating is left out
/// unless the drain of its Node could wait for it. `finished` gets the Node and identity of those that are only evicted.
pub(super) fn model_pods<'a>(
    snapshot: &'a Snapshot,
    nodes: &[Cow<Node>],
    styles: &[DrainStyle],
    finished: &mut BTreeSet<(NodeId, usize)>,
) -> Vec<ModelPod<'a>> {
    let unscheduled = DrainStyle::default();
    let mut sorted: Vec<&Pod> = snapshot.pods.iter().collect();
    sorted.sort_by_key(|pod| (&snapshot.identities[pod.identity].namespace, &pod.name));
    let mut pods = Vec::with_capacity(sorted.len());
    for pod in sorted {
        let home = find_node(nodes, &pod.node);
        let style = home.map_or(&unscheduled, |home| &styles[home]);
        let model_pod = ModelPod::new(snapshot, pod, home, style);
        let is_reachable = home.is_some_and(|home| !nodes[home].is_unreachable);
        // Cluster API waits until the object of a finished pod is gone, and offramp does not. Only offramp's drains
        // have a surge mode, so its absence tells the two apart.
        let is_drained_by_cluster_api = style.surge.is_none();
        let matters = match pod.health {
            Health::StuckTerminating => {
                is_reachable && (pod.runs_for_ever || is_drained_by_cluster_api)
            }
            Health::Finished => {
                is_drained_by_cluster_api
                    && model_pod.class.behavior == DrainBehavior::WaitCompleted
            }
            Health::Healthy | Health::Unready | Health::Unschedulable => true,
        };
        if matters {
            pods.push(model_pod);
        } else if pod.health == Health::Finished
            && model_pod.class.behavior == DrainBehavior::Drain
            && !style.goes_undrained
        {
            finished.extend(home.map(|home| (home, pod.identity)));
        }
    }
    link_predecessors(&mut pods);
    pods
}

fn link_predecessors(pods: &mut [ModelPod]) {
    let in_line =
        |(id, pod): (PodId, &ModelPod)| Some((pod.trimmed.owner?, pod.trimmed.place_in_line?, id));
    let mut lines: Vec<_> = pods.iter().enumerate().filter_map(in_line).collect();
    lines.sort_unstable();
    for ((owner, _, earlier), (next_owner, _, later)) in lines.iter().zip(lines.iter().skip(1)) {
        pods[*later].predecessor = (owner == next_owner).then_some(*earlier);
    }
}

impl Model<'_> {
    /// Whether a replacement on another Node would be healthy. If a pod is unready on a Node that is Ready, the fault
    /// is taken to be the pod's own, so its replacement would be no better.
    pub(crate) fn would_be_healthy_elsewhere(&self, pod: PodId) -> bool {
        let ModelPod { trimmed, home, .. } = self.pods[pod];
        match trimmed.health {
            Health::Healthy | Health::Unschedulable => true,
            Health::Unready => home.is_some_and(|home| !self.nodes[home].is_ready),
            Health::StuckTerminating | Health::Finished => false,
        }
    }

    /// None unless it is the pod of a Deployment.
    pub(crate) fn candidate(&self, pod: PodId) -> Option<Candidate<'_>> {
        let ModelPod { trimmed, home, .. } = self.pods[pod];
        let Identity { namespace, labels } = self.identity(pod);
        // A snapshot has no claims, so the volume's access modes stand in for its claim's.
        let exclusive = |claim: &String| {
            let volume = self
                .snapshot
                .volumes
                .get(&(namespace.clone(), claim.clone()))?;
            Some((claim.clone(), volume.exclusive_mode.clone()?))
        };
        Some(Candidate {
            terms: self.deployment(pod)?,
            labels,
            is_ready: trimmed.health == Health::Healthy,
            is_node_unreachable: home.is_some_and(|home| self.nodes[home].is_unreachable),
            tolerates_cordon: self.tolerates_cordon(pod),
            exclusive_claim: trimmed.claims.iter().find_map(exclusive),
        })
    }

    /// Whether the selection would include the pod after a surge has isolated it. None if that changes nothing.
    pub(crate) fn includes_once_isolated(&self, selection: usize, pod: PodId) -> Option<bool> {
        let selection = &self.snapshot.selections[selection];
        selection.labels.as_ref().filter(|it| selects_on_hash(it))?;
        let mut isolated = self.identity(pod).clone();
        isolated
            .labels
            .insert(HASH_LABEL.into(), ISOLATED_HASH.into());
        let namespace = self.snapshot.namespace_labels.get(&isolated.namespace);
        Some(selection.includes(&isolated, namespace.unwrap_or(&Default::default())))
    }

    /// Whether the pod may surge, or why not.
    pub(crate) fn check_surge(&self, pod: PodId) -> Result<usize, String> {
        let candidate = self.candidate(pod).ok_or(NOT_A_DEPLOYMENT)?;
        let listed = self
            .snapshot
            .hash_selectors
            .get(&self.identity(pod).namespace);
        let limit = candidate.check(listed.into_iter().flatten().map(|it| (&it.0, &it.1)))?;
        self.why_no_surge(pod).map_or(Ok(limit), Err)
    }
}
