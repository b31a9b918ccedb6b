//! A snapshot with the indexes that a forecast needs. Nothing here changes while drains are played through.
//!
//! A plain `usize` is an index into one of the snapshot's tables, and "by selection" means that a list is indexed by
//! the position in the table of selections. Nodes and pods are sorted by name, so that the order in which they were
//! read does not affect a forecast. The Nodes that a rollout would add, and their pods, come after the real ones.

mod admission;
mod memberships;
mod moves;
mod new_nodes;
mod pending;
mod pods;
mod topology;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use admission::Denials;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::Selector;
use memberships::Memberships;
pub use moves::{Gate, Move};
use new_nodes::{labels_not_inherited, new_node_like};
use offramp::drain::v1::SurgeMode;
use offramp::{ErrorReason, Failure, ObjectRef};
use offramp_disruption::{budget::Budget, eligibility::Terms, rules::Rules};
use offramp_kinds::capi::DrainBehavior;
use pending::Pending;
pub(crate) use pods::ModelPod;
use pods::model_pods;
pub(crate) use topology::Topology;

use crate::resources::{Amounts, Resources};
use crate::snapshot::{Eligibility, Identity, Needs, Node, Owner, Snapshot, ZONE};
use crate::{BudgetId, NodeId, PodId};

/// Real clusters use a handful, and each takes memory for every Node.
const MAX_TOPOLOGY_KEYS: usize = 64;
/// For this many sets of node rules, the answer for every Node is remembered.
const MAX_REMEMBERED_RULES: usize = 512;

/// How one Node would be drained.
#[derive(Clone, Default)]
pub struct DrainStyle {
    pub rules: Rules,
    /// The surge mode for Deployments that set none of their own. None if offramp does not do the drain, and then
    /// nothing surges.
    pub surge: Option<SurgeMode>,
    /// Only the pods that match this are drained.
    pub pod_selector: Selector,
    /// Cluster API would remove the Node without a drain. No budget holds its pods, and they go all at once.
    pub goes_undrained: bool,
    /// The drain ends although some workload keeps putting its pod back.
    pub leaves_returning_pods: bool,
}

pub struct Model<'a> {
    pub(crate) snapshot: &'a Snapshot,
    /// The cluster's, then those that a rollout would add.
    pub(crate) nodes: Vec<Cow<'a, Node>>,
    pub(crate) pods: Vec<ModelPod<'a>>,
    /// By Node, without those that a rollout would add.
    styles: Vec<DrainStyle>,
    /// By Node.
    pub(crate) pods_on: Vec<Vec<PodId>>,
    pub(crate) resources: Resources<'a>,
    pub(crate) allocatable: Vec<Amounts>,
    /// By entry in the snapshot's table of `Needs`.
    requests: Vec<Amounts>,
    pub(crate) memberships: Memberships,
    /// By selection.
    budgets_by_selection: Vec<Vec<BudgetId>>,
    /// By selection, then by topology key: the pods whose anti-affinity keeps that selection away.
    pub(crate) repellers: Vec<BTreeMap<usize, Vec<PodId>>>,
    /// By owner: the pods that a Job stops if an eviction fails it.
    pub(crate) pods_of_job: HashMap<usize, Vec<PodId>>,
    /// By budget: only some of its pods are sure to be replaced, so it matters which of them are evicted first.
    pub(crate) is_mixed: Vec<bool>,
    pub(crate) pending: Pending<'a>,
    pub(crate) lowest_priority: i32,
    /// The keys of the labels that a rollout's new Nodes lack.
    pub(crate) lost_labels: BTreeSet<String>,
    pub(crate) denials: Denials,
    /// By topology key.
    pub(crate) topologies: Vec<Topology>,
    /// By node rules, then by Node. Each row is filled in when it is first needed.
    eligibilities: Vec<OnceCell<Vec<Eligibility>>>,
}

