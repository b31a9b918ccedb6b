//! Kubelets for every Node that is powered on: heartbeats, pods starting and stopping, volumes in use.
//!
//! No container runs. One task watches all Nodes and pods, works out each pod's next `Step`, and after a delay writes
//! what a real kubelet would report. A step whose write fails is tried again at the next heartbeat.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use kube::api::{DeleteParams, Preconditions};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    CRASHING, DRIVER, FINISHED, POWERED_OFF, START_MS, STOP_MS, delay, is_marked, now, text,
};
use crate::api::{Kube, condition, is_deleting, items, name};

const HEARTBEAT: Duration = Duration::from_secs(3);
const DEFAULT_DELAY_MS: u64 = 200;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Start,
    Crash,
    Finish,
    Stop,
}

#[derive(Default)]
struct State {
    nodes: HashMap<String, Value>,
    /// By UID.
    pods: HashMap<String, Value>,
    /// The steps that have been scheduled, by pod UID, so that none is scheduled twice.
    under_way: HashSet<(String, Step)>,
}

#[derive(Clone)]
struct Kubelets {
    kube: Kube,
    state: Arc<Mutex<State>>,
}

pub(super) async fn run(kube: Kube) {
    let mut nodes = std::pin::pin!(kube.watch("Node"));
    let mut pods = std::pin::pin!(kube.watch("Pod"));
    let kubelets = Kubelets {
        kube,
        state: Arc::default(),
    };
    let mut heartbeat = tokio::time::interval(HEARTBEAT);
    loop {
        tokio::select! {
            Some((node, exists)) = nodes.next() => kubelets.node_changed(node, exists),
            Some((pod, exists)) = pods.next() => kubelets.pod_changed(pod, exists).await,
            _ = heartbeat.tick() => kubelets.beat(),
        }
    }
}

pub(super) fn healthy_conditions() -> Value {
    let condition = |type_, status| {
        json!({
            "type": type_,
            "status": status,
            "reason": "Lab",
            "lastHeartbeatTime": now(),
            "lastTransitionTime": now(),
        })
    };
    json!([
        condition("Ready", "True"),
        condition("MemoryPressure", "False"),
        condition("DiskPressure", "False"),
        condition("PIDPressure", "False")
    ])
}

/// A pod IP, made from the pod's UID. An EndpointSlice lists only pods that have one. Nothing connects to it, and
/// 198.18.0.0/15 is reserved for benchmarks.
fn address(uid: &str) -> String {
    let byte = |at: usize| u8::from_str_radix(&uid[at..at + 2], 16).unwrap();
    format!("198.18.{}.{}", byte(0), byte(2))
}

/// The pod's volumes, as a Node's status names them. The lab calls each volume `<namespace>-<claim>`, so no claim has
/// to be read.
fn volumes(pod: &Value) -> Vec<String> {
    let claims = items(&pod["spec"]["volumes"])
        .iter()
        .filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str());
    claims
        .map(|claim| {
            format!(
                "kubernetes.io/csi/{DRIVER}^{}-{claim}",
                text(pod, "/metadata/namespace")
            )
        })
        .collect()
}

impl State {
    fn running_node(&self, name: &str) -> Option<&Value> {
        self.nodes
            .get(name)
            .filter(|node| !is_marked(node, POWERED_OFF))
    }

    fn next_step(&self, pod: &Value) -> Option<Step> {
        let node = self.running_node(text(pod, "/spec/nodeName"))?;
        let phase = text(pod, "/status/phase");
        let ready = condition(pod, "Ready")["status"] == "True";
        let attached = |volume: &String| {
            items(&node["status"]["volumesAttached"])
                .iter()
                .any(|entry| entry["name"] == *volume)
        };
        if is_deleting(pod) {
            let has_grace = pod["metadata"]["deletionGracePeriodSeconds"] != 0;
            (has_grace && !is_marked(pod, super::HOLD)).then_some(Step::Stop)
        } else if matches!(phase, "Succeeded" | "Failed") {
            None
        } else if is_marked(pod, FINISHED) {
            Some(Step::Finish)
        } else if is_marked(pod, CRASHING) {
            (ready || phase != "Running").then_some(Step::Crash)
        } else {
            (!ready && volumes(pod).iter().all(attached)).then_some(Step::Start)
        }
    }
}

impl Kubelets {
    fn node_changed(&self, node: Value, exists: bool) {
        let name = name(&node).to_owned();
        let mut state = self.state.lock();
        let known = state.nodes.remove(&name).is_some();
        if exists {
            state.nodes.insert(name.clone(), node);
        }
        let pods: Vec<_> = state
            .pods
            .values()
            .filter(|pod| pod["spec"]["nodeName"] == name)
            .cloned()
            .collect();
        drop(state);
        pods.iter().for_each(|pod| self.advance(pod));
        if exists && !known {
            tokio::spawn(self.clone().renew(name));
        }
    }

    async fn pod_changed(&self, pod: Value, exists: bool) {
        let uid = text(&pod, "/metadata/uid").to_owned();
        if exists {
            self.state.lock().pods.insert(uid, pod.clone());
            self.advance(&pod);
        } else {
            self.state.lock().pods.remove(&uid);
        }
        if !volumes(&pod).is_empty() {
            self.report_volumes(text(&pod, "/spec/nodeName")).await;
        }
    }

