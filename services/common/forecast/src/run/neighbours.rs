//! The rules that depend on other pods: required affinity, anti-affinity, and topology spread that must be met.
//!
//! They follow the scheduler's InterPodAffinity and PodTopologySpread filters. A domain is the Nodes that share a value
//! of a rule's topology key, such as one zone. The pods in each domain are counted once, when `Neighbours` is made, so
//! its answers hold only until the next pod moves.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::model::Topology;
use crate::snapshot::{Spread, Term};
use crate::world::{NodeState, World};
use crate::{Lack, NodeId, PodId};

/// Looking a pod's domain up and counting it takes about as long as looking at this many Nodes.
const WORK_PER_POD: usize = 4;

/// Where the pods are that matter to one pod, at one moment.
#[derive(Default)]
pub(crate) struct Neighbours<'a> {
    /// One for each affinity term. The Node's domain must have a pod in each.
    attracting: Vec<DomainCounts<'a>>,
    /// No pod matches its affinity terms yet, but it matches them itself. The scheduler lets such a pod in, or else the
    /// first pod of a group that has to stay together could never start.
    is_first_of_its_kind: bool,
    /// For the pod's own anti-affinity, and that of other pods against it. The Node's domain must have no pod in any.
    repelling: Vec<DomainCounts<'a>>,
    /// One for each spread constraint, with the most pods that a domain may have before this one is added.
    spreading: Vec<(DomainCounts<'a>, usize)>,
}

/// How many of some pods each domain has.
struct DomainCounts<'a> {
    topology: &'a Topology,
    counts: HashMap<usize, usize>,
}

impl<'a> DomainCounts<'a> {
    /// The counts as they are for the replacement of `pod`. If `pod` is still on a Node, that is a surge, and it has been
    /// isolated: with its `pod-template-hash`, it has left some selections and joined others.
    fn of_term(
        world: &World<'a>,
        pod: PodId,
        term: Term,
        counts_on: impl Fn(PodId, NodeId) -> bool,
    ) -> Self {
        let model = world.model;
        let mut pods = Cow::from(&model.memberships.members[term.selection]);
        if world.node_of(pod).is_some()
            && let Some(is_included) = model.includes_once_isolated(term.selection, pod)
        {
            pods.to_mut().retain(|other| *other != pod);
            pods.to_mut().extend(is_included.then_some(pod));
        }
        Self::new(world, term.topology_key, &pods, counts_on)
    }

    fn new(
        world: &World<'a>,
        topology_key: usize,
        pods: &[PodId],
        counts_on: impl Fn(PodId, NodeId) -> bool,
    ) -> Self {
        let topology = &world.model.topologies[topology_key];
        let mut counts = HashMap::new();
        for &pod in pods {
            let node = world.node_of(pod).filter(|node| counts_on(pod, *node));
            if let Some(domain) = node.and_then(|node| topology.domain_of[node]) {
                *counts.entry(domain).or_default() += 1;
            }
        }
        world.count_work(pods.len() * WORK_PER_POD);
        Self { topology, counts }
    }

    fn in_domain(&self, domain: usize) -> usize {
        self.counts.get(&domain).copied().unwrap_or(0)
    }

    /// The count in the Node's domain. None if the Node lacks the topology key's label.
    fn in_domain_of(&self, node: NodeId) -> Option<usize> {
        self.topology.domain_of[node].map(|domain| self.in_domain(domain))
    }
}

