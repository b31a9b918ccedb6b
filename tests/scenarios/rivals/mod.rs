//! offramp beside `kubectl drain` and Cluster API. Each situation is set up twice, and wherever the rival
//! finishes, offramp must too, with no more harm.

mod admission;
mod harm;
mod operators;
mod restraint;
mod rules;
mod unsteady;

use std::future::ready;
use std::time::Duration;

use futures::StreamExt;
use offramp_tests::api::Kube;
use tokio_util::task::AbortOnDropHandle;

use self::harm::{Harm, Witness};
use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Rival {
    Kubectl,
    ClusterApi,
}

const DRAIN_FLAGS: &str = "--ignore-daemonsets --timeout=140s";

/// How one of the two drains of a situation went.
struct Drained {
    scene: Scene,
    harm: Harm,
    /// The pods that it had to move, and that were still on the Node in the end.
    remaining_pods: Vec<Value>,
}

/// Like `compare`, for a situation in which offramp must move every pod, and force none. Returns offramp's scene, for
/// further checks.
async fn beside<Alive>(rival: Rival, name: &str, arrange: impl AsyncFn(&Scene) -> Alive) -> Scene {
    let Drained {
        scene,
        remaining_pods,
        ..
    } = compare(rival, name, arrange, async |_| {}).await;
    if rival == Rival::ClusterApi {
        let record = scene.finished("old").await;
        assert_eq!(record.outcome(Step::Drain), Some(Outcome::Done));
        assert!(scene.evictions().iter().all(|it| it.agent != "capi-host"));
        assert_eq!(record.forced, []);
    }
    assert!(
        remaining_pods.is_empty(),
        "offramp finished before its pods had left"
    );
    scene
}

/// Sets a situation up in two scenes, and drains Machine `old` with the rival in one and with offramp in the other.
/// Both must finish, and offramp must do no more harm. Returns offramp's drain.
///
/// `arrange` puts workloads on the Node of Machine `old`, and returns whatever must stay alive during the drain, such
/// as a webhook. A spare Node is added afterwards. `meanwhile` runs beside the drain, and the instance stays until it
/// has ended.
async fn compare<Alive>(
    rival: Rival,
    name: &str,
    arrange: impl AsyncFn(&Scene) -> Alive,
    meanwhile: impl AsyncFn(&Scene),
) -> Drained {
    let drain = async |is_ours: bool| {
        let scene = match is_ours {
            true => Scene::managed(&format!("{name}-ours")).await,
            false => Scene::unmanaged(&format!("{name}-rival")).await,
        };
        let node = scene.machine("old").await;
        let _alive = arrange(&scene).await;
        scene.machine("spare").await;
        let witness = Witness::of(&scene, &node).await;
        assert!(!witness.pods.is_empty());
        match rival {
            Rival::Kubectl => drain_by_hand(&scene, is_ours, &witness, meanwhile(&scene)).await,
            Rival::ClusterApi => delete_machine(&scene, is_ours, &witness, meanwhile(&scene)).await,
        }
        let (harm, remaining_pods) = (witness.harm().await, witness.remaining_pods().await);
        drop(witness);
        Drained {
            scene,
            harm,
            remaining_pods,
        }
    };
    let (ours, theirs) = tokio::join!(Box::pin(drain(true)), Box::pin(drain(false)));
    ours.harm.assert_no_worse_than(&theirs.harm);
    ours
}

async fn drain_by_hand(
    scene: &Scene,
    is_ours: bool,
    witness: &Witness<'_>,
    meanwhile: impl Future<Output = ()>,
) {
    let arguments = format!("drain {} {DRAIN_FLAGS}", scene.node("old"));
    let command = match is_ours {
        true => scene.cli("workload", &arguments),
        false => scene.tool("kubectl", "workload", &arguments),
    };
    tokio::join!(process::run(command), meanwhile).0.exits(0);
    witness.drain_is_over().await;
}

async fn delete_machine(
    scene: &Scene,
    is_ours: bool,
    witness: &Witness<'_>,
    meanwhile: impl Future<Output = ()>,
) {
    let management = &scene.management;
    management
        .annotate("LabMachine", "old", sim::HOLD, "")
        .await;
    let mut _offramp = None;
    if is_ours {
        _offramp = Some(scene.offramp().await);
        scene.hooked("old").await;
    }
    management.delete("Machine", "old").await;
    let drain = async {
        let is_going = |instance: &Value| instance.is_null() || is_deleting(instance);
        management
            .until("LabMachine", "old", "is deleted", is_going)
            .await;
        witness.drain_is_over().await;
    };
    tokio::join!(drain, meanwhile);
    if management.exists("LabMachine", "old").await {
        management
            .annotate("LabMachine", "old", sim::HOLD, Value::Null)
            .await;
    }
    management.gone("Machine", "old").await;
    if is_ours {
        scene.finished("old").await;
    }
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
    panic!("pod {pod} has not left");
}
