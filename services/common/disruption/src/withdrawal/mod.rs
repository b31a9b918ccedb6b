//! Whether a pod's eviction may drop requests, and which labels to take off it first so that it does not.
//!
//! The labels must take the pod out of every Service, and out of its budget: the slot that is taken for the pod would
//! otherwise refuse its own eviction. And nothing else may notice. An error is the reason, for people.

mod label_rules;
mod routes;
#[cfg(test)]
mod tests;

use std::time::Duration;

use kube::core::SelectorExt;
pub use label_rules::{LabelRule, POLICY_KINDS};
use offramp::ObjectRef;
use offramp_kinds::marks::{surge::HASH_LABEL, withdrawal::DEFAULT_WAIT, withdrawal::WAIT};
pub use routes::{Container, Route};

use crate::{Labels, budget::Budget, remedies::PreStop, remedies::Remedy, selector};

/// Every combination of this many labels is tried.
const MAX_CANDIDATES: usize = 8;

/// A pod that gets requests through a Service, and may stop listening as soon as it is evicted.
pub struct Exposed<'a> {
    labels: &'a Labels,
    routes: Vec<&'a Route>,
    /// The containers that serve, and have no `preStop` hook that lasts.
    unhooked: Vec<String>,
    /// How long proxies are said to need.
    wait: Duration,
}

impl<'a> Exposed<'a> {
    /// `routes` are those of the pod's namespace. The error says why the pod needs no withdrawal.
    pub fn find(
        labels: &'a Labels,
        containers: &[Container],
        routes: &'a [Route],
        wait: Duration,
    ) -> Result<Self, &'static str> {
        let routes = Vec::from_iter(routes.iter().filter(|it| it.selects(labels)));
        if routes.is_empty() {
            return Err("no Service selects it");
        }
        let serving = routes::serving(containers, &routes);
        let unhooked = serving.iter().filter(|it| {
            it.pre_stop
                .is_none_or(|lasts| lasts.max(DEFAULT_WAIT) < wait)
        });
        let unhooked = Vec::from_iter(unhooked.map(|it| it.name.clone()));
        if unhooked.is_empty() && !serving.is_empty() {
            return Err("it has a preStop hook");
        }
        Ok(Self {
            labels,
            routes,
            unhooked,
            wait,
        })
    }

    pub fn services(&self) -> Vec<&ObjectRef> {
        self.routes.iter().map(|it| &it.service).collect()
    }

    /// The reasons against a withdrawal that need no further read.
    pub fn check(&self) -> Result<(), String> {
        if self.wait.is_zero() {
            return Err(format!("{WAIT} is 0"));
        }
        // A proxy falls back on a Node's terminating pods, but has nothing to fall back on once they are withdrawn.
        match self.routes.iter().find(|it| it.is_local) {
            Some(route) => Err(format!("{} has the traffic policy Local", route.service)),
            None => Ok(()),
        }
    }

    /// The fewest labels that will do. `budgets` and `rules` are those that apply in the pod's namespace.
    pub fn labels_to_remove(
        &self,
        budgets: &[&Budget],
        rules: &[LabelRule],
    ) -> Result<Labels, String> {
        let own_budgets = || budgets.iter().filter(|it| it.selector.matches(self.labels));
        let is_candidate = |key: &&String| {
            let is_budgets =
                own_budgets().any(|it| selector::values_for(&it.selector, key).is_some());
            *key != HASH_LABEL && (is_budgets || self.routes.iter().any(|it| it.looks_at(key)))
        };
        let candidates =
            Vec::from_iter(self.labels.keys().filter(is_candidate).take(MAX_CANDIDATES));
        let mut choices = Vec::from_iter(1..1u32 << candidates.len());
        choices.sort_by_key(|choice| choice.count_ones());

        // Of the objections, the one that the fewest labels meet is reported, and a rule's before a budget's.
        let (mut of_rule, mut of_budget) = (None, None);
        for choice in choices {
            let mut left = self.labels.clone();
            let chosen = candidates
                .iter()
                .enumerate()
                .filter(|(bit, _)| choice >> bit & 1 == 1);
            let removed: Labels = chosen
                .filter_map(|(_, key)| left.remove_entry(*key))
                .collect();
            if self.routes.iter().any(|it| it.selects(&left)) {
                continue;
            }
            if let Some(budget) = budgets.iter().find(|it| it.selector.matches(&left)) {
                of_budget.get_or_insert_with(|| {
                    format!("{} would select it without its labels", budget.object)
                });
            } else if let Some(rule) = rules.iter().find(|it| it.notices(self.labels, &left)) {
                of_rule.get_or_insert_with(|| {
                    format!(
                        "{} may treat it differently without its labels",
                        rule.object
                    )
                });
            } else {
                return Ok(removed);
            }
        }
        Err(of_rule.or(of_budget).unwrap_or_else(|| {
            "no label that may be taken off takes it out of its Services".to_owned()
        }))
    }

    /// What keeps requests from failing with no withdrawal. `workload` is None unless its template can be edited.
    pub fn remedy(&self, workload: Option<&ObjectRef>, grace: Duration) -> Remedy {
        let has_template =
            |it: &&ObjectRef| matches!(it.kind.as_str(), "Deployment" | "StatefulSet");
        match workload
            .filter(has_template)
            .filter(|_| !self.unhooked.is_empty())
        {
            Some(workload) => Remedy::AddPreStop(PreStop {
                workload: workload.clone(),
                containers: self.unhooked.clone(),
                sleep: self
                    .wait
                    .max(DEFAULT_WAIT)
                    .as_millis()
                    .div_ceil(1000)
                    .try_into()
                    .unwrap_or(u32::MAX),
                grace: grace.as_secs(),
            }),
            None => Remedy::AskForPreStop,
        }
    }
}
