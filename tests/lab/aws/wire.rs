//! The query protocols of EC2, ELB and STS: form fields in, XML out.

use std::collections::BTreeMap;

use http::StatusCode;
use serde_json::Value;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    Ec2,
    Balancers,
    Classic,
    Sts,
    Eks,
}

pub(super) struct Request {
    /// The access key that signed it.
    pub key: String,
    pub region: String,
    pub parameters: BTreeMap<String, String>,
}

/// The body of a successful answer, or the code of an AWS error.
pub(super) type Answer = Result<Value, &'static str>;

impl Request {
    pub(super) fn get(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }

    /// `name.1`, `name.2` and so on.
    pub(super) fn list(&self, name: &str) -> Vec<&str> {
        (1..)
            .map_while(|index| self.parameters.get(&format!("{name}.{index}")))
            .map(String::as_str)
            .collect()
    }

    pub(super) fn service(&self) -> Service {
        match self.get("Version") {
            "2015-12-01" => Service::Balancers,
            "2012-06-01" => Service::Classic,
            "2011-06-15" => Service::Sts,
            "eks" => Service::Eks,
            _ => Service::Ec2,
        }
    }

    /// As IAM spells it.
    pub(super) fn action(&self) -> String {
        let prefix = match self.service() {
            Service::Ec2 => "ec2",
            Service::Balancers | Service::Classic => "elasticloadbalancing",
            Service::Sts => "sts",
            Service::Eks => "eks",
        };
        format!("{prefix}:{}", self.get("Action"))
    }
}

pub(super) fn encode(request: &Request, answer: Answer) -> (StatusCode, String) {
    let action = request.get("Action");
    let is_ec2 = request.service() == Service::Ec2;
    match answer {
        Ok(body) if is_ec2 => (
            StatusCode::OK,
            format!(
                "<{action}Response>{}</{action}Response>",
                xml(&body, "item")
            ),
        ),
        Ok(body) => (
            StatusCode::OK,
            format!(
                "<{action}Response><{action}Result>{}</{action}Result></{action}Response>",
                xml(&body, "member")
            ),
        ),
        Err(code) => {
            let status = match code {
                "RequestLimitExceeded" => StatusCode::SERVICE_UNAVAILABLE,
                "InternalError" => StatusCode::INTERNAL_SERVER_ERROR,
                "UnauthorizedOperation" | "AccessDenied" | "InvalidClientTokenId" => {
                    StatusCode::FORBIDDEN
                }
                _ => StatusCode::BAD_REQUEST,
            };
            let error = format!(
                "<Error><Code>{code}</Code><Message>refused by the simulator</Message></Error>"
            );
            (
                status,
                if is_ec2 {
                    format!("<Response><Errors>{error}</Errors></Response>")
                } else {
                    format!("<ErrorResponse>{error}</ErrorResponse>")
                },
            )
        }
    }
}

/// `entry` is the element that wraps each entry of a list: EC2 uses `item`, and the others `member`.
fn xml(value: &Value, entry: &str) -> String {
    match value {
        Value::Object(fields) => fields
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| format!("<{name}>{}</{name}>", xml(value, entry)))
            .collect(),
        Value::Array(entries) => entries
            .iter()
            .map(|value| format!("<{entry}>{}</{entry}>", xml(value, entry)))
            .collect(),
        Value::String(text) => text.replace('&', "&amp;").replace('<', "&lt;"),
        other => other.to_string(),
    }
}
