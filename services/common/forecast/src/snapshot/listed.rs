//! The parts of a pod's JSON that a forecast needs.
//!
//! Most of a real pod is its environment, probes, mounts and managed fields. Skipping those while parsing is
//! several times quicker than decoding a whole `Pod` and trimming it, and holds no secret in memory.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Affinity, ContainerState, ContainerStateWaiting, ContainerStatus, EmptyDirVolumeSource,
    HostPathVolumeSource, PersistentVolumeClaimVolumeSource, Pod, PodCondition, PodStatus,
    SleepAction, Toleration, TopologySpreadConstraint,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use offramp_disruption::{Labels, pod, withdrawal};
use offramp_kinds::time::none_if_out_of_range;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::resources::{self, Quantities};

/// How a pod stops.
#[derive(Default, Serialize)]
pub(crate) struct Shutdown {
    pub containers: Vec<withdrawal::Container>,
    pub grace: Duration,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedPod {
    metadata: Metadata,
    spec: Spec,
    status: Option<Status>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    labels: Option<Labels>,
    annotations: Option<Labels>,
    owner_references: Option<Vec<OwnerReference>>,
    finalizers: Option<Vec<String>>,
    #[serde(deserialize_with = "none_if_out_of_range")]
    creation_timestamp: Option<Timestamp>,
    #[serde(deserialize_with = "none_if_out_of_range")]
    deletion_timestamp: Option<Timestamp>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    pub node_name: Option<String>,
    pub scheduler_name: Option<String>,
    pub scheduling_gates: Option<Vec<IgnoredAny>>,
    pub priority: Option<i32>,
    pub preemption_policy: Option<String>,
    pub restart_policy: Option<String>,
    termination_grace_period_seconds: Option<i64>,
    pub node_selector: Option<Labels>,
    pub affinity: Option<Affinity>,
    pub tolerations: Option<Vec<Toleration>>,
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    pub volumes: Option<Vec<PodVolume>>,
    pub resource_claims: Option<Vec<IgnoredAny>>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    resources: Requirements,
    overhead: Option<BTreeMap<String, Quantity>>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    resources: Requirements,
    ports: Option<Vec<HostPort>>,
    restart_policy: Option<String>,
    lifecycle: Lifecycle,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct Lifecycle {
    pre_stop: Option<Hook>,
}

#[derive(Clone, Deserialize, PartialEq)]
struct Hook {
    sleep: Option<SleepAction>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Requirements {
    requests: Option<BTreeMap<String, Quantity>>,
    limits: Option<BTreeMap<String, Quantity>>,
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct HostPort {
    #[serde(rename = "hostPort")]
    number: i32,
    #[serde(rename = "hostIP")]
    address: String,
    protocol: Option<String>,
    #[serde(rename = "containerPort", skip_serializing)]
    in_container: i32,
    #[serde(skip_serializing)]
    name: Option<String>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodVolume {
    pub name: String,
    pub empty_dir: Option<EmptyDirVolumeSource>,
    pub host_path: Option<HostPathVolumeSource>,
    pub persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: Option<String>,
    #[serde(deserialize_with = "none_if_out_of_range")]
    start_time: Option<Timestamp>,
    conditions: Option<Vec<Condition>>,
    container_statuses: Option<Vec<ListedContainerStatus>>,
    init_container_statuses: Option<Vec<ListedContainerStatus>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    type_: String,
    status: String,
    #[serde(deserialize_with = "none_if_out_of_range")]
    last_transition_time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListedContainerStatus {
    restart_count: i32,
    state: ListedState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListedState {
    waiting: Option<ContainerStateWaiting>,
}

impl ListedPod {
    /// Separates the spec from the rest. The rest becomes an ordinary `Pod`, so that the functions that the drain uses
    /// on a pod's metadata and status work on it.
    pub(super) fn split(self) -> (Pod, Spec) {
        let metadata = ObjectMeta {
            name: self.metadata.name,
            namespace: self.metadata.namespace,
            labels: self.metadata.labels,
            annotations: self.metadata.annotations,
            owner_references: self.metadata.owner_references,
            finalizers: self.metadata.finalizers,
            creation_timestamp: self.metadata.creation_timestamp.map(Time),
            deletion_timestamp: self.metadata.deletion_timestamp.map(Time),
            ..ObjectMeta::default()
        };
        let pod = Pod {
            metadata,
            spec: None,
            status: self.status.map(PodStatus::from),
        };
        (pod, self.spec)
    }
}

impl From<Status> for PodStatus {
    fn from(status: Status) -> Self {
        let condition = |listed: Condition| PodCondition {
            type_: listed.type_,
            status: listed.status,
            last_transition_time: listed.last_transition_time.map(Time),
            ..PodCondition::default()
        };
        let container = |listed: ListedContainerStatus| ContainerStatus {
            restart_count: listed.restart_count,
            state: Some(ContainerState {
                waiting: listed.state.waiting,
                ..ContainerState::default()
            }),
            ..ContainerStatus::default()
        };
        let containers = |listed: Vec<_>| listed.into_iter().map(container).collect();
        Self {
            phase: status.phase,
            start_time: status.start_time.map(Time),
            conditions: status
                .conditions
                .map(|all| all.into_iter().map(condition).collect()),
            container_statuses: status.container_statuses.map(containers),
            init_container_statuses: status.init_container_statuses.map(containers),
            ..Self::default()
        }
    }
}

impl Spec {
    /// The pod's requests as the scheduler counts them: the most that its containers need at one time, or the pod-level
    /// request if that is larger, plus the overhead.
    pub(super) fn requests(&self) -> Quantities {
        let of = |requirements: &Requirements| resources::parse(requirements.requests.as_ref());
        let mut running = Quantities::new();
        let mut peak = Quantities::new();
        // Init containers run one at a time, each beside the sidecars that started before it.
        for container in self.init_containers.iter().flatten() {
            let with_it = merge(
                running.clone(),
                of(&container.resources),
                i64::saturating_add,
            );
            if container.is_sidecar() {
                running.clone_from(&with_it);
            }
            peak = merge(peak, with_it, i64::max);
        }
        for container in self.containers.iter().flatten() {
            running = merge(running, of(&container.resources), i64::saturating_add);
        }
        peak = merge(peak, running, i64::max);
        // The API server refuses a request for the whole pod that is below its containers'.
        peak = merge(peak, of(&self.resources), i64::max);
        // Every pod takes one of the Node's `pods`, and amounts are in thousandths.
        peak.insert("pods".to_owned(), 1000);
        merge(
            peak,
            resources::parse(self.overhead.as_ref()),
            i64::saturating_add,
        )
    }

    /// The API server does this to a pod, and not to a template.
    pub(super) fn default_requests_to_limits(&mut self) {
        let lists = self.containers.iter_mut().chain(&mut self.init_containers);
        for Container { resources, .. } in lists.flatten() {
            for (name, limit) in resources.limits.take().into_iter().flatten() {
                let requests = resources.requests.get_or_insert_default();
                requests.entry(name).or_insert(limit);
            }
        }
    }

    /// Drops what `raise_requests_to` has no use for in a template. Returns how many containers it has.
    pub(super) fn shrink_containers(&mut self) -> usize {
        let mut count = 0;
        for list in self.containers.iter_mut().chain(&mut self.init_containers) {
            for container in list.iter_mut() {
                let ports = &mut container.ports;
                ports.take_if(|ports| ports.iter().all(|port| port.number <= 0));
            }
            list.shrink_to_fit();
            count += list.len();
        }
        count
    }

    /// Raises each container's requests to the template's, and returns whether any differed. A pod may ask for more than
    /// its template because of admission, which would do the same to the next one. So nothing is lowered.
    pub(super) fn raise_requests_to(&mut self, template: &Self) -> bool {
        let mut differs = self.resources.raise_to(&template.resources);
        for (own, wanted) in [
            (&mut self.containers, &template.containers),
            (&mut self.init_containers, &template.init_containers),
        ] {
            for wanted in wanted.iter().flatten() {
                let own = own.get_or_insert_default();
                match own.iter_mut().find(|it| it.name == wanted.name) {
                    Some(container) => differs |= container.resources.raise_to(&wanted.resources),
                    None => own.push(wanted.clone()),
                }
            }
        }
        differs
    }

    pub(super) fn shutdown(&self) -> Shutdown {
        let container = |it: &Container| {
            let ports = it.ports.iter().flatten();
            withdrawal::Container {
                name: it.name.clone(),
                ports: ports
                    .flat_map(|port| {
                        withdrawal::Container::port(port.in_container, port.name.clone())
                    })
                    .collect(),
                pre_stop: it
                    .lifecycle
                    .pre_stop
                    .as_ref()
                    .map(|hook| withdrawal::Container::hook_lasts(hook.sleep.as_ref())),
            }
        };
        Shutdown {
            containers: self.containers.iter().flatten().map(container).collect(),
            grace: pod::grace_period_of(self.termination_grace_period_seconds),
        }
    }

    pub(super) fn host_ports(&self) -> Vec<HostPort> {
        let sidecars = self
            .init_containers
            .iter()
            .flatten()
            .filter(|it| it.is_sidecar());
        let lasting = self.containers.iter().flatten().chain(sidecars);
        let ports = lasting.flat_map(|container| container.ports.iter().flatten());
        ports.filter(|port| port.number > 0).cloned().collect()
    }
}

impl Requirements {
    fn raise_to(&mut self, template: &Self) -> bool {
        let mut differs = false;
        for (name, wanted) in template.requests.iter().flatten() {
            let requests = self.requests.get_or_insert_default();
            let own = requests
                .get(name)
                .map_or(0, |it| resources::thousandths(&it.0));
            let amount = resources::thousandths(&wanted.0);
            differs |= own != amount;
            if own < amount {
                requests.insert(name.clone(), wanted.clone());
            }
        }
        differs
    }
}

impl Container {
    fn is_sidecar(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }
}

impl HostPort {
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        let is_on_every_address = |port: &Self| matches!(port.address.as_str(), "" | "0.0.0.0");
        self.number == other.number
            && self.protocol.as_deref().unwrap_or("TCP")
                == other.protocol.as_deref().unwrap_or("TCP")
            && (self.address == other.address
                || is_on_every_address(self)
                || is_on_every_address(other))
    }
}

fn merge(mut total: Quantities, more: Quantities, combine: fn(i64, i64) -> i64) -> Quantities {
    for (name, amount) in more {
        let entry = total.entry(name).or_default();
        *entry = combine(*entry, amount);
    }
    total
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::Spec;

    #[test]
    fn requests_are_counted_as_the_scheduler_counts_them() {
        let asks = |cpu: &str| json!({"name": "c", "resources": {"requests": {"cpu": cpu}}});
        let sidecar = json!({"name": "s", "restartPolicy": "Always", "resources": {"requests": {"cpu": "1"}}});
        let cases = [
            (
                json!({"containers": [asks("1"), asks("2")], "overhead": {"cpu": "250m"}}),
                3250,
            ),
            (
                json!({"containers": [asks("1")], "initContainers": [sidecar]}),
                2000,
            ),
            (
                json!({"containers": [asks("1")], "initContainers": [asks("4"), sidecar]}),
                4000,
            ),
            (
                json!({"containers": [asks("1")], "initContainers": [sidecar, asks("4")]}),
                5000,
            ),
            (
                json!({"containers": [{"name": "c"}], "resources": {"requests": {"cpu": "3"}}}),
                3000,
            ),
        ];
        for (spec, cpu) in cases {
            assert_eq!(
                from_value::<Spec>(spec.clone()).unwrap().requests()["cpu"],
                cpu,
                "{spec}"
            );
        }
    }
}
