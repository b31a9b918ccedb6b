//! Who makes what, and the marks that each maker leaves.
//!
//! A resource is the cluster's only if it has all marks of a maker of its kind. The kinds matter, because makers also
//! tag things that they did not make. Each row was read from that maker's source, or for AWS's own services from
//! their documentation and managed policies. The manual shows this table, and a test keeps the two the same.

use super::tags::{Claims, EKSCTL_TAGS, KARPENTER_TAG, STACK_TAG};
use super::verdict::Verdict;
use crate::inventory::Kind::{self, *};
use crate::inventory::Resource;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Maker {
    pub name: &'static str,
    kinds: &'static [Kind],
    marks: &'static [Mark],
    pub(super) tie: Tie,
}

#[derive(Debug, PartialEq, Eq)]
enum Mark {
    /// The provider's own tag key, with the cluster's name and the value `owned`.
    ProviderTag,
    /// One of these tags has the cluster's name as its value.
    ClusterNameIn(&'static [&'static str]),
    /// It has one of these tags, with any value.
    AnyTag(&'static [&'static str]),
    TagIs(&'static str, &'static str),
    TagStarts(&'static str, &'static str),
    /// Its Name tag is the cluster's name, or ends in a dot and that name.
    NameTagUnderCluster,
    NameStarts(&'static str),
    DescriptionStarts(&'static str),
    /// An endpoint leads to one of these services of AWS.
    ServiceIn(&'static [&'static str]),
    /// See [`is_of_load_balancer`].
    HeldByLoadBalancing,
}

/// What shows that the maker made it for this cluster, and not for a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tie {
    ClusterTag,
    /// These makers need not write a cluster's name. An interface without one counts if it is unattached, and is
    /// either in the cluster's own VPC or uses only the cluster's security groups.
    ClusterTagOrPlace,
    /// It is made for a VPC, and so is the cluster's only if the VPC is the cluster's alone.
    Vpc,
}

const BALANCING: &[Kind] = &[LoadBalancer, TargetGroup, SecurityGroup];
const NETWORK: &[Kind] = &[
    Vpc,
    Subnet,
    SecurityGroup,
    InternetGateway,
    EgressOnlyGateway,
    RouteTable,
    ElasticIp,
    NatGateway,
    Endpoint,
];
const PROVIDER: &str = "AWS provider";
const CLOUD_PROVIDER: &str = "cloud provider";
const BALANCER_CONTROLLER: &str = "load balancer controller";
const EKS: &str = "EKS";
const EKSCTL: &str = "eksctl";
const KOPS: &str = "kops";
const GUARDDUTY: &str = "GuardDuty";
const CSI_MARK: Mark = Mark::TagIs("ebs.csi.aws.com/cluster", "true");
pub(super) const SERVICE_TAG: &str = "kubernetes.io/service-name";
/// The description of the rules that the load balancer controller puts into groups that it did not make.
const BALANCER_CONTROLLER_RULE: &str = "elbv2.k8s.aws/targetGroupBinding=shared";

