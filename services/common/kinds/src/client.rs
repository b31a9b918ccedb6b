//! Wraps a kube client so that every request has a time limit, and is retried where that is safe.
//!
//! The limit is on the wait for a response to begin, and is longer for writes than for reads. A read is retried after
//! 429, 500, 503 and 504. A write is retried only after 429, and an eviction never. A timeout or a broken connection
//! is returned to the caller at once. Times that could not be decoded are clamped, as `far_times` explains.

use std::time::Duration;

use http::{Method, Request, Response, StatusCode, header::RETRY_AFTER, request::Parts};
use kube::{Client, client::Body};
use tokio::time::{Instant, sleep, timeout};
use tower::ServiceExt;

use crate::api::{READ_TIMEOUT, WRITE_TIMEOUT};
use crate::far_times;

const MAX_REPEATS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// No repeat is sent later than this after the first try.
const REPEAT_WITHIN: Duration = Duration::from_secs(10);

/// The tracing target of one debug event for each request. It has no headers and no body.
pub const REQUEST_LOG: &str = "offramp_requests";

pub fn with_limits(client: Client) -> Client {
    let namespace = client.default_namespace().to_owned();
    let limited = tower::service_fn(move |request| send(client.clone(), request));
    Client::new(limited.map_response(far_times::clamp), namespace)
}

async fn send(client: Client, request: Request<Body>) -> kube::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let body = body.collect_bytes().await?;
    let limit = if head.method == Method::GET {
        READ_TIMEOUT
    } else {
        WRITE_TIMEOUT
    };
    let started = Instant::now();
    let mut repeats = 0;
    loop {
        let request = Request::from_parts(head.clone(), Body::from(body.clone()));
        let silent = |_| kube::Error::Service(format!("no answer in {limit:?}").into());
        let response = timeout(limit, client.send(request))
            .await
            .map_err(silent)??;
        tracing::debug!(target: REQUEST_LOG, "{} {} {} in {:.0?}", head.method, head.uri, response.status(), started.elapsed());

        let pause = retry_after(&response).unwrap_or(FIRST_PAUSE * 2u32.pow(repeats));
        let has_time = repeats < MAX_REPEATS && started.elapsed() + pause <= REPEAT_WITHIN;
        if !has_time || !is_worth_repeating(&head, response.status()) {
            return Ok(response);
        }
        sleep(pause).await;
        repeats += 1;
    }
}

fn is_worth_repeating(request: &Parts, status: StatusCode) -> bool {
    let is_read = request.method == Method::GET;
    match status.as_u16() {
        // Budgets and operators refuse an eviction with this code too, and the drain has to hear that.
        429 => is_read || !request.uri.path().ends_with("/eviction"),
        // A write may have been applied despite such an error, so only reads are sent again.
        500 | 503 | 504 => is_read,
        _ => false,
    }
}

fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let seconds: u32 = response
        .headers()
        .get(RETRY_AFTER)?
        .to_str()
        .ok()?
        .parse()
        .ok()?;
    Some(Duration::from_secs(seconds.into()))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    /// The final status, and how many requests a server got that answers the first two with `code`.
    async fn outcome(method: Method, path: &str, code: u16, delay: Duration) -> (Option<u16>, u32) {
        let count = Arc::new(AtomicU32::new(0));
        let seen = count.clone();
        let server = tower::service_fn(move |_: Request<Body>| {
            let code = if seen.fetch_add(1, Ordering::Relaxed) < 2 {
                code
            } else {
                200
            };
            async move {
                sleep(delay).await;
                Ok::<_, Infallible>(
                    Response::builder()
                        .status(code)
                        .body(Body::empty())
                        .unwrap(),
                )
            }
        });
        let request = Request::builder()
            .method(method)
            .uri(path)
            .body(Body::empty())
            .unwrap();
        let response = with_limits(Client::new(server, "default"))
            .send(request)
            .await;
        (
            response.ok().map(|it| it.status().as_u16()),
            count.load(Ordering::Relaxed),
        )
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_request_is_repeated_unless_that_could_mislead() {
        let cases = [
            (Method::GET, "/pods", 429, (Some(200), 3)),
            (Method::GET, "/pods", 503, (Some(200), 3)),
            (Method::GET, "/pods", 403, (Some(403), 1)),
            (Method::PATCH, "/nodes/a", 429, (Some(200), 3)),
            (Method::PATCH, "/nodes/a", 500, (Some(500), 1)),
            (Method::POST, "/pods/a/eviction", 429, (Some(429), 1)),
        ];
        for (method, path, code, expected) in cases {
            assert_eq!(
                outcome(method, path, code, Duration::ZERO).await,
                expected,
                "{path} {code}"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_write_outlasts_the_slowest_webhook() {
        let slow = Duration::from_secs(34);
        assert_eq!(
            outcome(Method::DELETE, "/nodes/a", 200, slow).await.0,
            Some(200)
        );
        assert_eq!(outcome(Method::GET, "/nodes/a", 200, slow).await.0, None);
        assert_eq!(
            outcome(Method::DELETE, "/nodes/a", 200, slow * 2).await.0,
            None
        );
    }
}
