//! The chain from each owned resource down to what holds it, such as `vpc-1 ← subnet-2 ← eni-3 ← RDS`.

use offramp::infra_teardown::v1::ResourceClass;
use offramp::{Blocker, BlockerReason};

use super::{Actor, GraphNode};
use crate::inventory::{Kind, Resource};

/// One blocker for each root: a resource at the bottom of the graph that holds up the teardown, and that offramp cannot
/// remove itself. Roots for which `is_expected` is true are left out.
pub(super) fn blockers(
    nodes: &[GraphNode],
    is_expected: impl Fn(&GraphNode) -> bool,
) -> Vec<Blocker> {
    // For each node that holds up something owned: the next node up in its chain.
    let mut above: Vec<Option<usize>> = vec![None; nodes.len()];
    let mut pending: Vec<usize> = (0..nodes.len())
        .filter(|at| nodes[*at].verdict.is_owned() && !nodes[*at].resource.is_default)
        .collect();
    while let Some(held) = pending.pop() {
        for &holder in &nodes[held].held_by {
            // One group holds another by a rule, which has a blocker of its own.
            if nodes[holder].resource.kind == Kind::SecurityGroup
                && nodes[held].resource.kind == Kind::SecurityGroup
            {
                continue;
            }
            // A node may hold several others, and its chain shows only one. An interface reads best, then a subnet.
            // Otherwise the lowest index wins, which is the kind nearest the top of the graph.
            let rank = |at: usize| {
                (
                    nodes[at].resource.kind != Kind::NetworkInterface,
                    nodes[at].resource.kind != Kind::Subnet,
                    at,
                )
            };
            // An interface that is not owned may itself be held by its parent, so the chain goes on through it.
            if above[holder].is_none()
                && !nodes[holder].verdict.is_owned()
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
        let is_held_by_parent =
            node.resource.kind == Kind::NetworkInterface && !node.held_by.is_empty();
        if node.verdict.is_owned() {
            node.held_by.is_empty() && !node.resource.is_default
        } else {
            above[*at].is_some() && !is_held_by_parent
        }
    };
    (0..nodes.len())
        .filter(is_root)
        .filter(|root| !is_expected(&nodes[*root]))
        .filter_map(|root| chain(nodes, &above, root))
        .collect()
}

/// The blocker for the chain that ends at `root`. None if offramp can delete the root itself.
fn chain(nodes: &[GraphNode], above: &[Option<usize>], root: usize) -> Option<Blocker> {
    const LONGEST: usize = 6;
    let mut path: Vec<&Resource> = std::iter::successors(Some(root), |at| above[*at])
        .take(LONGEST)
        .map(|at| &nodes[at].resource)
        .collect();
    path.reverse();
    let GraphNode {
        resource, verdict, ..
    } = &nodes[root];
    let top = path.first()?.reference();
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
        let mut remedy = format!("For {}: {}.", resource.reference(), verdict.remedy);
        if top.kind == Kind::SecurityGroup.name() {
            remedy += &format!(
                " It is enough to give it another security group in place of {}.",
                top.name
            );
        }
        Blocker::lasting(
            reason,
            top.clone(),
            format!("{ids}{cause}: {}", verdict.remedy),
        )
        .with_remedy(remedy)
    };
    let blocker = match (verdict.class, verdict.actor) {
        _ if resource.is_being_deleted()
            || (verdict.actor == Actor::Aws && !resource.is_default) =>
        {
            let doing = if resource.kind == Kind::Volume {
                "detaching"
            } else {
                "removing"
            };
            Blocker::passing(
                BlockerReason::CloudDeletionPending,
                top,
                format!("{ids}: AWS is {doing} it"),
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
