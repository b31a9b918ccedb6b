//! A Kubernetes client for tests, which reads and writes every kind as plain JSON.
//!
//! A kind's group and scope come from the tables in this file, not from discovery. A kind that they do not list is
//! taken to be a namespaced kind of `v1`. The methods of `Kube` panic on an API error, except for `watch` and those
//! named `try_*`.

use std::{fs, path::Path};

use futures::{Stream, StreamExt};
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
    PostParams,
};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::eventually;

const CAPI: &str = "cluster.x-k8s.io/v1beta2";

fn api_version(kind: &str) -> &'static str {
    match kind {
        "Cluster" | "Machine" | "MachineSet" | "MachineDeployment" | "MachineDrainRule"
        | "MachineHealthCheck" | "MachinePool" => CAPI,
        "LabControlPlane" | "AWSManagedControlPlane" | "KubeadmControlPlane" => {
            "controlplane.cluster.x-k8s.io/v1beta2"
        }
        "KubeadmConfig" => "bootstrap.cluster.x-k8s.io/v1beta2",
        _ if kind.starts_with("Lab") || kind.starts_with("AWS") => {
            "infrastructure.cluster.x-k8s.io/v1beta2"
        }
        "MachineRemoval" | "ClusterTeardown" | "NodeMaintenance" => "offramp.dev/v1alpha1",
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" => "apps/v1",
        "HorizontalPodAutoscaler" => "autoscaling/v2",
        "EndpointSlice" => "discovery.k8s.io/v1",
        "Job" | "CronJob" => "batch/v1",
        "PodDisruptionBudget" => "policy/v1",
        "VolumeAttachment" => "storage.k8s.io/v1",
        "PriorityClass" => "scheduling.k8s.io/v1",
        "Lease" => "coordination.k8s.io/v1",
        "AuthorizationPolicy" => "security.istio.io/v1",
        "NetworkPolicy" => "networking.k8s.io/v1",
        "CustomResourceDefinition" => "apiextensions.k8s.io/v1",
        "Role" | "RoleBinding" | "ClusterRole" | "ClusterRoleBinding" => {
            "rbac.authorization.k8s.io/v1"
        }
        _ if is_admission(kind) => "admissionregistration.k8s.io/v1",
        _ => "v1",
    }
}

fn is_admission(kind: &str) -> bool {
    kind.starts_with("Validating") || kind.starts_with("Mutating")
}

