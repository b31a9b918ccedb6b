//! The calls of a maintenance: listing Nodes, changing one request's hold on one of them, and giving Nodes back.
//!
//! What the holds mean is in `offramp_kinds::marks::maintenance`. Whose turn it is, is up to the caller.

mod machines;
mod restore;

use std::collections::BTreeSet;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Node;
use kube::api::Patch;
use kube::core::{Selector, SelectorExt};
use kube::{Api, ResourceExt};
use offramp::drain::v1::{
    HoldStage, ListNodesRequest, ListNodesResponse, MarkNodeRequest, MarkNodeResponse,
    NodeSelection, NodeState,
};
use offramp::{ErrorReason, Failure, ObjectRef, text};
use offramp_clusters::{Target, explain, find_node, version};
use offramp_disruption::selector;
use offramp_kinds::api::is_stale;
use offramp_kinds::marks::maintenance::{self, MAINTENANCE, Marks};
use offramp_kinds::{is_deleting, kubectl, marks};

pub(crate) use self::restore::restore;
use crate::request::{Management, node_not_found};

/// Each conflict is with a write that has just been made, so the next try mostly succeeds.
const TRIES: usize = 8;

enum Selection {
    Names(BTreeSet<String>),
    Labels(Selector),
}

impl Selection {
    fn new(selection: Option<NodeSelection>) -> Result<Self, Failure> {
        let NodeSelection { names, selector } = selection.unwrap_or_default();
        let labels = selector::parse(&selector).map_err(|problem| {
            Failure::invalid(format!("the Node selector is invalid: {problem}"))
        })?;
        if labels.selects_all() {
            names
                .iter()
                .try_for_each(|name| text::check_name("the Node's name", name))?;
            return Ok(Self::Names(names.into_iter().collect()));
        }
        match names.is_empty() {
            true => Ok(Self::Labels(labels)),
            false => Err(Failure::invalid("give either Nodes or a Node selector")),
        }
    }

    fn has(&self, node: &Node) -> bool {
        match self {
            Self::Names(names) => names.contains(&node.name_any()),
            Self::Labels(labels) => labels.matches(node.labels()),
        }
    }
}

/// A caller asks every second, so this comes from one watch. That keeps the order of the writes: an answer that shows a
/// claim shows every earlier one too.
pub(crate) async fn list(
    management: &Management,
    request: ListNodesRequest,
) -> Result<ListNodesResponse, Failure> {
    let selection = Selection::new(request.selection)?;
    let target = &management
        .workloads
        .resolve_shared(request.cluster.as_ref())
        .await?;
    let watched = target.workload.view.all_nodes();
    watched.synced().await?;
    let mut nodes = watched.objects();
    let also = Selection::Names(request.also.into_iter().collect());
    nodes.retain(|it| {
        selection.has(it)
            || also.has(it)
            || maintenance::is_marked(it)
            || maintenance::is_control_plane(it)
    });
    let selection = &selection;
    let states = nodes.iter().map(|node| async move {
        let mut state = NodeState {
            selected: selection.has(node),
            ..maintenance::state(node, false)
        };
        if state.holds.values().any(|hold| hold.stage().is_active()) {
            state.leaving |= machines::is_deleting_by_recent_read(management, target, node).await?;
        }
        Ok::<_, Failure>(state)
    });
    Ok(ListNodesResponse {
        nodes: try_join_all(states).await?,
    })
}

