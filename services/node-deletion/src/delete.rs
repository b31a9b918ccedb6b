//! One call of DeleteNode: a try every 2 s, for 10 s. A try takes as long as its requests may, and
//! the tries that it overruns are dropped.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, ResourceExt};
use offramp::node_deletion::v1::{DeleteNodeRequest, DeleteNodeResponse, NodeOutcome};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef, text};
use offramp_clusters::{WorkloadCluster, WorkloadClusters, ask, explain, find_node, silence};
use offramp_kinds::{api::has_code, capi::finalizer_blocker, time};
use offramp_runtime::Stop;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use crate::decide::{NodeState, judge};
use crate::free::Holdings;

const INTERVAL: Duration = Duration::from_secs(2);
/// At 0, 2, ... 10 s.
const TRIES: u32 = 6;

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
        call.block_on(&silence());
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
        let holdings = match self.request.instance_gone {
            true => Holdings::read(workload, name, self.created_before).await?,
            false => Holdings::default(),
        };
        let node = find_node(&workload.client, name, provider_id).await?;
        let blocker = match node
            .as_ref()
            .map(|node| (node, judge(node, self.created_before)))
        {
            Some((_, NodeState::Alive(blocker))) => return Ok(Some(blocker)),
            Some((_, NodeState::Successor)) => {
                let message = format!(
                    "Node {name} registered after the instance was gone, so it is another one"
                );
                return Err(Failure::new(ErrorReason::TargetMismatch, message));
            }
            Some((_, NodeState::Held(blocker))) => Some(blocker),
            Some((node, NodeState::Dead)) => self.delete_node(workload, node).await?,
            None => None,
        };
        holdings.free(workload, &mut self.answer.freed).await?;
        Ok(blocker)
    }

    /// Pinned to the version that was judged, so a Node that turned Ready meanwhile is spared.
    async fn delete_node(
        &mut self,
        workload: &WorkloadCluster,
        node: &Node,
    ) -> Result<Option<Blocker>, Failure> {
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
            Err(error) if has_code(&error, 404) => return Ok(None),
            Err(error) => return Err(explain(&format!("deleting Node {name}"), &error)),
        }
        tracing::info!(node = name, "deleted the Node");
        // An accepted delete does not mean that the Node is gone.
        let remains = ask(&format!("reading Node {name}"), nodes.get_opt(&name))
            .await?
            .filter(|after| after.uid() == node.uid());
        Ok(remains.map(|node| finalizer_blocker(&node, node.finalizers())))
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
