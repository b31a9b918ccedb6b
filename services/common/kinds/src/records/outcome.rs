//! How a removal or a maintenance went, in a word or a few.
//!
//! It follows from the rest of the status, so a record of any release has one.

use super::{
    Loss, MaintenancePhase, MaintenanceStatus, Outcome, OverallOutcome, PlannedPod, Reason,
    RemovalStatus, Step, StepRecord,
};
use crate::marks::Mode;

impl OverallOutcome {
    /// `Forced, Lost`.
    pub fn join(outcomes: &[Self]) -> String {
        Vec::from_iter(outcomes.iter().map(|it| it.name())).join(", ")
    }
}

impl RemovalStatus {
    /// Until the removal is finished, this is what has happened so far, and may be empty.
    pub fn overall_outcome(&self, mode: Mode) -> Vec<OverallOutcome> {
        if mode == Mode::Observe {
            return vec![OverallOutcome::Observed];
        }
        let mut outcomes = Vec::from_iter(self.steps.iter().filter_map(of_step));
        if !self.forced.is_empty() {
            outcomes.push(OverallOutcome::Forced);
        }
        if self.have_losses_happened() {
            outcomes.extend(self.all_losses().iter().map(of_loss));
        }
        sorted_or_clean(outcomes, self.is_finished())
    }

    /// Until then they are only foreseen. A drain that was skipped or left to Cluster API has lost nothing while the
    /// instance runs, but one that was taken back may have.
    pub fn have_losses_happened(&self) -> bool {
        let is_done = |step| self.outcome(step) == Some(Outcome::Done);
        [Step::DrainAhead, Step::Drain, Step::InstanceDeletion]
            .into_iter()
            .any(is_done)
            || self.instance_gone_time.is_some()
            || (self.ahead && self.outcome(Step::DrainAhead).is_some())
    }

    /// The pods that nothing recreates come first. A record of an earlier release has its losses only in its plan.
    pub fn all_losses(&self) -> Vec<Loss> {
        let mut losses = self.losses.clone();
        if self.unlisted.losses == 0 {
            let is_new = |loss: &Loss| self.losses.iter().all(|known| known.pod != loss.pod);
            losses.extend(self.plan.iter().filter_map(PlannedPod::loss).filter(is_new));
        }
        losses.sort_by_key(|loss| !loss.lost_for_good);
        losses
    }
}

impl MaintenanceStatus {
    /// Until the maintenance is over, this is what has happened so far, and may be empty.
    pub fn overall_outcome(&self) -> Vec<OverallOutcome> {
        let happened = [
            (!self.forced.is_empty(), OverallOutcome::Forced),
            (self.skipped > 0, OverallOutcome::Skipped),
            (
                self.phase == MaintenancePhase::Released,
                OverallOutcome::Released,
            ),
        ];
        let happened = happened.into_iter().filter(|(has, _)| *has).map(|it| it.1);
        let outcomes = happened.chain(self.losses.iter().map(of_loss)).collect();
        sorted_or_clean(outcomes, self.phase.is_final())
    }
}

fn of_step(step: &StepRecord) -> Option<OverallOutcome> {
    use Reason::*;
    let is_drain = matches!(step.name, Step::Drain | Step::VolumeWait);
    Some(match (step.outcome?, Reason::from_name(&step.reason)) {
        // Whoever took the hook off, as `fall-back` does, Cluster API did the drain.
        (Outcome::FellBack, _) | (_, Some(NotHeld | ClusterApiMovedOn)) => OverallOutcome::FellBack,
        (_, Some(Released | Moved | OtherShard | Undecodable)) => OverallOutcome::Released,
        (_, Some(TakenBack)) => OverallOutcome::TakenBack,
        (_, Some(VolumesKept))
        | (Outcome::Skipped, Some(NoProof | InstanceAlive | AnotherNode | NodeLeftBehind)) => {
            OverallOutcome::LeftBehind
        }
        // What a drain ahead leaves is drained after the deletion.
        (Outcome::TimedOut, _) if step.name != Step::DrainAhead => OverallOutcome::TimedOut,
        (Outcome::Skipped, Some(_)) if is_drain => OverallOutcome::Skipped,
        _ => return None,
    })
}

