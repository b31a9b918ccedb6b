//! Which pods each budget, affinity term and Service selects, found without trying every pair.
//!
//! Pods with the same namespace and labels share an `Identity`, so a selector is matched against identities, not pods.
//! An index by namespace and by label narrows those down first. If there is still too much to compare or to store, the
//! forecast is refused as too large.

use std::collections::HashMap;

use offramp::Failure;
use offramp_disruption::{Labels, selector};

use crate::PodId;
use crate::snapshot::{Selection, Snapshot};

/// These bound the time and the memory that thousands of selectors which match everything would take.
const MAX_COMPARISONS: usize = 100_000_000;
const MAX_SELECTED_PAIRS: usize = 4_000_000;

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
                return Err(super::too_complex(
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
                let by_value = index.by_label.entry(key).or_default();
                by_value.entry(value).or_default().push(id);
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
        for (key, value) in selection.labels.iter().flat_map(selector::required_labels) {
            let by_value = self.by_label.get(key.as_str());
            lists.push(by_value.and_then(|it| it.get(value.as_str())));
        }
        let lists = lists
            .into_iter()
            .map(|list| list.map_or(&[][..], Vec::as_slice));
        lists.min_by_key(|list| list.len()).unwrap_or_default()
    }
}
