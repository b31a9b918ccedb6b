//! Which EKS control planes in a VPC may be the cluster's. As long as one is there, the cluster is alive.

use std::collections::HashSet;

use super::Network;
use super::classify::Judge;
use super::tags::{TagFamily, cluster_tags};
use crate::inventory::{Inventory, Kind, Resource};

impl Judge {
    pub(super) fn find_eks_names(&self, inventory: &Inventory) -> HashSet<String> {
        let mut names = HashSet::from([self.terms.scope.kubernetes_name.clone()]);
        // A Cluster's EKS name comes from its provider's object. Somebody who names a VPC may have left it out, or
        // mistyped it, and what carries the Cluster's name would then be taken from a living cluster.
        if self.terms.network != Network::Delete || self.eks_name_is_confirmed(inventory) {
            return names;
        }
        for interface in inventory.of_kind(Kind::NetworkInterface) {
            if let Some(name) = interface.eks_cluster()
                && self.may_be_the_cluster(name, interface, inventory)
            {
                names.insert(name.to_owned());
            }
        }
        names
    }

    /// The request has an EKS name that differs from the Cluster's name, and something in the VPC carries it.
    fn eks_name_is_confirmed(&self, inventory: &Inventory) -> bool {
        let scope = &self.terms.scope;
        let mut tags = inventory.in_vpc().flat_map(cluster_tags);
        scope.kubernetes_name != scope.cluster_name
            && tags.any(|tag| {
                tag.family != TagFamily::Provider && tag.cluster == scope.kubernetes_name
            })
    }

    /// Whether the EKS cluster `name`, which has `interface` in the VPC, may be the cluster that is being torn down.
    fn may_be_the_cluster(&self, name: &str, interface: &Resource, inventory: &Inventory) -> bool {
        // The provider's default EKS name is the namespace, an underscore, and a name that begins with the Cluster's.
        let is_named_after_cluster = name
            .split_once('_')
            .is_some_and(|(_, rest)| rest.starts_with(&self.terms.scope.cluster_name));
        let is_or_admits_own_group = |group: &Resource| {
            let mut admitted = group.rules.iter().map(|rule| &rule.group);
            self.own_groups.contains(&group.id) || admitted.any(|id| self.own_groups.contains(id))
        };
        let mut its_groups = inventory
            .of_kind(Kind::SecurityGroup)
            .filter(|group| interface.groups.contains(&group.id));
        self.provider_deletes_vpc
            || is_named_after_cluster
            || its_groups.any(is_or_admits_own_group)
    }
}
