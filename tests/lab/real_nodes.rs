//! Real kubelets, containerd and cluster DNS for the management cluster, so that the chart runs as Pods.
//!
//! This works only inside the namespaces of `tests/pods/isolate`, which put the addresses below on the loopback
//! device. A relay stands in for the Service `kubernetes`, and offramp's own are headless, so kube-proxy runs only on
//! request. Memory limits and NetworkPolicies are not enforced.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use serde_json::{Value, json};

use crate::api::condition;
use crate::audit::Detail;
use crate::control_plane::{ControlPlane, Role};
use crate::jaeger::Jaeger;
use crate::process::{self, Process, free_port};
use crate::relay::Relay;
use crate::{Lab, tools};

/// The Service `kubernetes`. It is also every Node's address.
pub(crate) const API_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
/// Where Pods reach the rest of the lab. kube-proxy drops what is sent to a free address of the Service range.
pub(crate) const LAB_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 1, 0, 2);
const DNS_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 1, 0, 10);

/// The repository that `make test-pods` builds the artefacts for. Nothing is ever pulled from it.
pub const REPOSITORY: &str = "lab.test/offramp";
pub const LAB_IMAGE: &str = "lab.test/lab:latest";

/// The first file of `make test-pods` whose name starts and ends like this.
pub fn artefact(start: &str, end: &str) -> PathBuf {
    let folder = env::var_os("OFFRAMP_ARTEFACTS").expect("run `make test-pods`");
    let mut files = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let found = files.find(|file| {
        let name = file.file_name().unwrap().to_string_lossy();
        name.starts_with(start) && name.ends_with(end)
    });
    found.unwrap_or_else(|| panic!("there is no {start}*{end}: run `make test-pods`"))
}

pub struct PodLab {
    nodes: Vec<(String, Process)>,
    _dns: Process,
    proxy: Option<Process>,
    relays: Vec<Relay>,
    pub jaeger: Jaeger,
    /// Where Pods send their spans.
    pub otlp_endpoint: String,
    pub lab: Arc<Lab>,
}

impl PodLab {
    pub async fn start() -> Self {
        assert!(
            env::var_os("OFFRAMP_ISOLATED").is_some(),
            "real kubelets would change this machine: run `make test-pods`"
        );
        let lab = Lab::new(Role::ManagementWithPods, Detail::Requests);
        let jaeger = Jaeger::start(lab.folder()).await;
        let api = Relay::at((API_ADDRESS, 443), lab.management.port).await;
        let otlp = Relay::at((LAB_ADDRESS, 0), jaeger.otlp_port).await;
        Self {
            nodes: Vec::new(),
            proxy: None,
            _dns: start_dns(&lab.management),
            otlp_endpoint: format!("http://{LAB_ADDRESS}:{}", otlp.port),
            relays: vec![api, otlp],
            jaeger,
            lab,
        }
    }

    /// An admin's kubeconfig that works in a Pod, and outside one too.
    pub async fn kubeconfig_for_pods(&mut self, side: &str) -> String {
        let plane = match side {
            "management" => &self.lab.management,
            _ => &self.lab.workload,
        };
        let relay = Relay::at((LAB_ADDRESS, 0), plane.port).await;
        let on_loopback =
            plane.kubeconfig(relay.port, crate::control_plane::ADMIN_TOKEN, "default");
        self.relays.push(relay);
        on_loopback.replace("127.0.0.1", &LAB_ADDRESS.to_string())
    }

    /// A Ready Node of the management cluster, with the providerID `lab://<name>`.
    pub async fn add_node(&mut self, name: &str, taints: Value) {
        let home = self.lab.folder().join(name);
        fs::create_dir_all(home.join("cni")).unwrap();
        let files = [
            (
                "cni/lab.conflist",
                pod_network(&home, self.nodes.len()).to_string(),
            ),
            ("containerd.toml", containerd_config(&home)),
            (
                "kubelet.json",
                kubelet_config(&home, name, taints).to_string(),
            ),
        ];
        for (file, content) in files {
            fs::write(home.join(file), content).unwrap();
        }

        // With a PID namespace of its own, the Node's containers end with it.
        let mut node = process::command("/usr/bin/unshare");
        node.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
            .arg(tools::repository().join("tests/pods/node"))
            .current_dir(&home)
            .env(
                "PATH",
                format!("{}/bin:/usr/sbin:/usr/bin", tools::folder().display()),
            )
            .env(
                "OFFRAMP_ARTEFACTS",
                env::var_os("OFFRAMP_ARTEFACTS").unwrap(),
            )
            .env("LAB_IMAGE", artefact("lab", ".oci.tar"))
            .arg(format!("--hostname-override={name}"))
            .arg(format!("--node-ip={API_ADDRESS}"))
            .arg("--kubeconfig")
            .arg(self.lab.management.folder().join("lab.kubeconfig"));
        let process = Process::start(node, home.join("node.log"));
        self.nodes.push((name.to_owned(), process));

        let kube = self.lab.management.connect("").await;
        let is_ready = |node: &Value| condition(node, "Ready")["status"] == "True";
        kube.until("Node", name, "is Ready", is_ready).await;
    }

