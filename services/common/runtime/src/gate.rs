//! Refuses a request before its body has been read into memory.
//!
//! tonic reads a whole message before a handler sees it, so a stranger could fill the memory with requests that are
//! all refused in the end. The gate checks the token from the headers alone. For a large request it also checks the
//! caller's rights, from the message's first bytes, and limits the total size of the large requests in progress.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use futures::{StreamExt, stream};
use offramp::client::MAX_MESSAGE_BYTES;
use offramp::{ErrorReason, Failure};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;
use tonic::{Status, metadata::MetadataMap, service::Routes};

use crate::{Access, Calls};

/// A gRPC message starts with one byte of flags and four of length.
const PREFIX_BYTES: usize = 5;
const EMPTY_MESSAGE: &[u8] = &[0; PREFIX_BYTES];
/// A message above this size counts as large.
const LARGE_BYTES: usize = 64 << 10;
/// How much of a message is read before the caller's rights are checked. It is enough for the names in a request.
const START_BYTES: usize = 2048;
const LARGE_BYTES_AT_ONCE: usize = 2 * MAX_MESSAGE_BYTES;
/// A sender that stalls would keep its share of the memory for ever, so a large request is ended after this long. It
/// is longer than any call may work.
const LONGEST_LARGE_CALL: Duration = Duration::from_secs(360);

/// The rights that a request needs, judged by the start of its encoded message.
pub(crate) type AccessOfLargeRequest = fn(&[u8]) -> Access;

/// Why the gate refused a request. It goes into the request's extensions, and the body is replaced by an empty
/// message. `Calls::serve` then returns the failure.
#[derive(Clone)]
pub(crate) struct Refusal(pub Failure);

/// When the request came in, kept among its extensions. The gate's review of the token may take seconds, and the
/// caller's deadline is already running, so the handler counts from here.
#[derive(Clone)]
pub(crate) struct Arrival(pub Instant);

pub(crate) struct Gate {
    calls: Calls,
    access_of_large_request: Option<AccessOfLargeRequest>,
    large_bytes: Semaphore,
}

impl Gate {
    pub(crate) fn new(calls: Calls, access_of_large_request: Option<AccessOfLargeRequest>) -> Self {
        Self {
            calls,
            access_of_large_request,
            large_bytes: Semaphore::new(LARGE_BYTES_AT_ONCE),
        }
    }

    pub(crate) fn guard(self, routes: Routes) -> Routes {
        let layer = middleware::from_fn_with_state(Arc::new(self), pass);
        routes.into_axum_router().layer(layer).into()
    }

    /// Returns the unchanged body and, for a large request, the permit for its share of the memory.
    async fn check(
        &self,
        metadata: &MetadataMap,
        body: Body,
    ) -> Result<(Body, Option<SemaphorePermit<'_>>), Failure> {
        self.calls
            .review(metadata, &Access::for_any_known_caller())
            .await?;
        let Some(access_of) = self.access_of_large_request else {
            return Ok((body, None));
        };
        let mut rest = body.into_data_stream();
        let mut start = Vec::new();
        while start.len() < PREFIX_BYTES + message_length(&start).min(START_BYTES) {
            match rest.next().await {
                Some(chunk) => {
                    start.extend(chunk.map_err(|_| Failure::invalid("the request broke off"))?)
                }
                None => break,
            }
        }
        let length = message_length(&start);
        let mut share = None;
        // A message above the maximum needs no share: tonic refuses it as soon as it has read the length.
        if length > LARGE_BYTES && length <= MAX_MESSAGE_BYTES {
            self.calls
                .review(metadata, &access_of(&start[PREFIX_BYTES..]))
                .await?;
            share = Some(self.share_of(length)?);
        }
        let whole = stream::iter([Ok(Bytes::from(start))]).chain(rest);
        Ok((Body::from_stream(whole), share))
    }

    fn share_of(&self, length: usize) -> Result<SemaphorePermit<'_>, Failure> {
        let share = self
            .large_bytes
            .try_acquire_many(length.try_into().unwrap_or(u32::MAX));
        share.map_err(|_| {
            let message = format!(
                "requests may take {} MiB at once, and others have that",
                LARGE_BYTES_AT_ONCE >> 20
            );
            Failure::new(ErrorReason::Overloaded, message)
                .with_remedy("Call again later, or add replicas.")
        })
    }
}

/// Zero until the prefix is complete.
fn message_length(start: &[u8]) -> usize {
    match start {
        [_flags, a, b, c, d, ..] => u32::from_be_bytes([*a, *b, *c, *d]) as usize,
        _ => 0,
    }
}

async fn pass(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    head.extensions.insert(Arrival(Instant::now()));
    match gate
        .check(&MetadataMap::from_headers(head.headers.clone()), body)
        .await
    {
        Ok((body, None)) => next.run(Request::from_parts(head, body)).await,
        Ok((body, Some(_share))) => {
            let call = tokio::time::timeout(
                LONGEST_LARGE_CALL,
                next.run(Request::from_parts(head, body)),
            );
            call.await.unwrap_or_else(|_| {
                Status::deadline_exceeded("the request took too long").into_http()
            })
        }
        // The handler reports the refusal, so that it is traced, counted and logged like any other.
        Err(failure) => {
            head.extensions.insert(Refusal(failure));
            next.run(Request::from_parts(head, Body::from(EMPTY_MESSAGE)))
                .await
        }
    }
}
