//! The calls of a removal, their deadlines, and the pauses between them.

use std::time::Duration;

use jiff::Timestamp;
use offramp::MachineRef;
use offramp::drain::v1::{
    Checkpoint, DrainOptions, DrainRequest, DrainTarget, InstanceProof, InstanceState,
    PreviewDrainRequest,
};
use offramp::infra_teardown::v1::GetInstanceStateRequest;
use offramp::node_deletion::v1::{DeleteNodeRequest, NodeOutcome};
use offramp_kinds::marks::Mode;
use offramp_kinds::records::{MachineRemovalSpec, RemovalStatus, Step};
use offramp_kinds::time;

use super::answers::{Answer, Asked};
use super::plan::{Call, DrainTerms};
use crate::Context;

const PREVIEW_DEADLINE: Duration = Duration::from_secs(10);
const PROOF_DEADLINE: Duration = Duration::from_secs(8);
const DELETE_NODE_DEADLINE: Duration = Duration::from_secs(15);
/// The first answers come quickly, so that blockers show at once. A long wait needs fewer calls.
const SHORTEST_DRAIN: Duration = Duration::from_secs(3);
const LONGEST_DRAIN: Duration = Duration::from_secs(20);
const PREVIEWS_PER_DRAIN: u32 = 5;
/// A service answers this much before its deadline.
const ANSWER_MARGIN: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const PAUSE_WHILE_OBSERVING: Duration = Duration::from_secs(15);
const PAUSE_FOR_LEFT_NODE: Duration = Duration::from_secs(10);

/// What earlier calls showed that shapes the next one.
#[derive(Clone, Copy, Default)]
pub(super) struct Experience {
    /// EC2 is asked only about a Node that is not known to be Ready.
    node_ready: bool,
    preview_took: Duration,
}

impl Experience {
    pub(super) fn learn(&mut self, answer: &Answer, took: Duration) {
        match answer {
            Answer::Preview(Ok(preview)) => {
                (self.node_ready, self.preview_took) = (preview.node_ready, took)
            }
            Answer::Drain(_, Ok(progress)) => self.node_ready = progress.node_ready,
            _ => {}
        }
    }
}

pub(super) async fn make(
    context: &Context,
    call: Call,
    spec: &MachineRemovalSpec,
    status: &RemovalStatus,
    Experience {
        node_ready,
        preview_took,
    }: Experience,
) -> Answer {
    let machine = Some(MachineRef {
        name: spec.machine.clone(),
        uid: spec.machine_uid.clone(),
    });
    let (cluster, node, provider_id) = (
        Some(spec.cluster_ref()),
        status.node.clone(),
        status.provider_id.clone(),
    );
    if call == Call::DeleteNode {
        // Cluster API deletes a Node by name. What is bound to that name is the dead Node's only up to drain's last look.
        let checked = status.node_checked_time.as_ref();
        let gone = status
            .find(Step::InstanceDeletion)
            .and_then(|step| step.end_time.as_ref());
        let instance_gone = status.instance_gone_time.is_some() && checked.is_some();
        let created_before = checked.or(gone).map(|limit| time::to_proto(limit.0));
        let request = DeleteNodeRequest {
            cluster,
            machine,
            node,
            provider_id,
            instance_gone,
            created_before,
        };
        return Answer::DeleteNode(
            context
                .node_deletion
                .delete_node(request, DELETE_NODE_DEADLINE)
                .await,
        );
    }
    let target = Some(DrainTarget {
        cluster,
        machine,
        node,
        provider_id,
    });
    let Call::Drain(terms) = call else {
        let request = PreviewDrainRequest {
            target,
            options: Some(options(DrainTerms::default())),
        };
        return Answer::Preview(context.drain.preview_drain(request, PREVIEW_DEADLINE).await);
    };
    let checkpoint = status.drain.as_ref().map(|drain| Checkpoint {
        start_time: Some(time::to_proto(drain.start_time.0)),
        pods_gone_time: drain
            .pods_gone_time
            .as_ref()
            .map(|gone| time::to_proto(gone.0)),
        returns: drain.returns.clone(),
    });
    let fence = if terms.may_fence && !node_ready {
        instance_proof(context, spec, status).await
    } else {
        None
    };
    let request = DrainRequest {
        target,
        options: Some(options(terms)),
        checkpoint,
        fence,
        cordon_only: false,
    };
    let asked = Asked {
        skip_volume_wait: terms.skip_volume_wait,
        without_seeking_proof: terms.may_fence && node_ready,
    };
    Answer::Drain(
        asked,
        context
            .drain
            .drain(
                request,
                drain_deadline(terms, status, preview_took, Timestamp::now()),
            )
            .await,
    )
}

