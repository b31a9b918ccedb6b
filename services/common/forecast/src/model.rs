//! A snapshot with the indexes that a forecast needs. Nothing here changes while drains are played through.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};

use kube::core::{Selector, SelectorExt};
use offramp::drain::v1::SurgeMode;
use offramp::{ErrorReason, Failure, ObjectRef};
use offramp_disruption::class::{self, Basis, Class};
use offramp_disruption::{budget::Budget, deployment, rules::Rules};
use offramp_kinds::capi::DrainBehavior;
use offramp_kinds::marks::surge::HASH_LABEL;

use crate::node_rules::{Admission, ZONE};
use crate::resources::{Amounts, Resources};
use crate::selections::Memberships;
use crate::snapshot::{
    DeploymentTerms, Health, Identity, Needs, Node, Owner, Pod, Snapshot, Volume,
};
use crate::{BudgetId, NodeId, PodId};

const HOSTNAME: &str = "kubernetes.io/hostname";
/// Taints that tell of a Node's state rather than its purpose, so that a new Node would not have them.
const PASSING_TAINTS: [&str; 5] = [
    "node.kubernetes.io/",
    "node.cluster.x-k8s.io/",
    "node.cloudprovider.kubernetes.io/",
    "ToBeDeletedByClusterAutoscaler",
    "DeletionCandidateOfClusterAutoscaler",
];
/// Real clusters use a handful, and each takes memory for every Node.
const MOST_TOPOLOGY_KEYS: usize = 64;
/// For this many sets of node rules, the answer for every Node is remembered.
const MOST_REMEMBERED_RULES: usize = 512;

/// How one Node would be drained.
#[derive(Clone, Default)]
pub struct DrainStyle {
    pub rules: Rules,
    /// The mode for Deployments that have none. None if offramp does not do the drain, so that nothing surges.
    pub surge: Option<SurgeMode>,
    /// Other pods are left.
    pub pod_selector: Selector,
    /// Cluster API would remove the Node without a drain.
    pub is_skipped: bool,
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
    /// By topology key.
    pub(crate) topologies: Vec<Topology>,
    /// By node rules, then by Node.
    admissions: Vec<OnceCell<Vec<Admission>>>,
}

pub(crate) struct ModelPod<'a> {
    pub kept: &'a Pod,
    /// The Node that it is on in the snapshot.
    pub home: Option<NodeId>,
    pub class: Class,
    /// As in `DrainStyle`, but with its Deployment's own mode applied.
    pub surge: Option<SurgeMode>,
    pub volumes: Vec<&'a Volume>,
}

/// The Nodes that share a value of one label are a domain.
#[derive(Default)]
pub(crate) struct Topology {
    /// By Node.
    pub domain_of: Vec<Option<usize>>,
    /// By domain.
    pub nodes_in: Vec<Vec<NodeId>>,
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
        if snapshot.topology_keys.len() > MOST_TOPOLOGY_KEYS {
            return Err(too_complex(&format!(
                "its pods use more than {MOST_TOPOLOGY_KEYS} topology keys"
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
        let webhooks = snapshot
            .webhooks
            .iter()
            .enumerate()
            .filter_map(|(id, webhook)| {
                Some((*snapshot.webhook_backends.get(&webhook.service)?, id))
            });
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
            memberships: Memberships::new(snapshot, pods.iter().map(|pod| pod.kept.identity))?,
            budgets_by_selection,
            repellers,
            webhooks: webhooks.collect(),
            topologies: snapshot
                .topology_keys
                .iter()
                .map(|key| Topology::new(key, &nodes))
                .collect(),
            admissions: vec![OnceCell::new(); snapshot.node_rules.len().min(MOST_REMEMBERED_RULES)],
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

    /// A drain's own conditions for a surge, as far as a snapshot shows them.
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
        let ModelPod { kept, volumes, .. } = &self.pods[pod];
        if kept.health != Health::Healthy {
            return Some("it is not Ready".to_owned());
        }
        if let Some(mode) = volumes.iter().find_map(|it| it.exclusive_mode.as_ref()) {
            return Some(format!("it has a volume that is {mode}"));
        }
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

impl<'a> ModelPod<'a> {
    fn new(
        snapshot: &'a Snapshot,
        kept: &'a Pod,
        home: Option<NodeId>,
        style: &DrainStyle,
    ) -> Self {
        let Identity { namespace, labels } = &snapshot.identities[kept.identity];
        let class = if kept.belongs_to_node {
            Class::skip(Basis::DaemonSet)
        } else if style.is_skipped || !style.pod_selector.matches(labels) {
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
                .get(&snapshot.owners[kept.owner?].workload)?
                .surge
        };
        let volume = |claim: &String| snapshot.volumes.get(&(namespace.clone(), claim.clone()));
        Self {
            kept,
            home,
            class,
            surge: style.surge.map(|mode| own_mode().unwrap_or(mode)),
            volumes: kept.claims.iter().filter_map(volume).collect(),
        }
    }
}

/// In the order of their names.
fn model_pods<'a>(
    snapshot: &'a Snapshot,
    nodes: &[Cow<Node>],
    style_of: impl Fn(&str) -> DrainStyle,
) -> Vec<ModelPod<'a>> {
    let styles: Vec<_> = nodes.iter().map(|node| style_of(&node.name)).collect();
    let unscheduled = DrainStyle::default();
    let mut kept: Vec<&Pod> = snapshot.pods.iter().collect();
    kept.sort_by_key(|pod| (&snapshot.identities[pod.identity].namespace, &pod.name));
    let mut pods = Vec::with_capacity(kept.len());
    for pod in kept {
        let home = find_node(nodes, &pod.node);
        // No drain waits for a kubelet that cannot answer.
        let is_abandoned = pod.health == Health::StuckTerminating
            && home.is_none_or(|home| nodes[home].is_unreachable);
        if !is_abandoned {
            let style = home.map_or(&unscheduled, |home| &styles[home]);
            pods.push(ModelPod::new(snapshot, pod, home, style));
        }
    }
    pods
}

fn find_node(sorted: &[Cow<Node>], name: &str) -> Option<NodeId> {
    sorted
        .binary_search_by(|node| node.name.as_str().cmp(name))
        .ok()
}

fn new_node_like(template: &Node, id: NodeId) -> Node {
    // No real Node has a space in its name.
    let name = format!("new Node {id}");
    let mut node = template.clone();
    node.labels.insert(HOSTNAME.to_owned(), name.clone());
    // Local storage drivers label each Node with its own name, and tie volumes to that.
    for value in node
        .labels
        .values_mut()
        .filter(|value| **value == template.name)
    {
        value.clone_from(&name);
    }
    node.taints.retain(|taint| {
        !PASSING_TAINTS
            .iter()
            .any(|prefix| taint.key.starts_with(prefix))
    });
    Node {
        name,
        takes_pods: true,
        is_ready: true,
        is_unreachable: false,
        ..node
    }
}

impl Topology {
    fn new(key: &str, nodes: &[Cow<Node>]) -> Self {
        let mut topology = Self::default();
        let mut domains = HashMap::new();
        for (id, node) in nodes.iter().enumerate() {
            let domain = node.labels.get(key).map(|value| {
                *domains.entry(value).or_insert_with(|| {
                    topology.nodes_in.push(Vec::new());
                    topology.nodes_in.len() - 1
                })
            });
            if let Some(domain) = domain {
                topology.nodes_in[domain].push(id);
            }
            topology.domain_of.push(domain);
        }
        topology
    }
}
