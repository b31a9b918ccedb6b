//! Which volumes must still detach.
//!
//! A volume counts as attached while either the Node's status or a VolumeAttachment shows it. The volumes of pods
//! that stay on the Node will not detach, so they are not waited for. A volume whose claim is not known is waited
//! for.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;
use offramp::ObjectRef;
use offramp_disruption::class::{Basis, Class};
use offramp_disruption::pod;
use offramp_kinds::{capi::DrainBehavior, node::NodeExt};

use super::classes::ClassifiedPod;
use crate::read::{Key, Observation};

#[derive(Clone, Debug)]
pub(crate) struct HeldVolume {
    pub volume: ObjectRef,
    pub claim: Option<Key>,
    pub attachment: Option<Arc<VolumeAttachment>>,
}

/// The volumes to wait for, and those that are not waited for although Cluster API would.
pub(super) fn still_attached(
    observed: &Observation,
    classified: &[ClassifiedPod],
) -> (Vec<HeldVolume>, Vec<ObjectRef>) {
    // The claims of the pods that stay on the Node.
    let mut named = BTreeSet::<Key>::new();
    let mut ephemeral = BTreeSet::<Key>::new();
    let fenced_away =
        |class: &Class| class.basis == Basis::LongTerminating && observed.node.is_out_of_service();
    // A pod that has finished keeps no volume, however long its object stays.
    let keeps_volumes = |(pod, class): &&ClassifiedPod| {
        class.behavior == DrainBehavior::Skip && !fenced_away(class) && !pod::is_finished(pod)
    };
    for (pod, _) in classified.iter().filter(keeps_volumes) {
        let key = |claim| (pod::namespace(pod).to_owned(), claim);
        named.extend(pod::named_claims(pod).map(key));
        ephemeral.extend(pod::ephemeral_claims(pod).map(key));
    }
    let belongs_to = |claims: &BTreeSet<Key>, held: &HeldVolume| {
        held.claim
            .as_ref()
            .is_some_and(|claim| claims.contains(claim))
    };

    let mut attached = attached(observed);
    attached.retain(|held| !belongs_to(&named, held));
    let (left, held): (Vec<_>, Vec<_>) = attached
        .into_iter()
        .partition(|held| belongs_to(&ephemeral, held));
    (held, left.into_iter().map(|held| held.volume).collect())
}

fn attached(observed: &Observation) -> Vec<HeldVolume> {
    let known = &observed.volumes.by_name;
    let persistent = |name: &String, attachment| HeldVolume {
        volume: ObjectRef::named("PersistentVolume", name),
        claim: known.get(name).and_then(|volume| volume.claim.clone()),
        attachment,
    };
    let mut held = Vec::new();
    for attachment in observed
        .attachments
        .iter()
        .filter(|it| it.status.as_ref().is_some_and(|status| status.attached))
    {
        held.push(match &attachment.spec.source.persistent_volume_name {
            Some(name) => persistent(name, Some(attachment.clone())),
            None => HeldVolume {
                volume: ObjectRef::named("VolumeAttachment", attachment.name_any()),
                claim: None,
                attachment: Some(attachment.clone()),
            },
        });
    }
    // The Node's status names a volume differently from its attachment, and only the PersistentVolume links the two
    // names. Until those are read, the status is left out, or some volumes would be listed twice.
    let is_unread = |held: &HeldVolume| {
        held.volume.kind == "PersistentVolume" && !known.contains_key(&held.volume.name)
    };
    if observed.volumes.denial.is_none() && held.iter().any(is_unread) {
        return held;
    }
    for entry in observed.listed_volumes() {
        let volume = match known
            .iter()
            .find(|(_, volume)| volume.attached_as.as_ref() == Some(&entry.name))
        {
            Some((name, _)) => persistent(name, None),
            None => HeldVolume {
                volume: ObjectRef::named("Volume", &entry.name),
                claim: None,
                attachment: None,
            },
        };
        if held.iter().all(|other| other.volume != volume.volume) {
            held.push(volume);
        }
    }
    held
}
