//! Drain and node-deletion, as their protos describe them.

use std::time::Duration;

use jiff::Timestamp;
use offramp::drain::v1::{
    CheckMovedPodsRequest, CheckMovedPodsResponse, Checkpoint, DrainHealth, DrainRequest,
    DrainResponse, DrainStage, DrainTarget, EndSurgesResponse, PlannedPod, PodAction,
    PreviewDrainResponse, RemovalMethod, RemovedPod, StageStart,
};
use offramp::node_deletion::v1::{DeleteNodeRequest, DeleteNodeResponse, NodeOutcome};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_decide::node_drain::{Answer, DrainCall};
use offramp_decide::removal::{Call, Event};
use offramp_kinds::time;

use crate::faults::Fault;
use crate::simulation::{Happening, Simulation};
use crate::world::{NODE, seconds};

const POLL: Duration = seconds(1);
const HEARTBEAT: Duration = seconds(5);
/// A stream ends after this long without a view.
const LONGEST_OUTAGE: Duration = seconds(10);
/// The client gives up on a stream after this long without a message.
const LONGEST_SILENCE: Duration = seconds(20);

pub struct RunningCall {
    id: u64,
    call: Call,
    started: Duration,
    /// The start, until there is a message.
    pub last_message: Duration,
    sent: Option<DrainResponse>,
    last_view: Duration,
    last_worked: Duration,
    /// The stage in which it was working at its last poll. Only such time is added to the checkpoint.
    working_on: Option<DrainStage>,
    /// The services' clock agrees with the orchestrator's when the call begins, and does not jump.
    clock_at_start: Timestamp,
    answer_by: Duration,
    /// What drain has to say so far.
    progress: DrainResponse,
    /// As of the last message.
    pub had_pods: bool,
}

impl Simulation {
    pub fn start_call(&mut self, call: Call) {
        let deadline = call.deadline();
        let id = self.new_id();
        let running = RunningCall {
            id,
            call,
            started: self.time,
            last_message: self.time,
            sent: None,
            last_view: self.time,
            last_worked: self.time,
            working_on: None,
            clock_at_start: self.clock(),
            answer_by: self.time + deadline - (deadline / 4).min(seconds(1)),
            progress: DrainResponse::default(),
            had_pods: !self.world.pods.is_empty(),
        };
        let replaced = self
            .orchestrator
            .task
            .as_mut()
            .unwrap()
            .call
            .replace(running);
        assert!(replaced.is_none(), "two calls at once");
        let delay = self.between(5, 200);
        self.after(delay, Happening::ServiceWorks { call: id });
    }

    pub fn serve_call(&mut self, id: u64) {
        let task = self.orchestrator.task.as_mut();
        let Some(mut running) = task.and_then(|task| task.call.take_if(|call| call.id == id))
        else {
            return;
        };
        let events = self.work(&mut running);
        if running.answer_by > self.time {
            self.after(
                POLL.min(running.answer_by - self.time),
                Happening::ServiceWorks { call: id },
            );
        }
        self.orchestrator.task.as_mut().unwrap().call = Some(running);
        for event in events {
            // The step before may have cancelled the call, or the orchestrator may have been killed.
            let Some(task) = self
                .orchestrator
                .task
                .as_mut()
                .filter(|task| task.call.as_ref().is_some_and(|call| call.id == id))
            else {
                return;
            };
            if !matches!(event, Event::DrainAnswered(Answer::Progress(_))) {
                task.call = None;
            }
            self.feed(event);
        }
    }

