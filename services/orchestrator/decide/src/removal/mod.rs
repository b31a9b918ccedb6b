//! A Machine's removal, as one state machine: [`step`] takes a [`Removal`] and an [`Event`], and returns
//! the next `Removal` and the [`Action`]s to perform.
//!
//! ```text
//!  ┌──────────────────────────── the hook holds the Machine ──────────────────────────────┐
//!   Pending → Queued → OtherHooks → Checking → Draining → VolumeWait → LoadBalancerWait
//!  └──────────────────────────────────────┬───────────────────────────────────────────────┘
//!                                         ↓ drained, skipped or fallen back
//!   Observing ───────────────────────→ CleanUp → InstanceDeletion → NodeDeletion → Settling
//!                                       ↑   ↓
//!   any state, when the removal ends ───┘   Finished
//!
//!   Paused interrupts any state but Finished, and returns to it.
//!   Held interrupts any state under the hook, and returns to Pending.
//! ```
//!
//! These modules use a few words in a fixed sense:
//!
//! - The *record* is the MachineRemoval object, which stores the removal's status.
//! - The *view* is what the orchestrator's caches say about the Machine and its Cluster.
//! - *Evidence* is an answer which shows that the drain service is working (`progress`).
//! - The *handover* is the decision to take the hook off, so that Cluster API carries on.
//! - An *exclusion* is an annotation that makes Cluster API skip its own drain or its own volume wait.
//! - A *fall-back* is a handover with no exclusion, made because there has been no evidence for too long.
//! - A *slot* is the right to drain, in a Cluster that limits how many Machines drain at once.
//!
//! It guarantees:
//!
//! 1. The hook stays only while drain is demonstrably working (`under_hook`), or for a wait that a user
//!    has asked for (`pace`).
//! 2. Cluster API is made to skip a step only on evidence, and only working time uses up a timeout
//!    (`stages`, `clean_up`).
//! 3. Every exit passes through `CleanUp`, so a finished record leaves no hook and no isolated pod
//!    (`clean_up`, `surges`).
//! 4. Whatever holds a removal is named (`blockers`).
//! 5. A pod is on the record before it is forced (`forced`), because no call that acts starts until the
//!    record is saved (`record`).
//! 6. A failing write backs off, and an object that cannot be decoded is left to Cluster API, unless that
//!    would lift a hold or the pace.
//! 7. Under a limit, a drain begins only with a slot, and keeps it until its pods are Ready again (`pace`,
//!    `settling`).
//! 8. Every loss is listed or counted (`losses`, `lists`).
//!
//! It assumes that each action that has an answer gets one, as an event, within its time limit. The
//! program may be killed between any two actions: all that must survive is in the record.

mod after_hook;
mod answers;
mod blockers;
mod calls;
mod clean_up;
mod clock;
mod condition;
mod forced;
mod gate;
mod lists;
mod losses;
mod machine_writes;
mod messages;
mod observing;
mod pace;
mod progress;
mod record;
mod requests;
mod settling;
mod stages;
mod surges;
#[cfg(test)]
mod tests;
mod transitions;
mod under_hook;

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
pub use messages::{Action, Call, Event, OpenedRecord, PatchError, View};
use offramp::ObjectRef;
use offramp_kinds::Decoded;
use offramp_kinds::capi::{Cluster, DEPLOYMENT_NAME_LABEL, Machine};
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::records::{InfrastructureRef, MachineRemovalSpec, RemovalStatus, State};

use crate::hooks;

/// The orchestrator's flags. None means never.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub fallback_after: Option<Duration>,
    pub unreachable_cluster_timeout: Option<Duration>,
}

pub struct Removal {
    spec: MachineRemovalSpec,
    settings: Settings,
    /// Between 0 and 1. It stretches every pause, so that removals do not retry in step.
    jitter: f64,
    /// The part that survives a restart.
    status: RemovalStatus,
    view: View,
    clock: clock::Clock,
    used: clock::UsedTime,
    record: record::RecordWrites,
    machine_writes: machine_writes::MachineWrites,
    calls: calls::Calls,
    service_blockers: blockers::ServiceBlockers,
    queueing: pace::Queueing,
    moved_pods: settling::MovedPods,
    counted: lists::Counted,
    /// The uptime at which Cluster API was first seen past its own drain and volume wait. It runs both after the
    /// handover, even if offramp has already emptied the Node.
    cluster_api_passed_drain: Option<Duration>,
    /// What the current step has decided so far.
    actions: Vec<Action>,
}

