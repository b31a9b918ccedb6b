//! A small cluster to test surge against: one Deployment with its ReplicaSets, a budget, a quota and kubelets.
//! The budget may cover a StatefulSet too, a Service may select the Deployment's pods, and a DaemonSet may adopt orphans.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::ResourceExt;
use offramp_disruption::{budget::Budget, pod, withdrawal::Route};
use offramp_kinds::marks::surge;
use offramp_kinds::marks::withdrawal::{Withdrawn, is_withdrawn};
use offramp_kinds::{creation_time, deletion_time, is_deleting, time};
use serde_json::{Value, from_value, json};

use crate::act::{allowed_after_slot, merge_patch, withdrawing_patch};
use crate::decide::{PodChange, PodPatch};
use crate::read::{Details, Observation};

pub(super) const QUOTA_MESSAGE: &str = "exceeded quota";
const POD_START_TIME: Duration = Duration::from_secs(6);
const SLOT_LIFE: Duration = Duration::from_secs(120);
const POD_STOP_TIME: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug)]
pub(super) enum BudgetSpec {
    None,
    MinAvailable(usize),
    MaxUnavailable(usize),
}

pub(super) struct Cluster {
    pub now: Timestamp,
    pub replicas: usize,
    /// A JSON merge patch that is applied to the Deployment in each observation.
    pub changes: Value,
    pub budget: BudgetSpec,
    /// How many of the Deployment's pods may exist.
    pub quota: usize,
    /// Whether new pods can be scheduled.
    pub has_room: bool,
    /// The access mode of a claim that every pod mounts.
    pub claim: Option<&'static str>,
    /// A DaemonSet selects the Deployment's pods. It adopts each that has no controller, and deletes it as a second one.
    pub has_adopter: bool,
    pub adoptions: usize,
    /// An isolation makes the Deployment only an owner, as an earlier release did.
    pub leaves_no_controller: bool,
    pub has_service: bool,
    /// A withdrawal takes no slot in the budget.
    pub takes_no_slot: bool,
    /// An admission policy denies every eviction.
    pub denies_evictions: bool,
    /// By name: when each pod left its Service.
    pub withdrawn_at: BTreeMap<String, Timestamp>,
    pub pods: Vec<Arc<Pod>>,
    /// The budget's `disruptedPods`.
    pub slots: BTreeMap<String, Timestamp>,
    /// Pods that the budget still counts as healthy, because they left it with no slot and nothing has changed since.
    miscounted: usize,
    stateful_replicas: usize,
    /// The size of each revision's ReplicaSet. A revision is also its hash.
    sizes: Vec<usize>,
    is_creation_failing: bool,
    versions: u32,
}

/// As a JSON merge patch does it.
pub(super) fn merge(base: &mut Value, changes: &Value) {
    let (Some(fields), Some(changes)) = (base.as_object_mut(), changes.as_object()) else {
        base.clone_from(changes);
        return;
    };
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else {
            merge(fields.entry(key).or_insert(json!({})), change);
        }
    }
}

pub(super) fn is_serving(pod: &Pod) -> bool {
    pod::is_ready(pod) && !is_deleting(pod) && !is_withdrawn(pod)
}

/// Whether it is one of the Deployment's.
pub(super) fn is_web(pod: &Pod) -> bool {
    pod.name_any().starts_with("web")
}

fn is_in_budget(pod: &Pod) -> bool {
    pod.labels().contains_key("app")
}

fn controller(kind: &str, name: &str, uid: &str) -> OwnerReference {
    from_value(json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid, "controller": true})).unwrap()
}

fn replica_set(hash: &str) -> OwnerReference {
    controller("ReplicaSet", &format!("web-{hash}"), hash)
}

impl Cluster {
    /// One Ready pod on each of `nodes`.
    pub(super) fn new(nodes: &[&str], budget: BudgetSpec, claim: Option<&'static str>) -> Self {
        let mut cluster = Self {
            now: Timestamp::from_second(1_000_000).unwrap(),
            replicas: nodes.len(),
            changes: json!({}),
            budget,
            quota: usize::MAX,
            has_room: true,
            claim,
            has_adopter: false,
            adoptions: 0,
            leaves_no_controller: false,
            has_service: false,
            takes_no_slot: false,
            denies_evictions: false,
            withdrawn_at: BTreeMap::new(),
            pods: Vec::new(),
            slots: BTreeMap::new(),
            miscounted: 0,
            stateful_replicas: 0,
            sizes: vec![nodes.len()],
            is_creation_failing: false,
            versions: 0,
        };
        nodes.iter().for_each(|node| cluster.create(0, node));
        cluster.pass(60);
        cluster.pass(60);
        cluster
    }

