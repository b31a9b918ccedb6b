//! A snapshot with the indexes that a forecast needs. Nothing here changes while drains are played through.

mod new_nodes;
mod pods;
mod topology;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};

use kube::core::Selector;
use new_nodes::new_node_like;
use offramp::drain::v1::SurgeMode;
use offramp::{ErrorReason, Failure, ObjectRef};
use offramp_disruption::{budget::Budget, rules::Rules};
use offramp_kinds::capi::DrainBehavior;
use pods::{ModelPod, model_pods};
pub(crate) use topology::Topology;

use crate::node_rules::{Admission, ZONE};
use crate::resources::{Amounts, Resources};
use crate::selections::Memberships;
use crate::snapshot::{DeploymentTerms, Health, Identity, Needs, Node, Owner, Snapshot};
use crate::{BudgetId, NodeId, PodId};

/// Real clusters use a handful, and each takes memory for every Node.
const MAX_TOPOLOGY_KEYS: usize = 64;
/// For this many sets of node rules, the answer for every Node is remembered.
const MAX_REMEMBERED_RULES: usize = 512;

/// How one Node would be drained.
#[derive(Clone, Default)]
pub struct DrainStyle {
    pub rules: Rules,
    /// The mode for Deployments that have none. None if offramp does not do the drain, so that nothing surges.
    pub surge: Option<SurgeMode>,
    /// Other pods are left.
    pub pod_selector: Selector,
    /// Cluster API would remove the Node without a drain. No budget holds its pods, and they go all at once.
    pub goes_undrained: bool,
}

pub struct Model<'a> {
    pub(crate) snapshot: &'a Snapshot,
    /// The cluster's, then those that a rollout would add.
    pub(crate) nodes: Vec<Cow<'a, Node>>,
    pub(crate) pods: Vec<ModelPod<'a>>,
    /// By Node.
    pub(crate) pods_on: Vec<Vec<PodId>>,
    pub(crate) resources: Resources<'a>,
    pub(crate) allocatable: Vec<Amounts>,
    /// By needs.
    requests: Vec<Amounts>,
    pub(crate) memberships: Memberships,
    /// By selection.
    budgets_by_selection: Vec<Vec<BudgetId>>,
    /// By selection, then by topology key: the pods whose anti-affinity keeps that selection away.
    pub(crate) repellers: Vec<BTreeMap<usize, Vec<PodId>>>,
    /// By selection: a webhook that those pods serve.
    pub(crate) webhooks: HashMap<usize, usize>,
    /// Those that have no healthy pod already.
    pub(crate) broken_webhooks: Vec<usize>,
    /// By topology key.
    pub(crate) topologies: Vec<Topology>,
    /// By node rules, then by Node.
    admissions: Vec<OnceCell<Vec<Admission>>>,
}

