//! Which call each state wants, and which parts hear its answer.
//!
//! The Node's drain makes its own calls. The removal adds the previews, its hold on the Node, the look at load
//! balancers, and the Node's deletion.

use std::time::Duration;

use offramp::drain::v1::{
    DrainHealth, DrainOptions, DrainResponse, DrainStage, HoldStage, PreviewDrainRequest,
    PreviewDrainResponse, SurgeMode,
};
use offramp::infra_teardown::v1::ListInstanceTargetsResponse;
use offramp::node_deletion::v1::DeleteNodeResponse;
use offramp::{ErrorReason, Failure};
use offramp_kinds::node::LONGEST_FLAP;
use offramp_kinds::records::{Handover, Outcome, Reason, State, Step};
use offramp_kinds::{capi, patience, time};

use super::instance::{self, NodeRemains};
use super::{
    Action, Call, Removal, cover, exclusions, gate, ledger, node_mark, place, stored, targets,
    terms, timeline,
};
use crate::caller::PAUSE_AFTER_FAILURE;
use crate::node_drain::{Answer, Finding, Goal, Sign};

const PAUSE_WHILE_WATCHING: Duration = Duration::from_secs(15);
/// infra-teardown shares its readings, so this adds no call to AWS.
const PAUSE_BETWEEN_TARGET_LISTS: Duration = Duration::from_secs(2);
const PAUSE_BEFORE_RETRYING_NODE: Duration = Duration::from_secs(10);

/// All but the last four are previews.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// To see whether the Node may skip the queue.
    PreviewWhileQueued,
    /// To see that the Node is the Machine's before any pod is touched.
    CheckNode,
    /// To record what holds Cluster API's own drain.
    ObserveDrain,
    /// The same after a handover, when only the blockers are of use.
    ExplainDrain,
    /// To see whether the workload API is as unreachable as Cluster API says.
    CheckWorkloadApi,
    /// To see which pods go with the instance.
    LastLook,
    /// To see whether the Node of a Machine that vanished still reports.
    CheckOrphanedNode,
    CheckCover,
    MarkNode(HoldStage),
    ListTargets,
    DeleteNode,
}

impl Removal {
    /// What the drain is to do, or the removal's own call. Only one of them calls at a time.
    fn wanted_call(&self) -> (Goal, Option<Purpose>) {
        let Self { facts, status, .. } = self;
        let own = |purpose| (Goal::Rest, Some(purpose));
        let (has_machine, is_surging) = (facts.view.machine.is_some(), self.drain.is_surging());
        match status.state() {
            _ if status.ahead => self.wanted_call_ahead(),
            State::Queued if gate::trouble(&facts.view).is_none() => {
                own(match self.node_mark.wants_to_steer(status) {
                    true => Purpose::MarkNode(HoldStage::Waiting),
                    false => Purpose::PreviewWhileQueued,
                })
            }
            State::Checking => own(Purpose::CheckNode),
            _ if targets::is_under_way(status) => own(Purpose::ListTargets),
            State::Draining | State::VolumeWait | State::LoadBalancerWait => {
                (Goal::Drain(terms::of(&facts.view, status).into()), None)
            }
            State::Held | State::OtherHooks if gate::trouble(&facts.view).is_none() => {
                (Goal::Suspend, None)
            }
            State::CleanUp
                if status.ending
                    && !is_surging
                    && self.node_mark.wants_to_stop_steering(facts, status) =>
            {
                own(Purpose::MarkNode(HoldStage::Unspecified))
            }
            State::CleanUp => (Goal::EndSurges, None),
            State::InstanceDeletion if has_machine => {
                if is_surging {
                    (Goal::EndSurges, None)
                } else if self.instance.wants_last_look(facts, status) {
                    own(Purpose::LastLook)
                } else if exclusions::is_check_of_drain_stuck(facts, status) {
                    own(Purpose::CheckWorkloadApi)
                } else if gate::watches_cluster_api(facts, status) {
                    own(Purpose::ExplainDrain)
                } else {
                    (Goal::Settle, None)
                }
            }
            State::InstanceDeletion if !status.provider_id.is_empty() => {
                own(Purpose::CheckOrphanedNode)
            }
            State::NodeDeletion if status.outcome(Step::NodeDeletion).is_none() => {
                own(Purpose::DeleteNode)
            }
            State::NodeDeletion | State::Settling => (Goal::Settle, None),
            State::Observing if gate::watches_cluster_api(facts, status) => {
                own(Purpose::ObserveDrain)
            }
            _ => (Goal::Rest, None),
        }
    }

