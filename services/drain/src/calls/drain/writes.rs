//! The writes under way. Each is a task of its own, so a slow one delays no other and no decision.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use offramp::Failure;
use offramp_clusters::WorkloadCluster;
use offramp_disruption::pod;
use offramp_kinds::{reference, time};
use tracing::Instrument;

use super::Run;
use crate::act::{self, Effect};
use crate::decide::{
    Decision, NodeChange, NodeWrite, PatchOutcome, PodChange, PodRemoval, Reply, WithdrawalOutcome,
};
use crate::read::Observation;

/// How long the watch gets to show a patch of the Node before it is sent again.
pub(super) const REPEAT_PATCH_AFTER: Duration = Duration::from_secs(2);

pub(super) enum FinishedWrite {
    Pod(PodRemoval, Result<Option<Reply>, Failure>),
    Patch(Arc<Pod>, PatchOutcome),
    Withdrawal(PodRemoval, Result<WithdrawalOutcome, Failure>),
    Trial(Arc<Pod>, Option<Reply>),
    Node(NodeChange, Result<Option<Reply>, Failure>),
}

impl Run {
    pub(super) fn start_writes(
        &mut self,
        workload: &Arc<WorkloadCluster>,
        observed: &Observation,
        decision: &Decision,
    ) {
        let now = self.clock.now();
        // A change to the Node that the decision no longer asks for is forgotten.
        let last = self.memory.node_write.take();
        if let Some(change) = decision.node_change {
            let last = last.filter(|last| last.change == change);
            let write = self
                .memory
                .node_write
                .insert(last.unwrap_or(NodeWrite::new(change, now)));
            if write.next_at.take_if(|next| *next <= now).is_some() {
                let (workload, node) = (workload.clone(), observed.node.clone());
                let request = async move {
                    FinishedWrite::Node(
                        change,
                        act::change_node(&workload, &node, change, Effect::Real).await,
                    )
                };
                self.writes.spawn(request.in_current_span());
            }
        }
        for patch in decision.patches.iter().cloned() {
            self.memory.surges.sent(&patch, now);
            let name = match patch.change {
                PodChange::Isolate(_) => "isolate pod",
                PodChange::PutBack(_) => "undo withdrawal",
                PodChange::Undo { .. } => "undo surge",
            };
            let span = tracing::info_span!("surge", otel.name = name, offramp.object = %reference(&*patch.pod));
            let workload = workload.clone();
            let request = async move {
                let outcome = act::patch_pod(&workload, &patch, Effect::Real).await;
                if outcome != PatchOutcome::Applied {
                    workload.isolating.lock().invalidate(pod::uid(&patch.pod));
                }
                FinishedWrite::Patch(patch.pod, outcome)
            };
            self.writes.spawn(request.instrument(span));
        }
        for pod in decision.trials.iter().cloned() {
            self.memory.trial_sent(&pod);
            let workload = workload.clone();
            let request = async move {
                let refusal = act::try_final_deletion(&workload, &pod).await;
                FinishedWrite::Trial(pod, refusal)
            };
            self.writes.spawn(request.in_current_span());
        }
        for removal in decision.removals.iter().cloned() {
            self.memory.sent(&removal, now);
            let workload = workload.clone();
            let request = async move {
                let Some(withdrawal) = &removal.withdrawal else {
                    let reply = act::remove(&workload, &removal).await;
                    return FinishedWrite::Pod(removal, reply);
                };
                let span = tracing::info_span!("surge", otel.name = "withdraw pod", offramp.object = %reference(&*removal.pod));
                let outcome = act::withdraw(&workload, &removal, withdrawal)
                    .instrument(span)
                    .await;
                FinishedWrite::Withdrawal(removal, outcome)
            };
            self.writes.spawn(request.in_current_span());
        }
    }

    /// Records a finished write in the drain's memory. An error ends the current attempt.
    pub(super) fn record_write(&mut self, finished: FinishedWrite) -> Result<(), Failure> {
        let now = self.clock.now();
        match finished {
            FinishedWrite::Pod(removal, result) => {
                let reply = result.clone().unwrap_or_default();
                let is_newly_removed = self.memory.answered(&removal, reply, now);
                if is_newly_removed {
                    let removed = removal.to_proto();
                    // The caller takes a pod that was evicted after all off its record of forced pods. So the pod
                    // must be announced again before it may be forced.
                    if let Some(announced) = &mut self.policy.announced {
                        announced.retain(|it| it.pod != removed.pod);
                    }
                    self.removed.push(removed);
                }
                result.map(drop)
            }
            FinishedWrite::Withdrawal(removal, result) => {
                let outcome = result.clone().unwrap_or(WithdrawalOutcome::NoSlot);
                self.memory.withdrawal_answered(&removal, outcome, now);
                result.map(drop)
            }
            FinishedWrite::Patch(pod, outcome) => {
                self.memory.surges.answered(&pod, outcome, now);
                Ok(())
            }
            FinishedWrite::Trial(pod, refusal) => {
                self.memory.trial_answered(&pod, refusal, now);
                Ok(())
            }
            FinishedWrite::Node(change, result) => {
                let refusal = result.clone().unwrap_or_default();
                self.memory.refused_change = refusal.as_ref().map(|_| change);
                let write = self.memory.node_write.as_mut();
                if let Some(write) = write.filter(|write| write.change == change) {
                    // Only a patch that was accepted can fail to show, so a refusal is not counted.
                    write.replies = write.replies.saturating_add(refusal.is_none().into());
                    write.next_at = Some(time::later(now, REPEAT_PATCH_AFTER));
                    write.refusal = refusal;
                    write.error = result.clone().err().map(|failure| failure.message);
                }
                // An error that may pass is shown as a blocker, and the patch is repeated.
                result
                    .map(drop)
                    .or_else(|it| if it.is_transient() { Ok(()) } else { Err(it) })
            }
        }
    }

    pub(super) async fn await_writes(&mut self) {
        while let Some(Ok(finished)) = self.writes.join_next().await {
            // The next call meets the same error, if it lasts.
            let _ = self.record_write(finished);
        }
    }
}
