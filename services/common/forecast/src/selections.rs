//! Which pods each budget, affinity term and Service selects, found without trying every pair.
//!
//! Pods with the same namespace and labels share an `Identity`, so a selector is matched against identities, not pods.
//! An index by namespace and by label narrows those down first. If there is still too much to compare or to store, the
//! forecast is refused as too large.

use std::collections::HashMap;

use kube::core::{Expression, Selector, SelectorExt};
use offramp::Failure;
use offramp_disruption::Labels;
use serde::Serialize;

use crate::PodId;
use crate::snapshot::{Identity, Snapshot};

/// These bound the time and the memory that thousands of selectors which match everything would take.
const MAX_COMPARISONS: usize = 100_000_000;
const MAX_SELECTED_PAIRS: usize = 4_000_000;

/// A set of pods, given by their labels and namespaces.
#[derive(Serialize)]
pub(crate) struct Selection {
    /// None selects nothing.
    pub labels: Option<Selector>,
    pub namespaces: Vec<String>,
    /// Namespaces whose labels match this are included too.
    pub namespace_labels: Option<Selector>,
}

impl Selection {
    pub(crate) fn in_namespace(namespace: &str, labels: Selector) -> Self {
        Self {
            labels: Some(labels),
            namespaces: vec![namespace.to_owned()],
            namespace_labels: None,
        }
    }

    fn includes(&self, identity: &Identity, namespace_labels: &Labels) -> bool {
        let is_in_scope = self.namespaces.contains(&identity.namespace)
            || self
                .namespace_labels
                .as_ref()
                .is_some_and(|it| it.matches(namespace_labels));
        is_in_scope
            && self
                .labels
                .as_ref()
                .is_some_and(|it| it.matches(&identity.labels))
    }

    /// The labels that every selected pod has.
    fn required_labels(&self) -> impl Iterator<Item = (String, String)> {
        let expressions = self.labels.clone().into_iter().flatten();
        expressions.filter_map(|expression| match expression {
            Expression::Equal(key, value) => Some((key, value)),
            Expression::In(key, mut values) if values.len() == 1 => {
                Some((key, values.pop_first()?))
            }
            _ => None,
        })
    }
}

pub(crate) struct Memberships {
    /// By selection: the pods that it selects, sorted.
    pub members: Vec<Vec<PodId>>,
    /// By identity: the selections that include it.
    pub selections_of: Vec<Vec<usize>>,
}

impl Memberships {
    /// `identities` has the identity of each pod.
    pub(crate) fn new(
        snapshot: &Snapshot,
        identities: impl Iterator<Item = usize>,
    ) -> Result<Self, Failure> {
        let mut pods_with = vec![Vec::new(); snapshot.identities.len()];
        for (pod, identity) in identities.enumerate() {
            pods_with[identity].push(pod);
        }
        let index = Index::new(snapshot);
        let unlabelled = Labels::new();
        let mut members = vec![Vec::new(); snapshot.selections.len()];
        let mut selections_of = vec![Vec::new(); snapshot.identities.len()];
        let mut comparisons = 0;
        let mut member_count = 0;
        for (id, selection) in snapshot.selections.iter().enumerate() {
            for &candidate in index.candidates(selection) {
                let identity = &snapshot.identities[candidate];
                let namespace = snapshot.namespace_labels.get(&identity.namespace);
                comparisons += 1;
                if selection.includes(identity, namespace.unwrap_or(&unlabelled)) {
                    selections_of[candidate].push(id);
                    members[id].extend(&pods_with[candidate]);
                    member_count += pods_with[candidate].len();
                }
            }
            members[id].sort_unstable();
            if comparisons > MAX_COMPARISONS || member_count > MAX_SELECTED_PAIRS {
                return Err(crate::model::too_complex(
                    "its budgets and affinity terms together select too many pods",
                ));
            }
        }
        Ok(Self {
            members,
            selections_of,
        })
    }
}

/// The snapshot's identities, listed by namespace and by label.
#[derive(Default)]
struct Index<'a> {
    all: Vec<usize>,
    by_namespace: HashMap<&'a str, Vec<usize>>,
    /// By key, then by value.
    by_label: HashMap<&'a str, HashMap<&'a str, Vec<usize>>>,
}

impl<'a> Index<'a> {
    fn new(snapshot: &'a Snapshot) -> Self {
        let mut index = Self::default();
        for (id, identity) in snapshot.identities.iter().enumerate() {
            index.all.push(id);
            index
                .by_namespace
                .entry(&identity.namespace)
                .or_default()
                .push(id);
            for (key, value) in &identity.labels {
                index
                    .by_label
                    .entry(key)
                    .or_default()
                    .entry(value)
                    .or_default()
                    .push(id);
            }
        }
        index
    }

    /// The shortest list that is sure to hold everything that the selection includes.
    fn candidates(&self, selection: &Selection) -> &[usize] {
        let mut lists = vec![Some(&self.all)];
        if let ([only], None) = (&selection.namespaces[..], &selection.namespace_labels) {
            lists.push(self.by_namespace.get(only.as_str()));
        }
        for (key, value) in selection.required_labels() {
            lists.push(
                self.by_label
                    .get(key.as_str())
                    .and_then(|values| values.get(value.as_str())),
            );
        }
        let lists = lists
            .into_iter()
            .map(|list| list.map_or(&[][..], Vec::as_slice));
        lists.min_by_key(|list| list.len()).unwrap_or_default()
    }
}
