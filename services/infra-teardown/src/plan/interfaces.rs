//! Whose a network interface is. One that is in use is traced to its parent: an instance, a load balancer, a NAT
//! gateway or an endpoint. One that has no parent needs marks of its own.

use offramp::ObjectRef;

use super::aws_cli;
use super::classify::Judge;
use super::makers::{self, Tie, is_of_load_balancer};
use super::verdict::{ASK_ITS_OWNER, Actor, Verdict};
use crate::inventory::{Inventory, Kind, Resource};

/// The start of an interface's description, the AWS service that writes it, and the remedy. Anybody can write a
/// description, so this is never taken as proof that an interface is the cluster's.
const SERVICES: [(&str, &str, &str); 10] = [
    ("RDSNetworkInterface", "RDS", "delete or move the database"),
    (
        "Network interface for DBProxy",
        "RDS Proxy",
        "delete the proxy",
    ),
    (
        "AWS Lambda VPC ENI",
        "Lambda",
        "take the function out of the VPC, then allow 45 minutes",
    ),
    ("EFS mount target", "EFS", "delete the mount target"),
    ("ElastiCache", "ElastiCache", "delete or move the cache"),
    (
        "DMSNetworkInterface",
        "DMS",
        "delete the replication instance",
    ),
    (
        "RedshiftNetworkInterface",
        "Redshift",
        "delete or move the warehouse",
    ),
    (
        "Route 53 Resolver",
        "Route 53 Resolver",
        "delete the resolver endpoint",
    ),
    (
        "Network Interface for Transit Gateway",
        "Transit Gateway",
        "delete the attachment",
    ),
    ("Amazon EKS ", "another EKS cluster", "delete that cluster"),
];

/// Something that has interfaces: an instance, a load balancer, a NAT gateway or an endpoint.
#[derive(Clone, Debug)]
pub(super) struct Parent {
    pub kind: Kind,
    pub id: String,
    pub reference: ObjectRef,
    pub is_gone: bool,
    pub verdict: Verdict,
}

impl Judge {
    /// Fills in `parents` and `interface_goes`.
    pub(super) fn learn_interfaces(&mut self, inventory: &Inventory) {
        use Kind::{Endpoint, Instance, NatGateway};
        for resource in &inventory.resources {
            let is_balancer = resource.kind.is_load_balancer();
            if !is_balancer && !matches!(resource.kind, NatGateway | Endpoint | Instance) {
                continue;
            }
            let parent = Parent {
                kind: resource.kind,
                id: resource.id.clone(),
                reference: resource.reference(),
                is_gone: resource.is_gone(),
                verdict: self.verdict(resource),
            };
            // A load balancer does not list its interfaces. Their description names it.
            let mut keys = resource.interfaces.clone();
            if is_balancer {
                keys.push(format!("ELB {}", resource.short_id()));
            }
            // A classic load balancer's id is a name that somebody chose, which could pass for an instance's id.
            if resource.kind != Kind::ClassicLoadBalancer {
                keys.push(resource.id.clone());
            }
            for key in keys {
                self.parents.insert(key, parent.clone());
            }
        }
        self.interface_goes = inventory
            .of_kind(Kind::NetworkInterface)
            .map(|interface| {
                let goes = self.verdict(interface).is_owned() || self.is_lingering(interface);
                (interface.id.clone(), goes)
            })
            .collect();
    }

    pub(super) fn parent_of(&self, interface: &Resource) -> Option<&Parent> {
        let balancer = is_of_load_balancer(interface).then_some(&interface.description);
        [Some(&interface.id), Some(&interface.instance), balancer]
            .into_iter()
            .flatten()
            .find_map(|key| self.parents.get(key))
    }

    fn living_parent_of(&self, interface: &Resource) -> Option<&Parent> {
        self.parent_of(interface).filter(|parent| !parent.is_gone)
    }

    pub(super) fn is_of_eks(&self, interface: &Resource) -> bool {
        let name = interface.eks_cluster();
        name.is_some_and(|name| self.eks_names.contains(name))
    }

    /// Whether the interface shows that something which offramp does not list, such as a database, lives in the VPC.
    /// One with a listed parent does not, because that parent is judged itself. Nor does one that is unattached and
    /// belongs to no AWS service.
    pub(super) fn stands_for_tenant(&self, interface: &Resource) -> bool {
        if self.living_parent_of(interface).is_some() || self.is_lingering(interface) {
            return false;
        }
        !interface.is_unattached() || interface.is_managed || service_of(interface).is_some()
    }

    pub(super) fn judge_interface(&self, interface: &Resource) -> Verdict {
        if self.is_of_eks(interface) {
            return self.of_eks(interface);
        }
        let actor = match interface.is_unattached() {
            true => Actor::Offramp,
            false => Actor::Aws,
        };
        match self.parent_of(interface) {
            // Terminating the instance only detaches it, so it is judged as what it will be then.
            Some(parent) if parent.verdict.is_owned() && interface.interface.outlives_instance => {
                self.by_own_marks(interface, actor, true)
            }
            Some(parent) if !parent.is_gone => Verdict {
                actor: Actor::Aws,
                maker: None,
                evidence: format!("belongs to {}", parent.reference),
                ..parent.verdict.clone()
            },
            Some(parent) if parent.verdict.is_owned() && parent.kind != Kind::Instance => {
                Verdict::owned(actor, format!("left by the deleted {}", parent.reference))
            }
            _ if self.is_lingering(interface) => self.lingering(interface),
            _ => self.by_own_marks(interface, actor, interface.is_unattached()),
        }
    }

