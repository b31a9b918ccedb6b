//! Whether a pod can leave at this moment of a forecast, and if it never can, why.

use offramp::drain::v1::SurgeMode;
use offramp_kinds::capi::DrainBehavior;

use crate::snapshot::Health;
use crate::world::{Place, World};
use crate::{BudgetId, PodId, TroubleKind};

/// What keeps a pod on its Node.
#[derive(Clone, Copy)]
pub(super) enum Hold {
    /// The budget allows no eviction now. It may allow one when replacements are Ready.
    Budget(BudgetId),
    /// No move of other pods can end it.
    ForGood(TroubleKind),
}

impl World<'_> {
    /// What keeps the pod from leaving at this moment, or None if it can go.
    pub(super) fn hold_on(&self, pod: PodId) -> Option<Hold> {
        let model_pod = &self.model.pods[pod];
        if model_pod.goes_undrained {
            return None;
        }
        if model_pod.trimmed.health == Health::Finished {
            return Some(Hold::ForGood(TroubleKind::CompletedAndStays));
        }
        if model_pod.trimmed.health == Health::StuckTerminating {
            return Some(Hold::ForGood(TroubleKind::StuckTerminating));
        }
        if model_pod.class.behavior == DrainBehavior::WaitCompleted {
            return model_pod
                .trimmed
                .runs_for_ever
                .then_some(Hold::ForGood(TroubleKind::NeverCompletes));
        }
        let is_healthy = self.is_healthy(pod);
        // The API server evicts a Pending pod without asking a budget. One that is starting is taken to become Ready,
        // so its budget does apply.
        if model_pod.trimmed.is_pending && !is_healthy {
            return None;
        }
        let mut budgets = self.model.budgets_of(pod);
        let id = budgets.next()?;
        if budgets.next().is_some() {
            return Some(Hold::ForGood(TroubleKind::SeveralBudgets));
        }
        let budget = self.model.budget(id);
        let healthy = self.healthy_under(id);
        if !is_healthy && budget.lets_unhealthy_go(healthy) {
            return None;
        }
        if !budget.is_current {
            return Some(Hold::ForGood(TroubleKind::BudgetNotProcessed(id)));
        }
        let can_count = budget.sync_error.is_none() && budget.expected > 0;
        let allows = can_count && healthy > budget.desired;
        (!allows).then_some(Hold::Budget(id))
    }

    /// Whether the drain would start the pod's replacement first.
    pub(super) fn would_surge(&self, pod: PodId, hold: Option<Hold>) -> bool {
        let is_wanted = match self.model.pods[pod].surge {
            Some(SurgeMode::Always) => true,
            Some(SurgeMode::WhenBlocked) => hold.is_some(),
            _ => false,
        };
        is_wanted && self.could_surge(pod, hold)
    }

    /// Whether one extra pod may run, and would let this one go.
    pub(super) fn could_surge(&self, pod: PodId, hold: Option<Hold>) -> bool {
        let is_enough = match hold {
            None => true,
            Some(Hold::Budget(id)) => {
                let budget = self.model.budget(id);
                budget.sync_error.is_none() && self.healthy_under(id) >= budget.desired
            }
            Some(Hold::ForGood(_)) => false,
        };
        let is_evicted = self.model.pods[pod].class.behavior == DrainBehavior::Drain;
        is_enough && is_evicted && self.model.why_no_surge(pod).is_none()
    }

    /// Explains a hold that remains when nothing else can move.
    pub(super) fn cause_of(&self, pod: PodId, hold: Hold) -> TroubleKind {
        let id = match hold {
            Hold::Budget(id) => id,
            Hold::ForGood(kind) => return kind,
        };
        let budget = self.model.budget(id);
        if budget.never_allows() {
            let has_operator = budget.custom_owner.is_some()
                || self.model.owner(pod).is_some_and(|it| it.is_operator);
            return match has_operator && budget.sync_error.is_none() {
                true => TroubleKind::HeldByOperator(id),
                false => TroubleKind::NeverAllowed(id),
            };
        }
        let peers = self.model.pods_under(id);
        self.count_work(peers.len());
        for &peer in peers {
            if let Place::Replacing(lack) = self.places[peer]
                && self.would_be_healthy_elsewhere(peer)
            {
                return TroubleKind::HeldForRoom {
                    budget: id,
                    peer,
                    lack,
                };
            }
        }
        let is_broken = |peer: &PodId| {
            let is_down = matches!(
                self.model.pods[*peer].trimmed.health,
                Health::Unready | Health::Unschedulable
            );
            is_down && !self.is_healthy(*peer)
        };
        if let Some(peer) = [pod].iter().chain(peers).copied().find(is_broken) {
            return TroubleKind::HeldByBrokenPod { budget: id, peer };
        }
        let is_not_replaced =
            |peer: &PodId| self.places[*peer] == Place::Gone && self.model.owner(*peer).is_none();
        match peers.iter().any(is_not_replaced) {
            true => TroubleKind::NeverAllowed(id),
            false => TroubleKind::HeldByMissingPods(id),
        }
    }
}
