//! At most one running task for each object, and no trigger lost.
//!
//! An object can change just after its task has decided to end. So a trigger that the task has not
//! cleared makes it run again.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use offramp_decide::Backoff;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub(crate) struct Tasks {
    /// By the object's UID.
    running: Mutex<HashMap<String, Running>>,
    stop: CancellationToken,
}

struct Running {
    /// Since when the object has needed a task.
    since: Timestamp,
    trigger: Arc<Trigger>,
}

/// Says that the object was offered again while its task ran.
#[derive(Default)]
pub(super) struct Trigger {
    is_pending: AtomicBool,
    wake: Notify,
}

impl Trigger {
    /// Call this just before each look at the cache, which then covers every trigger so far.
    pub(super) fn clear(&self) {
        self.is_pending.store(false, Ordering::SeqCst);
    }

    /// Returns at the next trigger, or after `limit`.
    pub(super) async fn wait(&self, limit: Duration) {
        let triggered = self.wake.notified();
        if !self.is_pending.load(Ordering::SeqCst) {
            let _ = tokio::time::timeout(limit, triggered).await;
        }
    }
}

impl Tasks {
    pub(super) fn new(stop: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            running: Mutex::default(),
            stop,
        })
    }

    /// Starts `work` for the object, or triggers the task that it already has.
    pub(super) fn ensure<Work>(
        self: &Arc<Self>,
        uid: String,
        since: Timestamp,
        work: impl Fn(Arc<Trigger>) -> Work + Send + 'static,
    ) where
        Work: Future<Output = ()> + Send + 'static,
    {
        let mut running = self.running.lock();
        if let Some(Running { trigger, .. }) = running.get(&uid) {
            trigger.is_pending.store(true, Ordering::SeqCst);
            trigger.wake.notify_waiters();
            return;
        }
        let trigger = Arc::new(Trigger::default());
        running.insert(
            uid.clone(),
            Running {
                since,
                trigger: trigger.clone(),
            },
        );
        let tasks = self.clone();
        tokio::spawn(async move {
            loop {
                trigger.clear();
                // Each run is a task of its own, so that one which panics still frees the object's place.
                let run = tasks
                    .stop
                    .clone()
                    .run_until_cancelled_owned(work(trigger.clone()));
                let _ = tokio::spawn(run).await;
                let mut running = tasks.running.lock();
                if tasks.stop.is_cancelled() || !trigger.is_pending.load(Ordering::SeqCst) {
                    running.remove(&uid);
                    return;
                }
            }
        });
    }

    pub(super) fn set_since(&self, uid: &str, since: Timestamp) {
        if let Some(running) = self.running.lock().get_mut(uid) {
            running.since = since;
        }
    }

    pub(crate) fn oldest(&self) -> Option<Timestamp> {
        self.running
            .lock()
            .values()
            .map(|running| running.since)
            .min()
    }
}

/// Counts a failure, and waits until the next try is due.
pub(super) async fn back_off(backoff: &mut Backoff) {
    tokio::time::sleep(backoff.failed(fastrand::f64())).await;
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use tokio::time::sleep;

    use super::*;

    /// Each run looks at the cache after one second, and takes another to end. Returns the number of runs.
    async fn runs_with_a_trigger_at(millis: u64) -> usize {
        let tasks = Tasks::new(CancellationToken::new());
        let runs = Arc::new(AtomicUsize::new(0));
        let offer = || {
            let runs = runs.clone();
            tasks.ensure("uid".into(), Timestamp::UNIX_EPOCH, move |trigger| {
                runs.fetch_add(1, Ordering::SeqCst);
                async move {
                    sleep(Duration::from_secs(1)).await;
                    trigger.clear();
                    sleep(Duration::from_secs(1)).await;
                }
            });
        };
        offer();
        sleep(Duration::from_millis(millis)).await;
        offer();
        sleep(Duration::from_secs(60)).await;
        assert_eq!(tasks.oldest(), None);
        runs.load(Ordering::SeqCst)
    }

    #[tokio::test(start_paused = true)]
    async fn a_trigger_that_comes_while_a_task_is_ending_runs_it_again() {
        assert_eq!(runs_with_a_trigger_at(1500).await, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_trigger_that_the_task_has_seen_causes_no_second_run() {
        assert_eq!(runs_with_a_trigger_at(500).await, 1);
    }
}
