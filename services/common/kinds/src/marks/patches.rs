//! The patches that put marks on and take them off.

use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::{Map, Value, json};

use super::{FIELD_MANAGER, FINALIZER};
use crate::capi::{self, Cluster, Machine};

/// None removes an annotation.
pub type Annotations = Vec<(&'static str, Option<String>)>;

/// What a patch holds for.
#[derive(Clone, Copy)]
pub enum Pin {
    /// Only the version that was read.
    Version,
    /// Any version of that object, but no later one of the same name.
    Uid,
}

pub fn patch_params() -> PatchParams {
    PatchParams {
        field_manager: Some(FIELD_MANAGER.to_owned()),
        ..PatchParams::default()
    }
}

pub fn annotation_patch(object: &impl ResourceExt, changes: Annotations, pin: Pin) -> Patch<Value> {
    let annotations: Map<_, _> = changes
        .into_iter()
        .map(|(key, value)| (key.to_owned(), json!(value)))
        .collect();
    Patch::Merge(match pin {
        Pin::Version => {
            json!({"metadata": {"resourceVersion": object.resource_version(), "annotations": annotations}})
        }
        Pin::Uid => json!({"metadata": {"uid": object.uid(), "annotations": annotations}}),
    })
}

/// Holds only for the version that was read, because it replaces the whole list.
pub fn finalizer_patch(cluster: &Cluster, wanted: bool) -> Patch<Value> {
    let others = cluster
        .finalizers()
        .iter()
        .map(String::as_str)
        .filter(|name| *name != FINALIZER);
    let finalizers: Vec<_> = others.chain(wanted.then_some(FINALIZER)).collect();
    Patch::Merge(
        json!({"metadata": {"resourceVersion": cluster.resource_version(), "finalizers": finalizers}}),
    )
}

/// A server-side apply for the status subresource that sets offramp's condition, or with None removes it.
pub fn condition_patch(machine: &Machine, condition: Option<Value>) -> (PatchParams, Patch<Value>) {
    let patch = json!({
        "apiVersion": capi::API_VERSION,
        "kind": "Machine",
        "metadata": {"name": machine.name_any(), "uid": machine.uid()},
        "status": condition.map_or_else(|| json!({}), |condition| json!({"conditions": [condition]})),
    });
    (
        PatchParams::apply(FIELD_MANAGER).force(),
        Patch::Apply(patch),
    )
}
