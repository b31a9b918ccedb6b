//! Which pods leave now, and what each of the others waits for.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Taint};
use kube::{ResourceExt, core::SelectorExt};
use offramp::ObjectRef;
use offramp::drain::v1::{RemovalMethod, RemovedPod};
use offramp_disruption::budget::{self, Verdict};
use offramp_disruption::class::{self, Basis, Class};
use offramp_disruption::pod;
use offramp_kinds::capi::DrainBehavior;
use offramp_kinds::{creation_time, deletion_time, is_deleting, node::NodeExt, reference, time};

use super::deadline::Deadline;
use super::{Decision, Removal, Wait};
use crate::{memory::Memory, policy::Policy, snapshot::Snapshot};

const UNREACHABLE_GRACE: u32 = 1;
const UNREACHABLE_PATIENCE: Duration = Duration::from_secs(1);
/// Coming back once can be the scheduler's chance; twice is a loop.
const RETURNS_THAT_MAKE_A_LOOP: u32 = 2;
const PAUSE_IN_A_LOOP: Duration = Duration::from_secs(30);
/// A pod that is created this soon after the start may just have raced the cordon.
const CORDON_RACE: Duration = Duration::from_secs(3);

pub(crate) type Classed = (Arc<Pod>, Class);

pub(crate) fn classify_all(
    snapshot: &Snapshot,
    policy: &Policy,
    fencing: bool,
    now: Timestamp,
) -> Vec<Classed> {
    let unreachable = snapshot
        .node
        .is_unreachable()
        .then_some(UNREACHABLE_PATIENCE);
    let patience = unreachable.or(policy.skip_wait_for_delete);
    let classify = |pod: &Pod| {
        // Fencing exists to remove exactly the pods that an unreachable Node would otherwise keep.
        let patience =
            patience.filter(|_| !fencing || pod.metadata.deletion_grace_period_seconds == Some(0));
        // Whole seconds, as Cluster API counts them, so that its own check agrees.
        let overdue = deletion_time(pod).map(|deadline| time::elapsed(deadline, now).as_secs());
        if !policy.pod_selector.matches(pod.labels()) {
            return Class::skip(Basis::NotSelected);
        }
        if overdue
            .zip(patience)
            .is_some_and(|(overdue, patience)| overdue > patience.as_secs())
        {
            return Class::skip(Basis::LongTerminating);
        }
        let class = class::classify(pod, &snapshot.lookups.surroundings);
        let only_its_object_remains =
            is_deleting(pod) && pod::is_finished_task(pod) && !pod.finalizers().is_empty();
        if class.behavior == DrainBehavior::Drain && only_its_object_remains {
            Class::skip(Basis::Finished)
        } else {
            class
        }
    };
    snapshot
        .pods
        .iter()
        .map(|pod| (pod.clone(), classify(pod)))
        .collect()
}

/// What would stand in the way of this pod if its turn came now.
pub(crate) fn first_obstacle(
    (pod, class): &Classed,
    snapshot: &Snapshot,
    policy: &Policy,
) -> Option<Wait> {
    match class.behavior {
        DrainBehavior::Skip => None,
        _ if is_deleting(&**pod) => Some(Wait::Terminating),
        DrainBehavior::WaitCompleted => Some(Wait::Completion(class.clone())),
        DrainBehavior::Drain => missing_consent(pod, snapshot, policy).or_else(|| {
            match budget::verdict(pod, &snapshot.budgets) {
                Verdict::Free | Verdict::Allowed(_) => None,
                Verdict::Refused(budget) => Some(Wait::Budget(budget.clone())),
                Verdict::Ambiguous(budgets) => Some(Wait::SeveralBudgets(
                    budgets.iter().map(|budget| budget.object.clone()).collect(),
                )),
            }
        }),
    }
}

