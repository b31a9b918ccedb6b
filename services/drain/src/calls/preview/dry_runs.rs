//! A dry run on the server: each write that the drain would make is sent with `dryRun`, and admission has its say.
//!
//! The patch that undoes a surge is the exception, because it applies only to a pod that is really isolated.

use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::Pod;
use offramp::drain::v1::RemovalMethod;
use offramp::{Blocker, ErrorReason, Failure};
use offramp_clusters::WorkloadCluster;
use offramp_disruption::budget::{self, BudgetRuling};
use offramp_kinds::reference;

use crate::act::{self, Effect::DryRun};
use crate::decide::{NodeChange, PatchOutcome, PodPatch, ReplyKind};
use crate::explain::{self, Explainer};

/// The writes of one Node's drain, other than surge's.
#[derive(Default)]
pub(super) struct Writes {
    pub node_changes: Vec<NodeChange>,
    pub removals: Vec<(Arc<Pod>, RemovalMethod)>,
}

pub(super) async fn try_patches(
    workload: &WorkloadCluster,
    patches: &[PodPatch],
) -> Vec<PatchOutcome> {
    join_all(
        patches
            .iter()
            .map(|it| act::patch_pod(workload, it, DryRun)),
    )
    .await
}

/// A blocker for each refusal that a budget does not already explain.
pub(super) async fn refusals(
    workload: &WorkloadCluster,
    writes: &Writes,
    explainer: &Explainer<'_>,
) -> Result<Vec<Blocker>, Failure> {
    let changes = writes
        .node_changes
        .iter()
        .map(|it| try_change(workload, *it, explainer));
    let removals = writes
        .removals
        .iter()
        .map(|(pod, method)| try_removal(workload, pod, *method, explainer));
    let (of_node, of_pods) = tokio::try_join!(try_join_all(changes), try_join_all(removals))?;
    Ok(of_node.into_iter().chain(of_pods).flatten().collect())
}

async fn try_change(
    workload: &WorkloadCluster,
    change: NodeChange,
    explainer: &Explainer<'_>,
) -> Result<Option<Blocker>, Failure> {
    let node = &*explainer.observed.node;
    let reply = match act::change_node(workload, node, change, DryRun).await {
        Err(failure) if failure.reason == ErrorReason::MissingPermission => {
            return Ok(Some(failure.to_blocker(reference(node))));
        }
        result => result?,
    };
    Ok(reply.map(|reply| {
        let mut blocker =
            explain::refused_change(reference(node), change, &reply, explainer.policy).blocker;
        blocker.waiting_can_help &= reply.webhook.is_none();
        blocker
    }))
}

async fn try_removal(
    workload: &WorkloadCluster,
    pod: &Pod,
    method: RemovalMethod,
    explainer: &Explainer<'_>,
) -> Result<Option<Blocker>, Failure> {
    let reply = act::try_removal(workload, pod, method, explainer.policy.grace_period).await?;
    let is_held = matches!(
        budget::ruling(pod, &explainer.observed.budgets),
        BudgetRuling::Refused(_)
    );
    let mut blocker = explain::with_owner(pod, explainer.reply(reference(pod), method, &reply));
    match reply.kind {
        ReplyKind::Accepted | ReplyKind::NotThere => return Ok(None),
        // The budget's own blocker says more.
        ReplyKind::HeldByBudget | ReplyKind::Deferred if is_held => return Ok(None),
        // Half a preview must not pass for a whole one.
        ReplyKind::Unanswered => return Err(Failure::new(ErrorReason::ApiError, reply.message)),
        ReplyKind::ServerUnavailable => blocker.waiting_can_help = false,
        _ => {}
    }
    Ok(Some(blocker))
}
