//! One seed's cluster: its Nodes, the workloads and at most one guard.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use offramp_tests::api::items;
use offramp_tests::apps::is_serving;
use offramp_tests::webhook_service::WebhookService;

use super::apps::{self, App, Quirk, ROLLOUT, Shape};
use super::departure::Way;
use super::guards::Guard;
use super::pods::{Pods, app_of};
use crate::check::add_node;
use crate::support::*;

pub const POOL: &str = "pool";

pub struct Cluster {
    pub pods: Pods,
    _server: Option<WebhookService>,
    pub scene: Scene,
    /// The Nodes that are to leave, without the scene's prefix. That is also the name of a Node's Machine.
    pub leaving: Vec<String>,
    pub apps: Vec<App>,
    pub guard: Option<Guard>,
}

impl Cluster {
    pub async fn generate(
        lab: Arc<Lab>,
        name: &str,
        way: Way,
        is_managed: bool,
        random: &mut Rng,
    ) -> Self {
        let scene = match (way, is_managed) {
            (Way::ByHand, _) => Scene::empty(lab, name).await,
            (_, true) => Scene::on(lab, name, labelled(marks::MODE, "manage")).await,
            (_, false) => Scene::on(lab, name, json!({})).await,
        };
        let leaving = add_leaving_nodes(&scene, way, random).await;
        let mut nodes: Vec<_> = leaving.iter().map(|it| scene.node(it)).collect();
        for index in 0..random.usize(3..6) - leaving.len() {
            nodes.push(add_staying_node(&scene, index, random).await);
        }
        let mut cluster = Self {
            pods: Pods::of(&scene),
            _server: None,
            scene,
            leaving,
            apps: Vec::new(),
            guard: None,
        };
        for index in 0..random.usize(2..6) {
            let app = apps::add(&cluster.scene, index, &nodes, random).await;
            cluster.apps.push(app);
            // The next workload may have an affinity or anti-affinity to these pods, so they are scheduled first.
            cluster.comes_to_rest().await;
        }
        if random.u8(..4) == 0 {
            apps::share_a_budget(&mut cluster.apps, random);
        }
        if random.u8(..5) < 2 {
            cluster.add_guard(random).await;
        }
        cluster.add_budgets().await;
        cluster
    }

    async fn add_guard(&mut self, random: &mut Rng) {
        let guard = Guard::choose(&self.apps, random);
        self.apps
            .extend(guard.add_server(&self.scene, random).await);
        self.comes_to_rest().await;
        self._server = Some(guard.enforce(&self.scene).await);
        for app in &mut self.apps {
            app.faults += usize::from(guard.only.as_ref().is_none_or(|it| *it == app.name));
        }
        self.guard = Some(guard);
    }

    async fn add_budgets(&self) {
        let all = self.apps.iter().flat_map(|it| it.budgets.clone());
        for (name, spec) in all.collect::<BTreeMap<_, _>>() {
            let kube = &self.scene.workload;
            kube.create("PodDisruptionBudget", &name, json!({"spec": spec}))
                .await;
            // A budget that its controller cannot work out gets only a condition.
            kube.until("PodDisruptionBudget", &name, "is processed", |it| {
                condition(it, "DisruptionAllowed").is_object()
            })
            .await;
        }
    }

    /// Waits until every pod exists, and is Ready, crashing, finished or not to be scheduled.
    async fn comes_to_rest(&self) {
        let has_twin = |it: &App| matches!(it.quirk, Quirk::FinishedTwin | Quirk::GatedTwin);
        let wanted = self.apps.iter();
        let wanted: usize = wanted
            .map(|it| it.replicas + usize::from(has_twin(it)))
            .sum();
        let is_at_rest = |pod: &Value| {
            let containers = items(&pod["status"]["containerStatuses"]);
            let is_refused = finds_no_node(pod) && pod["status"]["nominatedNodeName"].is_null();
            let has_settled = is_serving(pod)
                || is_refused
                || pod["status"]["phase"] == "Succeeded"
                || containers.iter().any(|it| it["restartCount"] != 0);
            has_settled && !is_deleting(pod)
        };
        // Nothing replaces a Job's or an operator's pod that was preempted.
        let can_preempt = self.apps.iter().any(|it| it.quirk == Quirk::HighPriority);
        let mut calm = 0;
        let what = format!("{} is at rest", self.scene.name);
        eventually(&what, async || {
            let pods = self.pods.now();
            let is_calm = pods.iter().all(is_at_rest);
            calm = if is_calm { calm + 1 } else { 0 };
            is_calm && (pods.len() == wanted || (can_preempt && calm > 50))
        })
        .await;
    }

