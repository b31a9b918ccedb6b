//! What goes wrong, and how it is taken back.

use std::time::Duration;

use jiff::SignedDuration;
use offramp_kinds::{capi, marks};

use crate::simulation::{Happening, Simulation};
use crate::world::{FOREVER, seconds, set_annotation};

/// The model starts at 08:00 UTC.
const CLOSED_WINDOW: &str = "20:00-21:00";
const WINDOW_WITH_TYPO: &str = "Europe/Berln";
pub const OTHER_HOOK: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io/backup";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    OrchestratorDown,
    /// The orchestrator is killed now and then, between any two actions.
    Crashes,
    RecordWrites(WriteFault),
    MachineWrites(WriteFault),
    StaleCache,
    ControlPlaneUnreadable,
    ClockJump(SignedDuration),

    ServicesDown,
    /// They do not answer before the deadline.
    ServicesSlow,
    /// They do the work, and are killed before they answer.
    ServicesKilled,
    /// Drain answers that pods remain, and names no blocker.
    DrainSaysNothing,
    OnlyOfframpCutOff,
    BothCutOff,

    Pause,
    Hold,
    /// If the Cluster has a limit, other Machines have all its slots.
    SlotsTaken,
    WindowClosed,
    WindowHasTypo,
    Move,
    Release,
    OtherShard,
    /// Somebody strips the Machine's finalizer to keep its instance. Taking that back stops the instance.
    StrippedFinalizer,
    OtherHook,
    Undecodable,
    /// The Node is Ready=Unknown, for a moment or for minutes, and its instance runs on.
    NodeNotReady,
    BudgetsDeleted,
    /// The pods that their budgets hold are isolated. Their replacements take this long.
    Surge(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteFault {
    Lost,
    Refused,
    AppliedWithReplyLost,
}

impl Simulation {
    pub fn is_active(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    pub fn is_node_ready(&self) -> bool {
        self.world.has_node
            && self.world.is_kubelet_believed_alive(self.time)
            && !self.is_active(Fault::NodeNotReady)
    }

    /// None while the Node is Ready, or gone.
    pub fn node_not_ready_for(&self) -> Option<Duration> {
        let flap = self
            .world
            .flap_began
            .filter(|_| self.is_active(Fault::NodeNotReady));
        let lasted = flap.map(|began| self.time - began);
        lasted
            .max(self.world.dead_for(self.time))
            .filter(|_| self.world.has_node)
    }

    pub fn plan_faults(&mut self) {
        let mut planned = Vec::new();
        for _ in 0..self.random.u32(0..=6) {
            let fault = self.any_fault();
            if planned.contains(&fault) {
                continue;
            }
            planned.push(fault);
            // Most removals are short, so most faults come early.
            let latest = self.random.choice([100, 5000, 30_000, 150_000]).unwrap();
            let start = self.between(0, latest);
            let longest = self.random.choice([10_000, 60_000, 300_000]).unwrap();
            let length = self.between(500, longest);
            self.plan(fault, start, length);
        }
        // Cluster API's stage soon settles whether a drain is due, unless the cache is slow to show it.
        // Chance alone would hardly ever bring those two faults together that early.
        if planned.is_empty() && self.one_in(20) {
            planned = vec![Fault::ControlPlaneUnreadable, Fault::StaleCache];
            for fault in &planned {
                self.plan(*fault, Duration::ZERO, seconds(60));
            }
        }
        // The same goes for a restriction, and the trouble that could lift it.
        if planned.is_empty() && self.random.bool() {
            let restrictions = [Fault::Hold, Fault::WindowClosed, Fault::WindowHasTypo];
            let troubles = [
                Fault::NodeNotReady,
                Fault::OtherHook,
                Fault::OtherShard,
                Fault::Undecodable,
            ];
            let restriction = self.random.choice(restrictions).unwrap();
            let trouble = self.random.choice(troubles).unwrap();
            planned = vec![restriction, trouble];
            for (fault, latest) in [(restriction, 100), (trouble, 5000)] {
                let (start, length) = (self.between(0, latest), self.between(500, 300_000));
                self.plan(fault, start, length);
            }
        }
        self.judge.had_faults = !planned.is_empty();
    }

    fn plan(&mut self, fault: Fault, delay: Duration, length: Duration) {
        self.after(delay, Happening::FaultBegins(fault));
        self.after(delay + length, Happening::FaultEnds(fault));
        self.faults_end_at = self.faults_end_at.max(self.time + delay + length);
    }

    fn any_fault(&mut self) -> Fault {
        let write_fault = self
            .random
            .choice([
                WriteFault::Lost,
                WriteFault::Refused,
                WriteFault::AppliedWithReplyLost,
            ])
            .unwrap();
        let jump = self
            .random
            .choice([-7200, -90, -3, 3, 20, 90, 7200])
            .unwrap();
        let replacement_takes = self
            .random
            .choice([seconds(5), seconds(40), FOREVER])
            .unwrap();
        let often = [
            Fault::OrchestratorDown,
            Fault::Crashes,
            Fault::RecordWrites(write_fault),
            Fault::MachineWrites(write_fault),
            Fault::StaleCache,
            Fault::ClockJump(SignedDuration::from_secs(jump)),
            Fault::ServicesDown,
            Fault::ServicesSlow,
            Fault::ServicesKilled,
            Fault::DrainSaysNothing,
            Fault::OnlyOfframpCutOff,
            Fault::BothCutOff,
            Fault::Pause,
            Fault::Hold,
            Fault::SlotsTaken,
            Fault::WindowClosed,
            Fault::NodeNotReady,
            Fault::BudgetsDeleted,
            Fault::Surge(replacement_takes),
            Fault::Surge(FOREVER),
        ];
        // Most of these end offramp's part, which leaves the other faults little to do.
        let seldom = [
            Fault::Move,
            Fault::Release,
            Fault::OtherShard,
            Fault::StrippedFinalizer,
            Fault::OtherHook,
            Fault::WindowHasTypo,
            Fault::Undecodable,
            Fault::ControlPlaneUnreadable,
        ];
        let choices: &[Fault] = if self.one_in(6) { &seldom } else { &often };
        *self.random.choice(choices).unwrap()
    }

    pub fn begin_fault(&mut self, fault: Fault) {
        self.note(|| format!("fault begins: {fault:?}"));
        if fault == Fault::NodeNotReady && !self.is_active(fault) {
            self.world.flap_began = Some(self.time);
        }
        self.faults.push(fault);
        match fault {
            Fault::OrchestratorDown => self.kill_orchestrator(),
            Fault::ClockJump(by) => self.jump_clock(by),
            Fault::Surge(takes) => self.world.replacement_takes = Some(takes),
            Fault::BothCutOff => self.world.link_cut_since = Some(self.time),
            Fault::BudgetsDeleted => self
                .world
                .pods
                .iter_mut()
                .for_each(|pod| pod.held_until = Duration::ZERO),
            Fault::StrippedFinalizer if self.world.machine.is_some() => {
                self.world.machine = None;
                self.world.has_infrastructure &= self.random.bool();
                let delay = self.between(0, 90_000);
                self.plan(Fault::NodeNotReady, delay, seconds(60));
            }
            // `kubectl offramp release` and clusterctl take the hook off. A label that is removed does not.
            Fault::Release | Fault::Move if self.random.bool() => {
                self.annotate_machine(marks::HOOK, false)
            }
            _ => {}
        }
        self.show_faults_on_objects();
    }

    pub fn end_fault(&mut self, fault: Fault) {
        self.note(|| format!("fault ends: {fault:?}"));
        self.faults.retain(|active| *active != fault);
        match fault {
            Fault::OrchestratorDown => self.start_orchestrator(),
            Fault::ClockJump(by) if self.random.bool() => self.jump_clock(-by),
            Fault::Surge(_) => self.world.replacement_takes = None,
            Fault::BothCutOff => self.world.link_cut_since = None,
            Fault::StrippedFinalizer if self.world.machine.is_none() && self.one_in(3) => {
                self.note(|| "the instance is stopped after all".into());
                self.world.instance_stopped.get_or_insert(self.time);
                self.world.has_infrastructure = false;
            }
            Fault::Move if self.random.bool() => {
                self.note(|| "the move completes".into());
                self.world.machine = None;
                self.world.cluster = None;
                self.world.has_infrastructure = false;
            }
            _ => {}
        }
        self.show_faults_on_objects();
    }

    fn show_faults_on_objects(&mut self) {
        let is_paused = self.is_active(Fault::Pause) || self.is_active(Fault::Move);
        let is_released = self.is_active(Fault::Release);
        let typo = self
            .is_active(Fault::WindowHasTypo)
            .then_some(WINDOW_WITH_TYPO);
        let window = typo.or(self.is_active(Fault::WindowClosed).then_some(CLOSED_WINDOW));
        if let Some(cluster) = &mut self.world.cluster {
            set_annotation(cluster, marks::pace::DRAIN_WINDOW, window);
            cluster.spec.paused = is_paused;
            set_annotation(cluster, marks::RELEASED, is_released.then_some("true"));
        }
        self.annotate_machine(capi::DELETE_FOR_MOVE, self.is_active(Fault::Move));
        self.annotate_machine(marks::pace::HOLD, self.is_active(Fault::Hold));
        self.annotate_machine(OTHER_HOOK, self.is_active(Fault::OtherHook));
        self.publish();
    }

    fn annotate_machine(&mut self, key: &str, is_set: bool) {
        if let Some(machine) = &mut self.world.machine {
            set_annotation(machine, key, is_set.then_some(""));
        }
    }

    fn jump_clock(&mut self, by: SignedDuration) {
        self.orchestrator.clock_error += by;
        self.judge.clock_jumped(by);
    }
}
