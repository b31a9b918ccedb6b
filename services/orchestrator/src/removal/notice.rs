//! offramp's condition on a Machine. Under a hook Cluster API's own conditions name no pods, and some people may
//! read only the Machine.
//!
//! Each write starts a pass of Cluster API and can conflict with that pass's own, so there are as few as possible.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use offramp_kinds::capi::Machine;
use offramp_kinds::records::{RemovalStatus, condition};
use offramp_kinds::{api::ignore_stale, deletion_time, marks, time};
use serde_json::json;

use crate::{bounded, shard::Shard};

/// A removal that needs nobody and is over sooner shows no condition.
const WORTH_SHOWING_AFTER: Duration = Duration::from_secs(10);
/// How long the cache gets to show a write before it is sent again.
const REWRITE_AFTER: Duration = Duration::from_secs(15);

/// The condition's reason and message. None is no condition.
type Text = Option<(String, String)>;

#[derive(Default)]
pub(super) struct Notice {
    last_sent: Option<(Text, Timestamp)>,
}

impl Notice {
    pub(super) async fn update(
        &mut self,
        shard: &Shard,
        machine: &Machine,
        status: &RemovalStatus,
    ) {
        let now = Timestamp::now();
        let Some(text) = self.next_write(machine, status, now) else {
            return;
        };
        let since = Time(status.steps.first().map_or(now, |step| step.start_time.0));
        let condition = text.map(|(reason, message)| {
            json!({
                "type": marks::CONDITION, "status": "True", "reason": reason, "message": message,
                "lastTransitionTime": since,
            })
        });
        let (params, patch) = marks::condition_patch(machine, condition);
        let machines = shard.api::<Machine>(&machine.cluster().namespace);
        if let Err(error) =
            ignore_stale(bounded(machines.patch_status(&machine.name_any(), &params, &patch)).await)
        {
            tracing::warn!(%error, "cannot update the Machine's condition");
        }
    }

    fn next_write(
        &mut self,
        machine: &Machine,
        status: &RemovalStatus,
        now: Timestamp,
    ) -> Option<Text> {
        let cached: Text = machine
            .condition(marks::CONDITION)
            .map(|it| (it.reason.clone(), it.message.clone()));
        let started = status
            .steps
            .first()
            .map(|step| step.start_time.0)
            .or(deletion_time(machine));
        let is_worth_showing = cached.is_some()
            || self.last_sent.is_some()
            || status
                .blockers
                .iter()
                .any(|blocker| !blocker.waiting_can_help)
            || started.is_some_and(|started| time::elapsed(started, now) >= WORTH_SHOWING_AFTER);
        let wanted = (is_worth_showing && marks::has_hook(machine) && !status.is_finished())
            .then(|| (format!("{:?}", status.step), condition::write(status)));
        // A finished removal gets no later chance to repeat a write that failed.
        let may_yet_show =
            |sent_at| !status.is_finished() && time::elapsed(sent_at, now) < REWRITE_AFTER;
        let is_current = match &self.last_sent {
            Some((sent, at)) => *sent == wanted && (cached == wanted || may_yet_show(*at)),
            None => cached == wanted,
        };
        (!is_current).then(|| self.last_sent.insert((wanted, now)).0.clone())
    }
}

#[cfg(test)]
mod tests {
    use offramp_kinds::records::{Step, StoredBlocker};

    use super::*;

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(seconds).unwrap()
    }

    fn draining(waiting_can_help: bool) -> (Machine, RemovalStatus) {
        let blockers = vec![StoredBlocker {
            waiting_can_help,
            ..StoredBlocker::default()
        }];
        let mut status = RemovalStatus {
            blockers,
            ..RemovalStatus::default()
        };
        status.begin(Step::Drain, at(0));
        (
            serde_json::from_value(json!({"metadata": {"annotations": {marks::HOOK: ""}}}))
                .unwrap(),
            status,
        )
    }

    #[test]
    fn a_short_wait_is_not_shown_and_a_call_for_action_is_shown_at_once() {
        for (waiting_can_help, seconds, shown) in
            [(true, 9, false), (true, 10, true), (false, 0, true)]
        {
            let (machine, status) = draining(waiting_can_help);
            assert_eq!(
                Notice::default()
                    .next_write(&machine, &status, at(seconds))
                    .is_some(),
                shown,
                "{seconds}"
            );
        }
    }

    #[test]
    fn a_cache_that_lags_causes_no_second_write_and_leaves_no_condition_behind() {
        let ((machine, status), mut notice) = (draining(false), Notice::default());
        let writes =
            (0..20).filter(|seconds| notice.next_write(&machine, &status, at(*seconds)).is_some());
        assert_eq!(writes.collect::<Vec<_>>(), [0, 15]);

        let unhooked = Machine::default();
        assert_eq!(notice.next_write(&unhooked, &status, at(20)), Some(None));
        assert_eq!(notice.next_write(&unhooked, &status, at(99)), None);
    }
}
