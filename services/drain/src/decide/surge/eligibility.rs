//! Whether a pod can surge: the rulebook's conditions, and those that only a running drain has.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::core::SelectorExt;
use offramp_disruption::budget::{Budget, BudgetRuling};
use offramp_disruption::deployment::{self, selector_of};
use offramp_disruption::eligibility::{self, Candidate, Shortfall, Terms};
use offramp_disruption::pod;
use offramp_kinds::marks::surge::{self, Undone};
use offramp_kinds::marks::withdrawal;
use offramp_kinds::{is_deleting, node::NodeExt, reference, time};

use super::wanted::deployment_key;
use super::{Hindrance, SurgeWait, cannot, not_yet, read_result};
use crate::decide::Situation;

/// A blocker's message is cut at its end, where the command stands. The record has the whole reason elsewhere.
const MAX_WHY_UNDONE_BYTES: usize = 200;

/// A surge that failed is not tried again in the same drain. For a caller that keeps no checkpoint, each call looks
/// like a new drain. So a failure also counts for at least this long.
const SHORTEST_PAUSE_AFTER_UNDO: Duration = Duration::from_secs(60);

pub(super) fn one_more_is_too_few(budget: &Budget) -> String {
    Shortfall::TooFewPods.explain(budget, budget.healthy)
}

impl Situation<'_> {
    pub(super) fn deployment_of(&self, pod: &Pod) -> Result<&Arc<Deployment>, Hindrance> {
        let Some(key) = deployment_key(pod) else {
            return cannot(eligibility::NOT_A_DEPLOYMENT);
        };
        let is_owner = |deployment: &&Arc<Deployment>| {
            let has_uid = surge::owning_deployment(pod)
                .is_none_or(|owner| Some(&owner.uid) == deployment.metadata.uid.as_ref());
            has_uid
                && selector_of(deployment)
                    .is_some_and(|it| it.matches(&withdrawal::labels_before(pod)))
        };
        let deployment = read_result(self.observed.details.deployments.get(&key))?;
        match deployment.as_ref().filter(is_owner) {
            Some(deployment) if !is_deleting(&**deployment) => Ok(deployment),
            _ => cannot(format!(
                "its Deployment {} is gone or is being deleted",
                key.1
            )),
        }
    }

    /// Checks every condition for a surge. Returns the pod's Deployment, and how many extra pods that may have.
    pub(super) fn check_eligible(&self, pod: &Pod) -> Result<(&Arc<Deployment>, usize), Hindrance> {
        let deployment = self.deployment_of(pod)?;
        let namespace = pod::namespace(pod);
        // The rules first get what is known so far, so that a pod which cannot surge waits for no further read.
        let listed = read_result(self.observed.details.hash_selectors.get(namespace));
        let budgets = self.observed.budgets.iter();
        let budgets = budgets.filter(|it| it.object.namespace == namespace);
        let selectors = listed.iter().copied().flatten().map(|it| (&it.0, &it.1));
        let selectors = selectors.chain(budgets.map(|it| (&it.object, &it.selector)));
        let terms = Terms::of(deployment);
        let limit = self
            .candidate(pod, &terms)
            .check(selectors)
            .or_else(cannot)?;
        self.check_earlier_tries(pod)?;
        for claim in pod::named_claims(pod) {
            if self.access_modes(pod, &claim)?.is_none() {
                return cannot(format!("its claim {claim} does not exist"));
            }
        }
        listed?;
        if !deployment::is_current(deployment) {
            return not_yet(SurgeWait::Controller(reference(&**deployment)));
        }
        self.check_budget(pod)?;
        Ok((deployment, limit))
    }

    pub(crate) fn terms_of(&self, pod: &Pod) -> Option<Terms> {
        Some(Terms::of(self.deployment_of(pod).ok()?))
    }

    /// Whether a copy of the pod could use its volumes, and would go to another Node.
    pub(crate) fn may_run_beside_a_copy(&self, pod: &Pod) -> bool {
        let is_shared = |claim: String| match self.access_modes(pod, &claim) {
            Ok(Some(modes)) => eligibility::exclusive_mode(modes).is_none(),
            _ => false,
        };
        pod::named_claims(pod).all(is_shared) && !pod::tolerates_cordon(pod)
    }

    fn candidate<'a>(&self, pod: &'a Pod, terms: &'a Terms) -> Candidate<'a> {
        let exclusive = |claim: String| {
            let mode = eligibility::exclusive_mode(self.access_modes(pod, &claim).ok()??)?;
            Some((claim, mode))
        };
        Candidate {
            terms,
            labels: pod.labels(),
            is_ready: pod::is_ready(pod),
            is_node_unreachable: self.observed.node.is_unreachable(),
            tolerates_cordon: pod::tolerates_cordon(pod),
            exclusive_claim: pod::named_claims(pod).find_map(exclusive),
        }
    }

    /// None if the claim does not exist.
    fn access_modes(&self, pod: &Pod, claim: &str) -> Result<Option<&[String]>, Hindrance> {
        let key = (pod::namespace(pod).to_owned(), claim.to_owned());
        Ok(read_result(self.observed.details.access_modes.get(&key))?.as_deref())
    }

    /// What has failed for one pod would fail for the others of its Deployment.
    fn check_earlier_tries(&self, pod: &Pod) -> Result<(), Hindrance> {
        if let Some(refusal) = self.memory.surges.refusal_to_isolate(pod) {
            return cannot(refusal);
        }
        match self
            .undone_surges_on_node(pod)
            .find(|undone| !undone.retry_alone)
        {
            Some(undone) => cannot(format!(
                "a surge was undone, because {}. To try again: `kubectl annotate pods --all -n {} {}-`",
                offramp::text::clip(undone.why.trim_end_matches('.'), MAX_WHY_UNDONE_BYTES),
                pod::namespace(pod),
                surge::UNDONE
            )),
            None => Ok(()),
        }
    }

    pub(super) fn undone_surges_on_node(&self, pod: &Pod) -> impl Iterator<Item = Undone> {
        let since = self
            .memory
            .start
            .min(time::earlier(self.now, SHORTEST_PAUSE_AFTER_UNDO));
        let key = deployment_key(pod);
        self.observed.pods.iter().filter_map(move |other| {
            Undone::of(other).filter(|undone| undone.time >= since && deployment_key(other) == key)
        })
    }

    fn check_budget(&self, pod: &Pod) -> Result<(), Hindrance> {
        let budget = match self.budget_ruling(pod) {
            BudgetRuling::Free | BudgetRuling::Allowed(_) => return Ok(()),
            BudgetRuling::Ambiguous(_) => return cannot("more than one budget selects it"),
            BudgetRuling::Refused(budget) => budget,
        };
        match Shortfall::of(budget, budget.healthy) {
            None => Ok(()),
            Some(why @ Shortfall::CannotCount) => cannot(why.explain(budget, budget.healthy)),
            Some(Shortfall::NotProcessed) => not_yet(SurgeWait::Controller(budget.object.clone())),
            Some(Shortfall::TooFewPods) => not_yet(SurgeWait::Budget(Box::new(budget.clone()))),
        }
    }
}
