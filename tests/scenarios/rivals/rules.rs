//! offramp's drain beside Cluster API's own, on generated pods and MachineDrainRules.
//!
//! Both must evict the same pods in the same order groups. An order group is the pods that the rules give the same
//! `order`. Cluster API does not report its groups, so they are read from the gaps between its evictions.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use offramp_tests::api::merged;
use offramp_tests::audit;

use crate::support::*;

const PODS: usize = 16;
/// Cluster API waits 20 s between order groups, so a gap of at least this long starts a new group.
const GROUP_GAP_SECONDS: i64 = 10;

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

fn any_rule(random: &mut Rng) -> Value {
    let ordered = |order| json!({"behavior": "Drain", "order": order});
    let drain = pick(
        random,
        &[
            ordered(-3),
            ordered(-3),
            ordered(8),
            ordered(8),
            json!({"behavior": "Skip"}),
            json!({"behavior": "WaitCompleted"}),
        ],
    );
    let tier = pick(random, &["a", "b", "c", "d"]);
    let expression = |operator| json!({"matchExpressions": [{"key": "tier", "operator": operator, "values": [tier, "e"]}]});
    let mut pods = json!({
        "selector": pick(random, &[json!({
            "matchLabels": {"tier": tier},
        }), json!({"matchLabels": {"tier": tier}}), expression("In"), expression("NotIn")]),
    });
    if random.u8(..3) == 0 {
        pods["namespaceSelector"] = json!({"matchLabels": {"side": "second"}});
    }
    let machines = [
        json!({"selector": {}}),
        json!({"selector": {"matchLabels": {"pool": "main"}}}),
        json!({"clusterSelector": {"matchLabels": {"absent": "label"}}}),
        json!({"selector": {}}),
    ];
    json!({"spec": {"drain": drain, "pods": [pods], "machines": [pick(random, &machines)]}})
}

/// The same seed makes the same Node in any scene. Returns each pod's namespace.
async fn populate(scene: &Scene, seed: u64) -> BTreeMap<String, String> {
    let mut random = Rng::with_seed(seed);
    let node = scene.machine_with("old", labelled("pool", "main")).await;
    let second = format!("{}-second", scene.name);
    scene
        .workload
        .create("Namespace", &second, labelled("side", "second"))
        .await;
    for rule in 0..5 {
        scene
            .management
            .create(
                "MachineDrainRule",
                &format!("rule-{}-{rule}", random.u8(..)),
                any_rule(&mut random),
            )
            .await;
    }
    // Its selector matches no pod, and its template no Node, so its controller stays out of this.
    scene
        .create_workload(
            "DaemonSet",
            "daemon",
            json!({}),
            json!({"spec": {"nodeSelector": {"no": "node"}}}),
        )
        .await;
    let anchor = scene
        .workload
        .create("ConfigMap", "anchor", json!({}))
        .await["metadata"]["uid"]
        .clone();
    // Neither offramp nor Cluster API checks an owner's version or UID. The version `apps/v0` does not exist, so the
    // garbage collector leaves these pods alone.
    let owner = |name| {
        json!({
            "metadata": {
                "ownerReferences": [{
                    "apiVersion": "apps/v0",
                    "kind": "DaemonSet",
                    "name": name,
                    "uid": anchor,
                    "controller": true,
                }],
            },
        })
    };
    let drain_label = |value| labelled(capi::DRAIN_LABEL, value);
    let traits = [
        owner("daemon"),
        owner("gone"),
        annotated("kubernetes.io/config.mirror", "x"),
        annotated(sim::FINISHED, ""),
        json!({"spec": {"volumes": [{"name": "tmp", "emptyDir": {}}]}}),
        drain_label("Skip"),
        drain_label("wait-completed"),
        drain_label("other"),
    ];

    let mut namespaces = BTreeMap::new();
    for index in 0..PODS {
        let mut pod = merged(
            labelled("tier", pick(&mut random, &["a", "b", "c", "d", "e"])),
            &json!({"spec": {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}}),
        );
        for _ in 0..random.usize(..3) {
            pod = merged(pod, &pick(&mut random, &traits));
        }
        let name = format!("pod-{index:02}");
        let kube = scene
            .workload
            .within(pick(&mut random, &[&scene.name, &second]));
        kube.create("Pod", &name, pod).await;
        namespaces.insert(name, kube.namespace);
    }
    for (pod, namespace) in &namespaces {
        scene
            .workload
            .within(namespace)
            .until("Pod", pod, "has started", |pod| {
                pod["status"]["phase"] != "Pending"
            })
            .await;
    }
    namespaces
}

