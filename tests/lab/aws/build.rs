//! Builds the resources that a test needs in the simulator, with the tags and names that their real creators give them.
//!
//! The simulator serves no call that creates anything, so these functions write straight to its state.

use std::collections::BTreeMap;

use super::state::{ACCOUNT, Kind, REGION, Resource, State};

type Tags = BTreeMap<String, String>;

/// `key=value` pairs, separated by spaces.
pub fn tags(pairs: &str) -> Tags {
    pairs
        .split_whitespace()
        .map(|pair| pair.split_once('=').unwrap())
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
}

/// A VPC as the AWS provider makes it.
#[derive(Clone, Debug, Default)]
pub struct Network {
    /// The name of the Cluster object, which the AWS provider's tags carry.
    pub cluster: String,
    /// The name in `kubernetes.io/cluster/<name>` tags. For EKS it is the name of the EKS cluster.
    pub kubernetes_name: String,
    pub region: String,
    pub vpc: String,
    pub subnets: Vec<String>,
    /// The id of the nodes' security group.
    pub node_security_group: String,
}

impl Network {
    pub fn provider_tags(&self) -> Tags {
        tags(&format!(
            "sigs.k8s.io/cluster-api-provider-aws/cluster/{}=owned",
            self.cluster
        ))
    }

    pub fn kubernetes_tags(&self) -> Tags {
        tags(&format!(
            "kubernetes.io/cluster/{}=owned",
            self.kubernetes_name
        ))
    }

    /// What the cloud provider puts on a Service's load balancer.
    pub fn service_tags(&self) -> Tags {
        let mut all = self.kubernetes_tags();
        all.extend(tags("kubernetes.io/service-name=shop/web"));
        all
    }

    pub fn karpenter_tags(&self) -> Tags {
        let mut all = self.kubernetes_tags();
        all.extend(tags("karpenter.sh/nodepool=default"));
        all
    }

    /// The flags that name it to `kubectl offramp teardown`.
    pub fn flags(&self) -> String {
        format!(
            "--vpc {} --cluster-name {} --eks-cluster-name {} --region {}",
            self.vpc, self.cluster, self.kubernetes_name, self.region
        )
    }
}

/// Adds to one VPC, and remembers the ids.
pub struct Builder<'a> {
    pub(super) state: &'a mut State,
    pub network: Network,
    pub made: Vec<String>,
}

impl State {
    pub fn within(&mut self, network: &Network) -> Builder<'_> {
        Builder {
            state: self,
            network: network.clone(),
            made: Vec::new(),
        }
    }

    /// A VPC that the AWS provider owns, with an internet gateway and a security group for the nodes. Each zone gets a
    /// subnet, its route table, and a NAT gateway with its address.
    pub fn network(&mut self, cluster: &str, kubernetes_name: &str, zones: usize) -> Builder<'_> {
        self.network_in(REGION, cluster, kubernetes_name, zones)
    }

    pub fn network_in(
        &mut self,
        region: &str,
        cluster: &str,
        kubernetes_name: &str,
        zones: usize,
    ) -> Builder<'_> {
        let mut builder = self.within(&Network {
            cluster: cluster.into(),
            kubernetes_name: kubernetes_name.into(),
            region: region.into(),
            ..Network::default()
        });
        let owned = builder.network.provider_tags();
        builder.add_vpc(owned.clone());
        builder.add(Kind::Gateway, owned.clone(), |_| {});
        builder.network.node_security_group = builder.add(Kind::Group, owned.clone(), |_| {});
        for _ in 0..zones {
            let subnet = builder.add(
                Kind::Subnet,
                owned
                    .clone()
                    .into_iter()
                    .chain(builder.network.kubernetes_tags())
                    .collect(),
                |_| {},
            );
            builder.network.subnets.push(subnet.clone());
            builder.add(Kind::RouteTable, owned.clone(), |it| {
                it.subnets = vec![subnet.clone()]
            });
            builder.nat_gateway(&subnet, owned.clone());
        }
        builder
    }

    /// A VPC that a user made for a cluster, with two subnets and the default security group, route table and ACL. Only
    /// the nodes' security group carries the provider's tags.
    pub fn users_network(&mut self, cluster: &str, vpc_tags: Tags) -> Builder<'_> {
        let mut builder = self.within(&Network {
            cluster: cluster.into(),
            kubernetes_name: cluster.into(),
            region: REGION.into(),
            ..Network::default()
        });
        builder.add_vpc(vpc_tags);
        for _ in 0..2 {
            let subnet = builder.add(Kind::Subnet, Tags::new(), |_| {});
            builder.network.subnets.push(subnet);
        }
        builder.network.node_security_group =
            builder.add(Kind::Group, builder.network.provider_tags(), |_| {});
        builder
    }
}

