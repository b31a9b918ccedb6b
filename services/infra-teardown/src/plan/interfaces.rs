//! Whose a network interface is. One that a service manages is traced to that service's resource.

use offramp::infra_teardown::v1::ResourceClass;

use super::Network;
use super::classify::{ASK_ITS_OWNER, Actor, Judge, Maker, Verdict, by_tags};
use super::tags::Claims;
use crate::inventory::{Kind, Resource};

/// How a description starts, the service behind it, and what to do. Anybody can write one: it names, and never proves.
const SERVICES: [(&str, &str, &str); 11] = [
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
    ("arn:aws:ecs:", "ECS", "stop the task"),
    ("Amazon EKS ", "another EKS cluster", "delete that cluster"),
];

impl Judge {
    pub(super) fn maker_of(&self, interface: &Resource) -> Option<&(Maker, Verdict)> {
        let balancer = Some(&interface.label).filter(|_| is_of_load_balancer(interface));
        [
            Some(&interface.id),
            Some(&interface.interface.instance),
            balancer,
        ]
        .into_iter()
        .flatten()
        .find_map(|key| self.makers.get(key))
    }

    pub(super) fn is_of_eks(&self, interface: &Resource) -> bool {
        let scope = &self.terms.scope;
        // Somebody who names a VPC may have left the EKS name out.
        let may_be_unnamed = self.terms.network == Network::Delete
            && self.provider_deletes_vpc
            && scope.kubernetes_name == scope.cluster_name;
        let name = interface
            .label
            .strip_prefix("Amazon EKS ")
            .filter(|_| interface.kind == Kind::NetworkInterface);
        name.is_some_and(|name| may_be_unnamed || name == scope.kubernetes_name)
    }

    pub(super) fn interface(&self, interface: &Resource, claims: Claims) -> Verdict {
        let is_free = interface.state == "available";
        let actor = if is_free { Actor::Offramp } else { Actor::Aws };
        if self.is_of_eks(interface) {
            return Verdict::kept(
                "the EKS control plane's, so the cluster still exists",
                "delete the EKS cluster",
            );
        }
        match self.maker_of(interface) {
            Some((maker, verdict)) if !maker.is_gone => {
                let evidence = format!("belongs to {:?} {}", maker.kind, maker.short_id);
                return Verdict {
                    actor: Actor::Aws,
                    evidence,
                    ..verdict.clone()
                };
            }
            Some((maker, verdict))
                if verdict.class == ResourceClass::Owned && maker.kind != Kind::Instance =>
            {
                return Verdict::owned(
                    actor,
                    format!("left by the deleted {:?} {}", maker.kind, maker.short_id),
                );
            }
            _ => {}
        }
        if self.is_lingering(interface) {
            return Verdict {
                actor: Actor::Aws,
                ..Verdict::foreign(
                    format!("{}, which is gone", interface.label),
                    "AWS removes it within minutes",
                )
            };
        }
        // An instance that the listing missed may be anybody's.
        let on_unknown_instance =
            !interface.interface.instance.is_empty() && self.maker_of(interface).is_none();
        let claimed_by_nobody = claims.other_cluster.is_none() && claims.shared.is_none();
        match by_tags(claims) {
            Ok((tag, _)) => Verdict::owned(actor, format!("tag {tag}")),
            Err(_) if claimed_by_nobody && self.is_leaked_by_cni(interface) => Verdict::owned(
                Actor::Offramp,
                "an unattached VPC CNI interface, in an owned VPC",
            ),
            Err(verdict) => match SERVICES
                .iter()
                .find(|(prefix, ..)| interface.label.starts_with(prefix))
            {
                Some((_, service, remedy)) => Verdict::foreign(*service, remedy),
                None if on_unknown_instance => Verdict::foreign(
                    format!("attached to {}", interface.interface.instance),
                    ASK_ITS_OWNER,
                ),
                None if interface.label.is_empty() => verdict,
                None => Verdict {
                    evidence: format!("{}; described as {:?}", verdict.evidence, interface.label),
                    ..verdict
                },
            },
        }
    }

    /// AWS still holds it for something in this account that a complete listing no longer shows.
    pub(super) fn is_lingering(&self, interface: &Resource) -> bool {
        let makers: &[Kind] = match interface.interface.type_.as_str() {
            "nat_gateway" | "natgateway" => &[Kind::NatGateway],
            "vpc_endpoint" => &[Kind::Endpoint],
            _ if is_of_load_balancer(interface) => &[Kind::LoadBalancer, Kind::ClassicLoadBalancer],
            _ => return false,
        };
        interface.interface.account == self.terms.scope.account_id
            && !makers.iter().any(|kind| self.unlisted.contains(kind))
    }

    fn is_leaked_by_cni(&self, interface: &Resource) -> bool {
        let Some(instance) = interface.tag("node.k8s.amazonaws.com/instance_id") else {
            return false;
        };
        let instance_stays = self.makers.get(instance).is_some_and(|(maker, verdict)| {
            !maker.is_gone && verdict.class != ResourceClass::Owned
        });
        let is_cni = interface.label.starts_with("aws-K8S-")
            && interface.tag("node.k8s.amazonaws.com/no_manage") != Some("true");
        self.owns_vpc
            && is_cni
            && interface.state == "available"
            && !interface.is_managed
            && !instance_stays
    }
}

fn is_of_load_balancer(interface: &Resource) -> bool {
    let by_elb = interface.is_managed
        || interface.interface.requester == "amazon-elb"
        || interface.interface.type_.ends_with("load_balancer");
    by_elb && interface.label.starts_with("ELB ")
}
