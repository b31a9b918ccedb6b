//! The Nodes that a maintenance knows, and those that were deleted while they were out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use offramp::drain::v1::{Hold, HoldStage, MarkNodeResponse, NodeState};
use offramp::{Failure, text};
use offramp_kinds::records::{MaintenanceStatus, NodeProgress};
use offramp_kinds::time;

use super::member::Member;
use super::{News, Spec};
use crate::Clock;

/// A watch lags for moments. Versions that stay lower than those already seen come from a restored etcd.
const LONGEST_LAG: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Pool {
    /// By name, as ListNodes gives them. So not all are selected.
    members: BTreeMap<String, Member>,
    /// By name. An entry goes once a Node of that name has a hold again.
    absent: BTreeMap<String, Absent>,
    /// The Nodes that have gone with no maintenance.
    lost: BTreeSet<String>,
    /// The uptimes of the first listing, and of the last one that was taken.
    first_listed_at: Duration,
    listed_at: Option<Duration>,
    /// Later Nodes are not part of the request. Otherwise it would never end in a pool that grows.
    newest_node_time: Option<Timestamp>,
    /// Some Node has had a hold of this request.
    has_begun: bool,
    /// The runs that came before this one.
    earlier_runners: BTreeSet<String>,
    is_taken_over: bool,
}

pub(super) struct Absent {
    pub uid: String,
    pub hold: Hold,
}

impl Pool {
    pub(super) fn resume(saved: &MaintenanceStatus) -> Self {
        let absent = |it: &NodeProgress| {
            let stage = (1..)
                .map_while(|value| HoldStage::try_from(value).ok())
                .find(|stage| stage.label() == it.stage);
            let since = it.since.as_ref().map(|it| time::to_proto(it.0));
            let hold = Hold {
                stage: stage.unwrap_or(HoldStage::Drained).into(),
                stage_time: since,
                start_time: since,
                ..Hold::default()
            };
            (
                it.name.clone(),
                Absent {
                    uid: it.uid.clone(),
                    hold,
                },
            )
        };
        Self {
            absent: saved.nodes.iter().map(absent).collect(),
            newest_node_time: saved.newest_node_time.as_ref().map(|it| it.0),
            lost: saved.skipped_nodes.iter().cloned().collect(),
            has_begun: saved.newest_node_time.is_some(),
            ..Self::default()
        }
    }

    /// Returns false for a listing that is older than what is known, which is ignored.
    pub(super) fn listed(
        &mut self,
        nodes: Vec<NodeState>,
        spec: &Spec,
        is_clearing: bool,
        clock: &Clock,
        news: &mut Vec<News>,
    ) -> bool {
        let is_behind = |it: &NodeState| {
            self.members
                .get(&it.name)
                .is_some_and(|known| it.version < known.node().version)
        };
        if self
            .listed_at
            .is_some_and(|at| clock.uptime() < at + LONGEST_LAG)
            && nodes.iter().any(is_behind)
        {
            return false;
        }
        if self.listed_at.replace(clock.uptime()).is_none() {
            let holds = nodes.iter().filter_map(|it| it.holds.get(&spec.name));
            self.first_listed_at = clock.uptime();
            self.earlier_runners = holds.map(|it| it.runner.clone()).collect();
        }
        let mut known = std::mem::take(&mut self.members);
        for node in nodes {
            let member = match known.remove(&node.name) {
                Some(mut member) => {
                    self.follow(&member, &node, spec, is_clearing, news);
                    member.listed(node);
                    member
                }
                None => Member::new(node),
            };
            self.members.insert(member.name().to_owned(), member);
        }
        for member in known.into_values() {
            self.note_absence(&member, spec);
        }
        self.take_stock(spec);
        true
    }

    pub(super) fn marked(
        &mut self,
        name: &str,
        result: Result<Box<MarkNodeResponse>, Failure>,
        spec: &Spec,
        clock: &Clock,
        news: &mut Vec<News>,
    ) {
        let Some(mut member) = self.members.remove(name) else {
            return;
        };
        let answered = result.map(|it| it.node.filter(|node| node.version > member.node().version));
        if let Ok(Some(node)) = &answered {
            self.follow(&member, node, spec, false, news);
            if node.holds.contains_key(&spec.name) {
                self.has_begun = true;
                self.absent.remove(name);
            }
        }
        member.marked(answered, clock);
        self.members.insert(name.to_owned(), member);
    }

    /// Compares a Node with its next version.
    fn follow(
        &mut self,
        member: &Member,
        next: &NodeState,
        spec: &Spec,
        is_clearing: bool,
        news: &mut Vec<News>,
    ) {
        if member.node().uid != next.uid {
            return self.note_absence(member, spec);
        }
        let (before, after) = (member.hold(&spec.name), next.holds.get(&spec.name));
        let is_new_runner =
            |it: &Hold| it.runner != spec.runner && !self.earlier_runners.contains(&it.runner);
        // A request takes its own hold off only a waiting Node that has left its selection.
        let is_cleared = after.is_none()
            && before.is_some_and(|it| {
                it.stage() != HoldStage::Waiting || (next.selected && member.node().selected)
            });
        let is_other_run_alive = before.is_some_and(|it| spec.is_others_command(it))
            && before != after
            && after.is_some_and(|it| it.runner != spec.runner);
        let is_overtaken = is_cleared || is_other_run_alive || after.is_some_and(is_new_runner);
        self.is_taken_over |= !spec.is_object() && !is_clearing && is_overtaken;
        if before.map(|it| it.stage) != after.map(|it| it.stage) {
            let owned = |hold: Option<&Hold>| Box::new(hold.cloned().unwrap_or_default());
            news.push(News::Stage {
                node: next.name.clone(),
                before: owned(before),
                after: owned(after),
            });
        }
    }

