//! Whose a resource is. Being in the VPC, being used by the cluster, or having the cluster's tag proves nothing.
//!
//! A verdict has two parts. `proof` looks for a maker's marks. What is proven may still have a reason to stay, which
//! `keep` knows. Interfaces and volumes also depend on what they are attached to, and load balancers on their targets.
//! Those have files of their own.

use std::collections::{HashMap, HashSet};

use super::interfaces::Parent;
use super::makers::{self, Maker, Tie};
use super::tags::{Claims, ClusterTag, Names};
use super::targets::Backends;
use super::verdict::{ASK_ITS_OWNER, Actor, Verdict};
use super::{Network, Terms, aws_cli};
use crate::inventory::{GroupRule, Inventory, Kind, Resource};

/// Gives verdicts. A verdict can depend on other resources, such as an interface's instance, so this holds what one
/// inventory says about them.
#[derive(Debug, Default)]
pub(crate) struct Judge {
    pub(super) terms: Terms,
    pub(super) names: Names,
    pub(super) unlisted: HashSet<Kind>,
    /// The verdict on the VPC itself. None once the VPC is gone.
    pub(super) vpc: Option<Verdict>,
    pub(super) owns_vpc: bool,
    /// The VPC has the provider's tag for this cluster. The provider goes by that tag alone, whoever else uses the VPC.
    pub(super) provider_deletes_vpc: bool,
    dhcp_options: String,
    has_tenant: bool,
    /// The security groups that are proven to be the cluster's.
    pub(super) own_groups: HashSet<String>,
    /// The EKS clusters that are, or may be, this cluster.
    pub(super) eks_names: HashSet<String>,
    /// For each volume that goes with an instance: that instance.
    pub(super) doomed_volumes: HashMap<String, String>,
    /// For each instance that would take with it a volume that has to stay: that volume, and why.
    pub(super) endangered_volumes: HashMap<String, String>,
    /// The instances, load balancers, NAT gateways and endpoints, under each key by which an interface can be traced to
    /// them: their own id, the ids of the interfaces that they list, and a load balancer's interface description.
    pub(super) parents: HashMap<String, Parent>,
    /// For each interface: whether it goes, so that its Elastic IP comes free.
    pub(super) interface_goes: HashMap<String, bool>,
    pub(super) backends: Backends,
    pub(super) namesakes_vpc: Option<String>,
}

impl Judge {
    pub(super) fn new(inventory: &Inventory, terms: &Terms) -> Self {
        let mut judge = Self {
            terms: terms.clone(),
            names: Names::new(&terms.scope, inventory),
            unlisted: inventory.unlisted.keys().copied().collect(),
            namesakes_vpc: inventory.namesakes_vpc.clone(),
            ..Self::default()
        };
        if let Some(vpc) = inventory.vpc() {
            let proof = judge.proof(vpc);
            // A Cluster only borrows the VPC of a stack, even one of its own name.
            let is_borrowed =
                makers::stack_of(vpc, &proof).is_some() && terms.network != Network::Delete;
            judge.owns_vpc = proof.is_owned() && !is_borrowed;
            judge.provider_deletes_vpc = judge.names.claims(vpc).provider_tag().is_some();
            judge.dhcp_options.clone_from(&vpc.dhcp_options);
            judge.vpc = Some(judge.verdict(vpc));
        }
        judge.own_groups = inventory
            .of_kind(Kind::SecurityGroup)
            .filter(|group| !group.is_default && judge.proof(group).is_owned())
            .map(|group| group.id.clone())
            .collect();
        judge.eks_names = judge.find_eks_names(inventory);
        judge.learn_volumes(inventory);
        judge.learn_targets(inventory);
        judge.learn_interfaces(inventory);
        // GuardDuty's endpoint is the cluster's only while the VPC has no tenant, and tenants are found by judging the
        // interfaces. So if there is one, the interfaces and their parents are judged a second time.
        let mut resources = inventory.resources.iter();
        if resources.any(|resource| judge.is_tenant(resource, &judge.verdict(resource))) {
            judge.has_tenant = true;
            judge.learn_interfaces(inventory);
        }
        judge
    }

