//! Holds: what stops deletions that the graph alone would allow.
//!
//! Nothing is deleted while the cluster may be alive, or while the provider is still deleting its machines. The network
//! stays while a tenant or a kept load balancer may need it. A listing that failed counts as if it had shown the reason
//! to wait.

use offramp::{Blocker, BlockerReason, ObjectRef, text};

use super::makers::Maker;
use super::{GraphNode, Judge, Network, Provider};
use crate::inventory::{Inventory, Kind, Resource};

const MOVE_THEM: &str = "Delete or move them.";

pub(super) struct Holds {
    /// Why nothing at all may be deleted.
    pub everything: Option<Blocker>,
    /// Why routes, gateways and subnets must stay.
    pub network: Option<Blocker>,
    /// The provider is still deleting instances or the EKS cluster. Until then, they are not reported as blockers.
    pub waits_for_provider: bool,
    /// Kubernetes and a complete listing both say that the provider has deleted its instances and the EKS cluster.
    pub provider_is_past_machines: bool,
    /// Neither Kubernetes nor AWS shows that the cluster is dead.
    pub may_be_alive: bool,
    pub tenants: Vec<ObjectRef>,
    /// Owned instances are still there, and go first.
    instances_first: bool,
    /// An owned load balancer may still have a target that answers, and would then need the network.
    awaits_target: bool,
    /// Load balancers could not be listed. A target group that is in use then stays, because its load balancer may.
    balancers_unlisted: bool,
}

impl Holds {
    pub(super) fn find(nodes: &[GraphNode], inventory: &Inventory, judge: &Judge) -> Self {
        let terms = &judge.terms;
        let vpc = ObjectRef::named("Vpc", &terms.scope.vpc_id);
        let tenants = references(nodes, |node| judge.is_tenant(&node.resource, &node.verdict));
        let waiting = waiting_for_provider(nodes, judge);
        let waits_for_provider = waiting.is_some();
        let too_early = terms
            .hold
            .clone()
            .or_else(|| cannot_show_death(inventory, &vpc))
            .or(waiting);
        let alive = looks_alive(nodes, judge, &vpc);
        // A Cluster that is past its provider's machines is dead, whatever instances it has left behind.
        let has_control_plane =
            |node: &GraphNode| judge.is_of_eks(&node.resource) && !node.resource.is_unattached();
        let shows_life = alive.is_some()
            && (terms.network == Network::Delete || nodes.iter().any(has_control_plane));
        Self {
            may_be_alive: too_early.is_some() || shows_life,
            waits_for_provider,
            provider_is_past_machines: terms.provider.is_some() && too_early.is_none(),
            everything: too_early
                .or(alive)
                .or_else(|| shield_tenants(judge, &tenants, &vpc)),
            network: keep_network(nodes, inventory, &tenants, &vpc),
            instances_first: nodes
                .iter()
                .any(|node| node.verdict.is_owned() && node.resource.kind == Kind::Instance),
            awaits_target: nodes.iter().any(|node| {
                node.verdict.is_owned() && judge.awaited_target(&node.resource).is_some()
            }),
            balancers_unlisted: inventory.unlisted.contains_key(&Kind::LoadBalancer),
            tenants,
        }
    }

    pub(super) fn forbid_deleting(&self, resource: &Resource) -> bool {
        self.everything.is_some()
            || (self.instances_first && resource.kind != Kind::Instance)
            || ((self.network.is_some() || self.awaits_target) && resource.kind.is_network())
            || (self.balancers_unlisted && !resource.load_balancers.is_empty())
    }
}

fn references(nodes: &[GraphNode], is_wanted: impl Fn(&GraphNode) -> bool) -> Vec<ObjectRef> {
    let wanted = nodes.iter().filter(|node| is_wanted(node));
    wanted.map(|node| node.resource.reference()).collect()
}

/// A blocker on the VPC that lists `causes`. None if there are no causes.
fn vpc_blocker(
    causes: &[ObjectRef],
    reason: BlockerReason,
    vpc: &ObjectRef,
    message: &str,
) -> Option<Blocker> {
    if causes.is_empty() {
        return None;
    }
    let message = format!("{message}: {}", text::capped_list(causes, 3));
    Some(Blocker::lasting(reason, vpc.clone(), message).with_causes(causes.to_vec()))
}

/// Instances and EKS interfaces are the signs of life. If either listing failed, the cluster may be running unseen.
fn cannot_show_death(inventory: &Inventory, vpc: &ObjectRef) -> Option<Blocker> {
    let failure = [Kind::Instance, Kind::NetworkInterface]
        .iter()
        .find_map(|kind| inventory.unlisted.get(kind))?;
    let mut blocker = failure.to_blocker(vpc.clone());
    blocker.message = format!(
        "nothing is deleted, because the cluster cannot be shown to be dead: {}",
        blocker.message
    );
    Some(blocker)
}

