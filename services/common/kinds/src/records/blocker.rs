use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::{Blocker, BlockerReason, ObjectRef, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{patience, time};

/// A record is written whole with each change, and nobody reads past the first few.
const MAX_STORED_BLOCKERS: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct StoredRef {
    pub kind: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    pub name: String,
}

/// One thing that holds a removal up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredBlocker {
    /// A typed reason, such as BudgetSpent.
    pub reason: String,
    pub object: StoredRef,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<StoredRef>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<StoredRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<MicroTime>,
    /// When a hard deadline deletes the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delete_time: Option<MicroTime>,
    pub waiting_can_help: bool,
    pub message: String,
    pub remedy: String,
}

/// Caps the list, and puts those that need a person first. A blocker that was there before keeps its start, so that an
/// unchanged wait causes no write.
///
/// One that has stood past its time needs a person, unless `is_timed` says that its maker sees to that. The time runs
/// from its start, or from its own `since` if that is later.
pub fn store_blockers(
    blockers: &[Blocker],
    before: &[StoredBlocker],
    is_timed: impl Fn(&Blocker) -> bool,
    now: jiff::Timestamp,
) -> Vec<StoredBlocker> {
    let store = |blocker: &Blocker| {
        let mut stored = StoredBlocker::from(blocker);
        let earlier = before
            .iter()
            .find(|old| (&old.reason, &old.object) == (&stored.reason, &stored.object));
        stored.since = earlier
            .and_then(|old| old.since.clone())
            .or(stored.since)
            .or(Some(MicroTime(now)));
        if is_timed(blocker) {
            return stored;
        }
        let dated = patience::not_before(blocker.clone(), stored.since.as_ref().map(|it| it.0));
        StoredBlocker {
            since: stored.since,
            ..StoredBlocker::from(&patience::apply_by_age(dated, now))
        }
    };
    let mut stored = Vec::from_iter(blockers.iter().take(MAX_STORED_BLOCKERS).map(store));
    stored.sort_by_key(|it| it.waiting_can_help);
    stored
}

impl From<&ObjectRef> for StoredRef {
    fn from(object: &ObjectRef) -> Self {
        Self {
            kind: object.kind.clone(),
            namespace: object.namespace.clone(),
            name: object.name.clone(),
        }
    }
}

impl From<&StoredRef> for ObjectRef {
    fn from(object: &StoredRef) -> Self {
        Self::new(&object.kind, &object.namespace, &object.name)
    }
}

impl From<&Blocker> for StoredBlocker {
    fn from(blocker: &Blocker) -> Self {
        Self {
            reason: blocker.reason().label(),
            object: blocker
                .object
                .as_ref()
                .map(StoredRef::from)
                .unwrap_or_default(),
            owner: blocker.owner.as_ref().map(StoredRef::from),
            causes: blocker.causes.iter().map(StoredRef::from).collect(),
            since: blocker.since.and_then(time::from_proto).map(MicroTime),
            delete_time: blocker
                .delete_time
                .and_then(time::from_proto)
                .map(MicroTime),
            waiting_can_help: blocker.waiting_can_help,
            // kubectl prints these as they are.
            message: text::printable(&blocker.message),
            remedy: text::printable(&blocker.remedy),
        }
    }
}

impl From<&StoredBlocker> for Blocker {
    fn from(stored: &StoredBlocker) -> Self {
        Self {
            reason: BlockerReason::from_label(&stored.reason).into(),
            object: Some((&stored.object).into()),
            owner: stored.owner.as_ref().map(ObjectRef::from),
            causes: stored.causes.iter().map(ObjectRef::from).collect(),
            since: stored.since.as_ref().map(|since| time::to_proto(since.0)),
            delete_time: stored.delete_time.as_ref().map(|it| time::to_proto(it.0)),
            waiting_can_help: stored.waiting_can_help,
            message: stored.message.clone(),
            remedy: stored.remedy.clone(),
        }
    }
}
