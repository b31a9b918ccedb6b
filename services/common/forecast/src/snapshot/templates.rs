//! What a pod's controller would make in its place.
//!
//! A replacement is the controller's template, together with what admission adds to it: sidecars, default requests, a
//! priority. Only the running pod shows the additions, so a replacement is modelled as the pod with the template laid
//! over it. A pod whose controller is of another kind stands for its own replacement.

use k8s_openapi::api::apps::v1::StatefulSetUpdateStrategy;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, core::ObjectMeta};
use offramp::ObjectRef;
use offramp_disruption::{Labels, job};
use serde::{Deserialize, de::IgnoredAny};

use super::listed::Spec;
use super::{Snapshot, bytes_of};

const REVISION_LABEL: &str = "controller-revision-hash";
/// An estimate. Most of it is the one node of the map of requests.
const BYTES_PER_CONTAINER: usize = 900;

/// The parts of a ReplicaSet's or a StatefulSet's JSON that a forecast needs.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedWorkload {
    metadata: Metadata,
    spec: WorkloadSpec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    name: String,
    namespace: String,
    labels: Option<Labels>,
    annotations: Option<Labels>,
    owner_references: Option<Vec<IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadSpec {
    replicas: Option<i32>,
    template: PodTemplate,
    pod_management_policy: Option<String>,
    update_strategy: StatefulSetUpdateStrategy,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodTemplate {
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    update_revision: Option<String>,
}

#[derive(Default)]
pub(super) struct Template {
    spec: Spec,
    /// A StatefulSet's latest revision, and the lowest ordinal that gets it.
    update: Option<(String, u32)>,
    /// It is a StatefulSet that makes a pod only once all before it are Ready.
    is_ordered: bool,
    /// See [`job::evictions_to_spare`].
    pub evictions_to_spare: Option<u32>,
    /// It is a Job whose other indexes run on when one has failed.
    pub fails_by_index: bool,
}

impl Snapshot {
    /// Add these before the pods.
    pub fn add_workload(&mut self, workload: ListedWorkload) {
        let ListedWorkload {
            metadata,
            spec,
            status,
        } = workload;
        // Most ReplicaSets are a Deployment's history.
        if spec.replicas == Some(0) {
            return;
        }
        // The API server gives every StatefulSet this field. A ReplicaSet that has an owner has copies of its annotations,
        // which stay when the owner's are removed.
        let is_stateful = spec.pod_management_policy.is_some();
        if is_stateful || metadata.owner_references.is_none() {
            let kind = if is_stateful {
                "StatefulSet"
            } else {
                "ReplicaSet"
            };
            let own = ObjectMeta {
                labels: metadata.labels,
                annotations: metadata.annotations,
                ..ObjectMeta::default()
            };
            self.read_settings(kind, &own, || {
                ObjectRef::new(kind, &metadata.namespace, &metadata.name)
            });
        }
        let rolling = spec.update_strategy.rolling_update;
        let partition = rolling.and_then(|it| it.partition?.try_into().ok());
        let template = Template {
            spec: spec.template.spec,
            update: status.update_revision.zip(partition.or(Some(0))),
            is_ordered: spec.pod_management_policy.as_deref() == Some("OrderedReady"),
            ..Template::default()
        };
        self.add_template(metadata.uid, template);
    }

    /// Add these before the pods.
    pub fn add_job(&mut self, job: Job) {
        let mut conditions = job.status.iter().flat_map(|it| &it.conditions).flatten();
        if conditions.any(|it| matches!(&*it.type_, "Complete" | "Failed") && it.status == "True") {
            return;
        }
        self.read_settings("Job", &job.metadata, || offramp_kinds::reference(&job));
        let pod = job.spec.as_ref().map(|it| &it.template.spec);
        let spec = serde_json::to_value(pod).and_then(serde_json::from_value);
        let template = Template {
            spec: spec.unwrap_or_default(),
            fails_by_index: job
                .spec
                .iter()
                .any(|it| it.backoff_limit_per_index.is_some()),
            evictions_to_spare: job::evictions_to_spare(&job),
            ..Template::default()
        };
        self.add_template(job.uid().unwrap_or_default(), template);
    }

    fn add_template(&mut self, uid: String, mut template: Template) {
        let spec = &mut template.spec;
        spec.volumes = None;
        spec.default_requests_to_limits();
        self.bytes += BYTES_PER_CONTAINER * spec.shrink_containers();
        let rules = (&spec.affinity, &spec.tolerations, &spec.node_selector);
        self.bytes += bytes_of(&(rules, &spec.topology_spread_constraints));
        self.templates.insert(uid, Box::new(template));
    }
}

impl Template {
    /// The spec of the pod's replacement, and whether the template's requests differ from the pod's. `own` is the pod's
    /// spec, without its Node.
    pub(super) fn replacing(&self, pod: &Pod, own: &Spec) -> (Spec, bool) {
        let (mut spec, template) = (own.clone(), &self.spec);
        let is_resized = spec.raise_requests_to(template);
        spec.node_name.clone_from(&template.node_name);
        spec.scheduling_gates.clone_from(&template.scheduling_gates);
        if self.would_update(pod) {
            spec.node_selector.clone_from(&template.node_selector);
            spec.affinity.clone_from(&template.affinity);
            spec.tolerations.clone_from(&template.tolerations);
            spec.topology_spread_constraints
                .clone_from(&template.topology_spread_constraints);
        } else if let Some(selector) = &template.node_selector {
            spec.node_selector
                .get_or_insert_default()
                .extend(selector.clone());
        }
        (spec, is_resized)
    }

    /// The pod's ordinal, if its StatefulSet makes pods in order.
    pub(super) fn place_in_line(&self, pod: &Pod) -> Option<u32> {
        ordinal(pod).filter(|_| self.is_ordered)
    }

    /// Whether the pod is of an older revision than its replacement would be.
    fn would_update(&self, pod: &Pod) -> bool {
        self.update.as_ref().is_some_and(|(revision, partition)| {
            pod.labels().get(REVISION_LABEL) != Some(revision) && ordinal(pod) >= Some(*partition)
        })
    }
}

fn ordinal(pod: &Pod) -> Option<u32> {
    pod.metadata.name.as_ref()?.rsplit_once('-')?.1.parse().ok()
}
