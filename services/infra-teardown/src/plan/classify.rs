//! Whose a resource is. Being in the VPC, or being used by the cluster, proves nothing.

use std::collections::{HashMap, HashSet};

use offramp::infra_teardown::v1::ResourceClass::{self, Foreign, Kept, Owned};

use super::tags::{self, Claims};
use super::{Network, Terms};
use crate::inventory::{Inventory, Kind, Resource};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Actor {
    Offramp,
    Provider,
    /// It goes along with something else.
    Aws,
}

#[derive(Clone, Debug)]
pub(crate) struct Verdict {
    pub class: ResourceClass,
    pub actor: Actor,
    pub evidence: String,
    /// For what is not owned: what a person can do if it is in the way.
    pub remedy: &'static str,
}

impl Verdict {
    pub(super) fn owned(actor: Actor, evidence: impl Into<String>) -> Self {
        Self {
            class: Owned,
            actor,
            evidence: evidence.into(),
            remedy: "",
        }
    }

    pub(super) fn kept(evidence: impl Into<String>, remedy: &'static str) -> Self {
        Self {
            class: Kept,
            actor: Actor::Offramp,
            evidence: evidence.into(),
            remedy,
        }
    }

    pub(super) fn foreign(evidence: impl Into<String>, remedy: &'static str) -> Self {
        Self {
            class: Foreign,
            actor: Actor::Offramp,
            evidence: evidence.into(),
            remedy,
        }
    }
}

pub(super) const ASK_ITS_OWNER: &str = "have its owner delete or move it";

/// The inventory's context for judging one resource.
#[derive(Debug)]
pub(crate) struct Judge {
    pub(super) terms: Terms,
    vpc: Option<Verdict>,
    pub(super) owns_vpc: bool,
    /// The provider goes by its own tag alone, whoever else uses the VPC.
    pub(super) provider_deletes_vpc: bool,
    has_tenant: bool,
    /// What makes interfaces, by its id, its short id and the ids of the interfaces that it lists.
    pub(super) makers: HashMap<String, (Maker, Verdict)>,
    /// Each with whether it is only lingering after its maker.
    interfaces: HashMap<String, (Verdict, bool)>,
    pub(super) unlisted: HashSet<Kind>,
}

#[derive(Clone, Debug)]
pub(super) struct Maker {
    pub kind: Kind,
    pub id: String,
    pub short_id: String,
    pub is_gone: bool,
}

impl Judge {
    pub(super) fn new(inventory: &Inventory, terms: &Terms) -> Self {
        let vpc = inventory
            .resources
            .iter()
            .find(|resource| resource.kind == Kind::Vpc);
        let claims = vpc
            .map(|vpc| tags::claims(vpc, &terms.scope))
            .unwrap_or_default();
        let mut judge = Self {
            terms: terms.clone(),
            vpc: None,
            owns_vpc: claims.owned.is_some() && claims.other_cluster.is_none(),
            provider_deletes_vpc: claims.by_provider,
            has_tenant: false,
            makers: HashMap::new(),
            interfaces: HashMap::new(),
            unlisted: inventory.unlisted.keys().copied().collect(),
        };
        judge.vpc = vpc.map(|vpc| judge.verdict(vpc));
        judge.learn(inventory);
        // GuardDuty's things are the cluster's only while nobody else lives here, so they are judged twice.
        if inventory
            .resources
            .iter()
            .any(|resource| judge.is_tenant(resource, &judge.verdict(resource)))
        {
            judge.has_tenant = true;
            judge.learn(inventory);
        }
        judge
    }

