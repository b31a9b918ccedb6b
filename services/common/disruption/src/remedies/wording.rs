//! A remedy as text: its advice, its risk, and commands that can be pasted into a shell.

use offramp::{ObjectRef, text};
use offramp_kinds::capi::{API_VERSION, DRAIN_LABEL};
use offramp_kinds::kubectl::{self, annotate, command, describe, on_object};
use offramp_kinds::marks::surge;
use serde_json::{Value, json};

use super::{
    Limit, Loosening, Pacing, PreStop, Remedy, Risk, SAFE_TO_EVICT, SAFE_VOLUMES, Scaling,
};
use crate::selector;

/// The cluster that the reader of a remedy is looking at.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    AtWorkloadCluster,
    AtManagementCluster,
}

impl Reader {
    /// Joins advice and a command for the workload cluster, and says where to run it if the reader is elsewhere.
    pub fn advise(self, advice: &str, command: &str) -> String {
        match self {
            Self::AtWorkloadCluster => format!("{advice}: {command}"),
            Self::AtManagementCluster => format!("{advice}, in the workload cluster: {command}"),
        }
    }

    /// Remedies of which any one will do, in their order. All the commands of one are to be run.
    pub fn offer(self, remedies: &[Remedy]) -> String {
        let text = |remedy: &Remedy| {
            let advice = remedy.advice() + &remedy.risk().clause();
            let commands = remedy.commands().join(" and ");
            match remedy {
                _ if commands.is_empty() => format!("{advice}."),
                Remedy::Surge(switch) if switch.kind == "Machine" => {
                    format!("{advice}: {commands}")
                }
                Remedy::SkipByRule(..) | Remedy::EvictByRule(_) => {
                    format!("{advice}, in the management cluster: {commands}")
                }
                _ => self.advise(&advice, &commands),
            }
        };
        remedies
            .iter()
            .map(text)
            .collect::<Vec<_>>()
            .join(text::ALTERNATIVE)
    }
}

impl Risk {
    fn clause(self) -> String {
        let clause = match self {
            Self::Nothing => return String::new(),
            Self::ExtraPod => "runs one extra pod for a moment",
            Self::OnePodDown => "lets one pod at a time go down",
            Self::DownTo(fewest) => &format!("lets its pods go down to {fewest} Ready"),
            Self::StaysDown(fewest) => {
                &format!("lets its pods go down to {fewest} Ready until new ones can run")
            }
            Self::Unguarded => "lets pods go down that only the others guard",
            Self::Restart => "restarts its pods, and may take it down meanwhile",
            Self::EndsWithNode => "leaves them to go down with the Node",
            Self::Unchecked => "gives up all that is checked or added there until you undo it",
            Self::LostWork => "takes down what has not finished",
        };
        format!(", which {clause}")
    }
}

