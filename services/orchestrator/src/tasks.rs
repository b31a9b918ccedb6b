//! At most one running task for each object.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub(crate) struct Tasks {
    /// Since when each object has needed one, by UID.
    running: Mutex<HashMap<String, Timestamp>>,
    stop: CancellationToken,
}

/// Frees the object's place however its task ends.
struct Place(Arc<Tasks>, String);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.running.lock().remove(&self.1);
    }
}

impl Tasks {
    pub(crate) fn new(stop: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            running: Mutex::default(),
            stop,
        })
    }

    pub(crate) fn ensure(
        self: &Arc<Self>,
        uid: String,
        since: Timestamp,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        if self.running.lock().insert(uid.clone(), since).is_none() {
            let place = Place(self.clone(), uid);
            tokio::spawn(async move {
                place.0.stop.run_until_cancelled(work).await;
                drop(place);
            });
        }
    }

    pub(crate) fn oldest(&self) -> Option<Timestamp> {
        self.running.lock().values().min().copied()
    }
}
