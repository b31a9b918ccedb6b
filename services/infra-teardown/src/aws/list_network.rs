//! Listing a VPC's network, and its links to other networks.

use aws_sdk_ec2::types::{IpPermission, Vpc};
use ipnet::IpNet;

use super::{CallError, Cloud, Listed, all_pages, base, each, ranges, send, state, text, texts};
use crate::inventory::{GroupRule, Kind, Resource};

impl Cloud {
    pub(super) async fn vpcs(&self) -> Listed {
        let request = self
            .ec2
            .describe_vpcs()
            .set_filters(self.vpc_filter("vpc-id"));
        let found = all_pages!(self, "ec2:DescribeVpcs", request, vpcs);
        let vpcs = found.iter().map(|it| Resource {
            dhcp_options: text(it.dhcp_options_id()),
            addresses: vpc_ranges(it),
            ..base(Kind::Vpc, it.vpc_id(), it.vpc_id(), it.tags())
        });
        Ok(vpcs.collect())
    }

    /// All of them: they belong to no VPC.
    pub(super) async fn dhcp_options(&self) -> Listed {
        let request = self.ec2.describe_dhcp_options();
        let found = all_pages!(self, "ec2:DescribeDhcpOptions", request, dhcp_options);
        let sets = found
            .iter()
            .map(|it| base(Kind::DhcpOptions, it.dhcp_options_id(), None, it.tags()));
        Ok(sets.collect())
    }

    pub(super) async fn subnets(&self, id: Option<&str>) -> Listed {
        let request = self
            .ec2
            .describe_subnets()
            .set_filters(self.in_vpc("subnet-id", id));
        let found = all_pages!(self, "ec2:DescribeSubnets", request, subnets);
        Ok(found
            .iter()
            .map(|it| base(Kind::Subnet, it.subnet_id(), it.vpc_id(), it.tags()))
            .collect())
    }

    pub(super) async fn security_groups(&self, id: Option<&str>) -> Listed {
        let request = self
            .ec2
            .describe_security_groups()
            .set_filters(self.in_vpc("group-id", id))
            .max_results(super::LARGE_PAGE);
        let found = all_pages!(self, "ec2:DescribeSecurityGroups", request, security_groups);
        let groups = found.iter().map(|it| Resource {
            label: text(it.group_name()),
            description: text(it.description()),
            is_default: it.group_name() == Some("default"),
            rules: group_rules(it.ip_permissions(), false)
                .chain(group_rules(it.ip_permissions_egress(), true))
                .collect(),
            ..base(Kind::SecurityGroup, it.group_id(), it.vpc_id(), it.tags())
        });
        Ok(groups.collect())
    }

    /// All of them: a detached one has no VPC to filter by.
    pub(super) async fn internet_gateways(&self) -> Listed {
        let request = self.ec2.describe_internet_gateways();
        let found = all_pages!(
            self,
            "ec2:DescribeInternetGateways",
            request,
            internet_gateways
        );
        let gateways = found.iter().map(|it| {
            base(
                Kind::InternetGateway,
                it.internet_gateway_id(),
                it.attachments().first().and_then(|to| to.vpc_id()),
                it.tags(),
            )
        });
        Ok(gateways.collect())
    }

    pub(super) async fn egress_only_gateways(&self) -> Listed {
        let request = self.ec2.describe_egress_only_internet_gateways();
        let found = all_pages!(
            self,
            "ec2:DescribeEgressOnlyInternetGateways",
            request,
            egress_only_internet_gateways
        );
        let gateways = found.iter().map(|it| {
            let vpc = it.attachments().first().and_then(|to| to.vpc_id());
            base(
                Kind::EgressOnlyGateway,
                it.egress_only_internet_gateway_id(),
                vpc,
                it.tags(),
            )
        });
        Ok(gateways.collect())
    }

