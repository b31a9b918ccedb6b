//! Following one Cluster: look, decide, save, act, and again.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::Api;
use offramp::infra_teardown::v1::{
    PlanTeardownRequest, TeardownOptions, TeardownRequest, TeardownTarget, teardown_target::Target,
};
use offramp::{ErrorReason, Failure, trace};
use offramp_kinds::api::ignore_stale;
use offramp_kinds::capi::Cluster;
use offramp_kinds::records::{
    ClusterTeardown, ClusterTeardownSpec, StoredRef, TeardownPhase, TeardownStatus,
};
use offramp_kinds::{capa, is_deleting, is_true, marks, reference};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::Instrument;

use super::plan::{self, Action, Situation, Swept};
use super::report::Report;
use crate::bounded;
use crate::providers::Lookup;
use crate::records::{extend_capped, set_blocked, set_condition, write_params};
use crate::shard::{RETRY_AFTER_ERROR, Shard};

const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// How often the provider's object is read, while the Cluster is deleting.
const RECHECK: Duration = Duration::from_secs(2);
const PAUSE_WHILE_LIVING: Duration = Duration::from_secs(3600);
/// While a living Cluster's VPC is not on record yet.
const PAUSE_UNTIL_RECORDED: Duration = Duration::from_secs(20);
const PAUSE_WHILE_WAITING: Duration = Duration::from_secs(30);
const PAUSE_WHILE_BLOCKED: Duration = Duration::from_secs(5);

pub(super) async fn run(shard: &Shard, spec: ClusterTeardownSpec) {
    shard.fleet.synced().await;
    let changes = shard.fleet.changes(spec.cluster_ref(), None);
    let mut task = Task {
        shard,
        changes,
        spec,
        status: TeardownStatus::default(),
        swept: None,
        paused: None,
        report: Report::default(),
    };
    while let Err(error) = task.follow_record().await {
        tracing::warn!(%error, cluster = %task.spec.cluster_ref(), "cannot save a teardown's record or patch its Cluster");
        tokio::time::sleep(RETRY_AFTER_ERROR).await;
    }
}

struct Task<'a> {
    shard: &'a Shard,
    changes: watch::Receiver<()>,
    spec: ClusterTeardownSpec,
    status: TeardownStatus,
    swept: Option<Swept>,
    /// No call is made in this phase before this time.
    paused: Option<(TeardownPhase, Instant)>,
    report: Report,
}

