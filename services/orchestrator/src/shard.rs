//! Wiring the watches of one namespace, or of all of them, to the tasks that act.
//!
//! Each object is offered to its tasks whenever it or its Cluster changes, and again after a fresh list.

use std::collections::BTreeSet;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use offramp_kinds::capi::{Machine, MachineDeployment, MachineSet, PoolKind};
use offramp_kinds::{Decoded, time};
use tokio_util::sync::CancellationToken;

use crate::act::{Context, Shard, hooks, records, removal, scale_down, teardown};
use crate::report::SettingsReport;
use crate::watch::{self, Fleet};

pub(crate) async fn run_all(context: &Arc<Context>, namespaces: &[String], selector: &Selector) {
    let mut scopes: BTreeSet<Option<String>> = namespaces.iter().cloned().map(Some).collect();
    if scopes.is_empty() {
        scopes.insert(None);
    }
    let shards = scopes
        .into_iter()
        .map(|namespace| run(context.clone(), namespace, selector.clone()));
    futures::future::join_all(shards).await;
}

async fn run(context: Arc<Context>, namespace: Option<String>, selector: Selector) {
    // Every task stops where it is once this future is dropped.
    let stop = CancellationToken::new();
    let _stop_on_drop = stop.clone().drop_guard();
    let (fleet, machines, clusters) =
        Fleet::watch(&context.client, namespace.as_deref(), selector.clone());
    let shard = &Arc::new(Shard::new(context, namespace, fleet, &stop));

    let follow_machine = |machine: &Decoded<Machine>| {
        hooks::follow(shard, machine);
        removal::follow(shard, machine);
    };
    let machines = machines.for_each(|machine| {
        follow_machine(&machine);
        ready(())
    });
    let mut settings = SettingsReport::default();
    let clusters = clusters.for_each(|cluster| {
        if selector.matches(cluster.labels()) {
            settings.update(&shard.context.events, &cluster);
        }
        for machine in shard.fleet.machines_of(&cluster.to_ref()) {
            follow_machine(&machine);
        }
        teardown::follow(shard, &cluster);
        ready(())
    });
    tokio::join!(
        machines,
        clusters,
        follow_pools::<MachineSet>(shard),
        follow_pools::<MachineDeployment>(shard),
        records::resume_and_expire(shard, removal::resume, || shard.queues.open()),
        records::resume_and_expire(shard, teardown::resume, || ()),
        report_oldest_removal(shard),
    );
}

async fn follow_pools<K: PoolKind>(shard: &Arc<Shard>) {
    if shard.context.scale_planner.is_none() {
        return;
    }
    let (store, mut pools) = watch::pools::<K>(&shard.context.client, shard.namespace.as_deref());
    while let Some(pool) = pools.next().await {
        scale_down::follow(shard, &store, &pool);
    }
}

async fn report_oldest_removal(shard: &Shard) {
    loop {
        let age = shard
            .removals
            .oldest()
            .map(|oldest| time::elapsed(oldest, Timestamp::now()));
        shard
            .context
            .metrics
            .set_oldest_removal(shard.namespace.as_deref(), age.unwrap_or_default());
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
}
