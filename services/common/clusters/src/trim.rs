//! Cuts objects down to the fields that decisions read, so that a view takes little memory.
//!
//! A field that is dropped here looks unset to every reader, and nothing reports that. So a decision that starts to
//! read another field or annotation must add it here.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{
    Container, ContainerStatus, Node, NodeStatus, NodeSystemInfo, Pod, PodSpec, PodStatus,
    PodTemplateSpec,
};
use kube::{Resource, ResourceExt};
use offramp_disruption::class::MIRROR_ANNOTATION;
use offramp_kinds::capi::MACHINE_ANNOTATION;
use offramp_kinds::manages_spec;
use offramp_kinds::marks::{STOP_LAST, maintenance::MAINTENANCE, surge, withdrawal};

const ANNOTATIONS: [&str; 9] = [
    MIRROR_ANNOTATION,
    STOP_LAST,
    withdrawal::WAIT,
    withdrawal::WITHDRAWN,
    surge::MODE,
    surge::MAX_SURGE,
    surge::ISOLATED,
    surge::UNDONE,
    surge::REVISION,
];

pub(crate) fn bookkeeping<K: Resource>(object: &mut K) {
    let metadata = object.meta_mut();
    metadata.managed_fields = None;
    if let Some(annotations) = &mut metadata.annotations {
        annotations.retain(|key, _| ANNOTATIONS.contains(&key.as_str()));
    }
}

pub(crate) fn node(node: &mut Node) {
    bookkeeping(node);
    node.status = node.status.take().map(|status| NodeStatus {
        conditions: keep(status.conditions, |condition| condition.type_ == "Ready"),
        volumes_attached: status.volumes_attached,
        ..NodeStatus::default()
    });
}

/// For a maintenance, which keeps every Node of the cluster.
pub(crate) fn pool_node(node: &mut Node) {
    node.metadata.managed_fields = None;
    node.annotations_mut()
        .retain(|key, _| key == MAINTENANCE || key == MACHINE_ANNOTATION);
    node.status = node.status.take().map(|status| NodeStatus {
        conditions: keep(status.conditions, |condition| condition.type_ == "Ready"),
        node_info: status.node_info.map(|it| NodeSystemInfo {
            boot_id: it.boot_id,
            ..NodeSystemInfo::default()
        }),
        ..NodeStatus::default()
    });
}

pub(crate) fn deployment(deployment: &mut Deployment) {
    bookkeeping(deployment);
    if let Some(spec) = &mut deployment.spec {
        spec.template = PodTemplateSpec {
            metadata: spec
                .template
                .metadata
                .take()
                .map(|it| kube::api::ObjectMeta {
                    labels: it.labels,
                    ..Default::default()
                }),
            spec: spec.template.spec.take().map(|pod| PodSpec {
                node_name: pod.node_name,
                host_network: pod.host_network,
                containers: pod.containers.into_iter().map(container).collect(),
                ..PodSpec::default()
            }),
        };
    }
}

fn container(container: Container) -> Container {
    Container {
        name: container.name,
        ports: container.ports,
        lifecycle: container.lifecycle,
        ..Container::default()
    }
}

pub(crate) fn pod(pod: &mut Pod) {
    // `pod::names_its_node` reads the entry that set `nodeName`. Few pods have one.
    let managers = pod.metadata.managed_fields.take();
    bookkeeping(pod);
    pod.metadata.managed_fields = keep(managers, |it| manages_spec(it, "nodeName"));
    pod.spec = pod.spec.take().map(|spec| PodSpec {
        node_name: spec.node_name,
        restart_policy: spec.restart_policy,
        termination_grace_period_seconds: spec.termination_grace_period_seconds,
        tolerations: spec.tolerations,
        volumes: keep(spec.volumes, |volume| {
            volume.empty_dir.is_some()
                || volume.persistent_volume_claim.is_some()
                || volume.ephemeral.is_some()
        }),
        ..PodSpec::default()
    });
    // A container matters only as a sign that its pod is failing.
    let is_troubled = |container: &ContainerStatus| {
        container.restart_count > 0
            || container
                .state
                .as_ref()
                .is_some_and(|state| state.waiting.is_some())
    };
    pod.status = pod.status.take().map(|status| PodStatus {
        phase: status.phase,
        start_time: status.start_time,
        nominated_node_name: status.nominated_node_name,
        conditions: keep(status.conditions, |condition| {
            matches!(condition.type_.as_str(), "Ready" | "PodScheduled")
        }),
        container_statuses: keep(status.container_statuses, is_troubled),
        init_container_statuses: keep(status.init_container_statuses, is_troubled),
        ..PodStatus::default()
    });
}

fn keep<T>(items: Option<Vec<T>>, wanted: impl Fn(&T) -> bool) -> Option<Vec<T>> {
    let mut items = items?;
    items.retain(wanted);
    items.shrink_to_fit();
    Some(items)
}
