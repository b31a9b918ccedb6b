//! Running one NodeMaintenance: step its machine, make the calls, and save the status.
//!
//! The finalizer goes on just before the first Node is marked, so an object that cannot begin can always be deleted. It
//! comes off once no Node has a hold of it.

mod slots;
mod terms;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use jiff::Timestamp;
use kube::api::Patch;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Api, Resource, ResourceExt};
use offramp::drain::v1::HoldStage;
use offramp::{Blocker, BlockerReason};
use offramp_decide::Backoff;
use offramp_decide::maintenance::{self, Action, Call, Goal, Lane, Maintenance, Situation};
use offramp_drive::Lanes;
use offramp_kinds::marks::{self, maintenance::MAINTENANCE};
use offramp_kinds::records::{MaintenancePhase, MaintenanceStatus, NodeMaintenance};
use offramp_kinds::{Decoded, is_deleting, reference};
use offramp_runtime::RecordedSpan;
use serde_json::json;

use self::slots::Slots;
use self::terms::Terms;
use super::Shard;
use super::tasks::{Trigger, back_off};
use crate::report::MaintenanceReport;

pub(crate) type Maintenances = Store<Decoded<NodeMaintenance>>;

/// A status that changes with each of 5,000 marks is saved at most this often.
const PAUSE_AFTER_SAVE: Duration = Duration::from_millis(100);
/// For an object that cannot be worked on. Its Cluster's changes trigger nothing.
const RECHECK: Duration = Duration::from_secs(2);

pub(crate) fn follow(shard: &Arc<Shard>, store: &Maintenances, object: &Decoded<NodeMaintenance>) {
    if object.is_over() {
        return;
    }
    let (tasks, reference) = (shard.maintenances.clone(), object.object_ref(&()));
    // Taken here, so that no removal gets the slots of Nodes that an earlier leader has taken out.
    let reserved = parking_lot::Mutex::new(
        (!tasks.is_running(&reference)).then(|| Slots::resume(shard, object)),
    );
    let (shard, store, first_sight) = (shard.clone(), store.clone(), Arc::new(object.clone()));
    tasks.ensure(reference, move |trigger| {
        let slots = reserved
            .lock()
            .take()
            .unwrap_or_else(|| Slots::resume(&shard, &first_sight));
        Task::new(shard.clone(), store.clone(), first_sight.clone(), slots).run(trigger)
    });
}

struct Task {
    shard: Arc<Shard>,
    store: Maintenances,
    object: Arc<Decoded<NodeMaintenance>>,
    machine: Option<Maintenance>,
    saved: MaintenanceStatus,
    lanes: Lanes,
    slots: Slots,
    /// The write of the object that is under way. It returns the status, if it has saved one.
    writing: Fuse<BoxFuture<'static, Result<Option<MaintenanceStatus>, String>>>,
    backoff: Backoff,
    write_failure: Option<String>,
    report: MaintenanceReport,
}

impl Task {
    fn new(
        shard: Arc<Shard>,
        store: Maintenances,
        object: Arc<Decoded<NodeMaintenance>>,
        slots: Slots,
    ) -> Self {
        let object = store
            .get(&ObjectRef::from_obj(&*object))
            .filter(|it| it.uid() == object.uid())
            .unwrap_or(object);
        Self {
            report: MaintenanceReport::new(&shard.context.events, &shard.context.metrics, &object),
            saved: object.status.clone().unwrap_or_default(),
            shard,
            store,
            object,
            machine: None,
            lanes: Lanes::default(),
            slots,
            writing: Fuse::terminated(),
            backoff: Backoff::default(),
            write_failure: None,
        }
    }

    async fn run(mut self, trigger: Arc<Trigger>) {
        loop {
            trigger.clear();
            let latest = self.store.get(&ObjectRef::from_obj(&*self.object));
            let Some(object) = latest.filter(|it| it.uid() == self.object.uid()) else {
                return;
            };
            self.object = object;
            if self.object.is_over() {
                return;
            }
            let wake_in = self.step();
            tokio::select! {
                () = trigger.wait(wake_in) => {}
                (lane, answer) = self.lanes.next() => {
                    if let Some(machine) = &mut self.machine {
                        machine.hear(&lane, answer, Timestamp::now());
                    }
                }
                written = &mut self.writing => self.wrote(written),
            }
        }
    }

    /// Returns the time until the next step.
    fn step(&mut self) -> Duration {
        let now = Timestamp::now();
        let (spec, goal, mut obstacles) = match terms::of(&self.object, &self.shard, now) {
            Terms::Work {
                spec,
                goal,
                obstacles,
            } => (spec, goal, obstacles),
            Terms::Idle(blockers) => {
                self.stand_by(blockers, now);
                return RECHECK;
            }
            Terms::Over => {
                self.end_with_nothing_to_restore(now);
                return RECHECK;
            }
        };
        let is_unguarded = !self.object.has_finalizer() && !self.saved.phase.is_final();
        let goal = if is_unguarded { Goal::Stop } else { goal };
        obstacles.extend(self.write_blocker());
        let resume = || Maintenance::resume((*spec).clone(), self.saved.clone(), fastrand::f64());
        let mut machine = self.machine.take().unwrap_or_else(resume);
        machine.set_spec(*spec);
        let granted = self.slots.request(&self.shard, goal == Goal::Run, now);
        for action in machine.step(
            &Situation {
                goal,
                obstacles,
                granted,
                saved: Some(&self.saved),
            },
            now,
        ) {
            self.perform(action, &machine);
        }
        let has_new_claim = self.slots.update(&self.shard, &machine, now);
        self.report.update(machine.take_news(), machine.status());
        if *machine.status() != self.saved {
            self.save(machine.status().clone());
        } else if self.saved.phase.is_final() && self.object.has_finalizer() {
            self.set_finalizer(false);
        } else if is_unguarded && machine.may_begin() {
            self.set_finalizer(true);
        }
        let wake_in = if has_new_claim {
            Duration::ZERO
        } else {
            machine.wake_in()
        };
        self.machine = Some(machine);
        wake_in
    }

