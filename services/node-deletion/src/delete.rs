//! One call of DeleteNode: a try every 2 s, for 10 s. A try takes as long as its requests may, and
//! the tries that it overruns are dropped.
//!
//! Only the version of the Node that was judged dead is ever deleted. If the Node changes first, it is judged again.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, ResourceExt};
use offramp::node_deletion::v1::{DeleteNodeRequest, DeleteNodeResponse, NodeOutcome};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef, text};
use offramp_clusters::{
    WorkloadCluster, WorkloadClusters, api_timed_out, explain, find_node, request,
};
use offramp_kinds::{api::has_code, capi::finalizer_blocker, node::NodeExt, patience, time};
use offramp_runtime::Stop;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use crate::decide::{NodeState, judge};
use crate::free::Holdings;

const INTERVAL: Duration = Duration::from_secs(2);
/// At 0, 2, ... 10 s.
const TRIES: u32 = 6;
/// Kubernetes changes a Node twice after it has died: it adds one taint against new pods, and one against running ones.
/// Each change can outdate one judgement, so the third can succeed.
const JUDGEMENTS_IN_A_TRY: u32 = 3;

pub(crate) async fn delete(
    workloads: &WorkloadClusters,
    request: DeleteNodeRequest,
    stop: Stop,
) -> Result<DeleteNodeResponse, Failure> {
    let mut call = Call::new(request)?;
    let cluster = call.request.cluster.as_ref();
    let workload = match call.request.machine {
        Some(_) => workloads.resolve_shared(cluster).await?.workload,
        None => workloads.resolve(cluster).await?.workload,
    };
    if let Some(result) = stop.before(call.retry_until_deadline(&workload)).await {
        result?;
    }
    Ok(call.answer)
}

/// What one look at the Node, and the request to delete it, came to.
enum Deletion {
    Gone,
    /// It is being deleted, but a finalizer keeps the object.
    Held(Blocker),
    /// Its kubelet reports, so nothing was deleted and nothing may be freed.
    Alive(Blocker),
    /// It changed between the judgement and the deletion, so the API server refused.
    Outdated(Failure),
}

struct Call {
    request: DeleteNodeRequest,
    created_before: Option<Timestamp>,
    answer: DeleteNodeResponse,
    deletion_accepted: bool,
}

impl Call {
    fn new(request: DeleteNodeRequest) -> Result<Self, Failure> {
        if request.provider_id.is_empty() {
            return Err(Failure::invalid(
                "the providerID is empty, and a name alone does not prove which Node is meant",
            ));
        }
        if !request.node.is_empty() {
            text::check_name("the Node's name", &request.node)?;
        }
        let out_of_range = || Failure::invalid("created_before is out of range");
        let created_before = request
            .created_before
            .map(|limit| time::from_proto(limit).ok_or_else(out_of_range))
            .transpose()?;
        let answer = DeleteNodeResponse {
            node: request.node.clone(),
            outcome: NodeOutcome::Blocked.into(),
            ..Default::default()
        };
        let mut call = Self {
            request,
            created_before,
            answer,
            deletion_accepted: false,
        };
        call.block_on(&api_timed_out());
        Ok(call)
    }

