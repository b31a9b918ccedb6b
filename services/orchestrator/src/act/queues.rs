//! The queue of each cluster, which its tasks share.
//!
//! The rules are in `offramp_decide::queue`. This adds the lock, wakes the task whose turn is next, and takes a claim
//! out of its queue when its task ends.

use std::collections::HashMap;
use std::sync::Arc;

use offramp::{Blocker, ClusterRef};
use offramp_decide::queue::{Queue, Slots, Standing, Ticket, Turn};
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Clone, Default)]
pub(crate) struct Queues(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    by_cluster: HashMap<ClusterRef, Queue>,
    /// By the claim's ID.
    wakers: HashMap<String, Arc<Notify>>,
    is_open: bool,
}

impl Queues {
    /// Allows slots to be granted. Call it once the unfinished records have been listed: a removal whose Machine is
    /// gone may still have a slot, and only its record shows that.
    pub(crate) fn open(&self) {
        self.0.lock().is_open = true;
    }

    /// A task may take a while to start, and its slot must not go to another meanwhile.
    pub(super) fn reserve(&self, cluster: ClusterRef, id: &str, ticket: Ticket) {
        let queues = &mut self.0.lock().by_cluster;
        queues.entry(cluster).or_default().join(id, ticket);
    }

    pub(super) fn claim(&self, cluster: ClusterRef, id: &str, ticket: Ticket) -> Claim {
        self.reserve(cluster.clone(), id, ticket);
        let wake = Arc::new(Notify::new());
        self.0.lock().wakers.insert(id.to_owned(), wake.clone());
        Claim {
            queues: self.clone(),
            cluster,
            id: id.to_owned(),
            standing: Standing::Unknown,
            wake,
        }
    }
}

/// A task's entry in its queue. It leaves when the task ends, but keeps its slot through a panic.
pub(super) struct Claim {
    queues: Queues,
    cluster: ClusterRef,
    id: String,
    standing: Standing,
    wake: Arc<Notify>,
}

impl Claim {
    /// Returns when the claim is first in a queue that has changed.
    pub(super) async fn may_have_turn(&self) {
        self.wake.notified().await;
    }

    /// `slots` gives the limits, or None if no slot is to be requested now.
    pub(super) fn request(&self, slots: impl FnOnce() -> Option<Slots>) -> Turn {
        let slots = (self.standing == Standing::Waiting).then(slots).flatten();
        let shared = &mut *self.queues.0.lock();
        match (shared.by_cluster.get_mut(&self.cluster), slots) {
            (Some(queue), Some(slots)) if shared.is_open => queue.request(&self.id, slots),
            _ => Turn::Unknown,
        }
    }

    /// Call this after each step. That also gives back a slot which was granted and not used.
    pub(super) fn update(
        &mut self,
        standing: Standing,
        node: Option<&str>,
        blocker: Option<Blocker>,
    ) {
        // `request` has already told the queue of a granted slot, so the queue alone would see no change then, and
        // the next in line would not be woken.
        let is_news = std::mem::replace(&mut self.standing, standing) != standing;
        self.change_queue(|queue| {
            queue.set_blocker(&self.id, blocker);
            queue.update(&self.id, standing, node) || is_news
        });
    }

    /// If `change` returns true, the first in line are woken. Once one has a slot, it wakes the next.
    fn change_queue(&self, change: impl FnOnce(&mut Queue) -> bool) {
        let shared = &mut *self.queues.0.lock();
        let Some(queue) = shared.by_cluster.get_mut(&self.cluster) else {
            return;
        };
        if change(queue) {
            let first = queue.first_in_line().into_iter();
            first
                .filter_map(|id| shared.wakers.get(id))
                .for_each(|it| it.notify_one());
        }
        if queue.is_empty() {
            shared.by_cluster.remove(&self.cluster);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.queues.0.lock().wakers.remove(&self.id);
        // The task starts again, and its drain may be under way. One that only waits lets others pass meanwhile.
        if !std::thread::panicking() || self.standing == Standing::Waiting {
            self.change_queue(|queue| {
                queue.leave(&self.id);
                true
            });
        }
    }
}
