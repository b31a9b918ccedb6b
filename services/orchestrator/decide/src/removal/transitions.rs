//! From one state to the next, and what interrupts any state: a move, a pause, or losing the Machine
//! to somebody else.

use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::node::LONGEST_FLAP;
use offramp_kinds::records::{Outcome, Reason, RemovalStatus, State, Step};

use super::Removal;

impl Removal {
    /// Follows transitions until a state has to wait. No chain of them is longer than the list of states.
    pub(super) fn advance_state(&mut self) {
        self.remember_facts();
        if self.status.state.is_none() {
            self.status.state = Some(implied_state(&self.status, self.spec.mode));
        }
        for _ in State::ALL {
            let before = self.state();
            self.close_surges_that_no_longer_matter();
            self.follow_settling();
            self.advance_once();
            if self.state() == before {
                return;
            }
        }
    }

    fn advance_once(&mut self) {
        // clusterctl pauses the Cluster for a move, and never unpauses the copy that it leaves behind. A removal that
        // waited for that would never end, so a move does not count as a pause.
        let is_paused = self.view.is_paused() && !self.view.is_moving();
        match self.state() {
            State::Paused if is_paused => {}
            State::Paused => {
                self.status.state = self.status.resume_state.take().or(Some(State::Pending))
            }
            State::Finished if is_paused => {}
            State::Finished => self.clean_up_again_if_hooked(),
            _ if is_paused => self.pause(),
            _ => match self.reason_to_abandon() {
                Some(_) if self.is_restricted() => self.stand_by(),
                Some((reason, message)) => self.abandon(reason, &message),
                None => self.advance_current_state(),
            },
        }
    }

    /// Advances a removal that is neither paused nor to be abandoned.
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
            State::InstanceDeletion | State::NodeDeletion if self.view.has_hook() => {
                self.enter_clean_up()
            }
            State::InstanceDeletion => self.advance_instance_deletion(),
            State::NodeDeletion => self.advance_node_deletion(),
            State::Settling => self.finish_once_settled(),
            State::Observing => self.advance_observing(),
            State::Paused | State::Finished => {}
        }
    }

    pub(super) fn enter(&mut self, state: State) {
        self.status.state = Some(state);
    }

    /// Time spent paused counts towards nothing.
    fn pause(&mut self) {
        self.status.resume_state = Some(self.state());
        self.stop_clocks_of_trouble();
        self.enter(State::Paused);
    }

    /// Keeps the hook on through trouble, and does nothing else. The record stays open until the restriction or the
    /// hook has gone, so the removal carries on if the trouble passes.
    fn stand_by(&mut self) {
        match self.status.handover {
            Some(_) => self.stop_clocks_of_trouble(),
            None if self.is_held() => self.wait_as_asked(State::Held),
            None => self.wait_as_asked(State::Queued),
        }
    }

    fn reason_to_abandon(&self) -> Option<(Reason, String)> {
        if self.status.ending {
            return None;
        }
        if self.view.is_moving() {
            let message = "clusterctl is moving the Machine to another management cluster";
            return Some((Reason::Moved, message.to_owned()));
        }
        if let Some(trouble) = self.trouble() {
            return Some(trouble);
        }
        let cluster = self.view.cluster()?;
        let mode = match self.view.machine() {
            Some(machine) => marks::machine_mode(cluster, machine),
            None => marks::cluster_mode(cluster),
        };
        let is_released = match mode {
            None => true,
            Some(Mode::Observe) => self.spec.mode == Mode::Manage,
            Some(Mode::Manage) => false,
        };
        is_released.then(|| {
            (
                Reason::Released,
                "offramp no longer manages the Machine".to_owned(),
            )
        })
    }

    /// Why this orchestrator cannot see the removal through, although nobody has asked it to let go.
    pub(super) fn trouble(&self) -> Option<(Reason, String)> {
        let view = &self.view;
        let machine_error = view.machine.as_ref().and_then(|it| it.error.as_ref());
        let cluster_error = view.cluster.as_ref().and_then(|it| it.error.as_ref());
        if let Some(error) = machine_error.or(cluster_error) {
            let message = format!("the Machine or its Cluster cannot be decoded: {error}");
            return Some((Reason::Undecodable, message));
        }
        let message = "the Cluster no longer matches this orchestrator's selector";
        view.in_other_shard
            .then(|| (Reason::OtherShard, message.to_owned()))
    }

    /// Ends the removal early: its open steps are skipped with this reason, and it finishes through CleanUp.
    pub(super) fn abandon(&mut self, reason: Reason, message: &str) {
        // A removal that is still queued has no step yet to note the reason on.
        if matches!(self.state(), State::Queued | State::Held) {
            self.status.begin(Step::Drain, self.clock.now);
        }
        for step in self.status.open_steps() {
            self.status
                .end_because(step, Outcome::Skipped, reason, message, self.clock.now);
        }
        self.clean_up_and_finish();
    }

    /// Copies what the record must still know once the Machine is gone.
    fn remember_facts(&mut self) {
        if self.status.is_finished() {
            return;
        }
        self.record_requests();
        if let Some(machine) = self.view.machine() {
            remember_node(&mut self.status, machine);
            // Until the handover, drain's own view of the Node is the fresher one.
            let is_silent = machine.reports_node_unreachable();
            if let Some(is_silent) = is_silent.filter(|_| self.status.handover.is_some()) {
                let has_lasted = machine.node_not_ready_for(self.clock.now) >= LONGEST_FLAP;
                self.status.node_seen_dead =
                    is_silent && (has_lasted || self.status.node_seen_dead);
            }
        }
        // A Machine that is deleted while it provisions never gets its providerID copied over.
        if self.status.provider_id.is_empty()
            && let Some(id) = self
                .view
                .infrastructure
                .field("/spec/providerID")
                .and_then(|id| id.as_str())
        {
            id.clone_into(&mut self.status.provider_id);
        }
        // The instance counts as gone only if Cluster API has reported that on the Machine. An infrastructure object
        // that is merely missing may have had its finalizer stripped, with the instance still running, and a cache that
        // lags cannot tell in which order things happened.
        if self.view.infrastructure_reported_gone && self.spec.mode == Mode::Manage {
            self.status
                .instance_gone_time
                .get_or_insert(self.clock.stamp());
        }
    }
}

pub(super) fn remember_node(status: &mut RemovalStatus, machine: &Machine) {
    if let Some(node) = machine.node_name() {
        node.clone_into(&mut status.node);
    }
    if !machine.spec.provider_id.is_empty() {
        status.provider_id.clone_from(&machine.spec.provider_id);
    }
}

/// The state of a new record, or of one that version 0.1.0 wrote, which stored none.
fn implied_state(status: &RemovalStatus, mode: Mode) -> State {
    if status.is_finished() {
        State::Finished
    } else if mode == Mode::Observe {
        State::Observing
    } else if status.handover.is_some() {
        State::CleanUp
    } else if status.drain.is_none() {
        State::Pending
    } else if status.outcome(Step::Drain).is_none() {
        State::Draining
    } else {
        State::VolumeWait
    }
}
