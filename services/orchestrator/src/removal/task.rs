//! Running one removal: look, decide, save, act, and again.

use std::{pin::pin, time::Duration};

use jiff::Timestamp;
use kube::Resource;
use offramp::trace;
use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{self, Annotations, Mode, Pin};
use offramp_kinds::records::{MachineRemovalSpec, RemovalStatus, Step};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{Instrument, Span};

use super::answers::{Answer, Entry};
use super::calls::{self, Experience};
use super::plan::{self, Action, Call, Plan};
use super::record::StoredRemoval;
use super::{handover, notice::Notice, report::Report, world::World};
use crate::shard::Shard;

const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
/// How often time alone, or a provider's object, may change the plan.
const RECHECK: Duration = Duration::from_secs(5);
/// A Machine whose patch hangs, or is undone, must not hold up the others.
const LONGEST_TURN: Duration = Duration::from_secs(2);

/// `first_sight` is the Machine as it was when its deletion was noticed. It may be gone by the time the record exists.
pub(super) async fn run(shard: &Shard, spec: MachineRemovalSpec, first_sight: Option<Machine>) {
    let mut task = Task {
        shard,
        changes: shard
            .fleet
            .changes(spec.cluster_ref(), Some(spec.machine_uid.clone())),
        spec,
        status: RemovalStatus::default(),
        world: World::default(),
        report: Report::default(),
        notice: Notice::default(),
        last_try: None,
        experience: Experience::default(),
        unrecorded_since: None,
        paused_call: None,
        step_span: None,
    };
    if let Some(machine) = &first_sight {
        plan::remember_identity(&mut task.status, machine);
    }
    let mut last_saved = None;
    while let Err(error) = task.follow_record(&mut last_saved).await {
        tracing::warn!(%error, machine = task.spec.machine, "cannot save a removal's record or patch its Machine");
        task.go_without_record(&error).await;
        tokio::time::sleep(PAUSE_AFTER_ERROR).await;
    }
}

struct Task<'a> {
    shard: &'a Shard,
    changes: watch::Receiver<()>,
    spec: MachineRemovalSpec,
    status: RemovalStatus,
    world: World,
    report: Report,
    notice: Notice,
    last_try: Option<Timestamp>,
    experience: Experience,
    /// Since when the record could not be saved.
    unrecorded_since: Option<Instant>,
    /// A call that is not to be made again before this time.
    paused_call: Option<(Call, Instant)>,
    step_span: Option<(Step, Span)>,
}

