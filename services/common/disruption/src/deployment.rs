//! Questions about a Deployment.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;
use kube::core::Selector;
use offramp_kinds::{marks::surge, reference};

use serde::Serialize;

use crate::selector;

/// What the API server said to a controller that tried to create a pod.
#[derive(Clone, Debug, Serialize)]
pub struct RefusedCreation {
    pub message: String,
    pub since: Option<Timestamp>,
}

impl RefusedCreation {
    pub fn is_over_quota(&self) -> bool {
        offramp_kinds::refusal::is_over_quota(&self.message)
    }
}

/// A Deployment repeats its ReplicaSets' condition `ReplicaFailure`.
pub fn refused_creation(deployment: &Deployment) -> Option<RefusedCreation> {
    let mut conditions = deployment.status.as_ref()?.conditions.iter().flatten();
    let failure = conditions
        .find(|it| it.type_ == "ReplicaFailure" && it.reason.as_deref() == Some("FailedCreate"))?;
    (failure.status == "True").then(|| RefusedCreation {
        message: failure.message.clone().unwrap_or_default(),
        since: failure.last_transition_time.as_ref().map(|it| it.0),
    })
}

pub fn replicas(deployment: &Deployment) -> usize {
    let replicas = deployment.spec.as_ref().and_then(|spec| spec.replicas);
    replicas.unwrap_or(1).try_into().unwrap_or(0)
}

pub fn selector_of(deployment: &Deployment) -> Option<Selector> {
    selector::from_object(Some(&deployment.spec.as_ref()?.selector)).ok()
}

/// Whether the Deployment's controller has seen its latest spec. Every change raises the generation, even an
/// autoscaler's, and only the status will tell whether it is a rollout.
pub fn is_current(deployment: &Deployment) -> bool {
    let status = deployment.status.as_ref();
    status.and_then(|it| it.observed_generation) >= deployment.metadata.generation
}

pub fn is_rolling_out(deployment: &Deployment) -> bool {
    let status = deployment.status.as_ref();
    status.is_some_and(|it| it.replicas.unwrap_or(0) > it.updated_replicas.unwrap_or(0))
}

/// What the annotation `offramp.dev/max-surge` says, if there is one.
pub fn annotated_limit(deployment: &Deployment) -> Result<Option<usize>, String> {
    let text = deployment.annotations().get(surge::MAX_SURGE);
    let limit = text.map(|text| surge::parse_max_surge(text, replicas(deployment)));
    limit.transpose().map_err(|problem| {
        format!(
            "{} of {}: {problem}",
            surge::MAX_SURGE,
            reference(deployment)
        )
    })
}
