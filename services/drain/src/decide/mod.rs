//! The drain's next move, as a pure function of an observation, the policy, the call's memory and the time.
//!
//! A drain cordons the Node, removes its pods by order group, waits for volumes and for load balancers, and then stops
//! the DaemonSets' pods that ask for that.
//! Each decision works the stage out anew, so a pod that arrives late takes the drain back to evicting. No pod is
//! touched until the observation shows the cordon, except by EndSurges, which does not cordon.
//!
//! The caller must record each request in [`Memory`] before it decides again, or the request is decided on twice.

mod budget_rounds;
mod classes;
mod deadline;
mod memory;
mod planned;
mod pods;
mod reply;
mod stop_last;
mod surge;
mod surge_steps;
#[cfg(test)]
mod tests;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::ObjectRef;
use offramp::drain::v1::{self, DrainStage, PlannedPod, RemovalMethod, RemovedPod};
use offramp_disruption::budget::{self, Budget, BudgetRuling};
use offramp_disruption::{class::Basis, pod};
use offramp_kinds::node::{EXCLUDE_FROM_LOAD_BALANCERS, NodeExt, out_of_service_taint};
use offramp_kinds::{reference, time};

pub(crate) use memory::{Answered, LONG_SILENCE, Memory, NodeWrite};
pub(crate) use reply::{Reply, ReplyKind};
pub(crate) use surge::{
    PatchOutcome, PodChange, PodPatch, Remark, SurgeMemory, SurgeWait, Withdrawal,
    WithdrawalMemory, WithdrawalOutcome, why_unavailable,
};
pub(crate) use volumes::HeldVolume;

use crate::read::{Observation, Wanted};
use crate::request::Policy;

#[derive(Clone, Debug, Default)]
pub(crate) struct Decision {
    pub stage: DrainStage,
    /// While this is set, the decision has no removals and no patches.
    pub node_change: Option<NodeChange>,
    /// The Node is still to leave the load balancers, but nobody has asked for the drain to wait for that.
    pub label_afterwards: bool,
    pub removals: Vec<PodRemoval>,
    /// Forced removals that are due, and that the caller has yet to put on record.
    pub to_force: Vec<RemovedPod>,
    /// The pods that are leaving or about to, and that nothing recreates or that lose an emptyDir.
    pub losses: Vec<PlannedPod>,
    pub patches: Vec<PodPatch>,
    /// Pods that have outlasted their grace periods, and whose deletion is to be tried as a dry run.
    pub trials: Vec<Arc<Pod>>,
    /// A pod is due to be isolated, and the caller has yet to note that.
    pub wants_surge: bool,
    /// By pod UID.
    pub remarks: BTreeMap<String, Remark>,
    /// Isolated pods that can be neither evicted nor returned to their ReplicaSets, and why.
    pub stranded: Vec<(Arc<Pod>, String)>,
    pub wanted: BTreeSet<Wanted>,
    /// One for each pod that remains.
    pub waits: Vec<(Arc<Pod>, Wait)>,
    /// When the hard deadline deletes each pod that a budget holds, by the text of the pod's reference.
    pub delete_times: BTreeMap<String, Timestamp>,
    /// The pods of the order group whose turn it is.
    pub first_group: Vec<ObjectRef>,
    pub volumes: Vec<HeldVolume>,
    /// Left on purpose, although Cluster API would wait for them.
    pub pods_left: Vec<ObjectRef>,
    pub volumes_left: Vec<ObjectRef>,
    /// Whether `pods_left`, or `volumes_left`, has entries because the timeout of that stage is used up.
    pub pods_timed_out: bool,
    pub volumes_timed_out: bool,
    /// Only pods that are stopped last remain.
    pub is_stopping_last: bool,
    /// The keys in `Memory::returns` of the DaemonSets whose pods are seen to stop.
    pub stopped_last: Vec<String>,
}

pub(crate) struct Situation<'a> {
    pub observed: &'a Observation,
    pub policy: &'a Policy,
    pub memory: &'a Memory,
    pub now: Timestamp,
}

