//! One test's part of the lab: a namespace of the same name in both clusters, a Cluster, and a link between them.
//!
//! Most scenes share one lab, so each needs a name that no other has. Nodes have no namespace, so a scene's Nodes are
//! named `<scene>-<machine>` and carry the label `scene`. A method that waits for a state panics if it does not come in
//! time. A "record" is the MachineRemoval in which the orchestrator keeps a removal's progress.

use std::{fs, path::PathBuf, process::Command, sync::Arc};

use kube::api::{DeleteParams, ListParams};
use offramp::ClusterRef;
use offramp_kinds::records::{MachineRemoval, RemovalStatus};
use offramp_kinds::{capi, marks};
use serde_json::{Value, json};

use crate::api::{self, Kube, condition, merged};
use crate::api_link::ApiLink;
use crate::control_plane::{ADMIN_TOKEN, connect};
use crate::process::{self, Output};
use crate::relay::Relay;
use crate::{Lab, audit, eventually, tools};

/// Each scene's Cluster has this name.
pub const CLUSTER: &str = "prod";

pub struct Scene {
    pub name: String,
    pub management: Kube,
    pub workload: Kube,
    /// The relay to the workload API that the Cluster's kubeconfig Secret points at. Cutting it cuts off both offramp
    /// and Cluster API, but not the test's own clients.
    pub link: Relay,
    pub folder: PathBuf,
    pub lab: Arc<Lab>,
}

impl Scene {
    /// On the shared lab, with a Cluster that offramp manages. No other scene may have `name`.
    pub async fn managed(name: &str) -> Self {
        Self::on(
            Lab::shared(),
            name,
            json!({"metadata": {"labels": {marks::MODE: "manage"}}}),
        )
        .await
    }

    /// On the shared lab, with a Cluster that lacks offramp's mode label.
    pub async fn unmanaged(name: &str) -> Self {
        Self::on(Lab::shared(), name, json!({})).await
    }

    /// `cluster` is laid over the Cluster's manifest.
    pub async fn on(lab: Arc<Lab>, name: &str, cluster: Value) -> Self {
        let scene = Self::empty(lab, name).await;
        scene.add_cluster(CLUSTER, scene.link.port, cluster).await;
        scene
    }

    /// A scene with its namespaces and kubeconfigs, but no Cluster.
    pub async fn empty(lab: Arc<Lab>, name: &str) -> Self {
        let management = lab.management.connect(name).await;
        let workload = lab.workload.connect(name).await;
        tokio::join!(
            management.create("Namespace", name, json!({})),
            workload.create("Namespace", name, json!({}))
        );
        let folder = lab.folder().join(name);
        fs::create_dir(&folder).unwrap();
        for (file, plane) in [("management", &lab.management), ("workload", &lab.workload)] {
            fs::write(
                folder.join(file),
                plane.kubeconfig(plane.port, ADMIN_TOKEN, name),
            )
            .unwrap();
        }
        Self {
            name: name.to_owned(),
            management,
            workload,
            link: Relay::to(lab.workload.port).await,
            folder,
            lab,
        }
    }

    /// Adds a Cluster whose kubeconfig Secret points at the loopback `port`. Its control plane is externally managed,
    /// so it needs no control-plane Machine.
    pub async fn add_cluster(&self, name: &str, port: u16, changes: Value) {
        let kubeconfig = self.lab.workload.kubeconfig(port, ADMIN_TOKEN, "default");
        self.add_cluster_with(name, &kubeconfig, changes).await;
    }

    pub async fn add_cluster_with(&self, name: &str, kubeconfig: &str, changes: Value) {
        let kube = &self.management;
        let secret = json!({
            "metadata": {"labels": {"cluster.x-k8s.io/cluster-name": name}}, "type": "cluster.x-k8s.io/secret",
            "stringData": {"value": kubeconfig},
        });
        let infrastructure = json!({
            "spec": {"controlPlaneEndpoint": {"host": "127.0.0.1", "port": self.link.port}},
            "status": {"initialization": {"provisioned": true}},
        });
        let control_plane = json!({
            "status": {"initialization": {"controlPlaneInitialized": true}, "externalManagedControlPlane": true},
        });
        let secret_name = format!("{name}-kubeconfig");
        tokio::join!(
            kube.create("Secret", &secret_name, secret),
            kube.create("LabCluster", name, infrastructure),
            kube.create("LabControlPlane", name, control_plane),
        );
        let spec = json!({
            "infrastructureRef": provider_ref("LabCluster", name),
            "controlPlaneRef": provider_ref("LabControlPlane", name),
        });
        kube.create("Cluster", name, merged(json!({"spec": spec}), &changes))
            .await;
    }

