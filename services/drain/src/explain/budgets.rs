//! Why a budget refuses: for now, for ever, or because of other pods.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::{Blocker, BlockerReason, ObjectRef, text};
use offramp_disruption::{budget::Budget, pod};
use offramp_kinds::{is_deleting, reference, time};

use super::{Explainer, OPERATOR_PATIENCE};

pub(super) fn several(pod: &Pod, budgets: &[ObjectRef]) -> Blocker {
    let names: Vec<_> = budgets.iter().map(|budget| &budget.name).collect();
    let message = format!(
        "the budgets {} all select the pod, and Kubernetes then refuses every eviction",
        text::capped_list(&names, 4)
    );
    Blocker::lasting(BlockerReason::MultipleBudgets, reference(pod), message)
        .with_causes(budgets.iter().cloned())
        .with_remedy(
            "Change spec.selector of the PodDisruptionBudgets so that only one selects the pod.",
        )
}

impl Explainer<'_> {
    pub(super) fn budget(&self, pod: &Pod, budget: &Budget) -> Blocker {
        let peers = self
            .peers
            .of(budget)
            .iter()
            .map(|peer| &**peer)
            .filter(|peer| !is_deleting(*peer) && !pod::is_finished(peer));
        let mut unready: Vec<&Pod> = peers
            .filter(|peer| !pod::is_ready(peer) && pod::uid(peer) != pod::uid(pod))
            .collect();
        unready.extend(Some(pod).filter(|pod| !pod::is_ready(pod)));

        let mut blocker = self
            .operator(pod, budget)
            .or_else(|| never_allows(pod, budget))
            .or_else(|| unschedulable(pod, budget, &unready))
            .or_else(|| self.unhealthy(pod, budget, &unready))
            .unwrap_or_else(|| spent(pod, budget));
        blocker.causes.insert(0, budget.object.clone());
        blocker
    }

    /// An operator holds its pod with a budget that allows nothing, and lifts it once the pod may go. It would
    /// undo an edit of that budget, and more replicas would not help.
    fn operator(&self, pod: &Pod, budget: &Budget) -> Option<Blocker> {
        let operated = budget.operated_by(pod).filter(|_| budget.never_allows())?;
        let name = &budget.object;
        let blocker = if self.held_for() < OPERATOR_PATIENCE {
            let message =
                format!("{name} holds the pod until the operator of {operated} has moved it");
            Blocker::passing(BlockerReason::WaitingForOperator, reference(pod), message)
                .with_remedy("Wait. An operator acts on the cordon or on the eviction request.")
        } else {
            let message = format!(
                "the operator of {operated} has had over {} to move the pod, and {name} still holds it",
                time::brief(OPERATOR_PATIENCE)
            );
            Blocker::lasting(BlockerReason::WaitingForOperator, reference(pod), message).with_remedy(format!(
                "Read the status of {operated} and its operator's log. Overriding this budget can lose data."
            ))
        };
        Some(blocker.with_causes([operated]))
    }

    fn unhealthy(&self, pod: &Pod, budget: &Budget, unready: &[&Pod]) -> Option<Blocker> {
        let sick: Vec<_> = unready
            .iter()
            .filter(|peer| budget.is_current && !pod::is_starting(peer, self.now))
            .collect();
        let names: Vec<_> = sick.iter().map(|peer| peer.name_any()).collect();
        sick.first()?;
        let message = format!(
            "{} is used up by pods that are not Ready: {}",
            budget.object,
            text::capped_list(&names, 3)
        );
        let remedy = match pod::is_ready(pod) {
            true => "Repair those pods, or add replicas.",
            false => {
                "Repair those pods, or set the budget's spec.unhealthyPodEvictionPolicy to AlwaysAllow."
            }
        };
        let blocker = Blocker::lasting(
            BlockerReason::BudgetHeldByUnhealthyPods,
            reference(pod),
            message,
        );
        Some(
            blocker
                .with_causes(sick.iter().map(|peer| reference(**peer)))
                .with_remedy(remedy),
        )
    }
}

fn never_allows(pod: &Pod, budget: &Budget) -> Option<Blocker> {
    let name = Some(&budget.object).filter(|_| budget.never_allows())?;
    let (why, remedy) = match &budget.sync_error {
        Some(error) => (
            format!("its controller says: {error}"),
            "Use a whole number in the budget's spec.minAvailable.".to_owned(),
        ),
        None if budget.expected == 0 => (
            "it cannot count pods that have no scalable controller".to_owned(),
            "Use a whole number in the budget's spec.minAvailable, or delete the pod yourself."
                .to_owned(),
        ),
        None => (
            format!(
                "it needs {} healthy, and there are {} in all",
                budget.desired, budget.expected
            ),
            format!(
                "Add a replica to {}, or loosen the budget's spec.minAvailable or spec.maxUnavailable.",
                pod::workload(pod)
                    .map_or_else(|| "the workload".to_owned(), |owner| owner.to_string())
            ),
        ),
    };
    let message = format!("{name} can never allow an eviction: {why}");
    Some(
        Blocker::lasting(BlockerReason::BudgetNeverAllows, reference(pod), message)
            .with_remedy(remedy),
    )
}

fn unschedulable(pod: &Pod, budget: &Budget, unready: &[&Pod]) -> Option<Blocker> {
    let (peer, scheduling) = unready.iter().find_map(|peer| {
        let scheduling =
            pod::condition(peer, "PodScheduled").filter(|scheduled| scheduled.status == "False")?;
        Some((*peer, scheduling))
    })?;
    let quote = scheduling
        .message
        .as_deref()
        .or(scheduling.reason.as_deref())
        .unwrap_or_default();
    let message = format!(
        "{} waits for pod {}, which cannot be scheduled: {quote}",
        budget.object,
        peer.name_any()
    );
    let blocker = Blocker::lasting(
        BlockerReason::ReplacementUnschedulable,
        reference(pod),
        message,
    )
    .with_causes([reference(peer)])
    .with_remedy("Add a Node that fits the pod, or relax its requests, selectors or affinity.");
    Some(
        blocker.with_since(
            scheduling
                .last_transition_time
                .as_ref()
                .map(|since| time::to_proto(since.0)),
        ),
    )
}

fn spent(pod: &Pod, budget: &Budget) -> Blocker {
    let Budget {
        object,
        healthy,
        desired,
        expected,
        ..
    } = budget;
    let (message, remedy) = match budget.is_current {
        // The API server spends a budget at once, and its controller counts the pods a moment later.
        true if healthy > desired => (
            format!("{object} is spent for now, by evictions that are under way"),
            "Wait.",
        ),
        true => (
            format!(
                "{object} is spent for now: {healthy} of {expected} pods are healthy, and it needs {desired}"
            ),
            "Wait for a replacement to become Ready, or raise the budget's spec.maxUnavailable.",
        ),
        false => (
            format!("the disruption controller has not yet processed {object}"),
            "If this lasts, check kube-controller-manager.",
        ),
    };
    Blocker::passing(BlockerReason::BudgetSpent, reference(pod), message).with_remedy(remedy)
}