    async fn report_volumes(&self, node: &str) {
        let in_use: BTreeSet<String> = {
            let state = self.state.lock();
            if state.running_node(node).is_none() {
                return;
            }
            state
                .pods
                .values()
                .filter(|pod| {
                    pod["spec"]["nodeName"] == node
                        && !matches!(text(pod, "/status/phase"), "Succeeded" | "Failed")
                })
                .flat_map(volumes)
                .collect()
        };
        let _ = self
            .kube
            .try_patch_status("Node", node, json!({"status": {"volumesInUse": in_use}}))
            .await;
    }

    /// Renews every Node's Lease. It also schedules each step that is still due, such as one whose write failed while
    /// the API server was away.
    fn beat(&self) {
        let state = self.state.lock();
        let nodes: Vec<_> = state.nodes.keys().cloned().collect();
        let pods: Vec<_> = state
            .pods
            .values()
            .filter(|pod| state.next_step(pod).is_some())
            .cloned()
            .collect();
        drop(state);
        for node in nodes {
            tokio::spawn(self.clone().renew(node));
        }
        pods.iter().for_each(|pod| self.advance(pod));
    }

    async fn renew(self, node: String) {
        let Some(ready) = self
            .state
            .lock()
            .running_node(&node)
            .map(|node| condition(node, "Ready")["status"] == "True")
        else {
            return;
        };
        let renewed = format!("{:.6}", jiff::Timestamp::now());
        let leases = self.kube.within("kube-node-lease");
        let lease = json!({"spec": {"holderIdentity": node, "renewTime": renewed}});
        if leases
            .try_patch("Lease", &node, lease.clone())
            .await
            .is_err()
        {
            let _ = leases.try_create("Lease", &node, lease).await;
        }
        if !ready {
            let _ = self
                .kube
                .try_patch_status(
                    "Node",
                    &node,
                    json!({"status": {"conditions": healthy_conditions()}}),
                )
                .await;
        }
    }

    /// Schedules the pod's next step, if it has one. The pod may change during the delay, so the step is taken only if
    /// it is still the next one by then.
    fn advance(&self, pod: &Value) {
        let uid = text(pod, "/metadata/uid").to_owned();
        let mut state = self.state.lock();
        let Some(step) = state.next_step(pod) else {
            return;
        };
        let is_new = state.under_way.insert((uid.clone(), step));
        if !is_new {
            return;
        }
        let pause = match step {
            Step::Start => delay(pod, START_MS, DEFAULT_DELAY_MS),
            Step::Stop => {
                let grace = Duration::from_secs(
                    pod["metadata"]["deletionGracePeriodSeconds"]
                        .as_u64()
                        .unwrap_or(0),
                );
                delay(pod, STOP_MS, DEFAULT_DELAY_MS).min(grace)
            }
            Step::Crash | Step::Finish => Duration::ZERO,
        };
        let kubelets = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(pause).await;
            let still_due = |state: &State| {
                state
                    .pods
                    .get(&uid)
                    .filter(|pod| state.next_step(pod) == Some(step))
                    .cloned()
            };
            let pod = still_due(&kubelets.state.lock());
            if let Some(pod) = pod {
                let _ = kubelets.take(step, &pod).await;
            }
            kubelets.state.lock().under_way.remove(&(uid, step));
        });
    }

    async fn take(&self, step: Step, pod: &Value) -> kube::Result<()> {
        let kube = self.kube.within(text(pod, "/metadata/namespace"));
        let uid = text(pod, "/metadata/uid");
        let report = async |phase: &str, ready: &str, restarts: u32| {
            let container = json!({
                "name": "app",
                "image": "app",
                "imageID": "",
                "ready": ready == "True",
                "restartCount": restarts,
            });
            let status = json!({
                "phase": phase, "containerStatuses": [container], "podIP": address(uid), "podIPs": [{"ip": address(uid)}],
                "startTime": pod["status"]["startTime"].as_str().map_or_else(now, str::to_owned),
                "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": now()}],
            });
            kube.try_patch_status(
                "Pod",
                name(pod),
                json!({"metadata": {"uid": uid}, "status": status}),
            )
            .await
        };
        match step {
            Step::Start => report("Running", "True", 0).await,
            Step::Crash => report("Running", "False", 3).await,
            Step::Finish => report("Succeeded", "False", 0).await,
            Step::Stop => {
                // A real kubelet always reports a final phase. Only a pod with a finalizer stays long enough to show
                // it, so the write is skipped for the others. A task that is stopped halfway has failed.
                if !items(&pod["metadata"]["finalizers"]).is_empty() {
                    let is_cut_short = pod["spec"]["restartPolicy"] != "Always"
                        && pod["status"]["phase"] != "Succeeded";
                    report(
                        if is_cut_short { "Failed" } else { "Succeeded" },
                        "False",
                        0,
                    )
                    .await?;
                }
                let that_pod = Preconditions {
                    uid: Some(uid.to_owned()),
                    resource_version: None,
                };
                kube.api("Pod")
                    .delete(
                        name(pod),
                        &DeleteParams::default()
                            .grace_period(0)
                            .preconditions(that_pod),
                    )
                    .await
                    .map(drop)
            }
        }
    }
}
