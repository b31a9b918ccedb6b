//! That every loss is listed or counted, and what it takes to free a volume.

use offramp::drain::v1::{PlannedPod, PodAction, RemovalMethod, RemovedPod};
use offramp::node_deletion::v1::{DeleteNodeResponse, NodeOutcome};

use super::*;

fn pod(index: usize) -> Option<ObjectRef> {
    Some(ObjectRef::new("Pod", "shop", format!("pod-{index}")))
}

fn bare_pod(index: usize) -> PlannedPod {
    PlannedPod {
        pod: pod(index),
        action: PodAction::Evict.into(),
        lost_for_good: true,
        ..Default::default()
    }
}

fn removed(index: usize, method: RemovalMethod) -> RemovedPod {
    RemovedPod {
        pod: pod(index),
        method: method.into(),
        ..Default::default()
    }
}

impl Case {
    fn lose_instance(&mut self) {
        self.view.machine = None;
        self.view.infrastructure_reported_gone = true;
        self.observe();
    }

    /// Whether the request to node-deletion is confirmed, and whether the cloud is asked first.
    fn signs(&self) -> (bool, bool) {
        match &self.call {
            Some(Call::DeleteNode {
                request,
                seek_proof,
                ..
            }) => (request.confirmed, *seek_proof),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn what_does_not_fit_on_a_list_is_counted_once() {
    let overridden = |index| removed(index, RemovalMethod::BudgetOverridden);
    let mut case = Case::draining();
    let announcement = DrainResponse {
        to_force: (0..300).map(overridden).collect(),
        ..held()
    };
    case.stream_for(2, &announcement);
    assert_eq!(
        (case.status().forced.len(), case.status().unlisted.forced),
        (250, 50)
    );

    // Budgets let the first pod and the last one go after all.
    let evicted = [0, 299].map(|index| removed(index, RemovalMethod::Evicted));
    let report = DrainResponse {
        removed: (1..299).map(overridden).chain(evicted).collect(),
        losses: (0..300).map(bare_pod).collect(),
        ..held()
    };
    case.stream_for(3, &report);
    let status = case.status();
    assert_eq!(status.forced.len() + status.unlisted.forced as usize, 298);
    assert_eq!((status.losses.len(), status.unlisted.losses), (250, 50));
}

#[test]
fn a_grace_period_that_is_cut_is_on_the_record() {
    let shortened = RemovedPod {
        grace_period_seconds: Some(900),
        ..removed(0, RemovalMethod::Evicted)
    };
    let mut case = Case::draining();
    let report = DrainResponse {
        removed: vec![shortened, removed(1, RemovalMethod::Evicted)],
        to_force: vec![removed(1, RemovalMethod::GraceCut)],
        ..held()
    };
    case.stream_for(2, &report);
    let forced = case.status().forced.iter();
    let found: Vec<_> = forced
        .map(|it| (it.method.as_str(), it.grace_period_seconds, it.unconfirmed))
        .collect();
    assert_eq!(
        found,
        [("GraceCut", Some(900), false), ("GraceCut", None, true)]
    );
}

#[test]
fn the_pods_of_a_node_that_is_not_drained_are_sought_while_its_instance_is_deleted() {
    let mut case = Case::new();
    case.annotate(capi::EXCLUDE_DRAIN);
    case.observe();
    case.apply_patch();
    assert_eq!(case.call, None);
    case.machine().status.conditions = vec![condition(
        "Deleting",
        "True",
        "WaitingForInfrastructureDeletion",
    )];
    case.observe();
    assert!(matches!(case.call.take(), Some(Call::Preview(_))));
    let skipped = PlannedPod {
        action: PodAction::Skip.into(),
        ..bare_pod(1)
    };
    case.feed(Event::PreviewAnswered(Ok(PreviewDrainResponse {
        pods: vec![bare_pod(0), skipped],
        api_reached: true,
        ..Default::default()
    })));
    case.wait(60);
    let losses = &case.status().losses;
    assert!(
        matches!(&losses[..], [only] if only.with_instance && only.lost_for_good),
        "{losses:?}"
    );
    assert_eq!(case.call, None);
}

#[test]
fn a_node_counts_as_dead_only_if_it_was_so_when_it_was_last_seen() {
    // What drain saw last, what the Machine reported afterwards and whether for longer than a flap, and whether that
    // confirms the instance's end.
    for (node_unreachable, reason, has_lasted, is_confirmed) in [
        (true, "NodeReadyUnknown", false, true),
        (true, "NodeDeleted", true, true),
        (true, "NodeReady", true, false),
        (false, "NodeReadyUnknown", true, true),
        (false, "NodeReadyUnknown", false, false),
        (false, "NodeNotReady", true, false),
        (false, "NodeDeleted", true, false),
        (false, "ConnectionDown", true, false),
    ] {
        let mut case = Case::draining();
        case.work_for(
            1,
            DrainResponse {
                node_unreachable,
                ..drained()
            },
        );
        let mut ready = condition("NodeReady", "", reason);
        ready.last_transition_time = Some(match has_lasted {
            true => jiff::Timestamp::MIN,
            false => jiff::Timestamp::MAX,
        });
        case.machine().status.conditions = vec![ready];
        case.apply_patch();
        case.lose_instance();
        assert_eq!(
            case.signs(),
            (is_confirmed, false),
            "{node_unreachable} {reason} {has_lasted}"
        );
    }
}

#[test]
fn the_cloud_is_asked_once_before_volumes_are_left_attached() {
    let mut case = Case::draining();
    case.work_for(1, drained());
    case.apply_patch();
    case.lose_instance();
    for seek_proof in [false, true] {
        assert_eq!(case.signs(), (false, seek_proof));
        case.call = None;
        case.feed(Event::DeleteNodeAnswered(Ok(DeleteNodeResponse {
            outcome: NodeOutcome::AlreadyGone.into(),
            kept_volumes: vec![ObjectRef::named("VolumeAttachment", "data")],
            ..Default::default()
        })));
    }
    assert_eq!(
        case.ending(Step::NodeDeletion),
        (Some(Outcome::Done), "VolumesKept")
    );
    assert_eq!(case.status().left[0].name, "data");
    assert!(case.has_stopped);
}

#[test]
fn a_drain_that_has_ended_is_on_the_record_before_the_hook_comes_off() {
    // How long saves are refused, and when the hook may come off at the earliest and the latest.
    for (outage, earliest, latest) in [(1, 1, 3), (60, 60, 85), (600, 120, 121)] {
        let mut case = Case::draining();
        case.are_saves_refused = true;
        case.end_drain(Ok(drained()));
        while case.patch.is_none() && case.now < 600 {
            case.are_saves_refused = case.now + 1 < outage;
            case.wait(1);
        }
        assert!(
            (earliest..=latest).contains(&case.now),
            "{outage}: {}",
            case.now
        );
        assert_eq!(case.changes(), Some(unhook(&[])));
    }
}
