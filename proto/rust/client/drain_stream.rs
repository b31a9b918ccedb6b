//! Following a drain with `StreamDrain`.
//!
//! A working service sends a message at least every 10 seconds. A stream that is silent for twice that long fails with
//! `DEADLINE_EXCEEDED`, and later calls prefer another replica.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tonic::{Status, Streaming};
use tracing::Span;

use super::connection::LONGEST_DEADLINE;
use super::{Connection, DrainClient};
use crate::Failure;
use crate::drain::v1::drain_service_client::DrainServiceClient;
use crate::drain::v1::{DrainRequest, DrainResponse, StreamDrainRequest, StreamDrainResponse};

const RPC: &str = "offramp.drain.v1.DrainService/StreamDrain";
/// Twice the longest pause that a working service leaves between two messages.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

/// The messages of one call. Dropping it cancels the call.
pub struct DrainStream {
    messages: Streaming<StreamDrainResponse>,
    connection: Connection,
    replica: Option<SocketAddr>,
    expiry: Instant,
    _span: Span,
}

impl DrainClient {
    /// Calls `StreamDrain`. Until its first message the call is retried like any other, within the retry budget.
    /// After that it is up to the caller to call again, with the last checkpoint. `deadline` covers it all.
    pub async fn stream_drain(
        &self,
        request: DrainRequest,
        deadline: Duration,
    ) -> Result<DrainStream, Failure> {
        let expiry = Instant::now() + deadline.min(LONGEST_DEADLINE);
        let limit = self.0.max_answer_bytes();
        let send = |channel, request| async move {
            let mut client = DrainServiceClient::new(channel).max_decoding_message_size(limit);
            client.stream_drain(request).await
        };
        let message = StreamDrainRequest {
            drain: Some(request),
        };
        let opened = self
            .0
            .call(RPC, message, deadline, LONGEST_SILENCE, send)
            .await?;
        Ok(DrainStream {
            messages: opened.message,
            connection: self.0.clone(),
            replica: opened.replica,
            expiry,
            _span: opened.span,
        })
    }
}

impl DrainStream {
    /// The drain's next progress message, or None once the call has ended without an error. A call can end before the
    /// Node is drained, so check the stage of the last message.
    pub async fn next(&mut self) -> Result<Option<DrainResponse>, Failure> {
        // tonic enforces a deadline only until the response's headers arrive.
        let limit = self.expiry.min(Instant::now() + LONGEST_SILENCE);
        let message = match self.replica {
            Some(_) => timeout_at(limit, self.messages.message()).await,
            None => Ok(self.messages.message().await),
        };
        let status = match message {
            Ok(Ok(message)) => {
                return Ok(message.map(|message| message.progress.unwrap_or_default()));
            }
            Ok(Err(status)) => status,
            Err(_) => Status::deadline_exceeded("the stream's next message did not come in time"),
        };
        Err(self
            .connection
            .stream_failed(self.replica, status.into())
            .await)
    }
}
