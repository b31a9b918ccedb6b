//! From one state to the next. The parts say what holds, and this says which of them goes first.

use std::time::Duration;

use offramp::text;
use offramp_kinds::records::{Handover, Outcome, Reason, State, Step, Why};
use offramp_kinds::time;

use super::instance::{self, InstanceEnd};
use super::{Removal, brake, exclusions, gate, place, requests, stored, targets, terms, timeline};
use crate::status_fields::extend_capped;

impl Removal {
    /// Follows transitions until a state has to wait. No chain of them is longer than the list of states.
    pub(super) fn advance(&mut self) {
        self.follow_deletion();
        let Self { facts, status, .. } = self;
        if !status.is_finished() {
            facts.remember(status);
            if let Some(machine) = facts.view.machine() {
                requests::record(status, machine, facts.now());
            }
        }
        if status.state.is_none() {
            status.state = Some(stored::implied_state(status, facts.spec.mode));
        }
        for _ in State::ALL {
            let before = self.state();
            self.follow_drains_aftermath();
            match self.status.ahead {
                true => self.advance_ahead(),
                false => self.advance_once(),
            }
            if self.state() == before {
                break;
            }
        }
        self.place.drop_unused_grant(&self.status);
    }

    fn follow_drains_aftermath(&mut self) {
        let Self {
            facts,
            status,
            drain,
            ..
        } = self;
        let is_cluster_going =
            facts.view.cluster.is_none() || gate::is_cluster_off_limits(&facts.view);
        let is_drain_over = status.handover.is_some() || status.ending;
        if is_drain_over && (status.instance_gone_time.is_some() || is_cluster_going) {
            drain.forget_surges();
        }
        brake::follow(self.place.pacing(), facts, status, drain.moved_pods_mut());
    }

    /// A pause, a move, or losing the Machine to somebody else interrupts any state.
    fn advance_once(&mut self) {
        let Self { facts, status, .. } = self;
        // clusterctl pauses the Cluster for a move, and never unpauses the copy that it leaves behind. A removal that
        // waited for that would never end, so a move does not count as a pause.
        let is_paused = facts.view.is_paused() && !facts.view.is_moving();
        match status.state() {
            State::Paused | State::Finished if is_paused => {}
            State::Paused => status.state = status.resume_state.take().or(Some(State::Pending)),
            // Somebody has put the hook back, and nobody else would take it off.
            State::Finished if facts.view.has_hook() => {
                status.completion_time = None;
                status.step = Step::InstanceDeletion;
                self.finish();
            }
            State::Finished => {}
            // Time spent paused counts towards nothing.
            _ if is_paused => {
                status.resume_state = status.state.replace(State::Paused);
                self.watchdog.stop();
            }
            _ => match gate::why_to_abandon(facts).filter(|_| !status.ending) {
                Some(_) if self.place.is_restricted(facts, status) => self.stand_by(),
                Some((reason, message)) => self.abandon((reason, &message)),
                None => self.advance_current_state(),
            },
        }
    }

    fn advance_current_state(&mut self) {
        match self.state() {
            State::Pending
            | State::Queued
            | State::Held
            | State::OtherHooks
            | State::Checking
            | State::Draining
            | State::VolumeWait
            | State::LoadBalancerWait => self.advance_under_hook(),
            State::CleanUp => self.advance_clean_up(),
            // Somebody has put the hook back.
            State::InstanceDeletion | State::NodeDeletion if self.facts.view.has_hook() => {
                self.clean_up()
            }
            State::InstanceDeletion => self.advance_instance_deletion(),
            State::NodeDeletion | State::Settling => self.advance_node_deletion(),
            State::Observing if self.facts.view.machine.is_none() => {
                self.status.end_open_steps(self.facts.now());
                self.finish();
            }
            State::Observing => timeline::follow_cluster_api(&self.facts, &mut self.status),
            State::Paused | State::Finished | State::DrainedAhead | State::TakingBack => {}
        }
    }