    /// A StatefulSet under the same budget, with one Ready pod on each of `nodes`.
    pub(super) fn add_stateful_set(&mut self, nodes: &[&str]) {
        self.stateful_replicas = nodes.len();
        nodes.iter().for_each(|node| self.create_stateful(node));
        self.pass(60);
    }

    /// Of the Deployment's pods.
    pub(super) fn serving(&self) -> usize {
        self.pods
            .iter()
            .filter(|pod| is_web(pod) && is_serving(pod))
            .count()
    }

    /// Of the budget's pods.
    pub(super) fn healthy(&self) -> usize {
        self.pods.iter().filter(|pod| is_serving(pod)).count()
    }

    pub(super) fn isolated(&self) -> usize {
        let staying = self.pods.iter().filter(|pod| !is_deleting(&***pod));
        staying.filter(|pod| surge::is_isolated(pod)).count()
    }

    /// The isolated pods that count against `maxSurge`. One that is put back has made room for another already.
    pub(super) fn extra(&self) -> usize {
        let is_extra = |pod: &Pod| {
            surge::is_isolated(pod)
                && !is_deleting(pod)
                && !self.withdrawn_at.contains_key(&pod.name_any())
        };
        self.pods.iter().filter(|pod| is_extra(pod)).count()
    }

    pub(super) fn withdrawn(&self) -> usize {
        self.pods
            .iter()
            .filter(|pod| !is_deleting(&***pod) && is_withdrawn(pod))
            .count()
    }

    /// How many healthy pods the budget's author means to keep.
    pub(super) fn promised(&self) -> usize {
        self.desired_of(self.replicas + self.stateful_replicas)
    }

    fn desired_of(&self, expected: usize) -> usize {
        match self.budget {
            BudgetSpec::None => 0,
            BudgetSpec::MinAvailable(count) => count,
            BudgetSpec::MaxUnavailable(count) => expected.saturating_sub(count),
        }
    }

    pub(super) fn roll_out(&mut self) {
        self.sizes.push(0);
    }

    /// Moves the clock on by `seconds`, and then lets every controller and kubelet act once.
    pub(super) fn pass(&mut self, seconds: u64) {
        self.now = time::later(self.now, Duration::from_secs(seconds));
        let now = self.now;
        self.pods
            .retain(|pod| deletion_time(&**pod).is_none_or(|end| now < end));
        self.miscounted = 0;
        self.slots.retain(|name, since| {
            let is_selected = self
                .pods
                .iter()
                .any(|it| it.name_any() == *name && is_in_budget(it));
            is_selected && time::elapsed(*since, now) < SLOT_LIFE
        });
        for pod in self.pods.clone().iter().filter(|pod| !pod::is_ready(pod)) {
            let has_started = time::elapsed(creation_time(&**pod).unwrap(), now) >= POD_START_TIME;
            if has_started && (self.has_room || !pod::node(pod).is_empty()) {
                let node = Some(pod::node(pod))
                    .filter(|it| !it.is_empty())
                    .unwrap_or("spare");
                let ready =
                    json!({"type": "Ready", "status": "True", "lastTransitionTime": Time(now)});
                self.change(pod, &json!({"spec": {"nodeName": node}, "status": {"phase": "Running", "conditions": [ready]}}));
            }
        }
        self.size_replica_sets();
        self.is_creation_failing = false;
        (0..self.sizes.len()).for_each(|revision| self.fill(revision));
        // A StatefulSet replaces a pod only once it is gone.
        for _ in self.pods.iter().filter(|pod| !is_web(pod)).count()..self.stateful_replicas {
            self.create_stateful("");
        }
        for pod in self.pods.clone() {
            if self.has_adopter && pod::controller(&pod).is_none() && !is_deleting(&*pod) {
                self.adopt(&pod);
                self.delete(&pod);
            }
        }
    }

    pub(super) fn adopt(&mut self, pod: &Pod) {
        let owners = [
            pod.owner_references(),
            &[controller("DaemonSet", "agent", "agent")],
        ]
        .concat();
        self.change(pod, &json!({"metadata": {"ownerReferences": owners}}));
        self.adoptions += 1;
    }

    /// A rollout that takes no pod away before a new one is Ready.
    fn size_replica_sets(&mut self) {
        let current = self.sizes.len() - 1;
        let ready = self
            .own(current)
            .iter()
            .filter(|pod| pod::is_ready(pod))
            .count();
        let mut still_needed = self.replicas.saturating_sub(ready);
        for size in &mut self.sizes[..current] {
            *size = still_needed.min(*size);
            still_needed -= *size;
        }
        let old: usize = self.sizes[..current].iter().sum();
        self.sizes[current] = self.replicas.min(self.replicas + 1 - old);
    }

