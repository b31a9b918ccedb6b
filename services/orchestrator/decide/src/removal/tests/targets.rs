//! The wait for load balancers to let go of the instance.

use offramp::infra_teardown::v1::{InstanceTarget, ListInstanceTargetsResponse};

use super::*;

type Listed = Result<ListInstanceTargetsResponse, Failure>;

fn target(healthy: bool) -> Listed {
    let target = InstanceTarget {
        holder: Some(ObjectRef::named("TargetGroup", "web")),
        state: if healthy { "healthy" } else { "draining" }.into(),
        healthy,
        draining: !healthy,
    };
    Ok(ListInstanceTargetsResponse {
        targets: vec![target],
    })
}

impl Case {
    /// Its first drain has ended with `last`, under a wait of five minutes.
    fn awaiting_targets(last: DrainResponse) -> Self {
        let mut case = Self::draining();
        case.cluster()
            .annotations_mut()
            .insert(marks::WAIT_FOR_TARGETS.into(), "5m".into());
        case.wait(2);
        assert!(case.drain_request().settings.unwrap().postpone_stop_last);
        case.answer_for(1, Ok(last));
        case
    }

    fn list_targets_for(&mut self, seconds: i64, answer: &Listed) {
        for _ in 0..seconds {
            self.wait(1);
            if self
                .call
                .take_if(|it| matches!(it, Call::ListTargets(_)))
                .is_some()
            {
                self.feed(Event::TargetsListed(answer.clone()));
            }
        }
    }

    /// The hook stays until a last drain has found the Node still empty.
    #[track_caller]
    fn assert_last_drain_follows(&mut self) {
        assert!(self.patch.is_none() && !self.drain_request().settings.unwrap().postpone_stop_last);
        self.answer_for(1, Ok(drained()));
        assert_eq!(self.changes(), Some(unhook(&[])));
    }
}

#[test]
fn the_hook_stays_while_the_instance_is_a_target_and_that_is_no_reason_to_fall_back() {
    let mut case = Case::awaiting_targets(drained());
    case.list_targets_for(200, &target(false));
    let blocker = &case.status().blockers[0];
    assert_eq!(
        blocker.message,
        "TargetGroup web has the instance as a target, in the state draining"
    );
    assert!(blocker.waiting_can_help && case.patch.is_none());

    case.list_targets_for(3, &Ok(ListInstanceTargetsResponse::default()));
    assert_eq!(case.ending(Step::TargetWait), (Some(Outcome::Done), ""));
    case.assert_last_drain_follows();
}

#[test]
fn the_time_is_waited_out_once_whatever_aws_says_and_across_a_restart() {
    let denied = Err(Failure::new(ErrorReason::MissingPermission, "may not call"));
    for (answer, words) in [
        (target(true), "in the state healthy"),
        (denied, "may not call"),
    ] {
        let mut case = Case::awaiting_targets(drained());
        case.list_targets_for(150, &answer);
        let mut case = Case {
            stored: Some(case.status().clone()),
            view: case.view,
            now: case.now,
            ..Case::new()
        };
        case.list_targets_for(149, &answer);
        assert!(case.status().blockers[0].message.contains(words));
        assert_eq!(case.ending(Step::TargetWait), (None, ""));

        case.wait(1);
        assert_eq!(
            case.ending(Step::TargetWait),
            (Some(Outcome::TimedOut), "TargetTimeout")
        );
        assert!(
            case.status()
                .find(Step::TargetWait)
                .unwrap()
                .message
                .contains(words)
        );
        case.assert_last_drain_follows();
    }
}

#[test]
fn taking_the_annotation_off_ends_the_wait() {
    let mut case = Case::awaiting_targets(drained());
    case.list_targets_for(10, &target(true));
    case.cluster().annotations_mut().clear();
    case.wait(1);
    assert_eq!(case.ending(Step::TargetWait), (Some(Outcome::Skipped), ""));
    case.assert_last_drain_follows();
}

#[test]
fn a_dead_node_waits_only_while_a_health_check_says_that_it_serves() {
    let mut case = Case::awaiting_targets(DrainResponse {
        node_unreachable: true,
        ..drained()
    });
    case.list_targets_for(10, &target(true));
    assert_eq!(case.ending(Step::TargetWait), (None, ""));
    case.list_targets_for(3, &target(false));
    case.assert_last_drain_follows();
}
