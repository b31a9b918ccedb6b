//! A drain before the Machine's deletion.

use offramp::drain::v1::{Checkpoint, PlannedPod, PodAction};
use offramp_kinds::marks::ahead::MARK;
use offramp_kinds::marks::pace::MAX_CONCURRENT_DRAINS;

use super::*;
use crate::queue::{Standing, Turn};
use crate::rollout::Verdict;

fn preview(case: &mut Case) {
    assert!(matches!(case.call.take(), Some(Call::Preview(_))));
    let pods = vec![PlannedPod {
        action: PodAction::Evict.into(),
        ..Default::default()
    }];
    let preview = PreviewDrainResponse {
        node: "n".into(),
        api_reached: true,
        pods,
        ..Default::default()
    };
    case.feed(Event::PreviewAnswered(Ok(preview)));
}

/// Under a limit, with a hard deadline of a minute.
fn draining_ahead() -> Case {
    let mut case = Case::new();
    for (key, value) in [
        (MAX_CONCURRENT_DRAINS, "1"),
        (marks::OVERRIDE_PDBS_AFTER, "1m"),
    ] {
        case.cluster()
            .annotations_mut()
            .insert(key.into(), value.into());
    }
    case.machine().metadata.deletion_timestamp = None;
    case.view.verdict = Verdict::Drain;
    case.observe();
    assert_eq!(
        case.patch.take(),
        Some((
            vec![(capi::DELETE_MACHINE, Some(MARK.into()))],
            Pin::Version
        ))
    );
    case.machine()
        .annotations_mut()
        .insert(capi::DELETE_MACHINE.into(), MARK.into());
    case.feed(Event::MachinePatched(Ok(())));
    case.view.turn = Turn::Granted;
    case.wait(2);
    case.view.turn = Turn::Unknown;
    preview(&mut case);
    case
}

#[test]
fn it_forces_no_pod_stops_no_daemon_set_and_never_falls_back() {
    let mut case = draining_ahead();
    let request = case.drain_request();
    assert!(request.for_maintenance && request.settings.unwrap().postpone_stop_last);
    assert_eq!(request.options.as_ref().unwrap().override_pdbs_after, None);
    case.answer_for(
        900,
        Err(Failure::new(ErrorReason::Unspecified, "connection refused")),
    );
    assert_eq!(
        (case.status().state, case.status().handover),
        (Some(State::Draining), None)
    );
    assert!(case.status().needs_person());
}

#[test]
fn one_that_outlasts_the_hard_deadline_frees_its_slot_and_queues_again_once_deleted() {
    let mut case = draining_ahead();
    let checkpoint = Checkpoint {
        evicting_time: Some(Duration::from_secs(60).into()),
        ..Default::default()
    };
    let blocked = DrainResponse {
        checkpoint: Some(checkpoint),
        ..held()
    };
    case.feed(Event::DrainAnswered(Answer::Progress(Box::new(blocked))));
    assert_eq!(case.ending(Step::DrainAhead).0, Some(Outcome::TimedOut));
    assert_eq!(
        (case.removal.as_ref().unwrap().standing(), &case.call),
        (Standing::Aside, &None)
    );

    case.machine().metadata.deletion_timestamp = from_value(json!(at(2))).unwrap();
    case.wait(1);
    preview(&mut case);
    assert_eq!(
        (case.status().state, &case.status().drain),
        (Some(State::Queued), &None)
    );
}

#[test]
fn a_node_whose_machine_is_deleted_while_it_is_given_back_takes_no_pods_in_the_queue() {
    let mut case = draining_ahead();
    case.view.verdict = Verdict::GiveBack("the rollout is paused");
    case.wait(1);
    assert_eq!(
        (case.status().state, case.hold),
        (Some(State::TakingBack), HoldStage::Unspecified)
    );

    case.machine().metadata.deletion_timestamp = from_value(json!(at(3))).unwrap();
    case.wait(1);
    preview(&mut case);
    assert_eq!(
        (case.status().state, case.hold),
        (Some(State::Queued), HoldStage::Waiting)
    );
}
