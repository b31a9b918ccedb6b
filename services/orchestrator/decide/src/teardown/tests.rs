use serde_json::{from_value, json};

use super::*;

#[test]
fn the_finalizer_and_the_sweep_follow_the_opt_in_and_the_signal() {
    let now: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
    let provider = |type_| {
        let object = json!({
            "metadata": {"deletionTimestamp": now},
            "status": {"conditions": [{"type": type_, "reason": "DeletingFailed"}]},
        });
        Lookup::Present(std::sync::Arc::new(from_value(object).unwrap()))
    };
    let (silent, signalling) = (
        provider("EKSControlPlaneReady"),
        provider("ClusterSecurityGroupsReady"),
    );
    // The columns: the teardown label, whether the Cluster is deleting, whether it has the finalizer, whether there is
    // an infra-teardown service, the provider's object, the last sweep, and the action to expect.
    let cases = [
        (
            "delete",
            false,
            false,
            true,
            &Lookup::Unknown,
            None,
            Action::SetFinalizer(true),
        ),
        (
            "delete",
            false,
            false,
            false,
            &Lookup::Unknown,
            None,
            Action::Stop,
        ),
        (
            "delete",
            false,
            true,
            false,
            &Lookup::Unknown,
            None,
            Action::SetFinalizer(false),
        ),
        (
            "plan",
            false,
            false,
            true,
            &Lookup::Unknown,
            None,
            Action::Plan,
        ),
        ("plan", true, false, true, &signalling, None, Action::Plan),
        (
            "other",
            true,
            true,
            true,
            &signalling,
            None,
            Action::SetFinalizer(false),
        ),
        ("delete", true, true, true, &silent, None, Action::Plan),
        (
            "delete",
            true,
            true,
            true,
            &Lookup::Unknown,
            None,
            Action::Plan,
        ),
        ("delete", true, true, true, &signalling, None, Action::Sweep),
        (
            "delete",
            true,
            true,
            true,
            &Lookup::Missing,
            Some(SweepResult::Leftovers),
            Action::Sweep,
        ),
        (
            "delete",
            true,
            true,
            true,
            &Lookup::Missing,
            Some(SweepResult::Clean),
            Action::SetFinalizer(false),
        ),
        (
            "delete",
            true,
            true,
            true,
            &Lookup::Missing,
            Some(SweepResult::VpcUnknown),
            Action::SetFinalizer(false),
        ),
    ];
    for (index, (label, deleting, held, has_service, provider, swept, expected)) in
        cases.into_iter().enumerate()
    {
        let finalizers: Vec<_> = held.then_some(marks::FINALIZER).into_iter().collect();
        let cluster = from_value(json!({
            "metadata": {
                "labels": {marks::TEARDOWN: label}, "finalizers": finalizers, "deletionTimestamp": deleting.then_some(now),
            },
            "spec": {"infrastructureRef": {"apiGroup": capa::INFRASTRUCTURE_GROUP, "kind": "AWSCluster"}},
        }));
        let situation = Situation {
            cluster: Some(&cluster.unwrap()),
            in_other_shard: false,
            provider,
            has_service,
            answers: Answers {
                swept,
                ..Answers::default()
            },
            timeout: Duration::from_secs(1),
            now,
        };
        assert_eq!(
            advance(&mut TeardownStatus::default(), &situation),
            expected,
            "case {index}"
        );
    }
}

#[test]
fn a_change_of_shard_ends_the_record_and_a_return_takes_it_up_again() {
    let cluster = from_value(json!({
        "metadata": {
            "labels": {marks::TEARDOWN: "delete"}, "finalizers": [marks::FINALIZER],
            "deletionTimestamp": Timestamp::UNIX_EPOCH,
        },
        "spec": {"infrastructureRef": {"apiGroup": capa::INFRASTRUCTURE_GROUP, "kind": "AWSCluster"}},
    })).unwrap();
    let mut status = TeardownStatus::default();
    for (in_other_shard, expected) in [(true, Action::Stop), (false, Action::Sweep)] {
        let situation = Situation {
            cluster: Some(&cluster),
            in_other_shard,
            provider: &Lookup::Missing,
            has_service: true,
            answers: Answers::default(),
            timeout: Duration::from_secs(1),
            now: Timestamp::UNIX_EPOCH,
        };
        assert_eq!(advance(&mut status, &situation), expected);
        assert_eq!(status.completion_time.is_some(), in_other_shard);
    }
}

