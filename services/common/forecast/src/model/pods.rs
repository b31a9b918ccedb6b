//! A pod as the drain of its Node would treat it.

use std::borrow::Cow;

use kube::core::SelectorExt;
use offramp::drain::v1::SurgeMode;
use offramp_disruption::class::{self, Basis, Class};
use offramp_disruption::deployment;
use offramp_kinds::capi::DrainBehavior;
use offramp_kinds::marks::surge::HASH_LABEL;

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
        let own_mode = || {
            snapshot
                .deployments
                .get(&snapshot.owners[trimmed.owner?].workload)?
                .surge
        };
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
            surge,
            volumes: trimmed.claims.iter().filter_map(volume).collect(),
        }
    }
}

/// The snapshot's pods, sorted by namespace and name. A pod that has finished or is stuck terminating is left out
/// unless the drain of its Node could wait for it.
pub(super) fn model_pods<'a>(
    snapshot: &'a Snapshot,
    nodes: &[Cow<Node>],
    style_of: impl Fn(&str) -> DrainStyle,
) -> Vec<ModelPod<'a>> {
    let styles: Vec<_> = nodes.iter().map(|node| style_of(&node.name)).collect();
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
        }
    }
    pods
}

impl Model<'_> {
    /// Why a drain would not surge this pod, or None if it could. These are the drain's own conditions, as far as a
    /// snapshot shows them.
    pub(crate) fn why_no_surge(&self, pod: PodId) -> Option<String> {
        let Some(terms) = self.deployment(pod) else {
            return Some("it is not the pod of a Deployment".to_owned());
        };
        if terms.why_no_surge.is_some() {
            return terms.why_no_surge.clone();
        }
        if self.tolerates_cordon(pod) {
            return Some(
                "it tolerates the cordon, so a replacement might come to the same Node".to_owned(),
            );
        }
        let ModelPod {
            trimmed, volumes, ..
        } = &self.pods[pod];
        if trimmed.health != Health::Healthy {
            return Some("it is not Ready".to_owned());
        }
        if let Some(mode) = volumes.iter().find_map(|it| it.exclusive_mode.as_ref()) {
            return Some(format!("it has a volume that is {mode}"));
        }
        // A surge isolates the pod by changing its labels. That must not change whether a Service, NetworkPolicy or
        // budget selects it.
        let Identity { namespace, labels } = self.identity(pod);
        let listed = self
            .snapshot
            .hash_selectors
            .get(namespace)
            .into_iter()
            .flatten();
        let budgets = self.budgets_of(pod).map(|budget| self.budget(budget));
        let mut selectors = listed
            .map(|(object, selector)| (object, selector))
            .chain(budgets.map(|budget| (&budget.object, &budget.selector)));
        let (object, _) =
            selectors.find(|(_, selector)| deployment::notices_isolation(selector, labels))?;
        Some(format!("{object} selects on {HASH_LABEL}"))
    }
}
