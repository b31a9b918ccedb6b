//! The connection to one service, and the stack that every call passes through.
//!
//! From the outside in, the stack is a timeout, the retry policy, and one attempt. Each attempt picks a replica, and
//! sends the token, the trace context and the time that is left. A token is only ever sent over TLS.
//!
//! A service in the same process needs none of that: nothing can get lost, and it answers by its deadline itself.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Uri;
use tonic::{Code, Request, Response, Status};
use tonic::{body::Body, codegen::http, service::Routes};
use tower::{ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use tracing::{Instrument, Span, field};

use super::MAX_MESSAGE_BYTES;
use super::replicas::{Replicas, Tls};
use super::retry::{BudgetedRetry, RetryBudget, RetryCounts};
use crate::{ErrorReason, Failure, trace};

/// Keeps the deadline within what `grpc-timeout` and the clock can express.
pub(super) const LONGEST_DEADLINE: Duration = Duration::from_secs(24 * 3600);

/// What a generated client sends its requests to.
pub(super) type Channel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;
type TokenFuture = Pin<Box<dyn Future<Output = Result<String, Failure>> + Send>>;

/// What an `https` URL needs. A plain `http` connection ignores it, and never sends a token.
#[derive(Clone, Default)]
pub struct Security {
    /// The PEM file of the authority that signed the service's certificate. Changes are picked up.
    pub ca_file: Option<PathBuf>,
    /// The name to expect in the certificate, if it is not the URL's host.
    pub server_name: Option<String>,
    pub token: Option<Token>,
}

/// A ServiceAccount token for the audience `offramp`.
#[derive(Clone)]
pub enum Token {
    /// Read for each attempt, because the kubelet rotates a projected token.
    File(PathBuf),
    Value(String),
    /// Requested for each attempt, because a token expires.
    Requested(Arc<dyn Fn() -> TokenFuture + Send + Sync>),
}

/// A lazy connection to the replicas of one service, with that service's retry budget.
#[derive(Clone)]
pub struct Connection(Service);

#[derive(Clone)]
enum Service {
    Remote(Arc<Remote>),
    InProcess(Routes),
}

struct Remote {
    url: Uri,
    replicas: Replicas,
    token: Option<Token>,
    budget: Arc<RetryBudget>,
}

impl Connection {
    /// A connection without TLS, to a service that runs with `--insecure`.
    pub fn new(url: &str) -> Result<Self, Failure> {
        Self::with_security(url, Security::default())
    }

    pub fn with_security(url: &str, security: Security) -> Result<Self, Failure> {
        let unusable = || {
            Failure::invalid("a service's URL has the form https://HOST:PORT or http://HOST:PORT")
        };
        if url.contains('@') {
            return Err(unusable());
        }
        let url: Uri = url.parse().map_err(|_| unusable())?;
        let host = url.host().ok_or_else(unusable)?;
        let (tls, token, default_port) = match url.scheme_str() {
            Some("http") => (None, None, 80),
            Some("https") => {
                let missing = || {
                    Failure::invalid(format!(
                        "{url} needs the CA file that signed its certificate"
                    ))
                };
                let server_name = security
                    .server_name
                    .unwrap_or_else(|| host.trim_matches(['[', ']']).to_owned());
                (
                    Some(Tls {
                        ca_file: security.ca_file.ok_or_else(missing)?,
                        server_name,
                    }),
                    security.token,
                    443,
                )
            }
            _ => return Err(unusable()),
        };
        let replicas = Replicas::new(
            url.clone(),
            format!("{host}:{}", url.port_u16().unwrap_or(default_port)),
            tls,
        );
        Ok(Self(Service::Remote(Arc::new(Remote {
            url,
            replicas,
            token,
            budget: Arc::default(),
        }))))
    }

    /// A connection to a service in this process. It has no socket, no retries and no limit on an answer's size.
    pub fn in_process(routes: Routes) -> Self {
        Self(Service::InProcess(routes))
    }

    fn remote(&self) -> Option<&Remote> {
        match &self.0 {
            Service::Remote(remote) => Some(remote),
            Service::InProcess(_) => None,
        }
    }

    pub fn is_secure(&self) -> bool {
        self.remote()
            .is_some_and(|it| it.url.scheme_str() == Some("https"))
    }

    pub fn is_loopback(&self) -> bool {
        let host = self.remote().and_then(|it| it.url.host());
        let host = host.unwrap_or_default().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host
                .parse::<std::net::IpAddr>()
                .is_ok_and(|ip| ip.is_loopback())
    }

    /// How many retries were made, and how many the budget refused.
    pub fn retry_counts(&self) -> RetryCounts {
        self.remote()
            .map(|it| it.budget.counts())
            .unwrap_or_default()
    }

    pub(super) fn max_answer_bytes(&self) -> usize {
        self.remote().map_or(usize::MAX, |_| MAX_MESSAGE_BYTES)
    }

    /// Makes one call, with its retries. `deadline` is sent to the service, and the answer must begin within
    /// `answer_within`. The two are the same for a unary call. For a stream, `answer_within` can be shorter.
    pub(super) async fn call<Message, Answer, Sending>(
        &self,
        rpc: &'static str,
        message: Message,
        deadline: Duration,
        answer_within: Duration,
        send: impl Fn(Channel, Request<Message>) -> Sending + Clone,
    ) -> Result<Answered<Answer>, Failure>
    where
        Message: Clone,
        Sending: Future<Output = Result<Response<Answer>, Status>>,
    {
        let deadline = deadline.min(LONGEST_DEADLINE);
        let answer_within = answer_within.min(deadline);
        let expiry = Instant::now() + deadline;
        let remote = match &self.0 {
            Service::Remote(remote) => remote,
            Service::InProcess(routes) => {
                let channel = Channel::new(ServiceExt::<http::Request<Body>>::map_err(
                    routes.clone(),
                    |never| match never {},
                ));
                let answer = send(channel, request_until(expiry, message)).await?;
                return Ok(Answered {
                    message: answer.into_inner(),
                    replica: None,
                    span: Span::none(),
                });
            }
        };
        let first_failure = Arc::new(OnceLock::new());
        let attempt = {
            let remote = remote.clone();
            let first_failure = first_failure.clone();
            move |message: Message| {
                let attempt = Attempt {
                    remote: remote.clone(),
                    expiry,
                    first_failure: first_failure.clone(),
                };
                attempt
                    .run(message, send.clone())
                    .instrument(attempt_span(rpc))
            }
        };
        let stack = ServiceBuilder::new()
            .timeout(answer_within)
            .retry(BudgetedRetry::for_call(remote.budget.clone())?)
            .service_fn(attempt);

        stack.oneshot(message).await.map_err(|error| {
            // tonic enforces the deadline too, and reports it as CANCELLED. So a failure that comes after the
            // deadline is dropped, and treated as a timeout.
            let failure = error
                .downcast::<Failure>()
                .ok()
                .filter(|_| Instant::now() < expiry)
                .map(|failure| *failure);
            // An earlier attempt's error says more than "time ran out".
            let failure = failure.or_else(|| first_failure.get().cloned());
            let expired =
                || Status::deadline_exceeded(format!("no answer in {answer_within:.0?}")).into();
            remote.add_url(failure.unwrap_or_else(expired))
        })
    }

    /// Handles the failure of an open stream. Unless the service itself sent the error, later calls avoid `replica`.
    pub(super) async fn stream_failed(
        &self,
        replica: Option<SocketAddr>,
        failure: Failure,
    ) -> Failure {
        let Some((remote, replica)) = self.remote().zip(replica) else {
            return failure;
        };
        if failure.reason == ErrorReason::Unspecified {
            remote.replicas.avoid(replica).await;
        }
        remote.add_url(failure)
    }
}

impl Remote {
    /// Adds the service's URL to an error that did not come from the service.
    fn add_url(&self, mut failure: Failure) -> Failure {
        if failure.reason == ErrorReason::Unspecified {
            failure.message = format!("calling {}: {}", self.url, failure.message);
        }
        failure
    }
}

pub(super) struct Answered<Answer> {
    pub message: Answer,
    /// None for a service in this process.
    pub replica: Option<SocketAddr>,
    /// The attempt's span, which lasts for as long as it is kept.
    pub span: Span,
}

struct Attempt {
    remote: Arc<Remote>,
    expiry: Instant,
    first_failure: Arc<OnceLock<Failure>>,
}

impl Attempt {
    async fn run<Message, Answer, Sending>(
        self,
        message: Message,
        send: impl Fn(Channel, Request<Message>) -> Sending,
    ) -> Result<Answered<Answer>, Failure>
    where
        Sending: Future<Output = Result<Response<Answer>, Status>>,
    {
        let (address, channel) = self.remote.replicas.pick().await?;
        let channel = Channel::new(channel.map_err(|error| Status::from_error(error.into())));
        let token = match &self.remote.token {
            Some(token) => Some(token.header().await?),
            None => None,
        };
        let mut request = request_until(self.expiry, message);
        if let Some(token) = token {
            request.metadata_mut().insert("authorization", token);
        }
        let result = send(channel, request)
            .await
            .map(Response::into_inner)
            .map_err(Failure::from);

        let code = result
            .as_ref()
            .map_or_else(|failure| failure.code, |_| Code::Ok);
        Span::current().record("rpc.grpc.status_code", code as i32);
        if let Err(failure) = &result {
            Span::current().record("otel.status_code", "error");
            if failure.reason == ErrorReason::Unspecified {
                self.remote.replicas.avoid(address).await;
            }
            if Instant::now() < self.expiry {
                self.first_failure.get_or_init(|| failure.clone());
            }
        }
        Ok(Answered {
            message: result?,
            replica: Some(address),
            span: Span::current(),
        })
    }
}

/// A request with the trace context, and the time that is left until `expiry`.
fn request_until<Message>(expiry: Instant, message: Message) -> Request<Message> {
    let mut request = Request::new(message);
    if let Some(parent) = trace::traceparent(&Span::current()).and_then(|value| value.parse().ok())
    {
        request.metadata_mut().insert(trace::TRACEPARENT, parent);
    }
    // `grpc-timeout` is rounded down to whole units. The extra millisecond keeps it from expiring before `expiry`.
    request
        .set_timeout(expiry.saturating_duration_since(Instant::now()) + Duration::from_millis(1));
    request
}

impl Token {
    async fn header(&self) -> Result<AsciiMetadataValue, Failure> {
        let token = match self {
            Self::File(path) => String::from_utf8_lossy(&read(path).await?).into_owned(),
            Self::Value(token) => token.clone(),
            Self::Requested(request) => request().await?,
        };
        let mut header: AsciiMetadataValue = format!("Bearer {}", token.trim())
            .parse()
            .map_err(|_| Failure::invalid("the token holds characters that no token has"))?;
        header.set_sensitive(true);
        Ok(header)
    }
}

pub(super) async fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    tokio::fs::read(path)
        .await
        .map_err(|error| Failure::invalid(format!("cannot read {}: {error}", path.display())))
}

fn attempt_span(rpc: &'static str) -> Span {
    tracing::info_span!(
        "call",
        otel.name = rpc,
        otel.kind = "client",
        otel.status_code = field::Empty,
        rpc.system = "grpc",
        rpc.grpc.status_code = field::Empty,
    )
}
