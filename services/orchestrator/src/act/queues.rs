//! The queue of each Cluster, which the tasks of its removals share.
//!
//! The rules are in `offramp_decide::queue`. This adds the lock, wakes the removal whose turn is next, and takes a
//! removal out of its queue when its task ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use jiff::Timestamp;
use offramp::ClusterRef;
use offramp_decide::queue::{Queue, Standing, Ticket, Turn};
use offramp_kinds::marks::pace::Pace;
use offramp_kinds::records::MachineRemovalSpec;
use parking_lot::Mutex;

use super::Shard;

#[derive(Default)]
pub(crate) struct Queues {
    by_cluster: Mutex<HashMap<ClusterRef, Queue>>,
    is_open: AtomicBool,
}

impl Queues {
    /// Allows slots to be granted. Call it once the unfinished records have been listed: a removal whose Machine is
    /// gone may still have a slot, and only its record shows that.
    pub(crate) fn open(&self) {
        self.is_open.store(true, Ordering::SeqCst);
    }

    pub(super) fn join(&self, spec: &MachineRemovalSpec, deleted: Timestamp) {
        let ticket = Ticket {
            deleted,
            machine: spec.machine.clone(),
        };
        let mut queues = self.by_cluster.lock();
        let queue = queues.entry(spec.cluster_ref()).or_default();
        queue.join(&spec.machine_uid, ticket);
    }
}

/// A removal's entry in its queue. It leaves when its task ends, but keeps its slot through a panic.
pub(super) struct Member {
    shard: Arc<Shard>,
    cluster: ClusterRef,
    uid: String,
    standing: Standing,
}

impl Member {
    pub(super) fn join(shard: Arc<Shard>, spec: &MachineRemovalSpec, deleted: Timestamp) -> Self {
        shard.queues.join(spec, deleted);
        Self {
            shard,
            cluster: spec.cluster_ref(),
            uid: spec.machine_uid.clone(),
            standing: Standing::Unknown,
        }
    }

    pub(super) fn ask(&self) -> Turn {
        let Shard { fleet, queues, .. } = &*self.shard;
        if self.standing != Standing::Waiting || !queues.is_open.load(Ordering::SeqCst) {
            return Turn::Unknown;
        }
        // In a paused Cluster a slot would be given back at once, and asked for again.
        let Some(cluster) = fleet.cluster(&self.cluster).filter(|it| !it.spec.paused) else {
            return Turn::Unknown;
        };
        let count_machines = || fleet.machines_of(&self.cluster).len();
        let slots = Pace::of(&cluster).slots(Timestamp::now(), count_machines);
        let mut by_cluster = queues.by_cluster.lock();
        let queue = by_cluster.get_mut(&self.cluster);
        queue.map_or(Turn::Unknown, |queue| queue.ask(&self.uid, slots))
    }

    /// Call this after each step. That also gives back a slot which was granted and not used.
    pub(super) fn set_standing(&mut self, standing: Standing) {
        // `ask` has already told the queue of a granted slot, so the queue alone would see no change then, and
        // the next in line would not be woken.
        let is_news = self.standing != standing;
        self.standing = standing;
        self.change_queue(|queue, uid| queue.set_standing(uid, standing) || is_news);
    }

    /// If `change` returns true, the first in the queue is woken. Once that one has a slot, it wakes the next.
    fn change_queue(&self, change: impl FnOnce(&mut Queue, &str) -> bool) {
        let mut by_cluster = self.shard.queues.by_cluster.lock();
        let Some(queue) = by_cluster.get_mut(&self.cluster) else {
            return;
        };
        let has_changed = change(queue, &self.uid);
        if has_changed && let Some(first) = queue.first() {
            self.shard.fleet.wake_machine(&self.cluster, first);
        }
        if queue.is_empty() {
            by_cluster.remove(&self.cluster);
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // The task starts again, and its drain may be under way. One that only waits lets others pass meanwhile.
        if std::thread::panicking() && self.standing != Standing::Waiting {
            return;
        }
        self.change_queue(|queue, uid| {
            queue.leave(uid);
            true
        });
    }
}