/// What draining one Node moves and disturbs, whichever other Nodes leave.
#[derive(Default)]
pub struct Load {
    pub pods: usize,
    pub volumes: usize,
    /// One entry for each pod that draws on a budget.
    pub budgets: Vec<BudgetId>,
    /// The Node or pods that ask not to be disturbed, each with its annotation.
    pub protected: Vec<(ObjectRef, &'static str)>,
}

pub(crate) fn too_complex(why: &str) -> Failure {
    Failure::new(
        ErrorReason::TooLarge,
        format!("the cluster is beyond what offramp can forecast: {why}"),
    )
}

impl<'a> Model<'a> {
    /// `style_of` is asked once for each Node's name. A rollout would add one Node like each of `templates`.
    pub fn new(
        snapshot: &'a Snapshot,
        style_of: impl Fn(&str) -> DrainStyle,
        templates: &[&str],
    ) -> Result<Self, Failure> {
        if snapshot.topology_keys.len() > MAX_TOPOLOGY_KEYS {
            return Err(too_complex(&format!(
                "its pods use more than {MAX_TOPOLOGY_KEYS} topology keys"
            )));
        }
        let mut nodes: Vec<_> = snapshot.nodes.iter().map(Cow::Borrowed).collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let mut pods = model_pods(snapshot, &nodes, style_of);
        let mut pods_on = vec![Vec::new(); nodes.len()];
        for (id, pod) in pods.iter().enumerate() {
            if let Some(home) = pod.home {
                pods_on[home].push(id);
            }
        }
        let templates: Vec<_> = templates
            .iter()
            .filter_map(|name| find_node(&nodes, name))
            .collect();
        for template in templates {
            let home = nodes.len();
            nodes.push(Cow::Owned(new_node_like(&nodes[template], home)));
            let first = pods.len();
            for resident in &pods_on[template] {
                let kept = pods[*resident].kept;
                if kept.belongs_to_node {
                    pods.push(ModelPod::new(
                        snapshot,
                        kept,
                        Some(home),
                        &DrainStyle::default(),
                    ));
                }
            }
            pods_on.push((first..pods.len()).collect());
        }

        let resources = Resources::among(snapshot.needs.iter().map(|needs| &needs.requests));
        let mut budgets_by_selection = vec![Vec::new(); snapshot.selections.len()];
        for (id, (_, selection)) in snapshot.budgets.iter().enumerate() {
            budgets_by_selection[*selection].push(id);
        }
        let mut repellers = vec![BTreeMap::<usize, Vec<PodId>>::new(); snapshot.selections.len()];
        for (id, pod) in pods.iter().enumerate() {
            for term in &snapshot.needs[pod.kept.needs].anti_affinity {
                repellers[term.selection]
                    .entry(term.topology_key)
                    .or_default()
                    .push(id);
            }
        }
        let memberships = Memberships::new(snapshot, pods.iter().map(|pod| pod.kept.identity))?;
        let (webhooks, broken_webhooks) = index_webhooks(snapshot, &pods, &memberships);
        Ok(Self {
            snapshot,
            allocatable: nodes
                .iter()
                .map(|node| resources.amounts(&node.allocatable))
                .collect(),
            requests: snapshot
                .needs
                .iter()
                .map(|needs| resources.amounts(&needs.requests))
                .collect(),
            memberships,
            budgets_by_selection,
            repellers,
            webhooks,
            broken_webhooks,
            topologies: snapshot
                .topology_keys
                .iter()
                .map(|key| Topology::new(key, &nodes))
                .collect(),
            admissions: vec![OnceCell::new(); snapshot.node_rules.len().min(MAX_REMEMBERED_RULES)],
            resources,
            nodes,
            pods,
            pods_on,
        })
    }

    /// The Nodes that exist are those below this number.
    pub fn node_count(&self) -> usize {
        self.snapshot.nodes.len()
    }

    pub fn node_named(&self, name: &str) -> Option<NodeId> {
        find_node(&self.nodes[..self.node_count()], name)
    }

    pub fn node_name(&self, node: NodeId) -> &str {
        &self.nodes[node].name
    }

    pub fn zone(&self, node: NodeId) -> Option<&str> {
        self.nodes[node].labels.get(ZONE).map(String::as_str)
    }

    pub fn pod_ref(&self, pod: PodId) -> ObjectRef {
        ObjectRef::new(
            "Pod",
            &self.identity(pod).namespace,
            &self.pods[pod].kept.name,
        )
    }

    pub fn budget(&self, budget: BudgetId) -> &'a Budget {
        &self.snapshot.budgets[budget].0
    }

    pub fn load(&self, node: NodeId) -> Load {
        let mut load = Load::default();
        if let Some(annotation) = self.nodes[node].protection {
            load.protected
                .push((ObjectRef::named("Node", self.node_name(node)), annotation));
        }
        for pod in self.leavers(node) {
            let ModelPod { kept, volumes, .. } = &self.pods[pod];
            if let Some(annotation) = kept.protection {
                load.protected.push((self.pod_ref(pod), annotation));
            }
            if kept.owner.is_some() {
                load.pods += 1;
                load.volumes += volumes.len();
                load.budgets.extend(self.budgets_of(pod).take(1));
            }
        }
        load
    }