    /// Cancels and starts calls. Returns whether one waits for the record to be saved.
    pub(super) fn call(&mut self, actions: &mut Vec<Action>) -> bool {
        let (goal, purpose) = self.wanted_call();
        let Self { facts, status, .. } = self;
        let (drains, is_saved) = (matches!(goal, Goal::Drain(_)), self.record.is_saved(status));
        self.drain.set_target(facts.target(status));
        let decision = self.drain.step(goal, is_saved, &facts.clock);
        if self.caller.cancel_unless(purpose.as_ref()).is_some() || decision.cancel {
            actions.push(Action::CancelCall);
        }
        // Terms that keep changing would cancel every call, and no answer would ever come. So such a cancellation
        // starts the clock for the fall-back.
        if decision.cancel && drains && !status.ahead {
            self.watchdog.got_no_evidence(Duration::ZERO, facts.now());
            self.watchdog.store(status);
        }
        actions.extend(decision.call.map(Call::Drain).map(Action::Call));

        let Some(purpose) = purpose.filter(|it| self.caller.is_due(it, &facts.clock)) else {
            return decision.awaits_save;
        };
        let call = match purpose {
            Purpose::DeleteNode | Purpose::MarkNode(HoldStage::Draining) if !is_saved => {
                return true;
            }
            Purpose::CheckNode if facts.clock.uptime() < self.place.start_due(status) => {
                return false;
            }
            Purpose::MarkNode(HoldStage::Waiting) if !self.record.is_in_order() => return false,
            Purpose::CheckCover => cover::call(facts),
            Purpose::MarkNode(stage) => node_mark::call(stage, facts, status),
            Purpose::DeleteNode => self.instance.delete_node_call(facts, status),
            Purpose::ListTargets => targets::call(facts, status),
            _ if !self.record.is_in_order() => return false,
            _ => self.preview_call(purpose),
        };
        self.caller.start(purpose, &self.facts.clock);
        actions.push(Action::Call(call));
        false
    }

    fn preview_call(&self, purpose: Purpose) -> Call {
        // No drain of offramp's follows from any other preview.
        let without_surge = purpose != Purpose::CheckNode;
        let surge = if without_surge {
            SurgeMode::Never.into()
        } else {
            terms::of(&self.facts.view, &self.status).options.surge
        };
        Call::Preview(Box::new(PreviewDrainRequest {
            target: Some(self.facts.target(&self.status)),
            options: Some(DrainOptions {
                surge,
                ..capi::drain_options()
            }),
            server_dry_run: false,
            target_from_machine: true,
            without_surge,
            skip_forecast: true,
        }))
    }

    pub(super) fn preview_answered(&mut self, result: Result<PreviewDrainResponse, Failure>) {
        let Some((purpose, took)) = self.caller.finish(&self.facts.clock) else {
            return;
        };
        let pause = match purpose {
            Purpose::PreviewWhileQueued => self
                .place
                .previewed_while_queued(&result, &self.facts.view.turn),
            Purpose::ObserveDrain | Purpose::ExplainDrain | Purpose::CheckOrphanedNode => {
                PAUSE_WHILE_WATCHING
            }
            _ => PAUSE_AFTER_FAILURE,
        };
        self.caller.pause(pause, &self.facts.clock);
        match (purpose, result) {
            (Purpose::PreviewWhileQueued, Ok(preview)) => {
                self.node_mark.node_was_read(preview.api_reached);
                if let Some(left) = place::node_fails_in(&preview).filter(|it| !it.is_zero()) {
                    let longest = left + Duration::from_secs(1);
                    self.caller.end_pause_within(longest, &self.facts.clock);
                }
            }
            (Purpose::CheckNode, Ok(preview)) => self.node_checked(preview, took),
            (Purpose::CheckNode, Err(failure)) => self.call_failed(&failure, took),
            (Purpose::ObserveDrain, Ok(preview)) => self.record_preview(preview),
            (Purpose::ObserveDrain, Err(failure)) => {
                self.blockers.set_failure(&failure, &self.facts)
            }
            (Purpose::ExplainDrain, result) => {
                let preview = result.unwrap_or_default();
                self.blockers.set(preview.blockers, preview.blocker_count);
            }
            (Purpose::CheckWorkloadApi, Ok(preview)) if !preview.api_reached => {
                self.check_of_drain_is_cut_off()
            }
            (Purpose::CheckWorkloadApi, _) => self.watchdog.forget_outage(),
            (Purpose::LastLook, result) => {
                self.instance.had_last_look();
                let pods = result.unwrap_or_default().pods;
                self.ledger.doomed(&mut self.status, &pods);
            }
            (Purpose::CheckOrphanedNode, Ok(it)) if it.api_reached && !it.node_unreachable => {
                self.leave_living_node()
            }
            _ => {}
        }
    }

