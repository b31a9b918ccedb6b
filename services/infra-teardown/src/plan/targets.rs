//! Whom a load balancer serves. Its marks show who made it, and not who needs it now: a controller may have been given
//! another name than its cluster's, and a second cluster may have registered its pods.
//!
//! So a load balancer with somebody else's target stays, and so do its target groups and its security groups. A rule is
//! revoked only for a group that goes, so the rules that admit those groups stay too.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use offramp::{Blocker, BlockerReason};

use super::classify::Judge;
use super::keep::Reason;
use crate::inventory::{Inventory, Kind, Resource, Target};

const DEREGISTER: &str = "deregister that target, or delete the load balancer yourself";
const ALLOW_READING: &str = "let offramp read its targets, or delete it yourself";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Whose {
    Own,
    Others,
    /// It would be in this VPC, and the listings do not have it.
    Missing,
}

/// What a target can stand for in one VPC.
#[derive(Debug, Default)]
pub(super) struct Backends {
    /// Instances and load balancers.
    by_id: HashMap<String, Whose>,
    /// The addresses and the delegated prefixes of attached interfaces.
    by_address: HashMap<IpNet, Whose>,
    prefix_lengths: BTreeSet<u8>,
    vpc_ranges: Vec<IpNet>,
    /// For each security group and target group of a load balancer that stays for its targets: why.
    needed: HashMap<String, Reason>,
}

impl Backends {
    fn whose(&self, target: &Target) -> Whose {
        let Ok(address) = target.id.parse::<IpAddr>() else {
            let is_function = target.id.split(':').nth(2) == Some("lambda");
            return match self.by_id.get(&target.id) {
                Some(whose) => *whose,
                None if is_function => Whose::Others,
                None => Whose::Missing,
            };
        };
        // A dead cluster's pods stay registered, and their addresses are used again. One that is silent shows nothing.
        if !target.may_answer {
            return Whose::Missing;
        }
        let mut lengths = self.prefix_lengths.iter();
        let holder = lengths.find_map(|bits| {
            self.by_address
                .get(&IpNet::new(address, *bits).ok()?.trunc())
        });
        match holder {
            Some(whose) => *whose,
            None if self.vpc_ranges.iter().any(|it| it.contains(&address)) => Whose::Missing,
            // It is behind a peering, a transit gateway or a VPN.
            None => Whose::Others,
        }
    }
}

impl Judge {
    /// Fills in `backends`.
    pub(super) fn learn_targets(&mut self, inventory: &Inventory) {
        let vpc_ranges = inventory.vpc().map(|vpc| vpc.addresses.clone());
        self.backends.vpc_ranges = vpc_ranges.unwrap_or_default();
        // The cluster's tag is enough here, because nothing is deleted while an instance with that tag is left.
        for instance in inventory.of_kind(Kind::Instance) {
            let whose = match instance.is_gone() || instance.is_being_deleted() {
                true if self.proof(instance).is_foreign() => Whose::Missing,
                _ => self.whose_by_tags(instance),
            };
            self.backends.by_id.insert(instance.id.clone(), whose);
        }
        let interfaces = inventory.of_kind(Kind::NetworkInterface);
        for interface in interfaces.filter(|it| !it.is_unattached()) {
            let of_instance = self.backends.by_id.get(&interface.instance).copied();
            let whose = of_instance.unwrap_or_else(|| self.whose_by_tags(interface));
            for range in &interface.addresses {
                self.backends.by_address.insert(*range, whose);
                self.backends.prefix_lengths.insert(range.prefix_len());
            }
        }
        // An application load balancer can be a network load balancer's target, and has no such target itself.
        for balancer in inventory.of_kind(Kind::LoadBalancer) {
            let whose = match self.proof(balancer).is_owned() {
                true if self.reason_to_keep_for_targets(balancer).is_none() => Whose::Own,
                _ => Whose::Others,
            };
            self.backends.by_id.insert(balancer.id.clone(), whose);
        }
        self.learn_needed_groups(inventory);
    }

    fn whose_by_tags(&self, resource: &Resource) -> Whose {
        match self.proof(resource).is_foreign() {
            true => Whose::Others,
            false => Whose::Own,
        }
    }

    fn learn_needed_groups(&mut self, inventory: &Inventory) {
        let resources = inventory.resources.iter();
        for balancer in resources.filter(|it| it.kind.is_load_balancer()) {
            let Some((why, remedy)) = self.reason_to_keep_for_targets(balancer) else {
                continue;
            };
            if self.proof(balancer).is_foreign() {
                continue;
            }
            let why = format!("{} uses it, and stays: {why}", balancer.reference());
            let target_groups = inventory
                .of_kind(Kind::TargetGroup)
                .filter(|group| group.load_balancers.contains(&balancer.id));
            for id in target_groups.map(|it| &it.id).chain(&balancer.groups) {
                self.backends
                    .needed
                    .insert(id.clone(), (why.clone(), remedy));
            }
        }
    }

    /// A target that is not the cluster's. An instance, a function or a load balancer counts even if it is not healthy:
    /// its id is never used again, and it may be stopped only for the night.
    pub(super) fn others_target<'a>(&self, resource: &'a Resource) -> Option<&'a Target> {
        let targets = resource.targets.iter();
        let others = targets.filter(|it| self.backends.whose(it) == Whose::Others);
        others.min_by_key(|it| !it.may_answer)
    }

    pub(super) fn reason_to_keep_for_targets(&self, resource: &Resource) -> Option<Reason> {
        if let Some(target) = self.others_target(resource) {
            let why = format!("its target {} is not this cluster's", target.id);
            return Some((why, DEREGISTER));
        }
        if resource.has_unread_targets {
            return Some(("its targets were not read".to_owned(), ALLOW_READING));
        }
        self.backends.needed.get(&resource.id).cloned()
    }

    /// A load balancer's target that passes its health checks, although the listings do not have it. Those checks take
    /// a while to notice that the cluster's last instance has gone, but a listing can also lag. So the load balancer
    /// stays owned, and waits until the two agree.
    pub(super) fn awaited_target<'a>(&self, resource: &'a Resource) -> Option<&'a Target> {
        let mut targets = resource.targets.iter();
        let awaited = targets.find(|it| it.may_answer && self.backends.whose(it) == Whose::Missing);
        awaited.filter(|_| resource.kind.is_load_balancer())
    }

    pub(super) fn awaited_target_blocker(&self, balancer: &Resource) -> Option<Blocker> {
        let message = format!(
            "its target {} is not reported as failing, though the VPC has no such instance or address",
            self.awaited_target(balancer)?.id
        );
        let balancer = balancer.reference();
        Some(match self.terms.has_waited_for_aws {
            false => Blocker::passing(BlockerReason::CloudDeletionPending, balancer, message)
                .with_remedy("Wait for its health checks to fail."),
            true => Blocker::lasting(BlockerReason::KeptResource, balancer, message).with_remedy(
                format!("If its health checks are slow, try again later. Otherwise {DEREGISTER}."),
            ),
        })
    }

    /// Why something may still depend on this load balancer or target group.
    pub(crate) fn sign_of_traffic(&self, resource: &Resource) -> Option<String> {
        let why = match self.awaited_target(resource) {
            Some(target) => format!("its target {} is not reported as failing", target.id),
            None => self.reason_to_keep_for_targets(resource)?.0,
        };
        Some(format!("{} may be in use: {why}", resource.reference()))
    }
}
