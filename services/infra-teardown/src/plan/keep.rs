//! What becomes of a resource once its marks are read: it stays for a reason, the provider deletes it, or offramp does.

use super::Network;
use super::classify::Judge;
use super::makers::{Maker, SERVICE_TAG, stack_of};
use super::tags::{PROVIDER_ROLE_TAG, TagFamily};
use super::verdict::{Actor, Verdict};
use crate::inventory::{Kind, Resource};

pub(super) const AUTO_SCALING_TAG: &str = "aws:autoscaling:groupName";

/// Why a resource stays, and what a person can do about it.
pub(super) type Reason = (String, &'static str);

fn reason(why: &str, remedy: &'static str) -> Option<Reason> {
    Some((why.to_owned(), remedy))
}

impl Judge {
    /// Turns `proof`, the verdict by marks and tags alone, into the final verdict under the request's terms.
    pub(super) fn apply_terms(&self, resource: &Resource, proof: Verdict) -> Verdict {
        let is_leaving = resource.is_being_deleted() || resource.is_gone();
        if resource.kind == Kind::Instance && is_leaving && proof.is_only_tagged {
            return Verdict::owned(Actor::Aws, "somebody has terminated it");
        }
        if proof.is_owned() && self.provider_deletes(resource, &proof) {
            return proof
                .by(Actor::Provider)
                .with_note("the provider deletes it");
        }
        let mut verdict = proof;
        if verdict.is_owned()
            && let Some((why, remedy)) = self.reason_to_keep(resource, &verdict)
        {
            verdict = verdict.but(&why, remedy);
        }
        if !verdict.is_owned() && self.provider_may_delete_anyway(resource) {
            return verdict.with_note("the provider may delete it all the same");
        }
        match self.awaited_target(resource).filter(|_| verdict.is_owned()) {
            Some(target) => verdict.with_note(&format!(
                "it goes only once its target {} fails its health checks",
                target.id
            )),
            None => verdict,
        }
    }

    /// The provider asks for less proof than offramp does, so it may delete a resource that offramp leaves. The plan
    /// then says so, and does not promise that the resource stays.
    fn provider_may_delete_anyway(&self, resource: &Resource) -> bool {
        if self.terms.network != Network::LeaveToProvider {
            return false;
        }
        let claims = self.names.claims(resource);
        let mut tags = claims.owned.iter();
        let has_kubernetes_tag = tags.any(|tag| tag.family == TagFamily::Kubernetes);
        let is_collected = has_kubernetes_tag && !self.terms.spared.contains(&resource.kind);
        let is_collected_service = is_collected && resource.tag(SERVICE_TAG).is_some();
        match resource.kind {
            Kind::Subnet => self.provider_deletes_vpc,
            // An AWSCluster's classic load balancers go by the tag alone, whatever its garbage collection is told.
            Kind::ClassicLoadBalancer if has_kubernetes_tag => {
                let provider = self.terms.provider.as_ref();
                is_collected_service || provider.is_some_and(|it| it.object.kind == "AWSCluster")
            }
            Kind::SecurityGroup if has_kubernetes_tag => is_collected,
            Kind::LoadBalancer => is_collected_service && !resource.is_protected,
            Kind::TargetGroup if is_collected_service => true,
            Kind::Instance => false,
            kind if kind.is_network() => {
                self.provider_deletes_vpc && claims.provider_tag().is_some()
            }
            _ => claims.provider_tag().is_some(),
        }
    }

    /// Whether an owned resource can be left to the provider, which deletes it along with the cluster.
    fn provider_deletes(&self, resource: &Resource, proof: &Verdict) -> bool {
        if self.terms.network != Network::LeaveToProvider {
            return false;
        }
        let is_its_own = proof.maker.is_some_and(Maker::is_provider);
        match resource.kind {
            // The provider deletes its bastion with the cluster. Any other instance is deleted through its Machine, or
            // has been forgotten.
            Kind::Instance => is_its_own && resource.tag(PROVIDER_ROLE_TAG) == Some("bastion"),
            // The provider skips these unless it made them. Left to it, they would block its VPC for ever.
            Kind::Endpoint | Kind::RouteTable | Kind::NetworkAcl | Kind::NatGateway => {
                is_its_own && self.provider_deletes_vpc
            }
            // An address that has no tie to this VPC may belong to another cluster of the same name.
            Kind::ElasticIp => is_its_own && self.reason_to_keep_address(resource).is_none(),
            Kind::InternetGateway if resource.vpc.is_empty() => false,
            // The provider does not lift deletion protection.
            Kind::LoadBalancer if resource.is_protected => false,
            kind if kind.is_network() => self.provider_deletes_vpc,
            _ => is_its_own,
        }
    }

    fn reason_to_keep(&self, resource: &Resource, proof: &Verdict) -> Option<Reason> {
        if let Some(reason) = self.reason_to_keep_for_targets(resource) {
            return Some(reason);
        }
        if let Some(stack) = stack_of(resource, proof) {
            return reason(
                &format!("it is part of the CloudFormation stack {stack}"),
                "delete that stack",
            );
        }
        let terms = &self.terms;
        match resource.kind {
            Kind::EndpointService
            | Kind::TransitGatewayAttachment
            | Kind::VpnGateway
            | Kind::PeeringConnection => reason(
                "other networks may depend on it",
                "delete it yourself, once they no longer do",
            ),
            Kind::Instance => self.reason_to_keep_instance(resource),
            Kind::ElasticIp => self.reason_to_keep_address(resource),
            Kind::LoadBalancer if resource.is_protected && !terms.options.delete_protected => {
                reason(
                    "it has deletion protection",
                    "lift the protection, or opt in with delete-protected",
                )
            }
            kind if terms.spared.contains(&kind)
                && !proof.maker.is_some_and(Maker::is_provider) =>
            {
                reason(
                    "the Cluster opts out of garbage collection",
                    "delete it yourself, or remove that annotation",
                )
            }
            kind if kind.is_network() => self.reason_to_keep_network(resource),
            _ => None,
        }
    }

    fn reason_to_keep_instance(&self, instance: &Resource) -> Option<Reason> {
        if instance.is_being_deleted() || instance.is_gone() {
            return None;
        }
        if instance.tag(AUTO_SCALING_TAG).is_some() {
            return reason(
                "its Auto Scaling group would replace it",
                "delete that group",
            );
        }
        if !self.terms.options.terminate_instances {
            return reason(
                "it has not been terminated",
                "terminate it, or opt in with terminate-instances",
            );
        }
        if let Some(volume) = self.endangered_volumes.get(&instance.id) {
            return reason(
                &format!("terminating it would destroy {volume}"),
                "detach that volume, or terminate the instance yourself",
            );
        }
        if !instance.doomed_volumes.is_empty() && self.unlisted.contains(&Kind::Volume) {
            return reason(
                "the volumes that would go with it cannot be read",
                "terminate it yourself",
            );
        }
        None
    }

    fn reason_to_keep_address(&self, address: &Resource) -> Option<Reason> {
        if address.is_managed {
            return reason("an AWS service manages it", "");
        }
        if address.interfaces.is_empty() {
            return self.reason_to_keep_detached(address);
        }
        let mut users = address.interfaces.iter();
        if users.any(|id| self.interface_goes.get(id) == Some(&true)) {
            None
        } else {
            reason("it is in use by something that stays", "")
        }
    }

    fn reason_to_keep_network(&self, part: &Resource) -> Option<Reason> {
        let vpc_is_anothers = self.vpc.is_some() && !self.owns_vpc;
        if vpc_is_anothers {
            return reason(
                "it is part of the network of a VPC that is not proven to be the cluster's",
                "delete it yourself",
            );
        }
        if part.vpc.is_empty() {
            return self.reason_to_keep_detached(part);
        }
        let provider_leaves_vpc =
            self.terms.network == Network::LeaveToProvider && !self.provider_deletes_vpc;
        if self.terms.network == Network::Keep || provider_leaves_vpc {
            return reason(
                "the network goes only on request",
                "run kubectl offramp teardown --vpc",
            );
        }
        None
    }

    /// A detached address or gateway is in no VPC, and its tag has only a name. It goes only if a link ties it to this
    /// VPC.
    fn reason_to_keep_detached(&self, resource: &Resource) -> Option<Reason> {
        if self.terms.links.contains(&resource.id) {
            return None;
        }
        reason(
            "nothing ties it to this VPC; an earlier cluster may have had the name",
            "",
        )
    }
}
