//! The orchestrator around `step`: a process that can be killed, its cache, and the removal's task.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use offramp_decide::node_drain::Answer;
use offramp_decide::queue::{Standing, Turn};
use offramp_decide::removal::{self, Action, Event, Removal, View, step};
use offramp_decide::{Lookup, hooks};
use offramp_kinds::marks::Pin;
use offramp_kinds::records::{MachineRemovalSpec, State};

use crate::api::{Objects, Write};
use crate::faults::Fault;
use crate::restrictions::has_set_out;
use crate::services::RunningCall;
use crate::simulation::{Happening, Simulation};
use crate::world::{epoch, seconds};

#[derive(Default)]
pub struct Orchestrator {
    pub clock_error: SignedDuration,
    /// When the last update that is on its way arrives.
    pub cache_catches_up: Duration,
    pub cache: Objects,
    process: Option<Process>,
    pub task: Option<Task>,
}

struct Process {
    id: u64,
    saw_move: bool,
    saw_infrastructure_gone: bool,
}

pub struct Task {
    id: u64,
    /// None only during a step.
    removal: Option<Removal>,
    record_version: u64,
    timer: u64,
    pub call: Option<RunningCall>,
}

impl Orchestrator {
    pub fn process_id(&self) -> Option<u64> {
        self.process.as_ref().map(|process| process.id)
    }

    pub fn removal(&self) -> Option<&Removal> {
        self.task.as_ref()?.removal.as_ref()
    }

    pub fn learn_record_version(&mut self, task: u64, version: u64) {
        if let Some(task) = self.task.as_mut().filter(|running| running.id == task) {
            task.record_version = version;
        }
    }
}

impl Simulation {
    pub fn clock(&self) -> Timestamp {
        epoch() + self.time + self.orchestrator.clock_error
    }

    pub fn start_orchestrator(&mut self) {
        if self.orchestrator.process.is_some() || self.is_active(Fault::OrchestratorDown) {
            return;
        }
        self.note(|| "the orchestrator starts".into());
        let id = self.new_id();
        self.orchestrator.process = Some(Process {
            id,
            saw_move: false,
            saw_infrastructure_gone: false,
        });
        self.orchestrator.cache_catches_up = self.time;
        self.update_cache(id, self.objects());
        self.resume_record();
    }

    pub fn kill_orchestrator(&mut self) {
        self.orchestrator.process = None;
        self.orchestrator.task = None;
    }

    pub fn resume_record(&mut self) {
        let is_finished = self
            .world
            .stored_status()
            .is_some_and(|status| status.is_finished());
        if let Some(record) = self.world.record.as_ref().filter(|_| !is_finished) {
            self.ensure_task(record.spec.clone());
        }
    }

    pub fn update_cache(&mut self, process: u64, objects: Objects) {
        let Some(process) = self
            .orchestrator
            .process
            .as_mut()
            .filter(|running| running.id == process)
        else {
            return;
        };
        if let Some(machine) = &objects.machine {
            process.saw_move |= machine.is_moving();
            process.saw_infrastructure_gone |= machine.reports_infrastructure_gone();
        }
        self.orchestrator.cache = objects.clone();
        self.observe();

        if objects.in_other_shard {
            return;
        }
        let (Some(machine), Some(cluster)) = (objects.machine, objects.cluster) else {
            return;
        };
        if let Some(spec) = removal::spec_for(&machine, &cluster, None) {
            self.ensure_task(spec);
        }
        // A failed patch is tried again when its fault ends, because that updates the cache.
        let changes = hooks::changes(&machine, Some(&cluster), None);
        if !changes.is_empty() && self.has_write_fault(Fault::MachineWrites).is_none() {
            self.check_decision_to_patch(&changes);
            self.patch_machine(&changes, machine.resource_version());
        }
    }

    fn ensure_task(&mut self, spec: MachineRemovalSpec) {
        if self.orchestrator.process.is_none() || self.orchestrator.task.is_some() {
            return;
        }
        let first_sight = self
            .orchestrator
            .cache
            .machine
            .as_ref()
            .map(|machine| &machine.object);
        let removal = Removal::new(spec, self.world.settings, first_sight, self.random.f64());
        self.orchestrator.task = Some(Task {
            id: self.new_id(),
            removal: Some(removal),
            record_version: 0,
            timer: 0,
            call: None,
        });
        self.judge.task_starts_over();
        self.observe();
    }

    pub fn fire_timer(&mut self, timer: u64) {
        if self
            .orchestrator
            .task
            .as_ref()
            .is_some_and(|task| task.timer == timer)
        {
            self.observe();
        }
    }

    pub fn answer_write(&mut self, task: u64, event: Event) {
        let is_running = |simulation: &Self| {
            simulation
                .orchestrator
                .task
                .as_ref()
                .is_some_and(|running| running.id == task)
        };
        if is_running(self) && matches!(event, Event::MachinePatched(_)) {
            self.observe();
        }
        if is_running(self) {
            self.feed(event);
        }
    }

