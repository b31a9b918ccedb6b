//! What is kept of a pod.

use std::time::Duration;

use k8s_openapi::api::core::v1::{self as core, PodAffinityTerm, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::core::{Expression, Selector};
use offramp::ObjectRef;
use offramp_disruption::remedies::{SAFE_TO_EVICT, SAFE_VOLUMES};
use offramp_disruption::{class, pod, selector};
use offramp_kinds::marks::surge;
use offramp_kinds::{creation_time, deletion_time, is_true, time};
use serde::Serialize;

use super::listed::{HostPort, PodVolume, Spec};
use super::{DO_NOT_DISRUPT, Identity, ListedPod, NodeRules, Selection, Snapshot};
use crate::resources::Quantities;

/// A pod that is still there this long after its grace period is not going to leave by itself.
const STUCK_AFTER: Duration = Duration::from_secs(300);
/// A longer time from creation to Ready is not taken for a start: the pod has probably failed and recovered since.
const LONGEST_START: Duration = Duration::from_secs(900);
/// The estimated size of a `Pod` and of its entries in one model and one world, without its strings.
const BYTES_PER_POD: usize = 668;
const BYTES_PER_STRING: usize = 64;
const JOB_FINALIZER: &str = "batch.kubernetes.io/job-tracking";
const NODE_AUTOSCALERS: [&str; 2] = ["cluster-autoscaler", "karpenter"];

/// `identity`, `owner`, `controller`, `shutdown` and both `needs` are indexes into the snapshot's tables.
pub(crate) struct Pod {
    pub name: String,
    /// Empty until it is scheduled.
    pub node: String,
    pub identity: usize,
    pub owner: Option<usize>,
    pub controller: Option<usize>,
    pub shutdown: usize,
    pub needs: usize,
    /// Those of its replacement. For a pod that has no Node yet, its own.
    pub next_needs: usize,
    /// Its requests differ from its template's.
    pub is_resized: bool,
    /// Its ordinal, if its StatefulSet makes a pod only once all before it are Ready.
    pub place_in_line: Option<u32>,
    /// How many evictions its Job outlives, if they count against it.
    pub evictions_to_spare: Option<u32>,
    /// It runs on when another pod of its Job has failed for good.
    pub fails_by_index: bool,
    pub health: Health,
    /// How long it took to become Ready, if it shows that.
    pub start_seconds: Option<u16>,
    pub claims: Vec<String>,
    /// The volumes whose data stays behind on the Node, except for those in `safe_volumes`.
    pub local_volumes: Vec<String>,
    /// The local volumes whose data may be lost, according to `SAFE_VOLUMES` or `SAFE_TO_EVICT`.
    pub safe_volumes: Vec<String>,
    /// A DaemonSet's pod or a static one.
    pub belongs_to_node: bool,
    /// A surge has made its replacement already.
    pub is_isolated: bool,
    /// Its phase is Pending. The API server evicts such a pod without asking a budget.
    pub is_pending: bool,
    /// Its `restartPolicy` is `Always`, so it never completes.
    pub runs_for_ever: bool,
    pub is_safe_to_evict: bool,
    /// Other than a Job's.
    pub has_finalizer: bool,
    /// The annotation that asks not to disturb it.
    pub protection: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Health {
    /// Ready, or starting with no sign of trouble.
    Healthy,
    Unschedulable,
    Unready,
    /// Deleted long ago, and still there.
    StuckTerminating,
    Finished,
}

impl Health {
    /// Only the pod's object remains, so removing it starts no replacement and loses nothing.
    pub(crate) fn has_ended(self) -> bool {
        matches!(self, Self::StuckTerminating | Self::Finished)
    }
}

#[derive(Default, Serialize)]
pub(crate) struct Owner {
    pub workload: ObjectRef,
    /// An operator manages the workload's pods.
    pub is_operator: bool,
}

/// What the scheduler has to satisfy to place a pod.
#[derive(Default, Serialize)]
pub(crate) struct Needs {
    pub requests: Quantities,
    pub host_ports: Vec<HostPort>,
    /// An index into the snapshot's table of node rules.
    pub node_rules: usize,
    pub affinity: Vec<Term>,
    pub anti_affinity: Vec<Term>,
    pub spread: Vec<Spread>,
    pub other_scheduler: Option<String>,
    pub claims_devices: bool,
    /// The Node that its template names. No scheduler is asked.
    pub node_name: Option<String>,
    /// It has a scheduling gate.
    pub is_gated: bool,
    pub priority: i32,
    pub never_preempts: bool,
}

/// The pods that an affinity or spread rule is about, and the Node label that divides Nodes into domains. Both are
/// indexes into the snapshot's tables.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Term {
    pub selection: usize,
    pub topology_key: usize,
}

#[derive(Serialize)]
pub(crate) struct Spread {
    pub term: Term,
    pub max_skew: usize,
    pub min_domains: usize,
    pub honours_affinity: bool,
    pub honours_taints: bool,
}

impl Snapshot {
    /// A pod that was deleted a short while ago has its replacement already, so it is left out. The exception is a
    /// StatefulSet's pod, which is replaced only once it is gone.
    pub fn add_pod(&mut self, listed: ListedPod) {
        let (object, mut spec) = listed.split();
        let Some(health) = self.health(&object) else {
            return;
        };
        self.read_settings("Pod", &object.metadata, || {
            let owner = pod::workload(&object).map(|it| pod::top_owner(it, object.labels()));
            owner.unwrap_or_else(|| offramp_kinds::reference(&object))
        });
        let belongs_to_node = class::daemon_set(&object).is_some()
            || class::has_foreign_daemon_set(&object)
            || object.annotations().contains_key(class::MIRROR_ANNOTATION);
        let volumes = spec.volumes.take().unwrap_or_default();
        let claims = volumes
            .iter()
            .filter_map(|it| it.persistent_volume_claim.as_ref());
        let (safe_volumes, local_volumes) = volumes
            .iter()
            .filter(|volume| holds_local_data(volume))
            .map(|volume| volume.name.clone())
            .partition(|volume| is_declared_safe(&object, volume));
        let node = spec.node_name.take().unwrap_or_default();
        let runs_for_ever = !matches!(spec.restart_policy.as_deref(), Some("Never" | "OnFailure"));
        // The scheduler does not count a finished pod, so it needs nothing.
        if pod::is_finished(&object) {
            spec = Spec::default();
        }
        let controller = pod::controller(&object);
        let template = controller.and_then(|it| self.templates.get(&it.uid));
        let place_in_line = template.and_then(|it| it.place_in_line(&object));
        let evictions_to_spare = template.and_then(|it| it.evictions_to_spare);
        let fails_by_index = template.is_some_and(|it| it.fails_by_index);
        let template = template.filter(|_| !node.is_empty() && !health.has_ended());
        let (next, is_resized) = template.map(|it| it.replacing(&object, &spec)).unzip();
        let next = next.filter(|next| *next != spec);
        let shutdown = self.shutdowns.intern(spec.shutdown());
        let needs = self.needs(&object, spec, belongs_to_node);
        let pod = Pod {
            shutdown,
            name: object.name_any(),
            node,
            owner: self.owner(&object),
            health,
            start_seconds: start_seconds(&object),
            claims: claims.map(|claim| claim.claim_name.clone()).collect(),
            local_volumes,
            safe_volumes,
            belongs_to_node,
            is_isolated: surge::is_isolated(&object),
            is_pending: pod::phase(&object) == "Pending",
            runs_for_ever,
            is_safe_to_evict: is_true(&object, SAFE_TO_EVICT),
            has_finalizer: object.finalizers().iter().any(|it| it != JOB_FINALIZER),
            protection: protection(&object),
            controller: controller.map(|it| self.controllers.intern(it.clone())),
            needs,
            next_needs: next.map_or(needs, |it| self.needs(&object, it, belongs_to_node)),
            is_resized: is_resized == Some(true),
            place_in_line,
            evictions_to_spare,
            fails_by_index,
            identity: self.identities.intern(Identity {
                namespace: object.metadata.namespace.unwrap_or_default(),
                labels: object.metadata.labels.unwrap_or_default(),
            }),
        };
        let strings = pod
            .claims
            .iter()
            .chain(&pod.local_volumes)
            .chain(&pod.safe_volumes)
            .chain([&pod.name, &pod.node]);
        self.bytes += BYTES_PER_POD + strings.map(|it| BYTES_PER_STRING + it.len()).sum::<usize>();
        self.pods.push(pod);
    }

    /// None for a pod that is left out of the snapshot.
    fn health(&self, object: &core::Pod) -> Option<Health> {
        // This comes first, because a kubelet gives a deleted pod a final phase too.
        if let Some(deadline) = deletion_time(object) {
            if time::elapsed(deadline, self.now) > STUCK_AFTER {
                return Some(Health::StuckTerminating);
            }
            // A StatefulSet makes the replacement only once the pod is gone, so until then the pod stands in for it.
            let is_stateful =
                pod::controller(object).is_some_and(|owner| owner.kind == "StatefulSet");
            return is_stateful.then_some(Health::Healthy);
        }
        if pod::is_finished(object) {
            return Some(Health::Finished);
        }
        Some(if pod::unschedulable(object).is_some() {
            Health::Unschedulable
        } else if pod::is_ready(object) || pod::is_starting(object, self.now) {
            Health::Healthy
        } else {
            Health::Unready
        })
    }

    /// Interns the pod's workload. If its name is that of a Node autoscaler, this also sets `self.autoscaler`.
    fn owner(&mut self, object: &core::Pod) -> Option<usize> {
        let workload = pod::workload(object)?;
        let is_autoscaler = NODE_AUTOSCALERS
            .iter()
            .any(|name| workload.name.ends_with(name));
        if is_autoscaler && workload.kind == "Deployment" {
            self.autoscaler = Some(format!("{workload} runs here"));
        }
        Some(self.owners.intern(Owner {
            workload,
            is_operator: pod::has_operator(object),
        }))
    }

    fn needs(&mut self, object: &core::Pod, spec: Spec, belongs_to_node: bool) -> usize {
        let mut needs = Needs {
            requests: spec.requests(),
            host_ports: spec.host_ports(),
            other_scheduler: spec
                .scheduler_name
                .filter(|name| name != "default-scheduler"),
            claims_devices: spec
                .resource_claims
                .is_some_and(|claims| !claims.is_empty()),
            node_name: spec.node_name.filter(|name| !name.is_empty()),
            is_gated: spec.scheduling_gates.is_some_and(|gates| !gates.is_empty()),
            priority: spec.priority.unwrap_or(0),
            never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
            ..Needs::default()
        };
        let affinity = spec.affinity.unwrap_or_default();
        let attracting = affinity
            .pod_affinity
            .and_then(|it| it.required_during_scheduling_ignored_during_execution);
        for term in attracting.into_iter().flatten() {
            needs.affinity.push(self.term(object, term));
        }
        let repelling = affinity
            .pod_anti_affinity
            .and_then(|it| it.required_during_scheduling_ignored_during_execution);
        for term in repelling.into_iter().flatten() {
            needs.anti_affinity.push(self.term(object, term));
        }
        for constraint in spec.topology_spread_constraints.into_iter().flatten() {
            if constraint.when_unsatisfiable == "DoNotSchedule" {
                needs.spread.push(self.spread(object, constraint));
            }
        }
        // Each pod of a DaemonSet has rules that name its own Node. It never moves, so they are not worth keeping.
        let mut rules = NodeRules::default();
        if !belongs_to_node {
            rules.selector = spec.node_selector.unwrap_or_default();
            rules.affinity = affinity
                .node_affinity
                .and_then(|it| it.required_during_scheduling_ignored_during_execution);
            rules.tolerations = spec.tolerations.unwrap_or_default();
        }
        needs.node_rules = self.node_rules.intern(rules);
        self.needs.intern(needs)
    }

    /// The API server has merged the term's `matchLabelKeys` into its selector already.
    fn term(&mut self, object: &core::Pod, term: PodAffinityTerm) -> Term {
        let mut namespaces = term.namespaces.unwrap_or_default();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(pod::namespace(object).to_owned());
        }
        let selection = Selection {
            labels: parse(term.label_selector.as_ref()),
            namespaces,
            namespace_labels: parse(term.namespace_selector.as_ref()),
        };
        Term {
            selection: self.selections.intern(selection),
            topology_key: self.topology_keys.intern(term.topology_key),
        }
    }

    fn spread(&mut self, object: &core::Pod, constraint: TopologySpreadConstraint) -> Spread {
        let same_values = constraint
            .match_label_keys
            .into_iter()
            .flatten()
            .filter_map(|key| {
                let value = object.labels().get(&key)?.clone();
                Some(Expression::Equal(key, value))
            });
        let labels = parse(constraint.label_selector.as_ref()).map(|selector| {
            selector
                .into_iter()
                .chain(same_values)
                .collect::<Selector>()
        });
        let selection = Selection {
            // To topology spread, unlike to everything else, an empty selector matches no pod.
            labels: labels.filter(|selector| !selector.selects_all()),
            namespaces: vec![pod::namespace(object).to_owned()],
            namespace_labels: None,
        };
        Spread {
            term: Term {
                selection: self.selections.intern(selection),
                topology_key: self.topology_keys.intern(constraint.topology_key),
            },
            max_skew: constraint.max_skew.try_into().unwrap_or(1),
            min_domains: constraint.min_domains.unwrap_or(1).try_into().unwrap_or(1),
            honours_affinity: constraint.node_affinity_policy.as_deref() != Some("Ignore"),
            honours_taints: constraint.node_taints_policy.as_deref() == Some("Honor"),
        }
    }
}

