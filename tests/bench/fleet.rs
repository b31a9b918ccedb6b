//! A fleet of 100 Clusters: what the orchestrator costs at rest, and whether Clusters whose API stalls slow the drains
//! in the others.

use futures::{StreamExt, stream};
use jiff::Timestamp;
use offramp_kinds::marks;
use offramp_tests::relay::{Link, Relay};
use offramp_tests::{Lab, Scene, api, seconds, sim, within};
use serde_json::{Value, json};

use crate::report::{at_most, figure, heading, median};

const AT_ONCE: usize = 16;
const CLUSTERS: usize = 100;
/// This many Clusters answer. The rest are behind a link that stalls.
const HEALTHY: usize = 60;

/// The idle orchestrator's memory, and its requests in 10 s, not counting those for its Lease.
struct Rest {
    mebibytes: f64,
    requests: f64,
}

struct Run {
    /// With 10 Clusters and 500 Machines.
    tenth: Rest,
    /// With 100 Clusters and 5,000 Machines.
    whole: Rest,
    usual_seconds: f64,
    seconds_beside_stalled: f64,
}

pub async fn run(runs: usize) {
    let runs: Vec<_> = stream::iter(0..runs).then(|_| run_once()).collect().await;
    let show = |label, unit, field: fn(&Run) -> f64| figure(label, unit, runs.iter().map(field));

    heading("The orchestrator at rest, with no Cluster API running");
    let tenth = show("500 Machines", "MiB", |run| run.tenth.mebibytes);
    let whole = show("5,000 Machines", "MiB", |run| run.whole.mebibytes);
    show("in 10 s", "requests beside its Lease", |run| {
        run.tenth.requests + run.whole.requests
    });
    at_most("growth in memory", whole / tenth, 10.0);

    heading("One Machine in each of 60 clusters, until its drain ends");
    let usual = show("alone", "s", |run| run.usual_seconds);
    let beside_stalled = show("beside 40 stalled", "s", |run| run.seconds_beside_stalled);
    at_most("times the usual", beside_stalled / usual, 1.2);
}

async fn run_once() -> Run {
    let scene = Scene::empty(Lab::private(), "fleet").await;
    scene.lab.capi.lock().kill();
    let stalled = Relay::to(scene.lab.workload.port).await;
    let add = async |index: usize| {
        let port = if index >= HEALTHY {
            stalled.port
        } else {
            scene.link.port
        };
        scene
            .add_cluster(
                &format!("c{index}"),
                port,
                json!({"metadata": {"labels": {marks::MODE: "manage"}}}),
            )
            .await
    };
    stream::iter(0..10).for_each_concurrent(AT_ONCE, &add).await;
    let tenth = at_rest(&scene, 0..10).await;
    stream::iter(10..CLUSTERS)
        .for_each_concurrent(AT_ONCE, &add)
        .await;
    let whole = at_rest(&scene, 10..CLUSTERS).await;

    let _offramp = scene.offramp().await;
    stalled.set(Link::Stalled);
    let usual_seconds = drain_times(&scene, "first", HEALTHY).await;
    clear_away(&scene, "first").await;
    Run {
        tenth,
        whole,
        usual_seconds,
        seconds_beside_stalled: drain_times(&scene, "second", CLUSTERS).await,
    }
}

fn bare_machine(cluster: usize, name: &str) -> Value {
    json!({"metadata": {"annotations": {marks::HOOK: "offramp"}}, "spec": {
        "clusterName": format!("c{cluster}"), "providerID": format!("lab://{name}"),
        "bootstrap": {"dataSecretName": "none"},
        "infrastructureRef": offramp_tests::provider_ref("LabCluster", &format!("c{cluster}")),
    }})
}

