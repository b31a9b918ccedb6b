//! Whose turn it is.
//!
//! Holds are no lock, and another request may take a Node at the same moment. So a Node is first *claimed*, which
//! changes nothing but counts against every limit. It is taken out only on a listing that shows the claim, and in which
//! the limit has room with *all* claims counted. Of two claims, the later one sees the earlier, so never do both go
//! ahead. If they see each other, the one whose Node sorts later backs off.

use std::time::Duration;

use jiff::Timestamp;
use offramp::drain::v1::HoldStage::*;
use offramp::drain::v1::{Hold, NodeState};
use offramp_kinds::marks::pace::{Limit, NODE_FAILED_AFTER};
use offramp_kinds::time;

use super::member::Member;
use super::pool::Pool;
use super::status::MAX_NODES_IN_STATUS;
use super::{Context, Goal, Situation};

/// A claim lasts a moment. An older one is a killed run's, and any request may take it back.
const LONGEST_CLAIM: Duration = Duration::from_secs(60);
/// How long another request's wait for its moved pods counts. That request may never run again.
const LONGEST_FOREIGN_SETTLING: Duration = Duration::from_secs(600);

/// A Node, a request, and its new hold.
pub(super) type Mark = (String, String, Hold);

#[derive(Default)]
pub(super) struct Turns {
    pub marks: Vec<Mark>,
    /// The Nodes that need a slot in their Cluster's queue.
    pub wanted: Vec<String>,
    /// Those of them that have none yet.
    pub queued: Vec<String>,
    /// The Nodes that keep a waiting one from its turn, and are not this request's.
    pub in_the_way: Vec<String>,
}

/// How many of `nodes` may be unavailable. A percentage is never exceeded by rounding, except to allow one.
pub fn slots(limit: Limit, nodes: usize) -> usize {
    match limit {
        Limit::Drains(count) => count,
        Limit::Percent(percent) => (nodes * percent / 100).max(1),
    }
}

/// A key to sort by. The control plane goes first, as in an upgrade.
pub fn order_of_turns(node: &NodeState) -> (bool, &str, &str) {
    (!node.control_plane, &node.zone, &node.name)
}

/// Such a Node needs no new slot. One hiccup of the control plane makes every Node look not Ready at once, so that has to last.
pub fn is_out_anyway(node: &NodeState, now: Timestamp) -> bool {
    let since = node
        .ready_change_time
        .or(node.create_time)
        .and_then(time::from_proto);
    let has_lasted = since.is_some_and(|since| time::elapsed(since, now) >= NODE_FAILED_AFTER);
    node.cordoned || (!node.ready && has_lasted)
}

/// A Node that uses up some of a limit.
#[derive(Clone, Copy)]
struct Taken<'a> {
    name: &'a str,
    /// It is selected, or this request holds it.
    is_in_pool: bool,
    is_own: bool,
    /// A cordon alone takes nothing from a control plane.
    is_missed_by_control_plane: bool,
    /// Nothing but a claim is against it.
    is_only_claimed: bool,
}

struct Count<'a> {
    taken: Vec<Taken<'a>>,
    slots: usize,
    context: &'a Context<'a>,
}

impl Turns {
    pub(super) fn decide(pool: &Pool, situation: &Situation, context: &Context) -> Self {
        let (spec, clock) = (context.spec, context.clock);
        let mut turns = Self::default();
        let mut count = Count::new(pool, context);
        let is_open = context.goal == Goal::Run && situation.obstacles.is_empty();
        let at = |stage| {
            pool.members()
                .filter(move |it| it.node().stage_of(&spec.name) == stage && !it.node().leaving)
        };

        for member in at(Claimed) {
            let node = member.node();
            let Some(hold) = member.hold(&spec.name) else {
                continue;
            };
            let was_out = is_out_anyway(node, count.context.clock.now());
            let may_stay = is_open && count.has_room(node, |other| other < node.name.as_str());
            let is_saved = situation.saved.is_none_or(|it| {
                it.nodes.len() == MAX_NODES_IN_STATUS
                    || it.nodes.iter().any(|it| it.uid == node.uid)
            });
            let next = if !may_stay || !(was_out || turns.ask_for_slot(node, situation)) {
                context.at(Waiting, hold)
            } else if member.is_listed() && is_saved && count.has_room(node, |_| true) {
                Hold {
                    was_out,
                    start_time: Some(time::to_proto(clock.now())),
                    ..context.at(Draining, hold)
                }
            } else {
                continue;
            };
            turns.mark(member, &spec.name, next, context);
        }
        for member in pool.members() {
            let is_stale = |(request, hold): &(&String, &Hold)| {
                **request != spec.name
                    && hold.stage() == Claimed
                    && count.age(hold) >= LONGEST_CLAIM
            };
            if let Some((request, hold)) = member
                .node()
                .holds
                .iter()
                .find(is_stale)
                .filter(|_| is_open)
            {
                turns.mark(
                    member,
                    request,
                    Hold {
                        stage: Waiting.into(),
                        ..hold.clone()
                    },
                    context,
                );
            }
        }

        // The soft taints come first, or the first Node's pods would go to those that are next.
        let is_enrolling = pool
            .members()
            .any(|it| pool.is_to_enrol(it, spec) && it.failure().is_none());
        if !is_open || is_enrolling {
            return turns;
        }
        let mut waiting = Vec::from_iter(at(Waiting).filter(|it| it.node().selected));
        waiting.sort_by_key(|it| {
            (
                !is_out_anyway(it.node(), count.context.clock.now()),
                order_of_turns(it.node()),
            )
        });
        for member in waiting {
            let node = member.node();
            let Some(hold) = member.hold(&spec.name) else {
                continue;
            };
            if member.is_being_claimed() {
                turns.ask_for_slot(node, situation);
            } else if count.own() >= count.slots || !member.may_be_marked(clock) {
                continue;
            } else if count.has_room(node, |_| true) {
                if is_out_anyway(node, count.context.clock.now())
                    || turns.ask_for_slot(node, situation)
                {
                    turns.mark(member, &spec.name, context.at(Claimed, hold), context);
                }
                count.add_claim(node);
            } else if turns.in_the_way.is_empty() {
                turns.in_the_way = count.in_the_way_of(node);
            }
        }
        turns
    }

