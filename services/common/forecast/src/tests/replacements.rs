use offramp::BlockerReason;

use super::*;

fn two() -> Cluster {
    Cluster::of(&["a1", "b1"])
}

fn owned_by(kind: &str) -> Value {
    let group = if kind == "Job" { "batch/v1" } else { "apps/v1" };
    let owner =
        json!({"apiVersion": group, "kind": kind, "name": "web", "uid": kind, "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// Gives the pods that are `owned_by(kind)` their controller.
fn controller(cluster: Cluster, kind: &str, changes: Value) -> Cluster {
    let object = json!({"kind": kind, "metadata": {"uid": kind}, "spec": {"template": {}}});
    cluster.with(|it| it.controllers.push(merged(object, &changes)))
}

#[test]
fn a_replacement_is_the_template_with_what_admission_added() {
    let asks = |name: &str, field: &str, cpu: &str| json!({"name": name, "resources": {field: {"cpu": cpu}}});
    let cases = [
        (
            json!({"containers": [asks("app", "requests", "1")]}),
            vec![],
        ),
        (json!({"containers": [{"name": "app"}]}), vec![]),
        (
            json!({"containers": [asks("app", "requests", "2")]}),
            vec!["NoRoom web?"],
        ),
        (
            json!({"containers": [asks("app", "limits", "2")]}),
            vec!["NoRoom web?"],
        ),
        (json!({"nodeSelector": {ZONE: "a"}}), vec!["NoRoom web"]),
        (
            json!({"schedulingGates": [{"name": "queue"}]}),
            vec!["NoRoom web?"],
        ),
        (json!({"nodeName": "a1"}), vec!["PodKeepsReturning web"]),
    ];
    for (template, expected) in cases {
        let running = json!({"spec": {"containers": [asks("app", "requests", "1"), asks("proxy", "requests", "1")]}});
        let cluster = two().deploy(
            "web",
            &["a1", "b1"],
            merged(running, &owned_by("ReplicaSet")),
        );
        let cluster = controller(
            cluster,
            "ReplicaSet",
            json!({"spec": {"template": {"spec": template}}}),
        );
        assert_eq!(said(&cluster), expected, "{template}");
    }
}

#[test]
fn a_stateful_set_gives_its_new_rules_only_to_pods_above_the_partition() {
    let bound = merged(
        owned_by("StatefulSet"),
        &json!({"spec": {"nodeSelector": {ZONE: "a"}}}),
    );
    for (partition, expected) in [(0, vec![]), (1, vec!["NoRoom web"])] {
        let strategy = json!({"rollingUpdate": {"partition": partition}});
        let set = json!({"spec": {"updateStrategy": strategy}, "status": {"updateRevision": "2"}});
        let cluster = two().deploy("web", &["a1", "b1"], bound.clone());
        assert_eq!(said(&controller(cluster, "StatefulSet", set)), expected);
    }
}

#[test]
fn a_pod_that_tolerates_the_cordon_is_sure_to_return_only_if_nothing_else_fits() {
    let tolerant = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    let cluster = two()
        .deploy("web", &["a1", "a1", "b1"], tolerant)
        .budget("web", 1);
    assert_eq!(said(&cluster), ["PodKeepsReturning web?"]);
    let full = cluster.deploy("big", &["b1"], cores(3));
    assert_eq!(said(&full), ["PodKeepsReturning web"]);
    let lenient = DrainStyle {
        leaves_returning_pods: true,
        ..DrainStyle::default()
    };
    assert_eq!(
        forecast(&full.snapshot(), &["a1"], Departure::InTurn, lenient).0,
        []
    );
}

#[test]
fn only_pods_of_a_lower_priority_give_way() {
    let web = |changes| two().deploy("web", &["a1", "b1"], merged(ranked(2, 5), &changes));
    let beside = |priority| web(json!({})).deploy("other", &["b1"], ranked(2, priority));
    let polite =
        web(json!({"spec": {"preemptionPolicy": "Never"}})).deploy("other", &["b1"], ranked(2, -1));
    let cases = [
        ("a placeholder", beside(-1), vec![]),
        ("an equal", beside(5), vec!["NoRoom web"]),
        ("never", polite, vec!["NoRoom web"]),
        (
            "a workload",
            beside(0),
            vec!["NoRoom other?", "Preempted other?"],
        ),
        (
            "the lowest is enough",
            two()
                .deploy("web", &["a1", "b1"], ranked(1, 5))
                .deploy("kept", &["b1"], ranked(2, 0))
                .deploy("other", &["b1"], ranked(1, -1)),
            vec![],
        ),
    ];
    for (name, cluster, expected) in cases {
        assert_eq!(said(&cluster), expected, "{name}");
    }
}

#[test]
fn a_preempted_pod_uses_up_its_own_budget() {
    // The pod of `other` on a2 could go if its peer on b1 stayed. But that is preempted while a1 is drained.
    let cluster = Cluster::of(&["a1", "a2", "b1"])
        .deploy("web", &["a1"], ranked(4, 5))
        .deploy("other", &["a2", "b1"], cores(1))
        .budget("other", 1);
    let holds = |cluster: &Cluster| {
        let troubles = cluster.troubles(&["a1", "a2"], Departure::InTurn);
        troubles.iter().any(|it| it.kind.holds_the_drain())
    };
    assert!(holds(&cluster));
    assert!(!holds(
        &cluster.with(|it| it.pods[0]["spec"]["priority"] = json!(0))
    ));
}

#[test]
fn a_job_fails_once_its_evictions_exceed_its_limit() {
    for (limit, expected) in [
        (2, "RunningJob web"),
        (1, "JobFails web"),
        (0, "JobFails web"),
    ] {
        let task = merged(
            owned_by("Job"),
            &json!({"spec": {"restartPolicy": "Never"}}),
        );
        let cluster = two().deploy("web", &["a1", "a1"], task).budget("web", 1);
        let cluster = controller(cluster, "Job", json!({"spec": {"backoffLimit": limit}}));
        assert_eq!(said(&cluster), [expected], "{limit}");
    }
}

#[test]
fn a_refusal_that_depends_on_the_order_of_evictions_is_in_doubt() {
    // If the bare pod goes first, nothing gives the budget back.
    let bare = json!({"metadata": {"ownerReferences": []}});
    let cluster = Cluster::of(&["a1", "b1", "b2", "b3", "b4", "b5", "b6", "b7", "b8"])
        .deploy("web", &["a1", "b1"], json!({}))
        .deploy("web", &["a1"], bare)
        .budget("web", 1);
    assert_eq!(said(&cluster), ["BudgetNeverAllows web?", "BarePod web-2"]);
}

#[test]
fn a_finding_has_a_reason_only_for_the_nodes_whose_drain_is_held() {
    let snapshot = two()
        .deploy("web", &["a1", "a1", "b1"], cores(2))
        .deploy("big", &["b1"], ranked(2, 0))
        .budget("web", 1)
        .snapshot();
    let model = Model::new(&snapshot, |_| DrainStyle::default(), &[]).unwrap();
    let troubles = Forecaster::new(&model).foresee_each(&[0, 1]).unwrap();
    let mut findings = Reporter::new(&model, "").findings(&troubles);
    findings.retain(|it| it.workload.as_ref().unwrap().name == "web");
    let found = Vec::from_iter(findings.iter().map(|it| (it.reason(), it.nodes.join(" "))));
    let expected = [
        (BlockerReason::ReplacementUnschedulable, "a1".into()),
        (BlockerReason::Unspecified, "b1".into()),
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_label_that_only_some_of_a_pool_has_is_not_on_its_new_nodes() {
    let causes = |labelled: usize| {
        let cluster = two()
            .deploy(
                "web",
                &["a1"],
                json!({"spec": {"nodeSelector": {"disk": "fast"}}}),
            )
            .with(|it| {
                for node in &mut it.nodes[..labelled] {
                    node["metadata"]["labels"]["disk"] = json!("fast");
                }
            });
        cluster.causes(
            &["a1", "b1"],
            Departure::Rollout {
                surge: 1,
                unavailable: 0,
            },
        )
    };
    assert_eq!(causes(1), [Cause::NoRoom, Cause::SingleReplica]);
    assert_eq!(causes(2), [Cause::SingleReplica]);
}

#[test]
fn an_operator_may_take_the_room_that_a_budget_waits_for() {
    let operated = merged(
        cores(2),
        &json!({"metadata": {"labels": {"spilo-role": "master"}}}),
    );
    let cluster = two()
        .deploy("db", &["a1"], operated)
        .budget("db", 0)
        .deploy("web", &["a1", "a1"], json!({}))
        .budget("web", 1)
        .deploy("big", &["b1"], cores(2));
    assert_eq!(
        said(&cluster),
        ["NoRoom db?", "NoRoom web?", "HeldByOperator db?"]
    );
}

#[test]
fn no_room_for_a_pod_that_is_down_anyway_is_in_doubt() {
    let cluster = two()
        .deploy("web", &["a1"], crashing())
        .deploy("big", &["b1"], cores(4));
    assert_eq!(said(&cluster), ["NoRoom web?"]);
}
