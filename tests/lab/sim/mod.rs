//! The parts that are not real: kubelets, a CSI attacher and an infrastructure provider.
//! Tests steer them with these annotations.

mod attacher;
mod kubelet;
pub(crate) mod provider;
mod reboots;

use std::time::Duration;

use serde_json::Value;

use crate::api::Kube;

/// On a Node: its kubelet has stopped.
pub const POWERED_OFF: &str = "lab/powered-off";
/// On a Node: it reboots now, which takes this many milliseconds.
pub const REBOOT_MS: &str = "lab/reboot-ms";
/// On a pod: milliseconds from binding to Ready, and from deletion to exit.
pub const START_MS: &str = "lab/start-ms";
pub const STOP_MS: &str = "lab/stop-ms";
/// On a pod: it crashes, or it runs to its end.
pub const CRASHING: &str = "lab/crashing";
pub const FINISHED: &str = "lab/finished";
/// On a PersistentVolume: milliseconds that a detach takes.
pub const DETACH_MS: &str = "lab/detach-ms";
/// On a pod, a PersistentVolume or a LabMachine: its stop, detach or deletion does not end.
pub const HOLD: &str = "lab/hold";
/// On a LabMachine: its instance never finishes provisioning.
pub const PROVISIONING: &str = "lab/provisioning";
/// On a LabMachine: milliseconds that it takes to boot. Of a list with commas, a scene's instances take one each in turn.
pub const BOOT_MS: &str = "lab/boot-ms";
/// On a LabMachine: milliseconds that it takes to terminate, and how many pods its Node holds.
pub const TERMINATE_MS: &str = "lab/terminate-ms";
pub const MAX_PODS: &str = "lab/max-pods";

pub const DRIVER: &str = "csi.lab.test";
const FINALIZER: &str = "lab.test/simulator";

pub(crate) fn start_workload(kube: Kube) {
    tokio::spawn(kubelet::run(kube.clone()));
    tokio::spawn(reboots::run(kube.clone()));
    tokio::spawn(attacher::run(kube));
}

fn is_marked(object: &Value, annotation: &str) -> bool {
    !object["metadata"]["annotations"][annotation].is_null()
}

fn delay(object: &Value, annotation: &str, default_ms: u64) -> Duration {
    Duration::from_millis(
        object["metadata"]["annotations"][annotation]
            .as_str()
            .map_or(default_ms, |ms| ms.parse().unwrap()),
    )
}

fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object
        .pointer(pointer)
        .and_then(Value::as_str)
        .unwrap_or_default()
}

fn now() -> String {
    jiff::Timestamp::now().strftime("%FT%TZ").to_string()
}

/// A Node as its kubelet registers it. A scene's pods select its Nodes by the label `scene`.
pub fn node(scene: &str, name: &str, provider_id: &str, zone: &str) -> Value {
    let capacity = serde_json::json!({"cpu": "8", "memory": "32Gi", "pods": "250"});
    serde_json::json!({
        "metadata": {
            "labels": {"scene": scene, "kubernetes.io/hostname": name, "topology.kubernetes.io/zone": zone},
            "annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
        },
        "spec": {"providerID": provider_id},
        "status": {"capacity": capacity, "allocatable": capacity, "conditions": kubelet::healthy_conditions()},
    })
}
