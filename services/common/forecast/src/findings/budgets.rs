//! What the rulebook says about a budget's refusal, from a model's data.

use offramp_disruption::refusal::{Held, Verdict};

use super::Reporter;
use crate::snapshot::Health;
use crate::{PodId, Refused, Trouble};

impl Reporter<'_> {
    pub(super) fn overlap(&self, pod: PodId) -> Verdict {
        let budgets = self.model.budgets_of(pod);
        Verdict::of_overlap(budgets.map(|it| self.model.budget(it)).collect())
    }

    pub(super) fn verdict(&self, trouble: &Trouble, refused: Refused) -> Verdict {
        let (model, pod) = (self.model, trouble.pod);
        let workload = model.owner(pod).map(|owner| &owner.workload);
        let node = &model.nodes[trouble.node];
        let candidate = model.candidate(pod);
        // An annotation does nothing unless offramp drains the Node. A Deployment that has one has made its choice.
        let offers_surge = trouble.has_room_to_surge
            && model.pods[pod].surge.is_some()
            && candidate.as_ref().is_some_and(|it| it.terms.mode.is_none());
        let held = Held {
            budget: model.budget(refused.budget),
            healthy: refused.healthy,
            blamed: Vec::from_iter(refused.peer.map(|peer| model.pod_ref(peer))),
            quote: None,
            workload: workload.cloned(),
            has_operator: model.owner(pod).is_some_and(|owner| owner.is_operator),
            is_ready: model.pods[pod].trimmed.health == Health::Healthy,
            dead_node: (!node.is_ready).then_some(&node.name),
            surge_switch: workload.filter(|_| offers_surge).cloned(),
            may_add_replica: candidate.is_none_or(|it| !it.must_run_alone()),
            autoscaler: workload.and_then(|it| model.snapshot.pod_autoscalers.get(it)),
        };
        held.verdict(refused.refusal)
    }
}
