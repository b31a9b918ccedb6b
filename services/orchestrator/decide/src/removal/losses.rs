//! Keeping the drain's plan, and every loss, on the record.
//!
//! A pod is a *loss* if nothing recreates it, if its emptyDir goes with it, or if it is still on the Node when the
//! instance goes. The first preview foresees some losses, and drain reports those of pods that come later.
//!
//! Pods that go with the instance are sought twice. A preview finds them while the instance is being deleted, but a
//! quick provider is done before that. node-deletion finds them afterwards, but after a slow provider Kubernetes has
//! collected them.

use offramp::drain::v1::{self, PodAction, PreviewDrainResponse};
use offramp::node_deletion::v1::StrandedPod;
use offramp_kinds::capi::DeletionStage;
use offramp_kinds::records::{Loss, Outcome, PlannedPod, Step, StoredRef};

use super::lists::stored;
use super::{Removal, gate};

impl Removal {
    /// A pod stays on the plan, as it was first seen, after it has left.
    pub(super) fn record_plan(&mut self, pods: &[v1::PlannedPod]) {
        self.record_losses(pods);
        let status = &mut self.status;
        for planned in pods.iter().map(planned_pod) {
            if status.plan.iter().all(|known| known.pod != planned.pod)
                && self.counted.admits(
                    "plan",
                    &planned.pod,
                    &status.plan,
                    &mut status.unlisted.plan,
                )
            {
                status.plan.push(planned);
            }
        }
    }

    pub(super) fn record_losses(&mut self, pods: &[v1::PlannedPod]) {
        for loss in pods.iter().filter_map(|pod| planned_pod(pod).loss()) {
            self.record_loss(loss);
        }
    }

    /// Whether Cluster API is done with a Node that offramp did not see emptied, and nobody has looked at it since.
    pub(super) fn wants_last_look(&self) -> bool {
        let is_past_drain = self
            .view
            .machine()
            .is_some_and(|machine| machine.deletion_stage() > DeletionStage::VolumeDetach);
        is_past_drain
            && !self.calls.has_had_last_look
            && self.status.outcome(Step::Drain) != Some(Outcome::Done)
            && !self.status.provider_id.is_empty()
            && gate::why_cluster_is_off_limits(&self.view).is_none()
    }

    pub(super) fn last_look_answered(&mut self, preview: Option<PreviewDrainResponse>) {
        self.calls.has_had_last_look = true;
        let pods = preview.map(|preview| preview.pods).unwrap_or_default();
        for pod in pods
            .into_iter()
            .filter(|pod| pod.action() != PodAction::Skip)
        {
            self.record_loss(Loss {
                pod: stored(&pod.pod),
                lost_volumes: pod.lost_volumes,
                lost_for_good: pod.lost_for_good,
                with_instance: true,
            });
        }
    }

    pub(super) fn record_stranded(&mut self, pods: &[StrandedPod]) {
        // The pods of that Node's name are another instance's.
        if self.status.node_mismatch {
            return;
        }
        for pod in pods {
            self.record_loss(Loss {
                pod: stored(&pod.pod),
                lost_volumes: pod.lost_volumes.clone(),
                lost_for_good: pod.lost_for_good,
                with_instance: true,
            });
        }
    }

    fn record_loss(&mut self, loss: Loss) {
        let status = &mut self.status;
        if let Some(known) = status.losses.iter_mut().find(|known| known.pod == loss.pod) {
            known.with_instance |= loss.with_instance;
        } else if self.counted.admits(
            "losses",
            &loss.pod,
            &status.losses,
            &mut status.unlisted.losses,
        ) {
            status.losses.push(loss);
        }
    }
}

fn planned_pod(pod: &v1::PlannedPod) -> PlannedPod {
    let action = match pod.action() {
        PodAction::Evict => PlannedPod::EVICT,
        PodAction::WaitForCompletion => "WaitForCompletion",
        PodAction::Skip => "Skip",
        PodAction::Unspecified => "Unspecified",
    };
    PlannedPod {
        pod: stored(&pod.pod),
        owner: pod.owner.as_ref().map(StoredRef::from),
        action: action.to_owned(),
        order: pod.order,
        why: pod.why.clone(),
        lost_volumes: pod.lost_volumes.clone(),
        lost_for_good: pod.lost_for_good,
    }
}
