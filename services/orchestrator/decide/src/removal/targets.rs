//! The wait for AWS's load balancers to let go of the instance, which `offramp.dev/wait-for-targets` asks for.
//!
//! Nothing in Kubernetes shows when they have, so infra-teardown is asked. The wait stands between two drains. The first
//! empties the Node and labels it to leave its load balancers. The second checks that it is still empty, and stops the
//! pods that go last. The timeline's step `TargetWait` is all the state that there is.

use offramp::infra_teardown::v1::{
    InstanceTarget, ListInstanceTargetsRequest, ListInstanceTargetsResponse,
};
use offramp::{Blocker, BlockerReason, Failure, ObjectRef};
use offramp_kinds::records::{Outcome, Reason, RemovalStatus, State, Step};
use offramp_kinds::{kubectl, marks, time};

use super::{Call, Facts, View, terms};

const STEP: Step = Step::TargetWait;

/// The wait is asked for, and has not ended.
pub(super) fn is_ahead(view: &View, status: &RemovalStatus) -> bool {
    terms::target_wait(view).is_some() && status.outcome(STEP).is_none()
}

pub(super) fn is_under_way(status: &RemovalStatus) -> bool {
    status.state() == State::LoadBalancerWait && status.open_steps().contains(&STEP)
}

/// For a Node that the first drain has emptied.
pub(super) fn begin(facts: &Facts, status: &mut RemovalStatus) {
    for step in status.open_steps().into_iter().filter(|it| *it != STEP) {
        status.end(step, Outcome::Done, facts.now());
    }
    status.take_up(STEP, facts.now());
    status.state = Some(State::LoadBalancerWait);
}

/// Returns whether it has ended the wait. `blockers` are those of the last answer.
pub(super) fn end_if_due(facts: &Facts, status: &mut RemovalStatus, blockers: &[Blocker]) -> bool {
    let (Some(start), true) = (status.started(STEP), is_under_way(status)) else {
        return false;
    };
    match terms::target_wait(&facts.view) {
        None => status.end(STEP, Outcome::Skipped, facts.now()),
        Some(limit) if time::elapsed(start, facts.now()) >= limit => {
            let cause = blockers
                .first()
                .map_or("infra-teardown has not answered", |it| &it.message);
            let message = format!(
                "the {} of {} are used up: {cause}",
                time::brief(limit),
                marks::WAIT_FOR_TARGETS
            );
            status.end_because(
                STEP,
                Outcome::TimedOut,
                (Reason::TargetTimeout, &message),
                facts.now(),
            );
        }
        Some(_) => return false,
    }
    true
}

pub(super) fn call(facts: &Facts, status: &RemovalStatus) -> Call {
    Call::ListTargets(ListInstanceTargetsRequest {
        cluster: Some(facts.spec.cluster_ref()),
        provider_id: status.provider_id.clone(),
    })
}

/// Returns what holds the instance, and ends the wait if nothing does.
pub(super) fn answered(
    result: Result<ListInstanceTargetsResponse, Failure>,
    facts: &Facts,
    status: &mut RemovalStatus,
) -> Vec<Blocker> {
    let (start, limit) = (
        status.started(STEP),
        terms::target_wait(&facts.view).unwrap_or_default(),
    );
    let cluster = ObjectRef::new("Cluster", &facts.spec.namespace, &facts.spec.cluster);
    let blocker = |message: String, advice: &str| {
        let remedy = format!(
            "Wait, for {} at most. {advice} To end this wait for all of the Cluster's Machines: {}",
            time::brief(limit),
            kubectl::remove_annotation(&cluster, marks::WAIT_FOR_TARGETS)
        );
        Blocker::passing(
            BlockerReason::TargetRegistered,
            facts.machine_ref(),
            message,
        )
        .with_remedy(remedy)
        .with_since(start.map(time::to_proto))
    };
    let mut targets = match result {
        Ok(answer) => answer.targets,
        Err(failure) => {
            let message = format!(
                "infra-teardown cannot say whether the instance is still a target: {}",
                failure.message
            );
            return vec![blocker(message, &failure.remedy)];
        }
    };
    // A Node that is dead has no connections to finish, unless a health check shows that it still serves.
    targets.retain(|it| it.healthy || !status.node_seen_dead);
    if targets.is_empty() {
        status.end(STEP, Outcome::Done, facts.now());
    }
    let explain = |target: InstanceTarget| {
        let holder = target.holder.unwrap_or_default();
        let advice = match target.draining {
            true => "The deregistration delay sets how long a target drains.",
            false => "If this lasts, check the controller that registers the Nodes.",
        };
        blocker(
            format!(
                "{holder} has the instance as a target, in the state {}",
                target.state
            ),
            advice,
        )
        .with_causes([holder])
    };
    targets.into_iter().map(explain).collect()
}