impl Situation<'_> {
    fn is_fencing(&self) -> bool {
        self.policy
            .fence_until
            .is_some_and(|until| self.now <= until)
            && !self.observed.node.is_ready()
    }

    /// The pods that remain are left on the Node.
    fn gives_up(&self) -> bool {
        self.policy.leave_remaining_pods
            || is_used_up(self.policy.drain_timeout, self.memory.evicting_time)
    }

    fn is_node_lost(&self) -> bool {
        self.memory.is_node_lost(self.now)
    }

    fn budget_ruling(&self, pod: &Pod) -> BudgetRuling<'_> {
        match self.may_use_own_slot(pod) {
            true => BudgetRuling::Free,
            false => budget::ruling(pod, &self.observed.budgets),
        }
    }

    fn is_held(&self, pod: &Pod) -> bool {
        let ruling = self.budget_ruling(pod);
        !matches!(ruling, BudgetRuling::Free | BudgetRuling::Allowed(_))
    }

    /// Waiting will not free the pod: its budget never allows an eviction, or it has several.
    fn is_held_for_good(&self, pod: &Pod) -> bool {
        match self.budget_ruling(pod) {
            BudgetRuling::Refused(budget) => budget.never_allows(),
            ruling => matches!(ruling, BudgetRuling::Ambiguous(_)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodeChange {
    Cordon,
    MarkOutOfService,
    LeaveLoadBalancers,
    /// Add the taint that keeps DaemonSets' pods away.
    Close,
}

#[derive(Clone, Debug)]
pub(crate) struct PodRemoval {
    pub pod: Arc<Pod>,
    pub method: RemovalMethod,
    /// The grace period in seconds. None leaves the pod its own.
    pub grace: Option<u32>,
    /// `grace` is what is left of a hard deadline.
    pub is_cut_by_deadline: bool,
    /// The budget that an eviction draws on, or those that a deletion overrides.
    pub budgets: Vec<ObjectRef>,
    /// A "signal" is an eviction that the budget is expected to refuse. Some operators move their pod only once their
    /// webhook has seen an attempt to evict it, so it is sent all the same.
    pub is_signal: bool,
    /// Set if the pod came to the Node after the drain began, or is stopped last: its key in `Memory::returns`.
    pub returned_as: Option<String>,
    pub why_no_surge: Option<String>,
    /// If set, the pod is withdrawn, and is not evicted yet.
    pub withdrawal: Option<Withdrawal>,
    /// For an isolated pod: why it is not withdrawn, if it is not.
    pub traffic: Option<v1::Withdrawal>,
}

impl PodRemoval {
    pub(crate) fn is_forced(&self) -> bool {
        self.method != RemovalMethod::Evicted
    }

    pub(crate) fn to_proto(&self) -> RemovedPod {
        let overridden = self.is_forced().then(|| self.budgets.clone());
        RemovedPod {
            pod: Some(reference(&*self.pod)),
            method: self.method.into(),
            budgets: overridden.unwrap_or_default(),
            grace_period_seconds: self.grace.filter(|_| self.is_cut_by_deadline),
        }
    }

    pub(crate) fn budget_drawn_on(&self) -> Option<&ObjectRef> {
        self.budgets.first().filter(|_| !self.is_forced())
    }
}

/// Why a pod is still there.
#[derive(Clone, Debug)]
pub(crate) enum Wait {
    Terminating,
    Completion(Basis),
    NoController,
    LocalData,
    Budget(Budget),
    SeveralBudgets(Vec<ObjectRef>),
    /// Nothing holds it but the request itself. `Memory::requests` says how that stands.
    Request,
    EarlierGroup {
        own: i32,
        first: i32,
    },
    /// Its workload has put a pod back on the cordoned Node this many times. A preview does not know how many.
    Returning(Option<u32>),
    /// It has just come to the cordoned Node, and waits for any others that raced it.
    RacedCordon,
    /// Its Node turned `Unknown` just before the drain, so it is not known yet whether the pod needs its grace period.
    SilentNode,
    Surge(SurgeWait),
}

pub(crate) fn refusing_budgets(
    waits: &[(Arc<Pod>, Wait)],
) -> impl Iterator<Item = (&Pod, &Budget)> {
    waits.iter().filter_map(|(pod, wait)| match wait {
        Wait::Budget(budget) => Some((&**pod, budget)),
        Wait::Surge(SurgeWait::Budget(budget)) => Some((&**pod, &**budget)),
        _ => None,
    })
}

impl Decision {
    /// A pod's blocker depends on a read that has not been answered yet.
    pub(crate) fn awaits_deployments(&self) -> bool {
        let is_reading =
            |(_, wait): &(_, Wait)| matches!(wait, Wait::Surge(SurgeWait::Reading(None)));
        self.waits.iter().any(is_reading) || self.remarks.values().any(|it| *it == Remark::MayOffer)
    }
}

pub(crate) fn decide(
    observed: &Observation,
    policy: &Policy,
    memory: &Memory,
    now: Timestamp,
) -> Decision {
    let node = &observed.node;
    let situation = Situation {
        observed,
        policy,
        memory,
        now,
    };
    let classified = situation.classify_all();
    let mut decision = situation.decide_pods(&classified);
    if policy.only_ends_surges {
        decision.stage = match decision.waits.len() {
            0 => DrainStage::Drained,
            _ => DrainStage::Evicting,
        };
        return decision;
    }

    decision.node_change = if !node.is_cordoned() {
        Some(NodeChange::Cordon)
    } else if situation.is_fencing() && !node.is_out_of_service() {
        Some(NodeChange::MarkOutOfService)
    } else {
        None
    };
    // A timeout ends the wait for a change that is refused, as it ends any other.
    if situation.gives_up() && decision.node_change == memory.refused_change {
        decision.node_change = None;
    }
    if let Some(announced) = &policy.announced {
        hold_back_unannounced(&mut decision, observed, announced);
    }
    if decision.node_change.is_some() {
        decision.removals.clear();
        decision.patches.clear();
    }
    decision.trials = situation.trials(&decision.waits);
    decision.losses = situation.losses(&classified, &decision.removals);
    if policy.surge.must_announce {
        decision.wants_surge = decision.patches.iter().any(PodPatch::isolates);
        decision.patches.retain(|patch| !patch.isolates());
    }
    if decision.node_change.is_some() || !decision.waits.is_empty() || !decision.to_force.is_empty()
    {
        return Decision {
            stage: DrainStage::Evicting,
            ..decision
        };
    }

    // A lost Node has no kubelet to unmount its volumes, so waiting is of no use. The exception is a Node with the
    // out-of-service taint, whose volumes Kubernetes detaches without an unmount.
    if !policy.skip_volume_wait && (!situation.is_node_lost() || node.is_out_of_service()) {
        (decision.volumes, decision.volumes_left) = volumes::still_attached(observed, &classified);
    }
    if is_used_up(policy.volume_timeout, memory.volume_wait_time) {
        decision.volumes_timed_out = !decision.volumes.is_empty();
        let abandoned = decision.volumes.drain(..).map(|held| held.volume);
        decision.volumes_left.extend(abandoned);
    }
    if !decision.volumes.is_empty() {
        decision.wanted.extend(volumes::wanted(observed));
    }
    let needs_label = policy.load_balancer_wait.is_some()
        && !node.labels().contains_key(EXCLUDE_FROM_LOAD_BALANCERS);
    let wait = policy.load_balancer_wait.unwrap_or_default();
    let empty_for = time::elapsed(memory.pods_gone.unwrap_or(now), now);
    let balancers_pending = !wait.is_zero() && (needs_label || empty_for < wait);
    if needs_label && (balancers_pending || !decision.volumes.is_empty()) {
        decision.node_change = Some(NodeChange::LeaveLoadBalancers);
    } else {
        decision.label_afterwards = needs_label;
    }
    decision.stage = match (decision.volumes.is_empty(), balancers_pending) {
        (false, _) => DrainStage::WaitingForVolumes,
        (true, true) => DrainStage::WaitingForLoadBalancers,
        (true, false) => DrainStage::Drained,
    };
    if decision.stage == DrainStage::Drained {
        situation.stop_last(&classified, &mut decision);
    }
    if decision.is_stopping_last {
        decision.stage = DrainStage::Evicting;
        decision.trials = situation.trials(&decision.waits);
        if let Some(announced) = &policy.announced {
            hold_back_unannounced(&mut decision, observed, announced);
        }
    }
    decision
}

pub(crate) fn granted_grace(pod: &Pod) -> Duration {
    let seconds = pod.metadata.deletion_grace_period_seconds;
    Duration::from_secs(seconds.unwrap_or(0).unsigned_abs())
}

fn is_used_up(limit: Option<Duration>, used: Duration) -> bool {
    limit.is_some_and(|limit| used >= limit)
}

/// Lists in `to_force` the pods that are due to be forced and are not in `announced`. If there are any, it takes every
/// deletion and the out-of-service taint out of the decision.
fn hold_back_unannounced(
    decision: &mut Decision,
    observed: &Observation,
    announced: &[RemovedPod],
) {
    let forced = decision.removals.iter().filter(|it| it.is_forced());
    let mut due: Vec<RemovedPod> = forced.map(PodRemoval::to_proto).collect();
    // Kubernetes itself forces every pod that does not tolerate the taint, even one that drain would leave.
    let would_taint = decision.node_change == Some(NodeChange::MarkOutOfService);
    let taint = out_of_service_taint();
    for pod in &observed.pods {
        let fenced = RemovedPod {
            pod: Some(reference(&**pod)),
            method: RemovalMethod::Fenced.into(),
            ..RemovedPod::default()
        };
        if would_taint && !pod::tolerates(pod, &taint) && !due.contains(&fenced) {
            due.push(fenced);
        }
    }
    let is_same = |a: &RemovedPod, b: &RemovedPod| a.pod == b.pod && a.method == b.method;
    due.retain(|due| !announced.iter().any(|it| is_same(it, due)));
    if due.is_empty() {
        return;
    }
    decision.to_force = due;
    decision.removals.retain(|it| !it.is_forced());
    if would_taint {
        decision.node_change = None;
    }
}
