//! One request and whoever runs it: an orchestrator, or somebody who types the same command until it has finished.

use std::collections::{BTreeMap, BTreeSet};

use offramp::drain::v1::{
    DrainOptions, DrainStage, HoldStage, NodeSelection, RestoreNodesRequest, RestoreNodesResponse,
};
use offramp::{ErrorReason, Failure, ObjectRef};
use offramp_decide::maintenance::{Action, Answer, Call, Goal, Lane, Maintenance, Situation, Spec};
use offramp_decide::node_drain::{self, DrainCall};
use offramp_kinds::marks::pace::Limit;
use offramp_kinds::records::{MaintenancePhase, MaintenanceStatus};

use super::nodes::{TICK, World};
use super::services::selects;

pub(super) struct Run {
    pub spec: Spec,
    machine: Option<Maintenance>,
    /// The tick at which the next machine starts.
    start_at: u64,
    /// The tick at which the object is deleted.
    deleted_at: u64,
    is_paused: bool,
    /// A NodeMaintenance's status in the API, or what a command has last shown.
    saved: MaintenanceStatus,
    /// Each with the tick at which it arrives.
    calls: BTreeMap<Lane, (u64, Call)>,
    /// A killed run's writes, which may still land.
    orphans: Vec<(u64, Call)>,
    was_killed: bool,
    /// The Nodes that the DaemonSet has rebooted.
    rebooted: BTreeSet<String>,
}

impl Run {
    pub(super) fn generate(world: &mut World) -> Vec<Self> {
        let limit = [Limit::Drains(1), Limit::Drains(2), Limit::Percent(50)][world.rng.usize(..3)];
        let count = world.rng.usize(1..3);
        let run = |index: usize| {
            let is_object = world.rng.bool();
            let name = if is_object {
                format!("ops/r{index}")
            } else {
                format!("r{index}")
            };
            let names = world.nodes.iter().map(|it| it.name.clone());
            let names = Vec::from_iter(names.filter(|_| index == 1 && world.rng.bool()));
            let spec = Spec {
                subject: ObjectRef::named("NodeMaintenance", &name),
                name,
                task: "task".into(),
                scope: String::new(),
                runner: if is_object {
                    String::new()
                } else {
                    "first".into()
                },
                cluster: None,
                selection: NodeSelection {
                    selector: if names.is_empty() {
                        "pool".into()
                    } else {
                        String::new()
                    },
                    names,
                },
                limit,
                until_rebooted: !world.chance(3),
                has_command: !is_object,
                options: DrainOptions::default(),
                load_balancer_wait: TICK * [0, 10][world.rng.usize(..2)],
                gone_nodes: Vec::new(),
            };
            Self {
                spec,
                machine: None,
                start_at: [0, 0, 100][world.rng.usize(..3)],
                deleted_at: if is_object && world.chance(6) {
                    world.rng.u64(..1000)
                } else {
                    u64::MAX
                },
                is_paused: false,
                saved: MaintenanceStatus::default(),
                calls: BTreeMap::new(),
                orphans: Vec::new(),
                was_killed: false,
                rebooted: BTreeSet::new(),
            }
        };
        (0..count).map(run).collect()
    }

    pub(super) fn status(&self) -> &MaintenanceStatus {
        &self.saved
    }

    pub(super) fn is_over(&self) -> bool {
        self.saved.phase.is_final()
    }

    pub(super) fn selects(&self, node: &str) -> bool {
        selects(&self.spec.selection, node)
    }

    fn is_object(&self) -> bool {
        self.spec.runner.is_empty()
    }

