//! What holds a deleting Machine, as far as the Machine and its Cluster tell.

use kube::{Resource, ResourceExt};
use offramp::{Blocker, BlockerReason, ObjectRef, text};
use serde_json::json;

use super::{
    Cluster, DeletionStage, EXCLUDE_DRAIN, EXCLUDE_VOLUME_WAIT, KCP_HOOK, MACHINE_FINALIZER,
    Machine, PAUSED, PRE_DRAIN_HOOKS, PRE_TERMINATE_HOOKS,
};
use crate::marks::pace::{HOLD, MAX_REASON_BYTES, hold_reason};
use crate::{deletion_time, is_deleting, kubectl, patience, reference, time};

/// How Cluster API's `Deleting` condition begins after a pass of its drain has failed, as at a refused cordon.
const DRAIN_ERROR: &str = "Error draining Node";
/// Nothing reads it. Adding it, or taking it off, is a change that makes Cluster API look at the Machine.
const RETRY: &str = "retry-drain";

/// The blockers of a deleting Machine, apart from offramp's own hook. A pause is reported alone.
pub fn machine_blockers(machine: &Machine, cluster: Option<&Cluster>) -> Vec<Blocker> {
    if let Some(paused) = cluster.and_then(|cluster| paused_blocker(machine, cluster)) {
        return vec![paused];
    }
    let stage = machine.deletion_stage();
    let mut blockers = Vec::new();
    if stage <= DeletionStage::PreDrainHooks {
        blockers.extend(hook_blockers(machine, PRE_DRAIN_HOOKS));
    }
    if stage == DeletionStage::PreTerminateHooks {
        blockers.extend(hook_blockers(machine, PRE_TERMINATE_HOOKS));
    }
    let foreign: Vec<_> = machine
        .finalizers()
        .iter()
        .filter(|name| *name != MACHINE_FINALIZER)
        .cloned()
        .collect();
    if !foreign.is_empty() && foreign.len() == machine.finalizers().len() {
        blockers.push(finalizer_blocker(machine, &foreign));
    } else if blockers.is_empty() {
        blockers.push(cluster_api_blocker(machine, stage));
    }
    since_last_progress(blockers, machine)
}

/// Dates blockers of a Machine that Cluster API is removing. None has held it for longer than its present stage.
pub fn since_last_progress(blockers: Vec<Blocker>, machine: &Machine) -> Vec<Blocker> {
    let date = |blocker| patience::not_before(blocker, machine.deletion_progress_time());
    blockers.into_iter().map(date).collect()
}

/// For a Machine that has offramp's hold, whether or not it is being deleted.
pub fn hold_blocker(machine: &Machine) -> Blocker {
    let (effect, lead) = match is_deleting(machine) {
        true => ("no more pods are evicted", "To let the removal go on"),
        false => (
            "a rollout or a scale-down that deletes it stops there",
            "To lift the hold",
        ),
    };
    let reason =
        hold_reason(machine).map(|it| format!(" ({:?})", text::clip(it, MAX_REASON_BYTES)));
    let (machine, reason) = (reference(machine), reason.unwrap_or_default());
    let undo = kubectl::offramp("hold", &machine, &["--undo"]);
    let message = format!("the Machine has the annotation {HOLD}{reason}, so {effect}");
    Blocker::lasting(BlockerReason::Held, machine, message).with_remedy(format!("{lead}: {undo}"))
}

/// The command that makes Cluster API, and so offramp, go on without a drain or a volume wait. Short timeouts on the
/// Machine would do that too, but its MachineDeployment or a topology would overwrite them.
pub fn skip_drain_command(machine: &ObjectRef) -> String {
    let drain = format!("{EXCLUDE_DRAIN}=true");
    let volumes = format!("{EXCLUDE_VOLUME_WAIT}=true");
    kubectl::annotate(machine, &[&drain, &volumes])
}

/// For a Cluster that is paused, by its field or else by the annotation.
pub fn unpause_remedy(cluster: &Cluster) -> String {
    let command = if cluster.spec.paused {
        kubectl::patch(&reference(cluster), &json!({"spec": {"paused": false}}))
    } else {
        kubectl::remove_annotation(&reference(cluster), PAUSED)
    };
    format!("Unless clusterctl is moving the Cluster, unpause it: {command}")
}

pub fn paused_blocker(machine: &Machine, cluster: &Cluster) -> Option<Blocker> {
    let (cause, remedy) = if cluster.spec.paused {
        (reference(cluster), unpause_remedy(cluster))
    } else if machine.is_paused(cluster) {
        let command = kubectl::remove_annotation(&reference(machine), PAUSED);
        (reference(machine), format!("Unpause it: {command}"))
    } else {
        return None;
    };
    let since = machine
        .condition("Paused")
        .and_then(|paused| paused.last_transition_time);
    let blocker = Blocker::lasting(
        BlockerReason::Paused,
        reference(machine),
        format!("{cause} is paused"),
    );
    Some(
        blocker
            .with_causes([cause])
            .with_remedy(remedy)
            .with_since(since.map(time::to_proto)),
    )
}

