//! The record's lists of pods and volumes. Each holds a limited number of entries, and counts the rest.

use std::collections::HashSet;

use offramp::ObjectRef;
use offramp_kinds::records::StoredRef;

use super::Removal;
use crate::status_fields::MAX_LISTED;

/// What has been counted and not listed, by the name of its list. Drain repeats itself in every message, and this
/// keeps an entry from being counted again. It is not stored, so after a restart a count can be too high, but never
/// too low.
#[derive(Default)]
pub(super) struct Counted(HashSet<(&'static str, StoredRef)>);

impl Counted {
    /// Whether `list` has room for an entry about `object`, which it lacks. If not, the entry is counted in `unlisted`.
    pub(super) fn admits<T>(
        &mut self,
        name: &'static str,
        object: &StoredRef,
        list: &[T],
        unlisted: &mut u32,
    ) -> bool {
        let key = (name, object.clone());
        if list.len() < MAX_LISTED && !self.0.contains(&key) {
            return true;
        }
        *unlisted = unlisted.saturating_add(self.0.insert(key).into());
        false
    }

    /// Takes back the count of an entry, if it was counted.
    pub(super) fn withdraw(&mut self, name: &'static str, object: &StoredRef, unlisted: &mut u32) {
        *unlisted = unlisted.saturating_sub(self.0.remove(&(name, object.clone())).into());
    }
}

pub(super) fn stored(object: &Option<ObjectRef>) -> StoredRef {
    object.as_ref().map(StoredRef::from).unwrap_or_default()
}

impl Removal {
    pub(super) fn record_left(&mut self, object: &ObjectRef) {
        let (status, object) = (&mut self.status, StoredRef::from(object));
        if !status.left.contains(&object)
            && self
                .counted
                .admits("left", &object, &status.left, &mut status.unlisted.left)
        {
            status.left.push(object);
        }
    }

    pub(super) fn record_freed(&mut self, object: &ObjectRef) {
        let (status, object) = (&mut self.status, StoredRef::from(object));
        if !status.freed.contains(&object)
            && self
                .counted
                .admits("freed", &object, &status.freed, &mut status.unlisted.freed)
        {
            status.freed.push(object);
        }
    }
}
