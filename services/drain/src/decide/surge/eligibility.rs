//! Whether it is safe, and of any use, to run a second copy of a pod.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::core::SelectorExt;
use offramp_disruption::budget::{Budget, BudgetRuling};
use offramp_disruption::deployment::{self, selector_of};
use offramp_disruption::pod;
use offramp_kinds::marks::surge::{self, Undone};
use offramp_kinds::{is_deleting, node::NodeExt, reference, time};

use super::wanted::deployment_key;
use super::{Hindrance, SurgeWait, cannot, read_result};
use crate::decide::Situation;

/// A surge that failed is not tried again in the same drain. For a caller that keeps no checkpoint, each call looks
/// like a new drain. So a failure also counts for at least this long.
const SHORTEST_PAUSE_AFTER_UNDO: Duration = Duration::from_secs(60);

pub(super) fn one_more_is_too_few(budget: &Budget) -> String {
    format!(
        "{} needs {} healthy pods and has {}, so one extra pod would not be enough",
        budget.object, budget.desired, budget.healthy
    )
}

impl Situation<'_> {
    pub(super) fn deployment_of(&self, pod: &Pod) -> Result<&Arc<Deployment>, Hindrance> {
        let Some(key) = deployment_key(pod) else {
            return cannot("it is not the pod of a Deployment");
        };
        let is_owner = |deployment: &&Arc<Deployment>| {
            let has_uid = surge::owning_deployment(pod)
                .is_none_or(|owner| Some(&owner.uid) == deployment.metadata.uid.as_ref());
            has_uid && selector_of(deployment).is_some_and(|it| it.matches(pod.labels()))
        };
        let deployment = read_result(self.observed.deployments.by_name.get(&key))?;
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
        let limit = deployment::extra_pods_allowed(deployment).or_else(cannot)?;
        self.check_pod(pod)?;
        self.check_earlier_tries(pod)?;
        self.check_claims(pod)?;
        self.check_selectors(pod, deployment)?;
        check_at_rest(deployment)?;
        self.check_budget(pod)?;
        Ok((deployment, limit))
    }

    fn check_pod(&self, pod: &Pod) -> Result<(), Hindrance> {
        if pod::tolerates_cordon(pod) {
            return cannot("it tolerates the cordon, so a replacement might come to the same Node");
        }
        if self.observed.node.is_unreachable() {
            return cannot("its Node is unreachable");
        }
        if !pod::is_ready(pod) {
            return cannot("it is not Ready");
        }
        Ok(())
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
                undone.why.trim_end_matches('.'),
                pod::namespace(pod),
                surge::UNDONE
            )),
            None => Ok(()),
        }
    }

    /// The surges of the pod's Deployment that were undone on this Node, in this drain.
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

    fn check_claims(&self, pod: &Pod) -> Result<(), Hindrance> {
        for claim in pod::named_claims(pod) {
            let key = (pod::namespace(pod).to_owned(), claim.clone());
            let Some(modes) = read_result(self.observed.deployments.access_modes.get(&key))? else {
                return cannot(format!("its claim {claim} does not exist"));
            };
            if let Some(mode) = modes.iter().find(|mode| mode.starts_with("ReadWriteOnce")) {
                return cannot(format!("its claim {claim} is {mode}"));
            }
        }
        Ok(())
    }

    /// Isolation changes the pod's `pod-template-hash`. That must not change which Services, NetworkPolicies, budgets
    /// or Deployment select the pod, so a selector that would notice rules surge out.
    fn check_selectors(&self, pod: &Pod, deployment: &Deployment) -> Result<(), Hindrance> {
        let namespace = pod::namespace(pod);
        let listed = read_result(self.observed.deployments.hash_selectors.get(namespace))?;
        let budgets = self
            .observed
            .budgets
            .iter()
            .filter(|it| it.object.namespace == namespace);
        let own = selector_of(deployment).map(|selector| (reference(deployment), selector));
        let mut selectors = listed
            .iter()
            .chain(&own)
            .map(|(object, selector)| (object, selector))
            .chain(budgets.map(|budget| (&budget.object, &budget.selector)));
        match selectors.find(|(_, it)| deployment::notices_isolation(it, pod.labels())) {
            Some((object, _)) => cannot(format!("{object} selects on {}", surge::HASH_LABEL)),
            None => Ok(()),
        }
    }

    fn check_budget(&self, pod: &Pod) -> Result<(), Hindrance> {
        match self.budget_ruling(pod) {
            BudgetRuling::Free | BudgetRuling::Allowed(_) => Ok(()),
            BudgetRuling::Ambiguous(_) => cannot("more than one budget selects it"),
            BudgetRuling::Refused(budget) if budget.sync_error.is_some() => {
                cannot(format!("{} cannot count its pods", budget.object))
            }
            BudgetRuling::Refused(budget) if !budget.is_current => Err(Hindrance::NotYet(
                SurgeWait::Controller(budget.object.clone()),
            )),
            BudgetRuling::Refused(budget) if budget.healthy < budget.desired => Err(
                Hindrance::NotYet(SurgeWait::Budget(Box::new(budget.clone()))),
            ),
            BudgetRuling::Refused(_) => Ok(()),
        }
    }
}

fn check_at_rest(deployment: &Deployment) -> Result<(), Hindrance> {
    let name = reference(deployment);
    let observed = deployment
        .status
        .as_ref()
        .and_then(|it| it.observed_generation);
    // Every change raises the generation, even an autoscaler's. Only the status will tell whether it is a rollout.
    if observed < deployment.metadata.generation {
        return Err(Hindrance::NotYet(SurgeWait::Controller(name)));
    }
    if deployment::is_rolling_out(deployment) {
        return cannot(format!("{name} is rolling out"));
    }
    Ok(())
}
