//! The cached Clusters, MachineDeployments, MachineSets and Machines of one shard.
//!
//! A listener is woken only after the cache has taken the change, so it always finds the change there.
//!
//! The watch may drop a Machine before its task has read the last version. Two facts may show only in that version:
//! that the Machine was moved, and that its infrastructure is gone. These *last facts* are kept apart from the cache,
//! for an hour after they were last seen.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use kube::core::{Selector, SelectorExt};
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::{Client, ResourceExt};
use moka::sync::Cache;
use offramp::ClusterRef;
use offramp_decide::queue::Turn;
use offramp_decide::removal::View;
use offramp_decide::rollout::Plan;
use offramp_kinds::capi::{self, Cluster, Machine, MachineDeployment, MachineSet};
use offramp_kinds::marks::pace::Pacing;
use offramp_kinds::records::MachineRemovalSpec;
use offramp_kinds::{Decoded, is_deleting, marks};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::providers::ProviderObjects;
use super::streams::{self, Changes};

/// A removal copies these to its record within moments, so they need not be kept long.
const LAST_FACTS_LIFE: Duration = Duration::from_secs(3600);
const USED_CONDITIONS: [&str; 8] = [
    "Deleting",
    "Paused",
    "InfrastructureReady",
    "NodeReady",
    "OwnerRemediated",
    "ExternallyRemediated",
    "RemoteConnectionProbe",
    marks::CONDITION,
];
const USED_CONDITIONS_BEFORE_DELETION: [&str; 3] = ["Available", "UpToDate", marks::CONDITION];

pub(crate) struct Fleet {
    machines: Store<Decoded<Machine>>,
    clusters: Store<Decoded<Cluster>>,
    pub sets: Store<Decoded<MachineSet>>,
    pub pools: Store<Decoded<MachineDeployment>>,
    synced: CancellationToken,
    selector: Selector,
    /// By the Machine's UID.
    last_facts: Cache<String, LastFacts>,
    listeners: Mutex<HashMap<ClusterRef, Vec<Listener>>>,
}

/// Each must be polled for its cache to fill.
pub(crate) struct FleetChanges {
    pub machines: Changes<Machine>,
    pub clusters: Changes<Cluster>,
    pub sets: Changes<MachineSet>,
    pub pools: Changes<MachineDeployment>,
}

#[derive(Clone, Copy, Default)]
struct LastFacts {
    infrastructure_gone: bool,
    moved: bool,
}

struct Listener {
    machine_uid: Option<String>,
    wake: watch::Sender<()>,
}

impl Fleet {
    pub(crate) fn watch(
        client: &Client,
        namespace: Option<&str>,
        selector: Selector,
    ) -> (Arc<Self>, FleetChanges) {
        let (machine_store, machine_writer) = reflector::store();
        let (cluster_store, cluster_writer) = reflector::store();
        let (set_store, sets) = streams::pools(client, namespace);
        let (pool_store, pools) = streams::pools(client, namespace);
        let fleet = Arc::new(Self {
            synced: CancellationToken::new(),
            sets: set_store,
            pools: pool_store,
            machines: machine_store.clone(),
            clusters: cluster_store.clone(),
            selector,
            last_facts: Cache::builder().time_to_live(LAST_FACTS_LIFE).build(),
            listeners: Mutex::default(),
        });

        let before_cache = fleet.clone();
        let after_cache = fleet.clone();
        let machines = streams::events(client, namespace, trim_machine)
            .inspect_ok(move |event| before_cache.keep_last_facts(event))
            .reflect(machine_writer)
            .inspect_ok(move |event| after_cache.wake(event, Machine::cluster, concerns_machine));
        let after_cache = fleet.clone();
        let clusters = streams::events(client, namespace, trim_cluster)
            .reflect(cluster_writer)
            .inspect_ok(move |event| after_cache.wake(event, Cluster::to_ref, |_, _| true));
        let changes = FleetChanges {
            machines: streams::changes(machines, machine_store),
            clusters: streams::changes(clusters, cluster_store),
            sets,
            pools,
        };
        (fleet, changes)
    }

    /// Returns once all caches have had their first full list. Until then, an object that a cache lacks may well
    /// exist.
    pub(crate) async fn synced(&self) {
        self.synced.cancelled().await;
    }

    /// Run this beside the watches. A cache wakes only one of those that wait for it, so nothing else may.
    pub(crate) async fn announce_sync(&self) {
        // A writer is dropped only together with everything that could be waiting here.
        let _ = tokio::join!(
            self.machines.wait_until_ready(),
            self.clusters.wait_until_ready(),
            self.sets.wait_until_ready(),
            self.pools.wait_until_ready()
        );
        self.synced.cancel();
    }

