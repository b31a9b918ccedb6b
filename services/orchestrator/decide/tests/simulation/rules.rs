//! The rules that every removal must keep, judged from the model's truth.
//!
//! Rules 1 to 6 are those of "Never worse than Cluster API alone" in docs/machines.md. Besides, no single sign gets
//! a running instance's pods and volumes freed, the Node of an instance that is known to live on is not deleted, and a
//! held Machine is not drained. No blocker says that waiting can help once its time has passed. `restrictions` has
//! the rules for what lets a Machine go.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use jiff::SignedDuration;
use offramp::BlockerReason;
use offramp_decide::node_drain::DrainCall;
use offramp_decide::removal::{Action, Call, Event};
use offramp_kinds::capi::{self, DeletionStage};
use offramp_kinds::marks::{self, Annotations};
use offramp_kinds::patience;
use offramp_kinds::records::{Outcome, Reason, RemovalStatus, State, Step, SurgeOutcome};

use crate::api::REFUSAL;
use crate::faults::Fault;
use crate::services::RunningCall;
use crate::simulation::Simulation;
use crate::world::seconds;

/// Beyond `--fallback-after`: one write that times out, and one pause before the next.
const TIME_TO_FALL_BACK: Duration = seconds(50);
/// The cache may lag by 40 s.
const PROBE_BELIEVED_FOR: Duration = seconds(45);
/// The removal cannot tell a forward jump of its clock that is shorter than this from time that has passed, so such a
/// jump may count as draining.
const SHORT_GAP: Duration = seconds(30);
/// Among what a run came to: a blocker outlasted its time.
pub const OVERDUE: &str = "an overdue blocker";
const BLOCKER_DUE: Duration = seconds(15);
const MAX_REQUESTS_A_MINUTE: usize = 120;

#[derive(Default)]
pub struct Judge {
    pub violation: Option<String>,
    /// The names of the states and reasons that the run came to.
    pub reached: BTreeSet<&'static str>,
    pub had_faults: bool,
    /// The longest that the Node has been other than Ready.
    pub longest_not_ready: Option<Duration>,
    pub has_clock_jumped: bool,
    pub was_moved: bool,
    /// When drain last worked, or an exception to rule 1 last applied.
    pub hook_justified: Duration,
    /// How long drain really worked on the pods, and on the volume.
    worked_on_pods: Duration,
    worked_on_volume: Duration,
    probe_last_failed: Option<Duration>,
    /// Cluster API has at some time got past its own drain and volume wait.
    check_has_passed: bool,
    unnamed_since: Option<Duration>,
    /// When the record last had a blocker.
    record_last_named: Option<Duration>,
    /// The task was told that the Node is Ready, with the Machine gone and no proof.
    knows_instance_lives: bool,
    was_refused: bool,
    /// Since when each blocker has said that waiting can help, in the same words.
    hopeful_since: BTreeMap<String, Duration>,
    forced: Vec<String>,
    requests: VecDeque<Duration>,
}

impl Judge {
    /// A task knows only what its record says.
    pub fn task_starts_over(&mut self) {
        self.knows_instance_lives = false;
        self.was_refused = false;
        self.unnamed_since = None;
        self.hopeful_since.clear();
    }

    /// A closed window has a known end. And a drain that works times its own blockers, which the model's does not.
    fn check_outlook(&mut self, status: &RemovalStatus, now: Duration) {
        let is_draining = matches!(
            status.state(),
            State::Draining | State::VolumeWait | State::LoadBalancerWait
        );
        let before = std::mem::take(&mut self.hopeful_since);
        for blocker in &status.blockers {
            let reason = BlockerReason::from_label(&blocker.reason);
            let is_trouble = matches!(
                reason,
                BlockerReason::ServiceFailing | BlockerReason::ApiUnreachable
            );
            let is_exempt = reason == BlockerReason::WindowClosed || (is_draining && !is_trouble);
            let Some(limit) = patience::of(reason).filter(|_| !is_exempt) else {
                continue;
            };
            if blocker.waiting_can_help {
                let words = format!(
                    "{} {}: {}",
                    blocker.reason, blocker.object.name, blocker.message
                );
                let since = before.get(&words).copied().unwrap_or(now);
                if now > since + limit + BLOCKER_DUE && !self.has_clock_jumped {
                    self.require(
                        false,
                        &format!("waiting is said to help past its time: {words}"),
                    );
                }
                self.hopeful_since.insert(words, since);
            } else if !limit.is_zero() && blocker.message.contains("nothing has changed") {
                self.reached.insert(OVERDUE);
            }
        }
    }

