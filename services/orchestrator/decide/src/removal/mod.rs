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
//! In a rollout, a removal may begin before its Machine is deleted. `ahead` has the states of that.
//!
//! A removal is made of parts, each of which keeps its own state and rules. `states` and `calls` only connect them.
//! They use a few words in a fixed sense:
//!
//! - The *record* is the MachineRemoval object, which stores the removal's status.
//! - The *view* is what the orchestrator's caches say about the Machine and its Cluster.
//! - *Evidence* is an answer which shows that the drain service is working.
//! - The *handover* is the decision to take the hook off, so that Cluster API carries on.
//! - An *exclusion* is an annotation that makes Cluster API skip its own drain or its own volume wait.
//! - A *fall-back* is a handover with no exclusion, made because there has been no evidence for too long.
//!
//! It keeps the rules of "Never worse than Cluster API alone" in `docs/machines.md`. It assumes that each action that
//! has an answer gets one, as an event, within its time limit. The program may be killed between any two actions: all
//! that must survive is in the record.

mod ahead;
mod blockers;
mod brake;
mod calls;
mod cover;
mod exclusions;
mod facts;
mod gate;
mod instance;
mod ledger;
mod machine;
mod messages;
mod node_mark;
mod place;
mod record;
mod requests;
mod states;
mod stored;
mod targets;
mod terms;
#[cfg(test)]
mod tests;
mod timeline;
mod watchdog;

pub use facts::View;
use jiff::Timestamp;
use kube::ResourceExt;
pub use messages::{Action, Call, Event, OpenedRecord, PatchError};
use offramp::{Blocker, trace};
use offramp_kinds::capi::{Cluster, Machine, MachineDeployment};
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::records::{MachineRemovalSpec, OverallOutcome, RemovalStatus, State};
use offramp_kinds::{Decoded, is_deleting};
pub use watchdog::Settings;

use self::facts::Facts;
use crate::caller::Caller;
use crate::node_drain::NodeDrain;
use crate::queue::{Standing, Ticket};
use crate::status_fields::set_progress;
use crate::{Clock, hooks};

pub struct Removal {
    facts: Facts,
    /// The part that survives a restart.
    status: RemovalStatus,
    drain: NodeDrain,
    caller: Caller<calls::Purpose>,
    place: place::Place,
    cover: cover::Cover,
    node_mark: node_mark::NodeMark,
    watchdog: watchdog::Watchdog,
    instance: instance::Instance,
    ledger: ledger::Ledger,
    blockers: blockers::Blockers,
    record: record::RecordWriter,
    machine: machine::MachineWriter,
}

/// Takes in one event, and decides what follows from it. The last action is [`Action::Stop`] or [`Action::WakeIn`].
pub fn step(mut removal: Removal, event: Event, now: Timestamp) -> (Removal, Vec<Action>) {
    let mut actions = Vec::new();
    if let Some(jump) = removal.facts.clock.advance(now) {
        removal.watchdog.clock_jumped(jump);
        removal.drain.moved_pods_mut().clock_jumped(jump);
    }
    removal.hear(event, &mut actions);
    stored::store_drain(&removal.drain, &mut removal.status);
    removal.advance();
    removal.complete_status();
    let call_awaits_save = removal.call(&mut actions);
    removal.write(call_awaits_save, &mut actions);
    actions.push(removal.stop_or_sleep());
    (removal, actions)
}

/// The record to start for a Machine that is deleted, or is drained ahead. None if offramp is to leave it alone, for now
/// or for good.
pub fn spec_for(
    machine: &Decoded<Machine>,
    cluster: &Decoded<Cluster>,
    pool: Option<&MachineDeployment>,
) -> Option<MachineRemovalSpec> {
    // A pause or a release is just when a Node that was drained ahead is to be given back.
    let is_ahead = marks::ahead::is_marked(machine)
        && !is_deleting(machine)
        && !machine.is_moving()
        && !cluster.is_moving();
    let may_act = hooks::may_hold(machine, cluster, pool) && !hooks::is_hands_off(machine, cluster);
    let mode = match is_ahead {
        true => Mode::Manage,
        false => marks::machine_mode(cluster, pool, machine).filter(|_| may_act)?,
    };
    Some(MachineRemovalSpec {
        namespace: machine.cluster().namespace,
        cluster: machine.spec.cluster_name.clone(),
        machine: machine.name_any(),
        machine_uid: machine.uid().unwrap_or_default(),
        machine_deployment: machine.deployment().unwrap_or_default().to_owned(),
        // A Machine that already has the hook is waiting for offramp, so its removal is in Manage mode even if its
        // Cluster now only observes.
        mode: if marks::has_hook(machine) {
            Mode::Manage
        } else {
            mode
        },
        infrastructure: machine.spec.infrastructure_ref.clone(),
        traceparent: String::new(),
    })
}

