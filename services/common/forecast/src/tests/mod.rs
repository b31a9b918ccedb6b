//! Small clusters, written as JSON and forecast as a whole.

mod admission;
mod budgets;
mod pending;
mod placement;
mod properties;
mod replacements;
mod rollouts;

use offramp::scale_planner::v1::{Cause, Finding};
use serde_json::{Value, from_value, json};

use crate::*;

const NOW: &str = "2026-06-01T00:00:00Z";
const HOST: &str = "kubernetes.io/hostname";

#[derive(Clone, Debug, Default)]
struct Cluster {
    nodes: Vec<Value>,
    pods: Vec<Value>,
    budgets: Vec<Value>,
    volumes: Vec<Value>,
    deployments: Vec<Value>,
    /// ReplicaSets, StatefulSets and Jobs.
    controllers: Vec<Value>,
}

/// Merges objects key by key. Any other value in `changes`, a list included, replaces the one in `base`.
fn merged(mut base: Value, changes: &Value) -> Value {
    let Some(changes) = changes.as_object().filter(|_| base.is_object()) else {
        return changes.clone();
    };
    for (key, change) in changes {
        base[key] = merged(base[key].take(), change);
    }
    base
}

fn cores(count: usize) -> Value {
    json!({"spec": {"containers": [{"resources": {"requests": {"cpu": count.to_string()}}}]}})
}

fn ranked(cores_each: usize, priority: i32) -> Value {
    merged(cores(cores_each), &json!({"spec": {"priority": priority}}))
}

fn term(app: &str, key: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key})
}

fn keeping_away_from(app: &str, key: &str) -> Value {
    json!({"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term(app, key)]}}}})
}

fn crashing() -> Value {
    json!({"status": {"conditions": [], "containerStatuses": [{"restartCount": 3}]}})
}

impl Cluster {
    /// Nodes of four cores. The first letter of a name is its zone.
    fn of(names: &[&str]) -> Self {
        let node = |name: &&str| {
            json!({
                "metadata": {"name": name, "labels": {HOST: name, ZONE: &name[..1]}},
                "status": {"allocatable": {"cpu": "4", "pods": "110"}, "conditions": [{"type": "Ready", "status": "True"}]},
            })
        };
        Self {
            nodes: names.iter().map(node).collect(),
            ..Self::default()
        }
    }

    /// A Deployment with one Ready pod of one core on each of `nodes`.
    fn deploy(mut self, app: &str, nodes: &[&str], changes: Value) -> Self {
        for node in nodes {
            let owner = json!({
                "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-h"), "uid": "1", "controller": true,
            });
            let pod = json!({
                "metadata": {
                    "name": format!("{app}-{}", self.pods.len()), "namespace": "n",
                    "labels": {"app": app, "pod-template-hash": "h"}, "ownerReferences": [owner],
                },
                "spec": {"nodeName": node},
                "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
            });
            self.pods.push(merged(merged(pod, &cores(1)), &changes));
        }
        self.deployments.push(json!({
            "metadata": {"name": app, "namespace": "n"},
            "spec": {"selector": {"matchLabels": {"app": app}}, "template": {}},
        }));
        self
    }

    /// A budget over the app's pods, with the status that its controller would write. Call it after `deploy`.
    fn budget(mut self, app: &str, may_be_down: usize) -> Self {
        let pods: Vec<_> = self
            .pods
            .iter()
            .filter(|pod| pod["metadata"]["labels"]["app"] == app)
            .collect();
        let healthy = pods
            .iter()
            .filter(|pod| pod["status"]["conditions"][0]["status"] == "True")
            .count();
        let desired = pods.len().saturating_sub(may_be_down);
        let status = json!({
            "expectedPods": pods.len(), "currentHealthy": healthy, "desiredHealthy": desired,
            "disruptionsAllowed": healthy.saturating_sub(desired),
        });
        let name = format!("{app}-budget-{}", self.budgets.len());
        self.budgets.push(json!({
            "metadata": {"name": name, "namespace": "n"}, "spec": {"selector": {"matchLabels": {"app": app}}},
            "status": status,
        }));
        self
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn snapshot(&self) -> Snapshot {
        fn add<K: serde::de::DeserializeOwned>(
            snapshot: &mut Snapshot,
            objects: &[Value],
            add: fn(&mut Snapshot, K),
        ) {
            for object in objects {
                add(snapshot, from_value(object.clone()).unwrap());
            }
        }
        let mut snapshot = Snapshot::new(NOW.parse().unwrap());
        add(&mut snapshot, &self.nodes, Snapshot::add_node);
        let (jobs, sets): (Vec<_>, Vec<_>) = self
            .controllers
            .iter()
            .cloned()
            .partition(|it| it["kind"] == "Job");
        add(&mut snapshot, &jobs, Snapshot::add_job);
        add(&mut snapshot, &sets, Snapshot::add_workload);
        add(&mut snapshot, &self.pods, Snapshot::add_pod);
        add(&mut snapshot, &self.budgets, Snapshot::add_budget);
        add(&mut snapshot, &self.volumes, Snapshot::add_volume);
        add(&mut snapshot, &self.deployments, Snapshot::add_deployment);
        snapshot
    }

    fn troubles(&self, leaving: &[&str], departure: Departure) -> Vec<Trouble> {
        forecast(&self.snapshot(), leaving, departure, DrainStyle::default()).0
    }

    fn findings(&self, leaving: &[&str], departure: Departure) -> Vec<Finding> {
        forecast(&self.snapshot(), leaving, departure, DrainStyle::default()).1
    }

    fn causes(&self, leaving: &[&str], departure: Departure) -> Vec<Cause> {
        self.findings(leaving, departure)
            .iter()
            .map(Finding::cause)
            .collect()
    }
}

fn forecast(
    snapshot: &Snapshot,
    leaving: &[&str],
    departure: Departure,
    style: DrainStyle,
) -> (Vec<Trouble>, Vec<Finding>) {
    let templates = if let Departure::Rollout { .. } = departure {
        leaving
    } else {
        &[]
    };
    let model = Model::new(snapshot, |_| style.clone(), templates).unwrap();
    let nodes: Vec<_> = leaving
        .iter()
        .map(|name| model.node_named(name).unwrap())
        .collect();
    let troubles = Forecaster::new(&model).foresee(&nodes, departure).unwrap();
    let findings = Reporter::new(&model, "fleet").findings(&troubles);
    (troubles, findings)
}

/// Each finding's cause and workload for a drain of a1, with a question mark if it has a doubt.
fn said(cluster: &Cluster) -> Vec<String> {
    let line = |it: Finding| {
        let mark = if it.doubt.is_empty() { "" } else { "?" };
        format!("{:?} {}{mark}", it.cause(), it.workload.unwrap().name)
    };
    cluster
        .findings(&["a1"], Departure::InTurn)
        .into_iter()
        .map(line)
        .collect()
}
