//! A workload API that is gone, cut, stalled or restarted.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams};
use offramp::client::DrainClient;
use offramp_kinds::node::EXCLUDE_FROM_LOAD_BALANCERS;
use offramp_tests::control_plane::SECOND_ADMIN_TOKEN;
use offramp_tests::relay::Relay;

use crate::support::*;

fn short_timeouts() -> Value {
    orchestrator(json!({"unreachableClusterTimeout": "5s", "fallbackAfter": "18s"}))
}

/// Waits until Cluster API reports that it cannot reach the workload cluster. The condition is also False on a new
/// Cluster, until the first probe succeeds, so its message is checked too.
async fn probe_fails(scene: &Scene) {
    scene
        .management
        .until("Cluster", CLUSTER, "is cut off", |cluster| {
            let probe = condition(cluster, "RemoteConnectionProbe");
            probe["status"] == "False" && probe["message"].to_string().contains("probe failed")
        })
        .await;
}

#[tokio::test]
async fn a_machine_goes_without_its_load_balancer_and_its_node_follows_later() {
    let scene = Scene::managed("balancer-gone").await;
    let mut offramp = scene.offramp_with(short_timeouts()).await;
    let node = scene.machine("old").await;
    scene.pod("app", &node, json!({})).await;
    scene.link.set(Link::Cut);
    probe_fails(&scene).await;

    scene.remove("old").await;
    scene.blocked_by("old", "ApiUnreachable").await;
    scene.management.gone("Machine", "old").await;
    let record = scene
        .record("old", "has tried the Node", |record| {
            record.node_deletion_attempts > 0
        })
        .await;

    assert_eq!(
        [
            ending(&record, Step::Drain),
            ending(&record, Step::VolumeWait)
        ],
        [(Some(Outcome::Skipped), "ClusterUnreachable"); 2]
    );
    assert!(
        (4..=6).contains(&record.node_deletion_attempts),
        "at 0, 2, ... 10 s, less any that load delays"
    );
    for reason in ["ClusterUnreachable", "NodeLeftBehind"] {
        assert_eq!(scene.event(reason).await["type"], "Warning");
    }
    assert!(
        offramp
            .metric("node-deletion", "offramp_rpc_duration_seconds_sum")
            .await
            >= 10.0
    );
    scene
        .on_management("why")
        .await
        .exits(0)
        .says("NodeDeletion");

    // The Machine is gone, so after a restart only the record tells the orchestrator that the Node must be deleted.
    offramp.process("orchestrator").restart();
    // Cluster API may make one more pass from a stale cache, and could delete the Node itself. So the link stays cut
    // until offramp has tried again, by when Cluster API has given up.
    scene
        .record("old", "has tried again", |later| {
            later.node_deletion_attempts > record.node_deletion_attempts
        })
        .await;
    scene.link.set(Link::Open);
    assert_eq!(
        scene.finished("old").await.outcome(Step::NodeDeletion),
        Some(Outcome::Done)
    );
    let deletion = scene
        .requests()
        .into_iter()
        .find(|request| request.verb == "delete" && request.name == node)
        .unwrap();
    assert_eq!(
        (deletion.agent.as_str(), deletion.code),
        ("offramp-node-deletion", 200)
    );
}

#[tokio::test]
async fn a_link_cut_after_a_long_drain_neither_holds_the_machine_nor_orphans_its_node() {
    let scene = Scene::managed("cut-after").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    // Cluster API retries a Node's deletion only for 10 s from the Machine's deletion. This pod takes longer than that
    // to stop, so the retries are left to offramp.
    scene
        .pod("app", &node, annotated(sim::STOP_MS, "11000"))
        .await;
    scene
        .management
        .annotate("LabMachine", "old", sim::HOLD, "")
        .await;
    scene.remove("old").await;
    eventually("the passed check is pinned", async || {
        has_annotation(&scene, "old", capi::EXCLUDE_VOLUME_WAIT).await
    })
    .await;
    let is_labelled =
        |node: &Value| node["metadata"]["labels"][EXCLUDE_FROM_LOAD_BALANCERS].is_string();
    scene
        .workload
        .until("Node", &node, "leaves the load balancers", is_labelled)
        .await;

    scene.link.set(Link::Cut);
    scene
        .management
        .annotate("LabMachine", "old", sim::HOLD, Value::Null)
        .await;
    scene.management.gone("Machine", "old").await;
    assert!(scene.workload.exists("Node", &node).await);
    scene.link.set(Link::Open);
    assert_offramp_drained(&scene, &scene.finished("old").await);
    assert!(!scene.workload.exists("Node", &node).await);
}