    fn advance_under_hook(&mut self) {
        let Self { facts, status, .. } = self;
        let (view, now) = (&facts.view, facts.now());
        if place::is_held(view) {
            return self.wait_as_asked(State::Held);
        }
        if let Some(why) = gate::why_not_to_drain(facts, status) {
            return self.end_drain(Outcome::Skipped, why, Handover::default());
        }
        if !view.has_hook() {
            let message = "offramp's hook is not on the Machine, so Cluster API drains it";
            let handover = Handover {
                left_to_cluster_api: true,
                ..Handover::default()
            };
            return self.end_drain(Outcome::Skipped, (Reason::NotHeld, message), handover);
        }
        let ignored = terms::ignored(view).map(|it| text::printable(&it.message));
        extend_capped(&mut status.ignored_settings, ignored);
        if place::must_outwait_other_hooks(facts, status) {
            self.watchdog.stop();
            status.take_up(Step::OtherHooks, now);
            return self.enter(State::OtherHooks);
        }
        if status.find(Step::OtherHooks).is_some() && !view.has_other_hooks() {
            status.end(Step::OtherHooks, Outcome::Done, now);
        }
        if self.place.must_wait_its_turn(facts, status) {
            return self.wait_as_asked(State::Queued);
        }

        // The first two waits can also begin in mid-drain.
        if !gate::is_drain_known_to_be_due(view) {
            self.enter(State::Pending);
        } else if view.has_other_hooks() {
            status.begin(Step::OtherHooks, now);
            self.enter(State::OtherHooks);
        } else if let State::Pending | State::OtherHooks | State::Queued | State::Held =
            status.state()
        {
            status.begin(Step::Drain, now);
            self.watchdog.allow_another_try();
            self.enter(State::Checking);
        }
        if targets::end_if_due(&self.facts, &mut self.status, self.blockers.listed()) {
            self.blockers.clear();
        }
        self.fall_back_if_due();
    }

    fn fall_back_if_due(&mut self) {
        let (state, now) = (self.state(), self.facts.now());
        let is_before_drain = matches!(state, State::Pending | State::OtherHooks);
        // Before the drain, and while the record fails, no call is made, so no evidence can come.
        if is_before_drain || self.record.has_failed() {
            self.watchdog.got_no_evidence(Duration::ZERO, now);
        }
        if is_before_drain || self.record.is_failing() {
            self.watchdog.forget_outage();
        }
        // A call that has just begun may yet bring evidence.
        let awaits_answer = self.caller.is_under_way() || self.drain.awaits_first_answer();
        let is_due = self.watchdog.calls_for_fall_back(&self.facts) && !awaits_answer;
        if !is_due || self.queue_again_if_skip_is_stale() {
            return;
        }

        let (reason, what) = match state {
            _ if self.record.has_failed() => {
                (Reason::RecordFailing, "the removal cannot be recorded")
            }
            State::Pending => (
                Reason::ClusterUnreadable,
                "offramp cannot tell whether a drain is due",
            ),
            State::OtherHooks => (Reason::HookOutstayed, "another pre-drain hook has stayed"),
            _ => (Reason::DrainFailing, "drain has not been seen to work"),
        };
        let lasted = time::brief(self.watchdog.failing_for(now));
        let mut message = format!("{what} for {lasted}, so Cluster API goes on alone");
        if let Some(cause) = self.current_blockers().first() {
            message = format!("{message}: {}", cause.message);
        }
        let handover = Handover {
            left_to_cluster_api: true,
            due_to_trouble: true,
            ..Handover::default()
        };
        self.end_drain(Outcome::FellBack, (reason, &message), handover);
    }

    /// CleanUp is the one way out of the states under the hook, and the one way into Finished. It lasts until the view
    /// shows the hook gone, and on the way into Finished until no pod is isolated.
    fn advance_clean_up(&mut self) {
        let Self {
            facts,
            status,
            watchdog,
            ..
        } = self;
        if self.place.is_handover_held(facts, status) {
            return watchdog.stop();
        }
        let is_overdue = facts.view.has_hook() && watchdog.is_overdue(facts.now());
        exclusions::drop_if_unjustified(facts, status, is_overdue);
        if facts.view.has_hook() {
            return watchdog.got_no_evidence(Duration::ZERO, facts.now());
        }
        watchdog.stop();
        if !status.ending {
            self.enter(State::InstanceDeletion);
        } else if self.machine.is_done(facts, status)
            && !self.drain.is_surging()
            && !self.node_mark.wants_to_stop_steering(facts, status)
        {
            self.mark_finished();
        }
    }