    /// Any event but a drain's progress ends the call.
    fn work(&mut self, running: &mut RunningCall) -> Vec<Event> {
        let is_due = self.time >= running.answer_by;
        let failed = |running: &RunningCall, message: &str| {
            let failure = Failure::new(ErrorReason::Unspecified, message);
            vec![match running.call {
                Call::Preview(_) => Event::PreviewAnswered(Err(failure)),
                Call::Drain(DrainCall::Stream { .. }) => {
                    Event::DrainAnswered(Answer::Ended(Err(failure)))
                }
                Call::Drain(DrainCall::EndSurges(_)) => {
                    Event::DrainAnswered(Answer::SurgesEnded(Err(failure)))
                }
                Call::Drain(DrainCall::CheckMovedPods(_)) => {
                    Event::DrainAnswered(Answer::MovedPodsChecked(Err(failure)))
                }
                Call::ListNodes(_) => Event::NodesListed(Err(failure)),
                Call::MarkNode(_) => Event::NodeMarked(Err(failure)),
                Call::ListTargets(_) => Event::TargetsListed(Err(failure)),
                Call::DeleteNode { .. } => Event::DeleteNodeAnswered(Err(failure)),
            }]
        };
        let is_cut_off =
            self.is_active(Fault::OnlyOfframpCutOff) || self.is_active(Fault::BothCutOff);
        let is_stream = matches!(running.call, Call::Drain(DrainCall::Stream { .. }));
        if is_stream
            && (is_cut_off
                || self.is_active(Fault::ServicesSlow)
                || self.is_active(Fault::DrainSaysNothing))
        {
            running.working_on = None;
        }
        if self.is_active(Fault::ServicesDown) {
            return failed(running, "connection refused");
        }
        if self.is_active(Fault::ServicesSlow) {
            let is_silent = is_stream && self.time >= running.last_message + LONGEST_SILENCE;
            return if is_due || is_silent {
                failed(running, "no answer in time")
            } else {
                Vec::new()
            };
        }

        let events = match &running.call {
            Call::Drain(DrainCall::Stream { .. }) if is_cut_off => {
                // Drain keeps the stage that it had reached, if the link broke during the call.
                running.progress.blockers = vec![node_blocker(BlockerReason::ApiUnreachable)];
                running.progress.set_health(DrainHealth::Failing);
                let gives_up = self.time >= running.last_view + LONGEST_OUTAGE;
                self.report(running, is_due || gives_up)
            }
            Call::ListTargets(_) => panic!("nothing waits for targets here"),
            Call::ListNodes(_) => panic!("nothing is drained ahead here"),
            Call::MarkNode(_) => vec![Event::NodeMarked(Ok(()))],
            _ if is_cut_off => Vec::from_iter(is_due.then(|| unreachable(running))),
            Call::Preview(request) => vec![Event::PreviewAnswered(
                self.find_node(&request.target).map(|()| self.preview()),
            )],
            // No pod is withdrawn here.
            Call::Drain(DrainCall::EndSurges(request)) if request.only_undo_withdrawals => {
                vec![Event::DrainAnswered(Answer::SurgesEnded(Ok(
                    EndSurgesResponse::default(),
                )))]
            }
            Call::Drain(DrainCall::EndSurges(_)) => {
                vec![Event::DrainAnswered(Answer::SurgesEnded(
                    self.find_cluster_and_node().map(|()| self.end_surges()),
                ))]
            }
            Call::Drain(DrainCall::CheckMovedPods(request)) => {
                vec![Event::DrainAnswered(Answer::MovedPodsChecked(Ok(
                    self.check_moved_pods(request)
                )))]
            }
            Call::DeleteNode {
                request,
                seek_proof,
                ..
            } => {
                let mut request = request.clone();
                request.confirmed |= *seek_proof && !self.is_instance_running();
                vec![Event::DeleteNodeAnswered(self.delete_node(&request))]
            }
            Call::Drain(DrainCall::Stream { request, .. }) => match self.find_node(&request.target)
            {
                Err(failure) => vec![Event::DrainAnswered(Answer::Ended(Err(failure)))],
                Ok(()) => {
                    let request = request.clone();
                    running.last_view = self.time;
                    self.drain(&request, running);
                    let is_working = !self.is_active(Fault::DrainSaysNothing);
                    running.working_on = is_working.then_some(running.progress.stage());
                    let progress = &running.progress;
                    let is_done = progress.stage() == DrainStage::Drained
                        || !progress.to_force.is_empty()
                        || progress.wants_surge;
                    self.report(running, is_due || is_done)
                }
            },
        };
        let Some(first) = events.first() else {
            return events;
        };
        if self.is_active(Fault::ServicesKilled) {
            return failed(running, "connection reset");
        }
        let is_working = match first {
            Event::PreviewAnswered(Ok(_)) => true,
            Event::DrainAnswered(Answer::Progress(_)) => !self.is_active(Fault::DrainSaysNothing),
            _ => false,
        };
        if is_working && !is_cut_off {
            self.judge.drain_worked(running, self.time);
        } else if is_stream && running.last_worked > running.last_message {
            // The trouble began between two messages.
            self.judge.drain_worked(running, running.last_worked);
        }
        running.last_message = self.time;
        running.had_pods = !self.world.pods.is_empty();
        events
    }

