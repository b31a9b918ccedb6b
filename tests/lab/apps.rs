//! Workloads for a scene to drain, and watches that measure how many of their pods stayed available.
//!
//! An "app" is the set of pods with the label `app=<name>`. By default its pods select only the Nodes of their own
//! scene, so scenes that share a workload cluster do not get each other's pods.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::StreamExt;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::api::{condition, is_deleting, items, merged, name};
use crate::{Scene, eventually, sim};

pub fn is_serving(pod: &Value) -> bool {
    condition(pod, "Ready")["status"] == "True" && !is_deleting(pod)
}

impl Scene {
    /// The pod of `app`, with `changes` laid over it.
    pub fn template(&self, app: &str, changes: &Value) -> Value {
        let spec = json!({"nodeSelector": {"scene": self.name}, "containers": [{"name": "app", "image": "app"}]});
        merged(
            json!({"metadata": {"labels": {"app": app}}, "spec": spec}),
            changes,
        )
    }

    /// A Deployment whose pods are all Ready. `pod` is laid over its template.
    pub async fn deploy(&self, app: &str, replicas: usize, pod: Value) {
        self.create_workload("Deployment", app, json!({"replicas": replicas}), pod)
            .await;
        self.serving(app, replicas).await;
    }

    pub async fn create_workload(&self, kind: &str, app: &str, spec: Value, pod: Value) {
        let base = json!({"selector": {"matchLabels": {"app": app}}, "template": self.template(app, &pod)});
        self.workload
            .create(kind, app, json!({"spec": merged(base, &spec)}))
            .await;
    }

    /// A running pod with no controller, bound to `node`.
    pub async fn pod(&self, app: &str, node: &str, changes: Value) {
        self.workload
            .create(
                "Pod",
                app,
                merged(
                    self.template(app, &json!({"spec": {"nodeName": node}})),
                    &changes,
                ),
            )
            .await;
        self.workload
            .until("Pod", app, "has started", |pod| {
                pod["status"]["phase"] != "Pending"
            })
            .await;
    }