static MAKERS: [Maker; 18] = [
    // Interfaces are left out: the provider copies an instance's tags to all that are attached, a user's own included.
    Maker {
        name: PROVIDER,
        kinds: &[
            Vpc,
            Subnet,
            SecurityGroup,
            InternetGateway,
            EgressOnlyGateway,
            RouteTable,
            ElasticIp,
            NatGateway,
            Endpoint,
            LoadBalancer,
            ClassicLoadBalancer,
            TargetGroup,
            Instance,
            Volume,
        ],
        marks: &[Mark::ProviderTag],
        tie: Tie::ClusterTag,
    },
    Maker {
        name: CLOUD_PROVIDER,
        kinds: &[LoadBalancer, ClassicLoadBalancer, TargetGroup],
        marks: &[Mark::AnyTag(&[SERVICE_TAG])],
        tie: Tie::ClusterTag,
    },
    Maker {
        name: CLOUD_PROVIDER,
        kinds: &[SecurityGroup],
        marks: &[Mark::NameStarts("k8s-elb-")],
        tie: Tie::ClusterTag,
    },
    Maker {
        name: BALANCER_CONTROLLER,
        kinds: BALANCING,
        marks: &[Mark::ClusterNameIn(&[
            "elbv2.k8s.aws/cluster",
            "ingress.k8s.aws/cluster",
        ])],
        tie: Tie::ClusterTag,
    },
    // The load balancer controller names and describes its groups in the same way, so its row comes first.
    Maker {
        name: CLOUD_PROVIDER,
        kinds: &[SecurityGroup],
        marks: &[
            Mark::NameStarts("k8s-"),
            Mark::DescriptionStarts("[k8s] Managed SecurityGroup for LoadBalancer"),
        ],
        tie: Tie::ClusterTag,
    },
    // It writes its tags on every interface of its Node. Only the description shows which ones it made.
    Maker {
        name: "VPC CNI",
        kinds: &[NetworkInterface],
        marks: &[
            Mark::DescriptionStarts("aws-K8S-"),
            Mark::AnyTag(&["node.k8s.amazonaws.com/instance_id"]),
        ],
        tie: Tie::ClusterTagOrPlace,
    },
    Maker {
        name: "VPC resource controller",
        kinds: &[NetworkInterface],
        marks: &[Mark::TagIs("eks:eni:owner", "eks-vpc-resource-controller")],
        tie: Tie::ClusterTag,
    },
    // Its tag io.cilium/cluster-name is Cilium's own name for the cluster, so it is not read.
    Maker {
        name: "Cilium",
        kinds: &[NetworkInterface],
        marks: &[
            Mark::DescriptionStarts("Cilium-CNI (i-"),
            Mark::TagIs("io.cilium/cilium-managed", "true"),
        ],
        tie: Tie::ClusterTagOrPlace,
    },
    // This tag proves nothing on an instance: EKS puts it on every instance that joins, whoever launched it.
    Maker {
        name: EKS,
        kinds: &[SecurityGroup],
        marks: &[Mark::ClusterNameIn(&["aws:eks:cluster-name"])],
        tie: Tie::ClusterTag,
    },
    Maker {
        name: EKS,
        kinds: &[Instance],
        marks: &[Mark::AnyTag(&["eks:nodegroup-name"])],
        tie: Tie::ClusterTag,
    },
    Maker {
        name: "EKS Auto Mode",
        kinds: BALANCING,
        marks: &[
            Mark::ClusterNameIn(&["eks:eks-cluster-name"]),
            Mark::AnyTag(&[
                "service.eks.amazonaws.com/stack",
                "ingress.eks.amazonaws.com/stack",
            ]),
        ],
        tie: Tie::ClusterTag,
    },
    Maker {
        name: "Karpenter",
        kinds: &[Instance, NetworkInterface, Volume],
        marks: &[Mark::AnyTag(&[KARPENTER_TAG])],
        tie: Tie::ClusterTag,
    },
    Maker {
        name: "EBS CSI driver",
        kinds: &[Volume],
        marks: &[CSI_MARK],
        tie: Tie::ClusterTag,
    },
    Maker {
        name: GUARDDUTY,
        kinds: &[Endpoint],
        marks: &[
            Mark::ServiceIn(&["guardduty-data", "guardduty-data-fips"]),
            Mark::TagIs("GuardDutyManaged", "true"),
        ],
        tie: Tie::Vpc,
    },
    Maker {
        name: GUARDDUTY,
        kinds: &[SecurityGroup],
        marks: &[
            Mark::NameStarts("GuardDutyManagedSecurityGroup-"),
            Mark::TagIs("GuardDutyManaged", "true"),
        ],
        tie: Tie::Vpc,
    },
    Maker {
        name: "Elastic Load Balancing",
        kinds: &[NetworkInterface],
        marks: &[Mark::HeldByLoadBalancing],
        tie: Tie::ClusterTagOrPlace,
    },
    Maker {
        name: EKSCTL,
        kinds: NETWORK,
        marks: &[
            Mark::ClusterNameIn(&EKSCTL_TAGS),
            Mark::TagStarts(STACK_TAG, "eksctl-"),
        ],
        tie: Tie::ClusterTag,
    },
    Maker {
        name: KOPS,
        kinds: NETWORK,
        marks: &[
            Mark::ClusterNameIn(&["KubernetesCluster"]),
            Mark::NameTagUnderCluster,
        ],
        tie: Tie::ClusterTag,
    },
];

/// The maker whose marks the resource has. Whether it was made for this cluster is for its `tie` to show.
pub(super) fn find(resource: &Resource, claims: &Claims) -> Option<&'static Maker> {
    MAKERS.iter().find(|maker| {
        maker.kinds.contains(&resource.kind)
            && maker.marks.iter().all(|mark| mark.is_on(resource, claims))
    })
}

/// Whatever other maker's marks the volume has.
pub(super) fn has_csi_marks(volume: &Resource) -> bool {
    CSI_MARK.is_on(volume, &Claims::default())
}

/// The name of the CloudFormation stack in which eksctl made it.
pub(super) fn stack_of<'a>(resource: &'a Resource, verdict: &Verdict) -> Option<&'a str> {
    resource
        .tag(STACK_TAG)
        .filter(|_| verdict.maker.is_some_and(|it| it.name == EKSCTL))
}

/// Whether Elastic Load Balancing made the interface. Anybody can write the description, so a field that only AWS sets
/// must agree: the managed flag, the requester or the type.
pub(super) fn is_of_load_balancer(interface: &Resource) -> bool {
    let is_held_by_aws = interface.is_managed
        || interface.interface.requester == "amazon-elb"
        || interface.interface.type_.ends_with("load_balancer");
    is_held_by_aws && interface.description.starts_with("ELB ")
}

