//! Whether a cluster is dead. Pure.
//!
//! One sign of life is enough to call it alive. It is dead only if every place where such a sign could be was read.

use std::collections::{HashMap, HashSet};

use offramp::infra_teardown::v1::Liveness;
use offramp::text;

use super::Region;
use super::grouping::Group;
use super::management::Management;
use super::orphans::{self, Instances, is_instance_of, is_worker};
use crate::inventory::{Inventory, Kind, Resource};
use crate::plan::tags::{TagFamily, cluster_tags};

/// For each group: the verdict, and the reasons for it.
pub(super) fn judge_all(
    groups: &[Group],
    region: &Region,
    management: &Management,
) -> Vec<(Liveness, Vec<String>)> {
    let signs = Signs::new(region, management);
    let mut judged: Vec<_> = groups.iter().map(|group| signs.judge(group)).collect();
    // What is outside any VPC may belong to any cluster of its name.
    for (at, group) in groups.iter().enumerate() {
        if !group.scope.vpc_id.is_empty() || judged[at].0 != Liveness::Dead {
            continue;
        }
        let namesake = groups.iter().zip(&judged).find(|(other, (liveness, _))| {
            other.has_name(&group.scope.cluster_name) && *liveness != Liveness::Dead
        });
        if let Some((other, (liveness, _))) = namesake {
            let reason = format!(
                "these may belong to the cluster of the same name in {}",
                other.scope.vpc_id
            );
            judged[at] = (*liveness, vec![reason]);
        }
    }
    judged
}

struct Signs<'a> {
    region: &'a Region,
    management: &'a Management,
    eks_vpcs: HashMap<&'a str, &'a str>,
}

impl<'a> Signs<'a> {
    fn new(region: &'a Region, management: &'a Management) -> Self {
        Self {
            region,
            management,
            eks_vpcs: region.eks_vpcs(),
        }
    }

    fn judge(&self, group: &Group) -> (Liveness, Vec<String>) {
        let instances = orphans::judge(group, self.region);
        let mut life = Vec::from_iter(
            self.eks_control_plane(group)
                .into_iter()
                .chain(self.known_cluster(group)),
        );
        let mut doubts = self.failed_listings();
        let mut death = "no instance has its tags".to_owned();
        match instances {
            Instances::None => {}
            Instances::Alive(reason) => life.insert(0, reason),
            Instances::MayBeOrphans(reason) => doubts.push(reason),
            Instances::Orphans(reason) => death = reason,
        }
        if !life.is_empty() {
            return (Liveness::Alive, life);
        }
        let in_use = traffic(group).or_else(|| use_by_the_living(group));
        doubts.extend(
            in_use
                .or_else(|| may_be_alias(group))
                .or_else(|| may_be_asleep(group)),
        );
        if !doubts.is_empty() {
            return (Liveness::Unknown, doubts);
        }
        (Liveness::Dead, self.signs_of_death(group, death))
    }

    fn eks_control_plane(&self, group: &Group) -> Option<String> {
        if let Some(name) = group
            .own_resources()
            .find_map(Resource::eks_cluster_using_it)
        {
            return Some(format!("the EKS cluster {name} has interfaces in the VPC"));
        }
        let name = &group.scope.kubernetes_name;
        let vpc = &group.scope.vpc_id;
        let its_vpc = self.eks_vpcs.get(name.as_str());
        // EKS has one cluster of a name in a region. If that is in another VPC, this was an earlier one.
        let is_elsewhere = !vpc.is_empty() && its_vpc.is_some_and(|its| its != vpc);
        let is_listed = self
            .region
            .eks_clusters
            .iter()
            .flatten()
            .any(|it| it == name);
        ((is_listed || its_vpc.is_some()) && !is_elsewhere)
            .then(|| format!("the EKS cluster {name} exists"))
    }

    fn known_cluster(&self, group: &Group) -> Option<String> {
        let known = self.management.find(&group.scope)?;
        Some(format!("the management cluster has Cluster {}", known.name))
    }

    /// The reads that failed and could have shown a sign of life. The list of EKS clusters is not one of them, because
    /// every control plane also shows as interfaces.
    fn failed_listings(&self) -> Vec<String> {
        let mut doubts = Vec::new();
        for (kind, noun) in [
            (Kind::Instance, "instances"),
            (Kind::NetworkInterface, "network interfaces"),
            (Kind::SecurityGroup, "security groups"),
            (Kind::LoadBalancer, "load balancers"),
        ] {
            if self.region.inventory.unlisted.contains_key(&kind) {
                doubts.push(format!("{noun} could not be listed"));
            }
        }
        if matches!(self.management, Management::Failed(_)) {
            doubts.push("the management cluster could not be asked".to_owned());
        }
        doubts
    }

    fn signs_of_death(&self, group: &Group, of_instances: String) -> Vec<String> {
        let mut reasons = vec![of_instances];
        reasons.push(match self.region.eks_clusters {
            Ok(_) => "it has no EKS control plane".to_owned(),
            Err(_) => "no EKS control plane has interfaces for it".to_owned(),
        });
        if matches!(self.management, Management::Knows(_)) {
            reasons.push("the management cluster does not know it".to_owned());
        }
        if !group.plan.tenants.is_empty() {
            reasons.push(format!(
                "its VPC has other tenants, so a teardown would keep the network: {}",
                text::capped_list(&group.plan.tenants, 3)
            ));
        }
        reasons
    }
}