/// The first accepted eviction of each pod, in order of time. An eviction that is under way when a call ends may be
/// sent again by the next call, so repeats are dropped. Asserts that `agent` sent them all.
fn evictions_by(scene: &Scene, agent: &str) -> Vec<audit::Request> {
    let mut evictions = scene.lab.workload.audit(&scene.name);
    evictions.retain(|request| request.resource == "pods/eviction");
    assert!(
        evictions
            .iter()
            .all(|eviction| eviction.agent == agent && [201, 404].contains(&eviction.code)),
        "{evictions:?}"
    );
    evictions.sort_by_key(|eviction| eviction.time);
    let mut evicted = BTreeSet::new();
    evictions.retain(|eviction| eviction.code == 201 && evicted.insert(eviction.name.clone()));
    evictions
}

/// Returns how many order groups there were.
async fn compare(seed: u64) -> usize {
    let (ours, theirs) = (
        Scene::managed(&format!("diff-ours-{seed}")).await,
        Scene::unmanaged(&format!("diff-capi-{seed}")).await,
    );
    let _offramp = ours.offramp().await;
    let (our_pods, their_pods) = tokio::join!(populate(&ours, seed), populate(&theirs, seed));
    ours.remove("old").await;
    theirs.management.delete("Machine", "old").await;
    let plan = ours
        .record("old", "has a plan", |record| !record.plan.is_empty())
        .await
        .plan;
    cluster_api_reaches(&theirs, "old", "DrainingNode").await;
    // Neither drain evicts a pod that it waits to complete, so the test deletes those. Cluster API also waits for such
    // pods once they have finished, so they are deleted too.
    for waited in plan
        .iter()
        .filter(|pod| pod.action == "WaitForCompletion" || pod.why == "finished")
    {
        for (scene, pods) in [(&ours, &our_pods), (&theirs, &their_pods)] {
            scene
                .workload
                .within(&pods[&waited.pod.name])
                .delete("Pod", &waited.pod.name)
                .await;
        }
    }
    tokio::join!(
        ours.finished("old"),
        theirs.management.gone("Machine", "old")
    );

    let theirs = evictions_by(&theirs, "capi-host");
    let groups =
        theirs.chunk_by(|a, b| b.time.duration_since(a.time).as_secs() < GROUP_GAP_SECONDS);
    let groups: Vec<BTreeSet<&str>> = groups
        .map(|group| {
            group
                .iter()
                .map(|eviction| eviction.name.as_str())
                .collect()
        })
        .collect();
    let planned = plan
        .iter()
        .filter(|pod| pod.action == "Evict")
        .collect::<Vec<_>>();
    let planned = planned
        .chunk_by(|a, b| a.order == b.order)
        .map(|group| group.iter().map(|pod| pod.pod.name.as_str()).collect());
    assert_eq!(planned.collect::<Vec<BTreeSet<_>>>(), groups, "seed {seed}");

    let done = evictions_by(&ours, "offramp-drain");
    let group_of = |eviction: &audit::Request| {
        groups
            .iter()
            .position(|group| group.contains(eviction.name.as_str()))
            .unwrap()
    };
    assert!(
        done.len() == theirs.len() && done.iter().map(group_of).is_sorted(),
        "seed {seed}: {done:?}"
    );
    groups.len()
}

#[tokio::test]
async fn both_evict_the_same_pods_in_the_same_groups() {
    let groups = futures::future::join_all([1, 2, 3, 4].map(compare)).await;
    assert!(
        groups.iter().sum::<usize>() >= 8,
        "the seeds must exercise ordering: {groups:?}"
    );
}