#[test]
fn a_blocked_teardown_backs_off_until_something_changes() {
    let mut status = TeardownStatus {
        phase: TeardownPhase::Sweeping,
        ..TeardownStatus::default()
    };
    let stage = Stage::of(&status, Some(&Cluster::default()), &Lookup::Missing);
    let mut answers = Answers::default();
    let mut now = Timestamp::UNIX_EPOCH;
    let mut call = |deleted: Vec<ObjectRef>| {
        let answer = TeardownResponse {
            deleted,
            ..TeardownResponse::default()
        };
        let cluster = ObjectRef::default();
        let pause = record_answer(&mut status, &mut answers, stage, Ok(answer), cluster, now);
        now += pause;
        pause
    };

    let pauses: Vec<_> = (0..30).map(|_| call(Vec::new())).collect();
    assert!(pauses.is_sorted());
    assert_eq!((pauses[0], pauses[29]), (SHORTEST_PAUSE, LONGEST_PAUSE));
    assert_eq!(call(vec![ObjectRef::named("Subnet", "a")]), SHORTEST_PAUSE);
}

#[test]
fn a_wait_for_the_cloud_needs_a_person_once_nothing_has_gone_for_its_time() {
    let mut status = TeardownStatus {
        phase: TeardownPhase::Sweeping,
        ..TeardownStatus::default()
    };
    let stage = Stage::of(&status, Some(&Cluster::default()), &Lookup::Missing);
    let pending = Blocker::passing(
        BlockerReason::CloudDeletionPending,
        ObjectRef::named("Vpc", "v"),
        "",
    );
    // The minute, whether something was deleted, whether waiting can help then, and whether the record changes.
    for (minute, has_deleted, can_help, changes) in [
        (0, false, true, true),
        (20, true, true, true),
        (49, false, true, false),
        (50, false, false, true),
        (90, false, false, false),
        (91, true, true, true),
    ] {
        let answer = TeardownResponse {
            deleted: Vec::from_iter(
                has_deleted.then(|| ObjectRef::named("Subnet", minute.to_string())),
            ),
            plan: Some(Plan {
                blockers: vec![pending.clone()],
                ..Plan::default()
            }),
            ..TeardownResponse::default()
        };
        let (before, now) = (status.clone(), Timestamp::from_second(minute * 60).unwrap());
        // Each call has new `Answers`, as after a restart.
        record_answer(
            &mut status,
            &mut Answers::default(),
            stage,
            Ok(answer),
            ObjectRef::default(),
            now,
        );
        assert_eq!(
            (status.blockers[0].waiting_can_help, status != before),
            (can_help, changes),
            "minute {minute}"
        );
    }
}

#[test]
fn the_record_stays_small_for_ten_thousand_volumes() {
    use offramp::drain::v1::{EbsVolume, ListVolumesResponse};
    use offramp::infra_teardown::v1::{Cleanup, CloudResource};
    let ids: Vec<_> = (0..10_000)
        .map(|number| format!("vol-{number:017x}"))
        .collect();
    let volumes = ids.iter().enumerate().map(|(number, id)| EbsVolume {
        volume_id: id.clone(),
        persistent_volume: format!("pvc-{number:036}"),
        is_deleted_on_reclaim: number % 2 == 1,
    });
    let mut status = TeardownStatus::default();
    volumes::record_answer(
        &mut status,
        Ok(ListVolumesResponse {
            volumes: volumes.collect(),
        }),
        Timestamp::UNIX_EPOCH,
    );
    volumes::record_answer(
        &mut status,
        Err(Failure::invalid("gone")),
        Timestamp::UNIX_EPOCH,
    );
    let resources = ids.iter().map(|id| CloudResource {
        id: id.clone(),
        class: ResourceClass::Kept.into(),
        evidence: "x".repeat(250),
        costs_money: true,
        ..CloudResource::default()
    });
    let cleanups = ids.chunks(20).map(|ids| Cleanup {
        command: format!("kubectl offramp teardown --delete-volume {}", ids.join(",")),
        resource_ids: ids.to_vec(),
        ..Cleanup::default()
    });
    leftovers::record(&mut status, resources.collect(), &Vec::from_iter(cleanups));

    let noted = status.volumes.as_ref().unwrap();
    assert!(
        noted.count == 10_000
            && noted.delete.len() > 1400
            && noted.retain.is_empty()
            && !noted.is_complete()
    );
    assert!(serde_json::to_vec(&status).unwrap().len() < 256 * 1024);
    let bill = leftovers::bill(&status);
    assert!(
        bill.len() <= 1000
            && bill.contains("10000 resources")
            && bill.contains(&status.cleanups[0]),
        "{bill}"
    );
    assert!(bill.contains("offramp leaks"), "{bill}");
}