    fn of_eks(&self, interface: &Resource) -> Verdict {
        if interface.is_unattached() {
            return Verdict::kept(
                "EKS made it, and does not use it",
                format!(
                    "once the EKS cluster is gone, run `{}`",
                    aws_cli::deleting(interface, &self.terms.scope.region)
                ),
            );
        }
        Verdict::kept(
            "the EKS control plane's, so the cluster still exists",
            "delete the EKS cluster",
        )
    }

    /// `is_free` says that it is unattached, or will be once the cluster's instances are gone.
    fn by_own_marks(&self, interface: &Resource, actor: Actor, is_free: bool) -> Verdict {
        let proof = self.proof(interface);
        if proof.is_owned() && is_left_alone_by_cni(interface) {
            return proof.but(
                "its tag no_manage says that somebody else looks after it",
                "delete it yourself",
            );
        }
        if proof.is_owned() {
            return proof.by(actor);
        }
        if proof.is_kept() {
            return proof;
        }
        let may_be_leaked = is_free
            && !interface.is_managed
            && !is_left_alone_by_cni(interface)
            && !self.was_made_for_instance_that_stays(interface);
        if may_be_leaked && let Some(verdict) = self.by_place(interface) {
            return verdict.by(actor);
        }
        if let Some((service, remedy)) = service_of(interface) {
            return Verdict::foreign(service, remedy);
        }
        // An instance that the listing missed may be anybody's.
        if !interface.instance.is_empty() && self.parent_of(interface).is_none() {
            return Verdict::foreign(format!("attached to {}", interface.instance), ASK_ITS_OWNER);
        }
        match interface.description.as_str() {
            "" => proof,
            description => proof.with_note(&format!("described as {description:?}")),
        }
    }

    /// Some makers write no cluster's name on their interfaces. Such an interface is owned if its place shows whose it
    /// is: it is in the cluster's own VPC, or uses only the cluster's security groups. The caller checks that it is
    /// free.
    fn by_place(&self, interface: &Resource) -> Option<Verdict> {
        let claims = self.names.claims(interface);
        let maker = makers::find(interface, &claims)?;
        if maker.tie != Tie::ClusterTagOrPlace || claims.objection().is_some() {
            return None;
        }
        let groups = &interface.groups;
        let place = if self.owns_vpc {
            "in an owned VPC"
        } else if !groups.is_empty() && groups.iter().all(|id| self.own_groups.contains(id)) {
            "using only the cluster's security groups"
        } else {
            return None;
        };
        let marks = maker.marks_on(interface, &claims).join(", ");
        let evidence = format!("made by {} ({marks}), and left {place}", maker.name);
        Some(Verdict::owned(Actor::Offramp, evidence).made_by(Some(maker)))
    }

    /// A CNI's new interface is unattached for a moment, and then looks leaked. Its description or its tag names the
    /// instance that it is for, so it is left alone if that instance exists and is not owned.
    fn was_made_for_instance_that_stays(&self, interface: &Resource) -> bool {
        let description = interface.description.as_str();
        let named = [
            interface.tag("node.k8s.amazonaws.com/instance_id"),
            description.strip_prefix("aws-K8S-"),
            description
                .strip_prefix("Cilium-CNI (")
                .and_then(|rest| rest.strip_suffix(')')),
        ];
        named
            .into_iter()
            .filter_map(|id| self.parents.get(id?))
            .any(|instance| !instance.is_gone && !instance.verdict.is_owned())
    }

    /// Whether the interface has outlasted its NAT gateway, endpoint or load balancer. That is known only if the
    /// parent's kind was listed, and the interface is in this account, where the listing would have shown the parent.
    fn is_lingering(&self, interface: &Resource) -> bool {
        let parents: &[Kind] = match interface.interface.type_.as_str() {
            "nat_gateway" | "natgateway" => &[Kind::NatGateway],
            "vpc_endpoint" => &[Kind::Endpoint],
            _ if is_of_load_balancer(interface) => &[Kind::LoadBalancer, Kind::ClassicLoadBalancer],
            _ => return false,
        };
        self.living_parent_of(interface).is_none()
            && interface.interface.account == self.terms.scope.account_id
            && !parents.iter().any(|kind| self.unlisted.contains(kind))
    }

    /// The verdict on a lingering interface. AWS detaches it and then deletes it, but now and then forgets the second
    /// step. So it is left to AWS until `has_waited_for_aws`.
    fn lingering(&self, interface: &Resource) -> Verdict {
        let is_forgotten = interface.is_unattached() && self.terms.has_waited_for_aws;
        let own = self
            .by_place(interface)
            .filter(|_| interface.is_unattached());
        let evidence = format!("{}, which is gone", interface.description);
        match (own, is_forgotten) {
            (Some(own), true) => own,
            (Some(own), false) => own
                .by(Actor::Aws)
                .with_note("offramp deletes it after a wait, if AWS does not"),
            (None, true) => Verdict::foreign(
                evidence,
                format!(
                    "AWS has left it behind; run `{}`",
                    aws_cli::deleting(interface, &self.terms.scope.region)
                ),
            ),
            (None, false) => {
                Verdict::foreign(evidence, "AWS removes it within minutes").by(Actor::Aws)
            }
        }
    }
}

/// The service that its description names, and what to do about it.
fn service_of(interface: &Resource) -> Option<(&'static str, &'static str)> {
    // ECS writes an ARN, whose second part differs in GovCloud and in China.
    if let ["arn", _, "ecs", ..] = Vec::from_iter(interface.description.split(':'))[..] {
        return Some(("ECS", "stop the task"));
    }
    let mut services = SERVICES.into_iter();
    let (_, service, remedy) =
        services.find(|(start, ..)| interface.description.starts_with(start))?;
    Some((service, remedy))
}

fn is_left_alone_by_cni(interface: &Resource) -> bool {
    interface.tag("node.k8s.amazonaws.com/no_manage") == Some("true")
}
