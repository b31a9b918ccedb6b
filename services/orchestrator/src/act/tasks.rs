//! At most one running task for each object, and no trigger lost.
//!
//! An object can change just after its task has decided to end. So a trigger that the task has not
//! cleared makes it run again. So does a panic, after a pause: an object that waits for its task may never change.

use std::any::Any;
use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::ObjectReference;
use offramp_decide::Backoff;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub(crate) struct Tasks {
    /// By the object's UID.
    running: Mutex<HashMap<String, Arc<Trigger>>>,
    stop: CancellationToken,
    report_panic: Box<ReportPanic>,
}

/// Is given the task's object, and what the panic said.
type ReportPanic = dyn Fn(ObjectReference, &str) + Send + Sync;

/// Says that the object was offered again while its task ran.
#[derive(Default)]
pub(super) struct Trigger(Notify);

impl Trigger {
    /// Call this just before each look at the cache, which then covers every trigger so far. Returns whether there was
    /// one.
    pub(super) fn clear(&self) -> bool {
        self.0.notified().now_or_never().is_some()
    }

    /// Returns at the next trigger, or after `limit`. A look at the cache must follow.
    pub(super) async fn wait(&self, limit: Duration) {
        let _ = tokio::time::timeout(limit, self.0.notified()).await;
    }
}

impl Tasks {
    pub(super) fn new(
        stop: CancellationToken,
        report_panic: impl Fn(ObjectReference, &str) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            running: Mutex::default(),
            stop,
            report_panic: Box::new(report_panic),
        })
    }

    /// Starts `work` for the object, or triggers the task that it already has.
    pub(super) fn ensure<Work>(
        self: &Arc<Self>,
        object: ObjectReference,
        work: impl Fn(Arc<Trigger>) -> Work + Send + Sync + 'static,
    ) where
        Work: Future<Output = ()> + Send + 'static,
    {
        let uid = object.uid.clone().unwrap_or_default();
        let mut running = self.running.lock();
        if let Some(trigger) = running.get(&uid) {
            return trigger.0.notify_one();
        }
        let trigger = Arc::new(Trigger::default());
        running.insert(uid.clone(), trigger.clone());
        let tasks = self.clone();
        tokio::spawn(async move {
            let mut backoff = Backoff::default();
            let mut reported = None;
            loop {
                let run = AssertUnwindSafe(async { work(trigger.clone()).await }).catch_unwind();
                if let Some(Err(panic)) = tasks.stop.run_until_cancelled(run).await {
                    let message = panic_message(&*panic).to_owned();
                    if reported.as_ref() != Some(&message) {
                        (tasks.report_panic)(object.clone(), &message);
                        reported = Some(message);
                    }
                    tasks.stop.run_until_cancelled(back_off(&mut backoff)).await;
                    trigger.0.notify_one();
                }
                let mut running = tasks.running.lock();
                if tasks.stop.is_cancelled() || !trigger.clear() {
                    running.remove(&uid);
                    return;
                }
            }
        });
    }

    pub(super) fn is_running(&self, object: &ObjectReference) -> bool {
        object
            .uid
            .as_ref()
            .is_some_and(|uid| self.running.lock().contains_key(uid))
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}

/// Counts a failure, and waits until the next try is due.
pub(super) async fn back_off(backoff: &mut Backoff) {
    tokio::time::sleep(backoff.failed(fastrand::f64())).await;
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use tokio::time::sleep;

    use super::*;

    /// Each run looks at the cache after one second, and takes another to end. Returns the number of runs.
    async fn runs_with_a_trigger_at(millis: u64) -> usize {
        let tasks = Tasks::new(CancellationToken::new(), |_, _| ());
        let runs = Arc::new(AtomicUsize::new(0));
        let offer = || {
            let runs = runs.clone();
            tasks.ensure(ObjectReference::default(), move |trigger| {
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
        assert!(tasks.running.lock().is_empty());
        runs.load(Ordering::SeqCst)
    }

    #[tokio::test(start_paused = true)]
    async fn a_trigger_that_comes_while_a_task_is_ending_runs_it_again() {
        assert_eq!(runs_with_a_trigger_at(1500).await, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_is_named_once_and_starts_again_after_a_pause() {
        let reports = Arc::new(Mutex::new(Vec::new()));
        let sent = reports.clone();
        let tasks = Tasks::new(CancellationToken::new(), move |object, message| {
            sent.lock()
                .push(format!("{}: {message}", object.name.unwrap()));
        });
        let object = ObjectReference {
            name: Some("worker-3".into()),
            ..ObjectReference::default()
        };
        let runs = Arc::new(AtomicUsize::new(0));
        let counted = runs.clone();
        tasks.ensure(object, move |_| {
            let run = counted.fetch_add(1, Ordering::SeqCst);
            assert!(run > 0, "broken before it began");
            async move { assert!(run > 2, "broken on the way") }
        });

        sleep(Duration::from_millis(500)).await;
        assert_eq!(runs.load(Ordering::SeqCst), 1);
        assert_eq!(
            tasks.running.lock().len(),
            1,
            "it still counts as in progress"
        );
        sleep(Duration::from_secs(60)).await;
        assert_eq!(
            (runs.load(Ordering::SeqCst), tasks.running.lock().len()),
            (4, 0)
        );
        assert_eq!(
            *reports.lock(),
            [
                "worker-3: broken before it began",
                "worker-3: broken on the way"
            ]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_trigger_that_the_task_has_seen_causes_no_second_run() {
        assert_eq!(runs_with_a_trigger_at(500).await, 1);
    }
}