    fn own(&self, revision: usize) -> Vec<Arc<Pod>> {
        let is_own = |pod: &&Arc<Pod>| {
            pod::controller(pod).is_some_and(|it| it.uid == revision.to_string())
                && !is_deleting(&***pod)
        };
        self.pods.iter().filter(is_own).cloned().collect()
    }

    /// The ReplicaSet controller: creates the missing pods within the quota, and deletes the surplus, unready first.
    fn fill(&mut self, revision: usize) {
        let mut own = self.own(revision);
        for _ in own.len()..self.sizes[revision] {
            match self.pods.iter().filter(|pod| is_web(pod)).count() < self.quota {
                true => self.create(revision, ""),
                false => self.is_creation_failing = true,
            }
        }
        own.sort_by_key(|pod| (!pod::is_ready(pod), creation_time(&**pod)));
        own.iter()
            .skip(self.sizes[revision])
            .for_each(|pod| self.delete(pod));
    }

    fn create(&mut self, revision: usize, node: &str) {
        let hash = revision.to_string();
        self.create_pod(
            json!({"app": "web", surge::HASH_LABEL: hash}),
            replica_set(&hash),
            node,
        );
    }

    fn create_stateful(&mut self, node: &str) {
        self.create_pod(
            json!({"app": "db"}),
            controller("StatefulSet", "db", "db"),
            node,
        );
    }

