//! Adding to a preview what shows only once the drain is under way: where the replacements would go, and what the
//! budgets would say by then.

use std::collections::HashMap;

use offramp::drain::v1::PreviewDrainResponse;
use offramp::{Blocker, BlockerReason, Failure, ObjectRef};
use offramp_forecast::{
    DrainStyle, Forecaster, Model, Pace, Reporter, Snapshot, Trouble, TroubleKind, unknowns,
};

/// One Node's preview, with its blockers not yet ranked.
pub(crate) struct NodePreview {
    pub response: PreviewDrainResponse,
    pub style: DrainStyle,
}

impl NodePreview {
    pub(crate) fn into_response(self) -> PreviewDrainResponse {
        let (blockers, blocker_count) = offramp::rank_blockers(self.response.blockers);
        PreviewDrainResponse {
            blockers,
            blocker_count,
            ..self.response
        }
    }
}

/// Adds the forecast to each preview, assuming that the Nodes are drained in the order of `previews`. Returns the
/// notes that concern all of them. Does no I/O.
pub(crate) fn add_to(
    previews: &mut [NodePreview],
    snapshot: &Snapshot,
    rule_namespace: &str,
) -> Result<Vec<String>, Failure> {
    let styles: HashMap<&str, &DrainStyle> = previews
        .iter()
        .map(|it| (it.response.node.as_str(), &it.style))
        .collect();
    let style_of = |node: &str| styles.get(node).copied().cloned().unwrap_or_default();
    let model = Model::new(snapshot, style_of, &[])?;
    let nodes: Vec<_> = previews
        .iter()
        .filter_map(|it| model.node_named(&it.response.node))
        .collect();
    let reporter = Reporter::new(&model, rule_namespace);

    let mut by_node = HashMap::<&str, Vec<Trouble>>::new();
    for trouble in Forecaster::new(&model).foresee(&nodes, Pace::InTurn)? {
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
    Ok(unread.chain(unknowns(&model, &nodes)).collect())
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
    let reason = match trouble.kind {
        TroubleKind::Stranded(_) => {
            planned.why_no_room = reporter.message(trouble);
            return;
        }
        TroubleKind::HeldForRoom { .. } => BlockerReason::ReplacementUnschedulable,
        TroubleKind::HeldByBrokenPod { .. } | TroubleKind::HeldByMissingPods(_) => {
            BlockerReason::BudgetHeldByUnhealthyPods
        }
        TroubleKind::NeverAllowed(_) => BlockerReason::BudgetNeverAllows,
        TroubleKind::NeverCompletes | TroubleKind::CompletedAndStays => {
            BlockerReason::WaitingForCompletion
        }
        TroubleKind::WebhookDown(_) | TroubleKind::WebhookBroken(_) => {
            BlockerReason::EvictionRefused
        }
        // The preview sees these in the present state, and knows more about them.
        TroubleKind::SeveralBudgets
        | TroubleKind::BudgetNotProcessed(_)
        | TroubleKind::StuckTerminating
        | TroubleKind::HeldByOperator(_) => return,
        // These do not hold a drain.
        TroubleKind::WaitsForNewNode(_)
        | TroubleKind::Outage
        | TroubleKind::Lost
        | TroubleKind::LosesLocalData
        | TroubleKind::RestartsJob => return,
    };
    if response
        .blockers
        .iter()
        .any(|it| is_the_pod(&it.object) && !it.waiting_can_help)
    {
        return;
    }
    // The pod's blockers so far say that waiting can help. The forecast shows that it cannot, so they are replaced.
    response
        .blockers
        .retain(|blocker| !is_the_pod(&blocker.object));
    let finding = reporter.finding(trouble);
    let message = match finding.doubt.as_str() {
        "" => finding.message,
        doubt => format!("{}. {doubt}", finding.message),
    };
    let blocker = Blocker::lasting(reason, pod, message)
        .with_causes(finding.related)
        .with_remedy(finding.remedy);
    response.blockers.push(Blocker {
        owner: planned.owner.clone(),
        ..blocker
    });
}