    /// The pods that a drain of the Node would evict or wait for.
    pub(crate) fn leavers(&self, node: NodeId) -> impl Iterator<Item = PodId> {
        self.pods_on[node]
            .iter()
            .copied()
            .filter(|pod| self.has_to_leave(*pod))
    }

    pub(crate) fn has_to_leave(&self, pod: PodId) -> bool {
        self.pods[pod].class.behavior != DrainBehavior::Skip
    }

    pub(crate) fn identity(&self, pod: PodId) -> &'a Identity {
        &self.snapshot.identities[self.pods[pod].kept.identity]
    }

    pub(crate) fn owner(&self, pod: PodId) -> Option<&'a Owner> {
        Some(&self.snapshot.owners[self.pods[pod].kept.owner?])
    }

    pub(crate) fn deployment(&self, pod: PodId) -> Option<&'a DeploymentTerms> {
        self.snapshot.deployments.get(&self.owner(pod)?.workload)
    }

    pub(crate) fn needs(&self, pod: PodId) -> &'a Needs {
        &self.snapshot.needs[self.pods[pod].kept.needs]
    }

    pub(crate) fn requests(&self, pod: PodId) -> &Amounts {
        &self.requests[self.pods[pod].kept.needs]
    }

    /// A rough measure of how few Nodes would do for the pod.
    pub(crate) fn constraint_count(&self, pod: PodId) -> usize {
        let needs = self.needs(pod);
        let rules = &self.snapshot.node_rules[needs.node_rules];
        self.pods[pod].volumes.len()
            + rules.selector.len()
            + usize::from(rules.affinity.is_some())
            + needs.host_ports.len()
            + needs.anti_affinity.len()
            + needs.spread.len()
    }

    pub(crate) fn selections_of(&self, pod: PodId) -> &[usize] {
        &self.memberships.selections_of[self.pods[pod].kept.identity]
    }

    pub(crate) fn budgets_of(&self, pod: PodId) -> impl Iterator<Item = BudgetId> {
        let selections = self.selections_of(pod).iter();
        selections
            .flat_map(|selection| &self.budgets_by_selection[*selection])
            .copied()
    }

    pub(crate) fn pods_under(&self, budget: BudgetId) -> &[PodId] {
        &self.memberships.members[self.snapshot.budgets[budget].1]
    }

    pub(crate) fn tolerates_cordon(&self, pod: PodId) -> bool {
        self.snapshot.node_rules[self.needs(pod).node_rules].tolerate_cordon()
    }

    pub(crate) fn admission(&self, rules: usize, node: NodeId) -> Admission {
        let judge = |node: &Cow<Node>| self.snapshot.node_rules[rules].admission(node);
        match self.admissions.get(rules) {
            Some(remembered) => {
                remembered.get_or_init(|| self.nodes.iter().map(judge).collect())[node]
            }
            None => judge(&self.nodes[node]),
        }
    }
}

/// Each webhook by the selection of the pods that serve it, and the webhooks that have no healthy pod.
/// One that intercepts no pod that could move cannot hold a drain, and is left out of both.
fn index_webhooks(
    snapshot: &Snapshot,
    pods: &[ModelPod],
    memberships: &Memberships,
) -> (HashMap<usize, usize>, Vec<usize>) {
    let mut by_backends = HashMap::new();
    let mut broken = Vec::new();
    for (id, webhook) in snapshot.webhooks.iter().enumerate() {
        let Some(&backends) = snapshot.webhook_backends.get(&webhook.service) else {
            continue;
        };
        if !pods
            .iter()
            .any(|pod| !pod.kept.belongs_to_node && snapshot.intercepts(id, pod.kept))
        {
            continue;
        }
        by_backends.insert(backends, id);
        if !memberships.members[backends]
            .iter()
            .any(|pod| pods[*pod].kept.health == Health::Healthy)
        {
            broken.push(id);
        }
    }
    (by_backends, broken)
}

fn find_node(sorted: &[Cow<Node>], name: &str) -> Option<NodeId> {
    sorted
        .binary_search_by(|node| node.name.as_str().cmp(name))
        .ok()
}
