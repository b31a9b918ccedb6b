//! The drain's writes. Each is pinned to the UID that was decided on.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{DeleteParams, EvictParams, Patch, Preconditions};
use kube::core::Status;
use kube::{Api, Client, ResourceExt};
use offramp::drain::v1::RemovalMethod;
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_clusters::{Mirror, Workload, explain, with_timeout};
use offramp_disruption::{budget::Budget, pod};
use offramp_kinds::node::{EXCLUDE_FROM_LOAD_BALANCERS, NodeExt, out_of_service_taint};
use offramp_kinds::{api::ignore_stale, marks, reference};
use serde_json::json;
use tokio::sync::OwnedMutexGuard;
use tracing::Instrument;

use crate::decide::{NodeChange, Removal};

const WATCH_CATCH_UP: Duration = Duration::from_secs(1);
const HOOK_HEAD_START: Duration = Duration::from_millis(250);

pub(crate) enum Effect {
    Accepted,
    AlreadyGone,
    /// Another drain took the budget's allowance first.
    Deferred,
    Refused {
        blocker: Option<Box<Blocker>>,
        retry_after: Duration,
    },
}

/// A Node that changed meanwhile is no error: its watch brings a new decision.
pub(crate) async fn change_node(
    workload: &Workload,
    node: &Node,
    change: NodeChange,
) -> Result<(), Failure> {
    let (doing, mut patch) = match change {
        NodeChange::Cordon => ("cordoning", json!({"spec": {"unschedulable": true}})),
        NodeChange::LeaveLoadBalancers => (
            "labelling",
            json!({"metadata": {"labels": {EXCLUDE_FROM_LOAD_BALANCERS: "offramp"}}}),
        ),
        NodeChange::MarkOutOfService => {
            let taints = [node.taints(), &[out_of_service_taint()]].concat();
            (
                "tainting",
                json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"taints": taints}}),
            )
        }
    };
    patch["metadata"]["uid"] = json!(node.uid());
    let (nodes, name) = (Api::<Node>::all(workload.client.clone()), node.name_any());
    let patched =
        with_timeout(nodes.patch(&name, &marks::patch_params(), &Patch::Merge(patch))).await;
    let patched = patched.inspect(|_| tracing::info!(node = name, ?change, "changed the Node"));
    ignore_stale(patched).map_err(|error| explain(&format!("{doing} Node {name}"), &error))
}

/// Labels a drained Node to leave the load balancers, without holding up the answer.
///
/// Cluster API looks at a Machine at most once a second, and a change to its Node uses that look up. So
/// the label waits a moment, for the caller to take its hook off first.
pub(crate) fn label_afterwards(workload: Arc<Workload>, node: Arc<Node>) {
    let labelling = async move {
        tokio::time::sleep(HOOK_HEAD_START).await;
        if let Err(failure) = change_node(&workload, &node, NodeChange::LeaveLoadBalancers).await {
            tracing::warn!(%failure, "the Node stays in its load balancers until it is deleted");
        }
    };
    tokio::spawn(labelling.in_current_span());
}

pub(crate) async fn remove(workload: Arc<Workload>, removal: &Removal) -> Result<Effect, Failure> {
    let turn = match removal.budget_drawn_on() {
        Some(budget) => Some(Turn::take(&workload, budget).await),
        None => None,
    };
    if turn.as_ref().is_some_and(Turn::is_spent) {
        return Ok(Effect::Deferred);
    }
    let (slot, asking) = (
        workload.write_slot().await,
        ask_to_remove(workload.client.clone(), removal.clone()),
    );
    let request = async move {
        let effect = asking.await?;
        drop(slot);
        if let (Effect::Accepted, Some(turn)) = (&effect, turn) {
            turn.end_once_drawn_on().await;
        }
        Ok(effect)
    };
    if removal.method != RemovalMethod::Evicted {
        return request.await;
    }
    // An eviction runs to its end even if the call does not. The API server abandons one whose client hangs up,
    // and if it has drawn on its budget by then, that budget is held for two minutes.
    let detached = tokio::spawn(request.in_current_span());
    detached
        .await
        .map_err(|error| Failure::new(ErrorReason::ApiError, error.to_string()))?
}

/// One drain's turn at a budget that others may share.
struct Turn {
    _place: OwnedMutexGuard<()>,
    budget: ObjectRef,
    budgets: Mirror<PodDisruptionBudget>,
    before: Option<Arc<PodDisruptionBudget>>,
}

