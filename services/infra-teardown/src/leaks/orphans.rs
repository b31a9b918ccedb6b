//! What a cluster's instances say about it. Pure.
//!
//! An *orphan* is an instance that has outlived its control plane. Only for EKS can that be shown, because AWS lists its
//! clusters. Any other control plane may run where AWS does not see it, such as in the pods of another cluster.

use offramp::text;

use super::Region;
use super::grouping::Group;
use crate::inventory::{Kind, Resource};
use crate::plan::tags::{KARPENTER_TAG, PROVIDER_ROLE_TAG, TagFamily, cluster_tags};

/// Each variant but the first has its reason.
pub(super) enum Instances {
    None,
    Alive(String),
    MayBeOrphans(String),
    Orphans(String),
}

/// Stopped ones count: they can be started again. So do those tagged `shared`, which are the cluster's Nodes too.
pub(super) fn is_instance_of(group: &Group, resource: &Resource) -> bool {
    resource.kind == Kind::Instance && cluster_tags(resource).any(|tag| group.has_name(tag.cluster))
}

/// Whether its tags show that it runs no control plane.
pub(super) fn is_worker(instance: &Resource) -> bool {
    instance.tag(KARPENTER_TAG).is_some()
        || matches!(instance.tag(PROVIDER_ROLE_TAG), Some("node" | "bastion"))
        || cluster_tags(instance).any(|tag| tag.shows_eks())
}

/// The caller checks for an EKS control plane in the group's own VPC.
pub(super) fn judge(group: &Group, region: &Region) -> Instances {
    let instances: Vec<_> = group
        .all_resources()
        .filter(|it| is_instance_of(group, it))
        .collect();
    if instances.is_empty() {
        return Instances::None;
    }
    let ids: Vec<_> = instances.iter().map(|instance| &instance.id).collect();
    let has = format!(
        "it has {}: {}",
        text::count(ids.len(), "instance"),
        text::capped_list(&ids, 2)
    );
    let name = &group.scope.kubernetes_name;
    let is_only_its_own = |instance: &Resource| {
        let mut tags = cluster_tags(instance).filter(|tag| tag.family == TagFamily::Kubernetes);
        tags.all(|tag| tag.says_owned && tag.cluster == name)
    };
    if !instances
        .iter()
        .all(|it| is_worker(it) && is_only_its_own(it))
    {
        return Instances::Alive(has);
    }
    // Only for EKS do the provider's tags give a cluster two names.
    let was_eks = *name != group.scope.cluster_name
        || group
            .own_resources()
            .flat_map(cluster_tags)
            .any(|tag| tag.shows_eks() && tag.cluster == name);
    // A mistyped or outdated tag would make a living cluster's Node look like an orphan.
    let is_another_clusters = |it: &&Resource| {
        let mut tags = cluster_tags(it);
        it.kind == Kind::SecurityGroup
            && tags.any(|tag| tag.says_owned && !group.has_name(tag.cluster))
    };
    let mut others_groups = group.all_resources().filter(is_another_clusters);
    if let Some(used) = others_groups.find(|it| {
        instances
            .iter()
            .any(|instance| instance.groups.contains(&it.id))
    }) {
        return Instances::MayBeOrphans(format!(
            "{has}; one uses another cluster's security group {}",
            used.id
        ));
    }
    let doubt = match &region.eks_clusters {
        _ if !was_eks => "its control plane is either gone or outside this VPC".to_owned(),
        Err(_) => "the EKS clusters could not be listed".to_owned(),
        Ok(names) if names.contains(name) => {
            format!("they may have joined the EKS cluster {name} in another VPC")
        }
        Ok(_) => {
            return Instances::Orphans(format!("the EKS cluster {name} is gone, though {has}"));
        }
    };
    Instances::MayBeOrphans(format!("{has}; {doubt}"))
}
