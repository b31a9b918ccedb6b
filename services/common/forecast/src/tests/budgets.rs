use offramp::drain::v1::SurgeMode;

use super::*;

fn two() -> Cluster {
    Cluster::of(&["a1", "b1"])
}

#[test]
fn each_cause_is_found_once_for_its_workload() {
    use Cause::*;
    let web = |nodes: &[&str], changes| two().deploy("web", nodes, changes);
    let pair = || web(&["a1", "b1"], json!({}));
    let bare = || json!({"metadata": {"ownerReferences": []}});
    let job = json!({
        "metadata": {
            "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "1", "controller": true}],
        },
        "spec": {"restartPolicy": "Never"},
    });
    let waited_for = json!({"metadata": {"labels": {"cluster.x-k8s.io/drain": "wait-completed"}}});
    let scratch =
        |medium| json!({"spec": {"volumes": [{"name": "v", "emptyDir": {"medium": medium}}]}});
    let operated = json!({"metadata": {"labels": {"spilo-role": "master"}}});
    let daemon = json!({
        "metadata": {
            "ownerReferences": [{
                "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1", "controller": true,
            }],
        },
    });
    let deleted_at = |time| json!({"metadata": {"deletionTimestamp": time}});
    let succeeded = json!({"status": {"phase": "Succeeded", "conditions": []}});
    let stateful = json!({
        "metadata": {
            "ownerReferences": [{
                "apiVersion": "apps/v1", "kind": "StatefulSet", "name": "s", "uid": "1", "controller": true,
            }],
        },
    });
    let restarting = merged(merged(stateful.clone(), &deleted_at(NOW)), &succeeded);
    let cases = [
        (
            "stuck on a finalizer",
            web(
                &["a1"],
                merged(deleted_at("2026-05-31T23:00:00Z"), &succeeded),
            ),
            vec![StuckTerminating],
        ),
        (
            "a finished Job",
            web(&["a1"], merged(job.clone(), &succeeded)),
            vec![],
        ),
        (
            "a finished Job is waited for",
            web(
                &["a1"],
                merged(merged(job.clone(), &waited_for), &succeeded),
            ),
            vec![WaitsForEver],
        ),
        (
            "a restarting peer",
            web(&["a1"], stateful)
                .deploy("web", &["b1"], restarting)
                .budget("web", 1),
            vec![],
        ),
        (
            "a missing peer",
            web(&["a1"], json!({}))
                .deploy("web", &["b1"], crashing())
                .budget("web", 1)
                .with(|it| drop(it.pods.pop())),
            vec![BrokenWorkload],
        ),
        (
            "paced",
            web(&["a1", "a1", "a1"], json!({})).budget("web", 1),
            vec![],
        ),
        ("spread out", pair(), vec![]),
        ("a DaemonSet", web(&["a1"], daemon).budget("web", 0), vec![]),
        (
            "never",
            web(&["a1", "a1"], json!({})).budget("web", 0),
            vec![BudgetNeverAllows],
        ),
        (
            "not processed",
            pair()
                .budget("web", 1)
                .with(|it| it.budgets[0]["metadata"]["generation"] = json!(2)),
            vec![],
        ),
        (
            "two budgets",
            pair().budget("web", 1).budget("web", 1),
            vec![SeveralBudgets],
        ),
        (
            "a broken peer",
            web(&["a1"], json!({}))
                .deploy("web", &["b1"], crashing())
                .budget("web", 1),
            vec![BrokenWorkload],
        ),
        (
            "all broken",
            web(&["a1", "b1"], crashing()).budget("web", 1),
            vec![BrokenWorkload],
        ),
        (
            "broken, and let go",
            web(&["a1", "b1"], crashing()).budget("web", 1).with(|it| {
                it.budgets[0]["spec"]["unhealthyPodEvictionPolicy"] = json!("AlwaysAllow")
            }),
            vec![],
        ),
        (
            "a starting peer",
            web(&["a1"], json!({}))
                .deploy(
                    "web",
                    &["b1"],
                    json!({"metadata": {"creationTimestamp": NOW}, "status": {"conditions": []}}),
                )
                .budget("web", 1),
            vec![],
        ),
        (
            "bare pods use a budget up",
            web(&["a1", "a1"], bare()).budget("web", 1),
            vec![BudgetNeverAllows, BarePod, BarePod],
        ),
        (
            "a server is waited for",
            web(&["a1", "b1"], waited_for.clone()),
            vec![WaitsForEver],
        ),
        (
            "a Job is waited for",
            web(&["a1"], merged(job.clone(), &waited_for)),
            vec![],
        ),
        (
            "stuck",
            web(&["a1"], deleted_at("2026-05-31T23:00:00Z")),
            vec![StuckTerminating],
        ),
        ("terminating", web(&["a1"], deleted_at(NOW)), vec![]),
        ("single", web(&["a1"], json!({})), vec![SingleReplica]),
        (
            "single, and its budget lets it go",
            web(&["a1"], json!({})).budget("web", 1),
            vec![SingleReplica],
        ),
        (
            "together",
            web(&["a1", "a1"], json!({})),
            vec![AllReplicasAtOnce],
        ),
        ("emptyDir", web(&["a1", "b1"], scratch("")), vec![LocalData]),
        ("in memory", web(&["a1", "b1"], scratch("Memory")), vec![]),
        ("a Job", web(&["a1"], job), vec![RunningJob]),
        (
            "an operator",
            web(&["a1"], operated).budget("web", 0),
            vec![HeldByOperator],
        ),
    ];
    for (name, cluster, expected) in cases {
        assert_eq!(
            cluster.causes(&["a1"], Departure::Together),
            expected,
            "{name}"
        );
    }
}