impl Task<'_> {
    async fn follow_record(&mut self) -> kube::Result<()> {
        let (api, name) = (
            Api::<ClusterTeardown>::default_namespaced(self.shard.context.client.clone()),
            self.spec.cluster_uid.clone(),
        );
        let mut record = match bounded(api.get_opt(&name)).await? {
            Some(record) => record,
            None => {
                bounded(api.create(
                    &write_params(),
                    &ClusterTeardown::new(&name, self.spec.clone()),
                ))
                .await?
            }
        };
        let mut saved = record.status.clone().unwrap_or_default();
        if record.status.is_some() {
            (self.status, self.swept, self.paused) = (saved.clone(), None, None);
        }
        loop {
            self.changes.mark_unchanged();
            let (cluster, action) = self.look().await;
            // Links, above all, are saved before the call that may destroy them.
            if self.status != saved {
                record.status = Some(self.status.clone());
                record = bounded(api.replace_status(&name, &write_params(), &record)).await?;
                cluster.iter().for_each(|cluster| {
                    self.report
                        .saved(&self.shard.context.events, cluster, &saved, &self.status)
                });
                saved = self.status.clone();
            }
            let Some(cluster) = cluster.filter(|_| action != Action::Stop) else {
                return Ok(());
            };
            self.perform(action, &cluster).await?;
        }
    }

    fn cluster(&self) -> Option<Arc<Cluster>> {
        self.shard
            .fleet
            .cluster(&self.spec.cluster_ref())
            .filter(|cluster| cluster.metadata.uid.as_ref() == Some(&self.spec.cluster_uid))
    }

    async fn look(&mut self) -> (Option<Arc<Cluster>>, Action) {
        let (context, cluster) = (&self.shard.context, self.cluster());
        let deleting = cluster.as_deref().filter(|cluster| is_deleting(*cluster));
        let provider = match deleting.and_then(capa::network_owner) {
            Some(object) => context.providers.get(&self.spec.namespace, object).await,
            None => Lookup::Unknown,
        };
        if deleting.is_some() && self.status.traceparent.is_empty() {
            let root = tracing::info_span!(parent: None, "teardown", otel.name = "tear down Cluster", offramp.cluster = %self.spec.cluster_ref());
            self.status.traceparent = trace::traceparent(&root).unwrap_or_default();
        }
        let (has_service, patience, now) = (
            context.infra_teardown.is_some(),
            context.teardown_timeout,
            Timestamp::now(),
        );
        let situation = Situation {
            cluster: cluster.as_deref(),
            provider: &provider,
            has_service,
            swept: self.swept,
            patience,
            now,
        };
        let action = plan::advance(&mut self.status, &situation);

        let status = &mut self.status;
        set_condition(
            &mut status.conditions,
            "Finished",
            status.completion_time.is_some(),
            &format!("{:?}", status.phase),
            "",
            now,
        );
        set_blocked(&mut status.conditions, &status.blockers, now);
        (cluster, action)
    }

    async fn perform(&mut self, action: Action, cluster: &Cluster) -> kube::Result<()> {
        let recheck = Instant::now()
            + if is_deleting(cluster) {
                RECHECK
            } else {
                PAUSE_WHILE_LIVING
            };
        let pause = self
            .paused
            .filter(|(phase, until)| *phase == self.status.phase && *until > Instant::now());
        match (action, pause) {
            (Action::SetFinalizer(wanted), _) => {
                let patch = marks::finalizer_patch(cluster, wanted);
                let clusters = self.shard.api::<Cluster>(&self.spec.namespace);
                ignore_stale(
                    bounded(clusters.patch(&self.spec.cluster, &marks::patch_params(), &patch))
                        .await,
                )?;
                let _ = timeout(RECHECK, self.changes.changed()).await;
            }
            (Action::Plan | Action::Sweep, None) => self.call(action, cluster).await,
            (Action::Plan | Action::Sweep, Some((_, until))) => {
                drop(timeout_at(until.min(recheck), self.changes.changed()).await)
            }
            (Action::Wait | Action::Stop, _) => {
                drop(timeout_at(recheck, self.changes.changed()).await)
            }
        }
        Ok(())
    }

    async fn call(&mut self, action: Action, cluster: &Cluster) {
        let Some(service) = &self.shard.context.infra_teardown else {
            return;
        };
        let span = tracing::info_span!(parent: None, "step", otel.name = format!("{:?}", self.status.phase), offramp.cluster = %cluster.to_ref());
        trace::adopt(&span, &self.status.traceparent);
        let (target, links) = (
            Some(TeardownTarget {
                target: Some(Target::Cluster(cluster.to_ref())),
            }),
            self.status.links(),
        );
        let options = Some(options(cluster));
        let calling = async {
            if action == Action::Plan {
                let answer = service
                    .plan_teardown(
                        PlanTeardownRequest {
                            target,
                            options,
                            links,
                        },
                        CALL_DEADLINE,
                    )
                    .await?;
                return Ok((answer.plan.unwrap_or_default(), Vec::new(), false));
            }
            let answer = service
                .teardown(
                    TeardownRequest {
                        target,
                        options,
                        links,
                    },
                    CALL_DEADLINE,
                )
                .await?;
            Ok::<_, Failure>((answer.plan.unwrap_or_default(), answer.deleted, answer.done))
        };
        let answer = tokio::select! {
            answer = calling.instrument(span) => answer,
            () = self.until_terms_change(cluster) => return,
        };

        let (links_before, now) = (self.status.links.len(), Timestamp::now());
        let swept = match &answer {
            Ok((.., true)) => Swept::Clean,
            Err(failure) if failure.reason == ErrorReason::VpcUnknown => Swept::Nowhere,
            _ => Swept::Leftovers,
        };
        self.swept = Some(swept)
            .filter(|_| action == Action::Sweep && self.status.provider_gone_time.is_some());
        match answer {
            Ok((plan, deleted, _)) => {
                plan::write_plan(&mut self.status, plan, now);
                extend_capped(
                    &mut self.status.deleted,
                    deleted.iter().map(StoredRef::from),
                );
            }
            Err(failure) => {
                plan::write_failure(&mut self.status, &failure, reference(cluster), now)
            }
        }
        let pause = match self.status.phase {
            TeardownPhase::Recording
                if self.status.scope.is_some() && self.status.blockers.is_empty() =>
            {
                PAUSE_WHILE_LIVING
            }
            TeardownPhase::Recording if self.status.scope.is_some() => PAUSE_WHILE_LIVING / 12,
            TeardownPhase::Recording => PAUSE_UNTIL_RECORDED,
            TeardownPhase::Sweeping if self.status.links.len() > links_before => Duration::ZERO,
            TeardownPhase::Sweeping => PAUSE_WHILE_BLOCKED,
            _ => PAUSE_WHILE_WAITING,
        };
        self.paused = Some((
            self.status.phase,
            Instant::now() + pause.mul_f64(1.0 + fastrand::f64() / 4.0),
        ));
    }

    /// Ends a call at once if the Cluster is paused or an opt-in is withdrawn meanwhile.
    async fn until_terms_change(&mut self, decided: &Cluster) {
        let terms = |cluster: &Cluster| {
            (
                cluster.is_paused(),
                marks::teardown_mode(cluster),
                options(cluster),
            )
        };
        while self
            .cluster()
            .is_some_and(|cluster| terms(&cluster) == terms(decided))
            && self.changes.changed().await.is_ok()
        {}
    }
}

fn options(cluster: &Cluster) -> TeardownOptions {
    TeardownOptions {
        terminate_instances: is_true(cluster, marks::TERMINATE_INSTANCES),
        delete_protected: is_true(cluster, marks::DELETE_PROTECTED),
    }
}
