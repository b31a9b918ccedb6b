//! A Cluster whose control plane is a real KubeadmControlPlane.
//!
//! Its reconcilers and webhooks are real, and so is the kubeconfig that it signs. kubeadm is simulated: a
//! control-plane Node gets its label, its taint and its static pods. etcd is simulated too, by
//! `tests/capi-host/etcd.go`.

use std::collections::HashSet;
use std::fs;

use futures::StreamExt;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::api::{self, Kube, merged};
use crate::process::Process;
use crate::{CLUSTER, Lab, Scene, capi, install_crd, provider_ref};

const VERSION: &str = "v1.34.3";
const ROLE: &str = "node-role.kubernetes.io/control-plane";
const STATIC_PODS: [&str; 4] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

pub struct KubeadmScene {
    provider: Process,
    _kubeadm: AbortOnDropHandle<()>,
    pub scene: Scene,
}

impl KubeadmScene {
    /// It has a lab of its own, because the provider takes every control-plane Node there for one of its own.
    /// `cluster` is laid over the Cluster's manifest.
    pub async fn start(name: &str, replicas: u32, cluster: Value) -> Self {
        let scene = Scene::empty(Lab::private(), name).await;
        let provider = start_provider(&scene).await;
        add_authority(&scene).await;
        add_kubeadm_config(&scene.workload.within("kube-system")).await;
        let kubeadm = tokio::spawn(join_nodes(scene.management.clone(), scene.workload.clone()));

        let kube = &scene.management;
        let endpoint = json!({"host": "127.0.0.1", "port": scene.link.port});
        let infrastructure = json!({
            "spec": {"controlPlaneEndpoint": endpoint},
            "status": {"initialization": {"provisioned": true}},
        });
        kube.create("LabCluster", CLUSTER, infrastructure).await;
        let control_plane = json!({
            "replicas": replicas, "version": VERSION, "machineTemplate": machine_template(&scene, "first").await,
        });
        kube.create(
            "KubeadmControlPlane",
            CLUSTER,
            json!({"spec": control_plane}),
        )
        .await;
        let spec = json!({
            "infrastructureRef": provider_ref("LabCluster", CLUSTER),
            "controlPlaneRef": provider_ref("KubeadmControlPlane", CLUSTER),
        });
        kube.create("Cluster", CLUSTER, merged(json!({"spec": spec}), &cluster))
            .await;
        Self {
            provider,
            _kubeadm: AbortOnDropHandle::new(kubeadm),
            scene,
        }
    }

    /// Changes the template, which makes the provider replace every Machine.
    pub async fn roll(&self) {
        let template = machine_template(&self.scene, "second").await;
        let change = json!({"spec": {"machineTemplate": template}});
        let kube = &self.scene.management;
        kube.patch("KubeadmControlPlane", CLUSTER, change).await;
    }
}

impl Drop for KubeadmScene {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the kubeadm provider\n{}", self.provider.log_tail(8));
        }
    }
}

/// Pod fields for a pod that may run on the control plane.
pub fn tolerating_control_plane() -> Value {
    json!({"spec": {"tolerations": [{"key": ROLE, "operator": "Exists"}]}})
}

async fn start_provider(scene: &Scene) -> Process {
    let providers = [
        ("controlplane", "kubeadmcontrolplane"),
        ("bootstrap", "kubeadmconfig"),
    ];
    let config = |provider: &str| capi::manifests().join(provider).join("kubeadm/config");
    let mut crds = Vec::new();
    for (provider, _) in providers {
        crds.extend(api::manifests(&config(provider).join("crd/bases")));
    }
    for crd in &mut crds {
        crd["metadata"]["labels"] = json!({"cluster.x-k8s.io/v1beta2": "v1beta2"});
    }
    join_all(crds.iter().map(|crd| install_crd(&scene.management, crd))).await;

    let management = &scene.lab.management;
    let (process, port) = capi::start_part_with_webhooks(management, "kubeadm").await;
    for (provider, kind) in providers {
        capi::register_webhooks(management, provider, &config(provider), &[kind], port).await;
    }
    process
}

async fn machine_template(scene: &Scene, name: &str) -> Value {
    let template = json!({"spec": {"template": {"spec": {}}}});
    let kube = &scene.management;
    kube.create("LabMachineTemplate", name, template).await;
    json!({"spec": {"infrastructureRef": provider_ref("LabMachineTemplate", name)}})
}

/// With the workload API server's own authority, the provider signs a kubeconfig that works.
async fn add_authority(scene: &Scene) {
    let workload = &scene.lab.workload;
    let key = fs::read_to_string(workload.folder().join("ca.key")).unwrap();
    let secret = json!({
        "metadata": {"labels": {"cluster.x-k8s.io/cluster-name": CLUSTER}},
        "stringData": {"tls.crt": workload.certificate(), "tls.key": key},
    });
    let name = format!("{CLUSTER}-ca");
    scene.management.create("Secret", &name, secret).await;
}

async fn add_kubeadm_config(kube_system: &Kube) {
    let configuration = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "kubernetesVersion": VERSION,
    });
    let data = json!({"data": {"ClusterConfiguration": configuration.to_string()}});
    kube_system
        .create("ConfigMap", "kubeadm-config", data)
        .await;
}

async fn join_nodes(management: Kube, workload: Kube) {
    let mut joined = HashSet::new();
    let mut machines = std::pin::pin!(management.watch("Machine"));
    while let Some((machine, _)) = machines.next().await {
        let is_member =
            machine["metadata"]["labels"][offramp_kinds::capi::CONTROL_PLANE_LABEL].is_string();
        let Some(node) = machine["status"]["nodeRef"]["name"].as_str() else {
            continue;
        };
        if !is_member || !joined.insert(node.to_owned()) {
            continue;
        }
        // Without this, the provider would port-forward to the Node's API server to read its certificate.
        let config = machine["spec"]["bootstrap"]["configRef"]["name"]
            .as_str()
            .unwrap();
        let expiry = "machine.cluster.x-k8s.io/certificates-expiry";
        management
            .annotate("KubeadmConfig", config, expiry, "2999-01-01T00:00:00Z")
            .await;
        join_node(&workload, node).await;
    }
}

async fn join_node(workload: &Kube, node: &str) {
    let taints = json!([{"key": ROLE, "effect": "NoSchedule"}]);
    let role = json!({"metadata": {"labels": {ROLE: ""}}, "spec": {"taints": taints}});
    workload.patch("Node", node, role).await;
    for component in STATIC_PODS {
        let pod = json!({
            "metadata": {
                "labels": {"tier": "control-plane", "component": component},
                "annotations": {"kubernetes.io/config.mirror": "static"},
            },
            "spec": {
                "nodeName": node, "containers": [{"name": "app", "image": "app"}],
                "tolerations": [{"operator": "Exists", "effect": "NoExecute"}],
            },
        });
        let name = format!("{component}-{node}");
        workload
            .within("kube-system")
            .create("Pod", &name, pod)
            .await;
    }
}