#[test]
fn a_budget_that_is_not_processed_is_unchecked_unless_its_controller_has_given_up() {
    let report = |conditions: Value| {
        let snapshot = two()
            .deploy("web", &["a1", "b1"], json!({}))
            .budget("web", 1)
            .with(|it| {
                it.budgets[0]["metadata"]["generation"] = json!(2);
                it.budgets[0]["status"]["conditions"] = conditions;
                it.budgets[0]["status"]["disruptionsAllowed"] = json!(0);
            })
            .snapshot();
        let model = Model::new(&snapshot, |_| DrainStyle::default(), &[]).unwrap();
        let troubles = Forecaster::new(&model).foresee_each(&[0]).unwrap();
        let reporter = Reporter::new(&model, "");
        (reporter.findings(&troubles), reporter.unchecked(&troubles))
    };
    let (findings, unchecked) = report(json!([]));
    assert!(findings.is_empty() && unchecked[0].contains("not yet processed"));
    let (findings, unchecked) = report(json!([{
        "type": "DisruptionAllowed", "status": "False", "reason": "SyncFailed", "message": "no scale", "lastTransitionTime": NOW,
    }]));
    assert!(unchecked.is_empty() && findings[0].message.ends_with("says: no scale"));
}

#[test]
fn a_replacement_with_no_room_holds_the_next_pod_of_its_budget() {
    let pinned = json!({"spec": {"nodeSelector": {ZONE: "a"}}});
    let holds = |nodes: &[&str], leaving: &[&str]| {
        let cluster = Cluster::of(&["a1", "a2", "b1"])
            .deploy("web", nodes, merged(cores(2), &pinned))
            .budget("web", 1);
        let troubles = cluster.troubles(leaving, Departure::InTurn).into_iter();
        troubles
            .filter(|it| it.kind.holds_the_drain())
            .map(|it| (it.node, it.is_certain))
            .collect::<Vec<_>>()
    };
    assert_eq!(holds(&["a1", "a1"], &["a1"]), []);
    assert_eq!(holds(&["a1", "a1", "a2", "a2"], &["a1"]), [(0, true)]);
    assert_eq!(holds(&["a1", "a2"], &["a1", "a2"]), [(1, true)]);
}

#[test]
fn surge_cures_only_where_it_may_run_and_has_room() {
    let single = || two().deploy("web", &["a1"], json!({})).budget("web", 0);
    let about_surge = |cluster: Cluster| {
        let finding = cluster.findings(&["a1"], Departure::Together).remove(0);
        (finding.surge_cures, finding.about_surge)
    };
    let (cures, how) = about_surge(single());
    assert!(
        cures
            && how.contains(
                "`kubectl annotate deployment web -n n --overwrite offramp.dev/surge=when-blocked`"
            ),
        "{how}"
    );
    let recreate =
        single().with(|it| it.deployments[0]["spec"]["strategy"] = json!({"type": "Recreate"}));
    assert_eq!(
        about_surge(recreate),
        (
            false,
            "Deployment n/web has the strategy Recreate".to_owned()
        )
    );
    assert!(!about_surge(single().deploy("big", &["b1"], cores(4))).0);

    let annotated = single().with(|it| {
        it.deployments[0]["metadata"]["annotations"] = json!({"offramp.dev/surge": "when-blocked"})
    });
    let findings_under = |cluster: &Cluster, surge| {
        forecast(
            &cluster.snapshot(),
            &["a1"],
            Departure::Together,
            DrainStyle {
                surge,
                ..DrainStyle::default()
            },
        )
        .1
        .len()
    };
    assert_eq!(findings_under(&annotated, None), 1);
    assert_eq!(findings_under(&annotated, Some(SurgeMode::Never)), 0);
    assert_eq!(findings_under(&single(), Some(SurgeMode::WhenBlocked)), 0);
}

#[test]
fn a_node_that_goes_undrained_is_held_by_nothing_and_loses_all_the_same() {
    let snapshot = two()
        .deploy(
            "debug",
            &["a1"],
            json!({"metadata": {"ownerReferences": []}}),
        )
        .budget("debug", 0)
        .snapshot();
    let undrained = DrainStyle {
        goes_undrained: true,
        ..DrainStyle::default()
    };
    let troubles = forecast(&snapshot, &["a1"], Departure::Together, undrained).0;
    assert_eq!(
        troubles.iter().map(|it| it.kind).collect::<Vec<_>>(),
        [TroubleKind::Lost]
    );
}

#[test]
fn an_owners_name_stays_one_word_in_a_remedy() {
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "x; rm -r `y`", "uid": "1", "controller": true});
    let cluster = two().deploy(
        "web",
        &["a1"],
        json!({"metadata": {"ownerReferences": [owner]}}),
    );
    let remedy = cluster
        .findings(&["a1"], Departure::Together)
        .remove(0)
        .remedy;
    assert!(!remedy.contains("rm -r"), "{remedy}");
}