    pub(crate) fn is_synced(&self) -> bool {
        self.synced.is_cancelled()
    }

    pub(crate) fn is_selected(&self, cluster: &Cluster) -> bool {
        self.selector.matches(cluster.labels())
    }

    pub(crate) fn cluster(&self, cluster: &ClusterRef) -> Option<Arc<Decoded<Cluster>>> {
        self.clusters
            .get(&ObjectRef::new(&cluster.name).within(&cluster.namespace))
    }

    /// Those whose removals are this shard's.
    pub(crate) fn own_clusters(&self) -> Vec<ClusterRef> {
        let mut clusters = self.clusters.state();
        clusters.retain(|it| marks::cluster_mode(it).is_some() && self.is_selected(it));
        clusters.iter().map(|it| it.to_ref()).collect()
    }

    /// Whether the Cluster has opted in but does not match this orchestrator's selector. A Cluster that has opted out
    /// belongs to no shard, so that any of them takes its hooks off.
    pub(crate) fn is_in_other_shard(&self, cluster: &Cluster) -> bool {
        let has_opted_in =
            marks::cluster_mode(cluster).is_some() || marks::teardown_mode(cluster).is_some();
        has_opted_in && !self.is_selected(cluster)
    }

    /// The cache's version of that very Machine, and not of a later one with its name.
    pub(crate) fn latest(&self, machine: &Machine) -> Option<Arc<Decoded<Machine>>> {
        self.machine(
            &machine.namespace()?,
            &machine.name_any(),
            machine.metadata.uid.as_ref()?,
        )
    }

    pub(crate) fn machine(
        &self,
        namespace: &str,
        name: &str,
        uid: &str,
    ) -> Option<Arc<Decoded<Machine>>> {
        let machine = self.machines.get(&ObjectRef::new(name).within(namespace))?;
        (machine.metadata.uid.as_deref() == Some(uid)).then_some(machine)
    }

    pub(crate) fn machines_of(&self, cluster: &ClusterRef) -> Vec<Arc<Decoded<Machine>>> {
        let mut machines = self.machines.state();
        machines.retain(|machine| belongs_to(machine, cluster));
        machines
    }

    pub(crate) fn machines_of_pool(
        &self,
        cluster: &ClusterRef,
        pool: &str,
    ) -> Vec<Arc<Decoded<Machine>>> {
        let mut machines = self.machines_of(cluster);
        machines.retain(|machine| machine.deployment() == Some(pool));
        machines
    }

    pub(crate) fn pool(
        &self,
        cluster: &ClusterRef,
        name: &str,
    ) -> Option<Arc<Decoded<MachineDeployment>>> {
        self.pools
            .get(&ObjectRef::new(name).within(&cluster.namespace))
    }

    pub(crate) fn pool_of(&self, machine: &Machine) -> Option<Arc<Decoded<MachineDeployment>>> {
        self.pool(&machine.cluster(), machine.deployment()?)
    }

    pub(crate) fn pacing(&self, cluster: &Cluster, pool: &str) -> Pacing {
        Pacing::of(
            cluster,
            self.pool(&cluster.to_ref(), pool)
                .as_ref()
                .map(|it| &it.object),
        )
    }

    /// Which of the MachineDeployment's Machines may be drained ahead.
    pub(crate) fn plan(&self, name: &ClusterRef, pool_name: &str) -> Plan {
        let Some((cluster, pool)) = self.cluster(name).zip(self.pool(name, pool_name)) else {
            return Plan::none("the Machine has no Cluster or no MachineDeployment");
        };
        let mut sets = self.sets.state();
        sets.retain(|set| {
            set.deployment() == Some(pool_name) && set.metadata.namespace == pool.metadata.namespace
        });
        Plan::new(
            &cluster,
            &pool,
            &sets,
            &self.machines_of_pool(name, pool_name),
        )
    }

