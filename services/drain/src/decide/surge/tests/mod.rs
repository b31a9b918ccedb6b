//! Surge's rules, one at a time, against the model.

mod driver;
mod model;
mod properties;
mod withdrawal;

use std::sync::Arc;
use std::time::Duration;

use offramp::drain::v1::{SurgeMode, SurgeState};
use offramp::{BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_disruption::{pod, selector};
use offramp_kinds::marks::surge;
use serde_json::{Value, json};

use self::driver::{Driver, TIMEOUT};
use self::model::{BudgetSpec, Cluster, QUOTA_MESSAGE};
use super::Remark;
use crate::read::Observation;

fn single_replica(mode: SurgeMode) -> (Cluster, Driver) {
    let cluster = Cluster::new(&["a"], BudgetSpec::MinAvailable(1), None);
    let driver = Driver::new("a", mode, &cluster);
    (cluster, driver)
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn states(driver: &Driver) -> Vec<SurgeState> {
    driver
        .memory
        .surges
        .report()
        .iter()
        .map(|surge| surge.state())
        .collect()
}

/// Why the only pod is not isolated, after `change` has been made to the observation.
#[track_caller]
fn why_not(cluster: &Cluster, change: impl FnOnce(&mut Observation)) -> String {
    let mut driver = Driver::new("a", SurgeMode::WhenBlocked, cluster);
    let mut observed = cluster.observation("a");
    change(&mut observed);
    driver.decide_on(&observed, cluster);
    assert!(driver.patches.is_empty());
    match driver.last.remarks.into_values().next() {
        Some(Remark::Cannot(why)) => why,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_deployment_that_must_not_or_cannot_surge_says_why() {
    let cases = [
        (
            json!({"spec": {"strategy": {"type": "Recreate"}}}),
            "strategy Recreate",
        ),
        (
            json!({"spec": {"strategy": {"rollingUpdate": {"maxSurge": "0%"}}}}),
            "maxSurge: 0",
        ),
        (json!({"spec": {"paused": true}}), "is paused"),
        (json!({"status": {"replicas": 2}}), "is rolling out"),
        (
            json!({"metadata": {"deletionTimestamp": "2020-01-01T00:00:00Z"}}),
            "is being deleted",
        ),
        (
            json!({"spec": {"template": {"spec": {"containers": [], "nodeName": "a"}}}}),
            "sets nodeName",
        ),
        (annotated(surge::MAX_SURGE, "0"), "max-surge: 0"),
        (
            annotated(surge::MAX_SURGE, "lots"),
            "\"lots\" is not a number",
        ),
        (
            annotated(surge::MODE, "yes"),
            "\"yes\" is not never, when-blocked or always",
        ),
    ];
    for (changes, words) in cases {
        let (mut cluster, _) = single_replica(SurgeMode::Never);
        cluster.changes = changes;
        let why = why_not(&cluster, |_| {});
        assert!(why.contains(words), "{why}");
    }
}

#[test]
fn a_pod_that_must_not_or_cannot_surge_says_why() {
    let stateful_set = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web", "uid": "s", "controller": true});
    let cases = [
        (
            json!({"spec": {"tolerations": [{"operator": "Exists"}]}}),
            "tolerates the cordon",
        ),
        (json!({"status": {"conditions": []}}), "is not Ready"),
        (
            json!({"metadata": {"ownerReferences": [stateful_set]}}),
            "not the pod of a Deployment",
        ),
    ];
    for (changes, words) in cases {
        let (mut cluster, _) = single_replica(SurgeMode::Never);
        cluster.change(&cluster.pods[0].clone(), &changes);
        let why = why_not(&cluster, |_| {});
        assert!(why.contains(words), "{why}");
    }
    for mode in ["ReadWriteOnce", "ReadWriteOncePod"] {
        let cluster = Cluster::new(&["a"], BudgetSpec::MinAvailable(1), Some(mode));
        assert_eq!(
            why_not(&cluster, |_| {}),
            format!("its claim data is {mode}")
        );
    }
    let cluster = Cluster::new(&["a"], BudgetSpec::MinAvailable(2), None);
    assert!(why_not(&cluster, |_| {}).contains("one extra pod would not be enough"));
}

#[test]
fn what_surrounds_a_pod_can_rule_surge_out() {
    let (cluster, _) = single_replica(SurgeMode::Never);
    let by_hash = || selector::parse("pod-template-hash=0").unwrap();
    let listed = |selectors| {
        move |observed: &mut Observation| {
            Arc::make_mut(&mut observed.details)
                .hash_selectors
                .insert("shop".into(), selectors);
        }
    };
    let service = (ObjectRef::new("Service", "shop", "canary"), by_hash());
    assert_eq!(
        why_not(&cluster, listed(Ok(vec![service]))),
        "Service shop/canary selects on pod-template-hash"
    );
    let denial = Failure::new(ErrorReason::MissingPermission, "cannot list services");
    assert_eq!(
        why_not(&cluster, listed(Err(denial))),
        "cannot list services"
    );
    assert!(
        why_not(&cluster, |it| it.budgets[0].selector = by_hash()).contains("shop/web selects on")
    );
    assert!(
        why_not(&cluster, |it| it.budgets.push(it.budgets[0].clone()))
            .contains("more than one budget")
    );
}

#[test]
fn a_shared_volume_does_not_rule_surge_out() {
    let mut cluster = Cluster::new(&["a"], BudgetSpec::MinAvailable(1), Some("ReadWriteMany"));
    let mut driver = Driver::new("a", SurgeMode::WhenBlocked, &cluster);
    driver.run(&mut cluster, 60);
    assert_eq!(states(&driver), [SurgeState::Replaced]);
}

#[test]
fn the_deployments_annotation_wins() {
    for (own, asked, surges) in [
        ("Always", SurgeMode::Never, true),
        ("never", SurgeMode::Always, false),
    ] {
        let (mut cluster, mut driver) = single_replica(asked);
        cluster.changes = annotated(surge::MODE, own);
        driver.run(&mut cluster, 60);
        assert_eq!(driver.is_done(), surges);
    }
}

#[test]
fn no_pod_is_evicted_before_its_deployment_has_been_read() {
    let cluster = Cluster::new(&["a"], BudgetSpec::None, None);
    let mut driver = Driver::new("a", SurgeMode::Never, &cluster);
    let unread = Observation {
        details: Arc::default(),
        ..cluster.observation("a")
    };
    driver.decide_on(&unread, &cluster);
    assert!(driver.removals.is_empty() && driver.last.wanted.len() == 1);
}

#[test]
fn no_pod_is_isolated_before_the_cordon_or_unannounced() {
    let (cluster, mut driver) = single_replica(SurgeMode::Always);
    let uncordoned = Observation {
        node: Arc::default(),
        ..cluster.observation("a")
    };
    driver.decide_on(&uncordoned, &cluster);
    driver.policy.surge.must_announce = true;
    driver.decide(&cluster);
    assert!(driver.patches.is_empty() && driver.last.wants_surge);
}

#[test]
fn each_wave_has_the_extra_pods_and_the_budgets_own_slot() {
    let waves = |mode, max_surge| {
        let mut cluster = Cluster::new(&["a"; 10], BudgetSpec::MaxUnavailable(1), None);
        cluster.changes = annotated(surge::MAX_SURGE, max_surge);
        // A pod starts in 6 s, and the last one stops in 4.
        (Driver::new("a", mode, &cluster).run(&mut cluster, 200) - 4) / 6
    };
    assert_eq!(waves(SurgeMode::Never, "25%"), 9);
    assert_eq!(waves(SurgeMode::WhenBlocked, "25%"), 3);
    assert_eq!(waves(SurgeMode::Always, "25%"), 4);
    assert_eq!(waves(SurgeMode::WhenBlocked, "100%"), 1);
}

#[test]
fn a_pod_that_another_drain_is_isolating_takes_the_turn_until_a_later_version_shows() {
    let cluster = Cluster::new(&["a", "b"], BudgetSpec::None, None);
    let other = &cluster.pods[1];
    let shown = offramp_clusters::version(&**other).unwrap();
    let cases = [
        ("the watch shows the patched version", shown, 0),
        ("the watch is further behind", shown + 1, 0),
        (
            "the pod has changed since, and is not isolated",
            shown - 1,
            1,
        ),
    ];
    for (case, patched, patches) in cases {
        let mut observed = cluster.observation("a");
        observed.isolating = [(pod::uid(other).to_owned(), Some(patched))].into();
        let mut driver = Driver::new("a", SurgeMode::Always, &cluster);
        driver.decide_on(&observed, &cluster);
        assert_eq!(driver.patches.len(), patches, "{case}");
    }
}

#[test]
fn the_surge_of_a_stopped_drain_holds_another_node_for_one_timeout_and_costs_no_capacity() {
    let mut cluster = Cluster::new(&["a", "b"], BudgetSpec::None, None);
    Driver::new("a", SurgeMode::Always, &cluster).run(&mut cluster, 1);
    let mut driver = Driver::new("b", SurgeMode::Always, &cluster);
    driver.run(&mut cluster, TIMEOUT.as_secs() - 1);
    assert_eq!(cluster.isolated(), 1);
    for _ in 0..20 {
        driver.run(&mut cluster, 1);
        assert!(cluster.serving() >= 3);
    }
    assert_eq!(states(&driver), [SurgeState::Replaced]);
}

#[test]
fn the_old_pod_stays_for_min_ready_seconds() {
    let (mut cluster, mut driver) = single_replica(SurgeMode::WhenBlocked);
    cluster.changes = json!({"spec": {"minReadySeconds": 200}});
    assert_eq!(driver.run(&mut cluster, 300), 6 + 200 + 4);
}

#[test]
fn a_replacement_that_cannot_be_created_is_undone_at_once_and_for_good() {
    let (mut cluster, mut driver) = single_replica(SurgeMode::WhenBlocked);
    cluster.quota = 1;
    driver.run(&mut cluster, 3);
    assert_eq!(
        (states(&driver), cluster.isolated()),
        (vec![SurgeState::Undone], 0)
    );

    driver.restart(&cluster);
    cluster.quota = 9;
    driver.run(&mut cluster, 200);
    assert_eq!(states(&driver), []);
    assert!(driver.blockers(&cluster)[0].message.contains(QUOTA_MESSAGE));

    let mut later = Driver::new("a", SurgeMode::WhenBlocked, &cluster);
    later.run(&mut cluster, 60);
    assert_eq!(states(&later), [SurgeState::Replaced]);
}

#[test]
fn a_quota_with_room_for_one_lets_the_pods_surge_in_turn() {
    let mut cluster = Cluster::new(&["a"; 3], BudgetSpec::MinAvailable(3), None);
    cluster.changes = annotated(surge::MAX_SURGE, "3");
    cluster.quota = 4;
    let mut driver = Driver::new("a", SurgeMode::Always, &cluster);
    driver.run(&mut cluster, 100);
    assert_eq!(states(&driver), [SurgeState::Replaced; 3]);
}

#[test]
fn a_replacement_that_does_not_start_is_undone_after_the_timeout() {
    let (mut cluster, mut driver) = single_replica(SurgeMode::WhenBlocked);
    cluster.has_room = false;
    driver.run(&mut cluster, TIMEOUT.as_secs());
    let blocker = driver.blockers(&cluster).remove(0);
    assert_eq!(blocker.reason(), BlockerReason::WaitingForReplacement);
    assert_eq!(
        blocker.causes[0].name,
        *cluster.pods[1].metadata.name.as_ref().unwrap()
    );

    driver.run(&mut cluster, 10);
    assert_eq!(
        (states(&driver), cluster.pods.len()),
        (vec![SurgeState::Undone], 1)
    );
    assert_eq!(
        driver.blockers(&cluster)[0].reason(),
        BlockerReason::BudgetNeverAllows
    );
}

#[test]
fn a_drain_that_is_given_up_goes_back_or_forward() {
    for (seconds, ending) in [(2, SurgeState::Undone), (8, SurgeState::Replaced)] {
        let (mut cluster, mut driver) = single_replica(SurgeMode::WhenBlocked);
        driver.run(&mut cluster, 1);
        cluster.pass(seconds);
        driver.give_up();
        driver.run(&mut cluster, 5);
        assert_eq!((states(&driver), cluster.serving()), (vec![ending], 1));
    }
}

#[test]
fn a_hard_deadline_takes_an_isolated_pod_too() {
    let (mut cluster, mut driver) = single_replica(SurgeMode::Always);
    cluster.has_room = false;
    driver.policy.override_after = Some(Duration::from_secs(50));
    driver.run(&mut cluster, 50);
    assert!(driver.is_done());
    assert_eq!(states(&driver), [SurgeState::CutShort]);
}

#[test]
fn a_pod_that_gets_the_skip_label_goes_back() {
    let (mut cluster, mut driver) = single_replica(SurgeMode::Always);
    driver.run(&mut cluster, 1);
    let skip = json!({"metadata": {"labels": {offramp_kinds::capi::DRAIN_LABEL: "skip"}}});
    cluster.change(&cluster.pods[0].clone(), &skip);
    driver.run(&mut cluster, 1);
    assert!(driver.is_done());
    assert_eq!(states(&driver), [SurgeState::Undone]);
}

#[test]
fn a_refused_patch_means_an_ordinary_eviction() {
    let mut cluster = Cluster::new(&["a"], BudgetSpec::None, None);
    let mut driver = Driver::new("a", SurgeMode::Always, &cluster);
    driver.patch_refusal = Some("cannot patch pods");
    driver.run(&mut cluster, 10);
    let surge = driver.memory.surges.report().remove(0);
    assert!(driver.is_done());
    assert_eq!(
        (surge.state(), surge.why.as_str()),
        (SurgeState::Skipped, "cannot patch pods")
    );
}

#[test]
fn a_drain_that_is_given_up_takes_no_pod_that_the_budget_needs() {
    let (mut cluster, mut driver) = single_replica(SurgeMode::WhenBlocked);
    driver.run(&mut cluster, 1);
    cluster.pass(8);
    cluster.budget = BudgetSpec::MinAvailable(2);
    driver.give_up();
    driver.run(&mut cluster, 5);
    assert_eq!((driver.last.stranded.len(), cluster.serving()), (1, 2));
}

#[test]
fn a_drain_that_is_given_up_evicts_an_isolated_pod_that_has_failed() {
    let (mut cluster, mut driver) = single_replica(SurgeMode::WhenBlocked);
    driver.run(&mut cluster, 1);
    let failed = json!({"status": {"phase": "Failed", "conditions": []}});
    cluster.change(&cluster.pods[0].clone(), &failed);
    driver.give_up();
    driver.run(&mut cluster, 1);
    assert_eq!((driver.is_done(), cluster.isolated()), (true, 0));
}

#[test]
fn a_pod_selector_still_finds_a_pod_whose_hash_has_changed() {
    let (mut cluster, mut driver) = single_replica(SurgeMode::WhenBlocked);
    driver.policy.pod_selector = selector::parse("pod-template-hash=0").unwrap();
    driver.run(&mut cluster, 60);
    assert_eq!(states(&driver), [SurgeState::Replaced]);
}

#[test]
fn a_deployment_that_cannot_be_read_holds_only_a_drain_that_asks_for_surge() {
    let cluster = Cluster::new(&["a"], BudgetSpec::None, None);
    let mut observed = cluster.observation("a");
    let details = Arc::make_mut(&mut observed.details);
    for (key, read) in &mut details.deployments {
        *read = Err(Failure::new(ErrorReason::CredentialsRejected, "expired"));
        details.unreadable.insert(key.clone());
    }
    for (mode, evictions) in [(SurgeMode::Never, 1), (SurgeMode::Always, 0)] {
        let mut driver = Driver::new("a", mode, &cluster);
        driver.decide_on(&observed, &cluster);
        assert_eq!(driver.removals.len(), evictions);
    }
}

#[test]
fn a_pod_whose_slots_another_drain_takes_does_not_time_out() {
    let mut nodes = vec!["a"; 20];
    nodes.push("b");
    let mut cluster = Cluster::new(&nodes, BudgetSpec::MaxUnavailable(0), None);
    let mut surging = Driver::new("b", SurgeMode::WhenBlocked, &cluster);
    let mut quicker = Driver::new("a", SurgeMode::Never, &cluster);
    for _ in 0..200 {
        for driver in [&mut quicker, &mut surging] {
            driver.decide(&cluster);
            driver.deliver(&mut cluster, false);
        }
        cluster.pass(1);
    }
    assert_eq!(states(&surging), [SurgeState::Replaced]);
}

#[test]
fn a_budget_that_the_pods_own_eviction_has_spent_needs_no_person() {
    let mut cluster = Cluster::new(&["a"], BudgetSpec::MaxUnavailable(0), None);
    let mut driver = Driver::new("a", SurgeMode::WhenBlocked, &cluster);
    driver.run(&mut cluster, 1);
    cluster.pass(8);
    driver.decide(&cluster);
    let mut spent = cluster.observation("a");
    spent.budgets[0].allowed = 0;
    driver.decide_on(&spent, &cluster);
    assert!(driver.blockers(&cluster)[0].waiting_can_help);
}

/// A Deployment's only pod, isolated as an earlier release did it, with no room in the quota for its replacement.
fn left_uncontrolled(budget: BudgetSpec, stateful_nodes: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(&["a"], budget, None);
    cluster.add_stateful_set(stateful_nodes);
    (cluster.quota, cluster.leaves_no_controller) = (1, true);
    let mut killed = Driver::new("a", SurgeMode::Always, &cluster);
    killed.decide(&cluster);
    killed.removals.clear();
    killed.deliver(&mut cluster, false);
    cluster.leaves_no_controller = false;
    assert!(cluster.isolated() == 1 && pod::controller(&cluster.pods[0]).is_none());
    cluster
}

#[test]
fn no_pod_is_evicted_under_a_budget_that_miscounts_an_isolated_pod() {
    let mut cluster = left_uncontrolled(BudgetSpec::MaxUnavailable(1), &["a"; 3]);
    assert_eq!(cluster.observation("a").budgets[0].allowed, 2);
    let mut driver = Driver::new("a", SurgeMode::Never, &cluster);
    driver.run(&mut cluster, 1);
    assert_eq!(
        pod::controller(&cluster.pods[0]).unwrap().kind,
        "Deployment"
    );
    assert_eq!(cluster.healthy(), 4);
    driver.run(&mut cluster, 1);
    assert_eq!(cluster.healthy(), 3);
}

#[test]
fn a_pod_that_cannot_be_given_its_controller_holds_up_no_drain() {
    let mut cluster = left_uncontrolled(BudgetSpec::MinAvailable(1), &[]);
    cluster.quota = 2;
    let mut driver = Driver::new("a", SurgeMode::Never, &cluster);
    driver.patch_refusal = Some("cannot patch pods");
    driver.run(&mut cluster, 30);
    assert_eq!(states(&driver), [SurgeState::Replaced]);
}

#[test]
fn a_pod_that_another_controller_adopts_is_not_said_to_be_back() {
    let mut cluster = left_uncontrolled(BudgetSpec::MinAvailable(1), &[]);
    let mut driver = Driver::new("a", SurgeMode::Never, &cluster);
    driver.decide(&cluster);
    cluster.adopt(&cluster.pods[0].clone());
    driver.deliver(&mut cluster, false);
    driver.decide(&cluster);
    let surge = driver.memory.surges.report().remove(0);
    assert_eq!(
        (surge.state(), surge.why.as_str()),
        (SurgeState::CutShort, "DaemonSet shop/agent has adopted it")
    );
}

#[test]
fn replaced_pods_go_back_only_if_the_budget_can_spare_all_that_their_replica_set_then_deletes() {
    for (needed, stranded) in [(2, 0), (3, 2)] {
        let mut cluster = Cluster::new(&["a"; 2], BudgetSpec::MinAvailable(2), None);
        cluster.changes = annotated(surge::MAX_SURGE, "2");
        let mut driver = Driver::new("a", SurgeMode::Always, &cluster);
        driver.run(&mut cluster, 1);
        cluster.pass(8);
        cluster.budget = BudgetSpec::MinAvailable(needed);
        let skip = json!({"metadata": {"labels": {offramp_kinds::capi::DRAIN_LABEL: "skip"}}});
        for pod in cluster.observation("a").pods {
            cluster.change(&pod, &skip);
        }
        driver.run(&mut cluster, 5);
        assert_eq!(
            (driver.last.stranded.len(), cluster.healthy()),
            (stranded, 2 + stranded)
        );
    }
}
