//! The cached Clusters and Machines of one shard, and what their watches saw in passing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::core::{Selector, SelectorExt};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};
use offramp::ClusterRef;
use offramp_kinds::capi::{Cluster, Machine};
use offramp_kinds::{is_deleting, marks};
use parking_lot::Mutex;
use tokio::sync::watch;

/// A removal copies a sighting to its record within moments, so these need not be kept long.
const SIGHTING_LIFE: Duration = Duration::from_secs(3600);
const USED_CONDITIONS: [&str; 5] = [
    "Deleting",
    "Paused",
    "InfrastructureReady",
    "RemoteConnectionProbe",
    marks::CONDITION,
];

/// Facts that may show only in a Machine's last update, which a cache forgets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sighting {
    pub infrastructure_gone: bool,
    pub moved: bool,
}

pub(crate) struct Fleet {
    pub machines: Store<Machine>,
    pub clusters: Store<Cluster>,
    sightings: Mutex<HashMap<String, (Sighting, Instant)>>,
    listeners: Mutex<HashMap<ClusterRef, Vec<Listener>>>,
}

struct Listener {
    machine_uid: Option<String>,
    wake: watch::Sender<()>,
}

impl Fleet {
    pub(crate) fn new(machines: Store<Machine>, clusters: Store<Cluster>) -> Self {
        Self {
            machines,
            clusters,
            sightings: Mutex::default(),
            listeners: Mutex::default(),
        }
    }

    pub(crate) async fn synced(&self) {
        // A writer is dropped only together with everything that could be waiting here.
        let _ = tokio::join!(
            self.machines.wait_until_ready(),
            self.clusters.wait_until_ready()
        );
    }

    pub(crate) fn cluster(&self, cluster: &ClusterRef) -> Option<Arc<Cluster>> {
        self.clusters
            .get(&ObjectRef::new(&cluster.name).within(&cluster.namespace))
    }

    pub(crate) fn machine(&self, namespace: &str, name: &str, uid: &str) -> Option<Arc<Machine>> {
        self.machines
            .get(&ObjectRef::new(name).within(namespace))
            .filter(|machine| machine.metadata.uid.as_deref() == Some(uid))
    }

    pub(crate) fn machines_of(&self, cluster: &ClusterRef) -> Vec<Arc<Machine>> {
        let mut machines = self.machines.state();
        machines.retain(|machine| belongs_to(machine, cluster));
        machines
    }

    pub(crate) fn has_live_control_plane_machine(&self, cluster: &ClusterRef) -> bool {
        self.machines
            .find(|it| belongs_to(it, cluster) && it.is_control_plane() && !is_deleting(it))
            .is_some()
    }

    pub(crate) fn sighting(&self, uid: &str) -> Sighting {
        self.sightings
            .lock()
            .get(uid)
            .map(|(sighting, _)| *sighting)
            .unwrap_or_default()
    }

    /// Fires when the Cluster, one of its control-plane Machines, or the Machine with this UID changes.
    pub(crate) fn changes(
        &self,
        cluster: ClusterRef,
        machine_uid: Option<String>,
    ) -> watch::Receiver<()> {
        let (mut listeners, (wake, changes)) = (self.listeners.lock(), watch::channel(()));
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

    /// Call this before the cache takes the event, so that nobody sees a Machine gone without its last words.
    pub(crate) fn witness(&self, event: &Event<Machine>) {
        let Some(machine) =
            subject(event).filter(|machine| is_deleting(*machine) || machine.is_moving())
        else {
            return;
        };
        if machine.is_moving() || machine.reports_infrastructure_gone() {
            let mut sightings = self.sightings.lock();
            sightings.retain(|_, (_, seen)| seen.elapsed() < SIGHTING_LIFE);
            let (sighting, _) = sightings
                .entry(machine.uid().unwrap_or_default())
                .or_insert((Sighting::default(), Instant::now()));
            sighting.moved |= machine.is_moving();
            sighting.infrastructure_gone |= machine.reports_infrastructure_gone();
        }
    }

    /// Call this after the cache has taken the event.
    pub(crate) fn announce_cluster(&self, event: &Event<Cluster>) {
        self.announce(event, Cluster::to_ref, |_, _| true);
    }

    /// Call this after the cache has taken the event.
    pub(crate) fn announce_machine(&self, event: &Event<Machine>) {
        self.announce(event, Machine::cluster, |machine, listener| {
            machine.is_control_plane() || machine.metadata.uid == listener.machine_uid
        });
    }

    fn announce<K>(
        &self,
        event: &Event<K>,
        cluster_of: fn(&K) -> ClusterRef,
        concerns: fn(&K, &Listener) -> bool,
    ) {
        let (listeners, wake) = (self.listeners.lock(), |listener: &Listener| {
            listener.wake.send_replace(())
        });
        match event {
            Event::Apply(object) | Event::Delete(object) => {
                let of_cluster = listeners.get(&cluster_of(object)).into_iter().flatten();
                of_cluster
                    .filter(|listener| concerns(object, listener))
                    .for_each(wake);
            }
            Event::InitDone => listeners.values().flatten().for_each(wake),
            Event::Init | Event::InitApply(_) => {}
        }
    }
}

fn belongs_to(machine: &Machine, cluster: &ClusterRef) -> bool {
    machine.spec.cluster_name == cluster.name
        && machine.metadata.namespace.as_ref() == Some(&cluster.namespace)
}

fn subject<K>(event: &Event<K>) -> Option<&K> {
    match event {
        Event::Apply(object) | Event::InitApply(object) | Event::Delete(object) => Some(object),
        Event::Init | Event::InitDone => None,
    }
}

/// Drops the bulk of an object's metadata before it is cached.
pub(crate) fn trim_metadata(object: &mut impl Resource) {
    object.meta_mut().managed_fields = None;
    object
        .annotations_mut()
        .retain(|key, _| key.contains("cluster.x-k8s.io") || key.starts_with("offramp.dev/"));
}

pub(crate) fn trim_machine(machine: &mut Machine) {
    trim_metadata(machine);
    let deleting = is_deleting(machine);
    machine
        .labels_mut()
        .retain(|key, _| key == offramp_kinds::capi::CONTROL_PLANE_LABEL);
    machine
        .status
        .conditions
        .retain(|condition| deleting && USED_CONDITIONS.contains(&condition.type_.as_str()));
    machine.status.conditions.shrink_to_fit();
}

/// Another shard's Cluster is cached as paused, so that nothing touches it. One that has opted out is nobody's,
/// and must still be seen to have its hooks taken off.
pub(crate) fn trim_cluster(cluster: &mut Cluster, selector: &Selector) {
    let opted_in =
        marks::cluster_mode(cluster).is_some() || marks::teardown_mode(cluster).is_some();
    cluster.spec.paused |= opted_in && !selector.matches(cluster.labels());
    trim_metadata(cluster);
    cluster
        .status
        .conditions
        .retain(|condition| USED_CONDITIONS.contains(&condition.type_.as_str()));
}
