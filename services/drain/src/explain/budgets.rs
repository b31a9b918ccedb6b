//! What the rulebook says about a budget's refusal, from a drain's data.

use k8s_openapi::api::core::v1::Pod;
use offramp::Blocker;
use offramp_disruption::refusal::{self, Down, Held, Refusal, Verdict};
use offramp_disruption::remedies::{PodAutoscaler, Remedy};
use offramp_disruption::{budget::Budget, pod};
use offramp_kinds::{is_deleting, node::NodeExt, reference, time};

use super::{Explainer, OPERATOR_PATIENCE};
use crate::decide::Situation;
use crate::request::SurgeSwitch;

/// Each held pod is explained by itself, so the work for one must not grow with its budget.
const UNREADY_PEERS_EXAMINED: usize = 200;

impl Explainer<'_> {
    pub(super) fn several_budgets(&self, pod: &Pod) -> Blocker {
        let selecting = self.observed.budgets.iter().filter(|it| it.selects(pod));
        self.blocker(pod, Verdict::of_overlap(selecting.collect()))
    }

    /// The blocker for a pod that `budget` refuses. The budget is always its first cause.
    pub(super) fn budget(&self, pod: &Pod, budget: &Budget, offers_surge: bool) -> Blocker {
        let peers = self.peers.of(budget).iter().take(UNREADY_PEERS_EXAMINED);
        let others = peers
            .map(|it| &**it)
            .filter(|it| pod::uid(it) != pod::uid(pod));
        let down = others
            .chain([pod])
            .filter_map(|it| Some((it, self.why_down(it)?)));
        let (refusal, first) = refusal::diagnose(budget, pod::has_operator(pod), down.clone());
        let unschedulable = first.and_then(pod::unschedulable);
        let mut blamed = Vec::from_iter(first.map(reference));
        if refusal == Refusal::BrokenPods {
            blamed = down.map(|(peer, _)| reference(peer)).collect();
            blamed.sort_by(|a, b| a.name.cmp(&b.name));
        }

        let (observed, policy) = (self.observed, self.policy);
        let situation = Situation {
            observed,
            policy,
            memory: self.memory,
            now: self.now,
        };
        let workload = pod::workload(pod);
        let is_its = |autoscaler: &&PodAutoscaler| Some(&autoscaler.workload) == workload.as_ref();
        let autoscalers = self.peers.autoscalers_in(pod::namespace(pod));
        // Where it can, the command is for the cluster that the reader is looking at.
        let switch = match &policy.surge.switch {
            SurgeSwitch::Machine(machine) => Some(machine.clone()),
            _ => workload.clone(),
        };
        let held = Held {
            budget,
            healthy: self.peers.healthy(budget),
            blamed,
            quote: unschedulable.and_then(|it| it.message.as_deref().or(it.reason.as_deref())),
            has_operator: pod::has_operator(pod),
            is_ready: pod::is_ready(pod),
            dead_node: (!observed.node.is_ready()).then(|| pod::node(pod)),
            surge_switch: switch.filter(|_| offers_surge),
            may_add_replica: autoscalers.is_some() && !situation.must_run_alone(pod),
            autoscaler: autoscalers.and_then(|all| all.iter().find(is_its)),
            workload,
        };
        let mut verdict = held.verdict(refusal);
        let is_late =
            refusal == Refusal::Operator && self.memory.evicting_time >= OPERATOR_PATIENCE;
        if is_late {
            verdict.message += &format!(", and it has had over {}", time::brief(OPERATOR_PATIENCE));
            verdict
                .remedies
                .retain(|it| !matches!(it, Remedy::WaitForOperator));
            verdict
                .remedies
                .extend(held.operated().map(Remedy::AskOperator));
        }
        let mut blocker = self.blocker(pod, verdict);
        blocker.waiting_can_help &= !is_late;
        let since = unschedulable.and_then(|it| it.last_transition_time.as_ref());
        blocker.with_since(since.map(|since| time::to_proto(since.0)))
    }

    fn why_down(&self, pod: &Pod) -> Option<Down> {
        if pod::is_ready(pod) || is_deleting(pod) || pod::is_finished(pod) {
            None
        } else if pod::unschedulable(pod).is_some() {
            Some(Down::Unschedulable)
        } else {
            (!pod::is_starting(pod, self.now)).then_some(Down::Broken)
        }
    }

    fn blocker(&self, pod: &Pod, verdict: Verdict) -> Blocker {
        let (reason, _) = verdict.refusal.names();
        let mut blocker = Blocker::lasting(reason, reference(pod), verdict.message);
        blocker.waiting_can_help = verdict.refusal.waiting_can_help();
        let remedy = self.reader().offer(&verdict.remedies);
        blocker.with_causes(verdict.related).with_remedy(remedy)
    }
}
