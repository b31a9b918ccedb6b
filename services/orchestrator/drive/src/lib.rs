//! Makes the calls to drain that `offramp-decide` asks for. The orchestrator and the CLI share this.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::{self, AbortHandle, BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use offramp::client::{DrainClient, DrainStream};
use offramp_decide::maintenance::{Answer, Call, Lane};
use offramp_decide::node_drain::{self, DrainCall};

/// Longer than a read may take, so that drain itself says when the cluster's API is silent.
const READ_DEADLINE: Duration = Duration::from_secs(20);
/// Long enough for a patch that waits for a webhook.
pub const WRITE_DEADLINE: Duration = Duration::from_secs(45);
/// Enough for two requests for each of 5,000 Nodes.
pub const RESTORE_DEADLINE: Duration = Duration::from_secs(120);

/// The call's answers. The last one ends it. A proof for fencing must be in the request already.
pub async fn start_drain_call(
    client: &DrainClient,
    call: DrainCall,
) -> BoxStream<'static, node_drain::Answer> {
    use node_drain::Answer;
    let deadline = call.deadline();
    let answer = match call {
        DrainCall::Stream { request, .. } => match client.stream_drain(*request, deadline).await {
            Ok(messages) => return stream::unfold(Some(messages), next_answer).boxed(),
            Err(failure) => Answer::Ended(Err(failure)),
        },
        DrainCall::EndSurges(request) => {
            Answer::SurgesEnded(client.end_surges(request, deadline).await)
        }
        DrainCall::CheckMovedPods(request) => {
            Answer::MovedPodsChecked(client.check_moved_pods(request, deadline).await)
        }
    };
    stream::iter([answer]).boxed()
}

async fn next_answer(
    messages: Option<DrainStream>,
) -> Option<(node_drain::Answer, Option<DrainStream>)> {
    let mut messages = messages?;
    Some(match messages.next().await {
        Ok(Some(progress)) => (
            node_drain::Answer::Progress(Box::new(progress)),
            Some(messages),
        ),
        end => (node_drain::Answer::Ended(end.map(drop)), None),
    })
}

/// The same for a maintenance. Only the CLI runs commands, and it does not pass them here.
pub async fn start_call(client: DrainClient, call: Call) -> BoxStream<'static, Answer> {
    let answer = match call {
        Call::Drain(call) => {
            return start_drain_call(&client, call)
                .await
                .map(Answer::Drain)
                .boxed();
        }
        Call::List(request) => Answer::Listed(client.list_nodes(request, READ_DEADLINE).await),
        Call::Restore(request) => {
            Answer::Restored(client.restore_nodes(request, RESTORE_DEADLINE).await)
        }
        Call::Mark(request) => Answer::Marked(
            client
                .mark_node(*request, WRITE_DEADLINE)
                .await
                .map(Box::new),
        ),
        Call::Preview(request) => Answer::Previewed(
            client
                .preview_drain(*request, READ_DEADLINE)
                .await
                .map(Box::new),
        ),
        Call::Command { .. } => Answer::CommandEnded(Err("cannot be run here".to_owned())),
    };
    stream::iter([answer]).boxed()
}

/// A maintenance's calls under way, one in each lane.
#[derive(Default)]
pub struct Lanes {
    answers: SelectAll<BoxStream<'static, (Lane, Answer)>>,
    handles: BTreeMap<Lane, AbortHandle>,
}

impl Lanes {
    pub fn start(
        &mut self,
        lane: Lane,
        call: impl Future<Output = BoxStream<'static, Answer>> + Send + 'static,
    ) {
        self.cancel(&lane);
        let (answers, handle) = stream::abortable(call.flatten_stream());
        self.handles.insert(lane.clone(), handle);
        self.answers
            .push(answers.map(move |answer| (lane.clone(), answer)).boxed());
    }

    pub fn cancel(&mut self, lane: &Lane) {
        self.handles.remove(lane).inspect(AbortHandle::abort);
    }

    /// Safe to drop before it returns.
    pub async fn next(&mut self) -> (Lane, Answer) {
        match self.answers.next().await {
            Some(answer) => answer,
            None => std::future::pending().await,
        }
    }
}
