//! What AWS lists, reduced to what ownership and dependencies turn on.

use std::collections::BTreeMap;

use ipnet::IpNet;
use offramp::{Failure, ObjectRef};
use strum::{IntoStaticStr, VariantArray};

/// Roughly from the top of the dependency graph down. A variant's name is what answers and stored records hold.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, IntoStaticStr, VariantArray,
)]
pub(crate) enum Kind {
    #[default]
    Vpc,
    Subnet,
    SecurityGroup,
    InternetGateway,
    EgressOnlyGateway,
    RouteTable,
    NetworkAcl,
    ElasticIp,
    TargetGroup,
    NetworkInterface,
    NatGateway,
    Endpoint,
    LoadBalancer,
    ClassicLoadBalancer,
    EndpointService,
    Instance,
    TransitGatewayAttachment,
    VpnGateway,
    PeeringConnection,
    Volume,
    DhcpOptions,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        self.into()
    }

    /// Whether it is part of the VPC's network, on which anything that lives in the VPC may rely.
    pub(crate) fn is_network(self) -> bool {
        use Kind::*;
        matches!(
            self,
            Vpc | Subnet
                | InternetGateway
                | EgressOnlyGateway
                | RouteTable
                | NetworkAcl
                | NatGateway
                | Endpoint
        )
    }

    pub(crate) fn is_load_balancer(self) -> bool {
        matches!(self, Self::LoadBalancer | Self::ClassicLoadBalancer)
    }
}

/// The start of the description of a control plane's interface. The cluster's name follows.
pub(crate) const EKS_INTERFACE: &str = "Amazon EKS ";

pub(crate) type Tags = BTreeMap<String, String>;

/// One AWS resource of any kind. Each kind fills in the fields that it has, and leaves the rest empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resource {
    pub kind: Kind,
    pub id: String,
    /// Empty for what belongs to no VPC: an Elastic IP, a detached gateway, a volume, a set of DHCP options.
    pub vpc: String,
    pub tags: Tags,
    /// In lower case.
    pub state: String,
    /// A group's name, an endpoint's service, a volume's size, an Elastic IP's address.
    pub label: String,
    /// Of a group or an interface.
    pub description: String,
    /// The zones from which an Elastic IP is advertised: its region, or a Local Zone's or Wavelength Zone's group.
    pub border_group: Option<String>,
    /// The instance that an interface or a volume is attached to. Empty for a volume that AWS is already detaching.
    pub instance: String,
    /// The volumes that AWS deletes when this instance is terminated.
    pub doomed_volumes: Vec<String>,
    /// The id of the set that a VPC uses.
    pub dhcp_options: String,
    /// The subnets that it sits in, or is associated with.
    pub subnets: Vec<String>,
    /// The security groups that it uses.
    pub groups: Vec<String>,
    /// The network interfaces that it made. For an Elastic IP, the one that it is associated with.
    pub interfaces: Vec<String>,
    /// For a target group, the load balancers that use it. For an endpoint service, those that it exposes.
    pub load_balancers: Vec<String>,
    /// An interface's private addresses and delegated prefixes, or a VPC's ranges.
    pub addresses: Vec<IpNet>,
    /// What is registered with a load balancer or a target group.
    pub targets: Vec<Target>,
    /// It may have targets that `targets` does not show. A listing leaves this set.
    pub has_unread_targets: bool,
    /// A route table's associations.
    pub associations: Vec<String>,
    /// A group's rules that name another group.
    pub rules: Vec<GroupRule>,
    /// A VPC's default security group, main route table or default ACL. It goes with the VPC, and cannot be deleted
    /// alone.
    pub is_default: bool,
    /// A load balancer has deletion protection.
    pub is_protected: bool,
    /// An AWS service manages this interface or Elastic IP.
    pub is_managed: bool,
    pub interface: Interface,
}

/// The fields that only a network interface has.
#[derive(Clone, Debug, Default)]
pub(crate) struct Interface {
    pub type_: String,
    pub requester: String,
    pub account: String,
    pub is_public: bool,
    /// Terminating its instance detaches it, and does not delete it.
    pub outlives_instance: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    /// An instance's id, an IP address, or the ARN of a Lambda function or of an application load balancer.
    pub id: String,
    /// False only if health checks have found it silent, or AWS sends it nothing.
    pub may_answer: bool,
}