pub(crate) async fn mark(
    management: &Management,
    request: MarkNodeRequest,
) -> Result<MarkNodeResponse, Failure> {
    text::check_name("the Node's name", &request.node)?;
    maintenance::check_request_name(&request.request)?;
    let hold = request.hold.unwrap_or_default();
    HoldStage::try_from(hold.stage)
        .map_err(|_| Failure::invalid(format!("{} is not a stage", hold.stage)))?;
    let target = management
        .workloads
        .resolve_shared(request.cluster.as_ref())
        .await?;
    if !request.provider_id.is_empty() {
        let set = |marks: &mut Marks, _: &Node| marks.set(&request.request, hold.clone());
        let node = change(
            management,
            &target,
            &request.node,
            &request.provider_id,
            set,
        )
        .await?;
        return Ok(MarkNodeResponse {
            marked: true,
            node: Some(node),
        });
    }
    let mut node = read(&target, &request.node, "").await?;
    if version(&node) == Some(request.version) {
        let mut marks =
            Marks::of(&node).map_err(|error| unreadable_holds(&request.node, &error))?;
        marks.set(&request.request, hold);
        if let Some(written) = write(management, &target, &node, &marks).await? {
            return Ok(MarkNodeResponse {
                marked: true,
                node: Some(written),
            });
        }
        node = read(&target, &request.node, "").await?;
    }
    let machine = machines::of(management, &target, &node).await?;
    Ok(MarkNodeResponse {
        marked: false,
        node: Some(maintenance::state(
            &node,
            machine.as_ref().is_some_and(is_deleting),
        )),
    })
}

/// Changes the holds of the Node as it is now. `provider_id` is checked unless it is empty.
///
/// Holds that cannot be read are dropped only for a caller that names no instance, and so is giving Nodes back. Nothing
/// then says whose the cordon is, so it stays.
async fn change(
    management: &Management,
    target: &Target,
    name: &str,
    provider_id: &str,
    change: impl Fn(&mut Marks, &Node),
) -> Result<NodeState, Failure> {
    for _ in 0..TRIES {
        let node = read(target, name, provider_id).await?;
        let mut marks = match Marks::of(&node) {
            Err(error) if !provider_id.is_empty() => return Err(unreadable_holds(name, &error)),
            marks => marks.unwrap_or_default(),
        };
        change(&mut marks, &node);
        if let Some(written) = write(management, target, &node, &marks).await? {
            return Ok(written);
        }
    }
    Err(Failure::new(
        ErrorReason::ApiError,
        format!("Node {name} keeps changing"),
    ))
}

async fn read(target: &Target, name: &str, provider_id: &str) -> Result<Node, Failure> {
    let node = find_node(&target.workload.client, name, provider_id).await?;
    node.ok_or_else(|| node_not_found(&ObjectRef::named("Node", name)))
}

fn unreadable_holds(node: &str, error: &serde_json::Error) -> Failure {
    let restore = kubectl::command(&["offramp", "restore", node]);
    Failure::new(
        ErrorReason::InvalidConfiguration,
        format!("the annotation {MAINTENANCE} of Node {node} cannot be read: {error}"),
    )
    .with_remedy(format!(
        "If a later release of offramp wrote it, use that. Otherwise: {restore}"
    ))
}

/// None if the Node has changed since it was read. Its Machine is kept from remediation from before the Node goes out
/// until after it is back.
async fn write(
    management: &Management,
    target: &Target,
    node: &Node,
    marks: &Marks,
) -> Result<Option<NodeState>, Failure> {
    let was_active = Marks::of(node).is_ok_and(|before| before.any(HoldStage::is_active));
    let machine = match was_active || marks.any(HoldStage::is_active) {
        true => machines::of(management, target, node).await?,
        false => None,
    };
    let is_out = marks.any(HoldStage::is_out);
    if let Some(machine) = machine.as_ref().filter(|_| is_out) {
        machines::skip_remediation(management, machine, true).await?;
    }
    let is_machine_deleting = machine.as_ref().is_some_and(is_deleting);
    let patch =
        Patch::Merge(marks.patch(node, maintenance::state(node, is_machine_deleting).leaving));
    let (nodes, name) = (
        Api::<Node>::all(target.workload.client.clone()),
        node.name_any(),
    );
    let request = async move { nodes.patch(&name, &marks::patch_params(), &patch).await };
    let written = match target.workload.write(request).await {
        Err(error) if is_stale(&error) => return Ok(None),
        result => {
            result.map_err(|error| explain(&format!("marking Node {}", node.name_any()), &error))?
        }
    };
    if let Some(machine) = machine.as_ref().filter(|_| !is_out) {
        machines::skip_remediation(management, machine, false).await?;
    }
    Ok(Some(maintenance::state(&written, is_machine_deleting)))
}
