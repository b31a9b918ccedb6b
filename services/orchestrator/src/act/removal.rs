//! Running one removal: feed each event to `step`, and perform the actions that it returns.
//!
//! Nothing is decided here. Writes and calls run side by side with the wait for changes, so a slow one
//! delays no decision. Each has a time limit.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use offramp_decide::burst;
use offramp_decide::queue::Slots;
use offramp_decide::removal::{self, Action, Call, Event, OpenedRecord, PatchError, Removal, step};
use offramp_kinds::api::{ignore_stale, is_refusal};
use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{self, Annotations, Pin};
use offramp_kinds::records::{MachineRemoval, MachineRemovalSpec, State};
use offramp_kinds::{Decoded, creation_time, deletion_time, is_deleting, time};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::machine_patch::patch_with_permit;
use super::queues::Claim;
use super::records::StoredRecord;
use super::tasks::Trigger;
use super::{Shard, calls, logged};
use crate::report::{RemovalReport, RemovalStart, machine_reference, trace};
use crate::watch::{LOOKUP_LIFE, ProviderObjects};

/// How often a removal reads its providers' objects while it is not waiting for them. Under the hook a change in them
/// can end the drain, so they are read as often as Cluster API would read them.
const LOOKUP_INTERVAL_UNDER_HOOK: Duration = Duration::from_secs(20);
const LOOKUP_INTERVAL_WHILE_WAITING: Duration = Duration::from_secs(300);
const LOOKUP_INTERVAL_AFTER_HOOK: Duration = Duration::from_secs(60);

/// Starts on a Machine that is deleted, or that has been marked for a drain ahead.
pub(crate) fn follow(shard: &Arc<Shard>, machine: &Decoded<Machine>) {
    if is_deleting(machine) || marks::ahead::is_marked(machine) {
        start_on(shard, machine);
    }
}

/// Does nothing if the Cluster has not opted in, and only wakes a removal that is under way.
pub(super) fn start_on(shard: &Arc<Shard>, machine: &Decoded<Machine>) {
    let pool = shard.fleet.pool_of(machine);
    if let Some(cluster) = shard.fleet.cluster(&machine.cluster())
        && !shard.fleet.is_in_other_shard(&cluster)
        && let Some(spec) = removal::spec_for(machine, &cluster, pool.as_ref().map(|it| &it.object))
    {
        let since = deletion_time(machine).unwrap_or_else(Timestamp::now);
        start(shard.clone(), spec, since, Some(machine.object.clone()));
    }
}

pub(crate) fn resume(shard: &Arc<Shard>, record: MachineRemoval) {
    let since = creation_time(&record).unwrap_or_default();
    start(shard.clone(), record.spec, since, None);
}

/// `since` is when the Machine was deleted, or else when its removal began.
fn start(
    shard: Arc<Shard>,
    spec: MachineRemovalSpec,
    since: Timestamp,
    first_sight: Option<Machine>,
) {
    let (cluster, uid) = (spec.cluster_ref(), &spec.machine_uid);
    shard.queues.reserve(
        cluster,
        uid,
        removal::ticket(&spec, first_sight.as_ref().and_then(deletion_time)),
    );
    let (tasks, settings) = (shard.removals.clone(), shard.context.removal_settings);
    // This outlasts a crash of the task, so a removal that keeps crashing still grows old.
    let start = shard
        .context
        .metrics
        .of(Some(&spec.cluster_ref()))
        .start_removal(since);
    tasks.ensure(machine_reference(&spec), move |trigger| {
        let removal = Removal::new(
            spec.clone(),
            settings,
            first_sight.as_ref(),
            fastrand::f64(),
        );
        run(shard.clone(), removal, since, start.clone(), trigger)
    });
}

