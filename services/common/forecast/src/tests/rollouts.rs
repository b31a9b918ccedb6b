use super::*;

const POOL: [&str; 3] = ["a1", "a2", "a3"];

fn rollout(surge: usize, unavailable: usize) -> Departure {
    Departure::Rollout { surge, unavailable }
}

#[test]
fn new_nodes_are_room_once_they_have_come() {
    let full = Cluster::of(&POOL).deploy("web", &["a1", "a1", "a2", "a2", "a3", "a3"], cores(2));
    assert_eq!(full.causes(&POOL, rollout(1, 0)), []);
    assert_eq!(full.causes(&POOL, rollout(0, 1)), [Cause::WaitsForNewNode]);
    // The new Node comes only when the old one is gone, and the budget keeps the old one.
    let paced = full.budget("web", 1);
    assert_eq!(paced.causes(&POOL, rollout(1, 0)), []);
    assert_eq!(paced.causes(&POOL, rollout(0, 1))[0], Cause::NoRoom);
}

#[test]
fn replicas_on_nodes_that_leave_together_go_down_together() {
    let cluster = Cluster::of(&POOL).deploy("web", &["a1", "a2"], json!({}));
    assert_eq!(cluster.causes(&POOL, rollout(1, 0)), []);
    assert_eq!(
        cluster.causes(&POOL, rollout(1, 1)),
        [Cause::AllReplicasAtOnce]
    );
}

#[test]
fn a_new_node_has_its_daemons_and_a_name_of_its_own() {
    let daemon = json!({
        "metadata": {
            "ownerReferences": [{
                "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1", "controller": true,
            }],
        },
    });
    let beside_agent = json!({
        "spec": {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term("agent", HOST)]}}},
    });
    let cluster = Cluster::of(&POOL)
        .deploy("agent", &POOL, daemon)
        .deploy("web", &POOL, beside_agent)
        .deploy("apart", &POOL, keeping_away_from("apart", HOST))
        .budget("apart", 1);
    assert_eq!(cluster.causes(&POOL, rollout(1, 0)), []);
    let pinned = cluster.deploy(
        "local",
        &["a2"],
        json!({"spec": {"nodeSelector": {HOST: "a2"}}}),
    );
    assert_eq!(
        pinned.causes(&POOL, rollout(1, 0)),
        [Cause::NoRoom, Cause::SingleReplica]
    );
}

#[test]
fn one_cause_on_every_node_is_one_finding() {
    let cluster = Cluster::of(&POOL)
        .deploy("web", &POOL, json!({}))
        .budget("web", 0);
    let findings = cluster.findings(&POOL, rollout(1, 0));
    assert_eq!(findings.len(), 1);
    assert_eq!(
        (&findings[0].nodes, findings[0].pod_count),
        (&POOL.map(str::to_owned).to_vec(), 3)
    );
}

#[test]
fn a_node_that_leaves_elsewhere_brings_no_new_node() {
    let snapshot = Cluster::of(&["a1", "b1"])
        .deploy("web", &["a1", "b1"], cores(4))
        .budget("web", 1)
        .snapshot();
    let model = Model::new(&snapshot, |_| DrainStyle::default(), &["a1"]).unwrap();
    let mut forecaster = Forecaster::new(&model);
    forecaster.remove(&[1]).unwrap();
    let mut blocks = |departure| {
        forecaster
            .foresee(&[0], departure)
            .unwrap()
            .iter()
            .any(|it| it.kind.holds_the_drain())
    };
    assert!(blocks(rollout(0, 1)));
    assert!(!blocks(rollout(1, 0)));
}
