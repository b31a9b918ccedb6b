//! `drain`: finds the Nodes, and previews their drains or carries them out.
//!
//! Several Nodes are all cordoned first, and then drained one at a time. If the command stops early, the Nodes stay
//! cordoned, and it prints how to undo that. `follow` has the drain of one Node.

mod args;
mod follow;
mod kubectl_flags;
mod progress;
mod render;
mod time_limit;
mod transcript;

use std::time::{Duration, Instant};

pub(crate) use args::Args;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use offramp::client::DrainClient;
use offramp::drain::v1::{
    DrainResponse, DrainStage, DrainTarget, PreviewDrainRequest, PreviewDrainResponse,
    PreviewDrainsRequest, PreviewDrainsResponse,
};
use offramp::{Blocker, ErrorReason, Failure, MachineRef, text};
use offramp_decide::node_drain::Terms;
use offramp_kinds::capi::{self, Machine};
pub(crate) use progress::ProgressPrinter;
pub(crate) use render::{previews as render_previews, would_block};
use serde_json::json;
pub(crate) use transcript::BlockerLines;

use self::{args::DryRun, follow::Follower};
use crate::target::{Target, find};
use crate::{Ending, page};
use crate::{services::DrainClients, session::Session};

const PREVIEWS_AT_ONCE: usize = 8;
/// A dry run on the server may wait for webhooks.
const PREVIEW_DEADLINE: Duration = Duration::from_secs(120);
/// Long, because the forecast in a dry run reads every pod of the cluster.
const DRY_RUN_DEADLINE: Duration = Duration::from_secs(290);

pub(crate) async fn run(mut args: Args, session: &Session) -> anyhow::Result<Ending> {
    args.timeout()?;
    for note in args.kubectl.check()? {
        page::warn(&format!("note: {note}"));
    }
    // Check the arguments before connecting, so that a missing kubeconfig does not hide a usage error.
    args.cluster()?;
    args.node_selector()?;
    let (cluster, nodes) = find::nodes(
        &Target::nodes(&args.nodes, session)?,
        args.cluster()?,
        session,
    )
    .await?;
    let is_in_workload_cluster = cluster.is_some();
    args.nodes.clone_from(&nodes);
    let clients = session.drain_clients().await?;
    let selection = PreviewDrainsRequest {
        cluster,
        nodes,
        node_selector: args.node_selector()?,
        options: Some(args.options()),
        out_at_once: 0,
        only_select: args.dry_run == DryRun::None,
        server_dry_run: args.dry_run == DryRun::Server,
    };
    if args.dry_run != DryRun::None {
        let PreviewDrainsResponse { previews, notes } = select(&clients.work, selection).await?;
        session.show(&json!({"nodes": previews, "notes": notes}), |page, _| {
            render::previews(page, &previews, &notes)
        })?;
        return Ok(Ending::blocked_if(previews.iter().any(render::would_block)));
    }
    let targets = targets(&clients.work, selection).await?;
    if args.nodes.len() > 1 {
        check_nodes_exist(&targets, &args, &clients.work).await?;
    }

    session.catch_interrupts()?;
    let mut touched = Vec::new();
    let answers = drain_in_turn(&targets, &args, &clients, session, &mut touched).await;
    let is_drained = |answer: &DrainResponse| answer.stage() == DrainStage::Drained;
    let has_finished = answers
        .as_ref()
        .is_ok_and(|answers| answers.iter().all(is_drained));
    for answer in answers.iter().flatten().filter(|it| render::is_refused(it)) {
        touched.retain(|node| *node != answer.node);
    }
    if !has_finished && !touched.is_empty() {
        ProgressPrinter::new(session)
            .write(|page| render::undo_hint(page, &touched, is_in_workload_cluster));
    }
    session.show(&json!({"nodes": answers?}), |_, _| {})?;
    Ok(Ending::blocked_if(!has_finished))
}

/// A preview of the drain that a Machine's deletion brings.
pub(crate) fn preview_of_machine(machine: &Machine) -> PreviewDrainRequest {
    let target = DrainTarget {
        cluster: Some(machine.cluster()),
        machine: Some(MachineRef {
            name: machine.name_any(),
            uid: machine.uid().unwrap_or_default(),
        }),
        node: machine.node_name().unwrap_or_default().to_owned(),
        provider_id: machine.spec.provider_id.clone(),
    };
    PreviewDrainRequest {
        target: Some(target),
        options: Some(capi::drain_options()),
        skip_forecast: true,
        ..PreviewDrainRequest::default()
    }
}

