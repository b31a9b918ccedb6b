//! Drain and node-deletion, as their protos describe them.

use std::time::Duration;

use jiff::Timestamp;
use offramp::drain::v1::{
    Checkpoint, DrainRequest, DrainResponse, DrainStage, DrainTarget, PreviewDrainResponse,
    RemovalMethod, RemovedPod,
};
use offramp::node_deletion::v1::{DeleteNodeRequest, DeleteNodeResponse, NodeOutcome};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_decide::removal::{Call, Event};
use offramp_kinds::time;

use crate::faults::Fault;
use crate::simulation::{Happening, Simulation};
use crate::world::{NODE, seconds};

const POLL: Duration = seconds(1);

pub struct RunningCall {
    id: u64,
    call: Call,
    pub started: Duration,
    /// The services' clock agrees with the orchestrator's when the call begins, and does not jump.
    clock_at_start: Timestamp,
    answer_by: Duration,
    /// What drain has to say so far.
    progress: DrainResponse,
    pub began_with_pods: bool,
}

impl Simulation {
    pub fn start_call(&mut self, call: Call) {
        let (Call::Preview { deadline, .. }
        | Call::Drain { deadline, .. }
        | Call::DeleteNode { deadline, .. }) = call;
        let id = self.new_id();
        let running = RunningCall {
            id,
            call,
            started: self.time,
            clock_at_start: self.clock(),
            answer_by: self.time + deadline - (deadline / 4).min(seconds(1)),
            progress: DrainResponse::default(),
            began_with_pods: !self.world.pods.is_empty(),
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
        match self.work(&mut running) {
            Some(event) => self.feed(event),
            None => {
                self.after(
                    POLL.min(running.answer_by - self.time),
                    Happening::ServiceWorks { call: id },
                );
                self.orchestrator.task.as_mut().unwrap().call = Some(running);
            }
        }
    }

    /// None while the call goes on.
    fn work(&mut self, running: &mut RunningCall) -> Option<Event> {
        let is_due = self.time >= running.answer_by;
        let failed = |running: &RunningCall, reason, message: &str| {
            let failure = Failure::new(reason, message);
            match running.call {
                Call::Preview { .. } => Event::PreviewAnswered(Err(failure)),
                Call::Drain { .. } => Event::DrainAnswered(Err(failure)),
                Call::DeleteNode { .. } => Event::DeleteNodeAnswered(Err(failure)),
            }
        };
        if self.is_active(Fault::ServicesDown) {
            return Some(failed(
                running,
                ErrorReason::Unspecified,
                "connection refused",
            ));
        }
        if self.is_active(Fault::ServicesSlow) {
            return is_due.then(|| failed(running, ErrorReason::Unspecified, "no answer in time"));
        }
        if self.is_active(Fault::OnlyOfframpCutOff) || self.is_active(Fault::BothCutOff) {
            return is_due.then(|| unreachable(running));
        }

        let event = match &running.call {
            Call::Preview { request, .. } => {
                Event::PreviewAnswered(self.find_node(&request.target).map(|()| self.preview()))
            }
            Call::DeleteNode { request, .. } => {
                Event::DeleteNodeAnswered(self.delete_node(request))
            }
            Call::Drain { request, .. } => match self.find_node(&request.target) {
                Err(failure) => Event::DrainAnswered(Err(failure)),
                Ok(()) => {
                    let request = request.clone();
                    self.drain(&request, running);
                    let progress = &running.progress;
                    if !is_due
                        && progress.stage() != DrainStage::Drained
                        && progress.to_force.is_empty()
                    {
                        return None;
                    }
                    Event::DrainAnswered(Ok(progress.clone()))
                }
            },
        };
        if self.is_active(Fault::ServicesKilled) {
            return Some(failed(
                running,
                ErrorReason::Unspecified,
                "connection reset",
            ));
        }
        let is_working = match &event {
            Event::PreviewAnswered(Ok(_)) => true,
            Event::DrainAnswered(Ok(_)) => !self.is_active(Fault::DrainSaysNothing),
            _ => false,
        };
        if is_working {
            self.judge.drain_worked(running, self.time);
        }
        Some(event)
    }

    fn find_node(&self, target: &Option<DrainTarget>) -> Result<(), Failure> {
        let names_machine = target.as_ref().unwrap().machine.is_some();
        if self.world.cluster.is_none() {
            Err(Failure::new(
                ErrorReason::ClusterNotFound,
                "no such Cluster",
            ))
        } else if names_machine && self.world.machine.is_none() {
            Err(Failure::new(
                ErrorReason::MachineNotFound,
                "no such Machine",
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
        PreviewDrainResponse {
            node: NODE.into(),
            api_reached: true,
            node_ready: self.is_node_ready(),
            ..Default::default()
        }
    }

    fn drain(&mut self, request: &DrainRequest, running: &mut RunningCall) {
        let options = request.options.as_ref().unwrap();
        let checkpoint = request.checkpoint.as_ref().unwrap();
        let now = running.clock_at_start + (self.time - running.started);
        let is_ready = self.is_node_ready();
        let progress = &mut running.progress;
        progress.api_reached = true;
        progress.node_ready = is_ready;
        progress.node_unreachable = !is_ready;
        progress.blockers.clear();
        progress.set_stage(DrainStage::Evicting);
        if self.is_active(Fault::DrainSaysNothing) {
            return;
        }

        if !options.leave_remaining_pods {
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
            if allowance.is_some_and(|allowance| time::elapsed(start, now) >= allowance) {
                self.force_pods(request, running);
            }
        }
        let progress = &mut running.progress;
        let remaining = self.world.pods.iter().map(|pod| pod_ref(&pod.name));
        if options.leave_remaining_pods {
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
        let (stage, blocker) =
            if !options.skip_volume_wait && is_ready && self.world.is_volume_attached(self.time) {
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
        } else {
            self.note(|| "node-deletion deletes the Node".into());
            self.check_node_deletion(request);
            self.world.has_node = false;
            answer.set_outcome(NodeOutcome::Deleted);
        }
        Ok(answer)
    }
}

/// Drain keeps the stage that it had reached, if the link broke during the call.
fn unreachable(running: &RunningCall) -> Event {
    let blockers = vec![node_blocker(BlockerReason::ApiUnreachable)];
    match running.call {
        Call::Preview { .. } => Event::PreviewAnswered(Ok(PreviewDrainResponse {
            blockers,
            ..Default::default()
        })),
        Call::Drain { .. } => Event::DrainAnswered(Ok(DrainResponse {
            blockers,
            ..running.progress.clone()
        })),
        Call::DeleteNode { .. } => Event::DeleteNodeAnswered(Ok(DeleteNodeResponse {
            outcome: NodeOutcome::Blocked.into(),
            blockers,
            ..Default::default()
        })),
    }
}

fn pod_ref(name: &str) -> ObjectRef {
    ObjectRef::new("Pod", "shop", name)
}

fn removed(pod: &str, method: RemovalMethod) -> RemovedPod {
    RemovedPod {
        pod: Some(pod_ref(pod)),
        method: method.into(),
        budgets: Vec::new(),
    }
}

fn node_blocker(reason: BlockerReason) -> Blocker {
    Blocker::passing(reason, ObjectRef::named("Node", NODE), "waiting")
}
