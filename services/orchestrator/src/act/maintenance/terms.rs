//! What a NodeMaintenance and its Cluster ask for now.

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::{Blocker, BlockerReason};
use offramp_decide::maintenance::{Goal, Spec, read_object};
use offramp_disruption::selector;
use offramp_kinds::records::NodeMaintenance;
use offramp_kinds::{Decoded, is_deleting, kubectl, marks, reference};

use crate::act::Shard;

pub(super) enum Terms {
    Work {
        spec: Box<Spec>,
        goal: Goal,
        obstacles: Vec<Blocker>,
    },
    /// No call is made. None if the object may be another orchestrator's.
    Idle(Option<Vec<Blocker>>),
    /// It has ended, and no Node can have a hold of it.
    Over,
}

pub(super) fn of(object: &Decoded<NodeMaintenance>, shard: &Shard, now: Timestamp) -> Terms {
    let invalid = |message: String, remedy: &str| {
        Blocker::lasting(
            BlockerReason::InvalidConfiguration,
            reference(object),
            message,
        )
        .with_remedy(remedy)
    };
    // Another orchestrator may work on it, and its status then stands.
    let not_ours = |blocker| Terms::Idle((!object.has_finalizer()).then(|| vec![blocker]));
    let is_ended = is_deleting(object) || object.annotations().contains_key(marks::RELEASED);
    if is_ended && !object.has_finalizer() {
        return Terms::Over;
    }
    let mut cluster = None;
    if let Some(name) = object.cluster_ref() {
        if shard.is_only_for_own_cluster {
            return not_ours(invalid(
                format!(
                    "offramp does not watch the Clusters of namespace {}",
                    name.namespace
                ),
                "Add it to the chart's namespaces.",
            ));
        }
        if !shard.fleet.is_synced() {
            let blocker = Blocker::passing(
                BlockerReason::ServiceFailing,
                reference(object),
                format!("Cluster {name} has not been read yet"),
            );
            return not_ours(blocker.with_remedy(
                "Wait. If this lasts, install Cluster API, or leave out spec.cluster.",
            ));
        }
        // Its Nodes go with it.
        let Some(found) = shard.fleet.cluster(&name).filter(|it| !is_deleting(&**it)) else {
            return match object.has_finalizer() {
                true => Terms::Over,
                false => not_ours(invalid(
                    format!("Cluster {name} does not exist, or is being deleted"),
                    "Name a Cluster of this namespace.",
                )),
            };
        };
        if !shard.fleet.is_selected(&found) {
            return not_ours(invalid(
                format!("no orchestrator has taken Cluster {name} on"),
                "Compare its labels with the chart's clusterSelector.",
            ));
        }
        if marks::is_released(&found) && !object.has_finalizer() {
            let undo = kubectl::command(&[
                "offramp",
                "release",
                "--undo",
                "--cluster",
                &name.to_string(),
            ]);
            return not_ours(invalid(
                format!("Cluster {name} is released"),
                &format!("Take it back: {undo}"),
            ));
        }
        cluster = Some(found);
    } else if object.namespace().as_deref() != Some(shard.context.client.default_namespace()) {
        let home = shard.context.client.default_namespace();
        let message = format!(
            "without spec.cluster, a NodeMaintenance counts only in offramp's namespace, {home}"
        );
        return not_ours(invalid(message, "Create it there, or name a Cluster."));
    }

    let labels = selector::from_object(object.spec.selector.as_ref()).map(|it| it.to_string());
    let labels = object.error.clone().map_or(labels, Err);
    let cluster = cluster.as_ref().map(|it| &it.object);
    let (spec, goal, obstacles) =
        read_object(object, labels.clone().unwrap_or_default(), cluster, now);
    match labels {
        _ if is_ended || cluster.is_some_and(marks::is_released) => Terms::Work {
            spec: Box::new(spec),
            goal: Goal::End,
            obstacles,
        },
        Ok(_) => Terms::Work {
            spec: Box::new(spec),
            goal,
            obstacles,
        },
        Err(problem) => Terms::Idle(Some(vec![invalid(
            format!("the spec is invalid: {problem}"),
            "Delete it, and create another.",
        )])),
    }
}