    /// Puts the Node in its Cluster's queue, and returns whether it has a slot there.
    fn ask_for_slot(&mut self, node: &NodeState, situation: &Situation) -> bool {
        let has_slot = situation
            .granted
            .as_ref()
            .is_none_or(|it| it.contains(&node.name));
        self.wanted.push(node.name.clone());
        self.queued.extend((!has_slot).then(|| node.name.clone()));
        has_slot
    }

    fn mark(&mut self, member: &Member, request: &str, hold: Hold, context: &Context) {
        if member.may_be_marked(context.clock) {
            self.marks
                .push((member.name().to_owned(), request.to_owned(), hold));
        }
    }
}

impl<'a> Count<'a> {
    fn new(pool: &'a Pool, context: &'a Context<'a>) -> Self {
        let name = &context.spec.name;
        let is_in_pool = |it: &Member| it.node().selected || it.hold(name).is_some();
        let present = pool
            .members()
            .filter(|it| !pool.absent().contains_key(it.name()));
        let size = present.clone().filter(|it| is_in_pool(it)).count() + pool.absent().len();
        let mut count = Self {
            taken: Vec::new(),
            slots: slots(context.spec.limit, size),
            context,
        };
        for member in present {
            let node = member.node();
            let counts = |(request, hold): &(&String, &Hold)| {
                let is_abandoned = *request != name
                    && hold.stage() == Settling
                    && count.age(hold) >= LONGEST_FOREIGN_SETTLING;
                hold.stage().is_active() && !is_abandoned
            };
            let stages = node
                .holds
                .iter()
                .filter(counts)
                .map(|(_, hold)| hold.stage());
            let furthest = stages
                .chain(member.is_being_claimed().then_some(Claimed))
                .max();
            if furthest.is_some() || node.cordoned || node.tainted || !node.ready {
                count.taken.push(Taken {
                    name: &node.name,
                    is_in_pool: is_in_pool(member),
                    is_own: node.stage_of(name).is_active() || member.is_being_claimed(),
                    is_missed_by_control_plane: node.control_plane
                        && (furthest.is_some() || !node.ready),
                    is_only_claimed: furthest == Some(Claimed) && !node.cordoned && node.ready,
                });
            }
        }
        // Nothing says any more whether it was part of the control plane.
        let absent = |name: &'a String| Taken {
            name,
            is_in_pool: true,
            is_own: true,
            is_missed_by_control_plane: true,
            is_only_claimed: false,
        };
        count.taken.extend(pool.absent().keys().map(absent));
        count
    }

    fn add_claim(&mut self, node: &'a NodeState) {
        self.taken.retain(|it| it.name != node.name);
        let is_missed_by_control_plane = node.control_plane;
        self.taken.push(Taken {
            name: &node.name,
            is_in_pool: true,
            is_own: true,
            is_missed_by_control_plane,
            is_only_claimed: true,
        });
    }

    fn own(&self) -> usize {
        self.taken.iter().filter(|it| it.is_own).count()
    }

    /// A Node that is out anyway needs no new slot. But it may still run pods, as when a whole pool is cordoned. So
    /// the request never works on more Nodes than its limit.
    fn has_room(&self, node: &NodeState, counts_claim_on: impl Fn(&str) -> bool) -> bool {
        let others = self
            .taken
            .iter()
            .filter(|it| it.name != node.name && (!it.is_only_claimed || counts_claim_on(it.name)));
        let has_slot = node.ready && others.clone().filter(|it| it.is_in_pool).count() < self.slots;
        (has_slot || is_out_anyway(node, self.context.clock.now()))
            && others.clone().filter(|it| it.is_own).count() < self.slots
            && !(node.control_plane && others.clone().any(|it| it.is_missed_by_control_plane))
    }

    fn in_the_way_of(&self, node: &NodeState) -> Vec<String> {
        let is_in_the_way = |it: &&Taken| {
            !it.is_own && (it.is_in_pool || (node.control_plane && it.is_missed_by_control_plane))
        };
        self.taken
            .iter()
            .filter(is_in_the_way)
            .map(|it| it.name.to_owned())
            .collect()
    }

    fn age(&self, hold: &Hold) -> Duration {
        hold.stage_time
            .and_then(time::from_proto)
            .map_or(Duration::MAX, |since| {
                time::elapsed(since, self.context.clock.now())
            })
    }
}
