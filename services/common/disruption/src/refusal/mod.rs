//! Why a budget refuses an eviction, what that is called, and what cures it.
//!
//! [`diagnose`] is cheap, and takes pods in whatever form its caller has them. [`Held::verdict`] adds words and remedies.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use offramp::{BlockerReason, ObjectRef, scale_planner::v1::Cause, text};

use crate::budget::Budget;
use crate::remedies::{self, PodAutoscaler, Remedy};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// Kubernetes refuses a pod that several budgets select, whatever they allow.
    SeveralBudgets,
    /// It would refuse even with every pod healthy, or it counts on pods that nothing replaces.
    NeverAllows,
    /// An operator holds its pod with a budget that allows nothing, and lifts it once the pod may go. It would undo an
    /// edit of that budget, and more replicas would not help.
    Operator,
    /// Until the disruption controller has seen the budget's latest spec, every eviction is refused.
    NotProcessed,
    /// It waits for a pod that finds no Node.
    NoRoom,
    /// It waits for a pod that the API server refuses to create.
    ReplacementRefused,
    BrokenPods,
    /// Pods that it counts on do not exist.
    MissingPods,
    /// It waits for pods that are on their way.
    Spent,
}

/// Why one of a budget's pods is not going to become healthy. The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Down {
    /// It has been evicted, and the API server refuses to create its replacement.
    Refused,
    Unschedulable,
    Broken,
    /// It has been evicted, and nothing replaces it.
    NotReplaced,
}

/// Says why `budget` refuses, and which of its pods that are `down` is to blame. `has_operator` is about the held pod.
pub fn diagnose<Pod>(
    budget: &Budget,
    has_operator: bool,
    down: impl IntoIterator<Item = (Pod, Down)>,
) -> (Refusal, Option<Pod>) {
    // A budget that cannot be worked out is nobody's plan, so no operator is going to lift it.
    let is_operated =
        (has_operator || budget.custom_owner.is_some()) && budget.sync_error.is_none();
    match budget.never_allows() {
        true if is_operated => return (Refusal::Operator, None),
        true => return (Refusal::NeverAllows, None),
        false if !budget.is_current => return (Refusal::NotProcessed, None),
        false => {}
    }
    let mut gravest: Option<(Pod, Down)> = None;
    for (pod, why) in down {
        if gravest.as_ref().is_none_or(|(_, other)| why < *other) {
            gravest = Some((pod, why));
        }
        // Nearly all of a large budget's pods may be down, and either of these is reason enough.
        if why <= Down::Unschedulable {
            break;
        }
    }
    match gravest {
        Some((pod, Down::Refused)) => (Refusal::ReplacementRefused, Some(pod)),
        Some((pod, Down::Unschedulable)) => (Refusal::NoRoom, Some(pod)),
        Some((pod, Down::Broken)) => (Refusal::BrokenPods, Some(pod)),
        Some(_) => (Refusal::NeverAllows, None),
        None => (Refusal::Spent, None),
    }
}

impl Refusal {
    /// The refusal, for a caller that knows that no pod is on its way.
    pub fn at_rest(self) -> Self {
        match self {
            Self::Spent => Self::MissingPods,
            other => other,
        }
    }

    /// Its name as a drain's blocker, and as a finding of `check`. A refusal that passes in seconds is no finding.
    pub fn names(self) -> (BlockerReason, Cause) {
        use BlockerReason as Reason;
        match self {
            Self::SeveralBudgets => (Reason::MultipleBudgets, Cause::SeveralBudgets),
            Self::NeverAllows => (Reason::BudgetNeverAllows, Cause::BudgetNeverAllows),
            Self::Operator => (Reason::WaitingForOperator, Cause::HeldByOperator),
            Self::NoRoom => (Reason::ReplacementUnschedulable, Cause::NoRoom),
            Self::ReplacementRefused => (Reason::ReplacementRefused, Cause::ReplacementRefused),
            Self::BrokenPods | Self::MissingPods => {
                (Reason::BudgetHeldByUnhealthyPods, Cause::BrokenWorkload)
            }
            Self::NotProcessed | Self::Spent => (Reason::BudgetSpent, Cause::Unspecified),
        }
    }

