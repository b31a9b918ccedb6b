//! offramp beside `kubectl drain` and Cluster API. Each situation is set up twice, and wherever the rival
//! finishes, offramp must too.

mod admission;
mod operators;
mod rules;
mod unsteady;

use std::future::ready;
use std::time::Duration;

use futures::StreamExt;
use offramp_tests::api::Kube;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Rival {
    Kubectl,
    ClusterApi,
}

const DRAIN_FLAGS: &str = "--ignore-daemonsets --timeout=140s";

/// Sets a situation up in two scenes, and drains Machine `old` with the rival in one and with offramp in the other.
/// Both must finish. Returns offramp's scene, for further checks.
///
/// `arrange` puts workloads on the Node of Machine `old`, and returns whatever must stay alive during the drain, such
/// as a webhook. A spare Node is added afterwards.
async fn beside<Alive>(rival: Rival, name: &str, arrange: impl AsyncFn(&Scene) -> Alive) -> Scene {
    let (ours, _) = tokio::join!(ours(rival, name, &arrange), theirs(rival, name, &arrange));
    ours
}

async fn theirs<Alive>(rival: Rival, name: &str, arrange: &impl AsyncFn(&Scene) -> Alive) {
    let scene = Scene::unmanaged(&format!("{name}-rival")).await;
    let (node, _alive) = set_up(&scene, arrange).await;
    if rival == Rival::Kubectl {
        process::run(scene.tool(
            "kubectl",
            "workload",
            &format!("drain {node} {DRAIN_FLAGS}"),
        ))
        .await
        .exits(0);
    } else {
        scene.management.delete("Machine", "old").await;
        scene.management.gone("Machine", "old").await;
    }
}

async fn ours<Alive>(rival: Rival, name: &str, arrange: &impl AsyncFn(&Scene) -> Alive) -> Scene {
    let scene = Scene::managed(&format!("{name}-ours")).await;
    let (node, _alive) = set_up(&scene, arrange).await;
    let before = movable_pods(&scene, &node).await;
    assert!(!before.is_empty());
    if rival == Rival::Kubectl {
        scene
            .on_workload(&format!("drain {node} {DRAIN_FLAGS}"))
            .await
            .exits(0);
    } else {
        let _offramp = scene.offramp().await;
        scene.remove("old").await;
        let record = scene.finished("old").await;
        assert_eq!(record.outcome(Step::Drain), Some(Outcome::Done));
        assert!(scene.evictions().iter().all(|it| it.agent != "capi-host"));
        assert_eq!(record.forced, []);
    }
    let after = movable_pods(&scene, &node).await;
    assert!(
        after.iter().all(|uid| !before.contains(uid)),
        "offramp finished before its pods had left"
    );
    scene
}

async fn set_up<Alive>(scene: &Scene, arrange: &impl AsyncFn(&Scene) -> Alive) -> (String, Alive) {
    let node = scene.machine("old").await;
    let alive = arrange(scene).await;
    scene.machine("spare").await;
    (node, alive)
}

/// The UIDs of the Node's pods, but for those of built-in DaemonSets.
async fn movable_pods(scene: &Scene, node: &str) -> Vec<Value> {
    let is_daemon =
        |owner: &Value| owner["kind"] == "DaemonSet" && owner["apiVersion"] == "apps/v1";
    let pods = scene.workload.list("Pod", "").await.into_iter();
    let movable = pods.filter(|pod| {
        pod["spec"]["nodeName"] == node && !is_daemon(&pod["metadata"]["ownerReferences"][0])
    });
    movable.map(|pod| pod["metadata"]["uid"].clone()).collect()
}

/// Metadata that gives an object an operator's resource as its controller. The garbage collector does not know
/// the kind, and so leaves the object alone.
fn owned_by(api_version: &str, kind: &str) -> Value {
    let owner = json!({"apiVersion": api_version, "kind": kind, "name": "main", "uid": "1", "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// A background task that plays an operator's controller. It runs until it is dropped.
struct Controller {
    _task: AbortOnDropHandle<()>,
}

impl Controller {
    fn start(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(work)),
        }
    }
}

/// A controller that does `act` a few seconds after the Node of Machine `old` is cordoned.
fn after_the_cordon<Acting: Future<Output = ()> + Send>(
    scene: &Scene,
    act: impl FnOnce(Kube) -> Acting + Send + 'static,
) -> Controller {
    let (kube, node) = (scene.workload.clone(), scene.node("old"));
    Controller::start(async move {
        let nodes = kube.watch("Node");
        nodes
            .any(|(it, _)| ready(name(&it) == node && it["spec"]["unschedulable"] == true))
            .await;
        tokio::time::sleep(seconds(4)).await;
        act(kube).await;
    })
}

/// Waits up to 150 s for a pod to be gone. Unlike `Kube::gone`, this can run in a spawned task.
async fn pod_has_left(kube: &Kube, pod: &str) {
    for _ in 0..750 {
        if !kube.exists("Pod", pod).await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
