//! The calls that only read: the Describe calls of EC2 and ELB, and those of EKS.
//!
//! They are strict, so that a careless client fails here: an unknown filter, too many values or a page size out of
//! range is an error. A listing can also be stale, and a page can be empty although more follow.

use serde_json::{Value, json};

use super::state::{ACCOUNT, Kind, REGION, RegionAccess, Resource, State};
use super::targets::VPC_RANGE;
use super::wire::{Answer, Request, Service};

/// Each row has the action, the kind that it lists, the answer's element, the name of the filter for ids, and the
/// largest page. An action with no kind always lists nothing, and one whose largest page is 0 has no pages.
const EC2_LISTINGS: [(&str, Option<Kind>, &str, &str, usize); 18] = [
    ("DescribeVpcs", Some(Kind::Vpc), "vpcSet", "", 1000),
    (
        "DescribeSubnets",
        Some(Kind::Subnet),
        "subnetSet",
        "subnet-id",
        1000,
    ),
    (
        "DescribeSecurityGroups",
        Some(Kind::Group),
        "securityGroupInfo",
        "group-id",
        1000,
    ),
    (
        "DescribeInternetGateways",
        Some(Kind::Gateway),
        "internetGatewaySet",
        "internet-gateway-id",
        1000,
    ),
    (
        "DescribeEgressOnlyInternetGateways",
        Some(Kind::EgressGateway),
        "egressOnlyInternetGatewaySet",
        "",
        255,
    ),
    (
        "DescribeRouteTables",
        Some(Kind::RouteTable),
        "routeTableSet",
        "route-table-id",
        100,
    ),
    (
        "DescribeNetworkAcls",
        Some(Kind::Acl),
        "networkAclSet",
        "network-acl-id",
        1000,
    ),
    (
        "DescribeAddresses",
        Some(Kind::Address),
        "addressesSet",
        "allocation-id",
        0,
    ),
    (
        "DescribeNetworkInterfaces",
        Some(Kind::Interface),
        "networkInterfaceSet",
        "network-interface-id",
        1000,
    ),
    (
        "DescribeNatGateways",
        Some(Kind::Nat),
        "natGatewaySet",
        "nat-gateway-id",
        1000,
    ),
    (
        "DescribeVpcEndpoints",
        Some(Kind::Endpoint),
        "vpcEndpointSet",
        "vpc-endpoint-id",
        1000,
    ),
    (
        "DescribeInstances",
        Some(Kind::Instance),
        "reservationSet",
        "instance-id",
        1000,
    ),
    (
        "DescribeVolumes",
        Some(Kind::Volume),
        "volumeSet",
        "volume-id",
        1000,
    ),
    (
        "DescribeVpcPeeringConnections",
        Some(Kind::Peering),
        "vpcPeeringConnectionSet",
        "",
        1000,
    ),
    (
        "DescribeVpcEndpointServiceConfigurations",
        None,
        "serviceConfigurationSet",
        "",
        1000,
    ),
    (
        "DescribeTransitGatewayVpcAttachments",
        None,
        "transitGatewayVpcAttachments",
        "",
        1000,
    ),
    (
        "DescribeDhcpOptions",
        Some(Kind::DhcpOptions),
        "dhcpOptionsSet",
        "",
        1000,
    ),
    ("DescribeVpnGateways", None, "vpnGatewaySet", "", 0),
];

/// EC2's filter syntax: `*` and `?` are wildcards unless a backslash comes first.
fn glob(pattern: &[u8], text: &[u8]) -> bool {
    match (pattern, text) {
        ([], text) => text.is_empty(),
        ([b'*', rest @ ..], _) => (0..=text.len()).any(|skip| glob(rest, &text[skip..])),
        ([b'\\', expected, rest @ ..], [found, text @ ..]) => expected == found && glob(rest, text),
        ([expected, rest @ ..], [found, text @ ..]) => {
            (*expected == b'?' || expected == found) && glob(rest, text)
        }
        (_, []) => false,
    }
}

impl State {
    pub(super) fn list(&mut self, request: &Request) -> Answer {
        match (request.service(), request.get("Action")) {
            (Service::Eks, "DescribeCluster") => Ok(
                json!({"cluster": {"status": "ACTIVE", "deletionProtection": self.protects_eks_clusters}}),
            ),
            (Service::Eks, "ListNodegroups" | "ListFargateProfiles") => Ok(json!({})),
            (Service::Eks, _) if request.region == REGION => {
                Ok(json!({"clusters": self.eks_clusters}))
            }
            (Service::Eks, _) => Ok(json!({"clusters": []})),
            (Service::Ec2, "DescribeRegions") => Ok(self.list_regions()),
            (Service::Ec2, _) => self.list_ec2(request),
            _ => self.list_balancers(request),
        }
    }

