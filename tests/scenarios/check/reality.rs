//! The forecast against the real scheduler, disruption controller and eviction API, on generated clusters.
//!
//! Each seed makes a cluster, asks a dry run what a drain would do, and then runs that drain. The forecast may be too
//! pessimistic, which is only printed. It must never pass a drain that then blocks, or miss that pods stay Pending.

use fastrand::Rng;
use futures::StreamExt;
use offramp_tests::api::{items, merged};
use offramp_tests::apps::is_serving;

use super::add_node;
use crate::support::*;

const SEEDS_IN_CI: u64 = 6;
const AT_ONCE: usize = 3;
const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";

/// What the dry run said about one generated cluster, and what the real drain then did.
#[derive(Debug)]
struct Trial {
    seed: u64,
    said_block: bool,
    blocked: bool,
    said_no_room: bool,
    left_pods_pending: bool,
}

#[tokio::test]
async fn no_drain_blocks_that_the_dry_run_passed() {
    let seeds =
        std::env::var("OFFRAMP_FORECASTS").map_or(SEEDS_IN_CI, |count| count.parse().unwrap());
    let _lab = Lab::shared();
    let trials: Vec<_> = futures::stream::iter(0..seeds)
        .map(predict_and_drain)
        .buffered(AT_ONCE)
        .collect()
        .await;
    let seeds_where = |check: fn(&Trial) -> bool| {
        trials
            .iter()
            .filter(|it| check(it))
            .map(|it| it.seed)
            .collect::<Vec<_>>()
    };
    let would_block = seeds_where(|it| it.said_block);
    println!(
        "{seeds} clusters, of which {} \"would block\": {would_block:?}",
        would_block.len()
    );
    println!(
        "\"would block\", but drained: {:?}",
        seeds_where(|it| it.said_block && !it.blocked)
    );
    println!(
        "\"no room\", but all found some: {:?}",
        seeds_where(|it| !it.blocked && it.said_no_room && !it.left_pods_pending)
    );
    println!(
        "pods left Pending, as foreseen: {:?}",
        seeds_where(|it| !it.blocked && it.said_no_room && it.left_pods_pending)
    );
    let none: [u64; 0] = [];
    assert_eq!(
        seeds_where(|it| !it.said_block && it.blocked),
        none,
        "\"would drain\", but blocked"
    );
    assert_eq!(
        seeds_where(|it| !it.blocked && !it.said_no_room && it.left_pods_pending),
        none,
        "unforeseen Pending pods"
    );
    assert!(
        would_block.len() < trials.len(),
        "a forecast that always says \"would block\" is never wrong here"
    );
}

async fn predict_and_drain(seed: u64) -> Trial {
    let mut random = Rng::with_seed(seed);
    let scene = Scene::empty(Lab::shared(), &format!("forecast-{seed}")).await;
    let mut nodes = Vec::new();
    for index in 0..random.usize(3..6) {
        let changes = match random.u8(..6) {
            0 if index > 1 => {
                json!({"spec": {"taints": [{"key": "special", "effect": "NoSchedule"}]}})
            }
            1 => json!({"status": {"allocatable": {"cpu": "4"}}}),
            _ => json!({}),
        };
        nodes.push(add_node(&scene, &index.to_string(), ["a", "b"][index % 2], changes).await);
    }
    for index in 0..random.usize(3..7) {
        add_workload(&scene, index, &mut random).await;
    }
    random.shuffle(&mut nodes);
    let leaving = nodes[..random.usize(1..3)].join(" ");

    let pending_before = pending_once_at_rest(&scene).await;
    let forecast = scene
        .on_workload(&format!("drain {leaving} --dry-run -o json"))
        .await;
    assert!([0, 3].contains(&forecast.code), "{}", forecast.stderr);
    let said_block = forecast.code == 3;
    // A drain that should finish gets as long as any wait in the lab. One that should block uses up its whole timeout,
    // so that is shorter, but still longer than the scheduler's back-off.
    let patience = if said_block { "40s" } else { "150s" };
    let drain = scene
        .on_workload(&format!("drain {leaving} --timeout {patience}"))
        .await;
    assert!([0, 3].contains(&drain.code), "{}", drain.stderr);
    let blocked = drain.code == 3;
    let said_no_room = forecast.stdout.contains("whyNoRoom");
    if said_block != blocked {
        println!("seed {seed}:\n{}\n{}", forecast.stdout, drain.stdout);
    }

    // A pod that was refused a moment ago may be waiting for the scheduler to try again.
    let mut left_pods_pending = false;
    let attempts = if said_no_room { 12 } else { 60 };
    for _ in 0..attempts {
        left_pods_pending = !blocked && pending_once_at_rest(&scene).await > pending_before;
        if !left_pods_pending {
            break;
        }
        tokio::time::sleep(seconds(1)).await;
    }
    Trial {
        seed,
        said_block,
        blocked,
        said_no_room,
        left_pods_pending,
    }
}

