//! `maintain --dry-run`: the order of the Nodes, and the forecast for each group that would be out together.

use offramp::client::DrainClient;
use offramp::drain::v1::{HoldStage, NodeState, PreviewDrainsRequest, PreviewDrainsResponse};
use offramp::text;
use offramp_decide::maintenance::{Spec, is_out_anyway, order_of_turns, slots};
use serde_json::json;

use super::command;
use crate::session::Session;
use crate::{Ending, drain};

pub(super) async fn run(
    client: &DrainClient,
    mut nodes: Vec<NodeState>,
    spec: &Spec,
    command: &[String],
    session: &Session,
) -> anyhow::Result<Ending> {
    let is_missed = |it: &&NodeState| {
        it.control_plane && (!it.ready || (it.tainted && !it.stage_of(&spec.name).is_out()))
    };
    let missed = Vec::from_iter(nodes.iter().filter(is_missed).map(|it| it.name.clone()));
    nodes.retain(|it| it.selected);
    if let Some(missing) = spec
        .selection
        .names
        .iter()
        .find(|name| nodes.iter().all(|it| it.name != **name))
    {
        anyhow::bail!("Node {missing} does not exist");
    }
    anyhow::ensure!(!nodes.is_empty(), "no Node matches");
    let (total, slots) = (nodes.len(), slots(spec.limit, nodes.len()));
    let is_unavailable =
        |it: &NodeState| !it.ready || (it.cordoned && !it.stage_of(&spec.name).is_out());
    let unavailable = Vec::from_iter(
        nodes
            .iter()
            .filter(|it| is_unavailable(it))
            .map(|it| it.name.clone()),
    );
    let is_done = |it: &NodeState| {
        it.holds
            .get(&spec.name)
            .is_some_and(|it| it.stage() >= HoldStage::Settling && spec.is_same_task(it))
    };
    nodes.retain(|it| !is_done(it));
    let now = jiff::Timestamp::now();
    nodes.sort_by(|a, b| {
        (!is_out_anyway(a, now), order_of_turns(a))
            .cmp(&(!is_out_anyway(b, now), order_of_turns(b)))
    });

    let mut answer = PreviewDrainsResponse::default();
    if !nodes.is_empty() {
        let request = PreviewDrainsRequest {
            cluster: spec.cluster.clone(),
            nodes: nodes.iter().map(|it| it.name.clone()).collect(),
            options: Some(spec.options.clone()),
            out_at_once: slots
                .saturating_sub(unavailable.len())
                .clamp(1, total)
                .try_into()?,
            ..PreviewDrainsRequest::default()
        };
        answer = drain::select(client, request).await?;
    }
    let PreviewDrainsResponse {
        previews,
        mut notes,
    } = answer;
    let has_no_slot = unavailable.len() >= slots && !nodes.iter().all(is_unavailable);
    if !unavailable.is_empty() {
        let effect = if has_no_slot {
            "use up the limit, so the others would wait"
        } else {
            "count against the limit"
        };
        notes.push(format!(
            "Cordoned or not Ready: {}. Such Nodes go first, unless they have only just failed. \
             While they stay so, they {effect}.",
            text::capped_list(&unavailable, 5)
        ));
    }
    let is_held_up =
        |node: &NodeState| node.control_plane && missed.iter().any(|it| *it != node.name);
    let control_plane_waits = nodes.iter().any(is_held_up);
    let would_wait = has_no_slot || control_plane_waits;
    if control_plane_waits {
        notes.push(format!(
            "The control plane would wait for {}, which is not Ready or is out.",
            text::capped_list(&missed, 5)
        ));
    }
    let done = total - nodes.len();
    let data = json!({"name": spec.name, "maxUnavailable": slots, "done": done, "nodes": previews, "notes": notes});
    session.show(&data, |page, _| {
        let count = text::count(nodes.len(), "Node");
        page.line(&format!(
            "{} would take out {count} of {total}, at most {slots} at a time, in this order.",
            spec.name
        ));
        if let Some(first) = nodes.first().filter(|_| !command.is_empty()) {
            let words = command::quoted(&command::for_node(command, &first.name));
            page.unwrapped(&format!("For the first it would run: {words}"));
        }
        page.gap();
        drain::render_previews(page, &previews, &notes);
        if would_wait {
            page.line("But the run would not get through, as the notes say.");
        }
    })?;
    Ok(Ending::blocked_if(
        would_wait || previews.iter().any(drain::would_block),
    ))
}