pub fn hook_blockers(machine: &Machine, prefix: &str) -> Vec<Blocker> {
    let describe = |hook: &str| {
        let remedy = match hook {
            KCP_HOOK => {
                "Check the control plane's conditions and etcd. Never remove this hook by hand."
                    .to_owned()
            }
            _ => format!(
                "Check the hook's controller. To go on without it: {}",
                kubectl::remove_annotation(&reference(machine), hook)
            ),
        };
        Blocker::passing(
            BlockerReason::Hook,
            reference(machine),
            format!("the hook {hook} has not been removed"),
        )
        .with_causes([ObjectRef::named("Hook", hook)])
        .with_remedy(remedy)
    };
    machine
        .foreign_hooks(prefix)
        .into_iter()
        .map(describe)
        .collect()
}

/// offramp names other controllers' finalizers, and never removes them.
pub fn finalizer_blocker<K: Resource<DynamicType = ()>>(
    object: &K,
    finalizers: &[String],
) -> Blocker {
    let held = reference(object);
    let message = format!(
        "{held} is held by the finalizer {}",
        text::capped_list(finalizers, 3)
    );
    // The remedy's patch removes the first finalizer by its index. Its `test` operation makes it fail, rather than
    // remove another finalizer, if the list has changed by the time that somebody runs it.
    let first = finalizers.first();
    let index = object
        .finalizers()
        .iter()
        .position(|name| Some(name) == first);
    let path = format!("/metadata/finalizers/{}", index.unwrap_or_default());
    let removal =
        json!([{"op": "test", "path": path, "value": first}, {"op": "remove", "path": path}]);
    // Pods and Nodes are in the core group, and Cluster API's objects are not.
    let place = if K::group(&()).is_empty() {
        ", in the workload cluster"
    } else {
        ""
    };
    let remedy = format!(
        "Check the finalizer's controller. Only if that is gone for good{place}: {}",
        kubectl::on_object(
            "patch",
            &held,
            &["--type", "json", "-p", &removal.to_string()]
        )
    );
    Blocker::passing(BlockerReason::Finalizer, held, message)
        .with_causes(
            finalizers
                .iter()
                .map(|name| ObjectRef::named("Finalizer", name)),
        )
        .with_remedy(remedy)
        .with_since(deletion_time(object).map(time::to_proto))
}

fn cluster_api_blocker(machine: &Machine, stage: DeletionStage) -> Blocker {
    let infrastructure = &machine.spec.infrastructure_ref;
    let infrastructure = ObjectRef::new(
        &infrastructure.kind,
        machine.namespace().unwrap_or_default(),
        &infrastructure.name,
    );
    let deleting = machine
        .condition("Deleting")
        .filter(|deleting| deleting.status == "True");
    let message = match deleting {
        Some(deleting) if deleting.message.is_empty() => {
            format!("Cluster API is at {}", deleting.reason)
        }
        Some(deleting) => format!(
            "Cluster API is at {}: {}",
            deleting.reason, deleting.message
        ),
        None => "Cluster API has not started on this deletion".to_owned(),
    };
    let (cause, remedy) = match stage {
        DeletionStage::Draining
            if deleting.is_some_and(|it| it.message.starts_with(DRAIN_ERROR)) =>
        {
            (None, retry_remedy(machine))
        }
        DeletionStage::Draining => {
            let remedy = format!(
                "Clear what holds the pods. To let the Machine go with them on it: {}",
                skip_drain_command(&reference(machine))
            );
            (None, remedy)
        }
        DeletionStage::VolumeDetach => {
            let skip = format!("{EXCLUDE_VOLUME_WAIT}=true");
            let remedy = format!(
                "Check the CSI driver. To stop waiting: {}",
                kubectl::annotate(&reference(machine), &[&skip])
            );
            (None, remedy)
        }
        DeletionStage::Infrastructure => {
            let remedy = format!(
                "If this lasts, read its conditions and finalizers: {}",
                kubectl::describe(&infrastructure)
            );
            (Some(infrastructure), remedy)
        }
        _ => (
            None,
            "If this lasts, check that Cluster API's manager runs, and read its log.".to_owned(),
        ),
    };
    Blocker::passing(
        BlockerReason::WaitingForClusterApi,
        reference(machine),
        message,
    )
    .with_causes(cause)
    .with_remedy(remedy)
}

/// Cluster API doubles its pause after each error, up to 1,000 s. So the error's cause may be long gone.
fn retry_remedy(machine: &Machine) -> String {
    let has_mark = machine.annotations().contains_key(RETRY);
    let machine = reference(machine);
    let change = match has_mark {
        true => kubectl::remove_annotation(&machine, RETRY),
        false => kubectl::annotate(&machine, &[&format!("{RETRY}=true")]),
    };
    format!(
        "Wait up to 17 minutes for Cluster API's next try, or make it try now: {change}{}Read the error, in case its cause remains: {}",
        text::ALTERNATIVE,
        kubectl::describe(&machine)
    )
}
