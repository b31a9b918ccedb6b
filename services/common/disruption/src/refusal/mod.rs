//! Why a budget refuses an eviction, what that is called, and what cures it.
//!
//! [`diagnose`] is cheap, and takes pods in whatever form its caller has them. [`Held::verdict`] adds words and remedies.

mod cures;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use offramp::{BlockerReason, ObjectRef, scale_planner::v1::Cause, text};

use crate::budget::Budget;
use crate::remedies::{self, Leaver, Remedy};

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
    /// It waits for a pod that the API server refuses to create, or to bind to a Node.
    ReplacementRefused,
    /// It waits for a pod whose scheduling gates stay shut.
    GatedPod,
    BrokenPods,
    /// It waits for a StatefulSet's pod, which is replaced only once it is gone and does not go.
    StuckPod,
    /// Pods that it counts on do not exist.
    MissingPods,
    /// It waits for pods that are on their way.
    Spent,
}

/// Why one of a budget's pods is not going to become healthy. The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Down {
    /// The API server refuses to create its replacement, or to bind that to a Node.
    Refused,
    Unschedulable,
    Gated,
    Broken,
    /// It is stuck terminating, and its replacement waits for that.
    Stuck,
    /// It has been evicted, and nothing replaces it.
    NotReplaced,
    /// It is only an object, and nobody's replacement: it has finished, is stuck terminating, or is bare and gated.
    Ended,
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
    let mut may_be_healthy = budget.expected;
    for (pod, why) in down {
        may_be_healthy -= i32::from(why == Down::Ended);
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
        Some((pod, Down::Gated)) => (Refusal::GatedPod, Some(pod)),
        Some((pod, Down::Stuck)) => (Refusal::StuckPod, Some(pod)),
        Some((_, Down::NotReplaced)) => (Refusal::NeverAllows, None),
        // Under a number in `minAvailable`, the controller expects every pod that exists, even one that has ended.
        _ if budget.needs_fixed_number && budget.desired >= may_be_healthy => {
            (Refusal::NeverAllows, None)
        }
        _ => (Refusal::Spent, None),
    }
}

impl Refusal {
    /// The refusal, for a caller that knows that no pod is on its way. A budget with a number in `minAvailable` expects
    /// only pods that exist, so it misses none: those that are not healthy have ended.
    pub fn at_rest(self, budget: &Budget) -> Self {
        match self {
            Self::Spent if budget.needs_fixed_number => Self::NeverAllows,
            Self::Spent => Self::MissingPods,
            other => other,
        }
    }

    /// The refusal, for a caller that knows that the API server refuses to create one of the budget's pods. A pod that
    /// does not exist makes a number in `minAvailable` look as if it could never be met.
    pub fn with_refused_pods(self, budget: &Budget) -> Self {
        match self {
            Self::NeverAllows if budget.needs_fixed_number && budget.sync_error.is_none() => {
                Self::ReplacementRefused
            }
            Self::Spent | Self::MissingPods => Self::ReplacementRefused,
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
            Self::NoRoom | Self::GatedPod => (Reason::ReplacementUnschedulable, Cause::NoRoom),
            Self::ReplacementRefused => (Reason::ReplacementRefused, Cause::ReplacementRefused),
            Self::BrokenPods | Self::StuckPod | Self::MissingPods => {
                (Reason::BudgetHeldByUnhealthyPods, Cause::BrokenWorkload)
            }
            Self::NotProcessed | Self::Spent => (Reason::BudgetSpent, Cause::Unspecified),
        }
    }

    pub fn waiting_can_help(self) -> bool {
        matches!(self, Self::Operator | Self::NotProcessed | Self::Spent)
    }

