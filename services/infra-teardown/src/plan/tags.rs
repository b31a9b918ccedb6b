//! The tags that name a cluster. Names are compared as whole strings: `dev` is not `dev-2`.
//!
//! Such a tag says which cluster a resource has to do with. It does not say who made the resource: people write
//! these tags too. `makers` has the marks that do.

use offramp::infra_teardown::v1::Scope;

use crate::inventory::{Inventory, Resource};

pub(super) const PROVIDER_TAG: &str = "sigs.k8s.io/cluster-api-provider-aws/cluster/";
pub(crate) const KUBERNETES_TAG: &str = "kubernetes.io/cluster/";
pub(super) const EKSCTL_TAGS: [&str; 2] = [
    "alpha.eksctl.io/cluster-name",
    "eksctl.cluster.k8s.io/v1alpha1/cluster-name",
];
/// Their value is the name of an EKS cluster.
const EKS_NAME_TAGS: [&str; 4] = [
    "aws:eks:cluster-name",
    "eks:cluster-name",
    EKSCTL_TAGS[0],
    EKSCTL_TAGS[1],
];
/// Their value is the name that Kubernetes has for the cluster. Karpenter writes the second outside EKS too.
const EXACT_NAME_TAGS: [&str; 2] = ["KubernetesCluster", "eks:eks-cluster-name"];
pub(crate) const PROVIDER_ROLE_TAG: &str = "sigs.k8s.io/cluster-api-provider-aws/role";
pub(crate) const STACK_TAG: &str = "aws:cloudformation:stack-name";
pub(crate) const KARPENTER_TAG: &str = "karpenter.sh/nodepool";
/// Their value is whatever name the add-on was configured with.
const ADD_ON_NAME_TAGS: [&str; 4] = [
    "elbv2.k8s.aws/cluster",
    "ingress.k8s.aws/cluster",
    "cluster.k8s.amazonaws.com/name",
    "ebs.csi.aws.com/cluster-name",
];

/// Who chose the name in a tag, which decides which of a cluster's names the tag can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TagFamily {
    Provider,
    Kubernetes,
    AddOn,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ClusterTag<'a> {
    pub key: &'a str,
    value: &'a str,
    pub family: TagFamily,
    pub cluster: &'a str,
    /// The tag claims the resource for the cluster. If false, the cluster only uses the resource, which must outlive
    /// it.
    pub says_owned: bool,
}

impl ClusterTag<'_> {
    pub(crate) fn shows_eks(&self) -> bool {
        EKS_NAME_TAGS.contains(&self.key)
    }
}

impl std::fmt::Display for ClusterTag<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

pub(crate) fn cluster_tags(resource: &Resource) -> impl Iterator<Item = ClusterTag<'_>> {
    resource.tags.iter().filter_map(|(key, value)| {
        let (family, cluster, says_owned) = if let Some(name) = key.strip_prefix(PROVIDER_TAG) {
            (TagFamily::Provider, name, value == "owned")
        } else if let Some(name) = key.strip_prefix(KUBERNETES_TAG) {
            (TagFamily::Kubernetes, name, value == "owned")
        } else if EXACT_NAME_TAGS.contains(&key.as_str()) || EKS_NAME_TAGS.contains(&key.as_str()) {
            (TagFamily::Kubernetes, value.as_str(), true)
        } else if ADD_ON_NAME_TAGS.contains(&key.as_str()) {
            (TagFamily::AddOn, value.as_str(), true)
        } else {
            return None;
        };
        Some(ClusterTag {
            key,
            value,
            family,
            cluster,
            says_owned,
        })
    })
}

/// The names by which tags may call one cluster. For EKS there are two: the Cluster object's, and the EKS cluster's.
#[derive(Debug, Default)]
pub(super) struct Names {
    cluster: String,
    kubernetes: String,
    /// Another cluster in the VPC may go by this one's Cluster name: it is called that in Kubernetes, or it is an EKS
    /// cluster, whose own Cluster name does not show in AWS.
    has_namesake: bool,
}

impl Names {
    pub(super) fn new(scope: &Scope, inventory: &Inventory) -> Self {
        let name = scope.cluster_name.as_str();
        let is_of_namesake = |resource: &Resource| {
            resource
                .eks_cluster()
                .is_some_and(|it| it != scope.kubernetes_name)
                || cluster_tags(resource).any(|tag| {
                    tag.family == TagFamily::Kubernetes && tag.says_owned && tag.cluster == name
                })
        };
        Self {
            cluster: scope.cluster_name.clone(),
            kubernetes: scope.kubernetes_name.clone(),
            has_namesake: inventory.in_vpc().any(is_of_namesake),
        }
    }

    fn is_named_by(&self, tag: &ClusterTag) -> bool {
        if tag.cluster == self.kubernetes {
            return true;
        }
        let may_use_cluster_name = match tag.family {
            // The provider tags the network with the Cluster's name, and EKS instances with the EKS name.
            TagFamily::Provider => true,
            // People often give an add-on the Cluster's name, and tag subnets `shared` so that it finds them.
            TagFamily::AddOn => !self.has_namesake,
            TagFamily::Kubernetes => !self.has_namesake && !tag.says_owned,
        };
        may_use_cluster_name && tag.cluster == self.cluster
    }

    pub(super) fn claims<'a>(&self, resource: &'a Resource) -> Claims<'a> {
        let mut claims = Claims::default();
        for tag in cluster_tags(resource) {
            if !self.is_named_by(&tag) {
                claims.other_cluster.get_or_insert(tag);
            } else if tag.says_owned {
                claims.owned.push(tag);
            } else {
                claims.shared.get_or_insert(tag);
            }
        }
        // `shared` says that the resource must outlive the cluster. But the provider deletes whatever has its own
        // tag, and its older releases wrote `shared` on the subnets that they made. EKS did the same to those of eksctl.
        if claims.provider_tag().is_some()
            || claims
                .owned
                .iter()
                .any(|tag| EKSCTL_TAGS.contains(&tag.key))
        {
            claims.shared = None;
        }
        claims
    }
}

/// A resource's cluster tags, as one cluster sees them.
#[derive(Debug, Default)]
pub(super) struct Claims<'a> {
    /// The tags that say that this cluster owns it.
    pub owned: Vec<ClusterTag<'a>>,
    /// A tag that says that this cluster only uses it.
    pub shared: Option<ClusterTag<'a>>,
    /// A tag that names another cluster.
    pub other_cluster: Option<ClusterTag<'a>>,
}

impl<'a> Claims<'a> {
    pub(super) fn provider_tag(&self) -> Option<ClusterTag<'a>> {
        let mut tags = self.owned.iter().copied();
        tags.find(|tag| tag.family == TagFamily::Provider)
    }

    /// A tag which says that the resource is not this cluster's alone.
    pub(super) fn objection(&self) -> Option<ClusterTag<'a>> {
        self.other_cluster.or(self.shared)
    }
}