    /// Points the Cluster's kubeconfig Secret at a link that can trouble one program, in the place of `link`.
    pub async fn workload_link(&self) -> ApiLink {
        let link = ApiLink::to(&self.lab.workload).await;
        let kubeconfig = self
            .lab
            .workload
            .kubeconfig(link.port, ADMIN_TOKEN, "default");
        let secret = json!({"stringData": {"value": kubeconfig}});
        self.management
            .patch("Secret", &format!("{CLUSTER}-kubeconfig"), secret)
            .await;
        link
    }

    pub fn cluster(&self) -> ClusterRef {
        ClusterRef::new(&self.name, CLUSTER)
    }

    /// The name of a Machine's Node.
    pub fn node(&self, machine: &str) -> String {
        format!("{}-{machine}", self.name)
    }

    /// A schedulable Node with no Machine. Returns its name.
    pub async fn plain_node(&self, name: &str) -> String {
        let node = self.node(name);
        self.workload
            .create(
                "Node",
                &node,
                crate::sim::node(&self.name, &node, &format!("lab://{node}"), "a"),
            )
            .await;
        self.workload
            .until("Node", &node, "takes pods", |node| {
                node["spec"]["taints"].is_null()
            })
            .await;
        node
    }

    /// Such Nodes, numbered from 0.
    pub async fn plain_nodes(&self, count: usize) -> Vec<String> {
        futures::future::join_all(
            (0..count).map(async |index| self.plain_node(&index.to_string()).await),
        )
        .await
    }

    /// A Machine with a schedulable Node. Returns the Node's name.
    pub async fn machine(&self, name: &str) -> String {
        self.machine_with(name, json!({})).await
    }

    pub async fn machine_with(&self, name: &str, changes: Value) -> String {
        self.create_machine(name, changes, json!({})).await;
        self.running(name).await
    }

    /// Creates a Machine, with `changes` laid over it, and its LabMachine from `instance`. Does not wait for a Node.
    pub async fn create_machine(&self, name: &str, changes: Value, instance: Value) {
        self.management.create("LabMachine", name, instance).await;
        let cluster = changes["spec"]["clusterName"].as_str().unwrap_or(CLUSTER);
        let machine = json!({
            "metadata": {"labels": {"cluster.x-k8s.io/cluster-name": cluster}},
            "spec": machine_spec("LabMachine", name),
        });
        self.management
            .create("Machine", name, merged(machine, &changes))
            .await;
    }

    /// Waits until the Machine has a Node with no taints, and returns the Node's name.
    pub async fn running(&self, machine: &str) -> String {
        let node = self.node(machine);
        self.management
            .until("Machine", machine, "has a Node", |machine| {
                machine["status"]["nodeRef"].is_object()
            })
            .await;
        self.workload
            .until("Node", &node, "takes pods", |node| {
                node["spec"]["taints"].is_null()
            })
            .await;
        node
    }

