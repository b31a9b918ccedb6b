//! One copy of each distinct value. The replicas of a workload share nearly all that is kept of them.

use std::collections::HashMap;
use std::ops::Deref;

use serde::Serialize;

/// A value's memory is estimated from the length of its JSON: this much for each value, and a multiple of that length.
/// The estimate includes the value's key in `Table::ids`.
const BYTES_PER_VALUE: usize = 800;
const BYTES_PER_JSON_BYTE: usize = 5;

#[derive(Default)]
pub(crate) struct Table<T> {
    values: Vec<T>,
    /// By the value's JSON, because Kubernetes' types cannot be hashed.
    ids: HashMap<String, usize>,
    pub bytes: usize,
}

impl<T: Serialize> Table<T> {
    /// The value's index, which is the same for equal values.
    pub(crate) fn intern(&mut self, value: T) -> usize {
        let key = json(&value);
        if let Some(id) = self.ids.get(&key) {
            return *id;
        }
        self.bytes += estimate(&key);
        self.ids.insert(key, self.values.len());
        self.values.push(value);
        self.values.len() - 1
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.values
    }
}

/// About how much memory a value takes.
pub(super) fn bytes_of(value: &impl Serialize) -> usize {
    estimate(&json(value))
}

fn estimate(json: &str) -> usize {
    BYTES_PER_VALUE + BYTES_PER_JSON_BYTE * json.len()
}

/// Serializing fails only for maps whose keys are not strings, and there are none here.
fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
