use std::collections::BTreeSet;

use offramp::scale_planner::v1::{self as api, HarmKind, Strategy};
use offramp_clusters::SnapshotMemory;
use offramp_forecast::ZONE;
use offramp_kinds::capi::DELETE_MACHINE;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

const NOW: &str = "2026-06-01T00:00:00Z";
const STRATEGIES: [Strategy; 4] = [
    Strategy::LeastDisruption,
    Strategy::Oldest,
    Strategy::Newest,
    Strategy::Random,
];

/// Each Node has room for four pods, and is named after its Machine.
#[derive(Clone, Debug, Default)]
struct Cluster {
    machines: Vec<Value>,
    nodes: Vec<Value>,
    pods: Vec<Value>,
    budgets: Vec<Value>,
    volumes: Vec<Value>,
}

impl Cluster {
    /// For each Machine: its name, its zone and how many pods it has.
    fn of(machines: &[(&str, &str, usize)]) -> Self {
        let mut cluster = Self::default();
        for (name, zone, pods) in machines {
            cluster
                .machines
                .push(json!({"metadata": {"name": name}, "status": {"nodeRef": {"name": name}}}));
            let status = json!({"allocatable": {"cpu": "4", "pods": "110"}, "conditions": [{"type": "Ready", "status": "True"}]});
            cluster.nodes.push(
                json!({"metadata": {"name": name, "labels": {ZONE: zone}}, "status": status}),
            );
            cluster.pods.extend((0..*pods).map(|index| json!({
                "metadata": {
                    "name": format!("{name}-{index}"), "namespace": "n", "labels": {"on": name},
                    "ownerReferences": [{
                        "apiVersion": "v1", "kind": "ReplicaSet", "name": "r", "uid": "1", "controller": true,
                    }],
                },
                "spec": {"nodeName": name, "containers": [{"name": "c", "resources": {"requests": {"cpu": "1000m"}}}]},
                "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
            })));
        }
        cluster
    }

    fn budget(&mut self, selector: Value, desired: i32, expected: i32) {
        let status = json!({
            "currentHealthy": expected, "desiredHealthy": desired, "expectedPods": expected,
            "disruptionsAllowed": expected - desired,
        });
        self.budgets.push(json!({
            "metadata": {"name": format!("b{}", self.budgets.len()), "namespace": "n"}, "spec": {"selector": selector},
            "status": status,
        }));
    }

    fn plan(&self, replicas: usize, strategy: Strategy) -> Plan {
        let list = |items: &[Value]| json!({"items": items}).to_string().into_bytes();
        let sent = api::Snapshot {
            machines: list(&self.machines),
            nodes: list(&self.nodes),
            pods: list(&self.pods),
            pod_disruption_budgets: list(&self.budgets),
            persistent_volumes: list(&self.volumes),
        };
        plan(
            &PlanInput::decode(&sent, &SnapshotMemory::unlimited()).unwrap(),
            replicas,
            strategy,
            NOW.parse().unwrap(),
        )
    }

    fn victims(&self, replicas: usize) -> Vec<String> {
        self.plan(replicas, Strategy::Unspecified)
            .victims
            .into_iter()
            .map(|victim| victim.machine)
            .collect()
    }
}

#[test]
fn a_machine_on_hold_goes_last_and_the_plan_says_so_when_it_must_go() {
    let hold = offramp_kinds::marks::pace::HOLD;
    let mut cluster = Cluster::of(&[("a", "z", 0), ("b", "z", 1), ("c", "z", 1)]);
    let told_of_hold = |cluster: &Cluster, replicas, strategy| {
        let victims = cluster.plan(replicas, strategy).victims;
        let held = victims.iter().find(|it| it.machine == "a")?;
        Some(
            held.harms
                .iter()
                .any(|it| it.kind() == HarmKind::Protected && it.message.contains(hold)),
        )
    };
    cluster.machines[0]["status"]["conditions"] =
        json!([{"type": "NodeHealthy", "status": "False"}]);
    for strategy in STRATEGIES {
        cluster.machines[0]["metadata"]["annotations"] = json!({hold: "true"});
        let told = [2, 1, 0].map(|replicas| told_of_hold(&cluster, replicas, strategy));
        assert_eq!(told, [None, None, Some(true)], "{strategy:?}");
        cluster.machines[0]["metadata"]["annotations"][DELETE_MACHINE] = json!("yes");
        assert_eq!(
            told_of_hold(&cluster, 2, strategy),
            Some(true),
            "{strategy:?}"
        );
    }
}

