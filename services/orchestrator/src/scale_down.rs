//! The annotation that asks for a scale-down. Each value acts once, however often Git applies it.

use std::{future::ready, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;
use kube::runtime::controller::{self, Action, Controller};
use kube::runtime::{WatchStreamExt, reflector};
use offramp::scale_planner::v1::{ApplyScaleDownRequest, Plan, ScaleDown};
use offramp::{ClusterRef, Failure, text};
use offramp_kinds::capi::{Pool, PoolKind};
use offramp_kinds::marks::{self, Annotations, Mode, Pin};
use tracing::Instrument;

use crate::shard::{RETRY_AFTER_ERROR, Shard, retry_later, settled};
use crate::{events::Events, fleet};

const DEADLINE: Duration = Duration::from_secs(60);
const RECHECK_CLUSTER: Duration = Duration::from_secs(15);
const VALUES_REMEMBERED: usize = 16;
const CALLS_AT_ONCE: u16 = 64;

/// A value that has not been acted on.
struct Request<'a> {
    value: &'a str,
    /// The set's generation when it was asked for, once that is noted on the set. A scale-up since then makes it void.
    accepted_at: Option<i64>,
}

pub(crate) async fn run<K: PoolKind>(shard: Arc<Shard>) {
    if shard.context.scale_planner.is_none() {
        return;
    }
    let (store, writer) = reflector::store();
    let trim = |pool: &mut K| {
        fleet::trim_metadata(pool);
        pool.status = Default::default();
    };
    let pools = settled(
        shard.watch::<K>().modify(trim).reflect(writer),
        store.clone(),
    );
    let controller = Controller::for_stream(pools, store)
        .with_config(controller::Config::default().concurrency(CALLS_AT_ONCE));
    controller
        .run(reconcile, retry_later, shard)
        .for_each(|_| ready(()))
        .await;
}

fn request(pool: &Pool) -> Option<Request<'_>> {
    // Cluster API copies a MachineDeployment's annotations to its MachineSets.
    let value = pool
        .annotation(marks::SCALE_DOWN_TO)
        .filter(|_| pool.deployment().is_none())?
        .trim();
    let accepted = pool
        .annotation(marks::SCALE_DOWN_ACCEPTED)
        .and_then(|accepted| accepted.split_once(':'));
    let accepted_at = accepted
        .filter(|(_, it)| *it == value)
        .and_then(|(generation, _)| generation.parse().ok());
    Some(Request { value, accepted_at }).filter(|_| handled(pool).iter().all(|done| done != value))
}

fn handled(pool: &Pool) -> Vec<String> {
    pool.annotation(marks::SCALE_DOWN_HANDLED)
        .and_then(|values| serde_json::from_str(values).ok())
        .unwrap_or_default()
}

async fn reconcile<K: PoolKind>(pool: Arc<K>, shard: Arc<Shard>) -> kube::Result<Action> {
    let Some(Request { value, accepted_at }) = request(&pool) else {
        shard
            .scale_requests
            .lock()
            .remove(&pool.uid().unwrap_or_default());
        return Ok(Action::await_change());
    };
    let first_seen = generation_when_first_seen(&shard, &*pool, value);
    shard.fleet.synced().await;
    let cluster = ClusterRef::new(
        pool.namespace().unwrap_or_default(),
        &pool.spec.cluster_name,
    );
    let owner = shard.fleet.cluster(&cluster);
    if !owner.is_some_and(|it| marks::cluster_mode(&it) == Some(Mode::Manage) && !it.spec.paused) {
        return Ok(Action::requeue(RECHECK_CLUSTER));
    }
    let Some(generation) = accepted_at else {
        let accepted = vec![(
            marks::SCALE_DOWN_ACCEPTED,
            Some(format!("{first_seen}:{value}")),
        )];
        return annotate(&shard, &*pool, accepted, Pin::Version).await;
    };

    let span = tracing::info_span!(
        parent: None, "scale-down", otel.name = "scale down", offramp.cluster = %cluster, offramp.set = pool.name_any(),
    );
    let (events, about) = (&shard.context.events, pool.object_ref(&()));
    match apply(&shard, &*pool, cluster, value, generation)
        .instrument(span)
        .await
    {
        Err(failure) if failure.is_transient() => {
            tracing::warn!(%failure, set = pool.name_any(), "a scale-down will be tried again");
            return Ok(Action::requeue(RETRY_AFTER_ERROR));
        }
        Err(failure) => events.warning(
            about,
            "ScaleDownRefused",
            &format!("{} {}", failure.message, failure.remedy),
        ),
        Ok(plan) => tell(events, about, &plan, value),
    }
    let mut values = handled(&pool);
    values.insert(0, value.to_owned());
    values.truncate(VALUES_REMEMBERED);
    let done = vec![
        (marks::SCALE_DOWN_ACCEPTED, None),
        (
            marks::SCALE_DOWN_HANDLED,
            Some(serde_json::json!(values).to_string()),
        ),
    ];
    annotate(&shard, &*pool, done, Pin::Uid).await
}

