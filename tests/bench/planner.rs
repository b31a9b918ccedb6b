//! The scale-planner's choices beside Cluster API's policies and a brute-force optimum.

use fastrand::Rng;
use offramp::scale_planner::v1::{self as api, Strategy};
use offramp_clusters::SnapshotMemory;
use offramp_scale_planner::{PlanInput, plan};
use serde_json::{Value, json};

use crate::report::{at_most, heading};

const CLUSTERS: u64 = 200;

/// Every pod takes one of a Node's slots, so whether pods fit is a matter of counting.
struct Machine {
    zone: usize,
    /// Pods that can move to any zone.
    free_pods: usize,
    /// Pods whose volumes keep them in this zone.
    zonal_pods: usize,
    /// One of its pods has a budget that allows no eviction.
    blocks: bool,
    age_hours: u64,
}

struct Cluster {
    machines: Vec<Machine>,
    slots: usize,
}

/// The result of removing some Machines.
struct Score {
    /// No drain blocks, and every pod finds a slot.
    is_clean: bool,
    /// The sum of the squares of the zones' sizes afterwards, which is least when they are even.
    imbalance: usize,
    pods_moved: usize,
}

impl Cluster {
    fn generate(random: &mut Rng, size: usize, slots: usize, pods: std::ops::Range<usize>) -> Self {
        let machine = |_| {
            let pods = random.usize(pods.clone());
            let zonal_pods = random.usize(..4).saturating_sub(1);
            Machine {
                zone: random.usize(..3),
                free_pods: pods - zonal_pods,
                zonal_pods,
                blocks: random.u8(..8) == 0,
                age_hours: random.u64(1..2000),
            }
        };
        Self {
            machines: (0..size).map(machine).collect(),
            slots,
        }
    }

