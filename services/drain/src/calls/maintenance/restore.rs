//! RestoreNodes. A Node that cannot be restored stops no other, and becomes a blocker in the answer.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use offramp::drain::v1::{
    DrainTarget, EndSurgesRequest, HoldStage, NodeState, RestoreNodesRequest, RestoreNodesResponse,
};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_clusters::{Target, request};
use offramp_kinds::api::list_in_pages;
use offramp_kinds::kubectl;
use offramp_kinds::marks::maintenance::{self, Marks, Restoration};
use offramp_runtime::Stop;

use super::{Selection, machines};
use crate::calls::drain::end_surges;
use crate::request::{Management, node_not_found};

const NODES_AT_ONCE: usize = 16;

struct Restorer<'a> {
    management: &'a Management,
    target: Target,
    plan: Restoration,
    stop: &'a Stop,
}

pub(crate) async fn restore(
    management: &Management,
    request: RestoreNodesRequest,
    stop: &Stop,
) -> Result<RestoreNodesResponse, Failure> {
    if request.selection.is_none() == request.request.is_empty() {
        return Err(Failure::invalid(
            "give either a selection of Nodes or a request's name",
        ));
    }
    if request.selection.is_none() {
        maintenance::check_request_name(&request.request)?;
    }
    let selection = Selection::new(request.selection)?;
    let target = management
        .workloads
        .resolve(request.cluster.as_ref())
        .await?;
    // Listed before the Nodes, so that a Machine which is protected meanwhile is not taken for one that was left so.
    let protected = match &request.cluster {
        Some(cluster) => machines::protected(management, cluster).await?,
        None => Vec::new(),
    };
    let mut nodes = list_marked(&target, &selection).await?;
    let plan = match request.request.as_str() {
        "" => Restoration::of_selected(&nodes),
        name => Restoration::of_request(name),
    };
    let restorer = Restorer {
        management,
        target,
        plan,
        stop,
    };
    let mut answer = restorer.restore_all(&mut nodes).await;

    // A Node that was deleted while it was out has taken its holds with it, and has left its Machine protected.
    let is_held = |node: &&NodeState| {
        node.holds
            .values()
            .any(|it| it.stage().is_out() || it.stage() == HoldStage::Claimed)
    };
    let held: BTreeSet<_> = nodes
        .iter()
        .filter(is_held)
        .map(|it| it.name.as_str())
        .collect();
    for machine in protected
        .iter()
        .filter(|it| !it.node_name().is_some_and(|node| held.contains(node)))
    {
        machines::skip_remediation(management, machine, false).await?;
    }
    (answer.blockers, answer.blocker_count) = offramp::rank_blockers(answer.blockers);
    Ok(answer)
}

/// From the API server itself, since a watch may not show the latest hold yet. A named Node must exist.
async fn list_marked(target: &Target, selection: &Selection) -> Result<Vec<NodeState>, Failure> {
    let api = &Api::<Node>::all(target.workload.client.clone());
    let read_page =
        |page: ListParams| async move { request("listing Nodes", api.list(&page)).await };
    let trim = |mut node: Node| {
        (node.status, node.metadata.managed_fields) = (None, None);
        Some(node)
    };
    let nodes = list_in_pages(read_page, trim).await?;
    match selection {
        Selection::Names(names) => {
            let existing: BTreeSet<_> = nodes.iter().map(Node::name_any).collect();
            if let Some(missing) = names.difference(&existing).next() {
                return Err(node_not_found(&ObjectRef::named("Node", missing)));
            }
        }
        Selection::Labels(_) if !nodes.iter().any(|it| selection.has(it)) => {
            return Err(Failure::new(ErrorReason::NodeNotFound, "no Node matches"));
        }
        Selection::Labels(_) => {}
    }
    let marked = nodes.iter().filter(|it| maintenance::is_marked(it));
    Ok(marked
        .map(|it| NodeState {
            selected: selection.has(it),
            ..maintenance::state(it, false)
        })
        .collect())
}