impl Turn {
    async fn take(workload: &Workload, budget: &ObjectRef) -> Self {
        let (_place, budgets) = (
            workload.turn_at(budget.to_string()).await,
            workload.budgets(),
        );
        Self {
            _place,
            before: budgets.get(&budget.namespace, &budget.name),
            budget: budget.clone(),
            budgets,
        }
    }

    fn is_spent(&self) -> bool {
        self.before
            .as_deref()
            .and_then(Budget::new)
            .is_some_and(|budget| !budget.allows_now())
    }

    /// Waits for the watch to show that, so that the next in line is not refused.
    async fn end_once_drawn_on(mut self) {
        let Some(before) = &self.before else { return };
        let ObjectRef {
            namespace, name, ..
        } = &self.budget;
        let caught_up = async {
            while self
                .budgets
                .get(namespace, name)
                .is_some_and(|now| Arc::ptr_eq(&now, before))
            {
                self.budgets.changed().await;
            }
        };
        // A watch that lags only risks one refusal.
        let _ = tokio::time::timeout(WATCH_CATCH_UP, caught_up).await;
    }
}

async fn ask_to_remove(client: Client, removal: Removal) -> Result<Effect, Failure> {
    let (object, method) = (reference(&*removal.pod), removal.method);
    let pods = Api::<Pod>::namespaced(client, &object.namespace);
    let options = DeleteParams {
        grace_period_seconds: removal.grace,
        preconditions: Some(Preconditions {
            uid: Some(pod::uid(&removal.pod).to_owned()),
            resource_version: None,
        }),
        ..DeleteParams::default()
    };
    let result = if method == RemovalMethod::Evicted {
        let eviction = EvictParams {
            delete_options: Some(options),
            ..EvictParams::default()
        };
        with_timeout(pods.evict(&object.name, &eviction))
            .await
            .map(drop)
    } else {
        with_timeout(pods.delete(&object.name, &options))
            .await
            .map(drop)
    };
    match result {
        Ok(()) => {
            tracing::info!(pod = %object, ?method, "removed a pod");
            Ok(Effect::Accepted)
        }
        Err(kube::Error::Api(status)) if !matches!(status.code, 401 | 502..=504) => {
            Ok(refusal(object, &status))
        }
        Err(error) => Err(explain(&format!("removing {object}"), &error)),
    }
}

fn refusal(pod: ObjectRef, status: &Status) -> Effect {
    use BlockerReason::{BudgetSpent, EvictionRefused, MissingPermission};
    let details = status.details.as_ref();
    let cause = |reason: &str| {
        details.and_then(|details| details.causes.iter().find(|cause| cause.reason == reason))
    };
    let refused = format!("the eviction is refused: {}", status.message);
    let (seconds, blocker, remedy) = match (status.code, cause("DisruptionBudget")) {
        (404, _) => return Effect::AlreadyGone,
        (409, _) => {
            return Effect::Refused {
                blocker: None,
                retry_after: Duration::from_secs(1),
            };
        }
        (429, Some(budget)) => (
            2,
            Blocker::passing(BudgetSpent, pod, &budget.message),
            "Wait for a replacement to become Ready, or loosen the budget.",
        ),
        (429, None) => (
            5,
            Blocker::passing(EvictionRefused, pod, refused),
            "Wait; it is tried again.",
        ),
        (403, _) if cause("NamespaceTerminating").is_some() => (
            10,
            Blocker::passing(
                EvictionRefused,
                pod,
                "its namespace is being deleted, which removes the pod",
            ),
            "If this lasts, read the namespace's conditions.",
        ),
        // RBAC and admission both answer 403, and only the wording tells them apart. It decides nothing but the label.
        (403, _)
            if status.message.contains(" cannot ") && status.message.contains(" resource ") =>
        {
            (
                10,
                Blocker::lasting(MissingPermission, pod, &status.message),
                "Grant that right, with a Role or ClusterRole, to the user that is named.",
            )
        }
        _ => (
            10,
            Blocker::lasting(EvictionRefused, pod, refused),
            "Do what the message asks, or check the admission policy or webhook that it names.",
        ),
    };
    let asked = details.map_or(0, |details| details.retry_after_seconds.min(60));
    let retry_after = Duration::from_secs(asked.max(seconds).into());
    Effect::Refused {
        blocker: Some(Box::new(blocker.with_remedy(remedy))),
        retry_after,
    }
}
