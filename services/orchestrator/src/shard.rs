//! Wiring the watches of one namespace, or of all of them, to the controllers.

use std::collections::{BTreeSet, HashMap};
use std::{future::ready, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, TryStreamExt};
use kube::runtime::controller::{self, Action, Controller};
use kube::runtime::reflector::{self, ObjectRef};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource, ResourceExt};
use offramp_kinds::api::{Namespaced, ignore_stale};
use offramp_kinds::capi::{Cluster, Machine, MachineDeployment, MachineSet};
use offramp_kinds::is_deleting;
use offramp_kinds::marks::{self, Annotations, Pin};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::fleet::{self, Fleet};
use crate::{Context, bounded, hooks, removal::Removals, scale_down, teardown::Teardowns};

const RECONCILES_AT_ONCE: u16 = 16;
const HANDOVERS_AT_ONCE: usize = 4;
const REWATCH_AFTER: Duration = Duration::from_secs(1);
pub(crate) const RETRY_AFTER_ERROR: Duration = Duration::from_secs(5);

pub(crate) struct Shard {
    pub context: Arc<Context>,
    /// None is every namespace.
    pub namespace: Option<String>,
    pub fleet: Fleet,
    /// Held from a patch on a deleting Machine until the cache shows it. Each patch sets Cluster API to work, so
    /// they slow down when the management API's watches fall behind.
    pub handovers: Semaphore,
    /// By a set's UID: the scale-down that it asks for, and its generation when that was first seen.
    /// A set of a paused or unmanaged Cluster cannot be written to.
    pub scale_requests: Mutex<HashMap<String, (String, i64)>>,
}

pub(crate) async fn run_all(context: &Arc<Context>, namespaces: &[String]) {
    let mut scopes: BTreeSet<Option<String>> = namespaces.iter().cloned().map(Some).collect();
    if scopes.is_empty() {
        scopes.insert(None);
    }
    futures::future::join_all(
        scopes
            .into_iter()
            .map(|namespace| run(context.clone(), namespace)),
    )
    .await;
}

async fn run(context: Arc<Context>, namespace: Option<String>) {
    let ((machine_store, machine_writer), (cluster_store, cluster_writer)) =
        (reflector::store(), reflector::store());
    let shard = Arc::new(Shard {
        context,
        namespace,
        fleet: Fleet::new(machine_store.clone(), cluster_store),
        handovers: Semaphore::new(HANDOVERS_AT_ONCE),
        scale_requests: Mutex::default(),
    });
    // Every removal and teardown stops where it is once this future is dropped.
    let stop = CancellationToken::new();
    let _stop_on_drop = stop.clone().drop_guard();
    let (removals, teardowns) = (
        Removals::new(shard.clone(), stop.clone()),
        Teardowns::new(shard.clone(), stop),
    );

    let (before, after) = (shard.clone(), shard.clone());
    let machines = shard
        .watch::<Machine>()
        .modify(fleet::trim_machine)
        .inspect_ok(move |event| before.fleet.witness(event))
        .reflect(machine_writer)
        .inspect_ok(move |event| after.fleet.announce_machine(event));
    let selector = shard.context.cluster_selector.clone();
    let (after, members) = (shard.clone(), shard.clone());
    let clusters = shard
        .watch::<Cluster>()
        .modify(move |cluster| fleet::trim_cluster(cluster, &selector))
        .reflect(cluster_writer)
        .inspect_ok(move |event| after.fleet.announce_cluster(event));
    let following = teardowns.clone();
    let clusters = settled(clusters, shard.fleet.clusters.clone())
        .inspect_ok(move |cluster| following.follow(cluster));

    let reconcile = |machine: Arc<Machine>, removals: Arc<Removals>| async move {
        let shard = removals.shard();
        shard.fleet.synced().await;
        if is_deleting(&*machine) {
            removals.follow(&machine);
        }
        hooks::sync(shard, &machine)
            .await
            .map(|()| Action::await_change())
    };
    let controller =
        Controller::for_stream(settled(machines, machine_store.clone()), machine_store)
            .watches_stream(clusters, move |cluster: Cluster| {
                members
                    .fleet
                    .machines_of(&cluster.to_ref())
                    .into_iter()
                    .map(|machine| ObjectRef::from_obj(&*machine))
            })
            .with_config(controller::Config::default().concurrency(RECONCILES_AT_ONCE))
            .run(reconcile, retry_later, removals.clone())
            .for_each(|_| ready(()));
    let scale_downs = futures::future::join(
        scale_down::run::<MachineSet>(shard.clone()),
        scale_down::run::<MachineDeployment>(shard.clone()),
    );
    tokio::join!(
        controller,
        removals.resume(),
        teardowns.resume(),
        scale_downs
    );
}

impl Shard {
    pub(crate) fn api<K: Namespaced>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.context.client.clone(), namespace)
    }

    pub(crate) fn covers(&self, namespace: &str) -> bool {
        self.namespace.as_ref().is_none_or(|own| own == namespace)
    }

    /// An object that has changed or gone is no error: its watch brings a new decision.
    pub(crate) async fn annotate<K: Namespaced>(
        &self,
        object: &K,
        changes: Annotations,
        pin: Pin,
    ) -> kube::Result<()> {
        let api = self.api::<K>(&object.namespace().unwrap_or_default());
        let patch = marks::annotation_patch(object, changes, pin);
        ignore_stale(bounded(api.patch(&object.name_any(), &marks::patch_params(), &patch)).await)
    }

    pub(crate) fn watch<K: Namespaced>(
        &self,
    ) -> impl Stream<Item = watcher::Result<watcher::Event<K>>> + use<K> {
        let api = self.namespace.as_ref().map_or_else(
            || Api::all(self.context.client.clone()),
            |namespace| self.api(namespace),
        );
        // kube's own back-off grows to a minute over a few API restarts, and no deletion or pause is seen meanwhile.
        let pause_after = |error: watcher::Error| async move {
            tracing::warn!(%error, kind = %K::kind(&()), "a watch failed");
            tokio::time::sleep(REWATCH_AFTER.mul_f64(1.0 + fastrand::f64())).await;
            Err(error)
        };
        watcher(api, watcher::Config::default().page_size(100))
            .or_else(pause_after)
            .boxed()
    }
}

/// The objects to reconcile. Those of a fresh list come only once the cache shows that list.
pub(crate) fn settled<K>(
    events: impl Stream<Item = watcher::Result<watcher::Event<K>>>,
    store: reflector::Store<K>,
) -> impl Stream<Item = watcher::Result<K>>
where
    K: Resource<DynamicType = ()> + Clone + 'static,
{
    events.flat_map(move |event| {
        let objects = match event {
            Ok(watcher::Event::Apply(object)) => vec![Arc::new(object)],
            Ok(watcher::Event::InitDone) => store.state(),
            _ => Vec::new(),
        };
        futures::stream::iter(
            objects
                .into_iter()
                .map(|object| Ok(Arc::unwrap_or_clone(object))),
        )
    })
}

pub(crate) fn retry_later<K: Resource<DynamicType = ()>, Shared>(
    object: Arc<K>,
    error: &kube::Error,
    _: Arc<Shared>,
) -> Action {
    tracing::warn!(%error, object = %offramp_kinds::reference(&*object), "will try again");
    Action::requeue(RETRY_AFTER_ERROR)
}
