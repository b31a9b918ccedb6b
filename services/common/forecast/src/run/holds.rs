//! Whether a pod can leave at this moment of a forecast, and if it never can, why.

use offramp::drain::v1::SurgeMode;
use offramp_disruption::eligibility::Shortfall;
use offramp_disruption::refusal::{self, Down, Refusal};
use offramp_kinds::capi::DrainBehavior;

use crate::snapshot::Health;
use crate::world::{Place, World};
use crate::{BudgetId, Lack, PodId, Refused, TroubleKind};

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
        let allows =
            budget.allows_with(healthy) || (!is_healthy && budget.lets_unhealthy_go(healthy));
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
                Shortfall::of(self.model.budget(id), self.healthy_under(id)).is_none()
            }
            Some(Hold::ForGood(_)) => false,
        };
        let is_evicted = self.model.pods[pod].class.behavior == DrainBehavior::Drain;
        is_enough && is_evicted && self.model.check_surge(pod).is_ok()
    }

    pub(super) fn is_held_by_operator(&self, pod: PodId, hold: Hold) -> bool {
        matches!(hold, Hold::Budget(id) if self.model.budget(id).never_allows())
            && self.cause_of(pod, hold).refusal() == Some(Refusal::Operator)
    }

    /// Explains a hold that remains when nothing else can move.
    pub(super) fn cause_of(&self, pod: PodId, hold: Hold) -> TroubleKind {
        let id = match hold {
            Hold::Budget(id) => id,
            Hold::ForGood(kind) => return kind,
        };
        let has_operator = self.model.owner(pod).is_some_and(|it| it.is_operator);
        let peers = self.model.pods_under(id).iter();
        let down = peers.filter_map(|peer| Some((*peer, self.why_down(*peer)?)));
        let budget = self.model.budget(id);
        let (mut refusal, peer) = refusal::diagnose(budget, has_operator, down);
        if self
            .model
            .deployment(pod)
            .is_some_and(|it| it.refused.is_some())
        {
            refusal = refusal.with_refused_pods(budget);
        }
        TroubleKind::Refused(Refused {
            refusal: refusal.at_rest(budget),
            budget: id,
            healthy: self.healthy_under(id),
            peer,
            lack: match peer.map(|peer| self.places[peer]) {
                Some(Place::Replacing(lack)) if refusal == Refusal::NoRoom => Some(lack),
                _ => None,
            },
        })
    }

    fn why_down(&self, pod: PodId) -> Option<Down> {
        self.count_work(1);
        let trimmed = self.model.pods[pod].trimmed;
        let is_stateful =
            || (self.model.owner(pod)).is_some_and(|it| it.workload.kind == "StatefulSet");
        match (self.places[pod], trimmed.health) {
            _ if self.is_healthy(pod) => None,
            // The pod that it waits for is to blame.
            (Place::Replacing(Lack::Predecessor), _) => None,
            (Place::Replacing(_), _) if self.model.would_be_healthy_elsewhere(pod) => {
                Some(Down::Unschedulable)
            }
            (_, Health::Unschedulable) if self.model.needs(pod).is_gated => {
                Some(trimmed.owner.map_or(Down::Ended, |_| Down::Gated))
            }
            (_, Health::Unschedulable) => Some(Down::Unschedulable),
            (_, Health::StuckTerminating) if is_stateful() => Some(Down::Stuck),
            (_, Health::Unready) => Some(Down::Broken),
            (Place::Gone, _) if trimmed.owner.is_none() || trimmed.evictions_to_spare.is_some() => {
                Some(Down::NotReplaced)
            }
            _ => None,
        }
    }
}