    /// The Nodes share one network namespace, so one kube-proxy serves them all, and the test's own clients too.
    pub async fn start_proxy(&mut self, node: &str) {
        // From here on the Service `kubernetes` is kube-proxy's, and needs an endpoint.
        let relay = Relay::at((LAB_ADDRESS, 0), self.lab.management.port).await;
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "kubernetes"}}, "addressType": "IPv4",
            "endpoints": [{"addresses": [LAB_ADDRESS]}], "ports": [{"name": "https", "port": relay.port}],
        });
        self.lab
            .management
            .connect("default")
            .await
            .create("EndpointSlice", "kubernetes-relay", slice)
            .await;
        self.relays.push(relay);
        let folder = self.lab.management.folder();
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "mode": "nftables", "hostnameOverride": node, "clientConnection": {"kubeconfig": "lab.kubeconfig"},
            "healthzBindAddress": format!("127.0.0.1:{}", free_port()),
            "metricsBindAddress": format!("127.0.0.1:{}", free_port()),
            // A user namespace may set none of these.
            "oomScoreAdj": 0, "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        });
        fs::write(folder.join("kube-proxy.json"), config.to_string()).unwrap();
        let mut proxy = process::command(tools::tool("kube-proxy"));
        proxy
            .current_dir(folder)
            .env("PATH", tools::tool("nft").parent().unwrap())
            .arg("--config=kube-proxy.json");
        self.proxy = Some(Process::start(proxy, folder.join("kube-proxy.log")));
    }

    /// Kills the Node with its containers, and starts it again with a new boot id once it has been missed.
    pub async fn reboot(&mut self, node: &str) {
        self.power_off(node);
        let kube = self.lab.management.connect("").await;
        kube.until("Node", node, "is missed", |it| {
            condition(it, "Ready")["status"] == "Unknown"
        })
        .await;
        self.nodes
            .iter_mut()
            .find(|(name, _)| name == node)
            .unwrap()
            .1
            .restart();
    }

    pub fn power_off(&mut self, node: &str) {
        let found = self.nodes.iter_mut().find(|(name, _)| name == node);
        found.unwrap().1.kill();
    }
}

impl Drop for PodLab {
    fn drop(&mut self) {
        for (name, process) in self.nodes.iter().filter(|_| std::thread::panicking()) {
            eprintln!("--- {name}\n{}", process.log_tail(8));
        }
        // The next test has the same network namespace.
        if let Some(mut proxy) = self.proxy.take() {
            proxy.kill();
            if std::thread::panicking() {
                eprintln!("--- kube-proxy\n{}", proxy.log_tail(8));
            }
            let _ = process::command(tools::tool("nft"))
                .args(["flush", "ruleset"])
                .status();
        }
    }
}

fn start_dns(management: &ControlPlane) -> Process {
    let folder = management.folder();
    let zone = format!(
        "cluster.local {{\n bind {DNS_ADDRESS}\n kubernetes {{\n kubeconfig lab.kubeconfig lab\n }}\n}}\n"
    );
    fs::write(folder.join("Corefile"), zone).unwrap();
    let mut dns = process::command(tools::tool("coredns"));
    dns.current_dir(folder);
    Process::start(dns, folder.join("coredns.log"))
}

/// Each Node has a subnet of its own, and the lab's network namespace routes between them.
fn pod_network(home: &Path, index: usize) -> Value {
    let addresses = json!({
        "type": "host-local", "dataDir": home.join("addresses"),
        "subnet": format!("10.88.{index}.0/24"), "routes": [{"dst": "0.0.0.0/0"}],
    });
    json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp", "ipam": addresses}]})
}

fn containerd_config(home: &Path) -> String {
    let (home, tools) = (home.display(), tools::folder());
    let tools = tools.display();
    format!(
        r#"version = 2
root = "{home}/containerd"
state = "/run/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{LAB_IMAGE}"
# A user namespace may use none of these.
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{bin_dir = "{tools}/lib/cni", conf_dir = "{home}/cni"}}
"#
    )
}

fn kubelet_config(home: &Path, name: &str, taints: Value) -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "providerID": format!("lab://{name}"), "registerWithTaints": taints,
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock", "volumePluginDir": home.join("flex"),
        "clusterDNS": [DNS_ADDRESS], "clusterDomain": "cluster.local", "resolvConf": "",
        // For kubectl logs and port-forward. Nothing outside the lab's network namespace can reach it.
        "address": API_ADDRESS, "port": free_port(), "healthzPort": 0,
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        // The lab's node controller is impatient, and tests wait for changed Secrets.
        "nodeLeaseDurationSeconds": 12, "syncFrequency": "5s",
        // The machine's cgroups, firewall and disk are not the kubelet's to manage.
        "featureGates": {"KubeletInUserNamespace": true}, "cgroupsPerQOS": false, "enforceNodeAllocatable": [],
        "failSwapOn": false, "makeIPTablesUtilChains": false, "localStorageCapacityIsolation": false,
        "evictionHard": {"nodefs.available": "0%"}, "imageGCHighThresholdPercent": 100,
    })
}
