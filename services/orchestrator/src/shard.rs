//! Wiring the watches of one namespace, or of all of them, to the tasks that act.
//!
//! Each object is offered to its tasks whenever it or its Cluster changes, and again after a fresh list. Cluster
//! API's kinds are watched from the moment that they are served.

use std::collections::BTreeSet;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::ResourceExt;
use kube::core::Selector;
use offramp::ClusterRef;
use offramp_kinds::Decoded;
use offramp_kinds::api::Namespaced;
use offramp_kinds::capi::Machine;
use offramp_kinds::records::NodeMaintenance;
use tokio_util::sync::CancellationToken;

use crate::act::{
    Context, Shard, hooks, maintenance, records, removal, rollout, scale_down, teardown,
};
use crate::report::SettingsReport;
use crate::watch::{self, Changes, Fleet, FleetChanges};

const LOOK_FOR_KIND_EVERY: Duration = Duration::from_secs(10);
const KEEP_SERIES_EVERY: Duration = Duration::from_secs(2);
const LONGEST_WAIT_FOR_MAINTENANCES: Duration = Duration::from_secs(300);

pub(crate) async fn run_all(context: &Arc<Context>, namespaces: &[String], selector: &Selector) {
    let mut scopes: BTreeSet<Option<String>> = namespaces.iter().cloned().map(Some).collect();
    if scopes.is_empty() {
        scopes.insert(None);
    }
    let home = Some(context.client.default_namespace().to_owned());
    let own_cluster = (!scopes.contains(&None) && !scopes.contains(&home)).then_some((home, true));
    let scopes = scopes
        .into_iter()
        .map(|namespace| (namespace, false))
        .chain(own_cluster);
    let shards = scopes
        .map(|(namespace, only_own)| run(context.clone(), namespace, only_own, selector.clone()));
    futures::future::join_all(shards).await;
}

async fn run(
    context: Arc<Context>,
    namespace: Option<String>,
    is_only_for_own_cluster: bool,
    selector: Selector,
) {
    // Every task stops where it is once this future is dropped.
    let stop = CancellationToken::new();
    let _stop_on_drop = stop.clone().drop_guard();
    let (fleet, changes) = Fleet::watch(&context.client, namespace.as_deref(), selector);
    let shard = &Arc::new(Shard::new(
        context,
        namespace,
        is_only_for_own_cluster,
        fleet,
        &stop,
    ));
    let maintenances_known = CancellationToken::new();
    let cluster_api = async {
        if !is_only_for_own_cluster {
            until_served::<Machine>(
                shard,
                "only NodeMaintenances are acted on; Cluster API must be v1.11 or later",
                || (),
            )
            .await;
            follow_cluster_api(shard, changes, &maintenances_known).await;
        }
    };
    tokio::join!(follow_maintenances(shard, &maintenances_known), cluster_api);
}

