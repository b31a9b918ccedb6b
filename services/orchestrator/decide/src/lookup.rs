//! The result of reading a provider's object, such as a control plane or a Machine's infrastructure.

use std::sync::Arc;

use kube::api::DynamicObject;
use offramp_kinds::is_deleting;

#[derive(Clone, Debug, Default)]
pub enum Lookup {
    /// The object was not read, or could not be. It may or may not exist.
    #[default]
    Unknown,
    Missing,
    Present(Arc<DynamicObject>),
}

impl Lookup {
    pub(crate) fn field(&self, pointer: &str) -> Option<&serde_json::Value> {
        match self {
            Self::Present(object) => object.data.pointer(pointer),
            _ => None,
        }
    }

    pub(crate) fn is_missing(&self) -> bool {
        matches!(self, Self::Missing)
    }

    pub(crate) fn is_deleting(&self) -> bool {
        matches!(self, Self::Present(object) if is_deleting(&**object))
    }
}