    pub fn waiting_can_help(self) -> bool {
        matches!(self, Self::Operator | Self::NotProcessed | Self::Spent)
    }

    /// Where one pod finds no Node or is refused, an extra one would fare no better.
    pub fn surge_may_cure(self) -> bool {
        !matches!(
            self,
            Self::SeveralBudgets | Self::NoRoom | Self::ReplacementRefused
        )
    }
}

/// A refusal as people read it.
#[derive(Debug)]
pub struct Verdict {
    pub refusal: Refusal,
    pub message: String,
    /// The budgets, and then whatever else has a part in it.
    pub related: Vec<ObjectRef>,
    /// The least harmful first.
    pub remedies: Vec<Remedy>,
}

impl Verdict {
    /// For a pod that all of `budgets` select. The one that covers the most pods is to stay.
    pub fn of_overlap(mut budgets: Vec<&Budget>) -> Self {
        budgets.sort_by_key(|budget| (Reverse(budget.expected), &budget.object.name));
        let related: Vec<_> = budgets.iter().map(|it| it.object.clone()).collect();
        let names = text::escape_backticks(&names(&related, 4));
        Self {
            refusal: Refusal::SeveralBudgets,
            message: format!(
                "the budgets {names} all select the pod, and Kubernetes then refuses every eviction"
            ),
            remedies: vec![Remedy::DeleteBudgets(
                related.iter().skip(1).cloned().collect(),
            )],
            related,
        }
    }
}

/// A pod that one budget holds.
pub struct Held<'a> {
    pub budget: &'a Budget,
    /// How many of the budget's pods are healthy.
    pub healthy: i32,
    /// The pods that [`diagnose`] blames.
    pub blamed: Vec<ObjectRef>,
    /// The scheduler's words about the first of them, or the API server's about a pod that it refuses.
    pub quote: Option<&'a str>,
    pub workload: Option<ObjectRef>,
    pub has_operator: bool,
    pub is_ready: bool,
    /// The name of its Node, if that is not Ready.
    pub dead_node: Option<&'a str>,
    /// What to annotate, if surge is off and would get the pod past the budget.
    pub surge_switch: Option<ObjectRef>,
    /// False if the pod must run alone, or if an unknown autoscaler might take a replica away again.
    pub may_add_replica: bool,
    pub autoscaler: Option<&'a PodAutoscaler>,
}