/// To the scheduler, an absent selector matches nothing.
fn parse(labels: Option<&LabelSelector>) -> Option<Selector> {
    selector::from_object(Some(labels?)).ok()
}

fn start_seconds(object: &core::Pod) -> Option<u16> {
    let status = object.status.as_ref().filter(|_| pod::is_ready(object))?;
    let ready = status
        .conditions
        .iter()
        .flatten()
        .find(|it| it.type_ == "Ready")?;
    let took = time::elapsed(
        creation_time(object)?,
        ready.last_transition_time.as_ref()?.0,
    );
    took.as_secs()
        .try_into()
        .ok()
        .filter(|_| took <= LONGEST_START)
}

fn protection(object: &core::Pod) -> Option<&'static str> {
    let is_false = |value: &String| value.trim().eq_ignore_ascii_case("false");
    let annotations = object.annotations();
    if annotations.get(SAFE_TO_EVICT).is_some_and(is_false) {
        return Some("cluster-autoscaler.kubernetes.io/safe-to-evict: false");
    }
    // Karpenter also accepts a duration here. It is taken not to have run out, so any value but "false" protects.
    let do_not_disrupt = annotations.get(DO_NOT_DISRUPT)?;
    (!is_false(do_not_disrupt)).then_some(DO_NOT_DISRUPT)
}

fn holds_local_data(volume: &PodVolume) -> bool {
    match (&volume.empty_dir, &volume.host_path) {
        (Some(empty_dir), _) => empty_dir.medium.as_deref().unwrap_or_default().is_empty(),
        // The other types are sockets, devices and single files, which every Node has its own of.
        (_, Some(host_path)) => matches!(
            host_path.type_.as_deref().unwrap_or_default(),
            "" | "Directory" | "DirectoryOrCreate"
        ),
        _ => false,
    }
}

fn is_declared_safe(object: &core::Pod, volume: &str) -> bool {
    let listed = object
        .annotations()
        .get(SAFE_VOLUMES)
        .map_or("", String::as_str);
    is_true(object, SAFE_TO_EVICT) || listed.split(',').any(|name| name.trim() == volume)
}