#[test]
fn the_fullest_zone_gives_up_a_machine() {
    let plan = Cluster::of(&[
        ("a1", "a", 2),
        ("a2", "a", 2),
        ("b1", "b", 2),
        ("b2", "b", 1),
        ("c1", "c", 0),
    ])
    .plan(4, Strategy::Unspecified);
    assert_eq!(plan.victims[0].machine, "b2");
    assert_eq!(
        plan.zones
            .iter()
            .map(|zone| (zone.before, zone.after))
            .collect::<Vec<_>>(),
        [(2, 2), (2, 1), (1, 1)]
    );
}

#[test]
fn the_cheapest_machine_is_passed_over_if_it_would_hurt() {
    let in_zone_b = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}]});
    type Arrange<'a> = &'a dyn Fn(&mut Cluster);
    let cases: [(HarmKind, Arrange); 9] = [
        (HarmKind::BlocksDrain, &|it| {
            it.budget(json!({"matchLabels": {"on": "cheap"}}), 1, 1)
        }),
        (
            HarmKind::Protected,
            &|it| {
                it.nodes[0]["metadata"]["annotations"] =
                    json!({"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"})
            },
        ),
        (
            HarmKind::Protected,
            &|it| {
                it.pods[0]["metadata"]["annotations"] =
                    json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": "False"})
            },
        ),
        (HarmKind::Protected, &|it| {
            it.pods[0]["metadata"]["annotations"] = json!({"karpenter.sh/do-not-disrupt": "true"})
        }),
        (HarmKind::Lost, &|it| {
            it.pods[0]["metadata"]["ownerReferences"] = json!([])
        }),
        (HarmKind::Stranded, &|it| {
            it.pods[0]["spec"]["nodeSelector"] = json!({ZONE: "b"})
        }),
        (HarmKind::Stranded, &|it| {
            it.pods[0]["spec"]["affinity"] = json!({
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": in_zone_b},
            })
        }),
        (
            HarmKind::Stranded,
            &|it| it.nodes[1]["spec"] = json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]}),
        ),
        (HarmKind::Stranded, &|it| {
            it.pods[0]["spec"]["volumes"] =
                json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]);
            it.volumes.push(json!({
                "spec": {"claimRef": {"namespace": "n", "name": "data"}, "nodeAffinity": {"required": in_zone_b}},
            }));
        }),
    ];
    for (index, (kind, arrange)) in cases.into_iter().enumerate() {
        let mut cluster = Cluster::of(&[("cheap", "b", 1), ("dear", "a", 3)]);
        assert_eq!(cluster.victims(1), ["cheap"]);
        arrange(&mut cluster);
        assert_eq!(cluster.victims(1), ["dear"], "case {index}");
        assert_eq!(
            cluster.plan(1, Strategy::Random).victims[0].harms[0].kind(),
            kind,
            "case {index}"
        );
    }
}

#[test]
fn victims_are_judged_as_a_set() {
    // Either GPU Machine may go, but not both: each is the only other place for the other's pod.
    let mut cluster = Cluster::of(&[
        ("gpu1", "a", 1),
        ("gpu2", "a", 1),
        ("plain1", "a", 2),
        ("plain2", "a", 2),
    ]);
    for at in 0..2 {
        cluster.nodes[at]["metadata"]["labels"]["gpu"] = json!("yes");
        cluster.pods[at]["spec"]["nodeSelector"] = json!({"gpu": "yes"});
    }
    assert_eq!(cluster.victims(2), ["gpu1", "plain1"]);

    // The pods of a and b share a budget that lets one go at a time, so removing both would take two rounds.
    let mut cluster = Cluster::of(&[
        ("a", "a", 1),
        ("b", "a", 1),
        ("c", "a", 1),
        ("spare", "a", 2),
    ]);
    cluster.budget(
        json!({"matchExpressions": [{"key": "on", "operator": "In", "values": ["a", "b"]}]}),
        1,
        2,
    );
    assert_eq!(cluster.victims(2), ["c", "a"]);
}

#[test]
fn a_harm_that_every_machine_has_decides_nothing() {
    // Few enough to compare every set, and too many.
    for (size, surplus) in [(3, 1), (40, 20)] {
        let names: Vec<_> = (0..size).map(|at| format!("m{at:02}")).collect();
        let mut cluster = Cluster::of(
            &names
                .iter()
                .map(|name| (name.as_str(), "a", 1))
                .collect::<Vec<_>>(),
        );
        for name in &names {
            cluster.budget(json!({"matchLabels": {"on": name}}), 1, 1);
        }
        cluster.pods[0]["metadata"]["annotations"] =
            json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"});
        assert_eq!(cluster.victims(size - surplus), names[1..=surplus]);
    }
}

