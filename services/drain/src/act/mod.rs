//! The drain's writes: patches of the Node, and evictions and deletions of pods. `isolate` and `withdraw` have surge's.
//!
//! A name can be reused, so each write is pinned to the UID that was decided on. Evictions that draw on the same
//! budget take turns, also across the drains of this replica, because they would conflict if sent together.

mod isolate;
mod withdraw;

use std::pin::pin;
use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{DeleteParams, EvictParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use offramp::drain::v1::RemovalMethod;
use offramp::{ErrorReason, Failure};
use offramp_clusters::{Mirrored, WorkloadCluster, explain};
use offramp_disruption::{budget::Budget, pod};
use offramp_kinds::node::{
    EXCLUDE_FROM_LOAD_BALANCERS, NodeExt, closing_taint, out_of_service_taint,
};
use offramp_kinds::{api::ignore_stale, refusal::Rejecter};
use offramp_kinds::{marks, reference};
use serde_json::json;
use tokio::{sync::OwnedMutexGuard, time::timeout};
use tracing::Instrument;

#[cfg(test)]
pub(crate) use self::isolate::merge_patch;
pub(crate) use self::isolate::patch_pod;
#[cfg(test)]
pub(crate) use self::withdraw::{allowed_after_slot, withdrawing_patch};
pub(crate) use self::withdraw::{try_withdrawal, withdraw};
use crate::decide::{NodeChange, PodRemoval, Reply, ReplyKind};

/// How long an accepted eviction keeps its turn while it waits for the watch to show the budget's change.
const WATCH_CATCH_UP: Duration = Duration::from_secs(1);
/// A request that takes longer is waiting for a webhook or the network, and lets the next in line go ahead.
const LONGEST_TURN: Duration = Duration::from_millis(500);
/// A dry run that did not get past the webhooks is repeated this often, in case the API server was only busy. The
/// last reply is reported as it is.
const DRY_RUN_REPEATS: u32 = 2;
const LABEL_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    Real,
    DryRun,
}

impl Effect {
    fn patch_params(self) -> PatchParams {
        PatchParams {
            dry_run: self == Self::DryRun,
            ..marks::patch_params()
        }
    }
}

/// Patches the Node, and returns admission's reply if that did not let the patch through. It is no error if the Node
/// has changed meanwhile, because its watch then prompts a new decision.
pub(crate) async fn change_node(
    workload: &WorkloadCluster,
    node: &Node,
    change: NodeChange,
    effect: Effect,
) -> Result<Option<Reply>, Failure> {
    let with_taint = |taint| {
        let taints = [node.taints(), &[taint]].concat();
        (
            "tainting",
            json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"taints": taints}}),
        )
    };
    let (doing, mut patch) = match change {
        NodeChange::Cordon => ("cordoning", json!({"spec": {"unschedulable": true}})),
        NodeChange::LeaveLoadBalancers => (
            "labelling",
            json!({"metadata": {"labels": {EXCLUDE_FROM_LOAD_BALANCERS: "offramp"}}}),
        ),
        NodeChange::MarkOutOfService => with_taint(out_of_service_taint()),
        NodeChange::Close => with_taint(closing_taint()),
    };
    patch["metadata"]["uid"] = json!(node.uid());
    let nodes = Api::<Node>::all(workload.client.clone());
    let name = node.name_any();
    let (target, params, patch) = (name.clone(), effect.patch_params(), Patch::Merge(patch));
    let request = async move { nodes.patch(&target, &params, &patch).await };
    let patched = workload.write(request).await;
    match &patched {
        Ok(_) if effect == Effect::Real => tracing::info!(node = name, ?change, "changed the Node"),
        Err(kube::Error::Api(status)) if Rejecter::of(status).is_some() => {
            return Ok(Some(
                with_webhook_found(workload, Reply::from_status(status)).await,
            ));
        }
        _ => {}
    }
    ignore_stale(patched).map_err(|error| explain(&format!("{doing} Node {name}"), &error))?;
    Ok(None)
}

/// A reply gives only the name of a webhook that is down, and its remedy needs the configuration.
async fn with_webhook_found(workload: &WorkloadCluster, mut reply: Reply) -> Reply {
    if let Some(webhook) = &mut reply.webhook {
        *webhook = workload
            .view
            .down_webhook(&webhook.name, &reply.message)
            .await;
    }
    reply
}

/// Labels a drained Node to leave the load balancers, without holding up the answer.
///
/// Cluster API reconciles a Machine at most once a second, and a change to its Node triggers such a reconcile. So the
/// label waits a moment, for the caller to take its pre-drain hook off first.
pub(crate) fn label_afterwards(workload: Arc<WorkloadCluster>, node: Arc<Node>) {
    let labelling = async move {
        tokio::time::sleep(LABEL_DELAY).await;
        let failure = match change_node(
            &workload,
            &node,
            NodeChange::LeaveLoadBalancers,
            Effect::Real,
        )
        .await
        {
            Ok(None) => return,
            Ok(Some(refusal)) => refusal.message,
            Err(failure) => failure.message,
        };
        tracing::warn!(%failure, "the Node stays in its load balancers until it is deleted");
    };
    tokio::spawn(labelling.in_current_span());
}

