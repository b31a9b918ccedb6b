//! What the API server's answer to a dry run says about the real request.

use kube::core::Status;
use offramp::text;
use offramp_forecast::Rejection;
use offramp_kinds::refusal::{self, Rejecter};

use crate::explain;

const MAX_QUOTE_BYTES: usize = 1000;

/// Why a dry run says nothing about the real request. The texts are for people.
#[derive(Debug, PartialEq)]
pub(crate) enum Unanswered {
    NoRight(String),
    /// A webhook declares side effects, so the API server does not call it.
    NotSupported(String),
    /// The pod, its owner or the Node has gone since the cluster was read.
    Gone,
    Failed(String),
}

impl From<kube::Error> for Unanswered {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == 403 => Self::NoRight(status.message),
            kube::Error::Api(status) if status.code == 404 => Self::Gone,
            error => Self::Failed(explain("asking the API server", &error).message),
        }
    }
}

pub(super) fn read(status: &Status, is_of_a_copy: bool) -> Result<Option<Rejection>, Unanswered> {
    let message = status.message.clone();
    let mut causes = status.details.iter().flat_map(|it| &it.causes);
    let by = match (Rejecter::of(status), status.code) {
        _ if refusal::lacks_dry_run(status) => return Err(Unanswered::NotSupported(message)),
        _ if refusal::is_missing_right(status) => return Err(Unanswered::NoRight(message)),
        _ if refusal::is_quota_uncounted(status) => return Err(Unanswered::Failed(message)),
        // The namespace takes its pods with it, so none needs a replacement.
        (_, 403) if causes.any(|it| it.reason == "NamespaceTerminating") => return Ok(None),
        (Some(by), _) => by,
        (None, 400 | 403 | 422) => Rejecter::Other,
        // Admission comes first. Only then is a name found to be taken, or a pod to have a Node.
        (None, 409) => return Ok(None),
        (None, _) => return Err(kube::Error::Api(Box::new(status.clone())).into()),
    };
    Ok(Some(Rejection {
        by,
        message: text::clip(&message, MAX_QUOTE_BYTES),
        is_of_a_copy,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_answer_is_told_apart_whatever_a_webhook_or_policy_says() {
        let forbidden = |why: &str| format!(r#"pods "web" is forbidden: {why}"#);
        let quota = forbidden(
            "exceeded quota: q, requested: cpu=1,pods=1, used: cpu=4,pods=2, limited: cpu=4,pods=2",
        );
        let hook = |words: &str| format!(r#"admission webhook "a.test" {words}"#);
        let policy =
            format!("ValidatingAdmissionPolicy 'p' with binding 'b' denied request: {quota}");
        let cases = [
            (
                403,
                quota.clone(),
                r#"Quota(Quota { name: "q", requested: {"cpu": Quantity("1"), "pods""#,
            ),
            (
                409,
                hook(&format!("denied the request: {quota}")),
                r#"Webhook("a.test")"#,
            ),
            (422, forbidden(&policy), r#"Binding("b")"#),
            (
                500,
                r#"Internal error occurred: failed calling webhook "a.test": EOF"#.to_owned(),
                "SilentWebhook",
            ),
            (
                403,
                forbidden(r#"violates PodSecurity "restricted:latest": privileged"#),
                "PodSecurity",
            ),
            (
                403,
                forbidden("no PriorityClass with name high was found"),
                "Other",
            ),
            (
                403,
                forbidden(r#"User "u" cannot create resource "pods" in API group """#),
                "NoRight",
            ),
            (
                403,
                forbidden(
                    "cannot set blockOwnerDeletion if an ownerReference refers to a resource",
                ),
                "NoRight",
            ),
            (400, hook("does not support dry run"), "NotSupported"),
            (409, r#"pods "db-0" already exists"#.to_owned(), "admitted"),
            (404, r#"pods "web" not found"#.to_owned(), "Gone"),
            (504, "Timeout".to_owned(), "Failed"),
        ];
        for (code, message, expected) in cases {
            let found = match read(&Status::failure(&message, "").with_code(code), false) {
                Ok(None) => "admitted".to_owned(),
                Ok(Some(rejection)) => format!("{:?}", rejection.by),
                Err(unanswered) => format!("{unanswered:?}"),
            };
            assert!(found.starts_with(expected), "{message}: {found}");
        }
        let terminating = serde_json::json!({"code": 403, "details": {"causes": [{"reason": "NamespaceTerminating"}]}});
        assert_eq!(
            read(&serde_json::from_value(terminating).unwrap(), false),
            Ok(None)
        );
    }
}