    pub(super) async fn route_tables(&self, id: Option<&str>) -> Listed {
        let request = self
            .ec2
            .describe_route_tables()
            .set_filters(self.in_vpc("route-table-id", id));
        let found = all_pages!(self, "ec2:DescribeRouteTables", request, route_tables);
        let tables = found.iter().map(|it| Resource {
            is_default: it.associations().iter().any(|to| to.main() == Some(true)),
            subnets: each(it.associations(), |to| to.subnet_id()),
            associations: each(it.associations(), |to| to.route_table_association_id()),
            ..base(
                Kind::RouteTable,
                it.route_table_id(),
                it.vpc_id(),
                it.tags(),
            )
        });
        Ok(tables.collect())
    }

    pub(super) async fn network_acls(&self, id: Option<&str>) -> Listed {
        let request = self
            .ec2
            .describe_network_acls()
            .set_filters(self.in_vpc("network-acl-id", id));
        let found = all_pages!(self, "ec2:DescribeNetworkAcls", request, network_acls);
        let lists = found.iter().map(|it| Resource {
            is_default: it.is_default() == Some(true),
            subnets: each(it.associations(), |to| to.subnet_id()),
            ..base(
                Kind::NetworkAcl,
                it.network_acl_id(),
                it.vpc_id(),
                it.tags(),
            )
        });
        Ok(lists.collect())
    }

    /// All of them: this listing has no VPC filter, and no pages.
    pub(super) async fn addresses(&self) -> Listed {
        let found = send!(
            self.throttle,
            "ec2:DescribeAddresses",
            self.ec2.describe_addresses()
        )?;
        let addresses = found.addresses().iter().map(|it| Resource {
            label: text(it.public_ip()),
            border_group: it.network_border_group.clone(),
            interfaces: texts([it.network_interface_id().filter(|id| !id.is_empty())]),
            is_managed: it.service_managed().is_some(),
            ..base(Kind::ElasticIp, it.allocation_id(), None, it.tags())
        });
        let mut addresses: Vec<_> = addresses
            .filter(|address| self.mentions_cluster(address))
            .collect();
        // An address can go on naming an interface that has been deleted.
        let named = addresses.iter().flat_map(|it| it.interfaces.clone());
        let existing = self.existing_interfaces(named.collect()).await?;
        for address in &mut addresses {
            address.interfaces.retain(|id| existing.contains(id));
        }
        Ok(addresses)
    }

    pub(super) async fn nat_gateways(&self, id: Option<&str>) -> Listed {
        let request = self
            .ec2
            .describe_nat_gateways()
            .set_filter(self.in_vpc("nat-gateway-id", id));
        let found = all_pages!(self, "ec2:DescribeNatGateways", request, nat_gateways);
        let gateways = found.iter().map(|it| Resource {
            state: state(it.state()),
            subnets: texts([it.subnet_id()]),
            interfaces: each(it.nat_gateway_addresses(), |address| {
                address.network_interface_id()
            }),
            ..base(
                Kind::NatGateway,
                it.nat_gateway_id(),
                it.vpc_id(),
                it.tags(),
            )
        });
        Ok(gateways.collect())
    }

    pub(super) async fn endpoints(&self, id: Option<&str>) -> Listed {
        let request = self
            .ec2
            .describe_vpc_endpoints()
            .set_filters(self.in_vpc("vpc-endpoint-id", id));
        let found = all_pages!(self, "ec2:DescribeVpcEndpoints", request, vpc_endpoints);
        let endpoints = found.iter().map(|it| Resource {
            state: state(it.state()),
            label: text(it.service_name()),
            subnets: it.subnet_ids().to_vec(),
            groups: each(it.groups(), |group| group.group_id()),
            interfaces: it.network_interface_ids().to_vec(),
            ..base(Kind::Endpoint, it.vpc_endpoint_id(), it.vpc_id(), it.tags())
        });
        Ok(endpoints.collect())
    }

