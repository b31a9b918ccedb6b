//! What stops deletions that the graph alone would allow, and the chain from each owned resource to what holds it.

use offramp::infra_teardown::v1::ResourceClass;
use offramp::{Blocker, BlockerReason, ObjectRef, text};

use super::{Actor, Judge, Network, Node, Terms};
use crate::inventory::{Inventory, Kind, Resource};

pub(super) struct Holds {
    /// Nothing is deleted.
    everything: Option<Blocker>,
    /// Owned instances are still there, and go first.
    instances_first: bool,
    /// Routes, gateways and subnets stay.
    network: Option<Blocker>,
    tenants: Vec<usize>,
    owns_vpc: bool,
}

fn references(nodes: &[&Node]) -> Vec<ObjectRef> {
    nodes.iter().map(|node| node.resource.reference()).collect()
}

impl Holds {
    pub(super) fn find(
        nodes: &[Node],
        inventory: &Inventory,
        judge: &Judge,
        terms: &Terms,
    ) -> Self {
        let vpc = ObjectRef::named("Vpc", &terms.scope.vpc_id);
        let hold = |reason, causes: Vec<ObjectRef>, message: &str, remedy: &str| {
            let message = format!("{message}: {}", text::capped_list(&causes, 3));
            (!causes.is_empty()).then(|| {
                Blocker::lasting(reason, vpc.clone(), message)
                    .with_causes(causes)
                    .with_remedy(remedy)
            })
        };
        let select = |wanted: &dyn Fn(&Node) -> bool| {
            nodes.iter().filter(|node| wanted(node)).collect::<Vec<_>>()
        };
        let kept = |node: &Node| node.verdict.class == ResourceClass::Kept;

        let alive = select(&|node| {
            (kept(node) && node.resource.kind == Kind::Instance) || judge.is_of_eks(&node.resource)
        });
        let remedy = alive
            .first()
            .map(|node| format!("If it is dead, {}.", node.verdict.remedy))
            .unwrap_or_default();
        let alive = hold(
            BlockerReason::ClusterAlive,
            references(&alive),
            "nothing is deleted while the cluster looks alive",
            &remedy,
        );
        let blind = [Kind::Instance, Kind::NetworkInterface]
            .iter()
            .find_map(|kind| inventory.unlisted.get(kind))
            .map(|failure| {
                let blocker = failure.to_blocker(vpc.clone());
                Blocker {
                    message: format!(
                        "nothing is deleted, because the cluster cannot be shown to be dead: {}",
                        blocker.message
                    ),
                    ..blocker
                }
            });

        let tenants: Vec<usize> = (0..nodes.len())
            .filter(|at| judge.is_tenant(&nodes[*at].resource, &nodes[*at].verdict))
            .collect();
        let named: Vec<_> = tenants
            .iter()
            .map(|at| nodes[*at].resource.reference())
            .collect();
        let move_them = "Delete or move them.";
        let shielding = (judge.provider_deletes_vpc && terms.network == Network::LeaveToProvider).then(|| {
            let message = "nothing is deleted, so as not to help the provider remove the network of foreign tenants";
            hold(BlockerReason::ForeignResource, named.clone(), message, move_them)
        });
        let staying = references(&select(&|node| {
            kept(node) && node.resource.kind.is_load_balancer()
        }));
        let network = hold(
            BlockerReason::ForeignResource,
            named,
            "the network stays, for foreign tenants",
            move_them,
        )
        .or_else(|| {
            hold(
                BlockerReason::KeptResource,
                staying,
                "the network stays, for what is kept",
                move_them,
            )
        })
        // A route table may serve a foreign subnet that the listing did not show.
        .or_else(|| {
            inventory
                .unlisted
                .get(&Kind::Subnet)
                .map(|failure| failure.to_blocker(vpc.clone()))
        });
        Self {
            everything: terms
                .hold
                .clone()
                .or(blind)
                .or(alive)
                .or(shielding.flatten()),
            instances_first: nodes
                .iter()
                .any(|node| node.is_owned() && node.resource.kind == Kind::Instance),
            network,
            tenants,
            owns_vpc: judge.owns_vpc || judge.provider_deletes_vpc,
        }
    }

    pub(super) fn stop(&self, resource: &Resource) -> bool {
        self.everything.is_some()
            || (self.instances_first && resource.kind != Kind::Instance)
            || (self.network.is_some() && resource.kind.is_network())
    }

    pub(super) fn tenants_of_owned_vpc(&self, nodes: &[Node]) -> Vec<ObjectRef> {
        self.tenants
            .iter()
            .filter(|_| self.owns_vpc)
            .map(|at| nodes[*at].resource.reference())
            .collect()
    }

