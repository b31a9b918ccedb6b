//! The objects that offramp reads and writes: Cluster API's, its own records, and its marks on other objects.

pub mod api;
pub mod capa;
pub mod capi;
pub mod client;
mod decoded;
mod far_times;
pub mod kubeconfig;
pub mod kubectl;
pub mod marks;
pub mod node;
pub mod patience;
pub mod records;
pub mod refusal;
pub mod time;

pub use decoded::Decoded;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::{Resource, ResourceExt, core::ObjectMeta};
use offramp::ObjectRef;

pub fn reference<K: Resource<DynamicType = ()>>(object: &K) -> ObjectRef {
    ObjectRef::new(
        K::kind(&()),
        object.namespace().unwrap_or_default(),
        object.name_any(),
    )
}

pub fn is_deleting(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn deletion_time(object: &impl Resource) -> Option<jiff::Timestamp> {
    object.meta().deletion_timestamp.as_ref().map(|time| time.0)
}

pub fn creation_time(object: &impl Resource) -> Option<jiff::Timestamp> {
    object.meta().creation_timestamp.as_ref().map(|time| time.0)
}

/// Whether this manager wrote `spec.<field>`.
pub fn manages_spec(entry: &ManagedFieldsEntry, field: &str) -> bool {
    let fields = entry.fields_v1.as_ref();
    fields.is_some_and(|it| it.0["f:spec"][format!("f:{field}")].is_object())
}

pub fn owner_name<'a>(metadata: &'a ObjectMeta, kind: &str) -> Option<&'a str> {
    let mut owners = metadata.owner_references.iter().flatten();
    Some(&owners.find(|owner| owner.kind == kind)?.name)
}

/// Whether a boolean annotation is set to true, in any letter case.
pub fn is_true(object: &impl Resource, annotation: &str) -> bool {
    object
        .annotations()
        .get(annotation)
        .is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}