async fn run(
    shard: Arc<Shard>,
    mut removal: Removal,
    since: Timestamp,
    start: Arc<RemovalStart>,
    trigger: Arc<Trigger>,
) {
    shard.fleet.synced().await;
    wait_in_a_burst(&shard, removal.spec()).await;
    let mut task = Task::new(shard.clone(), removal.spec(), since, trigger).await;
    let mut events = vec![task.observe(removal.spec())];
    loop {
        for event in events {
            let actions;
            (removal, actions) = step(removal, event, Timestamp::now());
            task.claim.update(
                removal.standing(),
                removal.node(),
                removal.blocker_of_slot(),
            );
            task.report.count_time(removal.status());
            // One that waits a weekend for its drain window is not stuck, so time spent queued or held is left out.
            let waited = removal.status().time_queued_or_held(Timestamp::now());
            *start.time.lock() = time::later(since, waited);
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

async fn wait_in_a_burst(shard: &Shard, spec: &MachineRemovalSpec) {
    let (fleet, name, now) = (&shard.fleet, spec.cluster_ref(), Timestamp::now());
    let mut changes = fleet.changes(name.clone(), Some(spec.machine_uid.clone()));
    let latest = || fleet.machine(&spec.namespace, &spec.machine, &spec.machine_uid);
    // An earlier leader may be in the middle of the drain.
    if let Some(machine) = latest().filter(|it| shard.was_deleted_under_this_leader(it))
        && let Some(cluster) = fleet.cluster(&name)
        && burst::must_wait(
            &machine,
            &fleet.pacing(&cluster, &spec.machine_deployment),
            &fleet.machines_of(&name),
            now,
        )
    {
        let is_unseen = || latest().is_some_and(|it| !burst::wait_left(&it, now).is_zero());
        let seen = async { while is_unseen() && changes.changed().await.is_ok() {} };
        let _ = timeout(burst::wait_left(&machine, now), seen).await;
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
    /// The Machine of the last view that had one.
    machine: Arc<Decoded<Machine>>,
    /// A permit to patch the Machine that was waited for. It is given back unless the next step still wants the patch.
    permit: Option<OwnedSemaphorePermit>,
    work: FuturesUnordered<BoxFuture<'static, Completed>>,
    /// The events of the call under way.
    call: BoxStream<'static, Event>,
    wake_in: Duration,
    report: RemovalReport,
    claim: Claim,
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
        let (cluster, uid) = (spec.cluster_ref(), &spec.machine_uid);
        // A task that was resumed from its record learns only now when its Machine was deleted.
        let machine = shard.fleet.machine(&spec.namespace, &spec.machine, uid);
        let is_ahead = machine.as_ref().is_some_and(|it| !is_deleting(&**it));
        let machine = machine.unwrap_or_default();
        let deleted = deletion_time(&*machine).unwrap_or(since);
        let context = &shard.context;
        Self {
            trigger,
            claim: shard.queues.claim(
                cluster.clone(),
                uid,
                removal::ticket(spec, (!is_ahead).then_some(deleted)),
            ),
            changes: shard.fleet.changes(cluster, Some(uid.clone())),
            record: Arc::new(StoredRecord::new(&context.client, uid)),
            providers: read_providers(&shard, spec).await,
            providers_read: Some(Instant::now()),
            machine,
            permit: None,
            work: FuturesUnordered::new(),
            call: stream::pending().boxed(),
            wake_in: Duration::ZERO,
            report: RemovalReport::new(&context.events, &context.metrics, spec, deleted),
            shard,
        }
    }

    fn observe(&mut self, spec: &MachineRemovalSpec) -> Event {
        self.trigger.clear();
        self.changes.mark_unchanged();
        let (fleet, name) = (&self.shard.fleet, spec.cluster_ref());
        let turn = self.claim.request(|| {
            // In a paused Cluster a slot would be given back at once, and requested again.
            let cluster = fleet.cluster(&name).filter(|it| !it.spec.paused)?;
            let (pool, now) = (&spec.machine_deployment, Timestamp::now());
            let pacing = fleet.pacing(&cluster, pool);
            Some(Slots {
                cluster: pacing.cluster.slots(now, || fleet.machines_of(&name).len()),
                pool: pacing
                    .pool
                    .slots(now, || fleet.machines_of_pool(&name, pool).len()),
            })
        });
        let view = fleet.view(spec, &self.providers, turn);
        if let Some(machine) = &view.machine {
            self.machine = machine.clone();
        }
        Event::Observed(view)
    }

    async fn next_events(&mut self, spec: &MachineRemovalSpec) -> Vec<Event> {
        self.permit = None;
        // A change comes first, so that no answer is acted on with a view that is known to be old.
        let done = tokio::select! {
            biased;
            Ok(()) = self.changes.changed() => None,
            () = self.claim.may_have_turn() => None,
            Some(event) = self.call.next() => return vec![event],
            Some(done) = self.work.next() => Some(done),
            () = self.trigger.wait(self.wake_in) => None,
        };
        let answer = done.and_then(|done| match done {
            Completed::Write(event) => Some(*event),
            Completed::WaitForPermit(permit) => {
                self.permit = permit;
                Some(Event::MachinePatched(Ok(())))
            }
            Completed::ProviderRead(providers) => {
                (self.providers, self.providers_read) = (providers, Some(Instant::now()));
                None
            }
        });
        if let Some(Event::RecordOpened(Ok(opened))) = &answer {
            self.report.opened(opened.newer_status.as_ref());
        }
        Vec::from_iter([self.observe(spec)].into_iter().chain(answer))
    }

    fn perform(&mut self, action: Action, removal: &Removal) {
        match action {
            Action::OpenRecord => self.open_record(removal.spec().clone()),
            Action::SaveRecord(status) => {
                let record = self.record.clone();
                let save = async move { record.save(*status).await };
                self.write(save, "save a removal's record", Event::RecordSaved);
            }
            Action::PatchMachine(changes, pin) => self.patch_machine(changes, pin),
            Action::WriteCondition(condition) => {
                let (client, machine) = (self.shard.context.client.clone(), self.machine.clone());
                let write = async move {
                    ignore_stale(match condition {
                        Some(condition) => marks::set_condition(&client, &machine, condition).await,
                        None => marks::remove_condition(&client, &machine).await,
                    })
                };
                self.write(
                    write,
                    "update a Machine's condition",
                    Event::ConditionWritten,
                );
            }
            Action::Call(call) => self.call(call, removal),
            Action::CancelCall => self.call = stream::pending().boxed(),
            Action::Report => self.report.update(removal.spec(), removal.status()),
            Action::WakeIn(duration) => self.wake_in = duration,
            Action::Stop => {}
        }
    }

    fn call(&mut self, call: Call, removal: &Removal) {
        let (spec, status) = (removal.spec(), removal.status());
        let starting = calls::start(self.shard.context.clone(), call);
        let starting = starting.instrument(trace::log_span(spec, status));
        let starting = match trace::current_span(spec, status) {
            Some(span) => span.around(starting).boxed(),
            None => starting.boxed(),
        };
        self.call = starting.flatten_stream().fuse().boxed();
    }

    fn write<T: 'static>(
        &self,
        write: impl Future<Output = kube::Result<T>> + Send + 'static,
        what: &'static str,
        answer: fn(Result<T, String>) -> Event,
    ) {
        let answer = write.map(move |result| answer(result.map_err(|error| logged(what, &error))));
        self.work
            .push(answer.map(Box::new).map(Completed::Write).boxed());
    }

    fn open_record(&self, spec: MachineRemovalSpec) {
        // If the Machine still has the hook and was deleted after this process began to lead, no earlier leader can have
        // made a record for it.
        let is_likely_new = marks::has_hook(&self.machine)
            && self.shard.was_deleted_under_this_leader(&self.machine);
        let record = self.record.clone();
        let open = async move {
            let new = |name: &str| {
                let mut record = MachineRemoval::new(name, spec.clone());
                record.spec.traceparent = trace::begin(&spec);
                // Only the leader writes a record, and tracking who owns each field makes every write dearer.
                // One empty entry is how the API server is told not to.
                record.metadata.managed_fields = Some(vec![Default::default()]);
                record
            };
            let (record, has_changed) = record.open(new, is_likely_new).await?;
            let (spec, newer_status) = (record.spec, record.status.filter(|_| has_changed));
            Ok(Box::new(OpenedRecord { spec, newer_status }))
        };
        self.write(open, "open a removal's record", Event::RecordOpened);
    }

    /// Only a few patches are sent at once. A patch that had to wait for a permit would be out of date, so it is not
    /// sent. Once the permit comes, `step` is told that the patch has ended, and decides again.
    fn patch_machine(&mut self, changes: Annotations, pin: Pin) {
        let (shard, machine) = (self.shard.clone(), self.machine.clone());
        let permits = shard.handover_permits.clone();
        let try_acquire = || permits.clone().try_acquire_owned().ok();
        let Some(permit) = self.permit.take().or_else(try_acquire) else {
            let wait = permits.acquire_owned().map(Result::ok);
            return self.work.push(wait.map(Completed::WaitForPermit).boxed());
        };
        let patch = async move {
            let result = patch_with_permit(&shard, &machine, changes, pin, permit).await;
            let result = result.map_err(|error| PatchError {
                message: logged("patch a Machine", &error),
                is_refusal: is_refusal(&error),
            });
            Completed::Write(Box::new(Event::MachinePatched(result)))
        };
        self.work.push(patch.boxed());
    }

    fn read_providers_if_due(&mut self, removal: &Removal) {
        let interval = match removal.state() {
            _ if removal.awaits_providers() => LOOKUP_LIFE,
            State::Queued | State::Held | State::DrainedAhead => LOOKUP_INTERVAL_WHILE_WAITING,
            _ if removal.status().handover.is_none() => LOOKUP_INTERVAL_UNDER_HOOK,
            _ => LOOKUP_INTERVAL_AFTER_HOOK,
        };
        let is_old = |read: &mut Instant| read.elapsed() >= interval;
        if self.providers_read.take_if(is_old).is_some() {
            let (shard, spec) = (self.shard.clone(), removal.spec().clone());
            let read = async move { read_providers(&shard, &spec).await };
            self.work.push(read.map(Completed::ProviderRead).boxed());
        }
    }
}

async fn read_providers(shard: &Shard, spec: &MachineRemovalSpec) -> ProviderObjects {
    let cluster = shard.fleet.cluster(&spec.cluster_ref());
    let cluster = cluster.as_ref().map(|it| &it.object);
    shard.context.providers.of_removal(spec, cluster).await
}