    pub fn app(&self, name: &str) -> Option<&App> {
        self.apps.iter().find(|it| name.starts_with(&it.name))
    }

    /// Does what the controllers of the custom resources would.
    pub async fn run_operators(&self, cordoned: &[&str]) {
        let kube = &self.scene.workload;
        for app in self.apps.iter().filter(|it| it.shape == Shape::Rollout) {
            let replicas = &kube.get(ROLLOUT, &app.name).await["spec"]["replicas"];
            let spec = json!({"spec": {"replicas": replicas}});
            let set = format!("{}-5c7f9", app.name);
            kube.patch("ReplicaSet", &set, spec).await;
        }
        for pod in self.pods.now() {
            let node = pod["spec"]["nodeName"].as_str().unwrap_or_default();
            let is_operated = self
                .app(app_of(&pod))
                .is_some_and(App::has_working_operator);
            if !is_operated || is_deleting(&pod) || !cordoned.contains(&node) {
                continue;
            }
            // A guard may refuse either request.
            let pods = kube.api("Pod");
            if pods.delete(name(&pod), &Default::default()).await.is_ok() {
                let metadata = &pod["metadata"];
                let successor = json!({
                    "metadata": {"labels": metadata["labels"], "ownerReferences": metadata["ownerReferences"]},
                    "spec": {"nodeSelector": pod["spec"]["nodeSelector"], "containers": pod["spec"]["containers"]},
                });
                let name = format!("{}1", name(&pod));
                let _ = kube.try_create("Pod", &name, successor).await;
            }
        }
    }

    /// A large Node in each zone.
    pub async fn make_room(&self) {
        let kube = &self.scene.workload;
        let count = kube
            .list("Node", &format!("scene={}", self.scene.name))
            .await
            .len();
        for zone in ["a", "b"] {
            let name = self.scene.node(&format!("added-{count}{zone}"));
            let mut node = sim::node(&self.scene.name, &name, &format!("lab://{name}"), zone);
            node["status"]["allocatable"]["cpu"] = json!("32");
            kube.create("Node", &name, node).await;
        }
    }

    /// Makes the app's pods stop crashing.
    pub async fn repair(&self, app: &App) {
        let kube = &self.scene.workload;
        let sound = json!({"metadata": {"annotations": {sim::CRASHING: null}}});
        let template = json!({"spec": {"template": sound}});
        let _ = match app.shape {
            Shape::Rollout => {
                let set = format!("{}-5c7f9", app.name);
                kube.try_patch("ReplicaSet", &set, template).await
            }
            _ => kube.try_patch("Deployment", &app.name, template).await,
        };
        for pod in self.pods.now().iter().filter(|it| app_of(it) == app.name) {
            let _ = kube.try_patch("Pod", name(pod), sound.clone()).await;
        }
    }
}

/// Only these have Machines, because a Machine costs the lab more than all the rest of a cluster.
async fn add_leaving_nodes(scene: &Scene, way: Way, random: &mut Rng) -> Vec<String> {
    match way {
        Way::ByHand => drop(add_node(scene, "old", "a", json!({})).await),
        Way::Deletion => drop(scene.machine("old").await),
        Way::Rollout => {
            let (surge, unavailable) = apps::pick(random, &[(2, (1, 0)), (1, (0, 1)), (1, (1, 1))]);
            let limits = json!({"maxSurge": surge, "maxUnavailable": unavailable});
            let strategy = json!({"type": "RollingUpdate", "rollingUpdate": limits});
            let spec = json!({"spec": {"rollout": {"strategy": strategy}}});
            scene.create_pool("MachineDeployment", POOL, 2, spec).await;
            return scene.pool_machines(POOL, 2).await;
        }
    }
    vec!["old".to_owned()]
}

async fn add_staying_node(scene: &Scene, index: usize, random: &mut Rng) -> String {
    let changes = match random.u8(..6) {
        0 if index > 1 => json!({"spec": {"taints": [{"key": "special", "effect": "NoSchedule"}]}}),
        1 => json!({"status": {"allocatable": {"cpu": "4"}}}),
        _ => json!({}),
    };
    add_node(scene, &index.to_string(), ["b", "a"][index % 2], changes).await
}
