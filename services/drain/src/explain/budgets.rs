//! Why a budget refuses: for now, for ever, or because of other pods.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::{Blocker, BlockerReason, ObjectRef, text};
use offramp_disruption::{budget::Budget, pod, remedies};
use offramp_kinds::{is_deleting, kubectl, node::NodeExt, reference, time};

use super::{Explainer, OPERATOR_PATIENCE};

impl Explainer<'_> {
    pub(super) fn several_budgets(&self, pod: &Pod, budgets: &[ObjectRef]) -> Blocker {
        let names: Vec<_> = budgets.iter().map(|budget| &budget.name).collect();
        let message = format!(
            "the budgets {} all select the pod, and Kubernetes then refuses every eviction",
            text::escape_backticks(&text::capped_list(&names, 4))
        );
        let surplus = budgets.get(1..).unwrap_or_default();
        let remedy = self.remedy(
            "Change their selectors so that they do not overlap, or keep only one",
            &kubectl::on_objects("delete", surplus, &[]),
        );
        Blocker::lasting(BlockerReason::MultipleBudgets, reference(pod), message)
            .with_causes(budgets.iter().cloned())
            .with_remedy(remedy)
    }

    /// The blocker for a pod that `budget` refuses. The first explanation that fits wins, and the budget is always
    /// the first cause.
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
            .or_else(|| self.never_allows(pod, budget))
            .or_else(|| self.unschedulable(pod, budget, &unready))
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
        let blocker = if self.working_time() < OPERATOR_PATIENCE {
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
        let first = sick.first()?;
        let names = text::capped_list(&names, 3);
        let name = &budget.object;
        let let_them_go = remedies::evict_unhealthy_pods(budget);
        let (message, remedy) = if let Some(death) = self.dead_node_of(pod) {
            (
                format!("{death}, and its own pods use up {name}; not Ready: {names}"),
                self.remedy(
                    "No repair of the pods can help. Let the budget evict them",
                    &let_them_go,
                ),
            )
        } else {
            let remedy = match pod::is_ready(pod) {
                true => self.remedy(
                    "Repair those pods. To see what is wrong",
                    &kubectl::describe(&reference(**first)),
                ),
                false => self.remedy(
                    "Repair those pods, or let broken pods be evicted",
                    &let_them_go,
                ),
            };
            (
                format!("{name} is used up by pods that are not Ready: {names}"),
                remedy,
            )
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

    /// If neither the pod nor its Node is Ready, the part of a message that says that the Node is dead.
    fn dead_node_of(&self, pod: &Pod) -> Option<String> {
        let node = &self.observed.node;
        let is_dead = !node.is_ready() && !pod::is_ready(pod);
        is_dead.then(|| format!("Node {} is dead (it is not Ready)", node.name_any()))
    }

    fn never_allows(&self, pod: &Pod, budget: &Budget) -> Option<Blocker> {
        let name = Some(&budget.object).filter(|_| budget.never_allows())?;
        let why = match &budget.sync_error {
            Some(error) => format!("its controller says: {error}"),
            None if budget.expected == 0 => {
                "it cannot count pods that have no scalable controller".to_owned()
            }
            None => format!(
                "it needs {} healthy, and there are {} in all",
                budget.desired, budget.expected
            ),
        };
        let workload = pod::workload(pod).filter(remedies::is_scalable);
        let healthy = usize::try_from(budget.healthy).unwrap_or(0);
        let loosening = remedies::let_one_go(budget, workload.is_some(), healthy);
        let adding = workload.and_then(|workload| self.add_replicas(&workload, budget));
        let remedy = if !pod::is_ready(pod) {
            // Loosening the budget's numbers does not free an unready pod while the budget has no healthy pod to
            // spare. So the remedy lets it evict unhealthy pods instead.
            self.remedy(
                "The pod is down already, so let the budget evict it",
                &remedies::evict_unhealthy_pods(budget),
            )
        } else if let Some(adding) = adding {
            format!("{adding} Or let the pod go down: {loosening}")
        } else {
            self.remedy("Loosen the budget, so that the pod may go down", &loosening)
        };
        let mut message = format!("{name} can never allow an eviction: {why}");
        if let Some(death) = self.dead_node_of(pod) {
            message = format!("{death}, and {message}");
        }
        Some(
            Blocker::lasting(BlockerReason::BudgetNeverAllows, reference(pod), message)
                .with_remedy(remedy),
        )
    }

    /// None if more replicas would not help, or if an autoscaler that drain cannot see might take them away.
    fn add_replicas(&self, workload: &ObjectRef, budget: &Budget) -> Option<String> {
        if !budget.needs_fixed_number || budget.sync_error.is_some() {
            return None;
        }
        let mut autoscalers = self.peers.autoscalers_in(&workload.namespace)?.iter();
        let autoscaler = autoscalers.find(|autoscaler| autoscaler.workload == *workload);
        let command = remedies::scale_up(workload, autoscaler, budget.desired.saturating_add(1));
        Some(self.remedy(&format!("Add a replica to {workload}"), &command))
    }

    fn unschedulable(&self, pod: &Pod, budget: &Budget, unready: &[&Pod]) -> Option<Blocker> {
        let (peer, scheduling) = unready.iter().find_map(|peer| {
            let scheduling = pod::condition(peer, "PodScheduled")
                .filter(|scheduled| scheduled.status == "False")?;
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
        let remedy = self.remedy(
            "Add a Node that fits the pod, or relax its requests, selectors or affinity. To see those",
            &kubectl::describe(&reference(peer)),
        );
        let blocker = Blocker::lasting(
            BlockerReason::ReplacementUnschedulable,
            reference(pod),
            message,
        )
        .with_causes([reference(peer)])
        .with_remedy(remedy);
        Some(
            blocker.with_since(
                scheduling
                    .last_transition_time
                    .as_ref()
                    .map(|since| time::to_proto(since.0)),
            ),
        )
    }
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