    pub fn drain_worked(&mut self, call: &RunningCall, now: Duration) {
        self.hook_justified = self.hook_justified.max(now);
        if call.had_pods {
            self.worked_on_pods += now - call.last_message;
        }
        self.worked_on_volume += now - call.last_message;
    }

    pub fn clock_jumped(&mut self, by: SignedDuration) {
        self.has_clock_jumped = true;
        if by.is_positive() && by.unsigned_abs() < SHORT_GAP {
            self.worked_on_pods += by.unsigned_abs();
            self.worked_on_volume += by.unsigned_abs();
        }
        // The time across a jump cannot be measured, so one tick of it is lost.
        self.unnamed_since = self.unnamed_since.map(|since| since + seconds(5));
        self.hook_justified += seconds(5);
    }

    pub fn require(&mut self, holds: bool, violation: &str) {
        if !holds {
            self.violation.get_or_insert_with(|| violation.to_owned());
        }
    }
}

impl Simulation {
    /// Rule 1: the hook stays only while drain works. Called before each happening, so it judges the state that has
    /// held since the last one.
    pub fn check_as_time_passes(&mut self) {
        let now = self.time;
        self.judge.longest_not_ready = self.judge.longest_not_ready.max(self.node_not_ready_for());
        self.judge.was_moved |= self.is_active(Fault::Move);
        let cluster = self.world.cluster.as_ref();
        let is_probe_failing = cluster.is_some_and(|cluster| cluster.is_probe_failing());
        if is_probe_failing {
            self.judge.probe_last_failed = Some(now);
        }
        let stage = self
            .world
            .machine
            .as_ref()
            .map(|machine| machine.deletion_stage());
        self.judge.check_has_passed |= stage > Some(DeletionStage::VolumeDetach);
        if self
            .world
            .stored_status()
            .is_some_and(|status| !status.blockers.is_empty())
        {
            self.judge.record_last_named = Some(now);
        }
        let is_excepted = cluster.is_some_and(|cluster| cluster.spec.paused)
            || self.is_active(Fault::Hold)
            || self.may_lack_turn()
            || self.world.is_other_node
            || is_probe_failing;
        let cannot_act = self.orchestrator.process_id().is_none()
            || self.has_write_fault(Fault::MachineWrites).is_some()
            || self.orchestrator.cache_catches_up > now + seconds(1)
            || self.is_active(Fault::OtherShard);
        if !self.world.has_hook() || is_excepted || cannot_act {
            self.judge.hook_justified = now;
        }
        let limit = self.world.settings.fallback_after.unwrap() + TIME_TO_FALL_BACK;
        let is_justified = now <= self.judge.hook_justified + limit;
        self.judge.require(
            is_justified,
            "rule 1: the hook stays with no evidence that drain works",
        );
    }

    /// Under a limit, a removal that cannot read its record cannot know whether it has a slot.
    fn may_lack_turn(&self) -> bool {
        let has_begun = self
            .world
            .stored_status()
            .is_some_and(|it| it.drain.is_some());
        let is_queued = self.is_active(Fault::SlotsTaken) && !has_begun;
        let cannot_know = self.has_write_fault(Fault::RecordWrites).is_some();
        let must_stand_by = self.is_active(Fault::OtherHook) || self.is_active(Fault::Undecodable);
        let is_closed = self.is_active(Fault::WindowClosed) || self.is_active(Fault::WindowHasTypo);
        (is_closed && !has_begun)
            || ((self.world.moved_pods_take.is_some() || is_closed) && cannot_know)
            || (self.world.moved_pods_take.is_some()
                && (is_queued || (must_stand_by && !has_begun)))
    }

