//! Whether it is safe, and of any use, to run a second copy of a pod. An error is the reason, for people.

use std::time::Duration;

use k8s_openapi::api::{apps::v1::Deployment, core::v1::PodSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{Selector, SelectorExt};
use offramp::{ObjectRef, drain::v1::SurgeMode};
use offramp_kinds::marks::surge::{self, HASH_LABEL};
use offramp_kinds::marks::{self, withdrawal};
use offramp_kinds::{is_deleting, reference};
use serde::Serialize;

use crate::deployment::RefusedCreation;
use crate::{Labels, budget::Budget, deployment, selector};

pub const NOT_A_DEPLOYMENT: &str = "it is not the pod of a Deployment";
const DEFAULT_MAX_SURGE: &str = "25%";

/// What a Deployment says about surge.
#[derive(Serialize)]
pub struct Terms {
    pub selector: Option<Selector>,
    pub mode: Option<SurgeMode>,
    pub withdraw_wait: Option<Duration>,
    /// Its pods bypass the scheduler, so a cordon does not keep them away.
    pub sets_node_name: bool,
    pub replicas: usize,
    pub is_paused: bool,
    /// No remedy may start another copy. An owner says so with `Recreate`, and for a single replica also with
    /// `maxSurge: 0` or a port of the host.
    pub runs_once: bool,
    pub refused: Option<RefusedCreation>,
    /// None during a rollout, in which an old pod is replaced from an old template.
    template_labels: Option<Labels>,
    extra_pods: Result<usize, String>,
}

impl Terms {
    pub fn of(object: &Deployment) -> Self {
        let spec = object.spec.as_ref();
        let template = spec.and_then(|spec| spec.template.spec.as_ref());
        let sets_node_name = template.is_some_and(|template| template.node_name.is_some());
        let strategy = spec.and_then(|spec| spec.strategy.as_ref()?.type_.as_deref());
        let replicas = deployment::replicas(object);
        let is_exclusive = own_max_surge(object) == Ok(0) || template.is_some_and(uses_host_port);
        Self {
            selector: deployment::selector_of(object),
            mode: surge::mode(object).and_then(Result::ok),
            withdraw_wait: marks::duration(object, withdrawal::WAIT).ok().flatten(),
            sets_node_name,
            replicas,
            is_paused: spec.is_some_and(|spec| spec.paused == Some(true)),
            runs_once: strategy == Some("Recreate") || (replicas == 1 && is_exclusive),
            refused: deployment::refused_creation(object),
            template_labels: spec
                .filter(|_| !deployment::is_rolling_out(object))
                .and_then(|spec| spec.template.metadata.as_ref()?.labels.clone()),
            extra_pods: extra_pods_allowed(object, sets_node_name),
        }
    }

    /// Whether the budget selects a pod with these labels only for one that the template lacks.
    pub fn escapes(&self, budget: &Budget, labels: &Labels) -> bool {
        self.template_labels.as_ref().is_some_and(|template| {
            let mut next = template.clone();
            next.extend(
                labels
                    .get_key_value(HASH_LABEL)
                    .map(|(key, hash)| (key.clone(), hash.clone())),
            );
            !budget.selector.matches(&next)
        })
    }
}

fn uses_host_port(pod: &PodSpec) -> bool {
    let mut ports = pod
        .containers
        .iter()
        .flat_map(|it| it.ports.iter().flatten());
    ports.any(|port| port.host_port.is_some() || pod.host_network == Some(true))
}

fn own_max_surge(object: &Deployment) -> Result<usize, String> {
    let strategy = object.spec.as_ref().and_then(|spec| spec.strategy.as_ref());
    let text = match strategy.and_then(|it| it.rolling_update.as_ref()?.max_surge.clone()) {
        Some(IntOrString::Int(count)) => count.to_string(),
        Some(IntOrString::String(percentage)) => percentage,
        None => DEFAULT_MAX_SURGE.to_owned(),
    };
    surge::parse_max_surge(&text, deployment::replicas(object))
}

/// No annotation overrides the Deployment's own strategy.
fn extra_pods_allowed(object: &Deployment, sets_node_name: bool) -> Result<usize, String> {
    let mode = surge::mode(object).transpose();
    mode.map_err(|invalid| invalid.message)?;
    let spec = object.spec.as_ref();
    let strategy = spec
        .and_then(|spec| spec.strategy.clone())
        .unwrap_or_default();
    let name = reference(object);
    if let Some(other) = strategy.type_.filter(|type_| type_ != "RollingUpdate") {
        return Err(format!("{name} has the strategy {other}"));
    }
    let replicas = deployment::replicas(object);
    let own_max_surge = own_max_surge(object)?;
    let is_rolling_out = deployment::is_current(object) && deployment::is_rolling_out(object);
    let why = match deployment::annotated_limit(object)? {
        _ if is_deleting(object) => "is being deleted",
        _ if replicas == 0 => "is scaled to 0",
        _ if own_max_surge == 0 => "has maxSurge: 0",
        Some(0) => &format!("has {}: 0", surge::MAX_SURGE),
        _ if sets_node_name => "sets nodeName, so a replacement would come to the same Node",
        _ if spec.is_some_and(|spec| spec.paused == Some(true)) => "is paused",
        _ if is_rolling_out => "is rolling out",
        annotated => return Ok(annotated.unwrap_or(own_max_surge)),
    };
    Err(format!("{name} {why}"))
}

/// A pod of a Deployment.
pub struct Candidate<'a> {
    pub terms: &'a Terms,
    pub labels: &'a Labels,
    pub is_ready: bool,
    pub is_node_unreachable: bool,
    pub tolerates_cordon: bool,
    /// The name of a claim, and its [`exclusive_mode`].
    pub exclusive_claim: Option<(String, String)>,
}