    pub(crate) fn verdict(&self, resource: &Resource) -> Verdict {
        if let Some(vpc) = self.vpc.as_ref().filter(|_| resource.is_default) {
            return Verdict {
                actor: Actor::Aws,
                maker: None,
                evidence: "the VPC's default, which goes with it".to_owned(),
                ..vpc.clone()
            };
        }
        match resource.kind {
            Kind::NetworkInterface => self.judge_interface(resource),
            Kind::Volume => self.judge_volume(resource),
            Kind::DhcpOptions => self.judge_dhcp_options(resource),
            _ => match self.maker_for_vpc(resource) {
                Some(maker) => self.made_for_vpc(maker),
                None => self.apply_terms(resource, self.proof(resource)),
            },
        }
    }

    /// The verdict by marks and tags alone.
    pub(super) fn proof(&self, resource: &Resource) -> Verdict {
        let claims = self.names.claims(resource);
        let Some(tag) = claims.owned.first() else {
            return match claims.objection() {
                Some(tag) => Verdict::foreign(format!("tag {tag}"), ASK_ITS_OWNER),
                None => Verdict::foreign("no tag of this cluster", ASK_ITS_OWNER),
            };
        };
        if let Some(shared) = claims.shared {
            return Verdict::foreign(format!("tag {shared}"), ASK_ITS_OWNER);
        }
        if let Some(other) = claims.other_cluster {
            return Verdict::kept(
                format!("tag {tag}, but also {other}"),
                "remove the other cluster's tag, or for EKS name both clusters",
            );
        }
        match makers::find(resource, &claims) {
            // kops keeps its clusters in a state store, which offramp cannot read.
            Some(maker) if maker.is_kops() && !self.terms.options.trust_cluster_tags => Verdict {
                is_only_tagged: true,
                ..marked_and_tagged(maker, resource, &claims, tag)
                    .but("kops may still manage it", "delete the cluster with kops")
            },
            Some(maker) => marked_and_tagged(maker, resource, &claims, tag),
            None if self.terms.options.trust_cluster_tags => Verdict::owned(
                Actor::Offramp,
                format!("tag {tag}, which trust-cluster-tags takes as proof"),
            ),
            None => Verdict {
                is_only_tagged: true,
                ..Verdict::kept(
                    format!("tag {tag}, but no maker's mark"),
                    "delete or move it yourself",
                )
            },
        }
    }