    /// Rule 2: Cluster API is made to skip a step only on evidence.
    pub fn check_patch(&mut self, changes: &Annotations) {
        let world = &self.world;
        let judge = &self.judge;
        let cluster_api_agrees = judge
            .probe_last_failed
            .is_some_and(|failed| self.time <= failed + PROBE_BELIEVED_FOR);
        let may_skip_both = cluster_api_agrees || judge.check_has_passed || !world.has_node;
        let may_skip_drain = world.pods.is_empty()
            || world
                .drain_timeout
                .is_some_and(|limit| judge.worked_on_pods >= limit);
        let may_skip_volumes = !world.is_volume_attached(self.time)
            || world
                .volume_timeout
                .is_some_and(|limit| judge.worked_on_volume >= limit);
        for (key, _) in changes.iter().filter(|(_, value)| value.is_some()) {
            let (is_allowed, violation) = match *key {
                capi::EXCLUDE_DRAIN => (
                    may_skip_both || may_skip_drain,
                    "rule 2: the drain is excluded with no evidence",
                ),
                capi::EXCLUDE_VOLUME_WAIT => (
                    may_skip_both || may_skip_volumes,
                    "rule 2: the volume wait is excluded with no evidence",
                ),
                _ => (false, "a deleting Machine is given a hook"),
            };
            self.judge.require(is_allowed, violation);
        }
    }

    /// Rule 2: only time spent draining uses up a hard deadline. Rule 5: a pod is on the record before it is forced.
    pub fn check_forced_pod(&mut self, pod: &str, call: &RunningCall) {
        let worked = self.judge.worked_on_pods + (self.time - call.last_message);
        let is_due = self
            .world
            .hard_deadline
            .is_some_and(|allowance| worked >= allowance);
        self.judge.require(
            is_due,
            "rule 2: a hard deadline was used up by time not spent draining",
        );
        let is_recorded = self
            .world
            .stored_status()
            .is_some_and(|status| status.forced.iter().any(|it| it.pod.name == pod));
        self.judge.require(
            is_recorded,
            "rule 5: a pod is forced that is not on the record",
        );
        self.judge.forced.push(pod.to_owned());
    }

    /// Rule 3: a finished record leaves no hook and no isolated pod. Rule 5: a forced pod stays on the record.
    pub fn check_saved_record(&mut self) {
        let status = self.world.stored_status().unwrap();
        let leaves_hook = status.is_finished() && self.world.has_hook();
        self.judge
            .require(!leaves_hook, "rule 3: a finished record leaves the hook");
        let leaves_pod = status.is_finished() && self.world.has_isolated_pod();
        self.judge.require(
            !leaves_pod,
            "rule 3: a finished record leaves an isolated pod",
        );
        self.judge.reached.extend(
            status
                .surged
                .iter()
                .filter_map(|it| SurgeOutcome::from_name(&it.outcome))
                .map(SurgeOutcome::name),
        );
        let is_listed = |pod: &String| status.forced.iter().any(|it| it.pod.name == *pod);
        let keeps_forced = self.judge.forced.iter().all(is_listed);
        self.judge
            .require(keeps_forced, "rule 5: a forced pod has left the record");
        let reasons = status
            .steps
            .iter()
            .filter_map(|step| Reason::from_name(&step.reason));
        self.judge.reached.extend(reasons.map(Reason::name));
    }

    pub fn check_node_deletion(&mut self) {
        let is_known_to_run = self.is_instance_running() && self.judge.knows_instance_lives;
        self.judge.require(
            !is_known_to_run,
            "the Node of an instance that is known to live on is deleted",
        );
    }

    /// Only two false signs together may free a running instance: a stripped finalizer, and a Node that was dead.
    pub fn check_freeing(&mut self) {
        let has_both_signs =
            self.world.instance_stopped.is_some() && self.judge.longest_not_ready.is_some();
        self.judge.require(
            !self.is_instance_running() || has_both_signs,
            "the pods and volumes of a running instance are freed",
        );
    }