/// Takes in one event, and decides what follows from it.
pub fn step(mut removal: Removal, event: Event, now: Timestamp) -> (Removal, Vec<Action>) {
    removal.advance_clock(now);
    match event {
        Event::Observed(view) => {
            removal.view = view;
            removal.observe_pace();
        }
        Event::RecordOpened(result) => removal.record_opened(result),
        Event::RecordSaved(result) => removal.record_saved(result),
        Event::MachinePatched(result) => removal.machine_patched(result),
        Event::ConditionWritten(result) => removal.condition_written(result),
        Event::PreviewAnswered(result) => removal.preview_answered(result),
        Event::DrainProgressed(progress) => removal.drain_progressed(*progress),
        Event::DrainEnded(result) => removal.drain_ended(result),
        Event::EndSurgesAnswered(result) => removal.end_surges_answered(result),
        Event::MovedPodsChecked(result) => removal.moved_pods_checked(result),
        Event::DeleteNodeAnswered(result) => removal.delete_node_answered(result),
    }
    removal.advance_state();
    removal.drop_unused_grant();
    removal.cancel_unwanted_call();
    removal.name_blockers();

    removal.write_record();
    removal.write_machine();
    removal.start_call();
    removal.stop_or_sleep();
    let actions = std::mem::take(&mut removal.actions);
    (removal, actions)
}

/// The record to start for a deleting Machine. None if offramp is to leave it alone, for now or for good.
pub fn spec_for(
    machine: &Decoded<Machine>,
    cluster: &Decoded<Cluster>,
) -> Option<MachineRemovalSpec> {
    let mode = marks::machine_mode(cluster, machine)?;
    if !hooks::may_hold(machine, cluster)
        || machine.is_paused(cluster)
        || machine.is_moving()
        || cluster.is_moving()
    {
        return None;
    }
    let infrastructure = machine.spec.infrastructure_ref.clone();
    Some(MachineRemovalSpec {
        namespace: machine.cluster().namespace,
        cluster: machine.spec.cluster_name.clone(),
        machine: machine.name_any(),
        machine_uid: machine.uid().unwrap_or_default(),
        machine_deployment: machine
            .labels()
            .get(DEPLOYMENT_NAME_LABEL)
            .cloned()
            .unwrap_or_default(),
        // A Machine that already has the hook is waiting for offramp, so its removal is in Manage mode even if its
        // Cluster now only observes.
        mode: if marks::has_hook(machine) {
            Mode::Manage
        } else {
            mode
        },
        infrastructure: InfrastructureRef {
            api_group: infrastructure.api_group,
            kind: infrastructure.kind,
            name: infrastructure.name,
        },
        traceparent: String::new(),
    })
}

impl Removal {
    /// The first event must be [`Event::Observed`]. `first_sight` is the Machine as it was when its
    /// deletion was noticed: it may be gone by then.
    pub fn new(
        spec: MachineRemovalSpec,
        settings: Settings,
        first_sight: Option<&Machine>,
        jitter: f64,
    ) -> Self {
        let mut removal = Self {
            spec,
            settings,
            jitter,
            status: RemovalStatus::default(),
            view: View::default(),
            clock: clock::Clock::default(),
            used: clock::UsedTime::default(),
            record: record::RecordWrites::default(),
            machine_writes: machine_writes::MachineWrites::default(),
            calls: calls::Calls::default(),
            service_blockers: blockers::ServiceBlockers::default(),
            queueing: pace::Queueing::default(),
            moved_pods: settling::MovedPods::default(),
            counted: lists::Counted::default(),
            cluster_api_passed_drain: None,
            actions: Vec::new(),
        };
        if let Some(machine) = first_sight {
            transitions::remember_node(&mut removal.status, machine);
        }
        removal
    }

    pub fn spec(&self) -> &MachineRemovalSpec {
        &self.spec
    }

    pub fn status(&self) -> &RemovalStatus {
        &self.status
    }

    pub fn state(&self) -> State {
        self.status.state.unwrap_or_default()
    }

    /// Whether it waits for something that only a provider's object can show.
    pub fn awaits_providers(&self) -> bool {
        let lacks_proof = self.view.machine.is_none() && self.status.instance_gone_time.is_none();
        self.state() == State::Pending || self.status.provider_id.is_empty() || lacks_proof
    }

    fn machine_ref(&self) -> ObjectRef {
        ObjectRef::new("Machine", &self.spec.namespace, &self.spec.machine)
    }

    /// Ends each step with either [`Action::Stop`] or [`Action::WakeIn`].
    fn stop_or_sleep(&mut self) {
        let is_done = self.state() == State::Finished && self.is_saved();
        if is_done || self.has_given_up_on_record() {
            self.actions.push(Action::Stop);
            return;
        }
        let timers = [self.record.retry.due, self.save_due(), self.calls.due]
            .into_iter()
            .chain(self.machine_writes.timers());
        self.actions
            .push(Action::WakeIn(self.clock.until_next(timers)));
    }
}