impl Task<'_> {
    async fn follow_record(&mut self, last_saved: &mut Option<RemovalStatus>) -> kube::Result<()> {
        let mut record = StoredRemoval::open(&self.shard.context.client, &self.spec).await?;
        self.spec = record.spec().clone();
        // What is in memory is newer than the record, unless somebody else has written since. A deleted record is restored.
        let untouched = last_saved
            .as_ref()
            .is_some_and(|saved| serde_json::json!(saved) == serde_json::json!(record.status()));
        if !untouched && *record.status() != RemovalStatus::default() {
            self.status = record.status().clone();
            self.report.resume(&self.status);
        }
        loop {
            self.changes.mark_unchanged();
            self.world.refresh(self.shard, &self.spec).await;
            let now = Timestamp::now();
            let mut status = self.status.clone();
            let action = self.plan(&mut status, now);
            self.status = status;

            let before = record.status().clone();
            record.save(&mut self.status, now).await?;
            (*last_saved, self.unrecorded_since) = (Some(self.status.clone()), None);
            let span = self.span();
            span.in_scope(|| {
                self.report
                    .saved(&self.shard.context, &self.spec, &before, &self.status)
            });
            if self.perform(action, now).instrument(span).await? {
                return Ok(());
            }
        }
    }

    /// Nothing is done off the record, so the fall-back is all that is left.
    async fn go_without_record(&mut self, error: &kube::Error) {
        let since = *self.unrecorded_since.get_or_insert_with(Instant::now);
        if self
            .shard
            .context
            .timeouts
            .fallback
            .is_none_or(|limit| since.elapsed() < limit)
        {
            return;
        }
        self.world.refresh(self.shard, &self.spec).await;
        self.show().await;
        let Some((cluster, machine)) = self
            .world
            .cluster
            .as_deref()
            .zip(self.world.machine.as_deref())
        else {
            return;
        };
        let may_unhook =
            marks::has_hook(machine) && !machine.is_paused(cluster) && !cluster.is_moving();
        if may_unhook
            && self
                .shard
                .annotate(machine, vec![(marks::HOOK, None)], Pin::Uid)
                .await
                .is_ok()
        {
            let note =
                format!("the removal cannot be recorded, so Cluster API goes on alone: {error}");
            self.shard
                .context
                .events
                .warning(machine.object_ref(&()), "RecordFailing", &note);
        }
    }

    fn plan(&self, status: &mut RemovalStatus, now: Timestamp) -> Action {
        Plan {
            spec: &self.spec,
            status,
            world: &self.world,
            timeouts: self.shard.context.timeouts,
            last_try: self.last_try,
            now,
        }
        .advance()
    }

    /// True once the removal is over.
    async fn perform(&mut self, action: Action, decided_at: Timestamp) -> kube::Result<bool> {
        match action {
            Action::Annotate(changes) => self.annotate(changes, decided_at).await?,
            Action::Stop => {
                self.show().await;
                return Ok(true);
            }
            Action::Wait => {
                self.show().await;
                let _ = timeout(RECHECK, self.changes.changed()).await;
            }
            Action::Call(call) => self.call(call, decided_at).await,
        }
        Ok(false)
    }

    async fn annotate(&mut self, changes: Annotations, decided_at: Timestamp) -> kube::Result<()> {
        let turn = self.shard.handovers.acquire().await;
        self.world.read_caches(&self.shard.fleet, &self.spec);
        let is_still_due = self.would_decide(&Action::Annotate(changes.clone()), decided_at);
        let Some(machine) = self.world.machine.as_deref().filter(|_| is_still_due) else {
            return Ok(());
        };
        let mut patching = pin!(handover::patch(
            self.shard,
            machine,
            changes,
            &mut self.changes
        ));
        if let Ok(result) = timeout(LONGEST_TURN, &mut patching).await {
            return result;
        }
        drop(turn);
        patching.await
    }

    async fn show(&mut self) {
        let Some((cluster, machine)) = self
            .world
            .cluster
            .as_deref()
            .zip(self.world.machine.as_deref())
        else {
            return;
        };
        if self.spec.mode == Mode::Manage
            && !machine.is_paused(cluster)
            && !self.world.sighting.moved
        {
            self.notice.update(self.shard, machine, &self.status).await;
        }
    }

    async fn call(&mut self, call: Call, decided_at: Timestamp) {
        let same_kind =
            |other: &Call| std::mem::discriminant(other) == std::mem::discriminant(&call);
        if let Some((_, until)) = self
            .paused_call
            .filter(|(paused, until)| same_kind(paused) && *until > Instant::now())
        {
            self.show().await;
            let _ = timeout_at(until, self.changes.changed()).await;
            return;
        }
        let (shard, spec, status, experience) = (
            self.shard,
            self.spec.clone(),
            self.status.clone(),
            self.experience,
        );
        let started = Instant::now();
        let answer = tokio::select! {
            answer = calls::make(&shard.context, call, &spec, &status, experience) => answer,
            () = self.until_plan_changes(call, decided_at) => return,
        };
        self.experience.learn(&answer, started.elapsed());
        self.write_down(call, answer);
    }

    /// Ends a call at once if the Cluster is paused, released or deleted meanwhile.
    async fn until_plan_changes(&mut self, call: Call, decided_at: Timestamp) {
        self.show().await;
        loop {
            let _ = timeout(RECHECK, self.changes.changed()).await;
            self.world.refresh(self.shard, &self.spec).await;
            if !self.would_decide(&Action::Call(call), decided_at) {
                return;
            }
        }
    }

    fn would_decide(&self, action: &Action, decided_at: Timestamp) -> bool {
        self.plan(&mut self.status.clone(), decided_at) == *action
    }

    fn write_down(&mut self, call: Call, answer: Answer) {
        let now = Timestamp::now();
        self.paused_call = Some((
            call,
            Instant::now() + calls::pause_after(&answer, &self.spec, &self.status),
        ));
        self.last_try = Some(now);
        let override_setting = self
            .world
            .cluster
            .as_deref()
            .map(|cluster| marks::duration(cluster, marks::OVERRIDE_PDBS_AFTER));
        let ignored_setting = override_setting
            .and_then(Result::err)
            .map(|blocker| *blocker);
        Entry {
            spec: &self.spec,
            status: &mut self.status,
            ignored_setting,
            now,
        }
        .write(answer);
    }

    /// Each step's span descends from the record's trace context, which is what survives a restart.
    fn span(&mut self) -> Span {
        let step = self.status.step;
        if let Some((_, span)) = self
            .step_span
            .as_ref()
            .filter(|(current, _)| *current == step)
        {
            return span.clone();
        }
        let span = tracing::info_span!(
            parent: None, "step", otel.name = format!("{step:?}"),
            offramp.cluster = %self.spec.cluster_ref(), offramp.machine = self.spec.machine, trace_id = self.status.trace_id,
        );
        trace::adopt(&span, &self.spec.traceparent);
        self.step_span.insert((step, span)).1.clone()
    }
}