/// Fails if the cluster's API cannot be reached.
pub(crate) async fn preview(
    client: &DrainClient,
    request: PreviewDrainRequest,
) -> Result<PreviewDrainResponse, Failure> {
    let preview = client.preview_drain(request, PREVIEW_DEADLINE).await?;
    check_reached(preview.api_reached, &preview.blockers)?;
    Ok(preview)
}

/// The service reports an unreachable API as a blocker. Here a person is waiting, so that becomes an error.
fn check_reached(api_reached: bool, blockers: &[Blocker]) -> Result<(), Failure> {
    match blockers.first().filter(|_| !api_reached) {
        Some(blocker) => Err(Failure::new(ErrorReason::ApiUnreachable, &blocker.message)
            .with_remedy(&blocker.remedy)),
        None => Ok(()),
    }
}

pub(crate) async fn select(
    client: &DrainClient,
    selection: PreviewDrainsRequest,
) -> anyhow::Result<PreviewDrainsResponse> {
    let answer = client.preview_drains(selection, DRY_RUN_DEADLINE).await?;
    anyhow::ensure!(!answer.previews.is_empty(), "no Node matches");
    Ok(answer)
}

/// The service resolves a selector, because the user may have no way into the cluster.
async fn targets(
    client: &DrainClient,
    selection: PreviewDrainsRequest,
) -> anyhow::Result<Vec<DrainTarget>> {
    let cluster = selection.cluster.clone();
    let target = |node, provider_id| DrainTarget {
        cluster: cluster.clone(),
        machine: None,
        node,
        provider_id,
    };
    if selection.node_selector.is_none() {
        let names = selection.nodes.into_iter();
        return Ok(names.map(|name| target(name, String::new())).collect());
    }
    let nodes = select(client, selection).await?.previews.into_iter();
    Ok(nodes.map(|it| target(it.node, it.provider_id)).collect())
}

/// A preview fails on a Node that does not exist. So a typo among several names is found before any Node is cordoned.
async fn check_nodes_exist(
    targets: &[DrainTarget],
    args: &Args,
    client: &DrainClient,
) -> Result<(), Failure> {
    let requests = targets.iter().map(|target| PreviewDrainRequest {
        target: Some(target.clone()),
        options: Some(args.options()),
        skip_forecast: true,
        ..PreviewDrainRequest::default()
    });
    stream::iter(requests)
        .map(|request| preview(client, request))
        .buffered(PREVIEWS_AT_ONCE)
        .try_for_each(|_| std::future::ready(Ok(())))
        .await
}

/// Cordons all first, so that no pod is moved twice. Stops at the first Node that does not finish.
/// `touched` gets each Node that may now be cordoned, also if this fails.
async fn drain_in_turn(
    targets: &[DrainTarget],
    args: &Args,
    clients: &DrainClients,
    session: &Session,
    touched: &mut Vec<String>,
) -> anyhow::Result<Vec<DrainResponse>> {
    let cordons = targets
        .iter()
        .filter(|_| targets.len() > 1)
        .map(|target| (target, true));
    let drains = targets.iter().map(|target| (target, false));
    let mut answers = Vec::new();
    // The Nodes that are cordoned and still wait for their turn.
    let mut cordoned = Vec::new();
    for (target, cordon_only) in cordons.chain(drains) {
        let progress = ProgressPrinter::new(session);
        let started = Instant::now();
        let terms = Terms {
            options: args.options(),
            cordon_only,
            ..Terms::default()
        };
        let follower = Follower::new(clients, session, &progress, target, args.timeout()?);
        let (answer, result) = follower.run(terms).await;
        let interrupted = session.interrupted.is_cancelled();
        // Selected Nodes were listed, and several names were previewed, so those Nodes did exist. A single name may
        // be a typo.
        let is_known_to_have_existed = args.nodes.len() != 1 || answer.api_reached;
        let was_reached = answer.api_reached || (interrupted && result.is_ok());
        if was_reached && !touched.contains(&target.node) {
            touched.push(target.node.clone());
        }
        match result {
            Err(failure)
                if failure.reason == ErrorReason::NodeNotFound && is_known_to_have_existed =>
            {
                if !cordon_only {
                    progress.line(&format!(
                        "node/{} has been deleted, so there is nothing to drain",
                        target.node
                    ));
                }
                cordoned.retain(|node| *node != target.node);
                touched.retain(|node| *node != target.node);
                continue;
            }
            result => result?,
        }
        if !interrupted {
            check_reached(answer.api_reached, &answer.blockers)?;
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