    /// A stream sends each change, and a heartbeat in between.
    fn report(&self, running: &mut RunningCall, ends: bool) -> Vec<Event> {
        // The checkpoint's times change with every poll, which alone is not worth a message.
        let checkpoint = running.progress.checkpoint.clone();
        let sent = running
            .sent
            .clone()
            .map(|sent| DrainResponse { checkpoint, ..sent });
        let is_news = sent.as_ref() != Some(&running.progress)
            || self.time >= running.last_message + HEARTBEAT;
        let mut events = Vec::new();
        if ends || is_news {
            running.sent = Some(running.progress.clone());
            events.push(Event::DrainAnswered(Answer::Progress(Box::new(
                running.progress.clone(),
            ))));
        }
        events.extend(ends.then_some(Event::DrainAnswered(Answer::Ended(Ok(())))));
        events
    }

    fn find_node(&self, target: &Option<DrainTarget>) -> Result<(), Failure> {
        let names_machine = target.as_ref().unwrap().machine.is_some();
        if names_machine && self.world.cluster.is_some() && self.world.machine.is_none() {
            return Err(Failure::new(
                ErrorReason::MachineNotFound,
                "no such Machine",
            ));
        }
        self.find_cluster_and_node()
    }

    fn find_cluster_and_node(&self) -> Result<(), Failure> {
        if self.world.cluster.is_none() {
            Err(Failure::new(
                ErrorReason::ClusterNotFound,
                "no such Cluster",
            ))
        } else if !self.world.has_node {
            Err(Failure::new(ErrorReason::NodeNotFound, "no such Node"))
        } else if self.world.is_other_node {
            Err(Failure::new(
                ErrorReason::TargetMismatch,
                "another providerID",
            ))
        } else {
            Ok(())
        }
    }

    fn preview(&self) -> PreviewDrainResponse {
        let planned = self.world.pods.iter().map(|pod| PlannedPod {
            pod: Some(pod_ref(&pod.name)),
            owner: Some(ObjectRef::new("Deployment", "shop", "web")),
            action: PodAction::Evict.into(),
            ..Default::default()
        });
        PreviewDrainResponse {
            node: NODE.into(),
            pods: planned.collect(),
            api_reached: true,
            node_ready: self.is_node_ready(),
            node_unreachable: !self.is_node_ready(),
            not_ready_for: self.node_not_ready_for().map(Into::into),
            ..Default::default()
        }
    }

    pub fn are_moved_pods_ready(&self) -> bool {
        let times = self.world.emptied.zip(self.world.moved_pods_take);
        times.is_some_and(|(emptied, take)| self.time >= emptied + take)
    }

    fn check_moved_pods(&self, request: &CheckMovedPodsRequest) -> CheckMovedPodsResponse {
        CheckMovedPodsResponse {
            waiting: if self.are_moved_pods_ready() {
                Vec::new()
            } else {
                request.pods.clone()
            },
            ..Default::default()
        }
    }