    /// A MachineSet or a MachineDeployment.
    pub async fn create_pool(&self, kind: &str, name: &str, replicas: u32, changes: Value) {
        self.management
            .create(
                "LabMachineTemplate",
                name,
                json!({"spec": {"template": {"spec": {}}}}),
            )
            .await;
        let labels = json!({"cluster.x-k8s.io/cluster-name": CLUSTER, "pool": name});
        let pool = json!({"metadata": {"labels": labels}, "spec": {
            "clusterName": CLUSTER, "replicas": replicas, "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": machine_spec("LabMachineTemplate", name)},
        }});
        self.management
            .create(kind, name, merged(pool, &changes))
            .await;
    }

    /// The pool's Machines, by name, once there are `count` and each has a Node.
    pub async fn pool_machines(&self, pool: &str, count: usize) -> Vec<String> {
        let names = eventually(&format!("{pool} has {count} Machines"), async || {
            let machines = self
                .management
                .list("Machine", &format!("pool={pool}"))
                .await;
            let settled = machines.len() == count && !machines.iter().any(api::is_deleting);
            settled.then(|| {
                machines
                    .iter()
                    .map(|machine| api::name(machine).to_owned())
                    .collect::<Vec<_>>()
            })
        })
        .await;
        futures::future::join_all(names.iter().map(|name| self.running(name))).await;
        names
    }

    /// Waits until offramp's pre-drain hook is on the Machine.
    pub async fn hooked(&self, machine: &str) {
        self.management
            .until("Machine", machine, "has the hook", |machine| {
                machine["metadata"]["annotations"][marks::HOOK].is_string()
            })
            .await;
    }

    /// Waits until offramp's hook is on the Machine, and then deletes it.
    pub async fn remove(&self, machine: &str) {
        self.hooked(machine).await;
        self.management.delete("Machine", machine).await;
    }

    /// Strips a deleting Machine's finalizer, as somebody would who wants its instance to go on running.
    ///
    /// With `keep_its_object`, the LabMachine loses its owner, and so outlives the Machine. Otherwise it loses its
    /// finalizer, and so vanishes with the Machine.
    pub async fn keep_instance(&self, machine: &str, keep_its_object: bool) {
        let no_finalizers = json!({"metadata": {"finalizers": null}});
        let instance = match keep_its_object {
            true => json!({"metadata": {"ownerReferences": null}}),
            false => no_finalizers.clone(),
        };
        // Cluster API would put the owner back, so it is kept from looking until the Machine is gone.
        self.management
            .annotate("Machine", machine, capi::PAUSED, "")
            .await;
        self.management
            .until("Machine", machine, "is paused", |it| {
                condition(it, "Paused")["status"] == "True"
            })
            .await;
        self.management.patch("LabMachine", machine, instance).await;
        self.management
            .patch("Machine", machine, no_finalizers)
            .await;
    }

    /// Stops a Node's kubelet, and waits for the real node controller to notice.
    pub async fn power_off(&self, node: &str) {
        self.workload
            .annotate("Node", node, crate::sim::POWERED_OFF, "")
            .await;
        self.workload
            .until("Node", node, "is unreachable", |node| {
                condition(node, "Ready")["status"] == "Unknown"
            })
            .await;
    }

    pub async fn records(&self) -> Vec<MachineRemoval> {
        self.management.records().await
    }

    /// See [`Kube::record`]. A scene's offramp keeps its records in the scene's own namespace.
    pub async fn record(
        &self,
        machine: &str,
        what: &str,
        check: impl Fn(&RemovalStatus) -> bool,
    ) -> RemovalStatus {
        self.management.record(machine, what, check).await
    }

    pub async fn finished(&self, machine: &str) -> RemovalStatus {
        self.record(machine, "is finished", RemovalStatus::is_finished)
            .await
    }

    /// Waits until the Machine's record has a blocker with this reason, and returns that blocker.
    pub async fn blocked_by(
        &self,
        machine: &str,
        reason: &str,
    ) -> offramp_kinds::records::StoredBlocker {
        let record = self
            .record(machine, &format!("shows {reason}"), |record| {
                record.blockers.iter().any(|it| it.reason == reason)
            })
            .await;
        record
            .blockers
            .into_iter()
            .find(|blocker| blocker.reason == reason)
            .unwrap()
    }

    /// The orchestrator's Events with this reason, so far.
    pub async fn events(&self, reason: &str) -> Vec<Value> {
        let events = self.management.list("Event", "").await;
        events
            .into_iter()
            .filter(|event| {
                event["reason"] == reason
                    && event["reportingComponent"] == "offramp.dev/orchestrator"
            })
            .collect()
    }

    /// Waits until the orchestrator has sent an Event with this reason, and returns one.
    pub async fn event(&self, reason: &str) -> Value {
        eventually(&format!("there is an Event {reason}"), async || {
            self.events(reason).await.pop()
        })
        .await
    }

    /// What programs under test asked of the workload API about this scene's pods and Nodes.
    pub fn requests(&self) -> Vec<audit::Request> {
        let mut requests = self.lab.workload.audit(&self.name);
        requests.retain(|request| {
            // Another scene's pod can have a name that begins like this scene's Nodes.
            let is_own_node =
                request.namespace.is_empty() && request.name.starts_with(&self.node(""));
            request.namespace == self.name || is_own_node
        });
        requests
    }

    pub fn evictions(&self) -> Vec<audit::Request> {
        self.requests()
            .into_iter()
            .filter(|request| request.resource == "pods/eviction")
            .collect()
    }

    /// The evictions that the API server accepted. offramp also asks to evict a pod that its budget protects, so a
    /// request in `evictions` does not show that a pod left.
    pub fn accepted_evictions(&self) -> Vec<audit::Request> {
        let evictions = self.evictions().into_iter();
        evictions
            .filter(|request| request.code < 300 && !request.is_dry_run)
            .collect()
    }

    /// `kubectl offramp`, with the kubeconfig that `side` names: `management`, `workload`, or a name given to `user`.
    pub fn cli(&self, side: &str, arguments: &str) -> Command {
        let mut command = process::command(tools::cli());
        command
            .env("KUBECONFIG", self.folder.join(side))
            .args(arguments.split_whitespace());
        command
    }

    /// Runs `kubectl offramp` against the management cluster.
    pub async fn on_management(&self, arguments: &str) -> Output {
        process::run(self.cli("management", arguments)).await
    }

    /// Runs `kubectl offramp` against the workload cluster.
    pub async fn on_workload(&self, arguments: &str) -> Output {
        process::run(self.cli("workload", arguments)).await
    }

    /// Runs a line as somebody would who has the lab's tools and the plugin on their PATH.
    pub async fn shell(&self, side: &str, line: &str) -> Output {
        let programs = [tools::tool("kubectl"), tools::cli()];
        let folders = programs.iter().map(|program| program.parent().unwrap());
        let mut shell = process::command("/bin/sh");
        shell
            .env("PATH", std::env::join_paths(folders).unwrap())
            .env("KUBECONFIG", self.folder.join(side))
            .env("HOME", &self.folder)
            .current_dir(&self.folder)
            .args(["-c", line]);
        process::run(shell).await
    }

    /// One of the lab's tools, such as kubectl or helm.
    pub fn tool(&self, name: &str, side: &str, arguments: &str) -> Command {
        let mut command = process::command(tools::tool(name));
        command
            .env("KUBECONFIG", self.folder.join(side))
            .env("HOME", &self.folder)
            .args(arguments.split_whitespace());
        command
    }

    /// A ServiceAccount with `rules` cluster-wide, and a kubeconfig for it that is named after it.
    pub async fn user(&self, side: &str, name: &str, rules: Value) {
        let (kube, plane) = if side == "management" {
            (&self.management, &self.lab.management)
        } else {
            (&self.workload, &self.lab.workload)
        };
        let role = format!("{}-{name}", self.name);
        kube.create("ServiceAccount", name, json!({})).await;
        kube.create("ClusterRole", &role, json!({"rules": rules}))
            .await;
        let subjects = json!([{"kind": "ServiceAccount", "name": name, "namespace": self.name}]);
        kube.create(
            "ClusterRoleBinding",
            &role,
            json!({"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": subjects}),
        )
        .await;
        fs::write(
            self.folder.join(name),
            plane.kubeconfig(plane.port, &token(kube, name, &[]).await, &self.name),
        )
        .unwrap();
    }
}