    fn learn(&mut self, inventory: &Inventory) {
        use Kind::{Endpoint, Instance, NatGateway};
        for resource in inventory.resources.iter().filter(|it| {
            matches!(it.kind, NatGateway | Endpoint | Instance) || it.kind.is_load_balancer()
        }) {
            let maker = Maker {
                kind: resource.kind,
                id: resource.id.clone(),
                short_id: resource.short_id().to_owned(),
                is_gone: resource.is_gone(),
            };
            let key = if resource.kind.is_load_balancer() {
                format!("ELB {}", maker.short_id)
            } else {
                maker.id.clone()
            };
            let verdict = self.verdict(resource);
            self.makers.extend(
                resource
                    .interfaces
                    .iter()
                    .cloned()
                    .chain([key])
                    .map(|key| (key, (maker.clone(), verdict.clone()))),
            );
        }
        let interfaces = inventory
            .resources
            .iter()
            .filter(|resource| resource.kind == Kind::NetworkInterface);
        self.interfaces = interfaces
            .map(|interface| {
                (
                    interface.id.clone(),
                    (
                        self.verdict(interface),
                        self.maker_of(interface).is_none() && self.is_lingering(interface),
                    ),
                )
            })
            .collect();
    }

    /// Something foreign that lives in the VPC. An interface stands for its maker where that is not listed.
    pub(super) fn is_tenant(&self, resource: &Resource, verdict: &Verdict) -> bool {
        let lives_here = match resource.kind {
            Kind::NetworkInterface => {
                self.maker_of(resource)
                    .is_none_or(|(maker, _)| maker.is_gone)
                    && verdict.actor != Actor::Aws
            }
            Kind::Endpoint => !resource.interfaces.is_empty() && !tags::is_guardduty(resource),
            Kind::Instance | Kind::NatGateway | Kind::LoadBalancer | Kind::ClassicLoadBalancer => {
                true
            }
            _ => false,
        };
        lives_here && verdict.class == Foreign && !resource.is_gone()
    }

    /// Whether it is an address or a gateway whose tie to the VPC can be seen right now.
    pub(super) fn shows_link(&self, resource: &Resource) -> bool {
        match resource.kind {
            Kind::ElasticIp => resource
                .interfaces
                .iter()
                .any(|id| self.interfaces.contains_key(id)),
            Kind::InternetGateway => !resource.vpc.is_empty(),
            _ => false,
        }
    }

    /// Listings of what has no VPC return the whole region.
    pub(super) fn is_relevant(&self, resource: &Resource) -> bool {
        let exposes = |arn: &String| {
            self.makers.contains_key(&format!(
                "ELB {}",
                arn.split_once(":loadbalancer/").unwrap_or_default().1
            ))
        };
        let tagged = || tags::claims(resource, &self.terms.scope).owned.is_some();
        !resource.is_gone()
            && (!resource.vpc.is_empty()
                || self.shows_link(resource)
                || resource.load_balancers.iter().any(exposes)
                || tagged())
    }

    pub(crate) fn verdict(&self, resource: &Resource) -> Verdict {
        let claims = tags::claims(resource, &self.terms.scope);
        if resource.kind == Kind::NetworkInterface {
            return self.interface(resource, claims);
        }
        if let Some(vpc) = self.vpc.as_ref().filter(|_| resource.is_default) {
            return Verdict {
                actor: Actor::Aws,
                evidence: "the VPC's default, which goes with it".to_owned(),
                ..vpc.clone()
            };
        }
        if tags::is_guardduty(resource) {
            return self.guardduty();
        }
        match by_tags(claims) {
            Ok((tag, by_provider)) => self
                .reason_to_keep(resource, &tag, by_provider)
                .unwrap_or_else(|| {
                    match self.is_providers(resource.kind, by_provider)
                        && self.terms.network == Network::LeaveToProvider
                    {
                        true => Verdict::owned(
                            Actor::Provider,
                            format!("tag {tag}; the provider deletes it"),
                        ),
                        false => Verdict::owned(Actor::Offramp, format!("tag {tag}")),
                    }
                }),
            Err(verdict) => verdict,
        }
    }

    /// Some kinds the provider passes over unless it made them. Left to it, they would block its VPC for ever.
    fn is_providers(&self, kind: Kind, by_provider: bool) -> bool {
        match kind {
            Kind::Instance => false,
            Kind::Endpoint | Kind::RouteTable | Kind::NetworkAcl | Kind::NatGateway => {
                by_provider || !self.provider_deletes_vpc
            }
            _ => by_provider || kind.is_network(),
        }
    }