/// Most Nodes have a pod with a scratch emptyDir, which must not hide the removals that lost a pod.
fn of_loss(loss: &Loss) -> OverallOutcome {
    match loss.lost_for_good || loss.with_instance {
        true => OverallOutcome::Lost,
        false => OverallOutcome::LostEmptyDir,
    }
}

fn sorted_or_clean(mut outcomes: Vec<OverallOutcome>, is_over: bool) -> Vec<OverallOutcome> {
    outcomes.sort();
    outcomes.dedup();
    if outcomes.is_empty() && is_over {
        outcomes.push(OverallOutcome::Clean);
    }
    outcomes
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const TIME: &str = "2026-01-01T00:00:00Z";

    fn step(name: &str, outcome: &str, reason: &str) -> Value {
        json!({"name": name, "startTime": TIME, "outcome": outcome, "reason": reason})
    }

    #[test]
    fn a_removal_is_clean_only_if_nothing_was_forced_skipped_lost_or_left() {
        let pod = json!({"kind": "Pod", "name": "a"});
        let drained = step("Drain", "Done", "");
        let after_drain = |last| json!({"steps": [drained, last]});
        let cases = [
            (after_drain(step("TargetWait", "Skipped", "")), "Clean"),
            (
                after_drain(step("DrainAhead", "TimedOut", "DrainTimeout")),
                "Clean",
            ),
            (
                after_drain(step("VolumeWait", "Skipped", "Excluded")),
                "Skipped",
            ),
            (
                after_drain(step("VolumeWait", "TimedOut", "VolumeTimeout")),
                "TimedOut",
            ),
            (
                after_drain(step("NodeDeletion", "Skipped", "InstanceAlive")),
                "LeftBehind",
            ),
            (
                json!({"steps": [step("Drain", "FellBack", "DrainFailing")]}),
                "FellBack",
            ),
            (
                json!({"steps": [step("Drain", "Skipped", "NotHeld")]}),
                "FellBack",
            ),
            (
                json!({"steps": [step("Drain", "Skipped", "Released")]}),
                "Released",
            ),
            (
                json!({"steps": [step("DrainAhead", "Skipped", "TakenBack")]}),
                "TakenBack",
            ),
            (
                json!({"steps": [drained], "losses": [{"pod": pod, "lostVolumes": ["tmp"]}]}),
                "LostEmptyDir",
            ),
            (
                json!({
                    "steps": [drained],
                    "forced": [{"pod": pod, "method": "BudgetOverridden"}],
                    "plan": [{"pod": pod, "action": "Evict", "lostForGood": true}],
                }),
                "Forced, Lost",
            ),
        ];
        for (mut status, expected) in cases {
            status["completionTime"] = json!(TIME);
            let parsed: RemovalStatus = from_value(status.clone()).unwrap();
            let outcome = |mode| OverallOutcome::join(&parsed.overall_outcome(mode));
            assert_eq!(outcome(Mode::Manage), expected, "{status}");
            assert_eq!(outcome(Mode::Observe), "Observed");
        }
    }

    #[test]
    fn a_removal_in_progress_is_not_clean_and_has_not_lost_what_it_foresees() {
        let loss = json!({"pod": {"kind": "Pod", "name": "a"}, "lostForGood": true});
        let status: RemovalStatus = from_value(json!({"losses": [loss]})).unwrap();
        assert_eq!(status.overall_outcome(Mode::Manage), []);
        let fell_back = json!({"losses": [loss], "steps": [step("Drain", "Skipped", "NotHeld")]});
        let mut status: RemovalStatus = from_value(fell_back).unwrap();
        assert_eq!(
            status.overall_outcome(Mode::Manage),
            [OverallOutcome::FellBack]
        );
        status.end(Step::InstanceDeletion, Outcome::Done, TIME.parse().unwrap());
        assert_eq!(
            status.overall_outcome(Mode::Manage)[0],
            OverallOutcome::Lost
        );
    }
}