#[test]
fn a_marked_machine_that_stays_for_now_is_no_room() {
    let mut cluster = Cluster::of(&[("a", "a", 1), ("b", "a", 0), ("c", "a", 4)]);
    for machine in &mut cluster.machines[..2] {
        machine["metadata"]["annotations"] = json!({DELETE_MACHINE: ""});
    }
    let plan = cluster.plan(2, Strategy::Unspecified);
    assert_eq!(plan.victims[0].harms[0].kind(), HarmKind::Stranded);
}

#[test]
fn a_snapshot_past_a_limit_is_refused() {
    let refusal = |pods: String, mebibytes| {
        let sent = api::Snapshot {
            pods: format!(r#"{{"items":[{pods}]}}"#).into_bytes(),
            ..Default::default()
        };
        PlanInput::decode(&sent, &SnapshotMemory::of_mib(mebibytes))
            .err()
            .unwrap()
            .message
    };
    assert!(refusal(["{}"; 350_000].join(","), 1024).contains("more than 250000 objects"));
    assert!(
        refusal(json!({"notes": "x".repeat(2 << 20)}).to_string(), 1024)
            .contains("larger than 1.5 MiB")
    );
    assert!(refusal(["{}"; 10_000].join(","), 25).contains("needs more than 25 MiB"));
}

#[test]
fn without_the_workload_cluster_the_sets_own_order_is_used() {
    let machines = json!({"items": Cluster::of(&[("b", "a", 0), ("a", "a", 0)]).machines})
        .to_string()
        .into_bytes();
    let plan = plan(
        &PlanInput::decode(
            &api::Snapshot {
                machines,
                ..Default::default()
            },
            &SnapshotMemory::unlimited(),
        )
        .unwrap(),
        1,
        Strategy::Unspecified,
        NOW.parse().unwrap(),
    );
    assert_eq!(
        (plan.strategy(), plan.victims[0].machine.as_str()),
        (Strategy::Random, "a")
    );
    assert!(plan.notes[0].contains("cannot be read"));
}

prop_compose! {
    /// The zone, pods, age in days and oddity of each Machine.
    fn any_cluster(most: usize)(specs in prop::collection::vec((0..3usize, 0..4usize, 1..4u8, 0..12u8), 1..most)) -> Cluster {
        let names: Vec<_> = (0..specs.len()).map(|at| format!("m{at:02}")).collect();
        let machines = specs.iter().zip(&names).map(|(spec, name)| (name.as_str(), ["a", "b", "c"][spec.0], spec.1));
        let mut cluster = Cluster::of(&machines.collect::<Vec<_>>());
        for (at, (_, _, day, oddity)) in specs.into_iter().enumerate() {
            cluster.machines[at]["metadata"]["creationTimestamp"] = json!(format!("2026-05-0{day}T00:00:00Z"));
            match oddity {
                0 => cluster.machines[at]["metadata"]["deletionTimestamp"] = json!(NOW),
                1 => cluster.machines[at]["metadata"]["annotations"] = json!({DELETE_MACHINE: ""}),
                2 => cluster.machines[at]["status"] = json!({}),
                3 => cluster.budget(json!({"matchLabels": {"on": names[at]}}), 1, 1),
                _ => {}
            }
        }
        cluster
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn the_count_is_exact_and_input_order_does_not_matter(
        cluster in any_cluster(30), replicas in 0..30usize, strategy in 0..4usize, seed: u64,
    ) {
        let plan = cluster.plan(replicas, STRATEGIES[strategy]);
        let mut shuffled = cluster.clone();
        let mut random = fastrand::Rng::with_seed(seed);
        for list in [&mut shuffled.machines, &mut shuffled.nodes, &mut shuffled.pods, &mut shuffled.budgets] {
            random.shuffle(list);
        }
        prop_assert_eq!(&shuffled.plan(replicas, STRATEGIES[strategy]), &plan);
        let distinct: BTreeSet<_> = plan.victims.iter().map(|victim| &victim.machine).collect();
        prop_assert_eq!(distinct.len(), cluster.machines.len().saturating_sub(replicas));
        prop_assert!(plan.victims.iter().map(|victim| victim.reason).is_sorted());
    }

    #[test]
    fn a_victim_that_starts_deleting_adds_no_victim(
        mut cluster in any_cluster(12), replicas in 0..12usize, strategy in 0..4usize, which: usize,
    ) {
        let named = |cluster: &Cluster| {
            let victims = cluster.plan(replicas, STRATEGIES[strategy]).victims;
            victims.into_iter().map(|it| it.machine).collect::<BTreeSet<_>>()
        };
        let before = named(&cluster);
        if let Some(victim) = before.iter().nth(which % before.len().max(1)) {
            let machine = cluster.machines.iter_mut().find(|machine| machine["metadata"]["name"] == *victim);
            machine.unwrap()["metadata"]["deletionTimestamp"] = json!(NOW);
        }
        prop_assert_eq!(named(&cluster), before);
    }
}
