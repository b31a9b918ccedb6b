//! Adding to a preview what shows only once the drain is under way: where the replacements would go, and what the
//! budgets would say by then.

use std::collections::HashMap;

use kube::Client;
use offramp::drain::v1::PreviewDrainResponse;
use offramp::{Blocker, ClusterRef, Failure, ObjectRef};
use offramp_clusters::{Rehearsal, Survey};
use offramp_forecast::{
    Departure, DrainStyle, Forecaster, Model, NodeId, Reporter, Request, Snapshot, Trouble,
    TroubleKind, unknowns,
};
use offramp_runtime::{Stop, off_the_runtime};

/// In one answer, shared among its Nodes.
const MAX_PREVIEWED_BLOCKERS: usize = 20_000;
const MAX_HARMS_NOTED: usize = 10;

/// One Node's preview, with its blockers not yet ranked.
pub(super) struct NodePreview {
    pub response: PreviewDrainResponse,
    pub style: DrainStyle,
}

/// Ranks each preview's blockers, and cuts them to the Node's share of the answer.
pub(super) fn ranked(previews: Vec<NodePreview>) -> Vec<PreviewDrainResponse> {
    let share = (MAX_PREVIEWED_BLOCKERS / previews.len().max(1)).max(1);
    let rank = |NodePreview { mut response, .. }| {
        (response.blockers, response.blocker_count) = offramp::rank_blockers(response.blockers);
        response.blockers.truncate(share);
        response
    };
    previews.into_iter().map(rank).collect()
}

/// Returns the finished previews, and the notes about all of them. If the forecast fails or reaches `stop`, a note
/// says so. With `rehearse_on`, the moves are first rehearsed there. `out_at_once` is as in the request.
pub(super) async fn finish(
    mut previews: Vec<NodePreview>,
    mut survey: Result<Survey, Failure>,
    cluster: Option<&ClusterRef>,
    rehearse_on: Option<&Client>,
    out_at_once: usize,
    stop: &Stop,
) -> Result<(Vec<PreviewDrainResponse>, Vec<String>), Failure> {
    let namespace = cluster.cloned().unwrap_or_default().namespace;
    let stop = stop.clone();
    let mut rehearsal = Rehearsal::default();
    if let Some(client) = rehearse_on {
        let mut probes;
        (probes, previews, survey) = off_the_runtime(move || {
            let modelled = survey
                .as_ref()
                .ok()
                .and_then(|it| model_of(&previews, &it.snapshot).ok());
            let probes = modelled.map(|(model, nodes)| model.probes(&nodes));
            Ok((probes.unwrap_or_default(), previews, survey))
        })
        .await?;
        // The previews have tried the cordon already.
        probes.retain(|it| it.request != Request::Cordon);
        if let Ok(Survey { snapshot, .. }) = &mut survey {
            rehearsal = Rehearsal::run(client, probes, stop.remaining() / 2, snapshot).await;
        }
    }
    off_the_runtime(move || {
        let notes = survey.and_then(|survey| {
            add_to(
                &mut previews,
                &survey.snapshot,
                &namespace,
                out_at_once,
                &stop,
            )
        });
        let unknown = |failure| {
            vec![format!(
                "Whether the replacements would find room is unknown: {failure}"
            )]
        };
        let notes = [
            notes.unwrap_or_else(unknown),
            rehearsal.notes,
            rehearsal.unchecked,
        ];
        Ok((ranked(previews), notes.concat()))
    })
    .await
}

fn model_of<'a>(
    previews: &[NodePreview],
    snapshot: &'a Snapshot,
) -> Result<(Model<'a>, Vec<NodeId>), Failure> {
    let styles: HashMap<&str, &DrainStyle> = previews
        .iter()
        .map(|it| (it.response.node.as_str(), &it.style))
        .collect();
    let style_of = |node: &str| styles.get(node).copied().cloned().unwrap_or_default();
    let model = Model::new(snapshot, style_of, &[])?;
    let nodes = model.nodes_named(previews.iter().map(|it| &it.response.node));
    Ok((model, nodes))
}