    /// A Node that was known to be leaving is meant to go. Any other may have been killed by its maintenance.
    fn note_absence(&mut self, member: &Member, spec: &Spec) {
        let was_out = |it: &&Hold| it.stage().is_active() && it.stage() != HoldStage::Claimed;
        if let Some(hold) = member
            .hold(&spec.name)
            .filter(was_out)
            .filter(|_| !member.node().leaving)
        {
            self.absent.insert(
                member.name().to_owned(),
                Absent {
                    uid: member.node().uid.clone(),
                    hold: hold.clone(),
                },
            );
        } else if member
            .hold(&spec.name)
            .is_some_and(|it| it.skipped || it.stage() < HoldStage::Settling)
        {
            self.lost.insert(member.name().to_owned());
        }
    }

    fn take_stock(&mut self, spec: &Spec) {
        let is_back = |name: &String, absent: &Absent| {
            self.members
                .get(name)
                .is_some_and(|it| it.node().uid == absent.uid || it.hold(&spec.name).is_some())
        };
        self.absent.retain(|name, absent| !is_back(name, absent));
        let holds = || self.members.values().filter_map(|it| it.hold(&spec.name));
        self.has_begun |= holds().next().is_some();
        let stored = holds()
            .filter(|it| spec.is_same_task(it))
            .filter_map(|it| time::from_proto(it.newest_node_time?))
            .max();
        // Creation times come from the API server, so no clock of ours matters.
        let newest = self.members.values().filter_map(Member::create_time).max();
        self.newest_node_time = match self.has_begun {
            true => stored.or(self.newest_node_time).or(newest),
            false => newest,
        };
    }

    pub(super) fn forget_absent(&mut self, names: &[String]) {
        self.lost.extend(
            self.absent
                .extract_if(.., |name, _| names.contains(name))
                .map(|(name, _)| name),
        );
    }

    /// A typo must be found before any Node is touched. Later on, a Node may well be removed.
    pub(super) fn missing(&self, spec: &Spec) -> Option<String> {
        if self.has_begun || !self.is_listed() {
            return None;
        }
        match spec
            .selection
            .names
            .iter()
            .find(|name| !self.members.contains_key(*name))
        {
            Some(name) => Some(format!("Node {} does not exist", text::printable(name))),
            None => (!self.members.values().any(|it| it.node().selected))
                .then(|| "no Node matches".to_owned()),
        }
    }

    /// Whether the Node is to get a hold: it is selected, is not newer than the request, and has not had its turn.
    pub(super) fn is_to_enrol(&self, member: &Member, spec: &Spec) -> bool {
        let is_others = |it: &Hold| !it.stage().is_active() && !spec.is_same_task(it);
        member.node().selected
            && member.hold(&spec.name).is_none_or(is_others)
            && member.create_time() <= self.newest_node_time
            && !self.absent.contains_key(member.name())
    }

    pub(super) fn is_complete(&self, spec: &Spec) -> bool {
        let mut holds = self.members.values().filter_map(|it| it.hold(&spec.name));
        // If every Node has been removed, none can carry the last hold.
        let has_no_node = || {
            let has_work =
                |it: &Member| it.hold(&spec.name).is_some() || self.is_to_enrol(it, spec);
            self.has_begun
                && self.is_listed()
                && self.absent.is_empty()
                && !self.members.values().any(has_work)
        };
        holds.any(|it| it.stage() == HoldStage::Complete && spec.is_same_task(it)) || has_no_node()
    }

    pub(super) fn active_names(&self, request: &str) -> Vec<String> {
        self.names(request, |hold| hold.stage().is_active())
    }

    /// Until the first listing, all that were saved as active.
    pub(super) fn taken_slots(&self, request: &str) -> Vec<String> {
        self.names(request, |hold| {
            hold.stage().is_active()
                && (hold.stage() != HoldStage::Claimed || !self.is_listed())
                && !hold.was_out
        })
    }

    fn names(&self, request: &str, is_wanted: impl Fn(&Hold) -> bool) -> Vec<String> {
        let present = self
            .members
            .iter()
            .filter_map(|(name, it)| Some((name, it.hold(request)?)));
        let holds = present.chain(self.absent.iter().map(|(name, it)| (name, &it.hold)));
        holds
            .filter(|(_, hold)| is_wanted(hold))
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub(super) fn members(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members.values()
    }

    pub(super) fn members_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.members.values_mut()
    }

    pub(super) fn member(&self, name: &str) -> Option<&Member> {
        self.members.get(name)
    }

    pub(super) fn member_mut(&mut self, name: &str) -> Option<&mut Member> {
        self.members.get_mut(name)
    }

    pub(super) fn absent(&self) -> &BTreeMap<String, Absent> {
        &self.absent
    }

    pub(super) fn lost(&self) -> &BTreeSet<String> {
        &self.lost
    }

    pub(super) fn has_others_command(&self, spec: &Spec) -> bool {
        let mut holds = self.members.values().filter_map(|it| it.hold(&spec.name));
        holds.any(|it| spec.is_others_command(it))
    }

    pub(super) fn first_listed_at(&self) -> Duration {
        self.first_listed_at
    }

    pub(super) fn newest_node_time(&self) -> Option<Timestamp> {
        self.newest_node_time
    }

    pub(super) fn is_listed(&self) -> bool {
        self.listed_at.is_some()
    }

    pub(super) fn is_ready(&self, spec: &Spec) -> bool {
        self.is_listed() && self.missing(spec).is_none() && !self.is_complete(spec)
    }

    pub(super) fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub(super) fn is_taken_over(&self) -> bool {
        self.is_taken_over
    }
}