    /// A claim and its volume. Returns the pod fields that mount it.
    pub async fn volume(&self, claim: &str, changes: Value) -> Value {
        let volume = format!("{}-{claim}", self.name);
        let size = json!({"storage": "1Gi"});
        let modes = json!(["ReadWriteOnce"]);
        let spec = json!({
            "capacity": size, "accessModes": modes, "csi": {"driver": sim::DRIVER, "volumeHandle": volume},
            "claimRef": {"namespace": self.name, "name": claim},
        });
        self.workload
            .create(
                "PersistentVolume",
                &volume,
                merged(json!({"spec": spec}), &changes),
            )
            .await;
        let spec = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": volume, "storageClassName": ""});
        self.workload
            .create("PersistentVolumeClaim", claim, json!({"spec": spec}))
            .await;
        self.workload
            .until("PersistentVolumeClaim", claim, "is bound", |claim| {
                claim["status"]["phase"] == "Bound"
            })
            .await;
        json!({"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}})
    }

    /// A StatefulSet of one Ready pod, `<app>-0`, on the volume `<scene>-<app>`.
    pub async fn database(&self, app: &str, volume: Value) {
        let mount = self.volume(app, volume).await;
        self.create_workload("StatefulSet", app, json!({"replicas": 1}), mount)
            .await;
        self.serving(app, 1).await;
    }

    /// Creates a PodDisruptionBudget over `app`'s pods, and waits until the disruption controller has processed it.
    pub async fn budget(&self, name: &str, app: &str, spec: Value) {
        let spec = merged(json!({"selector": {"matchLabels": {"app": app}}}), &spec);
        self.workload
            .create("PodDisruptionBudget", name, json!({"spec": spec}))
            .await;
        self.workload
            .until("PodDisruptionBudget", name, "is processed", |budget| {
                budget["status"]["observedGeneration"] == 1
            })
            .await;
    }

    /// DaemonSets whose pods are Ready on every Node that the scene has now.
    pub async fn daemon_sets(&self, count: usize) {
        let nodes = self
            .workload
            .list("Node", &format!("scene={}", self.name))
            .await
            .len();
        let add = async |index| {
            let app = format!("daemon-{index}");
            self.create_workload("DaemonSet", &app, json!({}), json!({}))
                .await;
            self.serving(&app, nodes).await;
        };
        futures::future::join_all((0..count).map(add)).await;
    }

    /// Creates `count` Nodes with no Machine, each with `pods_each` bare pods under the budget `web`. The budget needs
    /// all of these pods, so it allows no eviction. It also selects one more pod, which no Node can take and which so
    /// looks like a replacement that cannot be scheduled. Returns the names of the Nodes.
    pub async fn nodes_under_a_spent_budget(&self, count: usize, pods_each: usize) -> Vec<String> {
        let nodes: Vec<_> = (0..count)
            .map(|index| self.node(&index.to_string()))
            .collect();
        let web = json!({"metadata": {"labels": {"app": "web"}}});
        let fill = async |node: &String| {
            self.workload
                .create(
                    "Node",
                    node,
                    sim::node(&self.name, node, &format!("lab://{node}"), "a"),
                )
                .await;
            for index in 0..pods_each {
                self.pod(&format!("{node}-{index}"), node, web.clone())
                    .await;
            }
        };
        futures::stream::iter(&nodes)
            .for_each_concurrent(16, fill)
            .await;
        let nowhere = json!({"spec": {"nodeSelector": {"no": "node"}}});
        self.workload
            .create("Pod", "homeless", self.template("web", &nowhere))
            .await;
        self.workload
            .until("Pod", "homeless", "is judged", |pod| {
                condition(pod, "PodScheduled")["status"] == "False"
            })
            .await;
        self.budget("web", "web", json!({"minAvailable": count * pods_each}))
            .await;
        nodes
    }

    pub async fn drain_rule(&self, name: &str, app: &str, drain: Value) {
        let pods = json!([{"selector": {"matchLabels": {"app": app}}}]);
        self.management
            .create(
                "MachineDrainRule",
                name,
                json!({"spec": {"drain": drain, "pods": pods}}),
            )
            .await;
    }

    pub async fn pods(&self, app: &str) -> Vec<Value> {
        self.workload.list("Pod", &format!("app={app}")).await
    }

    /// Waits until exactly `count` pods of `app` are Ready and not being deleted, and returns them.
    pub async fn serving(&self, app: &str, count: usize) -> Vec<Value> {
        eventually(&format!("{app} has {count} Ready pods"), async || {
            Some(
                self.pods(app)
                    .await
                    .into_iter()
                    .filter(is_serving)
                    .collect::<Vec<_>>(),
            )
            .filter(|pods| pods.len() == count)
        })
        .await
    }

    pub async fn serving_on(&self, app: &str, node: &str) {
        let there = |pod: &Value| is_serving(pod) && pod["spec"]["nodeName"] == node;
        eventually(&format!("{app} is Ready on {node}"), async || {
            self.pods(app).await.iter().any(there)
        })
        .await;
    }

    pub async fn attachments_on(&self, node: &str) -> Vec<Value> {
        self.workload
            .list("VolumeAttachment", "")
            .await
            .into_iter()
            .filter(|it| it["spec"]["nodeName"] == node)
            .collect()
    }

    /// Limits the scene to that many pods.
    pub async fn quota(&self, pods: usize) {
        self.workload
            .create(
                "ResourceQuota",
                "pods",
                json!({"spec": {"hard": {"pods": pods}}}),
            )
            .await;
        self.workload
            .until("ResourceQuota", "pods", "is counted", |quota| {
                quota["status"]["used"].is_object()
            })
            .await;
    }

    /// Waits until `replicas` pods of `app` are serving, and from then on tracks the fewest that serve at any moment.
    pub async fn low_water_mark(&self, app: &str, replicas: usize) -> LowWaterMark {
        let app = app.to_owned();
        let count = move |pod: &Value| {
            usize::from(is_serving(pod) && pod["metadata"]["labels"]["app"] == app)
        };
        self.follow_sum("Pod", replicas, count).await
    }

    /// Like `low_water_mark`, but creates a Service for `app` and counts its ready endpoints.
    pub async fn ready_endpoints(&self, app: &str, replicas: usize) -> LowWaterMark {
        let spec = json!({"selector": {"app": app}, "clusterIP": "None", "ports": [{"port": 80}]});
        self.workload
            .create("Service", app, json!({"spec": spec}))
            .await;
        let app = app.to_owned();
        let count = move |slice: &Value| {
            let is_ours = slice["metadata"]["labels"]["kubernetes.io/service-name"] == app;
            let endpoints = items(&slice["endpoints"]).iter();
            endpoints
                .filter(|it| is_ours && it["conditions"]["ready"] == true)
                .count()
        };
        self.follow_sum("EndpointSlice", replicas, count).await
    }

    /// Watches all objects of `kind` and sums `count` over them. Returns once the sum has reached `start`, and from
    /// then on tracks its lowest value.
    async fn follow_sum(
        &self,
        kind: &str,
        start: usize,
        count: impl Fn(&Value) -> usize + Send + 'static,
    ) -> LowWaterMark {
        // `usize::MAX` means that the sum has not reached `start` yet.
        let lowest = Arc::new(AtomicUsize::new(usize::MAX));
        let mark = lowest.clone();
        let objects = self.workload.watch(kind);
        let task = tokio::spawn(async move {
            let mut objects = std::pin::pin!(objects);
            let mut counts = HashMap::new();
            while let Some((object, exists)) = objects.next().await {
                counts.insert(
                    name(&object).to_owned(),
                    if exists { count(&object) } else { 0 },
                );
                let sum = counts.values().sum();
                let is_tracking = mark.load(Ordering::Relaxed) != usize::MAX;
                if sum == start || is_tracking {
                    mark.fetch_min(sum, Ordering::Relaxed);
                }
            }
        });
        eventually("the watch has started", async || {
            lowest.load(Ordering::Relaxed) == start
        })
        .await;
        LowWaterMark {
            lowest,
            _task: AbortOnDropHandle::new(task),
        }
    }
}

pub struct LowWaterMark {
    lowest: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl LowWaterMark {
    /// The fewest pods or endpoints that were ever serving.
    pub fn lowest(&self) -> usize {
        self.lowest.load(Ordering::Relaxed)
    }
}
