//! The marks of a scale-down.

use std::collections::BTreeSet;

use kube::ResourceExt;
use offramp::ObjectRef;
use serde::{Deserialize, Serialize};

use crate::capi::{DELETE_MACHINE, Machine, Pool};
use crate::kubectl;

// On a MachineSet or a MachineDeployment. Its owner sets the first, and offramp the others.
pub const SCALE_DOWN_TO: &str = "offramp.dev/scale-down-to";
/// `<generation>:<value>`, while that value is being acted on.
pub const SCALE_DOWN_ACCEPTED: &str = "offramp.dev/scale-down-accepted";
/// A JSON list of the values that have been acted on.
pub const SCALE_DOWN_HANDLED: &str = "offramp.dev/scale-down-handled";
/// A `ScaleDownPlan` in JSON.
pub const SCALE_DOWN_PLAN: &str = "offramp.dev/scale-down-plan";

/// Put on a Machine and taken off again, only to change its resourceVersion. A concurrent call may be about to mark
/// the Machine for deletion, pinned to the version that it read. That write then fails.
pub const SPARED: &str = "offramp.dev/spared";
/// offramp's values of the delete-machine annotation start with this, which tells them from a person's.
pub const PLAN_ID_PREFIX: &str = "offramp-plan-";

/// A call's claim on a pool, kept in the annotation [`SCALE_DOWN_PLAN`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScaleDownPlan {
    /// The value of the delete-machine annotation on the Machines that this plan removes.
    pub id: String,
    /// Random for each call, so that a call can tell whether the claim is still its own.
    pub nonce: u32,
    /// Every Machine that its caller may be marking.
    pub machines: BTreeSet<String>,
}

impl ScaleDownPlan {
    /// None if the pool's annotation is missing or malformed.
    pub fn of(pool: &Pool) -> Option<Self> {
        serde_json::from_str(pool.annotation(SCALE_DOWN_PLAN)?).ok()
    }
}

/// The command that takes a plan and its marks off a set that has this count.
pub fn clear_plan_command(set: &ObjectRef, replicas: i32) -> String {
    let (target, count) = (
        format!("{}/{}", set.kind.to_lowercase(), set.name),
        replicas.to_string(),
    );
    kubectl::command(&[
        "offramp",
        "scale-down",
        &target,
        "-n",
        &set.namespace,
        "--to",
        &count,
        "--mark-only",
    ])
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

/// offramp's annotations on a pool that may be taken off. The list of handled values is not among them while the pool
/// still has `offramp.dev/scale-down-to`: without the list, that request would be acted on again.
pub fn own_pool_annotations(pool: &Pool) -> Vec<&'static str> {
    let handled = Some(SCALE_DOWN_HANDLED).filter(|_| pool.annotation(SCALE_DOWN_TO).is_none());
    [SCALE_DOWN_PLAN, SCALE_DOWN_ACCEPTED]
        .into_iter()
        .chain(handled)
        .filter(|key| pool.annotation(key).is_some())
        .collect()
}