/// Fresh for each call. Without one the drain goes on as for any unreachable Node.
async fn instance_proof(
    context: &Context,
    spec: &MachineRemovalSpec,
    status: &RemovalStatus,
) -> Option<InstanceProof> {
    let request = GetInstanceStateRequest {
        cluster: Some(spec.cluster_ref()),
        provider_id: status.provider_id.clone(),
    };
    let answer = context
        .infra_teardown
        .as_ref()?
        .get_instance_state(request, PROOF_DEADLINE)
        .await;
    let proof = answer
        .inspect_err(|failure| tracing::warn!(%failure, "no proof for fencing"))
        .ok()?
        .proof?;
    matches!(
        proof.state(),
        InstanceState::Stopped | InstanceState::Terminated
    )
    .then_some(proof)
}

fn options(terms: DrainTerms) -> DrainOptions {
    DrainOptions {
        // As Cluster API does.
        allow_pods_without_controller: true,
        allow_local_data_loss: true,
        override_pdbs_after: terms.override_pdbs_after.map(Into::into),
        skip_volume_wait: terms.skip_volume_wait,
        leave_remaining_pods: terms.leave_remaining_pods,
        ..DrainOptions::default()
    }
}

/// Where the preview was slow to come, a short call would end before it had read enough to act.
fn drain_deadline(
    terms: DrainTerms,
    status: &RemovalStatus,
    preview_took: Duration,
    now: Timestamp,
) -> Duration {
    let age = status
        .drain
        .as_ref()
        .map(|drain| time::elapsed(drain.start_time.0, now))
        .unwrap_or_default();
    let until_timeout = terms
        .answer_within
        .map_or(Duration::MAX, |left| left + ANSWER_MARGIN);
    (age / 2)
        .max(preview_took * PREVIEWS_PER_DRAIN)
        .min(until_timeout)
        .clamp(SHORTEST_DRAIN, LONGEST_DRAIN)
}

/// How long to leave before the same call is made again. Jittered, so that removals do not call in step.
pub(super) fn pause_after(
    answer: &Answer,
    spec: &MachineRemovalSpec,
    status: &RemovalStatus,
) -> Duration {
    let pause = match answer {
        Answer::Preview(_) if spec.mode == Mode::Observe => PAUSE_WHILE_OBSERVING,
        Answer::Preview(Ok(preview)) if preview.api_reached && status.handover.is_none() => {
            Duration::ZERO
        }
        // A replica that is shutting down answers at once.
        Answer::Drain(_, Ok(_)) => Duration::from_millis(10),
        Answer::DeleteNode(Ok(answer)) if answer.outcome() != NodeOutcome::Blocked => {
            Duration::ZERO
        }
        Answer::DeleteNode(_) => PAUSE_FOR_LEFT_NODE,
        Answer::Preview(_) | Answer::Drain(..) => PAUSE_AFTER_FAILURE,
    };
    pause.mul_f64(1.0 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_api_gets_longer_calls_but_none_past_the_machines_timeout() {
        let cases = [(0, None, 3), (2, None, 10), (9, None, 20), (2, Some(4), 5)];
        for (preview_took, answer_within, expected) in cases {
            let terms = DrainTerms {
                answer_within: answer_within.map(Duration::from_secs),
                ..DrainTerms::default()
            };
            let (status, preview_took) =
                (RemovalStatus::default(), Duration::from_secs(preview_took));
            assert_eq!(
                drain_deadline(terms, &status, preview_took, Timestamp::UNIX_EPOCH).as_secs(),
                expected
            );
        }
    }
}