impl<'a> Neighbours<'a> {
    pub(crate) fn of(world: &World<'a>, pod: PodId) -> Self {
        let model = world.model;
        let needs = model.needs(pod);
        let mut neighbours = Self::default();

        // Only a pod that matches every one of the terms attracts.
        let attracts = |other| {
            needs
                .affinity
                .iter()
                .all(|term| model.selections_of(other).contains(&term.selection))
        };
        for term in &needs.affinity {
            let pod_counts = DomainCounts::of_term(world, pod, *term, |other, _| attracts(other));
            neighbours.attracting.push(pod_counts);
        }
        neighbours.is_first_of_its_kind =
            attracts(pod) && neighbours.attracting.iter().all(|it| it.counts.is_empty());

        for term in &needs.anti_affinity {
            let pod_counts = DomainCounts::of_term(world, pod, *term, |_, _| true);
            neighbours.repelling.push(pod_counts);
        }
        // Anti-affinity works both ways: the terms of pods that are already placed keep this one away too.
        for selection in model.selections_of(pod) {
            for (topology_key, repellers) in &model.repellers[*selection] {
                let pod_counts = DomainCounts::new(world, *topology_key, repellers, |_, _| true);
                neighbours.repelling.push(pod_counts);
            }
        }

        for spread in &needs.spread {
            let is_counted = |node| counts_for_spread(world, pod, spread, node);
            let term = spread.term;
            let pod_counts = DomainCounts::of_term(world, pod, term, |_, node| is_counted(node));
            let itself = usize::from(model.selections_of(pod).contains(&term.selection));
            let most = (fewest_in_a_domain(&pod_counts, spread, is_counted) + spread.max_skew)
                .saturating_sub(itself);
            neighbours.spreading.push((pod_counts, most));
        }
        neighbours
    }

    pub(crate) fn allow(&self, node: NodeId) -> Result<(), Lack> {
        let has_company = |pod_counts: &DomainCounts| {
            pod_counts
                .in_domain_of(node)
                .is_some_and(|pods| pods > 0 || self.is_first_of_its_kind)
        };
        if !self.attracting.iter().all(has_company) {
            return Err(Lack::Affinity);
        }
        if self
            .repelling
            .iter()
            .any(|pod_counts| pod_counts.in_domain_of(node).is_some_and(|pods| pods > 0))
        {
            return Err(Lack::AntiAffinity);
        }
        let stays_even = |(pod_counts, most): &(DomainCounts, usize)| {
            pod_counts
                .in_domain_of(node)
                .is_some_and(|pods| pods <= *most)
        };
        if !self.spreading.iter().all(stays_even) {
            return Err(Lack::Spread);
        }
        Ok(())
    }
}

/// Whether the Node and its pods count towards the spread constraint.
///
/// A cordoned Node still counts, unless the constraint honours taints. So the Node that is being emptied can be the
/// domain with the fewest pods, and keep every other domain from taking one more.
fn counts_for_spread(world: &World, pod: PodId, spread: &Spread, node: NodeId) -> bool {
    let model = world.model;
    let needs = model.needs(pod);
    let eligibility = model.eligibility(needs.node_rules, node);
    let is_tolerated = || {
        eligibility.is_tolerated
            && (world.node_states[node] != NodeState::Closed || model.tolerates_cordon(pod))
    };
    let has_label =
        |spread: &Spread| model.topologies[spread.term.topology_key].domain_of[node].is_some();
    world.count_work(1);
    world.node_states[node] != NodeState::Absent
        && needs.spread.iter().all(has_label)
        && (eligibility.is_selected || !spread.honours_affinity)
        && (!spread.honours_taints || is_tolerated())
}

/// The count that skew is measured from: that of the emptiest domain, or 0 if there are fewer than `minDomains`.
fn fewest_in_a_domain(
    pod_counts: &DomainCounts,
    spread: &Spread,
    is_counted: impl Fn(NodeId) -> bool,
) -> usize {
    let mut domains = 0;
    let mut fewest = None;
    for (domain, nodes) in pod_counts.topology.nodes_in.iter().enumerate() {
        let pods = pod_counts.in_domain(domain);
        if pods > 0 {
            domains += 1;
            fewest = Some(pods.min(fewest.unwrap_or(pods)));
        } else if nodes.iter().any(|node| is_counted(*node)) {
            return 0;
        }
    }
    fewest
        .filter(|_| domains >= spread.min_domains)
        .unwrap_or(0)
}
