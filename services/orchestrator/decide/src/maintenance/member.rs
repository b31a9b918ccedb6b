//! One Node as a maintenance last saw it, with the write and the drain that are under way for it.

use std::time::Duration;

use jiff::Timestamp;
use offramp::Failure;
use offramp::drain::v1::{Hold, HoldStage, MarkNodeRequest, NodeState};
use offramp_kinds::time;

use super::work::Work;
use super::{Action, Answer, Call, Context, Lane, News, Spec};
use crate::Clock;
use crate::backoff::Retry;

pub(super) struct Member {
    node: NodeState,
    /// `node` came with a listing, and not with the answer to a write.
    is_listed: bool,
    /// The stage of the write under way.
    marking: Option<HoldStage>,
    retry: Retry,
    failure: Option<Failure>,
    work: Option<Box<Work>>,
}

impl Member {
    pub(super) fn new(node: NodeState) -> Self {
        Self {
            node,
            is_listed: true,
            marking: None,
            retry: Retry::default(),
            failure: None,
            work: None,
        }
    }

    pub(super) fn listed(&mut self, node: NodeState) {
        // Its answer was lost, or somebody else has done the same.
        if node.holds != self.node.holds {
            (self.retry, self.failure) = (Retry::default(), None);
        }
        (self.node, self.is_listed) = (node, true);
    }

    pub(super) fn mark(&mut self, spec: &Spec, request: String, hold: Hold) -> Option<Action> {
        if self.is_being_marked() {
            return None;
        }
        self.marking = Some(hold.stage());
        let node = self.node.name.clone();
        let request = MarkNodeRequest {
            cluster: spec.cluster.clone(),
            node: node.clone(),
            version: self.node.version,
            provider_id: String::new(),
            request,
            hold: Some(hold),
        };
        Some(Action::Call(
            Lane::Mark(node),
            Call::Mark(Box::new(request)),
        ))
    }

    /// `answered` has the Node, if that is newer than the one that is known.
    pub(super) fn marked(&mut self, answered: Result<Option<NodeState>, Failure>, clock: &Clock) {
        self.marking = None;
        self.failure = answered.as_ref().err().cloned();
        match answered {
            Ok(Some(node)) => {
                self.node = NodeState {
                    selected: self.node.selected,
                    ..node
                };
                (self.is_listed, self.retry) = (false, Retry::default());
            }
            Ok(None) => {}
            Err(_) => self.retry.failed(clock),
        }
    }

    /// Each stage gets its work afresh from the hold, as a new run would.
    pub(super) fn step_work(&mut self, context: &Context, actions: &mut Vec<Action>) {
        let hold = self
            .node
            .holds
            .get(&context.spec.name)
            .filter(|it| matches!(it.stage(), HoldStage::Draining | HoldStage::Settling));
        if self
            .work
            .take_if(|work| !hold.is_some_and(|hold| work.is_for(hold, &self.node)))
            .is_some()
        {
            actions.push(Action::Cancel(Lane::Drain(self.node.name.clone())));
        }
        if let Some(hold) = hold {
            let work = self
                .work
                .get_or_insert_with(|| Box::new(Work::new(hold, &self.node, context)));
            work.step(&self.node, context, actions);
        }
    }

    pub(super) fn hear_work(&mut self, answer: Answer, clock: &Clock, news: &mut Vec<News>) {
        if let Some(work) = &mut self.work {
            work.hear(answer, clock, news);
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.node.name
    }

    pub(super) fn node(&self) -> &NodeState {
        &self.node
    }

    pub(super) fn hold(&self, request: &str) -> Option<&Hold> {
        self.node.holds.get(request)
    }

    pub(super) fn work(&self) -> Option<&Work> {
        self.work.as_deref()
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub(super) fn create_time(&self) -> Option<Timestamp> {
        time::from_proto(self.node.create_time?)
    }

    pub(super) fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub(super) fn is_being_marked(&self) -> bool {
        self.marking.is_some()
    }

    pub(super) fn is_being_claimed(&self) -> bool {
        self.marking == Some(HoldStage::Claimed)
    }

    pub(super) fn may_be_marked(&self, clock: &Clock) -> bool {
        !self.is_being_marked() && self.retry.due() <= clock.uptime()
    }

    pub(super) fn is_at_rest(&self) -> bool {
        !self.is_being_marked() && self.work().is_none_or(Work::is_at_rest)
    }

    /// Uptimes.
    pub(super) fn timers(&self) -> impl Iterator<Item = Duration> {
        self.work()
            .into_iter()
            .flat_map(Work::timers)
            .chain([self.retry.due()])
    }
}