    pub(crate) fn view(
        &self,
        spec: &MachineRemovalSpec,
        providers: &ProviderObjects,
        turn: Turn,
    ) -> View {
        let cluster_ref = spec.cluster_ref();
        let (cluster, pool) = (self.cluster(&cluster_ref), &spec.machine_deployment);
        let find_machine = || self.machine(&spec.namespace, &spec.machine, &spec.machine_uid);
        // The plan is made before the view's Machine is read. Otherwise the plan might know of a deletion that the view
        // does not, and the Node would be given back.
        let live = find_machine().filter(|it| !is_deleting(&**it));
        let judge = |it: Arc<Decoded<Machine>>| {
            let plan = self.plan(&cluster_ref, pool);
            (plan.verdict(&it), plan.margin(&it))
        };
        let (verdict, margin) = live.map(judge).unwrap_or_default();
        // The Machine is read before its last facts, which are stored before the cache drops it.
        let machine = find_machine();
        let last_facts = self.last_facts.get(&spec.machine_uid).unwrap_or_default();
        let is_live_member = |machine: &Decoded<Machine>| {
            belongs_to(machine, &cluster_ref) && machine.is_control_plane() && !is_deleting(machine)
        };
        View {
            in_other_shard: cluster
                .as_ref()
                .is_some_and(|cluster| self.is_in_other_shard(cluster)),
            machine_moved: last_facts.moved,
            infrastructure_reported_gone: last_facts.infrastructure_gone,
            has_live_control_plane_machine: self.machines.find(is_live_member).is_some(),
            control_plane: providers.control_plane.clone(),
            infrastructure: providers.infrastructure.clone(),
            pool: self.pool(&cluster_ref, pool),
            verdict,
            margin,
            cluster,
            machine,
            turn,
        }
    }

    /// Fires when the Cluster, one of its control-plane Machines, or the Machine with this UID changes.
    pub(crate) fn changes(
        &self,
        cluster: ClusterRef,
        machine_uid: Option<String>,
    ) -> watch::Receiver<()> {
        let (wake, changes) = watch::channel(());
        let mut listeners = self.listeners.lock();
        listeners.retain(|_, listeners| {
            listeners.retain(|listener| !listener.wake.is_closed());
            !listeners.is_empty()
        });
        listeners
            .entry(cluster)
            .or_default()
            .push(Listener { machine_uid, wake });
        changes
    }

    /// The watch may drop a Machine before its task has read it, so this runs before the cache takes the event.
    fn keep_last_facts(&self, event: &Event<Decoded<Machine>>) {
        let (Event::Apply(machine) | Event::InitApply(machine) | Event::Delete(machine)) = event
        else {
            return;
        };
        if !machine.is_moving() && !machine.reports_infrastructure_gone() {
            return;
        }
        let uid = machine.uid().unwrap_or_default();
        let mut facts = self.last_facts.get(&uid).unwrap_or_default();
        facts.moved |= machine.is_moving();
        facts.infrastructure_gone |= machine.reports_infrastructure_gone();
        self.last_facts.insert(uid, facts);
    }

    fn wake<K>(
        &self,
        event: &Event<Decoded<K>>,
        cluster_of: fn(&K) -> ClusterRef,
        concerns: fn(&K, &Listener) -> bool,
    ) {
        let listeners = self.listeners.lock();
        let wake = |listener: &Listener| listener.wake.send_replace(());
        match event {
            Event::Apply(object) | Event::Delete(object) => {
                let of_cluster = listeners.get(&cluster_of(object)).into_iter().flatten();
                of_cluster.filter(|it| concerns(object, it)).for_each(wake);
            }
            Event::InitDone => listeners.values().flatten().for_each(wake),
            Event::Init | Event::InitApply(_) => {}
        }
    }
}

fn concerns_machine(machine: &Machine, listener: &Listener) -> bool {
    machine.is_control_plane() || machine.metadata.uid == listener.machine_uid
}

fn belongs_to(machine: &Machine, cluster: &ClusterRef) -> bool {
    machine.spec.cluster_name == cluster.name
        && machine.metadata.namespace.as_ref() == Some(&cluster.namespace)
}

fn trim_machine(machine: &mut Machine) {
    let deleting = is_deleting(machine);
    let used_labels = [capi::CONTROL_PLANE_LABEL, capi::DEPLOYMENT_NAME_LABEL];
    machine
        .labels_mut()
        .retain(|key, _| used_labels.contains(&key.as_str()) || marks::resembles_a_mark(key));
    let conditions = &mut machine.status.conditions;
    let used: &[&str] = if deleting {
        &USED_CONDITIONS
    } else {
        &USED_CONDITIONS_BEFORE_DELETION
    };
    conditions.retain(|condition| used.contains(&condition.type_.as_str()));
    conditions.shrink_to_fit();
}

fn trim_cluster(cluster: &mut Cluster) {
    let conditions = &mut cluster.status.conditions;
    conditions.retain(|condition| USED_CONDITIONS.contains(&condition.type_.as_str()));
}
