//! The states in which offramp's hook holds the Machine.
//!
//! offramp needs evidence to stay in charge. Whenever it has none, `failing_since` runs, and after
//! `--fallback-after` the hook comes off with no exclusion. There are two exceptions, in which Cluster API
//! would do no better: the Node is another instance's, or Cluster API cannot reach the cluster either.
//! The waits that a user has asked for are in `pace`.

use std::time::Duration;

use kube::ResourceExt;
use offramp::Blocker;
use offramp_kinds::capi::{self, DeletionStage, Machine};
use offramp_kinds::records::{Handover, Outcome, Reason, State, Step};
use offramp_kinds::{marks, time};

use super::{Removal, gate};
use crate::status_fields::extend_capped;

impl Removal {
    pub(super) fn advance_under_hook(&mut self) {
        if self.is_held() {
            return self.wait_as_asked(State::Held);
        }
        if let Some((reason, message)) = self.reason_not_to_drain() {
            self.hand_over(Outcome::Skipped, reason, message, Handover::default());
            return;
        }
        self.record_ignored_settings();
        if self.must_outwait_other_hooks() {
            self.stop_clocks_of_trouble();
            self.status.take_up(Step::OtherHooks, self.clock.now);
            return self.enter(State::OtherHooks);
        }
        if self.status.find(Step::OtherHooks).is_some() && !self.view.has_other_hooks() {
            self.status
                .end(Step::OtherHooks, Outcome::Done, self.clock.now);
        }
        if self.must_wait_its_turn() {
            return self.wait_as_asked(State::Queued);
        }
        if matches!(self.state(), State::Queued | State::Held) {
            self.enter(State::Pending);
        }
        self.advance_towards_drain();
        self.fall_back_if_due();
    }

    fn record_ignored_settings(&mut self) {
        let ignored = [
            marks::OVERRIDE_PDBS_AFTER,
            marks::LOAD_BALANCER_WAIT,
            marks::surge::TIMEOUT,
        ]
        .map(|it| self.invalid_setting(it));
        let problems = ignored
            .into_iter()
            .flatten()
            .chain(self.invalid_surge_setting())
            .map(|blocker| offramp::text::printable(&blocker.message));
        extend_capped(&mut self.status.ignored_settings, problems);
    }

    fn reason_not_to_drain(&self) -> Option<gate::Why> {
        let Some(machine) = self.view.machine() else {
            return Some((
                Reason::MachineVanished,
                "the Machine vanished before its drain ended",
            ));
        };
        if let Some(why) = gate::why_not_to_drain(&self.view, &self.status, machine, self.clock.now)
        {
            return Some(why);
        }
        if !marks::has_hook(machine) {
            return Some((
                Reason::NotHeld,
                "offramp's hook is not on the Machine, so Cluster API drains it",
            ));
        }
        None
    }

    /// Moves between Pending, OtherHooks and Checking. Either wait can also begin in mid-drain.
    fn advance_towards_drain(&mut self) {
        let now = self.clock.now;
        let Some(machine) = self.view.machine() else {
            return;
        };
        // A drain is due only if the Cluster has a control plane. If offramp cannot read that, Cluster API's stage
        // tells: it waits at the hook only if it would drain.
        let is_known_to_be_due = self.view.cluster.is_some()
            && (gate::has_control_plane(&self.view).is_some()
                || machine.deletion_stage() == DeletionStage::PreDrainHooks);

        if !is_known_to_be_due {
            self.enter(State::Pending);
        } else if self.view.has_other_hooks() {
            self.status.begin(Step::OtherHooks, now);
            self.enter(State::OtherHooks);
        } else if self.is_waiting_to_drain() {
            self.status.begin(Step::Drain, now);
            self.calls.has_tried = false;
            self.enter(State::Checking);
        }
    }

    fn is_waiting_to_drain(&self) -> bool {
        matches!(self.state(), State::Pending | State::OtherHooks)
    }