impl Maker {
    pub(super) fn is_provider(&self) -> bool {
        self.name == PROVIDER
    }

    pub(super) fn is_kops(&self) -> bool {
        self.name == KOPS
    }

    /// Whether the provider has this maker's instances terminated before it deletes the cluster.
    pub(super) fn is_driven_by_provider(&self) -> bool {
        self.name == PROVIDER || self.name == EKS
    }

    /// Whether this maker wrote a rule with that description, to let in one of its own groups.
    pub(super) fn wrote_rule(&self, description: &str) -> bool {
        self.name == BALANCER_CONTROLLER && description == BALANCER_CONTROLLER_RULE
    }

    /// The marks as they stand on the resource.
    pub(super) fn marks_on(&self, resource: &Resource, claims: &Claims) -> Vec<String> {
        let marks = self.marks.iter();
        marks
            .filter_map(|mark| mark.find_on(resource, claims))
            .collect()
    }
}

impl Mark {
    fn is_on(&self, resource: &Resource, claims: &Claims) -> bool {
        self.find_on(resource, claims).is_some()
    }

    /// The mark in words, if the resource has it.
    fn find_on(&self, resource: &Resource, claims: &Claims) -> Option<String> {
        let Resource {
            label, description, ..
        } = resource;
        match *self {
            Self::ProviderTag => claims.provider_tag().map(|tag| format!("tag {tag}")),
            Self::ClusterNameIn(keys) => {
                let tag = claims.owned.iter().find(|tag| keys.contains(&tag.key))?;
                Some(format!("tag {tag}"))
            }
            Self::AnyTag(keys) => keys
                .iter()
                .find_map(|key| Some(format!("tag {key}={}", resource.tag(key)?))),
            Self::TagIs(key, value) => {
                (resource.tag(key) == Some(value)).then(|| format!("tag {key}={value}"))
            }
            Self::TagStarts(key, start) => {
                let value = resource.tag(key).filter(|value| value.starts_with(start))?;
                Some(format!("tag {key}={value}"))
            }
            Self::NameTagUnderCluster => {
                let name = resource.tag("Name")?;
                let before = claims
                    .owned
                    .iter()
                    .find_map(|tag| name.strip_suffix(tag.cluster))?;
                (before.is_empty() || before.ends_with('.')).then(|| format!("tag Name={name}"))
            }
            Self::NameStarts(start) => label.starts_with(start).then(|| format!("name {label}")),
            Self::DescriptionStarts(start) => description
                .starts_with(start)
                .then(|| format!("description {description:?}")),
            Self::ServiceIn(services) => {
                let (_, service) = label.rsplit_once('.')?;
                services
                    .contains(&service)
                    .then(|| format!("service {service}"))
            }
            Self::HeldByLoadBalancing => {
                is_of_load_balancer(resource).then(|| format!("description {description:?}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::tags::PROVIDER_TAG;

    fn in_manual(mark: &Mark) -> String {
        let either = |words: &[&str]| format!("`{}`", words.join("` or `"));
        match mark {
            Mark::ProviderTag => format!("tag `{PROVIDER_TAG}NAME=owned`"),
            Mark::ClusterNameIn(keys) => format!("the name in tag {}", either(keys)),
            Mark::AnyTag(keys) => format!("tag {}", either(keys)),
            Mark::TagIs(key, value) => format!("tag `{key}={value}`"),
            Mark::TagStarts(key, start) => format!("tag `{key}={start}*`"),
            Mark::NameTagUnderCluster => "tag `Name=NAME` or `Name=*.NAME`".into(),
            Mark::NameStarts(start) => format!("name `{start}*`"),
            Mark::DescriptionStarts(start) => format!("description `{start}*`"),
            Mark::ServiceIn(services) => format!("service {}", either(services)),
            Mark::HeldByLoadBalancing => "description `ELB *`, with AWS as its requester".into(),
        }
    }

    #[test]
    fn the_manual_shows_this_table() {
        let row = |maker: &Maker| {
            let kinds: Vec<_> = maker.kinds.iter().map(|kind| kind.name()).collect();
            let marks: Vec<_> = maker.marks.iter().map(in_manual).collect();
            let tie = match maker.tie {
                Tie::ClusterTag => "tag",
                Tie::ClusterTagOrPlace => "tag or place",
                Tie::Vpc => "VPC",
            };
            let (kinds, marks) = (kinds.join(", "), marks.join(" and "));
            format!("| {} | {kinds} | {marks} | {tie} |\n", maker.name)
        };
        let table: String = MAKERS.iter().map(row).collect();
        let manual = include_str!("../../../../docs/teardown-rules.md");
        assert!(
            manual.contains(&format!("|---|\n{table}\n")),
            "docs/teardown-rules.md should have:\n{table}"
        );
    }
}
