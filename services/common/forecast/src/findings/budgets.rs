//! What the rulebook says about a budget's refusal, from a model's data.

use offramp_disruption::budget::Budget;
use offramp_disruption::refusal::{self, Held, Leaving, Refusal, Verdict};
use offramp_disruption::remedies;

use super::Reporter;
use crate::snapshot::Health;
use crate::{BudgetId, Lack, Refused, Trouble};

impl Reporter<'_> {
    pub(super) fn overlap(&self, trouble: &Trouble) -> Verdict {
        let model = self.model;
        let mut budgets: Vec<&Budget> = model
            .budgets_of(trouble.pod)
            .map(|id| model.budget(id))
            .collect();
        refusal::sort_to_keep(&mut budgets);
        let is_kept = |id: &BudgetId| {
            budgets
                .first()
                .is_some_and(|it| it.object == model.budget(*id).object)
        };
        let kept = model
            .budgets_of(trouble.pod)
            .find(is_kept)
            .unwrap_or_default();
        let held = Held {
            overlapping: budgets.get(1..).unwrap_or_default(),
            ..self.held(trouble, kept, model.budget(kept).healthy)
        };
        held.verdict(Refusal::SeveralBudgets)
    }

    pub(super) fn verdict(&self, trouble: &Trouble, refused: Refused) -> Verdict {
        let model = self.model;
        let is_scalable = |pod: &_| {
            model
                .owner(*pod)
                .is_some_and(|it| remedies::is_scalable(&it.workload))
        };
        let budget = model.budget(refused.budget);
        // A controller keeps the words of its first failure, so a rehearsal knows better.
        let denial = model.rehearsed_creation(trouble.pod).flatten();
        let creation = model
            .deployment(trouble.pod)
            .and_then(|terms| terms.refused.as_ref());
        let rehearsed = denial
            .and_then(|it| self.rejection(it))
            .map(|it| &it.message);
        let quote = rehearsed.or(creation.map(|it| &it.message));
        let held = Held {
            blamed: Vec::from_iter(refused.peer.map(|peer| model.pod_ref(peer))),
            quote: quote
                .filter(|_| refused.refusal == Refusal::ReplacementRefused)
                .map(String::as_str),
            admitting: denial.map(|it| self.ways_past(it)).unwrap_or_default(),
            is_countable: refused.refusal == Refusal::NeverAllows
                && (!budget.needs_fixed_number
                    || model.pods_under(refused.budget).iter().all(is_scalable)),
            ..self.held(trouble, refused.budget, refused.healthy)
        };
        let is_gated = refused.lack == Some(Lack::Gate);
        held.verdict(if is_gated {
            Refusal::GatedPod
        } else {
            refused.refusal
        })
    }

    fn held(&self, trouble: &Trouble, id: BudgetId, healthy: i32) -> Held<'_> {
        let (model, pod) = (self.model, trouble.pod);
        let (leaver, budget, node) = (
            self.leaver(pod),
            model.budget(id),
            &model.nodes[trouble.node],
        );
        let is_ready = |pod: usize| model.pods[pod].trimmed.health == Health::Healthy;
        let mut leaving = Leaving::default();
        for pod in model
            .leavers(trouble.node)
            .filter(|pod| model.budgets_of(*pod).any(|it| it == id))
        {
            if !model.pods[pod].trimmed.health.has_ended() {
                leaving.add(is_ready(pod), model.owner(pod).map(|it| &it.workload));
            }
        }
        // The forecast has evicted some of these already, and the budget's count no longer has those that it lost.
        let leaving = leaving.less(budget.healthy.saturating_sub(healthy));
        // An annotation does nothing where Cluster API drains the Node. A Deployment that has one has made its choice.
        let offers_surge = trouble.has_room_to_surge
            && (model.pods[pod].surge.is_some() || leaver.rule_namespace.is_none())
            && leaver.terms.is_some_and(|it| it.mode.is_none());
        Held {
            is_ready: is_ready(pod),
            dead_node: (!node.is_ready).then_some(&node.name),
            budget,
            overlapping: &[],
            healthy,
            is_countable: false,
            leaving,
            blamed: Vec::new(),
            quote: None,
            admitting: Vec::new(),
            surge_switch: leaver.workload.clone().filter(|_| offers_surge),
            has_room: !trouble.lacks_room,
            leaver,
        }
    }
}
