use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const NODES: [&str; 6] = ["a1", "a2", "a3", "b1", "b2", "c1"];

/// For each workload: the Nodes of its pods, how many its budget lets go, and a number that picks one of the special
/// cases in `cluster`.
type Workloads = Vec<(Vec<usize>, Option<usize>, u8)>;

fn any_workloads(oddities: u8) -> impl Strategy<Value = Workloads> {
    let workload = (
        prop::collection::vec(0..NODES.len(), 1..5),
        prop::option::of(0..3usize),
        0..oddities,
    );
    prop::collection::vec(workload, 1..8)
}

fn cluster(workloads: &Workloads) -> Cluster {
    let mut cluster = Cluster::of(&NODES);
    for (index, (nodes, may_be_down, oddity)) in workloads.iter().enumerate() {
        let app = format!("app{index}");
        let changes = match oddity {
            1 => cores(2),
            2 => keeping_away_from(&app, HOST),
            3 => crashing(),
            4 => json!({"metadata": {"ownerReferences": []}}),
            5 => json!({"spec": {"nodeSelector": {ZONE: "a"}}}),
            _ => json!({}),
        };
        cluster = cluster.deploy(
            &app,
            &nodes.iter().map(|at| NODES[*at]).collect::<Vec<_>>(),
            changes,
        );
        if let Some(may_be_down) = may_be_down {
            cluster = cluster.budget(&app, *may_be_down);
        }
    }
    cluster
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200, rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn the_order_of_the_objects_does_not_matter(workloads in any_workloads(8), count in 1..5usize, way in 0..4usize, seed: u64) {
        let departure = [
            Departure::InTurn, Departure::Together, Departure::Rollout { surge: 1, unavailable: 0 },
            Departure::Rollout { surge: 0, unavailable: 2 },
        ][way];
        let cluster = cluster(&workloads);
        let shuffled = cluster.clone().with(|it| {
            let mut random = fastrand::Rng::with_seed(seed);
            for list in [&mut it.nodes, &mut it.pods, &mut it.budgets] {
                random.shuffle(list);
            }
        });
        prop_assert_eq!(shuffled.findings(&NODES[..count], departure), cluster.findings(&NODES[..count], departure));
    }

    #[test]
    fn a_question_leaves_no_trace(workloads in any_workloads(8), count in 1..5usize) {
        let snapshot = cluster(&workloads).snapshot();
        let model = Model::new(&snapshot, |_| DrainStyle::default(), &[]).unwrap();
        let mut forecaster = Forecaster::new(&model);
        let before = forecaster.foresee(&[5], Departure::Together).unwrap();
        let others: Vec<_> = (0..count).collect();
        forecaster.foresee(&others, Departure::InTurn).unwrap();
        let trial = forecaster.remove(&others).unwrap();
        forecaster.take_back(trial);
        prop_assert_eq!(forecaster.foresee(&[5], Departure::Together).unwrap(), before);
    }

    #[test]
    fn pods_of_one_size_are_stranded_exactly_as_counting_says(workloads in any_workloads(1), count in 1..6usize) {
        let pods_on = |node| workloads.iter().flat_map(|(nodes, ..)| nodes).filter(|it| **it == node).count();
        let moving: usize = (0..count).map(pods_on).sum();
        let room: usize = (count..NODES.len()).map(|node| 4_usize.saturating_sub(pods_on(node))).sum();
        let snapshot = cluster(&workloads).snapshot();
        let model = Model::new(&snapshot, |_| DrainStyle::default(), &[]).unwrap();
        let troubles = Forecaster::new(&model).remove(&(0..count).collect::<Vec<_>>()).unwrap().troubles;
        let stranded = troubles.iter().filter(|it| matches!(it.kind, TroubleKind::Stranded(_))).count();
        prop_assert_eq!(stranded, moving.saturating_sub(room));
    }
}