/// Adds 50 Machines to each of `clusters`, then starts an orchestrator, measures it while idle, and stops it.
async fn at_rest(scene: &Scene, clusters: std::ops::Range<usize>) -> Rest {
    let total = clusters.end * 50;
    let create = async |index: usize| {
        drop(
            scene
                .management
                .create(
                    "Machine",
                    &format!("m{index}"),
                    bare_machine(index / 50, &format!("m{index}")),
                )
                .await,
        )
    };
    stream::iter(clusters.start * 50..total)
        .for_each_concurrent(AT_ONCE, create)
        .await;
    let mut offramp = scene.offramp().await;
    within(seconds(60), "it leads", async || {
        offramp.metric("orchestrator", "offramp_leader").await == 1.0
    })
    .await;
    tokio::time::sleep(seconds(8)).await;
    let since = Timestamp::now();
    tokio::time::sleep(seconds(10)).await;
    let requests = [
        scene.lab.management.audit("offramp-"),
        scene.lab.workload.audit("offramp-"),
    ]
    .concat();
    let requests = requests
        .iter()
        .filter(|request| request.time >= since && request.resource != "leases")
        .count();
    let mebibytes = offramp.process("orchestrator").memory("VmRSS");
    offramp
        .process("orchestrator")
        .signal(offramp_tests::process::Signal::TERM);
    offramp.process("orchestrator").exited().await;
    Rest {
        mebibytes,
        requests: requests as f64,
    }
}

/// Deletes one Machine in each of the first `clusters` Clusters. Returns the median of the seconds from the deletion
/// until the hook came off, over the healthy Clusters.
async fn drain_times(scene: &Scene, round: &str, clusters: usize) -> f64 {
    let name = |cluster: usize| format!("{round}-{cluster}");
    let prepare = async |cluster: usize| {
        let name = name(cluster);
        scene
            .workload
            .create(
                "Node",
                &name,
                sim::node(&scene.name, &name, &format!("lab://{name}"), "a"),
            )
            .await;
        scene.pod(&name, &name, json!({})).await;
        scene
            .management
            .create(
                "Machine",
                &name,
                api::merged(
                    bare_machine(cluster, &name),
                    &json!({"metadata": {"finalizers": ["lab.test/stay"]}}),
                ),
            )
            .await;
        scene
            .management
            .try_patch_status(
                "Machine",
                &name,
                json!({"status": {"nodeRef": {"name": name}}}),
            )
            .await
            .unwrap();
    };
    stream::iter(0..clusters)
        .for_each_concurrent(AT_ONCE, prepare)
        .await;
    tokio::time::sleep(seconds(3)).await;
    let remove = async |cluster: usize| {
        // The deletions come 0.2 s apart, those in the stalled Clusters first.
        tokio::time::sleep(seconds(20) * (clusters - 1 - cluster) as u32 / CLUSTERS as u32).await;
        let deleted = Timestamp::now();
        scene.management.delete("Machine", &name(cluster)).await;
        deleted
    };
    let deleted = futures::future::join_all((0..clusters).map(remove)).await;
    for cluster in 0..HEALTHY {
        let unhooked = |machine: &Value| machine["metadata"]["annotations"][marks::HOOK].is_null();
        scene
            .management
            .until("Machine", &name(cluster), "is drained", unhooked)
            .await;
    }
    // The audit log has the moment at which the hook came off, which polling would blur.
    let requests = scene.lab.management.audit("offramp-orchestrator");
    let took = |cluster: usize| {
        let unhooking = requests
            .iter()
            .rfind(|it| it.resource == "machines" && it.name == name(cluster));
        unhooking
            .unwrap()
            .time
            .duration_since(deleted[cluster])
            .as_secs_f64()
    };
    median((0..HEALTHY).map(took))
}

/// With no Cluster API to finish them, a round's removals would go on loading the lab during the next. A removal
/// ends if its Machine vanishes while the Node is Ready, so the Nodes go last.
async fn clear_away(scene: &Scene, round: &str) {
    let names = || (0..HEALTHY).map(|cluster| format!("{round}-{cluster}"));
    for name in names() {
        scene
            .management
            .patch("Machine", &name, json!({"metadata": {"finalizers": []}}))
            .await;
    }
    for name in names() {
        scene.finished(&name).await;
        scene.workload.delete("Node", &name).await;
    }
    // Drain's watches and connections linger for a while.
    tokio::time::sleep(seconds(35)).await;
}