fn missing_consent(pod: &Pod, snapshot: &Snapshot, policy: &Policy) -> Option<Wait> {
    if !policy.allow_pods_without_controller
        && class::is_lost_for_good(pod, &snapshot.lookups.surroundings)
    {
        return Some(Wait::NoController);
    }
    (!policy.allow_local_data_loss && !pod::is_finished(pod) && !pod::empty_dirs(pod).is_empty())
        .then_some(Wait::LocalData)
}

pub(super) fn decide(
    classed: &[Classed],
    snapshot: &Snapshot,
    policy: &Policy,
    memory: &Memory,
    fencing: bool,
    now: Timestamp,
) -> Decision {
    let is_due = |class: &Class| class.behavior != DrainBehavior::Skip;
    let left = classed.iter().filter(|(_, class)| {
        class.basis == Basis::Finished || (policy.leave_remaining_pods && is_due(class))
    });
    let mut decision = Decision {
        pods_left: left.map(|(pod, _)| reference(&**pod)).collect(),
        ..Decision::default()
    };
    let due: Vec<&Classed> = classed
        .iter()
        .filter(|(_, class)| is_due(class) && !policy.leave_remaining_pods)
        .collect();
    decision.pods_remaining = due.len();

    let judge = Judge {
        snapshot,
        policy,
        memory,
        now,
        deadline: Deadline::new(&due, policy, memory.start),
    };
    let first_group = due.iter().map(|(_, class)| class.order).min();
    let mut budgets_in_use: BTreeSet<String> =
        memory.in_flight.values().flatten().cloned().collect();
    // The pods of an instance that is off have all stopped already, so their order no longer matters.
    for entry in due
        .iter()
        .filter(|(_, class)| fencing || Some(class.order) == first_group)
    {
        let pod = &entry.0;
        let (removal, wait) = if fencing {
            judge.fence(entry)
        } else {
            judge.drain(entry)
        };
        let refusal = memory
            .refusals
            .get(pod::uid(pod))
            .filter(|_| removal.is_some());
        decision.waits.extend(
            refusal
                .map(|_| Wait::Refused)
                .or(wait)
                .map(|wait| (pod.clone(), wait)),
        );

        let Some(removal) = removal.filter(|removal| judge.is_new(removal)) else {
            continue;
        };
        if refusal.is_some_and(|refusal| now < refusal.retry_at) {
            continue;
        }
        // One at a time per budget: the API server would only make parallel ones conflict.
        if removal
            .budget_drawn_on()
            .is_none_or(|budget| budgets_in_use.insert(budget.to_string()))
        {
            decision.removals.push(removal);
        }
    }
    decision
}

impl Removal {
    pub(crate) fn to_proto(&self) -> RemovedPod {
        let overridden = match self.method {
            RemovalMethod::Evicted => Vec::new(),
            _ => self.budgets.clone(),
        };
        RemovedPod {
            pod: Some(reference(&*self.pod)),
            method: self.method.into(),
            budgets: overridden,
        }
    }

    pub(crate) fn budget_drawn_on(&self) -> Option<&ObjectRef> {
        self.budgets
            .first()
            .filter(|_| self.method == RemovalMethod::Evicted)
    }
}

struct Judge<'a> {
    snapshot: &'a Snapshot,
    policy: &'a Policy,
    memory: &'a Memory,
    deadline: Option<Deadline>,
    now: Timestamp,
}