    fn drain(&mut self, request: &DrainRequest, running: &mut RunningCall) {
        let options = request.options.as_ref().unwrap();
        let now = running.clock_at_start + (self.time - running.started);
        let is_ready = self.is_node_ready();
        let progress = &mut running.progress;
        progress.set_health(DrainHealth::Working);
        progress.api_reached = true;
        progress.node_ready = is_ready;
        progress.node_unreachable = !is_ready;
        progress.blockers.clear();
        progress.set_stage(DrainStage::Evicting);
        if self.is_active(Fault::DrainSaysNothing) {
            return;
        }
        let duration =
            |duration: Option<offramp::Duration>| duration.and_then(time::duration_from_proto);
        let known = progress.checkpoint.as_ref().or(request.checkpoint.as_ref());
        let mut checkpoint = known.unwrap().clone();
        let used = |before, stage| {
            let worked =
                (running.working_on == Some(stage)).then(|| self.time - running.last_worked);
            duration(before).unwrap_or_default() + worked.unwrap_or_default()
        };
        let on_pods = used(checkpoint.evicting_time, DrainStage::Evicting);
        let on_volume = used(checkpoint.volume_wait_time, DrainStage::WaitingForVolumes);
        checkpoint.evicting_time = Some(on_pods.into());
        checkpoint.volume_wait_time = Some(on_volume.into());
        progress.checkpoint = Some(checkpoint.clone());
        running.last_worked = self.time;

        let settings = request.settings.unwrap();
        let timed_out = !self.world.pods.is_empty()
            && duration(settings.drain_timeout).is_some_and(|limit| on_pods >= limit);
        progress.stages = vec![StageStart {
            stage: DrainStage::Evicting.into(),
            start_time: checkpoint.start_time,
            timed_out,
        }];
        let leaves_pods = options.leave_remaining_pods || timed_out;
        if leaves_pods {
            progress.surges = self.end_surges().surges;
        } else {
            self.surge(request, progress);
            let evicted = self.world.evict(self.time);
            progress.removed.extend(
                evicted
                    .iter()
                    .map(|pod| removed(pod, RemovalMethod::Evicted)),
            );
            if duration(options.override_pdbs_after).is_some_and(|limit| on_pods >= limit) {
                self.force_pods(request, running);
            }
        }
        let progress = &mut running.progress;
        self.world.note_surges_that_ended(progress);
        let remaining = self.world.pods.iter().map(|pod| pod_ref(&pod.name));
        if leaves_pods {
            progress.pods_left = remaining.collect();
        } else if !self.world.pods.is_empty() {
            progress.blockers = remaining
                .map(|pod| Blocker::passing(BlockerReason::BudgetSpent, pod, "held"))
                .collect();
            return;
        }

        let known = checkpoint.pods_gone_time;
        let pods_gone = known.and_then(time::from_proto).unwrap_or(now);
        progress.checkpoint = Some(Checkpoint {
            pods_gone_time: Some(time::to_proto(pods_gone)),
            ..checkpoint
        });
        let has_volume =
            !options.skip_volume_wait && is_ready && self.world.is_volume_attached(self.time);
        let timed_out =
            has_volume && duration(settings.volume_timeout).is_some_and(|limit| on_volume >= limit);
        progress.stages.push(StageStart {
            stage: DrainStage::WaitingForVolumes.into(),
            start_time: Some(time::to_proto(pods_gone)),
            timed_out,
        });
        let (stage, blocker) = if has_volume && !timed_out {
            (
                DrainStage::WaitingForVolumes,
                Some(BlockerReason::VolumeAttached),
            )
        } else if self
            .world
            .emptied
            .is_some_and(|emptied| self.time < emptied + self.world.load_balancer_wait)
        {
            (
                DrainStage::WaitingForLoadBalancers,
                Some(BlockerReason::LoadBalancerWait),
            )
        } else {
            (DrainStage::Drained, None)
        };
        progress.set_stage(stage);
        progress.blockers.extend(blocker.map(node_blocker));
    }

