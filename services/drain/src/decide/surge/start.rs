//! When a pod that is not isolated yet gets its patch.
//!
//! The mode must ask for a surge, the pod must be eligible, and its Deployment must have room for another extra pod.
//! Extra pods are counted over all Nodes. But drains in two processes that decide at the same moment cannot see each
//! other's patches, so each process can use the whole limit.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::drain::v1::SurgeMode;
use offramp_clusters::version;
use offramp_disruption::budget::BudgetRuling;
use offramp_disruption::deployment::{annotated_limit, replicas};
use offramp_disruption::pod;
use offramp_kinds::marks::surge::{self, Isolation};
use offramp_kinds::time;

use super::deployment_pods::DeploymentPods;
use super::eligibility::one_more_is_too_few;
use super::wanted::deployment_key;
use super::{Hindrance, PodChange, PodPatch, Remark, SurgeStep, SurgeWait, cannot, not_yet};
use crate::decide::Situation;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Never,
    /// Its budget allows an eviction for now.
    IfHeld,
    Now,
}

impl Situation<'_> {
    /// The Deployment's own annotation wins, so no mode is known until the Deployment has been read.
    fn mode(&self, pod: &Pod) -> Result<SurgeMode, Hindrance> {
        let deployment = match self.deployment_of(pod) {
            Err(Hindrance::NotYet(_)) if self.can_do_without_deployment(pod) => None,
            Err(waiting @ Hindrance::NotYet(_)) => return Err(waiting),
            found => found.ok(),
        };
        let own = deployment.and_then(|deployment| surge::mode(&**deployment));
        let own = own.map(|mode| mode.map_err(|blocker| blocker.message));
        let mode = own
            .unwrap_or_else(|| self.policy.surge.mode.clone())
            .or_else(cannot)?;
        if mode != SurgeMode::Never
            && let Some(deployment) = deployment
        {
            annotated_limit(deployment).or_else(cannot)?;
        }
        Ok(mode)
    }

    /// kubectl reads no Deployment, so one that cannot be read must not hold up a drain that asks for no surge.
    fn can_do_without_deployment(&self, pod: &Pod) -> bool {
        let unreadable = &self.observed.details.unreadable;
        self.policy.surge.mode == Ok(SurgeMode::Never)
            && deployment_key(pod).is_some_and(|key| unreadable.contains(&key))
    }

    pub(super) fn need_for_surge(&self, pod: &Pod) -> Result<Need, Hindrance> {
        if pod::is_finished(pod) {
            return Ok(Need::Never);
        }
        Ok(match (self.mode(pod)?, self.budget_ruling(pod)) {
            (SurgeMode::WhenBlocked, BudgetRuling::Free) => Need::Never,
            (SurgeMode::WhenBlocked, BudgetRuling::Allowed(_)) => Need::IfHeld,
            (SurgeMode::WhenBlocked | SurgeMode::Always, _) => Need::Now,
            _ => Need::Never,
        })
    }

    /// For a pod whose mode is `never`: whether its blocker should suggest turning surge on.
    pub(super) fn offer(&self, pod: &Pod) -> Remark {
        if !self.is_held(pod) {
            return Remark::None;
        }
        match self.check_eligible(pod) {
            // The Deployment's own annotation says `never`, so its owner has already decided against surge.
            Ok((deployment, _)) if deployment.annotations().contains_key(surge::MODE) => {
                Remark::None
            }
            Ok(_) => Remark::Offer,
            Err(Hindrance::NotYet(SurgeWait::Reading(None))) => Remark::MayOffer,
            Err(_) => Remark::None,
        }
    }

    pub(super) fn start_surge(
        &self,
        pod: &Arc<Pod>,
        planned: &[PodPatch],
    ) -> Result<SurgeStep, Hindrance> {
        match self.need_for_surge(pod)? {
            Need::Never => return Ok(SurgeStep::Usual(self.offer(pod))),
            // The budget allows an eviction again, but a patch is on its way, so the surge goes on. If that patch is
            // failing, the pod is evicted instead, so that the patch cannot hold it on the Node.
            Need::IfHeld
                if self.memory.surges.is_isolating(pod)
                    && self.memory.surges.failure_to_patch(pod).is_none() => {}
            Need::IfHeld => return Ok(self.evict_unless_slot_is_promised(pod)),
            Need::Now => {}
        }
        let is_always = self.mode(pod)? == SurgeMode::Always;
        let (deployment, limit) = match self.check_eligible(pod) {
            // Draining the pod as usual includes asking for its eviction now and then, which succeeds if the budget
            // has just opened. `when-blocked` allows that. Under `always` the pod waits instead.
            Err(Hindrance::NotYet(SurgeWait::Budget(budget))) if !is_always => {
                return cannot(one_more_is_too_few(&budget));
            }
            result => result?,
        };
        if self.is_being_removed(pod) {
            return Ok(SurgeStep::Usual(Remark::None));
        }
        let pods = self.deployment_pods(pod, deployment)?;
        self.check_turn(pod, &pods, limit, planned)?;

        // `keep_serving` is how many other pods must serve before this one leaves. Pods that are down already need
        // not be made up for. Under `when-blocked`, neither do those that the budget can spare.
        let (_, serving) = pods.replaced(pod::is_ready);
        let mut keep_serving = serving.min(replicas(deployment));
        if !is_always
            && let BudgetRuling::Refused(budget) | BudgetRuling::Allowed(budget) =
                self.budget_ruling(pod)
        {
            keep_serving = keep_serving.min(budget.desired.try_into().unwrap_or(0));
        }
        // The pod must join the line at its back, even if another drain's clock is ahead.
        let last_in_line = pods.isolated.last().map(|(_, mark)| mark.time);
        let behind_the_last = last_in_line.map(|last| time::later(last, Duration::from_millis(1)));
        let hash = pod.labels().get(surge::HASH_LABEL);
        let isolation = Isolation {
            hash: hash.cloned().unwrap_or_default(),
            revision: pods.revision().to_owned(),
            time: behind_the_last.map_or(self.now, |earliest| earliest.max(self.now)),
            keep_serving,
        };
        Ok(SurgeStep::Patch(PodPatch {
            pod: pod.clone(),
            deployment: deployment.clone(),
            change: PodChange::Isolate(isolation),
        }))
    }

    /// The patch that would isolate the pod, for a dry run. Its mark's count is known only once the pod's turn comes.
    pub(crate) fn trial_isolation(&self, pod: &Arc<Pod>) -> Option<PodPatch> {
        let deployment = self
            .deployment_of(pod)
            .ok()
            .filter(|_| !surge::is_isolated(pod))?;
        let isolation = Isolation {
            hash: pod.labels().get(surge::HASH_LABEL)?.clone(),
            revision: deployment
                .annotations()
                .get(surge::REVISION)
                .cloned()
                .unwrap_or_default(),
            time: self.now,
            keep_serving: replicas(deployment),
        };
        Some(PodPatch {
            pod: pod.clone(),
            deployment: deployment.clone(),
            change: PodChange::Isolate(isolation),
        })
    }

    fn check_turn(
        &self,
        pod: &Pod,
        pods: &DeploymentPods,
        limit: usize,
        planned: &[PodPatch],
    ) -> Result<(), Hindrance> {
        // A drain ends each of its surges in time. One that has not was stopped, as by a hold on its Machine, and
        // nothing says when it goes on. So its pod takes up no turn on other Nodes.
        let longest_surge = self.policy.surge.timeout + pods.min_ready_time();
        let isolated = pods.isolated.iter().filter_map(|(other, mark)| {
            let is_overdue = time::elapsed(mark.time, self.now) > longest_surge;
            (!is_overdue || pod::node(other) == pod::node(pod)).then_some(*other)
        });
        let being_isolated = pods.own.iter().copied().filter(|own| {
            let is_planned = planned
                .iter()
                .any(|patch| pod::uid(&patch.pod) == pod::uid(own));
            let patched = self.observed.isolating.get(pod::uid(own));
            let is_claimed = patched.is_some_and(|patched| version(&***own) <= *patched);
            is_planned || is_claimed || self.memory.surges.is_isolating(own)
        });
        let mut extra: BTreeSet<&str> = isolated
            .chain(being_isolated)
            .map(|it| pod::uid(it))
            .collect();
        extra.remove(pod::uid(pod));

        // A surge on this Node was undone because a quota had no room for several extra pods. So the pods now try one
        // at a time, and each waits until the last has stopped and no longer counts against the quota.
        if self.undone_surges_on_node(pod).next().is_some() {
            let (stopping, neighbours) = self.users_of_quota(pod, pods)?;
            let is_about_to_surge = |other: &Arc<Pod>| {
                let is_planned = planned
                    .iter()
                    .any(|patch| pod::uid(&patch.pod) == pod::uid(other));
                let is_neighbour = pod::namespace(other) == pod::namespace(pod)
                    && pod::uid(other) != pod::uid(pod);
                is_neighbour && (is_planned || self.memory.surges.is_isolating(other))
            };
            if extra.len() + stopping + neighbours > 0
                || self.observed.pods.iter().any(is_about_to_surge)
            {
                return not_yet(SurgeWait::Quota);
            }
        }
        if extra.len() < limit {
            return Ok(());
        }
        not_yet(SurgeWait::Turn(limit))
    }

    /// Lets a pod be evicted as usual, unless the room in its budget is meant for an isolated pod.
    ///
    /// A budget counts a replacement as soon as it is Ready, but an isolated pod waits for `minReadySeconds`. Other
    /// pods would take each slot in the meantime, and the isolated one would never get its turn.
    fn evict_unless_slot_is_promised(&self, pod: &Pod) -> SurgeStep {
        let pods = self
            .deployment_of(pod)
            .and_then(|deployment| self.deployment_pods(pod, deployment));
        let maturing = pods
            .ok()
            .filter(|pods| !pods.isolated.is_empty())
            .and_then(|pods| pods.starting().find(|own| pod::is_ready(own)));
        match maturing {
            Some(replacement) => SurgeStep::Wait(SurgeWait::Replacement(Some(replacement.clone()))),
            None => SurgeStep::Usual(Remark::None),
        }
    }
}