pub async fn token(kube: &Kube, account: &str, audiences: &[&str]) -> String {
    let request = json!({
        "apiVersion": "authentication.k8s.io/v1",
        "kind": "TokenRequest",
        "spec": {"audiences": audiences, "expirationSeconds": 14400},
    });
    let granted: Value = kube
        .api("ServiceAccount")
        .create_subresource("token", account, &Default::default(), &request)
        .await
        .unwrap();
    granted["status"]["token"].as_str().unwrap().to_owned()
}

pub fn provider_ref(kind: &str, name: &str) -> Value {
    json!({"apiGroup": api::resource(kind).group, "kind": kind, "name": name})
}

fn machine_spec(kind: &str, name: &str) -> Value {
    json!({
        "clusterName": CLUSTER, "bootstrap": {"dataSecretName": "none"}, "infrastructureRef": provider_ref(kind, name),
    })
}

impl Drop for Scene {
    /// Pauses the Cluster, and deletes the workload namespace and the Nodes, which would otherwise keep the shared lab
    /// busy. A failed test first prints the state of its scene.
    fn drop(&mut self) {
        let name = self.name.clone();
        let folder = self.folder.clone();
        if std::thread::panicking() {
            eprintln!("{}", summary(self));
        }
        self.lab.spawn(async move {
            let open = async |side: &str| {
                Some(Kube {
                    client: connect(&fs::read_to_string(folder.join(side)).ok()?).await,
                    namespace: name.clone(),
                })
            };
            let Some((management, workload)) = open("management").await.zip(open("workload").await)
            else {
                return;
            };
            let _ = management
                .try_patch("Cluster", CLUSTER, json!({"spec": {"paused": true}}))
                .await;
            let _ = workload
                .api("Namespace")
                .delete(&name, &DeleteParams::default())
                .await;
            let _ = workload
                .api("Node")
                .delete_collection(
                    &DeleteParams::default(),
                    &ListParams::default().labels(&format!("scene={name}")),
                )
                .await;
        });
    }
}

/// The scene's records, Machines and pods, for the output of a failed test.
fn summary(scene: &Scene) -> String {
    let show = |side: &str, arguments: &str| {
        scene
            .tool("kubectl", side, arguments)
            .output()
            .map(|output| output.stdout)
            .unwrap_or_default()
    };
    let parts = [
        show(
            "management",
            r#"get machineremovals -o jsonpath={range.items[*]}{.status}{"\n"}{end}"#,
        ),
        show(
            "management",
            concat!(
                "get machines -o jsonpath={range.items[*]}{.metadata.name}{.metadata.annotations}",
                r#"{.status.conditions[?(@.type=="Deleting")]}{"\n"}{end}"#
            ),
        ),
        show("workload", "get pods -o wide"),
    ];
    offramp::text::clip(&String::from_utf8_lossy(&parts.concat()), 6000)
}
