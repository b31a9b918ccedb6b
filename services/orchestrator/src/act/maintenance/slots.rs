//! A maintenance's claims in its Cluster's queue: one for each Node that is out, or is next.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use offramp::{Blocker, ClusterRef, ObjectRef};
use offramp_decide::maintenance::Maintenance;
use offramp_decide::queue::{self, Standing, Ticket, Turn};
use offramp_kinds::marks::pace::Pace;
use offramp_kinds::records::NodeMaintenance;

use crate::act::Shard;
use crate::act::queues::Claim;

pub(super) struct Slots {
    /// None for offramp's own cluster, which has no queue.
    cluster: Option<ClusterRef>,
    uid: String,
    name: String,
    /// By Node, each with whether it has a slot.
    claims: BTreeMap<String, (Claim, bool)>,
}

impl Slots {
    pub(super) fn resume(shard: &Shard, object: &NodeMaintenance) -> Self {
        let (uid, name) = (object.uid().unwrap_or_default(), object.name_any());
        let mut slots = Self {
            cluster: object.cluster_ref(),
            uid,
            name,
            claims: BTreeMap::new(),
        };
        for node in object.status.iter().flat_map(|it| &it.nodes) {
            slots.set(shard, &node.name, true, None, Timestamp::now());
        }
        slots
    }

    /// The Nodes that have a slot.
    pub(super) fn request(
        &mut self,
        shard: &Shard,
        is_running: bool,
        now: Timestamp,
    ) -> Option<BTreeSet<String>> {
        let name = self.cluster.as_ref()?;
        let slots = || {
            let pace = Pace::of(&*shard.fleet.cluster(name)?);
            Some(queue::Slots::of_cluster(
                pace.slots(now, || shard.fleet.machines_of(name).len()),
            ))
        };
        for (claim, has_slot) in self
            .claims
            .values_mut()
            .filter(|(_, has_slot)| is_running && !has_slot)
        {
            *has_slot = claim.request(slots) == Turn::Granted;
        }
        Some(
            self.claims
                .iter()
                .filter(|(_, (_, has_slot))| *has_slot)
                .map(|(node, _)| node.clone())
                .collect(),
        )
    }

    /// Call this after each step. Returns whether a Node has joined the queue, and should make its request now.
    pub(super) fn update(&mut self, shard: &Shard, machine: &Maintenance, now: Timestamp) -> bool {
        if self.cluster.is_none() {
            return false;
        }
        let (taken, wanted) = (machine.taken_slots(), machine.wanted_slots());
        let has_new_claim = wanted.iter().any(|node| !self.claims.contains_key(node));
        let kept = BTreeSet::from_iter(taken.iter().chain(wanted));
        self.claims.retain(|node, _| kept.contains(node));
        for node in wanted {
            self.set(shard, node, false, None, now);
        }
        let needs_a_person = Vec::from_iter(
            machine
                .status()
                .blockers
                .iter()
                .filter(|it| !it.waiting_can_help)
                .map(Blocker::from),
        );
        for node in &taken {
            let object = ObjectRef::named("Node", node);
            let blocker = needs_a_person.iter().find(|it| it.is_about(&object));
            self.set(shard, node, true, blocker.cloned(), now);
        }
        has_new_claim
    }

    fn set(
        &mut self,
        shard: &Shard,
        node: &str,
        is_taken: bool,
        blocker: Option<Blocker>,
        now: Timestamp,
    ) {
        let Some(cluster) = &self.cluster else {
            return;
        };
        let join = || {
            let ticket = Ticket {
                since: now,
                name: self.name.clone(),
                kind: NodeMaintenance::kind(&()).into_owned(),
                pool: String::new(),
            };
            (
                shard
                    .queues
                    .claim(cluster.clone(), &format!("{}/{node}", self.uid), ticket),
                false,
            )
        };
        let (claim, has_slot) = self.claims.entry(node.to_owned()).or_insert_with(join);
        *has_slot |= is_taken;
        claim.update(
            if *has_slot {
                Standing::HasSlot
            } else {
                Standing::Waiting
            },
            Some(node),
            blocker,
        );
    }
}
