//! Acting on the annotation that asks for a scale-down.
//!
//! All that must survive a restart is on the set itself: first that the value was accepted, and at which
//! generation, and then that it was handled.

use std::sync::Arc;
use std::time::Duration;

use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Resource, ResourceExt};
use offramp::scale_planner::v1::{ApplyScaleDownRequest, Plan, ScaleDown};
use offramp::{ErrorReason, Failure};
use offramp_decide::Backoff;
use offramp_decide::scale_down::{self, Request};
use offramp_kinds::capi::PoolKind;
use offramp_kinds::marks::Pin;
use offramp_kinds::{Decoded, reference};
use tracing::Instrument;

use super::Shard;
use super::tasks::{Trigger, back_off};
use crate::report;

/// This is long because the planner reads every pod of the cluster.
const DEADLINE: Duration = Duration::from_secs(240);
const RECHECK_CLUSTER: Duration = Duration::from_secs(15);
/// Lets the cache catch up with a patch. If it has not, the repeat changes nothing and costs one more Event.
const PAUSE_AFTER_PATCH: Duration = Duration::from_millis(500);

pub(crate) fn follow<K: PoolKind>(
    shard: &Arc<Shard>,
    pools: &Store<Decoded<K>>,
    pool: &Decoded<K>,
) {
    if shard.context.scale_planner.is_some()
        && pool.error.is_none()
        && scale_down::request(pool).is_some()
    {
        let tasks = &shard.scale_downs;
        let (shard, pools, key) = (shard.clone(), pools.clone(), ObjectRef::from_obj(pool));
        let work = move |trigger| run(shard.clone(), pools.clone(), key.clone(), trigger);
        tasks.ensure(pool.object_ref(&()), work);
    }
}

async fn run<K: PoolKind>(
    shard: Arc<Shard>,
    pools: Store<Decoded<K>>,
    key: ObjectRef<Decoded<K>>,
    trigger: Arc<Trigger>,
) {
    shard.fleet.synced().await;
    // The annotation's value, and the set's generation when that value was first seen. The generation belongs on the
    // set, but offramp does not write to the sets of a paused or unmanaged Cluster, so it is kept here meanwhile.
    let mut first_seen: Option<(String, i64)> = None;
    let mut backoff = Backoff::default();
    let mut reported = None;
    loop {
        trigger.clear();
        let is_usable =
            |pool: &Arc<Decoded<K>>| pool.uid() == key.extra.uid && pool.error.is_none();
        let Some(pool) = pools.get(&key).filter(is_usable) else {
            return;
        };
        let Some(request) = scale_down::request(&pool) else {
            return;
        };
        first_seen.take_if(|(value, _)| value != request.value);
        let (_, generation) = first_seen.get_or_insert((
            request.value.to_owned(),
            pool.metadata.generation.unwrap_or(0),
        ));

        let cluster = shard.fleet.cluster(&pool.cluster());
        let may_act = cluster.is_some_and(|it| {
            it.error.is_none() && !shard.fleet.is_in_other_shard(&it) && scale_down::may_act_on(&it)
        });
        if !may_act {
            trigger.wait(RECHECK_CLUSTER).await;
            continue;
        }
        match advance(&shard, &pool.object, &request, *generation).await {
            Ok(()) => {
                backoff.reset();
                reported = None;
                tokio::time::sleep(PAUSE_AFTER_PATCH).await;
            }
            Err(error) => {
                tracing::warn!(%error, set = %reference(&*pool), "a scale-down will be tried again");
                let needs_a_person = error
                    .downcast_ref::<Failure>()
                    .filter(|it| !it.is_transient());
                if let Some(failure) = needs_a_person.filter(|it| reported != Some(it.reason)) {
                    let events = &shard.context.events;
                    report::scale_down::postponed(events, pool.object_ref(&()), failure);
                    reported = Some(failure.reason);
                }
                back_off(&mut backoff).await;
            }
        }
    }
}

/// Accepts the request, or applies one that is accepted. An error is worth another try.
async fn advance<K: PoolKind>(
    shard: &Shard,
    pool: &K,
    request: &Request<'_>,
    first_seen: i64,
) -> anyhow::Result<()> {
    let _permit = shard.scale_down_permits.acquire().await;
    let Some(generation) = request.accepted_at() else {
        return Ok(shard
            .annotate(pool, request.mark_accepted(first_seen), Pin::Version)
            .await?);
    };
    let span = tracing::info_span!(
        parent: None, "scale-down", otel.name = "scale down",
        offramp.cluster = %pool.cluster(), offramp.set = pool.name_any(),
    );
    let (events, about) = (&shard.context.events, pool.object_ref(&()));
    let applying = apply(shard, pool, request, generation);
    match applying.instrument(span).await {
        Ok(plan) => report::scale_down::applied(events, about, &plan, request.value),
        Err(failure) if scale_down::ends_the_request(&failure) => {
            report::scale_down::refused(events, about, &failure)
        }
        Err(failure) => return Err(failure.into()),
    }
    let handled = request.mark_handled();
    Ok(shard.annotate(pool, handled, Pin::Uid).await?)
}

async fn apply<K: PoolKind>(
    shard: &Shard,
    pool: &K,
    request: &Request<'_>,
    if_generation: i64,
) -> Result<Plan, Failure> {
    let Some(planner) = &shard.context.scale_planner else {
        return Err(Failure::new(
            ErrorReason::InvalidConfiguration,
            "no scale-planner is configured",
        ));
    };
    let scale_down = ScaleDown {
        cluster: Some(pool.cluster()),
        kind: K::kind(&()).into_owned(),
        name: pool.name_any(),
        replicas: Some(request.replicas()?),
        ..ScaleDown::default()
    };
    let request = ApplyScaleDownRequest {
        scale_down: Some(scale_down),
        mark_only: false,
        if_generation,
        fail_on_harm: false,
    };
    let answer = planner.apply_scale_down(request, DEADLINE).await?;
    Ok(answer.plan.unwrap_or_default())
}
