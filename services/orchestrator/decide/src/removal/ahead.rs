//! The states of a removal whose Machine is not deleted yet. `crate::rollout` says whether it may be drained ahead.
//!
//! ```text
//!   Pending → Queued → Checking → Draining → DrainedAhead     the deletion leads from each to the usual Pending
//!      └─────────┴─────────┴─────────┴────────────┴→ TakingBack → Finished
//! ```
//!
//! Until the deletion the Node may be wanted back. So no pod is forced or left behind, there is no fall-back, the Node stays
//! in its load balancers, and the hook stays on. A record that was taken back starts over at the next occasion.

use offramp::drain::v1::{DrainStage, HoldStage, ListNodesResponse};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure};
use offramp_kinds::marks::ahead::{MARK, is_marked};
use offramp_kinds::records::{Outcome, Reason, RemovalStatus, State, Step};
use offramp_kinds::{capi, is_deleting};

use super::calls::Purpose;
use super::cover::Cover;
use super::{Removal, View, gate, node_mark, stored, terms};
use crate::caller::PAUSE_AFTER_FAILURE;
use crate::node_drain::{Answer, Finding, Goal};
use crate::rollout::Verdict;

/// Another orchestrator finds the mark, and goes on from it.
fn why_to_leave_as_it_is(view: &View) -> Option<(Reason, &'static str)> {
    match (view.is_moving(), view.in_other_shard) {
        (true, _) => Some((Reason::Moved, gate::MOVED)),
        (_, true) => Some((Reason::OtherShard, gate::OTHER_SHARD)),
        _ => None,
    }
}

fn verdict(view: &View) -> Verdict {
    gate::why_cluster_is_off_limits(view).map_or(view.verdict, |(_, why)| Verdict::GiveBack(why))
}

fn has_mark(view: &View) -> bool {
    view.machine().is_some_and(is_marked)
}

impl Removal {
    /// Sets `status.ahead` for a Machine that is not deleted, and clears it at the deletion.
    pub(super) fn follow_deletion(&mut self) {
        let Self {
            facts,
            status,
            drain,
            ..
        } = self;
        let view = &facts.view;
        let is_live = view.machine().is_some_and(|it| !is_deleting(it));
        status.ahead |= is_live && status.state.is_none();
        if !status.ahead {
            return;
        }
        if status.is_finished() {
            let is_due = view.machine().is_some_and(is_deleting)
                || has_mark(view)
                || verdict(view) == Verdict::Drain;
            if !is_due || view.machine.is_none() || why_to_leave_as_it_is(view).is_some() {
                return;
            }
            *status = RemovalStatus {
                ahead: is_live,
                trace_id: std::mem::take(&mut status.trace_id),
                losses: std::mem::take(&mut status.losses),
                ..RemovalStatus::default()
            };
            drain.start_over();
            self.node_mark.forget();
        } else if !is_live {
            // A Node that was given back may have filled again, and needs a turn like any other.
            if status.state() == State::TakingBack && drain.moved_pods().has_settled() {
                drain.start_over();
            }
            drain.restart_clocks();
            for step in status.open_steps() {
                status.note(
                    step,
                    None,
                    "the Machine was deleted first, and its drain goes on as usual",
                );
                status.end(step, Outcome::Skipped, facts.now());
            }
            (status.ahead, status.state) = (false, Some(State::Pending));
        } else {
            return;
        }
        stored::store_drain(drain, status);
        self.blockers.clear();
    }

    pub(super) fn advance_ahead(&mut self) {
        self.watchdog.stop();
        let Self { facts, status, .. } = self;
        let (view, now, state) = (&facts.view, facts.now(), status.state());
        let has_begun = status.drain.is_some();
        match (state, verdict(view)) {
            (State::Finished, _) => {}
            _ if let Some(why) = why_to_leave_as_it_is(view) => {
                self.skip_drain_ahead(why);
                self.mark_finished();
            }
            (State::TakingBack, _) => {
                let is_back = self.is_node_back() && !has_mark(&self.facts.view);
                if is_back
                    && self.drain.moved_pods().has_settled()
                    && self.machine.is_done(&self.facts, &self.status)
                {
                    self.mark_finished();
                }
            }
            (_, Verdict::GiveBack(why)) => self.take_back(why),
            _ if has_begun && !has_mark(view) => {
                self.take_back("somebody has taken offramp's mark off the Machine")
            }
            // A timeout can end a drain only once its Machine is deleted, and that deletion may wait for another Machine
            // that needs this slot. So a drain ahead that has used up its time stops, and frees the slot.
            (State::Draining, _) if terms::are_used_up(view, stored::time_used(&self.drain)) => {
                let held_by = self
                    .blockers
                    .listed()
                    .first()
                    .map(|it| format!(": {}", it.message));
                let message = format!(
                    "the drain ahead has had its time, and the rest waits until the Machine is deleted{}",
                    held_by.unwrap_or_default()
                );
                status.end_because(
                    Step::DrainAhead,
                    Outcome::TimedOut,
                    (Reason::DrainTimeout, &message),
                    now,
                );
                self.enter(State::DrainedAhead);
            }
            _ if has_begun => {}
            (_, verdict)
                if verdict == Verdict::Wait || !has_mark(view) || self.cover.is_lacking() =>
            {
                self.place.give_head_start(&facts.clock);
                self.enter(State::Pending);
            }
            _ if !self.place.has_turn(now) => self.enter(State::Queued),
            (State::Checking, _) => {}
            _ => {
                status.begin(Step::DrainAhead, now);
                self.cover = Cover::Unknown;
                self.enter(State::Checking);
            }
        }
    }

