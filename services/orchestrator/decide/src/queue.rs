//! One cluster's queue: which Nodes have a slot to drain in, and whose turn is next.
//!
//! A *slot* is the right to take one Node out, and the cluster's limit says how many there are. Whoever wants one makes
//! a *claim*. The queue stores nothing of its own: each claim says where it stands, and works that out from its record,
//! so a new leader comes to the same queue. It guarantees:
//!
//! 1. A Node is granted a slot only while fewer Nodes than the limit have one, or may have one.
//! 2. Claims on one Node share its slot. A claim whose Node is not known shares with none.
//! 3. Slots go by the tickets' times, then by their names.
//! 4. A pool's own limit applies in the same way, within the cluster's. A claim that it holds back lets others pass.
//!
//! It assumes that every claim with an unfinished record has joined before any slot is requested.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use offramp::Blocker;

/// A claim's place in the order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub since: Timestamp,
    /// What people know the claim by.
    pub name: String,
    /// Of the object that has that name.
    pub kind: String,
    /// The name of its MachineDeployment, or empty.
    pub pool: String,
}

/// How many Nodes may be out at once.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub cluster: usize,
    /// Of the pool of the claim that asks.
    pub pool: usize,
}

impl Slots {
    pub fn of_cluster(cluster: usize) -> Self {
        Self {
            cluster,
            pool: usize::MAX,
        }
    }
}

/// What a claim tells the queue about itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// Its record has not been read, so an earlier leader may have begun its drain.
    Unknown,
    Waiting,
    HasSlot,
    /// It has no slot and wants none.
    Aside,
}

/// The queue's answer to one claim.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Turn {
    #[default]
    Unknown,
    Granted,
    Waiting {
        /// How many waiting Nodes come first.
        ahead: usize,
        slots: usize,
        /// It is the pool's limit that has no room, and the other fields are about the pool.
        is_for_pool: bool,
        /// The names of the claims that have the slots. They are listed only for the first in the queue.
        holders: Vec<String>,
        /// What holds a claim that has a slot. One that stops the queue is told to all, and any other only to the first.
        obstacle: Option<Box<Obstacle>>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    /// The name of the claim that it holds.
    pub holder: String,
    pub holder_kind: String,
    pub blocker: Blocker,
    /// As many Nodes need a person as there are slots, so no turn comes by waiting.
    pub stops_queue: bool,
}

#[derive(Debug, Default)]
pub struct Queue {
    /// By an ID of the claimant's choosing.
    claims: BTreeMap<String, Claim>,
    /// Each pool's limit, as it was last given.
    pool_slots: HashMap<String, usize>,
}

#[derive(Debug)]
struct Claim {
    ticket: Ticket,
    standing: Standing,
    node: Option<String>,
    blocker: Option<Blocker>,
}

impl Claim {
    fn node_key<'a>(&'a self, id: &'a str) -> NodeKey<'a> {
        let named = self.node.as_deref().map(NodeKey::Named);
        named.unwrap_or(NodeKey::OfClaim(id))
    }
}