    pub(super) fn work(&mut self, world: &mut World) {
        let tick = world.tick;
        for (_, call) in Vec::from_iter(self.orphans.extract_if(.., |(due, _)| *due <= tick)) {
            self.perform(&call, world);
        }
        if self.is_over() || tick < self.start_at {
            return;
        }
        self.play_the_operator(world);
        let saved = if self.is_object() {
            self.saved.clone()
        } else {
            MaintenanceStatus::default()
        };
        let mut machine = self
            .machine
            .take()
            .unwrap_or_else(|| Maintenance::resume(self.spec.clone(), saved, 0.5));
        let due = Vec::from_iter(self.calls.extract_if(.., |_, (due, _)| *due <= tick));
        for (lane, (_, call)) in due {
            let answer = self.answer(&call, world);
            if let Answer::Drain(node_drain::Answer::Progress(progress)) = &answer {
                let has_ended = progress.stage() == DrainStage::Drained || progress.wants_surge;
                machine.hear(&lane, answer, world.now());
                match has_ended {
                    true => machine.hear(
                        &lane,
                        Answer::Drain(node_drain::Answer::Ended(Ok(()))),
                        world.now(),
                    ),
                    false => drop(self.calls.insert(lane, (tick + 1, call))),
                }
            } else {
                machine.hear(&lane, answer, world.now());
            }
        }
        self.step(&mut machine, world);

        // A command whose last hold has gone has finished. Typing it again would ask for another maintenance.
        let has_no_hold = world
            .nodes
            .iter()
            .all(|it| !it.exists || !it.state.holds.contains_key(&self.spec.name));
        let has_finished = !self.is_object()
            && (has_no_hold || machine.status().phase == MaintenancePhase::Finishing);
        if machine.has_command_failed() && machine.is_at_rest() {
            world.reached.insert("command failed".into());
            self.kill(world);
        } else if machine.is_taken_over() && has_no_hold {
            self.saved.phase = MaintenancePhase::Released;
        } else if machine.is_taken_over() || (!has_finished && world.fault(300)) {
            self.kill(world);
        } else if !has_no_hold
            && matches!(self.calls.get(&Lane::Pool), Some((_, Call::Restore(_))))
            && world.fault(3)
        {
            world.reached.insert("killed while clearing".into());
            if let Some((_, Call::Restore(request))) = self.calls.remove(&Lane::Pool) {
                world.restore(&request, true);
            }
            self.kill(world);
        } else {
            self.machine = Some(machine);
        }
    }

    fn step(&mut self, machine: &mut Maintenance, world: &mut World) {
        self.is_paused = self.is_object()
            && world.has_faults
            && self.is_paused != world.chance(if self.is_paused { 50 } else { 1000 });
        let goal = match self.is_paused {
            _ if world.tick >= self.deleted_at => Goal::End,
            true => Goal::Pause,
            false => Goal::Run,
        };
        let situation = Situation {
            goal,
            saved: self.is_object().then_some(&self.saved),
            ..Situation::default()
        };
        for action in machine.step(&situation, world.now()) {
            match action {
                Action::Cancel(lane) => drop(self.calls.remove(&lane)),
                Action::Call(lane, call) => {
                    let takes = match &call {
                        Call::Command { node, .. } => self.start_command(node, world),
                        _ => world.rng.u64(1..4),
                    };
                    let before = self.calls.insert(lane, (world.tick + takes, call));
                    world.check(before.is_none(), || {
                        format!("a lane has two calls: {before:?}")
                    });
                }
            }
        }
        machine.take_news();
        if !self.is_object() || !world.fault(2) {
            self.saved.clone_from(machine.status());
        }
    }

    fn kill(&mut self, world: &mut World) {
        world.note(format!("{} is killed", self.spec.name));
        let calls = std::mem::take(&mut self.calls).into_values();
        self.orphans
            .extend(calls.filter(|(_, call)| matches!(call, Call::Mark(_))));
        self.start_at = world.tick + [8, 30, 200][world.rng.usize(..3)];
        self.was_killed = true;
        if !self.is_object() {
            self.spec.runner = format!("run-{}", world.tick);
        }
    }

    /// Acts on the label, as a DaemonSet or a person would.
    fn play_the_operator(&mut self, world: &mut World) {
        for index in 0..world.nodes.len() {
            let node = &world.nodes[index];
            let (name, stage) = (node.name.clone(), node.state.stage_of(&self.spec.name));
            if !node.exists || !self.is_object() {
                continue;
            }
            let is_labelled = world.drained_label(index) == self.spec.name.split('/').next_back();
            if is_labelled && self.spec.until_rebooted && self.rebooted.insert(name.clone()) {
                world.reboot(index);
            }
            let is_done = is_labelled && !self.spec.until_rebooted && world.chance(50);
            if is_done || (stage.is_out() && world.fault(3000)) {
                let selection = NodeSelection {
                    names: vec![name],
                    selector: String::new(),
                };
                world.restore(
                    &RestoreNodesRequest {
                        selection: Some(selection),
                        ..Default::default()
                    },
                    false,
                );
            }
        }
    }

