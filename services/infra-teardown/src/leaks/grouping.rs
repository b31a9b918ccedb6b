//! Sorting a region's resources by cluster and VPC. Pure.
//!
//! Tags hold only a name, and a name can be used again. So one name in two VPCs is two groups.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use offramp::infra_teardown::v1::Scope;

use super::Region;
use super::management::Management;
use crate::inventory::{Inventory, Kind, Resource};
use crate::plan::tags::{TagFamily, cluster_tags};
use crate::plan::{self, Network, Plan, Terms, names};

/// What one cluster has in one VPC, or outside all VPCs.
pub(super) struct Group {
    pub scope: Scope,
    pub owns_vpc: bool,
    /// What a teardown of it would plan, with everything else that is in the VPC.
    pub plan: Plan,
    pub inventory: Inventory,
}

impl Group {
    pub(super) fn own_resources(&self) -> impl Iterator<Item = &Resource> {
        self.plan.own_nodes().map(|node| &node.resource)
    }

    /// The cluster's own, and everybody else's in the same VPC.
    pub(super) fn all_resources(&self) -> impl Iterator<Item = &Resource> {
        self.plan.nodes.iter().map(|node| &node.resource)
    }

    pub(super) fn has_name(&self, name: &str) -> bool {
        self.scope.cluster_name == name || self.scope.kubernetes_name == name
    }
}

/// The Cluster's name and the Kubernetes name. They differ only for EKS.
type NamePair = (String, String);

/// One group for each cluster in each VPC, sorted by name and VPC. A group that has nothing of its own is left out.
pub(super) fn group(region: &Region, management: &Management) -> Vec<Group> {
    let mut places = by_vpc(&region.inventory);
    let outside = places.remove("").unwrap_or_default();
    let scope = |vpc: &str, (cluster_name, kubernetes_name): NamePair| Scope {
        account_id: region.account.clone(),
        region: region.name.clone(),
        vpc_id: vpc.to_owned(),
        cluster_name,
        kubernetes_name,
    };

    // Each cluster, with the resources outside any VPC that are put down to it.
    let mut clusters: Vec<(Scope, Vec<Resource>)> = Vec::new();
    let mut by_name: HashMap<String, Vec<usize>> = HashMap::new();
    for (vpc, inventory) in &places {
        for names in owners_in(inventory) {
            for name in BTreeSet::from([&names.0, &names.1]) {
                by_name
                    .entry(name.clone())
                    .or_default()
                    .push(clusters.len());
            }
            clusters.push((scope(vpc, names), Vec::new()));
        }
    }
    for (name, resources) in by_owner(&outside) {
        let without_vpc = scope("", (name.to_owned(), name.to_owned()));
        let namesakes = by_name.get(name).map_or(&[][..], Vec::as_slice);
        // They are put down to a cluster only if no other could own them: no namesake in another VPC, and none that
        // the management cluster knows.
        match namesakes {
            [only] if management.find(&without_vpc).is_none() => {
                clusters[*only].1.extend(resources)
            }
            _ => clusters.push((without_vpc, resources)),
        }
    }

    let eks_vpcs = region.eks_vpcs();
    let mut groups = Vec::new();
    for (scope, outside) in clusters {
        let mut inventory = places
            .get(scope.vpc_id.as_str())
            .cloned()
            .unwrap_or_default();
        inventory.unlisted = region.inventory.unlisted.clone();
        inventory.resources.extend(outside);
        let eks_vpc = eks_vpcs.get(scope.kubernetes_name.as_str());
        inventory.namesakes_vpc = eks_vpc
            .filter(|vpc| **vpc != scope.vpc_id)
            .map(|vpc| vpc.to_string());
        groups.push(plan_group(scope, inventory));
    }
    groups.retain(|group| group.plan.own_nodes().next().is_some());
    groups.sort_by_key(|group| (group.scope.cluster_name.clone(), group.scope.vpc_id.clone()));
    groups
}

fn plan_group(scope: Scope, mut inventory: Inventory) -> Group {
    inventory.sort_and_dedup();
    let terms = Terms {
        scope: scope.clone(),
        network: Network::Delete,
        ..Terms::default()
    };
    let plan = plan::plan(&inventory, &terms);
    let mut nodes = plan.nodes.iter();
    Group {
        owns_vpc: nodes.any(|node| node.resource.kind == Kind::Vpc && !node.verdict.is_foreign()),
        scope,
        plan,
        inventory,
    }
}

/// Splits a region's inventory by VPC id. An address, a volume or an endpoint service counts as being in the VPC of its
/// interface, instance or load balancer. What is in no VPC is under the empty id.
fn by_vpc(region: &Inventory) -> BTreeMap<&str, Inventory> {
    let existing = || region.resources.iter().filter(|it| !it.is_gone());
    let vpc_of: HashMap<&str, &str> = existing()
        .map(|resource| (resource.id.as_str(), resource.vpc.as_str()))
        .collect();
    let mut places: BTreeMap<&str, Inventory> = BTreeMap::new();
    for resource in existing() {
        let user = match resource.kind {
            Kind::ElasticIp => resource.interfaces.first(),
            Kind::Volume => Some(&resource.instance),
            Kind::EndpointService => resource.load_balancers.first(),
            _ => None,
        };
        let users_vpc = user.and_then(|id| vpc_of.get(id.as_str()).copied());
        let place = places
            .entry(users_vpc.unwrap_or(&resource.vpc))
            .or_default();
        place.resources.push(resource.clone());
    }
    places
}

/// The clusters that claim something. One that has only tagged things `shared` has leaked nothing.
fn owners_in(vpc: &Inventory) -> BTreeSet<NamePair> {
    let pairs = names::eks_name_pairs(vpc);
    let mut clusters = BTreeSet::new();
    for resource in &vpc.resources {
        let owning = cluster_tags(resource).filter(|tag| tag.says_owned);
        let named = owning.map(|tag| (tag.cluster, tag.family));
        let eks = resource
            .eks_cluster()
            .map(|name| (name, TagFamily::Kubernetes));
        for (name, family) in named.chain(eks) {
            let pair = pairs.iter().find(|(cluster, kubernetes)| {
                *kubernetes == name || (*cluster == name && family != TagFamily::Kubernetes)
            });
            let (cluster, kubernetes) = pair.copied().unwrap_or((name, name));
            clusters.insert((cluster.to_owned(), kubernetes.to_owned()));
        }
    }
    clusters
}

/// The resources outside any VPC, under the name of each cluster whose tag claims them.
fn by_owner(outside: &Inventory) -> BTreeMap<&str, Vec<Resource>> {
    let mut owners: BTreeMap<&str, Vec<Resource>> = BTreeMap::new();
    for resource in &outside.resources {
        for tag in cluster_tags(resource).filter(|tag| tag.says_owned) {
            owners
                .entry(tag.cluster)
                .or_default()
                .push(resource.clone());
        }
    }
    owners
}
