//! Where the drain stands: its answer, its health, and the time that it has used.

use std::time::Duration;

use offramp::drain::v1::{DrainHealth, DrainResponse, DrainStage, StageStart};
use offramp::{Blocker, BlockerReason};
use offramp_kinds::{node::NodeExt, time};

use super::Run;
use crate::decide::Decision;
use crate::explain::{self, Explainer};
use crate::request;

impl Run {
    pub(super) fn publish(&mut self) {
        self.count_time();
        let answer = self.answer();
        self.last_health = answer.health();
        let Some(progress) = &self.progress else {
            return;
        };
        progress.send_if_modified(|shown| {
            // The checkpoint's times change with every answer. That alone is not worth a message, so the comparison
            // leaves the checkpoint out, and the next heartbeat carries it.
            let before = shown.take().map(|before| DrainResponse {
                checkpoint: answer.checkpoint.clone(),
                ..before
            });
            let has_changed = before.as_ref() != Some(&answer);
            *shown = Some(answer);
            has_changed
        });
    }

    /// Stores the answer for the stream's next heartbeat. That the drain is still reading is not worth a message.
    pub(super) fn publish_quietly(&mut self) {
        let answer = self.answer();
        if let Some(progress) = &self.progress {
            progress.send_if_modified(|shown| {
                *shown = Some(answer);
                false
            });
        }
    }

    /// Books the time since the last count. Only working time uses up a timeout or a hard deadline.
    pub(super) fn count_time(&mut self) {
        let now = self.clock.now();
        let passed = time::elapsed(self.counted_until, now);
        self.counted_until = now;
        let stage = self.latest.as_ref().map(|(_, decision)| decision.stage);
        match stage {
            _ if self.last_health != DrainHealth::Working || self.outage.is_some() => {
                self.memory.stalled_time += passed
            }
            // No pod has been asked to leave, so a hard deadline does not run. A timeout does, as Cluster API's would.
            Some(DrainStage::Evicting)
                if self.memory.node_refusal().is_some() && self.policy.drain_timeout.is_none() =>
            {
                self.memory.stalled_time += passed
            }
            Some(DrainStage::Evicting) => self.memory.evicting_time += passed,
            Some(DrainStage::WaitingForVolumes) => self.memory.volume_wait_time += passed,
            _ => {}
        }
    }

    pub(super) fn answer(&mut self) -> DrainResponse {
        let mut blockers = self.blockers();
        let mut answer = DrainResponse {
            node: self.target.node.clone(),
            checkpoint: Some(
                self.wait_times
                    .add_to(self.memory.checkpoint(), self.clock.now()),
            ),
            removed: self.removed.clone(),
            losses: self.losses.clone(),
            api_reached: self.api_reached,
            surges: self.memory.surges.report(),
            ..DrainResponse::default()
        };
        if let Some((observed, decision)) = &self.latest {
            // The decision rests on a watch, which may lag. `Drained` is reported only through `self.end`, once the
            // API server has confirmed it.
            answer.set_stage(match decision.stage {
                DrainStage::Drained => DrainStage::Evicting,
                stage => stage,
            });
            answer.stages = self.stages(decision);
            answer.pods_remaining = decision.waits.len().try_into().unwrap_or(u32::MAX);
            answer.pods_left = decision.pods_left.clone();
            answer.volumes_left = decision.volumes_left.clone();
            answer.node_ready = observed.node.is_ready();
            answer.node_unreachable = self.memory.is_node_lost(self.clock.now());
            answer.fenced = observed.node.is_out_of_service();
            answer.to_force = decision.to_force.clone();
            answer.wants_surge = decision.wants_surge;
        }
        answer.set_stage(self.end.unwrap_or(answer.stage()));
        if self.policy.only_ends_surges
            && let Some((_, decision)) = &self.latest
        {
            blockers.extend(decision.stranded.iter().map(explain::stranded));
        }
        answer.set_health(health(&blockers, self.outage.is_some()));
        (answer.blockers, answer.blocker_count) = offramp::rank_blockers(blockers);
        answer
    }

    fn blockers(&mut self) -> Vec<Blocker> {
        let (node, now) = (request::node_ref(&self.target), self.clock.now());
        let pending = |awaited| explain::pending(node.clone(), awaited).into();
        let waiting = match (&self.outage, &self.latest) {
            (Some(outage), _) => outage.to_blocker(node).into(),
            _ if self.end.is_some() => return Vec::new(),
            (_, None) if !self.management_reached => {
                pending("the management API has not answered yet")
            }
            (_, None) if !self.api_reached => pending("the cluster's API has not answered yet"),
            (_, None) if self.cordon_only => match self.memory.node_refusal() {
                Some((change, reply)) => explain::refused_change(node, change, reply, &self.policy),
                None => pending("the cordon has not been answered yet"),
            },
            (_, None) => pending("the Node's pods are still being read"),
            _ if self.is_watch_behind => {
                let message = "the API server lists a pod on the Node that its watch has not shown";
                explain::failing(node, message).into()
            }
            (_, Some((_, decision))) if decision.stage == DrainStage::Drained => {
                pending("the API server has yet to confirm that the Node is empty")
            }
            (_, Some((observed, decision))) => {
                let explainer = Explainer {
                    observed,
                    policy: &self.policy,
                    memory: &self.memory,
                    peers: &self.peers.peers(),
                    now,
                };
                return explainer.decision(decision, &mut self.wait_times);
            }
        };
        self.wait_times.judge_without_view(waiting, now)
    }

    fn stages(&self, decision: &Decision) -> Vec<StageStart> {
        use DrainStage::{Drained, Evicting, WaitingForLoadBalancers, WaitingForVolumes};
        let has_wait = self.policy.load_balancer_wait > Some(Duration::ZERO);
        let (pods_gone, volumes_gone) = (
            self.memory.pods_gone,
            self.volumes_gone.filter(|_| has_wait),
        );
        let stages = [
            (Evicting, Some(self.memory.start), decision.pods_timed_out),
            (WaitingForVolumes, pods_gone, decision.volumes_timed_out),
            (WaitingForLoadBalancers, volumes_gone, false),
            (Drained, self.end.map(|_| self.last_view), false),
        ];
        let reached = stages.into_iter().filter_map(|(stage, start, timed_out)| {
            Some(StageStart {
                stage: stage.into(),
                start_time: Some(time::to_proto(start?)),
                timed_out,
            })
        });
        reached.collect()
    }
}

/// Judged from all blockers, because an answer lists only the first hundred.
fn health(blockers: &[Blocker], has_outage: bool) -> DrainHealth {
    let has = |reason| blockers.iter().any(|blocker| blocker.reason() == reason);
    if has_outage || has(BlockerReason::ServiceFailing) || has(BlockerReason::MissingPermission) {
        DrainHealth::Failing
    } else if has(BlockerReason::RequestPending) {
        DrainHealth::WaitingForApi
    } else {
        DrainHealth::Working
    }
}