    async fn retry_until_deadline(&mut self, workload: &WorkloadCluster) -> Result<(), Failure> {
        let start = Instant::now();
        for due in (0..TRIES).map(|index| start + INTERVAL * index) {
            if Instant::now() >= due + INTERVAL {
                continue;
            }
            sleep_until(due).await;
            self.answer.attempts += 1;
            let machine = self
                .request
                .machine
                .as_ref()
                .map(|machine| text::printable(&machine.name));
            let span = tracing::info_span!(
                "try",
                otel.name = "try to delete the Node",
                attempt = self.answer.attempts,
                machine
            );
            match self.try_once(workload).instrument(span).await {
                Ok(None) => {
                    self.answer.blockers.clear();
                    self.answer.set_outcome(if self.deletion_accepted {
                        NodeOutcome::Deleted
                    } else {
                        NodeOutcome::AlreadyGone
                    });
                    break;
                }
                Ok(Some(blocker)) => {
                    // A Node that was just Ready, and that nobody says is dead, is not deleted on a flap.
                    let may_live_on = blocker.reason() == BlockerReason::NodeStillReady
                        && !self.request.instance_gone;
                    self.answer.blockers = vec![blocker];
                    if may_live_on {
                        break;
                    }
                }
                Err(failure) if failure.is_transient() => self.block_on(&failure),
                // What was freed must reach the caller's record, and a later call would no longer see it.
                Err(failure) if !self.answer.freed.is_empty() => {
                    self.block_on(&failure);
                    break;
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok(())
    }

    /// None once the Node is gone.
    async fn try_once(&mut self, workload: &WorkloadCluster) -> Result<Option<Blocker>, Failure> {
        let provider_id = &self.request.provider_id;
        if self.answer.node.is_empty() {
            let Some(node) = find_node(&workload.client, "", provider_id).await? else {
                return Ok(None);
            };
            self.answer.node = node.name_any();
        }
        let name = &self.answer.node;
        let holdings = match self.request.instance_gone || self.request.machine.is_some() {
            true => Holdings::read(workload, name, self.created_before).await?,
            false => Holdings::default(),
        };
        // A slow admission webhook can use up the time of all later tries. So a Node that has changed is judged again
        // within this try.
        let mut judgements_left = JUDGEMENTS_IN_A_TRY;
        let blocker = loop {
            judgements_left -= 1;
            match self.judge_and_delete(workload).await? {
                Deletion::Gone => break None,
                Deletion::Held(blocker) => break Some(blocker),
                Deletion::Alive(blocker) => return Ok(Some(blocker)),
                Deletion::Outdated(failure) if judgements_left == 0 => return Err(failure),
                Deletion::Outdated(_) => {
                    tracing::info!("the Node has changed, and is judged again")
                }
            }
        };
        for pod in holdings.stranded_pods() {
            if !self.answer.stranded.contains(&pod) {
                self.answer.stranded.push(pod);
            }
        }
        if !self.request.instance_gone {
            return Ok(blocker);
        }
        // Cluster API deletes the Node of any instance that it believes gone, so a missing Node confirms nothing.
        if self.request.confirmed || self.answer.seen_dead {
            holdings.free(workload, &mut self.answer.freed).await?;
        } else {
            self.answer.kept_volumes = holdings.volumes();
        }
        Ok(blocker)
    }

    async fn judge_and_delete(&mut self, workload: &WorkloadCluster) -> Result<Deletion, Failure> {
        let name = &self.answer.node;
        let Some(node) = find_node(&workload.client, name, &self.request.provider_id).await? else {
            return Ok(Deletion::Gone);
        };
        let state = judge(&node, self.created_before);
        self.answer.seen_dead =
            node.is_lost(Timestamp::now()) && !matches!(state, NodeState::Successor);
        // What the caller saw is older than this.
        self.request.confirmed &= !matches!(state, NodeState::Alive(_));
        match state {
            NodeState::Alive(blocker) => Ok(Deletion::Alive(blocker)),
            NodeState::Held(blocker) => Ok(Deletion::Held(patience::apply_by_age(
                blocker,
                Timestamp::now(),
            ))),
            NodeState::Dead => self.delete_node(workload, &node).await,
            NodeState::Successor => {
                let message = format!(
                    "Node {name} registered after the instance was gone, so it is another one"
                );
                Err(Failure::new(ErrorReason::TargetMismatch, message))
            }
        }
    }

    /// Pinned to the version that was judged, so a Node that turned Ready meanwhile is spared.
    async fn delete_node(
        &mut self,
        workload: &WorkloadCluster,
        node: &Node,
    ) -> Result<Deletion, Failure> {
        let (nodes, name) = (Api::<Node>::all(workload.client.clone()), node.name_any());
        let judged = DeleteParams::default().preconditions(Preconditions {
            uid: node.uid(),
            resource_version: node.resource_version(),
        });
        let deleting = {
            let (nodes, name) = (nodes.clone(), name.clone());
            async move { nodes.delete(&name, &judged).await }
        };
        // This is what the caller reads if its own deadline comes first.
        let pending = Blocker::passing(
            BlockerReason::RequestPending,
            ObjectRef::named("Node", &name),
            "the request to delete the Node has not been answered yet",
        );
        self.answer.blockers = vec![pending.with_remedy(
            "Call again with a longer deadline. An admission webhook may take 30 seconds.",
        )];
        match workload.write(deleting).await {
            Ok(_) => self.deletion_accepted = true,
            Err(error) if has_code(&error, 404) => return Ok(Deletion::Gone),
            Err(error) if has_code(&error, 409) => {
                let failure = explain(&format!("deleting Node {name}"), &error)
                    .with_remedy("Something keeps changing the Node. Call again.");
                return Ok(Deletion::Outdated(failure));
            }
            Err(error) => return Err(explain(&format!("deleting Node {name}"), &error)),
        }
        tracing::info!(node = name, "deleted the Node");
        // An accepted delete does not mean that the Node is gone.
        let remains = request(&format!("reading Node {name}"), nodes.get_opt(&name))
            .await?
            .filter(|after| after.uid() == node.uid());
        Ok(match remains {
            Some(node) => Deletion::Held(finalizer_blocker(&node, node.finalizers())),
            None => Deletion::Gone,
        })
    }

    fn block_on(&mut self, failure: &Failure) {
        let name = if self.answer.node.is_empty() {
            &self.request.provider_id
        } else {
            &self.answer.node
        };
        self.answer.blockers = vec![failure.to_blocker(ObjectRef::named("Node", name))];
    }
}
