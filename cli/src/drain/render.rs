//! How a preview and a drain's end look.

use std::time::Duration;

use jiff::Timestamp;
use offramp::drain::v1::{
    DrainResponse, DrainStage, PlannedPod, PodAction, PreviewDrainResponse, SurgePlan,
};
use offramp::text;
use offramp_kinds::time;

use crate::{blockers, page::Page, withdrawals};

const STRANDED_SHOWN: usize = 10;

pub(crate) fn would_block(preview: &PreviewDrainResponse) -> bool {
    preview
        .blockers
        .iter()
        .any(|blocker| !blocker.waiting_can_help)
}

/// The pods whose replacements would, or might, find no Node.
fn stranded(preview: &PreviewDrainResponse) -> impl Iterator<Item = &PlannedPod> {
    preview
        .pods
        .iter()
        .filter(|pod| !pod.why_no_room.is_empty())
}

pub(crate) fn previews(page: &mut Page, previews: &[PreviewDrainResponse], notes: &[String]) {
    let verdict = match previews {
        [only] => {
            one_preview(page, only);
            let outlook = if would_block(only) {
                "would block"
            } else {
                "would drain"
            };
            format!("node/{} {outlook}", only.node)
        }
        _ => {
            many_previews(page, previews);
            let blocked = previews
                .iter()
                .filter(|preview| would_block(preview))
                .count();
            format!(
                "{blocked} of {} would block",
                text::count(previews.len(), "Node")
            )
        }
    };
    page.gap();
    let stranded: Vec<_> = previews.iter().flat_map(stranded).collect();
    for planned in stranded.iter().take(STRANDED_SHOWN) {
        let pod = planned.pod.clone().unwrap_or_default();
        page.hanging("No room: ", &format!("{pod}: {}", planned.why_no_room));
    }
    let mut warnings = withdrawals::Warnings::default();
    for planned in previews.iter().flat_map(|it| &it.pods) {
        if let (Some(owner), Some(withdrawal)) = (&planned.owner, &planned.withdrawal)
            && warnings.is_due(withdrawal)
        {
            withdrawals::warn(page, owner, withdrawal);
        }
    }
    for note in notes {
        page.hanging("Note: ", note);
    }
    let caveat = match stranded.len() {
        0 => String::new(),
        pods if previews.iter().any(would_block) => {
            format!(", and there is no room for {}", text::count(pods, "pod"))
        }
        pods => format!(", but there is no room for {}", text::count(pods, "pod")),
    };
    page.line(&format!("{verdict}{caveat}. Nothing was changed."));
}

fn many_previews(page: &mut Page, previews: &[PreviewDrainResponse]) {
    let row = |preview: &PreviewDrainResponse| {
        let count = |action| {
            preview
                .pods
                .iter()
                .filter(|pod| pod.action() == action)
                .count()
        };
        let losses = preview
            .pods
            .iter()
            .filter(|pod| pod.lost_for_good || !pod.lost_volumes.is_empty())
            .count();
        let surging = preview
            .pods
            .iter()
            .filter(|pod| pod.surge() == SurgePlan::Surges)
            .count();
        let outlook = match preview.blockers.first() {
            Some(top) if !top.waiting_can_help => format!("blocks: {}", top.reason().label()),
            Some(top) => format!("waits: {}", top.reason().label()),
            None if stranded(preview).next().is_some() => {
                format!(
                    "drains, no room for {}",
                    text::count(stranded(preview).count(), "pod")
                )
            }
            None if surging > 0 => format!("drains, surging {}", text::count(surging, "pod")),
            None => "drains".to_owned(),
        };
        vec![
            preview.node.clone(),
            (count(PodAction::Evict) + count(PodAction::StopLast)).to_string(),
            count(PodAction::Skip).to_string(),
            losses.to_string(),
            outlook,
        ]
    };
    page.table(
        &["NODE", "EVICT", "SKIP", "LOSE DATA", "OUTLOOK"],
        previews.iter().map(row),
    );
    for preview in previews.iter().filter(|preview| would_block(preview)) {
        page.gap();
        page.line(&format!("node/{} would block:", preview.node));
        blockers::render(
            page,
            &preview.blockers,
            preview.blocker_count as usize,
            None,
        );
    }
}

