//! A teardown's next step, and what an answer means for its record.
//!
//! A *sweep* is a call to infra-teardown that deletes what the Cluster has left in AWS. A *plan* only lists it. The
//! *provider's object* is the one that deletes the Cluster's VPC.
//!
//! Nothing is swept until the Cluster is deleting, has opted in to deletion, and its provider has finished with the
//! machines. The provider's conditions show that, or its object's absence, or infra-teardown's listing of the VPC.
//!
//! A Cluster that has no finalizer of offramp's goes as soon as its provider has finished. Its record then ends with a
//! *last look*, so that it does not list what has gone since.

mod leftovers;
#[cfg(test)]
mod tests;
pub mod volumes;

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::infra_teardown::v1::{Plan, ResourceClass, TeardownOptions, TeardownResponse};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_kinds::capa::{self, AwsCluster};
use offramp_kinds::capi::Cluster;
use offramp_kinds::marks::{self, TeardownMode};
use offramp_kinds::records::{
    StoredBlocker, StoredLink, StoredRef, TeardownPhase, TeardownStatus, store_blockers,
};
use offramp_kinds::{is_deleting, is_true, time};

use crate::Lookup;
use crate::status_fields::{extend_capped, set_condition, set_progress};

const PAUSE_WHILE_LIVING: Duration = Duration::from_secs(3600);
const PAUSE_WHILE_LIVING_AND_BLOCKED: Duration = Duration::from_secs(300);
/// While a living Cluster's VPC is not on record yet.
const PAUSE_UNTIL_RECORDED: Duration = Duration::from_secs(20);
const PAUSE_WHILE_WAITING: Duration = Duration::from_secs(30);
/// Each call lists the whole VPC, and AWS's rate limits are shared with everybody in the account. So while the answers
/// do not change, the pause grows: it is a quarter of the time since the last change, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// For how long a last look waits for two answers that agree.
const LAST_LOOK: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Stop,
    Wait,
    SetFinalizer(bool),
    Plan,
    Sweep,
}

pub struct Situation<'a> {
    pub cluster: Option<&'a Cluster>,
    pub in_other_shard: bool,
    /// Read only while the Cluster is deleting.
    pub provider: &'a Lookup,
    /// The orchestrator was given an infra-teardown service to call.
    pub has_service: bool,
    pub answers: Answers,
    /// How long leftovers may hold the Cluster once the provider's object is gone.
    pub timeout: Duration,
    pub now: Timestamp,
}

/// What the last answers showed. It is not stored: after a restart, the next call shows it again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Answers {
    /// The result of the last sweep, if it began after the provider had finished.
    swept: Option<SweepResult>,
    provider_is_past_machines: bool,
    /// When an answer last differed from the one before.
    changed_at: Option<Timestamp>,
    last_look: Option<LastLook>,
}

#[derive(Clone, Copy, Debug)]
struct LastLook {
    since: Timestamp,
    /// The latest call listed everything.
    is_complete: bool,
    /// It agreed with the one before, and AWS is removing nothing more.
    is_settled: bool,
    has_owned: bool,
}

/// What a pause between calls was chosen for. If any of it changes, the next call is due at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stage {
    phase: TeardownPhase,
    provider_is_deleting: bool,
    provider_is_gone: bool,
    /// None once the Cluster has gone.
    options: Option<TeardownOptions>,
}

impl Stage {
    pub fn of(status: &TeardownStatus, cluster: Option<&Cluster>, provider: &Lookup) -> Self {
        Self {
            phase: status.phase,
            provider_is_deleting: provider.is_deleting(),
            provider_is_gone: status.provider_gone_time.is_some(),
            options: cluster.map(options),
        }
    }
}

