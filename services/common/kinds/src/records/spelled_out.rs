//! Serialises a record for scripts, with every boolean and list present.
//!
//! The stored form leaves out what is false or empty, so a filter such as jq's would find null there. This puts
//! `false` and `[]` back, using the record's schema to find the missing fields.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::ser::Error;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

/// For serde's `serialize_with`.
pub fn spelled_out<T: Serialize + JsonSchema, S: Serializer>(
    record: &T,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let settings = SchemaSettings::openapi3().with(|it| it.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<T>();
    let mut value = serde_json::to_value(record).map_err(S::Error::custom)?;
    fill(&mut value, schema.as_value());
    value.serialize(serializer)
}

fn fill(value: &mut Value, schema: &Value) {
    match value {
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| fill(item, &schema["items"])),
        Value::Object(fields) => {
            for (name, schema) in schema["properties"].as_object().into_iter().flatten() {
                match (fields.get_mut(name), schema["type"].as_str()) {
                    (Some(field), _) => fill(field, schema),
                    (None, Some("array")) => drop(fields.insert(name.clone(), json!([]))),
                    (None, Some("boolean")) => drop(fields.insert(name.clone(), json!(false))),
                    (None, _) => {}
                }
            }
        }
        _ => {}
    }
}