    fn node_checked(&mut self, preview: PreviewDrainResponse, took: Duration) {
        if !preview.api_reached {
            self.record_preview(preview);
            return self.found_unreachable(took);
        }
        // A drain ahead has given up its slot, and has left pods, or somebody has let them back.
        if self.drain.moved_pods().has_settled() && place::has_pods_to_disturb(&preview) {
            self.drain.start_over();
            self.node_mark.forget();
            stored::store_drain(&self.drain, &mut self.status);
        }
        self.watchdog.got_evidence();
        self.caller.pause(Duration::ZERO, &self.facts.clock);
        // The queue is checked once more before the drain begins: a Node that skipped it may be Ready again, and the
        // drain window may have closed during the call.
        self.place.previewed(&preview);
        if self.place.must_wait_its_turn(&self.facts, &self.status) {
            return self.wait_as_asked(State::Queued);
        }
        let is_node_ready = preview.node_ready;
        self.record_preview(preview);
        self.blockers.add_commands(&self.facts);
        let pods = stored::pods_to_move(&self.status);
        self.drain.begin(pods, is_node_ready, &self.facts.clock);
        self.enter(State::Draining);
    }

    fn record_preview(&mut self, preview: PreviewDrainResponse) {
        self.blockers.set(preview.blockers, preview.blocker_count);
        if preview.api_reached {
            let status = &mut self.status;
            status.node = preview.node;
            status.node_checked_time.get_or_insert(self.facts.stamp());
            let silence = preview.not_ready_for.and_then(time::duration_from_proto);
            status.node_seen_dead = preview.node_unreachable && silence >= Some(LONGEST_FLAP);
            self.ledger.planned(status, &preview.pods);
        }
    }

    fn check_of_drain_is_cut_off(&mut self) {
        self.watchdog.found_unreachable(self.facts.now());
        if self.watchdog.is_cut_off_for_good(&self.facts) {
            let reason = Some(Reason::ClusterUnreachable);
            let message = "the drain had finished, and Cluster API cannot check it because the workload API is unreachable";
            self.status.note(Step::InstanceDeletion, reason, message);
            exclusions::add_for_finished_drain(&mut self.status);
        }
    }

    pub(super) fn node_marked(&mut self, result: Result<(), Failure>) {
        let Some((Purpose::MarkNode(stage), _)) = self.caller.finish(&self.facts.clock) else {
            return;
        };
        let failure = self.node_mark.answered(stage, result);
        if self.status.ahead {
            self.blockers.clear();
            if let Some(failure) = failure {
                self.blockers.set_failure(&failure, &self.facts);
                self.caller.pause(PAUSE_AFTER_FAILURE, &self.facts.clock);
            }
        }
    }

    pub(super) fn drain_answered(&mut self, answer: Answer) {
        let Some(finding) = self.drain.hear(&answer, &self.facts.clock) else {
            return;
        };
        if let Answer::Progress(progress) = &answer {
            self.record_progress(progress, &finding);
        }
        if self.status.ahead {
            self.drain_ahead_answered(&answer, &finding);
        }
        match answer {
            Answer::Progress(_) if self.status.ahead => {}
            Answer::Progress(progress) => self.drain_progressed(&progress, &finding),
            Answer::Ended(Ok(())) => self.follow_sign(&finding),
            Answer::Ended(Err(failure)) => self.call_failed(&failure, finding.took),
            Answer::SurgesEnded(Ok(answer)) => {
                self.ledger.surged(&mut self.status, &answer.surges);
                self.blockers.set(answer.blockers, answer.blocker_count);
            }
            Answer::SurgesEnded(Err(failure)) if self.drain.is_surging() => {
                self.blockers.set_failure(&failure, &self.facts)
            }
            Answer::SurgesEnded(Err(_)) => self.blockers.clear(),
            Answer::MovedPodsChecked(_) => {}
        }
    }

    fn record_progress(&mut self, progress: &DrainResponse, finding: &Finding) {
        let Self {
            facts,
            status,
            ledger,
            blockers,
            ..
        } = self;
        ledger.progressed(status, progress);
        if !self.drain.is_surging() {
            ledger::close_surges(status, &progress.pods_left);
        }
        if progress.api_reached && progress.health() != DrainHealth::Failing {
            blockers.set_timed(progress.blockers.clone(), progress.blocker_count);
        } else {
            blockers.set(progress.blockers.clone(), progress.blocker_count);
        }
        blockers.add_commands(facts);
        if progress.api_reached {
            self.watchdog.forget_outage();
            if progress.stage() != DrainStage::Unspecified {
                status.node_seen_dead = progress.node_unreachable;
            }
        }
        if finding.stage > Some(DrainStage::Evicting) {
            ledger.left(status, &progress.pods_left);
            ledger.left(status, &progress.volumes_left);
        }
    }

