//! Reading an API server's audit log: who really made each request.

use std::{fs, path::Path};

use serde_json::{Value, json};

/// How much an API server writes to its audit log.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Who asked for what. The lab's own requests are left out.
    Requests,
    /// Also each write to a pod or a Machine, with the object, whoever made it.
    Objects,
}

pub(crate) fn policy(detail: Detail) -> Value {
    let mut rules = Vec::new();
    if detail == Detail::Objects {
        rules.push(json!({
            "level": "RequestResponse", "verbs": ["create", "update", "patch", "delete"],
            "resources": [
                {"group": "", "resources": ["pods", "pods/*"]},
                {"group": "cluster.x-k8s.io", "resources": ["machines", "machines/*"]},
            ],
        }));
    }
    rules.push(json!({"level": "None", "users": ["lab", "system:apiserver"]}));
    rules.push(json!({"level": "Metadata"}));
    json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules})
}

/// A write that succeeded. `sent` and `result` are null unless the log has `Detail::Objects` and covers the resource.
pub struct Write {
    pub request: Request,
    /// When the API server answered. The write took effect between `request.time` and this.
    pub answered: jiff::Timestamp,
    pub sent: Value,
    pub result: Value,
}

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
    pub is_dry_run: bool,
}

impl Request {
    pub fn is_write(&self) -> bool {
        !matches!(self.verb.as_str(), "get" | "list" | "watch")
    }
}

/// The requests whose line in the log contains the text `mentioning`. The log has a watch both when it starts and when
/// it ends, and only its start is returned.
pub fn read(log: &Path, mentioning: &str) -> Vec<Request> {
    let text = fs::read_to_string(log).unwrap_or_default();
    entries(&text, mentioning)
        .filter(|entry| (entry["verb"] == "watch") == (entry["stage"] == "ResponseStarted"))
        .map(|entry| request(&entry))
        .collect()
}

pub(crate) fn writes(log: &Path) -> Vec<Write> {
    let text = fs::read_to_string(log).unwrap();
    entries(&text, "")
        .map(|mut entry| Write {
            request: request(&entry),
            answered: entry["stageTimestamp"].as_str().unwrap().parse().unwrap(),
            sent: entry["requestObject"].take(),
            result: entry["responseObject"].take(),
        })
        .filter(|write| {
            write.request.is_write()
                && !write.request.is_dry_run
                && (200..300).contains(&write.request.code)
        })
        .collect()
}

/// The API server may still be writing the last line, so a line that does not parse is skipped.
fn entries(text: &str, mentioning: &str) -> impl Iterator<Item = Value> {
    let lines = text.lines().filter(move |line| line.contains(mentioning));
    lines.filter_map(|line| serde_json::from_str(line).ok())
}

fn request(entry: &Value) -> Request {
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
        is_dry_run: text("/requestURI").contains("dryRun=All"),
        time: text("/requestReceivedTimestamp").parse().unwrap(),
    }
}