    fn snapshot(&self) -> api::Snapshot {
        let [mut machines, mut nodes, mut pods, mut budgets, mut volumes] =
            [const { Vec::<String>::new() }; 5];
        let push = |list: &mut Vec<String>, object: Value| list.push(object.to_string());
        for (index, machine) in self.machines.iter().enumerate() {
            let name = format!("m{index:05}");
            let zone = json!({"topology.kubernetes.io/zone": machine.zone.to_string()});
            let created = now() - offramp_tests::seconds(machine.age_hours * 3600);
            let ready = json!([{"type": "Ready", "status": "True"}]);
            push(
                &mut machines,
                json!({"metadata": {"name": name, "creationTimestamp": created}, "status": {"nodeRef": {"name": name}}}),
            );
            push(
                &mut nodes,
                json!({
                    "metadata": {"name": name, "labels": zone},
                    "status": {"allocatable": {"cpu": self.slots.to_string(), "pods": "110"}, "conditions": ready},
                }),
            );
            for slot in 0..machine.free_pods + machine.zonal_pods {
                let pod = format!("{name}-{slot}");
                let mut mounts = json!([]);
                if slot < machine.zonal_pods {
                    mounts = json!([{"name": "data", "persistentVolumeClaim": {"claimName": pod}}]);
                    push(
                        &mut volumes,
                        json!({"metadata": {"labels": zone}, "spec": {"claimRef": {"namespace": "apps", "name": pod}}}),
                    );
                }
                let owners = json!([{
                    "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "app", "uid": "1", "controller": true,
                }]);
                let spec = json!({
                    "nodeName": name, "volumes": mounts,
                    "containers": [{"name": "app", "resources": {"requests": {"cpu": "1"}}}],
                });
                let metadata = json!({"name": pod, "namespace": "apps", "labels": {"app": pod}, "ownerReferences": owners});
                push(
                    &mut pods,
                    json!({"metadata": metadata, "spec": spec, "status": {"phase": "Running", "conditions": ready}}),
                );
            }
            let status = json!({
                "currentHealthy": 2, "expectedPods": 2, "desiredHealthy": 1 + u8::from(machine.blocks),
                "disruptionsAllowed": u8::from(!machine.blocks),
            });
            push(
                &mut budgets,
                json!({
                    "metadata": {"name": name, "namespace": "apps"},
                    "spec": {"selector": {"matchLabels": {"app": format!("{name}-0")}}}, "status": status,
                }),
            );
        }
        let list =
            |items: Vec<String>| format!(r#"{{"items":[{}]}}"#, items.join(",")).into_bytes();
        api::Snapshot {
            machines: list(machines),
            nodes: list(nodes),
            pods: list(pods),
            pod_disruption_budgets: list(budgets),
            persistent_volumes: list(volumes),
        }
    }

    /// Scores a choice of victims by counting slots. It shares no code with the planner.
    fn judge(&self, is_victim: impl Fn(usize) -> bool) -> Score {
        // By zone: the free slots that remain, the pods that must stay in it, and the Machines that remain.
        let mut room = [0; 3];
        let mut zonal = [0; 3];
        let mut left = [0; 3];
        let mut moved = 0;
        let mut blocks = false;
        for (index, machine) in self.machines.iter().enumerate() {
            if is_victim(index) {
                zonal[machine.zone] += machine.zonal_pods;
                moved += machine.free_pods + machine.zonal_pods;
                blocks |= machine.blocks;
            } else {
                room[machine.zone] += self.slots - machine.free_pods - machine.zonal_pods;
                left[machine.zone] += 1;
            }
        }
        let fits = moved <= room.iter().sum() && (0..3).all(|zone| zonal[zone] <= room[zone]);
        Score {
            is_clean: fits && !blocks,
            imbalance: left.iter().map(|count| count * count).sum(),
            pods_moved: moved,
        }
    }
}

fn now() -> jiff::Timestamp {
    "2026-06-01T00:00:00Z".parse().unwrap()
}

pub fn run() {
    heading(&format!(
        "Scale-downs of {CLUSTERS} generated clusters, of 6 to 18 Machines"
    ));
    for strategy in [
        Strategy::Random,
        Strategy::Oldest,
        Strategy::Newest,
        Strategy::LeastDisruption,
    ] {
        let mut hurting = 0_u32;
        let mut avoidable = 0_u32;
        let mut pods = 0_usize;
        let mut worst = 1.0_f64;
        for seed in 0..CLUSTERS {
            let mut random = Rng::with_seed(seed);
            let size = random.usize(6..19);
            let cluster = Cluster::generate(&mut random, size, 10, 3..11);
            let count = random.usize(1..=size / 3);
            let victims = plan(
                &PlanInput::decode(&cluster.snapshot(), &SnapshotMemory::unlimited()).unwrap(),
                size - count,
                strategy,
                now(),
            )
            .victims;
            let planned = cluster.judge(|index| {
                victims
                    .iter()
                    .any(|victim| victim.machine == format!("m{index:05}"))
            });
            // Every possible set of victims, as a bit mask over the Machines.
            let sets = (0..1_u32 << size).filter(|set| set.count_ones() as usize == count);
            let clean_sets: Vec<_> = sets
                .map(|set| cluster.judge(|index| set >> index & 1 == 1))
                .filter(|score| score.is_clean)
                .collect();
            hurting += u32::from(!planned.is_clean);
            avoidable += u32::from(!planned.is_clean && !clean_sets.is_empty());
            pods += planned.pods_moved;
            // A clean plan is compared with the clean sets that leave the zones as balanced as it does.
            let best = clean_sets
                .iter()
                .filter(|score| planned.is_clean && score.imbalance == planned.imbalance)
                .map(|score| score.pods_moved)
                .min();
            worst = worst.max(best.map_or(1.0, |best| planned.pods_moved as f64 / best as f64));
        }
        println!(
            "  {:<18}{hurting:4} block or strand, {avoidable:3} of them avoidably;{pods:6} pods moved",
            format!("{strategy:?}")
        );
        if strategy == Strategy::LeastDisruption {
            at_most("avoidable", avoidable.into(), 0.0);
            at_most("pods moved over the optimum, at worst", worst, 1.1);
        }
    }
}
