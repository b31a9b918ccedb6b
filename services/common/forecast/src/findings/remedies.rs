//! What to do about a trouble. Each command stands between backticks, and can be pasted into a shell.

use offramp::ObjectRef;
use offramp::drain::v1::SurgeMode;
use offramp_disruption::remedies::{self, Reader, Remedy};
use offramp_disruption::{class::Basis, eligibility::Shortfall};
use offramp_kinds::capi::DRAIN_LABEL;
use offramp_kinds::kubectl::{annotate, command, describe, on_object, patch};
use offramp_kinds::marks::{self, surge};
use serde_json::{Value, json};

use super::Reporter;
use crate::snapshot::{SAFE_TO_EVICT, SAFE_VOLUMES};
use crate::{Lack, PodId, Refused, Trouble, TroubleKind};

const READER: Reader = Reader::AtWorkloadCluster;
const NEW_NODES_FIRST: &str = "Raise the MachineDeployment's spec.rollout.strategy.rollingUpdate.maxSurge and lower its \
                               maxUnavailable, so that new Nodes come first.";
const JOB_NAME: &str = "job-name";
/// These differ between the pods of one workload, or between its revisions.
const LABELS_OF_ONE_POD: [&str; 4] = [
    surge::HASH_LABEL,
    "controller-revision-hash",
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
];

impl Reporter<'_> {
    pub(super) fn remedy(&self, trouble: &Trouble) -> String {
        let pod = trouble.pod;
        let name = &self.model.pod_ref(pod);
        match trouble.kind {
            TroubleKind::Refused(Refused {
                lack: Some(lack), ..
            })
            | TroubleKind::Stranded(lack) => make_room(lack).to_owned(),
            TroubleKind::Refused(refused) => READER.offer(&self.verdict(trouble, refused).remedies),
            TroubleKind::SeveralBudgets => READER.offer(&self.overlap(pod).remedies),
            TroubleKind::WaitsForNewNode(_) => NEW_NODES_FIRST.to_owned(),
            TroubleKind::CompletedAndStays => {
                format!("Delete the pod: {}", on_object("delete", name, &[]))
            }
            TroubleKind::WebhookBroken(webhook) => format!(
                "Repair the pods of its Service, or delete the webhook if it is a leftover. This shows their selector: {}",
                describe(&self.model.snapshot.webhooks[webhook].service)
            ),
            TroubleKind::NeverCompletes => self.stop_waiting(pod),
            TroubleKind::StuckTerminating => format!(
                "Repair the controller that owns its finalizer, or else the Node's kubelet. This lists the finalizers: {}",
                on_object("get", name, &["-o", "jsonpath={.metadata.finalizers}"])
            ),
            TroubleKind::WebhookDown(_) | TroubleKind::Outage => self.keep_one_running(pod),
            TroubleKind::Lost => format!(
                "Run it under a controller. If it may be lost, say so: {}",
                annotate(name, &[&format!("{SAFE_TO_EVICT}=true")])
            ),
            TroubleKind::LosesLocalData => self.accept_local_data(pod),
            TroubleKind::RestartsJob | TroubleKind::FailsJob => self.wait_for_job(pod),
            TroubleKind::Preempted(_) => "Add a Node first.".to_owned(),
            TroubleKind::KeepsReturning => "Skip it with a MachineDrainRule.".to_owned(),
        }
    }

    /// Whether a surge would cure the trouble. If so the text says how to turn surge on, and if not it says why. The
    /// text is empty for kinds of trouble that surge never helps with.
    pub(super) fn about_surge(&self, trouble: &Trouble) -> (bool, String) {
        let (mode, shortfall) = match trouble.kind {
            TroubleKind::Refused(it) if it.refusal.surge_may_cure() => {
                let budget = self.model.budget(it.budget);
                let shortfall = Shortfall::of(budget, it.healthy);
                (
                    "when-blocked",
                    shortfall.map(|why| why.explain(budget, it.healthy)),
                )
            }
            TroubleKind::Outage | TroubleKind::WebhookDown(_) => ("always", None),
            _ => return (false, String::new()),
        };
        let pod = trouble.pod;
        let Some(owner) = self.model.owner(pod).filter(|_| trouble.has_room_to_surge) else {
            let why = self.model.check_surge(pod).err().or(shortfall);
            return (
                false,
                why.unwrap_or("one extra pod would find no Node".to_owned()),
            );
        };
        let mut steps = Vec::new();
        if self.model.deployment(pod).and_then(|terms| terms.mode) != Some(SurgeMode::Always) {
            steps.push(annotate(
                &owner.workload,
                &[&format!("{}={mode}", surge::MODE)],
            ));
        }
        if self.model.pods[pod].surge.is_none() {
            steps.push(format!(
                "drain with kubectl offramp drain, or label the Cluster {}=manage",
                marks::MODE
            ));
        }
        (true, steps.join(" and "))
    }

    fn keep_one_running(&self, pod: PodId) -> String {
        let replicas = self.replicas(pod);
        let Some(workload) = self.scalable(pod) else {
            return "Run two replicas under a budget with minAvailable: 1, or plan for the downtime.".to_owned();
        };
        let pacing = match self.model.budgets_of(pod).next() {
            Some(budget) => {
                let healthy = replicas.all.try_into().unwrap_or(i32::MAX);
                let loosen = Remedy::let_one_go(self.model.budget(budget), true, healthy);
                loosen.command().unwrap_or_default()
            }
            None => {
                let selector = format!("--selector={}", self.selector(pod));
                let budget = ObjectRef {
                    kind: "PodDisruptionBudget".to_owned(),
                    ..workload.clone()
                };
                on_object("create", &budget, &[&selector, "--max-unavailable=1"])
            }
        };
        if replicas.all > 1 {
            let repair = if replicas.healthy < replicas.all {
                "Repair the other replicas, and let"
            } else {
                "Let"
            };
            return format!("{repair} one replica leave at a time: {pacing}");
        }
        let autoscaler = self.model.snapshot.pod_autoscalers.get(workload);
        let scaling = Remedy::AddReplica(workload.clone(), autoscaler.cloned(), 2);
        let scaling = scaling.command().unwrap_or_default();
        format!(
            "Plan for the downtime. Or, if it is safe to run two copies: {scaling} and {pacing}"
        )
    }

    fn stop_waiting(&self, pod: PodId) -> String {
        if let Basis::Rule(rule) = &self.model.pods[pod].class.basis {
            let rule = ObjectRef::new("MachineDrainRule", self.rule_namespace, rule);
            return format!(
                "Narrow the rule's spec.pods to pods that complete. \
                 Or, in the management cluster, make it evict all that it selects: {}",
                patch(&rule, &json!({"spec": {"drain": {"behavior": "Drain"}}}))
            );
        }
        let removal = match self.templated(pod) {
            Some(workload) => patch(
                workload,
                &in_template(json!({"labels": {DRAIN_LABEL: null}})),
            ),
            None => on_object(
                "label",
                &self.model.pod_ref(pod),
                &[&format!("{DRAIN_LABEL}-")],
            ),
        };
        format!("Remove the label: {removal}")
    }

    fn wait_for_job(&self, pod: PodId) -> String {
        let identity = self.model.identity(pod);
        let Some(job) = identity.labels.get(JOB_NAME) else {
            return "Let it finish first.".to_owned();
        };
        let of_job = format!("{JOB_NAME}={job}");
        let label = format!("{DRAIN_LABEL}=wait-completed");
        let pods = ["label", "pods", "-n", &identity.namespace, "-l", &of_job];
        let mut commands = command(&[&pods[..], &["--overwrite", &label]].concat());
        if self.model.pods[pod].surge.is_none() {
            let expiry = patch(
                &ObjectRef::new("Job", &identity.namespace, job),
                &json!({"spec": {"ttlSecondsAfterFinished": 60}}),
            );
            commands += &format!(
                " Cluster API then waits until the finished pod is gone, so also have the Job deleted: {expiry}"
            );
        }
        format!("Let it finish first, or make the drain wait for it: {commands}")
    }

    fn accept_local_data(&self, pod: PodId) -> String {
        let trimmed = self.model.pods[pod].trimmed;
        let volumes = [&trimmed.safe_volumes[..], &trimmed.local_volumes[..]]
            .concat()
            .join(",");
        let acceptance = match self.templated(pod) {
            Some(workload) => {
                let annotation = in_template(json!({"annotations": {SAFE_VOLUMES: volumes}}));
                format!(
                    ", which restarts its pods: {}",
                    patch(workload, &annotation)
                )
            }
            None => {
                let annotation = format!("{SAFE_VOLUMES}={volumes}");
                format!(": {}", annotate(&self.model.pod_ref(pod), &[&annotation]))
            }
        };
        format!(
            "Move data that matters to a PersistentVolumeClaim. If none does, say so{acceptance}"
        )
    }

    /// The pod's workload, if it can be scaled and no operator manages it.
    fn scalable(&self, pod: PodId) -> Option<&ObjectRef> {
        let owner = self.model.owner(pod).filter(|owner| !owner.is_operator)?;
        Some(&owner.workload).filter(|workload| remedies::is_scalable(workload))
    }

    /// The pod's workload, if that replaces its pods when its template changes.
    fn templated(&self, pod: PodId) -> Option<&ObjectRef> {
        self.scalable(pod)
            .filter(|workload| matches!(workload.kind.as_str(), "Deployment" | "StatefulSet"))
    }

    /// A label selector for all the pods of this pod's workload.
    fn selector(&self, pod: PodId) -> String {
        if let Some(selector) = self
            .model
            .deployment(pod)
            .and_then(|terms| terms.selector.as_ref())
        {
            return selector.to_string();
        }
        let labels = self.model.identity(pod).labels.iter();
        let shared = labels.filter(|(key, _)| !LABELS_OF_ONE_POD.contains(&key.as_str()));
        shared
            .map(|(key, value)| format!("{key}={value}"))
            .collect::<Vec<_>>()
            .join(",")
    }
}

