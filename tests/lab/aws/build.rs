//! Putting resources into the simulator, marked as their real creators mark them.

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
    pub cluster: String,
    pub kubernetes_name: String,
    pub vpc: String,
    pub subnets: Vec<String>,
    pub node_group: String,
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

    /// The flags that name it to `kubectl offramp teardown`.
    pub fn flags(&self) -> String {
        format!(
            "--vpc {} --cluster-name {} --eks-cluster-name {} --region {REGION}",
            self.vpc, self.cluster, self.kubernetes_name
        )
    }
}

/// Adds to one VPC, and remembers the ids.
pub struct Builder<'a> {
    state: &'a mut State,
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

    /// In each zone: a subnet, its route table and a NAT gateway with its address.
    pub fn network(&mut self, cluster: &str, kubernetes_name: &str, zones: usize) -> Builder<'_> {
        let mut builder = self.within(&Network {
            cluster: cluster.into(),
            kubernetes_name: kubernetes_name.into(),
            ..Network::default()
        });
        let owned = builder.network.provider_tags();
        let vpc = builder.add(Kind::Vpc, owned.clone(), |it| it.vpc = it.id.clone());
        builder.network.vpc = vpc;
        for kind in [Kind::Group, Kind::RouteTable, Kind::Acl] {
            builder.add(kind, Tags::new(), |it| {
                (it.is_default, it.label) = (true, "default".into())
            });
        }
        builder.add(Kind::Gateway, owned.clone(), |_| {});
        builder.network.node_group = builder.add(Kind::Group, owned.clone(), |_| {});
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
            let nat = builder.add(Kind::Nat, owned.clone(), |it| {
                it.subnets = vec![subnet.clone()]
            });
            let interface = builder.interface(&subnet, &nat, "Interface for NAT Gateway", |it| {
                (it.flavour, it.is_public) = ("nat_gateway".into(), true)
            });
            builder.add(Kind::Address, owned.clone(), |it| it.parent = interface);
        }
        builder
    }
}

impl Builder<'_> {
    pub fn add(&mut self, kind: Kind, tags: Tags, details: impl FnOnce(&mut Resource)) -> String {
        let (number, arn) = (
            self.state.next_id,
            format!("arn:aws:elasticloadbalancing:{REGION}:{ACCOUNT}"),
        );
        self.state.next_id += 1;
        let prefixes = [
            "vpc", "subnet", "sg", "igw", "eigw", "rtb", "acl", "eipalloc", "eni", "nat", "vpce",
            "i", "vol", "", "elb", "", "pcx",
        ];
        let id = match kind {
            Kind::Balancer => format!("{arn}:loadbalancer/net/lb-{number}/{number:x}"),
            Kind::TargetGroup => format!("{arn}:targetgroup/tg-{number}/{number:x}"),
            _ => format!("{}-{number:08x}", prefixes[kind as usize]),
        };
        let vpc = if matches!(kind, Kind::Address | Kind::Volume) {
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
            (it.subnets, it.parent, it.label) = (
                vec![subnet.to_owned()],
                parent.to_owned(),
                description.to_owned(),
            );
            details(it);
        })
    }

    fn subnet(&self) -> String {
        self.network.subnets[self.made.len() % self.network.subnets.len()].clone()
    }

    /// Detached by the VPC CNI, whose instance died before it could be deleted.
    pub fn leaked_interface(&mut self) -> String {
        self.interface(&self.subnet(), "", "aws-K8S-i-0dead0000", |it| {
            it.tags = tags("node.k8s.amazonaws.com/instance_id=i-0dead0000")
        })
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

    /// With an interface in each subnet, a group of its own that `referrer` lets in, and for v2 a target group.
    pub fn load_balancer(&mut self, kind: Kind, tags: Tags, referrer: Option<&str>) -> String {
        let (subnets, groups) = (
            self.network.subnets.clone(),
            vec![self.add(Kind::Group, tags.clone(), |_| {})],
        );
        referrer
            .iter()
            .for_each(|referrer| self.state.edit(referrer).rules[0].extend(groups.clone()));
        let balancer = self.add(kind, tags.clone(), |it| {
            (it.subnets, it.groups) = (subnets.clone(), groups.clone())
        });
        let description = format!("ELB {}", balancer.rsplit("loadbalancer/").next().unwrap());
        for subnet in &subnets {
            self.interface(subnet, &balancer, &description, |it| {
                it.groups = groups.clone()
            });
        }
        if kind == Kind::Balancer {
            self.add(Kind::TargetGroup, tags, |it| it.parent = balancer.clone());
        }
        balancer
    }

    pub fn guardduty(&mut self) -> String {
        let (managed, subnets, name) = (
            tags("GuardDutyManaged=true"),
            self.network.subnets.clone(),
            format!("GuardDutyManagedSecurityGroup-{}", self.network.vpc),
        );
        let groups = vec![self.add(Kind::Group, managed.clone(), |it| it.label = name)];
        let service = format!("com.amazonaws.{REGION}.guardduty-data");
        let endpoint = self.add(Kind::Endpoint, managed, |it| {
            (it.label, it.subnets, it.groups) = (service, subnets.clone(), groups.clone())
        });
        for subnet in &subnets {
            self.interface(subnet, &endpoint, "VPC Endpoint Interface", |it| {
                (it.flavour, it.groups) = ("vpc_endpoint".into(), groups.clone())
            });
        }
        endpoint
    }
}
