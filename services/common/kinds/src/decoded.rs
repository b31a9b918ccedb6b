//! Decoding a list or a watch so that one bad object harms only itself.

use std::borrow::Cow;
use std::ops::Deref;

use kube::Resource;
use kube::core::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

/// An object that always decodes. If `error` is set, `object` holds only the parts that did: use it
/// to name the object and to take offramp's marks off, and decide nothing else from it.
///
/// kube's `DeserializeGuard` still fails the whole list on bad metadata, such as a time in
/// `managedFields`, which any client may set. offramp never reads those, so they are dropped first.
#[derive(Clone, Debug, Default)]
pub struct Decoded<K> {
    pub object: K,
    pub error: Option<String>,
}

impl<K> From<K> for Decoded<K> {
    fn from(object: K) -> Self {
        Self {
            object,
            error: None,
        }
    }
}

impl<'de, K: DeserializeOwned + Default + Resource> Deserialize<'de> for Decoded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut value = Value::deserialize(deserializer)?;
        if let Some(metadata) = value.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
        }
        Ok(match K::deserialize(&value) {
            Ok(object) => object.into(),
            Err(error) => Self {
                object: salvage(&value),
                error: Some(error.to_string()),
            },
        })
    }
}

/// The object without its status, or failing that, its metadata alone.
fn salvage<K: DeserializeOwned + Default + Resource>(value: &Value) -> K {
    let without_status = json!({"metadata": value["metadata"], "spec": value["spec"]});
    K::deserialize(&without_status).unwrap_or_else(|_| {
        let mut object = K::default();
        *object.meta_mut() = ObjectMeta::deserialize(&value["metadata"]).unwrap_or_default();
        object
    })
}

impl<K> Deref for Decoded<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.object
    }
}

impl<K: Resource> Resource for Decoded<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic_type: &Self::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic_type)
    }

    fn group(dynamic_type: &Self::DynamicType) -> Cow<'_, str> {
        K::group(dynamic_type)
    }

    fn version(dynamic_type: &Self::DynamicType) -> Cow<'_, str> {
        K::version(dynamic_type)
    }

    fn plural(dynamic_type: &Self::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic_type)
    }

    fn meta(&self) -> &ObjectMeta {
        self.object.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.object.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;

    use super::*;
    use crate::capi::Machine;

    #[test]
    fn a_bad_object_is_named_and_its_neighbours_decode() {
        let end_of_time = "9999-12-31T23:59:59Z";
        let spec = json!({"clusterName": "prod"});
        let list = json!([
            {"metadata": {"name": "sound"}, "spec": spec},
            {"metadata": {"name": "far-condition"}, "spec": spec,
             "status": {"conditions": [{"lastTransitionTime": end_of_time}]}},
            {"metadata": {"name": "far-manager", "managedFields": [{"time": end_of_time}]}, "spec": spec},
            {"metadata": {"name": "bad-status"}, "spec": spec, "status": {"conditions": 7}},
            {"metadata": {"name": "bad-spec"}, "spec": {"clusterName": 7}},
        ]);
        let machines: Vec<Decoded<Machine>> = serde_json::from_value(list).unwrap();
        let found: Vec<_> = machines
            .iter()
            .map(|it| {
                (
                    it.name_any(),
                    it.spec.cluster_name.as_str(),
                    it.error.is_some(),
                )
            })
            .collect();
        let expected = [
            ("sound", "prod", false),
            ("far-condition", "prod", false),
            ("far-manager", "prod", false),
            ("bad-status", "prod", true),
            ("bad-spec", "", true),
        ];
        assert_eq!(
            found,
            expected.map(|(name, cluster, bad)| (name.to_owned(), cluster, bad))
        );
    }
}
