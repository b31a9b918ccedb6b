//! Reading an API server's audit log: who really made each request.

use std::{fs, path::Path};

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Request {
    /// The program: the user agent up to its first slash.
    pub agent: String,
    pub verb: String,
    /// Such as `pods/eviction`.
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub code: u64,
    pub time: jiff::Timestamp,
}

impl Request {
    pub fn is_write(&self) -> bool {
        !matches!(self.verb.as_str(), "get" | "list" | "watch")
    }
}

/// Watches count once, when they start.
pub fn read(log: &Path, mentioning: &str) -> Vec<Request> {
    let text = fs::read_to_string(log).unwrap_or_default();
    let entries = text
        .lines()
        .filter(|line| line.contains(mentioning))
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let parse = |entry: Value| {
        let text = |pointer: &str| {
            entry
                .pointer(pointer)
                .and_then(Value::as_str)
                .unwrap_or_default()
                .to_owned()
        };
        let resource = [text("/objectRef/resource"), text("/objectRef/subresource")].join("/");
        Request {
            agent: text("/userAgent")
                .split('/')
                .next()
                .unwrap_or_default()
                .to_owned(),
            verb: text("/verb"),
            resource: resource.trim_end_matches('/').to_owned(),
            namespace: text("/objectRef/namespace"),
            name: text("/objectRef/name"),
            code: entry["responseStatus"]["code"].as_u64().unwrap_or(0),
            time: text("/requestReceivedTimestamp").parse().unwrap(),
        }
    };
    entries
        .filter(|entry| (entry["verb"] == "watch") == (entry["stage"] == "ResponseStarted"))
        .map(parse)
        .collect()
}