    /// Where one pod finds no Node, is gated or is refused, an extra one would fare no better.
    pub fn surge_may_cure(self) -> bool {
        !matches!(
            self,
            Self::SeveralBudgets | Self::NoRoom | Self::GatedPod | Self::ReplacementRefused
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

/// Sorts the budgets of one pod so that the one to keep comes first: an operator's, which would be made again, and
/// then the one that covers the most pods.
pub fn sort_to_keep(budgets: &mut [&Budget]) {
    budgets.sort_by_key(|it| {
        (
            it.custom_owner.is_none(),
            Reverse(it.expected),
            &it.object.name,
        )
    });
}

/// A budget's pods on the Node that is drained.
#[derive(Clone, Copy, Default)]
pub struct Leaving {
    ready: i32,
    /// The Ready pods that no controller of Kubernetes' own is sure to replace. An eviction may fail a Job for good.
    without_replacement: i32,
    has_unready: bool,
}

impl Leaving {
    pub fn add(&mut self, is_ready: bool, workload: Option<&ObjectRef>) {
        let is_replaced = workload.is_some_and(remedies::is_scalable);
        self.ready += i32::from(is_ready);
        self.without_replacement += i32::from(is_ready && !is_replaced);
        self.has_unready |= !is_ready;
    }

    /// After that many of the Ready pods have left, and were not replaced.
    pub fn less(self, gone: i32) -> Self {
        let less = |count: i32| count.saturating_sub(gone.max(0)).max(count.min(1));
        Self {
            ready: less(self.ready),
            without_replacement: less(self.without_replacement),
            ..self
        }
    }
}

/// A pod that a budget holds.
pub struct Held<'a> {
    pub leaver: Leaver<'a>,
    pub is_ready: bool,
    /// The name of its Node, if that is not Ready.
    pub dead_node: Option<&'a str>,
    pub budget: &'a Budget,
    /// The other budgets that select the pod.
    pub overlapping: &'a [&'a Budget],
    /// How many of the budget's pods are healthy.
    pub healthy: i32,
    /// Each of the budget's pods is known to have a controller with a count of replicas.
    pub is_countable: bool,
    pub leaving: Leaving,
    /// The pods that [`diagnose`] blames.
    pub blamed: Vec<ObjectRef>,
    /// The scheduler's words about the first of them, or the API server's about a pod that it refuses.
    pub quote: Option<&'a str>,
    /// What would get the refused pod admitted, if that is known.
    pub admitting: Vec<Remedy>,
    /// What to annotate, if surge is off and would get the pod past the budget.
    pub surge_switch: Option<ObjectRef>,
    /// False if one more such pod is known to find no Node, or to be refused.
    pub has_room: bool,
}

impl Held<'_> {
    pub fn verdict(&self, refusal: Refusal) -> Verdict {
        let mut message = self.message(refusal);
        if let (Refusal::NeverAllows | Refusal::BrokenPods, Some(node)) =
            (refusal, self.died_with())
        {
            message = format!("Node {node} is dead (it is not Ready), and {message}");
        }
        if refusal == Refusal::NeverAllows && self.is_ready && !self.has_room {
            message += &match self.quote {
                Some(words) => format!("; if its pods must stay up, first end the refusal of their replacements: {words}"),
                None => "; the other Nodes have no room for its pods, so add a Node first if they must stay up".to_owned(),
            };
        }
        if matches!(refusal, Refusal::NeverAllows | Refusal::MissingPods)
            && self.loses_replacement()
        {
            message += "; it selects a label that the template lacks, so no new pod counts";
        }
        let mut related = self.budgets();
        related.extend(self.operated().filter(|_| refusal == Refusal::Operator));
        related.extend_from_slice(&self.blamed);
        Verdict {
            refusal,
            message,
            related,
            remedies: self.remedies(refusal),
        }
    }

    /// The object through which an operator (a controller, not a person) manages the budget or the pod.
    pub fn operated(&self) -> Option<ObjectRef> {
        let workload = self
            .leaver
            .workload
            .as_ref()
            .filter(|_| self.leaver.has_operator);
        self.budget.custom_owner.as_ref().or(workload).cloned()
    }

    fn budgets(&self) -> Vec<ObjectRef> {
        let budgets = [&self.budget].into_iter().chain(self.overlapping);
        budgets.map(|it| it.object.clone()).collect()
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
            Refusal::SeveralBudgets => {
                let names = text::escape_backticks(&names(&self.budgets(), 4));
                format!(
                    "the budgets {names} all select the pod, and Kubernetes then refuses every eviction"
                )
            }
            Refusal::NeverAllows => {
                let why = match &self.budget.sync_error {
                    Some(error) => &format!("its controller says: {error}"),
                    None if *expected == 0 => {
                        "it cannot count pods that have no scalable controller"
                    }
                    None if desired >= expected => {
                        &format!("it needs {desired} healthy, and there are {expected} in all")
                    }
                    None => &format!(
                        "it needs {desired} healthy, and its other pods do not run or would not be replaced"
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
                format!("{object} needs a new pod, which the API server refuses{quote}")
            }
            Refusal::GatedPod => {
                format!("{object} waits for pod {blamed}, which a scheduling gate holds back")
            }
            Refusal::StuckPod => {
                format!(
                    "{object} waits for the replacement of pod {blamed}, which is stuck terminating"
                )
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
}

fn names(objects: &[ObjectRef], shown: usize) -> String {
    let names: Vec<_> = objects.iter().map(|object| &object.name).collect();
    text::capped_list(&names, shown)
}
