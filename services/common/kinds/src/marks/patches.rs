//! The patches that put marks on and take them off.

use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Map, Value, json};

use super::{CONDITION, FIELD_MANAGER};
use crate::Decoded;
use crate::api::Namespaced;
use crate::capi::{self, Machine};

/// None removes an annotation.
pub type Annotations = Vec<(&'static str, Option<String>)>;

/// A patch's precondition: which object it may be applied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pin {
    /// Only the version that was read.
    Version,
    /// Any version of that object, but not a new object of the same name.
    Uid,
}

/// Makes the changes on this copy of the object only.
pub fn apply(object: &mut impl ResourceExt, changes: &Annotations) {
    for (key, value) in changes {
        match value {
            Some(value) => object
                .annotations_mut()
                .insert((*key).to_owned(), value.clone()),
            None => object.annotations_mut().remove(*key),
        };
    }
}

pub fn patch_params() -> PatchParams {
    PatchParams {
        field_manager: Some(FIELD_MANAGER.to_owned()),
        ..PatchParams::default()
    }
}

pub async fn send_patch<K: Namespaced + Default>(
    client: &Client,
    object: &K,
    patch: &Patch<Value>,
) -> kube::Result<()> {
    let api =
        Api::<Decoded<K>>::namespaced(client.clone(), &object.namespace().unwrap_or_default());
    api.patch(&object.name_any(), &patch_params(), patch)
        .await
        .map(drop)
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

/// Adds or removes a finalizer. A merge patch replaces the whole list, and could undo another controller's
/// change to it. So the patch is pinned to the version that was read.
pub fn finalizer_patch(object: &impl ResourceExt, finalizer: &str, wanted: bool) -> Patch<Value> {
    let others = object
        .finalizers()
        .iter()
        .map(String::as_str)
        .filter(|name| *name != finalizer);
    let finalizers: Vec<_> = others.chain(wanted.then_some(finalizer)).collect();
    Patch::Merge(
        json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": finalizers}}),
    )
}

/// Sets offramp's condition on a Machine. Only the owner of a condition keeps it through other
/// controllers' writes, so this is a server-side apply.
pub async fn set_condition(
    client: &Client,
    machine: &Machine,
    condition: Value,
) -> kube::Result<()> {
    let status = json!({"conditions": [condition]});
    apply_status(client, machine, status).await.map(drop)
}

pub async fn remove_condition(client: &Client, machine: &Machine) -> kube::Result<()> {
    let after = apply_status(client, machine, json!({})).await?;
    // An empty apply removes only the fields that managedFields lists as offramp's, and a restore from a backup loses
    // managedFields. If the condition is still there, it is removed by its index.
    let Some(index) = after
        .status
        .conditions
        .iter()
        .position(|it| it.type_ == CONDITION)
    else {
        return Ok(());
    };
    let path = format!("/status/conditions/{index}");
    let operations = json!([
        {"op": "test", "path": format!("{path}/type"), "value": CONDITION},
        {"op": "remove", "path": path},
    ]);
    let operations = serde_json::from_value(operations).map_err(kube::Error::SerdeError)?;
    patch_status(client, machine, &patch_params(), &Patch::Json(operations))
        .await
        .map(drop)
}

async fn apply_status(
    client: &Client,
    machine: &Machine,
    status: Value,
) -> kube::Result<Decoded<Machine>> {
    let patch = Patch::Apply(json!({
        "apiVersion": capi::API_VERSION,
        "kind": "Machine",
        "metadata": {"name": machine.name_any(), "uid": machine.uid()},
        "status": status,
    }));
    patch_status(
        client,
        machine,
        &PatchParams::apply(FIELD_MANAGER).force(),
        &patch,
    )
    .await
}

async fn patch_status(
    client: &Client,
    machine: &Machine,
    params: &PatchParams,
    patch: &Patch<Value>,
) -> kube::Result<Decoded<Machine>> {
    let machines = Api::namespaced(client.clone(), &machine.cluster().namespace);
    machines
        .patch_status(&machine.name_any(), params, patch)
        .await
}