    /// The maker of a resource that serves the whole VPC, unless a tag gives the resource to somebody.
    fn maker_for_vpc(&self, resource: &Resource) -> Option<&'static Maker> {
        let claims = self.names.claims(resource);
        let maker = makers::find(resource, &claims)?;
        (maker.tie == Tie::Vpc && claims.objection().is_none()).then_some(maker)
    }

    /// The verdict on a resource that serves the whole VPC. It is the cluster's only if the VPC is, and has no tenant.
    fn made_for_vpc(&self, maker: &'static Maker) -> Verdict {
        let made = format!("made by {}", maker.name);
        // Tenants are found by their interfaces, so without that listing there may be one.
        let may_have_tenant = self.has_tenant || self.unlisted.contains(&Kind::NetworkInterface);
        let verdict = if !self.owns_vpc || may_have_tenant {
            Verdict::foreign(
                format!("{made}, for a VPC that is not this cluster's alone"),
                "it goes once the VPC has no other tenant",
            )
        } else if self.terms.network == Network::Keep {
            Verdict::kept(format!("{made}, for a VPC that stays"), "")
        } else {
            Verdict::owned(
                Actor::Offramp,
                format!("{made}, in an owned VPC with no other tenant"),
            )
        };
        verdict.made_by(Some(maker))
    }

    /// No maker in the table creates these, and they cost nothing. They are listed so that they are not forgotten.
    fn judge_dhcp_options(&self, options: &Resource) -> Verdict {
        match self.names.claims(options).owned.first() {
            Some(tag) => Verdict::kept(
                format!(
                    "tag {tag}, but other VPCs may use them; once none does, run `{}`",
                    aws_cli::deleting(options, &self.terms.scope.region)
                ),
                "",
            ),
            None => Verdict::foreign("the VPC uses them, and they outlive it", ""),
        }
    }

    /// Something that lives in the VPC, and is not proven to be the cluster's or is kept for somebody else.
    pub(super) fn is_tenant(&self, resource: &Resource, verdict: &Verdict) -> bool {
        let lives_here = match resource.kind {
            Kind::NetworkInterface => self.stands_for_tenant(resource),
            Kind::Endpoint => {
                !resource.interfaces.is_empty() && self.maker_for_vpc(resource).is_none()
            }
            Kind::Instance | Kind::NatGateway | Kind::LoadBalancer | Kind::ClassicLoadBalancer => {
                true
            }
            _ => false,
        };
        // An instance with the cluster's tag counts as one of its Nodes, and so stops everything anyway.
        let may_be_foreign = verdict.is_only_tagged && resource.kind != Kind::Instance;
        let serves_others = verdict.is_kept() && self.others_target(resource).is_some();
        lives_here
            && !resource.is_gone()
            && (verdict.is_foreign() || may_be_foreign || serves_others)
    }

    /// Whether offramp may take `rule` out of the group judged `referrer`, so that the group judged `named` can go. It
    /// may in an owned group. In any other, the named group must be owned, and its maker must have written the rule.
    pub(crate) fn may_revoke(referrer: &Verdict, rule: &GroupRule, named: &Verdict) -> bool {
        let is_makers_rule = named
            .maker
            .is_some_and(|maker| maker.wrote_rule(&rule.description));
        referrer.is_owned() || (named.is_owned() && is_makers_rule)
    }

    /// Whether it is an address or a gateway whose tie to the VPC can be seen right now.
    pub(super) fn shows_link(&self, resource: &Resource) -> bool {
        match resource.kind {
            Kind::ElasticIp => resource
                .interfaces
                .iter()
                .any(|id| self.interface_goes.contains_key(id)),
            Kind::InternetGateway => !resource.vpc.is_empty(),
            _ => false,
        }
    }

    /// Listings of what has no VPC return the whole region. This picks out what has to do with the cluster.
    pub(super) fn is_relevant(&self, resource: &Resource) -> bool {
        if resource.is_gone() {
            return false;
        }
        let is_named = self.terms.named_volumes.contains(&resource.id);
        if is_named || self.terms.is_only_for_volumes() {
            return is_named;
        }
        let mut exposed = resource.load_balancers.iter();
        !resource.vpc.is_empty()
            || resource.id == self.dhcp_options
            || self.reclaim(resource).is_some()
            || self.shows_link(resource)
            || exposed.any(|arn| self.parents.contains_key(arn))
            || self
                .doomed_with(resource)
                .is_some_and(|instance| !instance.verdict.is_foreign())
            || !self.names.claims(resource).owned.is_empty()
    }
}

/// The evidence lists the maker's marks, and the cluster's tag unless that is one of them.
fn marked_and_tagged(
    maker: &'static Maker,
    resource: &Resource,
    claims: &Claims,
    tag: &ClusterTag,
) -> Verdict {
    let mut marks = maker.marks_on(resource, claims);
    let names_cluster = |tag: &ClusterTag| marks.contains(&format!("tag {tag}"));
    if !claims.owned.iter().any(names_cluster) {
        marks.push(format!("tag {tag}"));
    }
    let evidence = format!("made by {} ({})", maker.name, marks.join(", "));
    Verdict::owned(Actor::Offramp, evidence).made_by(Some(maker))
}
