//! Running one removal: feed each event to `step`, and perform the actions that it returns.
//!
//! Nothing is decided here. Writes and calls run side by side with the wait for changes, so a slow one
//! delays no decision.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use offramp_decide::removal::{self, Action, Call, Event, Removal, step};
use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{self, Annotations, Pin};
use offramp_kinds::records::{MachineRemoval, MachineRemovalSpec, State};
use offramp_kinds::{Decoded, creation_time, deletion_time, is_deleting, time};
use offramp_runtime::LOGS_ONLY;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::queues::Member;
use super::records::StoredRecord;
use super::tasks::Trigger;
use super::{Shard, removal_io as io};
use crate::report::{RemovalReport, machine_reference, trace};
use crate::watch::{LOOKUP_LIFE, ProviderObjects};

/// How often a removal reads its providers' objects while it is not waiting for them. Under the hook a change in them
/// can end the drain, so they are read as often as Cluster API would read them.
const LOOKUP_INTERVAL_UNDER_HOOK: Duration = Duration::from_secs(20);
const LOOKUP_INTERVAL_WHILE_WAITING: Duration = Duration::from_secs(300);
const LOOKUP_INTERVAL_AFTER_HOOK: Duration = Duration::from_secs(60);

/// Starts on a deleting Machine, if its Cluster has opted in and nobody is on it yet.
pub(crate) fn follow(shard: &Arc<Shard>, machine: &Decoded<Machine>) {
    if !is_deleting(machine) {
        return;
    }
    let Some(cluster) = shard.fleet.cluster(&machine.cluster()) else {
        return;
    };
    if shard.fleet.is_in_other_shard(&cluster) {
        return;
    }
    if let Some(spec) = removal::spec_for(machine, &cluster) {
        start(
            shard,
            spec,
            deletion_time(machine),
            Some(machine.object.clone()),
        );
    }
}

pub(crate) fn resume(shard: &Arc<Shard>, record: MachineRemoval) {
    let since = creation_time(&record);
    start(shard, record.spec, since, None);
}

/// `since` is when the Machine was deleted, or else when its record was made.
fn start(
    shard: &Arc<Shard>,
    spec: MachineRemovalSpec,
    since: Option<Timestamp>,
    first_sight: Option<Machine>,
) {
    let since = since.unwrap_or_default();
    // The task may take a while to start, and its slot must not go to another meanwhile.
    shard.queues.join(&spec, since);
    let task_shard = shard.clone();
    shard
        .removals
        .ensure(machine_reference(&spec), since, move |trigger| {
            let settings = task_shard.context.removal_settings;
            let removal = Removal::new(
                spec.clone(),
                settings,
                first_sight.as_ref(),
                fastrand::f64(),
            );
            run(task_shard.clone(), removal, since, trigger)
        });
}

async fn run(shard: Arc<Shard>, mut removal: Removal, since: Timestamp, trigger: Arc<Trigger>) {
    shard.fleet.synced().await;
    let mut task = Task::new(shard, removal.spec(), since, trigger).await;
    let mut events = vec![task.observe(removal.spec())];
    loop {
        for event in events {
            let actions;
            (removal, actions) = step(removal, event, Timestamp::now());
            task.queue.set_standing(removal.standing());
            task.report
                .count_time(&task.shard.context.metrics, removal.status());
            // `since` feeds the metric of the oldest removal. One that waits a weekend for its drain window is not
            // stuck, so time spent queued or held is left out.
            let waited = removal.status().time_queued_or_held(Timestamp::now());
            let removals = &task.shard.removals;
            removals.set_since(&removal.spec().machine_uid, time::later(since, waited));
            for action in actions {
                if action == Action::Stop {
                    return;
                }
                task.perform(action, &removal);
            }
        }
        task.read_providers_if_due(&removal);
        events = task.next_events(removal.spec()).await;
    }
}

struct Task {
    shard: Arc<Shard>,
    trigger: Arc<Trigger>,
    changes: watch::Receiver<()>,
    record: Arc<StoredRecord<MachineRemoval>>,
    providers: ProviderObjects,
    /// When `providers` was read. None while it is being read again.
    providers_read: Option<Instant>,
    /// The Machine of the last view.
    machine: Option<Arc<Decoded<Machine>>>,
    /// A permit to patch the Machine that was waited for. It is given back unless the next step still wants the patch.
    permit: Option<OwnedSemaphorePermit>,
    work: FuturesUnordered<BoxFuture<'static, Completed>>,
    /// The events of the call under way.
    call: BoxStream<'static, Event>,
    wake_in: Duration,
    report: RemovalReport,
    queue: Member,
}

enum Completed {
    Write(Box<Event>),
    WaitForPermit(Option<OwnedSemaphorePermit>),
    ProviderRead(ProviderObjects),
}

impl Task {
    async fn new(
        shard: Arc<Shard>,
        spec: &MachineRemovalSpec,
        since: Timestamp,
        trigger: Arc<Trigger>,
    ) -> Self {
        // A task that was resumed from its record learns only now when its Machine was deleted.
        let machine = shard
            .fleet
            .machine(&spec.namespace, &spec.machine, &spec.machine_uid);
        let deleted = machine
            .and_then(|machine| deletion_time(&*machine))
            .unwrap_or(since);
        let queue = Member::join(shard.clone(), spec, deleted);
        let record = StoredRecord::new(&shard.context.client, &spec.machine_uid);
        Self {
            trigger,
            changes: shard
                .fleet
                .changes(spec.cluster_ref(), Some(spec.machine_uid.clone())),
            record: Arc::new(record),
            providers: io::read_providers(&shard, spec).await,
            providers_read: Some(Instant::now()),
            machine: None,
            permit: None,
            work: FuturesUnordered::new(),
            call: stream::pending().boxed(),
            wake_in: Duration::ZERO,
            report: RemovalReport::new(deleted),
            queue,
            shard,
        }
    }