    fn perform(&mut self, action: Action, machine: &Maintenance) {
        let (lane, mut call) = match action {
            Action::Cancel(lane) => return self.lanes.cancel(&lane),
            Action::Call(lane, call) => (lane, call),
        };
        let mut traceparent = match &lane {
            Lane::Mark(node) | Lane::Drain(node) => {
                machine.hold_on(node).map(|it| it.traceparent.clone())
            }
            Lane::Pool | Lane::Command(_) => None,
        };
        if let Call::Mark(request) = &mut call
            && let Some(hold) = request
                .hold
                .as_mut()
                .filter(|it| it.stage() == HoldStage::Draining && it.traceparent.is_empty())
        {
            hold.traceparent = RecordedSpan::new_root();
            traceparent = Some(hold.traceparent.clone());
        }
        // The listings and the soft taints would each be a trace of their own.
        let span = traceparent
            .and_then(|it| RecordedSpan::root(&it))
            .unwrap_or_else(RecordedSpan::unsampled);
        self.lanes.start(
            lane,
            span.around(offramp_drive::start_call(
                self.shard.context.drain.clone(),
                call,
            )),
        );
    }

    /// With no `blockers`, the status is left to whoever else works on the object.
    fn stand_by(&mut self, blockers: Option<Vec<Blocker>>, now: Timestamp) {
        (self.machine, self.lanes) = (None, Lanes::default());
        let Some(blockers) = blockers else {
            self.saved = self.object.status.clone().unwrap_or_default();
            return self.report.stand_by();
        };
        let mut status = self.saved.clone();
        maintenance::set_blockers(&mut status, blockers, now);
        self.report.update(Vec::new(), &status);
        if status != self.saved {
            self.save(status);
        }
    }

    fn end_with_nothing_to_restore(&mut self, now: Timestamp) {
        (self.machine, self.lanes) = (None, Lanes::default());
        if self.object.has_finalizer()
            && (is_deleting(&*self.object) || self.saved.phase.is_final())
        {
            self.set_finalizer(false);
        } else if !self.saved.phase.is_final() && !is_deleting(&*self.object) {
            let mut status = self.saved.clone();
            if self.object.has_finalizer() && self.writing.is_terminated() {
                self.report.lost_cluster(&self.object.request_name());
            }
            status.phase = MaintenancePhase::Restoring;
            maintenance::finish(&mut status, now);
            self.save(status);
        }
    }

    fn write_blocker(&self) -> Option<Blocker> {
        let message = format!(
            "the NodeMaintenance cannot be written: {}",
            self.write_failure.as_ref()?
        );
        let blocker = Blocker::passing(
            BlockerReason::ServiceFailing,
            reference(&*self.object),
            message,
        );
        Some(
            blocker.with_remedy(
                "Check the management cluster's API server, and its admission webhooks.",
            ),
        )
    }

    /// Only the leader writes the status, so it is replaced whole. The test keeps it off a later object of this name.
    fn save(&mut self, status: MaintenanceStatus) {
        let (api, name) = (self.api(), self.object.name_any());
        let operations = json!([
            {"op": "test", "path": "/metadata/uid", "value": self.object.uid()},
            {"op": "add", "path": "/status", "value": status},
        ]);
        self.write(async move {
            let patch = Patch::<()>::Json(
                serde_json::from_value(operations).map_err(kube::Error::SerdeError)?,
            );
            api.patch_status(&name, &marks::patch_params(), &patch)
                .await?;
            Ok(Some(status))
        });
    }

    fn set_finalizer(&mut self, wanted: bool) {
        let (shard, object) = (self.shard.clone(), self.object.clone());
        self.write(async move {
            shard
                .patch(
                    &object.object,
                    &marks::finalizer_patch(&*object, MAINTENANCE, wanted),
                )
                .await?;
            Ok(None)
        });
    }

    /// Does nothing while another write is under way. The step after that one decides again.
    fn write(
        &mut self,
        write: impl Future<Output = kube::Result<Option<MaintenanceStatus>>> + Send + 'static,
    ) {
        if !self.writing.is_terminated() {
            return;
        }
        let mut backoff = self.backoff;
        let writing = async move {
            let result = write.await;
            match &result {
                Ok(_) => tokio::time::sleep(PAUSE_AFTER_SAVE).await,
                Err(_) => back_off(&mut backoff).await,
            }
            result.map_err(|error| super::logged("write a NodeMaintenance", &error))
        };
        self.writing = writing.boxed().fuse();
    }

    fn wrote(&mut self, result: Result<Option<MaintenanceStatus>, String>) {
        // A status that says why the finalizer is refused is saved, and does not disprove that.
        if !matches!(result, Ok(Some(_))) || self.object.has_finalizer() {
            self.write_failure = result.as_ref().err().cloned();
        }
        match result {
            Ok(saved) => {
                if self.write_failure.is_none() {
                    self.backoff.reset();
                }
                if let Some(saved) = saved {
                    self.saved = saved;
                }
            }
            Err(_) => {
                self.backoff.failed(0.0);
            }
        }
    }

    fn api(&self) -> Api<Decoded<NodeMaintenance>> {
        Api::namespaced(
            self.shard.context.client.clone(),
            &self.object.namespace().unwrap_or_default(),
        )
    }
}
