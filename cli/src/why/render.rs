//! How removals look.

use jiff::Timestamp;
use offramp::{ObjectRef, text};
use offramp_kinds::records::{RemovalStatus, StepRecord, StoredRef};
use offramp_kinds::time;

use super::gather::Removal;
use crate::blockers::{self, age};
use crate::page::Page;

const REMOVALS_SHOWN: usize = 50;
const OBJECTS_SHOWN: usize = 5;

pub(super) fn overview(page: &mut Page, removals: &[Removal], now: Timestamp) {
    if removals.is_empty() {
        return page.line("No Machine is being removed.");
    }
    let shown = &removals[..removals.len().min(REMOVALS_SHOWN)];
    let row = |removal: &Removal| {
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
        vec![
            format!("{}/{}", removal.namespace, removal.machine),
            removal.step.clone(),
            age,
            blocker,
        ]
    };
    page.table_with(
        &["MACHINE", "STEP", "AGE", "BLOCKER"],
        &shown.iter().map(row).collect::<Vec<_>>(),
        |page, index| {
            if let Some(top) = shown
                .get(index)
                .and_then(|removal| removal.blockers.first())
            {
                page.hanging(
                    "  why:    ",
                    &format!("{}: {}", blockers::subjects(&[top]), top.message),
                );
                page.hanging("  remedy: ", &top.remedy);
            }
        },
    );
    if removals.len() > shown.len() {
        page.line(&format!(
            "and {} more; narrow it with -n, or use -o json",
            removals.len() - shown.len()
        ));
    }
}

pub(super) fn detail(page: &mut Page, removal: &Removal, now: Timestamp) {
    let Removal {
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
            Some(since) => format!("{step}; deleted {} ago", age(since, now)),
        },
    );
    if let Some(record) = &removal.record {
        page.hanging("Trace:   ", &record.trace_id);
        page.gap();
        timeline(page, record, now);
    }
    if !removal.blockers.is_empty() {
        page.gap();
        page.line("Blockers:");
        blockers::render(page, &removal.blockers, removal.blocker_count, Some(now));
    }
}

fn timeline(page: &mut Page, record: &RemovalStatus, now: Timestamp) {
    let row = |step: &StepRecord| {
        let took = time::elapsed(
            step.start_time.0,
            step.end_time.as_ref().map_or(now, |end| end.0),
        );
        let took = if took.as_secs() < 60 {
            format!("{:.1}s", took.as_secs_f64())
        } else {
            time::brief(took)
        };
        let outcome = step
            .outcome
            .map_or_else(|| "in progress".to_owned(), |outcome| outcome.to_string());
        vec![
            step.name.to_string(),
            step.start_time.0.strftime("%F %TZ").to_string(),
            took,
            outcome,
        ]
    };
    page.table_with(
        &["STEP", "STARTED", "TOOK", "OUTCOME"],
        &record.steps.iter().map(row).collect::<Vec<_>>(),
        |page, index| {
            if let Some(step) = record
                .steps
                .get(index)
                .filter(|step| !step.message.is_empty())
            {
                page.hanging("  ", &step.message);
            }
        },
    );
    let list = |objects: &[StoredRef]| {
        objects
            .iter()
            .map(|object| ObjectRef::from(object).to_string())
            .collect::<Vec<_>>()
    };
    let forced = record
        .forced
        .iter()
        .map(|forced| {
            let doubt = if forced.unconfirmed {
                ", not confirmed"
            } else {
                ""
            };
            format!(
                "{} ({}{doubt})",
                ObjectRef::from(&forced.pod),
                forced.method
            )
        })
        .collect();
    let surged = record
        .surged
        .iter()
        .map(|surged| match surged.why.as_str() {
            "" => format!("{} ({})", ObjectRef::from(&surged.pod), surged.outcome),
            why => format!(
                "{} ({}: {why})",
                ObjectRef::from(&surged.pod),
                surged.outcome
            ),
        });
    for (lead, objects) in [
        ("Surged:  ", surged.collect()),
        ("Forced:  ", forced),
        ("Left:    ", list(&record.left)),
        ("Freed:   ", list(&record.freed)),
        ("Ignored: ", record.ignored_settings.clone()),
    ] {
        if !objects.is_empty() {
            page.gap();
            page.hanging(lead, &text::capped_list(&objects, OBJECTS_SHOWN));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn stuck() -> Removal {
        let record: RemovalStatus = from_value(json!({
            "traceID": "4bf92f3577b34da6a3ce929d0e0e4736",
            "steps": [
                {"name": "OtherHooks", "startTime": "2026-01-01T00:00:00Z", "endTime": "2026-01-01T00:00:02.5Z", "outcome": "Done"},
                {"name": "Drain", "startTime": "2026-01-01T00:00:02.5Z"},
            ],
            "forced": [{"pod": {"kind": "Pod", "namespace": "shop", "name": "cart-1"}, "method": "BudgetOverridden"}],
            "blockers": [{
                "reason": "BudgetNeverAllows", "waitingCanHelp": false, "since": "2026-01-01T00:00:03Z",
                "object": {"kind": "Pod", "namespace": "shop", "name": "db-0"},
                "owner": {"kind": "StatefulSet", "namespace": "shop", "name": "db"},
                "message": "PodDisruptionBudget shop/db can never allow an eviction: it needs 1 healthy, and there are 1 in all",
                "remedy": "Add a replica to StatefulSet shop/db, or loosen the budget's spec.minAvailable or spec.maxUnavailable.",
            }],
        }))
        .unwrap();
        Removal {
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
        }
    }

    #[test]
    fn overview_and_detail_at_80_columns() {
        let (mut page, now) = (Page::new(Some(80)), "2026-01-01T03:12:00Z".parse().unwrap());
        overview(
            &mut page,
            &[
                stuck(),
                Removal {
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