    fn guardduty(&self) -> Verdict {
        match (
            self.owns_vpc && !self.has_tenant && !self.unlisted.contains(&Kind::NetworkInterface),
            self.terms.network,
        ) {
            (false, _) => Verdict::foreign(
                "made by GuardDuty, for a VPC that is not this cluster's alone",
                "it goes once the VPC has no other tenant",
            ),
            (true, Network::Keep) => Verdict::kept("made by GuardDuty, for a VPC that stays", ""),
            (true, _) => Verdict::owned(
                Actor::Offramp,
                "made by GuardDuty, in an owned VPC with no other tenant",
            ),
        }
    }

    fn reason_to_keep(&self, resource: &Resource, tag: &str, by_provider: bool) -> Option<Verdict> {
        let (
            Terms {
                options,
                network,
                spared,
                links,
                ..
            },
            kind,
        ) = (&self.terms, resource.kind);
        let kept = |why: &str, remedy| Some(Verdict::kept(format!("tag {tag}, but {why}"), remedy));
        match kind {
            Kind::Volume => kept(&format!("it holds data ({})", resource.label), ""),
            Kind::EndpointService
            | Kind::TransitGatewayAttachment
            | Kind::VpnGateway
            | Kind::PeeringConnection => kept(
                "other networks may depend on it",
                "delete it yourself, once they no longer do",
            ),
            Kind::Instance if resource.is_going() || resource.is_gone() => None,
            Kind::Instance if resource.tag("aws:autoscaling:groupName").is_some() => kept(
                "its Auto Scaling group would replace it",
                "delete that group",
            ),
            Kind::Instance if !options.terminate_instances => kept(
                "it has not been terminated",
                "terminate it, or opt in with terminate-instances",
            ),
            Kind::LoadBalancer if resource.is_protected && !options.delete_protected => kept(
                "it has deletion protection",
                "lift the protection, or opt in with delete-protected",
            ),
            _ if spared.contains(&kind) && !by_provider => kept(
                "the Cluster opts out of garbage collection",
                "delete it yourself, or remove that annotation",
            ),
            Kind::ElasticIp if resource.is_managed => kept("an AWS service manages it", ""),
            Kind::ElasticIp if !resource.interfaces.is_empty() => {
                match resource
                    .interfaces
                    .iter()
                    .find_map(|id| self.interfaces.get(id))
                {
                    Some((user, is_lingering)) if user.class == Owned || *is_lingering => None,
                    Some(_) | None => kept("it is in use by something that stays", ""),
                }
            }
            Kind::ElasticIp | Kind::InternetGateway if resource.vpc.is_empty() => {
                if links.contains(&resource.id) {
                    None
                } else {
                    kept(
                        "nothing ties it to this VPC; an earlier cluster may have had the name",
                        "",
                    )
                }
            }
            _ if kind.is_network() && *network == Network::Keep => kept(
                "the network goes only on request",
                "run kubectl offramp teardown --vpc",
            ),
            _ => None,
        }
    }
}

/// The tag that proves ownership and whether the provider set it, or the verdict without one.
pub(super) fn by_tags(claims: Claims) -> Result<(String, bool), Verdict> {
    match claims {
        Claims {
            owned: Some(tag),
            other_cluster: None,
            by_provider,
            ..
        } => Ok((tag, by_provider)),
        Claims {
            owned: Some(tag),
            other_cluster: Some(other),
            ..
        } => Err(Verdict::kept(
            format!("tag {tag}, but also {other}"),
            "remove the other cluster's tag, or for EKS name both clusters",
        )),
        Claims {
            other_cluster: Some(tag),
            ..
        }
        | Claims {
            shared: Some(tag), ..
        } => Err(Verdict::foreign(format!("tag {tag}"), ASK_ITS_OWNER)),
        _ => Err(Verdict::foreign("no tag of this cluster", ASK_ITS_OWNER)),
    }
}
