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
        for (
            at,
            Budget {
                object, selector, ..
            },
        ) in budgets.iter().enumerate()
        {
            let shelf = |label| (object.namespace.clone(), label);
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
