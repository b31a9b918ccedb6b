//! A teardown's next step, and what an answer means for its record. Pure.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::infra_teardown::v1::{Plan, ResourceClass};
use offramp::{ErrorReason, Failure, ObjectRef};
use offramp_kinds::capa::{self, AwsCluster};
use offramp_kinds::capi::Cluster;
use offramp_kinds::marks::{self, TeardownMode};
use offramp_kinds::records::{
    Leftover, StoredLink, StoredRef, TeardownPhase, TeardownStatus, store_blockers,
};
use offramp_kinds::{is_deleting, time};

use crate::providers::Lookup;
use crate::records::{extend_capped, set_condition};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Stop,
    Wait,
    SetFinalizer(bool),
    Plan,
    Sweep,
}

pub(super) struct Situation<'a> {
    pub cluster: Option<&'a Cluster>,
    /// Read only while the Cluster is deleting.
    pub provider: &'a Lookup,
    pub has_service: bool,
    /// What the last sweep showed, if it began after the provider had finished.
    pub swept: Option<Swept>,
    pub patience: Duration,
    pub now: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Swept {
    Clean,
    Leftovers,
    /// The provider's object went before its VPC was on record.
    Nowhere,
}

pub(super) fn advance(status: &mut TeardownStatus, situation: &Situation) -> Action {
    let Situation {
        cluster,
        provider,
        now,
        ..
    } = *situation;
    let Some(cluster) = cluster.filter(|cluster| !cluster.is_moving()) else {
        return finish(status, TeardownPhase::Released, false, now);
    };
    if cluster.is_paused() {
        return Action::Wait;
    }
    let (held, applies) = (
        marks::has_finalizer(cluster),
        situation.has_service && capa::network_owner(cluster).is_some(),
    );
    let Some(mode) = marks::teardown_mode(cluster).filter(|_| applies) else {
        return finish(status, TeardownPhase::Released, held, now);
    };
    if !is_deleting(cluster) {
        (status.phase, status.completion_time) = (TeardownPhase::Recording, None);
        return if held == (mode == TeardownMode::Delete) {
            Action::Plan
        } else {
            Action::SetFinalizer(!held)
        };
    }
    if status.completion_time.is_some() || (held && mode == TeardownMode::Plan) {
        return if held {
            Action::SetFinalizer(false)
        } else {
            Action::Stop
        };
    }

    if matches!(provider, Lookup::Missing) {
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
        Some(Swept::Clean) => finish(status, TeardownPhase::Clean, held, now),
        Some(Swept::Nowhere) => finish(status, TeardownPhase::Unchecked, held, now),
        Some(Swept::Leftovers) if overdue => finish(status, TeardownPhase::GaveUp, held, now),
        _ => Action::Sweep,
    }
}

fn finish(status: &mut TeardownStatus, phase: TeardownPhase, held: bool, now: Timestamp) -> Action {
    if status.completion_time.is_none() {
        (status.phase, status.completion_time) = (phase, Some(MicroTime(now)));
    }
    if held {
        Action::SetFinalizer(false)
    } else {
        Action::Stop
    }
}

pub(super) fn write_plan(status: &mut TeardownStatus, plan: Plan, now: Timestamp) {
    set_condition(
        &mut status.conditions,
        "IdentityWorks",
        true,
        "Works",
        "",
        now,
    );
    (status.scope, status.identity) = (
        plan.scope.map(Into::into),
        plan.identity.as_ref().map(StoredRef::from),
    );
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

    // A living cluster is held by its own instances, which is no news. A missing right is.
    let living = status.phase == TeardownPhase::Recording;
    let mut blockers = plan.blockers;
    blockers
        .retain(|blocker| !living || blocker.reason() == offramp::BlockerReason::MissingPermission);
    status.blocker_count = if living {
        blockers.len().try_into().unwrap_or(u32::MAX)
    } else {
        plan.blocker_count
    };
    status.blockers = store_blockers(&blockers, &status.blockers, now);
    let remaining = plan
        .resources
        .into_iter()
        .filter(|resource| !living && resource.class() != ResourceClass::Foreign);
    let leftovers = remaining.map(|it| Leftover {
        class: format!("{:?}", it.class()),
        kind: it.kind,
        id: it.id,
        evidence: it.evidence,
    });
    status.leftovers.clear();
    extend_capped(&mut status.leftovers, leftovers);
}

pub(super) fn write_failure(
    status: &mut TeardownStatus,
    failure: &Failure,
    cluster: ObjectRef,
    now: Timestamp,
) {
    if matches!(
        failure.reason,
        ErrorReason::IdentityUnusable | ErrorReason::TargetMismatch | ErrorReason::VpcNotFound
    ) {
        set_condition(
            &mut status.conditions,
            "IdentityWorks",
            false,
            &format!("{:?}", failure.reason),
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
}
