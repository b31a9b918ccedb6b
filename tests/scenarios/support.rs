//! Arrangements and checks that several scenarios share.

use std::time::Duration;

use offramp::Failure;
use offramp::client::{DrainClient, DrainStream};
use offramp::drain::v1::{DrainRequest, DrainResponse, DrainTarget};
pub use offramp_kinds::records::{Outcome, RemovalStatus, Step};
pub use offramp_kinds::{capi, marks};
pub use offramp_tests::api::{condition, is_deleting, name};
use offramp_tests::process::Process;
pub use offramp_tests::relay::Link;
pub use offramp_tests::{CLUSTER, Lab, Scene, eventually, process, seconds, sim, stays};
pub use serde_json::{Value, json};

pub fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

pub fn labelled(key: &str, value: &str) -> Value {
    json!({"metadata": {"labels": {key: value}}})
}

/// The rules of a webhook that guards this operation on pods.
pub fn on_pods(operation: &str) -> Value {
    json!({"rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": ["pods"]}]})
}

pub fn finds_no_node(pod: &Value) -> bool {
    condition(pod, "PodScheduled")["status"] == "False"
}

pub fn start_drain(scene: &Scene, node: &str, flags: &str) -> Process {
    let command = scene.cli("workload", &format!("drain {node} {flags}"));
    Process::start(command, scene.folder.join(format!("{node}.log")))
}

/// Chart values for the orchestrator.
pub fn orchestrator(values: Value) -> Value {
    json!({"orchestrator": values})
}

/// How a step of the removal ended: its outcome and its reason, or `(None, "")` if the record lacks the step.
pub fn ending(record: &RemovalStatus, step: Step) -> (Option<Outcome>, &str) {
    record
        .find(step)
        .map_or((None, ""), |step| (step.outcome, &step.reason))
}

/// Cluster API can drain a Node by itself, so a Machine that is gone does not show that offramp worked. This asserts
/// that the drain is recorded as done, and that offramp made every eviction request, of which there is at least one.
#[track_caller]
pub fn assert_offramp_drained(scene: &Scene, record: &RemovalStatus) {
    assert_eq!(
        record.outcome(Step::Drain),
        Some(Outcome::Done),
        "{record:?}"
    );
    let evictions = scene.evictions();
    assert!(
        !evictions.is_empty()
            && evictions
                .iter()
                .all(|eviction| eviction.agent == "offramp-drain"),
        "{evictions:?}"
    );
}

/// Asserts that offramp sent the workload API no write for this scene. The management cluster is not checked.
#[track_caller]
pub fn assert_offramp_changed_nothing(scene: &Scene) {
    let writes: Vec<_> = scene
        .requests()
        .into_iter()
        .filter(|request| request.is_write() && request.agent.contains("offramp"))
        // Operators act on an eviction even if it is a dry run.
        .filter(|request| !request.is_dry_run || request.resource == "pods/eviction")
        .collect();
    assert!(writes.is_empty(), "{writes:?}");
}

/// Creates Machine `old`, with `machine` laid over it, and returns its Node. The Node runs the only pod of Deployment
/// `held`, whose budget allows no eviction until `unblock` deletes it. Machine `spare` has room for that pod.
pub async fn blocked_machine(scene: &Scene, machine: Value) -> String {
    let node = scene.machine_with("old", machine).await;
    scene.deploy("held", 1, json!({})).await;
    scene
        .budget("held", "held", json!({"minAvailable": 1}))
        .await;
    scene.machine("spare").await;
    node
}

pub async fn unblock(scene: &Scene) {
    scene.workload.delete("PodDisruptionBudget", "held").await;
}

pub async fn has_annotation(scene: &Scene, machine: &str, key: &str) -> bool {
    scene.management.get("Machine", machine).await["metadata"]["annotations"][key].is_string()
}

/// Waits until the Machine's `Deleting` condition, in which Cluster API reports its progress, has this reason.
pub async fn cluster_api_reaches(scene: &Scene, machine: &str, reason: &str) {
    scene
        .management
        .until("Machine", machine, reason, |machine| {
            condition(machine, "Deleting")["reason"] == reason
        })
        .await;
}

pub fn drain_request(scene: &Scene, node: &str) -> DrainRequest {
    let target = DrainTarget {
        cluster: Some(scene.cluster()),
        node: node.to_owned(),
        ..Default::default()
    };
    DrainRequest {
        target: Some(target),
        ..Default::default()
    }
}

/// Reads a stream to its end.
pub async fn last_message(mut stream: DrainStream) -> Result<DrainResponse, Failure> {
    let mut last = None;
    while let Some(progress) = stream.next().await? {
        last = Some(progress);
    }
    Ok(last.expect("the stream ended with no message"))
}

pub trait StreamedDrain {
    /// One call of `StreamDrain`, which is the call that the orchestrator and the CLI make. Returns its last message.
    async fn streamed_drain(
        &self,
        request: DrainRequest,
        deadline: Duration,
    ) -> Result<DrainResponse, Failure>;
}

impl StreamedDrain for DrainClient {
    async fn streamed_drain(
        &self,
        request: DrainRequest,
        deadline: Duration,
    ) -> Result<DrainResponse, Failure> {
        last_message(self.stream_drain(request, deadline).await?).await
    }
}

/// A token for a ServiceAccount that has the chart's caller roles `roles` in the scene's namespace.
pub async fn caller(scene: &Scene, account: &str, roles: &[&str]) -> String {
    scene
        .management
        .create("ServiceAccount", account, json!({}))
        .await;
    for role in roles {
        let role_ref = json!({"kind": "ClusterRole", "name": format!("{}-{role}", scene.name)});
        let subjects =
            json!([{"kind": "ServiceAccount", "name": account, "namespace": scene.name}]);
        scene
            .management
            .create(
                "RoleBinding",
                &format!("{account}-{role}"),
                json!({"roleRef": role_ref, "subjects": subjects}),
            )
            .await;
    }
    offramp_tests::token(&scene.management, account, &["offramp"]).await
}

pub fn requesting_cores(cores: impl ToString) -> Value {
    json!({"spec": {"containers": [{"name": "app", "image": "app", "resources": {"requests": {"cpu": cores.to_string()}}}]}})
}

/// The commands of a remedy, which stand between backticks.
pub fn commands(text: &str) -> Vec<&str> {
    text.split('`').skip(1).step_by(2).collect()
}

/// Pastes a command into a shell that has kubectl and the plugin, and answers any question with yes.
pub async fn run_as_printed(scene: &Scene, side: &str, command: &str) -> process::Output {
    let answering = format!("echo y | {command}");
    scene.shell(side, &answering).await.exits(0)
}