pub fn resource(kind: &str) -> ApiResource {
    let (group, version) = api_version(kind).split_once('/').unwrap_or(("", "v1"));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

fn has_namespace(kind: &str) -> bool {
    let global = [
        "Node",
        "Namespace",
        "PersistentVolume",
        "PriorityClass",
        "VolumeAttachment",
        "CustomResourceDefinition",
    ];
    !(global.contains(&kind)
        || kind.starts_with("ClusterRole")
        || is_admission(kind)
        || kind.ends_with("Identity"))
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

/// The entries of an array that may be absent.
pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// The object's status condition of this type, or JSON null if it has none.
pub fn condition<'a>(object: &'a Value, type_: &str) -> &'a Value {
    items(&object["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == type_)
        .unwrap_or(&Value::Null)
}

pub fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Returns `base` with `changes` laid over it: objects are merged key by key, and any other value replaces the old one.
/// Unlike in a merge patch, a null is kept as a null and does not remove its key.
pub fn merged(mut base: Value, changes: &Value) -> Value {
    let Some(fields) = changes.as_object() else {
        return changes.clone();
    };
    if !base.is_object() {
        return changes.clone();
    }
    for (key, change) in fields {
        base[key] = merged(base[key].take(), change);
    }
    base
}

/// The objects in a YAML text of one or more documents.
pub fn documents(yaml: &str) -> Vec<Value> {
    let parsed = yaml.split("\n---").map(|document| {
        serde_saphyr::from_str::<Value>(document).unwrap_or_else(|error| panic!("{error}"))
    });
    parsed.filter(Value::is_object).collect()
}

/// Every object of every file in a folder.
pub fn manifests(folder: &Path) -> Vec<Value> {
    let files = fs::read_dir(folder)
        .unwrap_or_else(|error| panic!("{}: {error}: run `make tools`", folder.display()));
    files
        .flat_map(|file| documents(&fs::read_to_string(file.unwrap().path()).unwrap()))
        .collect()
}

/// Names are in `namespace`, for kinds that have one. An empty namespace lists and watches all of them.
#[derive(Clone)]
pub struct Kube {
    pub client: Client,
    pub namespace: String,
}

impl Kube {
    pub fn within(&self, namespace: &str) -> Self {
        Self {
            client: self.client.clone(),
            namespace: namespace.to_owned(),
        }
    }

    pub fn api(&self, kind: &str) -> Api<DynamicObject> {
        match has_namespace(kind) && !self.namespace.is_empty() {
            true => Api::namespaced_with(self.client.clone(), &self.namespace, &resource(kind)),
            false => Api::all_with(self.client.clone(), &resource(kind)),
        }
    }

    pub async fn try_create(&self, kind: &str, name: &str, body: Value) -> kube::Result<Value> {
        let object = merged(
            json!({"apiVersion": api_version(kind), "kind": kind, "metadata": {"name": name}}),
            &body,
        );
        self.api(kind)
            .create(
                &PostParams::default(),
                &serde_json::from_value(object).unwrap(),
            )
            .await
            .map(|created| json!(created))
    }

    pub async fn create(&self, kind: &str, name: &str, body: Value) -> Value {
        self.try_create(kind, name, body)
            .await
            .unwrap_or_else(|error| panic!("creating {kind} {name}: {error}"))
    }

    /// Creates or updates a whole manifest, in its own namespace.
    pub async fn apply(&self, object: &Value) {
        let kind = object["kind"].as_str().unwrap();
        let namespace = object["metadata"]["namespace"].as_str();
        let api = self.within(namespace.unwrap_or(&self.namespace)).api(kind);
        let applied = api
            .patch(
                name(object),
                &PatchParams::apply("lab").force(),
                &Patch::Apply(object),
            )
            .await;
        applied.unwrap_or_else(|error| panic!("applying {kind} {}: {error}", name(object)));
    }

    /// Null if it does not exist.
    pub async fn get(&self, kind: &str, name: &str) -> Value {
        json!(self.api(kind).get_opt(name).await.unwrap())
    }

    pub async fn exists(&self, kind: &str, name: &str) -> bool {
        !self.get(kind, name).await.is_null()
    }

    pub async fn list(&self, kind: &str, labels: &str) -> Vec<Value> {
        self.api(kind)
            .list(&ListParams::default().labels(labels))
            .await
            .unwrap()
            .iter()
            .map(|object| json!(object))
            .collect()
    }

    pub async fn try_patch(&self, kind: &str, name: &str, patch: Value) -> kube::Result<()> {
        self.api(kind)
            .patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await
            .map(drop)
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) {
        self.try_patch(kind, name, patch)
            .await
            .unwrap_or_else(|error| panic!("patching {kind} {name}: {error}"));
    }

    /// A JSON null removes the annotation.
    pub async fn annotate(&self, kind: &str, name: &str, key: &str, value: impl Into<Value>) {
        self.patch(
            kind,
            name,
            json!({"metadata": {"annotations": {key: value.into()}}}),
        )
        .await;
    }

    /// Patches the status subresource. The kinds of `v1`, such as Pod and Node, get a strategic merge patch, which
    /// keeps other writers' conditions. Every other kind gets a merge patch, which replaces whole lists.
    pub async fn try_patch_status(&self, kind: &str, name: &str, patch: Value) -> kube::Result<()> {
        let patch = if api_version(kind) == "v1" {
            Patch::Strategic(patch)
        } else {
            Patch::Merge(patch)
        };
        self.api(kind)
            .patch_status(name, &PatchParams::default(), &patch)
            .await
            .map(drop)
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        self.api(kind)
            .delete(name, &DeleteParams::background())
            .await
            .unwrap_or_else(|error| panic!("deleting {kind} {name}: {error}"));
    }

    /// Waits until the object no longer exists.
    pub async fn gone(&self, kind: &str, name: &str) {
        eventually(&format!("{kind} {name} is gone"), async || {
            !self.exists(kind, name).await
        })
        .await;
    }

    /// Waits until the object passes `check`, and returns it. `check` gets JSON null while the object does not exist.
    /// `what` describes the awaited state, for the message of a wait that times out.
    pub async fn until(
        &self,
        kind: &str,
        name: &str,
        what: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Value {
        eventually(&format!("{kind} {name} {what}"), async || {
            Some(self.get(kind, name).await).filter(&check)
        })
        .await
    }

    /// Yields each version of each object of this kind, with whether it still exists: false means that it was deleted.
    pub fn watch(&self, kind: &str) -> impl Stream<Item = (Value, bool)> + Send + use<> {
        let backoff = FixedPause;
        watcher(self.api(kind), watcher::Config::default())
            .backoff(backoff)
            .filter_map(async |event| match event.ok()? {
                watcher::Event::Apply(object) | watcher::Event::InitApply(object) => {
                    Some((json!(object), true))
                }
                watcher::Event::Delete(object) => Some((json!(object), false)),
                watcher::Event::Init | watcher::Event::InitDone => None,
            })
    }
}

/// A watch back-off that does not grow, so that the simulators are back quickly after an API server restarts.
struct FixedPause;

impl Iterator for FixedPause {
    type Item = std::time::Duration;

    fn next(&mut self) -> Option<Self::Item> {
        Some(std::time::Duration::from_millis(500))
    }
}

impl kube::runtime::utils::Backoff for FixedPause {
    fn reset(&mut self) {}
}

/// A plain HTTP request to a loopback port. None if nothing answers with success.
pub async fn http(port: u16, path: &str, body: Option<&Value>) -> Option<String> {
    let mut config = kube::Config::new(format!("http://127.0.0.1:{port}").parse().unwrap());
    config.default_retry = false;
    let client = Client::try_from(config).unwrap();
    let request = match body {
        Some(body) => http::Request::post(path)
            .header("content-type", "application/json")
            .body(body.to_string().into_bytes()),
        None => http::Request::get(path).body(Vec::new()),
    };
    client.request_text(request.unwrap()).await.ok()
}
