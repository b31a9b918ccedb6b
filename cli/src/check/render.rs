//! How the answer of `check` looks: the details first, and the table last, where a terminal leaves it in view.

use std::time::Duration;

use offramp::scale_planner::v1::Estimate;
use offramp::text;
use offramp_kinds::marks::{ACCEPT, pace::MAX_CONCURRENT_DRAINS};
use offramp_kinds::time;

use super::report::{ClusterReport, Finding, Outcome, Report};
use crate::page::Page;

const FINDINGS_SHOWN: usize = 50;
const NOTES_SHOWN: usize = 20;
const NODES_SHOWN: usize = 3;

pub(super) fn outcome(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Clean => "clean",
        Outcome::Hurts => "hurts",
        Outcome::Blocks => "blocks",
        Outcome::NotChecked => "not checked",
    }
}

pub(super) fn report(page: &mut Page, report: &Report) {
    // A note that every cluster with notes has is shown once, above the table.
    let checked: Vec<_> = report
        .clusters
        .iter()
        .filter(|it| !it.notes.is_empty())
        .collect();
    let mut shared_notes: Vec<&String> = checked
        .first()
        .into_iter()
        .flat_map(|it| &it.notes)
        .collect();
    shared_notes.retain(|note| checked.iter().all(|cluster| cluster.notes.contains(note)));
    for cluster in &report.clusters {
        details(page, cluster, &shared_notes);
    }
    page.gap();
    notes(page, "", &shared_notes);
    if report.clusters.iter().any(|it| it.hurts > 0) {
        page.line(&format!(
            "If a finding is meant to be so, annotate its workload with {ACCEPT}=CAUSE."
        ));
    }
    page.gap();
    let rows: Vec<_> = report.clusters.iter().map(row).collect();
    page.table(
        &[
            "CLUSTER",
            "NODES",
            "BLOCKED NODES",
            "BLOCKS",
            "HURTS",
            "RESULT",
        ],
        &rows,
    );
}

fn name(cluster: &ClusterReport) -> String {
    match (
        cluster.cluster.as_str(),
        cluster.machine_deployment.as_str(),
    ) {
        ("", _) => "this cluster".to_owned(),
        (name, "") if cluster.control_plane => format!("{name} (control plane)"),
        (name, "") => name.to_owned(),
        (name, deployment) => format!("{name} ({deployment})"),
    }
}

fn row(cluster: &ClusterReport) -> Vec<String> {
    let is_unknown = cluster.result == Outcome::NotChecked && cluster.node_count == 0;
    let counts = [
        cluster.node_count,
        cluster.blocked_node_count,
        cluster.blocks,
        cluster.hurts,
    ];
    let mut row = vec![name(cluster)];
    row.extend(counts.map(|count| {
        if is_unknown {
            "-".to_owned()
        } else {
            count.to_string()
        }
    }));
    row.push(outcome(cluster.result).to_owned());
    row
}

fn details(page: &mut Page, cluster: &ClusterReport, shared_notes: &[&String]) {
    let own_notes: Vec<_> = cluster
        .notes
        .iter()
        .filter(|note| !shared_notes.contains(note))
        .collect();
    if cluster.result == Outcome::Clean
        && cluster.accepted == 0
        && cluster.rollout.is_none()
        && own_notes.is_empty()
    {
        return;
    }
    page.gap();
    match &cluster.rollout {
        Some(rollout) => page.line(&format!(
            "{}: {}, maxSurge {}, maxUnavailable {}",
            name(cluster),
            text::count(rollout.replicas as usize, "replica"),
            rollout.max_surge,
            rollout.max_unavailable
        )),
        None => page.line(&format!("{}:", name(cluster))),
    }
    if let Some(found) = &cluster.estimate {
        estimate(page, found, cluster.blocks > 0);
    }
    for error in &cluster.errors {
        page.hanging("  Not checked: ", error);
    }
    for one in cluster.findings.iter().take(FINDINGS_SHOWN) {
        finding(page, one);
    }
    let count = cluster.blocks as usize + cluster.hurts as usize + cluster.accepted as usize;
    if count > FINDINGS_SHOWN {
        page.hanging(
            "  ",
            &format!("and {} more; see -o json", count - FINDINGS_SHOWN),
        );
    }
    notes(page, "  ", &own_notes);
}

fn estimate(page: &mut Page, estimate: &Estimate, is_blocked: bool) {
    let brief = |seconds: u32| time::brief(Duration::from_secs(seconds.into()));
    let unless = if is_blocked {
        " once nothing blocks it"
    } else {
        ""
    };
    let (whole, boot) = (brief(estimate.seconds), brief(estimate.boot_seconds));
    page.hanging(
        "  Estimate: ",
        &format!("about {whole}{unless}, as the present Machines took {boot} to boot"),
    );
    for higher in &estimate.higher_surges {
        let instances = text::count(higher.more_instances as usize, "more instance");
        page.hanging(
            &format!("    with maxSurge {}%: ", higher.percent),
            &format!(
                "about {}, and {instances} at the peak",
                brief(higher.seconds)
            ),
        );
    }
    if !estimate.higher_surges.is_empty() && !estimate.drains_are_limited {
        let limit = format!(
            "A higher maxSurge also drains more Nodes at once, unless offramp manages the Cluster \
             and {MAX_CONCURRENT_DRAINS} is set."
        );
        page.hanging("    ", &limit);
    }
}

fn notes(page: &mut Page, indent: &str, notes: &[&String]) {
    for note in notes.iter().take(NOTES_SHOWN) {
        page.remedy(&format!("{indent}Note: "), note);
    }
    if notes.len() > NOTES_SHOWN {
        let more = text::count(notes.len() - NOTES_SHOWN, "more note");
        page.hanging(indent, &format!("and {more}; see -o json"));
    }
}

fn finding(page: &mut Page, finding: &Finding) {
    if finding.accepted {
        return page.hanging(
            "  ACCEPTED ",
            &format!("{}: {}", finding.cause, finding.workload),
        );
    }
    let lead = format!("  {} ", outcome(finding.severity).to_uppercase());
    page.hanging(&lead, &format!("{}: {}", finding.cause, finding.workload));
    let shown = &finding.nodes[..finding.nodes.len().min(NODES_SHOWN)];
    let nodes = match (finding.node_count as usize).saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    };
    page.hanging("    on:     ", &nodes);
    page.hanging("    why:    ", &finding.message);
    if !finding.doubt.is_empty() {
        page.hanging("    doubt:  ", &finding.doubt);
    }
    page.remedy("    remedy: ", &finding.remedy);
    let surge = match (finding.surge_cures, finding.about_surge.as_str()) {
        (true, how) if finding.remedy.contains(how) => "cures it".to_owned(),
        (true, how) => format!("cures it: {how}"),
        (false, "") => "no cure".to_owned(),
        (false, why) => format!("no cure, because {}", offramp::text::escape_backticks(why)),
    };
    page.remedy("    surge:  ", &surge);
}
