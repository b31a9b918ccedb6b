//! Withdrawal's rules, one at a time, against the model.

use offramp_kinds::marks::withdrawal;

use super::*;

fn behind_a_service(mode: SurgeMode) -> (Cluster, Driver) {
    let (mut cluster, driver) = single_replica(mode);
    cluster.has_service = true;
    (cluster, driver)
}

/// Goes on one write at a time.
fn run_until(driver: &mut Driver, cluster: &mut Cluster, is_reached: impl Fn(&Cluster) -> bool) {
    for _ in 0..60 {
        driver.decide(cluster);
        driver.deliver(cluster, false);
        if is_reached(cluster) {
            return;
        }
        cluster.pass(1);
    }
    panic!("{:?}", driver.last.waits);
}

#[test]
fn the_wait_is_paid_once_for_all_rounds_and_only_behind_a_service() {
    let took = |has_service, changes| {
        let mut cluster = Cluster::new(&["a"; 8], BudgetSpec::MaxUnavailable(1), None);
        (cluster.has_service, cluster.changes) = (has_service, changes);
        Driver::new("a", SurgeMode::Always, &cluster).run(&mut cluster, 300)
    };
    let without = took(false, json!({}));
    for (setting, longer) in [("0", 0), ("soon", 3), ("40s", 40)] {
        assert_eq!(
            took(true, annotated(withdrawal::WAIT, setting)),
            without + longer,
            "{setting}"
        );
        assert_eq!(took(false, annotated(withdrawal::WAIT, setting)), without);
    }
}

#[test]
fn a_slot_that_a_killed_drain_took_is_used_by_the_next_and_by_one_that_is_given_up() {
    for gives_up in [false, true] {
        let (mut cluster, mut driver) = behind_a_service(SurgeMode::WhenBlocked);
        run_until(&mut driver, &mut cluster, |it| !it.slots.is_empty());
        driver.restart(&cluster);
        if gives_up {
            driver.give_up();
        }
        assert!(driver.run(&mut cluster, 60) < 10);
        assert_eq!(
            (states(&driver), cluster.withdrawn_at.len()),
            (vec![SurgeState::Replaced], 1)
        );
    }
}

#[test]
fn a_drain_that_is_given_up_cuts_a_long_wait() {
    let (mut cluster, mut driver) = behind_a_service(SurgeMode::Always);
    cluster.changes = annotated(withdrawal::WAIT, "1h");
    driver.run(&mut cluster, 60);
    let blocker = driver.blockers(&cluster).remove(0);
    assert!(blocker.reason() == BlockerReason::PodWithdrawn && blocker.waiting_can_help);
    driver.give_up();
    assert_eq!((driver.run(&mut cluster, 60), cluster.isolated()), (0, 0));
    assert!(
        driver.memory.surges.report()[0]
            .withdrawal
            .as_ref()
            .unwrap()
            .requests_may_fail
    );
}

#[test]
fn a_pod_that_may_not_be_evicted_serves_on_and_is_withdrawn_once_it_may() {
    for is_denied_from_the_start in [true, false] {
        let (mut cluster, mut driver) = behind_a_service(SurgeMode::Always);
        if !is_denied_from_the_start {
            run_until(&mut driver, &mut cluster, |it| it.withdrawn() == 1);
        }
        cluster.denies_evictions = true;
        driver.run(&mut cluster, 60);
        assert_eq!((cluster.withdrawn(), cluster.serving()), (0, 2));
        assert_eq!(cluster.withdrawn_at.is_empty(), is_denied_from_the_start);
        assert_eq!(
            driver.blockers(&cluster)[0].reason(),
            BlockerReason::EvictionRefused
        );

        cluster.denies_evictions = false;
        driver.run(&mut cluster, 60);
        assert!(
            driver.is_done()
                && driver.memory.surges.report()[0]
                    .withdrawal
                    .as_ref()
                    .unwrap()
                    .withdrawn
        );
    }
}

#[test]
fn policies_that_cannot_be_read_prevent_a_withdrawal_and_not_the_eviction() {
    let (mut cluster, mut driver) = behind_a_service(SurgeMode::Always);
    run_until(&mut driver, &mut cluster, |it| it.isolated() == 1);
    cluster.pass(0);
    cluster.pass(10);
    let mut observed = cluster.observation("a");
    let failure = Failure::new(ErrorReason::ApiError, "a conversion webhook is down");
    Arc::make_mut(&mut observed.details)
        .label_rules
        .insert("shop".into(), Err(failure));
    driver.decide_on(&observed, &cluster);
    let eviction = &driver.removals[0];
    let report = eviction.traffic.as_ref().unwrap();
    assert!(
        eviction.withdrawal.is_none() && report.requests_may_fail && report.why.contains("is down")
    );
}

#[test]
fn a_withdrawn_pod_still_counts_against_a_quota() {
    let mut cluster = Cluster::new(&["a"; 3], BudgetSpec::None, None);
    (cluster.has_service, cluster.quota) = (true, 4);
    let mut driver = Driver::new("a", SurgeMode::Always, &cluster);
    driver.run(&mut cluster, 300);
    assert_eq!(states(&driver), [SurgeState::Replaced; 3]);
}

#[test]
fn a_withdrawn_pod_serves_again_if_its_replacement_is_lost() {
    for budget in [BudgetSpec::None, BudgetSpec::MinAvailable(1)] {
        let (mut cluster, mut driver) = behind_a_service(SurgeMode::Always);
        cluster.budget = budget;
        run_until(&mut driver, &mut cluster, |it| it.withdrawn() == 1);
        cluster.has_room = false;
        cluster.delete(&cluster.pods[1].clone());
        driver.run(&mut cluster, 30);
        assert_eq!(
            (cluster.serving(), states(&driver)),
            (1, vec![SurgeState::Isolated])
        );

        cluster.has_room = true;
        driver.run(&mut cluster, 60);
        assert!(
            driver.is_done()
                && driver.memory.surges.report()[0]
                    .withdrawal
                    .as_ref()
                    .unwrap()
                    .withdrawn
        );
    }
}
