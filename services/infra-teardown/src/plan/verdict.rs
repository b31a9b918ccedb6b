//! The verdict on one resource: whether it is owned, kept or foreign, who deletes it, and the evidence for that.

use offramp::infra_teardown::v1::ResourceClass;

use super::makers::Maker;

pub(super) const ASK_ITS_OWNER: &str = "have its owner delete or move it";

/// Who deletes an owned resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Actor {
    Offramp,
    Provider,
    /// AWS removes it by itself, usually along with something else.
    Aws,
}

#[derive(Clone, Debug)]
pub(crate) struct Verdict {
    pub class: ResourceClass,
    pub actor: Actor,
    pub maker: Option<&'static Maker>,
    pub evidence: String,
    /// For what is not owned: what a person can do if it is in the way.
    pub remedy: String,
    /// It is kept because it has the cluster's tag and nothing more. It may well be somebody else's.
    pub is_only_tagged: bool,
}

impl Verdict {
    fn new(class: ResourceClass, evidence: String, remedy: String) -> Self {
        Self {
            class,
            actor: Actor::Offramp,
            maker: None,
            evidence,
            remedy,
            is_only_tagged: false,
        }
    }

    pub(super) fn owned(actor: Actor, evidence: impl Into<String>) -> Self {
        Self::new(ResourceClass::Owned, evidence.into(), String::new()).by(actor)
    }

    pub(super) fn kept(evidence: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(ResourceClass::Kept, evidence.into(), remedy.into())
    }

    pub(super) fn foreign(evidence: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(ResourceClass::Foreign, evidence.into(), remedy.into())
    }

    pub(super) fn by(self, actor: Actor) -> Self {
        Self { actor, ..self }
    }

    pub(super) fn made_by(self, maker: Option<&'static Maker>) -> Self {
        Self { maker, ..self }
    }

    /// The same proof of ownership, and a reason to keep the resource all the same.
    pub(super) fn but(self, why: &str, remedy: &str) -> Self {
        Self::kept(format!("{}, but {why}", self.evidence), remedy).made_by(self.maker)
    }

    pub(super) fn with_note(mut self, note: &str) -> Self {
        self.evidence = format!("{}; {note}", self.evidence);
        self
    }

    pub(crate) fn is_owned(&self) -> bool {
        self.class == ResourceClass::Owned
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.class == ResourceClass::Kept
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.class == ResourceClass::Foreign
    }

    pub(crate) fn is_deleted_by_offramp(&self) -> bool {
        self.is_owned() && self.actor == Actor::Offramp
    }
}