    fn list_regions(&self) -> Value {
        let regions = self.regions.iter().map(|(name, access)| {
            let status = match access {
                RegionAccess::Disabled => "not-opted-in",
                RegionAccess::Open | RegionAccess::Denied => "opt-in-not-required",
            };
            json!({"regionName": name, "optInStatus": status})
        });
        json!({"regionInfo": regions.collect::<Vec<_>>()})
    }

    /// The resources of `kind` in the request's region, sorted by id. Half of all calls are stale, and also show what
    /// was deleted a moment ago. The access key `other-account` sees nothing.
    fn visible(&mut self, request: &Request, kind: Option<Kind>) -> Vec<&Resource> {
        let stale = self.random.bool();
        let ghosts = self.ghosts.iter().map(|(_, ghost)| ghost).filter(|_| stale);
        let is_here = |it: &Resource| it.region == request.region && request.key != "other-account";
        let mut found: Vec<_> = self
            .resources
            .values()
            .chain(ghosts)
            .filter(|resource| Some(resource.kind) == kind && is_here(resource))
            .collect();
        found.sort_by_key(|resource| &resource.id);
        found
    }

    fn list_ec2(&mut self, request: &Request) -> Answer {
        let &(_, kind, element, id_filter, largest) = EC2_LISTINGS
            .iter()
            .find(|listing| listing.0 == request.get("Action"))
            .ok_or("InvalidAction")?;
        let asked = request.get("MaxResults").parse::<usize>().ok();
        if asked.is_some_and(|asked| !(5..=largest).contains(&asked)) {
            return Err("InvalidParameterValue");
        }
        let size = if largest == 0 {
            usize::MAX
        } else {
            asked.unwrap_or(largest).min(self.page_size)
        };
        let mut found = self.visible(request, kind);
        // An account can hide what AWS's own services manage.
        found.retain(|it| {
            it.flavour != "hidden" || request.get("IncludeManagedResources") == "true"
        });
        for (index, name) in (1..)
            .map(|index| (index, request.get(&format!("Filter.{index}.Name"))))
            .take_while(|(_, name)| !name.is_empty())
        {
            let patterns = request.list(&format!("Filter.{index}.Value"));
            if patterns.len() > 200 {
                return Err("FilterLimitExceeded");
            }
            let matches = |text: &String| {
                patterns
                    .iter()
                    .any(|pattern| glob(pattern.as_bytes(), text.as_bytes()))
            };
            match name {
                "tag-key" => found.retain(|it| it.tags.keys().any(matches)),
                "description" if kind == Some(Kind::Interface) => {
                    found.retain(|it| matches(&it.label))
                }
                "vpc-id"
                    if matches!(
                        kind,
                        Some(Kind::Address | Kind::Volume | Kind::Gateway | Kind::EgressGateway)
                    ) =>
                {
                    return Err("InvalidParameterValue");
                }
                _ if name.ends_with("vpc-id") => found.retain(|it| matches(&it.vpc)),
                _ if name == id_filter => found.retain(|it| matches(&it.id)),
                _ => return Err("InvalidParameterValue"),
            }
        }
        let (page, token) = paged(found, request.get("NextToken"), size);
        let rendered: Vec<_> = page.iter().map(|resource| self.render(resource)).collect();
        for resource in &page {
            if self.retag_after_listing.remove(&resource.id) {
                self.edit(&resource.id).tags = [(
                    "kubernetes.io/cluster/newcomer".to_owned(),
                    "owned".to_owned(),
                )]
                .into();
            }
        }
        Ok(json!({element: rendered, "nextToken": token}))
    }