impl Held<'_> {
    pub fn verdict(&self, refusal: Refusal) -> Verdict {
        let mut message = self.message(refusal);
        if let (Refusal::NeverAllows | Refusal::BrokenPods, Some(node)) =
            (refusal, self.died_with())
        {
            message = format!("Node {node} is dead (it is not Ready), and {message}");
        }
        let mut related = vec![self.budget.object.clone()];
        related.extend(self.operated().filter(|_| refusal == Refusal::Operator));
        related.extend_from_slice(&self.blamed);
        let switch = self
            .surge_switch
            .clone()
            .filter(|_| refusal.surge_may_cure());
        let mut remedies = Vec::from_iter(switch.map(Remedy::Surge));
        remedies.extend(self.remedies(refusal).into_iter().flatten());
        Verdict {
            refusal,
            message,
            related,
            remedies,
        }
    }

    /// The object through which an operator (a controller, not a person) manages the budget or the pod.
    pub fn operated(&self) -> Option<ObjectRef> {
        let workload = self.workload.as_ref().filter(|_| self.has_operator);
        self.budget.custom_owner.as_ref().or(workload).cloned()
    }

    fn died_with(&self) -> Option<&str> {
        self.dead_node.filter(|_| !self.is_ready)
    }

    fn message(&self, refusal: Refusal) -> String {
        let Budget {
            object,
            desired,
            expected,
            ..
        } = self.budget;
        let healthy = self.healthy;
        let blamed = names(&self.blamed, 3);
        let quote = self.quote.map(|it| format!(": {it}")).unwrap_or_default();
        match refusal {
            Refusal::NeverAllows | Refusal::SeveralBudgets => {
                let why = match &self.budget.sync_error {
                    Some(error) => &format!("its controller says: {error}"),
                    None if *expected == 0 => {
                        "it cannot count pods that have no scalable controller"
                    }
                    None if desired >= expected => {
                        &format!("it needs {desired} healthy, and there are {expected} in all")
                    }
                    None => &format!(
                        "it needs {desired} healthy, and its other pods would not be replaced"
                    ),
                };
                format!("{object} can never allow an eviction: {why}")
            }
            Refusal::Operator => {
                let of = self
                    .operated()
                    .map(|it| format!(" of {it}"))
                    .unwrap_or_default();
                format!("{object} holds the pod until the operator{of} has moved it")
            }
            Refusal::NotProcessed => {
                format!("the disruption controller has not yet processed {object}")
            }
            Refusal::NoRoom => {
                format!("{object} waits for pod {blamed}, which cannot be scheduled{quote}")
            }
            Refusal::ReplacementRefused => {
                format!("{object} waits for a pod that the API server refuses to create{quote}")
            }
            Refusal::BrokenPods => {
                format!("{object} is used up by pods that are not Ready: {blamed}")
            }
            Refusal::MissingPods => {
                format!(
                    "{object} is used up, because pods are missing: it expects {expected}, and {healthy} are healthy"
                )
            }
            // The API server spends a budget at once, and its controller counts the pods a moment later.
            Refusal::Spent if healthy > *desired => {
                format!("{object} is spent for now, by evictions that are under way")
            }
            Refusal::Spent => {
                format!(
                    "{object} is spent for now: {healthy} of {expected} pods are healthy, and it needs {desired}"
                )
            }
        }
    }

    fn remedies(&self, refusal: Refusal) -> Vec<Option<Remedy>> {
        let budget = self.budget;
        let blamed = self.blamed.first().cloned();
        // Loosening the numbers does not free an unready pod while the budget has no healthy pod to spare.
        let evict = (!self.is_ready).then(|| Remedy::EvictUnhealthy(budget.object.clone()));
        match refusal {
            Refusal::NeverAllows | Refusal::SeveralBudgets => {
                let scalable = self.workload.clone().filter(remedies::is_scalable);
                let loosen = Remedy::let_one_go(budget, scalable.is_some(), self.healthy);
                // Any other kind of budget raises its target along with the count.
                let helps =
                    self.is_ready && budget.needs_fixed_number && budget.sync_error.is_none();
                let replicas = budget.desired.saturating_add(1);
                let add =
                    |workload| Remedy::AddReplica(workload, self.autoscaler.cloned(), replicas);
                vec![
                    scalable.filter(|_| helps && self.may_add_replica).map(add),
                    evict.or(Some(loosen)),
                    self.operated().map(Remedy::AskOperator),
                ]
            }
            Refusal::BrokenPods if self.died_with().is_some() => vec![evict],
            Refusal::BrokenPods => vec![evict, blamed.map(Remedy::RepairPod)],
            Refusal::NoRoom => vec![blamed.map(Remedy::MakeRoomFor)],
            Refusal::MissingPods => vec![Some(Remedy::FindMissingPods(
                budget.object.namespace.clone(),
            ))],
            Refusal::ReplacementRefused => {
                vec![Some(Remedy::AdmitPods(budget.object.namespace.clone()))]
            }
            Refusal::Operator => vec![Some(Remedy::WaitForOperator)],
            Refusal::NotProcessed => vec![Some(Remedy::WaitForController)],
            Refusal::Spent => vec![Some(Remedy::WaitForReplacement)],
        }
    }
}

fn names(objects: &[ObjectRef], shown: usize) -> String {
    let names: Vec<_> = objects.iter().map(|object| &object.name).collect();
    text::capped_list(&names, shown)
}
