//! The marks by which each creator says whose a resource is. Whole strings only: `dev` is not `dev-2`.

use offramp::infra_teardown::v1::Scope;

use crate::inventory::Resource;

const PROVIDER_TAG: &str = "sigs.k8s.io/cluster-api-provider-aws/cluster/";
pub(crate) const KUBERNETES_TAG: &str = "kubernetes.io/cluster/";
/// Tags whose value is the cluster's name: of the load balancer controller, the VPC CNI, EKS, Karpenter and EBS CSI.
const NAME_TAGS: [&str; 8] = [
    "KubernetesCluster",
    "elbv2.k8s.aws/cluster",
    "ingress.k8s.aws/cluster",
    "cluster.k8s.amazonaws.com/name",
    "aws:eks:cluster-name",
    "eks:cluster-name",
    "eks:eks-cluster-name",
    "ebs.csi.aws.com/cluster-name",
];

/// Each is the tag that says so, as `key=value`.
#[derive(Debug, Default)]
pub(super) struct Claims {
    pub owned: Option<String>,
    /// The provider made it, and would delete it itself.
    pub by_provider: bool,
    pub shared: Option<String>,
    pub other_cluster: Option<String>,
}

pub(super) fn claims(resource: &Resource, scope: &Scope) -> Claims {
    let mut claims = Claims::default();
    for (key, value) in &resource.tags {
        // The provider tags the network with the Cluster's name, and EKS instances with the Kubernetes name.
        let (is_ours, owns) = if let Some(name) = key.strip_prefix(PROVIDER_TAG) {
            (
                name == scope.cluster_name || name == scope.kubernetes_name,
                value == "owned",
            )
        } else if let Some(name) = key.strip_prefix(KUBERNETES_TAG) {
            (name == scope.kubernetes_name, value == "owned")
        } else if NAME_TAGS.contains(&key.as_str()) {
            (*value == scope.kubernetes_name, true)
        } else {
            continue;
        };
        claims.by_provider |= is_ours && owns && key.starts_with(PROVIDER_TAG);
        let slot = match (is_ours, owns) {
            (true, true) => &mut claims.owned,
            (true, false) => &mut claims.shared,
            (false, _) => &mut claims.other_cluster,
        };
        slot.get_or_insert_with(|| format!("{key}={value}"));
    }
    // `shared` says that it must outlive the cluster. Only the maker's own tag outweighs that.
    if claims.shared.is_some() && !claims.by_provider {
        claims.owned = None;
    }
    claims
}

pub(super) fn is_guardduty(resource: &Resource) -> bool {
    let named = resource.label.ends_with(".guardduty-data")
        || resource.label == format!("GuardDutyManagedSecurityGroup-{}", resource.vpc);
    named && resource.tag("GuardDutyManaged") == Some("true")
}