    pub fn before_step(&mut self, event: &Event) {
        let says_ready = match event {
            Event::PreviewAnswered(Ok(preview)) => preview.node_ready,
            Event::DeleteNodeAnswered(Ok(answer)) => answer
                .blockers
                .iter()
                .any(|it| it.reason() == BlockerReason::NodeStillReady),
            Event::RecordOpened(Ok(opened)) if opened.newer_status.is_some() => {
                self.judge.knows_instance_lives = false;
                false
            }
            Event::MachinePatched(Err(error)) => {
                self.judge.was_refused = error.is_refusal;
                false
            }
            _ => false,
        };
        let has_proof = self
            .orchestrator
            .removal()
            .unwrap()
            .status()
            .instance_gone_time
            .is_some();
        self.judge.knows_instance_lives |=
            says_ready && self.orchestrator.cache.machine.is_none() && !has_proof;
    }

    /// Rule 1: no fall-back without cause. Rule 4: whatever holds a removal is named. Rule 6: a refused patch is
    /// quoted, and requests back off.
    pub fn check_step(&mut self, actions: &[Action]) {
        let now = self.time;
        let judge = &mut self.judge;
        let removal = self.orchestrator.removal().unwrap();
        let status = removal.status();
        judge.reached.insert(removal.state().name());
        judge.check_outlook(status, now);

        if status.outcome(Step::Drain) == Some(Outcome::FellBack) {
            judge.require(
                judge.had_faults,
                "rule 1: it falls back although nothing is wrong",
            );
            judge.require(
                !status.node_mismatch,
                "rule 1: Cluster API is left to drain another instance's Node",
            );
        }

        judge.require(
            judge
                .unnamed_since
                .is_none_or(|since| now <= since + BLOCKER_DUE),
            "rule 4: it has waited for 15 s with no blocker",
        );
        if status.blockers.is_empty() && !status.is_finished() {
            judge.unnamed_since.get_or_insert(now);
        } else {
            judge.unnamed_since = None;
        }

        let is_hooked = self
            .orchestrator
            .cache
            .machine
            .as_ref()
            .is_some_and(|machine| marks::has_hook(machine));
        let cached = self.orchestrator.cache.machine.as_ref();
        let is_held = is_hooked && cached.is_some_and(|machine| marks::pace::is_held(machine));
        let drains =
            |action: &Action| matches!(action, Action::Call(Call::Drain(DrainCall::Stream { .. })));
        judge.require(
            !(is_held && actions.iter().any(drains)),
            "a held Machine is drained",
        );
        if judge.was_refused && is_hooked && removal.state() == State::CleanUp {
            let is_quoted = status
                .blockers
                .iter()
                .any(|blocker| blocker.message.contains(REFUSAL));
            judge.require(is_quoted, "rule 6: a refused patch is not named");
        }
        for action in actions {
            if !matches!(
                action,
                Action::Report | Action::WakeIn(_) | Action::CancelCall | Action::Stop
            ) {
                judge.requests.push_back(now);
            }
        }
        judge.requests.retain(|sent| *sent + seconds(60) >= now);
        let is_modest = judge.requests.len() <= MAX_REQUESTS_A_MINUTE;
        judge.require(is_modest, "rule 6: one removal floods the API or a service");
    }

    /// The faults stopped long ago.
    pub fn check_at_end(&mut self) {
        let is_blocked = self.world.is_blocked_for_good();
        self.judge.require(
            self.world.machine.is_none() || is_blocked,
            "the Machine never goes",
        );
        self.judge.require(
            self.world.has_hook() || !self.world.has_isolated_pod(),
            "rule 3: a pod stays isolated although offramp has stopped draining",
        );
        match self.world.stored_status() {
            Some(status) if status.is_finished() => {}
            Some(status) => {
                let is_braked = !self.are_moved_pods_ready()
                    && status.settling_since.is_some()
                    && status.needs_person();
                self.judge
                    .require(is_blocked || is_braked, "the removal never ends");
                // The run may have stopped just between two waits.
                let is_named = self
                    .judge
                    .record_last_named
                    .is_some_and(|named| self.time <= named + BLOCKER_DUE);
                self.judge
                    .require(is_named, "rule 4: the record names no blocker");
            }
            None => self
                .judge
                .require(!self.world.has_hook(), "a Machine is held with no record"),
        }
    }
}