    fn observe(&mut self, spec: &MachineRemovalSpec) -> Event {
        self.trigger.clear();
        self.changes.mark_unchanged();
        let view = self
            .shard
            .fleet
            .view(spec, &self.providers, self.queue.ask());
        self.machine = view.machine.clone();
        Event::Observed(view)
    }

    async fn next_events(&mut self, spec: &MachineRemovalSpec) -> Vec<Event> {
        self.permit = None;
        // A change comes first, so that no answer is acted on with a view that is known to be old.
        let done = tokio::select! {
            biased;
            Ok(()) = self.changes.changed() => return vec![self.observe(spec)],
            Some(event) = self.call.next() => return vec![event],
            Some(done) = self.work.next() => done,
            () = tokio::time::sleep(self.wake_in) => return vec![self.observe(spec)],
        };
        match done {
            Completed::Write(event) => {
                if let Event::RecordOpened(Ok(opened)) = &*event {
                    self.report.opened(opened.newer_status.as_ref());
                }
                vec![self.observe(spec), *event]
            }
            Completed::WaitForPermit(permit) => {
                self.permit = permit;
                vec![self.observe(spec), Event::MachinePatched(Ok(()))]
            }
            Completed::ProviderRead(providers) => {
                self.providers = providers;
                self.providers_read = Some(Instant::now());
                vec![self.observe(spec)]
            }
        }
    }

    fn perform(&mut self, action: Action, removal: &Removal) {
        let shard = self.shard.clone();
        match action {
            Action::OpenRecord => self.write(io::open_record(
                self.record.clone(),
                removal.spec().clone(),
                self.is_record_likely_new(),
            )),
            Action::SaveRecord(status) => self.write(io::save_record(self.record.clone(), *status)),
            Action::PatchMachine(changes, pin) => self.patch_machine(changes, pin),
            Action::WriteCondition(condition) => {
                self.write(io::write_condition(shard, self.machine.clone(), condition))
            }
            Action::Call(call) => self.call(call, removal),
            Action::CancelCall => self.call = stream::pending().boxed(),
            Action::Report => {
                let _in_step = log_span(removal).entered();
                let context = &shard.context;
                self.report.update(
                    &context.events,
                    &context.metrics,
                    removal.spec(),
                    removal.status(),
                );
            }
            Action::WakeIn(duration) => self.wake_in = duration,
            Action::Stop => {}
        }
    }

    fn call(&mut self, call: Call, removal: &Removal) {
        let starting = io::start_call(self.shard.clone(), call).instrument(log_span(removal));
        let starting = match trace::current_span(removal.spec(), removal.status()) {
            Some(span) => span.around(starting).boxed(),
            None => starting.boxed(),
        };
        self.call = starting.flatten_stream().fuse().boxed();
    }

    fn write(&self, write: impl Future<Output = Event> + Send + 'static) {
        self.work
            .push(write.map(|event| Completed::Write(Box::new(event))).boxed());
    }

    /// Only a few patches are sent at once. A patch that had to wait for a permit would be out of date, so it is not
    /// sent. Once the permit comes, `step` is told that the patch has ended, and decides again.
    fn patch_machine(&mut self, changes: Annotations, pin: Pin) {
        let permits = self.shard.handover_permits.clone();
        let Some(permit) = self
            .permit
            .take()
            .or_else(|| permits.clone().try_acquire_owned().ok())
        else {
            self.work.push(
                permits
                    .acquire_owned()
                    .map(|permit| Completed::WaitForPermit(permit.ok()))
                    .boxed(),
            );
            return;
        };
        let machine = self.machine.clone().unwrap_or_default();
        self.write(io::patch_machine(
            self.shard.clone(),
            machine,
            changes,
            pin,
            permit,
        ));
    }

    fn read_providers_if_due(&mut self, removal: &Removal) {
        let interval = if removal.awaits_providers() {
            LOOKUP_LIFE
        } else if matches!(removal.state(), State::Queued | State::Held) {
            LOOKUP_INTERVAL_WHILE_WAITING
        } else if removal.status().handover.is_none() {
            LOOKUP_INTERVAL_UNDER_HOOK
        } else {
            LOOKUP_INTERVAL_AFTER_HOOK
        };
        let is_due = self
            .providers_read
            .is_some_and(|read| read.elapsed() >= interval);
        if !is_due {
            return;
        }
        self.providers_read = None;
        let shard = self.shard.clone();
        let spec = removal.spec().clone();
        let read = async move { Completed::ProviderRead(io::read_providers(&shard, &spec).await) };
        self.work.push(read.boxed());
    }

    /// If the Machine still has the hook and was deleted after this process began to lead, no earlier leader can have
    /// made a record for it.
    fn is_record_likely_new(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| {
            marks::has_hook(machine)
                && deletion_time(&**machine).is_some_and(|deleted| deleted > self.shard.started)
        })
    }
}

fn log_span(removal: &Removal) -> Span {
    let spec = removal.spec();
    let status = removal.status();
    tracing::info_span!(
        target: LOGS_ONLY, parent: None, "step", step = status.stage(),
        offramp.cluster = %spec.cluster_ref(), offramp.machine = spec.machine, trace_id = status.trace_id,
    )
}