impl Judge<'_> {
    fn fence(&self, (pod, _): &Classed) -> (Option<Removal>, Option<Wait>) {
        if pod.metadata.deletion_grace_period_seconds == Some(0) {
            return (None, Some(Wait::Terminating));
        }
        match missing_consent(pod, self.snapshot, self.policy).filter(|_| !is_deleting(&**pod)) {
            Some(wait) => (None, Some(wait)),
            None => (
                Some(self.removal(pod, RemovalMethod::Fenced, Some(0), Vec::new())),
                None,
            ),
        }
    }

    fn drain(&self, entry: &Classed) -> (Option<Removal>, Option<Wait>) {
        let (pod, class) = entry;
        let unreachable = self.snapshot.node.is_unreachable();
        let own_grace = if unreachable {
            Some(UNREACHABLE_GRACE)
        } else {
            self.policy.grace_period
        };
        let grace = self
            .deadline
            .as_ref()
            .and_then(|deadline| deadline.shortened_grace(pod, own_grace))
            .or(own_grace);
        let returns = self
            .returned_as(pod)
            .and_then(|key| self.memory.returns.get(&key).copied())
            .unwrap_or(0);
        let looping = (returns >= RETURNS_THAT_MAKE_A_LOOP).then_some(Wait::Returning(returns));

        let obstacle = first_obstacle(entry, self.snapshot, self.policy);
        let held_by = match &obstacle {
            None => {
                let age = creation_time(&**pod)
                    .map(|created| time::elapsed(created, self.now))
                    .unwrap_or_default();
                let budgets = match budget::verdict(pod, &self.snapshot.budgets) {
                    Verdict::Allowed(budget) => vec![budget.object.clone()],
                    _ => Vec::new(),
                };
                let eviction = self.removal(pod, RemovalMethod::Evicted, grace, budgets);
                return (
                    Some(eviction).filter(|_| looping.is_none() || age >= PAUSE_IN_A_LOOP),
                    looping,
                );
            }
            Some(Wait::Terminating) => {
                // A second eviction shortens a grace period that no kubelet is there to use.
                let long = pod
                    .metadata
                    .deletion_grace_period_seconds
                    .is_some_and(|seconds| seconds > UNREACHABLE_GRACE.into());
                let shorten = unreachable && long && class.behavior == DrainBehavior::Drain;
                return (
                    shorten.then(|| self.removal(pod, RemovalMethod::Evicted, grace, Vec::new())),
                    looping.or(obstacle),
                );
            }
            Some(Wait::Budget(budget)) => vec![budget.object.clone()],
            Some(Wait::SeveralBudgets(budgets)) => budgets.clone(),
            Some(_) => return (None, obstacle),
        };
        let overdue = self
            .deadline
            .as_ref()
            .is_some_and(|deadline| self.now >= deadline.last_moment(entry, own_grace));
        (
            overdue.then(|| self.removal(pod, RemovalMethod::BudgetOverridden, grace, held_by)),
            obstacle,
        )
    }

    fn removal(
        &self,
        pod: &Arc<Pod>,
        method: RemovalMethod,
        grace: Option<u32>,
        budgets: Vec<ObjectRef>,
    ) -> Removal {
        let returned_as = self.returned_as(pod).filter(|_| !is_deleting(&**pod));
        Removal {
            pod: pod.clone(),
            method,
            grace,
            budgets,
            returned_as,
        }
    }

    fn is_new(&self, removal: &Removal) -> bool {
        let uid = pod::uid(&removal.pod);
        let accepted = |method| {
            self.memory
                .accepted
                .contains(&(uid.to_owned(), method, removal.grace))
        };
        // Our own eviction spends the budget before the watch shows the pod leaving.
        let evicted =
            removal.method == RemovalMethod::BudgetOverridden && accepted(RemovalMethod::Evicted);
        !self.memory.in_flight.contains_key(uid) && !accepted(removal.method) && !evicted
    }

    fn returned_as(&self, pod: &Pod) -> Option<String> {
        let cordon = Taint {
            key: "node.kubernetes.io/unschedulable".into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        };
        let margin = if pod::tolerates(pod, &cordon) {
            Duration::ZERO
        } else {
            CORDON_RACE
        };
        let arrived_late = creation_time(pod)? > time::later(self.memory.start, margin);
        arrived_late.then(|| {
            pod::workload(pod)
                .unwrap_or_else(|| reference(pod))
                .to_string()
        })
    }
}
