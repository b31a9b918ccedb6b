//! Following one Cluster's teardown: keeping its record while it lives, holding it with a finalizer, and sweeping once
//! its provider has finished with the machines.
//!
//! Each round reads the Cluster, lets `offramp_decide::teardown` decide, saves the record, and only then acts.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;
use offramp::drain::v1::{ListVolumesRequest, ListVolumesResponse};
use offramp::infra_teardown::v1::teardown_target::Target;
use offramp::infra_teardown::v1::{
    PlanTeardownRequest, TeardownRequest, TeardownResponse, TeardownTarget,
};
use offramp::{Failure, ObjectRef, trace};
use offramp_decide::teardown::{self, Action, Answers, Situation, Stage, options, volumes};
use offramp_decide::{Backoff, Lookup};
use offramp_kinds::capi::Cluster;
use offramp_kinds::records::{ClusterTeardown, ClusterTeardownSpec, TeardownStatus};
use offramp_kinds::{Decoded, capa, is_deleting, marks};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::Shard;
use super::records::StoredRecord;
use super::tasks::{Trigger, back_off};
use crate::report::{TeardownReport, capi_reference};

const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// How often the provider's object is read, while the Cluster is deleting.
const RECHECK: Duration = Duration::from_secs(2);
const RECHECK_WHILE_LIVING: Duration = Duration::from_secs(3600);
/// About a minute of tries, for a record whose Cluster has gone.
const TRIES_WITHOUT_CLUSTER: u32 = 6;

pub(crate) fn follow(shard: &Arc<Shard>, cluster: &Decoded<Cluster>) {
    let is_usable = cluster.error.is_none() && !shard.fleet.is_in_other_shard(cluster);
    if is_usable && teardown::needs_task(cluster, shard.context.infra_teardown.is_some()) {
        let spec = ClusterTeardownSpec {
            namespace: cluster.namespace().unwrap_or_default(),
            cluster: cluster.name_any(),
            cluster_uid: cluster.uid().unwrap_or_default(),
        };
        start(shard.clone(), spec);
    }
}

pub(crate) fn resume(shard: &Arc<Shard>, record: ClusterTeardown) {
    start(shard.clone(), record.spec);
}

fn start(shard: Arc<Shard>, spec: ClusterTeardownSpec) {
    let cluster = cluster_reference(&spec);
    let tasks = shard.teardowns.clone();
    let work = move |trigger| run(shard.clone(), spec.clone(), trigger);
    tasks.ensure(cluster, work);
}

fn cluster_reference(spec: &ClusterTeardownSpec) -> ObjectReference {
    capi_reference("Cluster", &spec.namespace, &spec.cluster, &spec.cluster_uid)
}

async fn run(shard: Arc<Shard>, spec: ClusterTeardownSpec, trigger: Arc<Trigger>) {
    shard.fleet.synced().await;
    let mut task = Task {
        changes: shard.fleet.changes(spec.cluster_ref(), None),
        record: StoredRecord::new(&shard.context.client, &spec.cluster_uid),
        status: TeardownStatus::default(),
        answers: Answers::default(),
        provider: Lookup::Unknown,
        next_call: None,
        volume_reading: JoinSet::new(),
        next_volume_reading: Instant::now(),
        backoff: Backoff::default(),
        report: TeardownReport::default(),
        shard,
        spec,
        trigger,
    };
    while let Err(error) = task.follow_record().await {
        tracing::warn!(%error, cluster = %task.spec.cluster_ref(), "cannot save a teardown's record or patch its Cluster");
        if task.cluster().is_none() && task.backoff.failures() >= TRIES_WITHOUT_CLUSTER {
            return;
        }
        back_off(&mut task.backoff).await;
    }
}

struct Task {
    shard: Arc<Shard>,
    spec: ClusterTeardownSpec,
    trigger: Arc<Trigger>,
    changes: watch::Receiver<()>,
    record: StoredRecord<ClusterTeardown>,
    status: TeardownStatus,
    answers: Answers,
    /// The provider's object, as the last decision saw it.
    provider: Lookup,
    /// No call is made in this stage before this time.
    next_call: Option<(Stage, Instant)>,
    /// At most one. It runs beside the other calls, because a control plane that is going may never answer.
    volume_reading: JoinSet<Result<ListVolumesResponse, Failure>>,
    next_volume_reading: Instant,
    backoff: Backoff,
    report: TeardownReport,
}

impl Task {
    async fn follow_record(&mut self) -> kube::Result<()> {
        let new = |name: &str| ClusterTeardown::new(name, self.spec.clone());
        let (record, has_changed) = self.record.open(new, false).await?;
        let mut saved = record.status.clone().unwrap_or_default();
        if has_changed && record.status.is_some() {
            self.status = saved.clone();
            self.answers = Answers::default();
            self.next_call = None;
        }
        loop {
            self.trigger.clear();
            self.changes.mark_unchanged();
            let cluster = self.cluster();
            let action = self.decide(cluster.as_deref()).await;
            // The record is saved before the action. That matters most for links: once a sweep has detached a resource
            // from the VPC, only the record says that it belonged there.
            if self.status != saved {
                self.record.save(self.status.clone()).await?;
                self.report.saved(
                    &self.shard.context.events,
                    cluster_reference(&self.spec),
                    &saved,
                    &self.status,
                );
                saved = self.status.clone();
            }
            if action == Action::Stop {
                return Ok(());
            }
            self.perform(action, cluster.as_deref().map(|it| &it.object))
                .await?;
            self.backoff.reset();
        }
    }

    fn cluster(&self) -> Option<Arc<Decoded<Cluster>>> {
        let cluster = self.shard.fleet.cluster(&self.spec.cluster_ref())?;
        (cluster.metadata.uid.as_ref() == Some(&self.spec.cluster_uid)).then_some(cluster)
    }

