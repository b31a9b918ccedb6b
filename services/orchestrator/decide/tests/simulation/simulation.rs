//! The queue of things that happen, in order of true time.
//!
//! *True time* is the simulation's own. The orchestrator's clock differs from it after a `ClockJump`. A run takes one
//! `Happening` after another from the queue, until a rule is broken, the queue is empty, or the faults ended long ago.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use offramp_decide::removal::Event;

use crate::api::{Objects, Write};
use crate::faults::Fault;
use crate::orchestrator::Orchestrator;
use crate::rules::Judge;
use crate::world::{World, seconds};

/// Once the faults have stopped, this is more than every wait of the model put together.
const TIME_TO_FINISH: Duration = seconds(1500);
/// A removal that can never finish is watched for this long after the faults.
const TIME_TO_NAME_BLOCKER: Duration = seconds(120);

pub enum Happening {
    FaultBegins(Fault),
    FaultEnds(Fault),
    ClusterApiPass,
    OrchestratorStarts,
    /// The hourly look at the unfinished records.
    RecordsAreListed,
    /// This and the following variants name the process, task, timer or call that they are for. It may have ended
    /// meanwhile.
    CacheUpdates {
        process: u64,
        objects: Objects,
    },
    TimerFires {
        timer: u64,
    },
    WriteArrives {
        task: u64,
        write: Write,
    },
    WriteIsAnswered {
        task: u64,
        event: Box<Event>,
    },
    ServiceWorks {
        call: u64,
    },
}

pub struct Simulation {
    pub random: fastrand::Rng,
    /// True time, since the Machine was deleted.
    pub time: Duration,
    queue: BTreeMap<(Duration, u64), Happening>,
    last_id: u64,
    pub world: World,
    pub faults: Vec<Fault>,
    /// When the last fault ends.
    pub faults_end_at: Duration,
    pub orchestrator: Orchestrator,
    pub judge: Judge,
    history: Option<Vec<String>>,
}

pub struct Outcome {
    pub violation: Option<String>,
    pub reached: BTreeSet<&'static str>,
    pub history: Vec<String>,
}

impl Simulation {
    pub fn run(seed: u64, with_history: bool) -> Outcome {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut simulation = Self {
            world: World::generate(&mut random),
            random,
            time: Duration::ZERO,
            queue: BTreeMap::new(),
            last_id: 0,
            faults: Vec::new(),
            faults_end_at: Duration::ZERO,
            orchestrator: Orchestrator::default(),
            judge: Judge::default(),
            history: with_history.then(Vec::new),
        };
        let setting = with_history.then(|| simulation.world.describe());
        simulation.note(|| setting.unwrap_or_default());
        simulation.after(Duration::ZERO, Happening::OrchestratorStarts);
        simulation.after(seconds(1), Happening::ClusterApiPass);
        simulation.plan_faults();
        simulation.run_to_end();
        Outcome {
            violation: simulation.judge.violation,
            reached: simulation.judge.reached,
            history: simulation.history.unwrap_or_default(),
        }
    }

    fn run_to_end(&mut self) {
        while let Some(((time, _), happening)) = self.queue.pop_first() {
            self.time = time;
            self.check_as_time_passes();
            self.handle(happening);
            if self.judge.violation.is_some() {
                return;
            }
            let patience = if self.world.is_blocked_for_good() {
                TIME_TO_NAME_BLOCKER
            } else {
                TIME_TO_FINISH
            };
            if self.time > self.faults_end_at + patience {
                break;
            }
        }
        self.check_at_end();
    }

    fn handle(&mut self, happening: Happening) {
        match happening {
            Happening::FaultBegins(fault) => self.begin_fault(fault),
            Happening::FaultEnds(fault) => self.end_fault(fault),
            Happening::ClusterApiPass => self.cluster_api_pass(),
            Happening::OrchestratorStarts => self.start_orchestrator(),
            Happening::RecordsAreListed => self.resume_record(),
            Happening::CacheUpdates { process, objects } => self.update_cache(process, objects),
            Happening::TimerFires { timer } => self.fire_timer(timer),
            Happening::WriteArrives { task, write } => self.serve_write(task, write),
            Happening::WriteIsAnswered { task, event } => self.answer_write(task, *event),
            Happening::ServiceWorks { call } => self.serve_call(call),
        }
    }

    pub fn after(&mut self, delay: Duration, happening: Happening) {
        let id = self.new_id();
        self.queue.insert((self.time + delay, id), happening);
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn between(&mut self, shortest_ms: u64, longest_ms: u64) -> Duration {
        Duration::from_millis(self.random.u64(shortest_ms..=longest_ms))
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    /// The text is made only when a history is kept.
    pub fn note(&mut self, text: impl FnOnce() -> String) {
        if let Some(history) = &mut self.history {
            history.push(format!("{:9.3} s  {}", self.time.as_secs_f64(), text()));
        }
    }
}
