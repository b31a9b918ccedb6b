//! Why a volume is still attached.

use offramp::BlockerReason::{MissingPermission, VolumeAttached};
use offramp::{Blocker, ObjectRef};
use offramp_disruption::pod;
use offramp_kinds::{is_deleting, kubectl, patience, reference, time};

use super::{Explainer, Waiting};
use crate::decide::HeldVolume;

const GRANT_THE_RIGHT: &str = "Grant that right, so that volumes of pods that stay are not waited for; \
                               or pass --skip-volume-wait.";

impl Explainer<'_> {
    pub(super) fn volume(&self, held: &HeldVolume) -> Waiting {
        let claim = held.claim.as_ref();
        let claim = claim.map(|it| ObjectRef::new("PersistentVolumeClaim", &it.0, &it.1));
        let attachment = held.attachment.as_deref();
        let mut pods = self.observed.pods.iter().map(|pod| &**pod);
        let user = pods.find(|pod| !pod::is_finished(pod) && held.is_used_by(pod));
        let detach_error = attachment.and_then(|it| it.status.clone()?.detach_error?.message);

        let why = match (user, detach_error, attachment) {
            (Some(pod), ..) => format!("{} still uses it", reference(pod)),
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
        let denial = self.observed.details.volume_denial.as_ref();
        let (reason, message, remedy) = match denial.filter(|_| claim.is_none()) {
            Some(denial) => (
                MissingPermission,
                format!("{message}; {denial}"),
                GRANT_THE_RIGHT.to_owned(),
            ),
            None => {
                let witness = attachment.map_or_else(|| reference(&*self.observed.node), reference);
                let command = kubectl::describe(&witness);
                let remedy = self
                    .reader()
                    .advise("If this lasts, check the CSI driver", &command);
                (VolumeAttached, message, remedy)
            }
        };
        let causes = [attachment.map(reference), user.map(reference)];
        let blocker = Blocker::passing(reason, held.volume.clone(), message)
            .with_remedy(remedy)
            .with_causes(causes.into_iter().flatten())
            .with_since(self.memory.pods_gone.map(time::to_proto));
        Waiting {
            blocker: Blocker {
                owner: claim,
                waiting_can_help: user.is_none(),
                ..blocker
            },
            // A volume that cannot be read may detach all the same.
            limit: patience::of(VolumeAttached),
            progress: None,
        }
    }
}