    fn drain_progressed(&mut self, progress: &DrainResponse, finding: &Finding) {
        if let Some(stage) = finding.stage
            && let Some(handover) =
                timeline::follow_drain(&self.facts, &mut self.status, progress, stage)
        {
            self.hand_over(handover);
        }
        self.follow_sign(finding);
    }

    fn follow_sign(&mut self, finding: &Finding) {
        let now = self.facts.now();
        match finding.sign {
            Sign::Working => self.watchdog.got_evidence(),
            Sign::Undecided => {}
            Sign::NotWorking => self.watchdog.got_no_evidence(finding.took, now),
            Sign::Unreachable => self.found_unreachable(finding.took),
        }
    }

    fn found_unreachable(&mut self, took: Duration) {
        if self.status.ahead {
            return;
        }
        let Self {
            facts,
            status,
            watchdog,
            ..
        } = self;
        watchdog.found_unreachable(facts.now());
        if !watchdog.is_cut_off(facts) {
            watchdog.got_no_evidence(took, facts.now());
        }
        let used = stored::time_used(&self.drain);
        if let Some(outage) = watchdog.outage_that_skips_drain(facts, status, used)
            && !self.queue_again_if_skip_is_stale()
        {
            let outage = time::brief(outage);
            let message = format!(
                "the Machine goes without it, because the workload API has been unreachable for {outage}"
            );
            let handover = Handover {
                exclude_drain: true,
                exclude_volume_wait: true,
                due_to_trouble: true,
                ..Handover::default()
            };
            let why = (Reason::ClusterUnreachable, message.as_str());
            self.end_drain(Outcome::Skipped, why, handover);
        }
    }

    fn call_failed(&mut self, failure: &Failure, took: Duration) {
        let Self {
            facts,
            status,
            watchdog,
            ..
        } = self;
        self.blockers.set_failure(failure, facts);
        // A failed call does not show whether the workload API is reachable.
        watchdog.forget_outage();
        match failure.reason {
            _ if status.ahead => {}
            ErrorReason::NodeNotFound => {
                watchdog.got_evidence();
                // If the Machine has no Node name yet, its Node may still register, so the Node does not count as
                // checked.
                status.node_checked_time = (!status.node.is_empty()).then(|| facts.stamp());
                let handover = Handover {
                    drained: true,
                    ..Handover::default()
                };
                let why = (Reason::NodeNotFound, failure.message.as_str());
                self.end_drain(Outcome::Skipped, why, handover);
            }
            ErrorReason::TargetMismatch => {
                watchdog.found_other_node();
                status.node_checked_time = None;
            }
            _ => watchdog.got_no_evidence(took, facts.now()),
        }
    }

    pub(super) fn targets_listed(&mut self, result: Result<ListInstanceTargetsResponse, Failure>) {
        if self.caller.finish(&self.facts.clock).is_some() {
            self.caller
                .pause(PAUSE_BETWEEN_TARGET_LISTS, &self.facts.clock);
            self.blockers
                .set(targets::answered(result, &self.facts, &mut self.status), 0);
        }
    }

    pub(super) fn delete_node_answered(&mut self, result: Result<DeleteNodeResponse, Failure>) {
        let Self {
            facts,
            status,
            instance,
            ..
        } = self;
        if self.caller.finish(&facts.clock).is_none() {
            return;
        }
        match instance.delete_node_answered(result, facts, status, &mut self.ledger) {
            None => {}
            Some(NodeRemains::InstanceLives) => self.leave_living_node(),
            Some(NodeRemains::Blocked(blockers)) => {
                let cause = blockers.first().map_or("", |blocker| &blocker.message);
                let message = format!("the Node is left behind, and is tried again: {cause}");
                status.note(Step::NodeDeletion, Some(Reason::NodeLeftBehind), &message);
                // A Node that is still Ready has been so since long before its instance went.
                let date = |it| patience::not_before(it, status.started(Step::NodeDeletion));
                self.blockers
                    .set(blockers.into_iter().map(date).collect(), 0);
                self.caller.pause(PAUSE_BEFORE_RETRYING_NODE, &facts.clock);
            }
        }
    }

    /// With the Machine gone and no proof, a Node that still reports means that somebody kept the instance.
    fn leave_living_node(&mut self) {
        instance::end_without_proof(&self.facts, &mut self.status);
        self.status.begin(Step::NodeDeletion, self.facts.now());
        let message = "the Machine vanished and its kubelet still reports, so the Node stays; kubectl offramp orphans lists it";
        self.abandon((Reason::InstanceAlive, message));
    }
}
