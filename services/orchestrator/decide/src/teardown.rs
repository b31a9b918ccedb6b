//! A teardown's next step, and what an answer means for its record.
//!
//! Nothing is swept until the Cluster is deleting, has opted in to deletion, and its provider has either
//! finished or signalled that leftovers hold it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::infra_teardown::v1::{Plan, ResourceClass, TeardownResponse};
use offramp::{BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_kinds::capa::{self, AwsCluster};
use offramp_kinds::capi::Cluster;
use offramp_kinds::marks::{self, TeardownMode};
use offramp_kinds::records::{
    Leftover, StoredLink, StoredRef, TeardownPhase, TeardownStatus, store_blockers,
};
use offramp_kinds::{is_deleting, time};

use crate::Lookup;
use crate::status_fields::{extend_capped, set_blocked, set_condition};

const PAUSE_WHILE_LIVING: Duration = Duration::from_secs(3600);
const PAUSE_WHILE_LIVING_AND_BLOCKED: Duration = Duration::from_secs(300);
/// While a living Cluster's VPC is not on record yet.
const PAUSE_UNTIL_RECORDED: Duration = Duration::from_secs(20);
const PAUSE_WHILE_WAITING: Duration = Duration::from_secs(30);
const PAUSE_WHILE_BLOCKED: Duration = Duration::from_secs(5);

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
    pub has_service: bool,
    /// What the last sweep showed, if it began after the provider had finished.
    pub swept: Option<Swept>,
    pub patience: Duration,
    pub now: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Swept {
    Clean,
    Leftovers,
    /// The provider's object went before its VPC was on record.
    Nowhere,
}

impl Swept {
    pub fn of(answer: &Result<TeardownResponse, Failure>) -> Self {
        match answer {
            Ok(answer) if answer.done => Self::Clean,
            Err(failure) if failure.reason == ErrorReason::VpcUnknown => Self::Nowhere,
            _ => Self::Leftovers,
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
    let is_finished = status.completion_time.is_some();
    set_condition(
        &mut status.conditions,
        "Finished",
        is_finished,
        status.phase.name(),
        "",
        situation.now,
    );
    set_blocked(&mut status.conditions, &status.blockers, situation.now);
    action
}

fn next_action(status: &mut TeardownStatus, situation: &Situation) -> Action {
    let Situation {
        cluster,
        provider,
        now,
        ..
    } = *situation;
    // The finalizer of a Cluster that has moved, or is another shard's, is for its new orchestrator.
    let Some(cluster) = cluster.filter(|cluster| !cluster.is_moving() && !situation.in_other_shard)
    else {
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
        let needs_finalizer = mode == TeardownMode::Delete;
        return if has_finalizer == needs_finalizer {
            Action::Plan
        } else {
            Action::SetFinalizer(needs_finalizer)
        };
    }
    // The opt-in, or the Cluster itself, came back before the finalizer was off.
    if status.phase == TeardownPhase::Released && has_finalizer {
        status.completion_time = None;
    }
    if status.completion_time.is_some() || (has_finalizer && mode == TeardownMode::Plan) {
        return let_go(has_finalizer);
    }

    if provider.is_missing() {
        status.provider_gone_time.get_or_insert(MicroTime(now));
    }
    let signals = matches!(provider, Lookup::Present(object) if AwsCluster::from_dynamic(object).is_some_and(|it| it.gives_sweep_signal()));
    if mode == TeardownMode::Plan || !(signals || status.provider_gone_time.is_some()) {
        status.phase = TeardownPhase::WaitingForProvider;
        return Action::Plan;
    }
    status.phase = TeardownPhase::Sweeping;
    let overdue = status
        .provider_gone_time
        .as_ref()
        .is_some_and(|gone| time::elapsed(gone.0, now) >= situation.patience);
    match situation.swept {
        Some(Swept::Clean) => finish(status, TeardownPhase::Clean, has_finalizer, now),
        Some(Swept::Nowhere) => finish(status, TeardownPhase::Unchecked, has_finalizer, now),
        Some(Swept::Leftovers) if overdue => {
            finish(status, TeardownPhase::GaveUp, has_finalizer, now)
        }
        _ => Action::Sweep,
    }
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
    }
    let_go(has_finalizer)
}

fn let_go(has_finalizer: bool) -> Action {
    if has_finalizer {
        Action::SetFinalizer(false)
    } else {
        Action::Stop
    }
}

/// Writes an answer into the record, and returns how long to leave before the next call in this phase.
pub fn record_answer(
    status: &mut TeardownStatus,
    answer: Result<TeardownResponse, Failure>,
    cluster: ObjectRef,
    now: Timestamp,
) -> Duration {
    let links_before = status.links.len();
    match answer {
        Ok(answer) => {
            record_plan(status, answer.plan.unwrap_or_default(), now);
            extend_capped(
                &mut status.deleted,
                answer.deleted.iter().map(StoredRef::from),
            );
        }
        Err(failure) => record_failure(status, &failure, cluster, now),
    }
    match status.phase {
        TeardownPhase::Recording if status.scope.is_none() => PAUSE_UNTIL_RECORDED,
        TeardownPhase::Recording if status.blockers.is_empty() => PAUSE_WHILE_LIVING,
        TeardownPhase::Recording => PAUSE_WHILE_LIVING_AND_BLOCKED,
        // The call stopped so that new links could be saved before anything is deleted.
        TeardownPhase::Sweeping if status.links.len() > links_before => Duration::ZERO,
        TeardownPhase::Sweeping => PAUSE_WHILE_BLOCKED,
        _ => PAUSE_WHILE_WAITING,
    }
}

fn record_plan(status: &mut TeardownStatus, plan: Plan, now: Timestamp) {
    set_condition(
        &mut status.conditions,
        "IdentityWorks",
        true,
        "Works",
        "",
        now,
    );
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
    status.leftovers.clear();

    let mut blockers = plan.blockers;
    if status.phase == TeardownPhase::Recording {
        // A living cluster is held by its own instances, which is no news. A missing right is.
        blockers.retain(|blocker| blocker.reason() == BlockerReason::MissingPermission);
        status.blocker_count = blockers.len().try_into().unwrap_or(u32::MAX);
    } else {
        status.blocker_count = plan.blocker_count;
        let leftovers = plan.resources.into_iter().filter_map(|resource| {
            let class = match resource.class() {
                ResourceClass::Owned => "Owned",
                ResourceClass::Kept => "Kept",
                ResourceClass::Unspecified => "Unspecified",
                ResourceClass::Foreign => return None,
            };
            Some(Leftover {
                class: class.to_owned(),
                kind: resource.kind,
                id: resource.id,
                evidence: resource.evidence,
            })
        });
        extend_capped(&mut status.leftovers, leftovers);
    }
    status.blockers = store_blockers(&blockers, &status.blockers, now);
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
        set_condition(
            &mut status.conditions,
            "IdentityWorks",
            false,
            reason,
            &failure.message,
            now,
        );
    }
    // A Cluster that is still provisioning has no VPC yet.
    let blocker = (failure.reason != ErrorReason::VpcUnknown).then(|| failure.to_blocker(cluster));
    status.blockers = store_blockers(blocker.as_slice(), &status.blockers, now);
    status.blocker_count = blocker.is_some().into();
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_finalizer_and_the_sweep_follow_the_opt_in_and_the_signal() {
        let now: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
        let provider = |type_| {
            let object = json!({"metadata": {"deletionTimestamp": now}, "status": {"conditions": [{"type": type_, "reason": "DeletingFailed"}]}});
            Lookup::Present(std::sync::Arc::new(from_value(object).unwrap()))
        };
        let (silent, signalling) = (
            provider("EKSControlPlaneReady"),
            provider("ClusterSecurityGroupsReady"),
        );
        // The label, deleting, the finalizer, a service, the provider, the last sweep.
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
                Some(Swept::Leftovers),
                Action::Sweep,
            ),
            (
                "delete",
                true,
                true,
                true,
                &Lookup::Missing,
                Some(Swept::Clean),
                Action::SetFinalizer(false),
            ),
            (
                "delete",
                true,
                true,
                true,
                &Lookup::Missing,
                Some(Swept::Nowhere),
                Action::SetFinalizer(false),
            ),
        ];
        for (index, (label, deleting, held, has_service, provider, swept, expected)) in
            cases.into_iter().enumerate()
        {
            let finalizers: Vec<_> = held.then_some(marks::FINALIZER).into_iter().collect();
            let cluster = from_value(json!({
                "metadata": {"labels": {marks::TEARDOWN: label}, "finalizers": finalizers, "deletionTimestamp": deleting.then_some(now)},
                "spec": {"infrastructureRef": {"apiGroup": capa::INFRASTRUCTURE_GROUP, "kind": "AWSCluster"}},
            }));
            let situation = Situation {
                cluster: Some(&cluster.unwrap()),
                in_other_shard: false,
                provider,
                has_service,
                swept,
                patience: Duration::from_secs(1),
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
            "metadata": {"labels": {marks::TEARDOWN: "delete"}, "finalizers": [marks::FINALIZER], "deletionTimestamp": Timestamp::UNIX_EPOCH},
            "spec": {"infrastructureRef": {"apiGroup": capa::INFRASTRUCTURE_GROUP, "kind": "AWSCluster"}},
        })).unwrap();
        let mut status = TeardownStatus::default();
        for (in_other_shard, expected) in [(true, Action::Stop), (false, Action::Sweep)] {
            let situation = Situation {
                cluster: Some(&cluster),
                in_other_shard,
                provider: &Lookup::Missing,
                has_service: true,
                swept: None,
                patience: Duration::from_secs(1),
                now: Timestamp::UNIX_EPOCH,
            };
            assert_eq!(advance(&mut status, &situation), expected);
            assert_eq!(status.completion_time.is_some(), in_other_shard);
        }
    }
}