    pub(super) async fn endpoint_services(&self) -> Listed {
        let request = self.ec2.describe_vpc_endpoint_service_configurations();
        let found = all_pages!(
            self,
            "ec2:DescribeVpcEndpointServiceConfigurations",
            request,
            service_configurations
        );
        let services = found.iter().map(|it| Resource {
            state: state(it.service_state()),
            load_balancers: [
                it.network_load_balancer_arns(),
                it.gateway_load_balancer_arns(),
            ]
            .concat(),
            ..base(Kind::EndpointService, it.service_id(), None, it.tags())
        });
        Ok(services.collect())
    }

    pub(super) async fn transit_attachments(&self) -> Listed {
        let request = self
            .ec2
            .describe_transit_gateway_vpc_attachments()
            .set_filters(self.vpc_filter("vpc-id"));
        let found = all_pages!(
            self,
            "ec2:DescribeTransitGatewayVpcAttachments",
            request,
            transit_gateway_vpc_attachments
        );
        let attachments = found.iter().map(|it| Resource {
            state: state(it.state()),
            subnets: it.subnet_ids().to_vec(),
            ..base(
                Kind::TransitGatewayAttachment,
                it.transit_gateway_attachment_id(),
                it.vpc_id(),
                it.tags(),
            )
        });
        Ok(attachments.collect())
    }

    pub(super) async fn vpn_gateways(&self) -> Listed {
        let request = self
            .ec2
            .describe_vpn_gateways()
            .set_filters(self.vpc_filter("attachment.vpc-id"));
        let found = send!(self.throttle, "ec2:DescribeVpnGateways", request)?;
        let gateways = found.vpn_gateways().iter().map(|it| {
            let attachment = it
                .vpc_attachments()
                .iter()
                .find(|to| state(to.state()) != "detached");
            Resource {
                state: state(it.state()),
                ..base(
                    Kind::VpnGateway,
                    it.vpn_gateway_id(),
                    attachment.and_then(|to| to.vpc_id()),
                    it.tags(),
                )
            }
        });
        Ok(gateways.collect())
    }

    pub(super) async fn peerings(&self) -> Listed {
        let mut peerings = Vec::new();
        for side in ["requester-vpc-info.vpc-id", "accepter-vpc-info.vpc-id"] {
            let request = self
                .ec2
                .describe_vpc_peering_connections()
                .set_filters(self.vpc_filter(side));
            let found = all_pages!(
                self,
                "ec2:DescribeVpcPeeringConnections",
                request,
                vpc_peering_connections
            );
            peerings.extend(found.iter().map(|it| {
                let ends = [it.requester_vpc_info(), it.accepter_vpc_info()];
                let vpc = ends
                    .into_iter()
                    .filter_map(|end| end?.vpc_id())
                    .find(|vpc| self.covers(vpc));
                let state = state(it.status().and_then(|status| status.code()));
                Resource {
                    state,
                    ..base(
                        Kind::PeeringConnection,
                        it.vpc_peering_connection_id(),
                        vpc,
                        it.tags(),
                    )
                }
            }));
        }
        Ok(peerings)
    }
}

fn vpc_ranges(vpc: &Vpc) -> Vec<IpNet> {
    let ipv4 = vpc.cidr_block_association_set().iter();
    let ipv6 = vpc.ipv6_cidr_block_association_set().iter();
    let ipv4 = ipv4.map(|it| it.cidr_block());
    ranges(ipv4.chain(ipv6.map(|it| it.ipv6_cidr_block())))
}

fn group_rules(permissions: &[IpPermission], is_egress: bool) -> impl Iterator<Item = GroupRule> {
    permissions.iter().flat_map(move |permission| {
        permission
            .user_id_group_pairs()
            .iter()
            .map(move |pair| GroupRule {
                is_egress,
                protocol: permission.ip_protocol.clone(),
                ports: (permission.from_port, permission.to_port),
                group: text(pair.group_id()),
                description: text(pair.description()),
            })
    })
}
