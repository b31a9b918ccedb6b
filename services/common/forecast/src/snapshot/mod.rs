//! A cluster's objects, each cut down as it is added, so that the whole cluster is never in memory.
//!
//! What the replicas of a workload have in common, such as labels and requests, is stored once in a `Table`, and each
//! pod holds an index into it. Objects may be added in any order, except that webhooks must come before Services, and
//! workloads before pods. The snapshot estimates its own size, and leaves it to the caller to enforce a limit.

mod admission;
mod hand_labels;
mod listed;
mod node_rules;
mod pods;
mod selection;
mod settings;
mod table;
mod templates;

use std::collections::HashMap;

pub(crate) use admission::{Admission, Attempt, Guard, Subject};
pub use admission::{Probe, Rejection, Request};
pub use hand_labels::ListedNode;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{
    self as core, Namespace, NodeSelector, PersistentVolume, Service, Taint,
};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{ResourceExt, core::Selector};
pub use listed::ListedPod;
pub use node_rules::ZONE;
pub(crate) use node_rules::{Eligibility, NodeRules};
use offramp::ObjectRef;
use offramp_disruption::eligibility::{self, Terms};
use offramp_disruption::withdrawal::Route;
use offramp_disruption::{Labels, budget::Budget, remedies::PodAutoscaler, selector};
use offramp_kinds::{is_deleting, is_true, node::NodeExt, reference};
pub(crate) use pods::{Health, Needs, Owner, Pod, Spread, Term};
pub(crate) use selection::{Identity, Selection};
use serde::Serialize;
use table::{Table, bytes_of};
pub use templates::ListedWorkload;
use templates::Template;

use crate::resources::{self, Quantities};

const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
const KARPENTER_POOL: &str = "karpenter.sh/nodepool";

/// A namespace and a name.
pub(crate) type Key = (String, String);

#[derive(Default)]
pub struct Snapshot {
    /// For people: what could not be read, and is missing here.
    pub unread: Vec<String>,
    /// For people: what suggests that Nodes are added when pods find no room.
    pub autoscaler: Option<String>,
    pub settings: settings::Settings,
    now: Timestamp,
    /// The estimated size of everything but the tables, which keep their own estimates.
    bytes: usize,

    pub(crate) nodes: Vec<Node>,
    pub(crate) pods: Vec<Pod>,
    /// Each with the index of the selection that holds its pods.
    pub(crate) budgets: Vec<(Budget, usize)>,
    pub(crate) admission: Admission,
    /// By the claim that each is bound to.
    pub(crate) volumes: HashMap<Key, Volume>,
    pub(crate) namespace_labels: HashMap<String, Labels>,
    pub(crate) deployments: HashMap<ObjectRef, Terms>,
    /// By the UID of a ReplicaSet, a StatefulSet or a Job.
    templates: HashMap<String, Box<Template>>,
    /// By the workload that each scales.
    pub(crate) pod_autoscalers: HashMap<ObjectRef, PodAutoscaler>,
    /// By namespace: the Services, NetworkPolicies and budgets that select on `pod-template-hash`.
    pub(crate) hash_selectors: HashMap<String, Vec<(ObjectRef, Selector)>>,
    /// By namespace.
    pub(crate) routes: HashMap<String, Vec<Route>>,

    pub(crate) shutdowns: Table<listed::Shutdown>,
    pub(crate) identities: Table<Identity>,
    pub(crate) owners: Table<Owner>,
    pub(crate) controllers: Table<OwnerReference>,
    pub(crate) needs: Table<Needs>,
    pub(crate) node_rules: Table<NodeRules>,
    pub(crate) selections: Table<Selection>,
    pub(crate) topology_keys: Table<String>,
}

#[derive(Clone, Serialize)]
pub(crate) struct Node {
    pub name: String,
    pub labels: Labels,
    /// The keys of those that a person has set.
    pub labels_set_by_hand: Vec<String>,
    pub taints: Vec<Taint>,
    pub allocatable: Quantities,
    pub takes_pods: bool,
    pub is_ready: bool,
    pub is_unreachable: bool,
    /// The annotation that asks not to remove it.
    pub protection: Option<&'static str>,
}

#[derive(Serialize)]
pub(crate) struct Volume {
    /// The value of its zone label, which may name several zones.
    pub zones: Option<String>,
    pub affinity: Option<NodeSelector>,
    /// Its access mode, if that keeps it to one Node.
    pub exclusive_mode: Option<String>,
}

impl Snapshot {
    /// `now` is used to tell a pod that is starting from a broken one, and one that is terminating from a stuck one.
    pub fn new(now: Timestamp) -> Self {
        Self {
            now,
            ..Self::default()
        }
    }

