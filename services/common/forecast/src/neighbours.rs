//! The rules that depend on other pods: required affinity, anti-affinity, and topology spread that must be met.
//! They follow the scheduler's InterPodAffinity and PodTopologySpread filters.

use std::collections::HashMap;

use crate::model::Topology;
use crate::snapshot::Spread;
use crate::world::{Standing, World};
use crate::{Lack, NodeId, PodId};

/// Looking a pod's domain up and counting it takes about as long as looking at this many Nodes.
const WORK_PER_POD: usize = 4;

/// Where the pods are that matter to one pod, at one moment.
#[derive(Default)]
pub(crate) struct Neighbours<'a> {
    attracting: Vec<Census<'a>>,
    /// No pod that it is drawn to runs anywhere, but it is one itself, so it may start the group.
    is_first_of_its_kind: bool,
    repelling: Vec<Census<'a>>,
    /// Each with the most pods that a domain may have before this one is added.
    spreading: Vec<(Census<'a>, usize)>,
}

/// How many of some pods each domain has.
struct Census<'a> {
    topology: &'a Topology,
    counts: HashMap<usize, usize>,
}

impl<'a> Census<'a> {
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

    /// None if the Node lacks the label.
    fn beside(&self, node: NodeId) -> Option<usize> {
        self.topology.domain_of[node].map(|domain| self.in_domain(domain))
    }
}

impl<'a> Neighbours<'a> {
    pub(crate) fn of(world: &World<'a>, pod: PodId) -> Self {
        let model = world.model;
        let needs = model.needs(pod);
        let members = &model.memberships.members;
        let mut neighbours = Self::default();

        // Only a pod that matches every one of the terms attracts.
        let attracts = |other| {
            needs
                .affinity
                .iter()
                .all(|term| model.selections_of(other).contains(&term.selection))
        };
        for term in &needs.affinity {
            let census = Census::new(
                world,
                term.topology_key,
                &members[term.selection],
                |other, _| attracts(other),
            );
            neighbours.attracting.push(census);
        }
        neighbours.is_first_of_its_kind =
            attracts(pod) && neighbours.attracting.iter().all(|it| it.counts.is_empty());

        for term in &needs.anti_affinity {
            neighbours.repelling.push(Census::new(
                world,
                term.topology_key,
                &members[term.selection],
                |_, _| true,
            ));
        }
        // Anti-affinity also keeps out a pod that has none of its own.
        for selection in model.selections_of(pod) {
            for (topology_key, repellers) in &model.repellers[*selection] {
                neighbours
                    .repelling
                    .push(Census::new(world, *topology_key, repellers, |_, _| true));
            }
        }

        for spread in &needs.spread {
            let is_counted = |node| counts_for_spread(world, pod, spread, node);
            let term = spread.term;
            let census = Census::new(
                world,
                term.topology_key,
                &members[term.selection],
                |_, node| is_counted(node),
            );
            let itself = usize::from(model.selections_of(pod).contains(&term.selection));
            let most = (fewest_in_a_domain(&census, spread, is_counted) + spread.max_skew)
                .saturating_sub(itself);
            neighbours.spreading.push((census, most));
        }
        neighbours
    }

    pub(crate) fn allow(&self, node: NodeId) -> Result<(), Lack> {
        let has_company = |census: &Census| {
            census
                .beside(node)
                .is_some_and(|pods| pods > 0 || self.is_first_of_its_kind)
        };
        if !self.attracting.iter().all(has_company) {
            return Err(Lack::Affinity);
        }
        if self
            .repelling
            .iter()
            .any(|census| census.beside(node).is_some_and(|pods| pods > 0))
        {
            return Err(Lack::AntiAffinity);
        }
        let stays_even = |(census, most): &(Census, usize)| {
            census.beside(node).is_some_and(|pods| pods <= *most)
        };
        if !self.spreading.iter().all(stays_even) {
            return Err(Lack::Spread);
        }
        Ok(())
    }
}

/// A cordoned Node still counts, unless the constraint honours taints. So the Node that is being emptied can be
/// the domain with the fewest pods, and keep every other domain from taking one more.
fn counts_for_spread(world: &World, pod: PodId, spread: &Spread, node: NodeId) -> bool {
    let model = world.model;
    let needs = model.needs(pod);
    let admission = model.admission(needs.node_rules, node);
    let is_tolerated = || {
        admission.is_tolerated
            && (world.standing[node] != Standing::Closed || model.tolerates_cordon(pod))
    };
    let has_label =
        |spread: &Spread| model.topologies[spread.term.topology_key].domain_of[node].is_some();
    world.count_work(1);
    world.standing[node] != Standing::Absent
        && needs.spread.iter().all(has_label)
        && (admission.is_selected || !spread.honours_affinity)
        && (!spread.honours_taints || is_tolerated())
}

fn fewest_in_a_domain(
    census: &Census,
    spread: &Spread,
    is_counted: impl Fn(NodeId) -> bool,
) -> usize {
    let mut domains = 0;
    let mut fewest = None;
    for (domain, nodes) in census.topology.nodes_in.iter().enumerate() {
        let pods = census.in_domain(domain);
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