impl Restorer<'_> {
    /// Brings `nodes` up to date.
    async fn restore_all(&self, nodes: &mut [NodeState]) -> RestoreNodesResponse {
        let mut answer = RestoreNodesResponse::default();
        let ended = &self.plan.ended;
        let had_holds: BTreeSet<_> = nodes
            .iter()
            .flat_map(|it| it.holds.keys().cloned())
            .collect();
        let is_due =
            |it: &NodeState| it.selected || it.holds.keys().any(|request| ended.contains(request));
        let goes_last = |it: &NodeState| {
            ended
                .iter()
                .any(|request| it.stage_of(request) == HoldStage::Complete)
        };
        let (last, first): (Vec<_>, _) = (0..nodes.len())
            .filter(|it| is_due(&nodes[*it]))
            .partition(|it| goes_last(&nodes[*it]));
        let mut still_protected = Vec::new();
        for batch in [first, last] {
            let batch =
                Vec::from_iter(batch.into_iter().map(|index| (index, nodes[index].clone())));
            let restore =
                |(index, node)| async move { (index, Box::pin(self.restore(&node)).await) };
            let results: Vec<_> = stream::iter(batch)
                .map(restore)
                .buffered(NODES_AT_ONCE)
                .collect()
                .await;
            for (index, result) in results {
                let node = &mut nodes[index];
                match result {
                    Ok((restored, surges)) => {
                        let is_released = |request| {
                            node.stage_of(request).is_out() && !restored.stage_of(request).is_out()
                        };
                        if node.holds.keys().map(String::as_str).any(is_released)
                            || node.tainted != restored.tainted
                        {
                            answer.released.push(restored.clone());
                        }
                        answer.blockers.extend(surges);
                        still_protected.extend(self.machine_out_of_reach(node, &restored));
                        *node = restored;
                    }
                    Err(failure) if failure.reason == ErrorReason::NodeNotFound => {
                        node.holds.clear()
                    }
                    Err(failure) => answer
                        .blockers
                        .push(failure.to_blocker(ObjectRef::named("Node", &node.name))),
                }
            }
            if !answer.blockers.is_empty() {
                break;
            }
        }
        answer.blockers.extend(still_protected);
        let is_gone = |request: &&String| {
            had_holds.contains(*request) && nodes.iter().all(|it| !it.holds.contains_key(*request))
        };
        answer
            .ended_requests
            .extend(ended.iter().filter(is_gone).cloned());
        answer
            .unfinished_requests
            .extend(self.plan.unfinished.iter().cloned());
        answer
    }

    /// A Machine can be reached only through its Cluster. A controller sees to its own.
    fn machine_out_of_reach(&self, before: &NodeState, after: &NodeState) -> Option<Blocker> {
        let mut holds = before
            .holds
            .values()
            .filter(|_| self.target.cluster.is_none() && !after.tainted);
        let hold = holds
            .find(|it| it.stage().is_out() && !it.runner.is_empty() && !it.cluster.is_empty())?;
        let command = kubectl::command(&[
            "offramp",
            "restore",
            &before.name,
            "--cluster",
            &hold.cluster,
        ]);
        let message = "the Node is back, but its Machine is still kept from remediation";
        let blocker = Blocker::lasting(
            BlockerReason::Held,
            ObjectRef::named("Node", &before.name),
            message,
        );
        Some(blocker.with_remedy(format!("In the management cluster: {command}")))
    }

    /// Also returns what keeps a pod on the Node isolated. The holds then stay, so that the next call tries again.
    async fn restore(&self, listed: &NodeState) -> Result<(NodeState, Vec<Blocker>), Failure> {
        let release =
            |marks: &mut Marks, node: &NodeState| self.plan.release(marks, node, Timestamp::now());
        let mut marks = Marks::default();
        marks.holds.clone_from(&listed.holds);
        release(&mut marks, listed);
        if marks
            .holds
            .values()
            .any(|it| it.mid_drain && !it.stage().is_out())
        {
            let node = self.change(listed, release).await?;
            // Another drain of the Node carries the surges on.
            if !node.leaving && !node.is_draining() {
                let blockers = self.end_surges(&node).await?;
                if !blockers.is_empty() {
                    return Ok((node, blockers));
                }
            }
        }
        let release_and_forget = |marks: &mut Marks, node: &NodeState| {
            release(marks, node);
            self.plan.forget(marks);
        };
        Ok((self.change(listed, release_and_forget).await?, Vec::new()))
    }

    async fn end_surges(&self, node: &NodeState) -> Result<Vec<Blocker>, Failure> {
        let target = DrainTarget {
            cluster: self.target.cluster.as_ref().map(|it| it.to_ref()),
            machine: None,
            node: node.name.clone(),
            provider_id: node.provider_id.clone(),
        };
        let request = EndSurgesRequest {
            target: Some(target),
            only_undo_withdrawals: false,
        };
        Ok(
            Box::pin(end_surges(self.management, request, self.stop.clone()))
                .await?
                .blockers,
        )
    }

    async fn change(
        &self,
        listed: &NodeState,
        change: impl Fn(&mut Marks, &NodeState),
    ) -> Result<NodeState, Failure> {
        let state = |node: &Node| NodeState {
            selected: listed.selected,
            ..maintenance::state(node, false)
        };
        super::change(
            self.management,
            &self.target,
            &listed.name,
            "",
            |marks, node| change(marks, &state(node)),
        )
        .await
    }
}