/// `when_absent` is called each time that the kind is known not to be served.
async fn until_served<K: Namespaced>(shard: &Shard, meanwhile: &str, when_absent: impl Fn()) {
    let mut has_said_so = false;
    loop {
        match watch::is_served::<K>(&shard.context.client).await {
            Ok(true) => return,
            Ok(false) => {
                when_absent();
                if !std::mem::replace(&mut has_said_so, true) {
                    tracing::warn!(
                        "this cluster does not serve {} as {}: {meanwhile}",
                        K::plural(&()),
                        K::api_version(&())
                    );
                }
                tokio::time::sleep(LOOK_FOR_KIND_EVERY).await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot ask whether {} are served", K::plural(&()));
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// Cancels `known` once each NodeMaintenance has taken its slots in the queues.
async fn follow_maintenances(shard: &Arc<Shard>, known: &CancellationToken) {
    until_served::<NodeMaintenance>(shard, "apply the chart's CRDs to use them", || {
        known.cancel()
    })
    .await;
    let (store, changes) =
        watch::cached::<NodeMaintenance>(&shard.context.client, shard.namespace.as_deref(), |_| ());
    let follow_first_list = async {
        // A role that was not upgraded must not stop the removals.
        if tokio::time::timeout(LONGEST_WAIT_FOR_MAINTENANCES, store.wait_until_ready())
            .await
            .is_ok()
        {
            store
                .state()
                .iter()
                .for_each(|object| maintenance::follow(shard, &store, object));
        }
        known.cancel();
    };
    let follow_changes = changes.for_each(|object| {
        maintenance::follow(shard, &store, &object);
        ready(())
    });
    tokio::join!(follow_changes, follow_first_list);
}

async fn follow_cluster_api(
    shard: &Arc<Shard>,
    changes: FleetChanges,
    maintenances_known: &CancellationToken,
) {
    let (fleet, events) = (&shard.fleet, &shard.context.events);
    let follow_machine = |machine: &Decoded<Machine>| {
        hooks::follow(shard, machine);
        removal::follow(shard, machine);
    };
    let selected = |name: &ClusterRef| fleet.cluster(name).filter(|it| fleet.is_selected(it));
    let mut machine_settings = SettingsReport::default();
    let machines = follow(fleet, changes.machines, |machine| {
        if let Some(cluster) = selected(&machine.cluster()) {
            machine_settings.update_machine(events, machine, &cluster);
        }
        follow_machine(machine);
        rollout::follow(
            shard,
            &machine.cluster(),
            machine.deployment().unwrap_or_default(),
        );
    });
    let mut settings = SettingsReport::default();
    let clusters = follow(fleet, changes.clusters, |cluster| {
        if fleet.is_selected(cluster) {
            settings.update(events, cluster);
        }
        let machines = fleet.machines_of(&cluster.to_ref());
        machines.iter().for_each(|machine| follow_machine(machine));
        for pool in BTreeSet::from_iter(machines.iter().filter_map(|it| it.deployment())) {
            rollout::follow(shard, &cluster.to_ref(), pool);
        }
        teardown::follow(shard, cluster);
    });
    let sets = follow(fleet, changes.sets, |set| {
        scale_down::follow(shard, &fleet.sets, set);
        rollout::follow(shard, &set.cluster(), set.deployment().unwrap_or_default());
    });
    let mut pool_settings = SettingsReport::default();
    let pools = follow(fleet, changes.pools, |pool| {
        if let Some(cluster) = selected(&pool.cluster()) {
            pool_settings.update_pool(events, pool, &cluster);
        }
        scale_down::follow(shard, &fleet.pools, pool);
        rollout::follow(shard, &pool.cluster(), &pool.name_any());
    });
    let removals_known = CancellationToken::new();
    let open_queues = async {
        tokio::join!(removals_known.cancelled(), maintenances_known.cancelled());
        shard.queues.open();
    };
    tokio::join!(
        fleet.announce_sync(),
        open_queues,
        machines,
        clusters,
        sets,
        pools,
        records::resume_and_expire(shard, removal::resume, || removals_known.cancel()),
        records::resume_and_expire(shard, teardown::resume, || ()),
        keep_series(shard),
    );
}

/// Fills a cache, and offers each object that changes. Nothing is offered before all caches are full, since a
/// MachineDeployment that is not known yet may pace its Machines.
async fn follow<K>(fleet: &Fleet, mut changes: Changes<K>, mut offer: impl FnMut(&Decoded<K>)) {
    let early: Vec<_> = changes.by_ref().take_until(fleet.synced()).collect().await;
    let all = futures::stream::iter(early).chain(changes);
    all.for_each(|object| {
        offer(&object);
        ready(())
    })
    .await;
}

/// Keeps the series of the Clusters that have opted in. Any other has series only while a task works on it.
async fn keep_series(shard: &Shard) {
    let mut kept = Vec::new();
    loop {
        let clusters = shard.fleet.own_clusters();
        // The new ones are taken before the old are let go, so a Cluster that stays keeps its counts.
        let wanted = Vec::from_iter(clusters.iter().map(|it| shard.context.metrics.of(Some(it))));
        drop(std::mem::replace(&mut kept, wanted));
        tokio::time::sleep(KEEP_SERIES_EVERY).await;
    }
}
