//! Which volumes must still detach.
//!
//! A volume counts as attached while either the Node's status or a VolumeAttachment shows it. The volumes of pods
//! that stay on the Node will not detach, so they are not waited for. A volume whose claim is not known is waited
//! for, so a slow or failed read never ends the wait early.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;
use offramp::ObjectRef;
use offramp_disruption::class::{Basis, Class};
use offramp_disruption::pod;
use offramp_kinds::{capi::DrainBehavior, node::NodeExt};

use super::classes::ClassifiedPod;
use crate::read::{Key, Observation, Wanted};

#[derive(Clone, Debug)]
pub(crate) struct HeldVolume {
    pub volume: ObjectRef,
    pub claim: Option<Key>,
    pub attachment: Option<Arc<VolumeAttachment>>,
}

impl HeldVolume {
    pub(crate) fn is_used_by(&self, pod: &Pod) -> bool {
        self.is_among(pod, all_claims(pod))
    }

    fn is_among(&self, pod: &Pod, mut claims: impl Iterator<Item = String>) -> bool {
        let is_its = |(namespace, name): &Key| {
            namespace == pod::namespace(pod) && claims.any(|it| it == *name)
        };
        self.claim.as_ref().is_some_and(is_its)
    }
}

fn all_claims(pod: &Pod) -> impl Iterator<Item = String> {
    pod::named_claims(pod).chain(pod::ephemeral_claims(pod))
}

/// The volumes to wait for, and those that are not waited for although Cluster API would.
pub(super) fn still_attached(
    observed: &Observation,
    classified: &[ClassifiedPod],
) -> (Vec<HeldVolume>, Vec<ObjectRef>) {
    let fenced_away =
        |class: &Class| class.basis == Basis::LongTerminating && observed.node.is_out_of_service();
    // A pod that has finished keeps no volume, however long its object stays.
    let staying = classified.iter().filter(|(pod, class)| {
        class.behavior == DrainBehavior::Skip && !fenced_away(class) && !pod::is_finished(pod)
    });
    let staying = || staying.clone().map(|(pod, _)| pod);
    let mut attached = attached(observed);
    attached.retain(|held| !staying().any(|pod| held.is_among(pod, pod::named_claims(pod))));
    let left = attached.extract_if(.., |held| staying().any(|pod| held.is_used_by(pod)));
    let left = left.map(|held| held.volume).collect();
    (attached, left)
}

/// What must be read to tell which claim each attached volume belongs to.
pub(super) fn wanted(observed: &Observation) -> Vec<Wanted> {
    let attachments = observed.attachments.iter();
    let names = attachments.filter_map(|it| it.spec.source.persistent_volume_name.clone());
    let mut wanted: Vec<_> = names.map(Wanted::Volume).collect();
    // The Node lists a volume that no attachment explains, so go through the claims of the pods that stay.
    if observed.listed_volumes().len() > wanted.len() {
        for pod in &observed.pods {
            let keys = all_claims(pod).map(|claim| (pod::namespace(pod).to_owned(), claim));
            wanted.extend(keys.map(Wanted::VolumeOf));
        }
    }
    wanted
}

fn attached(observed: &Observation) -> Vec<HeldVolume> {
    let known = &observed.details.volumes;
    let held_as = |persistent: Option<&String>, otherwise, attachment| HeldVolume {
        volume: persistent.map_or(otherwise, |name| ObjectRef::named("PersistentVolume", name)),
        claim: persistent.and_then(|name| known.get(name)?.claim.clone()),
        attachment,
    };
    let mut held = Vec::new();
    for attachment in &observed.attachments {
        if attachment.status.as_ref().is_some_and(|it| it.attached) {
            let name = attachment.spec.source.persistent_volume_name.as_ref();
            let otherwise = ObjectRef::named("VolumeAttachment", attachment.name_any());
            held.push(held_as(name, otherwise, Some(attachment.clone())));
        }
    }
    // The Node's status names a volume differently from its attachment, and only the PersistentVolume links the two
    // names. Until those are read, the status is left out, or some volumes would be listed twice.
    let is_unread = |held: &HeldVolume| {
        held.volume.kind == "PersistentVolume" && !known.contains_key(&held.volume.name)
    };
    if observed.details.volume_denial.is_none() && held.iter().any(is_unread) {
        return held;
    }
    for entry in observed.listed_volumes() {
        let mut volumes = known.iter();
        let found = volumes.find(|(_, it)| it.attached_as.as_ref() == Some(&entry.name));
        let otherwise = ObjectRef::named("Volume", &entry.name);
        let volume = held_as(found.map(|(name, _)| name), otherwise, None);
        if held.iter().all(|other| other.volume != volume.volume) {
            held.push(volume);
        }
    }
    held
}