fn one_preview(page: &mut Page, preview: &PreviewDrainResponse) {
    if preview.node_unreachable {
        page.line("The Node is unreachable: pods get 1s of grace, and volumes are not waited for.");
    }
    let row = |planned: &PlannedPod| {
        let pod = planned.pod.clone().unwrap_or_default();
        let (order, action) = match planned.action() {
            PodAction::Evict if planned.surge() == SurgePlan::Surges => {
                (planned.order.to_string(), "surge")
            }
            PodAction::Evict => (planned.order.to_string(), "evict"),
            PodAction::WaitForCompletion => (planned.order.to_string(), "wait"),
            PodAction::StopLast => ("last".to_owned(), "evict"),
            PodAction::Skip | PodAction::Unspecified => ("-".to_owned(), "skip"),
        };
        let lost_volumes = format!(
            "loses emptyDir {}",
            text::capped_list(&planned.lost_volumes, 3)
        );
        let no_surge = format!("cannot surge: {}", planned.why_no_surge);
        let withdrawal = planned
            .withdrawal
            .as_ref()
            .map(withdrawals::brief)
            .unwrap_or_default();
        let lost = match &planned.owner {
            Some(owner) if owner.kind == "Job" => "is lost: its Job fails",
            _ => "is not recreated",
        };
        let notes = [
            (!planned.why.is_empty(), planned.why.as_str()),
            (planned.lost_for_good, lost),
            (!planned.lost_volumes.is_empty(), &lost_volumes),
            (
                planned.surge() == SurgePlan::SurgesIfHeld,
                "surges if its budget holds it",
            ),
            (planned.surge() == SurgePlan::Cannot, &no_surge),
            (!withdrawal.is_empty(), &withdrawal),
        ];
        let notes: Vec<_> = notes
            .into_iter()
            .filter_map(|(applies, note)| applies.then_some(note))
            .collect();
        vec![
            order,
            action.to_owned(),
            format!("{}/{}", pod.namespace, pod.name),
            notes.join("; "),
        ]
    };
    if !preview.pods.is_empty() {
        page.table(
            &["ORDER", "ACTION", "POD", "NOTE"],
            preview.pods.iter().map(row),
        );
        page.gap();
    }
    blockers::render(
        page,
        &preview.blockers,
        preview.blocker_count as usize,
        None,
    );
}

pub(super) fn ending(
    page: &mut Page,
    answer: &DrainResponse,
    took: Duration,
    interrupted: bool,
    now: Timestamp,
) {
    let node = &answer.node;
    let took = time::brief(took);
    if answer.stage() == DrainStage::Drained && !answer.pods_left.is_empty() {
        let pods = text::capped_list(&answer.pods_left, 5);
        page.hanging(
            "left on the Node: ",
            &format!("{pods}. Such a pod has finished, keeps being put back, or has a budget that never lets it stop last."),
        );
    }
    let remains = match answer.stage() {
        DrainStage::Drained => return page.line(&format!("node/{node} drained in {took}")),
        DrainStage::Cordoned => return page.line(&format!("node/{node} cordoned")),
        DrainStage::Unspecified => "may be cordoned; its state could not be read".to_owned(),
        DrainStage::Evicting if is_refused(answer) => {
            "has not begun to drain, because a change to it is refused".to_owned()
        }
        DrainStage::Evicting => {
            format!(
                "is cordoned, with {} still to leave",
                text::count(answer.pods_remaining as usize, "pod")
            )
        }
        DrainStage::WaitingForVolumes => {
            "is cordoned and empty, with volumes still attached".to_owned()
        }
        DrainStage::WaitingForLoadBalancers => {
            "is cordoned and empty; load balancers may still use it".to_owned()
        }
    };
    page.gap();
    page.line(&format!(
        "{} after {took}: node/{node} {remains}.",
        if interrupted {
            "Interrupted"
        } else {
            "Stopped"
        }
    ));
    blockers::render(
        page,
        &answer.blockers,
        answer.blocker_count as usize,
        Some(now),
    );
}