    pub(super) fn mark_finished(&mut self) {
        self.status.ending = false;
        self.status.step = Step::Finished;
        self.status.completion_time = Some(self.facts.stamp());
        self.enter(State::Finished);
    }

    fn advance_instance_deletion(&mut self) {
        let Self { facts, status, .. } = self;
        exclusions::drop_if_unjustified(facts, status, false);
        let Some(end) = self.instance.await_deletion(facts, status) else {
            return;
        };
        status.begin(Step::NodeDeletion, facts.now());
        self.watchdog.forget_outage();
        self.blockers.clear();
        match end {
            InstanceEnd::NodeMayGo => self.enter(State::NodeDeletion),
            InstanceEnd::ProofNeverCame => {
                let message = instance::infrastructure_may_remain(facts);
                self.abandon((Reason::NoProof, &message));
            }
        }
    }

    fn advance_node_deletion(&mut self) {
        let Self { facts, status, .. } = self;
        if let Some(why) = instance::why_not_to_delete_node(facts, status) {
            status.end_because(Step::NodeDeletion, Outcome::Skipped, why, facts.now());
        }
        if status.outcome(Step::NodeDeletion).is_none() || facts.view.machine.is_some() {
            return;
        }
        if self.drain.moved_pods().is_settling() {
            self.enter(State::Settling);
        } else {
            self.finish();
        }
    }

    /// Keeps the hook on through trouble, and does nothing else. The record stays open until the restriction or the
    /// hook has gone, so the removal carries on if the trouble passes.
    fn stand_by(&mut self) {
        match self.status.handover {
            Some(_) => self.watchdog.stop(),
            None if place::is_held(&self.facts.view) => self.wait_as_asked(State::Held),
            None => self.wait_as_asked(State::Queued),
        }
    }

    /// Call this before trouble lets the Machine go undrained. A preview that allowed it to skip the queue is old by
    /// then, and its Node may have come back or taken pods. Returns true if the Machine is queued again.
    pub(super) fn queue_again_if_skip_is_stale(&mut self) -> bool {
        self.place.forget_preview();
        let must_wait = self.place.must_wait_its_turn(&self.facts, &self.status);
        if must_wait {
            self.wait_as_asked(State::Queued);
        }
        must_wait
    }

    /// `state` is Queued or Held.
    pub(super) fn wait_as_asked(&mut self, state: State) {
        self.watchdog.stop();
        self.blockers.clear();
        // The timeline must not count this wait as part of a drain that has not begun.
        if self.status.drain.is_none() {
            self.status.steps.retain(|step| step.outcome.is_some());
            self.status.step = Step::Pending;
        }
        if self.place.notices_node_failing(&self.facts.view) {
            self.caller
                .end_pause_within(Duration::ZERO, &self.facts.clock);
        }
        self.enter(state);
    }

    /// Ends the steps under the hook that have not ended, and hands over.
    pub(super) fn end_drain(&mut self, outcome: Outcome, why: Why, handover: Handover) {
        let open_steps = self.status.open_steps().into_iter();
        for step in open_steps.chain([Step::Drain, Step::VolumeWait]) {
            self.status
                .end_because(step, outcome, why, self.facts.now());
        }
        self.hand_over(handover);
    }

    pub(super) fn hand_over(&mut self, handover: Handover) {
        self.status.handover = Some(handover);
        self.status.begin(Step::InstanceDeletion, self.facts.now());
        self.clean_up();
    }

    /// Ends the removal early, and skips its open steps.
    pub(super) fn abandon(&mut self, why: Why) {
        let now = self.facts.now();
        // A removal that is still queued has no step yet to note the reason on.
        if matches!(self.state(), State::Queued | State::Held) {
            self.status.begin(Step::Drain, now);
        }
        for step in self.status.open_steps() {
            self.status.end_because(step, Outcome::Skipped, why, now);
        }
        self.finish();
    }

    /// `ending` makes CleanUp lead to Finished, and not to InstanceDeletion.
    fn finish(&mut self) {
        self.status.ending = true;
        self.clean_up();
    }

    fn clean_up(&mut self) {
        self.watchdog.forget_outage();
        self.blockers.clear();
        self.enter(State::CleanUp);
    }

    pub(super) fn enter(&mut self, state: State) {
        self.status.state = Some(state);
    }
}