    fn skip_drain_ahead(&mut self, why: (Reason, &str)) {
        let now = self.facts.now();
        self.status.take_up(Step::DrainAhead, now);
        self.status
            .end_because(Step::DrainAhead, Outcome::Skipped, why, now);
    }

    fn take_back(&mut self, why: &str) {
        self.skip_drain_ahead((Reason::TakenBack, why));
        self.node_mark.forget();
        self.blockers.clear();
        self.enter(State::TakingBack);
    }

    fn is_node_back(&self) -> bool {
        let has_no_hold =
            self.node_mark.is(HoldStage::Unspecified) || !node_mark::has_node(&self.status);
        has_no_hold && !self.drain.is_surging()
    }

    /// The mark to put on the Machine, or to take off.
    pub(super) fn change_of_mark(&self) -> Option<(&'static str, Option<String>)> {
        let view = &self.facts.view;
        match self.status.ahead.then_some(self.state())? {
            State::Pending if verdict(view) == Verdict::Drain && !has_mark(view) => {
                Some((capi::DELETE_MACHINE, Some(MARK.to_owned())))
            }
            State::TakingBack if self.is_node_back() && has_mark(view) => {
                Some((capi::DELETE_MACHINE, None))
            }
            _ => None,
        }
    }

    pub(super) fn wanted_call_ahead(&self) -> (Goal, Option<Purpose>) {
        let own = |purpose| (Goal::Rest, Some(purpose));
        let view = &self.facts.view;
        match self.state() {
            State::Finished => (Goal::Rest, None),
            // If it were cancelled, it could land after the write that undoes it.
            _ if self
                .caller
                .is_calling(&Purpose::MarkNode(HoldStage::Draining)) =>
            {
                own(Purpose::MarkNode(HoldStage::Draining))
            }
            State::Pending if self.cover.is_lacking() => own(Purpose::CheckCover),
            State::Checking if self.cover != Cover::Holds => own(Purpose::CheckCover),
            State::Checking => own(Purpose::CheckNode),
            State::Draining if self.node_mark.is(HoldStage::Draining) => {
                (Goal::Drain(terms::ahead(view).into()), None)
            }
            State::Draining if verdict(view) == Verdict::Drain => {
                own(Purpose::MarkNode(HoldStage::Draining))
            }
            State::DrainedAhead if self.drain.is_surging() => (Goal::EndSurges, None),
            State::DrainedAhead => (Goal::Settle, None),
            State::TakingBack if self.is_node_back() => (Goal::Settle, None),
            State::TakingBack if self.node_mark.is(HoldStage::Unspecified) => {
                (Goal::EndSurges, None)
            }
            State::TakingBack => own(Purpose::MarkNode(HoldStage::Unspecified)),
            _ => (Goal::Suspend, None),
        }
    }

    pub(super) fn nodes_listed(&mut self, result: Result<ListNodesResponse, Failure>) {
        let Self { facts, status, .. } = self;
        if self.caller.finish(&facts.clock).is_none() {
            return;
        }
        self.blockers.clear();
        match &result {
            Ok(answer) => self.cover = Cover::of(&answer.nodes, &status.node, &facts.view.margin),
            Err(failure) => self.blockers.set_failure(failure, facts),
        }
        if self.cover != Cover::Holds {
            self.caller.pause(PAUSE_AFTER_FAILURE, &facts.clock);
        }
    }

    pub(super) fn drain_ahead_answered(&mut self, answer: &Answer, finding: &Finding) {
        match answer {
            // Somebody has uncordoned the Node, or taken its taint off.
            Answer::Ended(Err(failure)) if failure.reason == ErrorReason::TargetMismatch => {
                self.node_mark.forget()
            }
            _ if finding.stage == Some(DrainStage::Drained) => {
                self.status
                    .end(Step::DrainAhead, Outcome::Done, self.facts.now());
                self.blockers.clear();
                self.enter(State::DrainedAhead);
            }
            _ => {}
        }
    }

    /// For the states in which no service has anything to say.
    pub(super) fn blockers_ahead(&self) -> Vec<Blocker> {
        let facts = &self.facts;
        let waiting = |message: &str| {
            Blocker::passing(BlockerReason::Queued, facts.machine_ref(), message)
                .with_remedy("Wait.")
        };
        let wait = match self.state() {
            State::Queued => return self.place.blockers(facts, &self.status),
            State::DrainedAhead
                if let Some(step) = self.status.find(Step::DrainAhead)
                    && step.outcome == Some(Outcome::TimedOut) =>
            {
                Some(waiting(&step.message))
            }
            State::DrainedAhead => Some(waiting(
                "the Node was drained ahead, and the Machine is among the next that Cluster API deletes",
            )),
            State::Pending if verdict(&facts.view) == Verdict::Wait => Some(waiting(
                "the drain ahead waits until another Node has been given back, or Cluster API has acted on a change",
            )),
            State::Pending => self.cover.blocker(facts),
            _ => None,
        };
        let is_patching = self.change_of_mark().is_some();
        Vec::from_iter(
            self.machine
                .blocker(facts)
                .filter(|_| is_patching)
                .into_iter()
                .chain(wait),
        )
    }
}
