//! Questions about a pod.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodCondition, Taint, Toleration, Volume};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use offramp::ObjectRef;
use offramp_kinds::{creation_time, manages_spec, marks::surge, time};

use crate::Labels;

const ARGO_HASH_LABEL: &str = "rollouts-pod-template-hash";
const DEFAULT_GRACE_SECONDS: i64 = 30;
/// Zalando's Postgres operator runs plain StatefulSets under budgets with no owner, so no owner reference shows that
/// an operator is involved. This label on its pods does.
const ZALANDO_ROLE_LABEL: &str = "spilo-role";
/// A pod that has never been Ready counts as starting for this long.
const START_UP: Duration = Duration::from_secs(300);
/// The reasons for which a container waits during a normal start.
const ORDINARY_WAITS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

pub fn namespace(pod: &Pod) -> &str {
    pod.metadata.namespace.as_deref().unwrap_or_default()
}

pub fn uid(pod: &Pod) -> &str {
    pod.metadata.uid.as_deref().unwrap_or_default()
}

/// Empty until the pod is scheduled.
pub fn node(pod: &Pod) -> &str {
    let spec = pod.spec.as_ref();
    spec.and_then(|spec| spec.node_name.as_deref())
        .unwrap_or_default()
}

pub fn phase(pod: &Pod) -> &str {
    pod.status
        .as_ref()
        .and_then(|status| status.phase.as_deref())
        .unwrap_or_default()
}

pub fn is_finished(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}

/// Whether the pod has finished and is of the run-to-completion kind, as a Job's is. The phase alone does not tell,
/// because a long-running pod also ends as Succeeded or Failed once it is evicted.
pub fn is_finished_task(pod: &Pod) -> bool {
    is_finished(pod) && !runs_for_ever(pod)
}

pub fn runs_for_ever(pod: &Pod) -> bool {
    let policy = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.restart_policy.as_deref());
    !matches!(policy, Some("Never" | "OnFailure"))
}

pub fn condition<'a>(pod: &'a Pod, type_: &str) -> Option<&'a PodCondition> {
    pod.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == type_)
}

pub fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// Whether a pod that is not Ready seems to be starting normally: it is young, has never been Ready, and has no
/// container that has restarted or waits for an unusual reason.
pub fn is_starting(pod: &Pod, now: Timestamp) -> bool {
    let Some(status) = &pod.status else {
        return true;
    };
    let mut containers = status
        .container_statuses
        .iter()
        .chain(&status.init_container_statuses)
        .flatten();
    let failing = containers.any(|container| {
        let waiting = container
            .state
            .as_ref()
            .and_then(|state| state.waiting.as_ref()?.reason.as_deref());
        container.restart_count > 0
            || waiting.is_some_and(|reason| !ORDINARY_WAITS.contains(&reason))
    });
    // The Ready condition is first set when the pod starts. A later change means that the pod has been Ready.
    let changed = condition(pod, "Ready").and_then(|ready| ready.last_transition_time.as_ref());
    let was_ready = changed
        .zip(status.start_time.as_ref())
        .is_some_and(|(changed, start)| time::elapsed(start.0, changed.0).as_secs() > 1);
    !failing
        && !was_ready
        && creation_time(pod).is_some_and(|created| time::elapsed(created, now) < START_UP)
}

/// The scheduler's condition, if it says that the pod fits on no Node.
pub fn unschedulable(pod: &Pod) -> Option<&PodCondition> {
    condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False")
}

pub fn is_gated(pod: &Pod) -> bool {
    condition(pod, "PodScheduled").is_some_and(|it| it.reason.as_deref() == Some("SchedulingGated"))
}

/// The scheduler has found a Node, and the API server has refused the binding. Only the scheduler's words show that.
pub fn is_binding_refused(pod: &Pod) -> bool {
    let error = unschedulable(pod).filter(|it| it.reason.as_deref() == Some("SchedulerError"));
    error
        .and_then(|it| it.message.as_deref())
        .is_some_and(|it| it.contains("running Bind plugin"))
}

/// The scheduler is preempting other pods for this one.
pub fn is_nominated(pod: &Pod) -> bool {
    pod.status
        .as_ref()
        .is_some_and(|it| it.nominated_node_name.is_some())
}

pub fn controller(pod: &Pod) -> Option<&OwnerReference> {
    pod.owner_references()
        .iter()
        .find(|owner| owner.controller == Some(true))
}

/// The owner's API group, which is empty for the core group.
pub fn group(owner: &OwnerReference) -> &str {
    owner
        .api_version
        .rsplit_once('/')
        .map_or("", |(group, _)| group)
}