async fn add_workload(scene: &Scene, index: usize, random: &mut Rng) {
    let app = format!("app{index}");
    let mut pod = requesting_cores(["500m", "1", "1", "2", "3"][random.usize(..5)]);
    let term = |app: &str, key| json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key});
    let required = |kind: &str, term| {
        json!({
            "spec": {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}},
        })
    };
    let key = [HOST, ZONE][random.usize(..2)];
    let mut kind = "Deployment";
    let mut replicas = random.usize(2..5);
    let rule = match random.u8(..14) {
        0 => required("podAntiAffinity", term(&app, HOST)),
        1 if index > 0 => required("podAntiAffinity", term("app0", HOST)),
        2 if index > 0 => required("podAffinity", term("app0", key)),
        3 | 4 => {
            let policy = ["Honor", "Ignore"][random.usize(..2)];
            let spread = json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": policy});
            json!({"spec": {"topologySpreadConstraints": [merged(term(&app, key), &spread)]}})
        }
        5 => {
            pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
            replicas = 2;
            json!({})
        }
        6 => json!({"spec": {"nodeSelector": {ZONE: "a"}}}),
        7 => json!({"spec": {"tolerations": [{"key": "special", "operator": "Exists"}]}}),
        8 => {
            kind = "StatefulSet";
            replicas = 1;
            let in_zone = json!({
                "nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}],
            });
            scene
                .volume(
                    &app,
                    json!({"spec": {"nodeAffinity": {"required": in_zone}}}),
                )
                .await
        }
        9 if random.bool() => annotated(sim::CRASHING, ""),
        _ => json!({}),
    };
    scene
        .create_workload(
            kind,
            &app,
            json!({"replicas": replicas}),
            merged(pod, &rule),
        )
        .await;
    let budget = match random.u8(..16) {
        0 => Some(json!({"maxUnavailable": 0})),
        1..=8 => Some(json!({"maxUnavailable": 1})),
        9 | 10 => Some(json!({"minAvailable": "50%"})),
        11 | 12 => Some(json!({"minAvailable": 1})),
        _ => None,
    };
    if let Some(budget) = budget {
        scene.budget(&app, &app, budget).await;
    }
    // The next workload may have an affinity or anti-affinity to these pods, so they are scheduled first.
    pending_once_at_rest(scene).await;
}

/// Waits until every pod exists and is Ready, crashing or refused by the scheduler, and every budget has counted them.
/// Returns how many pods the scheduler has refused.
async fn pending_once_at_rest(scene: &Scene) -> usize {
    eventually("the cluster is at rest", async || {
        let mut wanted = 0;
        for kind in ["Deployment", "StatefulSet"] {
            let workloads = scene.workload.list(kind, "").await;
            wanted += workloads
                .iter()
                .map(|it| it["spec"]["replicas"].as_u64().unwrap())
                .sum::<u64>();
        }
        let pods = scene.workload.list("Pod", "").await;
        let is_refused = |pod: &Value| condition(pod, "PodScheduled")["status"] == "False";
        let has_crashed = |pod: &Value| {
            items(&pod["status"]["containerStatuses"])
                .iter()
                .any(|it| it["restartCount"] != 0)
        };
        let is_at_rest = |pod: &Value| {
            !is_deleting(pod) && (is_serving(pod) || is_refused(pod) || has_crashed(pod))
        };
        let has_counted = |budget: &Value| {
            let own: Vec<_> = pods
                .iter()
                .filter(|pod| pod["metadata"]["labels"]["app"] == name(budget))
                .collect();
            let status = &budget["status"];
            status["expectedPods"] == own.len()
                && status["currentHealthy"] == own.iter().filter(|pod| is_serving(pod)).count()
        };
        let is_settled = pods.len() as u64 == wanted
            && pods.iter().all(is_at_rest)
            && scene
                .workload
                .list("PodDisruptionBudget", "")
                .await
                .iter()
                .all(has_counted);
        is_settled.then(|| pods.iter().filter(|pod| is_refused(pod)).count())
    })
    .await
}