#[tokio::test]
async fn a_link_cut_in_mid_drain_holds_the_machine() {
    let scene = Scene::managed("cut-midway").await;
    // Cluster API needs about a minute to agree that the link is cut. Until then offramp would fall back.
    let limits = json!({"unreachableClusterTimeout": "5s", "fallbackAfter": "90s"});
    let _offramp = scene.offramp_with(orchestrator(limits)).await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    scene.link.set(Link::Cut);
    stays(seconds(105), "the hook holds", async || {
        has_annotation(&scene, "old", marks::HOOK).await
    })
    .await;
    assert!(
        scene
            .blocked_by("old", "ApiUnreachable")
            .await
            .remedy
            .contains(capi::EXCLUDE_DRAIN)
    );

    unblock(&scene).await;
    scene.link.set(Link::Open);
    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn a_missing_secret_is_a_blocker_and_never_a_reason_to_skip() {
    let scene = Scene::managed("no-secret").await;
    let _offramp = scene.offramp_with(short_timeouts()).await;
    let node = scene.machine("old").await;
    scene.pod("app", &node, json!({})).await;
    scene.link.set(Link::Cut);
    scene.management.delete("Secret", "prod-kubeconfig").await;
    scene.remove("old").await;

    assert!(
        scene
            .blocked_by("old", "BadCredentials")
            .await
            .message
            .contains("prod-kubeconfig does not exist")
    );
    let record = scene
        .record("old", "falls back", |record| record.handover.is_some())
        .await;
    assert_eq!(
        ending(&record, Step::Drain),
        (Some(Outcome::FellBack), "DrainFailing")
    );
    stays(seconds(5), "the Machine stays", async || {
        scene.management.exists("Machine", "old").await
            && !has_annotation(&scene, "old", capi::EXCLUDE_DRAIN).await
    })
    .await;
}

#[tokio::test]
async fn a_rotated_kubeconfig_is_picked_up() {
    let scene = Scene::managed("rotation").await;
    let mut offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    let rotate = async |token| {
        let kubeconfig = scene
            .lab
            .workload
            .kubeconfig(scene.link.port, token, "default");
        scene
            .management
            .patch(
                "Secret",
                "prod-kubeconfig",
                json!({"stringData": {"value": kubeconfig}}),
            )
            .await;
    };

    rotate("expired-secret-token").await;
    scene.blocked_by("old", "BadCredentials").await;
    rotate(SECOND_ADMIN_TOKEN).await;
    unblock(&scene).await;
    assert_offramp_drained(&scene, &scene.finished("old").await);

    let written = [
        offramp.process("drain").log(),
        offramp.process("orchestrator").log(),
        json!(scene.management.list("Event", "").await).to_string(),
    ];
    assert!(written.iter().all(|text| !text.contains("secret-token")));
}

#[tokio::test]
async fn stalled_clusters_hold_up_no_other() {
    let scene = Scene::managed("stalled").await;
    let _offramp = scene.offramp().await;
    let stalled = Relay::to(scene.lab.workload.port).await;
    let others = ["s0", "s1", "s2", "s3"];
    for cluster in others {
        scene
            .add_cluster(cluster, stalled.port, labelled(marks::MODE, "manage"))
            .await;
    }
    futures::future::join_all(
        others.map(|name| scene.machine_with(name, json!({"spec": {"clusterName": name}}))),
    )
    .await;
    let node = scene.machine("old").await;
    scene.pod("app", &node, json!({})).await;

    stalled.set(Link::Stalled);
    futures::future::join_all(others.map(|machine| scene.remove(machine))).await;
    scene.remove("old").await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
    for machine in others {
        scene.blocked_by(machine, "ApiUnreachable").await;
    }
}

#[tokio::test]
async fn an_api_restart_and_a_late_pod_are_survived() {
    let scene = Scene::on(
        Lab::private(),
        "api-restart",
        labelled(marks::MODE, "manage"),
    )
    .await;
    let _offramp = scene.offramp().await;
    let node = blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    scene.lab.workload.restart_api_server().await;
    scene
        .workload
        .create(
            "Pod",
            "late",
            json!({"spec": {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}}),
        )
        .await;
    scene.workload.gone("Pod", "late").await;
    assert_eq!(
        scene.workload.get("Node", &node).await["spec"]["unschedulable"],
        true
    );
    let held = name(&scene.pods("held").await[0]).to_owned();
    unblock(&scene).await;
    assert_eq!(
        scene.finished("old").await.outcome(Step::Drain),
        Some(Outcome::Done)
    );
    // Only these two pods are checked. A scheduler that missed the cordon during the restart may bind a replacement to
    // the Node later, and Cluster API's own check then evicts that one.
    let evictions = scene.evictions();
    for pod in ["late", &held] {
        let mut of_pod = evictions
            .iter()
            .filter(|eviction| eviction.name == pod)
            .peekable();
        assert!(
            of_pod.peek().is_some() && of_pod.all(|it| it.agent == "offramp-drain"),
            "{pod}: {evictions:?}"
        );
    }
}

#[tokio::test]
async fn an_eviction_that_outlasts_its_call_is_not_cut_off() {
    let scene = Scene::unmanaged("slow-eviction").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let node = scene.machine("old").await;
    scene.deploy("web", 1, json!({})).await;
    // This webhook never answers, and the API server goes on without it once the call below has ended.
    let silent = Relay::to(scene.lab.workload.port).await;
    silent.set(Link::Stalled);
    let webhook = json!({
        "name": "slow.lab.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": format!("https://127.0.0.1:{}", silent.port)}, "timeoutSeconds": 4, "failurePolicy": "Ignore",
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.name}},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods/eviction"]}],
    });
    scene
        .workload
        .create(
            "ValidatingWebhookConfiguration",
            &scene.name,
            json!({"webhooks": [webhook]}),
        )
        .await;
    let pod = name(&scene.pods("web").await[0]).to_owned();
    let dry_run = EvictParams {
        delete_options: Some(DeleteParams::default().dry_run()),
        ..EvictParams::default()
    };
    let pods = kube::Api::<Pod>::namespaced(scene.workload.client.clone(), &scene.name);
    eventually("the webhook is in force", async || {
        pods.evict(&pod, &dry_run).await.is_ok() && !silent.connections().is_empty()
    })
    .await;

    let client = DrainClient::new(offramp.connect("drain"));
    let before = silent.connections().len();
    eventually("a call has sent the eviction", async || {
        let _ = client.drain(drain_request(&scene, &node), seconds(3)).await;
        silent.connections().len() > before
    })
    .await;
    let first_eviction = async || scene.evictions().into_iter().next();
    let eviction = eventually("it is answered", first_eviction).await;
    assert_eq!(eviction.code, 201);
}