    fn fall_back_if_due(&mut self) {
        // Before the drain, and while the record fails, no call is made, so no evidence can come.
        if self.is_waiting_to_drain() || self.record.has_failed() {
            self.got_no_evidence(Duration::ZERO);
        }
        // With no calls, nobody knows whether the workload API is still unreachable.
        if self.is_waiting_to_drain() || self.record.is_failing() {
            self.status.unreachable_since = None;
        }
        // A fall-back would not help here. Cluster API finds a Node by name, so it would drain another instance's Node,
        // and it cannot drain a cluster that it cannot reach.
        if self.status.node_mismatch || self.is_cut_off() {
            self.status.failing_since = None;
            return;
        }
        // `failing_since` may have run while no orchestrator did, which says nothing about drain. So this process must
        // have tried and failed itself, and must not be waiting for a call's first answer.
        let has_had_its_chance = self.calls.has_tried && !self.calls.awaits_first_answer();
        if !has_had_its_chance || self.time_until_fall_back() != Some(Duration::ZERO) {
            return;
        }
        if self.queue_again_if_skip_is_stale() {
            return;
        }

        let (reason, what) = match self.state() {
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
        let lasted = time::brief(self.clock.since(&self.status.failing_since));
        let mut message = format!("{what} for {lasted}, so Cluster API goes on alone");
        if let Some(cause) = self.current_blockers().first() {
            message = format!("{message}: {}", cause.message);
        }
        self.hand_over(Outcome::FellBack, reason, &message, Handover::default());
    }

    /// For a wait that is no trouble of offramp's, and so counts towards neither a fall-back nor a skipped drain.
    pub(super) fn stop_clocks_of_trouble(&mut self) {
        self.status.failing_since = None;
        self.status.unreachable_since = None;
    }

    /// None while there is evidence, or if offramp never falls back.
    pub(super) fn time_until_fall_back(&self) -> Option<Duration> {
        self.status.failing_since.as_ref()?;
        let failing_for = self.clock.since(&self.status.failing_since);
        Some(self.settings.fallback_after?.saturating_sub(failing_for))
    }

    /// Neither offramp nor Cluster API can reach the workload API. Bad credentials never count as that.
    pub(super) fn is_cut_off(&self) -> bool {
        self.status.unreachable_since.is_some() && self.view.is_probe_failing()
    }

    /// Cut off for at least `--unreachable-cluster-timeout`.
    pub(super) fn is_cut_off_for_good(&self) -> bool {
        let cut_off_for = self.clock.since(&self.status.unreachable_since);
        self.is_cut_off()
            && self
                .settings
                .unreachable_cluster_timeout
                .is_some_and(|limit| cut_off_for >= limit)
    }

    /// Called when a try has just found the workload API unreachable.
    pub(super) fn skip_drain_if_cut_off(&mut self) {
        if !self.is_cut_off() {
            return;
        }
        // Cluster API alone would move on once the Machine's timeouts had passed, so offramp does too. The length of
        // the outage is compared with what is left of them, but does not use them up: if the workload API comes back,
        // the drain still has that time.
        let cut_off_for = self.clock.since(&self.status.unreachable_since);
        let pod_time_left = match self.status.outcome(Step::Drain) {
            Some(_) => Some(Duration::ZERO),
            None => self.drain_time_left(),
        };
        let volume_time_left =
            if self.status.outcome(Step::VolumeWait).is_some() || self.excludes_volume_wait() {
                Some(Duration::ZERO)
            } else {
                self.volume_time_left()
            };
        let outlasted_timeouts = pod_time_left
            .zip(volume_time_left)
            .is_some_and(|(pods, volumes)| cut_off_for >= pods + volumes);
        // A drain that was cut off midway has pods that still run, and their budgets may be what held them. So
        // `--unreachable-cluster-timeout` alone does not skip it.
        let is_midway =
            self.status.drain.is_some() && pod_time_left.is_none_or(|left| cut_off_for < left);

        let is_due = outlasted_timeouts || (self.is_cut_off_for_good() && !is_midway);
        if is_due && !self.queue_again_if_skip_is_stale() {
            let message = format!(
                "the Machine goes without it, because the workload API has been unreachable for {}",
                time::brief(cut_off_for)
            );
            let handover = Handover {
                drained: false,
                exclude_drain: true,
                exclude_volume_wait: true,
            };
            self.hand_over(
                Outcome::Skipped,
                Reason::ClusterUnreachable,
                &message,
                handover,
            );
        }
    }

    /// What is left of the Machine's drain timeout, or None if it has none.
    pub(super) fn drain_time_left(&self) -> Option<Duration> {
        Some(
            self.view
                .machine()
                .and_then(Machine::drain_timeout)?
                .saturating_sub(self.used.drain),
        )
    }

    pub(super) fn volume_time_left(&self) -> Option<Duration> {
        Some(
            self.view
                .machine()
                .and_then(Machine::volume_timeout)?
                .saturating_sub(self.used.volume_wait),
        )
    }

    pub(super) fn excludes_volume_wait(&self) -> bool {
        self.view.machine().is_some_and(|machine| {
            machine
                .annotations()
                .contains_key(capi::EXCLUDE_VOLUME_WAIT)
        })
    }

    /// None if the annotation is absent, zero or invalid.
    pub(super) fn duration_setting(&self, annotation: &str) -> Option<Duration> {
        let setting = self.read_duration(annotation).ok()?;
        setting.filter(|duration| !duration.is_zero())
    }

    pub(super) fn invalid_setting(&self, annotation: &str) -> Option<Blocker> {
        self.read_duration(annotation).err().map(|blocker| *blocker)
    }

    fn read_duration(&self, annotation: &str) -> Result<Option<Duration>, Box<Blocker>> {
        let cluster = self.view.cluster();
        if annotation == marks::OVERRIDE_PDBS_AFTER {
            return marks::hard_deadline(cluster, self.view.machine());
        }
        cluster.map_or(Ok(None), |cluster| marks::duration(cluster, annotation))
    }
}
