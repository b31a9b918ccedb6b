//! Tells the API server's refusals apart. Nothing else reads their text.
//!
//! RBAC and admission share their codes, and a webhook chooses its own, so only the API server's wording tells them
//! apart. It comes first in the message. What follows is a webhook's or a policy's own text, and is never matched.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::core::Status;

const FAILED_CALL: &str = "Internal error occurred: failed calling webhook \"";

/// What in admission refused a request.
#[derive(Debug, PartialEq)]
pub enum Rejecter {
    /// The webhook of this name fails closed, and gave no answer.
    SilentWebhook(String),
    Webhook(String),
    /// The policy binding of this name.
    Binding(String),
    PodSecurity,
    Quota(Quota),
    /// Such as a LimitRange, or a ServiceAccount that is gone.
    Other,
}

/// A quota that one more pod would exceed, and the amounts of each resource concerned.
#[derive(Debug, PartialEq)]
pub struct Quota {
    pub name: String,
    pub requested: BTreeMap<String, Quantity>,
    pub used: BTreeMap<String, Quantity>,
    pub limited: BTreeMap<String, Quantity>,
}

impl Rejecter {
    pub fn quota(&self) -> Option<&Quota> {
        match self {
            Self::Quota(quota) => Some(quota),
            _ => None,
        }
    }

    /// None if admission did not refuse it.
    pub fn of(status: &Status) -> Option<Self> {
        if let Some(name) = unreachable_webhook(status) {
            return Some(Self::SilentWebhook(name.to_owned()));
        }
        if let Some((name, _)) = answer_of_webhook(&status.message) {
            return Some(Self::Webhook(name.to_owned()));
        }
        let why = why_forbidden(&status.message).filter(|_| !is_missing_right(status))?;
        Some(
            if let Some(rest) = why.strip_prefix("ValidatingAdmissionPolicy '") {
                let binding = rest
                    .split_once('\'')
                    .and_then(|it| it.1.strip_prefix(" with binding '")?.split_once('\''));
                Self::Binding(binding.map_or("", |it| it.0).to_owned())
            } else if why.starts_with("violates PodSecurity ") {
                Self::PodSecurity
            } else {
                let quota = why.strip_prefix("exceeded quota: ").and_then(read_quota);
                quota.map_or(Self::Other, Self::Quota)
            },
        )
    }
}

/// Whether RBAC refused the request, or the plugin that asks it about owner references.
pub fn is_missing_right(status: &Status) -> bool {
    let is_of_rights =
        |why: &str| why.starts_with("User \"") || why.starts_with("cannot set blockOwnerDeletion ");
    status.code == 403
        && answer_of_webhook(&status.message).is_none()
        && why_forbidden(&status.message).is_none_or(is_of_rights)
        && status.message.contains(" cannot ")
}

/// Whether a webhook, a policy or a built-in admission plugin said no, with whatever code.
pub fn is_denied_by_admission(status: &Status) -> bool {
    Rejecter::of(status).is_some_and(|it| !matches!(it, Rejecter::SilentWebhook(_)))
}

/// The name of the webhook that fails closed and could not be called, if that is why the request failed.
pub fn unreachable_webhook(status: &Status) -> Option<&str> {
    Some(status.message.strip_prefix(FAILED_CALL)?.split_once('"')?.0)
}

/// The same, for a refusal that a controller or the scheduler repeats after words of its own.
pub fn unreachable_webhook_in(quote: &str) -> Option<&str> {
    let (before, cause) = quote.split_once(FAILED_CALL)?;
    let is_a_denials_text =
        before.contains("admission webhook \"") || before.contains(" is forbidden: ");
    Some(cause.split_once('"').filter(|_| !is_a_denials_text)?.0)
}

/// A webhook declares side effects, so the API server refuses a dry run without calling it.
pub fn lacks_dry_run(status: &Status) -> bool {
    answer_of_webhook(&status.message).is_some_and(|it| it.1 == " does not support dry run")
}

/// A quota is new, and its controller has not counted yet.
pub fn is_quota_uncounted(status: &Status) -> bool {
    why_forbidden(&status.message).is_some_and(|why| why.starts_with("status unknown for quota"))
}

/// For a refusal that a controller repeats in an Event or a condition, after words of its own.
pub fn is_over_quota(quote: &str) -> bool {
    quote.contains("exceeded quota")
}

/// Its name, and the rest of the message.
fn answer_of_webhook(message: &str) -> Option<(&str, &str)> {
    message
        .strip_prefix("admission webhook \"")?
        .split_once('"')
}

fn why_forbidden(message: &str) -> Option<&str> {
    let (_, why) = message.split_once(" is forbidden: ")?;
    answer_of_webhook(message).is_none().then_some(why)
}

/// Reads `NAME, requested: cpu=1,pods=1, used: cpu=4,pods=4, limited: cpu=4,pods=4`.
fn read_quota(text: &str) -> Option<Quota> {
    let amounts = |list: &str| -> BTreeMap<_, _> {
        let pairs = list.split(',').filter_map(|it| it.split_once('='));
        pairs
            .map(|(name, amount)| (name.to_owned(), Quantity(amount.to_owned())))
            .collect()
    };
    let (name, rest) = text.split_once(", requested: ")?;
    let (requested, rest) = rest.split_once(", used: ")?;
    let (used, limited) = rest.split_once(", limited: ")?;
    Some(Quota {
        name: name.to_owned(),
        requested: amounts(requested),
        used: amounts(used),
        limited: amounts(limited),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_is_never_taken_for_a_missing_right_whatever_it_says() {
        let rbac = r#"pods "web" is forbidden: User "u" cannot create resource "pods/eviction" in API group """#;
        let down = r#"Internal error occurred: failed calling webhook "a.test": failed to call webhook: EOF"#;
        let webhook = |words| format!(r#"admission webhook "a.test" denied the request: {words}"#);
        let policy = |words| {
            format!(
                r#"nodes "n" is forbidden: ValidatingAdmissionPolicy 'p' denied request: {words}"#
            )
        };
        for (code, message, expected) in [
            (403, rbac.to_owned(), (true, false, None)),
            (
                403,
                webhook("you cannot evict this resource now"),
                (false, true, None),
            ),
            (403, webhook(rbac), (false, true, None)),
            (403, policy(rbac), (false, true, None)),
            (401, policy("no"), (false, true, None)),
            (500, webhook(down), (false, true, None)),
            (500, down.to_owned(), (false, false, Some("a.test"))),
            (401, "Unauthorized".to_owned(), (false, false, None)),
        ] {
            let status = &Status::failure(&message, "").with_code(code);
            let found = (
                is_missing_right(status),
                is_denied_by_admission(status),
                unreachable_webhook(status),
            );
            assert_eq!(found, expected, "{message}");
            assert_eq!(
                unreachable_webhook_in(&format!("Error creating: {message}")),
                expected.2,
                "{message}"
            );
        }
    }
}
