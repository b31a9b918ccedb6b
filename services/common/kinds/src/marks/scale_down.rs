//! The marks of a scale-down.

use std::collections::BTreeSet;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::capi::{DELETE_MACHINE, Machine, Pool};

// On a MachineSet or a MachineDeployment. Its owner sets the first, and offramp the others.
pub const SCALE_DOWN_TO: &str = "offramp.dev/scale-down-to";
/// `<generation>:<value>`, while that value is being acted on.
pub const SCALE_DOWN_ACCEPTED: &str = "offramp.dev/scale-down-accepted";
/// A JSON list of the values that have been acted on.
pub const SCALE_DOWN_HANDLED: &str = "offramp.dev/scale-down-handled";
/// A `ScaleDownPlan` in JSON.
pub const SCALE_DOWN_PLAN: &str = "offramp.dev/scale-down-plan";

/// On a Machine for an instant, only to change its resourceVersion.
pub const SPARED: &str = "offramp.dev/spared";
/// Tells offramp's value of the delete-machine annotation from a person's.
pub const PLAN_ID_PREFIX: &str = "offramp-plan-";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScaleDownPlan {
    /// The value of its victims' marks.
    pub id: String,
    /// Differs for each caller, so that each can tell whether its claim still stands.
    pub nonce: u32,
    /// Every Machine that its caller may be marking.
    pub machines: BTreeSet<String>,
}

/// The plan that marked this Machine for deletion, if offramp did.
pub fn plan_mark(machine: &Machine) -> Option<&str> {
    machine
        .annotations()
        .get(DELETE_MACHINE)
        .map(String::as_str)
        .filter(|value| value.starts_with(PLAN_ID_PREFIX))
}

pub fn scale_down_marks(machine: &Machine) -> impl Iterator<Item = &'static str> {
    plan_mark(machine)
        .map(|_| DELETE_MACHINE)
        .into_iter()
        .chain(machine.annotations().contains_key(SPARED).then_some(SPARED))
}

/// The list of handled values stays for as long as a request does, which would otherwise act again.
pub fn own_pool_annotations(pool: &Pool) -> Vec<&'static str> {
    let handled = Some(SCALE_DOWN_HANDLED).filter(|_| pool.annotation(SCALE_DOWN_TO).is_none());
    [SCALE_DOWN_PLAN, SCALE_DOWN_ACCEPTED]
        .into_iter()
        .chain(handled)
        .filter(|key| pool.annotation(key).is_some())
        .collect()
}
