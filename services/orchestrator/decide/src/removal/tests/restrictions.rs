//! What may skip the queue, and that no trouble lifts a hold or the pace.

use offramp::drain::v1::{PlannedPod, PodAction};
use offramp_kinds::marks::pace::{DRAIN_WINDOW, HOLD, MAX_CONCURRENT_DRAINS};

use super::*;
use crate::queue::{Standing, Turn};

/// `at(0)` is 13:46:40 UTC.
const CLOSED: &str = "02:00-03:00";

fn paced(annotation: &str, value: &str) -> Case {
    let mut case = Case::new();
    case.cluster()
        .annotations_mut()
        .insert(annotation.into(), value.into());
    case.observe();
    case
}

fn busy_node() -> PreviewDrainResponse {
    PreviewDrainResponse {
        api_reached: true,
        pods: vec![PlannedPod {
            action: PodAction::Evict.into(),
            ..Default::default()
        }],
        ..Default::default()
    }
}

fn not_ready(seconds: i64) -> PreviewDrainResponse {
    PreviewDrainResponse {
        not_ready_for: Some(offramp::Duration { seconds, nanos: 0 }),
        ..busy_node()
    }
}

fn down() -> Result<DrainResponse, Failure> {
    Err(Failure::new(ErrorReason::Unspecified, "connection refused"))
}

impl Case {
    fn answer_previews(&mut self, preview: &PreviewDrainResponse) {
        while self
            .call
            .take_if(|call| matches!(call, Call::Preview(_)))
            .is_some()
        {
            self.feed(Event::PreviewAnswered(Ok(preview.clone())));
        }
    }

    fn grant_slot(&mut self) {
        self.view.turn = Turn::Granted;
        self.observe();
        self.view.turn = Turn::Unknown;
    }

    fn assert_waits(&self, state: State, blocker: &str) {
        let status = self.status();
        assert_eq!(
            (status.state, status.blockers[0].reason.as_str()),
            (Some(state), blocker)
        );
        assert_eq!((self.changes(), &status.drain), (None, &None));
    }
}

#[test]
fn a_node_skips_the_queue_once_it_has_failed_for_two_minutes() {
    let mut case = paced(DRAIN_WINDOW, CLOSED);
    while case.status().drain.is_none() {
        assert!(case.now < 125, "it is noticed late");
        case.wait(1);
        case.answer_previews(&not_ready(case.now));
    }
    assert!(case.now >= 120, "it went after {} s", case.now);
}

#[test]
fn an_interruption_is_noticed_in_time_even_at_the_end_of_a_long_queue() {
    let mut case = paced(MAX_CONCURRENT_DRAINS, "1");
    case.view.turn = Turn::Waiting {
        is_for_pool: false,
        ahead: 500,
        slots: 1,
        holders: Vec::new(),
        obstacle: None,
    };
    case.observe();
    case.answer_previews(&busy_node());
    case.assert_waits(State::Queued, "Queued");
    case.wait(60);
    case.answer_previews(&PreviewDrainResponse {
        interruption: "spot-itn".into(),
        ..busy_node()
    });
    assert_eq!(
        case.drain_request()
            .options
            .as_ref()
            .unwrap()
            .override_pdbs_after,
        None
    );
}

#[test]
fn a_skip_that_cannot_be_checked_again_leads_back_to_the_queue() {
    let cut_off = Ok(DrainResponse::default());
    for (answer, probe) in [(down(), "True"), (cut_off, "False")] {
        let mut case = paced(DRAIN_WINDOW, CLOSED);
        case.call = None;
        case.feed(Event::PreviewAnswered(Ok(not_ready(500))));
        assert_eq!(case.status().state, Some(State::Checking));
        case.cluster().status.conditions = vec![condition("RemoteConnectionProbe", probe, "")];
        case.answer_for(900, answer);
        case.assert_waits(State::Queued, "WindowClosed");
    }
}

#[test]
fn a_node_that_the_machine_reports_as_failed_goes_although_drain_is_down() {
    let mut case = paced(DRAIN_WINDOW, CLOSED);
    case.machine().status.conditions = vec![capi::Condition {
        last_transition_time: Some(at(0)),
        ..condition("NodeReady", "Unknown", "NodeReadyUnknown")
    }];
    case.answer_for(119, down());
    case.assert_waits(State::Queued, "WindowClosed");
    case.answer_for(125, down());
    assert_eq!(case.changes(), Some(unhook(&[])));
}

#[test]
fn a_grant_ends_when_the_pace_changes() {
    for (annotation, value, blocker) in [
        (MAX_CONCURRENT_DRAINS, "1", "Queued"),
        (DRAIN_WINDOW, CLOSED, "WindowClosed"),
        (DRAIN_WINDOW, "Europe/Berln", "InvalidConfiguration"),
    ] {
        let mut case = paced(MAX_CONCURRENT_DRAINS, "5");
        case.grant_slot();
        assert_eq!(case.status().state, Some(State::Checking));
        case.cluster()
            .annotations_mut()
            .insert(annotation.into(), value.into());
        case.observe();
        case.answer_previews(&busy_node());
        case.assert_waits(State::Queued, blocker);
    }
}

#[test]
fn a_fall_back_that_is_not_written_before_the_window_closes_waits_for_the_next() {
    let mut case = paced(DRAIN_WINDOW, "13:00-13:50");
    case.grant_slot();
    case.answer_for(125, down());
    assert_eq!(case.patch.take().unwrap().0, unhook(&[]));
    case.wait(100);
    case.feed(Event::MachinePatched(Ok(())));
    case.wait(60);
    case.assert_waits(State::CleanUp, "WindowClosed");
}

#[test]
fn a_paced_machine_outwaits_another_hook_without_a_slot() {
    let hook = format!("{}/backup", capi::PRE_DRAIN_HOOKS);
    let mut case = paced(MAX_CONCURRENT_DRAINS, "1");
    case.annotate(&hook);
    case.grant_slot();
    case.wait(900);
    case.assert_waits(State::OtherHooks, "Hook");
    assert_eq!(case.removal.as_ref().unwrap().standing(), Standing::Aside);
    case.machine().annotations_mut().remove(&hook);
    case.observe();
    case.assert_waits(State::Queued, "Queued");
}

#[test]
fn an_object_that_cannot_be_decoded_keeps_its_hold_and_its_window() {
    let mut held = Case::new();
    held.annotate(HOLD);
    for (mut case, state) in [
        (held, State::Held),
        (paced(DRAIN_WINDOW, CLOSED), State::Queued),
    ] {
        Arc::make_mut(case.view.machine.as_mut().unwrap()).error = Some("bad status".into());
        case.wait(900);
        case.assert_waits(state, "ServiceFailing");
        let (machine, cluster) = (case.view.machine.unwrap(), case.view.cluster.unwrap());
        assert_eq!(hooks::changes(&machine, Some(&cluster), None), []);
        assert!(spec_for(&machine, &cluster, None).is_some());
    }
}