impl Remedy {
    fn advice(&self) -> String {
        let named = |object: &ObjectRef| text::escape_backticks(&object.to_string());
        let advice = match self {
            Self::Surge(_) => "Start a replacement first",
            Self::AddReplica(it) => &format!(
                "Add a replica to {}, for {} in all",
                named(&it.workload),
                it.replicas
            ),
            Self::AskForReplica(owner) if owner.kind == "ReplicaSet" => &format!(
                "If one more copy may run, add a replica through whatever owns {}",
                named(owner)
            ),
            Self::AskForReplica(owner) => &format!(
                "If one more copy may run, add a replica to {}",
                named(owner)
            ),
            Self::Loosen(Loosening { limit: None, .. }) => {
                "The pod is down already, so let the budget evict it"
            }
            Self::Loosen(_) => "Loosen the budget",
            Self::DeleteBudgets(_, None) => {
                "Change their selectors so that they do not overlap, or keep only the widest"
            }
            Self::DeleteBudgets(_, Some(loosening)) => &format!(
                "Even alone the widest would refuse, so loosen it{}. Keep only that one",
                loosening.risk().clause()
            ),
            Self::Pace(Some(_), _) => {
                "If it is safe to run two copies, add a replica and let one leave at a time"
            }
            Self::Pace(None, _) => "Let one replica leave at a time",
            Self::PlanForDowntime => "Plan for the downtime",
            Self::RepairPod(_) => "Repair those pods. To see what is wrong",
            Self::RepairReplicas => "Repair the other replicas",
            Self::LiftGate => {
                "See that the gate's controller lifts it, or take the gate out of the template"
            }
            Self::FreeStuckPod(_) => {
                "Repair the controller that owns its finalizer, or else the Node's kubelet. To list the finalizers"
            }
            Self::MakeRoom => {
                "Add a Node that the pod can use, or relax the request or rule that keeps it off the others"
            }
            Self::NewNodesFirst => {
                "Raise the MachineDeployment's spec.rollout.strategy.rollingUpdate.maxSurge and lower its \
                 maxUnavailable, so that new Nodes come first"
            }
            Self::FindMissingPods(_) => {
                "Find out why they are not created, or why they are stuck on a dead Node"
            }
            Self::AdmitPods => {
                "Change or restore what the message names, so that the API server admits the pod"
            }
            Self::FailOpen(webhook) => &format!(
                "Let requests pass unchecked whenever the webhook {} does not answer",
                text::escape_backticks(&webhook.name)
            ),
            Self::RepairWebhook(Some(_)) => {
                "Restore its Service, or repair the pods behind it. To see the Service"
            }
            Self::RepairWebhook(None) => "Repair the server at its URL",
            Self::FindWebhook(name) => &format!(
                "Repair the webhook {}, or set its failurePolicy to Ignore. To find its configuration",
                text::escape_backticks(name)
            ),
            Self::Exempt(exemption) => &exemption.advice(),
            Self::LiftPodSecurity(_) => "Turn Pod Security off for the whole namespace",
            Self::RaiseQuota(..) => "Raise the quota, so that it has room for the replacements",
            Self::SatisfyAdmission => {
                "Change or restore what the message names. If that is a template, its pods restart"
            }
            Self::Inspect(_) => "Find out what it does with them",
            Self::AskOperator(operated) => &format!(
                "Read the status of {} and its operator's log. Overriding this budget can lose data",
                named(operated)
            ),
            Self::SkipByRule(..) => {
                "Skip its pods with a MachineDrainRule for all Clusters of the namespace"
            }
            Self::SkipPods(..) => "Label the pods that run now to be skipped",
            Self::SkipByTemplate(_) => "Label the workload's template to be skipped",
            Self::HonourCordon => {
                "Remove its nodeName or its toleration of node.kubernetes.io/unschedulable"
            }
            Self::EvictByRule(_) => {
                "Narrow the rule's spec.pods to pods that complete, or make it evict all that it selects"
            }
            Self::RemoveDrainLabel(object) if object.kind == "Pod" => "Remove the label",
            Self::RemoveDrainLabel(_) => "Remove the label from the workload",
            Self::DeletePod(_) | Self::DeleteFinishedPod(_) => "Delete the pod",
            Self::AwaitJob(_, false) => "Make the drain wait for it",
            Self::AwaitJob(_, true) => {
                "Make the drain wait for it. Cluster API waits until the finished pod is gone, so also have the Job deleted"
            }
            Self::RunUnderController => "Run it under a controller",
            Self::AcceptLoss(_) => "If it may be lost, say so",
            Self::MoveData => "Move data that matters to a PersistentVolumeClaim",
            Self::AcceptDataLoss(..) => "If the data may be lost, say so",
            Self::AddPreStop(..) => "Unless the server waits by itself, add a preStop sleep",
            Self::AskForPreStop => {
                "Unless the server waits by itself, give it a preStop sleep of a few seconds"
            }
            Self::WaitForCompletion => "Wait for it to finish",
            Self::WaitForOperator => {
                "Wait. An operator acts on the cordon or on the eviction request, if it has a healthy replica to hand \
                 over to. Overriding this budget can lose data"
            }
            Self::WaitForController => "If this lasts, check kube-controller-manager",
            Self::WaitForReplacement => "Wait for a replacement to become Ready",
        };
        advice.to_owned()
    }

