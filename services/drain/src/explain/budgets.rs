//! What the rulebook says about a held pod, from a drain's data.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::{Blocker, ObjectRef};
use offramp_clusters::ExtraPod;
use offramp_disruption::class::{self, Basis};
use offramp_disruption::deployment::RefusedCreation;
use offramp_disruption::refusal::{self, Down, Held, Leaving, Refusal, Verdict};
use offramp_disruption::remedies::{Leaver, PodAutoscaler, Remedy};
use offramp_disruption::{budget::Budget, eligibility::Terms, pod};
use offramp_forecast::quota;
use offramp_kinds::{creation_time, deletion_time, is_deleting, node::NodeExt, reference, time};
use offramp_kinds::{patience::PAST_ITS_END, refusal::Rejecter};

use super::Explainer;
use crate::decide::Situation;
use crate::request::SurgeSwitch;

/// Each held pod is explained by itself, so the work for one must not grow with its budget.
const UNREADY_PEERS_EXAMINED: usize = 200;
/// The disruption controller may count an evicted pod as down for this long, even if the eviction failed.
const MISSING_AFTER: Duration = Duration::from_secs(120);
/// How long a scheduling gate's controller gets to lift it.
const GATED_AFTER: Duration = Duration::from_secs(60);

impl Explainer<'_> {
    pub(super) fn several_budgets(&self, pod: &Pod) -> Blocker {
        let mut selecting: Vec<_> = self
            .observed
            .budgets
            .iter()
            .filter(|it| it.selects(pod))
            .collect();
        refusal::sort_to_keep(&mut selecting);
        let Some((kept, overlapping)) = selecting.split_first() else {
            return self.request(pod);
        };
        let terms = self.terms_of(pod);
        let held = Held {
            overlapping,
            ..self.held(pod, kept, terms.as_ref())
        };
        self.blocker(pod, held.verdict(Refusal::SeveralBudgets))
    }

    /// The blocker for a pod that `budget` refuses. The budget is always its first cause.
    pub(super) fn budget(&self, pod: &Pod, budget: &Budget, offers_surge: bool) -> Blocker {
        let peers = self.peers.of(budget);
        let others = peers
            .unwrap_or_default()
            .iter()
            .take(UNREADY_PEERS_EXAMINED)
            .map(|it| &**it);
        let others = others.filter(|it| pod::uid(it) != pod::uid(pod));
        let down = others
            .clone()
            .chain([pod])
            .filter_map(|it| Some((it, self.why_down(it)?)));
        let (mut refusal, first) = refusal::diagnose(budget, pod::has_operator(pod), down.clone());
        let unschedulable = first
            .filter(|_| matches!(refusal, Refusal::NoRoom | Refusal::ReplacementRefused))
            .and_then(pod::unschedulable);
        let mut blamed = Vec::from_iter(first.map(reference));
        if refusal == Refusal::BrokenPods {
            blamed = down
                .filter(|(_, why)| *why == Down::Broken)
                .map(|(peer, _)| reference(peer))
                .collect();
            blamed.sort_by(|a, b| a.name.cmp(&b.name));
        }

        let terms = self.terms_of(pod);
        let refused = terms
            .as_ref()
            .and_then(|it| it.refused.as_ref())
            .or(self.peers.refused_for(budget, pod));
        let is_none_on_its_way =
            peers.is_some() && others.clone().all(|it| self.why_down(it).is_some());
        let has_stood = budget
            .changed
            .is_some_and(|since| time::elapsed(since, self.now) >= MISSING_AFTER);
        let passes = refused.and_then(|it| self.why_it_may_pass(it, pod));
        if refused.is_some() {
            refusal = match refusal.with_refused_pods(budget) {
                Refusal::ReplacementRefused if passes.is_some() => Refusal::Spent,
                other => other,
            };
        } else if is_none_on_its_way && has_stood && budget.healthy <= budget.desired {
            refusal = refusal.at_rest(budget);
        }
        let passes = passes.filter(|_| refusal == Refusal::Spent);
        let refused = refused.filter(|_| refusal == Refusal::ReplacementRefused);

        // Where it can, the command is for the cluster that the reader is looking at.
        let switch = match &self.policy.surge.switch {
            SurgeSwitch::Machine(machine) => Some(machine.clone()),
            _ => pod::workload(pod),
        };
        let scheduler_says =
            unschedulable.and_then(|it| it.message.as_deref().or(it.reason.as_deref()));
        let held = self.held(pod, budget, terms.as_ref());
        // A controller keeps the words of its first failure, so a dry run knows better.
        let rehearsed = self.peers.extra_pod_beside(pod).rejection();
        let refusal_says =
            refused.map(|it| rehearsed.map_or(&it.message, |it| &it.message).as_str());
        let quote = scheduler_says.or(refusal_says).or(held.quote);
        let held = Held {
            blamed,
            quote,
            admitting: quote.map(|it| self.admitting(pod, it)).unwrap_or_default(),
            surge_switch: switch
                .filter(|_| offers_surge && self.admits_extra_pod(pod) && passes.is_none()),
            ..held
        };
        let blocker = self
            .blocker(pod, held.verdict(refusal))
            .with_addition(passes.unwrap_or_default());
        let since = unschedulable.and_then(|it| Some(it.last_transition_time.as_ref()?.0));
        blocker.with_since(
            since
                .or(refused.and_then(|it| it.since))
                .map(time::to_proto),
        )
    }

    pub(super) fn returning_remedy(&self, pod: &Pod) -> String {
        self.reader()
            .offer(&self.leaver(pod, self.terms_of(pod).as_ref()).skip())
    }

    pub(super) fn completion_remedy(&self, pod: &Pod, basis: &Basis) -> String {
        let terms = self.terms_of(pod);
        self.reader().offer(
            &self
                .leaver(pod, terms.as_ref())
                .stop_waiting(basis, pod::runs_for_ever(pod)),
        )
    }

    /// The end of a message, if the refusal needs nobody.
    fn why_it_may_pass(&self, refused: &RefusedCreation, pod: &Pod) -> Option<&'static str> {
        // A quota counts an evicted pod until it has stopped. Its controller doubles the pause between tries, so the
        // replacement may be refused for as long again.
        let is_recent = |since| time::elapsed(since, self.now) < 2 * pod::grace_period(pod);
        match self.peers.extra_pod_beside(pod) {
            ExtraPod::Admitted => Some(
                "; a new pod was refused but would be admitted now, and its controller will try again",
            ),
            extra if extra.rejection_of_replacement().is_some() => None,
            _ => (refused.is_over_quota() && refused.since.is_some_and(is_recent)).then_some(
                "; a full quota admits the replacement once the evicted pod has stopped",
            ),
        }
    }

    /// What would end the refusal of a new pod like this one.
    fn admitting(&self, pod: &Pod, quote: &str) -> Vec<Remedy> {
        let namespace = pod::namespace(pod);
        let rejecter = self
            .peers
            .extra_pod_beside(pod)
            .rejection()
            .map(|it| &it.by);
        match (self.peers.down_webhook_in(quote), rejecter) {
            (Some(webhook), _) => webhook.remedies(),
            (_, Some(Rejecter::Quota(own))) => vec![quota::raise(
                namespace,
                own,
                self.peers.refusals_by_quotas(namespace),
            )],
            (_, Some(Rejecter::PodSecurity)) => vec![
                Remedy::LiftPodSecurity(namespace.to_owned()),
                Remedy::SatisfyAdmission,
            ],
            _ => Vec::new(),
        }
    }

    fn held<'a>(&'a self, pod: &'a Pod, budget: &'a Budget, terms: Option<&'a Terms>) -> Held<'a> {
        let mut leaving = Leaving::default();
        for other in self.observed.pods.iter().filter(|it| budget.selects(it)) {
            if !is_deleting(&**other)
                && !pod::is_finished(other)
                && class::daemon_set(other).is_none()
            {
                leaving.add(pod::is_ready(other), pod::workload(other).as_ref());
            }
        }
        let rejection = self.peers.extra_pod_beside(pod).rejection_of_replacement();
        let refusal_of_replacement = rejection.map(|it| it.message.as_str());
        Held {
            leaver: self.leaver(pod, terms),
            is_ready: pod::is_ready(pod),
            dead_node: (!self.observed.node.is_ready()).then(|| pod::node(pod)),
            budget,
            overlapping: &[],
            healthy: self.peers.healthy(budget),
            is_countable: self.peers.is_countable(budget),
            leaving,
            blamed: Vec::new(),
            quote: refusal_of_replacement,
            admitting: Vec::new(),
            surge_switch: None,
            has_room: self.peers.has_room_beside(pod) && refusal_of_replacement.is_none(),
        }
    }

    fn admits_extra_pod(&self, pod: &Pod) -> bool {
        !self.peers.extra_pod_beside(pod).is_refused()
    }

    fn leaver<'a>(&'a self, pod: &'a Pod, terms: Option<&'a Terms>) -> Leaver<'a> {
        let workload = pod::workload(pod);
        let is_its = |autoscaler: &&PodAutoscaler| Some(&autoscaler.workload) == workload.as_ref();
        let autoscalers = self.peers.autoscalers_in(pod::namespace(pod));
        Leaver {
            pod: reference(pod),
            labels: pod.labels(),
            has_operator: pod::has_operator(pod),
            terms,
            may_add_replica: autoscalers.is_some()
                && self.admits_extra_pod(pod)
                && self.as_situation().may_run_beside_a_copy(pod),
            autoscaler: autoscalers.and_then(|all| all.iter().find(is_its)),
            rule_namespace: match &self.policy.surge.switch {
                SurgeSwitch::Machine(ObjectRef { namespace, .. }) => Some(namespace),
                _ => None,
            },
            workload,
        }
    }

    fn terms_of(&self, pod: &Pod) -> Option<Terms> {
        self.as_situation().terms_of(pod)
    }

    fn as_situation(&self) -> Situation<'_> {
        Situation {
            observed: self.observed,
            policy: self.policy,
            memory: self.memory,
            now: self.now,
        }
    }

    /// None for a pod that is healthy or on its way.
    fn why_down(&self, pod: &Pod) -> Option<Down> {
        let is_older = |since, limit| time::elapsed(since, self.now) > limit;
        if let Some(deadline) = deletion_time(pod) {
            // A StatefulSet makes the replacement only once the pod is gone.
            let is_stateful = pod::controller(pod).is_some_and(|it| it.kind == "StatefulSet");
            is_older(deadline, PAST_ITS_END).then_some(if is_stateful {
                Down::Stuck
            } else {
                Down::Ended
            })
        } else if pod::is_finished(pod) {
            Some(Down::Ended)
        } else if pod::is_ready(pod) {
            None
        } else if pod::is_gated(pod) && pod::controller(pod).is_none() {
            Some(Down::Ended)
        } else if pod::is_gated(pod) {
            creation_time(pod)
                .is_none_or(|it| is_older(it, GATED_AFTER))
                .then_some(Down::Gated)
        } else if pod::is_binding_refused(pod) {
            Some(Down::Refused)
        } else if pod::unschedulable(pod).is_some() {
            (!pod::is_nominated(pod)).then_some(Down::Unschedulable)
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