impl Candidate<'_> {
    /// Returns how many extra pods its Deployment may have. `selectors` are those of the namespace's Services,
    /// NetworkPolicies and budgets.
    pub fn check<'s>(
        &self,
        mut selectors: impl Iterator<Item = (&'s ObjectRef, &'s Selector)>,
    ) -> Result<usize, String> {
        let limit = self.terms.extra_pods.clone()?;
        let notices = |selector| notices_isolation(selector, self.labels);
        Err(if self.tolerates_cordon {
            "it tolerates the cordon, so a replacement might come to the same Node".to_owned()
        } else if self.is_node_unreachable {
            "its Node is unreachable".to_owned()
        } else if !self.is_ready {
            "it is not Ready".to_owned()
        } else if let Some((claim, mode)) = &self.exclusive_claim {
            format!("its claim {claim} is {mode}")
        } else if let Some((object, _)) = selectors.find(|it| notices_isolation(it.1, self.labels))
        {
            format!("{object} selects on {HASH_LABEL}")
        } else if self.terms.selector.as_ref().is_some_and(notices) {
            format!("its Deployment selects on {HASH_LABEL}")
        } else {
            return Ok(limit);
        })
    }
}

/// The access mode that keeps a volume to one Node, if it has one.
pub fn exclusive_mode(modes: &[String]) -> Option<String> {
    let mut modes = modes.iter();
    modes
        .find(|mode| mode.starts_with("ReadWriteOnce"))
        .cloned()
}

/// Isolation changes a pod's `pod-template-hash`, so only such a selector can gain or lose a pod by it.
pub fn selects_on_hash(selector: &Selector) -> bool {
    selector::values_for(selector, HASH_LABEL).is_some()
}

fn notices_isolation(selector: &Selector, labels: &Labels) -> bool {
    let mut isolated = labels.clone();
    isolated.insert(HASH_LABEL.into(), surge::ISOLATED_HASH.into());
    selector.matches(labels) != selector.matches(&isolated)
}

/// Why one extra pod would not make a budget that refuses allow an eviction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortfall {
    CannotCount,
    NotProcessed,
    TooFewPods,
}

impl Shortfall {
    pub fn of(budget: &Budget, healthy: i32) -> Option<Self> {
        if budget.sync_error.is_some() {
            Some(Self::CannotCount)
        } else if !budget.is_current {
            Some(Self::NotProcessed)
        } else {
            (healthy < budget.desired).then_some(Self::TooFewPods)
        }
    }

    pub fn explain(self, budget: &Budget, healthy: i32) -> String {
        let Budget {
            object, desired, ..
        } = budget;
        match self {
            Self::CannotCount => format!("{object} cannot count its pods"),
            Self::NotProcessed => format!("{object} has not been processed yet"),
            Self::TooFewPods => format!(
                "{object} needs {desired} healthy pods and has {healthy}, so one extra pod would not be enough"
            ),
        }
    }
}
