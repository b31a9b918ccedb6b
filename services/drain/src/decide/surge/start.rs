//! When a pod is isolated.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::drain::v1::SurgeMode;
use offramp_disruption::budget::BudgetRuling;
use offramp_disruption::deployment::{annotated_limit, replicas};
use offramp_disruption::pod;
use offramp_kinds::marks::surge::{self, Isolation};
use offramp_kinds::time;

use super::eligibility::one_more_is_too_few;
use super::family::Family;
use super::wanted::deployment_key;
use super::{Hindrance, PodChange, PodPatch, Remark, Surge, SurgeWait, cannot};
use crate::decide::Situation;

/// Whether the mode asks a pod to surge.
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
        let unreadable = &self.snapshot.deployments.unreadable;
        self.policy.surge.mode == Ok(SurgeMode::Never)
            && deployment_key(pod).is_some_and(|key| unreadable.contains(&key))
    }

    pub(super) fn need_for_surge(&self, pod: &Pod) -> Result<Need, Hindrance> {
        if pod::is_finished(pod) {
            return Ok(Need::Never);
        }
        Ok(match (self.mode(pod)?, self.verdict(pod)) {
            (SurgeMode::Always, _) => Need::Now,
            (SurgeMode::WhenBlocked, BudgetRuling::Refused(_) | BudgetRuling::Ambiguous(_)) => {
                Need::Now
            }
            (SurgeMode::WhenBlocked, BudgetRuling::Allowed(_)) => Need::IfHeld,
            _ => Need::Never,
        })
    }

    pub(super) fn offer(&self, pod: &Pod) -> Remark {
        if !self.is_held(pod) {
            return Remark::None;
        }
        match self.check_eligible(pod) {
            // Its owner has said `never`.
            Ok((deployment, _)) if deployment.annotations().contains_key(surge::MODE) => {
                Remark::None
            }
            Ok(_) => Remark::Offer,
            Err(Hindrance::NotYet(SurgeWait::Reading(None))) => Remark::MayOffer,
            Err(_) => Remark::None,
        }
    }

    pub(super) fn start(&self, pod: &Arc<Pod>, planned: &[PodPatch]) -> Result<Surge, Hindrance> {
        match self.need_for_surge(pod)? {
            Need::Never => return Ok(Surge::Usual(self.offer(pod))),
            // A patch that is about to take effect is seen through. One that fails must not keep the pod.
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
            return Ok(Surge::Usual(Remark::None));
        }
        let family = self.family(pod, deployment)?;
        self.check_turn(pod, &family, limit, planned)?;

        // Pods that are down already need not be made up for, and neither do those that the budget can spare.
        let (_, serving) = family.replaced(pod::is_ready);
        let mut keep_serving = serving.min(replicas(deployment));
        if !is_always
            && let BudgetRuling::Refused(budget) | BudgetRuling::Allowed(budget) = self.verdict(pod)
        {
            keep_serving = keep_serving.min(budget.desired.try_into().unwrap_or(0));
        }
        // The pod must join the line at its back, even if another drain's clock is ahead.
        let last_in_line = family.isolated.last().map(|(_, mark)| mark.time);
        let behind_the_last = last_in_line.map(|last| time::later(last, Duration::from_millis(1)));
        let isolation = Isolation {
            hash: pod
                .labels()
                .get(surge::HASH_LABEL)
                .cloned()
                .unwrap_or_default(),
            revision: family.revision().to_owned(),
            time: behind_the_last.map_or(self.now, |earliest| earliest.max(self.now)),
            keep_serving,
        };
        Ok(Surge::Patch(PodPatch {
            pod: pod.clone(),
            deployment: deployment.clone(),
            change: PodChange::Isolate(isolation),
        }))
    }

    fn check_turn(
        &self,
        pod: &Pod,
        family: &Family,
        limit: usize,
        planned: &[PodPatch],
    ) -> Result<(), Hindrance> {
        let isolated = family.isolated.iter().map(|(pod, _)| *pod);
        let being_isolated = family.own.iter().copied().filter(|own| {
            let is_planned = planned
                .iter()
                .any(|patch| pod::uid(&patch.pod) == pod::uid(own));
            is_planned || self.memory.surges.is_isolating(own)
        });
        let mut extra: BTreeSet<&str> = isolated
            .chain(being_isolated)
            .map(|it| pod::uid(it))
            .collect();
        extra.remove(pod::uid(pod));

        // A quota that had no room for several extra pods gets one, once the last has stopped.
        let must_go_alone = self.undone_beside(pod).next().is_some();
        let (limit, taken) = match must_go_alone {
            true => (1, extra.len() + family.stopping),
            false => (limit, extra.len()),
        };
        if taken < limit {
            return Ok(());
        }
        let abandoned = family.isolated.iter().find(|(other, mark)| {
            pod::node(other) != pod::node(pod)
                && time::elapsed(mark.time, self.now) > self.policy.surge.timeout
        });
        Err(Hindrance::NotYet(SurgeWait::Turn {
            limit,
            abandoned: abandoned.map(|(other, _)| (*other).clone()),
        }))
    }

    /// A budget counts a replacement as soon as it is Ready, but an isolated pod waits for `minReadySeconds`.
    /// Other pods would take each slot in the meantime, and the isolated one would never get its turn.
    fn evict_unless_slot_is_promised(&self, pod: &Pod) -> Surge {
        let family = self
            .deployment_of(pod)
            .and_then(|deployment| self.family(pod, deployment));
        let maturing = family
            .ok()
            .filter(|family| !family.isolated.is_empty())
            .and_then(|family| family.starting().find(|own| pod::is_ready(own)));
        match maturing {
            Some(replacement) => Surge::Wait(SurgeWait::Replacement(Some(replacement.clone()))),
            None => Surge::Usual(Remark::None),
        }
    }
}
