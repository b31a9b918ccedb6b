//! `delete-node` and `orphans`.

use std::time::Duration;

use jiff::Timestamp;
use offramp::node_deletion::v1::{
    DeleteNodeRequest, DeleteNodeResponse, IsolatedPod, ListOrphanNodesRequest, NodeOutcome,
};
use offramp::{Blocker, BlockerReason, text};
use offramp_kinds::time;

use crate::drain::ProgressPrinter;
use crate::session::Session;
use crate::target::{Kind, Target, find};
use crate::{Ending, blockers, page::Page};

/// The Node, its pods and its VolumeAttachments are deleted one after another, and each delete may wait for a webhook.
const DEADLINE: Duration = Duration::from_secs(120);

/// Delete a Node whose kubelet is silent, if its providerID matches
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  kubectl offramp delete-node ip-10-0-1-7 --provider-id aws:///eu-west-1a/i-0abc --cluster fleet/prod"
)]
pub(crate) struct DeleteArgs {
    /// NAME, node/NAME or machine/NAME
    #[arg(value_name = "NODE", required = true, num_args = 1..=2)]
    target: Vec<String>,
    /// The Node's whole spec.providerID, as proof of which one is meant
    #[arg(long, value_name = "ID")]
    provider_id: String,
    /// Reach the Node through this Cluster's kubeconfig Secret
    #[arg(long, value_name = "NS/NAME")]
    cluster: Option<String>,
    /// Also delete its pods and VolumeAttachments. This can corrupt the volumes of an instance that still runs
    #[arg(long)]
    instance_gone: bool,
}

/// List Nodes that have lost their Machine, and isolated pods that nothing is draining
#[derive(clap::Args)]
#[command(after_help = "Example:\n  kubectl offramp orphans --cluster fleet/prod")]
pub(crate) struct OrphansArgs {
    /// cluster/NAME, in place of --cluster
    #[arg(num_args = 0..=2, conflicts_with = "cluster")]
    target: Vec<String>,
    /// Without it, only the isolated pods of the kubeconfig's own cluster are listed
    #[arg(long, value_name = "NS/NAME")]
    cluster: Option<String>,
}

pub(crate) async fn delete(args: DeleteArgs, session: &Session) -> anyhow::Result<Ending> {
    let target = Target::parse(&args.target, Kind::Node, session.chosen_namespace()?)?;
    let target = target.only(&[Kind::Node, Kind::Machine])?;
    let (cluster, nodes) = find::nodes(&[target], args.cluster.as_deref(), session).await?;
    // One target gives exactly one name.
    let node = nodes.concat();
    let request = DeleteNodeRequest {
        cluster,
        node: node.clone(),
        provider_id: args.provider_id,
        instance_gone: args.instance_gone,
        // The flag is the word of a person who has asked the cloud.
        confirmed: args.instance_gone,
        ..DeleteNodeRequest::default()
    };
    session.catch_interrupts()?;
    let progress = ProgressPrinter::new(session);
    progress.status(&format!("node/{node}: deleting"));
    let client = session.node_deletion().await?;
    let answer = session
        .interruptible(client.delete_node(request, DEADLINE))
        .await;
    let mut answer = answer.transpose()?.unwrap_or_default();
    drop(progress);
    answer.blockers = answer.blockers.into_iter().map(limit_outlook).collect();
    session.show(&answer, |page, answer| {
        render_deletion(page, &node, answer, session.interrupted.is_cancelled())
    })?;
    Ok(Ending::blocked_if(!matches!(
        answer.outcome(),
        NodeOutcome::Deleted | NodeOutcome::AlreadyGone
    )))
}

/// Nothing here shows when the kubelet stopped, or that it has, so waiting for a live Node cannot be said to help.
fn limit_outlook(blocker: Blocker) -> Blocker {
    Blocker {
        waiting_can_help: blocker.waiting_can_help
            && blocker.reason() != BlockerReason::NodeStillReady,
        ..blocker
    }
}

fn render_deletion(page: &mut Page, node: &str, answer: &DeleteNodeResponse, interrupted: bool) {
    if !answer.freed.is_empty() {
        page.line(&format!("freed {}", text::capped_list(&answer.freed, 10)));
    }
    page.line(&match answer.outcome() {
        NodeOutcome::Deleted => format!("node/{node} deleted"),
        NodeOutcome::AlreadyGone => format!("node/{node} does not exist"),
        _ if interrupted => format!("interrupted: node/{node} was not seen to go"),
        _ => format!(
            "node/{node} is not deleted, after {}",
            text::count(answer.attempts as usize, "attempt")
        ),
    });
    blockers::render(
        page,
        &answer.blockers,
        answer.blockers.len(),
        Some(Timestamp::now()),
    );
}

pub(crate) async fn orphans(args: OrphansArgs, session: &Session) -> anyhow::Result<Ending> {
    let cluster = find::cluster(&args.target, args.cluster.as_deref(), session).await?;
    let name = cluster.as_ref().map(ToString::to_string);
    let request = ListOrphanNodesRequest { cluster };
    let client = session.node_deletion().await?;
    let answer = client.list_orphan_nodes(request, DEADLINE).await?;
    session.show(&answer, |page, answer| {
        let rows = answer.nodes.iter().map(|it| {
            vec![
                it.name.clone(),
                it.ready.to_string(),
                it.machine.clone(),
                it.provider_id.clone(),
            ]
        });
        match answer.nodes.len() {
            0 if name.is_none() => {}
            0 => page.line("No Node has lost its Machine."),
            _ => page.table(&["NODE", "READY", "FORMER MACHINE", "PROVIDER ID"], rows),
        }
        render_isolated(page, &answer.isolated_pods, name.as_deref());
    })?;
    Ok(Ending::Done)
}

fn render_isolated(page: &mut Page, pods: &[IsolatedPod], cluster: Option<&str>) {
    let Some(first) = pods.first() else {
        return page.line("No surge has left a pod isolated.");
    };
    let row = |isolated: &IsolatedPod| {
        let pod = isolated.pod.clone().unwrap_or_default();
        let since = isolated.since.and_then(time::from_proto);
        vec![
            format!("{}/{}", pod.namespace, pod.name),
            isolated.node.clone(),
            since
                .map(|since| blockers::age(since, Timestamp::now()))
                .unwrap_or_default(),
        ]
    };
    page.gap();
    page.table(&["ISOLATED POD", "NODE", "AGE"], pods.iter().map(row));
    page.gap();
    let cluster = cluster
        .map(|name| format!(" --cluster {name}"))
        .unwrap_or_default();
    page.remedy(
        "",
        &format!(
            "Any drain of its Node carries on with such a pod. Unless somebody is running one now: \
         `kubectl offramp drain {}{cluster}`",
            first.node
        ),
    );
}
