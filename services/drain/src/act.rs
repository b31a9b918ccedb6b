//! The drain's writes. Each is pinned to the UID that was decided on.

use std::pin::pin;
use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{DeleteParams, EvictParams, Patch, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use offramp::drain::v1::RemovalMethod;
use offramp::{ErrorReason, Failure, ObjectRef};
use offramp_clusters::{Mirrored, WorkloadCluster, explain};
use offramp_disruption::{budget::Budget, pod};
use offramp_kinds::node::{EXCLUDE_FROM_LOAD_BALANCERS, NodeExt, out_of_service_taint};
use offramp_kinds::{api::ignore_stale, marks, reference};
use serde_json::json;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;
use tracing::Instrument;

use crate::decide::{NodeChange, Removal};
use crate::reply::{Reply, ReplyKind};

const WATCH_CATCH_UP: Duration = Duration::from_secs(1);
/// An eviction that takes longer is waiting for a webhook or the network, and lets the next in line go ahead.
const LONGEST_TURN: Duration = Duration::from_millis(500);
/// For a server that is busy. A webhook that is down is named after the last.
const DRY_RUN_REPEATS: u32 = 2;
const HOOK_HEAD_START: Duration = Duration::from_millis(250);

/// A Node that changed meanwhile is no error: its watch brings a new decision.
pub(crate) async fn change_node(
    workload: &WorkloadCluster,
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
    let request = {
        let name = name.clone();
        async move {
            nodes
                .patch(&name, &marks::patch_params(), &Patch::Merge(patch))
                .await
        }
    };
    let patched = workload.write(request).await;
    let patched = patched.inspect(|_| tracing::info!(node = name, ?change, "changed the Node"));
    ignore_stale(patched).map_err(|error| explain(&format!("{doing} Node {name}"), &error))
}

/// Labels a drained Node to leave the load balancers, without holding up the answer.
///
/// Cluster API looks at a Machine at most once a second, and a change to its Node uses that look up. So
/// the label waits a moment, for the caller to take its hook off first.
pub(crate) fn label_afterwards(workload: Arc<WorkloadCluster>, node: Arc<Node>) {
    let labelling = async move {
        tokio::time::sleep(HOOK_HEAD_START).await;
        if let Err(failure) = change_node(&workload, &node, NodeChange::LeaveLoadBalancers).await {
            tracing::warn!(%failure, "the Node stays in its load balancers until it is deleted");
        }
    };
    tokio::spawn(labelling.in_current_span());
}

/// None if another drain took the budget's allowance first, so that nothing was sent.
pub(crate) async fn remove(
    workload: &WorkloadCluster,
    removal: &Removal,
) -> Result<Option<Reply>, Failure> {
    let mut request = pin!(send(
        workload,
        &removal.pod,
        removal.method,
        removal.grace,
        false
    ));
    let Some(budget) = removal.budget_drawn_on() else {
        return request.await.map(Some);
    };
    let Turn { place, mut budget } = Turn::take(workload, budget).await;
    if budget.was_spent() {
        return Ok(None);
    }
    let reply = match timeout(LONGEST_TURN, &mut request).await {
        Ok(reply) => reply?,
        Err(_) => {
            drop(place);
            request.await?
        }
    };
    if reply.kind == ReplyKind::Accepted {
        budget.await_change().await;
    }
    Ok(Some(reply))
}

/// What the API server and its webhooks would say to an eviction.
pub(crate) async fn try_eviction(
    workload: &WorkloadCluster,
    pod: &Pod,
    grace: Option<u32>,
) -> Result<Reply, Failure> {
    let mut repeats = 0;
    loop {
        let reply = send(workload, pod, RemovalMethod::Evicted, grace, true).await?;
        if reply.kind != ReplyKind::NotHeard || repeats == DRY_RUN_REPEATS {
            return Ok(reply);
        }
        tokio::time::sleep(reply.pause(repeats)).await;
        repeats += 1;
    }
}

/// One pod's turn at a budget. Evictions that draw on it at the same moment would only conflict.
struct Turn {
    place: OwnedMutexGuard<()>,
    budget: WatchedBudget,
}

struct WatchedBudget {
    object: ObjectRef,
    budgets: Mirrored<PodDisruptionBudget>,
    /// As it was when the turn began.
    before: Option<Arc<PodDisruptionBudget>>,
}

impl Turn {
    async fn take(workload: &WorkloadCluster, object: &ObjectRef) -> Self {
        let place = workload.turn_at(object.to_string()).await;
        let budgets = workload.view.budgets();
        let before = budgets.get(&object.namespace, &object.name);
        Self {
            place,
            budget: WatchedBudget {
                object: object.clone(),
                budgets,
                before,
            },
        }
    }
}

impl WatchedBudget {
    fn was_spent(&self) -> bool {
        self.before
            .as_deref()
            .and_then(Budget::new)
            .is_some_and(|budget| !budget.allows_now())
    }

    /// Waits for the watch to show that the budget was drawn on, so that the next in line is not refused.
    async fn await_change(&mut self) {
        let Some(before) = &self.before else { return };
        let ObjectRef {
            namespace, name, ..
        } = &self.object;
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
        let _ = timeout(WATCH_CATCH_UP, caught_up).await;
    }
}

/// Only rejected credentials are an error. Anything else concerns this pod alone.
async fn send(
    workload: &WorkloadCluster,
    pod: &Pod,
    method: RemovalMethod,
    grace: Option<u32>,
    dry_run: bool,
) -> Result<Reply, Failure> {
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
    let (name, uid, asked_pods) = (
        object.name.clone(),
        pod::uid(pod).to_owned(),
        workload.asked_pods.clone(),
    );
    let request = async move {
        if method != RemovalMethod::Evicted {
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
        if reply.was_heard() && !dry_run {
            asked_pods.insert(uid, ());
        }
        Ok(reply)
    };
    match workload.write(request).await {
        Ok(reply) => {
            if reply.kind == ReplyKind::Accepted {
                tracing::info!(pod = %object, ?method, dry_run, "the request to remove a pod was accepted");
            }
            Ok(reply)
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
        Err(kube::Error::Api(status)) if status.code != 401 => Ok(Reply::from_status(&status)),
        Err(error) => Err(error),
    }
}
