//! Pods that have no Node, or have finished, before the drain begins.

use super::*;

const ONE_NEW_FIRST: Departure = Departure::Rollout {
    surge: 1,
    unavailable: 0,
};

fn pending(changes: Value) -> Value {
    let refused = json!({"type": "PodScheduled", "status": "False"});
    merged(
        changes,
        &json!({"status": {"phase": "Pending", "conditions": [refused]}}),
    )
}

#[test]
fn a_pending_pod_that_tolerates_the_cordon_may_take_the_room_that_a_drain_frees() {
    let with_pending = |cores_each| {
        let tolerant = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
        Cluster::of(&["a1", "b1"])
            .deploy("web", &["a1", "b1"], json!({}))
            .deploy("big", &[""], pending(merged(cores(cores_each), &tolerant)))
    };
    assert_eq!(said(&with_pending(4)), ["PodKeepsReturning big?"]);
    assert_eq!(said(&with_pending(5)), [""; 0]);
}

#[test]
fn a_workload_is_no_worse_off_if_its_pending_replica_gets_the_new_node() {
    let causes = |waiting| {
        Cluster::of(&["a1", "b1"])
            .deploy("web", &["a1", "b1"], cores(4))
            .deploy(waiting, &[""], pending(cores(4)))
            .causes(&["a1"], ONE_NEW_FIRST)
    };
    assert_eq!(causes("web"), []);
    assert_eq!(causes("other"), [Cause::NoRoom]);
}

#[test]
fn a_new_node_goes_to_the_highest_priority_that_waits() {
    let old_goes_first = Departure::Rollout {
        surge: 0,
        unavailable: 1,
    };
    let causes = |priority| {
        Cluster::of(&["a1", "b1"])
            .deploy("web", &["a1", "b1"], cores(4))
            .deploy("other", &[""], pending(ranked(4, priority)))
            .causes(&["a1"], old_goes_first)
    };
    assert_eq!(causes(-1), [Cause::WaitsForNewNode]);
    assert_eq!(causes(1), [Cause::NoRoom]);
}

#[test]
fn a_bare_twin_that_does_not_run_hides_no_budget_that_never_allows() {
    let with_twin = |changes: Value| {
        let bare = json!({"metadata": {"ownerReferences": []}});
        Cluster::of(&["a1", "b1"])
            .deploy("web", &["a1"], json!({}))
            .deploy("web", &[""], merged(changes, &bare))
            .budget("web", 1)
            .with(|it| it.budgets[0]["spec"]["minAvailable"] = json!(1))
    };
    let finished = with_twin(json!({"status": {"phase": "Succeeded", "conditions": []}}));
    assert_eq!(said(&finished), ["BudgetNeverAllows web"]);
    assert!(finished.findings(&["a1"], Departure::InTurn)[0].surge_cures);

    let gated = with_twin(pending(
        json!({"spec": {"schedulingGates": [{"name": "queue"}]}}),
    ));
    assert_eq!(said(&gated), ["BudgetNeverAllows web?"]);
    let doubt = &gated.findings(&["a1"], Departure::InTurn)[0].doubt;
    assert!(doubt.contains("scheduling gate"), "{doubt}");
}
