use std::sync::Arc;

use offramp_kinds::records::{DrainCheckpoint, Handover};
use serde_json::{Value, from_value, json};

use super::*;
use crate::providers::Lookup;

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_000_000 + seconds).unwrap()
}

fn provider(object: Value) -> Lookup {
    Lookup::Present(Arc::new(from_value(object).unwrap()))
}

fn condition(type_: &str, status: &str, reason: &str) -> capi::Condition {
    from_value(json!({"type": type_, "status": status, "reason": reason})).unwrap()
}

/// A deleting worker with offramp's hook, in a healthy managed Cluster.
struct Case {
    world: World,
    status: RemovalStatus,
}

impl Case {
    fn new() -> Self {
        let mut world = World::default();
        world.cluster = Some(Arc::new(
            from_value(json!({"metadata": {"labels": {marks::MODE: "manage"}}})).unwrap(),
        ));
        let machine = json!({
            "metadata": {"deletionTimestamp": at(0), "annotations": {marks::HOOK: ""}},
            "spec": {"providerID": "lab://1"}, "status": {"nodeRef": {"name": "n"}},
        });
        world.machine = Some(Arc::new(from_value(machine).unwrap()));
        world.has_live_control_plane_machine = true;
        (world.control_plane, world.infrastructure) = (
            provider(json!({"metadata": {}})),
            provider(json!({"metadata": {}})),
        );
        Self {
            world,
            status: RemovalStatus::default(),
        }
    }

    fn machine(&mut self) -> &mut Machine {
        Arc::make_mut(self.world.machine.as_mut().unwrap())
    }

    fn cluster(&mut self) -> &mut Cluster {
        Arc::make_mut(self.world.cluster.as_mut().unwrap())
    }

    fn annotate(&mut self, key: &str) {
        self.machine()
            .metadata
            .annotations
            .get_or_insert_default()
            .insert(key.into(), String::new());
    }

    fn begin_drain(&mut self, pods_gone: bool) {
        let pods_gone_time = pods_gone.then(|| MicroTime(at(1)));
        self.status.drain = Some(DrainCheckpoint {
            start_time: MicroTime(at(0)),
            pods_gone_time,
            returns: Default::default(),
        });
    }

    fn advance(&mut self, now: i64, last_try: Option<i64>) -> Action {
        let spec = MachineRemovalSpec {
            mode: Mode::Manage,
            machine_uid: "uid".into(),
            ..Default::default()
        };
        let timeouts = Timeouts {
            unreachable: Some(Duration::from_secs(300)),
            fallback: Some(Duration::from_secs(120)),
        };
        Plan {
            spec: &spec,
            status: &mut self.status,
            world: &self.world,
            timeouts,
            last_try: last_try.map(at),
            now: at(now),
        }
        .advance()
    }
}