fn generation_when_first_seen(shard: &Shard, pool: &impl PoolKind, value: &str) -> i64 {
    let (mut requests, uid) = (shard.scale_requests.lock(), pool.uid().unwrap_or_default());
    let known = requests.remove(&uid).filter(|(seen, _)| seen == value);
    requests
        .entry(uid)
        .or_insert(
            known.unwrap_or_else(|| (value.to_owned(), pool.metadata.generation.unwrap_or(0))),
        )
        .1
}

fn tell(events: &Events, about: ObjectReference, plan: &Plan, value: &str) {
    let victims: Vec<_> = plan.victims.iter().map(|victim| &victim.machine).collect();
    let (number, names) = (
        text::count(victims.len(), "Machine"),
        text::capped_list(&victims, 8),
    );
    let note = format!("scaled down to {value}, removing {number}: {names}");
    let harms = plan.victims.iter().flat_map(|victim| &victim.harms);
    let harms: Vec<_> = harms
        .filter_map(|it| Some(format!("{} ({})", it.object.as_ref()?, it.message)))
        .collect();
    match harms.is_empty() {
        true => events.normal(about, "ScaledDown", &note),
        false => events.warning(
            about,
            "ScaledDown",
            &format!("{note}; it hurts {}", text::capped_list(&harms, 3)),
        ),
    }
}

async fn apply<K: PoolKind>(
    shard: &Shard,
    pool: &K,
    cluster: ClusterRef,
    value: &str,
    if_generation: i64,
) -> Result<Plan, Failure> {
    // What follows a # only makes a value new, so that the same count can be asked for again.
    let count = value.split('#').next().unwrap_or_default().trim().parse();
    let count = count.map_err(|_| {
        Failure::invalid(format!(
            "{}: {value:?} is not a number.",
            marks::SCALE_DOWN_TO
        ))
    })?;
    let wish = ScaleDown {
        cluster: Some(cluster),
        kind: K::kind(&()).into_owned(),
        name: pool.name_any(),
        replicas: Some(count),
        strategy: 0,
    };
    let planner = shard
        .context
        .scale_planner
        .as_ref()
        .ok_or_else(|| Failure::invalid("no scale-planner is configured"))?;
    let request = ApplyScaleDownRequest {
        scale_down: Some(wish),
        mark_only: false,
        if_generation,
    };
    Ok(planner
        .apply_scale_down(request, DEADLINE)
        .await?
        .plan
        .unwrap_or_default())
}

/// The pause lets the cache catch up. If it has not, the repeat changes nothing and costs one more Event.
async fn annotate<K: PoolKind>(
    shard: &Shard,
    pool: &K,
    changes: Annotations,
    pin: Pin,
) -> kube::Result<Action> {
    shard.annotate(pool, changes, pin).await?;
    tokio::time::sleep(Duration::from_millis(500)).await;
    Ok(Action::await_change())
}