/// What draining one Node moves and disturbs, whichever other Nodes leave.
#[derive(Default)]
pub struct Load {
    /// How many pods move. A pod that has no controller is not recreated, and is not counted.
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
    /// `style_of` is called once for each Node's name, and says how that Node would be drained.
    ///
    /// `templates` names the Nodes that a rollout replaces. For each, the model gets a new Node like it, with copies of
    /// its DaemonSet and static pods. A name that no Node has is ignored.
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
        let styles: Vec<_> = nodes.iter().map(|node| style_of(&node.name)).collect();
        let mut finished = BTreeSet::new();
        let mut pods = model_pods(snapshot, &nodes, &styles, &mut finished);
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
        let pool: Vec<_> = templates.iter().map(|it| &*nodes[*it]).collect();
        let lost_labels = labels_not_inherited(&pool);
        for template in templates {
            let home = nodes.len();
            nodes.push(Cow::Owned(new_node_like(
                &nodes[template],
                home,
                &lost_labels,
            )));
            let first = pods.len();
            for resident in &pods_on[template] {
                let trimmed = pods[*resident].trimmed;
                if trimmed.belongs_to_node {
                    pods.push(ModelPod::new(
                        snapshot,
                        trimmed,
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
            for term in &snapshot.needs[pod.trimmed.needs].anti_affinity {
                repellers[term.selection]
                    .entry(term.topology_key)
                    .or_default()
                    .push(id);
            }
        }
        let memberships = Memberships::new(snapshot, pods.iter().map(|pod| pod.trimmed.identity))?;
        let mut pods_of_job = HashMap::<_, Vec<_>>::new();
        for (id, pod) in pods.iter().enumerate() {
            if let Some((job, _)) = pod.trimmed.owner.zip(pod.trimmed.evictions_to_spare)
                && !pod.trimmed.fails_by_index
            {
                pods_of_job.entry(job).or_default().push(id);
            }
        }
        let is_mixed = |(_, selection): &(_, usize)| {
            let mut members = memberships.members[*selection]
                .iter()
                .map(|it| pods[*it].trimmed);
            members.clone().any(|it| it.owner.is_some())
                && members.any(|it| it.owner.is_none() || it.evictions_to_spare.is_some())
        };
        let mut model = Self {
            styles,
            snapshot,
            pods_of_job,
            is_mixed: snapshot.budgets.iter().map(is_mixed).collect(),
            pending: Pending::default(),
            lowest_priority: snapshot
                .needs
                .iter()
                .map(|it| it.priority)
                .min()
                .unwrap_or(0),
            lost_labels,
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
            denials: Denials::default(),
            topologies: snapshot
                .topology_keys
                .iter()
                .map(|key| Topology::new(key, &nodes))
                .collect(),
            eligibilities: vec![
                OnceCell::new();
                snapshot.node_rules.len().min(MAX_REMEMBERED_RULES)
            ],
            resources,
            nodes,
            pods,
            pods_on,
        };
        model.pending = model.index_pending();
        Ok(model.with_denials(&finished))
    }

    /// How many Nodes the cluster has. An ID from this number up is a Node that a rollout would add.
    pub fn node_count(&self) -> usize {
        self.snapshot.nodes.len()
    }

    pub fn node_named(&self, name: &str) -> Option<NodeId> {
        find_node(&self.nodes[..self.node_count()], name)
    }

    /// In the same order. A name that no Node has is left out.
    pub fn nodes_named<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> Vec<NodeId> {
        let names = names.into_iter();
        names.filter_map(|name| self.node_named(name)).collect()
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
            &self.pods[pod].trimmed.name,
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
            let ModelPod {
                trimmed, volumes, ..
            } = &self.pods[pod];
            if let Some(annotation) = trimmed.protection {
                load.protected.push((self.pod_ref(pod), annotation));
            }
            if trimmed.owner.is_some() {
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

    /// The pods that a drain of the Node would evict, and that a controller would replace.
    pub fn movers(&self, node: NodeId) -> impl Iterator<Item = PodId> {
        self.pods_on[node].iter().copied().filter(|pod| {
            let ModelPod { trimmed, class, .. } = &self.pods[*pod];
            class.behavior == DrainBehavior::Drain
                && trimmed.controller.is_some()
                && !trimmed.health.has_ended()
        })
    }

    /// The pod's own reference to its controller, which is in the pod's namespace.
    pub fn controller(&self, pod: PodId) -> Option<&'a OwnerReference> {
        Some(&self.snapshot.controllers[self.pods[pod].trimmed.controller?])
    }

    /// A negative priority and no budget is how a pod says that it only holds room for others.
    pub(crate) fn is_placeholder(&self, pod: PodId) -> bool {
        self.needs(pod).priority < 0 && self.budgets_of(pod).next().is_none()
    }

    pub(crate) fn has_to_leave(&self, pod: PodId) -> bool {
        self.pods[pod].class.behavior != DrainBehavior::Skip
    }

    pub(crate) fn identity(&self, pod: PodId) -> &'a Identity {
        &self.snapshot.identities[self.pods[pod].trimmed.identity]
    }

    pub(crate) fn owner(&self, pod: PodId) -> Option<&'a Owner> {
        Some(&self.snapshot.owners[self.pods[pod].trimmed.owner?])
    }

    pub(crate) fn deployment(&self, pod: PodId) -> Option<&'a Terms> {
        self.snapshot.deployments.get(&self.owner(pod)?.workload)
    }

    /// The pod's budget, if that would not select its replacement. An operator labels its pods itself.
    pub(crate) fn budget_that_loses(&self, pod: PodId) -> Option<BudgetId> {
        let id = self.budgets_of(pod).next()?;
        let escapes = self
            .deployment(pod)?
            .escapes(self.budget(id), &self.identity(pod).labels);
        (escapes && !self.owner(pod)?.is_operator).then_some(id)
    }

    /// What the pod's replacement needs.
    pub(crate) fn needs(&self, pod: PodId) -> &'a Needs {
        &self.snapshot.needs[self.pods[pod].trimmed.next_needs]
    }

    pub(crate) fn requests(&self, pod: PodId) -> &Amounts {
        &self.requests[self.pods[pod].trimmed.next_needs]
    }

    /// What the pod takes of the Node that it is on. Away from home, it is the replacement.
    pub(crate) fn requests_on(&self, pod: PodId, node: NodeId) -> &Amounts {
        match self.pods[pod].home == Some(node) {
            true => &self.requests[self.pods[pod].trimmed.needs],
            false => self.requests(pod),
        }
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
        &self.memberships.selections_of[self.pods[pod].trimmed.identity]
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

    pub(crate) fn eligibility(&self, rules: usize, node: NodeId) -> Eligibility {
        let judge = |node: &Cow<Node>| self.snapshot.node_rules[rules].eligibility(node);
        match self.eligibilities.get(rules) {
            Some(remembered) => {
                remembered.get_or_init(|| self.nodes.iter().map(judge).collect())[node]
            }
            None => judge(&self.nodes[node]),
        }
    }
}

fn find_node(sorted: &[Cow<Node>], name: &str) -> Option<NodeId> {
    sorted
        .binary_search_by(|node| node.name.as_str().cmp(name))
        .ok()
}