/// The provider's conditions usually say when it is past the machines. But it sets none if it owns no security group
/// and its garbage collection fails. So once its object is deleting, what AWS lists decides.
fn waiting_for_provider(nodes: &[GraphNode], judge: &Judge) -> Option<Blocker> {
    let Provider {
        object,
        is_deleting,
        has_signalled,
    } = judge.terms.provider.as_ref()?;
    let waiting = |message: &str, remedy: &str| {
        let blocker =
            Blocker::passing(BlockerReason::WaitingForClusterApi, object.clone(), message);
        Some(blocker.with_remedy(remedy))
    };
    let is_its_instance = |node: &GraphNode| {
        let maker = node.verdict.maker;
        node.resource.kind == Kind::Instance && maker.is_some_and(Maker::is_driven_by_provider)
    };
    // The provider signals only after it has deleted the EKS cluster. So an EKS interface that is still there long
    // after the signal has been left behind, and is no reason to wait.
    let eks_is_gone = *has_signalled && judge.terms.has_waited_for_aws;
    let is_in_use_by_eks = |node: &GraphNode| {
        let name = node.resource.eks_cluster_using_it();
        name.is_some_and(|name| judge.eks_names.contains(name))
    };
    if *is_deleting && !eks_is_gone && nodes.iter().any(is_in_use_by_eks) {
        return waiting(
            "the provider has not deleted the EKS cluster yet",
            &format!(
                "That takes about ten minutes. If it lasts, read the provider's Events: \
                 `kubectl describe {} {} -n {}`",
                object.kind.to_lowercase(),
                object.name,
                object.namespace
            ),
        );
    }
    if !is_deleting || (!has_signalled && nodes.iter().any(is_its_instance)) {
        return waiting(
            "the provider has not finished with the Cluster's machines",
            "If this lasts, see what holds its Machines: kubectl offramp why.",
        );
    }
    None
}

fn looks_alive(nodes: &[GraphNode], judge: &Judge, vpc: &ObjectRef) -> Option<Blocker> {
    // A Node's instance may be tagged `shared`. If the request names a Cluster, its deletion shows that the cluster is
    // dead. If it names only a VPC, nothing does, so such an instance counts as a sign of life.
    let is_shared_node = |node: &GraphNode| {
        let claims = judge.names.claims(&node.resource);
        judge.terms.network == Network::Delete && claims.shared.is_some()
    };
    let is_sign_of_life = |node: &GraphNode| match node.resource.kind {
        Kind::Instance => node.verdict.is_kept() || is_shared_node(node),
        _ => judge.is_of_eks(&node.resource),
    };
    let first = nodes.iter().find(|node| is_sign_of_life(node))?;
    let blocker = vpc_blocker(
        &references(nodes, is_sign_of_life),
        BlockerReason::ClusterAlive,
        vpc,
        "nothing is deleted while the cluster looks alive",
    )?;
    let remedy = match first.verdict.is_kept() {
        true => &first.verdict.remedy,
        false => "take its tag off those instances",
    };
    Some(blocker.with_remedy(format!("If it is dead, {remedy}.")))
}

/// The provider deletes its VPC's routes as soon as nothing else holds it up, even if a tenant needs them. The
/// cluster's leftovers may be all that holds it up, so offramp deletes nothing while there is a tenant.
fn shield_tenants(judge: &Judge, tenants: &[ObjectRef], vpc: &ObjectRef) -> Option<Blocker> {
    if !judge.provider_deletes_vpc || judge.terms.network != Network::LeaveToProvider {
        return None;
    }
    let blocker = vpc_blocker(
        tenants,
        BlockerReason::ForeignResource,
        vpc,
        "nothing is deleted, so as not to help the provider remove the network of foreign tenants",
    )?;
    Some(blocker.with_remedy(MOVE_THEM))
}

fn keep_network(
    nodes: &[GraphNode],
    inventory: &Inventory,
    tenants: &[ObjectRef],
    vpc: &ObjectRef,
) -> Option<Blocker> {
    let kept_balancers = references(nodes, |node| {
        node.verdict.is_kept() && node.resource.kind.is_load_balancer()
    });
    let for_tenants = vpc_blocker(
        tenants,
        BlockerReason::ForeignResource,
        vpc,
        "the network stays, for foreign tenants",
    );
    let for_balancers = vpc_blocker(
        &kept_balancers,
        BlockerReason::KeptResource,
        vpc,
        "the network stays, for what is kept",
    );
    if let Some(blocker) = for_tenants.or(for_balancers) {
        return Some(blocker.with_remedy(MOVE_THEM));
    }
    // A route table may serve a foreign subnet that the listing did not show.
    let failure = inventory.unlisted.get(&Kind::Subnet)?;
    Some(failure.to_blocker(vpc.clone()))
}
