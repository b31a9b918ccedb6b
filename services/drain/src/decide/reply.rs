//! What the API server said to a request to remove a pod or to change the Node, and how soon to send the next.
//!
//! No reply shows that a pod is gone. A webhook can turn an eviction into a dry run, or answer 404 for a pod
//! that runs. So every reply has a next request, which is sent unless the watch shows the pod leaving first.

use std::time::Duration;

use kube::core::Status;
use offramp_disruption::webhook::DownWebhook;
use offramp_kinds::refusal::{is_denied_by_admission, is_missing_right, unreachable_webhook};

/// kubectl's pause after a refusal.
const USUAL_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reply {
    pub kind: ReplyKind,
    /// The server's message, or why there was no answer. It may be empty.
    pub message: String,
    /// The webhook that could not be called, if that is why the request failed.
    pub webhook: Option<DownWebhook>,
    retry_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReplyKind {
    Accepted,
    /// 404 or 409: the pod of that UID has probably gone.
    NotThere,
    HeldByBudget,
    NamespaceTerminating,
    /// By RBAC.
    Forbidden,
    /// 429 or 5xx from an operator that wants to move the pod itself, or because of several budgets.
    Deferred,
    /// 429 or 500 before any webhook has had its say: the server is busy, or the webhook is down.
    ServerUnavailable,
    /// By an admission policy or a webhook.
    Denied,
    /// No answer came, or only a gateway's error (502 to 504). The request may still have taken effect.
    Unanswered,
}

impl Reply {
    pub(crate) fn new(kind: ReplyKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            webhook: None,
            retry_after: Duration::ZERO,
        }
    }

    pub(crate) fn from_status(status: &Status) -> Self {
        let details = status.details.as_ref();
        let cause = |reason: &str| details?.causes.iter().find(|cause| cause.reason == reason);
        let budget = cause("DisruptionBudget");
        // These share their codes with others, and only the wording tells them apart.
        let got_past_webhooks = is_denied_by_admission(status)
            || status.message.contains("more than one PodDisruptionBudget");
        let kind = match status.code {
            404 | 409 => ReplyKind::NotThere,
            429 if budget.is_some() => ReplyKind::HeldByBudget,
            403 if cause("NamespaceTerminating").is_some() => ReplyKind::NamespaceTerminating,
            403 if is_missing_right(status) => ReplyKind::Forbidden,
            429 | 500 | 502..=504 if got_past_webhooks => ReplyKind::Deferred,
            429 | 500 => ReplyKind::ServerUnavailable,
            502..=504 => ReplyKind::Unanswered,
            _ => ReplyKind::Denied,
        };
        let seconds = details.map_or(0, |details| details.retry_after_seconds);
        Self {
            kind,
            message: budget
                .map_or(&status.message, |cause| &cause.message)
                .clone(),
            webhook: unreachable_webhook(status).map(|name| DownWebhook {
                name: name.to_owned(),
                ..DownWebhook::default()
            }),
            retry_after: Duration::from_secs(seconds.into()),
        }
    }

    pub(crate) fn is_from_admission(&self) -> bool {
        self.webhook.is_some() || matches!(self.kind, ReplyKind::Denied | ReplyKind::Deferred)
    }

    /// The request got as far as the webhooks, so an operator that waits for one has seen it.
    pub(crate) fn reached_webhooks(&self) -> bool {
        !matches!(
            self.kind,
            ReplyKind::Forbidden | ReplyKind::ServerUnavailable | ReplyKind::Unanswered
        )
    }

    pub(crate) fn pause(&self, earlier_replies: u32) -> Duration {
        let growing =
            (Duration::from_millis(500) * 2u32.pow(earlier_replies.min(4))).min(USUAL_PAUSE);
        match self.kind {
            // Retry-After is ignored here, because the budget's watch shows when an eviction is allowed again.
            ReplyKind::HeldByBudget => growing,
            ReplyKind::Deferred | ReplyKind::ServerUnavailable | ReplyKind::Unanswered => {
                growing.max(self.retry_after).min(LONGEST_PAUSE)
            }
            ReplyKind::Accepted | ReplyKind::NotThere => USUAL_PAUSE,
            ReplyKind::NamespaceTerminating | ReplyKind::Forbidden | ReplyKind::Denied => {
                2 * USUAL_PAUSE
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::{ReplyKind::*, *};

    #[test]
    fn replies_are_told_apart() {
        let cases = [
            (429, "Cannot evict pod", "DisruptionBudget", HeldByBudget),
            (
                429,
                "admission webhook \"a\" denied the request: Eviction triggered evacuation",
                "",
                Deferred,
            ),
            (
                500,
                "admission webhook \"a\" denied the request: The pod will be rolled",
                "",
                Deferred,
            ),
            (
                403,
                "unable to create new content",
                "NamespaceTerminating",
                NamespaceTerminating,
            ),
            (
                403,
                "User \"u\" cannot create resource \"pods/eviction\"",
                "",
                Forbidden,
            ),
            (
                403,
                "admission webhook \"a\" denied the request: you cannot evict this resource now",
                "",
                Denied,
            ),
            (
                503,
                "admission webhook \"a\" denied the request",
                "",
                Deferred,
            ),
            (422, "ValidatingAdmissionPolicy denied request", "", Denied),
            (429, "Too many requests", "", ServerUnavailable),
            (500, "failed calling webhook", "", ServerUnavailable),
            (404, "not found", "", NotThere),
            (504, "Timeout", "", Unanswered),
        ];
        for (code, message, cause, expected) in cases {
            let status = json!({"code": code, "message": message, "details": {"causes": [{"reason": cause}]}});
            assert_eq!(
                Reply::from_status(&from_value(status).unwrap()).kind,
                expected,
                "{message}"
            );
        }
    }
}
