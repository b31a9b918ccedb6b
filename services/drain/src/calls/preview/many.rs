//! PreviewDrains: previews of several Nodes that are drained in turn, with one forecast for all of them.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use offramp::drain::v1::{
    DrainTarget, PreviewDrainResponse, PreviewDrainsRequest, PreviewDrainsResponse,
};
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::{Survey, WorkloadCluster, api_timed_out, request};
use offramp_disruption::selector;
use offramp_kinds::{api::list_in_pages, node::NodeExt};
use offramp_runtime::Stop;

use super::forecast;
use super::nodes::{PREVIEWS_AT_ONCE, Previewer};
use crate::request::{Management, Policy, Purpose, Subject};

/// The pods of this many Nodes are in memory together.
const NODES_IN_A_BATCH: usize = 100;

pub(crate) async fn preview_many(
    management: &Management,
    request: PreviewDrainsRequest,
    stop: Stop,
) -> Result<PreviewDrainsResponse, Failure> {
    let mut done = 0;
    let previewing = Box::pin(preview_in_turn(management, &request, &stop, &mut done));
    // The forecast ends by itself at the stop. Previews that have lost it must not pass for a whole answer.
    let answer = stop.before(previewing).await;
    if !stop.remaining().is_zero() {
        let shut_down = || Failure::new(ErrorReason::ApiError, "a shutdown ended the call");
        return answer.ok_or_else(shut_down)?;
    }
    if done == 0 {
        return Err(api_timed_out());
    }
    let nodes = text::count(done, "Node");
    let message = format!(
        "the call's time was up after previewing {nodes}, and before the forecast had ended"
    );
    let remedy = "Select fewer Nodes, or allow the call more time.";
    Err(Failure::new(ErrorReason::TooLarge, message).with_remedy(remedy))
}

/// `done` counts the Nodes that have been previewed so far.
async fn preview_in_turn(
    management: &Management,
    request: &PreviewDrainsRequest,
    stop: &Stop,
    done: &mut usize,
) -> Result<PreviewDrainsResponse, Failure> {
    let policy = Policy::new(request.options.clone().unwrap_or_default())?;
    if request.nodes.is_empty() == request.node_selector.is_none() {
        return Err(Failure::invalid("give either Nodes or a Node selector"));
    }
    for name in &request.nodes {
        text::check_name("the Node's name", name)?;
    }
    if request.only_select {
        return only_select(management, request).await;
    }
    let whole_cluster = DrainTarget {
        cluster: request.cluster.clone(),
        ..DrainTarget::default()
    };
    let prepared = Subject::prepare(management, &whole_cluster, Purpose::Preview).await?;
    let workload = &prepared.workload;
    let mut seen = HashSet::new();
    let named = request.nodes.iter().filter(|name| seen.insert(*name));
    let mut nodes: Vec<_> = named.map(|name| (name.clone(), None)).collect();
    if let Some(selector) = &request.node_selector {
        let listed = select(workload, selector).await?.into_iter();
        nodes.extend(listed.map(|node| (node.name_any(), Some(node))));
    }

    let resolve = |(node, listed)| {
        let target = DrainTarget {
            node,
            ..whole_cluster.clone()
        };
        let (prepared, mut policy) = (prepared.clone(), policy.clone());
        Box::pin(async move {
            let subject = match listed {
                Some(node) => prepared.with_node(management, &target, node).await?,
                None => prepared.find_node(management, &target).await?,
            };
            policy.surge.apply_subject(&subject, &target, false);
            Ok::<_, Failure>((subject, policy))
        })
    };
    let previews = async {
        let mut previewer = Previewer::new(workload.clone(), request.server_dry_run);
        let mut previews = Vec::new();
        let mut batches = stream::iter(nodes).chunks(NODES_IN_A_BATCH);
        while let Some(batch) = batches.next().await {
            let subjects = stream::iter(batch).map(&resolve).buffered(PREVIEWS_AT_ONCE);
            previews.extend(Box::pin(previewer.preview(subjects.try_collect().await?)).await?);
            *done = previews.len();
            // A batch that is served from watches may never wait, and the stop is seen only at a wait.
            tokio::task::yield_now().await;
        }
        Ok(previews)
    };
    let survey = async {
        match Box::pin(Survey::read(&workload.client, &management.snapshot_memory)).await {
            // After a transient failure, asking again gets the caller a whole answer, so the call fails. Any other
            // failure only costs the forecast.
            Err(failure) if failure.is_transient() => Err(failure),
            result => Ok(result),
        }
    };
    let (previews, survey) = tokio::try_join!(previews, survey)?;
    let rehearse_on = request.server_dry_run.then_some(&workload.client);
    let (previews, notes) = forecast::finish(
        previews,
        survey,
        request.cluster.as_ref(),
        rehearse_on,
        request.out_at_once as usize,
        stop,
    )
    .await?;
    Ok(PreviewDrainsResponse { previews, notes })
}

/// Names the selected Nodes, for a caller that has no client for the workload cluster.
async fn only_select(
    management: &Management,
    request: &PreviewDrainsRequest,
) -> Result<PreviewDrainsResponse, Failure> {
    let Some(selector) = &request.node_selector else {
        return Err(Failure::invalid("only_select needs a Node selector"));
    };
    let target = management
        .workloads
        .resolve(request.cluster.as_ref())
        .await?;
    let name = |node: &Node| PreviewDrainResponse {
        node: node.name_any(),
        provider_id: node.provider_id().to_owned(),
        ..PreviewDrainResponse::default()
    };
    let nodes = select(&target.workload, selector).await?;
    Ok(PreviewDrainsResponse {
        previews: nodes.iter().map(name).collect(),
        notes: Vec::new(),
    })
}

async fn select(workload: &WorkloadCluster, selector: &str) -> Result<Vec<Node>, Failure> {
    let selector = &selector::parse(selector)
        .map_err(|problem| Failure::invalid(format!("the Node selector is invalid: {problem}")))?;
    let api = &Api::<Node>::all(workload.client.clone());
    let read_page = |page: kube::api::ListParams| async move {
        request("listing Nodes", api.list(&page.labels_from(selector))).await
    };
    let trim = |mut node: Node| {
        node.metadata.managed_fields = None;
        node.status.get_or_insert_default().images = None;
        Some(node)
    };
    list_in_pages(read_page, trim).await
}