    fn create_pod(&mut self, labels: Value, owner: OwnerReference, node: &str) {
        self.versions += 1;
        let name = format!("{}-{:03}", labels["app"].as_str().unwrap(), self.versions);
        let volumes = self
            .claim
            .map(|_| json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]));
        let pod = json!({
            "metadata": {
                "namespace": "shop", "name": name, "uid": name, "resourceVersion": "0", "creationTimestamp": Time(self.now),
                "labels": labels, "ownerReferences": [owner],
            },
            "spec": {"containers": [], "nodeName": node, "volumes": volumes},
            "status": {"phase": "Pending"},
        });
        self.pods.push(Arc::new(from_value(pod).unwrap()));
    }

    pub(super) fn change(&mut self, pod: &Pod, changes: &Value) {
        self.versions += 1;
        let stored = self
            .pods
            .iter_mut()
            .find(|it| it.uid() == pod.uid())
            .unwrap();
        let mut object = json!(**stored);
        merge(&mut object, changes);
        object["metadata"]["resourceVersion"] = json!(self.versions.to_string());
        *stored = Arc::new(from_value(object).unwrap());
    }

    pub(super) fn delete(&mut self, pod: &Pod) {
        let end = Time(time::later(self.now, POD_STOP_TIME));
        self.change(pod, &json!({"metadata": {"deletionTimestamp": end}}));
    }

    /// False if the budget refuses.
    pub(super) fn evict(&mut self, pod: &Pod) -> bool {
        let Some(pod) = self
            .pods
            .iter()
            .find(|it| it.uid() == pod.uid() && !is_deleting(&***it))
            .cloned()
        else {
            return true;
        };
        let is_allowed = !pod::is_ready(&pod)
            || !is_in_budget(&pod)
            || self.budget_now().is_none_or(|it| it.allowed > 0);
        if is_allowed {
            self.delete(&pod);
        }
        is_allowed
    }

    /// Applies the patch that drain would send. False if the pod has changed.
    pub(super) fn patch(&mut self, patch: &PodPatch) -> bool {
        let owner = match &patch.change {
            PodChange::Isolate(_) | PodChange::PutBack(_) => controller("Deployment", "web", "web"),
            PodChange::Undo { hash, .. } => replica_set(hash),
        };
        let mut body = merge_patch(patch, &owner);
        if self.leaves_no_controller && patch.isolates() {
            body["metadata"]["ownerReferences"][0]["controller"] = Value::Null;
        }
        self.apply(&patch.pod, &body)
    }

    /// False if the budget has none for the pod.
    pub(super) fn take_slot(&mut self, pod: &Pod) -> bool {
        let has_slot = self
            .budget_now()
            .is_some_and(|it| allowed_after_slot(&it, pod).is_some());
        if has_slot && !self.takes_no_slot {
            self.slots.insert(pod.name_any(), self.now);
        }
        has_slot
    }

    /// False if the pod has changed.
    pub(super) fn withdraw(&mut self, pod: &Pod, mark: &Withdrawn) -> bool {
        let applies = self.apply(pod, &withdrawing_patch(pod, mark));
        if applies {
            self.withdrawn_at.insert(pod.name_any(), self.now);
            self.miscounted += usize::from(!self.slots.contains_key(&pod.name_any()));
        }
        applies
    }

    fn apply(&mut self, pod: &Pod, body: &Value) -> bool {
        let is_that_version = |pod: &Arc<Pod>| {
            json!(pod.uid()) == body["metadata"]["uid"]
                && json!(pod.resource_version()) == body["metadata"]["resourceVersion"]
        };
        let applies = self.pods.iter().any(is_that_version);
        if applies {
            self.change(pod, body);
        }
        applies
    }

    pub(super) fn observation(&self, node: &str) -> Observation {
        let current = self.sizes.len() - 1;
        let failure = json!({"type": "ReplicaFailure", "status": "True", "message": QUOTA_MESSAGE});
        let mut deployment = json!({
            "metadata": {"namespace": "shop", "name": "web", "uid": "web", "annotations": {surge::REVISION: current.to_string()}},
            "spec": {"replicas": self.replicas, "selector": {"matchLabels": {"app": "web"}}, "template": {}},
            "status": {
                "replicas": (0..=current).map(|revision| self.own(revision).len()).sum::<usize>(),
                "updatedReplicas": self.own(current).len(),
                "conditions": Vec::from_iter(self.is_creation_failing.then_some(failure)),
            },
        });
        merge(&mut deployment, &self.changes);
        let key = |name: &str| ("shop".to_owned(), name.to_owned());
        let service = json!({"metadata": {"namespace": "shop", "name": "web"}, "spec": {"selector": {"app": "web"}}});
        let route = Route::of(&from_value(service).unwrap()).filter(|_| self.has_service);
        let pods_where = |test: fn(&Pod) -> bool| {
            Vec::from_iter(self.pods.iter().filter(|it| test(it)).cloned())
        };
        let details = Details {
            routes: [("shop".to_owned(), Ok(route.into_iter().collect()))].into(),
            label_rules: [("shop".to_owned(), Ok(Arc::default()))].into(),
            isolated: [(key("web"), pods_where(surge::is_isolated))].into(),
            deployments: [(
                key("web"),
                Ok(Some(Arc::new(from_value(deployment).unwrap()))),
            )]
            .into(),
            pods: [(key("web"), Ok(pods_where(is_in_budget)))].into(),
            hash_selectors: [("shop".to_owned(), Ok(Vec::new()))].into(),
            access_modes: BTreeMap::from_iter(
                self.claim
                    .map(|mode| (key("data"), Ok(Some(vec![mode.to_owned()])))),
            ),
            ..Details::default()
        };
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        Observation {
            node: Arc::new(
                from_value(json!({"spec": {"unschedulable": true}, "status": status})).unwrap(),
            ),
            pods: self
                .pods
                .iter()
                .filter(|pod| pod::node(pod) == node)
                .cloned()
                .collect(),
            budgets: Vec::from_iter(self.budget_now()),
            details: Arc::new(details),
            ..Observation::default()
        }
    }

    /// As the disruption controller counts. Under `maxUnavailable` it expects the replicas of its pods' controllers.
    fn budget_now(&self) -> Option<Budget> {
        let selected = || self.pods.iter().filter(|pod| is_in_budget(pod));
        let counted =
            selected().filter(|pod| is_serving(pod) && !self.slots.contains_key(&pod.name_any()));
        let healthy = counted.count() + self.miscounted;
        let replicas_of = |kinds: &[&str], replicas: usize| {
            let mut controllers = selected().filter_map(|pod| pod::controller(pod));
            usize::from(controllers.any(|it| kinds.contains(&it.kind.as_str()))) * replicas
        };
        let expected = match self.budget {
            BudgetSpec::None => return None,
            BudgetSpec::MinAvailable(_) => selected().count(),
            BudgetSpec::MaxUnavailable(_) => {
                replicas_of(&["ReplicaSet", "Deployment"], self.replicas)
                    + replicas_of(&["StatefulSet"], self.stateful_replicas)
            }
        };
        let desired = self.desired_of(expected);
        let allowed = if expected == 0 {
            0
        } else {
            healthy.saturating_sub(desired)
        };
        let status = json!({
            "disruptionsAllowed": allowed, "currentHealthy": healthy, "desiredHealthy": desired, "expectedPods": expected,
            "disruptedPods": self.slots,
        });
        let spec =
            json!({"selector": {"matchExpressions": [{"key": "app", "operator": "Exists"}]}});
        let budget = json!({"metadata": {"namespace": "shop", "name": "web"}, "spec": spec, "status": status});
        Budget::new(&from_value(budget).unwrap())
    }
}