/// Picks the resources whose targets can decide a verdict: those of a cluster whose instances in their VPC, if it has
/// any, may all be orphans.
pub(super) fn may_be_leaked(
    inventory: &Inventory,
    eks_clusters: &[String],
) -> impl Fn(&Resource) -> bool + use<> {
    let mut running = HashSet::new();
    for instance in inventory.of_kind(Kind::Instance).filter(|it| !it.is_gone()) {
        let names = cluster_tags(instance).map(|tag| tag.cluster.to_owned());
        let names = names.filter(|name| !is_worker(instance) || eks_clusters.contains(name));
        running.extend(names.map(|name| (instance.vpc.clone(), name)));
    }
    move |resource| {
        let mut owners = cluster_tags(resource).filter(|tag| tag.says_owned);
        owners.any(|tag| !running.contains(&(resource.vpc.clone(), tag.cluster.to_owned())))
    }
}

/// A load balancer's targets can be anywhere, even behind a peering, and need no rule that names its group.
fn traffic(group: &Group) -> Option<String> {
    let sign = |resource| group.plan.judge.sign_of_traffic(resource);
    let of_kinds = |is_wanted: fn(Kind) -> bool| {
        let own = group.own_resources();
        own.filter(|it| is_wanted(it.kind)).find_map(sign)
    };
    of_kinds(Kind::is_load_balancer).or_else(|| of_kinds(|kind| kind == Kind::TargetGroup))
}

/// One cluster can go by several names. An add-on may be given any name, and in a borrowed VPC no tag pairs an EKS
/// cluster with its Cluster. No instance carries such a second name, so it looks dead. What gives it away is that
/// something that runs still uses its security groups or its volumes.
fn use_by_the_living(group: &Group) -> Option<String> {
    let own: HashSet<&str> = group.own_resources().map(|it| it.id.as_str()).collect();
    let mut user_of_group: HashMap<&str, &Resource> = HashMap::new();
    for user in group.all_resources().filter(|it| is_living(group, it)) {
        user_of_group.extend(user.groups.iter().map(|id| (id.as_str(), user)));
    }
    group.all_resources().find_map(|resource| {
        let user = user_of_group.get(resource.id.as_str());
        if own.contains(resource.id.as_str()) {
            direct_use(resource, user.copied(), &own)
        } else {
            admitted_balancer(resource, user?, &own, group)
        }
    })
}

/// `resource` is the cluster's own. If it is a security group, `user` is something that runs and has that group.
fn direct_use(resource: &Resource, user: Option<&Resource>, own: &HashSet<&str>) -> Option<String> {
    let id = &resource.id;
    if resource.kind == Kind::Volume
        && !resource.instance.is_empty()
        && !own.contains(resource.instance.as_str())
    {
        return Some(format!(
            "its volume {id} is attached to {}",
            resource.instance
        ));
    }
    Some(format!("{} uses its security group {id}", user_name(user?)))
}

/// `users_group` is somebody else's, and `user` has it. A rule in it may let in the cluster's load balancers.
fn admitted_balancer(
    users_group: &Resource,
    user: &Resource,
    own: &HashSet<&str>,
    group: &Group,
) -> Option<String> {
    let mut admitted = users_group.rules.iter().map(|rule| &rule.group);
    let admitted = admitted.find(|id| own.contains(id.as_str()))?;
    let has_that_group = |it: &Resource| it.kind.is_load_balancer() && it.groups.contains(admitted);
    group.all_resources().any(has_that_group).then(|| {
        format!(
            "{} admits traffic from its load balancers' group {admitted}",
            user_name(user)
        )
    })
}

fn user_name(user: &Resource) -> String {
    match user.eks_cluster() {
        Some(name) => format!("the EKS cluster {name}"),
        None => user.reference().to_string(),
    }
}

/// A name that only add-ons use may be a second name of a cluster that still runs in the VPC. `use_by_the_living` finds
/// that out through security groups, so a load balancer that has none of its own leaves it in doubt, even with no
/// target: its workload may be scaled to zero.
fn may_be_alias(group: &Group) -> Option<String> {
    let mut tags = group.own_resources().flat_map(cluster_tags);
    let is_only_in_add_on_tags = tags.all(|tag| tag.family == TagFamily::AddOn);
    let has_own_group = |balancer: &Resource| {
        let mut own = group.own_resources();
        own.any(|it| balancer.groups.contains(&it.id))
    };
    let has_bare_balancer = group
        .own_resources()
        .any(|it| it.kind.is_load_balancer() && !has_own_group(it));
    let shares_vpc_with_the_living = group.all_resources().any(|it| is_living(group, it));
    (is_only_in_add_on_tags && has_bare_balancer && shares_vpc_with_the_living).then(|| {
        "only an add-on uses this name, and its load balancer may serve what still runs in the VPC".to_owned()
    })
}

/// A kops cluster lives in its etcd volumes. With those, one that is scaled to zero comes back whole.
fn may_be_asleep(group: &Group) -> Option<String> {
    let is_of_etcd = |it: &&Resource| {
        it.kind == Kind::Volume && it.tags.keys().any(|key| key.starts_with("k8s.io/etcd/"))
    };
    let volume = group.own_resources().find(is_of_etcd)?;
    Some(format!(
        "kops has its etcd on {}, so it may only be scaled to zero; `kops get cluster` tells",
        volume.id
    ))
}

/// The group's own instances are weighed by `orphans`.
fn is_living(group: &Group, resource: &Resource) -> bool {
    (resource.kind == Kind::Instance && !is_instance_of(group, resource))
        || resource.eks_cluster_using_it().is_some()
}