/// What a slot is counted by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum NodeKey<'a> {
    Named(&'a str),
    OfClaim(&'a str),
}

impl Queue {
    /// A claim that has joined before keeps its standing, and takes the earlier of its tickets.
    pub fn join(&mut self, id: &str, ticket: Ticket) {
        let claim = self.claims.entry(id.to_owned()).or_insert(Claim {
            ticket: ticket.clone(),
            standing: Standing::Unknown,
            node: None,
            blocker: None,
        });
        claim.ticket = ticket.min(claim.ticket.clone());
    }

    pub fn leave(&mut self, id: &str) {
        self.claims.remove(id);
    }

    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    /// Returns true if that changes anything. The first in line should then make their requests again.
    pub fn update(&mut self, id: &str, standing: Standing, node: Option<&str>) -> bool {
        let Some(claim) = self.claims.get_mut(id) else {
            return false;
        };
        let has_changed = (claim.standing, claim.node.as_deref()) != (standing, node);
        (claim.standing, claim.node) = (standing, node.map(str::to_owned));
        has_changed
    }

    /// Notes what holds the claim's drain, for those that wait for its slot.
    pub fn set_blocker(&mut self, id: &str, blocker: Option<Blocker>) {
        if let Some(claim) = self.claims.get_mut(id) {
            claim.blocker = blocker;
        }
    }

    /// The ID of each pool's first claim that waits. The next turn is one of theirs.
    pub fn first_in_line(&self) -> Vec<&str> {
        let mut pools = BTreeSet::new();
        let line = self.line().into_iter();
        line.filter(|(_, it)| pools.insert(&it.ticket.pool))
            .map(|(id, _)| id)
            .collect()
    }

    /// A slot that is granted is taken at once, so that no other Node can be granted the same one.
    pub fn request(&mut self, id: &str, slots: Slots) -> Turn {
        let Some(claim) = self
            .claims
            .get(id)
            .filter(|it| it.standing == Standing::Waiting)
        else {
            return Turn::Unknown;
        };
        self.pool_slots
            .insert(claim.ticket.pool.clone(), slots.pool);
        let turn = self.turn(id, claim, slots);
        if let Some(claim) = self.claims.get_mut(id).filter(|_| turn == Turn::Granted) {
            claim.standing = Standing::HasSlot;
        }
        turn
    }

    fn turn(&self, id: &str, own: &Claim, slots: Slots) -> Turn {
        let (own_node, own_pool) = (own.node_key(id), own.ticket.pool.as_str());
        let holders = || self.claims_with(Standing::HasSlot);
        let shares_slot =
            slots.cluster > 0 && holders().any(|(id, it)| it.node_key(id) == own_node);
        let mut in_cluster = BTreeSet::new();
        let mut in_pools = HashMap::<&str, BTreeSet<NodeKey>>::new();
        for (id, claim) in holders().chain(self.claims_with(Standing::Unknown)) {
            in_cluster.insert(claim.node_key(id));
            in_pools
                .entry(&claim.ticket.pool)
                .or_default()
                .insert(claim.node_key(id));
        }
        let (taken_in_cluster, taken_in_pool) = (
            in_cluster.len(),
            in_pools.entry(own_pool).or_default().len(),
        );
        let earlier = self
            .line()
            .into_iter()
            .take_while(|(other, _)| *other != id);
        for (id, claim) in earlier.filter(|(id, it)| it.node_key(id) != own_node) {
            let in_pool = in_pools.entry(&claim.ticket.pool).or_default();
            if self
                .pool_slots
                .get(&claim.ticket.pool)
                .is_none_or(|slots| in_pool.len() < *slots)
            {
                in_cluster.insert(claim.node_key(id));
            }
            in_pool.insert(claim.node_key(id));
        }

        let in_pool = in_pools.entry(own_pool).or_default().len();
        let (is_for_pool, slots, ahead) = if in_pool >= slots.pool {
            (true, slots.pool, in_pool - taken_in_pool)
        } else if in_cluster.len() >= slots.cluster && !shares_slot {
            (false, slots.cluster, in_cluster.len() - taken_in_cluster)
        } else {
            return Turn::Granted;
        };
        let holders =
            Vec::from_iter(holders().filter(|(_, it)| !is_for_pool || it.ticket.pool == own_pool));
        let obstacle = obstacle(&holders, slots).filter(|it| it.stops_queue || ahead == 0);
        let named = holders.iter().filter(|_| ahead == 0);
        Turn::Waiting {
            ahead,
            slots,
            is_for_pool,
            holders: named.map(|(_, it)| it.ticket.name.clone()).collect(),
            obstacle: obstacle.map(Box::new),
        }
    }

    /// The claims that wait, in their order.
    fn line(&self) -> Vec<(&str, &Claim)> {
        let mut line = Vec::from_iter(self.claims_with(Standing::Waiting));
        line.sort_by_key(|(id, it)| (&it.ticket, *id));
        line
    }

    fn claims_with(&self, standing: Standing) -> impl Iterator<Item = (&str, &Claim)> {
        let claims = self.claims.iter().map(|(id, claim)| (id.as_str(), claim));
        claims.filter(move |(_, it)| it.standing == standing)
    }
}

/// The blocker of the earliest holder that needs a person, or else of the earliest that has one.
fn obstacle(holders: &[(&str, &Claim)], slots: usize) -> Option<Obstacle> {
    let blocked = holders
        .iter()
        .filter_map(|(id, it)| Some((it.blocker.as_ref()?, &it.ticket, it.node_key(id))));
    let stuck = blocked.clone().filter(|(it, ..)| !it.waiting_can_help);
    let stuck_nodes: BTreeSet<_> = stuck.map(|(.., node)| node).collect();
    let (blocker, ticket, _) =
        blocked.min_by_key(|(it, ticket, _)| (it.waiting_can_help, *ticket))?;
    Some(Obstacle {
        holder: ticket.name.clone(),
        holder_kind: ticket.kind.clone(),
        blocker: blocker.clone(),
        stops_queue: (1..=stuck_nodes.len()).contains(&slots),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each claim's ID is its name, and its Node is not known. A name's part before a dash is its pool.
    fn queue(members: &[(&str, i64, Standing)]) -> Queue {
        let mut queue = Queue::default();
        for (name, deleted, standing) in members {
            let ticket = Ticket {
                since: Timestamp::from_second(*deleted).unwrap(),
                name: (*name).to_owned(),
                kind: "Machine".into(),
                pool: name.split_once('-').unwrap_or_default().0.to_owned(),
            };
            queue.join(name, ticket);
            queue.update(name, *standing, None);
        }
        queue
    }

    #[test]
    fn slots_go_by_time_and_then_by_name_whoever_asks_first() {
        let mut queue = queue(&[
            ("a", 2, Standing::Waiting),
            ("b", 2, Standing::Waiting),
            ("c", 1, Standing::Waiting),
            ("held", 0, Standing::Aside),
        ]);
        assert_eq!(queue.first_in_line(), ["c"]);
        assert!(matches!(
            queue.request("b", Slots::of_cluster(2)),
            Turn::Waiting { ahead: 2, .. }
        ));
        assert_eq!(queue.request("a", Slots::of_cluster(2)), Turn::Granted);
        assert_eq!(queue.request("c", Slots::of_cluster(2)), Turn::Granted);
        let expected = Turn::Waiting {
            ahead: 0,
            slots: 2,
            is_for_pool: false,
            holders: vec!["a".into(), "c".into()],
            obstacle: None,
        };
        assert_eq!(queue.request("b", Slots::of_cluster(2)), expected);
        queue.leave("a");
        assert_eq!(queue.request("b", Slots::of_cluster(2)), Turn::Granted);
    }

    #[test]
    fn the_queue_has_stopped_once_every_slot_needs_a_person() {
        // Whether waiting can help the two holders, the limit, and what the first and the second in the queue are told.
        let cases = [
            ([true, true], 2, [Some(("a", false)), None]),
            ([true, false], 2, [Some(("b", false)), None]),
            ([false, false], 2, [Some(("a", true)); 2]),
            ([true, false], 1, [Some(("b", true)); 2]),
            ([false, false], 0, [Some(("a", false)), None]),
        ];
        for (can_help, slots, expected) in cases {
            let mut queue = queue(&[
                ("a", 1, Standing::HasSlot),
                ("b", 2, Standing::HasSlot),
                ("c", 3, Standing::Waiting),
                ("d", 4, Standing::Waiting),
            ]);
            for (id, waiting_can_help) in ["a", "b"].into_iter().zip(can_help) {
                queue.set_blocker(
                    id,
                    Some(Blocker {
                        waiting_can_help,
                        ..Blocker::default()
                    }),
                );
            }
            for (id, expected) in ["c", "d"].into_iter().zip(expected) {
                let Turn::Waiting { obstacle, .. } = queue.request(id, Slots::of_cluster(slots))
                else {
                    panic!("{id} does not wait");
                };
                let told = obstacle
                    .as_ref()
                    .map(|it| (it.holder.as_str(), it.stops_queue));
                assert_eq!(told, expected, "{id}: {can_help:?}, {slots} slots");
            }
        }
    }

    #[test]
    fn a_pools_limit_applies_within_the_clusters_and_holds_no_other_pool() {
        let mut queue = queue(&[
            ("gpu-1", 1, Standing::HasSlot),
            ("gpu-2", 2, Standing::Waiting),
            ("gpu-3", 3, Standing::Waiting),
            ("web-1", 4, Standing::Waiting),
            ("web-2", 5, Standing::Waiting),
        ]);
        assert_eq!(queue.first_in_line(), ["gpu-2", "web-1"]);
        // The pool's limit, and the place and whether it is in the pool's line. None is a slot.
        for (id, pool, expected) in [
            ("gpu-3", 1, Some((1, true))),
            ("web-2", 9, Some((1, false))),
            ("web-1", 9, None),
            ("gpu-2", 2, Some((0, false))),
        ] {
            let place = match queue.request(id, Slots { cluster: 2, pool }) {
                Turn::Waiting {
                    ahead, is_for_pool, ..
                } => Some((ahead, is_for_pool)),
                _ => None,
            };
            assert_eq!(place, expected, "{id}");
        }
    }

    #[test]
    fn a_claim_whose_record_is_unread_counts_as_draining() {
        let mut queue = queue(&[("a", 1, Standing::Waiting), ("b", 2, Standing::Unknown)]);
        assert_ne!(queue.request("a", Slots::of_cluster(1)), Turn::Granted);
        queue.update("b", Standing::Waiting, None);
        assert_eq!(queue.request("a", Slots::of_cluster(1)), Turn::Granted);
    }

    #[test]
    fn claims_on_one_node_share_one_slot() {
        // The Nodes of a claim that has a slot, of one that waits ahead and of the one that asks, and the limit.
        let cases = [
            (
                "its Node is out",
                [Some("x"), Some("y"), Some("x")],
                1,
                true,
            ),
            (
                "its Node is out, and the window is closed",
                [Some("x"), Some("y"), Some("x")],
                0,
                false,
            ),
            (
                "the one ahead takes no further slot",
                [Some("x"), Some("x"), Some("y")],
                2,
                true,
            ),
            (
                "the one ahead has the same Node",
                [Some("x"), Some("y"), Some("y")],
                2,
                true,
            ),
            ("three Nodes", [Some("x"), Some("y"), Some("z")], 2, false),
            (
                "unknown Nodes are never the same",
                [None, None, None],
                2,
                false,
            ),
            (
                "a Node is named like a claim",
                [None, None, Some("a")],
                2,
                false,
            ),
        ];
        for (name, nodes, slots, is_granted) in cases {
            let claims = [
                ("a", 1, Standing::HasSlot),
                ("b", 2, Standing::Waiting),
                ("c", 3, Standing::Waiting),
            ];
            let mut queue = queue(&claims);
            for ((id, _, standing), node) in claims.into_iter().zip(nodes) {
                queue.update(id, standing, node);
            }
            assert_eq!(
                queue.request("c", Slots::of_cluster(slots)) == Turn::Granted,
                is_granted,
                "{name}"
            );
        }
    }
}
