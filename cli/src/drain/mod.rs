//! `drain`.

mod args;
mod backend;
mod follow;
mod progress;
mod render;

use std::time::Instant;

pub(crate) use args::Args;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt, api::ListParams};
use offramp::drain::v1::{
    DrainRequest, DrainResponse, DrainStage, DrainTarget, PreviewDrainRequest, PreviewDrainResponse,
};
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::ask;
use offramp_disruption::selector;
use offramp_kinds::node::NodeExt;
pub(crate) use progress::Progress;
use serde_json::json;

use self::{args::DryRun, backend::Backend, follow::Follower};
use crate::Ending;
use crate::session::{Session, node_name};

const PREVIEWS_AT_ONCE: usize = 8;

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    args.timeout()?;
    let targets = targets(&args, session).await?;
    let backend = Backend::new(session).await?;
    if args.dry_run != DryRun::None {
        let previews = preview(&targets, &args, &backend, session).await?;
        session.show(&json!({"nodes": previews}), |page, _| {
            render::previews(page, &previews)
        })?;
        return Ok(Ending::blocked_if(previews.iter().any(render::would_block)));
    }
    // One wrong name among several must change nothing.
    if args.nodes.len() > 1 {
        preview(&targets, &args, &backend, session).await?;
    }

    session.catch_interrupts()?;
    let answers = drain_in_turn(&targets, &args, &backend, session).await?;
    session.show(&json!({"nodes": answers}), |_, _| {})?;
    Ok(Ending::blocked_if(
        answers
            .iter()
            .any(|answer| answer.stage() != DrainStage::Drained),
    ))
}

async fn targets(args: &Args, session: &Session) -> anyhow::Result<Vec<DrainTarget>> {
    let cluster = session.optional_cluster(args.cluster.as_deref()).await?;
    let target = |node, provider_id| DrainTarget {
        cluster: cluster.clone(),
        machine: None,
        node,
        provider_id,
    };
    if !args.nodes.is_empty() {
        return args
            .nodes
            .iter()
            .map(|argument| Ok(target(node_name(argument)?, String::new())))
            .collect();
    }
    let selector = selector::parse(args.selector.as_deref().unwrap_or_default());
    let selector = selector
        .map_err(|problem| Failure::invalid(format!("the Node selector is invalid: {problem}")))?;
    // An unset shell variable must not drain a whole cluster.
    if selector.selects_all() && !args.all {
        return Err(Failure::invalid("the Node selector is empty; --all means every Node").into());
    }
    let workload = session
        .workloads()
        .await?
        .resolve(cluster.as_ref())
        .await?
        .workload;
    let nodes = ask(
        "listing Nodes",
        Api::<Node>::all(workload.client.clone())
            .list(&ListParams::default().labels_from(&selector)),
    )
    .await?;
    anyhow::ensure!(!nodes.items.is_empty(), "no Node matches");
    Ok(nodes
        .iter()
        .map(|node| target(node.name_any(), node.provider_id().to_owned()))
        .collect())
}

async fn preview(
    targets: &[DrainTarget],
    args: &Args,
    backend: &Backend,
    session: &Session,
) -> anyhow::Result<Vec<PreviewDrainResponse>> {
    let requests = targets.iter().map(|target| PreviewDrainRequest {
        target: Some(target.clone()),
        options: Some(args.options()),
    });
    stream::iter(requests)
        .map(|request| backend.preview(request, session))
        .buffered(PREVIEWS_AT_ONCE)
        .try_collect()
        .await
}

/// Cordons all first, so that no pod is moved twice. Stops at the first Node that does not finish.
async fn drain_in_turn(
    targets: &[DrainTarget],
    args: &Args,
    backend: &Backend,
    session: &Session,
) -> anyhow::Result<Vec<DrainResponse>> {
    let cordons = targets
        .iter()
        .filter(|_| targets.len() > 1)
        .map(|target| (target, true));
    let (mut answers, mut cordoned) = (Vec::new(), Vec::new());
    for (target, cordon_only) in cordons.chain(targets.iter().map(|target| (target, false))) {
        let (progress, started) = (Progress::new(session), Instant::now());
        let request = DrainRequest {
            target: Some(target.clone()),
            options: Some(args.options()),
            cordon_only,
            ..DrainRequest::default()
        };
        let answer = Follower::new(backend, session, &progress)
            .run(request, args.timeout()?)
            .await?;
        let interrupted = session.interrupted.is_cancelled();
        if let Some(silence) = answer
            .blockers
            .first()
            .filter(|_| !answer.api_reached && !interrupted)
        {
            return Err(Failure::new(ErrorReason::ApiUnreachable, &silence.message)
                .with_remedy(&silence.remedy)
                .into());
        }
        progress.write(|page| {
            render::ending(
                page,
                &answer,
                started.elapsed(),
                interrupted,
                Timestamp::now(),
            )
        });

        cordoned.retain(|node| *node != target.node);
        let stage = answer.stage();
        if stage == DrainStage::Cordoned && !interrupted {
            cordoned.push(target.node.clone());
            continue;
        }
        answers.push(answer);
        if stage != DrainStage::Drained {
            if !cordoned.is_empty() {
                progress.line(&format!(
                    "Also cordoned, and not drained: {}",
                    text::capped_list(&cordoned, 20)
                ));
            }
            break;
        }
    }
    Ok(answers)
}