/// A security group's rule whose source or destination is a security group, named in `group`.
#[derive(Clone, Debug, Default)]
pub(crate) struct GroupRule {
    pub is_egress: bool,
    pub protocol: Option<String>,
    pub ports: (Option<i32>, Option<i32>),
    pub group: String,
    pub description: String,
}

impl Resource {
    pub(crate) fn tag(&self, key: &str) -> Option<&str> {
        self.tags.get(key).map(String::as_str)
    }

    pub(crate) fn set_targets(&mut self, targets: Vec<Target>) {
        self.targets = targets;
        self.has_unread_targets = false;
    }

    /// AWS lists some things for an hour after they have gone.
    pub(crate) fn is_gone(&self) -> bool {
        match self.state.as_str() {
            "deleted" | "terminated" => true,
            // Such an endpoint stays until somebody deletes it.
            "failed" | "rejected" | "expired" => self.kind != Kind::Endpoint,
            // A volume holds nothing up, so there is no reason to wait for its end.
            "deleting" => self.kind == Kind::Volume,
            _ => false,
        }
    }

    /// An interface or a volume that is attached to nothing.
    pub(crate) fn is_unattached(&self) -> bool {
        matches!(self.kind, Kind::NetworkInterface | Kind::Volume) && self.state == "available"
    }

    /// The name of the EKS cluster for whose control plane this interface was made.
    pub(crate) fn eks_cluster(&self) -> Option<&str> {
        if self.kind != Kind::NetworkInterface {
            return None;
        }
        self.description.strip_prefix(EKS_INTERFACE)
    }

    /// The same, but only while the interface is attached. An unattached one may have outlived its cluster.
    pub(crate) fn eks_cluster_using_it(&self) -> Option<&str> {
        self.eks_cluster().filter(|_| !self.is_unattached())
    }

    /// Whether AWS charges for it by the hour or by the month, used or not.
    pub(crate) fn costs_money(&self) -> bool {
        use Kind::*;
        match self.kind {
            NatGateway
            | LoadBalancer
            | ClassicLoadBalancer
            | ElasticIp
            | Volume
            | Instance
            | TransitGatewayAttachment => true,
            // Gateway endpoints, which sit in no subnet, are free.
            Endpoint => !self.subnets.is_empty(),
            _ => false,
        }
    }

    pub(crate) fn is_being_deleted(&self) -> bool {
        matches!(self.state.as_str(), "deleting" | "shutting-down")
    }

    /// Without the account and region that an ARN repeats.
    pub(crate) fn short_id(&self) -> &str {
        let tail = self.id.rsplit(':').next().unwrap_or_default();
        tail.strip_prefix("loadbalancer/").unwrap_or(tail)
    }

    pub(crate) fn reference(&self) -> ObjectRef {
        ObjectRef::named(self.kind.name(), self.short_id())
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Inventory {
    /// Sorted by kind and id.
    pub resources: Vec<Resource>,
    /// The kinds whose listing failed, and why. Resources of these kinds may exist although `resources` has none.
    pub unlisted: BTreeMap<Kind, Failure>,
    /// What keeps EKS from deleting the cluster. Read only while the provider is trying to.
    pub eks_obstacles: Option<Result<Vec<EksObstacle>, Failure>>,
    /// Another VPC in which a cluster of the same name runs. Looked for only where it matters.
    pub namesakes_vpc: Option<String>,
}

/// Something for which EKS refuses to delete a cluster.
#[derive(Clone, Debug)]
pub(crate) enum EksObstacle {
    DeletionProtection,
    NodeGroup(String),
    FargateProfile(String),
}

impl Inventory {
    pub(crate) fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Resource> {
        self.resources.iter().filter(move |it| it.kind == kind)
    }

    /// Without the addresses, volumes and other things that belong to no VPC.
    pub(crate) fn in_vpc(&self) -> impl Iterator<Item = &Resource> {
        self.resources.iter().filter(|it| !it.vpc.is_empty())
    }

    /// Puts the resources in order, and drops any that was added twice.
    pub(crate) fn sort_and_dedup(&mut self) {
        self.resources
            .sort_by(|a, b| (a.kind, &a.id).cmp(&(b.kind, &b.id)));
        self.resources
            .dedup_by(|a, b| (a.kind, &a.id) == (b.kind, &b.id));
    }

    /// For the inventory of one VPC.
    pub(crate) fn vpc(&self) -> Option<&Resource> {
        self.of_kind(Kind::Vpc).next()
    }
}
