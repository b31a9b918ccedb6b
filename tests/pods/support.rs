//! A management cluster with real Nodes, and one Cluster for offramp to manage.

use std::path::Path;

pub use offramp_kinds::marks;
pub use offramp_kinds::records::{Outcome, RemovalStatus, Step};
pub use offramp_tests::api::{Kube, is_deleting, items, name};
pub use offramp_tests::real_nodes::{LAB_IMAGE, PodLab, REPOSITORY, artefact};
pub use offramp_tests::{CLUSTER, Scene, eventually, process, sim, tools};
pub use serde_json::{Value, json};

pub const HOME: &str = "offramp-system";

pub struct Site {
    /// In the namespace `fleet`, as in the manual.
    pub scene: Scene,
    /// The management cluster, in offramp's namespace.
    pub home: Kube,
    pub pods: PodLab,
}

impl Site {
    /// The management cluster has one Node, and the Cluster's own Nodes are simulated.
    pub async fn start() -> Self {
        Self::with_cluster_on("workload").await
    }

    /// With `management`, the Cluster is the management cluster itself.
    pub async fn with_cluster_on(side: &str) -> Self {
        let mut pods = PodLab::start().await;
        pods.add_node("worker", json!([])).await;
        let scene = Scene::empty(pods.lab.clone(), "fleet").await;
        let managed = json!({"metadata": {"labels": {marks::MODE: "manage"}}});
        let kubeconfig = pods.kubeconfig_for_pods(side).await;
        scene.add_cluster_with(CLUSTER, &kubeconfig, managed).await;
        Self {
            home: scene.management.within(HOME),
            scene,
            pods,
        }
    }

    /// One cluster with one Node, which is both sides of the scene.
    pub async fn without_cluster_api() -> Self {
        let mut pods = PodLab::start().await;
        pods.lab.capi.lock().kill();
        pods.add_node("worker", json!([])).await;
        let mut scene = Scene::empty(pods.lab.clone(), "shop").await;
        scene.workload = scene.management.clone();
        for crd in scene.management.list("CustomResourceDefinition", "").await {
            scene
                .management
                .delete("CustomResourceDefinition", name(&crd))
                .await;
            scene
                .management
                .gone("CustomResourceDefinition", name(&crd))
                .await;
        }
        Self {
            home: scene.management.within(HOME),
            scene,
            pods,
        }
    }

    /// Runs a line in a shell that has the lab's tools and the plugin, against the management cluster.
    pub async fn shell(&self, line: &str) -> process::Output {
        self.scene.shell("management", line).await
    }

    /// `verb` is `install` or `upgrade`. Returns once the Pods are Ready.
    pub async fn helm(&self, verb: &str, flags: &str) {
        self.helm_with_chart(&artefact("offramp-", ".tgz"), verb, flags)
            .await;
    }

    pub async fn helm_with_chart(&self, chart: &Path, verb: &str, flags: &str) {
        let line = format!(
            "helm {verb} offramp {} -n {HOME} --create-namespace {flags}",
            chart.display()
        );
        self.shell(&line).await.exits(0);
        self.rolled_out().await;
    }

    /// Returns the ten Pods once each is Ready and of its Deployment's current template.
    pub async fn rolled_out(&self) -> Vec<Value> {
        let rollout = format!("kubectl rollout status deployment -n {HOME} --timeout=200s");
        self.shell(&rollout).await.exits(0);
        eventually("the old Pods are gone", async || {
            let pods = self.program_pods().await;
            (pods.len() == 10).then_some(pods)
        })
        .await
    }

    pub async fn program_pods(&self) -> Vec<Value> {
        self.home.list("Pod", "pod-template-hash").await
    }

    /// Deletes a Machine whose pod cannot leave until [`Self::unblock`], and waits until the record says so.
    pub async fn start_blocked_removal(&self, machine: &str) -> RemovalStatus {
        let scene = &self.scene;
        scene.machine(machine).await;
        scene.deploy(machine, 1, json!({})).await;
        scene
            .budget(machine, machine, json!({"minAvailable": 1}))
            .await;
        scene.remove(machine).await;
        self.home
            .record(machine, "names the budget", |record| {
                let mut blockers = record.blockers.iter();
                blockers.any(|it| it.reason == "BudgetNeverAllows")
            })
            .await
    }

    pub async fn unblock(&self, machine: &str) {
        let workload = &self.scene.workload;
        workload.delete("PodDisruptionBudget", machine).await;
    }

    /// Cluster API alone would remove the Machine too. This shows that it was offramp, with no fall-back.
    pub async fn removed_by_offramp(&self, machine: &str) -> RemovalStatus {
        let record = self
            .home
            .record(machine, "is finished", RemovalStatus::is_finished)
            .await;
        assert_eq!(
            record.outcome(Step::Drain),
            Some(Outcome::Done),
            "{record:?}"
        );
        self.scene.management.gone("Machine", machine).await;
        let evictions = self.scene.evictions();
        assert!(
            evictions.iter().all(|it| it.agent == "offramp-drain"),
            "{evictions:?}"
        );
        record
    }

    pub async fn published_authority(&self) -> Value {
        let exists = |it: &Value| !it.is_null();
        let published = self.home.until("ConfigMap", "offramp-ca", "exists", exists);
        published.await["data"]["ca.crt"].clone()
    }

    /// Adds a Machine first, so that there is a hook to take off.
    pub async fn assert_helm_uninstall_leaves_no_hook(&self) {
        self.scene.machine("live").await;
        self.scene.hooked("live").await;
        self.shell(&format!("helm uninstall offramp -n {HOME}"))
            .await
            .exits(0);
        self.assert_no_hook_left().await;
    }

    pub async fn assert_no_hook_left(&self) {
        let machines = self.scene.management.list("Machine", "").await;
        assert!(!machines.is_empty());
        for machine in machines {
            let annotations = machine["metadata"]["annotations"].to_string();
            assert!(!annotations.contains("offramp"), "{machine}");
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for arguments in [
            "get pods -A -o wide",
            "get events -n offramp-system --field-selector type=Warning",
            "get machineremovals,nodemaintenances -n offramp-system -o jsonpath={.items[*].status}",
            "logs -n offramp-system -l app.kubernetes.io/name=offramp --prefix --tail=3 --max-log-requests=20",
        ] {
            let output = self.scene.tool("kubectl", "management", arguments).output();
            eprintln!("{}", String::from_utf8_lossy(&output.unwrap().stdout));
        }
    }
}
