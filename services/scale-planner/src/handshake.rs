//! Proof that Cluster API has seen the marks.
//!
//! Cluster API picks victims from its cache of Machines, which under load trails its cache of sets by seconds. If it
//! saw the lower count before the marks, it would delete other Machines.
//!
//! So the planner writes a question into the message of one Machine's `Paused` condition. Cluster API resets that
//! message under the resourceVersion in its cache. That write succeeds only once the cache holds the question, and with
//! it every earlier change to a Machine.

use std::{collections::BTreeSet, time::Duration};

use kube::api::{ApiResource, DynamicObject, Patch};
use kube::{Api, ResourceExt};
use offramp_clusters::with_timeout;
use offramp_kinds::capi::Machine;
use offramp_kinds::{api::has_code, is_deleting, marks};
use serde_json::{Value, json};

use crate::read::{State, Target};

/// How long to wait for Cluster API's answer.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(200);
const CONDITION: &str = "Paused";
const QUESTION: &str = "offramp is waiting for Cluster API to clear this message";

/// Whether Cluster API showed in time that it knows every change made to a Machine so far.
pub(crate) async fn capi_catches_up(
    target: &Target<'_>,
    state: &State,
    victims: &BTreeSet<&str>,
) -> kube::Result<bool> {
    // Cluster API is slow to reconcile a Machine that is deleting or has no Node, so those are asked last. Among the
    // others, a victim is preferred.
    let preference = |it: &&Machine| {
        (
            is_deleting(*it),
            it.node_name().is_none(),
            !victims.contains(&*it.name_any()),
        )
    };
    let Some(name) = state
        .machines
        .iter()
        .min_by_key(preference)
        .map(Machine::name_any)
    else {
        return Ok(true);
    };
    // Untyped, so that the other conditions are written back exactly as they were read.
    let api = Api::namespaced_with(
        target.client(),
        &state.object.namespace,
        &ApiResource::erase::<Machine>(&()),
    );
    let machines = target.api::<Machine>();
    let exchange = async {
        while !write_question(&api, &name).await? {
            tokio::time::sleep(POLL).await;
        }
        while !is_answered(&machines, &name).await? {
            tokio::time::sleep(POLL).await;
        }
        Ok(true)
    };
    tokio::time::timeout(PATIENCE, exchange)
        .await
        .unwrap_or(Ok(false))
}

/// Writes the question. Returns false, for the caller to try again, if the Machine has no such condition yet or changed
/// between the read and the write.
async fn write_question(api: &Api<DynamicObject>, name: &str) -> kube::Result<bool> {
    let mut machine = with_timeout(api.get_status(name)).await?;
    let Some(message) = message(&mut machine) else {
        return Ok(false);
    };
    // Another call may have asked already. Writing the same words would change nothing, and the answer to its earlier
    // question would pass for ours. The random suffix prevents that.
    *message = json!(format!("{QUESTION} ({:08x})", fastrand::u32(..)));
    let patch = Patch::Merge(json!({
        "metadata": {"resourceVersion": machine.resource_version()},
        "status": {"conditions": machine.data["status"]["conditions"]},
    }));
    match with_timeout(api.patch_status(name, &marks::patch_params(), &patch)).await {
        Err(error) if has_code(&error, 409) => Ok(false),
        written => written.map(|_| true),
    }
}

/// Whether the message has been reset. Another call may overwrite our question with its own, which is no answer. But
/// that question is later than ours, so the answer to it counts for us too.
async fn is_answered(machines: &Api<Machine>, name: &str) -> kube::Result<bool> {
    let machine = with_timeout(machines.get_status(name)).await?;
    Ok(machine
        .condition(CONDITION)
        .is_some_and(|it| !it.message.starts_with(QUESTION)))
}

fn message(machine: &mut DynamicObject) -> Option<&mut Value> {
    let conditions = machine
        .data
        .pointer_mut("/status/conditions")?
        .as_array_mut()?;
    conditions
        .iter_mut()
        .find(|condition| condition["type"] == CONDITION)?
        .get_mut("message")
}