pub fn options(cluster: &Cluster) -> TeardownOptions {
    TeardownOptions {
        terminate_instances: is_true(cluster, marks::TERMINATE_INSTANCES),
        delete_protected: is_true(cluster, marks::DELETE_PROTECTED),
        trust_cluster_tags: is_true(cluster, marks::TRUST_CLUSTER_TAGS),
        delete_volumes: is_true(cluster, marks::DELETE_VOLUMES),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SweepResult {
    Clean,
    Leftovers,
    /// The call failed, or one of its listings did.
    Unread,
    /// The provider's object went before its VPC was on record.
    VpcUnknown,
}

impl SweepResult {
    fn of(answer: &Result<TeardownResponse, Failure>) -> Self {
        match answer {
            Ok(answer) if answer.done => Self::Clean,
            Err(failure) if failure.reason == ErrorReason::VpcUnknown => Self::VpcUnknown,
            Ok(answer) if answer.plan.as_ref().is_some_and(|it| it.complete) => Self::Leftovers,
            _ => Self::Unread,
        }
    }
}

pub fn needs_task(cluster: &Cluster, has_service: bool) -> bool {
    let has_opted_in =
        marks::teardown_mode(cluster).is_some() && capa::network_owner(cluster).is_some();
    let is_due = marks::has_finalizer(cluster) || (has_opted_in && has_service);
    is_due && !cluster.is_paused() && !cluster.is_moving()
}

/// Brings the record up to date, and says what to do once it is saved.
pub fn advance(status: &mut TeardownStatus, situation: &Situation) -> Action {
    let action = next_action(status, situation);
    let (is_finished, phase) = (status.completion_time.is_some(), status.phase.name());
    set_progress(
        &mut status.conditions,
        is_finished,
        phase,
        &status.blockers,
        situation.now,
    );
    set_condition(
        &mut status.conditions,
        "Finished",
        is_finished,
        (phase, &status.message),
        situation.now,
    );
    action
}

fn next_action(status: &mut TeardownStatus, situation: &Situation) -> Action {
    let (provider, now) = (situation.provider, situation.now);
    let was_deleting = matches!(
        status.phase,
        TeardownPhase::WaitingForProvider | TeardownPhase::Sweeping
    );
    if situation.cluster.is_none()
        && situation.has_service
        && was_deleting
        && status.scope.is_some()
    {
        return take_last_look(status, situation.answers.last_look, now);
    }
    // The finalizer of a Cluster that has moved, or is another shard's, is for its new orchestrator.
    let is_ours = |cluster: &&Cluster| !cluster.is_moving() && !situation.in_other_shard;
    let Some(cluster) = situation.cluster.filter(is_ours) else {
        return finish(status, TeardownPhase::Released, false, now);
    };
    if cluster.is_paused() {
        return Action::Wait;
    }
    let has_finalizer = marks::has_finalizer(cluster);
    let applies = situation.has_service && capa::network_owner(cluster).is_some();
    let Some(mode) = marks::teardown_mode(cluster).filter(|_| applies) else {
        return finish(status, TeardownPhase::Released, has_finalizer, now);
    };
    if !is_deleting(cluster) {
        status.phase = TeardownPhase::Recording;
        status.completion_time = None;
        status.message.clear();
        let needs_finalizer = mode == TeardownMode::Delete;
        return if has_finalizer == needs_finalizer {
            Action::Plan
        } else {
            Action::SetFinalizer(needs_finalizer)
        };
    }
    // The opt-in, or the Cluster itself, has come back.
    if status.phase == TeardownPhase::Released {
        status.completion_time = None;
        status.message.clear();
    }
    if status.completion_time.is_some() || (has_finalizer && mode == TeardownMode::Plan) {
        return remove_finalizer_or_stop(has_finalizer);
    }

    if provider.is_missing() {
        status.provider_gone_time.get_or_insert(MicroTime(now));
    }
    let has_sweep_signal = match provider {
        Lookup::Present(object) => {
            AwsCluster::from_dynamic(object).is_some_and(|it| it.gives_sweep_signal())
        }
        Lookup::Unknown | Lookup::Missing => false,
    };
    let is_past_machines = has_sweep_signal
        || situation.answers.provider_is_past_machines
        || status.provider_gone_time.is_some();
    if mode == TeardownMode::Plan || !is_past_machines {
        status.phase = TeardownPhase::WaitingForProvider;
        return Action::Plan;
    }
    status.phase = TeardownPhase::Sweeping;
    let overdue = status
        .provider_gone_time
        .as_ref()
        .is_some_and(|gone| time::elapsed(gone.0, now) >= situation.timeout);
    let phase = match situation.answers.swept {
        Some(SweepResult::Clean) => TeardownPhase::Clean,
        Some(SweepResult::VpcUnknown) => TeardownPhase::Unchecked,
        Some(SweepResult::Leftovers) if overdue => TeardownPhase::GaveUp,
        Some(SweepResult::Unread) if overdue => {
            leftovers::doubt_bill(status);
            TeardownPhase::GaveUp
        }
        _ => return Action::Sweep,
    };
    finish(status, phase, has_finalizer, now)
}

fn take_last_look(status: &mut TeardownStatus, look: Option<LastLook>, now: Timestamp) -> Action {
    let Some(look) = look.filter(|it| it.is_settled || time::elapsed(it.since, now) >= LAST_LOOK)
    else {
        return Action::Plan;
    };
    status.phase = match (status.phase, look.is_complete, look.has_owned) {
        (TeardownPhase::WaitingForProvider, ..) => TeardownPhase::Released,
        (_, false, _) => TeardownPhase::Unchecked,
        (_, true, true) => TeardownPhase::GaveUp,
        (_, true, false) => TeardownPhase::Clean,
    };
    status.completion_time = Some(MicroTime(now));
    status.message = match look.is_complete {
        true => leftovers::bill(status),
        false => leftovers::forget(status),
    };
    Action::Stop
}

fn finish(
    status: &mut TeardownStatus,
    phase: TeardownPhase,
    has_finalizer: bool,
    now: Timestamp,
) -> Action {
    if status.completion_time.is_none() {
        status.phase = phase;
        status.completion_time = Some(MicroTime(now));
        status.message = match phase {
            TeardownPhase::Released => leftovers::release(status),
            TeardownPhase::Unchecked => {
                "the Cluster goes with no look at AWS, because its VPC was never on record"
                    .to_owned()
            }
            _ => leftovers::bill(status),
        };
    }
    remove_finalizer_or_stop(has_finalizer)
}

fn remove_finalizer_or_stop(has_finalizer: bool) -> Action {
    if has_finalizer {
        Action::SetFinalizer(false)
    } else {
        Action::Stop
    }
}

/// Writes the answer to a call that was made in `stage` into the record. Returns how long to leave before the next.
pub fn record_answer(
    status: &mut TeardownStatus,
    answers: &mut Answers,
    stage: Stage,
    answer: Result<TeardownResponse, Failure>,
    cluster: ObjectRef,
    now: Timestamp,
) -> Duration {
    let is_final_sweep = stage.phase == TeardownPhase::Sweeping && stage.provider_is_gone;
    answers.swept = is_final_sweep.then(|| SweepResult::of(&answer));
    let before = status.clone();
    let plan = answer.as_ref().ok().and_then(|it| it.plan.as_ref());
    let is_complete = plan.is_some_and(|it| it.complete);
    let has_owned = plan
        .iter()
        .flat_map(|it| &it.resources)
        .any(|it| it.class() == ResourceClass::Owned);
    match answer {
        Ok(answer) => {
            let plan = answer.plan.unwrap_or_default();
            answers.provider_is_past_machines = plan.provider_is_past_machines;
            let blockers = record_plan(status, plan, now);
            extend_capped(
                &mut status.deleted,
                answer.deleted.iter().map(StoredRef::from),
            );
            // After progress, each wait starts again. The record is written then anyway, so its time survives a restart.
            if status.leftovers != before.leftovers || !answer.deleted.is_empty() {
                let is_lasting = |old: &StoredBlocker| {
                    blockers
                        .iter()
                        .any(|it| !it.waiting_can_help && it.reason().label() == old.reason)
                };
                status.blockers.retain(is_lasting);
            }
            status.blockers = store_blockers(&blockers, &status.blockers, |_| false, now);
        }
        Err(failure) => record_failure(status, &failure, cluster, now),
    }
    let has_changed = status.leftovers != before.leftovers
        || status.deleted != before.deleted
        || status.blocker_count != before.blocker_count;
    if has_changed {
        answers.changed_at = Some(now);
    }
    if stage.options.is_none() {
        let earlier = answers.last_look;
        let is_pending = status
            .blockers
            .iter()
            .any(|it| it.reason == BlockerReason::CloudDeletionPending.label());
        answers.last_look = Some(LastLook {
            since: earlier.map_or(now, |it| it.since),
            is_settled: is_complete
                && earlier.is_some_and(|it| it.is_complete)
                && !has_changed
                && !is_pending,
            is_complete,
            has_owned,
        });
        return SHORTEST_PAUSE;
    }
    let standstill = time::elapsed(*answers.changed_at.get_or_insert(now), now);
    let backed_off = (standstill / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    match status.phase {
        TeardownPhase::Recording if status.scope.is_none() => PAUSE_UNTIL_RECORDED,
        TeardownPhase::Recording if status.blockers.is_empty() => PAUSE_WHILE_LIVING,
        TeardownPhase::Recording => PAUSE_WHILE_LIVING_AND_BLOCKED,
        // A link notes that an Elastic IP or a gateway belonged to the VPC, which AWS forgets once it is detached. The
        // call stopped so that new links could be saved before anything is deleted.
        TeardownPhase::Sweeping if status.links.len() > before.links.len() => Duration::ZERO,
        TeardownPhase::Sweeping => backed_off,
        _ if stage.provider_is_deleting => backed_off,
        _ => PAUSE_WHILE_WAITING,
    }
}

/// Returns the blockers that are worth storing.
fn record_plan(status: &mut TeardownStatus, plan: Plan, now: Timestamp) -> Vec<Blocker> {
    set_identity_works(status, true, ("Works", ""), now);
    status.scope = plan.scope.map(Into::into);
    status.identity = plan.identity.as_ref().map(StoredRef::from);
    status.provider_annotations = plan.provider_annotations;
    status.links = plan
        .links
        .into_iter()
        .map(|link| StoredLink {
            resource_id: link.resource_id,
            vpc_id: link.vpc_id,
        })
        .collect();
    status.tenants.clear();
    extend_capped(
        &mut status.tenants,
        plan.tenants.iter().map(StoredRef::from),
    );

    let mut blockers = plan.blockers;
    if status.phase == TeardownPhase::Recording {
        // While the cluster lives, its own instances block a teardown, which is expected. Only a missing right is worth
        // showing this early.
        blockers.retain(|blocker| blocker.reason() == BlockerReason::MissingPermission);
        status.blocker_count = blockers.len().try_into().unwrap_or(u32::MAX);
    } else {
        status.blocker_count = plan.blocker_count;
        leftovers::record(status, plan.resources, &plan.cleanups);
        if !plan.complete && status.billed_count == Some(0) {
            leftovers::doubt_bill(status);
        }
    }
    blockers
}

fn set_identity_works(status: &mut TeardownStatus, works: bool, why: (&str, &str), now: Timestamp) {
    set_condition(&mut status.conditions, "IdentityWorks", works, why, now);
}

fn record_failure(
    status: &mut TeardownStatus,
    failure: &Failure,
    cluster: ObjectRef,
    now: Timestamp,
) {
    let identity_problem = match failure.reason {
        ErrorReason::IdentityUnusable => Some("IdentityUnusable"),
        ErrorReason::TargetMismatch => Some("TargetMismatch"),
        ErrorReason::VpcNotFound => Some("VpcNotFound"),
        _ => None,
    };
    if let Some(reason) = identity_problem {
        set_identity_works(status, false, (reason, &failure.message), now);
    }
    // A Cluster that is still provisioning has no VPC yet.
    let blocker = (failure.reason != ErrorReason::VpcUnknown).then(|| failure.to_blocker(cluster));
    status.blockers = store_blockers(blocker.as_slice(), &status.blockers, |_| false, now);
    status.blocker_count = blocker.is_some().into();
}
