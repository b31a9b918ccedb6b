//! Withdrawal's setting, and its mark on a pod.
//!
//! An evicted pod gets SIGTERM before the proxies know, so an ordinary server refuses connections for a moment. To
//! *withdraw* an isolated pod is to take off the labels by which its Services select it, a little before its eviction.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::surge;

/// On a Cluster or a Deployment, set by its owner.
pub const WAIT: &str = "offramp.dev/withdraw-wait";
/// kube-proxy writes its rules at most once a second.
pub const DEFAULT_WAIT: Duration = Duration::from_secs(3);
/// On a pod, set by offramp: a [`Withdrawn`] as JSON.
pub const WITHDRAWN: &str = "offramp.dev/withdrawn";

/// The mark on a withdrawn pod. Later releases read it, so fields may only be added, and with defaults.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Withdrawn {
    /// Those that were taken off.
    pub labels: BTreeMap<String, String>,
    pub time: Timestamp,
}

impl Withdrawn {
    /// None once somebody has put the labels back.
    pub fn of(pod: &Pod) -> Option<Self> {
        let text = pod.annotations().get(WITHDRAWN);
        let mark: Self = serde_json::from_str(text.filter(|_| surge::is_isolated(pod))?).ok()?;
        let is_off = |key: &String| !pod.labels().contains_key(key);
        mark.labels.keys().any(is_off).then_some(mark)
    }
}

pub fn is_withdrawn(pod: &Pod) -> bool {
    Withdrawn::of(pod).is_some()
}

/// The pod's labels, with any that a withdrawal has taken off.
pub fn labels_before(pod: &Pod) -> Cow<'_, BTreeMap<String, String>> {
    let Some(Withdrawn { mut labels, .. }) = Withdrawn::of(pod) else {
        return Cow::Borrowed(pod.labels());
    };
    labels.extend(pod.labels().clone());
    Cow::Owned(labels)
}
