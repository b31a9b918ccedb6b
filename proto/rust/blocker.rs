//! Building and ordering blockers. A blocker names an object that holds up a drain, a deletion or a teardown, and
//! says why and what to do about it.

use crate::{Blocker, BlockerReason, ObjectRef, Timestamp, text};

const MAX_BLOCKERS: usize = 100;
/// Text from objects has no limit of its own, and a record must fit in etcd.
const MAX_TEXT_BYTES: usize = 1024;

impl Blocker {
    /// A blocker that may clear by itself.
    pub fn passing(reason: BlockerReason, object: ObjectRef, message: impl AsRef<str>) -> Self {
        Self {
            waiting_can_help: true,
            ..Self::lasting(reason, object, message)
        }
    }

    /// A blocker that stays until somebody acts.
    pub fn lasting(reason: BlockerReason, object: ObjectRef, message: impl AsRef<str>) -> Self {
        let message = text::clip(message.as_ref(), MAX_TEXT_BYTES);
        Self {
            reason: reason.into(),
            object: Some(object),
            message,
            ..Self::default()
        }
    }

    pub fn with_remedy(self, remedy: impl AsRef<str>) -> Self {
        Self {
            remedy: text::clip(remedy.as_ref(), MAX_TEXT_BYTES),
            ..self
        }
    }

    /// Appends to the message. If the two are too long together, the old message is what is cut.
    pub fn with_addition(self, addition: &str) -> Self {
        let addition = text::clip(addition, MAX_TEXT_BYTES / 2);
        let message = text::clip(&self.message, MAX_TEXT_BYTES - addition.len()) + &addition;
        Self { message, ..self }
    }

    pub fn with_causes(mut self, causes: impl IntoIterator<Item = ObjectRef>) -> Self {
        const MAX_CAUSES: usize = 8;
        self.causes.extend(causes);
        self.causes.truncate(MAX_CAUSES);
        self
    }

    /// The object to group this blocker under: the first budget, hook or finalizer among its causes. If there is none,
    /// the workload that owns the blocked object, or else that object itself.
    pub fn holder(&self) -> Option<&ObjectRef> {
        const HOLDERS: [&str; 3] = ["PodDisruptionBudget", "Hook", "Finalizer"];
        let is_holder = |cause: &&ObjectRef| HOLDERS.contains(&cause.kind.as_str());
        let cause = self.causes.iter().find(is_holder);
        cause.or(self.owner.as_ref()).or(self.object.as_ref())
    }

    /// Whether it is the blocked object, or one of the causes.
    pub fn is_about(&self, object: &ObjectRef) -> bool {
        self.object.as_ref() == Some(object) || self.causes.contains(object)
    }

    pub fn with_since(self, since: Option<Timestamp>) -> Self {
        Self { since, ..self }
    }
}

impl BlockerReason {
    /// `BudgetSpent`: the spelling in records, conditions and Events.
    pub fn label(self) -> String {
        text::pascal_case(self.as_str_name().trim_start_matches("BLOCKER_REASON_"))
    }

    /// Whether somebody asked for this wait, by limiting concurrent drains, setting a drain window or placing a hold.
    pub fn is_deliberate_wait(self) -> bool {
        matches!(self, Self::Queued | Self::WindowClosed | Self::Held)
    }

    /// The inverse of [`Self::label`]. An unknown label gives `Unspecified`.
    pub fn from_label(label: &str) -> Self {
        let mut reasons = (1..).map_while(|value| Self::try_from(value).ok());
        reasons.find(|it| it.label() == label).unwrap_or_default()
    }
}

/// Puts the blockers that need a person first, whatever the input's order. Returns the first 100 and the full count.
pub fn rank_blockers(mut blockers: Vec<Blocker>) -> (Vec<Blocker>, u32) {
    blockers.sort_by_cached_key(|blocker| {
        (
            blocker.waiting_can_help,
            // It only points at another blocker.
            blocker.reason() == BlockerReason::EarlierPodsFirst,
            blocker.reason,
            blocker.object.as_ref().map(ObjectRef::to_string),
        )
    });
    let count = blockers.len().try_into().unwrap_or(u32::MAX);
    blockers.truncate(MAX_BLOCKERS);
    (blockers, count)
}
