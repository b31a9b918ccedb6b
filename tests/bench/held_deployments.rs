//! The connections that one replica of drain keeps open while budgets hold the pods of 1,000 Deployments.

use futures::{StreamExt, future::join_all, stream};
use offramp::BlockerReason;
use offramp::client::DrainClient;
use offramp::drain::v1::{DrainOptions, DrainRequest, DrainTarget, SurgeMode};
use offramp_tests::{Lab, Scene, seconds, sim, within};
use serde_json::json;

use crate::report::{at_most, figure, heading};

const DEPLOYMENTS: usize = 1000;
const NAMESPACES: usize = 100;
const NODES: usize = 20;

pub async fn run() {
    heading("1,000 held Deployments in 100 namespaces, on 20 Nodes that drain at once with surge");
    let scene = &Scene::on(Lab::private(), "held", json!({})).await;
    let mut offramp = scene.install(json!({})).await;
    let nodes = populate(scene).await;
    // The Cluster's kubeconfig leads through the link.
    let port = scene.link.port;
    let of_others = connections_to(port);
    offramp.start(&["drain"]).await;

    // Every Node is cordoned, so no replacement finds room, and each drain goes on until it is dropped.
    let drain = DrainClient::new(offramp.connect("drain"));
    let until_all_surge = async |node: &String| {
        let request = DrainRequest {
            target: Some(DrainTarget {
                cluster: Some(scene.cluster()),
                node: node.clone(),
                ..DrainTarget::default()
            }),
            options: Some(DrainOptions {
                surge: SurgeMode::WhenBlocked.into(),
                ..DrainOptions::default()
            }),
            ..DrainRequest::default()
        };
        let mut stream = drain.stream_drain(request, seconds(300)).await.unwrap();
        loop {
            let progress = stream.next().await.unwrap().unwrap();
            let is_waiting =
                |it: &offramp::Blocker| it.reason() == BlockerReason::WaitingForReplacement;
            if !progress.surges.is_empty() && progress.blockers.iter().all(is_waiting) {
                return stream;
            }
        }
    };
    let _streams = join_all(nodes.iter().map(until_all_surge)).await;
    // A connection stays in the client's pool for 40 s after its last request, so this covers those of the start too.
    let mut samples = Vec::new();
    for _ in 0..60 {
        samples.push(connections_to(port) - of_others);
        tokio::time::sleep(seconds(1)).await;
    }
    assert!(samples[0] > 0.0, "the count misses the watches");
    figure("offramp", "connections", samples.iter().copied());
    figure("offramp", "MiB", [offramp.memory("VmHWM")].into_iter());
    at_most(
        "most open connections",
        samples.into_iter().fold(0.0, f64::max),
        99.0,
    );
}

/// Returns the names of the Nodes, which are cordoned.
async fn populate(scene: &Scene) -> Vec<String> {
    let kube = &scene.workload;
    let nodes: Vec<_> = (0..NODES)
        .map(|index| scene.node(&index.to_string()))
        .collect();
    for node in &nodes {
        kube.create(
            "Node",
            node,
            sim::node(&scene.name, node, &format!("lab://{node}"), "a"),
        )
        .await;
    }
    let namespaces: Vec<_> = (0..NAMESPACES)
        .map(|index| format!("team-{index}"))
        .collect();
    for namespace in &namespaces {
        kube.create("Namespace", namespace, json!({})).await;
    }
    let hold = async |index: usize| {
        let (kube, app) = (
            kube.within(&namespaces[index % NAMESPACES]),
            format!("app-{index}"),
        );
        let (labels, node) = (
            json!({"app": app}),
            json!({"kubernetes.io/hostname": nodes[index % NODES]}),
        );
        let pod = json!({"nodeSelector": node, "containers": [{"name": "app", "image": "app"}]});
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        kube.create("Deployment", &app, json!({"spec": spec})).await;
        let spec = json!({"selector": {"matchLabels": labels}, "minAvailable": 1});
        kube.create("PodDisruptionBudget", &app, json!({"spec": spec}))
            .await;
    };
    stream::iter(0..DEPLOYMENTS)
        .for_each_concurrent(8, hold)
        .await;
    for namespace in &namespaces {
        within(seconds(600), "the budgets count their pods", async || {
            let budgets = kube.within(namespace).list("PodDisruptionBudget", "").await;
            budgets.iter().all(|it| it["status"]["currentHealthy"] == 1)
        })
        .await;
    }
    for node in &nodes {
        kube.patch("Node", node, json!({"spec": {"unschedulable": true}}))
            .await;
    }
    nodes
}

/// Counts the established connections that the drain service could have made: those to `port`, but not this program's.
fn connections_to(port: u16) -> f64 {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let own: Vec<_> = descriptors
        .filter_map(|it| it.path().read_link().ok())
        .collect();
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let is_counted = |row: &&str| {
        let columns: Vec<_> = row.split_whitespace().collect();
        let (remote, state, inode) = (columns[2], columns[3], columns[9]);
        remote.ends_with(&format!(":{port:04X}"))
            && state == "01"
            && !own.contains(&format!("socket:[{inode}]").into())
    };
    table.lines().skip(1).filter(is_counted).count() as f64
}