impl Builder<'_> {
    fn add_vpc(&mut self, tags: Tags) {
        self.network.vpc = self.add(Kind::Vpc, tags, |it| it.vpc = it.id.clone());
        for kind in [Kind::Group, Kind::RouteTable, Kind::Acl] {
            self.add(kind, Tags::new(), |it| {
                it.is_default = true;
                it.label = "default".into();
            });
        }
    }

    /// A NAT gateway with its network interface and its Elastic IP address. The address gets the same tags.
    pub fn nat_gateway(&mut self, subnet: &str, tags: Tags) -> String {
        let nat = self.add(Kind::Nat, tags.clone(), |it| {
            it.subnets = vec![subnet.to_owned()]
        });
        let interface = self.interface(subnet, &nat, "Interface for NAT Gateway", |it| {
            it.flavour = "nat_gateway".into();
            it.is_public = true;
        });
        self.add(Kind::Address, tags, |it| it.parent = interface);
        nat
    }

    /// Adds one resource and returns its id. `details` can change any field before it is stored.
    pub fn add(&mut self, kind: Kind, tags: Tags, details: impl FnOnce(&mut Resource)) -> String {
        let number = self.state.next_id;
        self.state.next_id += 1;
        let arn = format!("arn:aws:elasticloadbalancing:{REGION}:{ACCOUNT}");
        // In the order of `Kind`'s variants. The kinds whose ids are ARNs have an empty entry.
        let prefixes = [
            "vpc", "subnet", "sg", "igw", "eigw", "rtb", "acl", "eipalloc", "eni", "nat", "vpce",
            "i", "vol", "", "elb", "", "pcx", "dopt",
        ];
        let id = match kind {
            Kind::Balancer => format!("{arn}:loadbalancer/net/lb-{number}/{number:x}"),
            Kind::TargetGroup => format!("{arn}:targetgroup/tg-{number}/{number:x}"),
            _ => format!("{}-{number:08x}", prefixes[kind as usize]),
        };
        let vpc = if matches!(kind, Kind::Address | Kind::Volume | Kind::DhcpOptions) {
            String::new()
        } else {
            self.network.vpc.clone()
        };
        let state = if kind == Kind::Instance {
            "running"
        } else {
            "available"
        }
        .to_owned();
        let mut resource = Resource {
            kind,
            id: id.clone(),
            region: self.network.region.clone(),
            vpc,
            tags,
            state,
            ..Resource::default()
        };
        details(&mut resource);
        self.state.resources.insert(id.clone(), resource);
        self.made.push(id.clone());
        id
    }

    pub fn edit(&mut self, id: &str) -> &mut Resource {
        self.state.edit(id)
    }

    fn interface(
        &mut self,
        subnet: &str,
        parent: &str,
        description: &str,
        details: impl FnOnce(&mut Resource),
    ) -> String {
        self.add(Kind::Interface, Tags::new(), |it| {
            it.subnets = vec![subnet.to_owned()];
            it.parent = parent.to_owned();
            it.label = description.to_owned();
            details(it);
        })
    }

    /// Picks a subnet by the number of resources made so far, which spreads them over the VPC's subnets.
    fn subnet(&self) -> String {
        self.network.subnets[self.made.len() % self.network.subnets.len()].clone()
    }

    /// A network interface that the VPC CNI made and that is no longer attached: its instance died before the CNI could
    /// delete it.
    pub fn leaked_interface(&mut self) -> String {
        self.interface(&self.subnet(), "", "aws-K8S-i-0dead0000", |it| {
            it.tags = tags("node.k8s.amazonaws.com/instance_id=i-0dead0000")
        })
    }

    /// A leaked interface of Cilium's. Its tag has Cilium's own name for the cluster, which differs from the Cluster's.
    pub fn leaked_cilium_interface(&mut self) -> String {
        self.unattached_interface(
            "Cilium-CNI (i-0dead0000)",
            tags("io.cilium/cilium-managed=true io.cilium/cluster-name=default"),
        )
    }

    pub fn unattached_interface(&mut self, description: &str, tags: Tags) -> String {
        self.interface(&self.subnet(), "", description, |it| it.tags = tags)
    }

    /// An interface that an AWS service holds, and hides from listings that do not ask for it.
    pub fn service_interface(&mut self, description: &str) -> String {
        self.interface(&self.subnet(), "service", description, |it| {
            it.flavour = "hidden".into()
        })
    }

    pub fn instance(&mut self, tags: Tags) -> String {
        let subnet = self.subnet();
        let instance = self.add(Kind::Instance, tags, |it| it.subnets = vec![subnet.clone()]);
        self.interface(&subnet, &instance, "", |_| {});
        instance
    }

    /// A load balancer with an interface in each subnet, a security group of its own and, for `Kind::Balancer`, a
    /// target group. `referrer` names another security group, which gets an ingress rule that refers to the new one.
    pub fn load_balancer(&mut self, kind: Kind, tags: Tags, referrer: Option<&str>) -> String {
        let subnets = self.network.subnets.clone();
        // The cloud provider puts the Service's name in a tag of the load balancer, but not of its security group. That
        // group can be recognised only by its `k8s-elb-` name.
        let mut group_tags = tags.clone();
        let name = match group_tags.remove("kubernetes.io/service-name") {
            Some(_) => "k8s-elb-a1",
            None => "balancing",
        };
        let groups = vec![self.add(Kind::Group, group_tags, |it| it.label = name.into())];
        if let Some(referrer) = referrer {
            self.state.edit(referrer).rules[0].extend(groups.clone());
        }
        let balancer = self.add(kind, tags.clone(), |it| {
            it.subnets = subnets.clone();
            it.groups = groups.clone();
        });
        let description = format!("ELB {}", balancer.rsplit("loadbalancer/").next().unwrap());
        for subnet in &subnets {
            self.interface(subnet, &balancer, &description, |it| {
                it.groups = groups.clone();
                it.flavour = "amazon-elb".into();
            });
        }
        if kind == Kind::Balancer {
            self.add(Kind::TargetGroup, tags, |it| it.parent = balancer.clone());
        }
        balancer
    }

    /// The VPC endpoint that GuardDuty adds to a VPC, with its security group and interfaces. Returns the endpoint's
    /// id.
    pub fn guardduty(&mut self) -> String {
        let managed = tags("GuardDutyManaged=true");
        let subnets = self.network.subnets.clone();
        let name = format!("GuardDutyManagedSecurityGroup-{}", self.network.vpc);
        let groups = vec![self.add(Kind::Group, managed.clone(), |it| it.label = name)];
        let service = format!("com.amazonaws.{REGION}.guardduty-data");
        let endpoint = self.add(Kind::Endpoint, managed, |it| {
            it.label = service;
            it.subnets = subnets.clone();
            it.groups = groups.clone();
        });
        for subnet in &subnets {
            self.interface(subnet, &endpoint, "VPC Endpoint Interface", |it| {
                it.flavour = "vpc_endpoint".into();
                it.groups = groups.clone();
            });
        }
        endpoint
    }
}
