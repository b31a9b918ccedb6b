//! Serving a call as a stream: its progress on each change, a heartbeat in between, and its answer last.
//!
//! The call itself is served like any other, so it is admitted, limited, traced and stopped in the same way.

use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use offramp::{ErrorReason, Failure};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status};

use crate::{Access, Calls, Stop};

/// The protos promise a message at least every 10 seconds. This is half of that.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Changes that come closer together than this share a message.
const SHORTEST_GAP: Duration = Duration::from_millis(100);

/// Where a call keeps its answer so far. A change that notifies the receiver is sent promptly, and one that does not
/// goes out with the next heartbeat.
pub type Progress<Answer> = watch::Sender<Option<Answer>>;
pub type Messages<Answer> = BoxStream<'static, Result<Answer, Status>>;

impl Calls {
    /// The response begins with the first message. A call that fails before that is a plain error, which
    /// a client can retry.
    pub async fn serve_stream<Message, Answer, Work>(
        &self,
        method: &'static str,
        request: Request<Message>,
        access: fn(&Message) -> Access,
        work: impl FnOnce(Message, Stop, Progress<Answer>) -> Work + Send + 'static,
    ) -> Result<Messages<Answer>, Status>
    where
        Message: Send + 'static,
        Answer: Clone + Send + Sync + 'static,
        Work: Future<Output = Result<Answer, Failure>> + Send,
    {
        let (progress, updates) = watch::channel(None);
        let calls = self.clone();
        let call = async move {
            let work = |message, stop| work(message, stop, progress);
            calls
                .serve(method, request, access, work)
                .await
                .map(Response::into_inner)
        };
        let mut messages = messages(call, updates);
        let first = messages.next().await.transpose()?;
        Ok(stream::iter(first.map(Ok)).chain(messages).boxed())
    }
}

/// The call runs as a task, so that a client which does not read cannot keep it past its deadline.
/// It is cancelled when the stream is dropped.
fn messages<Answer: Clone + Send + Sync + 'static>(
    call: impl Future<Output = Result<Answer, Status>> + Send + 'static,
    updates: watch::Receiver<Option<Answer>>,
) -> Messages<Answer> {
    let running = (AbortOnDropHandle::new(tokio::spawn(call)), updates);
    stream::unfold(Some(running), async |running| {
        let (mut call, mut updates) = running?;
        tokio::select! {
            biased;
            ended = &mut call => {
                let crashed = |_| Err(Failure::new(ErrorReason::Unspecified, "the call crashed").into());
                let ended = ended.unwrap_or_else(crashed);
                // The caller must hear of what was done before a failure, such as a cordon.
                let so_far = updates.borrow().clone().filter(|_| ended.is_err());
                Some((so_far.map(Ok).into_iter().chain([ended]).collect(), None))
            }
            update = next_update(&mut updates) => Some((vec![Ok(update)], Some((call, updates)))),
        }
    })
    .flat_map(stream::iter)
    .boxed()
}

async fn next_update<Answer: Clone>(updates: &mut watch::Receiver<Option<Answer>>) -> Answer {
    loop {
        let earliest = Instant::now() + SHORTEST_GAP;
        let _ = timeout(HEARTBEAT, updates.changed()).await;
        sleep_until(earliest).await;
        if let Some(update) = updates.borrow_and_update().clone() {
            return update;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn changes_go_out_at_once_and_a_quiet_call_sends_heartbeats() {
        let (progress, updates) = watch::channel(None);
        let call = async move {
            sleep(Duration::from_secs(1)).await;
            progress.send_replace(Some("evicting"));
            sleep(Duration::from_secs(12)).await;
            Ok("drained")
        };
        let started = Instant::now();
        let sent =
            messages(call, updates).map(|message| (started.elapsed().as_secs(), message.unwrap()));
        assert_eq!(
            sent.collect::<Vec<_>>().await,
            [
                (1, "evicting"),
                (6, "evicting"),
                (11, "evicting"),
                (13, "drained")
            ]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn what_was_done_just_before_a_failure_is_sent() {
        let (progress, updates) = watch::channel(None);
        let call = async move {
            progress.send_replace(Some("cordoned"));
            Err(Status::permission_denied("may not evict"))
        };
        let sent = messages(call, updates).map_err(|status| status.code());
        assert_eq!(
            sent.collect::<Vec<_>>().await,
            [Ok("cordoned"), Err(tonic::Code::PermissionDenied)]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn dropping_the_stream_ends_the_call() {
        let (progress, updates) = watch::channel(Some("evicting"));
        let mut observer = updates.clone();
        let call = async move {
            let _held = progress;
            std::future::pending().await
        };
        let mut stream = messages(call, updates);
        assert_eq!(stream.next().await.unwrap().unwrap(), "evicting");
        drop(stream);
        assert!(
            timeout(HEARTBEAT, observer.changed())
                .await
                .unwrap()
                .is_err()
        );
    }
}
