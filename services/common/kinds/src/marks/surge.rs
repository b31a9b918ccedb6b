//! Surge's settings, and its marks on pods.
//!
//! A surge starts a pod's replacement before the pod is evicted. To do so it isolates the pod: it changes the pod's
//! `pod-template-hash` label, so that the ReplicaSet no longer counts the pod and creates another, and makes the
//! Deployment its controller. All that a surge must remember is in annotations on that pod, so any later call can carry
//! on or undo it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use offramp::drain::v1::SurgeMode;
use offramp::{Blocker, ClusterRef};
use serde::{Deserialize, Serialize};

use crate::{kubectl, reference};

/// On a Cluster, a Machine or a Deployment, set by its owner.
pub const MODE: &str = "offramp.dev/surge";
/// On a Deployment, set by its owner.
pub const MAX_SURGE: &str = "offramp.dev/max-surge";
/// On a Cluster, set by its owner.
pub const TIMEOUT: &str = "offramp.dev/surge-timeout";
/// Time for a node autoscaler to bring a Node, and for the pod to start on it.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// By this label a ReplicaSet tells its own pods from the others of its Deployment.
pub const HASH_LABEL: &str = "pod-template-hash";
/// The Deployment controller raises it with each rollout.
pub const REVISION: &str = "deployment.kubernetes.io/revision";
/// The `pod-template-hash` of every isolated pod, so that one selector finds them all. Cilium derives a pod's network
/// identity from its labels, but leaves this one out. A label of offramp's own would change the identity.
pub const ISOLATED_HASH: &str = "offramp-isolated";
pub const ISOLATED_SELECTOR: &str = "pod-template-hash=offramp-isolated";
/// On a pod, set by offramp: an [`Isolation`] as JSON.
pub const ISOLATED: &str = "offramp.dev/isolated";
/// On a pod, set by offramp: an [`Undone`] as JSON.
pub const UNDONE: &str = "offramp.dev/surge-undone";

/// The mark on an isolated pod. Later releases read it, so fields may only be added, and with defaults.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Isolation {
    /// The pod's `pod-template-hash` before it was isolated.
    pub hash: String,
    /// The Deployment's revision at that time.
    pub revision: String,
    pub time: Timestamp,
    /// The pod may leave once this many others of its Deployment are available.
    pub keep_serving: usize,
}

/// The mark on a pod whose surge failed and was undone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Undone {
    pub time: Timestamp,
    pub why: String,
    /// The replacement could not be created while other pods were surging too. There may be room for a single extra
    /// pod, so this one may be tried again.
    pub retry_alone: bool,
    /// How often this pod's surge had been undone before. It limits the retries.
    #[serde(default)]
    pub earlier_undos: u32,
}

impl Isolation {
    pub fn of(pod: &Pod) -> Option<Self> {
        let mark = pod.annotations().get(ISOLATED).filter(|_| is_isolated(pod));
        serde_json::from_str(mark?).ok()
    }
}

impl Undone {
    pub const MAX_WHY_BYTES: usize = 512;

    pub fn of(pod: &Pod) -> Option<Self> {
        serde_json::from_str(pod.annotations().get(UNDONE)?).ok()
    }
}

/// Whether a surge has the pod. It has not once anything but a Deployment controls it.
pub fn is_isolated(pod: &Pod) -> bool {
    let has_hash = pod
        .labels()
        .get(HASH_LABEL)
        .is_some_and(|hash| hash == ISOLATED_HASH);
    let mut owners = pod.owner_references().iter();
    match owners.find(|owner| owner.controller == Some(true)) {
        // Putting the label back is no undo, because a ReplicaSet adopts no pod that has a controller.
        Some(owner) => {
            is_deployment(owner) && (has_hash || pod.annotations().contains_key(ISOLATED))
        }
        // An earlier release made the Deployment only an owner.
        None => has_hash,
    }
}

/// The Deployment that an isolated pod belongs to, whether or not as its controller.
pub fn owning_deployment(pod: &Pod) -> Option<&OwnerReference> {
    let owners = pod.owner_references().iter();
    owners
        .filter(|owner| is_deployment(owner) && is_isolated(pod))
        .max_by_key(|owner| owner.controller == Some(true))
}

