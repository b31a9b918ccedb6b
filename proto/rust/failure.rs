//! The typed error of every service, and its form on the wire.
//!
//! A [`Failure`] is sent as a gRPC status with a `google.rpc.ErrorInfo`, which carries the reason and the remedy.
//! A status without offramp's `ErrorInfo`, such as that of a broken connection, becomes a `Failure` whose reason is
//! `Unspecified`. The clients use that to tell a service's own errors from those of the transport.

use std::collections::HashMap;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::{Blocker, BlockerReason, ErrorReason, ObjectRef, text};

const DOMAIN: &str = "offramp.dev";
const REMEDY: &str = "remedy";
/// A status travels in HTTP/2 headers, which are limited to 16 KiB. They carry the message twice and the remedy once,
/// so each is cut to this length.
const MAX_ERROR_BYTES: usize = 1024;

/// Why a call failed. The reason is `Unspecified` when no service answered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Failure {
    pub code: Code,
    pub reason: ErrorReason,
    pub message: String,
    /// Empty if there is nothing to add to the message.
    pub remedy: String,
}

impl Failure {
    pub fn new(reason: ErrorReason, message: impl AsRef<str>) -> Self {
        use ErrorReason::*;
        let code = match reason {
            Unspecified => Code::Unknown,
            InvalidRequest => Code::InvalidArgument,
            ClusterNotFound | MachineNotFound | NodeNotFound | VpcNotFound | SetNotFound => {
                Code::NotFound
            }
            TargetMismatch | KubeconfigMissing | KubeconfigInvalid | CredentialsRejected
            | MissingPermission | InvalidConfiguration | FencingRefused | VpcUnknown
            | IdentityUnusable | ScaleDownRefused | TooLarge | WriteRefused => {
                Code::FailedPrecondition
            }
            ApiUnreachable | ApiError | CloudError => Code::Unavailable,
            Overloaded => Code::ResourceExhausted,
            CallerUnknown => Code::Unauthenticated,
            CallerNotAllowed => Code::PermissionDenied,
        };
        let message = text::clip(&text::printable(message.as_ref()), MAX_ERROR_BYTES);
        Self {
            code,
            reason,
            message,
            remedy: String::new(),
        }
    }

    pub fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(ErrorReason::InvalidRequest, message)
    }

    pub fn with_remedy(self, remedy: impl AsRef<str>) -> Self {
        Self {
            remedy: text::clip(remedy.as_ref(), MAX_ERROR_BYTES),
            ..self
        }
    }

    /// The Node that the caller meant is not there: it is gone, or what has its name is not the target.
    pub fn is_node_gone(&self) -> bool {
        matches!(
            self.reason,
            ErrorReason::NodeNotFound | ErrorReason::TargetMismatch
        )
    }

    /// Whether the same call may succeed in a moment.
    pub fn is_transient(&self) -> bool {
        match self.code {
            Code::Unavailable
            | Code::ResourceExhausted
            | Code::Aborted
            | Code::DeadlineExceeded => true,
            // This is how tonic reports a connection that broke mid-call.
            Code::Unknown | Code::Internal | Code::Cancelled => {
                self.reason == ErrorReason::Unspecified
            }
            _ => false,
        }
    }

    /// Reports this failure as a blocker of `object`. Waiting can help if the failure is transient.
    pub fn to_blocker(&self, object: ObjectRef) -> Blocker {
        use ErrorReason::*;
        let reason = match self.reason {
            KubeconfigMissing | KubeconfigInvalid | CredentialsRejected | IdentityUnusable => {
                BlockerReason::BadCredentials
            }
            MissingPermission | CallerNotAllowed => BlockerReason::MissingPermission,
            InvalidConfiguration | VpcUnknown => BlockerReason::InvalidConfiguration,
            ApiUnreachable => BlockerReason::ApiUnreachable,
            TargetMismatch | VpcNotFound => BlockerReason::TargetMismatch,
            WriteRefused => BlockerReason::PatchRefused,
            CloudError => BlockerReason::CloudError,
            _ => BlockerReason::ServiceFailing,
        };
        let remedy = match self.remedy.as_str() {
            "" => "Check that the service runs, and read its log.",
            remedy => remedy,
        };
        let blocker = Blocker::lasting(reason, object, &self.message).with_remedy(remedy);
        Blocker {
            waiting_can_help: self.is_transient(),
            ..blocker
        }
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let remedy = (!failure.remedy.is_empty()).then(|| (REMEDY.to_owned(), failure.remedy));
        let details = ErrorDetails::with_error_info(
            failure.reason.as_str_name(),
            DOMAIN,
            HashMap::from_iter(remedy),
        );
        Status::with_error_details(failure.code, failure.message, details)
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let info = status
            .get_details_error_info()
            .filter(|info| info.domain == DOMAIN);
        let reason = info
            .as_ref()
            .and_then(|info| ErrorReason::from_str_name(&info.reason))
            .unwrap_or_default();
        let remedy = info
            .and_then(|mut info| info.metadata.remove(REMEDY))
            .unwrap_or_default();
        let root_cause =
            std::iter::successors(std::error::Error::source(&status), |error| error.source())
                .last();
        let message = match root_cause {
            Some(cause) => format!("{}: {cause}", status.message()),
            None => status.message().to_owned(),
        };
        Self {
            code: status.code(),
            ..Self::new(reason, message).with_remedy(remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_crosses_the_wire_whole() {
        let failure =
            Failure::new(ErrorReason::KubeconfigMissing, "no Secret").with_remedy("restore it");
        let status = Status::from(failure.clone());
        assert_eq!(status.code(), Code::FailedPrecondition);
        assert_eq!(Failure::from(status), failure);
    }

    #[test]
    fn only_outages_and_broken_connections_are_transient() {
        assert!(Failure::from(Status::unknown("connection reset")).is_transient());
        assert!(Failure::new(ErrorReason::Overloaded, "busy").is_transient());
        assert!(!Failure::new(ErrorReason::NodeNotFound, "gone").is_transient());
        assert!(!Failure::from(Status::permission_denied("no")).is_transient());
    }
}