    pub fn commands(&self) -> Vec<String> {
        let label_pods = |namespace: &str, selector: &str, value| {
            command(&[
                "label",
                "pods",
                "-n",
                namespace,
                "-l",
                selector,
                "--overwrite",
                &format!("{DRAIN_LABEL}={value}"),
            ])
        };
        let only = match self {
            Self::DeleteBudgets(budgets, loosening) => {
                let deletion = kubectl::on_objects("delete", budgets, &[]);
                return loosening
                    .iter()
                    .map(Loosening::command)
                    .chain([deletion])
                    .collect();
            }
            Self::Pace(scaling, pacing) => {
                return scaling
                    .iter()
                    .map(Scaling::command)
                    .chain([pacing.command()])
                    .collect();
            }
            Self::AwaitJob(job, expires) => {
                let label = label_pods(
                    &job.namespace,
                    &format!("job-name={}", job.name),
                    "wait-completed",
                );
                let expiry =
                    expires.then(|| patch_spec(job, json!({"ttlSecondsAfterFinished": 60})));
                return [label].into_iter().chain(expiry).collect();
            }
            Self::Surge(switch) => annotate(switch, &[&format!("{}=when-blocked", surge::MODE)]),
            Self::AddReplica(scaling) => scaling.command(),
            Self::Loosen(loosening) => loosening.command(),
            Self::RepairPod(object) | Self::Inspect(object) | Self::RepairWebhook(Some(object)) => {
                describe(object)
            }
            Self::FailOpen(webhook) => return webhook.commands_to_fail_open(),
            Self::FindWebhook(_) => {
                let kinds = "validatingwebhookconfigurations,mutatingwebhookconfigurations";
                let columns =
                    "custom-columns=KIND:.kind,NAME:.metadata.name,WEBHOOKS:.webhooks[*].name";
                command(&["get", kinds, "-o", columns])
            }
            Self::Exempt(exemption) => return exemption.commands(),
            Self::LiftPodSecurity(name) => {
                let label = "pod-security.kubernetes.io/enforce=privileged";
                on_object(
                    "label",
                    &ObjectRef::named("Namespace", name),
                    &["--overwrite", label],
                )
            }
            Self::RaiseQuota(quota, limits) => {
                let hard = limits
                    .iter()
                    .map(|(name, thousandths)| match thousandths % 1000 {
                        0 => (name, (thousandths / 1000).to_string()),
                        _ => (name, format!("{thousandths}m")),
                    });
                patch_spec(quota, json!({"hard": Value::from_iter(hard)}))
            }
            Self::FreeStuckPod(pod) => {
                on_object("get", pod, &["-o", "jsonpath={.metadata.finalizers}"])
            }
            Self::FindMissingPods(namespace) => command(&[
                "get",
                "events",
                "-n",
                namespace,
                "--field-selector=type=Warning",
            ]),
            Self::SkipByRule(rule, namespace, labels) => kubectl::apply(&json!({
                "apiVersion": API_VERSION, "kind": rule.kind, "metadata": {"name": rule.name, "namespace": rule.namespace},
                "spec": {"drain": {"behavior": "Skip"}, "pods": [{
                    "selector": {"matchLabels": labels},
                    "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
                }]},
            })),
            Self::SkipPods(namespace, labels) => {
                label_pods(namespace, &selector::text_of(labels), "skip")
            }
            Self::SkipByTemplate(workload) => {
                patch_template(workload, json!({"labels": {DRAIN_LABEL: "skip"}}))
            }
            Self::EvictByRule(rule) => patch_spec(rule, json!({"drain": {"behavior": "Drain"}})),
            Self::RemoveDrainLabel(pod) if pod.kind == "Pod" => {
                on_object("label", pod, &[&format!("{DRAIN_LABEL}-")])
            }
            Self::RemoveDrainLabel(workload) => {
                patch_template(workload, json!({"labels": {DRAIN_LABEL: null}}))
            }
            Self::DeletePod(pod) | Self::DeleteFinishedPod(pod) => on_object("delete", pod, &[]),
            Self::AcceptLoss(pod) => annotate(pod, &[&format!("{SAFE_TO_EVICT}=true")]),
            Self::AcceptDataLoss(pod, volumes) if pod.kind == "Pod" => {
                annotate(pod, &[&format!("{SAFE_VOLUMES}={}", volumes.join(","))])
            }
            Self::AcceptDataLoss(workload, volumes) => patch_template(
                workload,
                json!({"annotations": {SAFE_VOLUMES: volumes.join(",")}}),
            ),
            Self::AddPreStop(PreStop {
                workload,
                containers,
                sleep,
                grace,
            }) => {
                let seconds = u64::from(*sleep);
                let hooked = |name| json!({"name": name, "lifecycle": {"preStop": {"sleep": {"seconds": seconds}}}});
                let mut pod = json!({"containers": Vec::from_iter(containers.iter().map(hooked))});
                // The sleep counts against the grace period, and may not be longer.
                if *grace < 2 * seconds {
                    pod["terminationGracePeriodSeconds"] = json!(grace + seconds);
                }
                kubectl::strategic_patch(workload, &json!({"spec": {"template": {"spec": pod}}}))
            }
            Self::AskForReplica(_)
            | Self::AskForPreStop
            | Self::SatisfyAdmission
            | Self::RepairWebhook(None)
            | Self::PlanForDowntime
            | Self::RepairReplicas
            | Self::LiftGate
            | Self::AdmitPods
            | Self::MakeRoom
            | Self::NewNodesFirst
            | Self::AskOperator(_)
            | Self::HonourCordon
            | Self::RunUnderController
            | Self::MoveData
            | Self::WaitForCompletion
            | Self::WaitForOperator
            | Self::WaitForController
            | Self::WaitForReplacement => return Vec::new(),
        };
        vec![only]
    }
}

