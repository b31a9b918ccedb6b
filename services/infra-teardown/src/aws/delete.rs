//! Every call that changes AWS. There is none for a snapshot or a link to another network.

use aws_sdk_ec2::types::{IpPermission, UserIdGroupPair};
use aws_sdk_elasticloadbalancingv2::types::LoadBalancerAttribute;

use super::list_balancers::PROTECTION;
use super::{CallError, Cloud, send, text};
use crate::inventory::{GroupRule, Kind, Resource};

/// Sends a change. Already gone counts as done, which also covers a reply that was lost.
macro_rules! change {
    ($cloud:ident, $action:literal, $request:expr) => {
        match send!($cloud.throttle, $action, $request) {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    };
}

impl Cloud {
    /// The resources are of one kind. Only endpoints come several at a time, because their rate limit is so low.
    pub(crate) async fn delete(&self, resources: &[Resource]) -> Result<(), CallError> {
        let Some(resource) = resources.first() else {
            return Ok(());
        };
        let (ec2, id) = (&self.ec2, resource.id.as_str());
        match resource.kind {
            Kind::Vpc => change!(self, "ec2:DeleteVpc", ec2.delete_vpc().vpc_id(id)),
            Kind::Subnet => change!(self, "ec2:DeleteSubnet", ec2.delete_subnet().subnet_id(id)),
            Kind::SecurityGroup => {
                let request = ec2.delete_security_group().group_id(id);
                change!(self, "ec2:DeleteSecurityGroup", request)
            }
            Kind::InternetGateway => self.delete_internet_gateway(resource).await,
            Kind::EgressOnlyGateway => {
                let request = ec2
                    .delete_egress_only_internet_gateway()
                    .egress_only_internet_gateway_id(id);
                change!(self, "ec2:DeleteEgressOnlyInternetGateway", request)
            }
            Kind::RouteTable => self.delete_route_table(resource).await,
            Kind::NetworkAcl => {
                let request = ec2.delete_network_acl().network_acl_id(id);
                change!(self, "ec2:DeleteNetworkAcl", request)
            }
            Kind::ElasticIp => {
                // Without its border group, AWS answers that a Local Zone's address does not exist.
                let request = ec2.release_address().allocation_id(id);
                let request = request.set_network_border_group(resource.border_group.clone());
                change!(self, "ec2:ReleaseAddress", request)
            }
            Kind::NetworkInterface => {
                let request = ec2.delete_network_interface().network_interface_id(id);
                change!(self, "ec2:DeleteNetworkInterface", request)
            }
            Kind::NatGateway => {
                let request = ec2.delete_nat_gateway().nat_gateway_id(id);
                change!(self, "ec2:DeleteNatGateway", request)
            }
            Kind::Volume => change!(self, "ec2:DeleteVolume", ec2.delete_volume().volume_id(id)),
            Kind::Endpoint => self.delete_endpoints(resources).await,
            Kind::Instance => {
                let request = ec2.terminate_instances().instance_ids(id);
                change!(self, "ec2:TerminateInstances", request)
            }
            Kind::TargetGroup => {
                let request = self.balancers.delete_target_group().target_group_arn(id);
                change!(self, "elasticloadbalancing:DeleteTargetGroup", request)
            }
            Kind::LoadBalancer => self.delete_load_balancer(resource).await,
            Kind::ClassicLoadBalancer => {
                let request = self.classic.delete_load_balancer().load_balancer_name(id);
                change!(self, "elasticloadbalancing:DeleteLoadBalancer", request)
            }
            Kind::EndpointService
            | Kind::TransitGatewayAttachment
            | Kind::VpnGateway
            | Kind::PeeringConnection
            | Kind::DhcpOptions => Err(CallError::refusal(
                "offramp:Delete",
                "OperationNotPermitted",
                "offramp never deletes this kind of resource",
            )),
        }
    }

    /// Takes single rules out of `referrer`, and leaves its others.
    pub(crate) async fn revoke(
        &self,
        referrer: &Resource,
        rules: &[&GroupRule],
    ) -> Result<(), CallError> {
        for rule in rules {
            let permission = IpPermission::builder()
                .set_ip_protocol(rule.protocol.clone())
                .set_from_port(rule.ports.0)
                .set_to_port(rule.ports.1)
                .user_id_group_pairs(UserIdGroupPair::builder().group_id(&rule.group).build())
                .build();
            if rule.is_egress {
                let request = self
                    .ec2
                    .revoke_security_group_egress()
                    .group_id(&referrer.id)
                    .ip_permissions(permission);
                change!(self, "ec2:RevokeSecurityGroupEgress", request)?;
            } else {
                let request = self
                    .ec2
                    .revoke_security_group_ingress()
                    .group_id(&referrer.id)
                    .ip_permissions(permission);
                change!(self, "ec2:RevokeSecurityGroupIngress", request)?;
            }
        }
        Ok(())
    }

    async fn delete_internet_gateway(&self, gateway: &Resource) -> Result<(), CallError> {
        if !gateway.vpc.is_empty() {
            let request = self
                .ec2
                .detach_internet_gateway()
                .internet_gateway_id(&gateway.id)
                .vpc_id(&gateway.vpc);
            change!(self, "ec2:DetachInternetGateway", request)?;
        }
        let request = self
            .ec2
            .delete_internet_gateway()
            .internet_gateway_id(&gateway.id);
        change!(self, "ec2:DeleteInternetGateway", request)
    }

    async fn delete_route_table(&self, table: &Resource) -> Result<(), CallError> {
        for association in &table.associations {
            let request = self
                .ec2
                .disassociate_route_table()
                .association_id(association);
            change!(self, "ec2:DisassociateRouteTable", request)?;
        }
        let request = self.ec2.delete_route_table().route_table_id(&table.id);
        change!(self, "ec2:DeleteRouteTable", request)
    }

    async fn delete_load_balancer(&self, balancer: &Resource) -> Result<(), CallError> {
        if balancer.is_protected {
            let off = LoadBalancerAttribute::builder()
                .key(PROTECTION)
                .value("false")
                .build();
            let request = self
                .balancers
                .modify_load_balancer_attributes()
                .load_balancer_arn(&balancer.id)
                .attributes(off);
            change!(
                self,
                "elasticloadbalancing:ModifyLoadBalancerAttributes",
                request
            )?;
        }
        let request = self
            .balancers
            .delete_load_balancer()
            .load_balancer_arn(&balancer.id);
        change!(self, "elasticloadbalancing:DeleteLoadBalancer", request)
    }

    /// This call reports failures inside a successful answer.
    async fn delete_endpoints(&self, endpoints: &[Resource]) -> Result<(), CallError> {
        const ACTION: &str = "ec2:DeleteVpcEndpoints";
        let request = self
            .ec2
            .delete_vpc_endpoints()
            .set_vpc_endpoint_ids(Some(endpoints.iter().map(|it| it.id.clone()).collect()));
        let answer = send!(self.throttle, ACTION, request)?;
        let errors = answer.unsuccessful().iter().filter_map(|item| item.error());
        let mut errors = errors
            .map(|error| CallError::refusal(ACTION, &text(error.code()), &text(error.message())));
        errors
            .find(|error| !error.is_not_found())
            .map_or(Ok(()), Err)
    }
}