    /// An estimate of the memory that it takes, together with one model of it.
    pub fn bytes(&self) -> usize {
        self.bytes
            + self.identities.bytes
            + self.owners.bytes
            + self.shutdowns.bytes
            + self.controllers.bytes
            + self.needs.bytes
            + self.node_rules.bytes
            + self.selections.bytes
            + self.topology_keys.bytes
    }

    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|node| node.name.as_str())
    }

    pub fn add_node(&mut self, node: core::Node) {
        self.note_misplaced_settings("Node", &node.metadata, || reference(&node));
        if node.labels().contains_key(KARPENTER_POOL) {
            self.autoscaler = Some("Karpenter manages Nodes here".to_owned());
        }
        let allocatable = node.status.as_ref().and_then(|it| it.allocatable.as_ref());
        let node = Node {
            name: node.name_any(),
            labels_set_by_hand: Vec::new(),
            taints: node.taints().to_vec(),
            allocatable: resources::parse(allocatable),
            takes_pods: node.is_ready() && !node.is_cordoned() && !is_deleting(&node),
            is_ready: node.is_ready(),
            is_unreachable: node.is_unreachable(),
            protection: [SCALE_DOWN_DISABLED, DO_NOT_DISRUPT]
                .into_iter()
                .find(|key| is_true(&node, key)),
            labels: node.metadata.labels.unwrap_or_default(),
        };
        self.bytes += bytes_of(&node);
        self.nodes.push(node);
    }

    pub fn add_budget(&mut self, budget: PodDisruptionBudget) {
        self.note_misplaced_settings("PodDisruptionBudget", &budget.metadata, || {
            reference(&budget)
        });
        let Some(budget) = Budget::new(&budget) else {
            return;
        };
        self.bytes += bytes_of(&(&budget.object, &budget.selector, &budget.sync_error));
        self.keep_if_it_selects_on_hash(budget.object.clone(), budget.selector.clone());
        let selection = Selection::in_namespace(&budget.object.namespace, budget.selector.clone());
        self.budgets
            .push((budget, self.selections.intern(selection)));
    }

    pub fn add_volume(&mut self, volume: PersistentVolume) {
        let zones = volume.labels().get(ZONE).cloned();
        let spec = volume.spec.unwrap_or_default();
        // A volume that outlives its claim still names it. A new claim may have the same name, so such a volume is left
        // out.
        let phase = volume.status.and_then(|status| status.phase);
        let is_bound = !matches!(phase.as_deref(), Some("Released" | "Failed"));
        let claim = spec.claim_ref.filter(|_| is_bound);
        let Some(claim) = claim.and_then(|claim| claim.namespace.zip(claim.name)) else {
            return;
        };
        let volume = Volume {
            zones,
            affinity: spec.node_affinity.and_then(|affinity| affinity.required),
            exclusive_mode: eligibility::exclusive_mode(&spec.access_modes.unwrap_or_default()),
        };
        self.bytes += bytes_of(&(&claim, &volume));
        self.volumes.insert(claim, volume);
    }

    pub fn add_namespace(&mut self, namespace: Namespace) {
        self.bytes += bytes_of(namespace.labels());
        self.namespace_labels
            .insert(namespace.name_any(), namespace.labels().clone());
    }

    pub fn add_deployment(&mut self, object: Deployment) {
        self.read_settings("Deployment", &object.metadata, || reference(&object));
        let terms = Terms::of(&object);
        self.bytes += bytes_of(&terms);
        self.deployments.insert(reference(&object), terms);
    }

    pub fn add_pod_autoscaler(&mut self, autoscaler: HorizontalPodAutoscaler) {
        let autoscaler = PodAutoscaler::from(&autoscaler);
        self.bytes += bytes_of(&autoscaler);
        self.pod_autoscalers
            .insert(autoscaler.workload.clone(), autoscaler);
    }

    /// Add the webhooks first, so that their Services are known.
    pub fn add_service(&mut self, service: Service) {
        self.keep_if_a_webhook_calls(&service);
        if let Some(route) = Route::of(&service) {
            self.bytes += bytes_of(&route);
            self.routes
                .entry(route.service.namespace.clone())
                .or_default()
                .push(route);
        }
        if let Some((name, selector)) = selector::of_service(&service) {
            self.keep_if_it_selects_on_hash(name, selector);
        }
    }

    pub fn add_network_policy(&mut self, policy: NetworkPolicy) {
        for (name, selector) in selector::of_policy(&policy) {
            self.keep_if_it_selects_on_hash(name, selector);
        }
    }

    fn keep_if_it_selects_on_hash(&mut self, name: ObjectRef, selector: Selector) {
        if eligibility::selects_on_hash(&selector) {
            self.bytes += bytes_of(&selector);
            self.hash_selectors
                .entry(name.namespace.clone())
                .or_default()
                .push((name, selector));
        }
    }
}