fn unhook(exclusions: &[&'static str]) -> Action {
    Action::Annotate(
        exclusions
            .iter()
            .map(|key| (*key, Some("uid".into())))
            .chain([(marks::HOOK, None)])
            .collect(),
    )
}

#[test]
fn where_cluster_api_would_not_drain_the_hook_just_comes_off() {
    let deleting = || provider(json!({"metadata": {"deletionTimestamp": at(0)}}));
    type Arrange<'a> = &'a dyn Fn(&mut Case);
    let cases: [(&str, Arrange); 10] = [
        ("ClusterDeleting", &|case| {
            case.cluster().metadata.deletion_timestamp = from_value(json!(at(0))).unwrap()
        }),
        ("ControlPlaneDeleting", &|case| {
            case.world.control_plane = deleting()
        }),
        ("NoControlPlane", &|case| {
            case.world.has_live_control_plane_machine = false
        }),
        ("NoNode", &|case| {
            (
                case.machine().status.node_ref,
                case.machine().spec.provider_id,
            ) = Default::default()
        }),
        ("Excluded", &|case| case.annotate(capi::EXCLUDE_DRAIN)),
        ("InfrastructureGone", &|case| {
            case.world.infrastructure = deleting()
        }),
        ("InfrastructureGone", &|case| {
            case.world.infrastructure = Lookup::Missing
        }),
        ("ClusterApiMovedOn", &|case| {
            case.machine()
                .status
                .deletion
                .wait_for_pre_terminate_hook_start_time = Some(at(0))
        }),
        ("DrainTimeout", &|case| {
            case.machine().status.deletion.node_drain_start_time = Some(at(0));
            case.machine().spec.deletion.node_drain_timeout_seconds = 1;
        }),
        ("EtcdMemberRemoved", &|case| {
            case.cluster().metadata.annotations =
                Some([(marks::CONTROL_PLANE.into(), "true".into())].into());
            case.machine().metadata.labels =
                Some([(capi::CONTROL_PLANE_LABEL.into(), String::new())].into());
            let owner = json!([{"apiVersion": "v1", "kind": "KubeadmControlPlane", "name": "cp", "uid": "1"}]);
            case.machine().metadata.owner_references = from_value(owner).unwrap();
        }),
    ];
    for (reason, arrange) in cases {
        for mid_drain in [false, true] {
            let mut case = Case::new();
            if mid_drain {
                case.begin_drain(false);
            }
            arrange(&mut case);
            assert_eq!(case.advance(5, None), unhook(&[]), "{reason}");
            assert_eq!(case.status.find(Step::Drain).unwrap().reason, reason);
        }
    }
}

#[test]
fn an_unreachable_cluster_releases_a_machine_only_when_everything_agrees() {
    let both = unhook(&[capi::EXCLUDE_DRAIN, capi::EXCLUDE_VOLUME_WAIT]);
    // The drain (None: never began), the probe, the last failed try, and whether the Machine goes.
    let cases = [
        (None, "False", Some(300), true),
        (Some(true), "False", Some(300), true),
        (Some(false), "False", Some(9000), false),
        (None, "True", Some(9000), false),
        (None, "False", Some(299), false),
        (None, "False", None, false),
    ];
    for (pods_gone, probe, last_try, goes) in cases {
        let mut case = Case::new();
        pods_gone
            .into_iter()
            .for_each(|gone| case.begin_drain(gone));
        case.status.unreachable_since = Some(MicroTime(at(0)));
        case.cluster().status.conditions = vec![condition("RemoteConnectionProbe", probe, "")];
        let action = case.advance(9000, last_try);
        assert!(
            if goes {
                action == both
            } else {
                matches!(action, Action::Call(_))
            },
            "{pods_gone:?} {probe} {last_try:?}"
        );
    }
}

#[test]
fn the_fall_back_never_excludes_a_step() {
    let mut case = Case::new();
    case.status.failing_since = Some(MicroTime(at(0)));
    assert_eq!(case.advance(119, Some(119)), Action::Call(Call::Preview));
    assert_eq!(case.advance(120, Some(120)), unhook(&[]));
    case.machine().metadata.annotations = None;
    case.machine().status.conditions = vec![condition(
        "Deleting",
        "True",
        "WaitingForInfrastructureDeletion",
    )];
    assert_eq!(case.advance(130, Some(120)), Action::Wait);
}

#[test]
fn another_hook_goes_first_but_not_for_ever() {
    let mut case = Case::new();
    case.annotate(&format!("{}/backup", capi::PRE_DRAIN_HOOKS));
    assert_eq!(case.advance(500, None), Action::Wait);
    assert_eq!(case.advance(619, None), Action::Wait);
    assert_eq!(case.advance(620, None), unhook(&[]));
    assert_eq!(case.status.outcome(Step::Drain), Some(Outcome::FellBack));
}

#[test]
fn only_a_signal_proves_that_the_instance_is_gone() {
    let present = || provider(json!({"metadata": {}}));
    let cases = [
        (true, present(), Action::Call(Call::DeleteNode), true),
        (
            false,
            Lookup::Missing,
            Action::Call(Call::DeleteNode),
            false,
        ),
        (false, present(), Action::Wait, false),
        (false, Lookup::Unknown, Action::Wait, false),
    ];
    for (signal, infrastructure, action, proven) in cases {
        let mut case = Case::new();
        case.advance(0, None);
        case.status.handover = Some(Handover::default());
        (
            case.world.machine,
            case.world.sighting.infrastructure_gone,
            case.world.infrastructure,
        ) = (None, signal, infrastructure);
        assert_eq!(case.advance(9, None), action);
        assert_eq!(case.status.instance_gone_time.is_some(), proven);
    }
}

#[test]
fn a_pause_or_a_move_stops_everything() {
    let mut case = Case::new();
    case.cluster().spec.paused = true;
    assert_eq!(case.advance(0, None), Action::Wait);
    case.world.sighting.moved = true;
    assert_eq!(case.advance(1, None), Action::Stop);
}

#[test]
fn an_outage_of_drain_does_not_use_up_the_machines_timeout() {
    let mut case = Case::new();
    case.machine().spec.deletion.node_drain_timeout_seconds = 60;
    case.advance(0, None);
    case.status.failing_since = Some(MicroTime(at(0)));
    assert_eq!(case.advance(60, Some(60)), unhook(&[]));
    assert_eq!(case.status.outcome(Step::Drain), Some(Outcome::FellBack));
}
