//! What a Deployment says about running a second copy of one of its pods.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use offramp_kinds::{marks::surge, reference};

use crate::{Labels, selector};

const DEFAULT_MAX_SURGE: &str = "25%";

pub fn replicas(deployment: &Deployment) -> usize {
    let replicas = deployment.spec.as_ref().and_then(|spec| spec.replicas);
    replicas.unwrap_or(1).try_into().unwrap_or(0)
}

pub fn selector_of(deployment: &Deployment) -> Option<Selector> {
    selector::from_object(Some(&deployment.spec.as_ref()?.selector)).ok()
}

/// Whether the pod template sets `nodeName`. Such pods bypass the scheduler, so a cordon does not keep them away.
pub fn sets_node_name(deployment: &Deployment) -> bool {
    let template = deployment
        .spec
        .as_ref()
        .and_then(|spec| spec.template.spec.as_ref());
    template.is_some_and(|template| template.node_name.is_some())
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

/// How many extra pods a surge may add, or why it may add none.
///
/// `Recreate` and `maxSurge: 0` are how an owner says that two copies must never run. No annotation overrides that.
pub fn extra_pods_allowed(deployment: &Deployment) -> Result<usize, String> {
    let name = reference(deployment);
    let spec = deployment.spec.as_ref();
    let strategy = spec
        .and_then(|spec| spec.strategy.clone())
        .unwrap_or_default();
    if let Some(other) = strategy.type_.filter(|type_| type_ != "RollingUpdate") {
        return Err(format!("{name} has the strategy {other}"));
    }
    let own_max_surge = match strategy.rolling_update.and_then(|update| update.max_surge) {
        Some(IntOrString::Int(count)) => count.to_string(),
        Some(IntOrString::String(percentage)) => percentage,
        None => DEFAULT_MAX_SURGE.to_owned(),
    };
    let own_max_surge = surge::parse_max_surge(&own_max_surge, replicas(deployment))?;
    match annotated_limit(deployment)? {
        _ if replicas(deployment) == 0 => Err(format!("{name} is scaled to 0")),
        _ if own_max_surge == 0 => Err(format!("{name} has maxSurge: 0")),
        Some(0) => Err(format!("{name} has {}: 0", surge::MAX_SURGE)),
        _ if sets_node_name(deployment) => {
            Err("its template sets nodeName, so a replacement would come to the same Node".into())
        }
        _ if spec.is_some_and(|spec| spec.paused == Some(true)) => Err(format!("{name} is paused")),
        annotated => Ok(annotated.unwrap_or(own_max_surge)),
    }
}

/// Whether the selector would gain or lose a pod with these labels when a surge changes its hash.
pub fn notices_isolation(selector: &Selector, labels: &Labels) -> bool {
    let mut isolated = labels.clone();
    isolated.insert(surge::HASH_LABEL.into(), surge::ISOLATED_HASH.into());
    selector.matches(labels) != selector.matches(&isolated)
}
