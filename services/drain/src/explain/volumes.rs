//! Why a volume is still attached.

use offramp::{Blocker, BlockerReason, ObjectRef};
use offramp_disruption::pod;
use offramp_kinds::{is_deleting, kubectl, reference, time};

use super::Explainer;
use crate::decide::HeldVolume;

impl Explainer<'_> {
    pub(super) fn volume(&self, held: &HeldVolume) -> Blocker {
        let claim = held
            .claim
            .as_ref()
            .map(|(namespace, name)| ObjectRef::new("PersistentVolumeClaim", namespace, name));
        let attachment = held.attachment.as_deref();
        let user = self
            .observed
            .pods
            .iter()
            .filter(|pod| !pod::is_finished(pod))
            .find(|pod| {
                let mut claims = pod::named_claims(pod).chain(pod::ephemeral_claims(pod));
                claim.as_ref().is_some_and(|claim| {
                    claim.namespace == pod::namespace(pod) && claims.any(|name| name == claim.name)
                })
            });
        let detach_error = attachment.and_then(|attachment| {
            attachment
                .status
                .as_ref()?
                .detach_error
                .as_ref()?
                .message
                .as_ref()
        });

        let why = match (user, detach_error, attachment) {
            (Some(pod), ..) => format!("{} still uses it", reference(&**pod)),
            (_, Some(error), _) => format!("the CSI driver says: {error}"),
            (.., Some(attachment)) if is_deleting(attachment) => {
                format!("{} is detaching it", attachment.spec.attacher)
            }
            (.., Some(_)) => "the kubelet has not yet unmounted it".to_owned(),
            (.., None) => "the Node's status still lists it".to_owned(),
        };
        let of_claim = claim
            .as_ref()
            .map(|claim| format!(" of claim {}/{}", claim.namespace, claim.name))
            .unwrap_or_default();
        let message = format!("{}{of_claim} is still attached: {why}", held.volume);
        let blocker = match &self.observed.volumes.denial {
            Some(denial) if claim.is_none() => {
                let remedy = "Grant that right, so that volumes of pods that stay are not waited for; \
                              or pass --skip-volume-wait.";
                Blocker::passing(
                    BlockerReason::MissingPermission,
                    held.volume.clone(),
                    format!("{message}; {denial}"),
                )
                .with_remedy(remedy)
            }
            _ => {
                let witness = attachment.map_or_else(|| reference(&*self.observed.node), reference);
                let remedy = self.remedy(
                    "If this lasts, check the CSI driver",
                    &kubectl::describe(&witness),
                );
                Blocker::passing(BlockerReason::VolumeAttached, held.volume.clone(), message)
                    .with_remedy(remedy)
            }
        };
        let causes = attachment
            .map(reference)
            .into_iter()
            .chain(user.map(|pod| reference(&**pod)));
        let blocker = blocker
            .with_causes(causes)
            .with_since(self.memory.pods_gone.map(time::to_proto));
        Blocker {
            owner: claim,
            waiting_can_help: user.is_none(),
            ..blocker
        }
    }
}