#[test]
fn a_record_whose_cluster_has_gone_ends_with_what_a_last_look_shows() {
    use TeardownPhase::*;
    let showing = |class: Option<ResourceClass>| {
        let resources = class
            .map(|class| json!({"id": "nat", "class": class.as_str_name(), "costsMoney": true}));
        Ok(from_value(json!({"plan": {"complete": true, "scope": {}, "resources": Vec::from_iter(resources)}})).unwrap())
    };
    // The phase, each answer, and then the last phase, the number of calls and the start of the message.
    for (phase, answer, expected, calls, message) in [
        (Sweeping, showing(None), Clean, 2, "nothing that is left"),
        (
            Sweeping,
            showing(Some(ResourceClass::Kept)),
            Clean,
            2,
            "AWS still charges for 1",
        ),
        (
            Sweeping,
            showing(Some(ResourceClass::Owned)),
            GaveUp,
            2,
            "AWS still charges for 1",
        ),
        (
            WaitingForProvider,
            showing(None),
            Released,
            2,
            "nothing that is left",
        ),
        (
            Sweeping,
            Err(Failure::invalid("no")),
            Unchecked,
            24,
            "AWS could not be read",
        ),
    ] {
        let stale = json!({"kind": "Vpc", "id": "stale", "class": "Owned", "evidence": ""});
        let mut status = TeardownStatus {
            phase,
            scope: Some(offramp::infra_teardown::v1::Scope::default().into()),
            leftovers: vec![from_value(stale).unwrap()],
            ..TeardownStatus::default()
        };
        let mut situation = Situation {
            cluster: None,
            in_other_shard: false,
            provider: &Lookup::Unknown,
            has_service: true,
            answers: Answers::default(),
            timeout: Duration::ZERO,
            now: Timestamp::UNIX_EPOCH,
        };
        let mut made = 0;
        while advance(&mut status, &situation) == Action::Plan && made < 100 {
            let stage = Stage::of(&status, None, &Lookup::Unknown);
            let now = situation.now;
            situation.now += record_answer(
                &mut status,
                &mut situation.answers,
                stage,
                answer.clone(),
                ObjectRef::default(),
                now,
            );
            made += 1;
        }
        assert_eq!((status.phase, made), (expected, calls));
        assert!(
            status.message.starts_with(message)
                && status.leftovers.iter().all(|it| it.id != "stale"),
            "{status:?}"
        );
    }
}

#[test]
fn a_late_label_reopens_a_released_record_and_a_failing_sweep_promises_no_empty_bill() {
    let now = Timestamp::UNIX_EPOCH;
    let cluster = from_value(json!({
        "metadata": {"labels": {marks::TEARDOWN: "delete"}, "deletionTimestamp": now},
        "spec": {"infrastructureRef": {"apiGroup": capa::INFRASTRUCTURE_GROUP, "kind": "AWSCluster"}},
    }))
    .unwrap();
    let mut status = TeardownStatus {
        phase: TeardownPhase::Released,
        completion_time: Some(MicroTime(now)),
        billed_count: Some(0),
        ..TeardownStatus::default()
    };
    let mut situation = Situation {
        cluster: Some(&cluster),
        in_other_shard: false,
        provider: &Lookup::Missing,
        has_service: true,
        answers: Answers::default(),
        timeout: Duration::ZERO,
        now,
    };
    assert_eq!(advance(&mut status, &situation), Action::Sweep);
    let stage = Stage::of(&status, Some(&cluster), &Lookup::Missing);
    record_answer(
        &mut status,
        &mut situation.answers,
        stage,
        Err(Failure::invalid("no")),
        ObjectRef::default(),
        now,
    );
    advance(&mut status, &situation);
    assert!(
        status.phase == TeardownPhase::GaveUp && status.message.contains("the bill is unknown"),
        "{status:?}"
    );
}
