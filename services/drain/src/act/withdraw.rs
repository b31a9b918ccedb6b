//! Withdrawing a pod: a dry run of its eviction, its slot in its budget, and the patch that takes its labels off.
//!
//! The disruption controller does not look again at a budget that a pod has left, and would go on counting the pod as
//! healthy. So the slot is taken first, as the eviction API takes one: a write to the budget's status, under its resource
//! version, which lowers `disruptionsAllowed` and lists the pod in `disruptedPods`. If nothing follows, the controller
//! drops that entry after two minutes.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::Patch;
use kube::{Api, ResourceExt};
use offramp::drain::v1::RemovalMethod;
use offramp::{Failure, ObjectRef};
use offramp_clusters::{WorkloadCluster, with_timeout};
use offramp_disruption::budget::Budget;
use offramp_kinds::marks::withdrawal::{WITHDRAWN, Withdrawn};
use serde_json::{Value, json};

use super::isolate::{outcome_of_error, send_patch};
use super::{Effect, await_change, send, send_in_turn};
use crate::decide::{PatchOutcome, PodRemoval, ReplyKind, Withdrawal, WithdrawalOutcome};

pub(crate) async fn withdraw(
    workload: &WorkloadCluster,
    removal: &PodRemoval,
    withdrawal: &Withdrawal,
) -> Result<WithdrawalOutcome, Failure> {
    let (pod, budget) = (&*removal.pod, withdrawal.budget.as_ref());
    // A pod that may not be evicted must go on serving. What its budget allows is settled by taking the slot.
    let reply = send(
        workload,
        pod,
        RemovalMethod::Evicted,
        removal.grace,
        Effect::DryRun,
    )
    .await?;
    if reply.kind != ReplyKind::Accepted
        && (reply.kind != ReplyKind::HeldByBudget || budget.is_none())
    {
        return Ok(WithdrawalOutcome::EvictionRefused(reply));
    }
    if let Some(budget) = budget {
        match take_slot(workload, budget, pod).await {
            PatchOutcome::Applied => {}
            PatchOutcome::Stale => return Ok(WithdrawalOutcome::NoSlot),
            failure => return Ok(WithdrawalOutcome::Patched(failure)),
        }
    }
    let outcome = remove_labels(workload, pod, &withdrawal.mark, Effect::Real).await;
    // A patch with no answer may yet be applied, so only a refusal frees the slot. The controller then counts again.
    if let (PatchOutcome::Refused(_), Some(budget)) = (&outcome, budget) {
        let freed = json!({"status": {"disruptedPods": {pod.name_any(): null}}});
        patch_status(workload, budget, freed, Effect::Real).await;
    }
    Ok(WithdrawalOutcome::Patched(outcome))
}

/// Sends both writes as dry runs, to see whether they would be refused.
pub(crate) async fn try_withdrawal(
    workload: &WorkloadCluster,
    pod: &Pod,
    withdrawal: &Withdrawal,
) -> PatchOutcome {
    if let Some(budget) = &withdrawal.budget {
        let entry = json!({"status": {"disruptedPods": {pod.name_any(): Time(Timestamp::now())}}});
        if let refusal @ PatchOutcome::Refused(_) =
            patch_status(workload, budget, entry, Effect::DryRun).await
        {
            return refusal;
        }
    }
    remove_labels(workload, pod, &withdrawal.mark, Effect::DryRun).await
}

/// `Stale` means that the budget has no slot, or has changed.
async fn take_slot(workload: &WorkloadCluster, budget: &ObjectRef, pod: &Pod) -> PatchOutcome {
    let mut turn = Some(workload.turn_at(budget.to_string()).await);
    let mut budgets = workload.view.budgets();
    let Some(before) = budgets.get(&budget.namespace, &budget.name) else {
        return PatchOutcome::Stale;
    };
    let Some(allowed) = Budget::new(&before).and_then(|it| allowed_after_slot(&it, pod)) else {
        return PatchOutcome::Stale;
    };
    let patch = json!({
        "metadata": {"resourceVersion": before.resource_version()},
        "status": {"disruptionsAllowed": allowed, "disruptedPods": {pod.name_any(): Time(Timestamp::now())}},
    });
    let request = Box::pin(patch_status(workload, budget, patch, Effect::Real));
    let outcome = send_in_turn(&mut turn, request).await;
    if matches!(outcome, PatchOutcome::Applied | PatchOutcome::Stale) {
        await_change(&mut budgets, &before).await;
    }
    outcome
}

/// None if the budget has no slot for the pod. One that was taken earlier is only renewed, so that it cannot lapse before
/// the pod has left the budget.
pub(crate) fn allowed_after_slot(budget: &Budget, pod: &Pod) -> Option<i32> {
    if budget.has_slot_for(pod) {
        return Some(budget.allowed);
    }
    (budget.allows_now() && budget.selects(pod)).then(|| budget.allowed - 1)
}

async fn patch_status(
    workload: &WorkloadCluster,
    budget: &ObjectRef,
    patch: Value,
    effect: Effect,
) -> PatchOutcome {
    let budgets =
        Api::<PodDisruptionBudget>::namespaced(workload.client.clone(), &budget.namespace);
    let (params, patch) = (effect.patch_params(), Patch::Merge(patch));
    match workload
        .in_write_slot(with_timeout(budgets.patch_status(
            &budget.name,
            &params,
            &patch,
        )))
        .await
    {
        Ok(_) => PatchOutcome::Applied,
        Err(error) => outcome_of_error(&format!("taking its slot in {budget}"), &error),
    }
}

async fn remove_labels(
    workload: &WorkloadCluster,
    pod: &Pod,
    mark: &Withdrawn,
    effect: Effect,
) -> PatchOutcome {
    let is_as_asked = |after: &Pod| {
        mark.labels
            .keys()
            .all(|key| !after.labels().contains_key(key))
    };
    send_patch(
        workload,
        pod,
        withdrawing_patch(pod, mark),
        effect,
        is_as_asked,
    )
    .await
}

pub(crate) fn withdrawing_patch(pod: &Pod, mark: &Withdrawn) -> Value {
    json!({"metadata": {
        "uid": pod.uid(),
        "resourceVersion": pod.resource_version(),
        "labels": Value::from_iter(mark.labels.keys().map(|key| (key, Value::Null))),
        "annotations": {WITHDRAWN: json!(mark).to_string()},
    }})
}