    /// Returns how many ticks it takes.
    fn start_command(&self, node: &str, world: &mut World) -> u64 {
        world.note(format!("{} runs its command for {node}", self.spec.name));
        if let Some(index) = world
            .index_of(node)
            .filter(|it| world.nodes[*it].state.stage_of(&self.spec.name) == HoldStage::Running)
        {
            world.check(world.nodes[index].pods == 0, || {
                format!("{node} has pods, and gets the command")
            });
        }
        // ssh may hang until long after the reboot.
        if self.spec.until_rebooted
            && !world.fault(10)
            && let Some(index) = world.index_of(node)
        {
            world.reboot(index);
            return if world.chance(5) && !world.nodes[index].never_returns {
                1000
            } else {
                2
            };
        }
        world.rng.u64(1..60)
    }

    fn answer(&mut self, call: &Call, world: &mut World) -> Answer {
        let (is_lost, is_reply_lost) = (world.fault(20), world.fault(20));
        let answer = (!is_lost).then(|| self.perform(call, world));
        let lost = Failure::new(ErrorReason::ApiUnreachable, "lost");
        answer
            .filter(|_| !is_reply_lost)
            .unwrap_or_else(|| match call {
                Call::List(_) => Answer::Listed(Err(lost)),
                Call::Restore(_) => Answer::Restored(Err(lost)),
                Call::Mark(_) => Answer::Marked(Err(lost)),
                Call::Preview(_) => Answer::Previewed(Err(lost)),
                Call::Drain(DrainCall::Stream { .. }) => {
                    Answer::Drain(node_drain::Answer::Ended(Err(lost)))
                }
                Call::Drain(DrainCall::EndSurges(_)) => {
                    Answer::Drain(node_drain::Answer::SurgesEnded(Err(lost)))
                }
                Call::Drain(DrainCall::CheckMovedPods(_)) => {
                    Answer::Drain(node_drain::Answer::MovedPodsChecked(Err(lost)))
                }
                Call::Command { .. } => Answer::CommandEnded(Err("was cut off".into())),
            })
    }

    fn perform(&self, call: &Call, world: &mut World) -> Answer {
        match call {
            Call::List(request) => Answer::Listed(Ok(world.list(request))),
            Call::Restore(request) => {
                world.restore(request, false);
                Answer::Restored(Ok(RestoreNodesResponse::default()))
            }
            Call::Mark(request) => Answer::Marked(
                world
                    .mark(request, &self.spec, self.is_object() || !self.was_killed)
                    .map(Box::new),
            ),
            Call::Preview(request) => Answer::Previewed(world.preview(request).map(Box::new)),
            Call::Drain(DrainCall::Stream { request, .. }) => {
                Answer::Drain(match world.drain(request, &self.spec.name) {
                    Ok(progress) => node_drain::Answer::Progress(Box::new(progress)),
                    Err(failure) => node_drain::Answer::Ended(Err(failure)),
                })
            }
            Call::Drain(DrainCall::EndSurges(request)) => {
                Answer::Drain(node_drain::Answer::SurgesEnded(world.end_surges(request)))
            }
            Call::Drain(DrainCall::CheckMovedPods(request)) => Answer::Drain(
                node_drain::Answer::MovedPodsChecked(Ok(world.check_moved_pods(request))),
            ),
            Call::Command { node, .. } => {
                let has_acted = !self.spec.until_rebooted
                    || world.index_of(node).is_some_and(|it| world.is_down(it));
                Answer::CommandEnded(
                    if has_acted && (!self.spec.until_rebooted || world.rng.bool()) {
                        Ok(())
                    } else {
                        Err("ended with 255".into())
                    },
                )
            }
        }
    }
}