    fn render(&self, it: &Resource) -> Value {
        let tags: Vec<_> = it
            .tags
            .iter()
            .map(|(key, value)| json!({"key": key, "value": value}))
            .collect();
        let each =
            |ids: &[String], name: &str| ids.iter().map(|id| json!({name: id})).collect::<Vec<_>>();
        let rules = |groups: &[String]| {
            groups
                .iter()
                .map(|id| {
                    json!({
                        "ipProtocol": "tcp",
                        "fromPort": 1,
                        "toPort": 2,
                        "groups": [{"groupId": id, "description": it.rule_description}],
                    })
                })
                .collect::<Vec<_>>()
        };
        let attached = |kind: Kind| {
            let all = self.resources.values();
            all.filter(move |other| other.kind == kind && other.parent == it.id)
        };
        let interfaces = || {
            let ids = attached(Kind::Interface).map(|other| other.id.clone());
            ids.collect::<Vec<_>>()
        };
        let vpc = Some(it.vpc.clone()).filter(|vpc| !vpc.is_empty());
        let attachments = each(vpc.as_slice(), "vpcId");
        let parent = Some(&it.parent).filter(|id| !id.is_empty());
        let (prefixes, addresses): (Vec<_>, Vec<_>) = it
            .addresses
            .iter()
            .cloned()
            .partition(|it| it.contains('/'));
        let mut shape = match it.kind {
            Kind::Subnet => json!({"subnetId": it.id}),
            Kind::Group => {
                json!({
                    "groupId": it.id,
                    "groupName": it.label,
                    "ipPermissions": rules(&it.rules[0]),
                    "ipPermissionsEgress": rules(&it.rules[1]),
                })
            }
            Kind::Gateway => json!({"internetGatewayId": it.id, "attachmentSet": attachments}),
            Kind::EgressGateway => {
                json!({"egressOnlyInternetGatewayId": it.id, "attachmentSet": attachments})
            }
            Kind::RouteTable => {
                let subnets = it.subnets.iter().map(
                    |subnet| json!({"routeTableAssociationId": format!("{}/{subnet}", it.id), "subnetId": subnet}),
                );
                let edge = parent.map(
                    |gateway| json!({"routeTableAssociationId": format!("{}/{gateway}", it.id), "gatewayId": gateway}),
                );
                json!({
                    "routeTableId": it.id,
                    "associationSet": subnets.chain(edge).chain(it.is_default.then(|| json!({
                        "main": true,
                    }))).collect::<Vec<_>>(),
                })
            }
            Kind::Acl => {
                json!({"networkAclId": it.id, "default": it.is_default, "associationSet": each(&it.subnets, "subnetId")})
            }
            Kind::Address => {
                let border_group = Some(&it.label).filter(|it| !it.is_empty());
                json!({
                    "allocationId": it.id, "networkInterfaceId": parent, "publicIp": "192.0.2.1",
                    "networkBorderGroup": border_group,
                })
            }
            Kind::Interface => json!({
                "networkInterfaceId": it.id, "subnetId": it.subnets.first(), "description": it.label,
                "groupSet": each(&it.groups, "groupId"),
                "status": if parent.is_some() { "in-use" } else { "available" }, "ownerId": ACCOUNT,
                "interfaceType": if it.flavour.contains('_') { &it.flavour } else { "interface" },
                "requesterManaged": parent.is_some_and(|id| !id.starts_with("i-")),
                "attachment": parent.filter(|id| id.starts_with("i-")).map(|id| json!({
                    "instanceId": id,
                    "deleteOnTermination": !it.outlives_parent,
                })),
                "requesterId": (it.flavour == "amazon-elb").then_some("amazon-elb"),
                "privateIpAddressesSet": each(&addresses, "privateIpAddress"), "ipv4PrefixSet": each(&prefixes, "ipv4Prefix"),
                "association": it.is_public.then(|| json!({"publicIp": "192.0.2.1"})),
            }),
            Kind::Nat => {
                json!({
                    "natGatewayId": it.id,
                    "subnetId": it.subnets.first(),
                    "state": it.state,
                    "natGatewayAddressSet": each(&interfaces(), "networkInterfaceId"),
                })
            }
            Kind::Endpoint => json!({
                "vpcEndpointId": it.id, "serviceName": it.label, "state": it.state, "subnetIdSet": it.subnets,
                "groupSet": each(&it.groups, "groupId"), "networkInterfaceIdSet": interfaces(),
            }),
            Kind::Instance => json!({
                "instanceId": it.id, "subnetId": it.subnets.first(), "instanceState": {"name": it.state},
                "stateReason": {"code": it.label}, "groupSet": each(&it.groups, "groupId"),
                "hibernationOptions": {"configured": it.flavour == "hibernating"},
                "blockDeviceMapping": attached(Kind::Volume)
                    .map(|volume| json!({"ebs": {"volumeId": volume.id, "deleteOnTermination": !volume.outlives_parent}}))
                    .collect::<Vec<_>>(),
            }),
            Kind::Volume => json!({
                "volumeId": it.id, "size": 20, "status": if parent.is_some() { "in-use" } else { "available" },
                "attachmentSet": parent.map(|id| [json!({"instanceId": id})]),
            }),
            Kind::DhcpOptions => json!({"dhcpOptionsId": it.id}),
            Kind::Vpc => {
                json!({"dhcpOptionsId": parent, "cidrBlockAssociationSet": [{"cidrBlock": VPC_RANGE}]})
            }
            Kind::Peering => {
                json!({"vpcPeeringConnectionId": it.id, "requesterVpcInfo": {"vpcId": it.vpc}, "status": {"code": "active"}})
            }
            Kind::Balancer | Kind::Classic | Kind::TargetGroup => json!({}),
        };
        shape["tagSet"] = json!(tags);
        shape["vpcId"] = json!(vpc);
        if it.kind == Kind::Instance {
            json!({"instancesSet": [shape]})
        } else {
            shape
        }
    }

