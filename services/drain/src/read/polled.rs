//! A read that is repeated for as long as it is wanted.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// The cluster's view keeps an answer for longer, so most repeats send no request.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Polled<T> {
    latest: watch::Receiver<Option<Arc<T>>>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Send + Sync + 'static> Polled<T> {
    /// Each read gets a copy of `about`.
    pub(super) fn start<About: Clone + Send + 'static, Read: Future<Output = Arc<T>> + Send>(
        about: About,
        read: impl Fn(About) -> Read + Send + 'static,
    ) -> Self {
        let (sender, latest) = watch::channel(None);
        let task = tokio::spawn(async move {
            loop {
                let reading = read(about.clone());
                sender.send_replace(Some(reading.await));
                tokio::time::sleep(REPEAT_AFTER).await;
            }
        });
        Self {
            latest,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub(super) fn get(&self) -> Option<Arc<T>> {
        self.latest.borrow().clone()
    }

    pub(super) async fn answered(&self) {
        let _ = self.latest.clone().wait_for(Option::is_some).await;
    }
}
