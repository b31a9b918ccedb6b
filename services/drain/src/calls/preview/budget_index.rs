//! Finds the budgets that matter to one Node's pods, without trying every budget on every pod.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp_disruption::{budget::Budget, eligibility::selects_on_hash, pod, selector};

/// A namespace, and a label that a pod there must have to be selected. With no label, any pod there may be.
type Shelf = (String, Option<(String, String)>);

pub(super) struct BudgetIndex {
    budgets: Vec<Budget>,
    shelves: HashMap<Shelf, Vec<usize>>,
}

impl BudgetIndex {
    pub(super) fn new(budgets: Vec<Budget>) -> Self {
        let mut shelves = HashMap::<Shelf, Vec<usize>>::new();
        for (at, budget) in budgets.iter().enumerate() {
            let selector = &budget.selector;
            let shelf = |label| (budget.object.namespace.clone(), label);
            // A budget that selects on the hash may gain a pod that surges, whatever its hash is now.
            let labels = selector::required_labels(selector).filter(|_| !selects_on_hash(selector));
            let emptiest = labels
                .map(|it| shelf(Some(it)))
                .min_by_key(|it| shelves.get(it).map(Vec::len));
            shelves
                .entry(emptiest.unwrap_or(shelf(None)))
                .or_default()
                .push(at);
        }
        Self { budgets, shelves }
    }

    /// It may return some that select none of the pods.
    pub(super) fn for_pods(&self, pods: &[Arc<Pod>]) -> Vec<Budget> {
        let mut found = BTreeSet::<usize>::new();
        for pod in pods {
            for label in pod.labels().clone().into_iter().map(Some).chain([None]) {
                let shelf = self.shelves.get(&(pod::namespace(pod).to_owned(), label));
                found.extend(shelf.into_iter().flatten());
            }
        }
        found.iter().map(|at| self.budgets[*at].clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn every_budget_that_selects_a_pod_is_found_and_most_others_are_not() {
        let one_of = |key, operator, values: &[&str]| {
            let term = json!({"key": key, "operator": operator, "values": values});
            json!({"matchExpressions": [term]})
        };
        let cases = [
            ("n", json!({}), true),
            ("n", json!({"matchLabels": {"app": "web"}}), true),
            (
                "n",
                json!({"matchLabels": {"app": "web", "tier": "a"}}),
                true,
            ),
            ("n", one_of("app", "In", &["web"]), true),
            ("n", one_of("app", "In", &["db", "web"]), true),
            ("n", one_of("app", "NotIn", &["db"]), true),
            ("n", one_of("zone", "DoesNotExist", &[]), true),
            (
                "n",
                json!({"matchLabels": {"pod-template-hash": "other"}}),
                true,
            ),
            ("n", json!({"matchLabels": {"app": "db"}}), false),
            ("elsewhere", json!({}), false),
        ];
        let pod = json!({"metadata": {"namespace": "n", "labels": {"app": "web", "tier": "a"}}});
        let pods = [Arc::new(from_value(pod).unwrap())];
        for (namespace, selector, is_found) in cases {
            let budget = json!({"metadata": {"name": "b", "namespace": namespace}, "spec": {"selector": selector}});
            let budget = Budget::new(&from_value(budget).unwrap()).unwrap();
            let found = BudgetIndex::new(vec![budget; 2]).for_pods(&pods);
            assert_eq!(found.len(), 2 * usize::from(is_found), "{selector}");
        }
    }
}
