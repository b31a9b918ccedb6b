//! What AWS lists, reduced to what ownership and dependencies turn on.

use std::collections::BTreeMap;

use offramp::{Failure, ObjectRef};

/// Roughly from the top of the dependency graph down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
}

impl Kind {
    pub(crate) const ALL: [Self; 20] = {
        use Kind::*;
        [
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
        ]
    };

    /// What anything that lives in the VPC may rely on.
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

pub(crate) type Tags = BTreeMap<String, String>;

/// Each kind fills in the fields that it has.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resource {
    pub kind: Kind,
    pub id: String,
    /// Empty for what belongs to no VPC: an Elastic IP, a detached gateway, a volume.
    pub vpc: String,
    pub tags: Tags,
    /// In lower case.
    pub state: String,
    /// A group's name, an interface's description, an endpoint's service, a volume's size.
    pub label: String,
    /// Those that it sits in, or is associated with.
    pub subnets: Vec<String>,
    pub groups: Vec<String>,
    /// Those that it made, or for an Elastic IP the one that it is on.
    pub interfaces: Vec<String>,
    /// Those that use it, or that it exposes.
    pub load_balancers: Vec<String>,
    /// A route table's associations.
    pub associations: Vec<String>,
    /// A group's rules that name another group.
    pub rules: Vec<GroupRule>,
    /// It goes with its VPC, and cannot be deleted alone.
    pub is_default: bool,
    pub is_protected: bool,
    /// An AWS service holds it.
    pub is_managed: bool,
    pub interface: Interface,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Interface {
    pub type_: String,
    pub requester: String,
    pub account: String,
    pub instance: String,
    pub is_public: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct GroupRule {
    pub is_egress: bool,
    pub protocol: Option<String>,
    pub ports: (Option<i32>, Option<i32>),
    pub group: String,
}

impl Resource {
    pub(crate) fn tag(&self, key: &str) -> Option<&str> {
        self.tags.get(key).map(String::as_str)
    }

    /// AWS lists some things for an hour after they have gone.
    pub(crate) fn is_gone(&self) -> bool {
        match self.state.as_str() {
            "deleted" | "terminated" => true,
            // Such an endpoint stays until somebody deletes it.
            "failed" | "rejected" | "expired" => self.kind != Kind::Endpoint,
            _ => false,
        }
    }

    pub(crate) fn is_going(&self) -> bool {
        matches!(self.state.as_str(), "deleting" | "shutting-down")
    }

    /// Without the account and region that an ARN repeats.
    pub(crate) fn short_id(&self) -> &str {
        let tail = self.id.rsplit(':').next().unwrap_or_default();
        tail.strip_prefix("loadbalancer/").unwrap_or(tail)
    }

    pub(crate) fn reference(&self) -> ObjectRef {
        ObjectRef::named(format!("{:?}", self.kind), self.short_id())
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Inventory {
    /// By kind and id.
    pub resources: Vec<Resource>,
    /// The absence of a resource of these kinds means nothing.
    pub unlisted: BTreeMap<Kind, Failure>,
}
