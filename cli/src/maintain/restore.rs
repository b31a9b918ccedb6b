//! `restore`: gives Nodes back, whichever maintenance has them.

use offramp::drain::v1::{NodeState, RestoreNodesRequest, RestoreNodesResponse};
use offramp_drive::RESTORE_DEADLINE;
use offramp_kinds::marks::maintenance;

use super::args::selection;
use crate::page::Page;
use crate::session::Session;
use crate::target::{Target, find};
use crate::{Ending, blockers};

/// Give back Nodes that are out for maintenance, and undo only what offramp did to them
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  kubectl offramp restore worker-1\n  kubectl offramp restore -l pool=general"
)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub(crate) struct Args {
    /// NAME, node/NAME or machine/NAME
    #[arg(value_name = "NODE", group = "which")]
    nodes: Vec<String>,
    /// The Nodes that match this label selector
    #[arg(short = 'l', long, group = "which")]
    selector: Option<String>,
    /// End this run of maintain: give all its Nodes back, and forget which were done
    #[arg(long, group = "which")]
    name: Option<String>,
    /// Reach the Nodes through this Cluster's kubeconfig Secret
    #[arg(long, value_name = "NS/NAME")]
    cluster: Option<String>,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let targets = Target::nodes(&args.nodes, session)?;
    let (cluster, nodes) = find::nodes(&targets, args.cluster.as_deref(), session).await?;
    let selection = match &args.name {
        Some(name) => maintenance::check_request_name(name).map(|()| None)?,
        None => Some(selection(&nodes, args.selector.as_deref())?),
    };
    let request = RestoreNodesRequest {
        cluster,
        selection,
        request: args.name.unwrap_or_default(),
    };
    let answer = session
        .drain_clients()
        .await?
        .work
        .restore_nodes(request, RESTORE_DEADLINE)
        .await?;
    session.show(&answer, render)?;
    let stays_out = answer
        .unfinished_requests
        .iter()
        .any(|it| it == maintenance::REMOVAL_REQUEST);
    Ok(Ending::blocked_if(stays_out || !answer.blockers.is_empty()))
}

fn render(page: &mut Page, answer: &RestoreNodesResponse) {
    for node in &answer.released {
        page.line(&format!("node/{} {}", node.name, describe(node)));
    }
    if answer.released.is_empty() && answer.blockers.is_empty() && answer.ended_requests.is_empty()
    {
        page.line("No such Node is out for maintenance.");
    }
    for name in &answer.ended_requests {
        let unless = if name.contains('/') && name != maintenance::REMOVAL_REQUEST {
            " If that NodeMaintenance still exists, it begins again."
        } else {
            ""
        };
        page.line(&format!("{name} has no mark left on any Node.{unless}"));
    }
    for name in &answer.unfinished_requests {
        if name == maintenance::REMOVAL_REQUEST {
            page.hanging("", "A Node whose Machine is leaving stays as it is. To get back one that a rollout has drained ahead, \
                hold its Machine or pause the rollout.");
            continue;
        }
        let next = match name.contains('/') {
            true => "To end it, delete that NodeMaintenance.",
            false => {
                "If it has stopped, run the same command again, or end it with restore --name."
            }
        };
        page.line(&format!(
            "{name} goes on, and takes no Node out twice. {next}"
        ));
    }
    blockers::render(page, &answer.blockers, answer.blocker_count as usize, None);
}

fn describe(node: &NodeState) -> String {
    match node.holds.iter().find(|(_, hold)| hold.stage().is_out()) {
        Some((other, _)) => format!("stays out for {other}"),
        None if node.leaving => "stays cordoned, because it is being removed".to_owned(),
        None if node.cordoned => {
            "is released, and keeps a cordon that is not known to be offramp's".to_owned()
        }
        None => "restored".to_owned(),
    }
}
