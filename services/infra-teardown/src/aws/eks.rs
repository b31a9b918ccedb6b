//! Reading EKS. offramp changes nothing there.

use aws_sdk_eks::types::{ClusterStatus, FargateProfileStatus, NodegroupStatus};

use super::{CallError, Cloud, all_pages, send};
use crate::inventory::EksObstacle;

impl Cloud {
    /// The names of the region's EKS clusters.
    pub(crate) async fn eks_clusters(&self) -> Result<Vec<String>, CallError> {
        let request = self.eks.list_clusters();
        Ok(all_pages!(self, "eks:ListClusters", request, clusters))
    }

    /// The cluster's deletion protection, and what is inside it and is not being deleted.
    pub(crate) async fn eks_obstacles(&self, cluster: &str) -> Result<Vec<EksObstacle>, CallError> {
        let found = tokio::try_join!(
            self.protection(cluster),
            self.node_groups(cluster),
            self.fargate_profiles(cluster)
        );
        match found {
            Ok((protection, node_groups, profiles)) => {
                Ok([protection, node_groups, profiles].concat())
            }
            // The cluster or something in it has just gone. The deletion is making progress, so nothing is reported.
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    async fn protection(&self, cluster: &str) -> Result<Vec<EksObstacle>, CallError> {
        let request = self.eks.describe_cluster().name(cluster);
        let found = match send!(self.throttle, "eks:DescribeCluster", request) {
            // The other obstacles are still worth naming.
            Err(error) if error.is_denied() => None,
            found => found?.cluster,
        };
        // EKS honours the protection only for a cluster that works.
        let is_protected = found.is_some_and(|it| {
            it.deletion_protection == Some(true)
                && matches!(
                    it.status,
                    Some(ClusterStatus::Active | ClusterStatus::Updating)
                )
        });
        Ok(Vec::from_iter(
            is_protected.then_some(EksObstacle::DeletionProtection),
        ))
    }

    async fn node_groups(&self, cluster: &str) -> Result<Vec<EksObstacle>, CallError> {
        let request = self.eks.list_nodegroups().cluster_name(cluster);
        let mut staying = Vec::new();
        for name in all_pages!(self, "eks:ListNodegroups", request, nodegroups) {
            let request = self.eks.describe_nodegroup().cluster_name(cluster);
            let found = send!(
                self.throttle,
                "eks:DescribeNodegroup",
                request.nodegroup_name(&name)
            )?;
            let status = found.nodegroup().and_then(|group| group.status());
            if status != Some(&NodegroupStatus::Deleting) {
                staying.push(EksObstacle::NodeGroup(name));
            }
        }
        Ok(staying)
    }

    async fn fargate_profiles(&self, cluster: &str) -> Result<Vec<EksObstacle>, CallError> {
        let request = self.eks.list_fargate_profiles().cluster_name(cluster);
        let mut staying = Vec::new();
        for name in all_pages!(
            self,
            "eks:ListFargateProfiles",
            request,
            fargate_profile_names
        ) {
            let request = self.eks.describe_fargate_profile().cluster_name(cluster);
            let found = send!(
                self.throttle,
                "eks:DescribeFargateProfile",
                request.fargate_profile_name(&name)
            )?;
            let status = found.fargate_profile().and_then(|profile| profile.status());
            if status != Some(&FargateProfileStatus::Deleting) {
                staying.push(EksObstacle::FargateProfile(name));
            }
        }
        Ok(staying)
    }
}