/// Adds the forecast to each preview, assuming that the Nodes are drained in the order of `previews`. Returns the
/// notes that concern all of them. Does no I/O.
fn add_to(
    previews: &mut [NodePreview],
    snapshot: &Snapshot,
    rule_namespace: &str,
    out_at_once: usize,
    stop: &Stop,
) -> Result<Vec<String>, Failure> {
    let (model, nodes) = model_of(previews, snapshot)?;
    let reporter = Reporter::new(&model, rule_namespace);

    let mut by_node = HashMap::<&str, Vec<Trouble>>::new();
    let is_stopped = || stop.remaining().is_zero();
    let mut forecaster = Forecaster::new(&model).until(&is_stopped);
    let troubles = match out_at_once {
        0 => forecaster.foresee(&nodes, Departure::InTurn)?,
        count => forecaster.foresee_in_groups(&nodes, count)?,
    };
    let harms = harms_beyond_the_plan(&model, &troubles, &reporter);
    for trouble in troubles {
        by_node
            .entry(model.node_name(trouble.node))
            .or_default()
            .push(trouble);
    }
    for NodePreview { response, .. } in previews {
        for trouble in by_node.remove(response.node.as_str()).unwrap_or_default() {
            add_trouble(response, model.pod_ref(trouble.pod), &trouble, &reporter);
        }
    }
    let unread = snapshot
        .unread
        .iter()
        .map(|what| format!("Not read: {what}"));
    Ok(unread
        .chain(harms)
        .chain(unknowns(&model, &nodes))
        .collect())
}

/// Adds one forecast trouble to its pod's plan or blockers. A lasting blocker that the pod already has is kept.
fn add_trouble(
    response: &mut PreviewDrainResponse,
    pod: ObjectRef,
    trouble: &Trouble,
    reporter: &Reporter,
) {
    let is_the_pod = |object: &Option<ObjectRef>| object.as_ref() == Some(&pod);
    let Some(planned) = response.pods.iter_mut().find(|it| is_the_pod(&it.pod)) else {
        return;
    };
    if let TroubleKind::Stranded(_) = trouble.kind {
        planned.why_no_room = reporter.message_with_doubt(trouble);
    }
    // The preview sees a terminating pod in the present state, and knows whether this drain would wait for it.
    let is_news = trouble.kind.holds_the_drain() && trouble.kind != TroubleKind::StuckTerminating;
    let is_lasting = |it: &Blocker| is_the_pod(&it.object) && !it.waiting_can_help;
    let is_known = response.blockers.iter().any(is_lasting) && !trouble.lacks_room;
    if !is_news || !reporter.blocks(trouble) || is_known {
        return;
    }
    // The pod's blockers so far say that waiting can help, or count on room for an extra pod. So they are replaced.
    response
        .blockers
        .retain(|blocker| !is_the_pod(&blocker.object));
    let finding = reporter.finding(trouble);
    let reason = finding.reason();
    let blocker = Blocker::lasting(reason, pod, reporter.message_with_doubt(trouble))
        .with_causes(finding.related)
        .with_remedy(finding.remedy);
    response.blockers.push(Blocker {
        owner: reporter.owner(trouble.pod),
        ..blocker
    });
}

/// For people: the pods on other Nodes that would be preempted, and the Jobs that would fail.
fn harms_beyond_the_plan(model: &Model, troubles: &[Trouble], reporter: &Reporter) -> Vec<String> {
    let is_harm =
        |it: &&Trouble| matches!(it.kind, TroubleKind::Preempted(_) | TroubleKind::FailsJob);
    let note = |it: &Trouble| {
        format!(
            "{}: {}",
            model.pod_ref(it.pod),
            reporter.message_with_doubt(it)
        )
    };
    troubles
        .iter()
        .filter(is_harm)
        .take(MAX_HARMS_NOTED)
        .map(note)
        .collect()
}