    fn force_pods(&mut self, request: &DrainRequest, running: &mut RunningCall) {
        let due: Vec<_> = self
            .world
            .pods
            .iter()
            .map(|pod| removed(&pod.name, RemovalMethod::BudgetOverridden))
            .collect();
        let is_unannounced =
            |pod: &&RemovedPod| request.announce_forcing && !request.announced.contains(pod);
        running.progress.to_force = due.iter().filter(is_unannounced).cloned().collect();
        if running.progress.to_force.is_empty() {
            for pod in self.world.remove_pods(self.time, |_| true) {
                self.note(|| format!("drain forces {pod}"));
                self.check_forced_pod(&pod, running);
            }
            running.progress.removed.extend(due);
        }
    }

    pub fn is_instance_running(&self) -> bool {
        self.world
            .instance_stopped
            .is_none_or(|stopped| self.time < stopped)
    }

    fn delete_node(&mut self, request: &DeleteNodeRequest) -> Result<DeleteNodeResponse, Failure> {
        let mut answer = DeleteNodeResponse {
            attempts: 1,
            ..Default::default()
        };
        if self.world.cluster.is_none() {
            return Err(Failure::new(
                ErrorReason::ClusterNotFound,
                "no such Cluster",
            ));
        } else if !self.world.has_node {
            answer.set_outcome(NodeOutcome::AlreadyGone);
        } else if self.world.is_other_node {
            return Err(Failure::new(
                ErrorReason::TargetMismatch,
                "another providerID",
            ));
        } else if self.is_node_ready() {
            answer.set_outcome(NodeOutcome::Blocked);
            answer
                .blockers
                .push(node_blocker(BlockerReason::NodeStillReady));
            return Ok(answer);
        } else {
            self.note(|| "node-deletion deletes the Node".into());
            self.check_node_deletion();
            self.world.has_node = false;
            answer.seen_dead = true;
            answer.set_outcome(NodeOutcome::Deleted);
        }
        if request.instance_gone && (request.confirmed || answer.seen_dead) {
            self.check_freeing();
        } else if request.instance_gone && self.world.is_volume_attached(self.time) {
            answer.kept_volumes = vec![ObjectRef::named("VolumeAttachment", "data")];
        }
        Ok(answer)
    }
}

fn unreachable(running: &RunningCall) -> Event {
    let blockers = vec![node_blocker(BlockerReason::ApiUnreachable)];
    match running.call {
        Call::Preview(_) => Event::PreviewAnswered(Ok(PreviewDrainResponse {
            blockers,
            ..Default::default()
        })),
        Call::Drain(DrainCall::EndSurges(_)) => {
            Event::DrainAnswered(Answer::SurgesEnded(Ok(EndSurgesResponse {
                blockers,
                ..Default::default()
            })))
        }
        Call::Drain(DrainCall::CheckMovedPods(_)) => Event::DrainAnswered(
            Answer::MovedPodsChecked(Err(Failure::new(ErrorReason::ApiUnreachable, "no answer"))),
        ),
        _ => Event::DeleteNodeAnswered(Ok(DeleteNodeResponse {
            outcome: NodeOutcome::Blocked.into(),
            blockers,
            ..Default::default()
        })),
    }
}

pub fn pod_ref(name: &str) -> ObjectRef {
    ObjectRef::new("Pod", "shop", name)
}

fn removed(pod: &str, method: RemovalMethod) -> RemovedPod {
    RemovedPod {
        pod: Some(pod_ref(pod)),
        method: method.into(),
        ..Default::default()
    }
}

fn node_blocker(reason: BlockerReason) -> Blocker {
    Blocker::passing(reason, ObjectRef::named("Node", NODE), "waiting")
}