/// Evicts or deletes one pod. Returns None if nothing was sent, because the budget was spent by the time that the
/// pod's turn came.
pub(crate) async fn remove(
    workload: &WorkloadCluster,
    removal: &PodRemoval,
) -> Result<Option<Reply>, Failure> {
    let PodRemoval { pod, grace, .. } = removal;
    let request = send(workload, pod, removal.method, *grace, Effect::Real);
    let Some(budget) = removal.budget_drawn_on() else {
        return request.await.map(Some);
    };
    let mut turn = Some(workload.turn_at(budget.to_string()).await);
    let mut budgets = workload.view.budgets();
    let before = budgets.get(&budget.namespace, &budget.name);
    let shown = before.as_deref().and_then(Budget::new);
    if shown.is_some_and(|budget| !budget.allows_now()) {
        return Ok(None);
    }
    let reply = send_in_turn(&mut turn, request).await?;
    if let Some(before) = before.filter(|_| reply.kind == ReplyKind::Accepted) {
        await_change(&mut budgets, &before).await;
    }
    Ok(Some(reply))
}

/// Awaits a request that draws on a budget. The caller keeps its turn at that budget, unless the request is slow.
async fn send_in_turn<T>(
    turn: &mut Option<OwnedMutexGuard<()>>,
    request: impl Future<Output = T>,
) -> T {
    let mut request = pin!(request);
    match timeout(LONGEST_TURN, &mut request).await {
        Ok(answer) => answer,
        Err(_) => {
            drop(turn.take());
            request.await
        }
    }
}

/// The next in line would be refused unless the watch shows that the budget was drawn on. A watch that lags only risks
/// one refusal.
async fn await_change(
    budgets: &mut Mirrored<PodDisruptionBudget>,
    before: &Arc<PodDisruptionBudget>,
) {
    let object = reference(&**before);
    let caught_up = async {
        while budgets
            .get(&object.namespace, &object.name)
            .is_some_and(|now| Arc::ptr_eq(&now, before))
        {
            budgets.changed().await;
        }
    };
    let _ = timeout(WATCH_CATCH_UP, caught_up).await;
}

pub(crate) async fn try_removal(
    workload: &WorkloadCluster,
    pod: &Pod,
    method: RemovalMethod,
    grace: Option<u32>,
) -> Result<Reply, Failure> {
    let mut repeats = 0;
    loop {
        let reply = send(workload, pod, method, grace, Effect::DryRun).await?;
        if reply.kind != ReplyKind::ServerUnavailable || repeats == DRY_RUN_REPEATS {
            return Ok(reply);
        }
        tokio::time::sleep(reply.pause(repeats)).await;
        repeats += 1;
    }
}

/// Sends the kubelet's last request for a pod as a dry run, and returns admission's reply if that refuses it. With any
/// other grace period, the API server would ask no validating webhook about a pod that is already terminating.
pub(crate) async fn try_final_deletion(workload: &WorkloadCluster, pod: &Pod) -> Option<Reply> {
    let reply = send(
        workload,
        pod,
        RemovalMethod::Fenced,
        Some(0),
        Effect::DryRun,
    )
    .await;
    reply.ok().filter(Reply::is_from_admission)
}

/// Sends one request. Rejected credentials affect the whole drain, so they are an error. Any other failure concerns
/// this pod alone, and becomes its reply.
async fn send(
    workload: &WorkloadCluster,
    pod: &Pod,
    method: RemovalMethod,
    grace: Option<u32>,
    effect: Effect,
) -> Result<Reply, Failure> {
    let dry_run = effect == Effect::DryRun;
    let object = reference(pod);
    let pods = Api::<Pod>::namespaced(workload.client.clone(), &object.namespace);
    let options = DeleteParams {
        dry_run,
        grace_period_seconds: grace,
        preconditions: Some(Preconditions {
            uid: Some(pod::uid(pod).to_owned()),
            resource_version: None,
        }),
        ..DeleteParams::default()
    };
    let name = object.name.clone();
    let uid = pod::uid(pod).to_owned();
    let answered_evictions = workload.answered_evictions.clone();
    let request = async move {
        if method == RemovalMethod::BudgetOverridden || method == RemovalMethod::Fenced {
            return to_reply(pods.delete(&name, &options).await);
        }
        // Some webhooks know a dry run only by the query, and would act on one that only the body declares.
        let post_options = PostParams {
            dry_run,
            ..PostParams::default()
        };
        let eviction = EvictParams {
            delete_options: Some(options),
            post_options,
        };
        let reply = to_reply(pods.evict(&name, &eviction).await)?;
        if reply.reached_webhooks() && !dry_run {
            answered_evictions.insert(uid, ());
        }
        Ok(reply)
    };
    match workload.write(request).await {
        Ok(reply) => {
            if reply.kind == ReplyKind::Accepted {
                tracing::info!(pod = %object, ?method, dry_run, "the request to remove a pod was accepted");
            }
            Ok(with_webhook_found(workload, reply).await)
        }
        Err(error) => match explain(&format!("removing {object}"), &error) {
            failure if failure.reason == ErrorReason::CredentialsRejected => Err(failure),
            failure => Ok(Reply::new(ReplyKind::Unanswered, failure.message)),
        },
    }
}

fn to_reply<T>(result: kube::Result<T>) -> kube::Result<Reply> {
    match result {
        Ok(_) => Ok(Reply::new(ReplyKind::Accepted, "")),
        Err(kube::Error::Api(status)) if status.code != 401 || Rejecter::of(&status).is_some() => {
            Ok(Reply::from_status(&status))
        }
        Err(error) => Err(error),
    }
}
