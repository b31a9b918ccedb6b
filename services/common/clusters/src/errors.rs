//! Turns kube's errors into `Failure`s with a reason and a remedy.
//!
//! It tells an API that does not answer (`ApiUnreachable`) from one that refuses. A removal may skip a step because
//! the workload cluster is unreachable, but never because of a refusal. So bad credentials, TLS errors and missing
//! rights must not be reported as `ApiUnreachable`.

use std::{error::Error, io, time::Duration};

use offramp::{ErrorReason, Failure};
use offramp_kinds::api::{DO_WHAT_ADMISSION_ASKS, has_code};
use offramp_kinds::capi;
use offramp_kinds::refusal::is_denied_by_admission;

/// The limit for a whole request, with the client's retries and the response's body. The client's own limits cover
/// only the wait for a response to begin.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(50);
const CHECK_THE_LINK: &str =
    "Check the cluster's API server, its load balancer, and the network between.";

/// Awaits a request to a workload API with a time limit, and explains its error. `doing` starts the error's message,
/// and reads like "listing pods".
pub async fn request<T>(
    doing: &str,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Failure> {
    with_timeout(call)
        .await
        .map_err(|error| explain(doing, &error))
}

/// Like [`request`], for the management API. `ApiUnreachable` means that the workload cluster is unreachable, so a
/// management API that does not answer is reported as `ApiError`.
pub async fn request_management<T>(
    doing: &str,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Failure> {
    request(doing, call)
        .await
        .map_err(|failure| match failure.reason {
            ErrorReason::ApiUnreachable => Failure::new(ErrorReason::ApiError, failure.message),
            _ => failure,
        })
}

pub async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let silent = || kube::Error::Service(format!("no answer in {REQUEST_TIMEOUT:?}").into());
    tokio::time::timeout(REQUEST_TIMEOUT, request)
        .await
        .unwrap_or_else(|_| Err(silent()))
}

pub fn api_timed_out() -> Failure {
    Failure::new(
        ErrorReason::ApiUnreachable,
        "the cluster's API did not answer in time",
    )
    .with_remedy(CHECK_THE_LINK)
}

/// For a list of one of Cluster API's kinds that was answered with 404.
pub fn not_a_management_cluster(kinds: &str) -> Failure {
    let message = format!(
        "this cluster has no Cluster API: it does not serve {kinds} as {}",
        capi::API_VERSION
    );
    Failure::new(ErrorReason::MachineNotFound, message).with_remedy(
        "Use the management cluster's context. offramp needs Cluster API v1.11 or later.",
    )
}

/// Turns any 404 into None. Unlike kube's `get_opt`, this also covers a kind that is not installed.
pub async fn absent_is_none<T>(
    request: impl Future<Output = kube::Result<T>>,
) -> kube::Result<Option<T>> {
    match request.await {
        Err(error) if has_code(&error, 404) => Ok(None),
        result => result.map(Some),
    }
}

pub fn explain(doing: &str, error: &kube::Error) -> Failure {
    use kube::Error::{Api, Auth, HyperError, ReadEvents, SerdeError, Service};
    let (reason, cause) = match error {
        Api(status) => {
            let reason = match status.code {
                400..=403 | 422 if is_denied_by_admission(status) => ErrorReason::WriteRefused,
                401 => ErrorReason::CredentialsRejected,
                403 => ErrorReason::MissingPermission,
                // A load balancer with nothing behind it.
                502..=504 => ErrorReason::ApiUnreachable,
                _ => ErrorReason::ApiError,
            };
            (
                reason,
                format!("{} (status {})", status.message.trim(), status.code),
            )
        }
        Service(_) | HyperError(_) | ReadEvents(_) => {
            match causes(error).find_map(credential_problem) {
                Some(problem) => (ErrorReason::CredentialsRejected, problem),
                None => (
                    ErrorReason::ApiUnreachable,
                    causes(error)
                        .last()
                        .map(ToString::to_string)
                        .unwrap_or_default(),
                ),
            }
        }
        Auth(_) => (ErrorReason::CredentialsRejected, NO_CREDENTIALS.to_owned()),
        // The parser's message may quote the object, which may be a Secret.
        SerdeError(_) => (
            ErrorReason::ApiError,
            "the answer cannot be decoded".to_owned(),
        ),
        other => (ErrorReason::ApiError, other.to_string()),
    };
    let remedy = match reason {
        ErrorReason::CredentialsRejected => {
            "Renew the kubeconfig; for a Cluster, that is the Secret <cluster>-kubeconfig."
        }
        ErrorReason::MissingPermission => {
            "Grant that right, with a Role or ClusterRole, to the user that is named."
        }
        ErrorReason::WriteRefused => DO_WHAT_ADMISSION_ASKS,
        ErrorReason::ApiUnreachable => CHECK_THE_LINK,
        _ => "If this lasts, check the API server's health.",
    };
    Failure::new(reason, format!("{doing}: {cause}")).with_remedy(remedy)
}

// An exec plugin's error includes the plugin's output, which may hold credentials. This text is shown instead.
const NO_CREDENTIALS: &str = "the kubeconfig's user gave no credentials";

fn credential_problem(cause: &(dyn Error + 'static)) -> Option<String> {
    if cause.is::<kube::client::AuthError>() {
        return Some(NO_CREDENTIALS.to_owned());
    }
    cause
        .downcast_ref::<rustls::Error>()
        .map(|tls| format!("TLS: {tls}"))
}

/// The error and its chain of causes. `io::Error::source` skips the error that it wraps, which is where a TLS failure
/// is, so that step uses `get_ref`.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| {
        match error.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper
                .get_ref()
                .map(|inner| inner as &(dyn Error + 'static)),
            None => (*error).source(),
        }
    })
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn credential_errors_never_count_as_unreachable() {
        let status = |code| kube::Error::Api(Status::failure("no", "").with_code(code).boxed());
        let untrusted = rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer);
        let cases = [
            (status(401), ErrorReason::CredentialsRejected),
            (status(403), ErrorReason::MissingPermission),
            (status(429), ErrorReason::ApiError),
            (status(500), ErrorReason::ApiError),
            (status(503), ErrorReason::ApiUnreachable),
            (
                kube::Error::Service(io::Error::from(io::ErrorKind::ConnectionRefused).into()),
                ErrorReason::ApiUnreachable,
            ),
            (
                kube::Error::Service(io::Error::other(io::Error::other(untrusted)).into()),
                ErrorReason::CredentialsRejected,
            ),
        ];
        for (error, reason) in cases {
            assert_eq!(explain("reading", &error).reason, reason, "{error}");
        }
    }
}