fn is_deployment(owner: &OwnerReference) -> bool {
    owner.kind == "Deployment" && owner.api_version == "apps/v1"
}

/// How to end the surges on `nodes` within their budgets. With `cluster`, the command is for the management cluster.
pub fn remedy_for_isolated(nodes: &[&str], cluster: Option<&ClusterRef>) -> String {
    let cluster = cluster.map(ClusterRef::to_string);
    let mut words = [
        &["offramp", "drain"],
        nodes,
        &["--pod-selector", ISOLATED_SELECTOR],
    ]
    .concat();
    words.extend(cluster.iter().flat_map(|name| ["--cluster", name.as_str()]));
    format!(
        "Finish the surge, which moves no other pod and leaves the Node cordoned: {}",
        kubectl::command(&words)
    )
}

pub fn parse_mode(text: &str) -> Result<SurgeMode, String> {
    match text.trim().to_lowercase().replace(['-', '_'], "").as_str() {
        "never" => Ok(SurgeMode::Never),
        "whenblocked" => Ok(SurgeMode::WhenBlocked),
        "always" => Ok(SurgeMode::Always),
        _ => Err(format!("{text:?} is not never, when-blocked or always")),
    }
}

/// The mode that an object's annotation asks for, or the blocker that says what is wrong with it.
pub fn mode<K: Resource<DynamicType = ()>>(object: &K) -> Option<Result<SurgeMode, Box<Blocker>>> {
    let parsed = parse_mode(object.annotations().get(MODE)?);
    Some(parsed.map_err(|problem| {
        let object = reference(object);
        let message = format!("{MODE} of {object}: {problem}");
        super::invalid_annotation(object, MODE, message)
    }))
}

/// `5`, or `25%` of `replicas`, which is rounded up as a Deployment's own `maxSurge` is.
pub fn parse_max_surge(text: &str, replicas: usize) -> Result<usize, String> {
    let number = |digits: &str| {
        let parsed = digits.trim().parse::<usize>();
        parsed.map_err(|_| {
            format!("{text:?} is not a number such as 5, or a percentage such as 100%")
        })
    };
    match text.trim().strip_suffix('%') {
        Some(percent) => Ok(number(percent)?.saturating_mul(replicas).div_ceil(100)),
        None => number(text),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ordinary_spellings_of_a_mode_work() {
        for text in [
            "when-blocked",
            " When-Blocked ",
            "WhenBlocked",
            "WHEN_BLOCKED",
        ] {
            assert_eq!(parse_mode(text), Ok(SurgeMode::WhenBlocked));
        }
        for text in ["", "true", "sometimes"] {
            assert!(parse_mode(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_pod_is_isolated_only_while_nothing_but_a_deployment_controls_it() {
        for (hash, annotation, kind, controller, expected) in [
            (ISOLATED_HASH, ISOLATED, "Deployment", true, true),
            (ISOLATED_HASH, ISOLATED, "Deployment", false, true),
            (ISOLATED_HASH, ISOLATED, "DaemonSet", true, false),
            ("abc", ISOLATED, "Deployment", true, true),
            ("abc", ISOLATED, "ReplicaSet", true, false),
            ("abc", "other", "Deployment", true, false),
        ] {
            let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": "x", "uid": "x", "controller": controller});
            let pod = json!({"metadata": {
                "labels": {HASH_LABEL: hash}, "annotations": {annotation: "{}"}, "ownerReferences": [owner],
            }});
            assert_eq!(
                is_isolated(&serde_json::from_value(pod.clone()).unwrap()),
                expected,
                "{pod}"
            );
        }
    }

    #[test]
    fn a_percentage_of_extra_pods_is_rounded_up() {
        for (text, replicas, expected) in [
            ("25%", 1, 1),
            ("25%", 10, 3),
            (" 100 % ", 10, 10),
            ("5", 1, 5),
            ("0%", 9, 0),
        ] {
            assert_eq!(parse_max_surge(text, replicas), Ok(expected), "{text}");
        }
        for text in ["", "%", "-1", "1.5", "all"] {
            assert!(parse_max_surge(text, 10).is_err(), "{text}");
        }
    }
}
