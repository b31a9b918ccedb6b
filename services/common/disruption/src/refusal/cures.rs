//! The remedies for a budget that refuses.
//!
//! What keeps every pod serving comes first. The last remedy of a refusal that needs a person loosens the budget far
//! enough to finish the drain, even if nothing else is repaired.

use super::{Held, Refusal};
use crate::remedies::{Limit, Loosening, Remedy};

impl Held<'_> {
    pub(super) fn remedies(&self, refusal: Refusal) -> Vec<Remedy> {
        let blamed = self.blamed.first().cloned();
        let loosen = Some(Remedy::Loosen(self.loosening(refusal)));
        let cures = match refusal {
            Refusal::SeveralBudgets => {
                let others = self.overlapping.iter().map(|it| it.object.clone());
                let loosening =
                    Some(self.loosening(refusal)).filter(|it| self.would_refuse_alone(it));
                vec![Some(Remedy::DeleteBudgets(others.collect(), loosening))]
            }
            Refusal::NeverAllows => {
                let helps = self.one_more_replica_helps();
                vec![
                    self.leaver
                        .scaling()
                        .filter(|_| helps)
                        .map(Remedy::AddReplica),
                    loosen,
                    self.leaver.ask_for_replica().filter(|_| helps),
                    self.operated().map(Remedy::AskOperator),
                ]
            }
            Refusal::BrokenPods if self.died_with().is_some() => vec![loosen],
            Refusal::BrokenPods if !self.is_ready => vec![loosen, blamed.map(Remedy::RepairPod)],
            Refusal::BrokenPods => vec![blamed.map(Remedy::RepairPod), loosen],
            Refusal::StuckPod => vec![blamed.map(Remedy::FreeStuckPod), loosen],
            Refusal::GatedPod => vec![Some(Remedy::LiftGate), loosen],
            Refusal::NoRoom => vec![Some(Remedy::MakeRoom), loosen],
            Refusal::ReplacementRefused if self.admitting.is_empty() => {
                vec![Some(Remedy::AdmitPods), loosen]
            }
            Refusal::ReplacementRefused => self
                .admitting
                .iter()
                .cloned()
                .map(Some)
                .chain([loosen])
                .collect(),
            Refusal::MissingPods if self.loses_replacement() => vec![loosen],
            Refusal::MissingPods => vec![
                Some(Remedy::FindMissingPods(
                    self.budget.object.namespace.clone(),
                )),
                loosen,
            ],
            Refusal::Operator => vec![Some(Remedy::WaitForOperator)],
            Refusal::NotProcessed => vec![Some(Remedy::WaitForController)],
            Refusal::Spent => vec![Some(Remedy::WaitForReplacement), loosen],
        };
        let runs_once = self.leaver.terms.is_some_and(|terms| terms.runs_once);
        let switch = self
            .surge_switch
            .clone()
            .filter(|_| refusal.surge_may_cure() && self.can_be_replaced() && !runs_once);
        // A pod whose template names its Node comes back, however loose the budget is.
        let comes_back = self.leaver.terms.is_some_and(|terms| terms.sets_node_name)
            && !refusal.waiting_can_help();
        let skip = comes_back
            .then(|| self.leaver.skip().into_iter().next())
            .flatten();
        skip.or(switch.map(Remedy::Surge))
            .into_iter()
            .chain(cures.into_iter().flatten())
            .collect()
    }

    /// Whether one more such pod would run, and count for the budget.
    fn can_be_replaced(&self) -> bool {
        self.has_room && !self.loses_replacement()
    }

    pub(super) fn loses_replacement(&self) -> bool {
        let leaver = &self.leaver;
        !leaver.has_operator
            && leaver
                .terms
                .is_some_and(|it| it.escapes(self.budget, leaver.labels))
    }

    /// Only `minAvailable` as a number stays put when the count of replicas rises. Room is known for one pod alone.
    fn one_more_replica_helps(&self) -> bool {
        let budget = self.budget;
        let is_one_short = budget.needs_fixed_number
            && budget.sync_error.is_none()
            && self.healthy == budget.desired;
        is_one_short && self.is_ready && self.can_be_replaced()
    }

    /// The least change that lets all the budget's pods off the Node.
    fn loosening(&self, refusal: Refusal) -> Loosening {
        let (budget, leaving) = (self.budget, self.leaving);
        // Where one pod has failed to come up, so may every other replacement.
        let is_workload_sound = matches!(
            refusal,
            Refusal::NeverAllows | Refusal::SeveralBudgets | Refusal::Spent
        );
        let not_replaced = if is_workload_sound && self.can_be_replaced() {
            leaving.without_replacement
        } else {
            leaving.ready
        };
        // The pods with no replacement may go first, and the others then need one more to spare.
        let most_down = leaving.ready.min(not_replaced.saturating_add(1)).max(1);
        // `maxUnavailable` follows the count of replicas, so it is the better setting wherever it works.
        let is_whole =
            self.is_countable && budget.sync_error.is_none() && self.healthy >= budget.expected;
        let limit = match refusal == Refusal::NeverAllows && is_whole && not_replaced == 0 {
            true => Limit::OneUnavailable,
            false => Limit::MinAvailable(self.healthy.saturating_sub(most_down).max(0)),
        };
        Loosening {
            budget: budget.object.clone(),
            // No number frees an unready pod while the budget has no healthy pod to spare.
            limit: self.is_ready.then_some(limit),
            evicts_unhealthy: !self.is_ready || leaving.has_unready,
            leaves_gap: not_replaced > 0,
        }
    }

    /// Whether the budget would hold the drain once it were the only one. An operator would undo an edit of its own.
    fn would_refuse_alone(&self, loosening: &Loosening) -> bool {
        let budget = self.budget;
        let refuses = match loosening.limit {
            Some(Limit::MinAvailable(fewest)) => budget.never_allows() || budget.desired > fewest,
            _ => !budget.lets_unhealthy_go(self.healthy),
        };
        refuses && budget.custom_owner.is_none()
    }
}
