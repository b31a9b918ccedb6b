//! The AWS CLI's command that deletes one resource.

use offramp_kinds::kubectl::quote;

use super::keep::AUTO_SCALING_TAG;
use crate::inventory::{Kind, Resource};

/// An instance of an Auto Scaling group would be replaced, so the command deletes that group.
pub(super) fn deleting(resource: &Resource, region: &str) -> String {
    let ((call, flag), name) = match group_of(resource) {
        Some(group) => (
            (
                "autoscaling delete-auto-scaling-group --force-delete",
                "auto-scaling-group-name",
            ),
            group,
        ),
        None => (deleting_call(resource.kind), resource.id.as_str()),
    };
    let mut command = format!("aws {call} --region {region} --{flag} {}", quote(name));
    if let Some(group) = resource.border_group.as_ref().filter(|it| *it != region) {
        command += &format!(" --network-border-group {}", quote(group));
    }
    command
}

/// Such a command could find something else in another account.
pub(super) fn goes_by_name(resource: &Resource) -> bool {
    resource.kind == Kind::ClassicLoadBalancer || group_of(resource).is_some()
}

fn group_of(resource: &Resource) -> Option<&str> {
    resource
        .tag(AUTO_SCALING_TAG)
        .filter(|_| resource.kind == Kind::Instance)
}

/// The AWS CLI's words, and the flag that takes the id.
fn deleting_call(kind: Kind) -> (&'static str, &'static str) {
    match kind {
        Kind::Vpc => ("ec2 delete-vpc", "vpc-id"),
        Kind::Subnet => ("ec2 delete-subnet", "subnet-id"),
        Kind::SecurityGroup => ("ec2 delete-security-group", "group-id"),
        Kind::InternetGateway => ("ec2 delete-internet-gateway", "internet-gateway-id"),
        Kind::EgressOnlyGateway => (
            "ec2 delete-egress-only-internet-gateway",
            "egress-only-internet-gateway-id",
        ),
        Kind::RouteTable => ("ec2 delete-route-table", "route-table-id"),
        Kind::NetworkAcl => ("ec2 delete-network-acl", "network-acl-id"),
        Kind::ElasticIp => ("ec2 release-address", "allocation-id"),
        Kind::TargetGroup => ("elbv2 delete-target-group", "target-group-arn"),
        Kind::NetworkInterface => ("ec2 delete-network-interface", "network-interface-id"),
        Kind::NatGateway => ("ec2 delete-nat-gateway", "nat-gateway-id"),
        Kind::Endpoint => ("ec2 delete-vpc-endpoints", "vpc-endpoint-ids"),
        Kind::LoadBalancer => ("elbv2 delete-load-balancer", "load-balancer-arn"),
        Kind::ClassicLoadBalancer => ("elb delete-load-balancer", "load-balancer-name"),
        Kind::EndpointService => (
            "ec2 delete-vpc-endpoint-service-configurations",
            "service-ids",
        ),
        Kind::Instance => ("ec2 terminate-instances", "instance-ids"),
        Kind::TransitGatewayAttachment => (
            "ec2 delete-transit-gateway-vpc-attachment",
            "transit-gateway-attachment-id",
        ),
        Kind::VpnGateway => ("ec2 delete-vpn-gateway", "vpn-gateway-id"),
        Kind::PeeringConnection => (
            "ec2 delete-vpc-peering-connection",
            "vpc-peering-connection-id",
        ),
        Kind::Volume => ("ec2 delete-volume", "volume-id"),
        Kind::DhcpOptions => ("ec2 delete-dhcp-options", "dhcp-options-id"),
    }
}
