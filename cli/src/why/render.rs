//! How removals look.

use jiff::Timestamp;
use offramp::{Blocker, text};
use offramp_kinds::{marks::Mode, records::OverallOutcome};

use super::story;
use crate::blockers::{self, age};
use crate::page::Page;
use crate::removals::RemovalView;

const REMOVALS_SHOWN: usize = 50;
const AHEAD_SHOWN: usize = 10;

pub(super) fn overview(page: &mut Page, removals: &[RemovalView], now: Timestamp) {
    if removals.is_empty() {
        return page.line("No Machine is being removed.");
    }
    let shown = &removals[..removals.len().min(REMOVALS_SHOWN)];
    let row = |removal: &RemovalView| {
        let top = removal
            .blockers
            .first()
            .map_or_else(|| "-".to_owned(), |top| top.reason().label());
        let blocker = if removal.blocker_count > 1 {
            format!("{top} +{}", removal.blocker_count - 1)
        } else {
            top
        };
        let age = removal
            .since
            .map(|since| age(since, now))
            .unwrap_or_default();
        vec![removal.name(), removal.step.clone(), age, blocker]
    };
    let header = ["MACHINE", "STEP", "AGE", "BLOCKER"];
    page.table_with(&header, shown, row, |page, removal| {
        if let Some(top) = removal.blockers.first() {
            page.hanging("  why:    ", &blockers::why(top));
            page.remedy("  remedy: ", &top.remedy);
        }
    });
    page.more_rows(removals.len() - shown.len());
}

/// `blockers` hold no removal yet.
pub(super) fn ahead(page: &mut Page, blockers: &[Blocker]) {
    if blockers.is_empty() {
        return;
    }
    page.gap();
    page.line("Would hold a removal:");
    // Each has a remedy of its own, so none is grouped with another.
    for blocker in blockers.iter().take(AHEAD_SHOWN) {
        blockers::render(page, std::slice::from_ref(blocker), 1, None);
    }
    page.more_rows(blockers.len().saturating_sub(AHEAD_SHOWN));
}

pub(super) fn fact_ahead(blocker: &Blocker) -> (String, String) {
    (blockers::subjects(&[blocker]), blocker.message.clone())
}

pub(super) fn detail(page: &mut Page, removal: &RemovalView, now: Timestamp) {
    let RemovalView {
        namespace,
        cluster,
        machine,
        node,
        step,
        ..
    } = removal;
    let by = if removal.managed {
        "managed by offramp"
    } else {
        "not managed by offramp"
    };
    page.hanging(
        "Machine: ",
        &format!("{namespace}/{machine}, of Cluster {cluster}, {by}"),
    );
    page.hanging("Node:    ", if node.is_empty() { "none" } else { node });
    page.hanging(
        "State:   ",
        &match removal.since {
            None => "not being deleted".to_owned(),
            Some(_) if removal.record.as_ref().is_some_and(|it| it.ahead) => {
                format!("{step}; not deleted yet")
            }
            Some(since) => format!("{step}; deleted {} ago", age(since, now)),
        },
    );
    if let Some(record) = &removal.record {
        if record.is_finished() {
            let mode = if removal.managed {
                Mode::Manage
            } else {
                Mode::Observe
            };
            page.hanging(
                "Outcome: ",
                &OverallOutcome::join(&record.overall_outcome(mode)),
            );
        }
        page.hanging("Trace:   ", &record.trace_id);
        story::render(page, record, now);
    }
    if !removal.blockers.is_empty() {
        page.gap();
        page.line("Blockers:");
        blockers::render(page, &removal.blockers, removal.blocker_count, Some(now));
    }
}

/// The removal's name and one line about it, for `--watch` in a pipe.
pub(super) fn fact(removal: &RemovalView) -> (String, String) {
    let mut line = removal.step.clone();
    if let Some(top) = removal.blockers.first() {
        line += &format!("; {}: {}", top.reason().label(), top.message);
    }
    if removal.blocker_count > 1 {
        line += &format!("; {} in all", text::count(removal.blocker_count, "blocker"));
    }
    let forced = removal.record.as_ref().map_or(0, |record| {
        record.forced.len() + record.unlisted.forced as usize
    });
    if forced > 0 {
        line += &format!("; {} forced", text::count(forced, "pod"));
    }
    (removal.name(), line)
}

#[cfg(test)]
mod tests {
    use offramp_kinds::records::RemovalStatus;
    use serde_json::{from_value, json};

    use super::*;

    fn stuck() -> RemovalView {
        let record: RemovalStatus = from_value(json!({
            "traceID": "4bf92f3577b34da6a3ce929d0e0e4736",
            "steps": [
                {"name": "OtherHooks", "startTime": "2026-01-01T00:00:00Z",
                 "endTime": "2026-01-01T00:00:02.5Z", "outcome": "Done"},
                {"name": "Drain", "startTime": "2026-01-01T00:00:02.5Z"},
            ],
            "waits": [
                {"reason": "Queued", "subject": {"kind": "Machine", "namespace": "fleet", "name": "prod-md-0-x7k2p"},
                 "startTime": "2026-01-01T00:00:00Z", "seconds": 2},
                {"reason": "BudgetNeverAllows", "subject": {"kind": "PodDisruptionBudget", "namespace": "shop", "name": "db"},
                 "startTime": "2026-01-01T00:00:03Z", "since": "2026-01-01T00:00:03Z"},
            ],
            "requests": [{"annotation": "offramp.dev/override-pdbs-after", "value": "4h", "time": "2026-01-01T03:00:00Z"}],
            "plan": [{"pod": {"kind": "Pod", "namespace": "shop", "name": "debug"}, "action": "Evict", "lostForGood": true}],
            "forced": [{"pod": {"kind": "Pod", "namespace": "shop", "name": "cart-1"}, "method": "BudgetOverridden"}],
            "blockers": [{
                "reason": "BudgetNeverAllows", "waitingCanHelp": false, "since": "2026-01-01T00:00:03Z",
                "object": {"kind": "Pod", "namespace": "shop", "name": "db-0"},
                "owner": {"kind": "StatefulSet", "namespace": "shop", "name": "db"},
                "message": "PodDisruptionBudget shop/db can never allow an eviction: it needs 1 healthy, and there are 1 in all",
                "remedy":
                    "Add a replica to StatefulSet shop/db, or loosen the budget's spec.minAvailable or spec.maxUnavailable.",
            }],
        }))
        .unwrap();
        RemovalView {
            namespace: "fleet".into(),
            cluster: "prod".into(),
            machine: "prod-md-0-x7k2p".into(),
            node: "ip-10-0-1-7".into(),
            managed: true,
            step: "Drain".into(),
            since: "2026-01-01T00:00:00Z".parse().ok(),
            blockers: record.blockers.iter().map(Into::into).collect(),
            blocker_count: 3,
            record: Some(record),
            ..RemovalView::default()
        }
    }

    #[test]
    fn overview_and_detail_at_80_columns() {
        let (mut page, now) = (Page::new(Some(80)), "2026-01-01T03:12:00Z".parse().unwrap());
        overview(
            &mut page,
            &[
                stuck(),
                RemovalView {
                    machine: "prod-md-0-b9q4z".into(),
                    blockers: Vec::new(),
                    blocker_count: 0,
                    ..stuck()
                },
            ],
            now,
        );
        page.gap();
        detail(&mut page, &stuck(), now);
        insta::assert_snapshot!(page.into_text());
    }
}