/// Its place in the queue. Machines that are not `deleted` yet come after all others, in the order in which Cluster API
/// will delete them.
pub fn ticket(spec: &MachineRemovalSpec, deleted: Option<Timestamp>) -> Ticket {
    Ticket {
        since: deleted.unwrap_or(Timestamp::MAX),
        name: spec.machine.clone(),
        kind: "Machine".to_owned(),
        pool: spec.machine_deployment.clone(),
    }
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
        let mut status = RemovalStatus::default();
        if let Some(machine) = first_sight {
            facts::remember_node(&mut status, machine);
        }
        let (view, clock) = (View::default(), Clock::with_jitter(jitter));
        Self {
            facts: Facts { spec, view, clock },
            status,
            drain: Default::default(),
            caller: Default::default(),
            place: Default::default(),
            cover: Default::default(),
            node_mark: Default::default(),
            watchdog: watchdog::Watchdog::new(settings),
            instance: Default::default(),
            ledger: Default::default(),
            blockers: Default::default(),
            record: Default::default(),
            machine: Default::default(),
        }
    }

    pub fn spec(&self) -> &MachineRemovalSpec {
        &self.facts.spec
    }

    pub fn status(&self) -> &RemovalStatus {
        &self.status
    }

    pub fn state(&self) -> State {
        self.status.state()
    }

    /// What the Cluster's queue must be told after each step, together with [`Self::node`].
    pub fn standing(&self) -> Standing {
        let Self { facts, status, .. } = self;
        let is_record_unknown = self.record.is_unknown(&facts.clock);
        self.place.standing(facts, status, is_record_unknown)
    }

    /// What those that wait for this removal's slot are told.
    pub fn blocker_of_slot(&self) -> Option<Blocker> {
        let brake = self.brake().into_iter().find(|it| !it.waiting_can_help);
        brake.or_else(|| place::blocker_of_slot(&self.facts, &self.status))
    }

    fn brake(&self) -> Vec<Blocker> {
        brake::blockers(self.place.pacing(), &self.facts, self.drain.moved_pods())
    }

    /// None until the Machine has a Node, and once the Machine is gone: a new Node may take the name then.
    pub fn node(&self) -> Option<&str> {
        self.facts.view.machine()?.node_name()
    }

    /// Whether it waits for something that only a provider's object can show.
    pub fn awaits_providers(&self) -> bool {
        let Self { facts, status, .. } = self;
        let lacks_proof = facts.view.machine.is_none() && status.instance_gone_time.is_none();
        self.state() == State::Pending || status.provider_id.is_empty() || lacks_proof
    }

    fn hear(&mut self, event: Event, actions: &mut Vec<Action>) {
        let clock = &self.facts.clock;
        match event {
            Event::Observed(view) => {
                self.place.observe(&view, clock);
                self.facts.view = view;
            }
            Event::RecordOpened(Ok(opened)) => self.record_opened(*opened, actions),
            Event::RecordOpened(Err(error)) => self.record.failed(error, clock),
            Event::RecordSaved(result) => self.record.saved(result, clock),
            Event::MachinePatched(result) => self.machine.patched(result, clock),
            Event::ConditionWritten(result) => self.machine.condition_written(result, clock),
            Event::PreviewAnswered(result) => self.preview_answered(result),
            Event::NodesListed(result) => self.nodes_listed(result),
            Event::NodeMarked(result) => self.node_marked(result),
            Event::DrainAnswered(answer) => self.drain_answered(answer),
            Event::TargetsListed(result) => self.targets_listed(result),
            Event::DeleteNodeAnswered(result) => self.delete_node_answered(result),
        }
    }

    fn record_opened(&mut self, opened: OpenedRecord, actions: &mut Vec<Action>) {
        let has_other_mode = opened.spec.mode != self.facts.spec.mode;
        let keeps_own_time = self.facts.view.has_hook() && self.record.has_failed();
        self.facts.spec = opened.spec;
        let newer = self.record.opened(opened.newer_status);
        if let Some(mut status) = newer.or(has_other_mode.then(RemovalStatus::default)) {
            if self.caller.is_under_way() || self.drain.is_calling() {
                actions.push(Action::CancelCall);
            }
            if status.provider_id.is_empty() && status.node.is_empty() {
                status.provider_id = std::mem::take(&mut self.status.provider_id);
                status.node = std::mem::take(&mut self.status.node);
            }
            stored::complete_handover(&mut status);
            let now = self.facts.now();
            self.drain = stored::resume_drain(&status, now);
            self.watchdog.resume(&status, keeps_own_time, now);
            self.blockers.resume(&status);
            (self.caller, self.instance, self.ledger, self.node_mark) = Default::default();
            self.status = status;
        }
        self.status.trace_id = trace::trace_id(&self.facts.spec.traceparent).unwrap_or_default();
    }

    /// Adds to the status what the parts keep themselves, and what follows from the rest.
    fn complete_status(&mut self) {
        self.watchdog.store(&mut self.status);
        stored::store_drain(&self.drain, &mut self.status);
        if !self.drain.is_surging() {
            ledger::close_surges(&mut self.status, &[]);
        }
        let blockers = self.current_blockers();
        let Self { facts, status, .. } = self;
        self.blockers.store(blockers, facts, status);
        let (is_finished, step) = (status.is_finished(), status.step.name());
        if is_finished {
            status.outcome = OverallOutcome::join(&status.overall_outcome(facts.spec.mode));
        }
        set_progress(
            &mut status.conditions,
            is_finished,
            step,
            &status.blockers,
            facts.now(),
        );
    }

    /// What holds the removal now, with offramp's own troubles first.
    fn current_blockers(&self) -> Vec<Blocker> {
        let Self { facts, status, .. } = self;
        let of_state = match (status.state(), self.blockers.of_service(facts, status)) {
            (State::Finished, _) => return Vec::new(),
            (_, of_service) if status.ahead => {
                [of_service.unwrap_or_default(), self.blockers_ahead()].concat()
            }
            (_, Some(of_service)) => of_service,
            (State::Queued | State::Held, _) => self.place.blockers(facts, status),
            (State::OtherHooks, _) => {
                let is_paced = place::must_outwait_other_hooks(facts, status);
                blockers::other_hooks(&facts.view, is_paced)
            }
            (State::Settling, _) => Vec::new(),
            (State::CleanUp, _) => {
                let is_held = self.place.is_handover_held(facts, status);
                let held = is_held.then(|| self.place.blockers(facts, status));
                Vec::from_iter(
                    held.into_iter()
                        .flatten()
                        .chain(self.machine.blocker(facts)),
                )
            }
            (state, _) => blockers::of_cluster_api(facts, state),
        };
        // While the Machine is on its way out, the brake is worth a word only once it needs a person.
        let mut brake = self.brake();
        brake
            .retain(|it| !it.waiting_can_help || status.ahead || status.state() == State::Settling);
        Vec::from_iter(
            self.record
                .blocker(facts)
                .into_iter()
                .chain(of_state)
                .chain(brake),
        )
    }

    /// Writes the record first, and then the Machine.
    fn write(&mut self, call_awaits_save: bool, actions: &mut Vec<Action>) {
        let mark = self.change_of_mark();
        let Self {
            facts,
            status,
            record,
            ..
        } = self;
        // These go in one patch, so that Cluster API never sees the hook gone without the exclusions.
        let mut changes = exclusions::missing(facts, status);
        let excludes = !changes.is_empty();
        if facts.view.has_hook() && matches!(status.state(), State::CleanUp | State::Observing) {
            changes.push((marks::HOOK, None));
        }
        changes.extend(mark);
        let wants_patch = !changes.is_empty() && !self.place.is_handover_held(facts, status);

        let used = stored::time_used(&self.drain);
        actions.extend(record.write(facts, status, used, call_awaits_save || wants_patch));
        let is_saved = record.is_saved(status);
        // Normally only a saved status is reported. While the record keeps failing, Events and metrics are the only way
        // to see what happens, so the unsaved status is reported too.
        if is_saved || record.is_failing() {
            actions.push(Action::Report);
        }
        // The condition follows the record too, so that it never delays a patch that waits for a save.
        if !is_saved && !record.has_failed() {
            return;
        }

        // An exclusion needs its evidence on the record. And only this process knows how its drain ended and what was
        // lost, while the Machine may go as soon as the hook is off. So the end of a drain waits for the record until
        // the fall-back. No other handover waits for a record that cannot be written.
        let has_drained = !status.ending && status.handover.is_some_and(|it| it.drained);
        let needs_record = excludes || (has_drained && !self.watchdog.is_overdue(facts.now()));
        if wants_patch && (is_saved || !needs_record) {
            actions.extend(self.machine.patch(changes, facts));
        }
        // A Machine that waits for another shard's orchestrator gets its condition from that one.
        if !(facts.view.in_other_shard && self.place.is_restricted(facts, status)) {
            actions.extend(self.machine.write_condition(facts, status));
        }
    }

    fn stop_or_sleep(&self) -> Action {
        let is_done = self.state() == State::Finished && self.record.is_saved(&self.status);
        if is_done || self.record.has_given_up(&self.facts) {
            return Action::Stop;
        }
        let calls = [self.drain.due(), self.caller.due()];
        let timers = [self.record.timers(), self.machine.timers(), calls];
        let timers = timers
            .into_iter()
            .flatten()
            .chain([self.place.start_due(&self.status)]);
        Action::WakeIn(self.facts.clock.until_next(timers))
    }
}