    /// Providers' objects are read directly, so they can be ahead of the cache.
    fn observe(&mut self) {
        let (Some(process), Some(_)) = (&self.orchestrator.process, &self.orchestrator.task) else {
            return;
        };
        let cache = &self.orchestrator.cache;
        let is_readable = !self.is_active(Fault::ControlPlaneUnreadable);
        let view = View {
            pool: None,
            verdict: Default::default(),
            margin: Default::default(),
            cluster: cache.cluster.clone(),
            machine: cache.machine.clone(),
            in_other_shard: cache.in_other_shard,
            machine_moved: process.saw_move,
            infrastructure_reported_gone: process.saw_infrastructure_gone,
            has_live_control_plane_machine: is_readable,
            control_plane: if is_readable {
                Lookup::Missing
            } else {
                Lookup::Unknown
            },
            infrastructure: if self.world.has_infrastructure {
                Lookup::Unknown
            } else {
                Lookup::Missing
            },
            turn: self.turn(),
        };
        self.feed(Event::Observed(view));
    }

    /// The real queue has a simulation of its own, in `pool`.
    fn turn(&self) -> Turn {
        if self.orchestrator.removal().map(Removal::standing) != Some(Standing::Waiting) {
            return Turn::Unknown;
        }
        if !self.is_active(Fault::SlotsTaken) {
            return Turn::Granted;
        }
        Turn::Waiting {
            is_for_pool: false,
            ahead: 0,
            slots: 1,
            holders: vec!["other".to_owned()],
            obstacle: None,
        }
    }

    pub fn feed(&mut self, event: Event) {
        if !matches!(event, Event::Observed(_)) {
            self.note(|| format!("  <- {}", describe(&event)));
        }
        self.before_step(&event);
        let now = self.clock();
        let task = self.orchestrator.task.as_mut().unwrap();
        let removal = task.removal.take().unwrap();
        let before = removal.state();
        let had_set_out = has_set_out(removal.status()) || matches!(event, Event::RecordOpened(_));
        let (removal, actions) = step(removal, event, now);
        let state = removal.state();
        let sets_out = !had_set_out && has_set_out(removal.status());
        task.removal = Some(removal);
        if sets_out {
            self.check_setting_out();
        }
        if state != before {
            // A Machine that had skipped the queue, and has to join it again, begins afresh.
            if state == State::Queued {
                self.judge.hook_justified = self.judge.hook_justified.max(self.time);
            }
            self.note(|| format!("state: {before} -> {state}"));
        }
        self.check_step(&actions);

        for action in actions {
            if self.is_active(Fault::Crashes) && self.one_in(15) {
                self.note(|| "the orchestrator is killed".into());
                self.kill_orchestrator();
                let downtime = self.between(100, 20_000);
                self.after(downtime, Happening::OrchestratorStarts);
                self.faults_end_at = self.faults_end_at.max(self.time + downtime);
                return;
            }
            self.perform(action);
        }
    }

    fn perform(&mut self, action: Action) {
        if let Action::PatchMachine(changes, _) = &action {
            self.check_decision_to_patch(changes);
        }
        let cached_version = self
            .orchestrator
            .cache
            .machine
            .as_ref()
            .and_then(|machine| machine.resource_version());
        let timer = self.new_id();
        let task = self.orchestrator.task.as_mut().unwrap();
        let known_version = task.record_version;
        let id = task.id;
        let write = match action {
            Action::OpenRecord => Write::OpenRecord {
                spec: Box::new(task.removal.as_ref().unwrap().spec().clone()),
                known_version,
            },
            Action::SaveRecord(status) => Write::SaveRecord {
                status,
                known_version,
            },
            Action::PatchMachine(changes, pin) => Write::PatchMachine {
                changes,
                only_version: cached_version.filter(|_| pin == Pin::Version),
            },
            Action::WriteCondition(condition) => Write::Condition(condition),
            Action::Call(call) => return self.start_call(call),
            Action::CancelCall => {
                task.call = None;
                return;
            }
            Action::WakeIn(delay) => {
                task.timer = timer;
                return self.after(delay, Happening::TimerFires { timer });
            }
            Action::Report => return,
            Action::Stop => return self.stop_task(),
        };
        let delay = self.between(1, 30);
        self.after(delay, Happening::WriteArrives { task: id, write });
    }

    fn stop_task(&mut self) {
        self.note(|| "the task ends".into());
        self.orchestrator.task = None;
        if !self
            .world
            .stored_status()
            .is_some_and(|status| status.is_finished())
        {
            self.after(seconds(3600), Happening::RecordsAreListed);
            self.faults_end_at = self.faults_end_at.max(self.time + seconds(3600));
        }
    }
}

fn describe(event: &Event) -> String {
    let reasons = |blockers: &[offramp::Blocker]| {
        blockers
            .iter()
            .map(|it| it.reason().label())
            .collect::<Vec<_>>()
    };
    match event {
        Event::RecordOpened(Ok(opened)) => format!(
            "record opened, at {:?}",
            opened.newer_status.as_ref().map(|it| it.state)
        ),
        Event::PreviewAnswered(Ok(it)) => format!(
            "preview: reached {}, Ready {}",
            it.api_reached, it.node_ready
        ),
        Event::DrainAnswered(Answer::Progress(it)) => format!(
            "drain: {:?}, reached {}, {:?}, {} removed, {} to force",
            it.stage(),
            it.api_reached,
            reasons(&it.blockers),
            it.removed.len(),
            it.to_force.len()
        ),
        Event::DeleteNodeAnswered(Ok(it)) => format!(
            "node-deletion: {:?}, {:?}",
            it.outcome(),
            reasons(&it.blockers)
        ),
        Event::PreviewAnswered(Err(it))
        | Event::DrainAnswered(Answer::Ended(Err(it)))
        | Event::DeleteNodeAnswered(Err(it)) => format!("call failed: {it}"),
        other => format!("{other:?}"),
    }
}
