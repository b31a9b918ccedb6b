//! One AWS call: its span, its retries, and the back-off that an account's calls share.
//!
//! A call is sent again if AWS throttles it, answers with a server error or does not answer. So a change may reach AWS
//! twice, and must be safe to repeat. Any other error is returned at once.

use std::{collections::HashMap, error::Error, fmt, time::Duration};

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_ec2::config::http::HttpResponse;
use aws_sdk_ec2::error::{ConnectorError, ProvideErrorMetadata, SdkError};
use offramp::{ErrorReason, Failure};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{Instrument, Span, field};

const TRIES_WHEN_FAILING: u32 = 4;
/// A throttled call will succeed in the end, so it gets more tries.
const TRIES_WHEN_THROTTLED: u32 = 40;
const THROTTLED: [&str; 5] = [
    "TooManyRequestsException",
    "RequestLimitExceeded",
    "Throttling",
    "ThrottlingException",
    "DependencyThrottle",
];
const NO_CODE: &str = "NoAnswer";

/// Sends a request through a `Throttle`. The SDK's requests share no trait, so this cannot be a function.
macro_rules! send {
    ($throttle:expr, $action:expr, $request:expr) => {{
        let request = $request;
        $throttle.call($action, || request.clone().send()).await
    }};
}

/// Follows a listing to its last page. A page may be empty and still have a successor.
macro_rules! all_pages {
    ($cloud:ident, $action:literal, $request:expr, $items:ident) => {{
        let request = $request;
        let size = request.get_max_results().unwrap_or($crate::aws::PAGE);
        let request = request.max_results(size);
        all_pages!($cloud, $action, request, $items, set_next_token, next_token)?
    }};
    ($cloud:ident, $action:literal, $request:expr, $items:ident, $set_token:ident, $token:ident) => {{
        let mut request = $request;
        let mut items = Vec::new();
        loop {
            let page = match $crate::aws::send!($cloud.throttle, $action, &request) {
                Ok(page) => page,
                Err(error) => break Err(error),
            };
            items.extend(page.$items.unwrap_or_default());
            match page.$token.filter(|token| !token.is_empty()) {
                None => break Ok::<_, CallError>(items),
                token => request = request.$set_token(token),
            }
        }
    }};
}
pub(crate) use {all_pages, send};

#[derive(Clone, Debug)]
pub(crate) struct CallError {
    /// As IAM spells it.
    pub action: &'static str,
    pub code: String,
    message: String,
    /// AWS answered with a server error, or did not answer.
    is_server_side: bool,
    /// The request was never sent, because the SDK found no credentials that it could use.
    lacks_credentials: bool,
}

impl CallError {
    fn new<E: ProvideErrorMetadata + Error + 'static>(
        action: &'static str,
        error: &SdkError<E, HttpResponse>,
    ) -> Self {
        let root = std::iter::successors(error.source(), |cause| (*cause).source())
            .last()
            .map(ToString::to_string);
        let status = error.raw_response().map(|response| response.status());
        let code = error.code().unwrap_or(NO_CODE).to_owned();
        // These messages quote the signed request, session token included.
        let quotes_request = code.contains("Signature");
        let message = error
            .message()
            .map(str::to_owned)
            .or(root)
            .filter(|_| !quotes_request)
            .unwrap_or_default();
        Self {
            action,
            code,
            message,
            is_server_side: status.is_none_or(|status| status.is_server_error()),
            lacks_credentials: lacks_credentials(error),
        }
    }

    pub(super) fn refusal(action: &'static str, code: &str, message: &str) -> Self {
        Self {
            action,
            code: code.to_owned(),
            message: message.to_owned(),
            is_server_side: false,
            lacks_credentials: false,
        }
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.code.ends_with("NotFound")
            || self.code == "ResourceNotFoundException"
            || self.code == "Gateway.NotAttached"
    }

    pub(crate) fn is_denied(&self) -> bool {
        matches!(
            self.code.as_str(),
            "UnauthorizedOperation" | "AccessDenied" | "AccessDeniedException"
        )
    }

    /// Whether trying again is useless until somebody lifts a protection or grants a right.
    pub(crate) fn is_lasting(&self) -> bool {
        self.is_denied() || self.code == "OperationNotPermitted"
    }

    /// For a failed call to STS. It blames the identity, unless AWS was only throttling, failing or silent.
    pub(crate) fn into_identity_failure(self) -> Failure {
        let says_nothing_of_identity = self.is_server_side || self.is_throttled();
        if says_nothing_of_identity && !self.lacks_credentials {
            return self.into();
        }
        Failure::new(ErrorReason::IdentityUnusable, format!("the AWS identity does not work: {self}"))
            .with_remedy("Check its keys, its role's trust policy and its external id. No other credentials are tried.")
    }

    fn is_throttled(&self) -> bool {
        THROTTLED.contains(&self.code.as_str())
    }
}