    pub(super) fn blockers(self, nodes: &[Node], inventory: &Inventory) -> Vec<Blocker> {
        let mut blockers = chains(nodes);
        let unlisted = inventory.unlisted.iter().map(|(kind, failure)| {
            failure.to_blocker(ObjectRef::named("Listing", format!("{kind:?}")))
        });
        blockers.extend(unlisted);
        let ours = |node: &&Node| node.is_owned() && node.verdict.actor == Actor::Offramp;
        // A chain that ends at the tenant says the same, and better.
        let explained = blockers
            .iter()
            .any(|blocker| blocker.reason() == BlockerReason::ForeignResource);
        let network = self.network.filter(|_| {
            !explained
                && nodes
                    .iter()
                    .filter(ours)
                    .any(|node| node.resource.kind.is_network())
        });
        blockers.extend(
            self.everything
                .filter(|_| nodes.iter().any(Node::is_owned))
                .or(network),
        );
        blockers
    }
}

/// One blocker for each thing at the bottom of the graph that offramp cannot remove.
fn chains(nodes: &[Node]) -> Vec<Blocker> {
    // For each node that holds up something owned: the highest thing in the graph that it holds.
    let mut above: Vec<Option<usize>> = vec![None; nodes.len()];
    let mut pending: Vec<usize> = (0..nodes.len())
        .filter(|at| nodes[*at].is_owned() && !nodes[*at].resource.is_default)
        .collect();
    while let Some(held) = pending.pop() {
        for &holder in &nodes[held].held_by {
            // Kinds are ordered from the top down, but a chain reads best through an interface and its subnet.
            let rank = |at: usize| {
                (
                    nodes[at].resource.kind != Kind::NetworkInterface,
                    nodes[at].resource.kind != Kind::Subnet,
                    at,
                )
            };
            if above[holder].is_none()
                && !nodes[holder].is_owned()
                && nodes[holder].resource.kind == Kind::NetworkInterface
            {
                pending.push(holder);
            }
            above[holder] = above[holder]
                .into_iter()
                .chain([held])
                .min_by_key(|at| rank(*at));
        }
    }
    let is_root = |at: &usize| {
        let node = &nodes[*at];
        let through_its_maker =
            node.resource.kind == Kind::NetworkInterface && !node.held_by.is_empty();
        if node.is_owned() {
            node.held_by.is_empty() && !node.resource.is_default
        } else {
            above[*at].is_some() && !through_its_maker
        }
    };
    (0..nodes.len())
        .filter(is_root)
        .filter_map(|root| chain(nodes, &above, root))
        .collect()
}

fn chain(nodes: &[Node], above: &[Option<usize>], root: usize) -> Option<Blocker> {
    const LONGEST: usize = 6;
    let mut path: Vec<&Resource> = std::iter::successors(Some(root), |at| above[*at])
        .take(LONGEST)
        .map(|at| &nodes[at].resource)
        .collect();
    path.reverse();
    let (
        Node {
            resource, verdict, ..
        },
        top,
    ) = (&nodes[root], path.first()?.reference());
    let ids = path
        .iter()
        .map(|resource| resource.short_id())
        .collect::<Vec<_>>()
        .join(" ← ");
    let stays = |reason, class: &str| {
        let cause = if resource.kind == Kind::NetworkInterface {
            format!(" ← {} ({class})", verdict.evidence)
        } else {
            format!(" ({class}, {})", verdict.evidence)
        };
        Blocker::lasting(
            reason,
            top.clone(),
            format!("{ids}{cause}: {}", verdict.remedy),
        )
        .with_remedy(format!("For {}: {}.", resource.reference(), verdict.remedy))
    };
    let blocker = match (verdict.class, verdict.actor) {
        _ if resource.is_going() || (verdict.actor == Actor::Aws && !resource.is_default) => {
            Blocker::passing(
                BlockerReason::CloudDeletionPending,
                top,
                format!("{ids}: AWS is removing it"),
            )
            .with_remedy("Wait; this can take minutes.")
        }
        (ResourceClass::Owned, Actor::Provider) => Blocker::passing(
            BlockerReason::WaitingForClusterApi,
            top,
            format!("{ids}: the provider has yet to delete it"),
        )
        .with_remedy("If this lasts, read the conditions of the provider's object."),
        (ResourceClass::Owned, _) => return None,
        (ResourceClass::Kept, _) => stays(BlockerReason::KeptResource, "kept"),
        _ => stays(BlockerReason::ForeignResource, "foreign"),
    };
    Some(blocker.with_causes(path.iter().skip(1).map(|resource| resource.reference())))
}