    async fn decide(&mut self, cluster: Option<&Decoded<Cluster>>) -> Action {
        if cluster.is_some_and(|cluster| cluster.error.is_some()) {
            return Action::Wait;
        }
        let context = &self.shard.context;
        let cluster = cluster.map(|cluster| &cluster.object);
        let deleting = cluster.filter(|cluster| is_deleting(*cluster));
        self.provider = match deleting.and_then(capa::network_owner) {
            Some(object) => context.providers.get(&self.spec.namespace, object).await,
            None => Lookup::Unknown,
        };
        if deleting.is_some() && self.status.traceparent.is_empty() {
            let root = tracing::info_span!(
                parent: None, "teardown", otel.name = "tear down Cluster",
                offramp.cluster = %self.spec.cluster_ref(),
            );
            self.status.traceparent = trace::traceparent(&root).unwrap_or_default();
        }
        let situation = Situation {
            cluster,
            in_other_shard: cluster
                .is_some_and(|cluster| self.shard.fleet.is_in_other_shard(cluster)),
            provider: &self.provider,
            has_service: context.infra_teardown.is_some(),
            answers: self.answers,
            timeout: context.teardown_timeout,
            now: Timestamp::now(),
        };
        if let Some(Ok(answer)) = self.volume_reading.try_join_next() {
            volumes::record_answer(&mut self.status, answer, situation.now);
        }
        teardown::advance(&mut self.status, &situation)
    }

    fn read_volumes_if_due(&mut self) {
        let now = Instant::now();
        if !volumes::are_wanted(&self.status, &self.answers)
            || !self.volume_reading.is_empty()
            || now < self.next_volume_reading
        {
            return;
        }
        self.next_volume_reading = now + volumes::PAUSE;
        let context = self.shard.context.clone();
        let request = ListVolumesRequest {
            cluster: Some(self.spec.cluster_ref()),
        };
        let reading = async move { context.drain.list_volumes(request, CALL_DEADLINE).await };
        self.volume_reading
            .spawn(reading.instrument(self.step_span()));
    }

    fn step_span(&self) -> tracing::Span {
        let span = tracing::info_span!(
            parent: None, "step", otel.name = self.status.phase.name(),
            offramp.cluster = %self.spec.cluster_ref(),
        );
        trace::adopt(&span, &self.status.traceparent);
        span
    }

    /// `cluster` is None during the last look.
    async fn perform(&mut self, action: Action, cluster: Option<&Cluster>) -> kube::Result<()> {
        let now = Instant::now();
        let recheck_after = if cluster.is_none_or(is_deleting) {
            RECHECK
        } else {
            RECHECK_WHILE_LIVING
        };
        let mut wake_at = now + recheck_after;
        let stage = Stage::of(&self.status, cluster, &self.provider);
        if cluster.is_some() && action == Action::Plan {
            self.read_volumes_if_due();
        }
        match (action, cluster) {
            (Action::SetFinalizer(wanted), Some(cluster)) => {
                self.shard
                    .patch(
                        cluster,
                        &marks::finalizer_patch(cluster, marks::FINALIZER, wanted),
                    )
                    .await?;
                wake_at = now + RECHECK;
            }
            (Action::Plan | Action::Sweep, _) => match self.next_call {
                Some((chosen_for, due)) if chosen_for == stage && due > now => {
                    wake_at = wake_at.min(due)
                }
                _ => {
                    self.call(action, stage, cluster).await;
                    return Ok(());
                }
            },
            _ => {}
        }
        let _ = timeout_at(wake_at, self.changes.changed()).await;
        Ok(())
    }

    async fn call(&mut self, action: Action, stage: Stage, cluster: Option<&Cluster>) {
        let shard = self.shard.clone();
        let Some(service) = &shard.context.infra_teardown else {
            return;
        };
        let span = self.step_span();
        let request = TeardownRequest {
            target: Some(TeardownTarget {
                target: Some(Target::Cluster(self.spec.cluster_ref())),
            }),
            options: cluster.map(options),
            links: self.status.links(),
            volume_ids: Vec::new(),
        };
        let gone_cluster_uid = cluster.map_or(self.spec.cluster_uid.clone(), |_| String::new());
        let calling = async {
            if action == Action::Sweep {
                return service.teardown(request, CALL_DEADLINE).await;
            }
            let request = PlanTeardownRequest {
                gone_cluster_uid,
                ..request.into()
            };
            let plan = service.plan_teardown(request, CALL_DEADLINE).await?.plan;
            Ok(TeardownResponse {
                plan,
                ..TeardownResponse::default()
            })
        };
        let answer = tokio::select! {
            answer = calling.instrument(span) => answer,
            () = self.until_terms_change(cluster) => return,
        };

        let pause = teardown::record_answer(
            &mut self.status,
            &mut self.answers,
            stage,
            answer,
            ObjectRef::new("Cluster", &self.spec.namespace, &self.spec.cluster),
            Timestamp::now(),
        );
        let due = Instant::now() + pause.mul_f64(1.0 + fastrand::f64() / 4.0);
        self.next_call = Some((stage, due));
    }

    /// Ends a call at once if the Cluster is paused, leaves the shard, or withdraws an opt-in.
    async fn until_terms_change(&mut self, decided: Option<&Cluster>) {
        let fleet = self.shard.fleet.clone();
        let terms = |cluster: &Cluster| {
            (
                cluster.is_paused(),
                fleet.is_in_other_shard(cluster),
                marks::teardown_mode(cluster),
                options(cluster),
            )
        };
        while self.cluster().map(|cluster| terms(&cluster)) == decided.map(terms) {
            if self.changes.changed().await.is_err() {
                return;
            }
        }
    }
}