/// Whether the SDK found no usable credentials. Getting them can itself take a call to AWS. If that call got no answer
/// they may be fine, so that does not count.
fn lacks_credentials(error: &(dyn Error + 'static)) -> bool {
    let causes = || std::iter::successors(Some(error), |cause| (*cause).source());
    let got_no_answer = causes().any(|cause| {
        let connection = cause.downcast_ref::<ConnectorError>();
        connection.is_some_and(|it| it.is_io() || it.is_timeout())
            || matches!(
                cause.downcast_ref(),
                Some(CredentialsError::ProviderTimedOut(_))
            )
    });
    !got_no_answer && causes().any(|cause| cause.is::<CredentialsError>())
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        let action = error.action;
        if error.is_denied() {
            let message = format!("the AWS identity may not call {action}");
            return Failure::new(ErrorReason::MissingPermission, message).with_remedy(format!(
                "Allow {action} in the identity's IAM policy, and in its policyARNs or inlinePolicy if it has those."
            ));
        }
        let remedy = match error.code == NO_CODE {
            true => {
                "It is tried again. If this lasts, check the way to AWS, HTTPS_PROXY, NO_PROXY and AWS_CA_BUNDLE."
            }
            false => "It is tried again. If this lasts, do what the message asks.",
        };
        Failure::new(ErrorReason::CloudError, error.to_string()).with_remedy(remedy)
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} got {}: {}", self.action, self.code, self.message)
    }
}

/// The back-off that the calls to one account and region share.
///
/// AWS has a separate rate limit for each action. Once an action is throttled it gets a `Lane`, in which its calls
/// queue up. Their spacing widens while they are throttled, and narrows with each call that is not. A lane that has
/// become narrow enough is removed.
pub(crate) struct Throttle {
    /// A new lane's spacing, and the base of the pause between retries.
    unit: Duration,
    lanes: Mutex<HashMap<&'static str, Lane>>,
}

struct Lane {
    spacing: Duration,
    /// The earliest time at which the next call may be sent.
    next: Instant,
    /// When `spacing` last grew.
    widened: Instant,
}

impl Throttle {
    pub(super) fn new(poll_interval: Duration) -> Self {
        Self {
            unit: poll_interval / 20,
            lanes: Mutex::default(),
        }
    }

    pub(crate) async fn call<T, E, Sending>(
        &self,
        action: &'static str,
        send: impl Fn() -> Sending,
    ) -> Result<T, CallError>
    where
        Sending: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + Error + 'static,
    {
        let (service, method) = action.split_once(':').unwrap_or_default();
        let span = tracing::info_span!(
            "aws", otel.name = action, otel.kind = "client", otel.status_code = field::Empty,
            rpc.system = "aws-api", rpc.service = service, rpc.method = method, error.type = field::Empty,
        );
        let trying = async {
            let mut tries = 0;
            loop {
                tokio::time::sleep_until(self.reserve_turn(action)).await;
                let sent = Instant::now();
                let result = Box::pin(send())
                    .await
                    .map_err(|error| CallError::new(action, &error));
                self.adjust(
                    action,
                    sent,
                    result.as_ref().is_err_and(CallError::is_throttled),
                );
                tries += 1;
                match result {
                    Err(error) if error.is_throttled() && tries < TRIES_WHEN_THROTTLED => {}
                    Err(error) if error.is_server_side && tries < TRIES_WHEN_FAILING => {
                        tokio::time::sleep(
                            self.unit
                                .mul_f64(f64::from(1 << tries) * (0.5 + fastrand::f64())),
                        )
                        .await;
                    }
                    result => {
                        return result.inspect_err(|error| {
                            Span::current()
                                .record("otel.status_code", "error")
                                .record("error.type", &error.code);
                        });
                    }
                }
            }
        };
        trying.instrument(span).await
    }

    /// Takes the next place in the action's lane, and returns when the call may be sent.
    fn reserve_turn(&self, action: &'static str) -> Instant {
        let mut lanes = self.lanes.lock();
        let now = Instant::now();
        let Some(lane) = lanes.get_mut(action) else {
            return now;
        };
        let turn = lane.next.max(now);
        lane.next = turn + lane.spacing;
        turn
    }

    fn adjust(&self, action: &'static str, sent: Instant, throttled: bool) {
        let mut lanes = self.lanes.lock();
        let now = Instant::now();
        match (lanes.get_mut(action), throttled) {
            (None, true) => {
                lanes.insert(
                    action,
                    Lane {
                        spacing: self.unit,
                        next: now + self.unit,
                        widened: now,
                    },
                );
            }
            // Calls that were sent together and refused together count once.
            (Some(lane), true) if sent >= lane.widened + lane.spacing * 2 => {
                lane.spacing = lane.spacing.mul_f64(1.3).min(self.unit * 50);
                lane.widened = now;
            }
            (Some(lane), false) if lane.spacing < self.unit / 4 => {
                lanes.remove(action);
            }
            (Some(lane), false) => lane.spacing = lane.spacing.mul_f64(0.9),
            (Some(_), true) | (None, false) => {}
        }
    }
}
