//! Making the calls that a Node's drain and a removal decide on. Each ends in the event that answers it.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use offramp::drain::v1::InstanceProof;
use offramp::drain::v1::InstanceState::{Stopped, Terminated};
use offramp::infra_teardown::v1::GetInstanceStateRequest;
use offramp::{ClusterRef, Failure};
use offramp_decide::node_drain::{Answer, DrainCall};
use offramp_decide::removal::{Call, Event};

use super::Context;

const PROOF_DEADLINE: Duration = Duration::from_secs(8);

/// The call's events. The last one ends it.
pub(super) async fn start(context: Arc<Context>, call: Call) -> BoxStream<'static, Event> {
    let deadline = call.deadline();
    let event = match call {
        Call::Drain(call) => {
            let answers = start_drain_call(&context, call).await;
            return answers.map(Event::DrainAnswered).boxed();
        }
        Call::Preview(request) => {
            Event::PreviewAnswered(context.drain.preview_drain(*request, deadline).await)
        }
        Call::ListNodes(request) => {
            Event::NodesListed(context.drain.list_nodes(request, deadline).await)
        }
        Call::MarkNode(request) => {
            Event::NodeMarked(context.drain.mark_node(*request, deadline).await.map(drop))
        }
        Call::ListTargets(request) => Event::TargetsListed(match &context.infra_teardown {
            Some(service) => service.list_instance_targets(request, deadline).await,
            None => Err(Failure::invalid("infra-teardown is not installed")
                .with_remedy("Set infraTeardown.enabled in the chart's values.")),
        }),
        Call::DeleteNode {
            mut request,
            seek_proof,
        } => {
            if seek_proof {
                let proof = instance_proof(&context, &request.cluster, &request.provider_id).await;
                request.confirmed |= proof.is_some_and(|proof| proof.state() == Terminated);
            }
            Event::DeleteNodeAnswered(context.node_deletion.delete_node(*request, deadline).await)
        }
    };
    stream::iter([event]).boxed()
}

async fn start_drain_call(context: &Context, mut call: DrainCall) -> BoxStream<'static, Answer> {
    if let DrainCall::Stream {
        request,
        seek_fencing_proof: true,
    } = &mut call
        && let Some(target) = &request.target
    {
        // Without a proof, the drain goes on as for any unreachable Node.
        let proof = instance_proof(context, &target.cluster, &target.provider_id).await;
        request.fence = proof.filter(|proof| matches!(proof.state(), Stopped | Terminated));
    }
    offramp_drive::start_drain_call(&context.drain, call).await
}

/// What the cloud says about the instance, asked afresh for each call. None if it cannot say.
async fn instance_proof(
    context: &Context,
    cluster: &Option<ClusterRef>,
    provider_id: &str,
) -> Option<InstanceProof> {
    let service = context.infra_teardown.as_ref()?;
    let request = GetInstanceStateRequest {
        cluster: cluster.clone(),
        provider_id: provider_id.to_owned(),
    };
    let answer = service.get_instance_state(request, PROOF_DEADLINE).await;
    let warn = |failure: &Failure| tracing::warn!(%failure, "the cloud has not said whether the instance is off");
    answer.inspect_err(warn).ok()?.proof
}
