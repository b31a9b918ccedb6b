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
    /// How long it has not been working, which moves a hard deadline.
    stalled: Duration,
    /// How long it has worked on the volume.
    on_volume: Duration,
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
        let (Call::Preview { deadline, .. }
        | Call::Drain { deadline, .. }
        | Call::EndSurges { deadline, .. }
        | Call::CheckMovedPods { deadline, .. }
        | Call::DeleteNode { deadline, .. }) = call;
        let id = self.new_id();
        let running = RunningCall {
            id,
            call,
            started: self.time,
            last_message: self.time,
            sent: None,
            last_view: self.time,
            last_worked: self.time,
            stalled: Duration::ZERO,
            on_volume: Duration::ZERO,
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
            if !matches!(event, Event::DrainProgressed(_)) {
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
                Call::Preview { .. } => Event::PreviewAnswered(Err(failure)),
                Call::Drain { .. } => Event::DrainEnded(Err(failure)),
                Call::EndSurges { .. } => Event::EndSurgesAnswered(Err(failure)),
                Call::CheckMovedPods { .. } => Event::MovedPodsChecked(Err(failure)),
                Call::DeleteNode { .. } => Event::DeleteNodeAnswered(Err(failure)),
            }]
        };
        let is_cut_off =
            self.is_active(Fault::OnlyOfframpCutOff) || self.is_active(Fault::BothCutOff);
        let is_stream = matches!(running.call, Call::Drain { .. });
        if is_stream
            && (is_cut_off
                || self.is_active(Fault::ServicesSlow)
                || self.is_active(Fault::DrainSaysNothing))
        {
            running.stalled += POLL;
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
            Call::Drain { .. } if is_cut_off => {
                // Drain keeps the stage that it had reached, if the link broke during the call.
                running.progress.blockers = vec![node_blocker(BlockerReason::ApiUnreachable)];
                running.progress.set_health(DrainHealth::Failing);
                let gives_up = self.time >= running.last_view + LONGEST_OUTAGE;
                self.report(running, is_due || gives_up)
            }
            _ if is_cut_off => Vec::from_iter(is_due.then(|| unreachable(running))),
            Call::Preview { request, .. } => vec![Event::PreviewAnswered(
                self.find_node(&request.target).map(|()| self.preview()),
            )],
            Call::EndSurges { .. } => {
                vec![Event::EndSurgesAnswered(
                    self.find_cluster_and_node().map(|()| self.end_surges()),
                )]
            }
            Call::CheckMovedPods { request, .. } => {
                vec![Event::MovedPodsChecked(Ok(self.check_moved_pods(request)))]
            }
            Call::DeleteNode {
                request, ask_cloud, ..
            } => {
                let mut request = request.clone();
                request.confirmed |= *ask_cloud && !self.is_instance_running();
                vec![Event::DeleteNodeAnswered(self.delete_node(&request))]
            }
            Call::Drain { request, .. } => match self.find_node(&request.target) {
                Err(failure) => vec![Event::DrainEnded(Err(failure))],
                Ok(()) => {
                    let request = request.clone();
                    running.last_view = self.time;
                    self.drain(&request, running);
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
            Event::DrainProgressed(_) => !self.is_active(Fault::DrainSaysNothing),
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
        let is_news = running.sent.as_ref() != Some(&running.progress)
            || self.time >= running.last_message + HEARTBEAT;
        let mut events = Vec::new();
        if ends || is_news {
            running.sent = Some(running.progress.clone());
            events.push(Event::DrainProgressed(Box::new(running.progress.clone())));
        }
        events.extend(ends.then_some(Event::DrainEnded(Ok(()))));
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

    fn check_moved_pods(&self, request: &CheckMovedPodsRequest) -> CheckMovedPodsResponse {
        let times = self.world.emptied.zip(self.world.moved_pods_take);
        let are_ready = times.is_some_and(|(emptied, take)| self.time >= emptied + take);
        CheckMovedPodsResponse {
            waiting: if are_ready {
                Vec::new()
            } else {
                request.pods.clone()
            },
            ..Default::default()
        }
    }

    fn drain(&mut self, request: &DrainRequest, running: &mut RunningCall) {
        let options = request.options.as_ref().unwrap();
        let checkpoint = request.checkpoint.as_ref().unwrap();
        let now = running.clock_at_start + (self.time - running.started);
        let is_ready = self.is_node_ready();
        let progress = &mut running.progress;
        let was_on_volume = progress.stage() == DrainStage::WaitingForVolumes
            && progress.health() == DrainHealth::Working;
        progress.set_health(DrainHealth::Working);
        progress.api_reached = true;
        progress.node_ready = is_ready;
        progress.node_unreachable = !is_ready;
        progress.blockers.clear();
        progress.set_stage(DrainStage::Evicting);
        if self.is_active(Fault::DrainSaysNothing) {
            return;
        }
        if was_on_volume {
            running.on_volume += POLL.min(self.time - running.last_worked);
        }
        running.last_worked = self.time;

        let settings = request.settings.unwrap();
        let duration =
            |duration: Option<offramp::Duration>| duration.and_then(time::duration_from_proto);
        let worked = (self.time - running.started).saturating_sub(running.stalled);
        let used = duration(checkpoint.evicting_time).unwrap() + worked;
        let timed_out = !self.world.pods.is_empty()
            && duration(settings.drain_timeout).is_some_and(|limit| used >= limit);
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
            let start = time::from_proto(checkpoint.start_time.unwrap()).unwrap();
            let allowance = options
                .override_pdbs_after
                .and_then(time::duration_from_proto);
            if allowance
                .is_some_and(|allowance| time::elapsed(start, now) >= allowance + running.stalled)
            {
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

        let known = progress
            .checkpoint
            .as_ref()
            .unwrap_or(checkpoint)
            .pods_gone_time;
        let pods_gone = known.and_then(time::from_proto).unwrap_or(now);
        progress.checkpoint = Some(Checkpoint {
            pods_gone_time: Some(time::to_proto(pods_gone)),
            ..checkpoint.clone()
        });
        let has_volume =
            !options.skip_volume_wait && is_ready && self.world.is_volume_attached(self.time);
        let used = duration(checkpoint.volume_wait_time).unwrap() + running.on_volume;
        let timed_out =
            has_volume && duration(settings.volume_timeout).is_some_and(|limit| used >= limit);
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
        Call::Preview { .. } => Event::PreviewAnswered(Ok(PreviewDrainResponse {
            blockers,
            ..Default::default()
        })),
        Call::EndSurges { .. } => Event::EndSurgesAnswered(Ok(EndSurgesResponse {
            blockers,
            ..Default::default()
        })),
        Call::CheckMovedPods { .. } => {
            Event::MovedPodsChecked(Err(Failure::new(ErrorReason::ApiUnreachable, "no answer")))
        }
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