fn make_room(lack: Lack) -> &'static str {
    match lack {
        Lack::OpenNode => "Add a Node first.",
        Lack::Gate => "Take the gate out of the template, or see that its controller lifts it.",
        Lack::Predecessor => "Repair the StatefulSet's earlier pods, or make room for them.",
        Lack::SelectedNode => {
            "Add a Node that the pod selects, or widen its nodeSelector or node affinity."
        }
        Lack::ToleratedNode => "Add a Node without those taints, or give the pod a toleration.",
        Lack::VolumeAccess => {
            "Add a Node in the volume's zone. A local volume cannot follow, so move its data first."
        }
        Lack::Resource(_) => "Add a Node that the pod can use, or lower its requests.",
        Lack::HostPort => "Add a Node that the pod can use, or give up the host port.",
        Lack::Affinity => {
            "Make room beside those pods, or make the affinity preferred rather than required."
        }
        Lack::AntiAffinity => {
            "Add a Node that the pod can use, or make the anti-affinity preferred rather than required."
        }
        Lack::Spread => {
            "Add a Node in the same domain, or set the constraint's nodeTaintsPolicy to Honor \
             so that a cordoned Node does not count."
        }
    }
}

fn in_template(metadata: Value) -> Value {
    json!({"spec": {"template": {"metadata": metadata}}})
}
