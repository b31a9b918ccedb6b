//! Tables for the protocol. The simulation runs it under faults, inside a removal.

use jiff::Timestamp;
use offramp::drain::v1::{DrainHealth, EndSurgesResponse, SurgedPod};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef};

use super::*;

struct Case {
    drain: NodeDrain,
    clock: Clock,
    terms: Terms,
}

impl Case {
    /// With its first call under way, for a Node that is Ready.
    fn draining(terms: Terms) -> Self {
        let (drain, clock) = Default::default();
        let mut case = Self {
            drain,
            clock,
            terms,
        };
        case.wait(0);
        case.drain.begin(Vec::new(), true, &case.clock);
        case.request();
        case
    }

    fn wait(&mut self, seconds: u64) {
        let now: Timestamp = self.clock.now() + Duration::from_secs(seconds);
        self.clock.advance(now);
    }

    fn step(&mut self, is_saved: bool) -> Decision {
        let goal = Goal::Drain(self.terms.clone().into());
        self.drain.step(goal, is_saved, &self.clock)
    }

    fn request(&mut self) -> DrainRequest {
        match self.step(true).call {
            Some(DrainCall::Stream { request, .. }) => *request,
            other => panic!("{other:?}"),
        }
    }

    fn hear(&mut self, progress: DrainResponse) -> Finding {
        let answer = Answer::Progress(Box::new(progress));
        self.drain.hear(&answer, &self.clock).unwrap()
    }

    /// The call ends with this message, and a second passes.
    fn end_with(&mut self, progress: DrainResponse) {
        self.hear(progress);
        self.drain.hear(&Answer::Ended(Ok(())), &self.clock);
        self.wait(1);
    }
}

fn pod() -> ObjectRef {
    ObjectRef::new("Pod", "shop", "web")
}

fn held() -> DrainResponse {
    DrainResponse {
        stage: DrainStage::Evicting.into(),
        health: DrainHealth::Working.into(),
        blockers: vec![Blocker::passing(BlockerReason::BudgetSpent, pod(), "")],
        api_reached: true,
        node_ready: true,
        ..DrainResponse::default()
    }
}

fn changed(change: impl FnOnce(&mut DrainResponse)) -> DrainResponse {
    let mut progress = held();
    change(&mut progress);
    progress
}

#[test]
fn only_a_current_view_that_names_its_blocker_shows_that_drain_works() {
    use {DrainStage::*, Sign::*};
    let pending = |it: &mut DrainResponse| it.set_health(DrainHealth::WaitingForApi);
    let has_removed = DrainResponse {
        removed: vec![RemovedPod::default()],
        ..changed(pending)
    };
    let cases = [
        ("held", held(), Working, Some(Evicting)),
        (
            "drained",
            changed(|it| it.set_stage(Drained)),
            Working,
            Some(Drained),
        ),
        (
            "no blocker",
            changed(|it| it.blockers.clear()),
            NotWorking,
            None,
        ),
        (
            "failing",
            changed(|it| it.set_health(DrainHealth::Failing)),
            NotWorking,
            None,
        ),
        ("no view", DrainResponse::default(), Unreachable, None),
        (
            "a webhook is slow",
            changed(pending),
            Undecided,
            Some(Evicting),
        ),
        ("pods leave meanwhile", has_removed, Working, Some(Evicting)),
    ];
    for (name, progress, sign, stage) in cases {
        let found = Case::draining(Terms::default()).hear(progress);
        assert_eq!((found.sign, found.stage), (sign, stage), "{name}");
    }
}

#[test]
fn the_checkpoint_goes_back_as_it_came_however_much_later() {
    let mut case = Case::draining(Terms::default());
    let checkpoint = Some(Checkpoint {
        start_time: Some(time::to_proto(case.clock.now())),
        evicting_time: Some(Duration::from_millis(1500).into()),
        stalled_time: Some(Duration::from_secs(7).into()),
        ..Checkpoint::default()
    });
    case.end_with(changed(|it| it.checkpoint.clone_from(&checkpoint)));
    case.wait(9000);
    assert_eq!(case.request().checkpoint, checkpoint);
}

#[test]
fn forcing_and_surging_are_allowed_only_once_announced_and_saved() {
    let due = vec![RemovedPod {
        pod: Some(pod()),
        ..RemovedPod::default()
    }];
    let cases = [
        ("nothing is announced", held(), vec![], false),
        (
            "a pod is due",
            changed(|it| it.to_force.clone_from(&due)),
            due.clone(),
            false,
        ),
        (
            "a surge is due",
            changed(|it| it.wants_surge = true),
            vec![],
            true,
        ),
    ];
    for (name, progress, may_force, may_surge) in cases {
        let mut case = Case::draining(Terms::default());
        case.end_with(progress);
        let unsaved = case.step(false);
        assert_eq!((unsaved.call, unsaved.awaits_save), (None, true), "{name}");
        let request = case.request();
        assert!(request.announce_forcing, "{name}");
        assert_eq!(request.announced, may_force, "{name}");
        assert_eq!(request.announce_surge, !may_surge, "{name}");
    }
}

#[test]
fn surges_are_ended_unsaved_and_until_no_pod_can_be_isolated() {
    let failed = |reason| Err(Failure::new(reason, ""));
    let blocked = EndSurgesResponse {
        blockers: held().blockers,
        ..EndSurgesResponse::default()
    };
    let cases = [
        ("ended", Ok(EndSurgesResponse::default()), false),
        ("a pod remains", Ok(blocked), true),
        ("no answer", failed(ErrorReason::Unspecified), true),
        ("the Node is gone", failed(ErrorReason::NodeNotFound), false),
        (
            "the Node is another's",
            failed(ErrorReason::TargetMismatch),
            false,
        ),
    ];
    for (name, result, is_repeated) in cases {
        let mut case = Case::draining(Terms::default());
        let isolated = SurgedPod {
            state: SurgeState::Isolated.into(),
            ..SurgedPod::default()
        };
        case.hear(changed(|it| it.surges = vec![isolated]));
        let decision = case.drain.step(Goal::EndSurges, false, &case.clock);
        assert!(decision.cancel && decision.call.is_some(), "{name}");
        case.drain.hear(&Answer::SurgesEnded(result), &case.clock);
        case.wait(5);
        let decision = case.drain.step(Goal::EndSurges, false, &case.clock);
        assert_eq!(decision.call.is_some(), is_repeated, "{name}");
    }
}

#[test]
fn a_node_that_dies_in_mid_call_gets_a_new_call_that_seeks_a_proof() {
    for (may_fence, stage) in [
        (true, DrainStage::WaitingForVolumes),
        (false, DrainStage::Drained),
    ] {
        let mut case = Case::draining(Terms {
            may_fence,
            ..Terms::default()
        });
        let dead = DrainResponse {
            node_ready: false,
            ..changed(|it| it.set_stage(DrainStage::Drained))
        };
        assert_eq!(case.hear(dead).stage, Some(stage));
        assert_eq!(case.step(true).cancel, may_fence);
        case.wait(1);
        let call = case.step(true).call;
        let seeks_proof = matches!(
            call,
            Some(DrainCall::Stream {
                seek_fencing_proof: true,
                ..
            })
        );
        assert_eq!(seeks_proof, may_fence);
    }
}