    fn list_balancers(&mut self, request: &Request) -> Answer {
        let classic = request.service() == Service::Classic;
        let named = [
            "LoadBalancerArns",
            "LoadBalancerNames",
            "TargetGroupArns",
            "ResourceArns",
        ]
        .map(|name| request.list(&format!("{name}.member")))
        .concat();
        let named: Vec<&str> = named
            .into_iter()
            .chain(
                ["LoadBalancerArn", "LoadBalancerName", "TargetGroupArn"]
                    .map(|name| request.get(name)),
            )
            .filter(|id| !id.is_empty())
            .collect();
        if named.len() > 20
            || request
                .get("PageSize")
                .parse::<usize>()
                .is_ok_and(|size| size > 400)
        {
            return Err("ValidationError");
        }
        let missing = |id: &&str| {
            if id.contains("targetgroup") {
                "TargetGroupNotFound"
            } else {
                "LoadBalancerNotFound"
            }
        };
        let chosen: Vec<Resource> = named
            .iter()
            .map(|id| self.resources.get(*id).cloned().ok_or(missing(id)))
            .collect::<Result<_, _>>()?;
        let (kind, element) = match (request.get("Action"), classic) {
            ("DescribeTags", _) => {
                let tags = |it: &Resource| {
                    it.tags
                        .iter()
                        .map(|(key, value)| json!({"Key": key, "Value": value}))
                        .collect::<Vec<_>>()
                };
                let described = chosen.iter().map(
                    |it| json!({"ResourceArn": it.id, "LoadBalancerName": it.id, "Tags": tags(it)}),
                );
                return Ok(json!({"TagDescriptions": described.collect::<Vec<_>>()}));
            }
            ("DescribeLoadBalancerAttributes", false) => {
                return Ok(
                    json!({"Attributes": [{"Key": "deletion_protection.enabled", "Value": chosen[0].is_protected}]}),
                );
            }
            ("DescribeTargetHealth", false) | ("DescribeInstanceHealth", true) => {
                return Ok(self.render_health(&chosen[0]));
            }
            ("DescribeLoadBalancers", false) => (Kind::Balancer, "LoadBalancers"),
            ("DescribeLoadBalancers", true) => (Kind::Classic, "LoadBalancerDescriptions"),
            ("DescribeTargetGroups", false) => (Kind::TargetGroup, "TargetGroups"),
            _ => return Err("InvalidAction"),
        };
        let size = self.page_size.min(400);
        let user = request.get("LoadBalancerArn");
        let (page, marker) = if chosen.is_empty() || !user.is_empty() {
            let mut found = self.visible(request, Some(kind));
            found.retain(|it| user.is_empty() || it.parent == user);
            paged(found, request.get("Marker"), size)
        } else {
            (chosen, None)
        };
        let render = |it: &Resource| match kind {
            Kind::Classic => {
                json!({"LoadBalancerName": it.id, "VPCId": it.vpc, "Subnets": it.subnets, "SecurityGroups": it.groups})
            }
            Kind::TargetGroup => {
                let vpc = Some(&it.vpc).filter(|id| !id.is_empty());
                let users = Some([&it.parent]).filter(|_| !it.parent.is_empty());
                let name = it.id.rsplit('/').next();
                json!({"TargetGroupArn": it.id, "TargetGroupName": name, "VpcId": vpc, "LoadBalancerArns": users})
            }
            _ => {
                let zones: Vec<_> = it
                    .subnets
                    .iter()
                    .map(|subnet| json!({"SubnetId": subnet}))
                    .collect();
                json!({"LoadBalancerArn": it.id, "VpcId": it.vpc, "AvailabilityZones": zones, "SecurityGroups": it.groups})
            }
        };
        Ok(json!({element: page.iter().map(render).collect::<Vec<_>>(), "NextMarker": marker}))
    }
}

/// Returns one page and the token for the next, which is the last id on this page.
///
/// If pages hold fewer than 10 and there are several, the first is empty and still has a token. That catches a client
/// which stops at an empty page. Its token, `!`, sorts before every id.
fn paged(found: Vec<&Resource>, token: &str, size: usize) -> (Vec<Resource>, Option<String>) {
    if token.is_empty() && found.len() > size && size < 10 {
        return (Vec::new(), Some("!".to_owned()));
    }
    let rest: Vec<_> = found
        .into_iter()
        .filter(|resource| resource.id.as_str() > token)
        .collect();
    let page: Vec<Resource> = rest
        .iter()
        .take(size)
        .map(|resource| (*resource).clone())
        .collect();
    let next = page
        .last()
        .filter(|_| rest.len() > size)
        .map(|last| last.id.clone());
    (page, next)
}
