//! PreviewDrains: previews of several Nodes that are drained in turn, with one forecast for all of them.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use offramp::drain::v1::{DrainTarget, PreviewDrainsRequest, PreviewDrainsResponse};
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::{Survey, WorkloadCluster, request};
use offramp_disruption::selector;
use offramp_kinds::{api::list_in_pages, node::NodeExt};

use super::{add_forecast, preview_node};
use crate::request::{Management, Policy, Purpose, Subject};

const PREVIEWS_AT_ONCE: usize = 8;

pub(crate) async fn preview_many(
    management: &Management,
    request: PreviewDrainsRequest,
) -> Result<PreviewDrainsResponse, Failure> {
    let policy = Policy::new(request.options.clone().unwrap_or_default())?;
    if request.nodes.is_empty() == request.node_selector.is_none() {
        return Err(Failure::invalid("give either Nodes or a Node selector"));
    }
    for name in &request.nodes {
        text::check_name("the Node's name", name)?;
    }
    let whole_cluster = DrainTarget {
        cluster: request.cluster.clone(),
        ..DrainTarget::default()
    };
    let prepared = Subject::prepare(management, &whole_cluster, Purpose::Preview).await?;
    let nodes = match &request.node_selector {
        Some(selector) => select(&prepared.workload, selector).await?,
        None => without_repeats(&request.nodes)
            .map(|name| (name.clone(), String::new()))
            .collect(),
    };

    let preview_one = |(node, provider_id)| {
        let target = DrainTarget {
            node,
            provider_id,
            ..whole_cluster.clone()
        };
        let prepared = prepared.clone();
        let mut policy = policy.clone();
        let request = &request;
        async move {
            let subject = match prepared.find_node(management, &target).await {
                // A Node that was listed, and has gone since, has nothing to drain.
                Err(failure)
                    if failure.reason == ErrorReason::NodeNotFound && request.nodes.is_empty() =>
                {
                    return Ok(None);
                }
                result => result?,
            };
            policy.surge.apply_subject(&subject, &target, false);
            Box::pin(preview_node(subject, &policy, request.server_dry_run))
                .await
                .map(Some)
        }
    };
    let previews = stream::iter(nodes)
        .map(preview_one)
        .buffered(PREVIEWS_AT_ONCE)
        .try_collect::<Vec<_>>();
    let survey = async {
        match Box::pin(Survey::read(
            &prepared.workload.client,
            &management.snapshot_memory,
        ))
        .await
        {
            // After a transient failure, asking again gets the caller a whole answer, so the call fails. Any other
            // failure only costs the forecast.
            Err(failure) if failure.is_transient() => Err(failure),
            result => Ok(result),
        }
    };
    let (previews, survey) = tokio::try_join!(previews, survey)?;
    let previews = previews.into_iter().flatten().collect();
    let (previews, notes) = add_forecast(previews, survey, request.cluster.as_ref()).await?;
    Ok(PreviewDrainsResponse { previews, notes })
}

fn without_repeats(names: &[String]) -> impl Iterator<Item = &String> {
    let mut seen = HashSet::new();
    names.iter().filter(move |name| seen.insert(*name))
}

/// The name and providerID of each Node.
async fn select(
    workload: &WorkloadCluster,
    selector: &str,
) -> Result<Vec<(String, String)>, Failure> {
    let selector = &selector::parse(selector)
        .map_err(|problem| Failure::invalid(format!("the Node selector is invalid: {problem}")))?;
    let api = &Api::<Node>::all(workload.client.clone());
    let read_page = |page: kube::api::ListParams| async move {
        request("listing Nodes", api.list(&page.labels_from(selector))).await
    };
    let without_status = |node: Node| {
        Some(Node {
            status: None,
            ..node
        })
    };
    let nodes = list_in_pages(read_page, without_status).await?;
    Ok(nodes
        .iter()
        .map(|node| (node.name_any(), node.provider_id().to_owned()))
        .collect())
}