/// Whether admission refuses the cordon.
pub(super) fn is_refused(answer: &DrainResponse) -> bool {
    let mut blockers = answer.blockers.iter();
    blockers.any(|it| it.reason() == offramp::BlockerReason::PatchRefused)
}

/// `nodes` are all that the command has cordoned, drained or not.
pub(super) fn undo_hint(page: &mut Page, nodes: &[String], is_in_workload_cluster: bool) {
    let place = if is_in_workload_cluster {
        ", in the workload cluster"
    } else {
        ""
    };
    page.line(&format!(
        "Run the command again to go on. To undo the cordon{place}:"
    ));
    page.unwrapped(&format!("  kubectl uncordon {}", nodes.join(" ")));
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn preview(node: &str) -> PreviewDrainResponse {
        let pod = |name| json!({"kind": "Pod", "namespace": "shop", "name": name});
        let held = |name| {
            json!({
                "reason": "BLOCKER_REASON_MULTIPLE_BUDGETS", "object": pod(name), "since": "2026-01-01T00:00:00Z",
                "owner": {"kind": "Deployment", "namespace": "shop", "name": "web"},
                "message": "the budgets web, web-legacy all select the pod, and Kubernetes then refuses every eviction\u{1b}[31m",
                "remedy": "Change spec.selector of the PodDisruptionBudgets so that only one selects the pod.",
            })
        };
        from_value(json!({"node": node, "blockers": [held("web-1"), held("web-2")], "blockerCount": 5, "pods": [
            {"pod": pod("web-1"), "action": "POD_ACTION_EVICT", "lostVolumes": ["cache"]},
            {"pod": pod("debug"), "action": "POD_ACTION_EVICT", "lostForGood": true},
            {"pod": pod("agent-x"), "action": "POD_ACTION_EVICT", "order": 10, "why": "MachineDrainRule storage-last"},
            {"pod": pod("cni-y"), "action": "POD_ACTION_SKIP", "why": "DaemonSet pod"},
        ]}))
        .unwrap()
    }

    fn at_80_columns(render: impl FnOnce(&mut Page)) -> String {
        let mut page = Page::new(Some(80));
        render(&mut page);
        let text = page.into_text();
        assert!(text.lines().all(|line| line.len() <= 80), "{text}");
        text
    }

    #[test]
    fn preview_of_one_node() {
        insta::assert_snapshot!(at_80_columns(|page| previews(
            page,
            &[preview("worker-1")],
            &[]
        )));
    }

    #[test]
    fn preview_of_many_nodes() {
        let clear = PreviewDrainResponse {
            blockers: Vec::new(),
            blocker_count: 0,
            ..preview("worker-2")
        };
        insta::assert_snapshot!(at_80_columns(|page| previews(
            page,
            &[preview("worker-1"), clear],
            &[]
        )));
    }

    #[test]
    fn interrupted_drain() {
        let PreviewDrainResponse { node, blockers, .. } = preview("worker-1");
        let answer = DrainResponse {
            node,
            blockers,
            blocker_count: 2,
            pods_remaining: 2,
            stage: DrainStage::Evicting.into(),
            ..Default::default()
        };
        let now = "2026-01-01T00:01:30Z".parse().unwrap();
        let text = at_80_columns(|page| {
            ending(page, &answer, Duration::from_secs(90), true, now);
            undo_hint(page, &["worker-1".to_owned()], false);
        });
        insta::assert_snapshot!(text);
    }
}
