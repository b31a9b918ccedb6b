//! One span for each wait on a budget, a pod, a replacement or a volume, so that a trace shows where the time went.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use offramp_kinds::reference;
use tracing::Span;

use crate::decide::{Decision, SurgeWait, Wait};

/// A span is exported only when it ends, so a drain that is stuck would not show in its trace. A long wait is
/// therefore cut into several spans.
const LONGEST_SPAN: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct WaitSpans(BTreeMap<(&'static str, String), (Span, Instant)>);

impl WaitSpans {
    pub(crate) fn update(&mut self, decision: &Decision) {
        let pods = decision.waits.iter().map(|(pod, wait)| match wait {
            Wait::Budget(budget) => ("wait for budget", budget.object.to_string()),
            Wait::Surge(SurgeWait::Replacement(_)) => {
                ("wait for replacement", reference(&**pod).to_string())
            }
            Wait::Surge(SurgeWait::Withdrawn { .. }) => {
                ("wait for proxies to drop", reference(&**pod).to_string())
            }
            _ => ("wait for pod", reference(&**pod).to_string()),
        });
        let volumes = decision
            .volumes
            .iter()
            .map(|held| ("wait for volume", held.volume.to_string()));
        let current: BTreeSet<_> = pods.chain(volumes).collect();
        self.0
            .retain(|wait, (_, began)| current.contains(wait) && began.elapsed() < LONGEST_SPAN);
        for wait in current {
            self.0.entry(wait).or_insert_with_key(|(what, object)| {
                // Jaeger's timeline shows only a span's name.
                let name = format!("{what} {}", object.split_once(' ').unwrap_or_default().1);
                let span = tracing::info_span!("wait", otel.name = name, offramp.object = object);
                (span, Instant::now())
            });
        }
    }
}