/// Whether the owner is outside the API groups of Kubernetes' own workloads, and so is run by some operator.
pub fn is_custom(owner: &OwnerReference) -> bool {
    !matches!(group(owner), "" | "apps" | "batch")
}

pub fn has_operator(pod: &Pod) -> bool {
    controller(pod).is_some_and(is_custom) || pod.labels().contains_key(ZALANDO_ROLE_LABEL)
}

/// The pod's owner as a person would edit it: the Deployment rather than its ReplicaSet. A Deployment names its
/// ReplicaSets `<deployment>-<pod-template-hash>`, so the name is found without a read.
pub fn workload(pod: &Pod) -> Option<ObjectRef> {
    let owner = controller(pod).or_else(|| surge::owning_deployment(pod))?;
    let template_hash = pod
        .labels()
        .get(surge::HASH_LABEL)
        .filter(|_| owner.kind == "ReplicaSet");
    let deployment =
        template_hash.and_then(|hash| owner.name.strip_suffix(hash.as_str())?.strip_suffix('-'));
    Some(match deployment {
        Some(name) => ObjectRef::new("Deployment", namespace(pod), name),
        None => ObjectRef::new(&owner.kind, namespace(pod), &owner.name),
    })
}

/// The Argo Rollout above a pod's [`workload`], or else that workload. A Rollout names its ReplicaSets as a Deployment
/// does, with a label of its own.
pub fn top_owner(workload: ObjectRef, labels: &Labels) -> ObjectRef {
    let hash = labels
        .get(ARGO_HASH_LABEL)
        .filter(|_| workload.kind == "ReplicaSet");
    match hash.and_then(|hash| workload.name.strip_suffix(hash.as_str())?.strip_suffix('-')) {
        Some(name) => ObjectRef::new("Rollout", &workload.namespace, name),
        None => workload,
    }
}

pub fn grace_period(pod: &Pod) -> Duration {
    let seconds = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.termination_grace_period_seconds);
    grace_period_of(seconds)
}

/// From the field `terminationGracePeriodSeconds`.
pub fn grace_period_of(seconds: Option<i64>) -> Duration {
    Duration::from_secs(
        seconds
            .unwrap_or(DEFAULT_GRACE_SECONDS)
            .clamp(0, u32::MAX.into())
            .unsigned_abs(),
    )
}

fn volumes(pod: &Pod) -> impl Iterator<Item = &Volume> {
    pod.spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten())
}

pub fn empty_dirs(pod: &Pod) -> Vec<String> {
    volumes(pod)
        .filter(|volume| volume.empty_dir.is_some())
        .map(|volume| volume.name.clone())
        .collect()
}

/// The PersistentVolumeClaims that the pod names.
pub fn named_claims(pod: &Pod) -> impl Iterator<Item = String> {
    volumes(pod)
        .filter_map(|volume| Some(volume.persistent_volume_claim.as_ref()?.claim_name.clone()))
}

/// The claims that Kubernetes makes for the pod's generic ephemeral volumes.
pub fn ephemeral_claims(pod: &Pod) -> impl Iterator<Item = String> {
    volumes(pod)
        .filter(|volume| volume.ephemeral.is_some())
        .map(|volume| format!("{}-{}", pod.name_any(), volume.name))
}

pub fn cordon_taint() -> Taint {
    Taint {
        key: "node.kubernetes.io/unschedulable".into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    }
}

/// Whether the pod was created with its `nodeName`, so that no cordon keeps it off that Node. The API server lists the
/// field in `managedFields` if the pod's creator set it, and not if a scheduler or a mutating webhook did.
pub fn names_its_node(pod: &Pod) -> bool {
    let mut managers = pod.managed_fields().iter();
    managers.any(|it| manages_spec(it, "nodeName"))
}

/// Such a pod may be scheduled to a cordoned Node.
pub fn tolerates_cordon(pod: &Pod) -> bool {
    tolerates(pod, &cordon_taint())
}

pub fn tolerates(pod: &Pod, taint: &Taint) -> bool {
    let tolerations = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.tolerations.as_deref());
    is_tolerated(taint, tolerations.unwrap_or_default())
}

pub fn is_tolerated(taint: &Taint, tolerations: &[Toleration]) -> bool {
    let matches = |toleration: &Toleration| {
        let blank_or = |field: &Option<String>, wanted: &str| {
            field
                .as_deref()
                .is_none_or(|set| set.is_empty() || set == wanted)
        };
        let any_value = toleration.operator.as_deref() == Some("Exists");
        let same_value = toleration.value.as_deref().unwrap_or_default()
            == taint.value.as_deref().unwrap_or_default();
        blank_or(&toleration.effect, &taint.effect)
            && blank_or(&toleration.key, &taint.key)
            && (any_value || same_value)
    };
    tolerations.iter().any(matches)
}