impl Scaling {
    fn command(&self) -> String {
        let replicas = self.replicas;
        match &self.autoscaler {
            None => on_object(
                "scale",
                &self.workload,
                &[&format!("--replicas={replicas}")],
            ),
            Some(it) => patch_spec(
                &it.object,
                json!({"minReplicas": replicas, "maxReplicas": it.max_replicas.max(replicas)}),
            ),
        }
    }
}

impl Loosening {
    fn command(&self) -> String {
        let mut spec = self.limit.map_or(json!({}), Limit::spec);
        if self.evicts_unhealthy {
            spec["unhealthyPodEvictionPolicy"] = json!("AlwaysAllow");
        }
        patch_spec(&self.budget, spec)
    }
}

impl Limit {
    fn spec(self) -> Value {
        match self {
            Self::OneUnavailable => json!({"maxUnavailable": 1, "minAvailable": null}),
            Self::MinAvailable(fewest) => json!({"maxUnavailable": null, "minAvailable": fewest}),
        }
    }
}

impl Pacing {
    fn command(&self) -> String {
        match self {
            Self::Tighten(budget) => patch_spec(budget, Limit::OneUnavailable.spec()),
            Self::Create(budget, selector) => on_object(
                "create",
                budget,
                &[&format!("--selector={selector}"), "--max-unavailable=1"],
            ),
        }
    }
}

fn patch_spec(object: &ObjectRef, spec: Value) -> String {
    kubectl::patch(object, &json!({"spec": spec}))
}

fn patch_template(workload: &ObjectRef, metadata: Value) -> String {
    patch_spec(workload, json!({"template": {"metadata": metadata}}))
}
